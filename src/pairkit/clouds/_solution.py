"""A Sinkhorn divergence's values and gradients, found outside autograd and every transform."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pairkit._backends.progress import reporting
from pairkit._dispatch import modes
from pairkit._dispatch.floats import widest
from pairkit._inputs.layout import Layout
from pairkit.clouds._annealing import anneal, blurs_down_to, converge
from pairkit.clouds._cloud import Cloud
from pairkit.clouds._convergence import Outcome
from pairkit.clouds._extent import Extent, extent_of
from pairkit.clouds._transport import Mass, Side, Transport

# The most blurs that the sets may span, for annealing alone to be left in float32.
_MOST_BLURS = 4096


@dataclass(eq=False, frozen=True, slots=True)
class Problem:
    blur: float
    p: int
    tol: float | None
    most: int  # iterations
    title: str  # of a progress bar
    layouts: tuple[Layout | None, Layout | None]
    needed: list[int]  # the places of the inputs whose gradients are wanted


def solve(problem: Problem, inputs: Sequence[Tensor]) -> tuple[Outcome, list[Tensor]]:
    """From x, y and their weights: the values, which of them NaN has spoilt, and each set's gradients, or else 0."""
    # A transform unwraps only the tensors among the arguments.
    offsets = [None if layout is None else layout.offsets for layout in problem.layouts]
    worst, *results = _Solution.apply(problem, *[tensor.detach() for tensor in inputs], *offsets)
    return worst, results


class _Solution(torch.autograd.Function):
    @staticmethod
    def forward(problem: Problem, *tensors: Any) -> tuple[Outcome | Tensor, ...]:
        masses = []
        for side, layout in enumerate(problem.layouts):
            points, weights, offsets = tensors[side::2]
            cloud = Cloud(points, None if layout is None else replace(layout, offsets=offsets))
            masses.append(Mass(cloud, weights, side in problem.needed))
        # The caller's checkpointing must not see the solver's private graphs.
        hiding = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
        with hiding if modes.saved_tensors_are_hooked() else contextlib.nullcontext():
            return _solved(problem, masses)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.mark_non_differentiable(*output[1:])

    @staticmethod
    def vmap(info: Any, in_dims: Any, *inputs: Any) -> tuple[tuple[Outcome | Tensor, ...], tuple[int | None, ...]]:
        """One sample at a time, as the sets of a batch would share their blurs."""
        mapped = list(zip(inputs, in_dims, strict=True))
        samples = [
            _Solution.apply(*[given if dim is None else given.select(dim, at) for given, dim in mapped])
            for at in range(info.batch_size)
        ]
        outcomes, *results = zip(*samples, strict=True)
        return (max(outcomes), *map(torch.stack, results)), (None, *[0] * len(results))


def _solved(problem: Problem, masses: list[Mass]) -> tuple[Outcome | Tensor, ...]:
    extent, points, worst = extent_of(masses), masses[0].cloud.points, Outcome()
    blurs = blurs_down_to(problem.blur, extent.whole)
    dtype = widest(points) if _needs_digits(problem, extent) else points.dtype
    transports = [Transport(problem.p, min(blurs), dtype, *ends) for ends in (masses, masses[:1], masses[1:])]
    with reporting(problem.title) as report:
        if problem.tol is None:
            anneal(transports, blurs, report)
        else:
            worst = converge(transports, blurs, problem.tol, problem.most, report)
    sides = [(cross, own.sides[0]) for cross, own in zip(transports[0].sides, transports[1:], strict=True)]
    # ε is applied as two factors, as the square of a blur may be out of range.
    blur, rest = problem.blur, problem.blur ** (problem.p - 1)
    value = torch.stack([cross.cost() - own.cost() for cross, own in sides]).sum(0) * blur * rest
    is_empty = masses[0].is_empty | masses[1].is_empty
    # Only the tolerance makes a converged value negative.
    value = torch.where(is_empty, torch.nan, value if problem.tol is None else value.clamp(min=0))
    gradients = [
        (_of_points if place < 2 else _of_weights)(*sides[place % 2], ~value.isnan(), blur) * rest
        for place in problem.needed
    ]
    return worst, value, value.isnan() & ~is_empty, *gradients


def _needs_digits(problem: Problem, extent: Extent) -> bool:
    # A blur beyond a pair of sets' diameter leaves their shape in the kernel's last digits. So do the first blurs for
    # all the rows beside a far one, and annealing alone never mends that.
    return problem.blur > extent.least or (problem.tol is None and extent.whole > _MOST_BLURS * problem.blur)


def _of_points(cross: Side, own: Side, has_value: Tensor, factor: float) -> Tensor:
    is_kept = cross.mass.cloud.spread(has_value).unsqueeze(-1)
    return torch.where(is_kept, cross.points_gradient(factor) - own.points_gradient(factor), 0)


def _of_weights(cross: Side, own: Side, has_value: Tensor, factor: float) -> Tensor:
    gradient = cross.mass.weights_gradient(cross.target - own.target) * factor
    is_padding = ~cross.mass.counts & ~gradient.to(cross.points.dtype).isfinite()
    return torch.where(cross.mass.cloud.spread(has_value) & ~is_padding, gradient, 0)
