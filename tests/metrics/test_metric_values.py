"""Each metric against SciPy, against its axioms, and where rounding or range is hard."""

import math

import mpmath
import numpy as np
import oracle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from metric_cases import (
    BOOLEAN,
    CASES,
    METRICS,
    WEIGHTED,
    assert_agrees,
    options,
    random_points,
    real_points,
    reference,
)
from oracle import FLOATS, INF
from scipy.spatial import distance
from sklearn import datasets
from torch.testing import assert_close

import pairkit as pk
from pairkit._metrics.catalogue import find_metric


def test_every_name_that_scipy_knows():
    for alias, info in distance._METRIC_ALIAS.items():
        assert find_metric(2, alias) == find_metric(2, alias.upper()) == find_metric(2, info.canonical_name)
    assert set(METRICS) == {*distance._METRICS, "haversine", "nan_euclidean", "negative_dot"}


@pytest.mark.parametrize(("name", "weighted"), CASES)
def test_real_data(engine, name, weighted):
    points = real_points(name)[:70].float()
    x, y, arguments = points[:17], points[17:], options(name, weighted, points.shape[1])
    between, within = reference(x, y, **arguments), reference(y[:25], None, **arguments)
    for dtype in FLOATS:
        assert_agrees(pk.cdist(x.to(dtype), y.to(dtype), **arguments), between, name)
        assert_agrees(pk.pdist(y[:25].to(dtype), **arguments), within, name)
        distances, indices = pk.knn(x.to(dtype), y.to(dtype), 5, **arguments)
        assert distances.dtype is dtype
        assert_agrees(distances, between.sort().values[:, :5], name)
        assert_agrees(distances, between.gather(1, indices), name)


@given(st.sampled_from(CASES), st.integers(1, 9), st.integers(1, 70), st.sampled_from([4, 7, 16, 33, 300]))
def test_any_shape(isa, case, n, m, d):
    name = case[0]
    x, y, arguments = random_points(name, n, d), random_points(name, m, d), options(*case, d)
    if name == "mahalanobis":
        arguments["VI"] = torch.eye(d).double() + torch.rand(d, d) / d
    assert_agrees(pk.cdist(x, y, **arguments), reference(x, y, **arguments), name)


@pytest.mark.parametrize(("name", "weighted"), CASES)
def test_many_tiles_and_batches(threads, name, weighted):
    x, y, arguments = random_points(name, 2, 1, 140, 70), random_points(name, 2, 300, 70), options(name, weighted, 70)
    found = pk.cdist(x, y, **arguments)
    if name not in ("seuclidean", "mahalanobis"):
        x, y, found = x[..., ::20, :], y[..., ::7, :], found[..., ::20, ::7]
    assert_agrees(found[1, 0], reference(x[1, 0], y[0], **arguments), name)


@pytest.mark.parametrize(("name", "weighted"), CASES)
def test_axioms(engine, name, weighted):
    x, arguments = random_points(name, 30, 12).float(), options(name, weighted, 12)
    x[20:] = x[:10]
    square = pk.cdist(x, **arguments)
    assert torch.equal(square, square.T) and (square >= 0).all() == METRICS[name].never_negative
    assert_close(square, pk.cdist(x, x.clone(), **arguments))
    if METRICS[name].zero_for_equal_rows:
        assert not square.diagonal().any() and not square.diagonal(20).any()
        assert not pk.cdist(x[:1], x.T.contiguous().T, **arguments)[0, ::20].any()
    if METRICS[name].triangle_inequality:
        assert (square[:, None] <= (square[:, :, None] + square) * (1 + 1e-5)).all()


@pytest.mark.parametrize(("name", "weighted"), CASES)
def test_equal_rows_tie_in_knn(isa, name, weighted):
    distinct, arguments = random_points(name, 25, 19).float(), options(name, weighted, 19)
    x, y = random_points(name, 20, 19).float(), distinct.repeat(8, 1)
    distances, indices = pk.knn(x, y, 200, **arguments)
    by_index = torch.empty_like(distances).scatter(1, indices, distances)
    assert torch.equal(by_index, by_index[:, :25].repeat(1, 8))
    assert (indices.argsort().view(20, 8, 25).diff(dim=1) > 0).all()
    assert torch.equal(pk.knn(x, y, 11, **arguments).indices, indices[:, :11])


