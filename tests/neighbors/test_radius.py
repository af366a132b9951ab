"""`radius` gives the pairs whose returned distance is at most r."""

import copy
import pickle

import numpy as np
import oracle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import FLOATS, INF
from search_cases import HARD, METHODS, among, assert_same, by_sorting, cut_at, has_screen, sample, work_of
from torch.testing import assert_close

import pairkit as pk
from pairkit._engine import listing
from pairkit._metrics.catalogue import METRICS
from pairkit._search import edges


def own_radii(ranked, most):
    """Each is one of the query's distances, so a pair lies just on it."""
    distances = ranked[0][..., :most]
    return distances.gather(-1, torch.randint(distances.shape[-1], (*distances.shape[:-1], 1)))[..., 0].nan_to_num(0.0)


def assert_methods_agree(force_search, x, y, most=30, **options):
    ranked = by_sorting(x, y, None, **options)
    radii = own_radii(ranked, most)
    r, k = radii.median().item(), max(most // 4, 1)
    for method in ("scan", "screen", "tree", "stream"):
        force_search(method)
        assert_same(pk.radius(x, y, r=r, **options), cut_at(ranked, r))
        assert_same(pk.radius(x, y, r=radii, sort=True, **options), cut_at(ranked, radii, sort=True))
        assert_same(pk.radius(x, y, r=r, max_neighbors=k, **options), cut_at(among(ranked, k), r))


@pytest.mark.parametrize("kind", HARD)
@pytest.mark.parametrize(
    ("metric", "dtype"), [("euclidean", d) for d in FLOATS] + [("cosine", FLOATS[0]), ("negative_dot", FLOATS[0])]
)
def test_hard_data(isa, force_search, metric, kind, dtype):
    for n, m, d in [(50, 300, 3), (20, 200, 70)]:
        x, y = sample(kind, n, m, d, dtype)
        assert_methods_agree(force_search, x, y, metric=metric)
        assert_methods_agree(force_search, y[:110], None, metric=metric)


@given(
    st.sampled_from(list(HARD)),
    st.sampled_from([{"p": 0.5}, {"p": 1}, {}, {"p": 3}, {"p": INF}, {"metric": "sqe"}, {"metric": "co"}]),
    st.sampled_from([torch.float16, torch.bfloat16, *FLOATS]),
    st.integers(1, 90),
    st.integers(1, 700),
    st.sampled_from([2, 3, 5, 16, 17, 65]),
    st.sampled_from([1, 10, 700]),
    st.booleans(),
)
def test_any_shape_dtype_and_weights(isa, force_search, kind, options, dtype, n, m, d, most, weighted):
    x, y = (side.to(dtype) for side in sample(kind, n, m, d, torch.promote_types(dtype, torch.float32)))
    w = torch.rand(d) ** 4 if weighted else None
    assert_methods_agree(force_search, x.T.contiguous().T, y, most, w=w, **options)


@pytest.mark.parametrize("metric", [name for name in METRICS if name not in ("bit_hamming", "minkowski")])
def test_every_metric(backend, metric):
    x = torch.rand(40, 2 if metric == "haversine" else 6)
    x = x.round() if METRICS[metric].of_booleans else x
    ranked = pk.knn(x, k=39, metric=metric)
    for r in (ranked.distances.nanmedian().item(), 10.0, INF):
        assert_same(pk.radius(x, r=r, metric=metric, sort=True), cut_at(ranked, r, sort=True))


def test_bits(engine):
    codes = torch.randint(256, (90, 3), dtype=torch.uint8)
    assert_same(pk.radius(codes, r=9, metric="bit_hamming"), cut_at(pk.knn(codes, k=89, metric="bit_hamming"), 9))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("d", [3, 40])
def test_against_the_oracle(engine, d, dtype):
    x, y = sample("shifted", 30, 200, d, dtype)
    exact = oracle.distances(x, y)
    # In the widest gap near the median, which no rounding crosses.
    middle = np.sort(exact, None)[2900:3100]
    r = float(middle[np.diff(middle).argmax() :][:2].mean())
    found = pk.radius(x, y, r=r)
    assert found.edge_index().flip(0).tolist() == np.stack(np.nonzero(exact <= r)).tolist()
    oracle.assert_relative(found.distances, exact[exact <= r])


@pytest.mark.parametrize("kind", ["plain", "grid", "few distinct", "some NaN"])
@pytest.mark.parametrize(("n", "m", "d", "most"), [(3, 30_000, 12, 5000), (40, 3000, 70, 50), (1100, 300, 3, 300)])
def test_any_number_of_threads(force_search, set_threads, n, m, d, most, kind):
    x, y = sample(kind, n, m, d)
    for count in (2, 5):
        set_threads(count)
        assert_methods_agree(force_search, x, y, most)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", ["plain", "few distinct"])
def test_an_index_gives_the_same(force_search, method, kind):
    x, y = sample(kind, 30, 500, 5)
    force_search(method)
    index, radii = pk.Index(y, metric="cosine"), torch.rand(500) / 4
    assert_same(index.radius(x, r=0.2, sort=True), pk.radius(x, y, r=0.2, sort=True, metric="cosine"))
    assert_same(index.radius(r=radii, max_neighbors=9), pk.radius(y, r=radii, max_neighbors=9, metric="cosine"))


@pytest.mark.parametrize("shapes", [((3, 9), (3, 70)), ((3, 9), (70,)), ((2, 1, 9), (3, 70)), ((2, 70), None)])
@pytest.mark.parametrize("weighted", [False, True])
def test_batches_and_gradients(backend, shapes, weighted):
    x, y = (shape and torch.randn(*shape, 3, dtype=torch.float64, requires_grad=True) for shape in shapes)
    batch = pk.cdist(x, y).shape[:-2]
    w = torch.rand(*batch, 3, dtype=torch.float64, requires_grad=True) if weighted else None
    leaves, radii = [leaf for leaf in (x, y, w) if leaf is not None], 3 * torch.rand(*batch, x.shape[-2]).double()
    found = pk.radius(x, y, r=radii, w=w)
    squares = (x[..., None, :] - (x if y is None else y)[..., None, :, :]).square()
    squares = (squares if w is None else squares * w[..., None, None, :]).sum(-1)
    inside = (squares > 0) & (squares.sqrt() <= radii[..., None])
    assert found.indices.tolist() == inside.nonzero()[:, -1].tolist()
    assert found.offsets.diff().tolist() == inside.sum(-1).flatten().tolist()
    with torch.no_grad():
        assert_same(pk.radius(x, y, r=radii, w=w), found)
    upstream = torch.randn_like(found.distances)
    assert_close(*[torch.autograd.grad(d, leaves, upstream) for d in (found.distances, squares[inside].sqrt())])
    with pytest.raises(ValueError, match="for 2-D points"):
        pickle.loads(pickle.dumps(found)).edge_index()


def test_the_gradient_of_one_long_list_among_short_ones(isa):
    x, y = torch.zeros(20_000, 2, requires_grad=True), 1 + torch.rand(20_000, 2) / 100
    radii = torch.zeros(20_000).index_fill(0, torch.tensor(0), 9)
    pk.radius(x, y, r=radii).distances.sum().backward()
    oracle.assert_row_gradient(x.grad[:1], oracle.norm_gradient(oracle.differences(x[:1], y)), -2)
    assert not x.grad[1:].any()


def test_rows_in_no_pair_get_no_gradient(backend):
    x = torch.tensor([[torch.nan], [0], [1], [3], [INF]], requires_grad=True)
    pk.radius(x, r=2).distances.sum().backward()
    assert x.grad.flatten().tolist() == [0, -2, 0, 2, 0]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.int64])
