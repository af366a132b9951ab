"""Small inputs on which the usual ways to compute kernels and MMD go wrong."""

import math

import numpy as np
import oracle
import pytest
import torch
import torch.nn.functional as F
from kernel_oracle import FAMILIES, Exact, assert_mmd, mmd_weights

import pairkit as pk

EPS = oracle.eps(torch.float32)
widths = pytest.mark.parametrize("d", [1, 70])


def widened(column, d):
    """The same distances, at a width where other algorithms take over."""
    return F.pad(column.reshape(-1, 1), (0, d - 1), value=3.0)


@pytest.mark.parametrize(
    ("points", "name", "lengthscale", "noise"),
    [
        (torch.linspace(0, 1000, 700), "RBF", 5.0, 1e-3),
        (torch.cat([torch.linspace(0, 10, 200), torch.linspace(1000, 1010, 200)]), "Matern 2.5", 1.0, 0.01),
    ],
    ids=["long series", "two far clusters"],
)
def test_a_gp_covariance_factorises_and_agrees_with_float64(engine, points, name, lengthscale, noise):
    x, family = points[:, None], FAMILIES[name]
    factor = torch.linalg.cholesky(family.make(lengthscale)(x) + noise * torch.eye(len(x)))
    exact = torch.tensor(Exact(family, x, x, lengthscale).value.astype(float)) + noise * torch.eye(len(x))
    expected = torch.linalg.cholesky(exact)
    assert factor.diagonal().log().sum().item() == pytest.approx(expected.diagonal().log().sum().item(), rel=1e-4)
    torch.testing.assert_close(factor.double(), expected, atol=32 * EPS / noise, rtol=0)


@widths
@pytest.mark.parametrize("rows", [3, 30, 140])
def test_a_small_gap_among_spread_points(engine, rows, d):
    x = torch.linspace(0, 11600, rows)
    x[-2] = x[-1] - 0.5
    assert pk.Matern()(widened(x, d))[-1, -2].item() == pytest.approx(0.828649, abs=1e-6)


@pytest.mark.parametrize(("rows", "d"), [(5, 3), (40, 10), (130, 64)])
def test_the_diagonal_of_a_rough_ard_kernel_is_one(engine, rows, d):
    x, kernel = 10 * torch.randn(rows, d), pk.Matern(torch.rand(d) + 0.1, nu=0.5)
    assert (kernel(x).diagonal() == 1).all()
    assert (kernel(x, x.clone()).diagonal() == 1).all()


def test_a_higher_matern_order(engine):
    assert pk.Matern(nu=3.5)(torch.zeros(1, 1), torch.ones(1, 1)).item() == pytest.approx(0.544942, abs=1e-6)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(("n", "m", "d"), [(5, 4, 2), (30, 70, 5)])
def test_a_nan_row_spoils_only_its_pairs(engine, name, n, m, d):
    x, y, kernel = torch.randn(n, d), torch.randn(m, d), FAMILIES[name].make(2.0)
    expected = kernel(x, y)
    x[2, 1] = expected[2] = math.nan
    torch.testing.assert_close(kernel(x, y), expected, equal_nan=True, atol=0, rtol=0)


@pytest.mark.parametrize("rows", [8, 32])
def test_mmd_with_a_very_wide_kernel(engine, rows):
    x, y = torch.randn(2, rows, 2)
    pooled = torch.cat([x, y])
    expected = (mmd_weights(rows, rows) * Exact(FAMILIES["RBF"], pooled, pooled, 0.5e6**0.5).centred).sum()
    assert pk.mmd2(x, y, pk.RBF(gamma=1e-6)).item() == pytest.approx(float(expected), rel=1e-4, abs=0)


@pytest.mark.parametrize("kernel", [pk.RBF(), pk.Matern(), pk.Polynomial()], ids=repr)
def test_biased_mmd_of_nearly_equal_samples_is_not_negative(engine, kernel):
    x = torch.randn(24, 32, 2)
    y = x + 1e-4 * torch.randn_like(x)
    assert (pk.mmd2(x, y, kernel) >= 0).all()
    assert all(pk.mmd2(a, b, kernel) >= 0 for a, b in zip(x[:8], y[:8], strict=True))


@pytest.mark.parametrize(("rows", "d"), [(6, 8), (64, 8), (64, 64)])
def test_mmd_at_an_offset_is_as_at_the_origin(engine, rows, d):
    x, y = torch.randn(2, rows, d) + 3000
    pooled, lengthscale = torch.cat([x, y]) - 3000, d**0.5
    centred = Exact(FAMILIES["RBF"], pooled, pooled, lengthscale).centred
    assert_mmd(pk.mmd2(x, y, pk.RBF(lengthscale)), mmd_weights(rows, rows), centred)


@pytest.mark.parametrize("rows", [5, 40])
def test_the_median_of_mostly_tied_points(backend, rows):
    x, y = torch.zeros(2, rows, 3)
    with pytest.raises(ValueError, match="all rows are equal"):
        pk.mmd2(x, y)
    y[0, 0] = 2
    assert pk.median_distance(x, y) == 2
    assert pk.mmd2(x, y).item() == pytest.approx(-2 * np.expm1(-0.5) / rows**2, rel=1e-5)


@pytest.mark.parametrize("dtype", oracle.FLOATS)
@pytest.mark.parametrize("rows", [1, 30])
@pytest.mark.parametrize(("nu", "expected"), [(1.5, 3), (2.5, 5 / 3), (3.5, 7 / 5), (math.inf, 1)])
def test_the_mixed_second_derivative_at_coincident_points(engine, nu, expected, rows, dtype):
    x = torch.randn(rows, 1, dtype=dtype, requires_grad=True)
    y = x.detach().clone().requires_grad_()
    (slope,) = torch.autograd.grad(pk.Matern(nu=nu)(x, y).diagonal().sum(), x, create_graph=True)
    assert (slope == 0).all()
    torch.testing.assert_close(torch.autograd.grad(slope.sum(), y)[0], torch.full_like(y, expected))


@pytest.mark.parametrize("rows", [1, 30])
@pytest.mark.parametrize(("start", "expected"), [(0.0, -0.086256), (math.log(math.e - 1), -0.343666)])
def test_the_second_derivative_in_a_raw_lengthscale(engine, start, expected, rows):
    raw = torch.tensor(start, requires_grad=True)
    value = pk.RBF(F.softplus(raw))(torch.zeros(rows, 1), torch.ones(rows, 1)).mean()
    (slope,) = torch.autograd.grad(value, raw, create_graph=True)
    assert torch.autograd.grad(slope, raw)[0].item() == pytest.approx(expected, abs=1e-6)
