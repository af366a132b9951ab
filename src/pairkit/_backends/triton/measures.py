"""How two points combine, as in _formulas/measures.py: the tile function that every kernel shares.

It takes blocks of pointers to points, so the same code serves a tile of all pairs and a list of pairs.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from pairkit._backends.triton.expansion import expand
from pairkit._backends.triton.numerics import (
    INF,
    anywhere,
    at_most,
    power,
    quotient,
    rank,
    root,
    rounding_error,
    sign,
)

MEASURES = (
    "euclidean",
    "sqeuclidean",
    "squared",
    "cityblock",
    "chebyshev",
    "minkowski",
    "differing",
    "cosine",
    "dot",
    "similarity",
)


class Pairs(NamedTuple):
    """Pointers to the first features, which broadcast to the block of pairs, and the int64 steps between features."""

    own: Any
    partners: Any
    weights: Any
    own_step: Any
    partner_step: Any
    weight_step: Any
    d: Any
    p: Any  # float64
    shift: Any  # float64


@triton.jit
def read(pairs: Pairs, k: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """Feature k, or one for each lane from k on: of both points, their difference, and its weight.

    Past the last feature, the first three are 0.
    """
    weight = tl.full([], 1, S.dtype)
    if S.lanes > 1:
        k += tl.arange(0, S.lanes)[None, :]
        own = tl.load(pairs.own + k * pairs.own_step, k < pairs.d, 0.0).to(S.dtype)
        partner = tl.load(pairs.partners + k * pairs.partner_step, k < pairs.d, 0.0).to(S.dtype)
        if S.weighted:
            weight = tl.load(pairs.weights + k * pairs.weight_step, k < pairs.d, 0.0).to(S.dtype)
    else:
        own = tl.load(pairs.own + k * pairs.own_step).to(S.dtype)
        partner = tl.load(pairs.partners + k * pairs.partner_step).to(S.dtype)
        if S.weighted:
            weight = tl.load(pairs.weights + k * pairs.weight_step).to(S.dtype)
    # For a similarity, the only lengths needed are those of the points themselves.
    difference = own if S.measure == "similarity" else own - partner
    if S.shifted:
        # Both rounding errors matter where the shift cancels the rest.
        high = pairs.shift.to(S.dtype)
        low = rounding_error(own, -partner) + (pairs.shift - high).to(S.dtype)
        difference = tl.where(k < pairs.d, (difference + high) + low, 0.0)
    return own, partner, difference, weight


@triton.jit
def _add_feature(
    total: tl.tensor, pairs: Pairs, k: tl.tensor, unit: tl.tensor, CORE: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    own, partner, difference, weight = read(pairs, k, S)
    if CORE == "square":
        total = tl.fma(difference * weight if S.weighted else difference, difference, total)
    elif CORE == "scaled square":
        scaled = tl.where(weight == 0, 0.0, difference * unit)
        total = tl.fma(scaled * weight, scaled, total)
    elif CORE == "size":
        total += tl.abs(difference) * weight if S.weighted else tl.abs(difference)
    elif CORE == "largest":
        total = tl.maximum(total, tl.abs(difference), propagate_nan=tl.PropagateNan.ALL)
    elif CORE == "ties":
        total += (tl.abs(difference) == unit).to(S.dtype)
    elif CORE == "power":
        total += power(quotient(tl.abs(difference), unit), _exponent(pairs.p, S)) * weight
    elif CORE == "differs":
        total += (difference != 0 if S.shifted else own != partner).to(S.dtype) * weight
    elif CORE == "scaled product":
        total += (own * unit[0]) * (partner * unit[1]) * weight
    else:
        tl.static_assert(CORE == "product")
        total += own * partner * weight if S.weighted else own * partner
    return total


@triton.jit
def _exponent(p: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Any larger one gives the same powers, and could be infinite in float32."""
    return at_most(p, 1e30).to(S.dtype)


