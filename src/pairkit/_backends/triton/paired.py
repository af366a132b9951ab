"""The sinks with one pair for each entry of the batch: rowwise, and indexed with its (n, k) moved into the batch.

A tile's rows are pairs, and its columns are lanes along the features.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pairkit._arguments import broadcast
from pairkit._backends.triton.launch import (
    BLOCK,
    TILES,
    Batch,
    Inputs,
    Matrix,
    Spec,
    add_up,
    blocks,
    count_splits,
    launch,
    new_totals,
    specify,
)
from pairkit._backends.triton.measures import Pairs, measure, read, scaled_squares, slopes, sweep
from pairkit._backends.triton.numerics import accumulate, root, store
from pairkit._backends.triton.tiles import locate, make_pairs, wide
from pairkit._formulas.job import Job, Operands, second_points


@triton.jit
def _pairs(
    inputs: Inputs, indices: "Matrix | None", entries: tl.tensor, d: tl.tensor, option: tl.tensor, S: tl.constexpr
) -> Pairs:
    """With x1 as the own points."""
    partners = locate(inputs.partners, inputs.batch, entries)
    if indices is not None:
        partners += tl.load(locate(indices, inputs.batch, entries)) * inputs.partners.row
    own = locate(inputs.own, inputs.batch, entries)
    return make_pairs(inputs, entries, own, partners, d, tl.full([], option, tl.float64), S)


@triton.jit
def _reversed(pairs: Pairs) -> Pairs:
    own, partners, weights, own_step, partner_step, weight_step, d, p, shift = pairs
    return Pairs(partners, own, weights, partner_step, own_step, weight_step, d, p, -shift)


@triton.jit
def _floored_length(pairs: Pairs, S: tl.constexpr) -> tl.tuple:
    """The length of the own point times `unit`; that unit; and whether the floor took the length's place."""
    total, unit, _ = scaled_squares(pairs, S)
    length, floor = root(total), (tl.abs(pairs.shift) * unit).to(S.dtype)
    return tl.where(length <= floor, floor, length), unit, length <= floor


@triton.jit
def _similarity(pairs: Pairs, S: tl.constexpr) -> tl.tuple:
    own, partner = _floored_length(pairs, S), _floored_length(_reversed(pairs), S)
    return sweep(pairs, (own[1], partner[1]), "scaled product", S) / own[0] / partner[0], own, partner


@triton.jit(do_not_specialize=["first", "count"])
def _store_pairs(
    first: tl.tensor,
    inputs: Inputs,
    indices: "Matrix | None",
    d: tl.tensor,
    option: tl.float64,
    result: tl.tensor,
    count: tl.tensor,
    S: tl.constexpr,
) -> None:
    entries = (wide(first) + tl.program_id(0)) * S.rows + tl.arange(0, S.rows)[:, None]
    pairs = _pairs(inputs, indices, tl.minimum(entries, count - 1), d, option, S)
    if S.measure == "similarity":
        values = _similarity(pairs, S)[0]
        values = tl.where(values > 1, 1.0, tl.where(values < -1, -1.0, values))
    else:
        values = measure(pairs, False, S)[0]
    store(result + entries, values, entries < count)


