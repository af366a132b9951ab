"""The search for neighbours: a shortlist for each point, then one sort by the distances that the caller will see."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pairkit._backends.triton import dense, paired
from pairkit._backends.triton.launch import Batch, Inputs, computing_dtype, specify
from pairkit._backends.triton.numerics import anywhere, rank
from pairkit._backends.triton.reductions import SIZES, Walk
from pairkit._backends.triton.tiles import Sizes, claim, tile_values, wide
from pairkit._formulas.job import Job, Operands, second_points

# The longest shortlist that fits in registers.
LONGEST = 32
# Beyond it, whole rows of distances are sorted, this many elements at a time.
_SORTED = 2**21


@triton.jit(do_not_specialize=SIZES)
def _shortlist(
    first: tl.tensor,
    inputs: Inputs,
    n: tl.tensor,
    m: tl.tensor,
    d: tl.tensor,
    splits: tl.tensor,
    found: tl.tensor,
    LENGTH: tl.constexpr,
    WITH_ITSELF: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """Each split's nearest partners, in no order. An index of m or more marks a place that stayed empty."""
    sizes = Sizes(n, m, d)
    _slot, entry, split, own = claim(first, sizes, splits, S)
    columns, lanes, places = own[None, :], tl.arange(0, S.rows)[:, None], tl.arange(0, LENGTH)[:, None]
    # Above the rank of NaN.
    empty = rank(tl.full([], float("nan"), S.dtype)) + 1
    best = tl.broadcast_to(empty, [LENGTH, S.columns])
    indices = tl.broadcast_to(wide(m) + places, [LENGTH, S.columns])
    worst = tl.broadcast_to(empty, [1, S.columns])
    for tile in range(split, tl.cdiv(wide(m), S.rows), splits):
        top = wide(tile) * S.rows
        rows = top + lanes
        live = (rows < m) & (rows != columns) if WITH_ITSELF else rows < m
        ranks = tl.where(live, rank(tile_values(inputs, sizes, entry, rows, columns, S)), empty)
        least = tl.min(ranks, 0, keep_dims=True)
        # Indices only rise, so a tie does not get in; and of the worst, the highest index goes out.
        while anywhere(least < worst):
            lane = tl.min(tl.where(ranks == least, lanes, S.rows), 0, keep_dims=True)
            evicted = tl.max(tl.where(best == worst, indices, -1), 0, keep_dims=True)
            swapped = (least < worst) & (indices == evicted)
            best = tl.where(swapped, least, best)
            indices = tl.where(swapped, top + lane, indices)
            ranks = tl.where(lanes == lane, empty, ranks)
            least = tl.min(ranks, 0, keep_dims=True)
            worst = tl.max(best, 0, keep_dims=True)
    tl.store(found + ((entry * n + columns) * splits + split) * LENGTH + places, indices, columns < n)


def _order(distances: Tensor, excluded: Tensor) -> Tensor:
    """A stable sort, with NaN of either sign after the numbers, and the excluded after that."""
    integer = torch.int64 if distances.dtype is torch.float64 else torch.int32
    last = torch.iinfo(integer).max
    ranks = distances.abs().view(integer).masked_fill_(distances.isnan(), last - 1).masked_fill_(excluded, last)
    return ranks.argsort(dim=-1, stable=True)


def _short_lists(job: Job, operands: Operands, result: Tensor) -> Tensor:
    length = triton.next_power_of_2(result.shape[-1])
    spec, batch = specify(job, operands, "nearest", may_expand=True), Batch(result.shape[:-2])
    walk = Walk(job, operands, spec, batch, operands[0], second_points(operands), length)
    found = result.new_empty(*result.shape[:-1], walk.splits * length)
    walk.run(_shortlist, found, length, operands[1] is None)
    return found


def _long_lists(job: Job, operands: Operands, result: Tensor) -> Tensor:
    """Fills the result with each point's k nearest."""
    x2, (n, k) = second_points(operands), result.shape[-2:]
    m = x2.shape[-2]
    step = max(_SORTED // (result.numel() // (n * k) * m), 1)
    for begin in range(0, n, step):
        x1 = operands[0][..., begin : begin + step, :]
        distances = result.new_empty(*result.shape[:-2], x1.shape[-2], m, dtype=job.dtype)
        dense.fill(job._replace(sink="dense"), (x1, x2, *operands[2:]), distances)
        itself = distances.new_zeros(distances.shape[-2:], dtype=torch.bool)
        itself.diagonal(begin).fill_(operands[1] is None)
        result[..., begin : begin + step, :] = _order(distances, itself)[..., :k]
    return result


def fill(job: Job, operands: Operands, result: Tensor) -> None:
    k, m = result.shape[-1], second_points(operands).shape[-2]
    job = job._replace(option=0.0, dtype=computing_dtype(job, operands))
    candidates = (_short_lists if k <= LONGEST else _long_lists)(job, operands, result).sort().values
    # The tiles round differently from the kernel that reports the distances, whose order must hold.
    wide_points = torch.float64 in (operands[0].dtype, second_points(operands).dtype)
    distances = torch.empty_like(candidates, dtype=torch.float64 if wide_points else torch.float32)
    paired.fill(job._replace(sink="indexed"), (*operands[:5], candidates.clamp(max=m - 1)), distances)
    torch.gather(candidates, -1, _order(distances, candidates >= m)[..., :k], out=result)
