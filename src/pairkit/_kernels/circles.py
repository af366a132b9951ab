"""Lifts each feature to a circle of radius 1, on which a squared distance is 4 sin²(π (x - y) / period)."""

import math

import torch
from torch import Tensor

from pairkit._dispatch import modes
from pairkit._dispatch.floats import float64_device, widest
from pairkit._inputs.dtypes import computing_dtype
from pairkit._pairs.masking import finite_part, nan_unless

# Over more periods than this, float32 would leave the period's gradient fewer than four digits.
_FAR = 2.0**10


def lifted(x1: Tensor, x2: Tensor | None, period: float | Tensor) -> tuple[Tensor, Tensor | None]:
    """(..., n, 2d) for each side. The angles are found in float64, and only the result is rounded."""
    device, dtype, wide = x1.device, computing_dtype(x1, x2), float64_device(x1)
    sides = [side.to(wide).double() for side in (x1, x2) if side is not None]
    length = period.to(wide).double() if isinstance(period, Tensor) else period
    turns = [_turns(side, length) for side in sides]
    if isinstance(length, Tensor) and _may_be_differentiated(length):
        # The period's gradient adds up terms that grow with x but cancel, so x is counted from a point nearby.
        origin, frequency = _origin(sides), 1 / length
        offsets = [(side.detach() - origin).nan_to_num(0.0, 0.0, 0.0) for side in sides]
        turns = [
            (own + offset * (frequency - frequency.detach()), valid)
            for (own, valid), offset in zip(turns, offsets, strict=True)
        ]
        if any([_is_far(offset * frequency.detach()) for offset in offsets]):  # noqa: C419
            dtype = widest(x1)
    first, *second = [nan_unless(valid, _on_circle(own)).to(dtype).to(device) for own, valid in turns]
    return first, second[0] if second else None


def _may_be_differentiated(tensor: Tensor) -> bool:
    """A program that is exported without gradients can still be asked for them."""
    return modes.is_observed() or modes.is_differentiated(tensor)


def _turns(points: Tensor, length: float | Tensor) -> tuple[Tensor, Tensor]:
    """From -1/2 to 1/2, with the derivatives in the points; and which rows have a phase. The others stay finite."""
    fixed = length.detach() if isinstance(length, Tensor) else length
    # A remainder is exact, where a quotient would round away the phase of a far point.
    remainders, valid = finite_part(points.detach().fmod(fixed))
    turns = remainders / fixed
    turns = turns - turns.round()
    if _may_be_differentiated(points):
        finite = points.nan_to_num(0.0, 0.0, 0.0)
        turns = turns + (finite - finite.detach()) / length
    return turns, valid


def _on_circle(turns: Tensor) -> Tensor:
    # The cosine less 1 keeps the digits of points near the origin.
    return torch.cat([(2 * math.pi * turns).sin(), -2 * (math.pi * turns).sin().square()], -1)


def _origin(sides: list[Tensor]) -> Tensor:
    """(d,): each feature's value nearest 0. However much padding there is, that is no further out than the data.

    0 itself is passed over, as padding is often that.
    """
    rows = [side.detach().flatten(0, -2) for side in sides]
    values = torch.cat([*rows, rows[0].new_zeros(1, rows[0].shape[-1])]).nan_to_num(0.0, 0.0, 0.0)
    nearest = torch.where(values == 0, torch.inf, values.abs()).argmin(0, keepdim=True)
    return values.gather(0, nearest).squeeze(0)


def _is_far(turns: Tensor) -> bool:
    """False if the values cannot be looked at."""
    return modes.is_readable(turns) and bool((turns.abs() > _FAR).any())
