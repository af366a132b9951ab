"""Turns a kernel's terms into as few passes over the pairs as their distances allow."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pairkit._backends import progress
from pairkit._engine import modes
from pairkit._engine.constants import constant
from pairkit._engine.parameters import Parameter, current_value, extremes
from pairkit._engine.points import common_batch, computing_dtype
from pairkit._engine.routing import run
from pairkit._formulas.job import Job

# With a lengthscale within this factor of 1, a float32 square leaves its range only where k is 0 or k(0).
_ORDINARY = 2.0**30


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


def lower(terms: Sequence[Term], x1: Tensor, x2: Tensor | None, others: dict[str, Tensor | None]) -> list[Pass]:
    """`others` are the call's other matrices, whose batch dimensions must broadcast with these."""
    groups: list[list[_Resolved]] = []
    for term in terms:
        resolved = _resolve(term, x1)
        for group in groups:
            if _share_distance(group[0], resolved):
                group.append(resolved)
                break
        else:
            groups.append([resolved])
    batched = {
        f"{name} of term {index + 1}": value
        for index, resolved in enumerate([resolved for group in groups for resolved in group])
        for name, value in zip(("scale", "lengthscale", "gamma", resolved.term.shape[0]), resolved[1:5], strict=True)
        if isinstance(value, Tensor) and value.ndim > 2
    }
    if batched or others:
        common_batch({"the points": x1, "the other points": x2, **others, **batched})
    return [_build(group, x1, x2) for group in groups]


def _resolve(term: Term, points: Tensor) -> _Resolved:
    scale: Any = 1.0
    for factor in term.scales:
        scale = scale * current_value("scale", factor, points)
    lengthscale = None if term.lengthscale is None else current_value("lengthscale", term.lengthscale, points)
    gamma = None if term.gamma is None else current_value("gamma", term.gamma, points)
    if isinstance(lengthscale, Tensor) and lengthscale.shape[-1] not in (1, points.shape[-1]):
        raise ValueError(
            f"lengthscale has {lengthscale.shape[-1]} entries; it must have 1, or one for each of the "
            f"{points.shape[-1]} features"
        )
    ordinary = _within(lengthscale, _ORDINARY) if gamma is None else _within(gamma, _ORDINARY**2)
    return _Resolved(term, scale, lengthscale, gamma, current_value(*term.shape, points), ordinary)


def _within(value: float | Tensor | None, factor: float) -> bool | None:
    if value is None:
        return True
    if not isinstance(value, Tensor):
        return 1 / factor <= value <= factor
    if not modes.is_readable(value):
        return None
    least, most = extremes(value) if value.numel() else (1, 1)
    return 1 / factor <= least and most <= factor


def _share_distance(a: _Resolved, b: _Resolved) -> bool:
    if a.term.measure != b.term.measure or a.ordinary is False or b.ordinary is False:
        return False
    if not (a.per_feature or b.per_feature):
        return True
    first, second = a.term.lengthscale, b.term.lengthscale
    return first is second or (isinstance(first, tuple) and isinstance(second, tuple) and first == second)


def _build(group: list[_Resolved], x1: Tensor, x2: Tensor | None) -> Pass:
    first = group[0]
    exponent = 2 if first.term.measure == "squared" else 1
    unit: Any = None
    doubtful = [resolved for resolved in group if not resolved.ordinary]
    if doubtful:
        dtype = torch.float64 if doubtful[0].ordinary is False else computing_dtype(x1, x2)
        x1, x2 = x1.to(dtype), None if x2 is None else x2.to(dtype)
        if first.term.measure != "dot":
            unit = _power_of_two_unit(doubtful[0], x1)
            x1, x2 = x1 / unit.to(dtype), None if x2 is None else x2 / unit.to(dtype)

    def inverse_power(lengthscale: Any) -> Any:
        return (lengthscale if unit is None else lengthscale / unit) ** -exponent

    settings: list[Any] = []
    for resolved in group:
        rate: Any = resolved.term.rate / x1.shape[-1] if resolved.term.per_width else resolved.term.rate
        if resolved.gamma is not None:
            rate = rate * (resolved.gamma if unit is None else resolved.gamma * unit * unit)
        elif resolved.lengthscale is not None and not first.per_feature:
            rate = rate * inverse_power(resolved.lengthscale)
        settings.append((resolved.scale, rate, resolved.shape))
    weights = inverse_power(first.lengthscale) if first.per_feature else None
    kinds = tuple([resolved.term.kind for resolved in group])
    return Pass(first.term.measure, kinds, x1, x2, weights, _table(settings, x1))


def _power_of_two_unit(resolved: _Resolved, points: Tensor) -> Tensor:
    """What to divide the points and an extreme lengthscale by. A power of two rounds neither."""
    length = resolved.lengthscale if resolved.gamma is None else resolved.gamma**-0.5
    length = length.detach() if isinstance(length, Tensor) else constant(((length,),), points)
    return (length / length.clamp(1 / _ORDINARY, _ORDINARY)).log2().round().exp2()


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
    wide = torch.promote_types(dtype, torch.float32)
    parts = progress.each(title, passes, lambda part: part.run(sink, wide, option, left, right))
    return sum(parts[1:], parts[0]).to(dtype)
