"""log Σ k exp(bias), as each row's largest term and the rest."""

from typing import Any, NamedTuple, cast

import torch
import triton
import triton.language as tl
from torch import Tensor

from pairkit._backends.triton.gradient import Pulls, Visit, add_columns, fill_gradients
from pairkit._backends.triton.launch import Inputs, Matrix
from pairkit._backends.triton.numerics import INF, at_most, biased, largest_finite, rounding_error
from pairkit._backends.triton.profiles import with_offsets
from pairkit._backends.triton.tiles import Sizes, claim, lines, tile_values, wide
from pairkit._backends.triton.walk import SIZES, forward_walk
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


def forward(operation: Operation, result: Tensor) -> None:
    # Far in the tails, backward's weights are right only if it repeats each logarithm to the last bit.
    walk = forward_walk(with_offsets(operation), result, "kernel", 2, may_expand=False)
    peaks, masses = result.new_empty(2, *result.shape[:-2], walk.splits, result.shape[-2], dtype=torch.float64)
    walk.run(_logsumexp, walk.batch.matrix(cast(LogSumExp, operation.reduction).bias), peaks, masses)
    peak = peaks.amax(-2, keepdim=True)
    mass = (masses * torch.where(peaks == peak, 0, peaks - peak).exp()).sum(-2, keepdim=True)
    result.copy_(torch.cat([peak, mass.log()], -2).mT)


@triton.jit
def _pull(given: _Given, batch: tl.tuple, visit: Visit, of_reduction: "tl.tensor | None", S: tl.constexpr) -> tl.tensor:
    logs = visit.peak + tl.log(visit.total)
    if given.bias is not None:
        logs = biased(logs, tl.load(lines(given.bias, batch, visit.entry, visit.j, visit.count_j)).to(S.dtype))
    logs -= tl.load(lines(given.peak, batch, visit.entry, visit.i, visit.count_i)).to(S.dtype)
    pull = tl.load(lines(given.upstream, batch, visit.entry, visit.i, visit.count_i)).to(S.dtype)
    pull = tl.where(pull == 0, 0.0, pull * tl.exp(at_most(logs, 0.0)))
    if of_reduction is not None:
        add_columns(of_reduction, visit.slot, pull, visit.live, visit, S)
    return tl.where((visit.total == 0) | (pull == 0), 0.0, pull / visit.total)


def backward(operation: Operation, result: Tensor | None, upstream: Tensor, gradients: Gradients) -> None:
    assert result is not None
    peak, rest = result.split(1, -1)
    # A sum with no terms has no gradient.
    factor = torch.where((rest == -torch.inf) | (upstream[..., 1:] == 0), 0, upstream[..., 1:] * (-rest).exp())
    given = _Given(factor, peak, cast(LogSumExp, operation.reduction).bias)
    fill_gradients(operation, Pulls(_pull, given, differentiates="bias"), gradients)
