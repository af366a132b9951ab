"""The guarded expansion ‖x‖² + ‖y‖² - 2 x·y of float32 points, on float64 tensor cores.

Those round as IEEE arithmetic does, so the bound below is a theorem, and no TF32 setting affects it. The 29
spare bits make centring unnecessary until the points' offset is thousands of times their spread.
"""

import triton
import triton.language as tl

_DEPTH = tl.constexpr(16)


@triton.jit
def expand(pairs: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """A tile's squared distances, and which of them can be trusted."""
    products = tl.full([S.rows, S.columns], 0, tl.float64)
    partner_squares = tl.full([S.rows, _DEPTH], 0, tl.float64)
    own_squares = tl.full([_DEPTH, S.columns], 0, tl.float64)
    for first in range(0, pairs.d, _DEPTH):
        k = first + tl.arange(0, _DEPTH)
        inside = k < pairs.d
        partners = tl.load(pairs.partners + k[None, :] * pairs.partner_step, inside[None, :], 0.0)
        own = tl.load(pairs.own + k[:, None] * pairs.own_step, inside[:, None], 0.0)
        partners, own = partners.to(tl.float64), own.to(tl.float64)
        if S.weighted:
            roots = tl.sqrt(tl.load(pairs.weights + k * pairs.weight_step, inside, 0.0).to(tl.float64))
            partners, own = partners * roots[None, :], own * roots[:, None]
        partner_squares = tl.fma(partners, partners, partner_squares)
        own_squares = tl.fma(own, own, own_squares)
        products = tl.dot(partners, own, products, input_precision="ieee", out_dtype=tl.float64)
    norms = tl.sum(partner_squares, 1)[:, None] + tl.sum(own_squares, 0)[None, :]
    squared = norms - 2 * products
    # The error is below (d + 8) 2⁻⁵² norms, so a trusted pair is within 2⁻²⁰, or 8 eps. NaN and inf fail.
    return squared.to(tl.float32), squared > norms * ((pairs.d + 8) * 2.0**-32)