@triton.jit(do_not_specialize=["first", "owners", "summed", "splits"])
def _pair_gradient(
    first: tl.tensor,
    inputs: Inputs,
    indices: "Matrix | None",
    d: tl.tensor,
    option: tl.float64,
    upstream: Matrix,
    owners: tl.tensor,
    summed: tl.tensor,
    splits: tl.tensor,
    order: "tl.tensor | None",
    bounds: "tl.tensor | None",
    of_points: "tl.tensor | None",
    of_weights: "tl.tensor | None",
    OWNS_X1: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """Each row of the tile takes every `splits`-th pair of one own point.

    A point's pairs are `summed` consecutive entries, or else those that `order` lists between its `bounds`.
    """
    slots = (wide(first) + tl.program_id(0)) * S.rows + tl.arange(0, S.rows)[:, None]
    owner, split = slots % owners, slots // owners
    if order is None:
        begin, end = owner * summed, (owner + 1) * summed
    else:
        begin, end = tl.load(bounds + owner), tl.load(bounds + owner + 1)
    for offset in range(0, tl.max(end - begin), splits):
        entries = begin + split + offset
        live = (entries < end) & (split < splits)
        entries = tl.where(live, entries, 0)
        if order is not None:
            entries = tl.load(order + entries)
        pairs = _pairs(inputs, indices, entries, d, option, S)
        if not OWNS_X1:
            pairs = _reversed(pairs)
        pull = tl.load(locate(upstream, inputs.batch, entries)).to(S.dtype)
        if S.measure == "similarity":
            cosine, own, partner = _similarity(pairs, S)
        else:
            _value, outer, unit = measure(pairs, True, S)
        for k in range(0, d, S.lanes):
            features = k + tl.arange(0, S.lanes)[None, :]
            if S.measure == "similarity":
                x, y, _difference, _weight = read(pairs, k, S)
                turn = y * partner[1] / partner[0] - tl.where(own[2], 0.0, cosine * (x * own[1] / own[0]))
                # With half of the unit on each side of the pull, no product leaves the range early.
                half = root(own[1])
                of_feature = tl.where(pull == 0, 0.0, turn * (half / own[0]) * pull * half)
            else:
                of_feature, of_weight = slopes(pairs, k, pull, outer, unit, S)
            if of_points is not None:
                accumulate(of_points, slots * d + features, of_feature, live & (features < d), S)
            if of_weights is not None:
                accumulate(of_weights, slots * d + features, of_weight, live & (features < d), S)


def _specify(job: Job, operands: Operands) -> Spec:
    d = operands[0].shape[-1]
    spec = specify(job, operands, "paired" if 2 * d > TILES["paired"].columns else "narrow paired")
    shifted = job.sink == "rowwise" and job.measure != "similarity" and job.option != 0
    # The sum across the lanes rounds too, so theirs are shorter.
    block = BLOCK // 2 if d > BLOCK // 2 * spec.columns else 0
    return spec._replace(lanes=spec.columns, block=block, shifted=shifted)


def _as_batch(job: Job, operands: Operands) -> Operands:
    """Views of x1, x2 and the weights with one pair for each entry, and of the indices into x2."""
    x1, x2, weights = operands[0], second_points(operands), operands[2]
    if job.sink == "rowwise":
        return x1, x2, weights, None, None, None
    weights = None if weights is None else weights[..., None, None, :, :]
    return x1[..., None, None, :], x2[..., None, None, :, :], weights, None, None, operands[5][..., None, None]


def fill(job: Job, operands: Operands, result: Tensor) -> None:
    spec, views = _specify(job, operands), _as_batch(job, operands)
    batch = Batch(result.shape[:-2] if job.sink == "rowwise" else result.shape)
    inputs, count = batch.inputs(job, views, views[0], views[1]), batch.outputs
    arguments = (batch.matrix(views[5]), views[0].shape[-1], float(job.option), result, count)
    launch(_store_pairs, blocks(count, spec.rows), spec, inputs, *arguments)


def fill_gradients(job: Job, operands: Operands, result: Tensor | None, upstream: Tensor, gradients: Operands) -> None:
    views, with_itself = _as_batch(job, operands), operands[1] is None
    of_x1, of_x2 = gradients[:2]
    if job.sink == "indexed":
        upstream = upstream[..., None, None]
    from_x2: Any = 0
    if (of_x1 if with_itself else of_x2) is not None:
        (from_x2,) = _side(job, views, upstream, [1])
        if of_x2 is not None:
            of_x2.copy_(from_x2.reshape(of_x2.shape))
    slots = [slot for slot in (0, 2) if gradients[slot] is not None]
    for slot, values in zip(slots, _side(job, views, upstream, slots) if slots else [], strict=True):
        values = values.reshape(gradients[slot].shape)
        gradients[slot].copy_(values + from_x2.reshape(values.shape) if slot == 0 and with_itself else values)


def _side(job: Job, views: Operands, upstream: Tensor, slots: list[int]) -> list[Tensor]:
    """The float64 gradients of some of the views: x2 alone, or x1 and the weights."""
    spec, d, owns_x1 = _specify(job, views), views[0].shape[-1], slots != [1]
    order = bounds = None
    if job.sink == "indexed" and not owns_x1:
        # Sorting the pairs by the row of x2 that they name fixes the order of each row's sum.
        batch, shape = Batch(upstream.shape[:-2]), views[1].shape[:-1]
        numbers = torch.arange(math.prod(shape) + 1, device=upstream.device)
        named = numbers[:-1].view(shape)[..., :1, None] + views[5]
        named, order = named.expand(upstream.shape).flatten().sort(stable=True)
        bounds = torch.searchsorted(named, numbers)
    else:
        batch = Batch(upstream.shape[:-2], broadcast([views[slot].shape[:-2] for slot in slots]))
        shape = (*batch.kept, 1)
    owners = math.prod(shape)
    splits = count_splits(owners / spec.rows * spec.warps, upstream.numel() // owners, owners * d * len(slots))
    totals = {slot: new_totals(upstream, spec, splits, owners, d) for slot in slots}
    launch(
        _pair_gradient,
        blocks(owners * splits, spec.rows),
        spec,
        batch.inputs(job, views, views[0], views[1]),
        batch.matrix(views[5]),
        d,
        float(job.option),
        batch.matrix(upstream),
        owners,
        batch.summed,
        splits,
        order,
        bounds,
        totals.get(0 if owns_x1 else 1),
        totals.get(2),
        owns_x1,
    )
    return [add_up(totals[slot]).view(*shape, d).sum_to_size(views[slot].shape) for slot in slots]
