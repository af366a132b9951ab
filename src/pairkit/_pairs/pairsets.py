"""Which pairs (i, j) of x1 and x2 an operation is over."""

import torch
from torch import Tensor

from pairkit._pairs.arithmetic import widen
from pairkit._pairs.operation import Operation, PairSet
from pairkit._pairs.shapes import batch_of
from pairkit._pairs.sums import rounding_error, spread
from pairkit._pairs.values import pair_values, partner_values


class All(PairSet, name="all"):
    def is_symmetric(self, operation: Operation) -> bool:
        return operation.x2 is None

    def values(self, operation: Operation, begin: int, end: int) -> Tensor:
        return pair_values(operation, operation.x1.data[..., begin:end, :], operation.second.data)


ALL = All()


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
        batch, flat = batch_of([y, indices]), indices.flatten(-2).unsqueeze(-1)
        chosen = y.expand(*batch, -1, -1).gather(-2, flat.expand(*batch, -1, y.shape[-1]))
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
