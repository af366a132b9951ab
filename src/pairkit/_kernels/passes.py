"""Runs a kernel's passes over the pairs, and adds them up."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pairkit._backends import progress
from pairkit._dispatch import modes
from pairkit._dispatch.floats import widest
from pairkit._engine.request import run
from pairkit._engine.several import sum_of
from pairkit._pairs.measures import Measure
from pairkit._pairs.operation import Operation, PairSet, Points, Reduction
from pairkit._pairs.shapes import broadcast
from pairkit._pairs.sums import rounding_error
from pairkit._pairs.terms import Profile

# Terms are added one by one, and then passes. A longer chain of float32 additions would pass the bound.
_MOST_ADDITIONS = 48
# Elements below which a sum is not worth doing in place.
_SMALL = 2**14


@dataclass(eq=False, slots=True)
class Pass:
    """The summands that share one distance, or a product of such sums, ready for any pair set and reduction."""

    x1: Points
    x2: Points | None
    measure: Measure
    profile: Profile

    def operation(self, pairs: PairSet, reduction: Reduction, dtype: torch.dtype) -> Operation:
        return Operation(self.x1, self.x2, pairs, self.measure, self.profile, reduction, dtype)

    def unscaled(self) -> tuple[Tensor, "Pass"]:
        """The product of the scales of the terms that are alone in their sums, (..., 1), and the pass without them."""
        params = self.profile.params
        scale, sums = params.new_ones(1), []
        for rows in params.split([factor.terms for factor in self.measure.parts()] or [len(self.profile.terms)], -2):
            if rows.shape[-2] == 1:
                scale, rows = scale * rows[..., 0, :1], torch.nn.functional.pad(rows[..., 1:], (1, 0), value=1.0)
            sums.append(rows)
        return scale, Pass(self.x1, self.x2, self.measure, Profile(self.profile.terms, torch.cat(sums, -2)))

    def diagonal(self) -> "Pass":
        """With each point as a set of its own, along one more batch dimension."""
        measure, profile = self.measure, self.profile
        if measure.weights is not None:
            measure = measure.holding({"weights": measure.weights.unsqueeze(-3)})
        return Pass(
            Points(self.x1.data.unsqueeze(-2)), None, measure, Profile(profile.terms, profile.params.unsqueeze(-3))
        )


def diagonal_of(matrices: Sequence[Operation], dtype: torch.dtype, backend: str) -> Tensor:
    """Of the sum of some passes' dense matrices over one set, as (..., n, 1), outside autograd."""
    alone = []
    for part in matrices:
        assert part.profile is not None
        points = Pass(part.x1, None, part.measure, part.profile).diagonal()
        alone.append(points.operation(part.pairs, part.reduction, dtype).detached())
    return sum_of(alone, backend).squeeze(-1)


def add_passes(
    passes: Sequence[Pass], pairs: PairSet, reduction: Reduction, dtype: torch.dtype, title: str = ""
) -> Tensor:
    """The result of a reduction that is linear in the kernel, rounded once. A title shows a progress bar."""
    if len(passes) == 1 and not title:
        return run(passes[0].operation(pairs, reduction, dtype))
    additions = len(passes) + max([len(part.profile.terms) for part in passes])
    is_long = additions > _MOST_ADDITIONS
    wide = torch.promote_types(dtype, widest(passes[0].x1.data) if is_long else torch.float32)
    compensates = is_long and wide is torch.float32
    # The sum so far, and then its rounding error if that is kept.
    total: list[Tensor] = []

    def add(part: Pass) -> None:
        values = run(part.operation(pairs, reduction, wide))
        if compensates and total:
            rounded = total[0] + values
            total[:] = rounded, sum(total[1:], rounding_error(total[0], values, rounded))
        else:
            total.append(_added(total.pop(), values) if total else values)

    progress.each(title, passes, add)
    result = total[0] + total[1] if len(total) > 1 else total[0]
    return result if dtype is wide else result.to(dtype)


def _added(total: Tensor, values: Tensor) -> Tensor:
    """Their sum, in the memory of either if possible. Backward reads neither."""
    # Asking whether memory may be reused takes longer than a small sum.
    if not modes.is_observed() and total.numel() + values.numel() > _SMALL and modes.is_eager(total, values):
        shape = broadcast([total.shape, values.shape])
        if total.shape == shape:
            return total.add_(values)
        if values.shape == shape:
            return values.add_(total)
    return total + values
