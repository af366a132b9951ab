"""Neighbors against the oracle, and the rules for ties, NaN and k."""

import numpy as np
import oracle
import pytest
import torch
from footprint import peak_mib
from hypothesis import given
from hypothesis import strategies as st
from oracle import DATA, FLOATS, INF
from torch.testing import assert_close

import pairkit as pk


def assert_nearest(found, expected, with_itself=False):
    """The distances are those of the indices, in order, and no row that was left out is nearer."""
    distances, indices = found
    if with_itself:
        assert (indices != torch.arange(indices.shape[-2])[:, None]).all()
        expected = np.where(np.eye(expected.shape[-1], dtype=bool), np.inf, expected)
    oracle.assert_relative(distances, np.take_along_axis(expected, indices.numpy(), -1))
    oracle.assert_relative(distances, np.sort(expected, -1)[..., : indices.shape[-1]])
    assert (indices.sort(-1).values.diff() > 0).all()
    assert ((distances.diff() > 0) | ((distances.diff() == 0) & (indices.diff() > 0))).all()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("kind", DATA)
@pytest.mark.parametrize(("n", "m", "d"), [(2, 700, 19), (70, 300, 3), (130, 140, 67)])
def test_against_the_oracle(engine, n, m, d, kind, dtype):
    x, y = oracle.sample(kind, n, m, d, dtype)
    assert_nearest(pk.knn(x, y, 7), oracle.distances(x, y))


@pytest.mark.parametrize("p", [0, 0.5, 1, 3, INF])
@pytest.mark.parametrize("kind", ["plain", "shifted", "near duplicates", "binary"])
def test_p_norms(engine, kind, p):
    x, _ = oracle.sample(kind, 90, 0, 9, torch.float32)
    assert_nearest(pk.knn(x, k=5, p=p), oracle.distances(x, x, p), with_itself=True)


@given(st.integers(1, 70), st.integers(1, 200), st.integers(1, 20), st.floats(0, 1), st.integers(1, 4))
def test_any_shape_and_k_on_a_lattice(isa, n, m, d, share, levels):
    x, y = (torch.randint(levels, (rows, d)).float() for rows in (n, m))
    k = 1 + int(share * (m - 1))
    expected = (x[:, None] - y).square().sum(-1).argsort(stable=True)[:, :k]
    assert torch.equal(pk.knn(x, y, k).indices, expected)


@pytest.mark.parametrize("scale", [1, 1e-30, 1e25])
@pytest.mark.parametrize(("n", "d"), [(1, 40), (20, 5), (150, 70)])
def test_equal_rows_tie(engine, n, d, scale):
    distinct = scale * (torch.randn(30, d) + 100)
    labels = torch.randint(30, (900,))
    x, y = scale * (torch.randn(n, d) + 100), distinct[labels]
    expected = oracle.distances(x, distinct)[:, labels].argsort(-1, kind="stable")[:, :40]
    assert pk.knn(x, y, 40).indices.tolist() == expected.tolist()


def test_equal_rows_tie_beside_extreme_ones(isa):
    y = torch.randn(1, 33).repeat(200, 1)
    y[::67] = 1e30
    distances, indices = pk.knn(torch.randn(20, 33), y, 200)
    assert (distances[:, :197] == distances[:, :1]).all()
    assert (indices[:, :197].diff() > 0).all()


@pytest.mark.parametrize("kind", ["shifted", "clustered", "near duplicates", "binary"])
@pytest.mark.parametrize(("n", "m", "d"), [(1, 30_000, 20), (40, 12_000, 8), (300, 15_000, 64), (700, 500, 64)])
def test_thread_count_changes_nothing(set_threads, n, m, d, kind):
    x, y = oracle.sample(kind, n, m, d, torch.float32)
    results = []
    for count in (1, 2, 5):
        set_threads(count)
        results.append(pk.knn(x, y, 4))
    assert all(torch.equal(a, b) for result in results for a, b in zip(result, results[0], strict=True))
    assert_nearest([part[:3] for part in results[0]], oracle.distances(x[:3], y))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("k", [1, 24, 25, 32, 33, 150])
