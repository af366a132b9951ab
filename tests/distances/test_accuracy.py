"""The accuracy promises, against the oracle."""

import numpy as np
import oracle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import DATA, FLOATS, INF, assert_relative, assert_row_gradient, assert_within, eps, sample, wide

import pairkit as pk

# Direct tiles, the guarded expansion, lanes along the features, and compensated depth.
SHAPES = [(37, 41, 3), (131, 140, 70), (3, 5, 3000), (13, 34, 600)]
EDGES = [
    *range(1, 11),
    *(edge + step for edge in (12, 16, 24, 32, 48, 64, 128, 256, 512) for step in (-1, 0, 1)),
]
PS = [0, 0.5, 1, 1.5, 2, 3, 80, INF]


def check_gradients(x, y, p):
    x, y = x.clone().requires_grad_(), y.clone().requires_grad_()
    result = pk.cdist(x, y, p)
    upstream = torch.randn_like(result)
    result.backward(upstream)
    terms = wide(upstream)[..., None] * oracle.norm_gradient(oracle.differences(x, y), p)
    counts = 1 if p == INF else max(1, p / 32)
    assert_row_gradient(x.grad, terms, -2, counts)
    assert_row_gradient(y.grad, -terms, -3, counts)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("kind", DATA)
def test_euclidean(engine, kind, dtype):
    for shape in SHAPES:
        x, y = sample(kind, *shape, dtype)
        expected = oracle.distances(x, y)
        assert_relative(pk.cdist(x, y), expected)
        assert_relative(pk.cdist(x, y, metric="sqeuclidean"), expected**2, 64)
        assert_relative(pk.cdist(x), oracle.distances(x, x))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("kind", DATA)
def test_euclidean_gradient(engine, kind, dtype):
    for shape in [(37, 41, 3), (3, 5, 300), (50, 20, 40)]:
        check_gradients(*sample(kind, *shape, dtype), 2)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("p", [0, 1, 1.01, 1.5, 3, 80, 1e6, INF])
def test_other_norms(engine, p, dtype):
    for kind in DATA:
        for shape in [(9, 19, 5), (2, 2, 300)]:
            x, y = sample(kind, *shape, dtype)
            assert_relative(pk.cdist(x, y, p), oracle.distances(x, y, p))
            # Rounding a difference can make or break a tie.
            if p != INF or kind in ("plain", "binary", "constant rows", "huge", "tiny"):
                check_gradients(x, y, p)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("kind", DATA)
def test_cosine(engine, kind, dtype):
    for shape in SHAPES:
        x, y = sample(kind, *shape, dtype)
        x[:, 0] += (x == 0).all(1)
        y[:, 0] += (y == 0).all(1)
        y[0], y[1] = x[0], -x[1]
        expected = oracle.cosines(x, y)
        distance = pk.cdist(x, y, metric="cosine")
        similarity = pk.cosine_similarity(x[:, None], y, dim=-1, eps=0)
        assert_within(distance, 1 - expected, 32 * eps(dtype))
        assert_within(similarity, expected, 32 * eps(dtype))
        assert distance[0, 0] == 0
        assert distance.min() >= 0 and distance.max() <= 2 and similarity.abs().max() <= 1


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("kind", ["plain", "shifted", "near duplicates", "huge", "tiny"])
def test_cosine_gradient(engine, kind, dtype):
    x, y = sample(kind, 20, 30, 17, dtype)
    upstream = torch.randn(20, 30, dtype=dtype)
    lengths = oracle.norm(wide(x))[:, None]
    turn = oracle.unit_rows(y) - oracle.cosines(x, y)[..., None] * oracle.unit_rows(x)[:, None]
    expected = (wide(upstream)[..., None] * turn).sum(1) / lengths
    bound = 64 * eps(dtype) * np.abs(wide(upstream)).sum(1) / lengths[:, 0]
    x.requires_grad_()
    for cosine in (1 - pk.cdist(x, y, metric="cosine"), pk.cosine_similarity(x[:, None], y, -1, 0)):
        (gradient,) = torch.autograd.grad(cosine, x, upstream)
        assert (oracle.norm(wide(gradient) - expected) <= bound).all()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("kind", ["constant rows", "binary", "one large feature"])
def test_very_wide_rows(engine, kind, dtype):
    for n, m, d in [(3, 3, 100_000), (8, 16, 10_000)]:
        x, y = sample(kind, n, m, d, dtype)
        for p in (1, 2):
            assert_relative(pk.cdist(x, y, p), oracle.distances(x, y, p))
        assert_relative(pk.pairwise_distance(x, y[:n], eps=0), oracle.norm(wide(x) - wide(y[:n])))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("kind", ["constant rows", "binary", "one large feature", "loose clusters"])
def test_expansion_on_wide_rows(isa, kind, dtype):
    x, y = sample(kind, 200, 200, 3000, dtype)
    assert_relative(pk.cdist(x, y, metric="sqeuclidean")[::40], oracle.distances(x[::40], y) ** 2, 64)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(200_000, 2, 2), (2, 200_000, 2), (20_000, 17, 1), (20_000, 1, 40)])
