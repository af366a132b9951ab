"""Takes float64 values from the host to a device that has no float64."""

import torch
from torch import Tensor

from pairkit._dispatch import modes
from pairkit._dispatch.floats import beyond_float32


def narrowed(name: str, values: Tensor, device: torch.device, exact: bool = False) -> Tensor:
    """Still on the host, in a type that the device has. A value that is lost raises, or is NaN if it cannot be read.

    Rounding loses a value only if it must be `exact`.
    """
    if values.dtype is not torch.float64:
        return values
    rounded = values.float()
    lost = (rounded != values) & ~values.isnan()
    if not exact:
        lost = lost & (rounded.isinf() | (rounded.abs() < torch.finfo(torch.float32).tiny))
    if not modes.is_readable(lost):
        return torch.where(lost, torch.nan, rounded)
    if not lost.any():
        return rounded
    number = values[lost][0].item()
    if not exact:
        raise beyond_float32(name, number, device)
    raise ValueError(
        f"{name} has the value {number}, which float32 would round, and {device} has no float64; pass float32 values "
        "if that is acceptable, or compute on the CPU"
    )


def split(points: Tensor, device: torch.device) -> Tensor:
    """(..., 2 d) float32: the rounded coordinates, and then what rounding took from each. That keeps 48 bits."""
    rounded = points.float()
    return torch.cat([rounded, (points - rounded).detach().float()], -1).to(device)
