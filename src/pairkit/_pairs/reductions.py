"""What is done with the pairs' values."""

import math
from collections.abc import Callable
from typing import ClassVar, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from pairkit._pairs.arithmetic import widen
from pairkit._pairs.masking import shielded
from pairkit._pairs.operation import Gradients, Operation, PairSet, Points, Reduction
from pairkit._pairs.pairsets import ALL, All, Listed, Rowwise, Segments, Sets, SetTriangles, Triangle, gathered
from pairkit._pairs.shapes import condensed_start
from pairkit._pairs.sums import product, spread, summed, sums_by_owner
from pairkit._pairs.terms import Form
from pairkit._pairs.values import pair_values


class Dense(Reduction, name="dense"):
    """Stores each value, with a line for each row of x1."""

    centred: bool = False  # asks for k - k(0) in place of k

    takes = (All, Listed, Rowwise)

    @property
    def form(self) -> Form:
        return "centred" if self.centred else "value"

    def shape(self, operation: Operation) -> tuple[int, int]:
        return operation.x1.data.shape[-2], operation.pairs.partners(operation)

    def formula(self, operation: Operation, begin: int, end: int) -> Tensor:
        return operation.pairs.values(operation, begin, end)

    def is_mirrored(self, operation: Operation) -> bool:
        return operation.pairs.is_symmetric(operation)


DENSE = Dense()


class Condensed(Reduction, name="condensed"):
    """Stores a triangle that has no diagonal as one line, in SciPy's order."""

    takes = (Triangle,)
    axis = -1

    def shape(self, operation: Operation) -> tuple[int, int]:
        n = operation.x1.count
        return 1, n * (n - 1) // 2

    def formula(self, operation: Operation, begin: int, end: int) -> Tensor:
        values = operation.pairs.values(operation, begin, end)
        i, j = torch.triu_indices(end - begin, values.shape[-1], 1, device=values.device)
        return values[..., i, j].unsqueeze(-2)

    def start(self, n: int, row: int) -> int:
        return condensed_start(n, row)


CONDENSED = Condensed()


class Packed(Reduction, name="packed"):
    """Stores a triangle and its diagonal as one line, in LAPACK's rectangular full packed layout."""

    takes = (Triangle,)
    axis = -1

    def shape(self, operation: Operation) -> tuple[int, int]:
        n = operation.x1.count
        return 1, n * (n + 1) // 2

    def formula(self, operation: Operation, begin: int, end: int) -> Tensor:
        """Its rows are the columns of LAPACK's array: part of a row of the trailing block, then a leading column."""
        x, n = operation.x1.data, operation.x1.count
        odd, half = n % 2, (n + 1) // 2
        leading = pad(ALL.values(operation, begin, end), (1 - odd, 0))
        trailing = pair_values(operation, x[..., half - odd + begin : half - odd + end, :], x[..., half:, :])
        trailing = pad(trailing, (0, half + 1 - odd))
        return (leading.triu(begin + 1 - odd) + trailing.tril(begin - odd)).flatten(-2).unsqueeze(-2)

    def rows(self, n: int) -> int:
        return (n + 1) // 2

    def start(self, n: int, row: int) -> int:
        return row * (n + 1 - n % 2)


class PackedUpdate(Reduction, name="packed_update"):
    """Adds factor * value to the entries (i, j >= i) of a packed matrix. That is in place, so it has no formula."""

    order: int  # the matrix's
    first_i: int  # at which x1 starts
    first_j: int  # at which x2 starts
    factor: float


class Matmul(Reduction, name="matmul"):
    """K @ v"""

    v: Tensor  # (..., m, c)
    centred: bool = False  # asks for k - k(0) in place of k

    takes = (All, Sets)

    @property
    def form(self) -> Form:
        return "centred" if self.centred else "value"

    def shape(self, operation: Operation) -> tuple[int, int]:
        return operation.x1.count, self.v.shape[-1]

    def formula(self, operation: Operation, begin: int, end: int) -> Tensor:
        values, own = operation.pairs.values(operation, begin, end), operation.pairs.own_partners(begin, end)
        v = widen(self.v) if own is None else gathered(own, self.v)
        if own is None:
            return shielded(lambda rows: product(rows, v), values)
        return shielded(lambda rows: product(rows.unsqueeze(-2), v).squeeze(-2), values)

    def pull_back(
        self, operation: Operation, upstream: Tensor, gradients: Gradients, compute: Callable[[Operation], Tensor]
    ) -> Gradients:
        if (of_v := gradients.get("v")) is not None:
            of_v.copy_(self._transposed_product(operation, upstream, compute).sum_to_size(of_v.shape))
        return {name: gradient for name, gradient in gradients.items() if gradient is not of_v}

    def _transposed_product(
        self, operation: Operation, upstream: Tensor, compute: Callable[[Operation], Tensor]
    ) -> Tensor:
        """Kᵀ @ upstream, to which a row whose upstream is 0 adds 0, whatever it holds."""
        turned, dtype = Matmul(upstream, self.centred), torch.promote_types(operation.dtype, torch.float32)
        pairs, measure = operation.pairs.transposed(), operation.measure

        def times(rows: Points | None) -> Tensor:
            return compute(Operation(operation.second, rows, pairs, measure, operation.profile, turned, dtype))

        # Masking costs a copy of the points, and the symmetry of one set.
        if upstream.is_cpu and math.isfinite((plain := times(operation.x2 and operation.x1)).sum()):
            return plain
        pulled = upstream.any(-1, keepdim=True)
        is_reached = operation.pairs.meets_any(pulled, operation.second.count)
        return torch.where(is_reached, times(Points(torch.where(pulled, operation.x1.data, 0))), 0)


