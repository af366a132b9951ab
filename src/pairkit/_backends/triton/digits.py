"""Points as rows of int8 digits, for exact matrix products, with a bound on what each row lost.

"On a GPU" in docs/accuracy.md derives the bounds. Lengths here are in a row's own unit: the value of 1 in its leading
digit.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pairkit._backends.triton.launch import Batch, Matrix, blocks, launch
from pairkit._backends.triton.numerics import EPS, INF, quotient, root
from pairkit._backends.triton.places import lines, locate, program, wide
from pairkit._pairs.shapes import batch_of

# Each plane of digits is padded with zeros to a multiple of this.
PADDING = 128
# The second of two digits counts in these parts of the first, which keeps it within int8.
BASE = tl.constexpr(254.0)
# A row that reaches further from the centre is wild: its digits are 0, and its facts say not to use them.
FARTHEST = tl.constexpr(2.0**47)
_ROWS = tl.constexpr(8)
_SAMPLE = 32


class Digits(NamedTuple):
    digits: Any  # (..., n, planes * padded width)
    facts: Any  # a few float32 numbers for each row, of which the first is its unit


class Source(NamedTuple):
    batch: Any
    points: Any
    centre: Any
    weights: Any
    n: Any
    d: Any
    end: int = 1


def centre_of(x1: Tensor, x2: Tensor) -> Tensor:
    """(..., 1, d): the median of some rows of one set. Outliers do not move it, and it keeps integers exact."""
    points = min(x1, x2, key=lambda points: (math.prod(points.shape[:-2]), -points.shape[-2]))
    sample = points[..., :: blocks(points.shape[-2], _SAMPLE), :].sort(-2).values
    return sample.narrow(-2, (sample.shape[-2] - 1) // 2, 1)


@triton.jit
def tame(centre: tl.tensor) -> tl.tensor:
    """A feature that is mostly NaN or huge has its centre at 0."""
    return tl.where(tl.abs(centre.to(tl.float32)) < 2.0**100, centre.to(tl.float32), 0.0)


@triton.jit
def rows_of(first: tl.tensor, source: Source) -> tl.tuple:
    """The program's entry of the batch, and its (R, 1) rows."""
    panels = tl.cdiv(wide(source.n), _ROWS)
    return program(first) // panels, program(first) % panels * _ROWS + tl.arange(0, _ROWS)[:, None]


