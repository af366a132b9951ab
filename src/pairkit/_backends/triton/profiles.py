"""The terms of kernels, as in _formulas/terms.py.

Each writes itself as factor * exp(exponent), from which its value, logarithm and derivatives all follow.
"""

import functools
import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from pairkit._backends.triton.numerics import INF, at_most, largest_finite, log1p, root
from pairkit._formulas import terms
from pairkit._formulas.job import Operands


@dataclass(frozen=True)
class Term:
    """A term's compile-time description. Coefficients run from the highest power down."""

    name: str
    order: int = 0  # of a Matérn term, or a power's degree
    # A series for k - k(0), which holds while the exponent is above -reach.
    series: tuple[float, ...] = (0.0,)
    reach: float = 0.0
    # Matérn's polynomial, and that of its derivative in u. A rational term's slope is (atanh(z) - z) / z³, in z².
    factor: tuple[float, ...] = (0.0,)
    slope: tuple[float, ...] = (0.0,)


@functools.cache
def describe(kind: int, eps: float) -> Term:
    if kind < 0:
        return Term("power", -kind)
    if kind == terms.NEGATED:
        return Term("negated")
    if kind <= terms.MATERN:
        expm1 = _trimmed([1 / math.factorial(k) for k in range(1, 20)], 0.5, eps)
        if kind == terms.RATIONAL_QUADRATIC:
            return Term("rational", 0, expm1, 0.5, slope=_trimmed([1 / k for k in range(3, 30, 2)], 1 / 81, eps))
        return Term("exponential" if kind == terms.EXPONENTIAL else "rough", 0, expm1, 0.5)
    order = kind - terms.MATERN
    factor, excess, reach = terms.matern_series(order)
    slope = [-factor[k] * k / (2 * (2 * order - k)) for k in range(1, order + 1)]
    return Term("matern", order, _trimmed(excess, reach, eps), reach, tuple(factor[::-1]), tuple(slope[::-1]))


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
def _integer_power(base: tl.tensor, DEGREE: tl.constexpr) -> tl.tensor:
    value = tl.full(base.shape, 1, base.dtype)
    for bit in tl.static_range(31):
        if DEGREE >> bit > 0:
            if (DEGREE >> bit) % 2 == 1:
                value *= base
            base *= base
    return value


@triton.jit
def _rational(u: tl.tensor, alpha: tl.tensor, T: tl.constexpr) -> tl.tuple:
    t = at_most(u / alpha, largest_finite(u.dtype))
    log, inverse = log1p(t), 1 / (1 + t)
    # t / (1 + t) - log(1 + t) cancels for small t. With z = t / (2 + t), the logarithm is 2 atanh(z).
    z = t / (2 + t)
    TAIL: tl.constexpr = T.slope
    tail = _horner(z * z, TAIL)
    near = -2 * z * z * (1 / (1 + z) + z * tail)
    return tl.where(u < INF, -alpha * log, -u), -inverse, tl.where(t < 0.25, near, t * inverse - log)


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
def _parts(u: tl.tensor, shape: tl.tensor, INDEX: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    """The exponent; then the term and its derivatives in u and in its shape, each over exp(exponent)."""
    T: tl.constexpr = S.terms[INDEX]
    zero = tl.full(u.shape, 0, u.dtype)
    exponent, factor, slope, shape_slope = zero, zero + 1, zero - 1, zero
    if T.name == "exponential":
        exponent = -u
    elif T.name == "rational":
        exponent, slope, shape_slope = _rational(u, shape, T)
    elif T.name == "negated":
        factor = -u
    elif T.name == "power":
        lower = _integer_power(u + shape, T.order - 1)
        factor, slope, shape_slope = lower * (u + shape), lower * T.order, lower * T.order
    elif T.name == "rough":
        exponent = -root(u)
        slope = tl.where(u == 0, 0.0, 0.5 / exponent)
    elif S.form == "log":
        exponent, factor, slope = _far_matern(root(u), T)
    else:
        # Here exp(-a) is 0 already; beyond, the polynomial could overflow and make that NaN.
        a = at_most(root(u), 800.0)
        FACTOR: tl.constexpr = T.factor
        SLOPE: tl.constexpr = T.slope
        exponent, factor, slope = -a, _horner(a, FACTOR), _horner(a, SLOPE)
    return exponent, factor, slope, shape_slope


@triton.jit
def term(measured: tl.tensor, params: tl.tuple, peak: tl.tensor, INDEX: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    """A term's scale and rate; then, without that scale, its value and its derivatives in u and its shape.

    In the "log" form, the last three are divided by exp(peak).
    """
    T: tl.constexpr = S.terms[INDEX]
    scale, rate, shape = _settings(params, INDEX, S)
    u = measured * rate
    exponent, value, slope, shape_slope = _parts(u, shape, INDEX, S)
    if T.reach > 0:
        if S.form == "log":
            decay = tl.exp(at_most(exponent + _offset(params, INDEX, S) - peak, 80.0))
        elif T.order > 4:
            # The polynomial keeps the term normal well after exp(-a) has underflowed.
            decay = tl.exp(0.5 * exponent)
            value, slope = value * decay, slope * decay
        else:
            decay = tl.exp(exponent)
        value, slope, shape_slope = value * decay, slope * decay, shape_slope * decay
        if S.form != "log":
            value = at_most(value, 1.0)
        if S.form == "centred":
            SERIES: tl.constexpr = T.series
            if T.name == "matern":
                near = -u * (decay * decay if T.order > 4 else decay) * _horner(-exponent, SERIES)
            else:
                near = exponent * _horner(exponent, SERIES)
            value = tl.where(-exponent < T.reach, near, value - 1)
    return scale, rate, value, slope, shape_slope


@triton.jit
def _settings(params: tl.tuple, INDEX: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    """`params` is a pointer to this entry's table, and its two strides."""
    line = params[0] + INDEX * params[1]
    return tl.load(line).to(S.dtype), tl.load(line + params[2]).to(S.dtype), tl.load(line + 2 * params[2]).to(S.dtype)


@triton.jit
def _offset(params: tl.tuple, INDEX: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    return tl.load(params[0] + INDEX * params[1] + 3 * params[2]).to(S.dtype)


def with_offsets(operands: Operands) -> Operands:
    """For the "log" form, params get a fourth column: the logarithm of a scale that float32 could not hold."""
    scales, others = operands[3].split([1, 2], -1)
    logs = scales.log()
    extreme = (logs.abs() > 20) & (scales > 0)
    params = torch.cat([torch.where(extreme, 1, scales), others, torch.where(extreme, logs, 0)], -1)
    return (*operands[:3], params, *operands[4:])


@triton.jit
def scaled_sum(measured: tl.tensor, params: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """(total, peak): the kernel is total * exp(peak). The peak is 0 except in the "log" form."""
    total = tl.full(measured.shape, 0, S.dtype)
    peak = total
    if S.form == "log":
        peak -= largest_finite(S.dtype)
        for index in tl.static_range(len(S.terms)):
            scale, rate, shape = _settings(params, index, S)
            exponent = _parts(measured * rate, shape, index, S)[0] + _offset(params, index, S)
            peak = tl.where(scale == 0, peak, tl.where(exponent > peak, exponent, peak))
    for index in tl.static_range(len(S.terms)):
        scale, _, value, _, _ = term(measured, params, peak, index, S)
        total += scale * value
    return total, peak


@triton.jit
def profile(measured: tl.tensor, params: tl.tuple, S: tl.constexpr) -> tl.tensor:
    total, peak = scaled_sum(measured, params, S)
    return peak + tl.log(total) if S.form == "log" else total
