"""The k nearest rows, as two operations: one finds them, and a differentiable one measures them."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from pairkit._backends.progress import each
from pairkit._dispatch import modes
from pairkit._engine.request import run
from pairkit._inputs.arguments import LONGEST, as_integer
from pairkit._pairs.operation import Operation
from pairkit._pairs.pairsets import Listed
from pairkit._pairs.reductions import DENSE
from pairkit._pairs.searches import Nearest
from pairkit._pairs.shapes import batch_of
from pairkit._search.scope import Scope


def nearest(scope: Scope, k: int, progress: bool = False, limits: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The distances and the indices, laid out as the user's points are. `limits` are `Nearest`'s."""
    distances, indices = nearest_packed(scope, k, progress, limits)
    if (meeting := scope.meeting) is None:
        return distances, indices
    indices = meeting.as_users_count(indices, lambda starts: meeting.first.spread(starts).unsqueeze(-1))
    return meeting.first.unpack(distances, torch.inf), meeting.first.unpack(indices, -1)


def nearest_packed(scope: Scope, k: int, progress: bool = False, limits: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The same, but the results for a `Ragged` stay packed, and their indices count the packed rows."""
    k, most = as_integer("k", k), scope.most_found
    if scope.meeting is None and not scope.filters:
        if not 1 <= k <= most:
            candidates = f"other rows of {scope.names[0]}" if scope.with_itself else f"rows of {scope.names[1]}"
            raise ValueError(f"k is {k}; it must be between 1 and the number of {candidates}, which is {most}")
        indices = _found(scope, k, progress, limits)
        return _measured(scope, indices), indices
    if not 1 <= k <= LONGEST:
        raise ValueError(f"k is {k}; it must be between 1 and 2**40")
    found = min(k, most)
    distances, indices = _of_those_admitted(scope, found, progress, limits)
    # An ONNX graph would keep the example's answer to this comparison for any number of rows.
    if modes.is_exporting_onnx() or k > most:
        distances, indices = pad(distances, (0, k - found), value=torch.inf), pad(indices, (0, k - found), value=-1)
    return distances, indices


def _of_those_admitted(scope: Scope, k: int, progress: bool, limits: Tensor | None) -> tuple[Tensor, Tensor]:
    """Where filters or sets may leave a query fewer than k rows."""
    queries = scope.sides[0].data
    if k == 0:
        shape = *batch_of([queries, scope.rows.data]), queries.shape[-2], 0
        indices = queries.new_empty(shape, dtype=torch.int64)
    else:
        indices = _found(scope, k, progress, limits)
    if modes.is_nowhere(indices[..., -1:] < 0):
        return _measured(scope, indices), indices
    # Any row can stand in for a missing one, as its incoming gradient is 0.
    return _measured(scope, indices.clamp(min=0)).masked_fill(indices < 0, torch.inf), indices


def _found(scope: Scope, k: int, progress: bool, limits: Tensor | None) -> Tensor:
    finding = scope.finding(Nearest(k, limits), torch.int64)
    return each("knn", [finding], run)[0] if progress else run(finding)


def _measured(scope: Scope, indices: Tensor) -> Tensor:
    first, second, measure, dtype = scope.sides
    return run(Operation(first, second, Listed(indices), measure, None, DENSE, dtype))
