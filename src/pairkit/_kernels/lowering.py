"""Turns a kernel's summands into as few passes over the pairs as their distances allow."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pairkit._dispatch import modes, onnx
from pairkit._dispatch.constants import constant
from pairkit._dispatch.floats import widest
from pairkit._inputs.dtypes import computing_dtype
from pairkit._inputs.extents import check_storage
from pairkit._inputs.parameters import Parameter, current_value, extremes
from pairkit._inputs.points import common_batch
from pairkit._kernels.columns import chosen
from pairkit._kernels.passes import Pass
from pairkit._kernels.products import Chain, expanded, joined
from pairkit._kernels.summands import Product, Summand, Summands, leaves
from pairkit._kernels.views import Views, key_of
from pairkit._pairs.operation import Points
from pairkit._pairs.terms import Profile

# With a lengthscale within this factor of 1, a float32 square leaves its range only where k is 0 or k(0).
_ORDINARY = 2.0**30
# The same for a float64 square, whose exponents reach eight times as far.
_ORDINARY_FLOAT64 = _ORDINARY**8
# A pass adds its terms one by one. A longer chain of float32 additions would pass the bound.
_MOST_TERMS = 32


class _Resolved(NamedTuple):
    summand: Summand
    scale: Any
    lengthscale: Any
    gamma: Any
    shape: Any
    period: Any
    columns: tuple[int, ...] | None
    ordinary: bool | None  # None if the values cannot be looked at

    @property
    def per_feature(self) -> bool:
        return isinstance(self.lengthscale, Tensor) and self.lengthscale.shape[-1] != 1

    def parameters(self) -> tuple[tuple[str, Any], ...]:
        return (
            ("scale", self.scale),
            ("lengthscale", self.lengthscale),
            ("gamma", self.gamma),
            (self.summand.shape[0], self.shape),
            ("period", self.period),
        )


def check_batches(x1: Tensor, x2: Tensor | None, others: dict[str, Tensor | None]) -> None:
    """The points already fit each other."""
    for matrix in others.values():
        if matrix is not None and matrix.ndim > 2:
            common_batch({"the points": x1, "the other points": x2, **others})
            return


@onnx.translated
def lower(
    summands: Summands, x1: Tensor, x2: Tensor | None, others: dict[str, Tensor | None], logarithm: bool = False
) -> list[Pass]:
    # Small calls notice the work that a lone term does not need.
    lone = summands[0] if len(summands) == 1 and isinstance(summands[0], Summand) else None
    resolved = [_resolve(summand, x1) for summand in leaves(summands)] if lone is None else [_resolve(lone, x1)]
    batched = dict(others)
    for index, one in enumerate(resolved):
        for name, value in one.parameters():
            # Small calls notice the slower test for a tensor.
            if value is not None and type(value) is not float and isinstance(value, Tensor) and value.ndim > 2:
                batched[f"{name} of term {index + 1}"] = value
    if batched:
        check_batches(x1, x2, batched)
    if lone is not None:
        return [_build(resolved, Views(x1, x2))]
    return [joined(chain) for chain in _chains(summands, resolved[::-1], Views(x1, x2), logarithm)]


def _chains(
    summands: Summands, waiting: list[_Resolved], views: Views, logarithm: bool, has_others: bool = False
) -> list[Chain]:
    """Takes its leaves from the end of those that are waiting. `has_others` is whether an outer sum has more passes."""
    plain: list[_Resolved] = []
    of_products: list[Chain] = []
    for summand in summands:
        if isinstance(summand, Product):
            is_one_of_many = has_others or len(summands) > 1
            of_products += expanded(
                [_chains(one, waiting, views, logarithm, is_one_of_many) for one in summand.factors]
            )
        else:
            plain.append(waiting.pop())
    groups = _grouped(plain)
    if logarithm and (has_others or len(groups) + len(of_products) > 1):
        # The logarithm of a pass that is 0 has no gradient, but the scale of a lone term can be kept outside it.
        groups = [part for group in groups for part in ([[one] for one in group] if _may_vanish(group) else [group])]
    return [[_build(group, views)] for group in groups] + of_products


def _grouped(summands: list[_Resolved]) -> list[list[_Resolved]]:
    """The summands that read each distance. One with an extreme parameter has its own, and a constant joins any."""
    groups: list[list[_Resolved]] = []
    places: dict[Any, int] = {}
    constants: list[_Resolved] = []
    for resolved in summands:
        summand, place = resolved.summand, len(groups)
        if summand.term.is_constant:
            constants.append(resolved)
            continue
        if resolved.ordinary is not False:
            weights = key_of(summand.lengthscale) if resolved.per_feature else None
            place = places.setdefault((summand.measure, weights, resolved.columns, key_of(summand.period)), place)
        if place == len(groups):
            groups.append([])
        groups[place].append(resolved)
    if constants:
        groups = [groups[0] + constants, *groups[1:]] if groups else [constants]
    return [group[first : first + _MOST_TERMS] for group in groups for first in range(0, len(group), _MOST_TERMS)]


def _may_vanish(group: list[_Resolved]) -> bool:
    """Whether all its scales could be 0 at once."""
    for resolved in group:
        scale = resolved.scale
        if (modes.is_readable(scale) and scale.all()) if isinstance(scale, Tensor) else scale > 0:
            return False
    return True


def _resolve(summand: Summand, points: Tensor) -> _Resolved:
    scales = [current_value("scale", factor, points) for factor in summand.scales]
    scale = _product(scales[0], scales[1:]) if scales else 1.0
    columns = chosen(summand.columns, points.shape[-1]) if summand.columns else None
    if summand.term.is_constant:
        # If it has a pass to itself, it need not measure whole rows.
        columns = (0,)
    lengthscale = _by_feature("lengthscale", summand.lengthscale, points, columns)
    period = None if summand.period is None else _by_feature("period", summand.period, points, columns)
    if period is not None and isinstance(lengthscale, Tensor) and lengthscale.shape[-1] != 1:
        lengthscale = torch.cat([lengthscale, lengthscale], -1)
    gamma = None if summand.gamma is None else current_value("gamma", summand.gamma, points)
    ordinary = _within(lengthscale, _ORDINARY) if gamma is None else _within(gamma, _ORDINARY**2)
    shape_name, shape = summand.shape
    shape = current_value(shape_name, shape, points)
    if summand.term.has_heavy_tail and shape_name and _within(shape, _ORDINARY) is False:
        ordinary = False
    return _Resolved(summand, scale, lengthscale, gamma, shape, period, columns, ordinary)


def _by_feature(name: str, parameter: Parameter | None, points: Tensor, columns: tuple[int, ...] | None) -> Any:
    value = None if parameter is None else current_value(name, parameter, points)
    if not isinstance(value, Tensor):
        return value
    entries = value.shape[-1]
    if entries == 0 and not points.any():
        # Points with no features were given one, which is 0.
        return torch.nn.functional.pad(value, (0, 1), value=1.0)
    width = points.shape[-1] if columns is None else len(columns)
    # Not `in`, which torch.compile gets wrong for a dynamic width.
    if entries != 1 and entries != width:
        raise ValueError(f"{name} has {entries} entries; it must have 1, or one for each of the {width} features")
    return value


def _within(value: float | Tensor | None, factor: float) -> bool | None:
    if value is None:
        return True
    if not isinstance(value, Tensor):
        return 1 / factor <= value <= factor
    if not modes.is_readable(value):
        return None
    least, most = extremes(value) if value.numel() else (1, 1)
    return 1 / factor <= least and most <= factor


def _build(group: list[_Resolved], views: Views) -> Pass:
    first = group[0]
    per_feature = first.per_feature
    x1, x2 = views.of(first.columns, first.summand.period, first.period)
    measure, terms = first.summand.measure, [resolved.summand.term for resolved in group]
    rates = [one.summand.rate / x1.shape[-1] if one.summand.per_width else one.summand.rate for one in group]
    roots = [one.summand.term.of_root() for one in group if one.gamma is None]
    of_root = [term for term in roots if term is not None]
    if measure.root is not None and len(of_root) == len(terms):
        measure, terms, rates = measure.root, of_root, [rate**0.5 for rate in rates]
    if not measure.degree:
        raise NotImplementedError(f"{measure.__name__} declares no degree, by which a kernel could rescale it")
    unit: Any = None
    doubtful = [resolved for resolved in group if not resolved.ordinary]
    if doubtful:
        check_storage(x1, x2)
        dtype = widest(x1) if doubtful[0].ordinary is False else computing_dtype(x1, x2)
        x1, x2 = x1.to(dtype), None if x2 is None else x2.to(dtype)
        if measure.is_stationary:
            varying = [resolved for resolved in group if not resolved.summand.term.is_constant]
            unit = _power_of_two_unit(group[:1] if per_feature else varying, measure.degree, x1)
            divisor = unit.to(dtype)
            x1, x2 = x1 / divisor, None if x2 is None else x2 / divisor

    def inverse_power(lengthscale: Any, power: int) -> Any:
        return (lengthscale if unit is None else lengthscale / unit) ** -power

    settings: list[Any] = []
    for resolved, rate in zip(group, rates, strict=True):
        if resolved.gamma is not None:
            # One factor at a time, as the unit's power may overflow.
            rate = rate * (resolved.gamma if unit is None else _product(resolved.gamma, [unit] * measure.degree))
        elif resolved.lengthscale is not None and not per_feature:
            rate = rate * inverse_power(resolved.lengthscale, measure.degree)
        settings.append((resolved.scale, rate, resolved.shape))
    weights = inverse_power(first.lengthscale, 2 if measure.sums_squares else 1) if per_feature else None
    profile = Profile(tuple(terms), _table(settings, x1))
    return Pass(Points(x1), None if x2 is None else Points(x2), measure(weights=weights), profile)


def _product(first: Any, factors: Sequence[Any]) -> Any:
    for factor in factors:
        first = first * factor
    return first


def _power_of_two_unit(group: list[_Resolved], degree: int, points: Tensor) -> Tensor:
    """What to divide the points and extreme lengthscales by, or NaN if none suits all. A power of two is exact."""
    lengths = [one.lengthscale if one.gamma is None else one.gamma ** (-1 / degree) for one in group]
    lengths = [length.detach() if isinstance(length, Tensor) else constant(((length,),), points) for length in lengths]
    length = lengths[0]
    if len(lengths) == 1:
        return (length / length.clamp(1 / _ORDINARY, _ORDINARY)).log2().round().exp2()
    exponents = torch.stack(torch.broadcast_tensors(*lengths)).log2()
    least, most = exponents.amin(0), exponents.amax(0)
    middle, reach = (least + most) / 2, (most - least) / 2
    # The least shift that makes all ordinary, so that ordinary lengthscales leave the points as they are.
    slack = (math.log2(_ORDINARY) - reach).clamp(min=0)
    unit = (middle - middle.clamp(-slack, slack)).round().exp2()
    furthest = _ORDINARY_FLOAT64 if points.dtype is torch.float64 else _ORDINARY
    return torch.where(reach <= math.log2(furthest), unit, torch.nan)


def _table(settings: list[Any], points: Tensor) -> Tensor:
    cells = [cell for row in settings for cell in row]
    if not any([isinstance(cell, Tensor) for cell in cells]):  # noqa: C419
        return constant(tuple(settings), points)
    tensors = [cell if isinstance(cell, Tensor) else constant(((cell,),), points) for cell in cells]
    flat = torch.cat(torch.broadcast_tensors(*tensors), -1)
    return flat if len(settings) == 1 else flat.reshape(*flat.shape[:-2], len(settings), 3)
