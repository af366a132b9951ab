"""Arithmetic for the kernels.

In float32, a GPU's `/`, `sqrt` and `exp` are off by a few units in the last place, and its `minimum` and
`maximum` drop NaN.
"""

import triton
import triton.language as tl

INF = tl.constexpr(float("inf"))


@triton.jit
def root(x: tl.tensor) -> tl.tensor:
    """Correctly rounded."""
    if x.dtype == tl.float32:
        return tl.sqrt_rn(x)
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
def at_most(x: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return tl.where(x > limit, limit, x)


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
def anywhere(mask: tl.tensor) -> tl.tensor:
    return tl.max(mask.to(tl.int32)) > 0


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
def accumulate(totals: tl.tensor, index: tl.tensor, value: tl.tensor, mask: tl.tensor, S: tl.constexpr) -> None:
    """Adds to float64 scratch from `launch.new_totals`.

    Only one thread ever adds to an element, so the order is fixed. An atomic addition needs no barrier, and
    the thread need not wait for the old value.
    """
    if S.dtype == tl.float64:
        before = tl.atomic_add(totals + 2 * index, value, mask, sem="relaxed")
        tl.atomic_add(totals + 2 * index + 1, rounding_error(before, value), mask, sem="relaxed")
    else:
        tl.atomic_add(totals + index, value.to(tl.float64), mask, sem="relaxed")


@triton.jit
def store(pointers: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    """Rounds to the result's type; to a half type, by way of float32."""
    if pointers.dtype.element_ty != tl.float64:
        value = value.to(tl.float32)
    tl.store(pointers, value.to(pointers.dtype.element_ty), mask)
