"""Every method of search gives the answer of measuring each pair alone and sorting."""

import oracle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import FLOATS, INF
from search_cases import HARD, METHODS, assert_same, by_sorting, has_screen, sample, sides_of, work_of

import pairkit as pk
from pairkit._search.nearest import nearest
from pairkit._search.scope import Scope


def assert_methods_agree(force_search, x, y, k, **options):
    expected = by_sorting(x, y, k, **options)
    for method in METHODS:
        force_search(method)
        assert_same(pk.knn(x, y, k, **options), expected)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("kind", HARD)
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "negative_dot"])
def test_hard_data(isa, force_search, metric, kind, dtype):
    for n, m, d, k in [(50, 400, 3, 7), (37, 300, 13, 1), (20, 250, 150, 45)]:
        x, y = sample(kind, n, m, d, dtype)
        assert_methods_agree(force_search, x, y, k, metric=metric)
        assert_methods_agree(force_search, y[:130], None, k, metric=metric)


@pytest.mark.parametrize("kind", HARD)
def test_every_norm_and_weights(isa, force_search, kind):
    x, y = sample(kind, 40, 260, 4)
    for options in [{"p": p} for p in (0.25, 0.5, 1, 1.7, 2, 3, 80, INF)] + [{"metric": "sqe"}, {"metric": "co"}]:
        assert_methods_agree(force_search, x, y, 6, **options)
        assert_methods_agree(force_search, x, y, 1, w=torch.tensor([1e-4, 0, 3, 2e3]), **options)
        assert_methods_agree(force_search, x, y, 6, w=torch.tensor([1e-4, 0, 3, 2e3]), **options)


@pytest.mark.parametrize("w", [[1e-40, 1, 1e40], [0, 0, 0]])
@pytest.mark.parametrize("p", [1, 2, 3])
def test_extreme_weights(isa, force_search, p, w):
    x, y = sample("plain", 40, 300, 3, torch.float64)
    assert_methods_agree(force_search, x, y, 5, p=p, w=w)


@pytest.mark.parametrize("metric", ["chebyshev", "hamming", "jaccard", "bit_hamming"])
@pytest.mark.parametrize("k", [1, 5, 60])
def test_exact_keys_that_tie_at_zero(isa, threads, force_search, metric, k):
    y = torch.randint(10, (8000, 1), dtype=torch.uint8)
    assert_methods_agree(force_search, y[:20], y, k, metric=metric)