@pytest.mark.parametrize(("name", "weighted"), [case for case in CASES if case[0] not in ("mahalanobis", "haversine")])
def test_degenerate_rows(engine, name, weighted):
    x = torch.tensor([[0, 0, 0, 0], [1, 1, 1, 1], [1, 0, 1, 0], [0, 0, 1, 0], [-1, -1, -1, -1], [2, 0.5, 0, -1]])
    x = x[:4] if name == "dice" else x
    arguments = options(name, weighted, 4)
    expected = reference(x, x, **arguments)
    if name == "correlation":
        # SciPy's weighted mean of a constant row need not be that constant.
        constant = [0, 1, 3, 4] if weighted else [0, 1, 4]
        expected[constant] = expected[:, constant] = math.nan
    assert_agrees(pk.cdist(x, **arguments), expected, name)


@pytest.mark.parametrize("name", WEIGHTED)
def test_all_weights_zero(engine, name):
    x, arguments = random_points(name, 4, 5), options(name, False, 5) | {"w": torch.zeros(5).double()}
    assert_agrees(pk.cdist(x, **arguments), reference(x, x, **arguments), name)


@pytest.mark.parametrize("name", [name for name in METRICS if name not in (*BOOLEAN, "hamming", "nan_euclidean")])
def test_nan_stays_in_its_row(engine, name):
    x = random_points(name, 20, 2 if name == "haversine" else 5)
    given = {"seuclidean": {"V": torch.ones(5)}, "mahalanobis": {"VI": torch.eye(5)}}.get(name, {})
    expected = pk.cdist(x, metric=name, **given)
    x[3, 1] = expected[3] = expected[:, 3] = math.nan
    assert_close(pk.cdist(x, metric=name, **given), expected, equal_nan=True)


@pytest.mark.parametrize("name", BOOLEAN)
def test_anything_but_zero_is_true(name):
    x = torch.tensor([0, 0, -2, 0.5, math.nan, INF])[torch.randint(6, (9, 20))]
    assert torch.equal(pk.cdist(x, metric=name), pk.cdist(x != 0, metric=name))


@pytest.mark.parametrize("p", [0.5, 1, 2, 3, 80])
@pytest.mark.parametrize("kind", ["shifted", "near duplicates", "huge", "tiny"])
def test_weighted_norms_at_any_scale(engine, kind, p):
    x, y = oracle.sample(kind, 9, 20, 7, torch.float32)
    x[:, 2] = 1e37  # under a weight of 0
    for scale in (1, 1e-60, 1e60) if p > 1 else (1,):
        w = scale * options("minkowski", True, 7)["w"]
        expected = oracle.norm(oracle.differences(x, y) * oracle.wide(w) ** (1 / oracle.Wide(p)), p)
        oracle.assert_relative(pk.cdist(x, y, p, w=w), expected)


@pytest.mark.parametrize("kind", ["shifted", "huge", "tiny", "uneven features"])
@pytest.mark.parametrize("name", ["seuclidean", "mahalanobis"])
def test_standardising_at_any_scale(name, kind):
    x, y = oracle.sample(kind, 20, 30, 5, torch.float32)
    assert_agrees(pk.cdist(x, y, metric=name), reference(x, y, name), name)


def test_mahalanobis_far_from_the_origin():
    x, inverse = torch.randn(30, 4).double() + 1.7e9, torch.eye(4).double() + 0.3
    assert_agrees(pk.pdist(x, metric="mah", VI=inverse), reference(x, None, "mah", VI=inverse), "mahalanobis")


@pytest.mark.parametrize("dtype", FLOATS)
def test_mahalanobis_with_a_pseudo_inverse(dtype):
    x = real_points("euclidean")[:200].to(dtype)
    inverse = torch.linalg.pinv(x.double().T.cov(), rtol=1e-3).to(dtype)
    expected = reference(x[:20], None, "mahalanobis", VI=inverse)
    assert_close(pk.pdist(x[:20], metric="mah", VI=inverse).double(), expected, rtol=64 * oracle.eps(dtype), atol=0)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("name", "column"), [("breast_cancer", 30), ("breast_cancer", 7), ("wine", 3), ("digits", 0)])
def test_mahalanobis_with_a_constant_feature(name, column, dtype):
    data = np.insert(getattr(datasets, f"load_{name}")().data, column, 1, axis=1)
    x, inverse = (torch.from_numpy(array).to(dtype) for array in (data[:40], np.linalg.pinv(np.cov(data.T))))
    expected = reference(x, None, "mahalanobis", VI=inverse)
    assert_agrees(pk.pdist(x, metric="mah", VI=inverse), expected, "mahalanobis")
    assert_agrees(torch.vmap(lambda VI: pk.pdist(x, metric="mah", VI=VI))(inverse[None])[0], expected, "mahalanobis")


