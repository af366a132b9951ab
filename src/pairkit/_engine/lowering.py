"""Turns a kernel's terms into as few passes over the pairs as their distances allow."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pairkit import _modes
from pairkit._arguments import broadcast
from pairkit._backends import progress
from pairkit._engine.constants import constant, is_cacheable
from pairkit._engine.parameters import Parameter, current_value, extremes
from pairkit._engine.points import check_storage, common_batch, computing_dtype
from pairkit._engine.routing import run
from pairkit._formulas.job import Job
from pairkit._formulas.terms import EXPONENTIAL, MATERN, RATIONAL_QUADRATIC

# With a lengthscale within this factor of 1, a float32 square leaves its range only where k is 0 or k(0).
_ORDINARY = 2.0**30
# The same for a float64 square, whose exponents reach eight times as far.
_ORDINARY_FLOAT64 = _ORDINARY**8
# The largest coordinates for which no float32 distance overflows, at an ordinary lengthscale and at 1.
_SAFE_SCALED, _SAFE_UNSCALED = 2.0**24, 2.0**62
# Terms are added one by one, and then passes. Longer chains of float32 additions would pass the bound.
_MOST_TERMS, _MOST_ADDITIONS = 32, 48
# Elements below which a sum is not worth doing in place.
_SMALL = 2**14
_FIXED = frozenset([float, type(None)])


class Term(NamedTuple):
    """product(scales) * f(rate * gamma * measure(x / lengthscale, y / lengthscale), shape), with f named by kind."""

    measure: str
    kind: int
    rate: float = 1.0
    lengthscale: Parameter | None = None
    gamma: Parameter | None = None
    shape: tuple[str, Parameter] = ("", 0.0)  # with its name, for messages
    per_width: bool = False  # divides the rate by d
    scales: tuple[Parameter, ...] = ()


class Pass(NamedTuple):
    """The terms that share one distance, ready for any sink."""

    measure: str
    kinds: tuple[int, ...]
    x1: Tensor
    x2: Tensor | None
    weights: Tensor | None
    params: Tensor

    def run(
        self,
        sink: str,
        dtype: torch.dtype,
        option: float = 0.0,
        left: Tensor | None = None,
        right: Tensor | None = None,
    ) -> Tensor:
        job = Job(sink, self.measure, 0.0, self.kinds, option, dtype)
        return run(job, self.x1, self.x2, self.weights, self.params, left, right)


class _Resolved(NamedTuple):
    term: Term
    scale: Any
    lengthscale: Any
    gamma: Any
    shape: Any
    ordinary: bool | None  # None if the values cannot be looked at

    @property
    def per_feature(self) -> bool:
        return isinstance(self.lengthscale, Tensor) and self.lengthscale.shape[-1] != 1


def lower(
    terms: Sequence[Term], x1: Tensor, x2: Tensor | None, others: dict[str, Tensor | None], logarithm: bool = False
) -> list[Pass]:
    """`others` are the call's other matrices, whose batch dimensions must broadcast with these."""
    passes = fixed_passes(tuple(terms), x1.shape[-1], logarithm) if is_cacheable(x1) and are_fixed(terms) else None
    if passes is None or logarithm:
        largest = _SAFE_SCALED if logarithm else min([_largest_safe(term) for term in terms])
        if largest < math.inf and (_exceeds(x1, largest) or (x2 is not None and _exceeds(x2, largest))):
            x1, x2 = x1.double(), None if x2 is None else x2.double()
    if passes is None:
        return _lower(terms, x1, x2, others, logarithm)
    if others:
        _check_batches(x1, x2, others)
    return [Pass(part.measure, part.kinds, x1, x2, None, part.params) for part in passes]


def _check_batches(x1: Tensor, x2: Tensor | None, others: dict[str, Tensor | None]) -> None:
    """The points already fit each other."""
    for matrix in others.values():
        if matrix is not None and matrix.ndim > 2:
            common_batch({"the points": x1, "the other points": x2, **others})
            return


def _largest_safe(term: Term) -> float:
    """An overflowed distance is as good as an infinite one, except in a heavy tail or a lengthscale's gradient."""
    if term.kind == RATIONAL_QUADRATIC:
        return _SAFE_SCALED
    return _SAFE_UNSCALED if isinstance(term.lengthscale, Tensor) and term.lengthscale.requires_grad else math.inf


def _exceeds(points: Tensor, largest: float) -> bool:
    if points.dtype is torch.float64 or not (_modes.is_readable(points) and points.numel()):
        return False
    check_storage(points)
    least, most = extremes(points)
    if not math.isfinite(most - least):
        least, most = extremes(points.detach().nan_to_num(0.0, 0.0, 0.0))
    return max(-least, most) > largest


