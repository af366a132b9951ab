"""The permutation test."""

import itertools
import math

import numpy as np
import oracle
import pytest
import torch
from kernel_oracle import FAMILIES, Exact, assert_mmd, mmd_weights
from scipy.stats import binomtest, kstest

import pairkit as pk
from pairkit._kernels.prepared import PreparedKernel
from pairkit.statistics import _labellings


@pytest.fixture
def small_blocks(monkeypatch):
    for name, size in (("_HEIGHT", 8), ("_WIDTH", 16), ("_LOT", 24)):
        monkeypatch.setattr(_labellings, name, size)


@pytest.mark.parametrize("dtype", oracle.FLOATS, ids=str)
@pytest.mark.parametrize(("n", "m"), [(2, 2), (2, 300), (300, 2), (140, 150)])
def test_the_statistic_is_the_unbiased_mmd(engine, n, m, dtype):
    x, y = oracle.sample("shifted", n, m, 2, dtype)
    pooled = torch.cat([x + 1, y])
    for lengthscale in (0.01, 1.0, 1e4):
        statistic, _ = pk.mmd_test(pooled[:n], y, pk.RBF(lengthscale), permutations=1)
        assert_mmd(statistic, mmd_weights(n, m, True), Exact(FAMILIES["RBF"], pooled, pooled, lengthscale).centred)


@pytest.mark.parametrize("kernel", [pk.RBF(), pk.RBF(gamma=1e-6), pk.Energy(), pk.Polynomial()], ids=repr)
@pytest.mark.parametrize("tied", [False, True], ids=["distinct", "tied"])
@pytest.mark.parametrize(("n", "m"), [(3, 3), (3, 6)])
def test_the_pvalue_against_all_labellings(engine, n, m, tied, kernel):
    pooled = (torch.arange(n + m) % 2 * 0.3)[:, None] if tied else torch.randn(n + m, 2)
    values, weights = kernel(pooled.double()).numpy(), mmd_weights(n, m, True)
    orders = [[*x, *sorted(set(range(n + m)) - set(x))] for x in itertools.combinations(range(n + m), n)]
    statistics = np.array([(weights * values[np.ix_(order, order)]).sum() for order in orders])
    exact = (statistics >= statistics[0] - 1e-14).mean()
    pvalue = pk.mmd_test(pooled[:n], pooled[n:], kernel, permutations=1999).pvalue.item()
    assert binomtest(round(pvalue * 2000) - 1, 1999, exact).pvalue > 1e-4


@pytest.mark.parametrize("permutations", [1, 7, 24, 99])
def test_the_blocks_do_not_change_the_result(engine, request, permutations):
    x, y = torch.randn(2, 21, 3).double()

    def run():
        return pk.mmd_test(x, y[:20], permutations=permutations, generator=torch.Generator().manual_seed(1))

    expected = run()
    request.getfixturevalue("small_blocks")
    torch.testing.assert_close(run(), expected)


@pytest.mark.parametrize(("n", "m", "kernel"), [(15, 15, None), (5, 30, pk.RBF(gamma=1e-6)), (20, 9, pk.Energy())])
def test_the_false_positive_rate_is_the_nominal_level(n, m, kernel):
    trials = [pk.mmd_test(torch.randn(n, 3), torch.randn(m, 3), kernel, permutations=39).pvalue for _ in range(400)]
    ranks = (40 * torch.stack(trials)).round()
    assert binomtest(int((ranks <= 2).sum()), 400, 0.05).pvalue > 1e-3
    assert kstest((ranks - torch.rand(400)) / 40, "uniform").pvalue > 1e-3


def test_a_clear_difference_gets_the_least_pvalue(engine):
    x = torch.randn(40, 3, requires_grad=True)
    result = pk.mmd_test(x, 4 * torch.randn(50, 3), permutations=199)
    assert result.pvalue == torch.tensor(1 / 200)
    assert not result.statistic.requires_grad


def test_an_outlier_does_not_hide_a_difference(engine):
    x, y = torch.randn(40, 3), torch.randn(50, 3) + 2
    x[0] = 1e6
    assert pk.mmd_test(x, y, permutations=99).pvalue == torch.tensor(0.01)


def test_equal_rows_and_nan(engine):
    x = torch.ones(30, 2)
    assert pk.mmd_test(x, x[:9], pk.Polynomial()) == (0, 1)
    x = torch.randn(30, 2)
    x[3] = math.nan
    assert all(value.isnan() for value in pk.mmd_test(x[:10], x[10:]))


def test_a_generator_is_the_only_source_of_randomness():
    x, y = torch.randn(2, 30, 2)
    state, generator = torch.get_rng_state(), torch.Generator().manual_seed(5)
    first, *later = (pk.mmd_test(x, y, generator=generator).pvalue.item() for _ in range(4))
    assert pk.mmd_test(x, y, generator=generator.manual_seed(5)).pvalue == first
    assert set(later) != {first}
    assert torch.equal(state, torch.get_rng_state())


def test_autocast_and_a_lowered_matmul_precision_leave_the_statistic_exact():
    x, y = torch.randn(200, 2), torch.randn(101, 2) + 1
    pooled, previous = torch.cat([x, y]), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"):
            statistic, _ = pk.mmd_test(x, y, pk.RBF(), permutations=99)
    finally:
        torch.set_float32_matmul_precision(previous)
    assert_mmd(statistic, mmd_weights(200, 101, True), Exact(FAMILIES["RBF"], pooled, pooled, 1.0).centred)


def test_tf32_does_not_reach_the_products(monkeypatch):
    seen, products = set(), _labellings._products

    def watched(*arguments):
        seen.add(torch.backends.mkldnn.matmul.fp32_precision)
        return products(*arguments)

    monkeypatch.setattr(_labellings, "_products", watched)
    monkeypatch.setattr(torch.backends, "fp32_precision", "tf32")
    pk.mmd_test(*torch.randn(2, 30, 2).half(), permutations=9)
    assert seen == {"ieee"}


def test_huge_distances_keep_their_pvalue():
    x, y = 1e33 * torch.randn(300, 2), 1e33 * (torch.randn(300, 2) + 1)
    assert pk.mmd_test(x, y, pk.Energy(), permutations=99).pvalue == torch.tensor(0.01)


def test_each_kernel_value_is_computed_once_in_small_blocks(small_blocks, monkeypatch):
    sizes, reduce = [], PreparedKernel.reduce

    def counted(*arguments):
        values = reduce(*arguments)
        sizes.append(values.numel())
        return values

    monkeypatch.setattr(PreparedKernel, "reduce", counted)
    pk.mmd_test(*torch.randn(2, 48, 2), pk.RBF(), permutations=99)
    # The first two calls look at a corner, to choose an offset.
    assert max(sizes[2:]) == 8 * 16
    assert sum(sizes[2:]) == 96 * (96 + 8) / 2
