"""The functions that kernels are sums of. A term adds scale * f(u, shape), with u = rate * measure."""

import math
from typing import ClassVar, Literal, TypeAlias

import torch
from torch import Tensor

from pairkit._pairs.arithmetic import power
from pairkit._pairs.record import Record
from pairkit._pairs.sums import spread

HIGHEST_MATERN_ORDER = 20
# Up to this, the polynomial of every order stays far inside float32's range.
_LARGE = 128.0

# k; k - k(0) for a decaying term and k for the others; log k, for decaying terms only.
Form: TypeAlias = Literal["value", "centred", "log"]


class Term(Record):
    """A decaying term gives its `log`, and any other its `value`."""

    # Whether it is positive, and never above f(0) = 1.
    decays: ClassVar[bool] = True
    # Whether it may be far from 0 where a float32 square overflows, as it is for an extreme shape.
    has_heavy_tail: ClassVar[bool] = False
    # Whether f(u) f(v) = f(u + v); and whether it is 1 everywhere, and so may read any measure.
    is_exponential: ClassVar[bool] = False
    is_constant: ClassVar[bool] = False
    # Whether its matrices are positive semi-definite. If not, they are so only for weights that sum to 0.
    is_definite: ClassVar[bool] = True

    def log(self, u: Tensor, shape: Tensor) -> Tensor:
        raise NotImplementedError

    def value(self, u: Tensor, shape: Tensor, centred: bool) -> Tensor:
        log = self.log(u, shape)
        # Autograd takes expm1's derivative from its result, which has lost it in the tail.
        return torch.where(log > -1, log.expm1(), log.exp() - 1) if centred else log.exp()

    def of_root(self) -> "Term | None":
        """The same function of √u, if it needs that: with its full slope at 0, no square may underflow."""
        return None

    def largest_argument(self, value: float) -> float:
        """Of a term of a measure that is not stationary: the u + shape up to which it stays below the value."""
        raise NotImplementedError


class Exponential(Term, name="exponential"):
    """exp(-u)"""

    is_exponential = True

    def log(self, u: Tensor, shape: Tensor) -> Tensor:
        return -u


class Constant(Term, name="constant"):
    is_constant = True

    def log(self, u: Tensor, shape: Tensor) -> Tensor:
        return torch.zeros_like(u)

    def of_root(self) -> Term | None:
        return self


class RationalQuadratic(Term, name="rational_quadratic"):
    """(1 + u / shape)^-shape"""

    has_heavy_tail = True

    def log(self, u: Tensor, shape: Tensor) -> Tensor:
        # The quotient may overflow where a small shape leaves k far above 0.
        is_far = u > shape * (torch.finfo(u.dtype).max / 2)
        far = torch.where(is_far, u, 1).log() - shape.log()
        return -shape * torch.where(is_far, far, (torch.where(is_far, 0, u) / shape).log1p())


class Matern(Term, name="matern"):
    """u is 2 nu r²."""

    order: int  # nu - 1/2

    def log(self, u: Tensor, shape: Tensor) -> Tensor:
        order = self.order
        a = power(u.clamp(max=torch.finfo(u.dtype).max), 0.5)
        if order == 0:
            return -a
        factor, excess, reach = matern_series(order)
        # Where the polynomial could overflow, its leading term is taken out.
        is_large = a > _LARGE
        moderate, large = torch.where(is_large, 0, a), torch.where(is_large, a, _LARGE)
        rest = _horner(1 / large, [coefficient / factor[-1] for coefficient in factor[::-1]])
        log_large = order * large.log() + math.log(factor[-1]) + rest.log()
        far = torch.where(is_large, log_large, _horner(moderate, factor).log()) - a
        # The closed form's derivative cancels near 0.
        is_near = a < reach
        near_a, near_u = torch.where(is_near, a, 0), torch.where(is_near, u, 0)
        near = -near_u * (-near_a).exp() * _horner(near_a, excess)
        # At 0 the root has no derivative, but k has `order` of them in u: those of its Taylor series.
        taylor = [0.0, -1 / (4 * order - 2)]
        for j in range(2, order + 1):
            taylor.append(-taylor[-1] / (2 * j * (2 * order + 1 - 2 * j)))
        near = torch.where(u == 0, _horner(near_u, taylor), near)
        return torch.where(is_near, near.log1p(), far)

    def of_root(self) -> Term | None:
        return Exponential() if self.order == 0 else None