def test_long_gradient_sums(engine, shape, dtype):
    n, m, d = shape
    x, y = (
        torch.full((n, d), 0.3, dtype=dtype, requires_grad=True),
        torch.zeros(m, d, dtype=dtype, requires_grad=True),
    )
    upstream = torch.tensor(0.1, dtype=dtype)
    pk.cdist(x, y).backward(upstream.expand(n, m))
    term = wide(upstream) / np.sqrt(oracle.Wide(d))
    assert_relative(x.grad, np.full((n, d), m * term), 64)
    assert_relative(y.grad, np.full((m, d), -n * term), 64)


@pytest.mark.parametrize("axis", range(3))
def test_tile_edges(isa, threads, axis):
    for size in EDGES:
        shape = [21, 35, 9]
        shape[axis] = size
        x, y = sample("shifted", *shape, FLOATS[size % 2])
        assert_relative(pk.cdist(x, y), oracle.distances(x, y))
        check_gradients(x, y, 2)


@pytest.mark.parametrize("d", [2, 65])
def test_triangle_edges(isa, threads, d):
    for n in EDGES if d == 2 else [1, 2, 3, 5, 17, 49, 129, 257, 290]:
        x = torch.randn(n, d, dtype=FLOATS[n % 2], requires_grad=True)
        square, condensed, full = pk.cdist(x), pk.pdist(x), pk.cdist(x, x.clone())
        assert torch.equal(square, square.T) and not square.diagonal().any()
        assert torch.equal(condensed, pk.condense(square))
        assert_relative(square[::7], oracle.distances(x[::7], x))
        upstream = torch.randn_like(square)
        for actual, reference, weights in [
            (square, full, upstream),
            (condensed, pk.condense(full), pk.condense(upstream)),
        ]:
            expected = torch.autograd.grad(reference, x, weights, retain_graph=True)
            torch.testing.assert_close(
                torch.autograd.grad(actual, x, weights), expected, rtol=0, atol=64 * eps(x.dtype) * n
            )


@pytest.mark.parametrize("shape", [(700, 900, 5), (600, 520, 80), (5000, 20, 9), (2, 9000, 64)])
def test_threaded_sizes(isa, threads, shape):
    x, y = sample("loose clusters", *shape, torch.float32)
    inputs = [x.requires_grad_(), y.requires_grad_()]
    upstream = torch.randn(shape[:2])
    runs = [(result := pk.cdist(x, y), *torch.autograd.grad(result, inputs, upstream)) for _ in range(2)]
    assert all(torch.equal(first, second) for first, second in zip(*runs, strict=True))
    assert_relative(runs[0][0][::37], oracle.distances(x[::37], y))
    for gradient, own, other, weights in [(runs[0][1], x, y, upstream), (runs[0][2], y, x, upstream.T)]:
        terms = wide(weights[::37])[..., None] * oracle.norm_gradient(oracle.differences(own[::37], other))
        assert_row_gradient(gradient[::37], terms, -2)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("p", [1, 2, 3, INF])
def test_pairwise_distance(engine, p, dtype):
    for kind in DATA:
        x, y = sample(kind, 50, 50, 19, dtype)
        assert_relative(pk.pairwise_distance(x, y, p), oracle.norm(wide(x) - wide(y) + 1e-6, p))


def test_pairwise_distance_where_eps_cancels(engine):
    x, y = torch.rand(100, 1) * 1e-9, torch.full((100, 1), 1e-6)
    assert_relative(pk.pairwise_distance(x, y), oracle.norm(wide(x) - wide(y) + 1e-6))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("p", [1, 2, 3, INF])
def test_half_types(engine, p, dtype):
    for scale in (1e-6, 1, 3000):
        x, y = (scale * torch.randn(2, 45, 20)).to(dtype)
        result = pk.cdist(x, y, p)
        assert result.dtype == dtype
        expected = oracle.distances(x, y, p)
        assert_relative(result, expected, 1)
        if scale < 1:
            # These are subnormal in float16, and still rounded once.
            assert_within(result, expected, eps(dtype) * np.maximum(expected, torch.finfo(dtype).tiny))
        assert_relative(pk.cdist(x, p=p), oracle.distances(x, x, p), 1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_half_value_converts_like_torch(isa, dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)[:, None]
    others = torch.tensor([[0.0], [2e-7], [0.3], [-40000.0]], dtype=dtype)
    expected = (values.float() - others.float().T).abs().to(dtype)
    torch.testing.assert_close(pk.cdist(values, others, 1), expected, rtol=0, atol=0, equal_nan=True)


@given(st.data(), st.sampled_from(PS[2:]), st.sampled_from(FLOATS))
def test_any_finite_values(engine, data, p, dtype):
    n, d = data.draw(st.integers(1, 4)), data.draw(st.integers(1, 5))
    numbers = st.floats(allow_nan=False, allow_infinity=False, width=torch.finfo(dtype).bits)
    x = torch.tensor(data.draw(st.lists(numbers, min_size=n * d, max_size=n * d)), dtype=dtype).view(n, d) / 16
    for points in (x, x.repeat(9, 1)):
        assert_relative(pk.cdist(points, p=p), oracle.distances(points, points, p))


@pytest.mark.parametrize("p", PS)
def test_gradcheck(engine, p):
    x, y = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(2, 4, 3), (5, 3)])

    def everything(x, y):
        return pk.cdist(x, y, p), pk.cdist(x, p=p), pk.pdist(x, p), pk.pairwise_distance(x, y[:4], p)

    assert torch.autograd.gradcheck(everything, (x, y), fast_mode=True)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("p", [0.01, 0.5, 0.99])
