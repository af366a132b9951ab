"""The gradient of wide points as a matrix product.

For a block of partners at a time, the walk stores each pair's factor w. Then Σ w (x - y) is (Σ w) x - W Y on tensor
cores where that keeps its digits, and a sum of differences elsewhere. docs/accuracy.md derives the guard.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pairkit._backends.triton.digits import (
    FARTHEST,
    Source,
    centre_of,
    centred,
    rows_of,
    source_of,
)
from pairkit._backends.triton.launch import Matrix, blocks, launch
from pairkit._backends.triton.numerics import INF, anywhere, compensated
from pairkit._backends.triton.places import Sizes, lines, locate, program, share, wide
from pairkit._backends.triton.spans import Spans
from pairkit._backends.triton.spec import TILES, generation
from pairkit._backends.triton.totals import accumulate
from pairkit._backends.triton.walk import Walk
from pairkit._pairs.operation import Operation

# Tiles whose marks are looked at together, and whose sums are added plainly.
_GLANCE = tl.constexpr(8)


class Side(NamedTuple):
    """What the products need of one set of points."""

    planes: Any  # (..., n, 3 * padded width): bfloat16 numbers that add up to the centred points
    lengths: Any  # (..., n, 1), of the centred points, or inf
    finite: Any  # (..., n, d): the points, with those that no tame pair has made harmless


class Stage(NamedTuple):
    """For one span of partners. For each entry of the batch, the first three have `stride` columns."""

    factors: Any  # a row for each of `height` partners
    marks: Any  # a row for each tile: 1 where the product serves it, and 0 where differences must
    sums: Any  # likewise: the sum of its factors, where the product serves it
    height: Any
    stride: Any
    own_lengths: Any
    partner_lengths: Any
    end: int = 1


@triton.jit
def _leading_part(values: tl.tensor) -> tl.tuple:
    """The nearest bfloat16, and the rest. Integer instructions are faster than the conversion."""
    bits = (values.to(tl.int32, bitcast=True) + 0x8000) & -0x10000
    return (bits >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True), values - bits.to(tl.float32, bitcast=True)


@triton.jit
def _split(values: tl.tensor) -> tl.tuple:
    """Exactly, unless the last part underflows."""
    high, rest = _leading_part(values)
    middle, rest = _leading_part(rest)
    return high, middle, _leading_part(rest)[0]


@triton.jit(do_not_specialize=["first"])
def _planes(
    first: tl.tensor, source: Source, planes: tl.tensor, lengths: tl.tensor, padded: tl.tensor, PADDING: tl.constexpr
) -> None:
    entry, rows = rows_of(first, source)
    line, inside = entry * source.n + rows, rows < source.n
    squares = tl.full([rows.shape[0], PADDING], 0, tl.float32)
    for begin in range(0, source.d, PADDING):
        k = begin + tl.arange(0, PADDING)[None, :]
        values = centred(source, entry, rows, k)
        squares = tl.fma(values, values, squares)
        parts = _split(tl.where(tl.abs(values) < FARTHEST, values, 0.0))
        for plane in tl.static_range(3):
            tl.store(planes + (line * 3 + plane) * padded + k, parts[plane], inside)
    length = tl.sqrt(tl.sum(squares, 1, keep_dims=True))
    # The floor stands for whatever underflowed.
    tl.store(lengths + line, tl.where(length < 0.5 * FARTHEST, length + 2.0**-55, INF), inside)


def _features(points: Tensor) -> int:
    """Of a tile of the product. In generations 10 and 11, its six sums must fit in the tensor memory."""
    most = 64 if generation(points.device) in (10, 11) else TILES["contraction"].columns
    return min(most, TILES["contraction"].columns, triton.next_power_of_2(points.shape[-1]))


def _side(points: Tensor, centre: Tensor) -> Side:
    (source, batch, programs), step = source_of(points, centre, None), _features(points)
    padded = blocks(source.d, step) * step
    planes = points.new_empty(*batch.shape, source.n, 3 * padded, dtype=torch.bfloat16)
    lengths = points.new_empty(*batch.shape, source.n, 1, dtype=torch.float32)
    launch(_planes, programs, points, source, planes, lengths, padded, step)
    return Side(planes, lengths, points.float().clamp(-(2.0**126), 2.0**126).nan_to_num_().contiguous())


def sides_of(operation: Operation) -> tuple[Side, Side]:
    """Of x1 and of x2."""
    x1, x2 = operation.x1.data, operation.second.data
    first = _side(x1, centre := centre_of(x1, x2))
    return first, first if operation.x2 is None else _side(x2, centre)


@triton.jit
def stage_tile(
    stage: Stage,
    batch: tl.tuple,
    sizes: Sizes,
    entry: tl.tensor,
    top: tl.tensor,
    own: tl.tensor,
    factors: tl.tensor,
    distances: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Stores a tile's factors, and marks the own points for which the product is within 36 eps of their terms."""
    rows, pulls = top + tl.arange(0, S.rows)[:, None], tl.abs(factors)
    own_lengths = tl.load(lines(stage.own_lengths, batch, entry, own[None, :], sizes.own))
    lengths = tl.load(lines(stage.partner_lengths, batch, entry, rows, sizes.partners))
    # The last term is what a factor's lower parts lose to underflow.
    slack = pulls * (36 * distances - 5 * own_lengths) - 23 * lengths * (pulls + tl.minimum(pulls * 2.0**20, 2.0**-114))
    is_safe = tl.sum(tl.where(factors == 0, 0.0, slack), 0) > -(2.0**-110)
    if S.weighted:
        # A weighted distance says too little about the size of its term.
        is_safe = tl.sum(pulls, 0) == 0
    line = entry * stage.height + (top - sizes.begin)
    tl.store(stage.factors + (line + tl.arange(0, S.rows)[:, None]) * stage.stride + own[None, :], factors)
    tl.store(stage.marks + line // S.rows * stage.stride + own, is_safe.to(tl.float32))
    tl.store(stage.sums + line // S.rows * stage.stride + own, tl.where(is_safe, tl.sum(factors, 0), 0.0))


class _Job(NamedTuple):
    batch: Any
    own: Any  # a `Matrix`, like the partners
    partners: Any
    totals: Any
    n: Any
    d: Any
    splits: Any
    end: int = 1


@triton.jit
def _claim(
    first: tl.tensor, job: _Job, rows: tl.tensor, OWN: tl.constexpr, FEATURES: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """The program's slot, entry, own points and features; and its share of the span's rows."""
    chunks, panels = tl.cdiv(wide(job.d), FEATURES), tl.cdiv(wide(job.n), OWN)
    slot = program(first) // (chunks * panels)
    own = program(first) // chunks % panels * OWN + tl.arange(0, OWN)
    features = (program(first) % chunks).to(tl.int32) * FEATURES + tl.arange(0, FEATURES)
    top, bottom = share(tl.cdiv(rows, TILE), slot % job.splits, job.splits)
    return slot, slot // job.splits, own, features, top.to(tl.int32) * TILE, bottom.to(tl.int32) * TILE


@triton.jit(do_not_specialize=["first", "begin", "end"])
def _multiply(
    first: tl.tensor,
    job: _Job,
    stage: Stage,
    begin: tl.tensor,
    end: tl.tensor,
    padded: tl.tensor,
    OWN: tl.constexpr,
    FEATURES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    slot, entry, own, features, top, bottom = _claim(first, job, end - begin, OWN, FEATURES, TILE)
    steps, inside = tl.arange(0, TILE), own[:, None] < tl.cdiv(job.n, 16) * 16
    factors = stage.factors + (entry * stage.height + steps[None, :]) * stage.stride + own[:, None]
    tiles = entry * (stage.height // TILE) * stage.stride + own
    total = tl.full([OWN, FEATURES], 0, tl.float32)
    step = total
    for row in range(top, bottom, TILE):
        w = tl.load(factors + wide(row) * stage.stride, inside, 0.0)
        w *= tl.load(stage.marks + (tiles + wide(row // TILE) * stage.stride)[:, None], inside, 0.0)
        planes = lines(job.partners, job.batch, entry, begin + row + steps[:, None], end) + features[None, :]
        x, y, z = tl.load(planes), tl.load(planes + padded), tl.load(planes + 2 * padded)
        a, b, c = _split(w)
        # Tensor cores truncate, so they sum only one step, the small parts first, from what the total lost last.
        step = tl.dot(a, z, tl.dot(b, y, tl.dot(c, x, step)))
        step = tl.dot(a, x, tl.dot(a, y, tl.dot(b, x, step)))
        following = total + step
        total, step = following, step - (following - total)
    total += step
    sums = tl.full([OWN], 0, tl.float32)
    carry = sums
    for tile in tl.range(top // TILE, bottom // TILE, loop_unroll_factor=8):
        sums, carry = compensated(
            sums, carry, tl.load(stage.sums + tiles + wide(tile) * stage.stride, own < job.n, 0.0)
        )
    planes = lines(job.own, job.batch, entry, own[:, None], job.n) + features[None, :]
    points = tl.load(planes + 2 * padded).to(tl.float32) + tl.load(planes + padded).to(tl.float32)
    gradient = tl.fma((sums + carry)[:, None], points + tl.load(planes).to(tl.float32), -total)
    index = (slot * job.d + features[None, :]) * job.n + own[:, None]
    accumulate(job.totals, index, gradient, (own[:, None] < job.n) & (features[None, :] < job.d))


@triton.jit(do_not_specialize=["first", "begin", "end"])
def _subtract(
    first: tl.tensor,
    job: _Job,
    stage: Stage,
    begin: tl.tensor,
    end: tl.tensor,
    weights: "Matrix | None",
    OWN: tl.constexpr,
    FEATURES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    slot, entry, own, features, first_row, last_row = _claim(first, job, end - begin, OWN, FEATURES, TILE)
    own, k = own[None, :], tl.minimum(features, job.d - 1)[:, None]
    factors = stage.factors + entry * stage.height * stage.stride + tl.minimum(own, job.n - 1)
    marks = stage.marks + entry * (stage.height // TILE) * stage.stride + tl.minimum(own, job.n - 1)
    for glance in range(first_row, last_row, _GLANCE * TILE):
        last, tops = tl.minimum(glance + _GLANCE * TILE, last_row), glance + TILE * tl.arange(0, _GLANCE)[:, None]
        if anywhere(tl.load(marks + wide(tops // TILE) * stage.stride, tops < last, 1.0) == 0):
            # Loaded a feature at a time, they lie like the factors: each thread has whole columns.
            line, points = lines(job.own, job.batch, entry, own, job.n), tl.full([FEATURES, OWN], 0, tl.float32)
            for lane in tl.static_range(FEATURES):
                feature = tl.minimum(tl.min(features) + lane, job.d - 1)
                points = tl.where(tl.arange(0, FEATURES)[:, None] == lane, tl.load(line + feature), points)
            total = tl.full([FEATURES, OWN], 0, tl.float32)
            for top in range(glance, last, TILE):
                is_left = tl.load(marks + wide(top // TILE) * stage.stride) == 0
                if anywhere(is_left):
                    part = tl.full([FEATURES, OWN], 0, tl.float32)
                    for row in tl.range(top, top + TILE, loop_unroll_factor=4):
                        partner = tl.load(lines(job.partners, job.batch, entry, begin + row, end) + k)
                        part = tl.fma(tl.load(factors + wide(row) * stage.stride), points - partner, part)
                    total += tl.where(is_left, part, 0.0)
            if weights is not None:
                total *= tl.load(locate(weights, job.batch, entry) + wide(k) * weights.column).to(tl.float32)
            inside = (own < job.n) & (features[:, None] < job.d)
            accumulate(job.totals, (slot * job.d + features[:, None]) * job.n + own, total, inside)
            tl.debug_barrier()


def stages(walk: Walk, spans: Spans, sides: tuple[Side, Side], totals: Tensor | None) -> Iterator[tuple[Walk, Stage]]:
    """Yields each span, and the stage for it to fill; and then adds its pairs to the totals of the own points."""
    (own, partners), batch, tile = sides[:: 1 if walk.owns_x1 else -1], walk.batch, walk.spec.rows
    # Each factor takes the place of its pair's measure.
    factors = spans.new_block(walk)
    height, stride = factors.shape[-2:]
    marks, sums = factors.new_empty(2, batch.outputs, height // tile, stride)
    stage = Stage(factors, marks, sums, height, stride, batch.matrix(own.lengths), batch.matrix(partners.lengths))

    def job(own: Tensor, partners: Tensor, points: int, features: int) -> tuple[int, Tensor, _Job, Stage]:
        programs = batch.outputs * walk.splits * blocks(walk.n, points) * blocks(walk.d, features)
        described = _Job(batch.sizes, batch.matrix(own), batch.matrix(partners), totals, walk.n, walk.d, walk.splits)
        return programs, factors, described, stage

    product, rest, padded = TILES["contraction"], TILES["differences"], own.planes.shape[-1] // 3
    shape = product.rows, _features(own.finite)
    multiplying = job(own.planes, partners.planes, *shape)
    subtracting = job(own.finite, partners.finite, rest.columns, rest.rows)
    for span in spans.each(walk, factors):
        yield span, stage
        if totals is None:
            continue
        rows = span.begin, span.m
        if not walk.spec.weighted:
            launch(_multiply, *multiplying, *rows, padded, *shape, tile, tile=product)
        launch(_subtract, *subtracting, *rows, walk.inputs.weights, rest.columns, rest.rows, tile, tile=rest)
