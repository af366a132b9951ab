"""How two points combine, as in _pairs/measures.py. Each measure is two jit functions and a line in `MEASURES`."""

from collections.abc import Callable
from dataclasses import field
from typing import Any

import triton
import triton.language as tl

from pairkit._backends.triton.code import Code, Jit
from pairkit._backends.triton.features import (
    Pairs,
    largest_difference,
    read,
    scaled_squares,
    squares,
    swapped,
    sweep,
    times_unit,
)
from pairkit._backends.triton.numerics import INF, at_most, count_bits, inverse_power, power, quotient, root, sign
from pairkit._pairs import measures
from pairkit._pairs.operation import Operation


class MeasureCode(Code):
    # (pairs, FOR_SLOPES, S) -> the values, and whatever `slopes` needs kept.
    evaluate: Jit
    # (pairs, k, pull, kept, S) -> each pair's share of the gradients of the own point's feature k, and of that
    # feature's weight. A pair whose pull is 0 adds 0, whatever its points hold. None if the points are integers.
    slopes: Jit
    # The record's field that the functions read as `pairs.parameter`, at run time.
    parameter: str | None = None
    # The record's field that they read as `S.constant`. Each of its values compiles anew.
    constant: str | None = None
    # A function of the sum of squares has these two, which let matrix products serve it.
    # (sum, S) -> the value, for a sum that is far from the ends of its range.
    of_squares: Jit = None
    # value -> its derivative in a point over that point's weighted difference; and the root of the sum, roughly.
    radial: Jit = None
    # Whether it is half that sum for unit vectors, with a bound on its absolute error.
    is_bounded: bool = False
    # Whether a feature takes so many instructions that its loop is not unrolled.
    costly: bool = False
    # Whether it can be negative. If not, the search for neighbors orders magnitudes, which takes fewer instructions.
    signed: bool = False
    # Whether nearer points have larger values. The search declines it.
    is_similarity: bool = False
    # If not, the difference that `read` gives is the own point's from the origin.
    subtracts: bool = True
    # Whether it runs on tiles, as well as pair by pair.
    tiled: bool = True
    takes_weights: bool = True
    # Whether a factor of a product may read it. Such a measure has no parameter or constant.
    suits_factors: bool = False
    # Of the record: whether float32 points are computed in float64.
    needs_float64: Callable[[Any], bool] = field(default=lambda measure: False, repr=False)


