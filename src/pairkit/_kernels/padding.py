"""Finds padding: rows that a sum leaves out, but that could still spoil it, as 0 times NaN or inf is NaN."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from pairkit._dispatch import modes
from pairkit._inputs.parameters import current_value, extremes
from pairkit._inputs.points import check_storage, common_batch, computing_dtype
from pairkit._kernels.summands import Summand

# What a value must leave for its scale and its slope.
_HEADROOM = 2.0**16


def is_harmless(summands: Sequence[Summand], points: Tensor) -> bool:
    """A quick test for points among which no row can be padding."""
    if not modes.is_readable(points):
        return False
    check_storage(points)
    least, most = extremes(points) if points.numel() else (0, 0)
    if not (least >= -_largest_coordinate(points) and most <= _largest_coordinate(points)):
        return False
    size = max(-least, most)
    square = size * size * points.shape[-1]
    for summand in summands:
        if not summand.measure.is_stationary:
            base = _highest(_gamma(summand, points)) * square + _highest(current_value(*summand.shape, points))
            if not base <= _largest_base(summand, points):
                return False
    return True


def _largest_coordinate(points: Tensor) -> float:
    """Up to this, no distance overflows."""
    return torch.finfo(computing_dtype(points, None)).max / _HEADROOM / points.shape[-1]


def _highest(value: float | Tensor) -> float:
    if not isinstance(value, Tensor):
        return value
    return extremes(value)[1] if modes.is_readable(value) and value.numel() else math.inf


def _gamma(summand: Summand, points: Tensor) -> float | Tensor:
    return 1 / points.shape[-1] if summand.gamma is None else current_value("gamma", summand.gamma, points)


def _largest_base(summand: Summand, points: Tensor) -> float:
    return summand.term.largest_argument(torch.finfo(computing_dtype(points, None)).max / _HEADROOM)


def find_padding(summands: Sequence[Summand], points: Tensor, left_out: Tensor) -> Tensor:
    """Those of the rows left out, (..., n, 1), that are NaN or could overflow. The rest give weights a gradient."""
    points = points.detach().to(computing_dtype(points, None))
    ordinary = points.abs().amax(-1, keepdim=True) <= _largest_coordinate(points)
    for summand in summands:
        if not summand.measure.is_stationary:
            ordinary = ordinary & _has_finite_powers(summand, points, left_out)
    return left_out & ~ordinary


def _has_finite_powers(summand: Summand, points: Tensor, left_out: Tensor) -> Tensor:
    """No pair's polynomial is larger than that of one of its rows with itself."""
    gamma, coef0 = _gamma(summand, points), current_value(*summand.shape, points)
    given = {"the points": points, "the weights": left_out, "gamma": gamma, "coef0": coef0}
    common_batch({name: value for name, value in given.items() if isinstance(value, Tensor)})
    return gamma * points.square().sum(-1, keepdim=True) + coef0 <= _largest_base(summand, points)


def without_padding(points: Tensor, padding: Tensor) -> Tensor:
    """The points, with zeros standing in for the padding."""
    # Batches of weights need not cost a copy of the points each.
    return points if modes.is_readable(padding) and not padding.any() else torch.where(padding, 0, points)


def detached_at(padding: Tensor, weights: Tensor) -> Tensor:
    """The weights, with no gradient where it would be a stand-in's."""
    return torch.where(padding, weights.detach(), weights)
