"""A kernel matrix whose rows and columns have a mean of 0, a block at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pairkit._dispatch import modes
from pairkit._dispatch.floats import widest
from pairkit._dispatch.sizes import for_device
from pairkit._engine.request import run
from pairkit._engine.several import outline_of, sum_of, tensors_in
from pairkit._kernels.prepared import PreparedKernel
from pairkit._pairs.operation import Operation, Points
from pairkit._pairs.pairsets import ALL
from pairkit._pairs.reductions import Dense, Matmul
from pairkit._pairs.sums import summed

# Elements in a block, over the whole batch.
_BLOCK, _DEVICE_BLOCK = 2**20, 2**24
_LEAST_SIDE, _PROBED_ROWS = 32, 32


@dataclass(eq=False)
class Centred:
    """Kᵢⱼ - offsetᵢ - offsetⱼ. Centring the entries, and not their sums, leaves nothing to cancel later."""

    passes: Sequence[Operation]  # each gives its part of K, densely, with any constant added
    offsets: Tensor  # (..., n, 1), which no derivative passes through

    def tensors(self) -> list[Tensor]:
        return [self.offsets, *tensors_in(self.passes)]

    def outline(self) -> Callable[[Iterator[Tensor]], "Centred"]:
        passes = outline_of(self.passes)
        return lambda tensors: Centred(offsets=next(tensors), passes=passes(tensors))

    def block(self, rows: slice, columns: slice, backend: str, unbiased: bool) -> Tensor:
        """Outside autograd."""
        values = sum_of([cut(part, rows, columns) for part in self.passes], backend)
        values.sub_(self.offsets[..., rows, :]).sub_(self.offsets[..., columns, :].mT)
        if unbiased and rows == columns:
            values.diagonal(0, -2, -1).zero_()
        return values

    def dense(self, backend: str, unbiased: bool) -> Tensor:
        """The whole matrix in the widest float, as differentiable tensor code."""
        values = sum_of([replace(part, dtype=widest(self.offsets)) for part in self.passes], backend)
        counted = ~torch.eye(values.shape[-1], dtype=torch.bool, device=values.device) | (not unbiased)
        offsets = _offsets(summed(torch.where(counted, values, 0), keepdim=True), unbiased)
        return torch.where(counted, values - offsets - offsets.mT, 0)


def centred(kernel: PreparedKernel, points: Tensor, dtype: torch.dtype, unbiased: bool) -> Centred:
    """`dtype` is the one to compute in."""
    passes, sums = [], points.new_zeros((), dtype=widest(points))
    for part in kernel.passes(points, None, {}):
        whole = part.operation(ALL, Dense(True), dtype)
        is_centred = not _is_narrow(whole)
        passes.append(replace(whole, reduction=Dense(is_centred)))
        fixed = _detached(part.operation(ALL, Matmul(sums.new_ones(points.shape[-2], 1), is_centred), sums.dtype))
        sums = sums + run(fixed)
        if unbiased:
            sums = sums - run(_detached(part.diagonal().operation(ALL, Dense(is_centred), sums.dtype))).squeeze(-1)
    return Centred(passes, _offsets(sums, unbiased).to(dtype))


def _detached(operation: Operation) -> Operation:
    return operation.holding({name: tensor.detach() for name, tensor in operation.tensors().items()})


def _is_narrow(operation: Operation) -> bool:
    """Whether k has more digits left than k - k(0). False if the values cannot be looked at."""
    if not all([modes.is_readable(tensor) for tensor in operation.tensors().values()]):  # noqa: C419
        return False
    operation, step = _detached(operation), max(operation.x1.count // _PROBED_ROWS, 1)
    probe = operation.holding({"x1": operation.x1.data[..., ::step, :]})
    plain, less = [run(replace(probe, reduction=Dense(form))).triu(1).abs().sum((-2, -1)) for form in (False, True)]
    return bool((plain < less).all())


def _offsets(row_sums: Tensor, unbiased: bool) -> Tensor:
    """The unbiased ones are Székely and Rizzo's U-centring, of sums without the diagonal."""
    n, total = row_sums.shape[-2], summed(row_sums, -2, keepdim=True)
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
