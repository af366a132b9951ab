"""Backward over tiles: the reduction supplies each pair's pull, the profile multiplies in its slope, and the measure
contracts.

A program sums the gradient of its own points only, so each side of the pairs takes one launch.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pairkit._backends.triton.code import Jit
from pairkit._backends.triton.launch import Batch, Inputs, add_up, specify
from pairkit._backends.triton.numerics import accumulate
from pairkit._backends.triton.pairsets import coverage
from pairkit._backends.triton.profiles import scaled_sum, term, undo_offsets, with_offsets
from pairkit._backends.triton.tiles import Sizes, claim, locate_params, partner_range, tile_pairs, wide
from pairkit._backends.triton.walk import SIZES, Walk
from pairkit._pairs.operation import Gradients, Operation
from pairkit._pairs.shapes import broadcast


class Pulls(NamedTuple):
    """A reduction's part in backward."""

    # (given, batch, visit, of_reduction, S) -> the gradient of each pair's `visit.total`.
    function: Jit
    # A named tuple whose field `upstream` has the result's batch. Each of its tensors arrives as a `Matrix`.
    given: Any
    # The name of the reduction's tensor, with a row for each point of x2, whose gradient the function adds to
    # `of_reduction`. That is None when the gradient is not wanted.
    differentiates: str = ""


class Visit(NamedTuple):
    """A tile of pairs, as a reduction's pull sees it."""

    entry: Any  # of the batch
    # The pairs as forward saw them, and the lengths of x1 and x2. In an unordered pair set, i is the own point
    # and j lies on either side of it.
    i: Any
    j: Any
    count_i: Any
    count_j: Any
    live: Any  # which pairs count
    # Their values are total * exp(peak).
    total: Any
    peak: Any
    # The program's scratch, its own points and their number.
    slot: Any
    own: Any
    count_own: Any


@triton.jit
def add_columns(
    totals: tl.tensor, line: tl.tensor, terms: tl.tensor, live: "tl.tensor | None", visit: Visit, S: tl.constexpr
) -> None:
    """Adds each own point's terms to a line of the totals. With w lines for each slot, a slot's start at w * slot."""
    if live is not None:
        terms = tl.where(live, terms, 0.0)
    accumulate(totals, line * visit.count_own + visit.own, tl.sum(terms, 0), visit.own < visit.count_own, S)