@triton.jit
def centred(source: Source, entry: tl.tensor, rows: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Times the roots of the weights. Past the last feature it is 0."""
    line, inside = lines(source.points, source.batch, entry, rows, source.n), k < source.d
    centre = tl.load(locate(source.centre, source.batch, entry) + wide(k) * source.centre.column, inside, 0.0)
    values = tl.load(line + wide(k) * source.points.column, inside, 0.0).to(tl.float32) - tame(centre)
    if source.weights is not None:
        weights = locate(source.weights, source.batch, entry) + wide(k) * source.weights.column
        values *= root(tl.load(weights, inside, 0.0))
    return values


@triton.jit
def _extent(source: Source, entry: tl.tensor, rows: tl.tensor, PADDING: tl.constexpr) -> tl.tuple:
    """Each row's largest magnitude and its length, which are 0 if it is wild; and whether it is not."""
    largest = tl.full([_ROWS, PADDING], 0, tl.float32)
    squares = largest
    for first in range(0, source.d, PADDING):
        values = centred(source, entry, rows, first + tl.arange(0, PADDING)[None, :])
        largest, squares = tl.maximum(largest, tl.abs(values)), tl.fma(values, values, squares)
    length = root(tl.sum(squares, 1, keep_dims=True))
    is_tame = length < FARTHEST
    return tl.where(is_tame, tl.max(largest, 1, keep_dims=True), 0.0), tl.where(is_tame, length, 0.0), is_tame


@triton.jit
def _total(terms: tl.tensor) -> tl.tensor:
    return tl.sum(terms, 1, keep_dims=True).to(tl.float32)


@triton.jit
def tail(second: tl.tensor, third: tl.tensor, fourth: tl.tensor) -> tl.tensor:
    """A product of two rows less that of their leading digits, in 256ths, from the sums at each later place."""
    return tl.fma(tl.fma(fourth.to(tl.float32), 2.0**-8, third.to(tl.float32)), 2.0**-8, second.to(tl.float32))


@triton.jit
def _rounded(exact: tl.tensor) -> tl.tuple:
    """To int32, and the rest. Both are exact below 2²³."""
    rounded = tl.floor(exact + 0.5)
    return rounded.to(tl.int32), exact - rounded


@triton.jit
def _store_facts(facts: tl.tensor, line: tl.tensor, values: tl.tuple, mask: tl.tensor) -> None:
    for index in tl.static_range(len(values)):
        tl.store(facts + line * len(values) + index, values[index], mask)


@triton.jit(do_not_specialize=["first"])
def _three_digits(
    first: tl.tensor, source: Source, out: Digits, padded: tl.tensor, tolerance: tl.tensor, PADDING: tl.constexpr
) -> None:
    """The facts are the unit; the squared length, in two parts; and the row's share of the least trusted square."""
    entry, rows = rows_of(first, source)
    largest, length, is_tame = _extent(source, entry, rows, PADDING)
    # A power of two that keeps the digits within int8, and a product of leading digits within 24 bits.
    unit = tl.maximum(tl.maximum(largest * (1 / 127.4), length * (1 / 3990)), 1 / FARTHEST)
    exponent = (unit.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000
    unit, inverse = exponent.to(tl.float32, bitcast=True), (0x7F000000 - exponent).to(tl.float32, bitcast=True)

    line, inside = entry * source.n + rows, rows < source.n
    leading = tl.full([_ROWS, PADDING], 0, tl.int32)
    second, third, fourth, fifth, middle = leading, leading, leading, leading, leading
    lost = tl.full([_ROWS, PADDING], 0, tl.float32)
    for begin in range(0, source.d, PADDING):
        k = begin + tl.arange(0, PADDING)[None, :]
        whole, last = _rounded(tl.where(is_tame, centred(source, entry, rows, k) * (inverse * 65536), 0.0))
        upper = (whole + 128) >> 8
        a = (upper + 128) >> 8
        b, c = upper - (a << 8), whole - (upper << 8)
        digits = out.digits + line * 3 * padded + k
        tl.store(digits, a.to(tl.int8), inside)
        tl.store(digits + padded, b.to(tl.int8), inside)
        tl.store(digits + 2 * padded, c.to(tl.int8), inside)
        leading, second, third, fourth = leading + a * a, second + 2 * a * b, third + 2 * a * c, fourth + 2 * b * c
        middle, fifth, lost = middle + b * b, fifth + c * c, tl.fma(last, last, lost)

    rest = root(_total(middle)) * 2.0**-8 + root(_total(fifth)) * 2.0**-16
    length = root(_total(leading)) + rest
    roundings: tl.constexpr = 0.75 if source.weights is None else 2.0
    moved = root(_total(lost)) * 2.0**-16 + EPS * (roundings * length + 3 * rest) + 2.0**-30
    noise = 16 * EPS * length * rest + 2.0**-31 * _total(fifth)
    least = (2 * moved * moved / tolerance + noise) / tolerance * (unit * unit)
    later = tail(_total(second), _total(third + middle), _total(fourth)) * (unit * unit * 2.0**-8)
    values = (unit, _total(leading) * (unit * unit), later, tl.where(is_tame, least, INF))
    _store_facts(out.facts, line, values, inside)


@triton.jit(do_not_specialize=["first"])
def _two_digits(first: tl.tensor, source: Source, out: Digits, padded: tl.tensor, PADDING: tl.constexpr) -> None:
    """The facts are the unit; then for one digit and for both, the squared length or inf, and how far the row moved."""
    entry, rows = rows_of(first, source)
    largest, length, is_tame = _extent(source, entry, rows, PADDING)
    unit = tl.maximum(largest * (1 / 127), 1 / FARTHEST)
    inverse = quotient(tl.full([], 1, tl.float32), unit)

    line, inside = entry * source.n + rows, rows < source.n
    leading, lost = tl.full([_ROWS, PADDING], 0, tl.int32), tl.full([_ROWS, PADDING], 0, tl.float32)
    second, third, still_lost = leading, leading, lost
    for begin in range(0, source.d, PADDING):
        k = begin + tl.arange(0, PADDING)[None, :]
        a, rest = _rounded(tl.where(is_tame, centred(source, entry, rows, k) * inverse, 0.0))
        b, last = _rounded(rest * BASE)
        tl.store(out.digits + line * 2 * padded + k, a.to(tl.int8), inside)
        tl.store(out.digits + (line * 2 + 1) * padded + k, b.to(tl.int8), inside)
        leading, second, third = leading + a * a, second + 2 * a * b, third + b * b
        lost, still_lost = tl.fma(rest, rest, lost), tl.fma(last, last, still_lost)

    coarse = tl.where(is_tame, _total(leading), INF)
    fine = coarse + (_total(second) + _total(third) * (1 / BASE)) * (1 / BASE)
    step, roundings = unit * (1 + 2.0**-14), 4 * EPS * length + 2.0**-30 * unit
    moved, still_moved = root(_total(lost)) * step + roundings, root(_total(still_lost)) * step * (1 / BASE) + roundings
    values = (unit, coarse * (unit * unit), moved, fine * (unit * unit), still_moved)
    _store_facts(out.facts, line, values, inside)


def source_of(points: Tensor, centre: Tensor, weights: Tensor | None) -> tuple[Source, Batch, int]:
    """For a kernel that starts with `rows_of`: its argument, its batch and the number of its programs."""
    batch, (n, d) = (
        Batch(batch_of([points, centre] if weights is None else [points, centre, weights])),
        points.shape[-2:],
    )
    narrow = None if weights is None else weights.float()
    source = Source(batch.sizes, batch.matrix(points), batch.matrix(centre), batch.matrix(narrow), n, d)
    return source, batch, batch.outputs * blocks(n, _ROWS.value)


def padded_width(points: Tensor) -> int:
    return blocks(points.shape[-1], PADDING) * PADDING


def _digits(
    kernel: Any, planes: int, facts: int, points: Tensor, centre: Tensor, weights: Tensor | None, *rest: Any
) -> Digits:
    (source, batch, programs), padded = source_of(points, centre, weights), padded_width(points)
    digits = points.new_empty(*batch.shape, source.n, planes * padded, dtype=torch.int8)
    out = Digits(digits, points.new_empty(*batch.shape, source.n, facts, dtype=torch.float32))
    launch(kernel, programs, points, source, out, padded, *rest, PADDING)
    return out


def three_digits(points: Tensor, centre: Tensor, weights: Tensor | None, tolerance: float) -> Digits:
    """A distance whose square is above the sum of its rows' last facts is within this relative error."""
    return _digits(_three_digits, 3, 4, points, centre, weights, tolerance)


def two_digits(points: Tensor, centre: Tensor, weights: Tensor | None) -> Digits:
    return _digits(_two_digits, 2, 5, points, centre, weights)


def described(digits: Digits, batch: Batch) -> Digits:
    """With each tensor as a `Matrix`."""
    matrices: list[Matrix | None] = [batch.matrix(tensor) for tensor in digits]
    return Digits(*matrices)
