"""K @ v"""

from typing import Any, NamedTuple, cast

import triton
import triton.language as tl
from torch import Tensor

from pairkit._backends.triton.gradient import Pulls, Visit, fill_gradients
from pairkit._backends.triton.launch import Inputs, Matrix, add_up
from pairkit._backends.triton.numerics import accumulate, rounding_error
from pairkit._backends.triton.tiles import Sizes, claim, lines, tile_values, wide
from pairkit._backends.triton.walk import SIZES, forward_walk
from pairkit._pairs.operation import Gradients, Operation
from pairkit._pairs.reductions import Matmul

# Columns of v whose products are summed before they join a compensated total.
_BLOCK = tl.constexpr(32)


class _Given(NamedTuple):
    upstream: Any
    v: Any
    width: Any


@triton.jit(do_not_specialize=SIZES)
def _matmul(
    first: tl.tensor,
    inputs: Inputs,
    n: tl.tensor,
    m: tl.tensor,
    d: tl.tensor,
    splits: tl.tensor,
    v: Matrix,
    width: tl.tensor,
    totals: tl.tensor,
    S: tl.constexpr,
) -> None:
    sizes = Sizes(n, m, d)
    slot, entry, split, columns = claim(first, sizes, splits, S)
    for tile in range(split, tl.cdiv(wide(m), S.rows), splits):
        rows = wide(tile) * S.rows + tl.arange(0, S.rows)[:, None]
        values = tile_values(inputs, sizes, entry, rows, columns[None, :], S)
        vectors = lines(v, inputs.batch, entry, rows, m)
        for c in range(width):
            terms = tl.where(rows < m, values * tl.load(vectors + wide(c) * v.column).to(S.dtype), 0.0)
            accumulate(totals, (slot * width + c) * n + columns, tl.sum(terms, 0), columns < n, S)


def forward(operation: Operation, result: Tensor) -> None:
    v, width = cast(Matmul, operation.reduction).v, result.shape[-1]
    walk = forward_walk(operation, result, "kernel", width)
    totals = walk.totals(width)
    walk.run(_matmul, walk.batch.matrix(v), width, totals)
    result.copy_(add_up(totals).mT)


@triton.jit
def _pull(given: _Given, batch: tl.tuple, visit: Visit, of_reduction: "tl.tensor | None", S: tl.constexpr) -> tl.tensor:
    of_i = lines(given.upstream, batch, visit.entry, visit.i, visit.count_i)
    of_j = lines(given.v, batch, visit.entry, visit.j, visit.count_j)
    pull = tl.full([S.rows, S.columns], 0, S.dtype)
    block = pull
    for first in range(0, given.width, _BLOCK):
        for c in range(first, tl.minimum(first + _BLOCK, given.width)):
            upstream = tl.load(of_i + wide(c) * given.upstream.column).to(S.dtype)
            block += upstream * tl.load(of_j + wide(c) * given.v.column).to(S.dtype)
        pull, block = pull + block, rounding_error(pull, block)
    return pull


def backward(operation: Operation, result: Tensor | None, upstream: Tensor, gradients: Gradients) -> None:
    given = _Given(upstream, cast(Matmul, operation.reduction).v, upstream.shape[-1])
    fill_gradients(operation, Pulls(_pull, given), gradients)
