"""The search that measures every pair of its pair set, for any measure and any k.

Each query lists the partners that are nearer than its limit. A full list is cut to its nearest, which lowers the limit.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pairkit._backends.queries import of_queries
from pairkit._backends.triton import launch as launching
from pairkit._backends.triton.launch import Batch, Inputs, blocks, launch, launch_for
from pairkit._backends.triton.numerics import anywhere, rank, signed_rank
from pairkit._backends.triton.places import Sizes, meets, program, reach_of, share_of_rows, wide
from pairkit._backends.triton.search.filters import Filters, admitted, filters_of
from pairkit._backends.triton.search.selection import Lists, append, keep_least
from pairkit._backends.triton.spec import direct
from pairkit._backends.triton.tiles import open_panel, tile_values
from pairkit._backends.triton.walk import Walk
from pairkit._pairs.operation import Operation

# Entries that all lists may hold, and that one query's merge may read.
_LISTED, _MERGED = 2**25, 2**16
_MERGE_BLOCK = 1024


class _Division(NamedTuple):
    """How the programs of one entry of the batch share its queries and their partners."""

    programs: Any
    n: Any
    # For each entry, how many of the first queries to search for, if not all.
    counts: Any
    most_splits: Any


@triton.jit
def _divide(division: _Division, entry: tl.tensor, COLUMNS: tl.constexpr) -> tl.tuple:
    """The numbers of queries, panels and splits."""
    n = wide(division.n)
    if division.counts is not None:
        n = tl.load(division.counts + entry)
    panels = tl.maximum(tl.cdiv(n, COLUMNS), 1)
    return n, panels, tl.minimum(division.programs // panels, division.most_splits)


@triton.jit(do_not_specialize=["first", "m", "d", "k", "capacity"])
def _shortlist(
    first: tl.tensor,
    inputs: Inputs,
    division: _Division,
    m: tl.tensor,
    d: tl.tensor,
    k: tl.tensor,
    capacity: tl.tensor,
    ranges: "tl.tensor | None",
    filters: Filters,
    scratch: tl.tuple,
    nearest: tl.tuple,
    S: tl.constexpr,
) -> None:
    """Writes each split's k nearest, as (queries, splits, k). An empty place holds -1, and ranks above NaN."""
    entry, local = program(first) // division.programs, program(first) % division.programs
    n, panels, splits = _divide(division, entry, S.columns)
    split, lanes = local // panels, tl.arange(0, S.columns)
    if (split >= splits) | (n == 0):
        return
    sizes, own = Sizes(n, m, d, 0 * m), (local % panels).to(S.index) * S.columns + lanes
    panel = open_panel(inputs, sizes, entry, own[None, :], S)
    start = program(first) * capacity * S.columns + lanes[None, :]
    lists = Lists(scratch[0] + start, scratch[1] + start, S.columns)
    empty = rank(tl.full([], float("nan"), S.dtype)) + 1
    # Columns past the last query get a limit that no rank is below.
    length, limit = tl.full([1, S.columns], 0, tl.int32), tl.where(panel.columns < n, empty, -empty)
    reach = reach_of(ranges, panel.columns, sizes, S)
    begin, end = share_of_rows(reach.top, reach.bottom, split, splits, S)
    for top in range(begin, end, S.rows):
        rows = top + tl.arange(0, S.rows)[:, None]
        values = tile_values(inputs, sizes, panel, rows, S)
        ranks = signed_rank(values) if S.measure.signed else rank(values)
        # Indices only rise, so a tie with the limit stays out.
        nearer = admitted((ranks < limit) & meets(reach, rows), filters, inputs.batch, entry, panel.columns, rows, n, m)
        if anywhere(nearer):
            length = append(lists, length, ranks, rows, nearer)
            if anywhere(length > capacity - S.rows):
                length, highest = keep_least(lists, length, lists, k, k // 4, S.rows)
                limit = tl.where(length >= k, highest, limit)

    start = (entry * division.programs * S.columns + panel.columns * splits + split) * k
    out = Lists(nearest[0] + start, nearest[1] + start, 1)
    length = keep_least(lists, length, out, k, 0, S.rows)[0]
    for place in range(tl.min(tl.where(panel.columns < n, length, k)), k):
        tl.store(out.ranks + place, empty, (panel.columns < n) & (place >= length))
        tl.store(out.indices + place, -1, (panel.columns < n) & (place >= length))


@triton.jit(do_not_specialize=["first", "k"])
def _merge(
    first: tl.tensor,
    division: _Division,
    k: tl.tensor,
    nearest: tl.tuple,
    order: "tl.tensor | None",
    found: tl.tuple,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    entry, query = program(first) // division.n, program(first) % division.n
    n, _panels, splits = _divide(division, entry, COLUMNS)
    if query >= n:
        return
    one = tl.full([1, 1], 0, tl.int32)
    start = (entry * division.programs * COLUMNS + query * splits) * k + one
    if order is not None:
        query = tl.load(order + program(first))
    line = (entry * division.n + query) * k + one
    source, target = Lists(nearest[0] + start, nearest[1] + start, 1), Lists(found[0] + line, found[1] + line, 1)
    keep_least(source, (splits * k).to(tl.int32) + one, target, k, 0, BLOCK)


def search(operation: Operation, found: Tensor, wanted: Tensor | None = None) -> None:
    """Fills the contiguous (..., n, k) with each query's nearest, or -1, in no order.

    `wanted` (..., n) limits that to some queries, of a search over all pairs.
    """
    (n, k), m, order, counts = found.shape[-2:], operation.second.count, None, None
    if wanted is not None:
        # With those queries first, the programs can divide them among themselves, however few they are.
        order, counts = wanted.argsort(dim=-1, descending=True, stable=True).contiguous(), wanted.sum(-1)
        places = order.unsqueeze(-1)
        operation = of_queries(operation, lambda lines: lines.expand(*wanted.shape, -1).take_along_dim(places, -2))
    spec, batch = direct(operation, "nearest"), Batch(found.shape[:-2])
    panels, capacity = blocks(n, spec.columns), max(2 * k, k + 16) + spec.rows
    most_splits = max(min(operation.pairs.partners(operation) // (2 * capacity), _MERGED // k), 1)
    affordable = min(launching.WARPS // 4 // spec.warps, _LISTED // (spec.columns * capacity)) // batch.outputs
    programs = panels * max(min(affordable // panels, most_splits), 1)
    dtypes = (
        torch.int32 if spec.dtype == tl.float32 else torch.int64,
        torch.int32 if spec.index == tl.int32 else torch.int64,
    )
    scratch, nearest = (
        tuple([found.new_empty(batch.outputs * programs * spec.columns * length, dtype=dtype) for dtype in dtypes])
        for length in (capacity, k)
    )
    division, walk = _Division(programs, n, counts, most_splits), Walk(operation, spec, batch)
    arguments = division, m, walk.d, k, capacity, walk.ranges, filters_of(operation, batch), scratch, nearest
    launch_for(spec, _shortlist, batch.outputs * programs, walk.inputs, *arguments)
    launch(
        _merge, batch.outputs * n, found, division, k, nearest, order, (scratch[0], found), spec.columns, _MERGE_BLOCK
    )
