"""Kernel values and gradients against the promised bounds."""

import math

import mpmath
import numpy as np
import oracle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kernel_oracle import FAMILIES, Exact, rational_quadratic, typical_lengthscale
from oracle import FLOATS, assert_row_gradient, assert_within, eps, wide
from sklearn.gaussian_process import kernels as gp
from sklearn.metrics import pairwise

import pairkit as pk

dtypes = pytest.mark.parametrize("dtype", FLOATS, ids=str)
families = pytest.mark.parametrize("name", FAMILIES)


def check(family, x, y, lengthscale):
    """The values, and the gradients of both sets of points."""
    x, y, exact = x.clone().requires_grad_(), y.clone().requires_grad_(), Exact(family, x, y, lengthscale)
    values, upstream = family.make(lengthscale)(x, y), torch.randn(len(x), len(y), dtype=x.dtype)
    assert_within(values, exact.value, 32 * eps(x.dtype))
    assert (values <= 1).all()
    assert (values[torch.from_numpy(exact.s == 0)] == 1).all()
    values.backward(upstream)
    terms = exact.terms(wide(upstream))
    exact.assert_gradient(x.grad, terms, -2)
    exact.assert_gradient(y.grad, -terms, -3)


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5, 3.5, 20.5])
def test_the_matern_oracle_agrees_with_the_bessel_form(nu):
    def bessel(s):
        a = mpmath.sqrt(2 * nu * s)
        return mpmath.log(2 ** (1 - mpmath.mpf(nu)) / mpmath.gamma(nu) * a**nu * mpmath.besselk(nu, a))

    family, squares = FAMILIES[f"Matern {nu}"], np.array([1e-9, 0.3, 50.0], oracle.Wide)
    with mpmath.workdps(50):
        for s, log, slope in zip(squares, family.log(squares), family.log_slope(squares), strict=True):
            s, step = mpmath.mpf(float(s)), mpmath.mpf("1e-22")
            assert abs(mpmath.mpf(str(log)) / bessel(s) - 1) < 1e-17
            assert abs(mpmath.mpf(str(slope)) * 2 * step / (bessel(s + step) - bessel(s - step)) - 1) < 1e-17


def test_values_agree_with_scikit_learn(engine):
    x, y, ard = np.random.default_rng(0).normal(size=(20, 4)), np.eye(4), np.array([0.5, 1, 2, 3])
    cases = [
        (pk.RBF(), gp.RBF()(x, y)),
        (pk.RBF(ard), gp.RBF(ard)(x, y)),
        (pk.RBF(gamma=0.3), pairwise.rbf_kernel(x, y, gamma=0.3)),
        *[(pk.Matern(ard, nu=nu), gp.Matern(ard, nu=nu)(x, y)) for nu in (*np.arange(0.5, 21), math.inf)],
        (pk.RationalQuadratic(1.5, alpha=0.7), gp.RationalQuadratic(1.5, 0.7)(x, y)),
        (pk.Laplacian(4), pairwise.laplacian_kernel(x, y, gamma=0.25)),
        (pk.Polynomial(), pairwise.polynomial_kernel(x, y)),
        (pk.Polynomial(2, gamma=0.4, coef0=0), pairwise.polynomial_kernel(x, y, 2, 0.4, 0)),
        (pk.Energy(), -pairwise.euclidean_distances(x, y)),
        (2 * pk.RBF(3) + pk.Matern(ard) * 0.5, (2 * gp.RBF(3) + 0.5 * gp.Matern(ard, nu=2.5))(x, y)),
    ]
    for kernel, expected in cases:
        np.testing.assert_allclose(kernel(x, y), expected, rtol=1e-12, atol=1e-14, err_msg=repr(kernel))