def are_fixed(terms: Sequence[Term]) -> bool:
    """Whether their passes depend on the values of no tensor."""
    for _, kind, _, lengthscale, gamma, shape, _, scales in terms:
        if kind == RATIONAL_QUADRATIC or not _FIXED.issuperset(map(type, (lengthscale, gamma, shape[1], *scales))):
            return False
    return True


@functools.lru_cache(maxsize=256)
def fixed_passes(terms: tuple[Term, ...], width: int, logarithm: bool = False) -> list[Pass] | None:
    """The passes of fixed terms, less their points, unless those must be rescaled. Small calls notice the work."""
    points = torch.empty(0, width, dtype=torch.float32, device="cpu")
    passes = _lower(terms, points, None, {}, logarithm)
    return passes if all(part.x1 is points for part in passes) else None


def _lower(
    terms: Sequence[Term], x1: Tensor, x2: Tensor | None, others: dict[str, Tensor | None], logarithm: bool = False
) -> list[Pass]:
    groups = _grouped(terms, x1)
    batched = dict(others)
    for index, resolved in enumerate([resolved for group in groups for resolved in group]):
        for place, value in enumerate(resolved[1:5]):
            if isinstance(value, Tensor) and value.ndim > 2:
                name = ("scale", "lengthscale", "gamma", resolved.term.shape[0])[place]
                batched[f"{name} of term {index + 1}"] = value
    _check_batches(x1, x2, batched)
    if logarithm and len(groups) > 1:
        # The logarithm of a pass that is 0 has no gradient, but the scale of a lone term can be kept outside it.
        groups = [part for group in groups for part in ([[one] for one in group] if _may_vanish(group) else [group])]
    return [_build(group, x1, x2) for group in groups]


def _grouped(terms: Sequence[Term], points: Tensor) -> list[list[_Resolved]]:
    """The terms that read each distance. A term with an extreme parameter has its own."""
    groups: list[list[_Resolved]] = []
    places: dict[tuple[str, Parameter], int] = {}
    for term in terms:
        resolved, place = _resolve(term, points), len(groups)
        if resolved.ordinary is not False:
            place = places.setdefault((term.measure, _key(term.lengthscale) if resolved.per_feature else None), place)
        if place == len(groups):
            groups.append([])
        groups[place].append(resolved)
    return [group[first : first + _MOST_TERMS] for group in groups for first in range(0, len(group), _MOST_TERMS)]


def _key(lengthscale: Parameter) -> Any:
    """A tensor is hashed by its identity and a tuple by its values, unless an export has made those symbols."""
    number = lengthscale
    while isinstance(number, tuple) and number:
        number = number[0]
    return id(lengthscale) if isinstance(number, torch.SymFloat) else lengthscale


def _may_vanish(group: list[_Resolved]) -> bool:
    """Whether all its scales could be 0 at once."""
    for resolved in group:
        scale = resolved.scale
        if (_modes.is_readable(scale) and scale.all()) if isinstance(scale, Tensor) else scale > 0:
            return False
    return True


def _resolve(term: Term, points: Tensor) -> _Resolved:
    scale: Any = 1.0
    for factor in term.scales:
        scale = scale * current_value("scale", factor, points)
    lengthscale = None if term.lengthscale is None else current_value("lengthscale", term.lengthscale, points)
    gamma = None if term.gamma is None else current_value("gamma", term.gamma, points)
    if isinstance(lengthscale, Tensor) and lengthscale.shape[-1] == 0 and not points.any():
        # Points with no features were given one, which is 0.
        lengthscale = torch.nn.functional.pad(lengthscale, (0, 1), value=1.0)
    # Not `in`, which torch.compile gets wrong for a dynamic width.
    if isinstance(lengthscale, Tensor) and lengthscale.shape[-1] != 1 and lengthscale.shape[-1] != points.shape[-1]:
        raise ValueError(
            f"lengthscale has {lengthscale.shape[-1]} entries; it must have 1, or one for each of the "
            f"{points.shape[-1]} features"
        )
    ordinary = _within(lengthscale, _ORDINARY) if gamma is None else _within(gamma, _ORDINARY**2)
    shape = current_value(*term.shape, points)
    if term.kind == RATIONAL_QUADRATIC and _within(shape, _ORDINARY) is False:
        ordinary = False
    return _Resolved(term, scale, lengthscale, gamma, shape, ordinary)


