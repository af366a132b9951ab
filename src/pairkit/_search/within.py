"""The rows within a radius of each query."""

import torch
from torch import Tensor

from pairkit._backends.progress import each
from pairkit._engine.listing import list_pairs
from pairkit._inputs.arguments import LONGEST, as_integer
from pairkit._pairs.searches import Within
from pairkit._search.edges import differentiable
from pairkit._search.scope import Scope


def within(
    scope: Scope, radii: Tensor, max_neighbors: int | None, sort: bool, progress: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The distances, the indices and the offsets."""
    most = LONGEST if max_neighbors is None else as_integer("max_neighbors", max_neighbors)
    if most < 0:
        raise ValueError(f"max_neighbors is {most}; it must not be negative. For no limit, pass None")
    finding = scope.finding(Within(radii, min(most, LONGEST), bool(sort)), scope.sides[3])
    ((counts, indices, distances),) = each("radius" if progress else "", [finding], list_pairs)
    distances = differentiable(scope.sides, counts, indices, distances)
    if (meeting := scope.meeting) is not None:
        indices = meeting.as_users_count(
            indices,
            lambda starts: meeting.first.spread(starts).repeat_interleave(
                counts.flatten(), output_size=indices.shape[0]
            ),
        )
        counts = meeting.first.unpack(counts, 0)
    return distances, indices, torch.nn.functional.pad(counts.flatten().cumsum(0), (1, 0))
