"""Small inputs on which the usual implementations go wrong, each with few rows and many, narrow and wide."""

import math
from functools import partial

import oracle
import pytest
import torch
from footprint import peak_mib
from oracle import INF, assert_relative, eps
from torch.nn.functional import pad
from torch.testing import assert_close

import pairkit as pk


@pytest.fixture(params=[(4, 3), (4, 200), (26, 3), (140, 72)], ids=lambda size: "{}x{}".format(*size))
def size(request):
    """Rows and width. Together they reach direct tiles, lanes along the features and the guarded expansion."""
    return request.param


def among_others(row, size, dtype=torch.float32):
    """The row, padded with zeros, followed by ordinary ones."""
    points = torch.randn(size, dtype=dtype)
    points[0] = pad(torch.tensor(row, dtype=dtype), (0, size[1] - len(row)))
    return points


def along_a_line(values, width):
    """The other features are constant, at the first value."""
    return torch.cat([values[:, None], values[:1].expand(len(values), width - 1)], 1)


def distance_of_first_rows(x, y, p=2):
    """By each function that gives it."""
    pooled = torch.cat([x[:1], y])
    ways = [pk.cdist(x, y, p)[0, 0], pk.cdist(pooled, p=p)[1, 0], pk.pdist(pooled, p)[0]]
    return torch.stack([*ways, pk.pairwise_distance(x, y, p, eps=0)[0]])


def assert_all_near(actual, expected, epsilons=32):
    assert_close(actual, torch.full_like(actual, expected), rtol=epsilons * eps(actual.dtype), atol=0, equal_nan=True)


def assert_gradients_of_first_rows(x, y, p, expected):
    expected = pad(torch.tensor([expected]), (0, x.shape[1] - len(expected), 0, len(x) - 1))
    inputs = x.requires_grad_(), y.requires_grad_()
    for distance in distance_of_first_rows(x, y, p):
        gradients = torch.autograd.grad(distance, inputs, retain_graph=True)
        assert_close(gradients, (expected, -expected), rtol=64 * eps(x.dtype), atol=0)


@pytest.mark.parametrize("shape", [(4, 3), (64, 128), (140, 72)])
def test_self_distances_are_symmetric_with_a_zero_diagonal(engine, shape):
    x = torch.randn(shape)
    result = pk.cdist(x, x)
    assert torch.equal(result, result.T)
    assert not result.diagonal().any()
    assert not pk.cdist(x, x.clone()).diagonal().any()


@pytest.mark.parametrize(("dtype", "start"), [(torch.float32, 20000), (torch.float64, 1.7e9)])
def test_neighbors_at_an_offset(engine, size, dtype, start):
    x = along_a_line(start + torch.arange(size[0], dtype=dtype), size[1])
    assert_all_near(pk.cdist(x).diagonal(1), 1)
    assert_all_near(pk.cdist(x[:-1], x[1:]).diagonal(), 1)


def test_close_pair_that_centring_cannot_help(engine, size):
    x = torch.zeros(size, dtype=torch.float64)
    x[0] = 3
    y = x.clone()
    x[0, 0] = 3 + 1e-14
    assert_all_near(distance_of_first_rows(x, y), (3 + 1e-14) - 3)


def test_close_pair_has_a_unit_gradient(engine, size):
    x, y = among_others([1, 1, 1], size), among_others([1 + 2**-13, 1, 1], size)
    assert_all_near(distance_of_first_rows(x, y), 2**-13)
    assert_gradients_of_first_rows(x, y, 2, [-1.0])


