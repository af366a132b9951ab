"""The test over several kernels, and the null distribution."""

import copy
import io
import itertools
import math

import pytest
import torch
from kernel_oracle import mmd_weights
from scipy.stats import binomtest, kstest
from torch.testing import assert_close

import pairkit as pk
from pairkit.statistics import _fusion, _labellings

KERNELS = [
    pk.RBF(0.5),
    pk.RBF(gamma=1e-6),
    pk.Matern(3.0) + pk.Laplacian(9.0),
    pk.RationalQuadratic(4.0),
    pk.Energy(),
    pk.Polynomial(2),
    pk.Periodic(period=5.0).on(0) * pk.Matern().on(1),
]


def seeded():
    return torch.Generator().manual_seed(3)


def fuse(pooled, n, kernels):
    """As Biggs, Schrab and Gretton define it."""
    weights = torch.tensor(mmd_weights(n, len(pooled) - n, True).astype(float))
    pairs = math.perm(min(n, len(pooled) - n), 2)
    matrices = torch.stack([kernel(pooled.double()).fill_diagonal_(0) for kernel in kernels])
    normalised = (matrices * weights).sum((1, 2)) / (matrices.square().sum((1, 2)) / pairs).sqrt()
    return (pairs**0.5 * normalised).exp().mean().log() / pairs**0.5


def blobs(n, deviation):
    return 100 * torch.randint(2, (n, 2)) + deviation * torch.randn(n, 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("d", [2, 40])
def test_the_statistic(engine, monkeypatch, d, dtype):
    for name, size in (("_HEIGHT", 16), ("_WIDTH", 32), ("_LOT", 8)):
        monkeypatch.setattr(_labellings, name, size)
    pooled = torch.cat([torch.randn(25, d), torch.randn(20, d) + 1]).to(dtype) / d**0.5
    statistic, _ = pk.mmd_test(pooled[:25], pooled[25:], KERNELS, permutations=9)
    assert_close(statistic, fuse(pooled, 25, KERNELS).to(dtype), rtol=256 * torch.finfo(dtype).eps, atol=0)


@pytest.mark.parametrize("tied", [False, True], ids=["distinct", "tied"])
def test_the_pvalue_and_the_null_distribution_against_all_labellings(tied):
    pooled = (torch.arange(14).view(7, 2) % 4 * 0.3) if tied else torch.randn(7, 2)
    orders = [[*x, *sorted(set(range(7)) - set(x))] for x in itertools.combinations(range(7), 3)]
    statistics = torch.stack([fuse(pooled[order], 3, KERNELS) for order in orders])
    result = pk.mmd_test(pooled[:3], pooled[3:], KERNELS, permutations=1999)
    exact = (statistics >= statistics[0] - 1e-12).double().mean().item()
    assert binomtest(round(result.pvalue.item() * 2000) - 1, 1999, exact).pvalue > 1e-4
    assert (result.null_distribution[:, None] - statistics).abs().amin(1).max() < 1e-6


def test_a_list_of_one_is_that_kernel():
    x, y = torch.randn(2, 20, 3)
    alone, listed = [pk.mmd_test(x, y, kernel, generator=seeded()) for kernel in (pk.RBF(), [pk.RBF()])]
    assert alone == listed and torch.equal(alone.null_distribution, listed.null_distribution)
    assert alone.null_distribution.shape == (999,)
    assert round(1000 * alone.pvalue.item()) == 1 + (alone.null_distribution >= alone.statistic).sum()


def test_wide_points_are_measured_once(monkeypatch):
    measures, run = [], _fusion.run
    monkeypatch.setattr(_fusion, "run", lambda operation: measures.append(operation.measure.name) or run(operation))
    pk.mmd_test(*torch.randn(2, 30, 64), "adaptive", permutations=9)
    assert measures == ["squared"]


def test_level():
    trials = [pk.mmd_test(blobs(12, 1), blobs(20, 1), "adaptive", permutations=19).pvalue for _ in range(200)]
    ranks = (20 * torch.stack(trials)).round()
    assert binomtest(int((ranks <= 1).sum()), 200, 0.05).pvalue > 1e-3
    assert kstest((ranks - torch.rand(200)) / 20, "uniform").pvalue > 1e-3


def test_power_on_four_tight_blobs():
    samples = [(blobs(150, 1), blobs(150, 2)) for _ in range(40)]
    fused, median = [
        sum(pk.mmd_test(*s, k, permutations=99).pvalue <= 0.05 for s in samples) for k in ("adaptive", None)
    ]
    assert fused >= 36 and median <= 8


def test_kernels_that_vanish_ties_and_nan():
    x, y = torch.randn(20, 2), torch.randn(20, 2) + 3
    assert pk.mmd_test(x, y, [pk.RBF(1e-9), 0 * pk.RBF(), pk.RBF(2.0)], permutations=99).pvalue == torch.tensor(0.01)
    assert pk.mmd_test(torch.ones(9, 2), torch.ones(9, 2), KERNELS[:2]) == (0, 1)
    assert pk.mmd_test(torch.zeros(900), torch.eye(900)[0], "adaptive", permutations=9).pvalue == 1
    x[3] = math.nan
    assert all(value.isnan() for value in pk.mmd_test(x, y, "adaptive"))


def test_the_result_keeps_its_null_distribution_when_saved():
    result, file = pk.mmd_test(*torch.randn(2, 9, 2), "adaptive", permutations=5), io.BytesIO()
    torch.save(result, file)
    with torch.serialization.safe_globals([pk.MMDTestResult]):
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for twin in (loaded, copy.deepcopy(result), result._replace(pvalue=result.pvalue.clone())):
        assert twin == result and len(twin) == 2 and torch.equal(twin.null_distribution, result.null_distribution)
    assert pk.MMDTestResult(*result).null_distribution is None


@pytest.mark.parametrize("form", [lambda t: t, torch.Tensor.numpy, lambda t: list(t[:, None])])
def test_scalars_are_points_of_one_feature(form):
    x, y = torch.randn(9), torch.randn(7)
    assert pk.mmd2(form(x), form(y)) == pk.mmd2(x[:, None], y[:, None]) == pk.mmd2(form(x), y[:, None])
    assert pk.median_distance(form(x)) == pk.median_distance(x[:, None])
    assert pk.mmd_test(form(x), form(y), generator=seeded()) == pk.mmd_test(x[:, None], y[:, None], generator=seeded())


def test_errors():
    x, y = torch.randn(2, 9, 2)
    for kernel, error, message in [
        ([], ValueError, "empty list"),
        ("median", TypeError, "or 'adaptive'"),
        ([pk.RBF(), None], TypeError, "must be a pairkit kernel"),
        ([pk.RBF(), pk.RBF(torch.ones(2, 1, 1))], ValueError, "no batches"),
    ]:
        with pytest.raises(error, match=message):
            pk.mmd_test(x, y, kernel)
    with pytest.raises(ValueError, match="all rows are equal"):
        pk.mmd_test(0 * x, 0 * y, "adaptive")