@dtypes
@families
def test_every_distance_from_zero_to_the_far_tail(engine, name, dtype):
    x = torch.cat([torch.zeros(1), torch.logspace(-12, 4, 300), torch.linspace(0, 20, 500)]).to(dtype)
    check(FAMILIES[name], x[:, None], torch.zeros(1, 1, dtype=dtype), 1.3)


@dtypes
@pytest.mark.parametrize("kind", oracle.DATA)
def test_every_kind_of_data(engine, kind, dtype):
    x, y = oracle.sample(kind, 13, 37, 9, dtype)
    for index, family in enumerate(FAMILIES.values()):
        typical = typical_lengthscale(x, y, family.p)
        check(family, x, y, typical * (0.5 + torch.rand(9, dtype=torch.float64)) if index % 2 else typical)


@dtypes
@pytest.mark.parametrize(
    ("kind", "n", "m", "d"),
    [
        ("clustered", 128, 129, 64),
        ("one large feature", 3, 4, 20_000),
        ("binary", 2, 3000, 3),
    ],
)
def test_wide_and_long_inputs(engine, kind, n, m, d, dtype):
    x, y = oracle.sample(kind, n, m, d, dtype)
    typical = 0.01 * d**0.5 if kind == "clustered" else typical_lengthscale(x[:4], y[:4], 2)
    check(FAMILIES["Matern 2.5"], x, y, typical * (0.5 + torch.rand(d, dtype=torch.float64)))


@given(st.sampled_from(list(FAMILIES)), st.sampled_from(FLOATS), st.integers(1, 70), st.integers(1, 35))
def test_with_itself_is_exactly_symmetric(engine, name, dtype, n, d):
    x, lengthscale = torch.randn(n, d, dtype=dtype, requires_grad=True), d * (0.1 + torch.rand(d))
    values, upstream = FAMILIES[name].make(lengthscale)(x), torch.randn(n, n, dtype=dtype)
    exact = Exact(FAMILIES[name], x, x, lengthscale)
    assert torch.equal(values, values.T)
    assert (values.diagonal() == 1).all()
    assert_within(values, exact.value, 32 * eps(dtype))
    terms = np.concatenate([exact.terms(wide(upstream)), exact.terms(wide(upstream.T))], 1)
    assert_row_gradient(torch.autograd.grad(values, x, upstream)[0], terms, -2, np.tile(exact.counts(), 2))


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [(torch.float32, s) for s in (1e-36, 1e-19, 1e-9, 1e9, 1e19, 1e36)] + [(torch.float64, s) for s in (1e-300, 1e300)],
    ids=str,
)
def test_extreme_lengthscales_with_points_to_match(engine, dtype, scale):
    x, y = (scale * torch.randn(2, 7, 3, dtype=torch.float64)).to(dtype)
    for family in FAMILIES.values():
        check(family, x, y, scale)
        check(family, x, y, scale * torch.tensor([0.7, 1.0, 3.0], dtype=torch.float64))


@dtypes
@pytest.mark.parametrize("lengthscale", [1e-200, 1e-40, 1e-9, 1e9, 1e40, 1e300])
def test_extreme_lengthscales_with_ordinary_points(engine, lengthscale, dtype):
    x = torch.randn(6, 3, dtype=dtype)
    for name in ("RBF", "Matern 0.5", "Matern 2.5", "Matern 20.5", "Laplacian"):
        check(FAMILIES[name], x, x, lengthscale)


@dtypes
def test_each_feature_may_have_its_own_extreme(engine, dtype):
    lengthscale = torch.tensor([1e-30, 1.0, 1e30], dtype=torch.float64)
    x, y = (lengthscale * torch.randn(2, 7, 3)).to(dtype)
    exact = Exact(FAMILIES["RBF"], x, y, lengthscale)
    assert_within(pk.RBF(lengthscale)(x, y), exact.value, 32 * eps(dtype))


