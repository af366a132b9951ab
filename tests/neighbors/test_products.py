"""Searches by cosine and by inner product, which read the rows as they are."""

import numpy as np
import oracle
import pytest
import torch
from oracle import DATA, FLOATS, INF, wide
from torch.testing import assert_close

import pairkit as pk


def assert_nearest(found, expected, bound):
    distances, indices = found
    bound = np.broadcast_to(bound, expected.shape)
    chosen = indices.numpy()
    oracle.assert_within(distances, np.take_along_axis(expected, chosen, -1), np.take_along_axis(bound, chosen, -1))
    left_out = expected + bound
    np.put_along_axis(left_out, chosen, INF, -1)
    assert (left_out >= wide(distances[:, -1:])).all() and (distances.diff() >= 0).all()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("kind", DATA)
@pytest.mark.parametrize(("n", "m", "d"), [(2, 90, 700), (30, 60, 5)])
def test_cosine_against_the_oracle(engine, n, m, d, kind, dtype):
    x, y = oracle.sample(kind, n, m, d, dtype)
    x, y = x[x.any(-1)], y[y.any(-1)]
    for k in (4, len(y)):
        assert_nearest(pk.knn(x, y, k, metric="cosine"), 1 - oracle.cosines(x, y), 32 * oracle.eps(dtype))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("kind", [kind for kind in DATA if kind not in ("huge", "tiny", "uneven rows")])
@pytest.mark.parametrize(("n", "m", "d"), [(2, 90, 700), (30, 60, 5), (40, 50, 300)])
def test_products_against_the_oracle(engine, n, m, d, kind, dtype):
    x, y = oracle.sample(kind, n, m, d, dtype)
    expected, bound = (
        -oracle.matmul(wide(x), wide(y).T),
        32 * oracle.eps(dtype) * oracle.norm(wide(x))[:, None] * oracle.norm(wide(y)),
    )
    oracle.assert_within(pk.cdist(x, y, metric="negative_dot"), expected, bound)
    assert_nearest(pk.knn(x, y, 4, metric="negative_dot"), expected, bound)


def test_the_order_of_products(backend):
    y = torch.tensor([[torch.nan], [-INF], [0.0], [2.0], [-0.0], [INF], [-3.0]])
    distances, indices = pk.knn(torch.ones(1, 1), y, 7, metric="negative_dot")
    assert indices.tolist() == [[5, 3, 2, 4, 6, 1, 0]]
    assert not distances[0, 2:4].signbit().any()
    # The longest row is nearer to the others than they are to themselves.
    assert pk.knn(torch.tensor([[1.0], [2.0], [9.0]]), metric="negative_dot").indices.tolist() == [[2], [2], [1]]


@pytest.mark.parametrize("dtype", FLOATS)
def test_cosine_at_the_ends_of_the_range(engine, dtype):
    info, row = torch.finfo(dtype), torch.tensor([3.0, 0, 4], dtype=dtype)
    y = torch.stack([0 * row, row * (info.max / 4), row * info.tiny * info.eps, row * INF, -row, 7 * row])
    distances, indices = pk.knn(row[None], y, 6, metric="cosine")
    assert indices.tolist() == [[1, 2, 5, 4, 0, 3]]
    assert_close(distances[0], torch.tensor([0, 0, 0, 2, torch.nan, torch.nan], dtype=dtype), equal_nan=True)
    assert not distances[0, :3].any()


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_the_cosine_gradient_at_any_scale(isa, threads, scale):
    x, y = ((scale * torch.randn(rows, 37)).requires_grad_() for rows in (50, 200))
    distances, indices = pk.knn(x, y, 3, metric="cosine")
    upstream = torch.randn_like(distances)
    wide_x, wide_y = (side.detach().double().requires_grad_() for side in (x, y))
    exact = 1 - (wide_x / wide_x.norm(dim=1, keepdim=True)) @ (wide_y / wide_y.norm(dim=1, keepdim=True)).T
    expected = torch.autograd.grad(exact.gather(1, indices), (wide_x, wide_y), upstream.double())
    for ours, true in zip(torch.autograd.grad(distances, (x, y), upstream), expected, strict=True):
        assert_close(ours.double() * scale, true * scale, rtol=0, atol=8 * oracle.eps(torch.float32))
