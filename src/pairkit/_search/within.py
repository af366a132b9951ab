"""The rows within a radius of each query."""

import torch
from torch import Tensor

from pairkit._backends.progress import each
from pairkit._dispatch import modes
from pairkit._engine.listing import list_pairs
from pairkit._inputs.arguments import as_integer
from pairkit._pairs.searches import Within
from pairkit._search.edges import measure_edges
from pairkit._search.scope import Scope

# No tensor has more rows.
_NO_LIMIT = 2**40


def within(
    scope: Scope, radii: Tensor, max_neighbors: int | None, sort: bool, progress: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The distances, the indices and the offsets."""
    first, _, measure, dtype = scope.sides
    most = _NO_LIMIT if max_neighbors is None else as_integer("max_neighbors", max_neighbors)
    if most < 0:
        raise ValueError(f"max_neighbors is {most}; it must not be negative. For no limit, pass None")
    finding = scope.finding(Within(radii, min(most, _NO_LIMIT), bool(sort)), dtype)
    ((counts, indices, distances),) = each("radius" if progress else "", [finding], list_pairs)
    inputs = [tensor for tensor in (first.data, scope.rows.data, measure.weights) if tensor is not None]
    # A graph may be differentiated later.
    if modes.is_observed() or any([modes.is_differentiated(tensor) for tensor in inputs]):  # noqa: C419
        distances = measure_edges(scope.sides, counts, indices)
    if (meeting := scope.meeting) is not None:
        if (starts := meeting.starts_of_partners()) is not None:
            indices = indices - starts.repeat_interleave(counts.flatten(), output_size=indices.shape[0])
        counts = meeting.first.unpack(counts, 0)
    return distances, indices, torch.nn.functional.pad(counts.flatten().cumsum(0), (1, 0))
