"""Exact probabilities, and a goodness-of-fit test that a real bias fails."""

import itertools
from fractions import Fraction

import numpy as np
import torch
from oracle import Wide
from scipy import stats

# The tests are seeded, but there are hundreds of them: none should fail by luck when a seed changes.
SIGNIFICANCE = 1e-6


def fit(draws, weights):
    """The chi-square p-value of the draws' frequencies. It is 0 if anything impossible was drawn."""
    p = np.asarray(weights, dtype=Wide)
    observed = np.bincount(torch.as_tensor(draws).flatten().numpy(), minlength=len(p))
    if len(observed) > len(p) or observed[p == 0].any():
        return 0.0
    expected = (p / p.sum() * observed.sum()).astype(float)
    rare = expected < 10
    if expected[rare].sum() < 10:
        rare[np.where(rare, np.inf, expected).argmin()] = True
    observed = np.append(observed[~rare], observed[rare].sum())
    expected = np.append(expected[~rare], expected[rare].sum())
    assert len(expected) > 1
    return stats.chi2.sf(((observed - expected) ** 2 / expected).sum(), len(expected) - 1)


def assert_follows(draws, weights):
    assert fit(draws, weights) > SIGNIFICANCE


def assert_tuples_follow(rows, weights):
    """Compares each row, as an ordered tuple, with the exact law of successive draws without replacement."""
    weights = [Fraction(weight) for weight in weights]
    n, k = len(weights), rows.shape[1]
    law = np.zeros((n,) * k, dtype=Wide)
    for drawn in itertools.permutations([i for i in range(n) if weights[i]], k):
        probability, left = Fraction(1), sum(weights)
        for i in drawn:
            probability *= weights[i] / left
            left -= weights[i]
        law[drawn] = float(probability)
    assert_follows(np.ravel_multi_index(rows.numpy().T, law.shape), law.ravel())


def assert_successive(sample, weights):
    """Checks one long sample without replacement, draw by draw.

    The classes are the items' indices modulo 4. Given the earlier draws, each draw's class has a known law,
    so the count of a class minus the sum of its probabilities is a martingale, and close to normal.
    """
    sample, weights = sample.numpy(), weights.double().numpy()
    assert len(np.unique(sample)) == len(sample)
    assert (weights[sample] > 0).all()
    undrawn = weights.copy()
    undrawn[sample] = 0
    hits = sample[:, None] % 4 == np.arange(4)
    left = (hits * weights[sample, None])[::-1].cumsum(0)[::-1] + [undrawn[c::4].sum() for c in range(4)]
    p = left / left.sum(1, keepdims=True)
    for steps in np.array_split(np.arange(len(sample)), 4):
        surplus, variance = (hits - p)[steps].sum(0), (p * (1 - p))[steps].sum(0)
        assert (np.abs(surplus) <= 5 * np.sqrt(variance) + 1).all()
