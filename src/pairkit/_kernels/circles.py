"""Lifts each feature to a circle of radius 1, on which a squared distance is 4 sin²(π (x - y) / period)."""

import math

import torch
from torch import Tensor

from pairkit._dispatch import modes
from pairkit._dispatch.floats import float64_device
from pairkit._inputs.points import computing_dtype
from pairkit._pairs.arithmetic import corrected
from pairkit._pairs.masking import shielded

# Rows whose median is a point among the data.
_SAMPLE = 9


def lifted(x1: Tensor, x2: Tensor | None, period: float | Tensor) -> tuple[Tensor, Tensor | None]:
    """(..., n, 2d) for each side. The angles are found in float64, and only the result is rounded."""
    device, dtype, wide = x1.device, computing_dtype(x1, x2), float64_device(x1)
    sides = [side.to(wide).double() for side in (x1, x2) if side is not None]
    length = period.to(wide).double() if isinstance(period, Tensor) else period
    is_learned = isinstance(period, Tensor) and modes.is_differentiated(period)
    # The period's gradient adds up terms that grow with x but cancel, so x is counted from a point nearby.
    origin = _among(sides[0]) if is_learned else 0.0

    def lift(x: Tensor) -> Tensor:
        # A remainder is exact, where a quotient would round away the phase of a far point.
        turns = x.detach().fmod(length.detach() if isinstance(length, Tensor) else length) / length
        turns = turns - turns.round()
        if is_learned or modes.is_differentiated(x):
            turns = corrected((x - origin) / length, turns)
        # The cosine less 1 keeps the digits of points near the origin.
        return torch.cat([(2 * math.pi * turns).sin(), -2 * (math.pi * turns).sin().square()], -1)

    first, *second = [shielded(lift, side).to(dtype).to(device) for side in sides]
    return first, second[0] if second else None


def _among(points: Tensor) -> Tensor:
    """(d,), finite, and not moved by a few rows of padding."""
    rows = torch.cat([points.detach().flatten(0, -2), points.new_zeros(1, points.shape[-1])])
    places = torch.arange(_SAMPLE, device=rows.device) * (rows.shape[0] - 1) // _SAMPLE
    return rows.index_select(0, places).nan_to_num(0.0, 0.0, 0.0).sort(0).values[_SAMPLE // 2]
