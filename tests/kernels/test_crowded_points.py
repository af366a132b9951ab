"""Products of kernels and the fused test statistic, on points that are close together for their size."""

import math

import algebra_checks as checks
import numpy as np
import oracle
import pytest
import torch
from algebra_oracle import decaying, learned
from kernel_oracle import mmd_weights
from oracle import FLOATS, assert_within, eps

import pairkit as pk


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("check", checks.EVERY, ids=lambda check: check.__name__)
@pytest.mark.parametrize("first", ["RBF", "Matern 2.5"], ids=["merged", "factors"])
def test_a_product_within_clusters(engine, first, check, dtype):
    # The lengthscales are near the clusters' spread, where rounded coordinates would show.
    twin = decaying(first, learned(0.03)) * decaying("RBF", learned([0.02, 0.05])).on([0, 2])
    check(twin, *oracle.sample("clustered", 20, 30, 3, dtype))


def test_a_product_of_wide_factors_within_clusters(isa):
    twin = decaying("Matern 1.5", 0.1).on(slice(34)) * decaying("RBF", 0.08).on(slice(2, 36))
    checks.check_matrix(twin, *oracle.sample("clustered", 100, 104, 36, torch.float32))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("d", [3, 40], ids=["own distances", "shared distances"])
@pytest.mark.parametrize("kind", ["shifted", "clustered", "near duplicates"])
def test_the_fused_statistic(engine, kind, d, dtype):
    n, m = 60, 50
    x, y = oracle.sample(kind, n, m, d, dtype)
    # The narrower kernels resolve the closest pairs.
    spread = {"shifted": 1.0, "clustered": 0.01, "near duplicates": 4 * eps(dtype)}[kind] * d**0.5
    twins = [decaying("RBF", spread), decaying("Matern 1.5", 3 * spread), decaying("RBF", 30 * d**0.5)]
    weights, pairs, normalised, bounds = mmd_weights(n, m, unbiased=True), math.perm(m, 2), [], []
    for twin in twins:
        exact = twin.exact(torch.cat([x, y]))
        gain = np.sqrt(pairs / ((exact.value**2).sum() - (n + m)))
        normalised.append(gain * (weights * exact.centred).sum())
        # That of mmd2, for the smaller of k and k - k(0).
        size = min(np.abs(weights * form).sum() for form in (exact.value, exact.centred))
        bounds.append(32 * eps(dtype) * gain * size)
    expected = np.log1p(sum(np.expm1(pairs**0.5 * one) for one in normalised) / len(twins)) / pairs**0.5
    statistic, _ = pk.mmd_test(x, y, [twin.kernel for twin in twins], permutations=9)
    assert_within(statistic, expected, max(bounds))
