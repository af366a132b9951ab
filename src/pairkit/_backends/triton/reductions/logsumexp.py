"""log Σ k exp(bias), as each row's largest term and the rest."""

from typing import Any, NamedTuple, cast

import torch
import triton
import triton.language as tl
from torch import Tensor

from pairkit._backends.triton.gradient import Pulls, Visit, add_columns, fill_gradients
from pairkit._backends.triton.launch import Batch, Inputs, Matrix, narrowed
from pairkit._backends.triton.numerics import INF, at_most, biased, compensated, largest_finite
from pairkit._backends.triton.places import Sizes, claim, lines, meets, reach_of, share_of_rows
from pairkit._backends.triton.profiles import with_offsets
from pairkit._backends.triton.spec import direct
from pairkit._backends.triton.tiles import open_panel, tile_values
from pairkit._backends.triton.walk import SIZES, Walk
from pairkit._pairs.operation import Gradients, Operation
from pairkit._pairs.reductions import LogSumExp


class _Given(NamedTuple):
    upstream: Any  # over the row's mass
    peak: Any
    bias: Any


@triton.jit(do_not_specialize=SIZES)
def _logsumexp(
    first: tl.tensor,
    inputs: Inputs,
    n: tl.tensor,
    m: tl.tensor,
    d: tl.tensor,
    begin: tl.tensor,
    splits: tl.tensor,
    bias: "Matrix | None",
    ranges: "tl.tensor | None",
    peaks: tl.tensor,
    masses: tl.tensor,
    S: tl.constexpr,
) -> None:
    sizes = Sizes(n, m, d, begin)
    slot, entry, split, own = claim(first, sizes, splits, S)
    panel = open_panel(inputs, sizes, entry, own[None, :], S)
    peak = tl.full([S.columns], 0, S.dtype) - largest_finite(S.dtype)
    # The mass is in units of exp(level), which follows the peak in strides, so that its roundings die away.
    level, mass = peak, tl.full([S.columns], 0, S.dtype)
    carry = mass
    reach = reach_of(ranges, panel.columns, sizes, S)
    first_row, last_row = share_of_rows(reach.top, reach.bottom, split, splits, S)
    for top in range(first_row, last_row, S.rows):
        rows = top + tl.arange(0, S.rows)[:, None]
        logs = tile_values(inputs, sizes, panel, rows, S)
        if bias is not None:
            logs = biased(logs, tl.load(lines(bias, inputs.batch, entry, rows, m)).to(S.dtype))
        logs = tl.where(meets(reach, rows), logs, -INF)
        # NaN stays out of the peak, and reaches the result through the mass. Infinity does the opposite.
        peak = tl.maximum(peak, tl.max(tl.where(logs == logs, logs, -INF), 0))
        rises = peak - level > 1
        shrink, level = tl.where(rises, tl.exp(level - peak), 1.0), tl.where(rises, peak, level)
        added = tl.sum(tl.exp(tl.where(logs == INF, 0.0, logs - level[None, :])), 0)
        mass, carry = compensated(mass * shrink, carry * shrink, added)
    gap = tl.where(level == peak, 0.0, level.to(tl.float64) - peak.to(tl.float64))
    tl.store(peaks + slot * n + own, peak.to(tl.float64), own < n)
    tl.store(masses + slot * n + own, (mass.to(tl.float64) + carry.to(tl.float64)) * tl.exp(gap), own < n)


def forward(operation: Operation, result: Tensor) -> None:
    spec, batch = direct(operation, "kernel"), Batch(result.shape[:-2])
    walk = Walk(with_offsets(operation), spec, batch, scratch=4)
    peaks, masses = result.new_empty(2, *batch.shape, walk.splits, walk.n, dtype=torch.float64)
    bias = narrowed(cast(LogSumExp, operation.reduction).bias, spec)
    walk.run(_logsumexp, batch.matrix(bias), walk.ranges, peaks, masses)
    peak = peaks.amax(-2, keepdim=True)
    mass = (masses * torch.where(peaks == peak, 0, peaks - peak).exp()).sum(-2, keepdim=True)
    result.copy_(torch.cat([peak, mass.log()], -2).mT)


@triton.jit
def _pull(given: _Given, batch: tl.tuple, visit: Visit, of_reduction: "tl.tensor | None", S: tl.constexpr) -> tl.tensor:
    logs = visit.kernel
    if given.bias is not None:
        logs = biased(logs, tl.load(lines(given.bias, batch, visit.entry, visit.j, visit.count_j)).to(S.dtype))
    logs -= tl.load(lines(given.peak, batch, visit.entry, visit.i, visit.count_i)).to(S.dtype)
    pull = tl.load(lines(given.upstream, batch, visit.entry, visit.i, visit.count_i)).to(S.dtype)
    pull = tl.where(pull == 0, 0.0, pull * tl.exp(at_most(logs, 0.0)))
    if of_reduction is not None:
        add_columns(of_reduction, 0, 1, pull, visit.live, visit.place)
    return pull


def backward(operation: Operation, result: Tensor | None, upstream: Tensor, gradients: Gradients) -> None:
    assert result is not None
    peak, rest = result.split(1, -1)
    # A sum with no terms has no gradient.
    factor = torch.where((rest == -torch.inf) | (upstream[..., 1:] == 0), 0, upstream[..., 1:] * (-rest).exp())
    given = _Given(factor, peak, cast(LogSumExp, operation.reduction).bias)
    fill_gradients(operation, Pulls(_pull, given, differentiates="bias"), gradients)