@triton.jit
def sweep(pairs: Pairs, unit: tl.tensor, CORE: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """One pass of a core over the features."""
    total = tl.full([S.rows, S.columns], 0, S.dtype)
    if S.block == 0 or CORE == "largest":
        for k in range(0, pairs.d, S.lanes):
            total = _add_feature(total, pairs, k, unit, CORE, S)
    else:
        # Each block starts from what the total lost in taking in the last one.
        block = total
        for first in range(0, pairs.d, S.block * S.lanes):
            for k in range(first, tl.minimum(first + S.block * S.lanes, pairs.d), S.lanes):
                block = _add_feature(block, pairs, k, unit, CORE, S)
            total, block = total + block, rounding_error(total, block)
    if S.lanes > 1:
        if CORE == "largest":
            total = tl.max(rank(total), 1, keep_dims=True).to(S.dtype, bitcast=True)
        else:
            total = tl.sum(total, 1, keep_dims=True)
    return total


@triton.jit
def _squares(pairs: Pairs, S: tl.constexpr) -> tl.tensor:
    if S.expands:
        total, trusted = expand(pairs, S)
        if anywhere(~trusted):
            total = tl.where(trusted, total, sweep(pairs, 1, "square", S))
    else:
        total = sweep(pairs, 1, "square", S)
    return total


@triton.jit
def scaled_squares(pairs: Pairs, S: tl.constexpr) -> tl.tuple:
    """The sum of the squares of difference * unit; that power of two, which is 1 unless the sum would leave its
    range; and its inverse."""
    up = tl.full([], 2.0**90 if S.dtype == tl.float32 else 2.0**600, S.dtype)
    down = tl.full([], 2.0**-90 if S.dtype == tl.float32 else 2.0**-600, S.dtype)
    total = _squares(pairs, S)
    small, large = total < tl.full([], 2.0**-100 if S.dtype == tl.float32 else 2.0**-900, S.dtype), total == INF
    unit = tl.where(small, up, tl.where(large, down, 1.0))
    if anywhere(small | large):
        total = tl.where(unit == 1, total, sweep(pairs, unit, "scaled square", S))
    return total, unit, tl.where(unit > 1, down, tl.where(unit < 1, up, 1.0))


@triton.jit
def measure(pairs: Pairs, FOR_SLOPES: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    """(value, outer, unit): the value's derivative in a feature of the own point is outer * weight * slope(unit)."""
    outer = tl.full([], 1, S.dtype)
    unit = outer
    if S.measure == "euclidean":
        total, unit, inverse = scaled_squares(pairs, S)
        length = root(total)
        value, outer = length * inverse, tl.where(length == 0, 0.0, quotient(outer, length))
    elif S.measure == "sqeuclidean":
        total, _, inverse = scaled_squares(pairs, S)
        value, outer = total * inverse * inverse, 2 * outer
    elif S.measure == "squared":
        value, outer = _squares(pairs, S), 2 * outer
    elif S.measure == "cosine":
        value = _squares(pairs, S) * 0.5
        value = tl.where(value < S.noise, 0.0, at_most(value, 2.0))
    elif S.measure == "cityblock":
        value = sweep(pairs, 1, "size", S)
    elif S.measure == "chebyshev":
        value = sweep(pairs, 1, "largest", S)
        if FOR_SLOPES:
            outer, unit = 1 / sweep(pairs, value, "ties", S), value
    elif S.measure == "minkowski":
        largest = sweep(pairs, 1, "largest", S)
        unit = tl.where(pairs.p < 1, 1.0, tl.where((largest > 0) & (largest < INF), largest, 1.0))
        total = sweep(pairs, unit, "power", S).to(tl.float64)
        length = power(total, 1 / pairs.p)
        value, outer = unit * length.to(S.dtype), tl.where(total == 0, 0.0, length / total).to(S.dtype)
    elif S.measure == "differing":
        value = sweep(pairs, 1, "differs", S)
    else:
        tl.static_assert(S.measure == "dot")
        value = sweep(pairs, 1, "product", S)
    return value, outer, unit


@triton.jit
def slopes(pairs: Pairs, k: tl.tensor, pull: tl.tensor, outer: tl.tensor, unit: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """Each pair's share of the gradients of the own point's feature k, and of that feature's weight.

    A term of degree p in t is t * (its derivative) / p. A pair whose pull is 0 adds 0, whatever its points hold.
    """
    own, partner, difference, weight = read(pairs, k, S)
    lever = difference * 0.5
    if S.measure == "euclidean":
        slope = difference * unit
    elif S.measure == "cityblock":
        slope, lever = sign(difference), difference
    elif S.measure == "chebyshev":
        slope, lever = tl.where(tl.abs(difference) == unit, sign(difference), 0.0), 0.0
    elif S.measure == "minkowski":
        slope = sign(difference) * power(quotient(tl.abs(difference), unit), _exponent(pairs.p - 1, S))
        lever = difference / _exponent(pairs.p, S)
    elif S.measure == "differing":
        slope, lever = (own != partner).to(S.dtype), 1.0
    elif S.measure == "dot":
        slope, lever = partner, own
    else:
        slope = difference
    # Euclidean's outer factor is one over a distance: times the pull, it could leave the range.
    share = tl.where(pull == 0, 0.0, pull * (slope * outer) if S.measure == "euclidean" else (pull * outer) * slope)
    if S.measure == "differing":
        return tl.full(share.shape, 0, S.dtype), share
    else:
        return share * weight if S.weighted else share, tl.where(pull == 0, 0.0, share * lever)
