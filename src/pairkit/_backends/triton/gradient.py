"""Backward over tiles: the reduction supplies each pair's pull, the profile multiplies in its slope, and the measure
contracts.

A program sums the gradient of its own points only, so each set of points takes its own walk.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pairkit._backends.triton.code import Jit
from pairkit._backends.triton.contraction import Place, Totals, add_line, contract, no_sums, radial_factors, release
from pairkit._backends.triton.factors import Product, centred_product, factors_of, product_of, products_of_others
from pairkit._backends.triton.features import Pairs
from pairkit._backends.triton.launch import Batch, Inputs, narrowed
from pairkit._backends.triton.numerics import anywhere
from pairkit._backends.triton.pairsets import coverage
from pairkit._backends.triton.places import Sizes, claim, meets, reach_of, share, wide
from pairkit._backends.triton.profiles import term, undo_offsets, with_offsets
from pairkit._backends.triton.spans import Spans, allows_spans
from pairkit._backends.triton.spec import direct, is_affordable, is_held, specify, suits_products
from pairkit._backends.triton.staging import Stage, sides_of, stage_tile, stages
from pairkit._backends.triton.tiles import measure_factors, open_panel, tile_measures, tile_pairs
from pairkit._backends.triton.totals import add_up, added_up
from pairkit._backends.triton.walk import SIZES, Walk
from pairkit._pairs.operation import Gradients, Operation
from pairkit._pairs.shapes import broadcast

# Tiles whose sums are added plainly in registers.
_CHAIN = tl.constexpr(32)


class Pulls(NamedTuple):
    """A reduction's part in backward."""

    # (given, batch, visit, of_reduction, S) -> the gradient of each pair's `visit.kernel`.
    function: Jit
    # A named tuple whose field `upstream` has the result's batch. Each of its tensors arrives as a `Matrix`.
    given: Any
    # The name of the reduction's tensor, with a row for each point of x2, whose gradient the function adds to
    # `of_reduction`. That is None when the gradient is not wanted.
    differentiates: str = ""
    # (..., n, m): the measure's values, if forward left them.
    measured: Tensor | None = None


class Visit(NamedTuple):
    """A tile of pairs, as a reduction's pull sees it."""

    entry: Any  # of the batch
    # The pairs as forward saw them, and a bound on each index. In an unordered pair set, j is the own point, its
    # bound is the number of points, and i lies on either side of it.
    i: Any
    j: Any
    count_i: Any
    count_j: Any
    live: Any  # which pairs count
    kernel: Any  # their values in the reduction's form, which are the measure's if there is no profile
    place: Any


@triton.jit
def add_columns(
    totals: tl.tensor, line: tl.tensor, lines: tl.tensor, terms: tl.tensor, live: tl.tensor, place: Place
) -> None:
    """Adds each own point's terms to one of its lines of the totals."""
    add_line(totals, line, lines, tl.sum(tl.where(live, terms, 0.0), 0), place)


