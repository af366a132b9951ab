"""Lets a batch of matrices meet a larger batch of right-hand sides without being copied."""

import math
from collections.abc import Callable, Sequence

from torch import Tensor

from pairkit._pairs.shapes import broadcast


def by_columns(function: Callable[[Tensor], Tensor], batch: Sequence[int], name: str, b: Tensor) -> Tensor:
    """Applies a function from (*batch, n, c) to (*batch, rows, c) that treats each column alone.

    The batch dimensions that only `b` has become more columns.
    """
    full = broadcast([batch, b.shape[:-2]])
    if full is None:
        raise ValueError(
            f"batch dimensions must broadcast, but the matrix has {tuple(batch)} and {name} has {tuple(b.shape[:-2])}"
        )
    n, c = b.shape[-2:]
    b, rank = b.expand(*full, n, c), len(full)
    if full == tuple(batch):
        return function(b)
    padded = [1] * (rank - len(batch)) + list(batch)
    own = [dim for dim in range(rank) if padded[dim] == full[dim]]
    shared = [dim for dim in range(rank) if dim not in own]
    order, shared_sizes = [*own, rank, *shared, rank + 1], [full[dim] for dim in shared]
    result = function(b.permute(order).reshape(*batch, n, math.prod(shared_sizes) * c))
    result = result.reshape(*[full[dim] for dim in own], result.shape[-2], *shared_sizes, c)
    return result.permute([order.index(dim) for dim in range(rank + 2)]).contiguous()
