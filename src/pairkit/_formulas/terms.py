"""The functions that kernels are sums of. A term adds scale * f(u, shape), with u = rate * measure."""

import math
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from pairkit._formulas.measures import power

# Keep in step with csrc/pairs/terms.h. A negative kind is the power (u + shape)^-kind.
EXPONENTIAL = 0  # exp(-u)
RATIONAL_QUADRATIC = 1  # (1 + u / shape)^-shape
NEGATED = 2  # -u
MATERN = 3  # plus the order, nu - 1/2; u is 2 nu r²
HIGHEST_MATERN_ORDER = 20

# k; k - k(0) for a decaying term and k for the others; log k, for decaying terms only.
Form: TypeAlias = Literal["value", "centred", "log"]


def decays(kind: int) -> bool:
    return kind >= 0 and kind != NEGATED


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


def _log_matern(order: int, u: Tensor) -> Tensor:
    a = power(u.clamp(max=torch.finfo(u.dtype).max), 0.5)
    if order == 0:
        return -a
    factor, excess, reach = matern_series(order)
    # Beyond this the polynomial is its leading term, and could overflow.
    huge = 1e15
    far = _horner(a.clamp(max=huge), factor).log() + order * (a / huge).clamp(min=1).log() - a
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


def _log_term(kind: int, u: Tensor, shape: Tensor) -> Tensor:
    if kind == EXPONENTIAL:
        return -u
    if kind == RATIONAL_QUADRATIC:
        return -shape * (u / shape).log1p()
    return _log_matern(kind - MATERN, u)


def _term(kind: int, u: Tensor, shape: Tensor, form: Form) -> Tensor:
    if not decays(kind):
        return -u if kind == NEGATED else (u + shape) ** -kind
    log = _log_term(kind, u, shape)
    if form == "value":
        return log.exp()
    # Autograd takes expm1's derivative from its result, which has lost it in the tail.
    return torch.where(log > -1, log.expm1(), log.exp() - 1)


def profile(kinds: tuple[int, ...], measured: Tensor, params: Tensor, form: Form) -> Tensor:
    """The kernel, from a matrix of the measure's values."""
    settings = [[params[..., t : t + 1, i : i + 1] for i in range(3)] for t in range(len(kinds))]
    terms = [(kind, scale, measured * rate, shape) for kind, (scale, rate, shape) in zip(kinds, settings, strict=True)]
    if form != "log":
        values = [scale * _term(kind, u, shape, form) for kind, scale, u, shape in terms]
        return sum(values[1:], values[0])
    logs = torch.stack([_log_term(kind, u, shape) for kind, _, u, shape in terms])
    scales = torch.stack([scale.expand_as(logs[0]) for _, scale, _, _ in terms])
    # Scales stay outside the logarithm, so that a scale of 0 has a gradient.
    lowest = torch.finfo(logs.dtype).min
    peak = torch.where(scales == 0, lowest, logs.detach()).amax(0).clamp(min=lowest)
    mass = (scales * (logs - peak).clamp(max=80).exp()).sum(0)
    return torch.where(mass == 0, -torch.inf, peak + torch.where(mass == 0, 1, mass).log())