class Negated(Term, name="negated"):
    decays = is_definite = False

    def value(self, u: Tensor, shape: Tensor, centred: bool) -> Tensor:
        return -u


class Power(Term, name="power"):
    """(u + shape)^degree"""

    degree: int

    decays = False

    def value(self, u: Tensor, shape: Tensor, centred: bool) -> Tensor:
        return (u + shape) ** self.degree

    def largest_argument(self, value: float) -> float:
        return value ** (1 / self.degree)


class Profile(Record):
    """A sum of terms that all read one measure, or with `Factors`, such a sum for each of its measures."""

    terms: tuple[Term, ...]
    params: Tensor  # (..., terms, 3): each term's scale, rate and shape

    def formula(self, measured: Tensor, params: Tensor, form: Form) -> Tensor:
        """The kernel, from a matrix of the measure's values."""
        rows = [[spread(params[..., t : t + 1, i : i + 1], measured) for i in range(3)] for t in range(len(self.terms))]
        parts = [(f, scale, measured * rate, shape) for f, (scale, rate, shape) in zip(self.terms, rows, strict=True)]
        if form != "log":
            values = [scale * term.value(u, shape, form == "centred") for term, scale, u, shape in parts]
            return sum(values[1:], values[0])
        logs = torch.stack([term.log(u, shape) for term, _, u, shape in parts])
        scales = torch.stack([scale.expand_as(logs[0]) for _, scale, _, _ in parts])
        # Scales stay outside the logarithm, so that a scale of 0 has a gradient.
        lowest = torch.finfo(logs.dtype).min
        peak = torch.where(scales == 0, lowest, logs.detach()).amax(0).clamp(min=lowest)
        mass = (scales * (logs - peak).clamp(max=80).exp()).sum(0)
        return torch.where(mass == 0, -torch.inf, peak + torch.where(mass == 0, 1, mass).log())

    def centre(self, params: Tensor) -> Tensor:
        """What the centred form takes from the values, as (..., 1, 1)."""
        return _scales(params, [term.decays for term in self.terms])

    def far_away(self, params: Tensor, form: Form) -> Tensor:
        """Its limit at an infinite distance, as (..., 1, 1), or 0 where that is not finite."""
        level = _scales(params, [term.is_constant for term in self.terms])
        if form == "log":
            return torch.where(level == 0, 1, level).log()
        return level - self.centre(params) if form == "centred" else level


def _scales(params: Tensor, counted: list[bool]) -> Tensor:
    rows = [params[..., t : t + 1, :1] for t, counts in enumerate(counted) if counts]
    return sum(rows, params.new_zeros(1, 1))


def matern_series(order: int) -> tuple[list[float], list[float], float]:
    """With a = sqrt(u): P, where k = P(a) exp(-a); then (exp(a) - P(a)) / a², and the a up to which that holds.

    Coefficients run from the constant term up. All are positive, so k - 1 comes without cancellation.
    """
    reach = math.sqrt(0.6 * max(2 * order - 1, 1))
    factor, excess = [], []
    ratio, inverse_factorial, k = 1.0, 1.0, 0
    while k <= order + 1 or inverse_factorial * reach**k > 1e-17:
        if k <= order:
            factor.append(ratio * inverse_factorial)
        if k >= 2:
            excess.append((1 - ratio) * inverse_factorial)
        ratio = ratio * 2 * (order - k) / (2 * order - k) if k < order else 0.0
        k += 1
        inverse_factorial /= k
    return factor, excess, reach


def _horner(x: Tensor, coefficients: list[float]) -> Tensor:
    value = torch.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        value = value * x + coefficient
    return value
