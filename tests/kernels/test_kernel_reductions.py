"""kernel_matmul and kernel_logsumexp."""

import math

import naive
import numpy as np
import oracle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kernel_oracle import FAMILIES, Exact
from oracle import FLOATS, assert_row_gradient, assert_within, eps, wide

import pairkit as pk

dtypes = pytest.mark.parametrize("dtype", FLOATS, ids=str)


def check_matmul(name, x, y, columns):
    """y is None for x itself."""
    lengthscale, others = x.shape[1] * (0.5 + torch.rand(x.shape[1])), x if y is None else y
    v, upstream = torch.rand(len(others), columns, dtype=x.dtype), torch.rand(len(x), columns, dtype=x.dtype)
    for tensor in (x, others, v):
        tensor.requires_grad_()
    product = pk.kernel_matmul(x, y, v, FAMILIES[name].make(lengthscale))
    product.backward(upstream)
    exact, pull = Exact(FAMILIES[name], x, others, lengthscale), oracle.matmul(wide(upstream), wide(v).T)
    sizes = 64 * eps(x.dtype) * exact.value * exact.counts()
    assert_within(product, oracle.matmul(exact.value, wide(v)), oracle.matmul(sizes, wide(v)))
    assert_within(v.grad, oracle.matmul(exact.value.T, wide(upstream)), oracle.matmul(sizes.T, wide(upstream)))
    exact.assert_gradient(x.grad, exact.terms(pull + pull.T if y is None else pull), -2)
    if y is not None:
        exact.assert_gradient(y.grad, -exact.terms(pull), -3)


@given(
    st.sampled_from(list(FAMILIES)),
    st.sampled_from(FLOATS),
    st.integers(1, 70),
    st.none() | st.integers(1, 70),
    st.integers(1, 20),
    st.integers(1, 20),
)
def test_matmul_of_any_shape(engine, name, dtype, n, m, d, columns):
    x, y = oracle.sample("shifted", n, m or 1, d, dtype)
    check_matmul(name, x, y if m else None, columns)


@pytest.mark.parametrize(
    ("n", "m", "d", "columns"), [(300, None, 3, 1), (270, None, 2, 9), (2, 30_000, 2, 1), (300, 200, 2, 70)]
)
def test_matmul_over_many_tiles(engine, threads, n, m, d, columns):
    x, y = oracle.sample("binary", n, m or 1, d, torch.float32)
    check_matmul("RBF", x, y if m else None, columns)


def test_matmul_shapes_and_kernels(backend):
    x, y = torch.randn(3, 1, 5, 2).double(), torch.randn(4, 6, 2).double()
    kernel = pk.RBF(1 + torch.rand(4, 1, 2)) + 2 * pk.Polynomial() + pk.Energy()
    for shape in [(6,), (6, 1), (6, 0), (2, 1, 1, 6, 3)]:
        v = torch.randn(shape).double()
        torch.testing.assert_close(pk.kernel_matmul(x, y, v, kernel), kernel(x, y) @ v)
    v = torch.arange(18).view(3, 6).T
    torch.testing.assert_close(pk.kernel_matmul(x, y, v, kernel), kernel(x, y) @ v.double())
    assert torch.equal(pk.kernel_matmul(x, y[:, :0], v[:0], kernel), x.new_zeros(3, 4, 5, 3))
    assert pk.kernel_matmul(x.float(), y.float(), v.double(), kernel).dtype == torch.float32


@pytest.mark.parametrize("n", [5, 70])
def test_matmul_keeps_nan_to_its_row_and_column(engine, n):
    x, y, v = torch.randn(n, 2), torch.randn(40, 2), torch.randn(40, 3)
    expected = pk.kernel_matmul(x, y, v, pk.RBF())
    x[-1] = v[0, 1] = expected[-1] = expected[:, 1] = math.nan
    torch.testing.assert_close(pk.kernel_matmul(x, y, v, pk.RBF()), expected, equal_nan=True)


