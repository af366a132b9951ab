"""Maps each point to the one that a metric's measure takes, in differentiable tensor code.

Equal rows must stay equal, so sums run over contiguous rows, which torch adds up alike. A degenerate row
becomes NaN only at the last step, so that a gradient of 0 stays 0 on its way back.
"""

import math
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from pairkit._dispatch import modes, onnx
from pairkit._inputs.arguments import warn
from pairkit._pairs.arithmetic import corrected, exact_unit, widen
from pairkit._pairs.masking import finite_part, nan_unless
from pairkit._pairs.sums import spread, summed

# Takes points (..., n, d) in the type that is computed in, and the weights (..., 1, d) or None.
Preparation: TypeAlias = Callable[[Tensor, Tensor | None], Tensor]
# A length within this factor of 1 has lost nothing to overflow or underflow, at any ordinary weights. Backward divides
# by it once more than the gradient does, so then it must be nearer.
_ORDINARY_LENGTH, _ORDINARY_IN_BACKWARD = 2.0**30, 2.0**14
# Beyond this width torch's sum can be 9 eps off, and a cosine distance near 2 would double that.
_WIDEST_PLAIN_SUM = 128
# Just above π/2 in every dtype. Beyond 360, a latitude is padding.
_POLE = 1.58


def directions(points: Tensor, weights: Tensor | None) -> Tensor:
    points, weights = points.contiguous(), None if weights is None else weights.to(points.dtype)
    if modes.is_readable(points):
        lengths = _squared_lengths(points, weights).sqrt()
        limit = _ORDINARY_IN_BACKWARD if lengths.requires_grad else _ORDINARY_LENGTH
        if modes.is_nowhere(lengths != lengths.detach().clamp(1 / limit, limit)):
            return points / lengths
    # Scaling by a power of two changes no bit of an ordinary row.
    points, finite = finite_part(points)
    scaled = points / exact_unit(points)
    squared = _squared_lengths(scaled, weights)
    has_length = squared > 0
    return nan_unless(finite & has_length, scaled / spread(torch.where(has_length, squared, 1).sqrt(), scaled))


def _squared_lengths(points: Tensor, weights: Tensor | None) -> Tensor:
    squares = points.square() if weights is None else points.square() * spread(weights, points)
    rough = summed(squares, keepdim=True)
    # A compiler's sum is longer still.
    if not modes.is_observed() and points.shape[-1] <= _WIDEST_PLAIN_SUM:
        return rough
    # Multiples of one ulp of the grid add up exactly, and the rest is too small for its rounding to show.
    grid = 2 * rough.detach()
    coarse = (squares.detach() + grid).sub_(grid)
    return corrected(rough, coarse.sum(-1, keepdim=True) - summed(coarse.sub_(squares.detach()), keepdim=True))


def _keeping_nan(prepare: Preparation) -> Preparation:
    """Prepares zeros in place of NaN and inf, and makes those rows NaN afterwards."""

    def prepared(points: Tensor, weights: Tensor | None) -> Tensor:
        if modes.is_readable(points) and math.isfinite(points.detach().sum()):
            return prepare(points, weights)
        points, finite = finite_part(points)
        return nan_unless(finite, prepare(points, weights))

    return prepared


@_keeping_nan
@onnx.translated
def centred_directions(points: Tensor, weights: Tensor | None) -> Tensor:
    wide = widen(points).contiguous()
    shares = 1 / wide.shape[-1] if weights is None else spread(weights / summed(weights, keepdim=True), wide)
    centred = wide - spread(summed(wide * shares, keepdim=True), wide)
    # What rounding left of the mean. In a constant row that is everything, and no direction remains.
    rest = summed(centred * shares, keepdim=True)
    centred = centred - spread(rest, centred)
    deviation = (centred.detach().abs() * shares).sum(-1, keepdim=True)
    varies = deviation > 64 * torch.finfo(wide.dtype).eps * rest.abs()
    return directions(centred * varies, weights).to(points.dtype)


def distributions(points: Tensor, weights: Tensor | None) -> Tensor:
    """Rows that sum to 1. One with a negative coordinate or no mass becomes -1, which is infinitely far."""
    return torch.where((points < 0).any(-1, keepdim=True), -1, _shares(points, weights))


@_keeping_nan
def _shares(points: Tensor, weights: Tensor | None) -> Tensor:
    wide = widen(points).contiguous()
    # At 0 there is no derivative.
    wide = torch.where(wide <= 0, 0, wide)
    # The sum of finite values may overflow.
    scaled = wide / exact_unit(wide)
    mass = summed(scaled, keepdim=True)
    return torch.where(mass == 0, -1, scaled / spread(torch.where(mass == 0, 1, mass), scaled)).to(points.dtype)


@_keeping_nan
def on_the_sphere(points: Tensor, weights: Tensor | None) -> Tensor:
    """Stays in float64, where the rounding of the coordinates is far below that of a float32 angle."""
    latitude, longitude = widen(points).unbind(-1)
    if modes.is_readable(latitude) and ((size := latitude.detach().abs()) > _POLE).logical_and_(size <= 360).any():
        warn("a latitude exceeds π/2, but haversine takes radians; convert degrees with torch.deg2rad")
    radius = latitude.cos()
    return torch.stack([radius * longitude.cos(), radius * longitude.sin(), latitude.sin()], -1)


def truth_values(points: Tensor, weights: Tensor | None) -> Tensor:
    truth = points.bool().to(points.dtype)
    # The sign is 0 where it is taken, and keeps the result in the autograd graph.
    return torch.where(points.bool(), truth, points.sign()) if points.requires_grad else truth
