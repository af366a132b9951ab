"""Selects the least entries of lists in memory, by bisection. Each column of a block has a list of its own."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from pairkit._backends.triton.numerics import anywhere
from pairkit._backends.triton.places import wide


class Lists(NamedTuple):
    """(1, C) pointers to the first entries, and the step between entries, which are in the order of their indices."""

    ranks: Any
    indices: Any
    step: Any


@triton.jit
def _ranks(lists: Lists, places: tl.tensor, length: tl.tensor) -> tl.tuple:
    inside = places < length
    return tl.load(lists.ranks + wide(places) * lists.step, inside, 0), inside


@triton.jit
def _count_below(lists: Lists, length: tl.tensor, bound: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    count = 0 * length
    for first in range(0, tl.max(length), BLOCK):
        ranks, inside = _ranks(lists, first + tl.arange(0, BLOCK)[:, None], length)
        count += tl.sum((inside & (ranks < bound)).to(tl.int32), 0, keep_dims=True)
    return count


@triton.jit
def _range(lists: Lists, length: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    low = tl.load(lists.ranks, length > 0, 0)
    high = low
    for first in range(0, tl.max(length), BLOCK):
        ranks, inside = _ranks(lists, first + tl.arange(0, BLOCK)[:, None], length)
        low = tl.minimum(low, tl.min(tl.where(inside, ranks, low), 0, keep_dims=True))
        high = tl.maximum(high, tl.max(tl.where(inside, ranks, high), 0, keep_dims=True))
    return low, high


@triton.jit
def append(lists: Lists, length: tl.tensor, ranks: tl.tensor, indices: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    """Returns the new lengths."""
    ones = chosen.to(tl.int32)
    offsets = wide(length + tl.cumsum(ones, 0) - 1) * lists.step
    tl.store(lists.ranks + offsets, ranks, chosen)
    tl.store(lists.indices + offsets, indices, chosen)
    return length + tl.sum(ones, 0, keep_dims=True)


@triton.jit
def keep_least(
    source: Lists, length: tl.tensor, target: Lists, k: tl.tensor, spare: tl.tensor, BLOCK: tl.constexpr
) -> tl.tuple:
    """Copies the k least entries and up to `spare` of the next, in their order. A tie goes to the earlier one.

    The target may be the source. Returns its lengths, and a rank that none of its entries is above.
    """
    tl.debug_barrier()
    low, high = _range(source, length, BLOCK)
    within = length
    while anywhere((low < high) & (within > k + spare)):
        # The mean, rounded down. Both the sum and the difference could overflow.
        middle = (low & high) + ((low ^ high) >> 1)
        count = _count_below(source, length, middle + 1, BLOCK)
        low = tl.where(count >= k, low, tl.minimum(middle + 1, high))
        high, within = tl.where(count >= k, middle, high), tl.where(count >= k, count, within)
    ties, kept = k - _count_below(source, length, high, BLOCK), 0 * length
    for first in range(0, tl.max(length), BLOCK):
        places = first + tl.arange(0, BLOCK)[:, None]
        ranks, inside = _ranks(source, places, length)
        indices = tl.load(source.indices + wide(places) * source.step, inside, 0)
        tied = (inside & (ranks == high)).to(tl.int32)
        chosen = (inside & (ranks < high)) | ((tied > 0) & (tl.cumsum(tied, 0) <= ties))
        ties -= tl.sum(tied, 0, keep_dims=True)
        tl.debug_barrier()
        kept = append(target, kept, ranks, indices, chosen)
    return kept, high
