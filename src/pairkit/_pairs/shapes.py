"""Arithmetic on shapes."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor


def broadcast(shapes: Sequence[Sequence[int]]) -> tuple[int, ...] | None:
    """The shape that all broadcast to, if any. ``torch.broadcast_shapes`` is slow and imports SymPy."""
    if len(shapes) == 1 or (len(shapes) == 2 and shapes[0] == shapes[1]):
        return tuple(shapes[0])
    result = [1] * max([len(shape) for shape in shapes])
    for shape in shapes:
        for dim in range(-len(shape), 0):
            if shape[dim] != 1:
                if result[dim] != 1 and result[dim] != shape[dim]:
                    return None
                result[dim] = shape[dim]
    return tuple(result)


def batch_of(matrices: Iterable[Tensor]) -> tuple[int, ...]:
    """Their batch dimensions must broadcast."""
    batch: tuple[int, ...] = ()
    for matrix in matrices:
        if matrix.ndim > 2:
            own = (*matrix.shape,)[:-2]
            batch = own if not batch or own == batch else broadcast([batch, own]) or ()
    return batch


def condensed_start(n: int, row: Any) -> Any:
    """Where a row's pairs start in the order (0, 1), (0, 2), ..., (n-2, n-1)."""
    return row * (2 * n - row - 1) // 2
