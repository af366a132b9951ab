"""The launch of a kernel that visits each point's partners."""

import copy
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from pairkit._backends.triton.digits import Digits
from pairkit._backends.triton.expansion import expansion_of
from pairkit._backends.triton.launch import Batch, Inputs, blocks, count_splits, launch_for, narrowed
from pairkit._backends.triton.measures import measure_parameter
from pairkit._backends.triton.pairsets import coverage
from pairkit._backends.triton.spec import Spec
from pairkit._backends.triton.totals import new_totals
from pairkit._pairs.operation import Operation

# Such a kernel starts with `first`, `inputs`, n, m, d, `begin` and `splits`: its n own points meet the partners from
# `begin` to m. It is not compiled anew for the values of these. A round n lets loads and stores be wide.
SIZES = ["first", "m", "d", "begin", "splits"]
# Elements of points that are not worth a launch to transpose.
_SMALL = 2**14


class Walk:
    """A launch in which each program owns a panel of points, and visits its share of their partners."""

    def __init__(
        self,
        operation: Operation,
        spec: Spec,
        batch: Batch,
        owns_x1: bool = True,
        scratch: int = 0,
        digits: tuple[Digits, Digits] | None = None,
    ) -> None:
        """Each split needs `scratch` elements for each own point. `digits` are those of x1 and x2, to expand."""
        order = 1 if owns_x1 else -1
        own, partners = (operation.x1.data, operation.second.data)[::order]
        self.spec, self.batch, self.owns_x1 = spec, batch, owns_x1
        (self.n, self.d), self.begin, self.m = own.shape[-2:], 0, partners.shape[-2]
        sets = coverage(operation).sets
        self._sets = sets if sets is None or owns_x1 else sets.transposed()
        met = self.m if self._sets is None else min(self.m, self._sets.longest_second)
        self._panels, steps = batch.outputs * blocks(self.n, spec.columns), batch.summed * blocks(met, spec.rows)
        self.splits = count_splits(self._panels * spec.warps, steps, batch.outputs * self.n * scratch)
        number = measure_parameter(operation)
        # Adjacent threads read one feature of adjacent own points, so many of them are laid out that way.
        transposes = (spec.unroll > 1 or spec.measure.costly) and own.numel() > _SMALL
        self.inputs = Inputs(
            batch.sizes,
            batch.matrix(own.mT.contiguous().mT if transposes else own),
            batch.matrix(partners),
            batch.matrix(narrowed(operation.measure.weights, spec)),
            None if operation.profile is None else batch.matrix(operation.profile.params),
            None if number is None else own.new_full((1,), number, dtype=torch.float64),
            None if digits is None else expansion_of(digits[::order], own, batch),
        )

    @cached_property
    def ranges(self) -> Tensor | None:
        """(n, 2): where each own point's partners begin and end, unless it meets them all."""
        return None if self._sets is None else torch.stack(self._sets.ranges(0, self.n), -1)

    def over(self, begin: int, end: int, measured: Tensor | None = None) -> Self:
        """The same for some of the partners, whose measures may be given, with a column for each own point."""
        walk = copy.copy(self)
        walk.begin, walk.m, walk.inputs = begin, end, self.inputs._replace(measured=self.batch.matrix(measured))
        return walk

    def totals(self, width: int) -> Tensor:
        """For `width` sums at each own point."""
        return new_totals(self.inputs.own.base, self.spec, *self.batch.kept, self.splits, width, self.n)

    def run(self, kernel: Any, *arguments: Any) -> None:
        sizes = self.n, self.m, self.d, self.begin, self.splits
        launch_for(self.spec, kernel, self._panels * self.splits, self.inputs, *sizes, *arguments)
