"""The terms of kernels, as in _pairs/terms.py. Each is a jit function and a line in `TERMS`.

A term writes itself as factor * exp(exponent), from which its value, logarithm and derivatives all follow.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from pairkit._backends.triton.code import Code, Jit
from pairkit._backends.triton.numerics import INF, at_most, largest_finite, log1p, root
from pairkit._pairs import terms


class TermCode(Code):
    """Its functions get it as T. Coefficients run from the highest power down."""

    # (u, shape, T, S) -> the exponent; then the term and its derivatives in u and its shape, each over exp(exponent).
    parts: Jit
    # Whether it reads its shape, which then has a gradient.
    has_shape: bool = False
    # If not, the exponent is taken as 0, and the next four fields are not read.
    decays: bool = False
    # (u, exponent, exp(exponent), T) -> k - k(0) from `series`, which holds while the exponent is above -reach.
    near: Jit = None
    series: tuple[float, ...] = ()
    reach: float = 0.0
    # Whether the factor keeps the term normal well after exp(exponent) has underflowed.
    has_large_factor: bool = False
    # For `parts` alone: an order or a degree, and polynomials for the factor and for a derivative.
    order: int = 0
    factor: tuple[float, ...] = ()
    slope: tuple[float, ...] = ()


def _trimmed(series: list[float], reach: float, eps: float) -> tuple[float, ...]:
    last = max(k for k, coefficient in enumerate(series) if coefficient * reach**k > series[0] * eps / 16)
    return tuple(series[last::-1])


@triton.jit
def _horner(x: tl.tensor, COEFFICIENTS: tl.constexpr) -> tl.tensor:
    """Triton 3.6 takes a term's coefficients only by way of a `tl.constexpr` variable."""
    value = tl.full(x.shape, COEFFICIENTS[0], x.dtype)
    for index in tl.static_range(1, len(COEFFICIENTS)):
        value = tl.fma(value, x, tl.full(x.shape, COEFFICIENTS[index], x.dtype))
    return value


@triton.jit
def _expm1(u: tl.tensor, exponent: tl.tensor, decay: tl.tensor, T: tl.constexpr) -> tl.tensor:
    SERIES: tl.constexpr = T.series
    return exponent * _horner(exponent, SERIES)


def _pure_decay(parts: Jit, eps: float, **facts: Any) -> TermCode:
    """A decaying term whose factor is 1."""
    series = _trimmed([1 / math.factorial(k) for k in range(1, 20)], 0.5, eps)
    return TermCode(parts, decays=True, near=_expm1, series=series, reach=0.5, **facts)


