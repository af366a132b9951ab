"""Kernel expressions, each made twice: by pairkit, and in wide numbers by the rules for sums and products."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import oracle
import torch
from kernel_oracle import FAMILIES
from oracle import Wide, matmul, wide

import pairkit as pk

PI = 4 * np.arctan(Wide(1))


@dataclass
class Values:
    """Of each pair, as (n, m)."""

    value: np.ndarray
    centre: Wide  # k(0), of the terms that decay
    centred: np.ndarray  # k less that, with all its digits
    log: np.ndarray  # NaN unless it decays
    size: np.ndarray  # the value's error is at most 32 eps of this
    count: np.ndarray  # what it counts as, where it multiplies another factor's slope
    # By "x", "y" or a parameter's id: the (n, m, width) derivatives, and the sizes that their errors are relative to.
    slopes: dict


def _times(slopes, other):
    return {
        key: (slope * other.value[..., None], size * other.count[..., None]) for key, (slope, size) in slopes.items()
    }


def _together(first, second):
    return first | {key: tuple(map(np.add, first.get(key, (0, 0)), pair)) for key, pair in second.items()}


def _added(a, b):
    with np.errstate(invalid="ignore"):
        log = np.logaddexp(a.log, b.log)
    sums = {name: getattr(a, name) + getattr(b, name) for name in ("value", "centre", "centred", "size", "count")}
    return Values(**sums, log=log, slopes=_together(a.slopes, b.slopes))


def _multiplied(a, b):
    centred = a.centred * b.value + a.centre * b.centred
    slopes = _together(_times(a.slopes, b), _times(b.slopes, a))
    return Values(
        a.value * b.value, a.centre * b.centre, centred, a.log + b.log, a.size * b.size, a.count * b.count, slopes
    )


@dataclass
class Twin:
    kernel: object
    between: Callable  # from two sets in wide numbers to their Values
    parameters: tuple = ()  # the tensors that need a gradient

    def __add__(self, other):
        return self._with(other, lambda a, b: a + b, _added)

    def __mul__(self, other):
        return self._with(other, lambda a, b: a * b, _multiplied)

    def _with(self, other, operator, rule):
        other = other if isinstance(other, Twin) else _constant(other)
        return Twin(
            operator(self.kernel, other.kernel),
            lambda x, y: rule(self.between(x, y), other.between(x, y)),
            self.parameters + other.parameters,
        )

    def on(self, columns):
        def between(x, y):
            def in_place(slopes):
                whole = np.zeros((len(x), len(y), x.shape[-1]), Wide)
                for own, number in enumerate(np.arange(x.shape[-1])[columns]):
                    whole[..., number] += slopes[..., own]
                return whole

            values = self.between(x[:, columns], y[:, columns])
            of_points = {side: tuple(map(in_place, values.slopes[side])) for side in "xy"}
            return replace(values, slopes=values.slopes | of_points)

        return Twin(self.kernel.on(columns), between, self.parameters)

    def exact(self, x, y=None):
        return self.between(wide(x), wide(x if y is None else y))


def learned(values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


def _widened(parameter):
    return wide(parameter) if isinstance(parameter, torch.Tensor) else np.array(parameter, Wide)


def _learned_among(*parameters):
    return tuple(one for one in parameters if isinstance(one, torch.Tensor) and one.requires_grad)


def _slopes_of(parameter, slope, size):
    """From those of each feature."""
    if not _learned_among(parameter):
        return {}
    return {id(parameter): tuple(part if parameter.ndim else part.sum(-1, keepdims=True) for part in (slope, size))}


def _constant(constant):
    def between(x, y):
        ones = np.ones((len(x), len(y)), Wide)
        value = ones * _widened(constant)
        with np.errstate(divide="ignore"):
            log = np.log(value)
        slopes = _slopes_of(constant, ones[..., None], ones[..., None])
        return Values(value, _widened(constant), 0 * ones, log, value, value, slopes)

    return Twin(constant, between, _learned_among(constant))


def decaying(name, lengthscale=1.0):
    family = FAMILIES[name]

    def between(x, y):
        scaled = (x[:, None] - y) / _widened(lengthscale)
        s = (np.abs(scaled) ** family.p).sum(-1)
        log, inner = family.log(s), np.sign(scaled) if family.p == 1 else 2 * scaled
        value, counts = np.exp(log), 1 + np.abs(log)
        slope = (value * family.log_slope(s))[..., None] * inner / _widened(lengthscale)
        size = np.abs(slope) * counts[..., None]
        slopes = {"x": (slope, size), "y": (-slope, size)}
        slopes |= _slopes_of(lengthscale, -slope * scaled, size * np.abs(scaled))
        return Values(value, Wide(1), np.expm1(log), log, np.ones_like(log), value * counts, slopes)

    return Twin(family.make(lengthscale), between, _learned_among(lengthscale))


def periodic(lengthscale=1.0, period=1.0):
    def between(x, y):
        scales, periods = (np.broadcast_to(_widened(one), x.shape[-1:]) for one in (lengthscale, period))
        difference = x[:, None] - y
        # The differences of far points need more digits than even wide numbers have. Remainders are exact.
        angle = PI * (np.fmod(x, periods)[:, None] - np.fmod(y, periods)) / periods
        terms = 2 * (np.sin(angle) / scales) ** 2
        log, rounding = -terms.sum(-1), 1 + oracle.norm(1 / scales)
        value = np.exp(log)
        count = value * (1 - log) * rounding
        steepest = 2 * PI / (periods * scales**2)
        slope, size = -value[..., None] * np.sin(2 * angle) * steepest, count[..., None] * steepest
        slopes = {"x": (slope, size), "y": (-slope, size)}
        slopes |= _slopes_of(lengthscale, 2 * value[..., None] * terms / scales, 4 * count[..., None] / scales**3)
        slopes |= _slopes_of(period, -slope * difference / periods, size * (np.abs(difference) / periods + 1))
        return Values(value, Wide(1), np.expm1(log), log, rounding + 0 * log, count, slopes)

    return Twin(pk.Periodic(lengthscale, period=period), between, _learned_among(lengthscale, period))


def polynomial(degree, gamma=0.25, coef0=1.0):
    def between(x, y):
        base, highest = matmul(gamma * x, y.T) + coef0, gamma * np.outer(oracle.norm(x), oracle.norm(y)) + coef0
        slope, steepest = (gamma * degree * part[..., None] ** (degree - 1) for part in (base, highest))
        slopes = {"x": (slope * y, degree * steepest * np.abs(y))}
        slopes["y"] = slope * x[:, None], degree * steepest * np.abs(x[:, None])
        value, size = base**degree, degree * highest**degree
        return Values(value, Wide(0), value, np.nan * value, size, size, slopes)

    return Twin(pk.Polynomial(degree, gamma=gamma, coef0=coef0), between)


def energy():
    def between(x, y):
        distance, slope = oracle.norm(x[:, None] - y), -oracle.norm_gradient(x[:, None] - y)
        slopes = {"x": (slope, np.abs(slope)), "y": (-slope, np.abs(slope))}
        return Values(-distance, Wide(0), -distance, np.nan * distance, distance, distance, slopes)

    return Twin(pk.Energy(), between)


def assert_gradients(twin, exact, loss, pulls, x, y=None, counts=1):
    """`pulls` are the derivatives of the loss in each pair's value, which may be rounded `counts` times as much."""
    points = {"x": x} if y is None else {"x": x, "y": y}
    parameters = {id(tensor): tensor for tensor in twin.parameters}
    found = torch.autograd.grad(loss, [*points.values(), *parameters.values()], materialize_grads=True)
    info, weights = torch.finfo(x.dtype), np.abs(pulls) * counts

    def summed(key, axis):
        slope, size = exact.slopes[key]
        return np.stack([(slope * pulls[..., None]).sum(axis), (size * weights[..., None]).sum(axis)])

    sums = [summed("x", 1) + summed("y", 0)] if y is None else [summed("x", 1), summed("y", 0)]
    sums += [summed(key, (0, 1)) for key in parameters]
    for gradient, (expected, size) in zip(found, sums, strict=True):
        error = oracle.norm(wide(gradient).reshape(expected.shape) - expected)
        bound = 64 * info.eps * oracle.norm(size) + info.tiny**0.75
        assert np.all(error <= bound), f"the gradient's error is {np.max(error / bound):.3g} of the bound"
