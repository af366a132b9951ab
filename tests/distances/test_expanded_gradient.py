"""Gradients of wide points, which come from matrix products behind a guard."""

import numpy as np
import oracle
import pytest
import torch
from oracle import DATA, FLOATS, assert_row_gradient, eps, sample, wide

import pairkit as pk

SOME = slice(None, None, 19)


def with_close_pairs(kind, n, m, d, dtype):
    """Few enough for the guard to repair them one by one."""
    x, y = sample(kind, n, m, d, dtype)
    y[0], y[19], y[-1] = x[0], x[38] * (1 + 4 * eps(dtype)), x[19] * 1.01
    return x.requires_grad_(), y.requires_grad_()


def assert_gradient(gradient, own, other, weights, slope=oracle.norm_gradient):
    terms = wide(weights[SOME])[..., None] * slope(oracle.differences(own[SOME], other))
    assert_row_gradient(gradient[SOME], terms, -2)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("kind", DATA)
def test_euclidean(isa, kind, dtype):
    x, y = with_close_pairs(kind, 131, 290, 101, dtype)
    # Equal weights round the same way at every step of a sum.
    for upstream in (torch.randn(131, 290, dtype=dtype), torch.full((131, 290), 0.1, dtype=dtype)):
        of_x, of_y = torch.autograd.grad(pk.cdist(x, y), (x, y), upstream)
        assert_gradient(of_x, x, y, upstream)
        assert_gradient(of_y, y, x, upstream.T)


@pytest.mark.parametrize("d", [47, 48, 49, 112, 129, 257, 600])
def test_one_side_and_one_set(isa, threads, d):
    x, y = with_close_pairs("shifted", 150, 150, d, FLOATS[d % 2])
    upstream = torch.randn(150, 150, dtype=x.dtype)
    assert_gradient(*torch.autograd.grad(pk.cdist(x, y.detach()), x, upstream), x, y, upstream)
    assert_gradient(*torch.autograd.grad(pk.cdist(x.detach(), y), y, upstream), y, x, upstream.T)
    assert_gradient(*torch.autograd.grad(pk.cdist(x), x, upstream), x, x, upstream + upstream.T)
    above = pk.condense(upstream)
    assert_gradient(*torch.autograd.grad(pk.pdist(x), x, above), x, x, pk.squareform(above))


@pytest.mark.parametrize("dtype", FLOATS)
def test_measures_of_the_squared_distance(isa, dtype):
    x, y = with_close_pairs("shifted", 140, 133, 100, dtype)
    upstream = torch.randn(140, 133, dtype=dtype)

    def rbf_slope(differences):
        return -differences / 400 * np.exp(-(differences**2).sum(-1, keepdims=True) / 800)

    for result, slope in [(pk.cdist(x, y, metric="sqeuclidean"), lambda v: 2 * v), (pk.RBF(20.0)(x, y), rbf_slope)]:
        of_x, of_y = torch.autograd.grad(result, (x, y), upstream)
        assert_gradient(of_x, x, y, upstream, slope)
        assert_gradient(of_y, y, x, upstream.T, slope)

    x, y = with_close_pairs("plain", 140, 133, 100, dtype)
    (gradient,) = torch.autograd.grad(pk.cdist(x, y, metric="cosine"), x, upstream)
    lengths = oracle.norm(wide(x[SOME]))
    turn = oracle.cosines(x[SOME], y)[..., None] * oracle.unit_rows(x[SOME])[:, None] - oracle.unit_rows(y)
    expected = (wide(upstream[SOME])[..., None] * turn).sum(1) / lengths[:, None]
    bound = 64 * eps(dtype) * np.abs(wide(upstream[SOME])).sum(1) / lengths
    assert (oracle.norm(wide(gradient[SOME]) - expected) <= bound).all()


@pytest.mark.parametrize(("n", "m"), [(24, 400), (400, 25), (530, 97), (300, 520)])
def test_rows_that_are_gathered_around_tiles_that_are_not(isa, threads, n, m):
    x, y = sample("plain", n, m, 70, torch.float32)
    # A tight cluster sends some tiles of a panel to the differences.
    x[n // 3 : n // 2], y[:20] = 9 + 0.01 * x[n // 3 : n // 2], 9 + 0.01 * y[:20]
    upstream = torch.randn(n, m)
    of_x, of_y = torch.autograd.grad(pk.cdist(x.requires_grad_(), y.requires_grad_()), (x, y), upstream)
    assert_gradient(of_x, x, y, upstream)
    assert_gradient(of_y, y, x, upstream.T)


@pytest.mark.parametrize("spread", [0.3, 0.03, 1e-4])
@pytest.mark.parametrize("pulled", ["all", "close", "one row's close"])
def test_close_pairs_take_only_what_the_others_leave_of_the_bound(isa, pulled, spread):
    labels = torch.arange(400) % 10
    x, y = (torch.randn(10, 80)[labels] + spread * torch.randn(400, 80)).split([190, 210])
    together = labels[:190, None] == labels[190:]
    upstream = together + 1e-6 if pulled == "close" else torch.full((190, 210), 0.1)
    if pulled == "one row's close":
        upstream[19], upstream[:, 38] = together[19], together[:, 38]
    of_x, of_y = torch.autograd.grad(pk.cdist(x.requires_grad_(), y.requires_grad_()), (x, y), upstream)
    assert_gradient(of_x, x, y, upstream)
    assert_gradient(of_y, y, x, upstream.T)


@pytest.mark.parametrize(
    ("metric", "slope", "size"), [("sqeuclidean", lambda v: 2 * v, 1e37), ("euclidean", oracle.norm_gradient, 1e33)]
)
def test_incoming_gradients_whose_sum_overflows_beside_terms_in_range(isa, metric, slope, size):
    x, y = (1e-6 * torch.randn(2, 200, 64)).requires_grad_()
    upstream = torch.full((200, 200), size)
    of_x, of_y = torch.autograd.grad(pk.cdist(x, y, metric=metric), (x, y), upstream)
    assert_gradient(of_x, x, y, upstream, slope)
    assert_gradient(of_y, y, x, upstream, slope)


@pytest.mark.parametrize("dtype", FLOATS)
def test_small_weights_are_not_lost_beside_a_large_one(isa, threads, dtype):
    x, y, upstream = (
        torch.zeros(256, 48, dtype=dtype),
        torch.zeros(40, 48, dtype=dtype),
        torch.zeros(256, 40, dtype=dtype),
    )
    y[0, 0], upstream[:, 0], upstream[0, 0] = 1, 0.499 * eps(dtype), 1
    (gradient,) = torch.autograd.grad(pk.cdist(x, y.requires_grad_(), metric="sqeuclidean"), y, upstream)
    # The share of the bound that the products' sums may take, before a close pair multiplies it.
    assert abs(wide(gradient)[0, 0] / (2 * wide(upstream)[:, 0].sum()) - 1) <= 15 * eps(dtype)
