"""Differentiable distances for lists of neighbors that differ in length, cut into lines of one length for `Listed`."""

import contextlib
import itertools
import math
from typing import Any

import torch
from torch import Tensor

from pairkit import _backends
from pairkit._dispatch import modes
from pairkit._dispatch.sizes import for_device
from pairkit._engine.request import in_their_places, run
from pairkit._metrics.comparison import Compared
from pairkit._pairs.arithmetic import widen
from pairkit._pairs.measures import Measure
from pairkit._pairs.operation import Operation, Points
from pairkit._pairs.pairsets import Listed
from pairkit._pairs.reductions import DENSE

# The length of a line in a graph, which cannot take the mean length of the lists.
_TRACED_WIDTH = 16
# The pairs that backward takes at a time.
_PART, _DEVICE_PART = 2**18, 2**23


def differentiable(sides: Compared, counts: Tensor, indices: Tensor, found: Tensor) -> Tensor:
    """The distances that were `found`. Each query of `counts` (..., n, 1) has so many of the flat `indices`."""
    first, second, measure, _ = sides
    inputs = first.data, None if second is None else second.data, measure.weights
    given = [tensor for tensor in inputs if tensor is not None]
    if not modes.is_eager(*given):
        # A graph may be differentiated later.
        is_needed = modes.is_observed() or any([modes.is_differentiated(tensor) for tensor in given])  # noqa: C419
        return _measured(sides, counts, indices) if is_needed else found
    if torch.is_grad_enabled() and any([tensor.requires_grad for tensor in given]):  # noqa: C419
        return _MeasuredInBackward.apply((measure.holding({"weights": None}), found), counts, indices, *inputs)
    return found


class _MeasuredInBackward(torch.autograd.Function):
    """The lines take several times the result's memory, so they are made only in backward, a part at a time."""

    @staticmethod
    def forward(ctx: Any, held: tuple[Measure, Tensor], *tensors: Any) -> Tensor:
        ctx.measure, found = held
        ctx.backend = _backends.forced()
        ctx.save_for_backward(*tensors)
        return found

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (counts, indices, *saved), is_recorded = ctx.saved_tensors, torch.is_grad_enabled()
        offsets = torch.nn.functional.pad(counts.flatten().cumsum(0), (1, 0))
        # Each part makes whole gradients.
        step = max(for_device(indices, _PART, _DEVICE_PART), sum([t.numel() for t in saved[:2] if t is not None]) // 2)
        totals: list[Tensor] = []
        with torch.enable_grad(), _backends.backend(ctx.backend) if ctx.backend else contextlib.nullcontext():
            # Views keep apart the gradients of inputs that depend on each other.
            x1, x2, weights = inputs = [None if t is None else _at_least_single(t).view_as(t) for t in saved]
            assert x1 is not None
            measure = ctx.measure.holding({"weights": weights})
            sides = Points(x1), None if x2 is None else Points(x2), measure, upstream.dtype
            wanted: list[Any] = list(itertools.compress(inputs, ctx.needs_input_grad[3:]))
            for begin in range(0, max(indices.shape[0], 1), step):
                own, part = offsets.clamp(begin, begin + step).diff().view_as(counts), slice(begin, begin + step)
                distances = _measured(sides, own, indices[part])
                gradients = torch.autograd.grad(distances, wanted, upstream[part], create_graph=is_recorded)
                totals = [widen(a) + b for a, b in zip(totals, gradients, strict=True)] if totals else list(gradients)
        return None, None, None, *in_their_places(totals, ctx.needs_input_grad[3:])


def _at_least_single(tensor: Tensor) -> Tensor:
    """A half's gradient is then rounded only once."""
    return tensor.float() if tensor.itemsize == 2 else tensor


def _measured(sides: Compared, counts: Tensor, indices: Tensor) -> Tensor:
    first, second, measure, dtype = sides
    x1 = _at_least_single(first.data)
    x2 = x1 if second is None else second.data
    shape, counts, total = counts.shape, counts.flatten(), indices.shape[0]
    width = _TRACED_WIDTH if modes.is_observed() else max(total // max(int(counts.count_nonzero()), 1), 1)
    lines = (counts + (width - 1)) // width
    queries, spare = torch.repeat_interleave(lines), lines * width - counts
    places = (spare.cumsum(0) - spare).repeat_interleave(counts, output_size=total)
    places += torch.arange(total, device=places.device)

    def rows_of(tensor: Tensor, rows: slice) -> Tensor:
        """For each line, the number of one of the tensor's rows in the line's entry of the batch."""
        numbers = torch.arange(math.prod(tensor.shape[:-1]), device=tensor.device).view(*tensor.shape[:-1], 1)
        return numbers[..., rows, :].expand(shape).flatten()[queries]

    def by_line(tensor: Tensor) -> Tensor:
        # Backward adds a row's lines, of which there may be many.
        wide = widen(tensor) if modes.is_pulled_back(tensor) else tensor
        return wide.flatten(0, -2)[rows_of(tensor, slice(None))].to(tensor.dtype)

    # The rest of a line names any row, whose incoming gradient is 0.
    listed = indices.new_zeros(queries.shape[0] * width).index_copy(0, places, indices).view(-1, width)
    if x2.ndim > 2 and x2.shape[-2]:
        listed = listed + rows_of(x2, slice(1)).unsqueeze(-1)
    own, weights = by_line(x1), measure.weights
    if weights is not None and weights.ndim > 2:
        own, listed, weights = own.unsqueeze(-2), listed.unsqueeze(-2), by_line(weights).unsqueeze(-2)
        measure = measure.holding({"weights": weights})
    distances = run(Operation(Points(own), Points(x2.flatten(0, -2)), Listed(listed), measure, None, DENSE, dtype))
    return distances.flatten().index_select(0, places)