@triton.jit
def _through_profile(
    pull: tl.tensor,
    measured: tl.tensor,
    factor: Product,
    others: Product,
    settings: tl.tuple,
    totals: Totals,
    place: Place,
    INDEX: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    """The pull on one factor's measure. A pull of 0 would not cancel NaN, so it stays 0."""
    F: tl.constexpr = S.parts[INDEX]
    UNCENTRED: tl.constexpr = F.uncentred
    factor, on_sum = Product(*factor), pull
    if S.form == "log":
        on_sum = tl.where((factor.plain == 0) | (pull == 0), 0.0, pull / factor.plain)
    elif len(others) > 0:
        others = Product(*others)
        on_sum = tl.where(pull == 0, 0.0, pull * others.plain)
    through, live, lines = tl.full([S.rows, S.columns], 0, S.dtype), on_sum != 0, 3 * len(S.terms)
    for t in tl.static_range(len(F.terms)):
        scale, rate, value, slope, shape_slope = term(measured, settings, factor.peak, t, F)
        through += slope * (scale * rate)
        if totals.params is not None:
            line = 3 * (F.first_term + t)
            if S.multiplies_centred and F.terms[t].decays:
                # Its scale also moves the product's centre.
                plain = term(measured, settings, factor.peak, t, UNCENTRED)[2]
                add_columns(totals.params, line, lines, pull * centred_product(others, plain, value), pull != 0, place)
            else:
                add_columns(totals.params, line, lines, on_sum * value, live, place)
            # Where the measure has overflowed, the term has decayed.
            add_columns(totals.params, line + 1, lines, on_sum * scale * (slope * measured), live & (slope != 0), place)
            if F.terms[t].has_shape:
                add_columns(totals.params, line + 2, lines, on_sum * scale * shape_slope, live, place)
    return tl.where(live, on_sum * through, 0.0)


@triton.jit
def _through_measure(
    sums: tl.tuple,
    pairs: Pairs,
    pull: tl.tensor,
    measured: tl.tensor,
    kept: tl.tensor,
    totals: Totals,
    place: Place,
    STAGED: tl.constexpr,
    INDEX: tl.constexpr,
    S: tl.constexpr,
) -> tl.tuple:
    """Adds to the gradients of one factor's features. Returns the sums in registers, and what is left to stage."""
    F: tl.constexpr = S.parts[INDEX]
    RARE: tl.constexpr = F.rare
    if F.measure.radial is None:
        return contract(sums, pairs, pull, kept, totals, place, False, F), ()
    else:
        factors, distances, wild = radial_factors(measured, pull, F)
        if STAGED:
            factors, wild = tl.where(pull == 0, 0.0, factors), wild & (pull != 0)
        if anywhere(wild):
            contract((), pairs, pull, F.measure.evaluate(pairs, True, RARE)[1], totals, place, False, RARE)
            factors = tl.full(factors.shape, 0, S.dtype)
        elif not STAGED:
            sums = contract(sums, pairs, factors, 0, totals, place, True, F)
        return sums, (factors, distances)


@triton.jit(do_not_specialize=[*SIZES, "summed"])
def _gradient(
    first: tl.tensor,
    inputs: Inputs,
    n: tl.tensor,
    m: tl.tensor,
    d: tl.tensor,
    begin: tl.tensor,
    splits: tl.tensor,
    summed: tl.tensor,
    given: tl.tuple,
    ranges: "tl.tensor | None",
    totals: Totals,
    stage: "Stage | None",
    AS_X1: tl.constexpr,
    AS_X2: tl.constexpr,
    DIAGONAL: tl.constexpr,
    PULL: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """The own points stand for x1, for x2, or for each in turn."""
    sizes = Sizes(n, m, d, begin)
    slot, output, split, own = claim(first, sizes, splits, S)
    place, columns = Place(slot, own, n), own[None, :]
    reach = reach_of(ranges, columns, sizes, S)
    top, tiles = reach.top, tl.cdiv(wide(reach.bottom - reach.top), S.rows)
    first_step, last_step = share(summed * tiles, split, splits)
    # Points that meet no others take no step, and must not divide by 0.
    tiles = tl.maximum(tiles, 1)
    for part in range(first_step // tiles, tl.cdiv(last_step, tiles)):
        panel = open_panel(inputs, sizes, output * summed + part, columns, S)
        first_row = (top + tl.maximum(first_step - part * tiles, 0) * S.rows).to(S.index)
        last_row = (top + tl.minimum(last_step - part * tiles, tiles) * S.rows).to(S.index)
        for chain in range(first_row, last_row, _CHAIN * S.rows):
            sums = no_sums(S)
            for row in range(chain, tl.minimum(chain + _CHAIN * S.rows, last_row), S.rows):
                rows = row + tl.arange(0, S.rows)[:, None]
                live = meets(reach, rows) & (columns < n)
                if not DIAGONAL:
                    live &= rows != columns

                pairs = tile_pairs(inputs, sizes, panel, rows, S)
                if inputs.measured is None:
                    measured, kept = measure_factors(pairs, True, S)
                else:
                    measured, kept = tile_measures(inputs, sizes, panel, rows, S), (0,)
                kernel = measured[0]
                if len(S.terms) > 0:
                    factors = factors_of(measured, panel.settings, S)
                    kernel, others = product_of(factors, S), products_of_others(factors, S)

                if AS_X2:
                    visit = Visit(panel.entry, rows, columns, m, n, live, kernel, place)
                    pull = PULL(given, inputs.batch, visit, totals.reduction, S)
                if AS_X1:
                    as_x1 = PULL(
                        given, inputs.batch, Visit(panel.entry, columns, rows, n, m, live, kernel, place), None, S
                    )
                    pull = pull + as_x1 if AS_X2 else as_x1
                if stage is None:
                    # Always true. Triton lays a tile out like its last load, and the pull's may split the columns.
                    live &= (tl.load(panel.own).to(tl.float32).to(tl.int32, bitcast=True) | 1) != 0
                pull = tl.where(live, pull, 0.0)

                for f in tl.static_range(len(measured)):
                    on_measure = pull
                    if len(S.terms) > 0:
                        on_measure = _through_profile(
                            pull, measured[f], factors[f], others[f], panel.settings, totals, place, f, S
                        )
                    if totals.points is not None or totals.weights is not None:
                        sums, left = _through_measure(
                            sums, pairs, on_measure, measured[f], kept[f], totals, place, stage is not None, f, S
                        )
                        if stage is not None:
                            stage_tile(stage, inputs.batch, sizes, panel.entry, row, own, left[0], left[1], S)
                tl.debug_barrier()
            release(sums, totals, place, S)


def _is_staged(operation: Operation) -> bool:
    """Whether the points' gradients come from matrix products. Those keep a gradient for each entry of the batch."""
    if is_held(operation) or not (suits_products(operation) and allows_spans(operation)):
        return False
    longest = max(operation.x1.count, operation.second.count)
    return is_affordable(math.prod(operation.batch()) * longest * operation.x1.width, operation)


def fill_gradients(operation: Operation, pulls: Pulls, gradients: Gradients) -> None:
    backward = _Backward(with_offsets(operation), pulls, gradients)
    others = {name: gradient for name, gradient in gradients.items() if name not in ("x1", "x2")}
    if operation.x2 is None:
        backward.walk(not coverage(operation).unordered, True, gradients.get("x1"), others)
        return
    if "x2" in gradients or pulls.differentiates in others or "x1" not in gradients:
        backward.walk(False, True, gradients.get("x2"), others)
        others = {}
    if "x1" in gradients:
        backward.walk(True, False, gradients["x1"], others)


class _Backward:
    """What the walks of one backward share."""

    def __init__(self, operation: Operation, pulls: Pulls, gradients: Gradients) -> None:
        staged = "weights" not in gradients and ("x1" in gradients or "x2" in gradients) and _is_staged(operation)
        self.operation, self.pulls, self.sides = operation, pulls, sides_of(operation) if staged else None
        self.spans = Spans(operation)
        tile = "held gradient" if is_held(operation) else "gradient"
        spec = specify(operation, "factors") if staged else direct(operation, tile)
        # A logarithm must round as it did in forward, and the threads that share a staged tile's sum must agree on it.
        self.spec = spec.but(fuses=operation.reduction.form != "log" and not staged)
        self.given = [narrowed(field, spec) if isinstance(field, Tensor) else field for field in pulls.given]

    def walk(self, as_x1: bool, as_x2: bool, of_points: Tensor | None, others: Gradients) -> None:
        operation, pulls, covered, d = self.operation, self.pulls, coverage(self.operation), self.operation.x1.width
        wanted = Totals(of_points, others.get("weights"), others.get("params"), others.get(pulls.differentiates))
        widths = (d, d, 3 * len(self.spec.terms), 0 if wanted.reduction is None else wanted.reduction.shape[-1])
        widths_wanted = [width * (gradient is not None) for width, gradient in zip(widths, wanted, strict=True)]
        kept = broadcast([gradient.shape[:-2] for gradient in wanted if gradient is not None])
        batch = Batch(pulls.given.upstream.shape[:-2], None if self.sides else kept)
        walk = Walk(operation, self.spec, batch, not as_x2, sum(widths_wanted))
        if pulls.measured is not None:
            walk = walk.over(0, walk.m, pulls.measured if as_x2 else pulls.measured.mT)
        totals = Totals(*[walk.totals(width) if width else None for width in widths_wanted])
        given = pulls.given._make([batch.matrix(field) if isinstance(field, Tensor) else field for field in self.given])
        arguments = batch.summed, given, walk.ranges, totals
        for span, stage in stages(walk, self.spans, self.sides, totals.points) if self.sides else [(walk, None)]:
            span.run(_gradient, *arguments, stage, as_x1, as_x2, covered.diagonal, pulls.function)
        _collect(operation, totals, wanted)


def _collect(operation: Operation, totals: Totals, gradients: Totals) -> None:
    if gradients.points is not None:
        add_up(totals.points, gradients.points)
    if gradients.reduction is not None:
        add_up(totals.reduction, gradients.reduction)
    # Within one set, each pair was met from both ends.
    part = 0.5 if operation.x2 is None else 1
    if gradients.weights is not None:
        of_weights = added_up(totals.weights).sum(-2, keepdim=True).sum_to_size(gradients.weights.shape)
        torch.mul(of_weights, part, out=gradients.weights)
    if gradients.params is not None:
        of_params = added_up(totals.params).sum(-2).unflatten(-1, (-1, 3))
        undo_offsets(operation, of_params)
        torch.mul(of_params.sum_to_size(gradients.params.shape), part, out=gradients.params)