def test_r_is_compared_with_the_returned_distance(backend, dtype):
    y = (torch.randint(2**26, (300, 2)) if dtype is torch.int64 else 3 * torch.rand(300, 2)).to(dtype)
    ranked = pk.knn(y[:8], y, 300)
    on = ranked.distances[:, 150].double()
    for r in (on, on * (1 - 1e-12), on * (1 + 1e-12), on[0].item() * (1 - 1e-12), torch.finfo(ranked[0].dtype).max):
        assert_same(pk.radius(y[:8], y, r=r, sort=True), cut_at(ranked, r, sort=True))


def test_a_number_is_rounded_as_torch_rounds_it(backend):
    for r in (0.1, [0.1], np.float64(0.1)):
        assert pk.radius(torch.zeros(1, 1), torch.tensor([[0.1]]), r=r).indices.tolist() == [0]


@pytest.mark.parametrize(
    ("n", "m", "most"), [((0,), (4,), None), ((3,), (0,), None), ((0, 3), (4,), None), ((3,), (4,), 0)]
)
def test_nothing_is_found(backend, n, m, most):
    x = torch.zeros(*n, 2, requires_grad=True)
    found = pk.radius(x, torch.zeros(*m, 2), r=1, max_neighbors=most)
    assert found.offsets.tolist() == [0] * (x.shape[:-1].numel() + 1) and found.indices.shape == (0,)
    found.distances.sum().backward()
    assert not x.grad.any()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"r": -1}, ValueError, "r has the value -1.0; a radius must not be negative"),
        ({"r": [1, -0.5]}, ValueError, "r has the value -0.5"),
        ({"r": torch.nan, "metric": "negative_dot"}, ValueError, "r has the value nan"),
        ({"r": [1, 2, 3]}, ValueError, r"r has shape \(3,\); it must be \(2,\), one for each query"),
        ({"r": None}, TypeError, "r is None"),
        ({"r": 1, "max_neighbors": -1}, ValueError, "max_neighbors is -1"),
        ({"r": 1, "max_neighbors": 1.5}, TypeError, "max_neighbors is 1.5"),
    ],
)
def test_errors(options, error, message):
    with pytest.raises(error, match=message):
        pk.radius(torch.zeros(2, 1), torch.zeros(3, 1), **options)