@pytest.mark.parametrize("scale", [1e-44, 1e-38, 1e-34, 1])
@pytest.mark.parametrize("k", [1, 3, 50])
def test_exact_keys_that_fall_at_any_scale(isa, force_search, k, scale):
    y = scale * (torch.arange(9000.0).flip(0)[:, None] // 3 / 8 + 1).repeat(1, 2)
    assert_methods_agree(force_search, -scale * torch.rand(20, 2), y, k, p=INF)


def test_inf_comes_before_nan_in_either_order(engine):
    x, y = torch.tensor([[torch.nan, 1]]), torch.tensor([[1.0, 1], [-1, 1]])
    assert pk.knn(x, y, 2, metric="js").indices.tolist() == [[1, 0]]
    assert pk.cdist(x, y[1:], metric="js") == pk.cdist(y[1:], x, metric="js") == INF


def test_on_the_sphere(isa, force_search):
    x = (2 * torch.rand(400, 2) - 1) * torch.tensor([1.57, 3.14])
    x[:50] = x[0] + 1e-6 * torch.randn(50, 2)
    for k in (3, 399):
        assert_methods_agree(force_search, x, None, k, metric="haversine")


@pytest.mark.parametrize(
    ("method", "step"), [("scan", "scanned"), ("screen", "screened"), ("tree", "in_leaves"), ("least two", "expanded")]
)
@pytest.mark.parametrize("dtype", FLOATS)
def test_forcing_takes_effect_and_meets_the_oracle(isa, force_search, method, step, dtype):
    x, y = sample("shifted", 30, 500, 9, dtype)
    force_search(method)
    work = work_of(lambda: pk.knn(x, y))
    expected = "scanned" if method == "screen" and not has_screen() else step
    assert [name for name in ("scanned", "screened", "in_leaves", "expanded") if work[name]] == [expected]
    oracle.assert_relative(pk.knn(x, y).distances, oracle.distances(x, y).min(-1, keepdims=True))


@given(
    st.sampled_from(list(HARD)),
    st.sampled_from(["euclidean", "cityblock", "chebyshev", "cosine", "negative_dot"]),
    st.sampled_from([torch.float16, torch.bfloat16, *FLOATS]),
    st.integers(1, 90),
    st.integers(1, 400),
    st.sampled_from([1, 2, 3, 5, 16, 17, 31, 64, 65, 129]),
    st.floats(0, 1),
    st.booleans(),
)
def test_any_shape_dtype_and_stride(isa, force_search, kind, metric, dtype, n, m, d, share, strided):
    x, y = (side.to(dtype) for side in sample(kind, n, m, d, torch.promote_types(dtype, torch.float32)))
    if strided:
        x, y = x.T.contiguous().T, y.repeat_interleave(2, 1)[:, ::2]
    assert_methods_agree(force_search, x, y, 1 + int(share**3 * (m - 1)), metric=metric)


@pytest.mark.parametrize("kind", ["plain", "grid", "few distinct", "padded with 1000000.0", "some NaN"])
@pytest.mark.parametrize(
    ("n", "m", "d", "k"),
    [(3, 30_000, 12, 4), (40, 5000, 70, 50), (1100, 700, 5, 1), (90, 14_000, 3, 2), (1700, 500, 8, 300)],
)
def test_any_number_of_threads(force_search, set_threads, n, m, d, k, kind):
    x, y = sample(kind, n, m, d)
    metric = "cosine" if n < 50 else "euclidean"
    expected = by_sorting(x, y, k, metric=metric)
    for method in METHODS:
        force_search(method)
        for count in (1, 2, 5):
            set_threads(count)
            assert_same(pk.knn(x, y, k, metric=metric), expected)


@pytest.mark.parametrize("shapes", [((3, 40), (3, 300)), ((9, 20), (300,)), ((2, 1, 30), (5, 200)), ((30,), (16, 99))])
def test_batches(isa, threads, force_search, shapes):
    x, y = (torch.randn(*shape, 6) for shape in shapes)
    assert_methods_agree(force_search, x, y, 4)
    w = torch.rand(*(x + y[..., :1, :]).shape[:-2], 6) ** 8
    assert_methods_agree(force_search, x, y, 4, w=w)


def test_batches_of_weights_over_one_large_set(threads, force_search):
    assert_methods_agree(force_search, torch.randn(4, 9, 8), torch.randn(17_000, 8), 3, w=torch.rand(4, 8))


@pytest.mark.parametrize("d", [64, 256, 1000, 2**15])
@pytest.mark.parametrize("metric", ["euclidean", "negative_dot"])
def test_digits_at_their_limits(isa, force_search, metric, d):
    """Equal or opposite rows give the largest sums, and these patterns the largest in each part of a row."""
    places = torch.arange(d)
    patterns = [places >= 0, places % 4 < 2, places % 64 < 2, places % 64 < 4, places == d - 1, places % 2 == 0]
    rows = torch.stack(patterns).float()
    rows = torch.cat([rows, rows * torch.randn(d).sign()])
    y = torch.cat([rows * factor for factor in (1, -1, 0.999, -1.001)] + [torch.zeros(60, d)])
    for k in (1, 3):
        assert_methods_agree(force_search, y[:24], y, k, metric=metric)


@pytest.mark.parametrize("metric", ["euclidean", "negative_dot"])
def test_rounding_errors_that_all_point_one_way(isa, force_search, metric):
    """Cauchy-Schwarz is tight for these: one large feature sets the step, and the rest are just under half of it."""
    d, signs = 48, torch.randint(2, (600, 1)) * 2 - 1.0
    y = signs * (0.5 + torch.randint(-1, 2, (600, 1)) + 0.002 * torch.randn(600, 1)).repeat(1, d)
    y[:, 0] = 127 * torch.randn(600).sign()
    y = torch.cat([y, torch.zeros(700, d)])[torch.randperm(1300)]
    x = torch.cat([y[:20], 30 * torch.randn(20, 1).repeat(1, d)])
    assert_methods_agree(force_search, x, y, 5, metric=metric)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", ["plain", "grid", "few distinct", "some NaN"])
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "negative_dot", "chebyshev", "jaccard"])
def test_limits_lose_no_row_within_them(force_search, metric, kind, method):
    x, y = sample(kind, 60, 400, 5)
    distances, indices = by_sorting(x, y, 8, metric=metric)
    limits = distances.gather(1, torch.randint(8, (60, 1)))
    force_search(method)
    found, rows = nearest(Scope(sides_of(x, y, metric=metric), False), 8, limits=limits)
    within = ~(distances > limits) & ~(distances.isnan() & ~limits.isnan())
    assert torch.equal(rows[within], indices[within])
    assert not (found <= limits)[~within].any()
    assert (rows.sort().values.diff() > 0).all()
