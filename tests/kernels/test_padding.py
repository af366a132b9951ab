"""Rows of weight 0, columns of bias -inf, and results that are masked afterwards."""

import math
from functools import partial

import naive
import pytest
import torch
from footprint import peak_mib
from scipy.spatial.distance import pdist
from torch.testing import assert_close

import pairkit as pk
from pairkit._dispatch import modes

KERNELS = {
    "default": lambda size: None,
    "RBF": lambda size: pk.RBF(size),
    "heavy tail": lambda size: pk.RationalQuadratic(size, alpha=size[0]),
    "Energy": lambda size: size[0] * pk.Energy(),
    "Polynomial": lambda size: pk.Polynomial(8, gamma=size[0] / 8),
    "sum": lambda size: pk.Matern(size) + size[0] * pk.Laplacian(),
}
fillers = pytest.mark.parametrize("filler", [math.nan, math.inf, -3e38])


@pytest.fixture(params=["inspected", "uninspected"])
def inspection(request, monkeypatch):
    if request.param == "uninspected":  # as on a device
        monkeypatch.setattr(modes, "is_readable", lambda tensor: False)


def with_gradients(function, *inputs):
    leaves = [tensor.detach().clone().requires_grad_() for tensor in inputs]
    value = function(*leaves)
    return value, *torch.autograd.grad(value.sum(), leaves, materialize_grads=True)


def scattered(values, kept):
    return values.new_zeros(len(kept), *values.shape[1:]).index_put((kept,), values)


def test_a_far_row_of_weight_zero_leaves_the_median_alone():
    x, y, weights = [[0.0], [2], [500]], [[1.0], [4], [500]], [1, 1, 0]
    assert pk.mmd2(x, y, x_weights=weights, y_weights=weights).item() == pytest.approx(0.2122, abs=1e-4)


@fillers
@pytest.mark.parametrize("name", KERNELS)
def test_padding_reaches_neither_the_sum_nor_a_gradient(engine, inspection, name, filler):
    def mmd(x, y, weights, size):
        return pk.mmd2(x, y, KERNELS[name](size), unbiased=filler > 0, x_weights=weights)

    x, y, size, kept = torch.randn(9, 2), torch.randn(7, 2), 1 + torch.rand(2), torch.arange(9) % 3 > 0
    x[~kept], weights = filler, (0.5 + torch.rand(9)) * kept
    value, of_x, of_y, of_weights, of_size = with_gradients(mmd, x[kept], y, weights[kept], size)
    expected = value, scattered(of_x, kept), of_y, scattered(of_weights, kept), of_size
    assert_close(with_gradients(mmd, x, y, weights, size), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("degree", "filler"), [(3, 1e7), (30, 100.0)])
@pytest.mark.parametrize("gamma", [None, torch.tensor(0.5)])
def test_padding_that_only_a_polynomial_overflows_on(degree, filler, gamma):
    x, y, kernel = torch.rand(5, 2), torch.rand(4, 2), pk.Polynomial(degree, gamma=gamma)
    x[4] = filler
    assert_close(pk.mmd2(x, y, kernel, x_weights=[1, 1, 1, 1, 0]), pk.mmd2(x[:4], y, kernel))


@pytest.mark.parametrize("unit", [1e-30, 1.0, 1e30])
@pytest.mark.parametrize("unbiased", [False, True])
def test_an_ordinary_row_gives_its_zero_weight_a_gradient(engine, inspection, unbiased, unit):
    x, y = unit * torch.randn(2, 6, 2).double()
    x[5], weights = math.nan, torch.tensor([0, 1, 2, 0, 1, 0]).double()
    ours = with_gradients(lambda w: pk.mmd2(x, y, pk.RBF(unit), unbiased=unbiased, x_weights=w), weights)
    kernel = partial(naive.rbf, lengthscale=unit)
    value, gradient = with_gradients(lambda w: naive.mmd2(x[:5], y, kernel, unbiased, w), weights[:5])
    assert_close(ours, (value, torch.cat([gradient, torch.zeros(1)])))


@pytest.mark.parametrize(("rows", "batched_points"), [(12, True), (12, False), (2600, True)])
def test_each_batch_entry_has_the_median_of_its_own_rows(inspection, rows, batched_points):
    x, y = torch.randn(2, rows, 2).double(), torch.randn(5, 2).double() + 1
    kept = torch.rand(2, rows) < torch.tensor([[0.4], [0.9]])  # of 2600, fewer and more than are subsampled
    x = x.masked_fill(~kept[..., None], math.nan) if batched_points else x[0]
    expected = torch.stack([pk.mmd2(entry[mask], y) for entry, mask in zip(x.expand(2, -1, -1), kept, strict=True)])
    assert_close(pk.mmd2(x, y, x_weights=kept), expected, rtol=1e-12, atol=0)
    assert_close(pk.mmd2(x.expand(2, -1, -1)[1], y, x_weights=kept[1]), expected[1], rtol=1e-12, atol=0)


def test_the_few_rows_that_differ_are_found_among_those_that_count():
    x, weights = torch.zeros(1, 4500, 1), torch.ones(1, 4500)
    x[0, :100], weights[0, :100] = 50, 0
    x[0, [102, 4000, 4301], 0] = torch.tensor([1.0, 2, 3])
    assert_close(pk.mmd2(x, x[:, 100:101], x_weights=weights), pk.mmd2(x[:, 100:], x[:, 100:101]), rtol=1e-5, atol=0)


