"""The native entry: takes a plain eager call on the CPU past the checks, the operation and the router.

It gives None for whatever it does not recognise, and raises nothing of its own. The caller then takes the usual route.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from pairkit import _native
from pairkit._backends import admits_entry, cpu
from pairkit._dispatch import modes
from pairkit._dispatch.modes import allocate_on_cpu
from pairkit._engine.request import pull_back
from pairkit._inputs.extents import check_storage
from pairkit._pairs.measures import Measure
from pairkit._pairs.operation import Operation, PairSet, Points, Reduction
from pairkit._pairs.terms import Profile


@dataclass(eq=False, slots=True)
class Outline:
    """An operation without its points. Any tensors that it holds are constants."""

    pairs: PairSet
    measure: Measure
    profile: Profile | None
    reduction: Reduction
    dropped: int = 0  # how many of the result's last two dimensions the caller does not see, from the first
    single_rows: bool = False  # the points are (..., d), and each is a batch entry
    axis: int = -1  # where the caller says that single rows have their features

    def around(self, x1: Tensor, x2: Tensor | None = None) -> Operation:
        if self.single_rows:
            x1, x2 = x1.unsqueeze(-2), None if x2 is None else x2.unsqueeze(-2)
        first, second = Points(x1), None if x2 is None else Points(x2)
        return Operation(first, second, self.pairs, self.measure, self.profile, self.reduction, x1.dtype)


class Setting:
    """An object that never changes, so that an outline may be kept for it."""


Recipe: TypeAlias = Callable[..., Outline | None]
_IMMUTABLE = (Setting, bool, int, float, str, type(None))


def recipe(make: Recipe) -> Recipe:
    """Keeps the outlines that a function makes from a call's settings. Where it refuses those, it may raise."""

    @functools.lru_cache(maxsize=64, typed=True)
    def kept(*settings: Any) -> Outline | None:
        if not all([isinstance(setting, _IMMUTABLE) for setting in settings]):  # noqa: C419
            raise TypeError("a setting may change")
        with torch.inference_mode(False):
            return make(*settings)

    return kept


def enter(recipe: Recipe, x1: Any, x2: Any, *settings: Any) -> Tensor | None:
    if not admits_entry():
        return None
    try:
        outline = recipe(*settings)
    except (TypeError, ValueError):
        return None
    if outline is None:
        return None
    if x2 is x1 and not outline.single_rows:
        x2 = None
    result = _native.module.enter(outline, x1, x2, allocate_on_cpu, torch.get_num_threads())
    if result is None or not (x1.requires_grad or (x2 is not None and x2.requires_grad)) or not torch.is_grad_enabled():
        return result
    return _record((outline, result), x1, x2)


class _Entered(torch.autograd.Function):
    """Gives a finished result its backward."""

    @staticmethod
    def forward(ctx: Any, finished: tuple[Outline, Tensor], x1: Tensor, x2: Tensor | None) -> Tensor:
        outline, result = finished
        is_read = outline.profile is None and outline.measure.reuses_result and x1.shape[-1] >= cpu.REUSE_WIDTH
        # Not a saved tensor: editing the result in place must cost a recomputation, not raise.
        kept = result.detach() if is_read and not modes.saved_tensors_are_hooked() else None
        ctx.outline, ctx.kept = outline, kept
        ctx.save_for_backward(x1, x2)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (x1, x2), (_, of_x1, of_x2) = ctx.saved_tensors, ctx.needs_input_grad
        if modes.is_unwatched() and not torch.is_grad_enabled():
            kept, ctx.kept = ctx.kept, None
            if kept is not None and modes.edit_count(kept):
                kept = None
            threads = torch.get_num_threads()
            found = _native.module.enter_backward(
                ctx.outline, x1, x2, kept, upstream, of_x1, of_x2, allocate_on_cpu, threads
            )
            if found is not None:
                return found
        return None, *_routed_backward(ctx.outline, x1, x2, {"x1": of_x1, "x2": of_x2}, upstream)


_record = modes.apply_outside_transforms(_Entered)


def _routed_backward(
    outline: Outline, x1: Tensor, x2: Tensor | None, needed: dict[str, bool], upstream: Tensor
) -> list[Tensor | None]:
    check_storage(x1, x2)
    operation = outline.around(x1, x2)
    for dim in (-2, -1)[: outline.dropped][::-1]:
        upstream = upstream.unsqueeze(dim)
    names = list(operation.tensors())
    found = dict(
        zip(names, pull_back(operation, "", [needed.get(name, False) for name in names], upstream), strict=True)
    )
    gradients = [found.get(name) for name in needed]
    return [g.squeeze(-2) if g is not None and outline.single_rows else g for g in gradients]
