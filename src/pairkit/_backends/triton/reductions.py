"""The sinks that sum over each point's partners: matmul, logsumexp and contrast."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pairkit._backends.triton.launch import (
    Batch,
    Inputs,
    Matrix,
    Spec,
    add_up,
    blocks,
    by_feature,
    count_splits,
    launch,
    new_totals,
    specify,
)
from pairkit._backends.triton.numerics import INF, accumulate, biased, largest_finite, rounding_error
from pairkit._backends.triton.profiles import with_offsets
from pairkit._backends.triton.tiles import Sizes, claim, contrast_weights, lines, partner_range, tile_values, wide
from pairkit._formulas.job import Job, Operands, second_points

SIZES = ["first", "n", "m", "d", "splits"]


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


@triton.jit(do_not_specialize=SIZES)
def _logsumexp(
    first: tl.tensor,
    inputs: Inputs,
    n: tl.tensor,
    m: tl.tensor,
    d: tl.tensor,
    splits: tl.tensor,
    bias: "Matrix | None",
    peaks: tl.tensor,
    masses: tl.tensor,
    S: tl.constexpr,
) -> None:
    sizes = Sizes(n, m, d)
    slot, entry, split, columns = claim(first, sizes, splits, S)
    peak = tl.full([S.columns], 0, S.dtype) - largest_finite(S.dtype)
    mass = tl.full([S.columns], 0, tl.float64)
    carry = mass
    for tile in range(split, tl.cdiv(wide(m), S.rows), splits):
        rows = wide(tile) * S.rows + tl.arange(0, S.rows)[:, None]
        logs = tile_values(inputs, sizes, entry, rows, columns[None, :], S)
        if bias is not None:
            logs = biased(logs, tl.load(lines(bias, inputs.batch, entry, rows, m)).to(S.dtype))
        logs = tl.where(rows < m, logs, -INF)
        # NaN stays out of the peak, and reaches the result through the mass. Infinity does the opposite.
        higher = tl.maximum(peak, tl.max(tl.where(logs == logs, logs, -INF), 0))
        shrink = tl.where(higher == peak, 1.0, tl.exp(peak.to(tl.float64) - higher))
        added = tl.sum(tl.exp(tl.where(logs == INF, 0.0, logs - higher[None, :])), 0).to(tl.float64)
        carry = carry * shrink + rounding_error(mass * shrink, added)
        mass = mass * shrink + added
        peak = higher
    tl.store(peaks + slot * n + columns, peak.to(tl.float64), columns < n)
    tl.store(masses + slot * n + columns, mass + carry, columns < n)


@triton.jit(do_not_specialize=SIZES)
def _contrast(
    first: tl.tensor,
    inputs: Inputs,
    n: tl.tensor,
    m: tl.tensor,
    d: tl.tensor,
    splits: tl.tensor,
    members: Matrix,
    strata: "tl.tensor | None",
    totals: tl.tensor,
    DIAGONAL: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """One triangle. The terms nearly cancel, so they are weighed and summed in float64."""
    sizes = Sizes(n, m, d)
    slot, entry, split, columns = claim(first, sizes, splits, S)
    begin = partner_range(strata, columns, sizes)[0]
    end = tl.minimum(columns + (1 if DIAGONAL else 0), m)
    top = tl.min(begin)
    for tile in range(split, tl.cdiv(tl.max(end) - top, S.rows), splits):
        rows = top + wide(tile) * S.rows + tl.arange(0, S.rows)[:, None]
        values = tile_values(inputs, sizes, entry, rows, columns[None, :], S).to(tl.float64)
        row_weight, weight, factor, _ = contrast_weights(members, inputs.batch, entry, rows, columns[None, :], n)
        terms = values * (row_weight * weight * factor)
        terms = tl.where(rows == columns[None, :], terms, 2 * terms)
        terms = tl.where((rows >= begin[None, :]) & (rows < end[None, :]), terms, 0.0)
        accumulate(totals, slot * n + columns, tl.sum(terms, 0), columns < n, S)


class Walk:
    """A launch in which each program owns a panel of points, and visits its share of their partners."""

    def __init__(
        self, job: Job, operands: Operands, spec: Spec, batch: Batch, own: Tensor, partners: Tensor, scratch: int
    ) -> None:
        """Each split needs `scratch` elements for each own point."""
        self.spec, self.batch, self.own = spec, batch, own
        self._inputs = batch.inputs(job, operands, by_feature(own, partners, spec), partners)
        (n, d), m = own.shape[-2:], partners.shape[-2]
        panels, steps = batch.outputs * blocks(n, spec.columns), batch.summed * blocks(m, spec.rows)
        self.splits = count_splits(panels * spec.warps, steps, batch.outputs * n * scratch)
        self._programs, self._sizes = panels * self.splits, (n, m, d, self.splits)

    def totals(self, width: int) -> Tensor:
        """For `width` sums at each own point."""
        return new_totals(self.own, self.spec, *self.batch.kept, self.splits, width, self.own.shape[-2])

    def run(self, kernel: Any, *arguments: Any) -> None:
        launch(kernel, self._programs, self.spec, self._inputs, *self._sizes, *arguments)


def _walk(job: Job, operands: Operands, result: Tensor, scratch: int) -> Walk:
    # Far in the tails, backward's weights are right only if it repeats each logarithm to the last bit.
    spec = specify(job, operands, "kernel", may_expand=job.sink != "logsumexp")
    return Walk(job, operands, spec, Batch(result.shape[:-2]), operands[0], second_points(operands), scratch)


def matmul(job: Job, operands: Operands, result: Tensor) -> None:
    width = result.shape[-1]
    walk = _walk(job, operands, result, width)
    totals = walk.totals(width)
    walk.run(_matmul, walk.batch.matrix(operands[5]), width, totals)
    result.copy_(add_up(totals).mT)


def logsumexp(job: Job, operands: Operands, result: Tensor) -> None:
    walk = _walk(job, with_offsets(operands), result, 2)
    peaks, masses = result.new_empty(2, *result.shape[:-2], walk.splits, result.shape[-2], dtype=torch.float64)
    walk.run(_logsumexp, walk.batch.matrix(operands[5]), peaks, masses)
    peak = peaks.amax(-2, keepdim=True)
    mass = (masses * torch.where(peaks == peak, 0, peaks - peak).exp()).sum(-2, keepdim=True)
    result.copy_(torch.cat([peak, mass.log()], -2).mT)


def stratum_ranges(operands: Operands) -> Tensor | None:
    """(n, 2): where each row's stratum begins and ends."""
    if operands[5] is None:
        return None
    bounds = operands[5].flatten()
    after = torch.bucketize(torch.arange(operands[0].shape[-2], device=bounds.device), bounds, right=True)
    return torch.stack([bounds[after - 1], bounds[after]], -1)


def contrast(job: Job, operands: Operands, result: Tensor) -> None:
    walk = _walk(job, operands, result, 1)
    totals = walk.totals(1)
    walk.run(_contrast, walk.batch.matrix(operands[4]), stratum_ranges(operands), totals, not job.option)
    result.copy_(add_up(totals).sum(-1, keepdim=True))
