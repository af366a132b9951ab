"""A kernel matrix whose rows and columns have a mean of 0, a block at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pairkit import _backends
from pairkit._dispatch import modes
from pairkit._dispatch.floats import widest
from pairkit._dispatch.sizes import for_device
from pairkit._engine.request import run
from pairkit._engine.several import outline_of, sum_of, tensors_in
from pairkit._kernels.passes import Pass, diagonal_of
from pairkit._kernels.prepared import PreparedKernel
from pairkit._pairs.operation import Operation, Points
from pairkit._pairs.pairsets import ALL
from pairkit._pairs.reductions import DENSE, Dense, Matmul
from pairkit._pairs.shapes import batch_of
from pairkit._pairs.sums import summed

# Elements in a block, over the whole batch.
_BLOCK, _DEVICE_BLOCK = 2**20, 2**24
_LEAST_SIDE, _PROBED_ROWS = 32, 32
# Row sums below this share of the diagonal lose digits when it is subtracted from them.
_LEAST_SHARE = 0.125


@dataclass(eq=False)
class Centred:
    """Kᵢⱼ - offsetᵢ - offsetⱼ. Centring the entries, and not their sums, leaves nothing to cancel later."""

    passes: Sequence[Operation]  # each gives its part of K, densely, with any constant added
    offsets: Tensor  # (..., n, 1), which no derivative passes through
    whole: Tensor | None = None  # the matrix, if it is small. That only saves work, so an outline drops it.

    def tensors(self) -> list[Tensor]:
        return [self.offsets, *tensors_in(self.passes)]

    def outline(self) -> Callable[[Iterator[Tensor]], "Centred"]:
        passes = outline_of(self.passes)
        return lambda tensors: Centred(offsets=next(tensors), passes=passes(tensors))

    def block(self, rows: slice, columns: slice, backend: str, unbiased: bool) -> Tensor:
        """Outside autograd. It must not be modified."""
        if self.whole is not None:
            return self.whole[..., rows, columns]
        values = sum_of([cut(part, rows, columns) for part in self.passes], backend)
        return _less(values, self.offsets[..., rows, :], self.offsets[..., columns, :], unbiased and rows == columns)

    def dense(self, backend: str, unbiased: bool) -> Tensor:
        """The whole matrix in the widest float, as differentiable tensor code."""
        values = sum_of([replace(part, dtype=widest(self.offsets)) for part in self.passes], backend)
        counted = ~torch.eye(values.shape[-1], dtype=torch.bool, device=values.device) | (not unbiased)
        offsets = _offsets(summed(torch.where(counted, values, 0), keepdim=True), unbiased)
        return torch.where(counted, values - offsets - offsets.mT, 0)


def centred(kernel: PreparedKernel, points: Tensor, dtype: torch.dtype, unbiased: bool, kept_bytes: int) -> Centred:
    """`dtype` is the one to compute in. Eager code keeps a matrix of up to `kept_bytes`."""
    parts, wide = kernel.passes(points, None, {}), widest(points)
    passes = [part.operation(ALL, Dense(not _is_narrow(part, dtype)), dtype) for part in parts]
    tensors = tensors_in(passes)
    if modes.is_eager(*tensors) and math.prod(batch_of(tensors)) * points.shape[-2] ** 2 * dtype.itemsize <= kept_bytes:
        with torch.no_grad():
            whole = sum_of(passes, _backends.forced())
            if unbiased:
                whole.diagonal(0, -2, -1).zero_()
            offsets = _offsets(summed(whole, keepdim=True).to(wide), unbiased).to(dtype)
            return Centred(passes, offsets, _less(whole, offsets, offsets, unbiased))
    ones = points.new_ones(points.shape[-2], 1, dtype=wide)
    sums = ones.new_zeros(())
    for part in passes:
        sums = sums + _constant(replace(part, reduction=Matmul(ones, part.reduction.form == "centred"), dtype=wide))
    if unbiased:
        diagonal = diagonal_of(passes, wide, _backends.forced())
        sums = sums - diagonal
        if modes.is_readable(sums) and (sums.abs().sum(-2) < _LEAST_SHARE * diagonal.abs().sum(-2)).any():
            sums = _sums_off_diagonal(passes, sums)
    return Centred(passes, _offsets(sums, unbiased).to(dtype))


def _sums_off_diagonal(passes: Sequence[Operation], like: Tensor) -> Tensor:
    """For a kernel so narrow that these are lost in a sum with the diagonal."""
    sums = torch.zeros_like(like)
    for rows, columns in upper_blocks(like.shape[-2], side_of(like, math.prod(like.shape[:-2]))):
        for part in passes:
            values = _constant(cut(part, rows, columns))
            if rows == columns:
                values.diagonal(0, -2, -1).zero_()
            else:
                sums[..., columns, :] += summed(values, -2).unsqueeze(-1)
            sums[..., rows, :] += summed(values, keepdim=True)
    return sums


def _less(values: Tensor, of_rows: Tensor, of_columns: Tensor, clears_diagonal: bool) -> Tensor:
    """In place."""
    values.sub_(of_rows).sub_(of_columns.mT)
    if clears_diagonal:
        values.diagonal(0, -2, -1).zero_()
    return values


def _constant(operation: Operation) -> Tensor:
    return run(operation.detached())


def _is_narrow(part: Pass, dtype: torch.dtype) -> bool:
    """Whether k is nearer to 0 than to k(0), and so has more digits than k - k(0). False if that cannot be seen."""
    operation = part.operation(ALL, DENSE, dtype)
    if not all([modes.is_readable(tensor) for tensor in operation.tensors().values()]):  # noqa: C419
        return False
    with torch.no_grad():
        probe = run(operation.holding({"x1": part.x1.data[..., :: max(part.x1.count // _PROBED_ROWS, 1), :]}))
    return bool((2 * probe.sum((-2, -1)) < (probe.shape[-1] + 1) * probe.diagonal(0, -2, -1).sum(-1)).all())


def _offsets(row_sums: Tensor, unbiased: bool) -> Tensor:
    """The unbiased ones are Székely and Rizzo's U-centring, of sums without the diagonal."""
    n, total = row_sums.shape[-2], summed(row_sums, -2, keepdim=True)
    if unbiased and n == 2:
        return row_sums / 2
    return (row_sums - total / (2 * (n - 1))) / (n - 2) if unbiased else (row_sums - total / (2 * n)) / n


def cut(part: Operation, rows: slice, columns: slice) -> Operation:
    x = part.x1.data
    return replace(part, x1=Points(x[..., rows, :]), x2=None if rows == columns else Points(x[..., columns, :]))


def side_of(like: Tensor, entries: int) -> int:
    return max(math.isqrt(for_device(like, _BLOCK, _DEVICE_BLOCK) // max(entries, 1)), _LEAST_SIDE)


def upper_blocks(n: int, side: int) -> list[tuple[slice, slice]]:
    """Of nearly equal sizes, at most that."""
    side = -(-n // -(-n // side))
    cuts = [slice(begin, begin + side) for begin in range(0, n, side)]
    return [(rows, columns) for place, rows in enumerate(cuts) for columns in cuts[place:]]