@dtypes
@pytest.mark.parametrize("pair", [(1.0, 3.0), (1.0, 1e-17), (1e30, 1e14), (1e-30, 1e-14), (1.0, 1e-25), (1e-30, 1.0)])
def test_a_sum_whose_lengthscales_cannot_be_inspected_is_right_or_nan(engine, pair, dtype):
    x = torch.cat([length * torch.randn(4, 3, dtype=dtype) for length in pair])
    expected = sum(Exact(FAMILIES["RBF"], x, x, length).value for length in pair)
    first, second = torch.tensor(pair, dtype=torch.float64)[:, None]
    both = torch.vmap(lambda a, b: (pk.RBF(a) + pk.RBF(gamma=0.5 / b**2))(x))(first, second)
    one = torch.vmap(lambda a: (pk.RBF(a) + pk.RBF(pair[1]))(x))(first)
    # An extreme number can be seen, and gets a pass of its own.
    for values, shared in ((both[0], True), (one[0], 2**-30 <= pair[1] <= 2**30)):
        if shared and dtype is torch.float32 and max(pair) / min(pair) > 2**60:
            assert values.isnan().all()
        else:
            assert_within(values, expected, 32 * eps(dtype) * 2)


@pytest.mark.parametrize("gamma", [1e-60, 1e60])
def test_an_extreme_gamma(engine, gamma):
    x, y = torch.randn(2, 7, 3) * gamma**-0.5
    exact = Exact(FAMILIES["RBF"], x, y, (2 * gamma) ** -0.5)
    assert_within(pk.RBF(gamma=gamma)(x, y), exact.value, 32 * eps(torch.float32))


@pytest.mark.parametrize(("alpha", "spread"), [(2.0**-7, 1e25), (2.0**-140, 1.0), (2.0**140, 1.0)])
def test_rational_quadratic_at_its_extremes(engine, alpha, spread):
    x, y = spread * torch.randn(2, 7, 3)
    check(rational_quadratic(alpha), x, y, 1.0)


@families
def test_far_outliers_leave_every_gradient_finite(engine, name):
    x = torch.tensor([[0.0, 1.0], [1.0, 0.0], [1e30, 0.0]], requires_grad=True)
    for lengthscale in (torch.tensor(1.0, requires_grad=True), torch.ones(2, requires_grad=True)):
        kernel = FAMILIES[name].make(lengthscale)
        expected = torch.autograd.grad(kernel(x.double()).sum(), (x, lengthscale))
        assert all(gradient.isfinite().all() for gradient in expected)
        torch.testing.assert_close(torch.autograd.grad(kernel(x).sum(), (x, lengthscale)), expected)


@dtypes
@families
@pytest.mark.parametrize("shape", [(), (5,)], ids=["scalar", "ard"])
def test_gradients_of_the_lengthscale_and_the_scale(engine, name, shape, dtype):
    x, y = oracle.sample("shifted", 50, 300, 5, dtype)
    lengthscale, scale = ((1 + torch.rand(size, dtype=dtype)).requires_grad_() for size in (shape, ()))
    upstream, exact = torch.rand(50, 300, dtype=dtype), Exact(FAMILIES[name], x, y, lengthscale)
    (scale * FAMILIES[name].make(lengthscale))(x, y).backward(upstream)
    by_lengthscale = -exact.terms(wide(scale) * wide(upstream)) * exact.scaled
    oracle.assert_relative(lengthscale.grad, by_lengthscale.sum((0, 1) if shape else None), 64)
    oracle.assert_relative(scale.grad, (wide(upstream) * exact.value).sum(), 64)


