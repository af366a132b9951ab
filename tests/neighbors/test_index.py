"""An Index gives the function's answers, and prepares its points once."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from metric_cases import CASES, options, random_points
from search_cases import assert_same, has_screen, sample, work_of
from torch.testing import assert_close

import pairkit as pk


def serving(method, metric):
    """If the forced method cannot serve, each search chooses its own, and the Index prepares for each of those."""
    can = has_screen() if method == "screen" else (method, metric) != ("tree", "negative_dot")
    return method if can else "scan"


@pytest.mark.parametrize(("name", "weighted"), CASES)
def test_every_metric(backend, name, weighted):
    x, y, arguments = random_points(name, 20, 5), random_points(name, 90, 5).float(), options(name, weighted, 5)
    index = pk.Index(y, **arguments)
    for queries in (x.float(), x, x.half(), x[:1].tolist(), y, x.float().view(4, 5, -1)):
        assert_same(index.knn(queries, 4), pk.knn(queries, y, 4, **arguments))
    assert_same(index.knn(k=4), pk.knn(y, k=4, **arguments))


@pytest.mark.parametrize("method", ["scan", "screen", "tree"])
@pytest.mark.parametrize("kind", ["plain", "few distinct", "padded with nan", "outliers"])
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "correlation", "negative_dot"])
def test_rows_are_prepared_once(isa, force_search, metric, kind, method):
    x, y = sample(kind, 40, 700, 7)
    force_search(serving(method, metric))
    index = pk.Index(y, metric=metric)
    for queries, k in [(x, 3), (x[:1], 50), (x.view(2, 20, 7), 1)]:
        assert work_of(lambda queries=queries, k=k: index.knn(queries, k))["prepared"] == 0
        assert_same(index.knn(queries, k), pk.knn(queries, y, k, metric=metric))
    assert work_of(lambda: index.knn(k=2))["prepared"] == 0
    assert_same(index.knn(k=2), pk.knn(y, k=2, metric=metric))


@pytest.mark.parametrize("method", ["scan", "screen", "tree"])
def test_batches_of_points_and_weights(force_search, threads, method):
    x, y, w = torch.randn(2, 3, 9, 4), torch.randn(3, 200, 4), torch.rand(3, 4) ** 6
    force_search(serving(method, "euclidean"))
    for arguments in ({}, {"w": w}, {"metric": "seuclidean", "V": w}):
        index = pk.Index(y, **arguments)
        assert work_of(lambda index=index: index.knn(x, 2))["prepared"] == 0
        assert_same(index.knn(x, 2), pk.knn(x, y, 2, **arguments))


def test_on_the_meta_device():
    found = pk.Index(torch.empty(2, 50, 3, device="meta"), metric="cosine").knn(torch.empty(7, 3, device="meta"), 4)
    assert found.indices.is_meta and found.distances.shape == (2, 7, 4)


def test_points_as_users_have_them():
    x, y = torch.randint(9, (5, 3)), torch.randint(9, (60, 3))
    for points in (y, y.numpy(), y.tolist(), y.short(), y.bfloat16(), y.float().T.contiguous().T):
        for queries in (x, x.half(), x.double()):
            assert_same(pk.Index(points).knn(queries, 4), pk.knn(queries, points, 4))
    assert pk.Index(y).knn(x[:0], 2).indices.shape == (0, 2)
    assert not pk.Index(y[:, :0]).knn(x[:, :0], 2).distances.any()


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "correlation"])
def test_gradients_reach_the_points_at_every_call(metric):
    leaves = [torch.rand(shape, requires_grad=True) for shape in [(6, 4), (300, 4), (4,)]]
    x, y, w = leaves
    for weights in (None, w):
        index = pk.Index(y, metric=metric, w=weights)
        expected = torch.autograd.grad(
            pk.knn(x, y, 3, metric=metric, w=weights).distances.sum(), leaves, allow_unused=True
        )
        for _ in range(2):
            assert_close(torch.autograd.grad(index.knn(x, 3).distances.sum(), leaves, allow_unused=True), expected)
        assert work_of(lambda index=index: index.knn(x, 3))["prepared"] == 0


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "correlation"])
def test_modes(metric):
    x, y = torch.randn(3, 5, 4), torch.randn(200, 4)
    index = pk.Index(y, metric=metric)

    def ours(x):
        return index.knn(x, 2).distances

    def plain(x):
        return pk.knn(x, y, 2, metric=metric).distances

    def inside(x):
        return pk.Index(x, metric=metric).knn(y, 2).distances

    transforms = [
        torch.vmap,
        lambda f: torch.func.grad(lambda x: f(x).sum()),
        lambda f: lambda x: torch.func.jvp(f, (x,), (x.cos(),)),
        lambda f: torch.compile(f, fullgraph=True, backend="aot_eager"),
    ]
    for transform in transforms:
        assert_close(transform(ours)(x), transform(plain)(x))
        assert_close(transform(inside)(x), transform(lambda x: pk.knn(y, x, 2, metric=metric).distances)(x))
    assert work_of(lambda: torch.vmap(ours)(x))["prepared"] == 0


@pytest.mark.parametrize("metric", ["euclidean", "correlation"])
def test_made_in_inference_mode(metric):
    x, y = torch.randn(5, 4, requires_grad=True), torch.randn(50, 4)
    with torch.inference_mode():
        embedded = y.clone()
        index = pk.Index(embedded, metric=metric)
        embedded.zero_()
    found = index.knn(x, 2)
    assert_same(found, pk.knn(x, y, 2, metric=metric))
    assert torch.autograd.grad(found.distances.sum(), x)[0].any()


def test_what_only_the_queries_make_valid():
    x, y, w = torch.randn(2, 9, 3), torch.randn(3, 3), torch.rand(2, 3)
    for arguments in ({"w": w}, {"metric": "mahalanobis"}, {"metric": "mahalanobis", "VI": w.diag_embed()}):
        assert_same(pk.Index(y, **arguments).knn(x), pk.knn(x, y, **arguments))


def fused_step(points):
    points.grad = torch.ones_like(points)
    torch.optim.SGD([points], fused=True).step()


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("points", lambda y, w: y.add_(1)),
        ("points", lambda y, w: y[3].zero_()),
        ("points", lambda y, w: setattr(y, "data", y + 1)),
        ("points", lambda y, w: setattr(y, "data", y[:5])),
        ("points", lambda y, w: y.numpy().fill(0)),
        ("points", lambda y, w: fused_step(y)),
        ("w", lambda y, w: w.mul_(2)),
    ],
)
def test_an_edit_raises(name, edit):
    y, w = torch.randn(20, 3), torch.rand(3)
    index = pk.Index(y, w=w)
    edit(y, w)
    for use in (index.knn, lambda: index.knn(y[:2]), lambda: pickle.dumps(index)):
        with pytest.raises(RuntimeError, match=f"{name} was edited in place"):
            use()


def reloaded(index):
    file = io.BytesIO()
    torch.save(index, file)
    file.seek(0)
    with torch.serialization.safe_globals([pk.Index]):
        return torch.load(file, weights_only=True)


@pytest.mark.parametrize("duplicate", [reloaded, copy.copy, copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_it_pickles_as_its_arguments(duplicate):
    x, y = torch.randn(5, 3), torch.randn(3000, 3)
    index = pk.Index(y.numpy(), p=3, w=[1, 2, 3])
    assert_same(duplicate(index).knn(x, 4), pk.knn(x, y, 4, p=3, w=[1, 2, 3]))
    assert index.__getstate__().keys() == {"points", "p", "metric", "w"}
    assert len(pickle.dumps(index)) < y.nbytes + 2000


def test_threads_may_share_it():
    x, y = torch.randn(8, 30, 24), torch.randn(5000, 24)
    index, ks = pk.Index(y), [1, 5, 400, 5] * 2
    with ThreadPoolExecutor(4) as pool:
        for found, queries, k in zip(pool.map(index.knn, x, ks), x, ks, strict=True):
            assert_same(found, pk.knn(queries, y, k))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda y: pk.Index(y[0]), ValueError, r"points has shape \(3,\)"),
        (lambda y: pk.Index(None), ValueError, "points is None"),
        (lambda y: pk.Index(y, metric="ip"), ValueError, "negative_dot"),
        (lambda y: pk.Index(y, w=[1, 2]), ValueError, "w has shape"),
        (lambda y: pk.Index(y, metric="bit_hamming"), TypeError, "points has dtype"),
        (lambda y: pk.Index(y).knn(y[:, :2]), ValueError, "queries has 2 columns and points has 3"),
        (lambda y: pk.Index(y).knn(y, 6), ValueError, "k is 6.* rows of points, which is 5"),
        (lambda y: pk.Index(y[:0]).knn(y), ValueError, "k is 1.* 0"),
        (lambda y: pk.Index(y).knn(2), TypeError, "k=2"),
    ],
)
def test_wrong_calls(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.randn(5, 3))
