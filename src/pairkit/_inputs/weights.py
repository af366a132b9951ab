"""Reads and checks the weights of a sample's rows."""

import math

from torch import Tensor

from pairkit._dispatch.floats import widest
from pairkit._inputs.arguments import ArrayLike, as_tensor
from pairkit._inputs.extents import check_storage
from pairkit._inputs.layout import Layout
from pairkit._inputs.parameters import extremes
from pairkit._pairs.arithmetic import widen


def row_weights(name: str, given: ArrayLike | None, rows: int | Layout, points: Tensor) -> Tensor:
    """(..., rows), or packed as the layout is, in the widest float. They are 1 unless given."""
    if given is None:
        return points.new_ones(rows.count if isinstance(rows, Layout) else rows, dtype=widest(points))
    weights = as_tensor(name, given, points.device)
    check_storage(weights)
    if isinstance(rows, Layout):
        weights = rows.pack(name, weights).squeeze(-1)
    elif weights.ndim == 0 or weights.shape[-1] != rows:
        raise ValueError(f"{name} has shape {tuple(weights.shape)}; it must be (..., {rows}), one for each row")
    return widen(weights)


def checked_least(name: str, weights: Tensor) -> float:
    """The least of some weights that can be read. Raises if any is out of range."""
    least, most = extremes(weights) if weights.numel() else (1, 1)
    if not (least >= 0 and most < math.inf):
        raise ValueError(
            f"{name} has the value {most if least >= 0 else least}; weights must be finite and not negative"
        )
    return least


def in_range(weights: Tensor) -> Tensor:
    """The same check, for weights that cannot be read."""
    return (weights >= 0) & (weights < math.inf)
