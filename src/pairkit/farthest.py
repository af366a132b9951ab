"""Farthest point sampling."""

import torch
from torch import Tensor

from pairkit._dispatch import modes
from pairkit._engine.request import run
from pairkit._inputs.arguments import LONGEST, ArrayLike, as_integer, as_tensor
from pairkit._inputs.points import as_points
from pairkit._meeting import is_ragged, meet
from pairkit._pairs.measures import Euclidean
from pairkit._pairs.operation import Operation, PairSet, Points
from pairkit._pairs.pairsets import ALL
from pairkit._pairs.searches import Farthest
from pairkit._pairs.shapes import broadcast


def farthest_points(x: ArrayLike, k: int, *, start: ArrayLike = 0) -> Tensor:
    """The int64 indices (..., k) of rows of ``x`` (..., n, d), each the farthest from all that come before it.

    The first is ``start``, an integer or one for each set, which counts within its set. Distances are Euclidean. No row
    is chosen twice, ties go to the lower index, and rows that hold NaN come last. A :class:`Ragged` set of fewer than
    ``k`` rows is followed by -1; for other points that raises ``ValueError``.

    >>> pk.farthest_points(torch.tensor([[0.0], [1.0], [10.0], [6.0]]), 3)
    tensor([0, 2, 3])
    """
    k, meeting = as_integer("k", k), meet(x, None, ("x", "")) if is_ragged(x) else None
    points = as_points(x if meeting is None else meeting.x1, None, ("x", ""))[0].detach()
    if not 0 <= k <= (points.shape[-2] if meeting is None else LONGEST):
        most = f"the number of rows, which is {points.shape[-2]}" if meeting is None else "2**40"
        raise ValueError(f"k is {k}; it must be between 0 and {most}")
    if meeting is None:
        starts = _starts(start, tuple(points.shape[:-2]), points.shape[-2], points)
        return _chosen(points, ALL, k, starts[..., None, None]).squeeze(-2)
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
