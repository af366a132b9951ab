"""Forward and backward for the pair sets that have one pair for each entry of a batch, whose values are stored.

A tile's rows are pairs, and its columns are lanes along the features.
"""

import math
from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pairkit._backends.triton.features import Pairs, swapped
from pairkit._backends.triton.launch import Batch, Inputs, Matrix, blocks, count_splits, launch_for, narrowed
from pairkit._backends.triton.measures import measure_parameter
from pairkit._backends.triton.numerics import store
from pairkit._backends.triton.pairsets import Entries, entries_of, shift_of
from pairkit._backends.triton.places import locate, program, wide
from pairkit._backends.triton.spec import BLOCK, TILES, Spec, points_dtype, specify
from pairkit._backends.triton.tiles import locate_weights
from pairkit._backends.triton.totals import accumulate, added_up, new_totals
from pairkit._pairs.operation import Gradients, Operation
from pairkit._pairs.pairsets import Listed
from pairkit._pairs.reductions import DENSE
from pairkit._pairs.shapes import broadcast


@triton.jit
def _pairs(
    inputs: Inputs,
    indices: "Matrix | None",
    entries: tl.tensor,
    d: tl.tensor,
    parameter: tl.tensor,
    shift: tl.tensor,
    S: tl.constexpr,
) -> Pairs:
    """With x1 as the own points."""
    partners = locate(inputs.partners, inputs.batch, entries)
    if indices is not None:
        partners += wide(tl.maximum(tl.load(locate(indices, inputs.batch, entries)), 0)) * inputs.partners.row
    own = locate(inputs.own, inputs.batch, entries)
    weights, weight_step = locate_weights(inputs, entries)
    numbers = (tl.full([], parameter, tl.float64), tl.full([], shift, tl.float64))
    return Pairs(
        own, partners, weights, wide(inputs.own.column), wide(inputs.partners.column), weight_step, d, *numbers, ()
    )


@triton.jit(do_not_specialize=["first", "count"])
def _store_pairs(
    first: tl.tensor,
    inputs: Inputs,
    indices: "Matrix | None",
    d: tl.tensor,
    parameter: tl.float64,
    shift: tl.float64,
    result: tl.tensor,
    count: tl.tensor,
    S: tl.constexpr,
) -> None:
    entries = program(first) * S.rows + tl.arange(0, S.rows)[:, None]
    present, values = tl.minimum(entries, count - 1), tl.full([S.rows, 1], 0, S.dtype)
    is_needed = True
    if indices is not None:
        is_needed = tl.max(tl.load(locate(indices, inputs.batch, present))) >= 0
    if is_needed:
        values = S.measure.evaluate(_pairs(inputs, indices, present, d, parameter, shift, S), False, S)[0]
    store(result + entries, values, entries < count)