@triton.jit(do_not_specialize=[*SIZES, "summed"])
def _gradient(
    first: tl.tensor,
    inputs: Inputs,
    n: tl.tensor,
    m: tl.tensor,
    d: tl.tensor,
    splits: tl.tensor,
    summed: tl.tensor,
    given: tl.tuple,
    ranges: "tl.tensor | None",
    of_points: "tl.tensor | None",
    of_weights: "tl.tensor | None",
    of_params: "tl.tensor | None",
    of_reduction: "tl.tensor | None",
    OWNS_X1: tl.constexpr,
    DIAGONAL: tl.constexpr,
    PULL: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """Each `of_` is the totals of one gradient, or None."""
    sizes = Sizes(n, m, d)
    slot, output, split, own = claim(first, sizes, splits, S)
    columns = own[None, :]
    begin, end = partner_range(ranges, columns, sizes)
    top = tl.min(begin)
    tiles = tl.cdiv(tl.max(end) - top, S.rows)
    for step in range(split, summed * tiles, splits):
        entry = output * summed + wide(step) // tiles
        rows = top + wide(step) % tiles * S.rows + tl.arange(0, S.rows)[:, None]
        live = (rows >= begin) & (rows < end) & (columns < n)
        if not DIAGONAL:
            live &= rows != columns
        # The pair as forward saw it, and the lengths of x1 and x2.
        i, j = (columns, rows) if OWNS_X1 else (rows, columns)
        count_i, count_j = (n, m) if OWNS_X1 else (m, n)

        pairs = tile_pairs(inputs, sizes, entry, rows, columns, S)
        measured, kept = S.measure.evaluate(pairs, True, S)
        total, peak = measured, 0.0
        if len(S.terms) > 0:
            params = locate_params(inputs, entry)
            total, peak = scaled_sum(measured, params, S)

        visit = Visit(entry, i, j, count_i, count_j, live, total, peak, slot, own, wide(n))
        pull = PULL(given, inputs.batch, visit, of_reduction, S)

        # A pull of 0 would not cancel NaN.
        live &= pull != 0
        if len(S.terms) > 0:
            through = tl.full([S.rows, S.columns], 0, S.dtype)
            for t in tl.static_range(len(S.terms)):
                scale, rate, value, slope, shape_slope = term(measured, params, peak, t, S)
                through += slope * (scale * rate)
                if of_params is not None:
                    line = (slot * len(S.terms) + t) * 3
                    add_columns(of_params, line, pull * value, live, visit, S)
                    # Where the measure has overflowed, the term has decayed.
                    add_columns(of_params, line + 1, pull * scale * (slope * measured), live & (slope != 0), visit, S)
                    if S.terms[t].has_shape:
                        add_columns(of_params, line + 2, pull * scale * shape_slope, live, visit, S)
            pull *= through

        if of_points is not None or of_weights is not None:
            pull = tl.where(live, pull, 0.0)
            for k in range(d):
                of_feature, of_weight = S.measure.slopes(pairs, k, pull, kept, S)
                if of_points is not None:
                    add_columns(of_points, slot * d + k, of_feature, None, visit, S)
                if of_weights is not None:
                    add_columns(of_weights, slot * d + k, of_weight, None, visit, S)


def fill_gradients(operation: Operation, pulls: Pulls, gradients: Gradients) -> None:
    operation = with_offsets(operation)
    of_x1, of_x2 = gradients.get("x1"), gradients.get("x2")
    others = {name: gradient for name, gradient in gradients.items() if name not in ("x1", "x2")}
    if coverage(operation).unordered:
        _fill(of_x1, _side(operation, pulls, True, of_x1, others))
        return
    with_itself = operation.x2 is None
    of_second = of_x1 if with_itself else of_x2
    from_x2 = None
    if of_second is not None or pulls.differentiates in others or of_x1 is None:
        from_x2, others = _side(operation, pulls, False, of_second, others), {}
    if of_x1 is not None:
        from_x1 = _side(operation, pulls, True, of_x1, others)
        _fill(of_x1, from_x1.add_(from_x2) if with_itself else from_x1)
    _fill(of_x2, from_x2)


def _fill(gradient: Tensor | None, values: Tensor | None) -> None:
    if gradient is not None and values is not None:
        gradient.copy_(values.sum_to_size(gradient.shape))


def _side(operation: Operation, pulls: Pulls, owns_x1: bool, of_points: Tensor | None, others: Gradients) -> Any:
    """Returns the float64 gradient of one side's points, and fills the other gradients."""
    own, partners = (operation.x1.data, operation.second.data)[:: 1 if owns_x1 else -1]
    of_weights, of_params, of_reduction = others.get("weights"), others.get("params"), others.get(pulls.differentiates)
    spec, covered, d = specify(operation, "gradient"), coverage(operation), operation.x1.width
    wanted = (of_points, of_weights, of_params, of_reduction)
    widths = (d, d, 3 * len(spec.terms), 0 if of_reduction is None else of_reduction.shape[-1])
    kept = broadcast([gradient.shape[:-2] for gradient in wanted if gradient is not None])
    batch = Batch(pulls.given.upstream.shape[:-2], kept)
    scratch = sum([width for width, gradient in zip(widths, wanted, strict=True) if gradient is not None])
    walk = Walk(operation, spec, batch, own, partners, scratch)
    totals = [None if gradient is None else walk.totals(width) for width, gradient in zip(widths, wanted, strict=True)]
    given = pulls.given._make([batch.matrix(field) if isinstance(field, Tensor) else field for field in pulls.given])
    ranges = covered.ranges(operation.x1.count)
    walk.run(_gradient, batch.summed, given, ranges, *totals, owns_x1, covered.diagonal, pulls.function)
    points, weights, params, reduction = [None if total is None else add_up(total) for total in totals]
    # The launch meets an unordered pair from both ends.
    share = 0.5 if covered.unordered else 1
    if weights is not None:
        _fill(of_weights, weights.sum(-1).unsqueeze(-2) * share)
    if params is not None:
        params = params.sum(-1).unflatten(-1, (-1, 3)) * share
        undo_offsets(operation, params)
        _fill(of_params, params)
    if reduction is not None:
        _fill(of_reduction, reduction.mT)
    return None if points is None or of_points is None else points.mT.sum_to_size(of_points.shape)
