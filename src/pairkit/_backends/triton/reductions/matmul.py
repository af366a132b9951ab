"""K @ v"""

from typing import Any, NamedTuple, cast

import triton
import triton.language as tl
from torch import Tensor

from pairkit._backends.triton.gradient import Pulls, Visit, fill_gradients
from pairkit._backends.triton.launch import Batch, Inputs, Matrix, narrowed
from pairkit._backends.triton.numerics import INF, anywhere, compensated, rounding_error
from pairkit._backends.triton.places import Sizes, claim, lines, meets, reach_of, share_of_rows, wide
from pairkit._backends.triton.spans import forward_walks, summing_spec
from pairkit._backends.triton.tiles import open_panel, tile_values
from pairkit._backends.triton.totals import accumulate, add_up
from pairkit._backends.triton.walk import SIZES, Walk
from pairkit._pairs.operation import Gradients, Operation
from pairkit._pairs.reductions import Matmul

# Columns of v whose products are summed before they join a compensated total.
_BLOCK = tl.constexpr(32)
# Columns of v that one evaluation of the kernel serves: few, or else many.
_FEW, _MANY = 16, 64


class _Given(NamedTuple):
    upstream: Any
    v: Any
    width: Any
    end: int = 1


@triton.jit
def _add_row_by_row(total: tl.tensor, vectors: tl.tensor, values: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Adds vectors @ values over the pairs that count. In a product, NaN or inf would reach the other sets' columns."""
    rows = tl.arange(0, values.shape[0])
    for row in range(values.shape[0]):
        vector = tl.sum(tl.where(rows[None, :] == row, vectors, 0.0), 1, keep_dims=True)
        value = tl.sum(tl.where(rows[:, None] == row, values, 0.0), 0, keep_dims=True)
        counts = tl.max(((rows[:, None] == row) & live).to(tl.int32), 0, keep_dims=True) > 0
        total += tl.where(counts, vector * value, 0.0)
    return total


@triton.jit(do_not_specialize=[*SIZES, "width"])
def _matmul(
    first: tl.tensor,
    inputs: Inputs,
    n: tl.tensor,
    m: tl.tensor,
    d: tl.tensor,
    begin: tl.tensor,
    splits: tl.tensor,
    v: Matrix,
    width: tl.tensor,
    ranges: "tl.tensor | None",
    totals: tl.tensor,
    WIDTH: tl.constexpr,
    S: tl.constexpr,
) -> None:
    sizes = Sizes(n, m, d, begin)
    slot, entry, split, own = claim(first, sizes, splits, S)
    panel = open_panel(inputs, sizes, entry, own[None, :], S)
    reach = reach_of(ranges, panel.columns, sizes, S)
    first_row, last_row = share_of_rows(reach.top, reach.bottom, split, splits, S)
    for left in range(0, width, WIDTH):
        c = left + tl.arange(0, WIDTH)[:, None]
        total = tl.full([WIDTH, S.columns], 0, S.dtype)
        carry = total
        for top in range(first_row, last_row, S.rows):
            rows = top + tl.arange(0, S.rows)
            live = meets(reach, rows[:, None])
            values = tl.where(live, tile_values(inputs, sizes, panel, rows[:, None], S), 0.0)
            if WIDTH == 1:
                vector = tl.load(lines(v, inputs.batch, entry, rows[:, None], m), rows[:, None] < m, 0.0).to(S.dtype)
                if ranges is not None:
                    vector = tl.where(live, vector, 0.0)
                total, carry = compensated(total, carry, tl.sum(values * vector, 0, keep_dims=True))
            else:
                pointers = lines(v, inputs.batch, entry, rows[None, :], m) + wide(c) * v.column
                vectors = tl.load(pointers, (rows[None, :] < m) & (c < width), 0.0).to(S.dtype)
                if ranges is not None and anywhere(~(tl.abs(vectors) < INF)):
                    carry = _add_row_by_row(carry, vectors, values, live)
                else:
                    carry = tl.dot(vectors, values, carry, input_precision="ieee", out_dtype=S.dtype)
                total, carry = total + carry, rounding_error(total, carry)
        inside = (c < width) & (own[None, :] < n)
        accumulate(totals, (slot * width + c) * n + own[None, :], total + carry, inside)


def forward(operation: Operation, result: Tensor) -> None:
    batch, width = Batch(result.shape[:-2]), result.shape[-1]
    spec = summing_spec(operation, "kernel" if width == 1 else "product")
    # Triton cannot compile a float64 product of values that were loaded as a half type.
    v = cast(Matmul, operation.reduction).v
    v = v.double() if spec.dtype == tl.float64 else narrowed(v, spec)
    walk = Walk(operation, spec, batch, scratch=width)
    totals, served = walk.totals(width), 1 if width == 1 else _FEW if width <= _FEW else _MANY
    for span in forward_walks(operation, walk):
        span.run(_matmul, batch.matrix(v), width, walk.ranges, totals, served)
    add_up(totals, result)


@triton.jit
def _pull(given: _Given, batch: tl.tuple, visit: Visit, of_reduction: "tl.tensor | None", S: tl.constexpr) -> tl.tensor:
    of_i = lines(given.upstream, batch, visit.entry, visit.i, visit.count_i)
    of_j = lines(given.v, batch, visit.entry, visit.j, visit.count_j)
    pull = tl.full([S.rows, S.columns], 0, S.dtype)
    block = pull
    for first in range(0, given.width, _BLOCK):
        for c in range(first, tl.minimum(first + _BLOCK, given.width)):
            upstream = tl.load(of_i + wide(c) * given.upstream.column).to(S.dtype)
            block = tl.fma(upstream, tl.load(of_j + wide(c) * given.v.column).to(S.dtype), block)
        pull, block = pull + block, rounding_error(pull, block)
    return pull


def backward(operation: Operation, result: Tensor | None, upstream: Tensor, gradients: Gradients) -> None:
    # Adjacent threads read one column of adjacent rows.
    by_column = [tensor.mT.contiguous().mT for tensor in (upstream, cast(Matmul, operation.reduction).v)]
    fill_gradients(operation, Pulls(_pull, _Given(by_column[0], by_column[1], upstream.shape[-1])), gradients)
