"""The weighted sum over a triangle that is behind every MMD: one in all, or one for each set."""

from typing import Any, NamedTuple, cast

import torch
import triton
import triton.language as tl
from torch import Tensor

from pairkit._backends.triton.gradient import Pulls, Visit, add_columns, fill_gradients
from pairkit._backends.triton.launch import Batch, Inputs, Matrix
from pairkit._backends.triton.numerics import compensated
from pairkit._backends.triton.pairsets import coverage
from pairkit._backends.triton.places import Sizes, claim, lines, meets, reach_of, share_of_rows, wide
from pairkit._backends.triton.spans import forward_walks, summing_spec
from pairkit._backends.triton.spec import computing_dtype
from pairkit._backends.triton.tiles import open_panel, tile_values
from pairkit._backends.triton.totals import accumulate
from pairkit._backends.triton.walk import SIZES, Walk
from pairkit._pairs.operation import Gradients, Operation
from pairkit._pairs.pairsets import Sets
from pairkit._pairs.reductions import Contrast
from pairkit._pairs.sums import sums_by_owner


class _Given(NamedTuple):
    upstream: Any  # (..., n, 1): that of the sum which each row is in
    members: Any


def _lifts(shares: Tensor, within: Tensor) -> Tensor:
    """Factors f with fᵢ fⱼ = within, so that a pair within a group weighs (aᵢ fᵢ)(aⱼ fⱼ), in float32's range.

    The root serves until `within` is huge. Then one row holds all but 2⁻⁸⁰ of its group, and only its pairs count.
    """
    capped = within.sqrt().clamp_(1, 2.0**40)
    return torch.where(shares > 0.5, capped, within / capped)


def _members(operation: Operation) -> Tensor:
    """(..., n, 3) in the computing type: each row's weight across groups and within its own, and its group."""
    shares, within, groups = cast(Contrast, operation.reduction).members.unbind(-1)
    # Groups that meet are numbered consecutively.
    columns = shares, shares * _lifts(shares, within), groups % 2**24
    return torch.stack(columns, -2).to(computing_dtype(operation)).mT


@triton.jit
def _read(members: Matrix, batch: tl.tuple, entry: tl.tensor, indices: tl.tensor, n: tl.tensor) -> tl.tuple:
    line, step = lines(members, batch, entry, indices, n), wide(members.column)
    return tl.load(line), tl.load(line + step), tl.load(line + 2 * step)


@triton.jit(do_not_specialize=SIZES)
def _contrast(
    first: tl.tensor,
    inputs: Inputs,
    n: tl.tensor,
    m: tl.tensor,
    d: tl.tensor,
    begin: tl.tensor,
    splits: tl.tensor,
    members: Matrix,
    ranges: "tl.tensor | None",
    totals: tl.tensor,
    DIAGONAL: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """Each column's sum over one triangle, and what that lost. They nearly cancel, so they are added in float64."""
    sizes = Sizes(n, m, d, begin)
    slot, entry, split, own = claim(first, sizes, splits, S)
    panel, columns = open_panel(inputs, sizes, entry, own[None, :], S), own[None, :]
    reach = reach_of(ranges, columns, sizes, S)
    across, within, group = _read(members, inputs.batch, entry, columns, n)
    total = tl.full([S.columns], 0, S.dtype)
    carry = total
    bottom = tl.maximum(tl.minimum(tl.max(own) + 1, reach.bottom), reach.top)
    first_row, last_row = share_of_rows(reach.top, bottom, split, splits, S)
    for row in range(first_row, last_row, S.rows):
        rows = row + tl.arange(0, S.rows)[:, None]
        values = tile_values(inputs, sizes, panel, rows, S)
        row_across, row_within, row_group = _read(members, inputs.batch, entry, rows, n)
        terms = values * tl.where(row_group == group, row_within * within, row_across * -across)
        live = rows <= columns if DIAGONAL else rows < columns
        if ranges is not None:
            live &= meets(reach, rows)
        terms = tl.where(live, tl.where(rows == columns, 0.5 * terms, terms), 0.0)
        total, carry = compensated(total, carry, tl.sum(terms, 0))
    accumulate(totals, 2 * slot * n + own, 2 * total, own < n)
    accumulate(totals, (2 * slot + 1) * n + own, 2 * carry, own < n)


def _totals(operation: Operation, batch: Batch) -> Tensor:
    """(..., splits, 2, n, 2): the parts of each row's sum."""
    walk = Walk(operation, summing_spec(operation, "kernel"), batch, scratch=2)
    members, totals = batch.matrix(_members(operation)), walk.totals(2)
    for span in forward_walks(operation, walk):
        span.run(_contrast, members, walk.ranges, totals, coverage(operation).diagonal)
    return totals


def _owners(operation: Operation) -> Tensor:
    return cast(Sets, operation.pairs).owners(0, operation.x1.count)


def forward(operation: Operation, result: Tensor) -> None:
    totals = _totals(operation, Batch(result.shape[:-2]))
    result.copy_(totals.flatten(-3).sum((-2, -1), keepdim=True, dtype=torch.float64))


def forward_by_set(operation: Operation, result: Tensor) -> None:
    by_row = _totals(operation, Batch(result.shape[:-2])).sum((-4, -3, -1), dtype=torch.float64)
    result.copy_(sums_by_owner(by_row.unsqueeze(-1), _owners(operation), result.shape[-2]))


@triton.jit
def _pull(given: _Given, batch: tl.tuple, visit: Visit, of_reduction: "tl.tensor | None", S: tl.constexpr) -> tl.tensor:
    twice = 2 * tl.load(lines(given.upstream, batch, visit.entry, visit.j, visit.count_j)).to(S.dtype)
    row_across, row_within, row_group = _read(given.members, batch, visit.entry, visit.i, visit.count_i)
    across, within, group = _read(given.members, batch, visit.entry, visit.j, visit.count_j)
    together = row_group == group
    if of_reduction is not None:
        # The gradients of the two weights.
        scaled = twice * tl.where(together, row_within, -row_across)
        counted = visit.live & (twice != 0) & (scaled != 0)
        add_columns(of_reduction, 0, 3, scaled * visit.kernel, counted & ~together, visit.place)
        add_columns(of_reduction, 1, 3, scaled * visit.kernel, counted & together, visit.place)
    return tl.where(twice == 0, 0.0, twice * tl.where(together, row_within * within, row_across * -across))


def backward(operation: Operation, result: Tensor | None, upstream: Tensor, gradients: Gradients) -> None:
    """`upstream` has one line, or one for each row."""
    given = _Given(upstream.expand(*upstream.shape[:-2], operation.x1.count, 1), _members(operation))
    fill_gradients(operation, Pulls(_pull, given, "members"), gradients)
    if (of_members := gradients.get("members")) is not None:
        shares, within, _ = cast(Contrast, operation.reduction).members.unbind(-1)
        of_shares, of_within, _ = of_members.unbind(-1)
        # A row that nothing pulls may hold any weights.
        is_idle = of_within == 0
        of_shares += of_within.mul_(_lifts(shares, within)).masked_fill_(is_idle, 0)
        of_within.mul_(shares / (2 * within)).masked_fill_(is_idle, 0)


def backward_by_set(operation: Operation, result: Tensor | None, upstream: Tensor, gradients: Gradients) -> None:
    by_row = torch.nn.functional.pad(upstream, (0, 0, 0, 1)).index_select(-2, _owners(operation))
    backward(operation, result, by_row, gradients)
