"""Keeps the rows of weight 0 from spoiling an MMD."""

from torch import Tensor

from pairkit._dispatch import modes
from pairkit._kernels.padding import detached_at, find_padding, is_harmless, without_padding
from pairkit._kernels.summands import Summands
from pairkit.statistics._samples import joined


def unpadded(summands: Summands, pooled: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The points with a stand-in for their padding, and the weights of x and y with no gradient from it."""
    if is_harmless(summands, pooled):
        return pooled, x, y
    padding, n = find_padding(summands, pooled, joined(x, y).unsqueeze(-1) == 0), x.shape[-1]
    if modes.is_differentiated(x) or modes.is_differentiated(y):
        x, y = detached_at(padding[..., :n, 0], x), detached_at(padding[..., n:, 0], y)
    return without_padding(pooled, padding), x, y
