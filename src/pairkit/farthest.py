"""Farthest point sampling."""

import torch
from torch import Tensor

from pairkit._dispatch import modes
from pairkit._engine.request import run
from pairkit._inputs.arguments import LONGEST, ArrayLike, as_integer, as_tensor
from pairkit._inputs.points import as_points
from pairkit._meeting import Meeting, is_ragged, meet
from pairkit._pairs.measures import Euclidean
from pairkit._pairs.operation import Operation, PairSet, Points
from pairkit._pairs.pairsets import ALL
from pairkit._pairs.searches import Farthest
from pairkit._pairs.shapes import broadcast

_NAMES = ("x", "")


def farthest_points(x: ArrayLike, k: int, *, start: ArrayLike = 0) -> Tensor:
    """Chooses `k` well-spread rows, each the farthest from all those chosen before it.

    Distances are Euclidean. The choice is exact, and has no gradient.

    Formula:
        ```text
        out[0] = start
        out[t] = the i, not yet chosen, with the largest min_{s < t} ‖x[i] − x[out[s]]‖
        ```

    Args:
        x: Points, `(..., n, d)`, or a [`Ragged`][pairkit.Ragged].
        k: How many rows to choose from each set, from 0 to n. For a `Ragged` it may be more.
        start: The first row: an integer, or one for each set. It counts within its set, in any layout.

    Returns:
        The indices of the rows in the order of their choice, int64, `(..., k)`.

    Raises:
        ValueError: If `k` is out of range, or `start` has the wrong shape or is not a row of its set.
        TypeError: If `k` or `start` is not an integer.

    Notes:
        - No row is chosen twice. Ties go to the lower index, and rows that hold NaN come last.
        - A `Ragged` set of fewer than `k` rows gives them all, followed by -1.
        - The indices count within a set, except for a `Ragged` with `batch`, where they count over all rows.

    Examples:
        >>> pk.farthest_points(torch.tensor([[0.0], [1.0], [10.0], [6.0]]), 3)
        tensor([0, 2, 3])
    """
    k = as_integer("k", k)
    if is_ragged(x):
        return _of_each_set(meet(x, None, _NAMES), k, start)
    points = as_points(x, None, _NAMES)[0].detach()
    rows = points.shape[-2]
    if not 0 <= k <= rows:
        raise ValueError(f"k is {k}; it must be between 0 and the number of rows, which is {rows}")
    starts = _starts(start, tuple(points.shape[:-2]), rows, points)
    return _chosen(points, ALL, k, starts[..., None, None]).squeeze(-2)


def _of_each_set(meeting: Meeting, k: int, start: ArrayLike) -> Tensor:
    points = as_points(meeting.x1, None, _NAMES)[0].detach()
    if not 0 <= k <= LONGEST:
        raise ValueError(f"k is {k}; it must be between 0 and 2**40")
    layout = meeting.first
    starts = _starts(start, layout.shape, layout.lengths().view(layout.shape), points).reshape(-1, 1)
    chosen = _chosen(points, meeting.pairs(), min(k, layout.longest), starts)
    chosen = meeting.as_users_count(chosen, lambda starts: starts.unsqueeze(-1))
    return torch.nn.functional.pad(chosen, (0, k - chosen.shape[-1]), value=-1).view(*layout.shape, k)


def _chosen(points: Tensor, pairs: PairSet, k: int, starts: Tensor) -> Tensor:
    if k == 0:
        return starts.new_empty(*starts.shape[:-1], 0)
    return run(Operation(Points(points), None, pairs, Euclidean(), None, Farthest(k, starts), torch.int64))


def _starts(start: ArrayLike, sets: tuple[int, ...], lengths: Tensor | int, points: Tensor) -> Tensor:
    # The usual starts are known to be valid without waiting for a device.
    if type(start) is int and (start == 0 or (isinstance(lengths, int) and 0 < start < lengths)):
        return points.new_full(sets, start, dtype=torch.int64)
    starts = as_tensor("start", start, points.device)
    if starts.is_floating_point() or starts.dtype is torch.bool:
        raise TypeError(f"start has dtype {starts.dtype}; it must be an integer, or one for each set")
    if broadcast([starts.shape, sets]) != sets:
        raise ValueError(f"start has shape {tuple(starts.shape)}; it must be an integer, or one for each set: {sets}")
    starts = starts.long().expand(sets)
    is_outside = (starts < 0) | ((starts >= lengths) & (lengths > 0))
    if modes.is_observed() or starts.is_meta:
        torch._assert_async(~is_outside.any(), "start must be the number of a row in its set")
    elif torch.func.debug_unwrap(is_outside).any():
        raise ValueError(f"start is {start}; it must be the number of a row, counted from 0 within its set")
    return starts