@pytest.mark.parametrize("kind", ["plain", "binary", "uneven rows"])
def test_short_and_long_lists(isa, kind, k, dtype):
    x, _ = oracle.sample(kind, 400, 0, 4, dtype)
    assert_nearest(pk.knn(x, k=k), oracle.distances(x, x), with_itself=True)


@pytest.mark.parametrize("k", [3, 40])
@pytest.mark.parametrize("n", [1, 20])
def test_ever_nearer_rows_split_between_threads(isa, threads, n, k):
    x, y = -torch.rand(n, 1), torch.arange(60_000.0).flip(0)[:, None]
    assert torch.equal(pk.knn(x, y, k).indices, (59_999 - torch.arange(k)).expand(n, k))


def search_and_backward():
    x = torch.randn(12_000, 4, requires_grad=True)
    pk.knn(x[:50], k=10).distances.sum().backward()
    return lambda: pk.knn(x, k=10).distances.sum().backward()


def test_the_matrix_is_never_held():
    assert peak_mib(search_and_backward) < 32


@pytest.mark.parametrize("n", [1, 80])
def test_every_candidate(engine, threads, n):
    x, y = torch.randn(n, 6), torch.randn(12_000 // n, 6)
    assert_nearest(pk.knn(x, y, len(y)), oracle.distances(x, y))


def test_a_row_is_its_own_neighbor_only_with_x2(backend):
    x = torch.tensor([[0.0], [0.0], [0.0], [5.0]])
    assert pk.knn(x, k=2).indices.tolist() == [[1, 2], [0, 2], [0, 1], [0, 1]]
    assert pk.knn(x, x, 2).indices.tolist() == [[0, 1], [0, 1], [0, 1], [3, 0]]


@pytest.mark.parametrize("n", [2, 40])
def test_nan_sorts_last(engine, n):
    x, y = torch.randn(n, 4), torch.randn(300, 4)
    y[[0, 150], 1], y[7, 2], x[1, 0] = torch.nan, INF, torch.nan
    distances, indices = pk.knn(x, y, 300)
    assert indices[0, -3:].tolist() == [7, 0, 150]
    assert distances[0, -3] == INF and distances[0, -2:].isnan().all()
    assert indices[1].tolist() == list(range(300)) and distances[1].isnan().all()
    assert torch.equal(pk.knn(x, y, 5).indices, indices[:, :5])


def test_points_in_a_small_box_far_from_the_origin(engine):
    x = torch.tensor([48.85, 2.35]) + 0.1 * torch.rand(500, 2)
    assert_nearest(pk.knn(x), oracle.distances(x, x), with_itself=True)


@pytest.mark.parametrize("shapes", [((3, 1, 9), (2, 50)), ((9,), (5, 50)), ((3, 70), (900,))])
def test_batches_broadcast(engine, threads, shapes):
    x, y = (torch.randn(*shape, 5, dtype=torch.float64, requires_grad=True) for shape in shapes)
    ours, expected = pk.knn(x, y, 3), (x[..., None, :] - y[..., None, :, :]).norm(dim=-1).topk(3, largest=False)
    assert_close(tuple(ours), tuple(expected))
    upstream = torch.randn_like(ours.distances).mT.contiguous().mT
    assert_close(*(torch.autograd.grad(result[0], (x, y), upstream) for result in (ours, expected)))


@pytest.mark.parametrize("p", [1, 2, 3, INF])
@pytest.mark.parametrize("kind", ["shifted", "near duplicates", "huge"])
def test_gradient_flows_through_the_chosen_pairs(engine, threads, kind, p):
    x, y = (points.requires_grad_() for points in oracle.sample(kind, 400, 30, 11, torch.float32))
    distances, indices = pk.knn(x, y, 20, p=p)
    upstream = torch.randn_like(distances)
    distances.backward(upstream)
    pull = oracle.wide(torch.zeros(400, 30).scatter(1, indices, upstream))
    terms = pull[..., None] * oracle.norm_gradient(oracle.differences(x, y), p)
    oracle.assert_row_gradient(x.grad, terms, -2)
    oracle.assert_row_gradient(y.grad, -terms, -3)


def test_input_as_users_have_it(backend):
    x, y = torch.randint(50, (20, 6)), torch.randint(50, (60, 6))
    expected = pk.knn(x.float(), y.float(), 3)
    strided = x.float().T.contiguous().T, y.float().repeat_interleave(2, 1)[:, ::2]
    for given_x, given_y in [(x, y), (x.tolist(), y.numpy()), strided, (x.half(), y.half()), (x.float(), y.double())]:
        distances, indices = pk.knn(given_x, given_y, np.int64(3))
        assert torch.equal(indices, expected.indices)
        assert_close(distances, expected.distances.to(distances.dtype))


@pytest.mark.parametrize(("x", "y"), [((0, 3), (4, 3)), ((0, 5, 3), (4, 3)), ((5, 0), (4, 0))])
def test_empty_dimensions(backend, x, y):
    x, y = torch.randn(x, requires_grad=True), torch.randn(y, requires_grad=True)
    distances, indices = pk.knn(x, y, 2)
    distances.sum().backward()
    assert distances.shape == indices.shape == (*x.shape[:-1], 2)
    assert not distances.any() and not y.grad.any()


@pytest.mark.parametrize(("with_x2", "k"), [(True, 0), (True, -1), (True, 6), (False, 5), (True, 10**30)])
def test_k_out_of_range(with_x2, k):
    x = torch.randn(5, 2)
    with pytest.raises(ValueError, match=f"k is {k}; it must be between 1 and .* {4 + with_x2}"):
        pk.knn(x, x if with_x2 else None, k)


def test_k_must_be_an_integer():
    with pytest.raises(TypeError, match=r"k is 2\.0"):
        pk.knn(torch.randn(5, 2), k=2.0)


def test_k_in_the_place_of_x2():
    with pytest.raises(TypeError, match="k=3"):
        pk.knn(torch.randn(5, 2), 3)


def test_progress_changes_nothing(backend):
    x = torch.randn(50, 3)
    assert_close(pk.knn(x, k=2, progress=True), pk.knn(x, k=2), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("metric", "takes", "value"),
    [
        ("cosine", "w", 0),
        ("correlation", "w", 3),
        ("cosine", "w", INF),
        ("euclidean", "w", torch.nan),
        ("mahalanobis", "VI", torch.nan),
        ("jensenshannon", "", torch.nan),
        ("haversine", "", torch.nan),
    ],
)
def test_a_row_that_is_not_chosen_spoils_no_gradient(engine, metric, takes, value):
    d = 2 if metric == "haversine" else 4
    x, y, parameter = torch.rand(3, d).double(), torch.rand(6, d).double(), torch.rand(d).double() + 0.5
    y[5] = value

    def options(parameter):
        return {"metric": metric} | ({takes: parameter.diag() if takes == "VI" else parameter} if takes else {})

    def ours(x, y, parameter):
        return pk.knn(x, y, 2, **options(parameter)).distances.sum()

    leaves = [tensor.requires_grad_() for tensor in (x, y, parameter)]
    without = pk.cdist(x, y[:5], **options(parameter)).topk(2, largest=False).values.sum()
    expected = torch.autograd.grad(without, leaves, materialize_grads=True)
    assert_close(torch.autograd.grad(ours(*leaves), leaves, materialize_grads=True), expected)
    assert_close(torch.func.grad(ours, (0, 1, 2))(*leaves), expected)


def test_different_rows_at_one_distance_tie(engine):
    y = torch.cartesian_prod(*[torch.arange(6)] * 3)
    found = pk.knn(torch.zeros(1, 3).double(), y.double(), len(y))
    assert torch.equal(found.indices[0], y.square().sum(-1).argsort(stable=True))


def test_the_ends_of_the_range(engine):
    y = torch.tensor([[5e-324], [torch.finfo(torch.float64).max]], dtype=torch.float64)
    assert torch.equal(pk.knn([[0.0]], y, 2).distances, y.T)