def _within(value: float | Tensor | None, factor: float) -> bool | None:
    if value is None:
        return True
    if not isinstance(value, Tensor):
        return 1 / factor <= value <= factor
    if not _modes.is_readable(value):
        return None
    least, most = extremes(value) if value.numel() else (1, 1)
    return 1 / factor <= least and most <= factor


def _build(group: list[_Resolved], x1: Tensor, x2: Tensor | None) -> Pass:
    first = group[0]
    measure, kinds = first.term.measure, tuple([resolved.term.kind for resolved in group])
    if kinds == (MATERN,) * len(kinds):
        # Matérn 1/2 has its full slope however close two points are, so their squares must not underflow.
        measure, kinds = "euclidean", (EXPONENTIAL,) * len(kinds)
    unit: Any = None
    doubtful = [resolved for resolved in group if not resolved.ordinary]
    if doubtful:
        check_storage(x1, x2)
        dtype = torch.float64 if doubtful[0].ordinary is False else computing_dtype(x1, x2)
        x1, x2 = x1.to(dtype), None if x2 is None else x2.to(dtype)
        if first.term.measure != "dot":
            unit = _power_of_two_unit(group[:1] if first.per_feature else group, x1)
            x1, x2 = x1 / unit.to(dtype), None if x2 is None else x2 / unit.to(dtype)

    def inverse_power(lengthscale: Any, squared: bool) -> Any:
        return (lengthscale if unit is None else lengthscale / unit) ** (-2 if squared else -1)

    settings: list[Any] = []
    for resolved in group:
        rate: Any = resolved.term.rate / x1.shape[-1] if resolved.term.per_width else resolved.term.rate
        if resolved.gamma is not None:
            rate = rate * (resolved.gamma if unit is None else resolved.gamma * unit * unit)
        elif resolved.lengthscale is not None and not first.per_feature:
            rate = rate * inverse_power(resolved.lengthscale, measure == "squared")
        settings.append((resolved.scale, rate, resolved.shape))
    weights = inverse_power(first.lengthscale, measure != "cityblock") if first.per_feature else None
    return Pass(measure, kinds, x1, x2, weights, _table(settings, x1))


def _power_of_two_unit(group: list[_Resolved], points: Tensor) -> Tensor:
    """What to divide the points and extreme lengthscales by, or NaN if none suits all. A power of two is exact."""
    lengths = [resolved.lengthscale if resolved.gamma is None else resolved.gamma**-0.5 for resolved in group]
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
    widest = _ORDINARY_FLOAT64 if points.dtype is torch.float64 else _ORDINARY
    return torch.where(reach <= math.log2(widest), unit, torch.nan)


def _table(settings: list[Any], points: Tensor) -> Tensor:
    cells = [cell for row in settings for cell in row]
    if not any([isinstance(cell, Tensor) for cell in cells]):  # noqa: C419
        return constant(tuple(settings), points)
    tensors = [cell if isinstance(cell, Tensor) else constant(((cell,),), points) for cell in cells]
    flat = torch.cat(torch.broadcast_tensors(*tensors), -1)
    return flat if len(settings) == 1 else flat.reshape(*flat.shape[:-2], len(settings), 3)


def add_passes(
    passes: Sequence[Pass],
    sink: str,
    dtype: torch.dtype,
    option: float = 0.0,
    left: Tensor | None = None,
    right: Tensor | None = None,
    title: str = "",
) -> Tensor:
    """The result of a sink that is linear in the kernel, rounded once. A title shows a progress bar."""
    if len(passes) == 1 and not title:
        return passes[0].run(sink, dtype, option, left, right)
    additions = len(passes) + max([len(part.kinds) for part in passes])
    wide = torch.promote_types(dtype, torch.float32 if additions <= _MOST_ADDITIONS else torch.float64)
    total: list[Tensor] = []

    def add(part: Pass) -> None:
        values = part.run(sink, wide, option, left, right)
        total.append(_added(total.pop(), values) if total else values)

    progress.each(title, passes, add)
    return total[0] if dtype is wide else total[0].to(dtype)


def _added(total: Tensor, values: Tensor) -> Tensor:
    """Their sum, in the memory of either if possible. Backward reads neither."""
    # Asking whether memory may be reused takes longer than a small sum.
    if not _modes.is_observed() and total.numel() + values.numel() > _SMALL and _modes.is_eager(total, values):
        shape = broadcast([total.shape, values.shape])
        if total.shape == shape:
            return total.add_(values)
        if values.shape == shape:
            return values.add_(total)
    return total + values
