"""The decaying kernels and their derivatives in wide numbers, from the textbook formulas."""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import NamedTuple

import numpy as np
import oracle
import torch
from numpy.polynomial.polynomial import polyval

import pairkit as pk


class Family(NamedTuple):
    """Each function takes s: the squared scaled distance, or the scaled city-block one if `p` is 1."""

    make: Callable  # from a lengthscale
    log: Callable  # log k, with all its digits near 0 too
    log_slope: Callable  # its derivative
    p: int = 2


def _widened(fractions):
    return np.array([oracle.Wide(str(f.numerator)) / oracle.Wide(str(f.denominator)) for f in fractions])


def _matern(nu):
    p, f = int(nu), math.factorial
    factor = [Fraction(f(p) * f(2 * p - k) * 2**k, f(2 * p) * f(p - k) * f(k)) for k in range(p + 1)]
    padded = factor + [Fraction(0)] * 60
    # k = P(a) exp(-a). These are exp(a) - P(a) and P'(a) - P(a), subtracted exactly.
    excess = _widened([Fraction(1, f(k)) - padded[k] for k in range(60)])
    slope = _widened([(k + 1) * padded[k + 1] - padded[k] for k in range(p + 1)])

    def log(s):
        a = np.sqrt(2 * nu * s)
        value, near = np.log(polyval(a, _widened(factor))) - a, a < 4
        value[near] = np.log1p(-polyval(a[near], excess) * np.exp(-a[near]))
        return value

    def log_slope(s):
        a = np.sqrt(2 * nu * np.where(s > 0, s, 1))
        return nu * polyval(a, slope) / polyval(a, _widened(factor)) / a

    return Family(partial(pk.Matern, nu=nu), log, log_slope)


def rational_quadratic(alpha):
    return Family(
        partial(pk.RationalQuadratic, alpha=alpha),
        lambda s: -alpha * np.log1p(s / (2 * alpha)),
        lambda s: -1 / (2 + s / alpha),
    )


FAMILIES = {
    "RBF": Family(pk.RBF, lambda s: -s / 2, lambda s: 0 * s - 0.5),
    **{f"Matern {nu}": _matern(nu) for nu in (0.5, 1.5, 2.5, 3.5, 20.5)},
    **{f"RationalQuadratic {alpha}": rational_quadratic(alpha) for alpha in (0.125, 3000.0)},
    "Laplacian": Family(pk.Laplacian, lambda s: -s, lambda s: 0 * s - 1, 1),
}


class Exact:
    """One family between two sets of points."""

    def __init__(self, family, x, y, lengthscale):
        self.family = family
        self.lengthscale = oracle.wide(torch.as_tensor(lengthscale, dtype=torch.float64))
        self.scaled = oracle.differences(x, y) / self.lengthscale
        self.s = (np.abs(self.scaled) if family.p == 1 else self.scaled * self.scaled).sum(-1)
        self.log = family.log(self.s)
        self.value = np.exp(self.log)
        self.centred = np.expm1(self.log)

    def log_gradient(self):
        """(n, m, d): the derivative of log k in x."""
        inner = np.sign(self.scaled) if self.family.p == 1 else 2 * self.scaled
        return self.family.log_slope(self.s)[..., None] * inner / self.lengthscale

    def terms(self, upstream):
        """(n, m, d): each pair's part of the gradient in x."""
        return (upstream * self.value)[..., None] * self.log_gradient()

    def counts(self):
        return 1 + np.abs(self.log)

    def assert_gradient(self, actual, terms, axis):
        """The promised bound. A term may underflow where the kernel nearly does."""
        error, tiny = oracle.norm(oracle.wide(actual) - terms.sum(axis)), torch.finfo(actual.dtype).tiny
        sizes = oracle.norm(terms)
        allowed = 64 * oracle.eps(actual.dtype) * sizes * self.counts() + np.where(self.value < tiny**0.75, sizes, 0)
        bound = allowed.sum(axis + 1) + 4 * tiny
        assert np.all(error <= bound), f"error is {np.max(error / bound):.3g} of the bound"


def typical_lengthscale(x, y, p):
    distances = oracle.distances(x, y, p)
    return float(np.median(distances[distances > 0]))


def mmd_weights(n, m, unbiased=False, x_weights=None, y_weights=None):
    """W, such that the statistic is Σ W k over the pooled rows."""
    sides = [
        np.ones(size, oracle.Wide) if w is None else oracle.wide(w) for size, w in ((n, x_weights), (m, y_weights))
    ]
    signed = np.concatenate([sides[0] / sides[0].sum(), -sides[1] / sides[1].sum()])
    weights = np.outer(signed, signed)
    if unbiased:
        np.fill_diagonal(weights, 0)
        for block in (weights[:n, :n], weights[n:, n:]):
            block /= block.sum()
    return weights


def assert_mmd(actual, weights, centred):
    bound = 32 * oracle.eps(actual.dtype) * np.abs(weights * centred).sum()
    oracle.assert_within(actual, (weights * centred).sum(), bound)
