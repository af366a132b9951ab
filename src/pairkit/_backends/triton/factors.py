"""A kernel as a product of factors, each a sum of terms that read one measure. Most kernels have one factor."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from pairkit._backends.triton.profiles import centre_of_sum, scaled_sum


class Product(NamedTuple):
    """Of one factor or several, for a tile of pairs. That of none is ().

    Triton 3.6 drops the names of its fields when it is appended to a tuple, so a reader names them again.
    """

    kernel: Any  # in the reduction's form
    # Its values are plain * exp(peak). The peak is 0 except in the "log" form.
    plain: Any
    peak: Any
    centre: Any  # what the "centred" form takes from them


@triton.jit
def _factor(measured: tl.tuple, settings: tl.tuple, INDEX: tl.constexpr, S: tl.constexpr) -> Product:
    F: tl.constexpr = S.parts[INDEX]
    total, peak = scaled_sum(measured[INDEX], settings, F)
    if S.multiplies_centred:
        UNCENTRED: tl.constexpr = F.uncentred
        return Product(total, scaled_sum(measured[INDEX], settings, UNCENTRED)[0], peak, centre_of_sum(settings, F))
    else:
        return Product(peak + tl.log(total) if S.form == "log" else total, total, peak, 0.0)


@triton.jit
def factors_of(measured: tl.tuple, settings: tl.tuple, S: tl.constexpr) -> tl.tuple:
    factors = ()
    for index in tl.static_range(len(measured)):
        factors += (_factor(measured, settings, index, S),)  # type: ignore[assignment]
    return factors


@triton.jit
def centred_product(first: Product, plain: tl.tensor, centred: tl.tensor) -> tl.tensor:
    """With a second factor that is given in both forms. Where both decay, the two terms have the same sign."""
    return tl.fma(first.kernel, plain, first.centre * centred)


@triton.jit
def _times(first: Product, second: Product, S: tl.constexpr) -> Product:
    if len(first) == 0:
        return second
    elif len(second) == 0:
        return first
    else:
        first, second = Product(*first), Product(*second)
        plain, centre = first.plain * second.plain, first.centre * second.centre
        if S.form == "log":
            # The product of `plain` could leave the range.
            kernel = first.kernel + second.kernel
        elif S.form == "centred":
            # With nothing to subtract, a centred factor would only lose its tail.
            kernel = tl.where(centre == 0, plain, centred_product(first, second.plain, second.kernel))
        else:
            kernel = plain
        return Product(kernel, plain, first.peak + second.peak, centre)


@triton.jit
def product_of(factors: tl.tuple, S: tl.constexpr) -> tl.tensor:
    product = factors[0]
    for index in tl.static_range(1, len(factors)):
        product = _times(product, factors[index], S)
    return Product(*product).kernel


@triton.jit
def products_of_others(factors: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """For each factor, those before it times those after it: a quotient would fail where it is 0."""
    LAST: tl.constexpr = len(factors) - 1
    before, after, others = ((),), ((),), ()
    for count in tl.static_range(LAST):
        before += (_times(before[count], factors[count], S),)  # type: ignore[assignment]
        after += (_times(factors[LAST - count], after[count], S),)  # type: ignore[assignment]
    for index in tl.static_range(len(factors)):
        others += (_times(before[index], after[LAST - index], S),)  # type: ignore[assignment]
    return others
