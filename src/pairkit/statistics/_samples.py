"""Two samples as one set of pooled rows."""

import torch
from torch import Tensor

from pairkit._inputs.arguments import ArrayLike, device_of
from pairkit._inputs.extents import check_storage
from pairkit._inputs.points import as_points, as_sample, common_batch
from pairkit._pairs.shapes import broadcast


def pool(
    x: ArrayLike, y: ArrayLike | None, fewest: int, device: torch.device | None = None
) -> tuple[Tensor, int, torch.dtype]:
    """The rows of x then y, the number from x, and the result's dtype."""
    if y is None:
        raise TypeError("y is None; it must be a sample of shape (..., m, d)")
    # Small calls notice the conversion.
    if type(x) is not Tensor or type(y) is not Tensor or x.ndim == 1 or y.ndim == 1:
        device = device_of(x, y) or device
        x, y = as_sample("x", x, device), as_sample("y", y, device)
    first, second, dtype = as_points(x, y, ("x", "y"), device)
    check_storage(first, second)
    second = first if second is None else second
    if first.dtype is not dtype or second.dtype is not dtype:
        # Under autocast, `cat` refuses the other half type.
        first, second = [side.to(torch.promote_types(side.dtype, dtype)) for side in (first, second)]
    shape, other = first.shape, second.shape
    n, m = shape[-2], other[-2]
    if n < fewest or m < fewest:
        name, rows = ("x", n) if n < fewest else ("y", m)
        need = "the unbiased statistic needs at least 2" if rows else "a sample must not be empty"
        raise ValueError(f"{name} has {rows} rows; {need}")
    if len(shape) == len(other) == 2:
        return torch.cat((first, second)), n, dtype
    batch = common_batch({"x": first, "y": second})
    return torch.cat([first.expand(*batch, -1, -1), second.expand(*batch, -1, -1)], -2), n, dtype


def joined(first: Tensor, second: Tensor, dim: int = -1) -> Tensor:
    """What x has for each row, then what y has. The dimensions before the rows' must broadcast."""
    if first.ndim > -dim or second.ndim > -dim:
        batch, own = broadcast([first.shape[:dim], second.shape[:dim]]) or (), [-1] * -dim
        first, second = first.expand(*batch, *own), second.expand(*batch, *own)
    return torch.cat([first, second], dim)