def test_the_result_is_a_tuple():
    found = pk.radius(torch.tensor([[0.0], [1]]), r=1)
    for same in (copy.deepcopy(found), torch.utils._pytree.tree_map(torch.clone, found)):
        assert type(same) is pk.RadiusNeighbors and same.edge_index().tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize("kind", ["plain", "all equal"])
@pytest.mark.parametrize("most", [None, 200])
def test_the_limit_on_the_result_is_exact(backend, threads, monkeypatch, kind, most):
    x = sample(kind, 300, 0, 3)[0]
    found = pk.radius(x, r=3, max_neighbors=most)
    monkeypatch.setattr(listing, "_memory", lambda device: 24 * len(found.indices))
    assert_same(pk.radius(x, r=3, max_neighbors=most), found)
    monkeypatch.setattr(listing, "_memory", lambda device: 24 * len(found.indices) - 1)
    with pytest.raises(MemoryError, match=f"more than {len(found.indices) - 1:,} pairs lie within r"):
        pk.radius(x, r=3, max_neighbors=most)


def test_a_tree_and_a_screen_skip_most_rows(isa):
    x = torch.rand(20_000, 3)
    assert 0 < work_of(lambda: pk.radius(x, r=0.05))["in_leaves"] < 400 * len(x)
    x, y = sample("plain", 200, 15_000, 128)
    work = work_of(lambda: pk.radius(x, y, r=13))
    assert work["screened" if has_screen() else "scanned"] == len(x) * len(y)
    assert 0 < work["measured"] < len(x) * len(y) / 50


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_backward_in_parts_of_inputs_that_depend_on_each_other(backend, monkeypatch, dtype):
    x = torch.randn(40, 2).to(dtype).requires_grad_()
    found = pk.radius(x, x[:30], r=2.0)
    monkeypatch.setattr(edges, "_PART", 50)
    rows, queries = found.edge_index()
    wide = x.detach().double().requires_grad_()
    expected = torch.autograd.grad((wide[queries] - wide[rows]).norm(dim=-1).sum(), wide)[0]
    found.distances.mul_(1).sum().backward()
    assert (x.grad - expected).abs().max() <= 4 * oracle.eps(dtype) * expected.abs().max()


def test_copies_of_a_batched_result_know_that():
    found = pk.radius(torch.rand(2, 3, 2), r=1)
    assert repr(found).startswith("RadiusNeighbors(")
    for same in (found._replace(distances=None), torch.utils._pytree.tree_map(torch.clone, found)):
        with pytest.raises(ValueError, match="for 2-D points"):
            same.edge_index()


def test_a_batched_index_searches_itself():
    x = torch.rand(2, 5, 3)
    assert_same(pk.Index(x).radius(r=0.5), pk.radius(x, r=0.5))
    assert_same(pk.Index(x).knn(), pk.knn(x))
