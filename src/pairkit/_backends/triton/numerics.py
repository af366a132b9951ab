"""Arithmetic for the kernels.

In float32, a GPU's `/`, `sqrt` and `exp` are off by a few units in the last place, and its `minimum` and
`maximum` drop NaN.
"""

import triton
import triton.language as tl

INF = tl.constexpr(float("inf"))
EPS = tl.constexpr(2.0**-23)  # of float32


@triton.jit
def root(x: tl.tensor) -> tl.tensor:
    """For x >= 0. In float32 it is an estimate and a step of Newton's, which is exact for squares and has no branch."""
    if x.dtype == tl.float32:
        inverse = tl.rsqrt(x)
        estimate = x * inverse
        refined = tl.fma(tl.fma(-estimate, estimate, x), 0.5 * inverse, estimate)
        # 0 and inf are their own roots.
        return tl.where(refined == refined, refined, x)
    else:
        return tl.sqrt(x)


@triton.jit
def quotient(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Correctly rounded."""
    if x.dtype == tl.float32:
        return tl.div_rn(x, y)
    else:
        return x / y


@triton.jit
def power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """For base >= 0. It is 0 at 0, whatever the exponent."""
    return tl.where(base == 0, 0.0, tl.exp2(exponent * tl.log2(base)))


@triton.jit
def inverse_power(base: tl.tensor, p: tl.tensor) -> tl.tensor:
    """base^(1 / p), for a float64 p that is at least 1 if the base is float32.

    A float32 logarithm has too few digits for that, so the base's exponent is divided apart from the rest.
    """
    if base.dtype == tl.float32:
        high = (1 / p).to(tl.float32)
        low = (1 / p - high).to(tl.float32)
        exponent = tl.maximum(tl.minimum((base.to(tl.int32, bitcast=True) >> 23) - 127, 126), -126)
        logarithm = tl.log2(base * ((127 - exponent) << 23).to(tl.float32, bitcast=True))
        whole = tl.floor(exponent * high)
        rest = tl.fma(exponent.to(tl.float32), high, -whole) + (exponent * low + logarithm * high)
        return tl.where(base == 0, 0.0, tl.exp2(rest) * ((whole.to(tl.int32) + 127) << 23).to(tl.float32, bitcast=True))
    else:
        return power(base, 1 / p)


@triton.jit
def at_most(x: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return tl.minimum(x, limit, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def biased(logs: tl.tensor, bias: tl.tensor) -> tl.tensor:
    """A bias of -inf leaves out its term, even if that is NaN."""
    return tl.where(bias == -INF, -INF, logs + bias)


@triton.jit
def largest_finite(DTYPE: tl.constexpr) -> tl.tensor:
    return tl.full([], 3.4028234663852886e38 if tl.float32 == DTYPE else 1.7976931348623157e308, DTYPE)


@triton.jit
def sign(x: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, 1.0, tl.where(x < 0, -1.0, 0.0)).to(x.dtype)


@triton.jit
def rank(x: tl.tensor) -> tl.tensor:
    """An integer that orders magnitudes, with every NaN just above infinity."""
    if x.dtype == tl.float32:
        return tl.minimum(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 0x7FC00000)
    else:
        return tl.minimum(x.to(tl.int64, bitcast=True) & 0x7FFFFFFFFFFFFFFF, 0x7FF8000000000000)


@triton.jit
def signed_rank(x: tl.tensor) -> tl.tensor:
    """The same for values, with -0 equal to 0. A difference of two of these can overflow."""
    magnitude = rank(x)
    return tl.where(x < 0, -magnitude, magnitude)


@triton.jit
def count_bits(byte: tl.tensor) -> tl.tensor:
    """Of a number below 256. The interpreter has no population count."""
    twos = byte - (byte >> 1 & 0x55)
    fours = (twos & 0x33) + (twos >> 2 & 0x33)
    return (fours & 0x0F) + (fours >> 4)


@triton.jit
def anywhere(mask: tl.tensor) -> tl.tensor:
    return tl.max(mask.to(tl.int32)) > 0


@triton.jit
def any_outside(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Whether any is NaN or not in [low, high), for low >= 0. As unsigned integers, that takes one comparison."""
    BITS: tl.constexpr = tl.uint32 if x.dtype == tl.float32 else tl.uint64
    least = low.to(BITS, bitcast=True)
    return tl.max(x.to(BITS, bitcast=True) - least) >= high.to(BITS, bitcast=True) - least


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """For finite x >= 0. The quotient undoes the rounding of 1 + x."""
    rounded = 1 + x
    return tl.where(rounded == 1, x, tl.log(rounded) * (x / (rounded - 1)))


@triton.jit
def rounding_error(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """What a + b loses, or 0 if that is not finite."""
    total = a + b
    share = total - a
    error = (a - (total - share)) + (b - share)
    return tl.where(tl.abs(error) < INF, error, 0.0)


@triton.jit
def compensated(total: tl.tensor, carry: tl.tensor, value: tl.tensor) -> tl.tuple:
    """Adds a value to a sum that is kept as total + carry."""
    value += carry
    return total + value, rounding_error(total, value)


@triton.jit
def store(pointers: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    """Rounds to the result's type; to a half type, by way of float32."""
    if pointers.dtype.element_ty != tl.float64:
        value = value.to(tl.float32)
    tl.store(pointers, value.to(pointers.dtype.element_ty), mask)