def test_p_below_one(engine, p, dtype):
    x, y = sample("uneven features", 9, 19, 2, dtype)
    assert_relative(pk.cdist(x, y, p), oracle.distances(x, y, p), 32 / p)


@pytest.mark.parametrize("p", PS[1:])
@pytest.mark.parametrize("bad", [float("nan"), INF])
@pytest.mark.parametrize("shape", [(5, 4, 3), (140, 150, 64)])
def test_bad_rows_stay_in_their_pairs(engine, shape, bad, p):
    x, y = sample("plain", *shape, torch.float32)
    expected = pk.cdist(x, y, p)
    x[1, 2] = y[0, 0] = expected[1] = expected[:, 0] = bad
    torch.testing.assert_close(pk.cdist(x, y, p), expected, equal_nan=True)


@pytest.mark.parametrize("d", [1, 3, 7, 40])
@pytest.mark.parametrize("shapes", [((700,), (700,)), ((3, 290), (290,)), ((90, 1), (1, 7)), ((600,), ())])
def test_row_by_row_over_several_tiles(isa, threads, shapes, d):
    x, y = torch.randn(*shapes[0], 2 * d)[..., :d].requires_grad_(), torch.randn(*shapes[1], d, requires_grad=True)
    exact = [points.detach().double().requires_grad_() for points in (x, y)]
    result, expected = pk.pairwise_distance(x, y), (exact[0] - exact[1] + 1e-6).norm(dim=-1)
    assert_relative(result, wide(expected))
    upstream = torch.randn_like(result)
    gradients = torch.autograd.grad(result, (x, y), upstream)
    for actual, true in zip(gradients, torch.autograd.grad(expected, exact, upstream.double()), strict=True):
        summed_norms = upstream.abs().sum_to_size(actual.shape[:-1])
        assert ((actual - true).norm(dim=-1) <= 64 * eps(torch.float32) * summed_norms).all()


@pytest.mark.parametrize("dtype", [*FLOATS, torch.bfloat16])
@pytest.mark.parametrize("m", [1, 2, 5, 17, 47])
def test_many_rows_against_a_few(isa, m, dtype):
    for d in (3, 70):
        x, y = torch.randn(700, d).to(dtype), torch.randn(m, d).to(dtype)
        assert_relative(pk.cdist(x, y), oracle.distances(x, y), 32 if dtype in FLOATS else 1)
    if dtype in FLOATS:
        check_gradients(x[:, :5], y[:, :5], 2)


@pytest.mark.parametrize("p", [2.5, 4, 7.5, 8, 8.5, 9])
def test_powers_by_multiplication(isa, p):
    x, y = sample("plain", 9, 19, 21, torch.float32)
    assert_relative(pk.cdist(x, y, p), oracle.distances(x, y, p))
    check_gradients(x, y, p)


@pytest.mark.parametrize("dtype", FLOATS)
def test_roots_are_exact_for_squares_and_keep_order(isa, dtype):
    origin, whole = torch.zeros(1, 1, dtype=dtype), torch.arange(4096, dtype=dtype)[:, None]
    assert torch.equal(pk.cdist(origin, whole), whole.T)
    points = torch.rand(200_000, 2, dtype=dtype)
    squares, order = pk.cdist(origin.expand(1, 2), points, metric="sqeuclidean").sort()
    roots = pk.cdist(origin.expand(1, 2), points).gather(1, order)
    assert_relative(roots, np.sqrt(wide(squares)), 0.6)
    assert (roots.diff() >= 0).all()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("kind", DATA)
def test_narrowest_expansion_straight_into_the_result(isa, kind, dtype):
    x, y = sample(kind, 129, 192, 33, dtype)
    expected = oracle.distances(x, y)
    assert_relative(pk.cdist(x, y), expected)
    assert_relative(pk.cdist(x, y, metric="sqeuclidean"), expected**2, 64)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("d", [3, 40])
def test_rows_that_differ_in_a_tiny_feature_alone(engine, d, dtype):
    x = torch.randn(140, d, dtype=dtype)
    x[:, 1] *= torch.finfo(dtype).tiny ** 0.84
    x[70], x[139] = x[3], x[130]
    assert_relative(pk.cdist(x), oracle.distances(x, x))
    x[70, 1] = x[139, 1] = 0
    expected = oracle.distances(x, x)
    assert_relative(pk.cdist(x), expected)
    assert_relative(pk.cdist(x, x.clone()), expected)
