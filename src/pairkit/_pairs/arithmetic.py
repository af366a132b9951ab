"""Steps that formulas share, each right at any scale and in its derivatives of every order.

Where a derivative does not exist, a `where` on both sides of the singular function makes it 0.
"""

import torch
from torch import Tensor

from pairkit._dispatch.floats import widest
from pairkit._pairs.sums import summed


def widen(tensor: Tensor) -> Tensor:
    """To the type that the formulas compute in."""
    # Small calls notice the arguments that `to` must parse.
    return tensor.double() if widest(tensor) is torch.float64 else tensor.float()


def power(base: Tensor, exponent: float) -> Tensor:
    """base ** exponent for base >= 0, with no derivative at 0."""
    zero = base == 0
    return torch.where(zero, 0, torch.where(zero, 1, base) ** exponent)


def ratio(top: Tensor, bottom: Tensor, zero_by_zero: float = torch.nan) -> Tensor:
    """top / bottom for top >= 0, with no derivative where bottom is 0."""
    zero = bottom == 0
    return torch.where(zero, torch.where(top == 0, zero_by_zero, torch.inf), top / torch.where(zero, 1, bottom))


def total(terms: Tensor, weights: Tensor | None) -> Tensor:
    return summed(terms if weights is None else terms * weights)


def unit_of(vectors: Tensor) -> Tensor:
    """Each vector's largest magnitude, as a constant: a norm is homogeneous, so no derivative is lost."""
    largest = vectors.detach().abs().amax(-1, keepdim=True)
    return torch.where((largest > 0) & (largest < torch.inf), largest, 1)


def exact_unit(vectors: Tensor) -> Tensor:
    """A power of two near `unit_of`. Dividing by it rounds nothing, so equal distances stay equal."""
    # The logarithm of the largest floats rounds up, out of range.
    return unit_of(vectors).log2().floor().clamp(max=1023 if vectors.dtype is torch.float64 else 127).exp2()


def corrected(value: Tensor, correct: Tensor) -> Tensor:
    """The correct value with the derivatives of `value`: removing rounding error is no reason to lose them."""
    return value - value.detach() + correct.detach()
