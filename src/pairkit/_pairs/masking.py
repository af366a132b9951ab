"""Makes tensor code obey the rule that an incoming gradient of 0 adds 0, where autograd would give 0 × NaN.

What is not finite keeps its value as a constant, and is differentiated at a harmless stand-in. It is all ordinary
tensor code, so it holds at every order and in the modes that take no custom rules.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from pairkit._dispatch import modes, onnx


def stand_in(points: Tensor, where: Tensor, harmless: Tensor | float) -> Tensor:
    """The points with harmless values in some places, and all their derivatives."""
    finite = points.nan_to_num(0.0, 0.0, 0.0)
    return torch.where(where, harmless + (finite - finite.detach()), points)


def spoiler(values: Tensor) -> Tensor:
    """Zeros, whose backward turns 0 into 0 and all else into NaN: that overflows, and then meets the factor of 0."""
    zeros, huge = values - values.detach(), torch.finfo(values.dtype).max
    return zeros * 0 * huge * huge * huge


@onnx.translated
def finite_part(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The rows with 0 for NaN and inf, and which of them were finite, (..., 1)."""
    return rows.nan_to_num(0.0, 0.0, 0.0), rows.detach().isfinite().all(-1, keepdim=True)


def nan_unless(valid: Tensor, rows: Tensor) -> Tensor:
    """Unlike a `where`, a sum lets a gradient of NaN through."""
    return rows + torch.where(valid, rows.new_zeros(()), torch.nan)


def shielded(transform: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    """transform(rows), for a transform that takes each row alone."""
    result = transform(rows)
    if not modes.is_pulled_back(result) or modes.is_nowhere(~result.detach().sum().isfinite()):
        return result
    spoilt, width = ~result.detach().isfinite().all(-1, keepdim=True), rows.shape[-1]
    harmless = torch.arange(1, width + 1, dtype=rows.dtype, device=rows.device) / width
    clean = transform(stand_in(rows, spoilt, harmless))
    return torch.where(spoilt, result.detach() + spoiler(clean), clean)
