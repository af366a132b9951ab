"""The search by int8 products, which measures only the partners that could be among a query's nearest.

One pass guesses k partners. The farthest of them, measured exactly, is the query's limit. A second pass lists every
partner whose rounded row is within that limit plus the two rows' rounding errors, as each true neighbor's must be.
Where too many pass, a third does the same with two digits. Each pass sees only the partners that the filters admit.
"""

import math
import operator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pairkit._backends.queries import of_queries
from pairkit._backends.triton import paired
from pairkit._backends.triton.digits import BASE, FARTHEST, Digits, centre_of, described, two_digits
from pairkit._backends.triton.launch import Batch, blocks, launch
from pairkit._backends.triton.numerics import INF, anywhere, root
from pairkit._backends.triton.places import lines, program, share, wide
from pairkit._backends.triton.search.filters import admitted, filters_of
from pairkit._backends.triton.spec import TILES, suits_expansion
from pairkit._pairs.measures import Euclidean
from pairkit._pairs.operation import Operation

# Entries that the lists of one block of queries may hold.
LISTED = 2**24
# A guess keeps the number of its tile in this many low bits.
_STEP_BITS = 11
# The guess's score of a partner that is wild, missing or not admitted.
_UNFIT = tl.constexpr(2.0**120)
# These cover the float32 rounding of the distances, and of the test.
_MARGIN, _SLACK = tl.constexpr(2.0**-16), tl.constexpr(2.0**-19)


class _Sets(NamedTuple):
    batch: Any
    queries: Any  # `Digits` of matrices
    partners: Any
    n: Any
    m: Any
    d: Any
    padded: Any
    filters: Any
    end: int = 1


