"""One bfloat16 product, as a step of the gradient makes it."""

import triton
import triton.language as tl


@triton.jit
def _product(left, right, result):
    outer, inner = tl.arange(0, 64), tl.arange(0, 32)
    a, b = tl.load(left + outer[:, None] * 32 + inner), tl.load(right + inner[:, None] * 64 + outer)
    tl.store(result + outer[:, None] * 64 + outer, tl.dot(a, b))


def product(left, right):
    """Of (64, 32) and (32, 64), in float32."""
    result = left.new_empty(64, 64).float()
    _product[(1,)](left.contiguous(), right.contiguous(), result)
    return result