def log_sum(logs):
    peak = logs.max(-1)
    return peak + np.log(np.exp(logs - peak[:, None]).sum(-1))


@dtypes
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("gap", [0, 30, 1e4])
def test_logsumexp_far_into_the_tails(engine, name, gap, dtype):
    x, y = oracle.sample("plain", 20, 70, 3, dtype)
    x, bias = (x + gap).requires_grad_(), torch.randn(70, dtype=dtype, requires_grad=True)
    result = pk.kernel_logsumexp(x, y, FAMILIES[name].make(1.5), bias=bias)
    exact = Exact(FAMILIES[name], x, y, 1.5)
    logs = exact.log + wide(bias)
    expected = log_sum(logs)
    assert_within(result, expected, 32 * eps(dtype) * (1 + np.abs(expected)))
    result.sum().backward()
    shares = np.exp(logs - expected[:, None])
    assert_row_gradient(x.grad, shares[..., None] * exact.log_gradient(), -2, exact.counts())
    # However few digits the terms have left, each row's shares add up to 1.
    assert bias.grad.sum().item() == pytest.approx(20, rel=64 * eps(dtype))
    assert_within(bias.grad, shares.sum(0), 64 * eps(dtype) * (1 + shares * exact.counts()).sum(0))


@dtypes
@pytest.mark.parametrize("slope", [0, 1e-4, -1e-4])
def test_logsumexp_of_a_long_sorted_row(engine, threads, slope, dtype):
    x, y = torch.zeros(40, 1, dtype=dtype), torch.zeros(50_000, 1, dtype=dtype)
    bias = slope * torch.arange(50_000, dtype=dtype)
    expected = log_sum(wide(bias)[None]).repeat(40)
    oracle.assert_relative(pk.kernel_logsumexp(x, y, pk.RBF(), bias=bias), expected, 8)


def test_logsumexp_where_the_squared_distance_overflows(engine):
    x = torch.tensor([[1e30]], requires_grad=True)
    result = pk.kernel_logsumexp(x, torch.zeros(1, 1), pk.Matern(nu=0.5))
    assert (result.item(), torch.autograd.grad(result, x)[0].item()) == pytest.approx((-1e30, -1), rel=1e-6)


@pytest.mark.parametrize("scale", [1e-60, 1e60])
def test_logsumexp_with_a_scale_outside_float32(engine, scale):
    x, y = torch.randn(4, 2, requires_grad=True), torch.randn(5, 2)
    ours, plain = (pk.kernel_logsumexp(x, y, factor * pk.RBF()) for factor in (scale, 1))
    torch.testing.assert_close(ours, plain + math.log(scale))
    torch.testing.assert_close(*(torch.autograd.grad(result.sum(), x) for result in (ours, plain)), atol=1e-4, rtol=0)


def test_logsumexp_of_a_batched_sum(engine):
    x, bias = torch.randn(3, 30, 2).double().requires_grad_(), torch.randn(2, 1, 30).double().requires_grad_()
    w = torch.tensor([0.5, 2.0, 0.0], dtype=torch.float64, requires_grad=True)
    ours = pk.kernel_logsumexp(x, None, w[0] * pk.RBF(w[1]) + w[2] * pk.Matern() + pk.Laplacian(w[:2]), bias=bias)
    dense = w[0] * naive.rbf(x, x, w[1]) + w[2] * naive.matern52(x, x) + naive.laplacian(x, x, w[:2])
    expected = (dense.log() + bias[..., None, :]).logsumexp(-1)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(result.sum(), (x, bias, w)) for result in (ours, expected)))


