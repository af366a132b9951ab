"""Which pairs (i, j) of x1 and x2 an operation is over."""

from typing import Any, Self

import torch
from torch import Tensor

from pairkit._dispatch import modes
from pairkit._dispatch.floats import float64_device, widest
from pairkit._pairs.arithmetic import widen
from pairkit._pairs.operation import Operation, PairSet, Partners
from pairkit._pairs.shapes import batch_of
from pairkit._pairs.sums import rounding_error, spread
from pairkit._pairs.values import pair_values, partner_values


class All(PairSet, name="all"):
    def is_symmetric(self, operation: Operation) -> bool:
        return operation.x2 is None

    def values(self, operation: Operation, begin: int, end: int) -> Tensor:
        return pair_values(operation, operation.x1.data[..., begin:end, :], operation.second.data)

    def transposed(self) -> PairSet:
        return self

    def of_rows(self, rows: Tensor) -> PairSet:
        return self


ALL = All()


def gathered(own: Partners, by_row: Tensor) -> Tensor:
    """`own.take` in the widest float, with 0 where a row has no more partners."""
    if not modes.is_pulled_back(by_row):
        return widen(own.take(by_row, 0))
    # Backward adds up each row's gradient one term at a time, which only float64 can bear.
    device = float64_device(by_row)
    taken = Partners(own.indices.to(device), own.counts.to(device)).take(by_row.to(device).double(), 0)
    return taken.to(widest(by_row)).to(by_row.device)


class Sets(PairSet, name="sets"):
    """Both sides are cut into runs of rows, and each run of x1 meets the same run of x2."""

    # (sets + 1, 2) int64, rising from 0: where each set starts in x1, and in x2. Rows past the last are in no set.
    # It has no batch, and without x2 its columns are equal.
    cuts: Tensor
    # (rows, 0): no set of that side has more rows. A graph would fix a number, but leaves a size free.
    first_room: Tensor
    second_room: Tensor

    @classmethod
    def of(cls, cuts: Tensor, longest_first: int, longest_second: int, **others: Any) -> Self:
        return cls(cuts, cuts.new_empty(longest_first, 0), cuts.new_empty(longest_second, 0), **others)

    @property
    def longest_first(self) -> int:
        return self.first_room.shape[-2]

    @property
    def longest_second(self) -> int:
        return self.second_room.shape[-2]

    def partners(self, operation: Operation) -> int:
        return self.longest_second

    def owners(self, begin: int, end: int) -> Tensor:
        """The set of each of some rows of x1, or the number of sets for a row that is in none."""
        ends = self.cuts.flatten(0, -2)[1:, 0].contiguous()
        return torch.bucketize(torch.arange(begin, end, device=ends.device), ends, right=True)

    def ranges(self, begin: int, end: int) -> tuple[Tensor, Tensor]:
        """Where their partners begin and end."""
        starts, owners = self.cuts.flatten(0, -2)[:, 1], self.owners(begin, end)
        return starts[owners], starts[(owners + 1).clamp(max=starts.shape[0] - 1)]

    def own_partners(self, begin: int, end: int) -> Partners:
        first, last = self.ranges(begin, end)
        indices = first.unsqueeze(-1) + torch.arange(self.longest_second, device=first.device)
        counts = indices < last.unsqueeze(-1)
        return Partners(indices * counts, counts)

    def values(self, operation: Operation, begin: int, end: int) -> Tensor:
        """With 0 where a row has no more partners."""
        own = self.own_partners(begin, end)
        values = partner_values(operation, operation.x1.data[..., begin:end, :], gathered(own, operation.second.data))
        return torch.where(own.counts, values, 0)

    def transposed(self) -> "Sets":
        return Sets(self.cuts.flip(-1), self.second_room, self.first_room)

    def of_rows(self, rows: Tensor) -> PairSet:
        own, other = self.cuts.unbind(-1)
        return self.holding({"cuts": torch.stack([torch.searchsorted(rows, own.contiguous()), other], -1)})

    def meets_any(self, flags: Tensor, m: int) -> Tensor:
        first, last = self.transposed().ranges(0, m)
        before = torch.nn.functional.pad(flags.cumsum(-2), (0, 0, 1, 0))
        return before[..., last, :] > before[..., first, :]


class SetTriangles(Sets, name="set_triangles"):
    """i < j within each set of x1. Both columns of its cuts are equal."""

    diagonal: bool  # whether i = j counts too

    def own_partners(self, begin: int, end: int) -> Partners:
        indices, counts = super().own_partners(begin, end)
        rows = torch.arange(begin, end, device=indices.device).unsqueeze(-1)
        return Partners(indices, counts & (indices >= rows if self.diagonal else indices > rows))


class Triangle(PairSet, name="triangle"):
    """i < j within one set."""

    diagonal: bool  # whether i = j counts too

    def values(self, operation: Operation, begin: int, end: int) -> Tensor:
        """Against the points from `begin` on, with 0 for the pairs that do not count."""
        x = operation.x1.data[..., begin:, :]
        return pair_values(operation, x[..., : end - begin, :], x).triu(0 if self.diagonal else 1)


ABOVE_DIAGONAL, WITH_DIAGONAL = Triangle(diagonal=False), Triangle(diagonal=True)


class Segments(Triangle, name="segments"):
    """A triangle within each run of rows."""

    bounds: Tensor  # (runs + 1, 1) int64, from 0 to n

    def values(self, operation: Operation, begin: int, end: int) -> Tensor:
        rows = torch.arange(begin, operation.x1.count, device=self.bounds.device)
        run = torch.bucketize(rows, self.bounds.flatten(), right=True)
        return torch.where(run[: end - begin, None] == run, super().values(operation, begin, end), 0)


class Listed(PairSet, name="listed"):
    """Each row of x1 against the rows of x2 that its line names."""

    indices: Tensor  # (..., n, k) int64

    def partners(self, operation: Operation) -> int:
        return self.indices.shape[-1]

    def values(self, operation: Operation, begin: int, end: int) -> Tensor:
        y, indices = operation.second.data, self.indices[..., begin:end, :]
        batch, flat = batch_of([y, indices]), indices.flatten(-2)
        if y.ndim == 2 and batch:
            # Backward would otherwise make a gradient of all of y for each entry.
            chosen = y[flat]
        else:
            chosen = y.expand(*batch, -1, -1).gather(-2, flat.unsqueeze(-1).expand(*batch, -1, y.shape[-1]))
        return partner_values(operation, operation.x1.data[..., begin:end, :], chosen.unflatten(-2, indices.shape[-2:]))


class Rowwise(PairSet, name="rowwise"):
    """One pair in each entry of the batch: n = m = 1."""

    shift: float = 0.0  # is added to each difference, so the measure must then be stationary

    def values(self, operation: Operation, begin: int, end: int) -> Tensor:
        x, y = widen(operation.x1.data), widen(operation.second.data)
        if not self.shift:
            return pair_values(operation, x, y)
        difference = spread(x, y) - spread(y, x)
        # The subtraction's rounding error matters where the shift cancels the rest.
        shift, error = self.shift, rounding_error(x, -y, difference)
        if x.dtype is torch.float32:
            # So does the shift's own. Veltkamp's split gives its leading 24 bits.
            stretched = self.shift * (2**29 + 1)
            shift = stretched - (stretched - self.shift)
            error = error + (self.shift - shift)
        return pair_values(operation, (difference + shift) + error, x.new_zeros((1, 1)))