class LogSumExp(Reduction, name="logsumexp"):
    """Two columns that add up to log Σ k exp(bias): the largest term, as a constant, and the rest.

    Far in the tails their sum has too few digits to give a back end's backward its weights.
    """

    bias: Tensor | None = None  # (..., m, 1)

    takes = (All, Sets)
    needs_result = True

    @property
    def form(self) -> Form:
        return "log"

    def shape(self, operation: Operation) -> tuple[int, int]:
        return operation.x1.count, 2

    def formula(self, operation: Operation, begin: int, end: int) -> Tensor:
        logs, own = operation.pairs.values(operation, begin, end), operation.pairs.own_partners(begin, end)
        if own is not None:
            logs = torch.where(own.counts, logs, -torch.inf)
        if self.bias is not None:
            bias = widen(self.bias).mT if own is None else gathered(own, self.bias).squeeze(-1)
            logs = torch.where(bias == -torch.inf, -torch.inf, logs + spread(bias, logs))
        peak = pad(logs.detach(), (0, 1), value=torch.finfo(logs.dtype).min).amax(-1, keepdim=True)
        is_empty = (logs == -torch.inf).all(-1, keepdim=True)

        def rest(rows: Tensor) -> Tensor:
            below_peak = torch.where(rows == torch.inf, 0, rows - peak.nan_to_num(0.0, torch.inf, 0.0))
            return torch.where(is_empty, 1, summed(below_peak.exp(), keepdim=True)).log()

        return torch.cat([peak, torch.where(is_empty, -torch.inf, shielded(rest, logs))], -1)


class Contrast(Reduction, name="contrast"):
    """Σ aᵢ aⱼ (withinⱼ if i and j are in one group, else -1) (kᵢⱼ - k(0)): the sum behind every MMD.

    A pair off the diagonal counts for (j, i) too.
    """

    members: Tensor  # (..., n, 3), in the widest float: a, within (the same throughout a group) and the group

    takes: ClassVar[tuple[type[PairSet], ...]] = (Triangle, Segments)
    axis = None
    is_scalar = True

    @property
    def form(self) -> Form:
        return "centred"

    def shape(self, operation: Operation) -> tuple[int, int]:
        return 1, 1

    def formula(self, operation: Operation, begin: int, end: int) -> Tensor:
        rows, columns = self.members[..., begin:end, :], self.members[..., begin:, :].mT
        together = rows[..., 2:] == columns[..., 2:, :]
        sign = torch.where(together, spread(columns[..., 1:2, :], together), -1)
        factors = spread(rows[..., :1], sign) * spread(columns[..., :1, :], sign) * sign
        values = operation.pairs.values(operation, begin, end)
        counted = values + values.triu(1)
        return shielded(lambda k: summed((k * factors).flatten(-2), keepdim=True).unsqueeze(-1), counted)


class Contrasts(Contrast, name="contrasts"):
    """The same sum within each set, as a line for each."""

    takes = (SetTriangles,)
    is_scalar = False

    def shape(self, operation: Operation) -> tuple[int, int]:
        return cast(Sets, operation.pairs).cuts.shape[-2] - 1, 1

    def formula(self, operation: Operation, begin: int, end: int) -> Tensor:
        pairs = cast(SetTriangles, operation.pairs)
        own, numbers = pairs.own_partners(begin, end), torch.arange(begin, end, device=self.members.device)
        rows, (weights, within, groups) = self.members[..., begin:end, :], gathered(own, self.members).unbind(-1)
        factors = spread(rows[..., :1], weights) * weights * torch.where(rows[..., 2:] == groups, within, -1)
        values = pairs.values(operation, begin, end)
        counted = torch.where(own.indices == numbers.unsqueeze(-1), values, 2 * values)
        by_row = shielded(lambda k: summed(k * torch.where(own.counts, factors, 0), keepdim=True), counted)
        return sums_by_owner(by_row, pairs.owners(begin, end), self.shape(operation)[0])