@triton.jit(do_not_specialize=["first", "owners", "summed", "splits"])
def _pair_gradient(
    first: tl.tensor,
    inputs: Inputs,
    indices: "Matrix | None",
    d: tl.tensor,
    parameter: tl.float64,
    shift: tl.float64,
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
    slots = program(first) * S.rows + tl.arange(0, S.rows)[:, None]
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
        pairs = _pairs(inputs, indices, entries, d, parameter, shift, S)
        if not OWNS_X1:
            pairs = swapped(pairs)
        pull = tl.load(locate(upstream, inputs.batch, entries)).to(S.dtype)
        _values, kept = S.measure.evaluate(pairs, True, S)
        for k in range(0, d, S.lanes):
            features = k + tl.arange(0, S.lanes)[None, :]
            of_feature, of_weight = S.measure.slopes(pairs, k, pull, kept, S)
            if of_points is not None:
                accumulate(of_points, slots * d + features, of_feature, live & (features < d))
            if of_weights is not None:
                accumulate(of_weights, slots * d + features, of_weight, live & (features < d))
        tl.debug_barrier()


def _specify(operation: Operation) -> Spec:
    d = operation.x1.width
    spec = specify(operation, "paired" if 2 * d > TILES["paired"].columns else "narrow paired")
    # The sum across the lanes rounds too, so theirs are shorter.
    block = BLOCK // 2 if d > BLOCK // 2 * spec.columns else 0
    return spec.but(lanes=spec.columns, block=block, shifted=shift_of(operation) != 0)


def _leading_arguments(operation: Operation, spec: Spec, entries: Entries, batch: Batch) -> tuple[Any, ...]:
    """Both kernels' arguments from `inputs` to `shift`."""
    own, partners, weights = [
        batch.matrix(tensor) for tensor in (entries.x1, entries.x2, narrowed(entries.weights, spec))
    ]
    inputs, parameter = Inputs(batch.sizes, own, partners, weights), measure_parameter(operation) or 0.0
    return inputs, batch.matrix(entries.indices), operation.x1.width, parameter, shift_of(operation)


def forward(operation: Operation, result: Tensor) -> None:
    spec, entries = _specify(operation), entries_of(operation)
    batch = Batch(entries.like_result(result).shape[:-2])
    arguments: tuple[Any, ...] = (*_leading_arguments(operation, spec, entries, batch), result, batch.outputs)
    launch_for(spec, _store_pairs, blocks(batch.outputs, spec.rows), *arguments)


def measure_listed(operation: Operation, indices: Tensor) -> Tensor:
    """The distances from each row of x1 to the rows of x2 that its line names, as the caller will see them.

    A negative index marks an empty place, whose value means nothing.
    """
    distances = indices.new_empty(indices.shape, dtype=points_dtype(operation))
    forward(replace(operation, pairs=Listed(indices), reduction=DENSE, dtype=distances.dtype), distances)
    return distances


def backward(operation: Operation, result: Tensor | None, upstream: Tensor, gradients: Gradients) -> None:
    entries, with_itself = entries_of(operation), operation.x2 is None
    upstream = entries.like_result(upstream)
    sums: Gradients = {}
    if ("x1" if with_itself else "x2") in gradients:
        sums |= _side(operation, entries, upstream, {"x2": entries.x2})
    views = {"x1": entries.x1, "weights": entries.weights}
    if wanted := {name: view for name, view in views.items() if view is not None and name in gradients}:
        sums |= _side(operation, entries, upstream, wanted)
    for name, gradient in gradients.items():
        values = sums[name].reshape(gradient.shape)
        gradient.copy_(values + sums["x2"].reshape(gradient.shape) if name == "x1" and with_itself else values)


def _side(operation: Operation, entries: Entries, upstream: Tensor, wanted: dict[str, Tensor]) -> Gradients:
    """The float64 gradients of some of the entries' views: x2 alone, or x1 and the weights."""
    spec, d, owns_x1 = _specify(operation), operation.x1.width, "x2" not in wanted
    order = bounds = None
    shape: tuple[int, ...]
    if entries.indices is not None and not owns_x1:
        # Sorting the pairs by the row of x2 that they name fixes the order of each row's sum.
        batch, shape = Batch(upstream.shape[:-2]), entries.x2.shape[:-1]
        numbers = torch.arange(math.prod(shape) + 1, device=upstream.device)
        named = numbers[:-1].view(shape)[..., :1, None] + entries.indices
        named, order = named.expand(upstream.shape).flatten().sort(stable=True)
        bounds = torch.searchsorted(named, numbers)
    else:
        batch = Batch(upstream.shape[:-2], broadcast([view.shape[:-2] for view in wanted.values()]))
        shape = (*batch.kept, 1)
    owners = math.prod(shape)
    splits = count_splits(owners / spec.rows * spec.warps, upstream.numel() // owners, owners * d * len(wanted))
    totals = {name: new_totals(upstream, spec, splits, 1, owners * d) for name in wanted}
    arguments: tuple[Any, ...] = (
        *_leading_arguments(operation, spec, entries, batch),
        batch.matrix(narrowed(upstream, spec)),
        owners,
        batch.summed,
        splits,
        order,
        bounds,
        totals.get("x1" if owns_x1 else "x2"),
        totals.get("weights"),
        owns_x1,
    )
    launch_for(spec, _pair_gradient, blocks(owners * splits, spec.rows), *arguments)
    return {name: added_up(totals[name]).view(*shape, d).sum_to_size(view.shape) for name, view in wanted.items()}
