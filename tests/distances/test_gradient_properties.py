"""The gradient's bound where several hard things meet: many tiles, one set, a high p, extreme scales, masked rows."""

import math

import numpy as np
import oracle
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import FLOATS, INF, assert_relative, assert_row_gradient, assert_within, eps, wide
from torch.testing import assert_close

import pairkit as pk

# Within a tile; past one in rows, and in columns; lanes along the features; the expanded gradient.
SHAPES = [(5, 4, 3), (90, 30, 1), (53, 290, 3), (3, 70, 40), (131, 133, 96)]


def check_rows(gradient, own, other, upstream, p, w):
    """Against the oracle, on some of the rows."""
    some = slice(None, None, max(len(own) // 6, 1))
    roots = 1 if w is None else wide(w) ** (1 / oracle.Wide(p))
    slopes = oracle.norm_gradient(oracle.differences(own[some], other) * roots, p) * roots
    terms = [wide(part[some])[..., None] * slopes for part in upstream]
    assert_row_gradient(gradient[some], np.concatenate(terms, 1), -2, max(1, p / 32) if p < INF else 1)


@pytest.mark.parametrize("call", ["two sets", "one set", "pdist"])
@settings(max_examples=60)
@given(
    shape=st.sampled_from(SHAPES),
    p=st.sampled_from([2, 2, 2, 1, 1.5, 3, 24, 80, INF]),
    dtype=st.sampled_from(FLOATS),
    point_scale=st.sampled_from([0, 0, 0.05, -0.37, 0.37, -0.8, 0.8]),
    pull_scale=st.sampled_from([0, -0.75, 0.75]),
    padding=st.sampled_from([None, math.nan, INF, "largest"]),
    weighted=st.booleans(),
    seed=st.integers(0, 99),
)
def test_norms(engine, call, shape, p, dtype, point_scale, pull_scale, padding, weighted, seed):
    torch.manual_seed(seed)
    largest = torch.finfo(dtype).max
    if engine == "torch" and dtype is torch.float64 and abs(point_scale + pull_scale) > 0.9:
        pull_scale = -pull_scale  # its limit in the manual
    n, m, d = shape if p == 2 and engine != "torch" else (*shape[:2], min(shape[2], 9))
    x, y = oracle.sample("plain", n, m, d, torch.float64)
    # On a grid differences are exact, so rounding makes no ties.
    x, y = ((side * 64).round().mul(2.0 ** round(point_scale * math.log2(largest))).to(dtype) for side in (x, y))
    x, y = (x, y) if call == "two sets" else (y, y)
    w = torch.rand(d, dtype=dtype) + 0.5 if weighted and p < INF else None
    upstream = (torch.randn(len(x), len(y), dtype=torch.float64) * largest**pull_scale).to(dtype)
    upstream = upstream.triu(1) if call == "pdist" else upstream
    real = [torch.arange(len(side)) % 7 != (-1 if padding is None else 2) for side in (x, y)]
    upstream *= real[0][:, None] & real[1]
    fill = largest if padding == "largest" else padding or 0
    leaves = [side.masked_fill(~mask[:, None], fill).requires_grad_() for side, mask in zip((x, y), real, strict=True)]

    if call == "two sets":
        pk.cdist(*leaves, p, w=w).backward(upstream)
        check_rows(leaves[0].grad, x, y, [upstream], p, w)
        check_rows(leaves[1].grad, y, x, [upstream.T], p, w)
    else:
        result = pk.pdist(leaves[1], p, w=w) if call == "pdist" else pk.cdist(leaves[1], p=p, w=w)
        result.backward(pk.condense(upstream) if call == "pdist" else upstream)
        check_rows(leaves[1].grad, y, y, [upstream, upstream.T], p, w)
    assert leaves[1].grad.isfinite().all() and not leaves[1].grad[~real[1]].any()


@pytest.mark.parametrize("p", [24, 80])
def test_a_high_p_on_one_set_past_one_tile(engine, p):
    x, w = (10 * torch.arange(90.0))[:, None].requires_grad_(), torch.ones(1, requires_grad=True)
    for total in (pk.pdist(x, p, w=w).sum(), pk.cdist(x, p=p, w=w).sum() / 2):
        of_x, of_w = torch.autograd.grad(total, (x, w))
        assert_close(of_x[:, 0], 2 * torch.arange(90.0) - 89)
        assert_close(of_w[0], total / p)


@pytest.mark.parametrize("r", [1e-14, 1e-18, 1e15, 1e12])
@pytest.mark.parametrize(
    "distance",
    [pk.cdist, lambda x, y: pk.knn(x, y).distances, lambda x, y: pk.pairwise_distance(x, y, eps=0), pk.Energy()],
    ids=["cdist", "knn", "pairwise_distance", "Energy"],
)
def test_an_inverse_distance(engine, distance, r):
    x = torch.tensor([[r, 0.0]], requires_grad=True)
    (1 / distance(x, torch.zeros(1, 2)).abs()).sum().backward()
    assert_relative(x.grad, np.array([[-1 / wide(x)[0, 0] ** 2, 0]]))


@pytest.mark.parametrize(("scale", "pull"), [(1e-8, 1e28), (1e8, 1e-28), (1e-30, 1e-30), (1e30, 1e30)])
def test_cosines_under_an_extreme_incoming_gradient(engine, scale, pull):
    x, y = torch.tensor([[scale, 0.0]], requires_grad=True), torch.tensor([[0.0, scale]])
    for cosine in (pk.cosine_similarity(x, y, eps=0), -pk.cdist(x, y, metric="cosine")[0]):
        (gradient,) = torch.autograd.grad(cosine, x, torch.tensor([pull]))
        assert_within(gradient, np.array([[0, pull / scale]]), 64 * eps(x.dtype) * pull / scale)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("side", ["rows", "columns"])
def test_many_repaired_pairs_of_one_point(isa, set_threads, side, dtype):
    """One large pull and many of just under half an ulp, on pairs too close for the expansion."""
    set_threads(1)
    few, many = torch.randn(256, 96, dtype=dtype), torch.randn(384, 96, dtype=dtype)
    few[0, 0] = 0
    close = slice(None) if side == "columns" else slice(0, 90)
    many[close] = few[0]
    many[close, 0] = 2.0**-7
    upstream = torch.zeros(256, 384, dtype=dtype)
    upstream[0, close] = 0.49 * eps(dtype)
    upstream[0, 0] = 1
    few.requires_grad_()
    (pk.cdist(few, many) if side == "rows" else pk.cdist(many, few).T).backward(upstream)
    # A quarter of the bound, as the rest is the expansion's.
    assert_relative(few.grad[0, :1], -wide(upstream).sum(keepdims=True)[0], 16)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("p", [-1, -0.5, -2, -30, -INF])
@pytest.mark.parametrize("d", [1, 3, 19, 300])
def test_pairwise_distance_with_a_negative_p(engine, d, p, dtype):
    for kind in ("plain", "shifted", "huge", "tiny"):
        x, y = oracle.sample(kind, 40, 40, d, dtype)
        differences = wide(x) - wide(y)
        if p == -INF:
            differences = wide(x - y)  # rounding makes ties
        size = np.abs(differences)
        least = size.min(-1, keepdims=True)
        with np.errstate(all="ignore"):
            norm = least if p == -INF else least * ((size / least) ** p).sum(-1, keepdims=True) ** oracle.Wide(1 / p)
            slopes = (size == least) / (size == least).sum(-1, keepdims=True) if p == -INF else (size / norm) ** (p - 1)
        result = pk.pairwise_distance(x.requires_grad_(), y, p, eps=0)
        assert_relative(result, np.where(least > 0, norm, 0)[:, 0], 32 / min(-p, 1))
        result.sum().backward()
        assert_row_gradient(x.grad, np.where(least > 0, np.sign(differences) * slopes, 0)[:, None], -2)


@pytest.mark.parametrize("p", [-1, -2.5, -INF])
def test_a_negative_p_agrees_with_torch(engine, p):
    x = torch.tensor([[1, 1], [0, 3], [INF, 2], [INF, INF], [math.nan, 1], [math.nan, 0], [-4, 0.5]])
    for shift in (0, 1e-6):
        expected = F.pairwise_distance(x, torch.zeros(2), p, shift)
        assert_close(pk.pairwise_distance(x, torch.zeros(2), p, shift), expected, equal_nan=True)
    with pytest.raises(ValueError, match="no features"):
        pk.pairwise_distance(torch.ones(2, 0), torch.ones(2, 0), p)
    points = torch.randn(4, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: pk.pairwise_distance(x, x[0] + 1, p), points, fast_mode=True)


@pytest.mark.parametrize("size", [1e32, 1e33])
def test_weights_beside_a_steep_quotient(isa, size):
    x, y, w = 1e-7 * torch.randn(50, 300), 1e-7 * torch.randn(3, 300), torch.full((300,), 100.0)
    upstream = torch.full((50, 3), size)
    (gradient,) = torch.autograd.grad(pk.cdist(x.requires_grad_(), y, metric="euclidean", w=w), x, upstream)
    terms = 10 * oracle.wide(upstream)[..., None] * oracle.norm_gradient(oracle.differences(x, y))
    oracle.assert_row_gradient(gradient, terms, -2)


@pytest.mark.parametrize("shape", [(4, 4, 3), (50, 3, 300)])
def test_a_weight_times_the_incoming_gradient_may_overflow(isa, shape):
    n, m, d = shape
    x, y, upstream = 1e-10 * torch.randn(n, d), 1e-10 * torch.randn(m, d), torch.full((n, m), 3e35)
    distances = pk.cdist(x.requires_grad_(), y, metric="sqeuclidean", w=torch.full((d,), 1e4))
    terms = 2e4 * oracle.wide(upstream)[..., None] * oracle.differences(x, y)
    oracle.assert_row_gradient(torch.autograd.grad(distances, x, upstream)[0], terms, -2)


@pytest.mark.parametrize(
    ("x_size", "y_size", "floor", "pull"),
    [(1e300, 1e-300, 0, 1), (1e-300, 1e-300, 0, 1e-290), (1e200, 1e307, 1e-8, 1e290), (1e-120, 1e150, 1e-100, 1e-50)],
)
@pytest.mark.parametrize("d", [3, 5000])
def test_cosine_similarity_at_the_ends_of_float64(isa, x_size, y_size, floor, pull, d):
    """No wider type holds these squares, and equal features make every addition round the same way."""
    x, y = torch.full((2, 1, d), 0.1, dtype=torch.float64)
    x, y = (x * x_size).requires_grad_(), y * y_size
    y[0, ::2] *= -0.3
    similarity = pk.cosine_similarity(x, y, eps=floor)
    (gradient,) = torch.autograd.grad(similarity, x, torch.tensor([pull], dtype=torch.float64))

    length, direction = oracle.norm(wide(x))[0], oracle.unit_rows(y)
    floored = max(length, floor)
    cosine = (wide(x) * direction).sum(-1) / floored
    turn = direction - cosine * oracle.unit_rows(x) if length > floor else direction
    assert_relative(similarity, cosine)
    assert oracle.norm(wide(gradient) - turn * pull / floored) <= 64 * eps(x.dtype) * pull / floored
