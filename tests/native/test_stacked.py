"""Batches of tiny matrices and narrow single rows, whose lanes run across the batch."""

import math

import native_cases as cases
import oracle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import DATA, FLOATS, INF, assert_relative, assert_row_gradient, wide

import pairkit as pk
from pairkit._pairs.measures import Euclidean

ENTRIES = 67


def batches(kind, n, m, d, dtype, entries=ENTRIES):
    x, y = oracle.sample(kind, entries * n, entries * m, d, dtype)
    return x.view(entries, n, d).requires_grad_(), y.view(entries, m, d).requires_grad_()


def assert_norms(x, y, p):
    result = pk.cdist(x, y, p)
    assert_relative(result, oracle.distances(x, y, p))
    upstream = torch.randn_like(result)
    terms = wide(upstream)[..., None] * oracle.norm_gradient(oracle.differences(x, y), p)
    of_x, of_y = torch.autograd.grad(result, (x, y), upstream)
    assert_row_gradient(of_x, terms, -2)
    assert_row_gradient(of_y, -terms, -3)


@pytest.mark.parametrize(("n", "m", "d"), [(1, 1, 1), (2, 2, 3), (3, 2, 40), (8, 8, 3)])
def test_tiny_matrices_are_stacked(isa, n, m, d):
    tiny = cases.operation((999, n, d), (999, m, d), measure=Euclidean())
    assert cases.plan(tiny, 2)["layout"] == "stacked"
    backward = cases.plan(tiny, 2, ["x1", "x2"])
    assert (backward["layout"], backward["sums"]) == ("stacked", {"x1": "written", "x2": "written"})
    assert cases.plan(cases.operation((999, 64, d), (999, 64, d)), 2)["layout"] == "across"


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("kind", DATA)
def test_hard_data(isa, kind, dtype):
    for n, m, d in [(2, 2, 3), (1, 3, 1), (3, 2, 37)]:
        for p in (2, 1, 3):
            assert_norms(*batches(kind, n, m, d, dtype), p)


@given(
    st.tuples(st.integers(1, 6), st.integers(1, 6), st.integers(1, 18)),
    st.integers(2, 300),
    st.sampled_from([2, 1, 1.5, INF]),
    st.sampled_from(FLOATS),
)
def test_any_shape(isa, shape, entries, p, dtype):
    assert_norms(*batches("plain", *shape, dtype, entries), p)


@pytest.mark.parametrize("n", [2, 3, 7])
def test_one_set(isa, n):
    x, _ = batches("shifted", n, 1, 3, torch.float32)
    square, upstream = pk.cdist(x), torch.randn(ENTRIES, n, n)
    assert_relative(square, oracle.distances(x, x))
    assert torch.equal(square, square.mT) and torch.equal(pk.pdist(x), pk.condense(square))
    slopes, above = oracle.norm_gradient(oracle.differences(x, x)), pk.condense(upstream)
    for result, pull, weights in [
        (square, upstream, upstream + upstream.mT),
        (pk.pdist(x), above, pk.squareform(above)),
    ]:
        assert_row_gradient(*torch.autograd.grad(result, x, pull), wide(weights)[..., None] * slopes, -2)


LAYOUTS = {
    "transposed": lambda x: x.mT.contiguous().mT,
    "gaps": lambda x: torch.cat([x, x], -1)[..., : x.shape[-1]],
    "batch last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
    "uneven batch": lambda x: torch.cat([x, x], 1)[:, : x.shape[1]],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(isa, layout, dtype):
    x, y, upstream = torch.randn(3, 5, 29, 3, 3).to(dtype)

    def results(arrange):
        a, b = arrange(x).detach().requires_grad_(), arrange(y).detach().requires_grad_()
        result = pk.cdist(a, b)
        return result, *torch.autograd.grad(result, (a, b), arrange(upstream))

    assert all(map(torch.equal, results(LAYOUTS[layout]), results(torch.clone)))


@pytest.mark.parametrize("other", [(2, 3), (40, 1, 2, 3), (300, 2, 3)])
def test_points_that_entries_share(isa, threads, other):
    cases.check(cases.operation((40, 300, 3, 3), other), threads, ["x1", "x2"])


@pytest.mark.parametrize("one_set", [False, True])
def test_a_kernel_and_its_parameters(isa, threads, one_set):
    kernel = cases.operation((9999, 3, 2), None if one_set else (9999, 2, 2), profile=cases.gaussian(2))
    assert cases.plan(kernel, threads, ["params"])["layout"] == "stacked"
    cases.check(kernel, threads, ["x1", "params"])


@pytest.mark.parametrize("function", [pk.cdist, pk.RBF(), pk.Polynomial(), pk.pairwise_distance, pk.cosine_similarity])
@pytest.mark.parametrize("spoiler", [math.nan, INF, 1e30])
def test_an_entry_spoils_no_other(isa, function, spoiler):
    x, y = torch.randn(2, ENTRIES, 2, 2)

    def results(x):
        x.requires_grad_()
        # The last entry is also the lanes' padding.
        result = function(x, y)[1:-1]
        return result, *torch.autograd.grad(result.sum(), x)

    spoilt = x.clone()
    spoilt[0, 0, 0] = spoilt[-1, 1, 1] = spoiler
    torch.testing.assert_close(results(spoilt), results(x), rtol=4 * oracle.eps(x.dtype), atol=1e-6)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("d", [1, 2, 5, 12, 50])
@pytest.mark.parametrize("kind", ["plain", "shifted", "huge", "tiny", "uneven rows"])
def test_single_rows(isa, kind, d, dtype):
    x, y = (points.requires_grad_() for points in oracle.sample(kind, 1100, 1100, d, dtype))
    for p, shift in [(2, 0), (2, 1e-6), (1.7, 1e-6)]:
        expected = oracle.norm(wide(x) - wide(y) + oracle.Wide(shift), p)
        assert_relative(pk.pairwise_distance(x, y, p, shift), expected)
    u, v, result = oracle.unit_rows(x), oracle.unit_rows(y), pk.cosine_similarity(x, y, eps=0)
    cosines = (u * v).sum(-1)
    oracle.assert_within(result, cosines, 32 * oracle.eps(dtype))
    lengths = oracle.norm(wide(x))[:, None]
    (gradient,) = torch.autograd.grad(result.sum(), x)
    oracle.assert_within(gradient, (v - cosines[:, None] * u) / lengths, 64 * oracle.eps(dtype) / lengths)
