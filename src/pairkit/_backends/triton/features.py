"""Passes over the features of a block of pairs, from which measures are made.

They take blocks of pointers to points, so the same code serves a tile of all pairs and a list of pairs.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from pairkit._backends.triton.numerics import INF, any_outside, rank, rounding_error


class Pairs(NamedTuple):
    """Pointers to the first features, which broadcast to the block of pairs, and the int64 steps between features."""

    own: Any
    partners: Any
    weights: Any
    own_step: Any
    partner_step: Any
    weight_step: Any
    d: Any
    parameter: Any  # the measure's, in float64
    shift: Any  # float64
    held: Any  # the own points' features, if they stay in registers


@triton.jit
def swapped(pairs: Pairs) -> Pairs:
    """With the partners as the own points."""
    own, partners, weights, own_step, partner_step, weight_step, d, parameter, shift, _held = pairs
    return Pairs(partners, own, weights, partner_step, own_step, weight_step, d, parameter, -shift, ())


@triton.jit
def hold(pointers: tl.tensor, step: tl.tensor, S: tl.constexpr) -> tl.tuple:
    HELD: tl.constexpr = S.held
    features = ()
    for k in tl.static_range(HELD):
        features += (tl.load(pointers + k * step).to(S.dtype),)  # type: ignore[assignment]
    return features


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
        own = pairs.held[k] if S.held > 0 else tl.load(pairs.own + k * pairs.own_step).to(S.dtype)
        partner = tl.load(pairs.partners + k * pairs.partner_step).to(S.dtype)
        if S.weighted:
            weight = tl.load(pairs.weights + k * pairs.weight_step).to(S.dtype)
    difference = own - partner if S.measure.subtracts else own
    if S.shifted:
        # Both rounding errors matter where the shift cancels the rest.
        high = pairs.shift.to(S.dtype)
        low = rounding_error(own, -partner) + (pairs.shift - high).to(S.dtype)
        difference = tl.where(k < pairs.d, (difference + high) + low, 0.0)
    return own, partner, difference, weight


@triton.jit
def stop_of(pairs: Pairs, S: tl.constexpr) -> tl.tensor:
    """The measure reads the features from `S.start` to here."""
    return tl.full([], S.stop, tl.int32) if S.stop > 0 else pairs.d


@triton.jit
def _zeros(pairs: Pairs, S: tl.constexpr) -> tl.tensor:
    """One for each pair, or for each of its lanes."""
    if S.lanes > 1:
        return tl.full([S.rows, S.columns], 0, S.dtype)
    else:
        return tl.full(tl.broadcast(pairs.own.to(tl.int64), pairs.partners.to(tl.int64))[0].shape, 0, S.dtype)


@triton.jit
def _fold(
    total: tl.tensor,
    pairs: Pairs,
    begin: tl.tensor,
    end: tl.tensor,
    unit: tl.tensor,
    ADD: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    if S.held > 0:
        START: tl.constexpr = S.start
        STOP: tl.constexpr = S.held_stop
        for k in tl.static_range(START, STOP):
            total = ADD(total, pairs, k, unit, S)
    else:
        for k in tl.range(begin, end, S.lanes, loop_unroll_factor=S.unroll):
            total = ADD(total, pairs, k, unit, S)
    return total


@triton.jit
def sweep(pairs: Pairs, unit: tl.tensor, ADD: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """A sum over the features. `ADD(total, pairs, k, unit, S)` returns the total with feature k's term added."""
    total, stop = _zeros(pairs, S), stop_of(pairs, S)
    if S.block == 0:
        total = _fold(total, pairs, S.start, stop, unit, ADD, S)
    else:
        # Each block starts from what the total lost in taking in the last one.
        block = total
        for first in range(S.start, stop, S.block * S.lanes):
            block = _fold(block, pairs, first, tl.minimum(first + S.block * S.lanes, stop), unit, ADD, S)
            total, block = total + block, rounding_error(total, block)
    if S.lanes > 1:
        total = tl.sum(total, 1, keep_dims=True)
    return total


@triton.jit
def _keep_larger(largest: tl.tensor, pairs: Pairs, k: tl.tensor, unit: tl.tensor, S: tl.constexpr) -> tl.tensor:
    _own, _partner, difference, _weight = read(pairs, k, S)
    return tl.maximum(largest, tl.abs(difference), propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def largest_difference(pairs: Pairs, S: tl.constexpr) -> tl.tensor:
    largest = _fold(_zeros(pairs, S), pairs, S.start, stop_of(pairs, S), 1, _keep_larger, S)
    if S.lanes > 1:
        largest = tl.max(rank(largest), 1, keep_dims=True).to(S.dtype, bitcast=True)
    return largest


@triton.jit
def _add_square(total: tl.tensor, pairs: Pairs, k: tl.tensor, unit: tl.tensor, S: tl.constexpr) -> tl.tensor:
    _own, _partner, difference, weight = read(pairs, k, S)
    return tl.fma(difference * weight if S.weighted else difference, difference, total)


@triton.jit
def _add_scaled_square(total: tl.tensor, pairs: Pairs, k: tl.tensor, unit: tl.tensor, S: tl.constexpr) -> tl.tensor:
    _own, _partner, difference, weight = read(pairs, k, S)
    scaled = tl.where(weight == 0, 0.0, difference * unit)
    return tl.fma(scaled * weight, scaled, total)


@triton.jit
def squares(pairs: Pairs, S: tl.constexpr) -> tl.tensor:
    return sweep(pairs, 1, _add_square, S)


@triton.jit
def _units(S: tl.constexpr) -> tl.tuple:
    up = tl.full([], 2.0**90 if S.dtype == tl.float32 else 2.0**600, S.dtype)
    return up, tl.full([], 2.0**-90 if S.dtype == tl.float32 else 2.0**-600, S.dtype)


@triton.jit
def times_unit(number: tl.tensor, unit: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """One float64 number times each unit of `scaled_squares`, with no float64 work for each pair."""
    up, down = _units(S)
    raised, lowered = (number * up).to(S.dtype), (number * down).to(S.dtype)
    return tl.where(unit > 1, raised, tl.where(unit < 1, lowered, number.to(S.dtype)))


@triton.jit
def scaled_squares(pairs: Pairs, S: tl.constexpr) -> tl.tuple:
    """The sum of the squares of difference * unit; that power of two, which is 1 unless the sum would leave its
    range; and its inverse."""
    RARE: tl.constexpr = S.rare
    up, down = _units(S)
    least = tl.full([], 2.0**-100 if S.dtype == tl.float32 else 2.0**-900, S.dtype)
    total = squares(pairs, S)
    unit = tl.full(total.shape, 1, S.dtype)
    inverse = unit
    if any_outside(total, least, tl.full([], INF, S.dtype)):
        unit = tl.where(total < least, up, tl.where(total == INF, down, 1.0))
        inverse = tl.where(unit > 1, down, tl.where(unit < 1, up, 1.0))
        total = tl.where(unit == 1, total, sweep(pairs, unit, _add_scaled_square, RARE))
    return total, unit, inverse
