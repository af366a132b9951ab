"""Where a program works: its entry of the batch, its tiles, and the addresses of their points.

A tile has the program's own points as its columns, and their partners as its rows. Every index is int64.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from pairkit._backends.triton.features import Pairs
from pairkit._backends.triton.launch import Inputs, Matrix
from pairkit._backends.triton.profiles import profile


@triton.jit
def wide(number: tl.tensor) -> tl.tensor:
    """Triton passes a small integer as int32, and 1 as a constant."""
    return tl.full([], 0, tl.int64) + number


@triton.jit
def locate(matrix: Matrix, batch: tl.tuple, entry: tl.tensor) -> tl.tensor:
    """The matrix of one entry of the batch, or of a block of entries."""
    pointer = matrix.base + 0 * entry
    for dim in tl.static_range(len(batch)):
        pointer += entry % batch[dim] * matrix.batch[dim]
        entry //= batch[dim]
    return pointer


@triton.jit
def lines(matrix: Matrix, batch: tl.tuple, entry: tl.tensor, indices: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Some rows of a matrix. Those past its end repeat the last, so they can be read without a mask."""
    return locate(matrix, batch, entry) + tl.minimum(indices, count - 1) * matrix.row


@triton.jit
def make_pairs(
    inputs: Inputs,
    entry: tl.tensor,
    own: tl.tensor,
    partners: tl.tensor,
    d: tl.tensor,
    parameter: tl.tensor,
    shift: tl.tensor,
    S: tl.constexpr,
) -> Pairs:
    weights, weight_step = 0, 0
    if S.weighted:
        weights, weight_step = locate(inputs.weights, inputs.batch, entry), wide(inputs.weights.column)
    return Pairs(
        own, partners, weights, wide(inputs.own.column), wide(inputs.partners.column), weight_step, d, parameter, shift
    )


class Sizes(NamedTuple):
    own: Any
    partners: Any
    d: Any


@triton.jit
def tile_pairs(
    inputs: Inputs, sizes: Sizes, entry: tl.tensor, rows: tl.tensor, columns: tl.tensor, S: tl.constexpr
) -> Pairs:
    own = lines(inputs.own, inputs.batch, entry, columns, sizes.own)
    partners = lines(inputs.partners, inputs.batch, entry, rows, sizes.partners)
    parameter = 0
    if inputs.parameter is not None:
        parameter = tl.load(inputs.parameter)
    return make_pairs(inputs, entry, own, partners, sizes.d, parameter, 0, S)


@triton.jit
def locate_params(inputs: Inputs, entry: tl.tensor) -> tl.tuple:
    return locate(inputs.params, inputs.batch, entry), wide(inputs.params.row), wide(inputs.params.column)


@triton.jit
def tile_values(
    inputs: Inputs, sizes: Sizes, entry: tl.tensor, rows: tl.tensor, columns: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """The distances or kernel values of (R, 1) rows and (1, C) columns."""
    values = S.measure.evaluate(tile_pairs(inputs, sizes, entry, rows, columns, S), False, S)[0]
    if len(S.terms) > 0:
        values = profile(values, locate_params(inputs, entry), S)
    return values


@triton.jit
def claim(first: tl.tensor, sizes: Sizes, splits: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """For a program that sums over partners: (slot, output, split, columns).

    It takes every `splits`-th tile of rows from `split` on, for one output of the batch. Its scratch is the
    slot-th, in the order (outputs, splits).
    """
    program, panels = wide(first) + tl.program_id(0), tl.cdiv(wide(sizes.own), S.columns)
    slot = program // panels
    return slot, slot // splits, slot % splits, program % panels * S.columns + tl.arange(0, S.columns)


@triton.jit
def partner_range(ranges: "tl.tensor | None", columns: tl.tensor, sizes: Sizes) -> tl.tuple:
    """The rows that each column meets. `ranges`, if given, is a contiguous (n, 2) of them."""
    if ranges is None:
        return 0 * columns, 0 * columns + sizes.partners
    else:
        line = ranges + 2 * tl.minimum(columns, sizes.own - 1)
        return tl.load(line), tl.load(line + 1)