def test_all_the_rows_that_count_are_equal():
    assert pk.mmd2([[1.0], [5.0]], [[1.0]], x_weights=[1, 0]) == 0


def test_a_distant_row_gives_its_zero_weight_a_gradient():
    weights = torch.tensor([1.0, 0, 1], requires_grad=True)
    pk.mmd2(
        torch.tensor([[0.0], [3e7], [1e4]]), torch.tensor([[0.0], [2e4]]), pk.Energy(), x_weights=weights
    ).backward()
    assert weights.grad[1].item() == pytest.approx(-1e4, abs=64 * 2**-23 * 3e7)


def bootstrap(count):
    x, weights = torch.randn(500, 4), torch.poisson(torch.ones(count, 500))
    pk.mmd2(x, x + 1, x_weights=weights[:2])
    return lambda: pk.mmd2(x, x + 1, x_weights=weights)


def test_a_bootstrap_holds_the_distances_of_one_resample():
    assert peak_mib(bootstrap, 50) < 32


@pytest.mark.parametrize("mode", ["compile", "vmap", "export"])
def test_padding_where_no_value_can_be_read(mode):
    class Masked(torch.nn.Module):
        def forward(self, x, y, weights):
            kernel = pk.RBF() + pk.Laplacian()
            return pk.mmd2(x, y, x_weights=weights), pk.kernel_logsumexp(y, x, kernel, bias=weights.log())

    x, y, weights = torch.randn(1, 6, 2), torch.randn(1, 4, 2), torch.tensor([[0.0, 1, 1, 1, 1, 1]])
    x[0, 0] = math.nan
    distances = sorted(pdist(torch.cat([x[0, 1:], y[0]])))
    expected = (
        naive.mmd2(x[:, 1:], y, partial(naive.rbf, lengthscale=distances[(len(distances) - 1) // 2])),
        (naive.rbf(y, x[:, 1:]) + naive.laplacian(y, x[:, 1:])).sum(-1).log(),
    )
    function = {
        "compile": lambda: torch.compile(Masked(), backend="aot_eager", fullgraph=True),
        "vmap": lambda: torch.vmap(Masked()),
        "export": lambda: torch.export.export(Masked(), (x, y, weights)).module(),
    }[mode]()
    assert_close(function(x, y, weights), expected)


@fillers
@pytest.mark.parametrize("name", ["RBF", "heavy tail", "sum"])
def test_a_bias_of_minus_infinity_leaves_out_any_column(engine, inspection, name, filler):
    def logsumexp(x1, x2, bias, size):
        return pk.kernel_logsumexp(x1, x2, KERNELS[name](size), bias=bias)

    x1, x2, bias, size = torch.randn(4, 2), torch.randn(9, 2), torch.randn(9), 1 + torch.rand(2)
    kept = torch.arange(9) % 3 > 0
    x2[~kept], bias[~kept] = filler, -math.inf
    value, of_x1, of_x2, of_bias, of_size = with_gradients(logsumexp, x1, x2[kept], bias[kept], size)
    expected = value, of_x1, scattered(of_x2, kept), scattered(of_bias, kept), of_size
    assert_close(with_gradients(logsumexp, x1, x2, bias, size), expected)


def test_one_set_with_a_bias_for_each_batch_entry(engine):
    x, bias = torch.randn(5, 2), torch.zeros(2, 5)
    x[4], bias[0, 4] = math.nan, -math.inf
    expected = torch.full((2, 5), math.nan)
    expected[0, :4] = naive.rbf(x[:4], x[:4]).sum(-1).log()
    assert_close(pk.kernel_logsumexp(x, None, pk.RBF(), bias=bias), expected, equal_nan=True)


def test_a_masked_nan_row_of_several_passes_spares_the_scales(engine, inspection):
    x1, x2 = torch.randn(2, 5, 2).double()
    x1[4] = math.nan

    def ours(scales):
        values = pk.kernel_logsumexp(x1, x2, scales[0] * pk.RBF() + scales[1] * pk.Laplacian())
        assert values[4].isnan()
        return values[:4]

    def expected(scales):
        return (scales[0] * naive.rbf(x1[:4], x2) + scales[1] * naive.laplacian(x1[:4], x2)).sum(-1).log()

    scales = torch.tensor([0.5, 2]).double()
    assert_close(with_gradients(ours, scales), with_gradients(expected, scales))


@pytest.mark.parametrize("bad", [[0, 0, 0], [1, 0, 0], [1, -1, 1], [1, math.inf, 1], [1, math.nan, 1]])
def test_a_masked_entry_of_unchecked_weights_has_a_gradient_of_zero(bad):
    x, y = torch.randn(2, 3, 2).double()
    weights = torch.tensor([[1, 2, 3], bad]).double()
    mapped = torch.vmap(lambda w: pk.mmd2(x, y, pk.RBF(), unbiased=True, x_weights=w))
    assert mapped(weights)[1].isnan()
    expected = with_gradients(lambda w: naive.mmd2(x, y, naive.rbf, True, w[0]), weights)
    assert_close(with_gradients(lambda w: mapped(w)[0], weights), expected)