def test_logsumexp_with_masked_and_missing_terms(engine):
    x, y = torch.randn(20, 2, requires_grad=True), torch.randn(60, 2)
    bias = torch.zeros(60).masked_fill(torch.arange(60) < 50, -math.inf)
    masked, expected = pk.kernel_logsumexp(x, y, pk.RBF(), bias=bias), pk.kernel_logsumexp(x, y[50:], pk.RBF())
    torch.testing.assert_close(masked, expected)
    torch.testing.assert_close(*(torch.autograd.grad(result.sum(), x) for result in (masked, expected)))
    for rows in (0, 50):
        nothing = pk.kernel_logsumexp(x, y[:rows], pk.RBF(), bias=bias[:rows])
        assert (nothing == -math.inf).all()
        assert (torch.autograd.grad(nothing.sum(), x)[0] == 0).all()
    assert (pk.kernel_logsumexp(x, y, pk.RBF(), bias=-bias) == math.inf).all()
    assert pk.kernel_logsumexp(x, y, pk.RBF(), bias=bias + math.nan).isnan().all()


def test_logsumexp_of_several_passes_with_a_row_of_no_terms(engine):
    x, y, lengthscale = torch.randn(4, 3).double().requires_grad_(), torch.randn(2, 3).double(), torch.arange(1, 4)
    bias = torch.tensor([[0, 0], [-math.inf, -math.inf], [0, math.inf]])
    kernel = pk.RBF(lengthscale) + pk.RBF()
    ours = pk.kernel_logsumexp(x, y, kernel, bias=bias[:2])
    expected = (naive.rbf(x, y, lengthscale) + naive.rbf(x, y)).sum(-1).log()
    torch.testing.assert_close(ours, torch.stack([expected, expected - math.inf]))
    torch.testing.assert_close(*(torch.autograd.grad(result.sum(), x) for result in (ours, expected)))
    assert (pk.kernel_logsumexp(x, y, kernel, bias=bias[2]) == math.inf).all()
    assert pk.kernel_logsumexp(x, y, kernel, bias=bias[0] + math.nan).isnan().all()


@pytest.mark.parametrize("inspected", [True, False])
@pytest.mark.parametrize("scales", [(0, 0, 1), (0, 2, 1), (3, 2, 0), (1e-200, 0, 1e-200)])
def test_logsumexp_of_several_passes_with_a_scale_of_zero(engine, scales, inspected):
    x, y = torch.randn(4, 3).double().requires_grad_(), torch.randn(6, 3).double()
    w = torch.tensor(scales, dtype=torch.float64, requires_grad=True)

    def call(w):
        return pk.kernel_logsumexp(x, y, w[0] * pk.RBF() + w[1] * pk.Matern() + w[2] * pk.Laplacian())

    ours = call(w) if inspected else torch.vmap(call)(w[None])[0]
    expected = (w[0] * naive.rbf(x, y) + w[1] * naive.matern52(x, y) + w[2] * naive.laplacian(x, y)).sum(-1).log()
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(result.sum(), (x, w)) for result in (ours, expected)))


@pytest.mark.parametrize(
    "call",
    [
        lambda x, kernel: kernel(x),
        lambda x, kernel: pk.kernel_matmul(x, None, x[:, 0], kernel),
        lambda x, kernel: pk.kernel_logsumexp(x, None, kernel),
        lambda x, kernel: pk.mmd2(x[:100], x[100:], kernel),
        lambda x, kernel: pk.grouped_mmd2(x, torch.arange(300) % 3, kernel, strata=torch.arange(300) < 250),
    ],
    ids=["dense", "matmul", "logsumexp", "mmd2", "grouped_mmd2"],
)
def test_backward_saves_no_matrix_and_repeats_its_bits(engine, threads, call):
    x, lengthscale, sizes = torch.randn(300, 3, requires_grad=True), torch.ones(3, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
        result = call(x, pk.Matern(lengthscale))
    assert max(sizes) <= x.numel()
    again = call(x, pk.Matern(lengthscale))
    first, second = ((value, *torch.autograd.grad(value.sum(), (x, lengthscale))) for value in (result, again))
    assert all(map(torch.equal, first, second))
