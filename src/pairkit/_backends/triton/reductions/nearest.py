"""The search for neighbors: a shortlist for each point, then one sort by the distances that the caller will see."""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from pairkit._backends.triton import paired
from pairkit._backends.triton.launch import Inputs, computing_dtype, points_dtype
from pairkit._backends.triton.measures import measure_code
from pairkit._backends.triton.numerics import anywhere, rank
from pairkit._backends.triton.reductions import dense
from pairkit._backends.triton.tiles import Sizes, claim, tile_values, wide
from pairkit._backends.triton.walk import SIZES, forward_walk
from pairkit._pairs.operation import Operation, Points
from pairkit._pairs.pairsets import Listed
from pairkit._pairs.reductions import DENSE

# The longest shortlist that fits in registers.
LONGEST = 32
# Beyond it, whole rows of distances are sorted, this many elements at a time.
_SORTED = 2**21


@triton.jit(do_not_specialize=SIZES)
def _shortlist(
    first: tl.tensor,
    inputs: Inputs,
    n: tl.tensor,
    m: tl.tensor,
    d: tl.tensor,
    splits: tl.tensor,
    found: tl.tensor,
    LENGTH: tl.constexpr,
    WITH_ITSELF: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """Each split's nearest partners, in no order. An index of m or more marks a place that stayed empty."""
    sizes = Sizes(n, m, d)
    _slot, entry, split, own = claim(first, sizes, splits, S)
    columns, lanes, places = own[None, :], tl.arange(0, S.rows)[:, None], tl.arange(0, LENGTH)[:, None]
    # Above the rank of NaN.
    empty = rank(tl.full([], float("nan"), S.dtype)) + 1
    best = tl.broadcast_to(empty, [LENGTH, S.columns])
    indices = tl.broadcast_to(wide(m) + places, [LENGTH, S.columns])
    worst = tl.broadcast_to(empty, [1, S.columns])
    for tile in range(split, tl.cdiv(wide(m), S.rows), splits):
        top = wide(tile) * S.rows
        rows = top + lanes
        live = (rows < m) & (rows != columns) if WITH_ITSELF else rows < m
        ranks = tl.where(live, rank(tile_values(inputs, sizes, entry, rows, columns, S)), empty)
        least = tl.min(ranks, 0, keep_dims=True)
        # Indices only rise, so a tie does not get in; and of the worst, the highest index goes out.
        while anywhere(least < worst):
            lane = tl.min(tl.where(ranks == least, lanes, S.rows), 0, keep_dims=True)
            evicted = tl.max(tl.where(best == worst, indices, -1), 0, keep_dims=True)
            swapped = (least < worst) & (indices == evicted)
            best = tl.where(swapped, least, best)
            indices = tl.where(swapped, top + lane, indices)
            ranks = tl.where(lanes == lane, empty, ranks)
            least = tl.min(ranks, 0, keep_dims=True)
            worst = tl.max(best, 0, keep_dims=True)
    tl.store(found + ((entry * n + columns) * splits + split) * LENGTH + places, indices, columns < n)


def _order(distances: Tensor, excluded: Tensor) -> Tensor:
    """A stable sort, with NaN of either sign after the numbers, and the excluded after that."""
    integer = torch.int64 if distances.dtype is torch.float64 else torch.int32
    last = torch.iinfo(integer).max
    ranks = distances.abs().view(integer).masked_fill_(distances.isnan(), last - 1).masked_fill_(excluded, last)
    return ranks.argsort(dim=-1, stable=True)


def _short_lists(operation: Operation, result: Tensor) -> Tensor:
    length = triton.next_power_of_2(result.shape[-1])
    walk = forward_walk(operation, result, "nearest", length)
    found = result.new_empty(*result.shape[:-1], walk.splits * length)
    walk.run(_shortlist, found, length, operation.x2 is None)
    return found


def _long_lists(operation: Operation, result: Tensor) -> Tensor:
    """Fills the result with each point's k nearest."""
    (n, k), m, dtype = result.shape[-2:], operation.second.count, computing_dtype(operation)
    step = max(_SORTED // (result.numel() // (n * k) * m), 1)
    for begin in range(0, n, step):
        x1 = Points(operation.x1.data[..., begin : begin + step, :])
        distances = result.new_empty(*result.shape[:-2], x1.count, m, dtype=dtype)
        dense.forward(replace(operation, x1=x1, x2=operation.second, reduction=DENSE, dtype=dtype), distances)
        itself = distances.new_zeros(distances.shape[-2:], dtype=torch.bool)
        itself.diagonal(begin).fill_(operation.x2 is None)
        result[..., begin : begin + step, :] = _order(distances, itself)[..., :k]
    return result


def ranks_distances(operation: Operation) -> bool:
    return operation.profile is None and not measure_code(operation).signed


def forward(operation: Operation, result: Tensor) -> None:
    k, m = result.shape[-1], operation.second.count
    candidates = (_short_lists if k <= LONGEST else _long_lists)(operation, result).sort().values
    # The tiles round differently from the kernel that reports the distances, whose order must hold.
    listed, distances = Listed(candidates.clamp(max=m - 1)), torch.empty_like(candidates, dtype=points_dtype(operation))
    paired.forward(replace(operation, pairs=listed, reduction=DENSE, dtype=distances.dtype), distances)
    torch.gather(candidates, -1, _order(distances, candidates >= m)[..., :k], out=result)