@pytest.mark.parametrize("shape", [(20, 2), (500, 2), (140, 72)])
def test_nearest_neighbors_in_a_city(engine, shape):
    x = torch.tensor([48.85, 2.35]).repeat(shape[1] // 2) + 0.1 * torch.rand(shape)
    expected = torch.from_numpy(oracle.distances(x, x).astype(float)).fill_diagonal_(INF)
    found = pk.cdist(x).fill_diagonal_(INF).argmin(1, keepdim=True).cpu()
    assert torch.equal(expected.gather(1, found), expected.amin(1, keepdim=True))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_neighbors_at_an_offset(engine, size, dtype):
    # bfloat16 holds even numbers up to 512, so the line starts again after 100 rows.
    x = along_a_line((300 + 2 * (torch.arange(size[0]) % 100)).to(dtype), size[1])
    assert_all_near(pk.cdist(x).diagonal(1)[:99], 2, 0)
    assert_all_near(pk.cdist(x[:-1], x[1:]).diagonal()[:99], 2, 0)


@pytest.mark.parametrize("scale", [1e20, 1e-25])
def test_squares_out_of_range(engine, size, scale):
    x, y = among_others([3 * scale, 4 * scale], size), among_others([0], size)
    assert_all_near(distance_of_first_rows(x, y), 5 * scale)
    assert_gradients_of_first_rows(x, y, 2, [0.6, 0.8])


@pytest.mark.parametrize("scale", [1, 0.01])
def test_powers_out_of_range(engine, size, scale):
    x, y = among_others([3 * scale, 4 * scale], size), among_others([0], size)
    assert_all_near(distance_of_first_rows(x, y, 80), 4 * scale)


@pytest.mark.parametrize("difference", [[math.nan, 2, 1], [2, math.nan, 1], [1, 2, math.nan]])
def test_largest_difference_keeps_nan(engine, size, difference):
    assert_all_near(distance_of_first_rows(among_others(difference, size), among_others([0], size), INF), math.nan)


def test_largest_differences_share_the_gradient(engine, size):
    assert_gradients_of_first_rows(among_others([1, 1, 1], size), among_others([0], size), INF, [1 / 3] * 3)


def test_an_infinite_coordinate(engine, size):
    x, y = among_others([1, INF], size), torch.randn(size)
    result = pk.cdist(x, y)
    assert_all_near(result[0], INF)
    assert_relative(result[1::9], oracle.distances(x[1::9], y))
    assert_all_near(distance_of_first_rows(x, y), INF)


@pytest.mark.parametrize("shape", [(0, 3), (1, 3), (0, 200), (2, 0, 3), (0, 30, 3)])
def test_pdist_backward_without_pairs(backend, shape):
    x = torch.randn(shape, requires_grad=True)
    pk.pdist(x).sum().backward()
    assert torch.equal(x.grad, torch.zeros(shape))


@pytest.mark.parametrize("diagonal", [0, 7])
def test_backward_after_filling_the_diagonal(engine, size, diagonal):
    x = torch.randn(size, requires_grad=True)
    pk.cdist(x, x).fill_diagonal_(diagonal).sum().backward()
    oracle.assert_row_gradient(x.grad, 2 * oracle.norm_gradient(oracle.differences(x, x)), -2)


def broadcast(back_end, function, shapes):
    def call(x, y):
        with pk.backend(back_end):
            function(x, y)

    x, y = map(torch.randn, shapes)
    call(x[:2], y)
    return lambda: call(x, y)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (pk.cdist, [(200, 1, 128), (2000, 128)]),
        (partial(pk.cosine_similarity, dim=-1), [(512, 1, 256), (1, 512, 256)]),
    ],
    ids=["cdist", "cosine_similarity"],
)
@pytest.mark.parametrize(("back_end", "limit"), [("cpu", 4), ("torch", 34)])
def test_a_broadcast_is_not_expanded(back_end, limit, function, shapes):
    assert peak_mib(broadcast, back_end, function, shapes) < limit


@pytest.mark.parametrize("shape", [(4, 3), (1000, 3), (1000, 200)])
def test_cosine_similarity_never_exceeds_one(engine, shape):
    x = torch.randn(shape)
    for sign in (1, -1):
        similarity = sign * pk.cosine_similarity(x, sign * x)
        assert similarity.max() <= 1
        assert_all_near(similarity, 1)


def test_cosine_of_a_huge_row(engine, size):
    x, y = among_others([3, 4], size), among_others([3e20, 4e20], size)
    assert_all_near(pk.cosine_similarity(x, y)[0], 1)
    assert 0 <= pk.cdist(x, y, metric="cosine")[0, 0] <= 32 * eps(x.dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_cosine_similarity_of_a_zero_row(engine, size, dtype):
    x, y = among_others([0], size, dtype), torch.randn(size, dtype=dtype)
    assert [pk.cosine_similarity(*pair)[0].item() for pair in [(x, y), (y, x), (x, x)]] == [0, 0, 0]
