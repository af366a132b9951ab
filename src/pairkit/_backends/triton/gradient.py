"""Backward over all pairs: the sink supplies each pair's pull, the profile multiplies in its slope, the core contracts.

A program sums the gradient of its own points only, so each side of the pairs takes one launch.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pairkit._arguments import broadcast
from pairkit._backends.triton.launch import Batch, Inputs, add_up, specify
from pairkit._backends.triton.measures import measure, slopes
from pairkit._backends.triton.numerics import accumulate, at_most, biased, rounding_error
from pairkit._backends.triton.profiles import scaled_sum, term, with_offsets
from pairkit._backends.triton.reductions import SIZES, Walk, stratum_ranges
from pairkit._backends.triton.tiles import (
    Sizes,
    claim,
    contrast_weights,
    lines,
    locate,
    locate_params,
    partner_range,
    tile_pairs,
    triangle_index,
    wide,
)
from pairkit._formulas.job import Job, Operands, second_points

# These take each unordered pair once, so one launch serves both of its points.
_SYMMETRIC = ("condensed", "packed", "contrast")
# Columns of a matmul whose products are summed before they join a compensated total.
_BLOCK = tl.constexpr(32)


@triton.jit
def _matmul_pull(of_i: tl.tensor, of_j: tl.tensor, given: tl.tuple, width: tl.tensor, S: tl.constexpr) -> tl.tensor:
    pull = tl.full([S.rows, S.columns], 0, S.dtype)
    block = pull
    for first in range(0, width, _BLOCK):
        for c in range(first, tl.minimum(first + _BLOCK, width)):
            upstream = tl.load(of_i + wide(c) * given[0].column).to(S.dtype)
            block += upstream * tl.load(of_j + wide(c) * given[1].column).to(S.dtype)
        pull, block = pull + block, rounding_error(pull, block)
    return pull


@triton.jit
def _add_columns(
    totals: tl.tensor, line: tl.tensor, terms: tl.tensor, live: "tl.tensor | None", place: tl.tuple, S: tl.constexpr
) -> None:
    """`place` is the own points, and their number."""
    if live is not None:
        terms = tl.where(live, terms, 0.0)
    accumulate(totals, line * place[1] + place[0], tl.sum(terms, 0), place[0] < place[1], S)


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
    width: tl.tensor,
    strata: "tl.tensor | None",
    of_points: "tl.tensor | None",
    of_weights: "tl.tensor | None",
    of_params: "tl.tensor | None",
    of_sink: "tl.tensor | None",
    OWNS_X1: tl.constexpr,
    DIAGONAL: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """`given` is the matrices of `_given`. Each `of_` is the totals of one gradient, or None."""
    sizes = Sizes(n, m, d)
    slot, output, split, own = claim(first, sizes, splits, S)
    columns, place = own[None, :], (own, wide(n))
    begin, end = partner_range(strata, columns, sizes)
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
        measured, outer, unit = measure(pairs, True, S)
        if len(S.terms) > 0:
            params = locate_params(inputs, entry)
            total, peak = scaled_sum(measured, params, S)

        upstream = locate(given[0], inputs.batch, entry)
        if S.sink == "dense":
            pull = tl.load(upstream + i * given[0].row + j * given[0].column, live, 0.0).to(S.dtype)
        elif S.sink == "matmul":
            of_i, of_j = (
                lines(given[0], inputs.batch, entry, i, count_i),
                lines(given[1], inputs.batch, entry, j, count_j),
            )
            pull = _matmul_pull(of_i, of_j, given, width, S)
        elif S.sink == "logsumexp":
            logs = peak + tl.log(total)
            if len(given) > 2:
                logs = biased(logs, tl.load(lines(given[2], inputs.batch, entry, j, count_j)).to(S.dtype))
            logs -= tl.load(lines(given[1], inputs.batch, entry, i, count_i)).to(S.dtype)
            pull = tl.load(lines(given[0], inputs.batch, entry, i, count_i)).to(S.dtype)
            pull = tl.where(pull == 0, 0.0, pull * tl.exp(at_most(logs, 0.0)))
            if of_sink is not None:
                _add_columns(of_sink, slot, pull, live, place, S)
            pull = tl.where((total == 0) | (pull == 0), 0.0, pull / total)
        elif S.sink == "contrast":
            row_weight, weight, factor, together = contrast_weights(given[1], inputs.batch, entry, rows, columns, n)
            scaled = tl.load(upstream).to(tl.float64) * row_weight
            pull = (2 * scaled * weight * factor).to(S.dtype)
            if of_sink is not None:
                counted = live & (scaled != 0)
                _add_columns(of_sink, 3 * slot, 2 * scaled * factor * total, counted, place, S)
                _add_columns(of_sink, 3 * slot + 1, scaled * weight * total, counted & together, place, S)
        else:
            index = triangle_index(tl.minimum(i, j), tl.maximum(i, j), n, S)
            pull = tl.load(upstream + index * given[0].column, live, 0.0).to(S.dtype)
            # Both points of a diagonal pair are the own one.
            pull = tl.where(rows == columns, 2 * pull, pull)

        # A pull of 0 would not cancel NaN.
        live &= pull != 0
        if len(S.terms) > 0:
            through = tl.full([S.rows, S.columns], 0, S.dtype)
            for t in tl.static_range(len(S.terms)):
                scale, rate, value, slope, shape_slope = term(measured, params, peak, t, S)
                through += slope * (scale * rate)
                if of_params is not None:
                    line = (slot * len(S.terms) + t) * 3
                    _add_columns(of_params, line, pull * value, live, place, S)
                    # Where the measure has overflowed, the term has decayed.
                    _add_columns(of_params, line + 1, pull * scale * (slope * measured), live & (slope != 0), place, S)
                    if S.terms[t].name == "rational" or S.terms[t].name == "power":
                        _add_columns(of_params, line + 2, pull * scale * shape_slope, live, place, S)
            pull *= through

        if of_points is not None or of_weights is not None:
            pull = tl.where(live, pull, 0.0)
            for k in range(d):
                of_feature, of_weight = slopes(pairs, k, pull, outer, unit, S)
                if of_points is not None:
                    _add_columns(of_points, slot * d + k, of_feature, None, place, S)
                if of_weights is not None:
                    _add_columns(of_weights, slot * d + k, of_weight, None, place, S)


def _given(job: Job, operands: Operands, result: Tensor | None, upstream: Tensor) -> list[Tensor]:
    """The matrices from which a sink makes its pulls."""
    if job.sink == "logsumexp":
        assert result is not None
        peak, rest = result.split(1, -1)
        # A sum with no terms has no gradient.
        factor = torch.where((rest == -torch.inf) | (upstream[..., 1:] == 0), 0, upstream[..., 1:] * (-rest).exp())
        return [factor, peak] if operands[5] is None else [factor, peak, operands[5]]
    if job.sink == "matmul":
        return [upstream, operands[5]]
    return [upstream, operands[4]] if job.sink == "contrast" else [upstream]


def fill(job: Job, operands: Operands, result: Tensor | None, upstream: Tensor, gradients: Operands) -> None:
    of_x1, of_x2, of_weights, of_params, of_members, of_bias = gradients
    if job.sink == "logsumexp":
        operands = with_offsets(operands)
    given, with_itself = _given(job, operands, result, upstream), operands[1] is None
    if job.sink in _SYMMETRIC:
        of_points = _side(job, operands, given, True, of_x1, of_weights, of_params, of_members)
        _fill(of_x1, of_points)
        return
    of_second = of_x1 if with_itself else of_x2
    from_x2 = from_x1 = None
    if of_second is not None or of_bias is not None or of_x1 is None:
        from_x2 = _side(job, operands, given, False, of_second, of_weights, of_params, of_bias)
        of_weights = of_params = None
    if of_x1 is not None:
        from_x1 = _side(job, operands, given, True, of_x1, of_weights, of_params, None)
        _fill(of_x1, from_x1.add_(from_x2) if with_itself else from_x1)
    _fill(of_x2, from_x2)


def _fill(gradient: Tensor | None, values: Tensor | None) -> None:
    if gradient is not None and values is not None:
        gradient.copy_(values.sum_to_size(gradient.shape))


def _side(
    job: Job, operands: Operands, given: list[Tensor], owns_x1: bool, of_points: Tensor | None, *others: Tensor | None
) -> Any:
    """Returns the float64 gradient of one side's points. Fills those of the weights, params and sink's operand."""
    of_weights, of_params, of_sink = others
    own, partners = (operands[0], second_points(operands))[:: 1 if owns_x1 else -1]
    wanted, d = (of_points, *others), own.shape[-1]
    widths = (d, d, 3 * len(job.terms), 3 if job.sink == "contrast" else 1)
    kept = broadcast([gradient.shape[:-2] for gradient in wanted if gradient is not None])
    batch = Batch(given[0].shape[:-2], kept)
    scratch = sum([width for width, gradient in zip(widths, wanted, strict=True) if gradient is not None])
    spec = specify(job, operands, "gradient")
    walk = Walk(job, operands, spec, batch, own, partners, scratch)
    totals = [None if gradient is None else walk.totals(width) for width, gradient in zip(widths, wanted, strict=True)]
    walk.run(
        _gradient,
        batch.summed,
        tuple([batch.matrix(matrix) for matrix in given]),
        given[0].shape[-1] if job.sink == "matmul" else 0,
        stratum_ranges(operands) if job.sink == "contrast" else None,
        *totals,
        owns_x1,
        not (job.sink == "condensed" or (job.sink == "contrast" and job.option)),
    )
    points, weights, params, sink = [None if total is None else add_up(total) for total in totals]
    # A symmetric sink's launch meets each pair from both ends.
    share = 0.5 if job.sink in _SYMMETRIC else 1
    if weights is not None:
        _fill(of_weights, weights.sum(-1).unsqueeze(-2) * share)
    if params is not None:
        params = params.sum(-1).unflatten(-1, (-1, 3)) * share
        if job.sink == "logsumexp":
            params[..., :1] *= (-operands[3][..., 3:]).exp()
        _fill(of_params, params)
    if sink is not None:
        _fill(of_sink, sink.mT)
    return None if points is None or of_points is None else points.mT.sum_to_size(of_points.shape)