@triton.jit
def _exponential(u: tl.tensor, shape: tl.tensor, T: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    zero = tl.full(u.shape, 0, u.dtype)
    return -u, zero + 1, zero - 1, zero


@triton.jit
def _constant(u: tl.tensor, shape: tl.tensor, T: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    zero = tl.full(u.shape, 0, u.dtype)
    return zero, zero + 1, zero, zero


@triton.jit
def _rational(u: tl.tensor, alpha: tl.tensor, T: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    t = at_most(u / alpha, largest_finite(u.dtype))
    log, inverse = log1p(t), 1 / (1 + t)
    # t / (1 + t) - log(1 + t) cancels for small t. With z = t / (2 + t), the logarithm is 2 atanh(z).
    z = t / (2 + t)
    TAIL: tl.constexpr = T.slope
    tail = _horner(z * z, TAIL)
    near = -2 * z * z * (1 / (1 + z) + z * tail)
    return (
        tl.where(u < INF, -alpha * log, -u),
        tl.full(u.shape, 1, u.dtype),
        -inverse,
        tl.where(t < 0.25, near, t * inverse - log),
    )


def _rational_code(term: terms.RationalQuadratic, eps: float) -> TermCode:
    # (atanh(z) - z) / z³, in z².
    tail = _trimmed([1 / k for k in range(3, 30, 2)], 1 / 81, eps)
    return _pure_decay(_rational, eps, has_shape=True, slope=tail)


@triton.jit
def _rough_matern(u: tl.tensor, shape: tl.tensor, T: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    zero = tl.full(u.shape, 0, u.dtype)
    exponent = -root(u)
    return exponent, zero + 1, tl.where(u == 0, 0.0, 0.5 / exponent), zero


@triton.jit
def _far_matern(a: tl.tensor, T: tl.constexpr) -> tl.tuple:
    """For logarithms. The polynomials are divided by a power of `unit`, which moves into the exponent."""
    unit = at_most(tl.where(a > 64, a * (1 / 64), 1.0), largest_finite(a.dtype))
    scaled, shrink = at_most(a, 64.0), tl.where(a > 64, 1 / unit, 1.0)
    factor = tl.full(a.shape, T.factor[0], a.dtype)
    slope = tl.full(a.shape, 0, a.dtype)
    weight = tl.full(a.shape, 1, a.dtype)
    for index in tl.static_range(len(T.slope)):
        weight *= shrink
        factor = factor * scaled + weight * T.factor[index + 1]
        slope = slope * scaled + weight * T.slope[index]
    return T.order * tl.log(unit) - a, factor, slope


@triton.jit
def _matern(u: tl.tensor, shape: tl.tensor, T: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    if S.form == "log":
        exponent, factor, slope = _far_matern(root(u), T)
    else:
        # Here even exp(-a / 2) is 0; beyond, the polynomial could overflow and make that NaN.
        a = at_most(root(u), 800.0 if u.dtype == tl.float32 else 1600.0)
        FACTOR: tl.constexpr = T.factor
        SLOPE: tl.constexpr = T.slope
        exponent, factor, slope = -a, _horner(a, FACTOR), _horner(a, SLOPE)
    return exponent, factor, slope, tl.full(u.shape, 0, u.dtype)


@triton.jit
def _near_matern(u: tl.tensor, exponent: tl.tensor, decay: tl.tensor, T: tl.constexpr) -> tl.tensor:
    SERIES: tl.constexpr = T.series
    return -u * decay * _horner(-exponent, SERIES)


def _matern_code(term: terms.Matern, eps: float) -> TermCode | None:
    order = term.order
    if order == 0:
        return _pure_decay(_rough_matern, eps)
    if not 0 < order <= terms.HIGHEST_MATERN_ORDER:
        return None
    factor, excess, reach = terms.matern_series(order)
    slope = [-factor[k] * k / (2 * (2 * order - k)) for k in range(1, order + 1)]
    return TermCode(
        _matern,
        decays=True,
        near=_near_matern,
        series=_trimmed(excess, reach, eps),
        reach=reach,
        has_large_factor=order > 4,
        order=order,
        factor=tuple(factor[::-1]),
        slope=tuple(slope[::-1]),
    )


@triton.jit
def _negated(u: tl.tensor, shape: tl.tensor, T: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    zero = tl.full(u.shape, 0, u.dtype)
    return zero, -u, zero - 1, zero


@triton.jit
def _integer_power(base: tl.tensor, DEGREE: tl.constexpr) -> tl.tensor:
    value = tl.full(base.shape, 1, base.dtype)
    for bit in tl.static_range(31):
        if DEGREE >> bit > 0:
            if (DEGREE >> bit) % 2 == 1:
                value *= base
            base *= base
    return value


@triton.jit
def _power(u: tl.tensor, shape: tl.tensor, T: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    lower = _integer_power(u + shape, T.order - 1)
    return tl.full(u.shape, 0, u.dtype), lower * (u + shape), lower * T.order, lower * T.order


def _power_code(term: terms.Power, eps: float) -> TermCode | None:
    return TermCode(_power, has_shape=True, order=term.degree) if 0 < term.degree <= 2**31 else None


# Each takes the record and the eps of the computing type. It returns None for settings that it has no code for.
TERMS: dict[type[terms.Term], Callable[[Any, float], TermCode | None]] = {
    terms.Exponential: lambda term, eps: _pure_decay(_exponential, eps),
    terms.Constant: lambda term, eps: _pure_decay(_constant, eps),
    terms.RationalQuadratic: _rational_code,
    terms.Matern: _matern_code,
    terms.Negated: lambda term, eps: TermCode(_negated),
    terms.Power: _power_code,
}


@functools.cache
def term_code(term: terms.Term, eps: float) -> TermCode | None:
    """Of a term whose class is in `TERMS`."""
    return TERMS[type(term)](term, eps)