def test_mahalanobis_with_a_pseudo_inverse_computed_in_float32():
    x = real_points("euclidean").float()
    inverse = torch.linalg.pinv(x.T.cov())
    expected = reference(x[:20], None, "mahalanobis", VI=inverse)
    # Its own error, and so its most negative eigenvalue, is far above float32's eps.
    assert_close(pk.pdist(x[:20], metric="mah", VI=inverse).double(), expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_singular_inverse_with_uneven_features(dtype):
    x = torch.tensor([[0, 0, 0], [0, 1, 0], [0, 0, 1e30]], dtype=dtype)
    found = pk.cdist(x[:1], x, metric="mah", VI=torch.tensor([1e6, 1e-2, 0], dtype=dtype).diag())
    assert_agrees(found, torch.tensor([[0, 0.1, 0]], dtype=torch.float64), "mahalanobis")
    inverse = torch.block_diag(torch.full((2, 2), 2.0**40), torch.tensor(2.0**-40)).to(dtype)
    assert pk.pdist([[0.0, 0, 0], [0, 0, 1]], metric="mah", VI=inverse).item() == pytest.approx(2.0**-20, 1e-14, 0)


def test_a_constant_feature_cannot_be_standardised(backend):
    x = torch.tensor([[0.0, 0.1], [1.0, 0.1], [3.0, 0.1]], dtype=torch.float64)
    assert pk.pdist(x, metric="seuclidean").isnan().all()
    with pytest.raises(ValueError, match="singular"):
        pk.pdist(x, metric="mahalanobis")


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("offset", [0, 1e4, 1e12])
def test_correlation_at_any_offset(engine, offset, dtype):
    x = ((1 + offset * oracle.eps(dtype) * 100) * torch.randn(12, 200).double() + offset).to(dtype)
    centred = oracle.wide(x) - oracle.wide(x[:, :1])
    centred -= centred.mean(-1, keepdims=True)
    unit = centred / oracle.norm(centred)[:, None]
    oracle.assert_within(pk.cdist(x, metric="correlation"), 1 - oracle.matmul(unit, unit.T), 32 * oracle.eps(dtype))


@pytest.mark.parametrize("dtype", FLOATS)
def test_jensenshannon_of_close_and_sparse_rows(engine, dtype):
    gaps = torch.logspace(-12, 1.5, 16)[:, None]
    x = (torch.rand(6).double() * (gaps * torch.randn(16, 6).double()).exp()).to(dtype)
    x[::5, 0] = 0

    def exact(row):
        with mpmath.workdps(60):
            p, q = ([mpmath.mpf(v) / mpmath.fsum(side) for v in side] for side in (x[1].tolist(), row))
            terms = [a * mpmath.log(2 * a / (a + b)) for a, b in zip(p + q, q + p, strict=True) if a]
            return float(mpmath.sqrt(mpmath.fsum(terms) / 2))

    expected = np.array([[exact(row) for row in x.tolist()]])
    oracle.assert_within(pk.cdist(x[1:2], x, metric="js"), expected, 8 * oracle.eps(dtype))


@pytest.mark.parametrize("dtype", FLOATS)
def test_haversine_from_metres_to_antipodes(engine, dtype):
    angles = torch.cat([torch.logspace(-7, 0, 20), torch.linspace(1, 3.1, 20)]).double()
    x = torch.stack([angles - 1.55, torch.full_like(angles, 0.7)], -1).to(dtype)
    expected = oracle.distances(x, x)
    bound = 32 * oracle.eps(dtype) * expected + 32 * oracle.eps(torch.float64)
    oracle.assert_within(pk.cdist(x, metric="haversine"), expected, bound)
    poles = torch.tensor([[math.pi / 2, 0], [-math.pi / 2, 1]], dtype=dtype)
    opposite = torch.stack([-x[:, 0], x[:, 1] - math.pi], -1)
    across = pk.cdist(x, opposite, metric="haversine").diagonal()
    assert ((across - math.pi).abs() <= 5e-8 + 32 * oracle.eps(dtype)).all()
    assert pk.pdist(poles, metric="haversine").item() == pytest.approx(math.pi, abs=3e-7)


def test_jensenshannon_of_rows_whose_sum_overflows(engine):
    y = torch.tensor([[1.0, 1.0], [1.0, 3.0]]).double()
    assert_agrees(pk.cdist([[1e308, 1e308]], y, metric="js"), reference(y[:1], y, "js"), "jensenshannon")
