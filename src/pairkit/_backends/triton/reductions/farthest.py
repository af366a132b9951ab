"""Farthest point sampling. Each choice needs the last, so one program takes all the steps of a set."""

from typing import cast

import torch
import triton
import triton.language as tl
from torch import Tensor

from pairkit._backends.triton.launch import Batch, Inputs, Matrix, launch_for
from pairkit._backends.triton.measures import measure_code
from pairkit._backends.triton.pairsets import coverage
from pairkit._backends.triton.places import Sizes, lines, program, wide
from pairkit._backends.triton.spec import TILES, computing_dtype, specify, unrolled
from pairkit._backends.triton.tiles import open_panel, tile_values
from pairkit._backends.triton.walk import Walk
from pairkit._pairs.operation import Operation
from pairkit._pairs.searches import Farthest

# In place of a row's distance from the choices so far. Both are below any distance.
_HOLDS_NAN, _TAKEN = -1.0, tl.constexpr(-2.0)


@triton.jit(do_not_specialize=["first", "n", "d", "sets", "k"])
def _farthest(
    first: tl.tensor,
    inputs: Inputs,
    n: tl.tensor,
    d: tl.tensor,
    sets: tl.tensor,
    k: tl.tensor,
    cuts: "tl.tensor | None",
    starts: Matrix,
    gaps: Matrix,
    result: tl.tensor,
    S: tl.constexpr,
) -> None:
    """`gaps` has a line for each set, with each row's distance from the nearest choice."""
    entry, number = program(first) // sets, program(first) % sets
    sizes, begin, end = Sizes(n, n, d, 0), wide(0), wide(n)
    if cuts is not None:
        begin, end = tl.load(cuts + number), tl.load(cuts + number + 1)
    start = tl.load(lines(starts, inputs.batch, entry, number, sets))
    choice = tl.maximum(tl.minimum(begin + start, end - 1), begin).to(S.index)
    line, lanes = lines(gaps, inputs.batch, entry, number, sets), tl.arange(0, S.columns)[None, :]
    for step in range(tl.minimum(end - begin, k).to(S.index)):
        tl.store(result + program(first) * k + step, choice)
        # Each lane keeps its own farthest, so the threads compare theirs only once in a step.
        widest, place = tl.full([1, S.columns], _TAKEN, S.dtype), tl.full([1, S.columns], 0, S.index)
        for left in range(begin.to(S.index), end.to(S.index), S.columns):
            columns = left + lanes
            panel = open_panel(inputs, sizes, entry, tl.minimum(columns, end - 1), S)
            distances = tile_values(inputs, sizes, panel, choice, S)
            gap = tl.load(line + columns, columns < end, _TAKEN)
            gap = tl.where(columns == choice, _TAKEN, tl.where(distances < gap, distances, gap))
            tl.store(line + columns, gap, columns < end)
            widest, place = tl.maximum(gap, widest), tl.where(gap > widest, columns, place)
        choice = tl.min(tl.where(widest == tl.max(widest), place, end.to(S.index)))
        tl.debug_barrier()


def measures_one_set(operation: Operation) -> bool:
    return operation.x2 is None and operation.profile is None and not measure_code(operation).signed


def forward(operation: Operation, result: Tensor) -> None:
    x, batch, (count, k) = operation.x1.data, Batch(result.shape[:-2]), result.shape[-2:]
    (n, d), sets = x.shape[-2:], coverage(operation).sets
    is_short = operation.pairs.partners(operation) <= 2 * TILES["short farthest"].columns
    spec = unrolled(operation, specify(operation, "short farthest" if is_short else "farthest"))
    # Sets that share no row can share a line.
    gaps = x.new_full((*batch.shape, count if sets is None else 1, n), torch.inf, dtype=computing_dtype(operation))
    gaps.masked_fill_(x.isnan().any(-1).unsqueeze(-2), _HOLDS_NAN)
    cuts = None if sets is None else sets.cuts[..., 0].flatten().contiguous()
    starts = batch.matrix(cast(Farthest, operation.reduction).starts)
    arguments = n, d, count, k, cuts, starts, batch.matrix(gaps.expand(*batch.shape, count, n)), result.fill_(-1)
    launch_for(spec, _farthest, batch.outputs * count, Walk(operation, spec, batch).inputs, *arguments)
