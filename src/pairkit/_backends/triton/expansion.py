"""The guarded expansion ‖x‖² + ‖y‖² - 2 x·y of float32 points, on int8 tensor cores.

Integer products are exact, so the guard is a theorem on every chip, and no TF32 setting affects it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pairkit._backends.triton.digits import Digits, centre_of, described, padded_width, tail, three_digits
from pairkit._backends.triton.features import Pairs
from pairkit._backends.triton.launch import Batch, Inputs
from pairkit._backends.triton.numerics import INF
from pairkit._backends.triton.places import Sizes, lines, wide
from pairkit._backends.triton.tiles import locate_weights, open_panel, tile_measures
from pairkit._pairs.operation import Operation

_EPS = torch.finfo(torch.float32).eps


class Expansion(NamedTuple):
    own: Any  # `Digits` of matrices
    partners: Any
    padded: Any
    is_one_set: Any
    # The own points as they were given, for the lanes that run along their features.
    by_row: Any
    end: int = 1


def digits_of(operation: Operation) -> tuple[Digits, Digits]:
    """Of x1 and of x2."""
    x1, x2, weights = operation.x1.data, operation.second.data, operation.measure.weights
    # An MMD's bound is on squared distances.
    centre, tolerance = centre_of(x1, x2), (12 if operation.reduction.form == "centred" else 24) * _EPS
    first = three_digits(x1, centre, weights, tolerance)
    return first, first if operation.x2 is None else three_digits(x2, centre, weights, tolerance)


def expansion_of(sides: Sequence[Digits], by_row: Tensor, batch: Batch) -> Expansion:
    """The own side comes first."""
    own, partners = (described(side, batch) for side in sides)
    return Expansion(own, partners, padded_width(by_row), int(sides[0] is sides[1]), batch.matrix(by_row))


@triton.jit
def _planes(pointers: tl.tensor, padded: tl.tensor) -> tl.tuple:
    return tl.load(pointers), tl.load(pointers + padded), tl.load(pointers + 2 * padded)


@triton.jit
def _facts(pointers: tl.tensor) -> tl.tuple:
    return tl.load(pointers), tl.load(pointers + 1), tl.load(pointers + 2), tl.load(pointers + 3)


@triton.jit
def _product(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.dot(left, right, total, out_dtype=tl.int32)


@triton.jit
def _expand(
    inputs: Inputs, sizes: Sizes, entry: tl.tensor, rows: tl.tensor, columns: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """A tile's squared distances, and which of them can be trusted."""
    given, k = inputs.expansion, tl.arange(0, S.depth)
    partners = lines(given.partners.digits, inputs.batch, entry, rows, sizes.partners) + k[None, :]
    own = lines(given.own.digits, inputs.batch, entry, columns, sizes.own) + k[:, None]
    # The sums at each place. The product of the last digits is left out.
    first = tl.full([S.rows, S.columns], 0, tl.int32)
    second, third, fourth = first, first, first
    for begin in range(0, sizes.d, S.depth):
        a, b, c = _planes(partners + begin, given.padded)
        x, y, z = _planes(own + begin, given.padded)
        first = _product(a, x, first)
        second = _product(a, y, _product(b, x, second))
        third = _product(a, z, _product(b, y, _product(c, x, third)))
        fourth = _product(b, z, _product(c, y, fourth))

    unit, leading, later, least = _facts(lines(given.partners.facts, inputs.batch, entry, rows, sizes.partners))
    own_unit, own_leading, own_later, own_least = _facts(
        lines(given.own.facts, inputs.batch, entry, columns, sizes.own)
    )
    scale = -unit * own_unit
    # Exact, so each sum with it rounds only what is left after the cancellation.
    product = first.to(tl.float32) * scale
    squared = ((leading + product) + (own_leading + product)) + tl.fma(
        tail(second, third, fourth), scale * 2.0**-7, later + own_later
    )
    least += own_least
    trusted = squared > least
    if S.measure.is_bounded:
        trusted &= squared * least < 0.7
    # Rows past the end repeat the last, and must cause no repairs.
    skipped = (rows >= sizes.partners) | (columns >= sizes.own)
    if given.is_one_set:
        skipped |= (rows == columns) & (own_least < INF)
    return tl.where(skipped, 0.0, squared), trusted | skipped


@triton.jit
def _by_differences(
    inputs: Inputs, sizes: Sizes, entry: tl.tensor, top: tl.tensor, left: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """With the tile's columns in quarters, each thread has a block of pairs that share their loads."""
    own = left + tl.arange(0, 4)[:, None, None] * (S.columns // 4) + tl.arange(0, S.columns // 4)
    panel = open_panel(inputs, sizes, entry, own, S)
    values = tile_measures(inputs, sizes, panel, top + tl.arange(0, S.rows)[None, :, None], S)[0]
    return tl.reshape(tl.permute(values, (1, 0, 2)), [S.rows, S.columns])


@triton.jit
def _one_by_one(
    inputs: Inputs, sizes: Sizes, entry: tl.tensor, rows: tl.tensor, columns: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    by_row = inputs.expansion.by_row
    own = lines(by_row, inputs.batch, entry, columns[:, None], sizes.own)
    partners = lines(inputs.partners, inputs.batch, entry, rows[:, None], sizes.partners)
    weights, weight_step = locate_weights(inputs, entry)
    steps = (wide(by_row.column), wide(inputs.partners.column), weight_step)
    return tl.reshape(
        S.measure.evaluate(Pairs(own, partners, weights, *steps, sizes.d, 0, 0, ()), False, S)[0], [1, S.rows]
    )


@triton.jit
def expanded_measures(
    inputs: Inputs, sizes: Sizes, entry: tl.tensor, top: tl.tensor, left: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """Doubtful pairs are measured by their differences: one of each column at a time, or else the whole tile."""
    LISTED: tl.constexpr = S.listed
    lanes, columns = tl.arange(0, S.rows)[:, None], left + tl.arange(0, S.columns)
    squared, trusted = _expand(inputs, sizes, entry, top + lanes, columns[None, :], S)
    values = tl.where(trusted, S.measure.of_squares(squared, S), -1.0)
    if tl.min(values) < 0:
        most = tl.max(tl.sum((values < 0).to(tl.int32), 0))
        if most * 16 > S.rows:
            values = _by_differences(inputs, sizes, entry, top, left, S)
        else:
            for _ in range(most):
                lane = tl.min(tl.where(values < 0, lanes, S.rows), 0)
                # The columns with nothing left all read the same two rows.
                found = _one_by_one(inputs, sizes, entry, top + lane, tl.where(lane < S.rows, columns, 0), LISTED)
                values = tl.where(lanes == lane[None, :], found, values)
    return values
