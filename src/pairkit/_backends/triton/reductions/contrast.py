"""The weighted sum over a triangle that is behind every MMD."""

from typing import Any, NamedTuple, cast

import triton
import triton.language as tl
from torch import Tensor

from pairkit._backends.triton.gradient import Pulls, Visit, add_columns, fill_gradients
from pairkit._backends.triton.launch import Inputs, Matrix, add_up
from pairkit._backends.triton.numerics import accumulate
from pairkit._backends.triton.pairsets import coverage
from pairkit._backends.triton.tiles import Sizes, claim, lines, locate, partner_range, tile_values, wide
from pairkit._backends.triton.walk import SIZES, forward_walk
from pairkit._pairs.operation import Gradients, Operation
from pairkit._pairs.reductions import Contrast


class _Given(NamedTuple):
    upstream: Any
    members: Any


@triton.jit
def _weights(
    members: Matrix, batch: tl.tuple, entry: tl.tensor, rows: tl.tensor, columns: tl.tensor, n: tl.tensor
) -> tl.tuple:
    """The weights of the rows and of the columns; each pair's factor; and whether it is within a group."""
    row, column = lines(members, batch, entry, rows, n), lines(members, batch, entry, columns, n)
    step = wide(members.column)
    together = tl.load(row + 2 * step) == tl.load(column + 2 * step)
    return tl.load(row), tl.load(column), tl.where(together, tl.load(column + step), -1.0), together


@triton.jit(do_not_specialize=SIZES)
def _contrast(
    first: tl.tensor,
    inputs: Inputs,
    n: tl.tensor,
    m: tl.tensor,
    d: tl.tensor,
    splits: tl.tensor,
    members: Matrix,
    ranges: "tl.tensor | None",
    totals: tl.tensor,
    DIAGONAL: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """One triangle. The terms nearly cancel, so they are weighed and summed in float64."""
    sizes = Sizes(n, m, d)
    slot, entry, split, columns = claim(first, sizes, splits, S)
    begin = partner_range(ranges, columns, sizes)[0]
    end = tl.minimum(columns + (1 if DIAGONAL else 0), m)
    top = tl.min(begin)
    for tile in range(split, tl.cdiv(tl.max(end) - top, S.rows), splits):
        rows = top + wide(tile) * S.rows + tl.arange(0, S.rows)[:, None]
        values = tile_values(inputs, sizes, entry, rows, columns[None, :], S).to(tl.float64)
        row_weight, weight, factor, _ = _weights(members, inputs.batch, entry, rows, columns[None, :], n)
        terms = values * (row_weight * weight * factor)
        terms = tl.where(rows == columns[None, :], terms, 2 * terms)
        terms = tl.where((rows >= begin[None, :]) & (rows < end[None, :]), terms, 0.0)
        accumulate(totals, slot * n + columns, tl.sum(terms, 0), columns < n, S)


def forward(operation: Operation, result: Tensor) -> None:
    walk, covered = forward_walk(operation, result, "kernel", 1), coverage(operation)
    members, totals = walk.batch.matrix(cast(Contrast, operation.reduction).members), walk.totals(1)
    walk.run(_contrast, members, covered.ranges(operation.x1.count), totals, covered.diagonal)
    result.copy_(add_up(totals).sum(-1, keepdim=True))


@triton.jit
def _pull(given: _Given, batch: tl.tuple, visit: Visit, of_reduction: "tl.tensor | None", S: tl.constexpr) -> tl.tensor:
    upstream = locate(given.upstream, batch, visit.entry)
    row_weight, weight, factor, together = _weights(given.members, batch, visit.entry, visit.j, visit.i, visit.count_i)
    scaled = tl.load(upstream).to(tl.float64) * row_weight
    pull = (2 * scaled * weight * factor).to(S.dtype)
    if of_reduction is not None:
        counted = visit.live & (scaled != 0)
        add_columns(of_reduction, 3 * visit.slot, 2 * scaled * factor * visit.total, counted, visit, S)
        add_columns(of_reduction, 3 * visit.slot + 1, scaled * weight * visit.total, counted & together, visit, S)
    return pull


def backward(operation: Operation, result: Tensor | None, upstream: Tensor, gradients: Gradients) -> None:
    given = _Given(upstream, cast(Contrast, operation.reduction).members)
    fill_gradients(operation, Pulls(_pull, given, differentiates="members"), gradients)