@dtypes
@pytest.mark.parametrize("alpha", [0.125, 2.0, 4096.0])
def test_the_gradient_of_alpha(engine, alpha, dtype):
    x, y = oracle.sample("plain", 20, 40, 3, dtype)
    parameter = torch.tensor(alpha, dtype=dtype, requires_grad=True)
    pk.RationalQuadratic(alpha=parameter)(x, y).sum().backward()
    exact = Exact(rational_quadratic(alpha), x, y, 1.0)
    t = exact.s / (2 * alpha)
    terms = exact.value * (t / (1 + t) - np.log1p(t))
    # The oracle's own subtraction cancels, as does that of the formula in float64.
    cancellation = 4 * eps(torch.float64) * (exact.value * np.log1p(t)).sum()
    assert_within(parameter.grad, terms.sum(), 64 * eps(dtype) * np.abs(terms).sum() + cancellation)


@dtypes
@pytest.mark.parametrize(("degree", "d"), [(1, 3), (3, 2048), (8, 20), (1024, 5)])
def test_polynomial(engine, degree, d, dtype):
    x, y = (points / points.norm(dim=1, keepdim=True) for points in oracle.sample("shifted", 9, 40, d, dtype))
    gamma, coef0 = (torch.tensor(value, dtype=dtype, requires_grad=True) for value in (0.7, 0.3))
    values = pk.Polynomial(degree, gamma=gamma, coef0=coef0)(x.requires_grad_(), -y if degree < 9 else y)
    others = wide(-y if degree < 9 else y)
    base, bound = oracle.matmul(wide(gamma) * wide(x), others.T) + wide(coef0), 32 * eps(dtype) * degree
    assert_within(values, base**degree, bound)
    values.sum().backward()
    slope = degree * base ** (degree - 1)
    assert_within(coef0.grad, slope.sum(), bound * degree * values.numel())
    assert_within(gamma.grad, (slope * oracle.matmul(wide(x), others.T)).sum(), bound * degree * values.numel())
    assert_within(x.grad, oracle.matmul(wide(gamma) * slope, others), bound * degree * len(y))


@dtypes
@pytest.mark.parametrize("kind", ["shifted", "near duplicates", "huge", "tiny"])
def test_energy(engine, kind, dtype):
    x, y = oracle.sample(kind, 13, 37, 9, dtype)
    values = pk.Energy()(x.requires_grad_(), y)
    oracle.assert_relative(values, -oracle.distances(x, y))
    values.sum().backward()
    assert_row_gradient(x.grad, -oracle.norm_gradient(oracle.differences(x, y)), -2)


@dtypes
def test_a_sum_of_many_terms(engine, dtype):
    x, y = oracle.sample("shifted", 13, 37, 4, dtype)
    parts = [(0.25 * (index + 1), family, 2.0 ** (index - 3)) for index, family in enumerate(FAMILIES.values())]
    kernel, peak = sum(scale * family.make(length) for scale, family, length in parts), sum(part[0] for part in parts)
    exacts = [(scale, Exact(family, x, y, length)) for scale, family, length in parts]
    values = kernel(x.requires_grad_(), y)
    assert_within(values, sum(scale * exact.value for scale, exact in exacts), 32 * eps(dtype) * peak)
    assert (kernel(x).diagonal() == peak).all()
    values.sum().backward()
    terms = np.concatenate([exact.terms(scale) for scale, exact in exacts], 1)
    assert_row_gradient(x.grad, terms, -2, np.concatenate([exact.counts() for _, exact in exacts], 1))


@families
def test_second_derivatives_against_finite_differences(name):
    inputs = [(0.5 + torch.rand(shape).double()).requires_grad_() for shape in ((3, 2), (2, 2), (2,))]
    assert torch.autograd.gradgradcheck(lambda x, y, w: FAMILIES[name].make(w)(x, y), inputs, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_types_are_rounded_once(engine, dtype):
    x, y = oracle.sample("plain", 13, 37, 4, dtype)
    values = (pk.RBF(2.0) + pk.Laplacian(3.0))(x, y)
    expected = Exact(FAMILIES["RBF"], x, y, 2.0).value + Exact(FAMILIES["Laplacian"], x, y, 3.0).value
    assert values.dtype == dtype
    assert_within(values, expected, 0.501 * eps(dtype) * expected)