@triton.jit
def _shares(pull: tl.tensor, pulled: tl.tensor, weight: tl.tensor, lever: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """What `slopes` returns, from the pull times the unweighted derivative in the feature.

    The lever is the feature's term over that term's derivative: t / p, for a term of degree p in t.
    """
    share = tl.where(pull == 0, 0.0, pulled)
    return share * weight if S.weighted else share, tl.where(pull == 0, 0.0, share * lever)


@triton.jit
def _euclidean(pairs: Pairs, FOR_SLOPES: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    total, unit, inverse = scaled_squares(pairs, S)
    length = root(total)
    return length * inverse, (tl.where(length == 0, 0.0, quotient(tl.full([], 1, S.dtype), length)), unit)


@triton.jit
def _euclidean_slopes(pairs: Pairs, k: tl.tensor, pull: tl.tensor, kept: tl.tuple, S: tl.constexpr) -> tl.tuple:
    outer, unit = kept
    _own, _partner, difference, weight = read(pairs, k, S)
    lever = difference * 0.5
    # The outer factor is one over a distance: times the pull, it could leave the range.
    return _shares(pull, pull * (difference * unit * outer), weight, lever, S)


@triton.jit
def _root_of_squares(total: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return root(total)


@triton.jit
def _euclidean_radial(value: tl.tensor) -> tl.tuple:
    return tl.where(value == 0, 0.0, 1 / value), value


@triton.jit
def _squared_euclidean(pairs: Pairs, FOR_SLOPES: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    total, _, inverse = scaled_squares(pairs, S)
    return total * inverse * inverse, tl.full([], 2, S.dtype)


@triton.jit
def _squared(pairs: Pairs, FOR_SLOPES: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    return squares(pairs, S), tl.full([], 2, S.dtype)


@triton.jit
def _squares_themselves(total: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return total


@triton.jit
def _squared_radial(value: tl.tensor) -> tl.tuple:
    return tl.full([], 2, value.dtype), tl.sqrt(value)


@triton.jit
def _cosine_of_squares(total: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return tl.where(total * 0.5 < S.constant, 0.0, at_most(total * 0.5, 2.0))


@triton.jit
def _cosine(pairs: Pairs, FOR_SLOPES: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    return _cosine_of_squares(squares(pairs, S), S), tl.full([], 1, S.dtype)


@triton.jit
def _cosine_radial(value: tl.tensor) -> tl.tuple:
    return tl.full([], 1, value.dtype), tl.sqrt(2 * value)


@triton.jit
def _square_slopes(pairs: Pairs, k: tl.tensor, pull: tl.tensor, kept: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """For `kept` times half the sum of squares."""
    _own, _partner, difference, weight = read(pairs, k, S)
    lever = difference * 0.5
    return _shares(pull, (pull * kept) * difference, weight, lever, S)


@triton.jit
def _add_size(total: tl.tensor, pairs: Pairs, k: tl.tensor, unit: tl.tensor, S: tl.constexpr) -> tl.tensor:
    _own, _partner, difference, weight = read(pairs, k, S)
    return total + (tl.abs(difference) * weight if S.weighted else tl.abs(difference))


@triton.jit
def _cityblock(pairs: Pairs, FOR_SLOPES: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    return sweep(pairs, 1, _add_size, S), 0


@triton.jit
def _cityblock_slopes(pairs: Pairs, k: tl.tensor, pull: tl.tensor, kept: tl.tensor, S: tl.constexpr) -> tl.tuple:
    _own, _partner, difference, weight = read(pairs, k, S)
    return _shares(pull, pull * sign(difference), weight, difference, S)


@triton.jit
def _add_tie(total: tl.tensor, pairs: Pairs, k: tl.tensor, unit: tl.tensor, S: tl.constexpr) -> tl.tensor:
    _own, _partner, difference, _weight = read(pairs, k, S)
    return total + (tl.abs(difference) == unit).to(S.dtype)


@triton.jit
def _chebyshev(pairs: Pairs, FOR_SLOPES: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    largest = largest_difference(pairs, S)
    share = tl.full([], 1, S.dtype)
    if FOR_SLOPES:
        share = 1 / sweep(pairs, largest, _add_tie, S)
    return largest, (share, largest)


@triton.jit
def _chebyshev_slopes(pairs: Pairs, k: tl.tensor, pull: tl.tensor, kept: tl.tuple, S: tl.constexpr) -> tl.tuple:
    share, largest = kept
    _own, _partner, difference, weight = read(pairs, k, S)
    slope = tl.where(tl.abs(difference) == largest, sign(difference), 0.0)
    return _shares(pull, (pull * share) * slope, weight, 0.0, S)


@triton.jit
def _exponent(p: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Any larger one gives the same powers, and could be infinite in float32."""
    return at_most(p, 1e30).to(S.dtype)


@triton.jit
def _add_power(total: tl.tensor, pairs: Pairs, k: tl.tensor, unit: tl.tensor, S: tl.constexpr) -> tl.tensor:
    _own, _partner, difference, weight = read(pairs, k, S)
    return total + power(quotient(tl.abs(difference), unit), _exponent(pairs.parameter, S)) * weight


@triton.jit
def _minkowski(pairs: Pairs, FOR_SLOPES: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    p, largest = pairs.parameter, largest_difference(pairs, S)
    # The compiler would make `< 1` a comparison in float64, inside the loop.
    unit = tl.where(tl.floor(_exponent(p, S)) == 0, 1.0, tl.where((largest > 0) & (largest < INF), largest, 1.0))
    total = sweep(pairs, unit, _add_power, S)
    length = inverse_power(total, p)
    return unit * length, (tl.where(total == 0, 0.0, length / total), unit)


@triton.jit
def _minkowski_slopes(pairs: Pairs, k: tl.tensor, pull: tl.tensor, kept: tl.tuple, S: tl.constexpr) -> tl.tuple:
    outer, unit = kept
    _own, _partner, difference, weight = read(pairs, k, S)
    slope = sign(difference) * power(quotient(tl.abs(difference), unit), _exponent(pairs.parameter - 1, S))
    lever = difference / _exponent(pairs.parameter, S)
    return _shares(pull, (pull * outer) * slope, weight, lever, S)


@triton.jit
def _add_differing(total: tl.tensor, pairs: Pairs, k: tl.tensor, unit: tl.tensor, S: tl.constexpr) -> tl.tensor:
    own, partner, difference, weight = read(pairs, k, S)
    return total + (difference != 0 if S.shifted else own != partner).to(S.dtype) * weight


@triton.jit
def _differing(pairs: Pairs, FOR_SLOPES: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    return sweep(pairs, 1, _add_differing, S), 0


@triton.jit
def _differing_slopes(pairs: Pairs, k: tl.tensor, pull: tl.tensor, kept: tl.tensor, S: tl.constexpr) -> tl.tuple:
    own, partner, _difference, _weight = read(pairs, k, S)
    differs = (own != partner).to(S.dtype)
    of_weight = tl.where(pull == 0, 0.0, pull * differs)
    return tl.full(of_weight.shape, 0, S.dtype), of_weight


@triton.jit
def _add_bits(total: tl.tensor, pairs: Pairs, k: tl.tensor, unit: tl.tensor, S: tl.constexpr) -> tl.tensor:
    own, partner, _difference, _weight = read(pairs, k, S)
    return total + count_bits(own.to(tl.uint32) ^ partner.to(tl.uint32)).to(S.dtype)


@triton.jit
def _bit_hamming(pairs: Pairs, FOR_SLOPES: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    return sweep(pairs, 1, _add_bits, S), 0


@triton.jit
def _add_product(total: tl.tensor, pairs: Pairs, k: tl.tensor, unit: tl.tensor, S: tl.constexpr) -> tl.tensor:
    own, partner, _difference, weight = read(pairs, k, S)
    return total + (own * partner * weight if S.weighted else own * partner)


@triton.jit
def _dot(pairs: Pairs, FOR_SLOPES: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    return sweep(pairs, 1, _add_product, S), 0


@triton.jit
def _dot_slopes(pairs: Pairs, k: tl.tensor, pull: tl.tensor, kept: tl.tensor, S: tl.constexpr) -> tl.tuple:
    own, partner, _difference, weight = read(pairs, k, S)
    return _shares(pull, pull * partner, weight, own, S)


@triton.jit
def _negative_dot(pairs: Pairs, FOR_SLOPES: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    # Unlike a negation, this gives no -0.
    return 0.0 - _dot(pairs, FOR_SLOPES, S)[0], 0


@triton.jit
def _negative_dot_slopes(pairs: Pairs, k: tl.tensor, pull: tl.tensor, kept: tl.tensor, S: tl.constexpr) -> tl.tuple:
    return _dot_slopes(pairs, k, -pull, kept, S)


@triton.jit
def _floored_length(pairs: Pairs, S: tl.constexpr) -> tl.tuple:
    """The length of the own point times `unit`; that unit; and whether the floor took the length's place."""
    total, unit, _ = scaled_squares(pairs, S)
    length, floor = root(total), times_unit(pairs.parameter, unit, S)
    return tl.where(length <= floor, floor, length), unit, length <= floor


@triton.jit
def _add_scaled_product(total: tl.tensor, pairs: Pairs, k: tl.tensor, unit: tl.tuple, S: tl.constexpr) -> tl.tensor:
    own_unit, partner_unit = unit
    own, partner, _difference, _weight = read(pairs, k, S)
    return total + (own * own_unit) * (partner * partner_unit)


@triton.jit
def _similarity(pairs: Pairs, FOR_SLOPES: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    own_length, own_unit, floored = _floored_length(pairs, S)
    partner_length, partner_unit, _ = _floored_length(swapped(pairs), S)
    cosine = sweep(pairs, (own_unit, partner_unit), _add_scaled_product, S) / own_length / partner_length
    clamped = tl.where(cosine > 1, 1.0, tl.where(cosine < -1, -1.0, cosine))
    return clamped, (cosine, own_length, own_unit, floored, partner_length, partner_unit)


@triton.jit
def _similarity_slopes(pairs: Pairs, k: tl.tensor, pull: tl.tensor, kept: tl.tuple, S: tl.constexpr) -> tl.tuple:
    cosine, own_length, own_unit, floored, partner_length, partner_unit = kept
    own, partner, _difference, _weight = read(pairs, k, S)
    turn = partner * partner_unit / partner_length - tl.where(floored, 0.0, cosine * (own * own_unit / own_length))
    # With half of the unit on each side of the pull, no product leaves the range early.
    half = root(own_unit)
    return tl.where(pull == 0, 0.0, turn * (half / own_length) * pull * half), 0


MEASURES: dict[type[measures.Measure], MeasureCode] = {
    measures.Euclidean: MeasureCode(
        _euclidean, _euclidean_slopes, of_squares=_root_of_squares, radial=_euclidean_radial, suits_factors=True
    ),
    measures.SquaredEuclidean: MeasureCode(
        _squared_euclidean, _square_slopes, of_squares=_squares_themselves, radial=_squared_radial
    ),
    measures.Squared: MeasureCode(
        _squared, _square_slopes, of_squares=_squares_themselves, radial=_squared_radial, suits_factors=True
    ),
    measures.Cosine: MeasureCode(
        _cosine, _square_slopes, constant="floor", of_squares=_cosine_of_squares, radial=_cosine_radial, is_bounded=True
    ),
    measures.Cityblock: MeasureCode(_cityblock, _cityblock_slopes, suits_factors=True),
    measures.Chebyshev: MeasureCode(_chebyshev, _chebyshev_slopes),
    # Below p = 1 the differences cannot be rescaled, and the powers of extreme ones lose digits.
    measures.Minkowski: MeasureCode(
        _minkowski, _minkowski_slopes, parameter="p", costly=True, needs_float64=lambda measure: measure.p < 1
    ),
    measures.Differing: MeasureCode(_differing, _differing_slopes),
    measures.BitHamming: MeasureCode(_bit_hamming, None, takes_weights=False),
    measures.Dot: MeasureCode(_dot, _dot_slopes, signed=True, is_similarity=True, suits_factors=True),
    measures.NegativeDot: MeasureCode(_negative_dot, _negative_dot_slopes, signed=True, takes_weights=False),
    measures.Similarity: MeasureCode(
        _similarity,
        _similarity_slopes,
        parameter="floor",
        signed=True,
        is_similarity=True,
        subtracts=False,
        tiled=False,
        takes_weights=False,
    ),
    # Its factors' measures have the functions.
    measures.Factors: MeasureCode(None, None),
}


def _has_factors(operation: Operation) -> bool:
    """Whether each has code, and they share out all the features and all the terms."""
    factors, profile = operation.measure.parts(), operation.profile
    codes = [MEASURES.get(type(factor.measure)) for factor in factors]
    return (
        profile is not None
        and all(code is not None and code.suits_factors for code in codes)
        and all(factor.width > 0 and factor.terms > 0 for factor in factors)
        and sum(factor.width for factor in factors) == operation.x1.width
        and sum(factor.terms for factor in factors) == len(profile.terms)
    )


def has_measure(operation: Operation) -> bool:
    code = MEASURES.get(type(operation.measure))
    if code is None or (code.evaluate is None and not _has_factors(operation)):
        return False
    return code.takes_weights or operation.measure.weights is None


def measure_code(operation: Operation) -> MeasureCode:
    return MEASURES[type(operation.measure)]


def measure_parameter(operation: Operation) -> float | None:
    field = measure_code(operation).parameter
    return float(getattr(operation.measure, field)) if field else None
