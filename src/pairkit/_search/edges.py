"""Differentiable distances for lists of neighbors that differ in length, cut into lines of one length for `Listed`."""

import math

import torch
from torch import Tensor

from pairkit._dispatch import modes
from pairkit._engine.request import run
from pairkit._metrics.comparison import Compared
from pairkit._pairs.arithmetic import widen
from pairkit._pairs.operation import Operation, Points
from pairkit._pairs.pairsets import Listed
from pairkit._pairs.reductions import DENSE

# The length of a line in a graph, which cannot take the mean length of the lists.
_TRACED_WIDTH = 16


def measure_edges(sides: Compared, counts: Tensor, indices: Tensor) -> Tensor:
    """Each query of `counts` (..., n, 1) has so many of the flat `indices`."""
    first, second, measure, dtype = sides
    x1 = first.data.float() if first.data.itemsize == 2 else first.data
    x2 = x1 if second is None else second.data
    shape, counts, total = counts.shape, counts.flatten(), indices.shape[0]
    width = _TRACED_WIDTH if modes.is_observed() else max(total // max(counts.shape[0], 1), 1)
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