def capacity(k: int, m: int) -> int:
    """How many partners may pass for one query."""
    return min(256 + 16 * k, m // 16)


def suits(operation: Operation, k: int) -> bool:
    m = operation.second.count
    return suits_expansion(operation) and capacity(k, m) >= 4 * k + 12 and m < 2**30


@triton.jit
def _facts(
    side: Digits, batch: tl.tuple, entry: tl.tensor, indices: tl.tensor, count: tl.tensor, FINE: tl.constexpr
) -> tl.tuple:
    """The unit, the squared length and how far rounding moved the row."""
    facts = lines(side.facts, batch, entry, indices, count)
    later = facts + (3 if FINE else 1)
    return tl.load(facts), tl.where(indices < count, tl.load(later), INF), tl.load(later + 1)


@triton.jit
def _plane_products(queries: tl.tensor, partners: tl.tensor, d: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    total = tl.full([queries.shape[0], partners.shape[1]], 0, tl.int32)
    for begin in range(0, d, DEPTH):
        total = tl.dot(tl.load(queries + begin), tl.load(partners + begin), total, out_dtype=tl.int32)
    return total.to(tl.float32)


@triton.jit
def _products(
    sets: _Sets, entry: tl.tensor, rows: tl.tensor, columns: tl.tensor, FINE: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    queries = lines(sets.queries.digits, sets.batch, entry, rows, sets.n) + tl.arange(0, DEPTH)[None, :]
    partners = lines(sets.partners.digits, sets.batch, entry, columns, sets.m) + tl.arange(0, DEPTH)[:, None]
    if FINE:
        total = _plane_products(queries + sets.padded, partners + sets.padded, sets.d, DEPTH) * (1 / BASE)
        total += _plane_products(queries + sets.padded, partners, sets.d, DEPTH)
        total += _plane_products(queries, partners + sets.padded, sets.d, DEPTH)
        return total * (1 / BASE) + _plane_products(queries, partners, sets.d, DEPTH)
    else:
        return _plane_products(queries, partners, sets.d, DEPTH)


@triton.jit(do_not_specialize=["first", "splits"])
def _guess(
    first: tl.tensor,
    sets: _Sets,
    splits: tl.tensor,
    scores: tl.tensor,
    guesses: tl.tensor,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Each place of the tile keeps the nearest partner that it meets, so no thread waits for another."""
    panels, lanes = tl.cdiv(wide(sets.n), ROWS), tl.arange(0, COLUMNS)[None, :]
    entry, split = program(first) // panels // splits, program(first) // panels % splits
    rows = (program(first) % panels).to(tl.int32) * ROWS + tl.arange(0, ROWS)[:, None]
    begin, end = share(tl.cdiv(sets.m, COLUMNS), split, splits)
    scale = -2 * _facts(sets.queries, sets.batch, entry, rows, sets.n, False)[0]
    best = tl.full([ROWS, COLUMNS], _UNFIT, tl.float32)
    for step in range((end - begin).to(tl.int32)):
        columns = (begin.to(tl.int32) + step) * COLUMNS + lanes
        unit, squared, _moved = _facts(sets.partners, sets.batch, entry, columns, sets.m, False)
        score = tl.fma(
            _products(sets, entry, rows, columns, False, DEPTH) * scale, unit, tl.minimum(squared, 2 * _UNFIT)
        )
        score = tl.where(
            admitted(tl.full([], 1, tl.int1), sets.filters, sets.batch, entry, rows, columns, sets.n, sets.m),
            score,
            _UNFIT,
        )
        best = tl.minimum(best, (score.to(tl.int32, bitcast=True) & -(1 << BITS) | step).to(tl.float32, bitcast=True))
    columns = (begin.to(tl.int32) + (best.to(tl.int32, bitcast=True) & (1 << BITS) - 1)) * COLUMNS + lanes
    places = ((entry * sets.n + rows) * splits + split) * COLUMNS + lanes
    tl.store(scores + places, best, rows < sets.n)
    tl.store(guesses + places, tl.minimum(columns, sets.m - 1), rows < sets.n)


@triton.jit(do_not_specialize=["first", "capacity"])
def _sift(
    first: tl.tensor,
    sets: _Sets,
    limits: tl.tensor,
    earlier_counts: "tl.tensor | None",
    counts: tl.tensor,
    listed: tl.tensor,
    capacity: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Lists the partners that pass, in any order. None does if the query or its limit is out of range.

    With earlier counts, it takes both digits, and only the queries whose lists overflowed.
    """
    FINE: tl.constexpr = earlier_counts is not None
    panels, tiles = tl.cdiv(wide(sets.n), ROWS), tl.cdiv(wide(sets.m), COLUMNS)
    entry, left = program(first) // panels // tiles, (program(first) // panels % tiles).to(tl.int32) * COLUMNS
    rows = (program(first) % panels).to(tl.int32) * ROWS + tl.arange(0, ROWS)[:, None]
    lanes, line = tl.arange(0, COLUMNS)[None, :], entry * sets.n + tl.minimum(rows, sets.n - 1)
    is_wanted = rows < sets.n
    if FINE:
        is_wanted &= tl.load(earlier_counts + line) > capacity
        if not anywhere(is_wanted):
            return
    unit, squared, moved = _facts(sets.queries, sets.batch, entry, rows, sets.n, FINE)
    reach = (tl.load(limits + line) + moved) * (1 + _MARGIN)
    # Within this, no wild partner is a neighbor.
    is_wanted &= reach + root(squared) < 0.5 * FARTHEST
    bound = tl.where(is_wanted, reach * reach - squared * (1 - _SLACK), -INF)
    unit_y, squared_y, moved_y = _facts(sets.partners, sets.batch, entry, left + lanes, sets.m, FINE)

    # ‖x - y‖² <= (reach + moved)², with the terms of the query alone on the right.
    rest = tl.fma(-2 * reach, moved_y, squared_y * (1 - _SLACK) - moved_y * moved_y * (1 + _MARGIN))
    passes = tl.fma(_products(sets, entry, rows, left + lanes, FINE, DEPTH) * (-2 * unit), unit_y, rest) < bound
    passes = admitted(passes, sets.filters, sets.batch, entry, rows, left + lanes, sets.n, sets.m)
    words = tl.sum(tl.reshape(tl.where(passes, 1 << (lanes % 32), 0), [ROWS, COLUMNS // 32, 32]), 2)
    while anywhere(words != 0):
        lowest = words & -words
        bit = ((lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23) & 255) - 127
        place = tl.atomic_add(counts + tl.broadcast_to(line, words.shape), 1, words != 0, sem="relaxed")
        fits = (words != 0) & (place < capacity)
        tl.store(listed + line * capacity + place, left + 32 * tl.arange(0, COLUMNS // 32)[None, :] + bit, fits)
        words = tl.where(fits, words ^ lowest, 0)


def _search_block(operation: Operation, queries: Digits, partners: Digits, splits: int, found: Tensor) -> Tensor:
    batch, (n, k), (m, d), tile = (
        Batch(found.shape[:-2]),
        found.shape[-2:],
        operation.second.data.shape[-2:],
        TILES["screen"],
    )
    sides, padded = (described(queries, batch), described(partners, batch)), queries.digits.shape[-1] // 2
    sets = _Sets(batch.sizes, *sides, n, m, d, padded, filters_of(operation, batch))
    panels, shape = batch.outputs * blocks(n, tile.rows), (tile.rows, tile.columns, tile.depth)

    scores = found.new_empty(*batch.shape, n, splits * tile.columns, dtype=torch.float32)
    guesses = torch.empty_like(scores, dtype=torch.int32)
    launch(_guess, panels * splits, found, sets, splits, scores, guesses, _STEP_BITS, *shape, tile=tile)
    scores, places = scores.topk(k, largest=False, sorted=False)
    plain = replace(operation, measure=Euclidean(weights=operation.measure.weights))
    distances = paired.measure_listed(plain, guesses.gather(-1, places))
    limits = distances.masked_fill_(scores >= _UNFIT.value, math.inf).amax(-1)

    room, programs = capacity(k, m), panels * blocks(m, tile.columns)
    (coarse, fine), listed = guesses.new_zeros(2, *limits.shape), guesses.new_full((*limits.shape, room), -1)
    launch(_sift, programs, found, sets, limits, None, coarse, listed, room, *shape, tile=tile)
    listed.masked_fill_((overflowed := coarse > room).unsqueeze(-1), -1)
    launch(_sift, programs, found, sets, limits, coarse, fine, listed, room, *shape, tile=tile)
    # The order of these keys is that of the distances, and then of the indices.
    keys = torch.stack([listed, paired.measure_listed(operation, listed).view(torch.int32)], -1).view(torch.int64)
    nearest = keys.squeeze(-1).masked_fill_(listed < 0, 2**63 - 1).topk(k, largest=False, sorted=False).values
    torch.bitwise_and(nearest, 2**32 - 1, out=found)
    counts = torch.where(overflowed, fine, coarse)
    return (counts < k) | (counts > room)


def search(operation: Operation, found: Tensor) -> Tensor:
    """Fills (..., n, k) with each query's nearest, in no order. Returns where the screen failed."""
    x1, x2, weights, tile = operation.x1.data, operation.second.data, operation.measure.weights, TILES["screen"]
    queries = two_digits(x1, centre := centre_of(x1, x2), weights)
    partners = queries if x1 is x2 else two_digits(x2, centre, weights)
    (n, k), entries, tiles = found.shape[-2:], math.prod(found.shape[:-2]), blocks(operation.second.count, tile.columns)
    room = capacity(k, operation.second.count)
    # Enough to fill the chip, to keep the nearest from sharing a place, and to number each split's tiles.
    filling = 1024 // (entries * blocks(min(n, LISTED // room + 1), tile.rows))
    splits = min(max(filling, blocks(8 * k, tile.columns), blocks(tiles, 2**_STEP_BITS)), tiles)
    step = blocks(LISTED // (entries * max(room, splits * tile.columns)) + 1, tile.rows) * tile.rows
    failed = []
    for begin in range(0, n, step):
        block = ..., slice(begin, begin + step), slice(None)
        digits = Digits(queries.digits[block], queries.facts[block])
        part = of_queries(operation, operator.itemgetter(block))
        failed.append(_search_block(part, digits, partners, splits, found[block]))
    return torch.cat(failed, -1)
