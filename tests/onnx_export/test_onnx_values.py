"""Exported graphs keep pairkit's accuracy in onnxruntime. An export takes seconds, so each holds many calls.

Most are in float64, where a constant that was rounded to float32 shows.
"""

import math

import kernel_oracle
import metric_oracle
import numpy as np
import oracle
import pytest
import torch
from oracle import INF, assert_relative, assert_within
from torch.nn import functional
from torch.testing import assert_close

import pairkit as pk
from pairkit._metrics import catalogue

pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")
from onnx_graphs import exported

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*axis name")

KINDS = ["plain", "shifted", "near duplicates"]
EPS = oracle.eps(torch.float64)
ONES = torch.ones(3, dtype=torch.float64)
POWERS = [0, 0.75, 1, 2, 3.3, INF]
METRICS = ["sqeuclidean", "correlation", "jaccard"]
FAMILIES = ["RBF", "Matern 2.5", "RationalQuadratic 3000.0", "Laplacian"]
PI = 4 * np.arctan(oracle.wide(ONES[0]))


def sample(kind, n=9, m=7, dtype=torch.float64):
    return oracle.sample(kind, n, m, 3, dtype)


def exact(name, x, y, lengthscale):
    return kernel_oracle.Exact(kernel_oracle.FAMILIES[name], x, y, lengthscale)


def distances(x, y):
    weights, first = torch.tensor([0.3, 0.0, 1.7], dtype=x.dtype), x[: len(y)]
    return {
        **{p: pk.cdist(x, y, p) for p in POWERS},
        **{name: pk.cdist(x, y, metric=name) for name in METRICS},
        "jensenshannon": pk.cdist(x.abs(), y.abs(), metric="jensenshannon"),
        "haversine": pk.cdist(x[:, :2], y[:, :2], metric="haversine"),
        "weighted": pk.cdist(x, y, 1, w=weights),
        "similarity": pk.cosine_similarity(first, y, eps=0),
    }


@pytest.fixture(scope="module")
def graph_of_distances():
    return exported(distances, *[side / 8 for side in sample("plain")])


@pytest.mark.parametrize("kind", [*KINDS, "binary", "huge", "tiny"])
def test_norms(graph_of_distances, kind):
    x, y = sample(kind)
    found = graph_of_distances(x, y)
    for p in POWERS:
        assert_relative(found[p], oracle.distances(x, y, p), 256 if p == 0.75 else 32)


@pytest.mark.filterwarnings("ignore:a latitude")
@pytest.mark.parametrize("kind", KINDS)
def test_metrics(graph_of_distances, kind):
    x, y = sample(kind)
    found = graph_of_distances(x, y)
    for name in METRICS:
        expected = metric_oracle.distances(name, x, y, ONES)
        assert_within(found[name], expected, 32 * EPS * (1 if name == "correlation" else expected))
    assert_within(found["jensenshannon"], metric_oracle.distances("jensenshannon", x.abs(), y.abs(), ONES), 32 * EPS)
    angles = metric_oracle.distances("haversine", x[:, :2], y[:, :2], ONES)
    assert_within(found["haversine"], angles, 32 * EPS * angles + 1e-14 / np.cos(angles / 2))
    assert_relative(found["weighted"], np.abs(oracle.differences(x, y)) @ np.array([0.3, 0, 1.7]))
    assert_within(found["similarity"], oracle.cosines(x, y).diagonal(), 32 * EPS)


def kernels(x, y):
    product = 1.000001 * pk.RBF(0.7).on([0, 2]) * pk.Laplacian(1.3) + 1e-9 * pk.Energy()
    return {
        **{name: kernel_oracle.FAMILIES[name].make(0.7)(x, y) for name in FAMILIES},
        "periodic": pk.Periodic(lengthscale=1.3, period=0.7)(x, y),
        "polynomial": pk.Polynomial(degree=3, gamma=0.1, coef0=0.3)(x, y),
        "algebra": product(x, y),
        "per feature": pk.RBF([0.7, 1.1, 2.3])(x, y),
        "mmd2": pk.mmd2(x, y, pk.RBF(1e4)),
        "median": pk.median_distance(x, y),
        "hsic": pk.hsic(x[: len(y)], y, pk.RBF(0.7), pk.Laplacian(1.3)),
    }


@pytest.fixture(scope="module")
def graph_of_kernels():
    return exported(kernels, *sample("plain"))


@pytest.mark.parametrize("kind", KINDS)
def test_kernels(graph_of_kernels, kind):
    x, y = sample(kind)
    found = graph_of_kernels(x, y)
    for name in FAMILIES:
        assert_within(found[name], exact(name, x, y, 0.7).value, 16 * EPS)
    assert_within(found["per feature"], exact("RBF", x, y, [0.7, 1.1, 2.3]).value, 16 * EPS)
    sines = np.sin(PI * oracle.differences(x, y) / 0.7) / 1.3
    assert_within(found["periodic"], np.exp(-2 * (sines**2).sum(-1)), 32 * EPS)
    size = 3 * (0.1 * np.outer(oracle.norm(oracle.wide(x)), oracle.norm(oracle.wide(y))) + 0.3) ** 3
    assert_within(found["polynomial"], (0.1 * (oracle.wide(x) @ oracle.wide(y).T) + 0.3) ** 3, 16 * EPS * size)
    product = exact("RBF", x[:, ::2], y[:, ::2], 0.7).value * exact("Laplacian", x, y, 1.3).value
    assert_within(found["algebra"], 1.000001 * product - 1e-9 * oracle.distances(x, y), 16 * EPS)


@pytest.mark.parametrize("kind", KINDS)
def test_statistics(graph_of_kernels, kind):
    x, y = sample(kind)
    found, pooled, m = graph_of_kernels(x, y), torch.cat([x, y]), len(y)
    # So wide a kernel needs a true expm1.
    centred = exact("RBF", pooled, pooled, 1e4).centred
    kernel_oracle.assert_mmd(found["mmd2"], kernel_oracle.mmd_weights(len(x), m), centred)
    apart = oracle.distances(pooled, pooled)[np.triu_indices(len(pooled), 1)]
    apart = np.sort(apart[apart > 0])
    assert_relative(found["median"][None], apart[None, (len(apart) - 1) // 2])
    centring = np.eye(m) - 1 / oracle.wide(m * ONES[0])
    first, second = exact("RBF", x[:m], x[:m], 0.7).value, exact("Laplacian", y, y, 1.3).value
    assert_within(found["hsic"], (centring @ first @ centring * second).sum() / m**2, 16 * EPS)


@pytest.mark.filterwarnings("ignore:a latitude")
@pytest.mark.parametrize("value", [math.nan, INF])
@pytest.mark.parametrize("column", range(3))
def test_values_that_are_not_finite_spread_as_in_eager(graph_of_distances, graph_of_kernels, value, column):
    x, y = sample("plain")
    x[1, column] = y[2, column] = value
    assert_close(graph_of_distances(x, y), distances(x, y), equal_nan=True)
    assert_close(graph_of_kernels(x, y), kernels(x, y), equal_nan=True)


@pytest.mark.filterwarnings("ignore:a latitude")
def test_coordinates_beyond_the_range_of_float32(graph_of_distances, graph_of_kernels):
    x, y = [1e50 * side for side in sample("plain")]
    assert_close(graph_of_distances(x, y)["correlation"], pk.cdist(x, y, metric="correlation"))
    assert_close(graph_of_kernels(x, y)["periodic"], kernels(x, y)["periodic"])


LEARNABLE = pk.Learnable(1.0 * pk.RBF(torch.tensor([0.7, 1.1, 2.3])))


def any_rows(x, y):
    nearest = pk.knn(x, y, k=2)
    return {
        "itself": pk.cdist(x),
        "pdist": (condensed := pk.pdist(x, 1)),
        "squareform": (square := pk.squareform(condensed)),
        "condense": pk.condense(square),
        "matmul": pk.kernel_matmul(x, y, y, LEARNABLE),
        "logsumexp": pk.kernel_logsumexp(x, y, pk.RBF(0.01)),
        "mmd2": pk.mmd2(x, y, pk.RBF(0.7), unbiased=True),
        "distances": nearest.distances,
        "indices": nearest.indices,
        "masked": pk.knn(x, y, k=3, mask=y[:, 0] < INF).indices,
        "farthest": pk.farthest_points(x, 2),
    }


@pytest.fixture(scope="module")
def graph_of_any_rows():
    return exported(any_rows, *sample("plain", dtype=torch.float32), held=LEARNABLE, rows="nm")


@pytest.mark.parametrize("kind", [*KINDS, "binary"])
@pytest.mark.parametrize(("n", "m"), [(2, 2), (3, 40), (131, 17)])
def test_dynamic_rows_in_float32(graph_of_any_rows, kind, n, m):
    x, y = sample(kind, n, m, torch.float32)
    found, pooled, eps = graph_of_any_rows(x, y), torch.cat([x, y]), oracle.eps(x.dtype)
    assert {name for name, value in found.items() if value.dtype is not torch.float32} == {
        "indices",
        "masked",
        "farthest",
    }
    assert_relative(found["itself"], oracle.distances(x, x), 1)
    assert torch.equal(found["itself"], found["itself"].T) and not found["itself"].diagonal().any()
    assert_relative(found["squareform"], oracle.distances(x, x, 1), 1)
    assert_relative(found["pdist"], oracle.distances(x, x, 1)[np.triu_indices(n, 1)], 1)
    assert torch.equal(found["condense"], found["pdist"])
    values = exact("RBF", x, y, [0.7, 1.1, 2.3]).value
    assert_within(found["matmul"], values @ oracle.wide(y), 16 * eps * np.abs(oracle.wide(y)).sum(0))
    logs = np.logaddexp.reduce(exact("RBF", x, y, 0.01).log, -1)
    assert_within(found["logsumexp"], logs, eps * (1 + np.abs(logs)))
    weights = kernel_oracle.mmd_weights(n, m, unbiased=True)
    kernel_oracle.assert_mmd(found["mmd2"], weights, exact("RBF", pooled, pooled, 0.7).centred)
    # Ties go to the lower index.
    apart = oracle.distances(x, y)
    order = apart.astype(np.float32).argsort(-1, kind="stable")[:, :2]
    assert found["indices"].tolist() == order.tolist()
    assert_relative(found["distances"], np.take_along_axis(apart, order, -1), 1)


@pytest.mark.parametrize(("n", "m"), [(2, 2), (20, 11)])
def test_masked_searches_and_farthest_points_take_any_rows(graph_of_any_rows, n, m):
    x, y = sample("plain", n, m, torch.float32)
    found, expected = graph_of_any_rows(x, y), any_rows(x, y)
    for name in ("masked", "farthest"):
        assert torch.equal(found[name], expected[name])


def test_nan_rows_are_found_last(graph_of_any_rows):
    x, y = torch.zeros(2, 3), torch.tensor([[math.nan] * 3, [INF] * 3, [1.0] * 3])
    assert graph_of_any_rows(x, y)["indices"].tolist() == [[2, 1]] * 2


def test_halves_integers_and_batches():
    def calls(halves, integers, bits):
        return {
            "float16": pk.cdist(halves, halves[0], 1),
            "bfloat16": pk.RBF(50.0)(halves.bfloat16(), halves[0].bfloat16()).float(),
            "int64": pk.cdist(integers, integers[:2], 1),
            "uint8": pk.cdist(bits, bits[:2], metric="bit_hamming"),
        }

    def inputs():
        halves, bits = (100 * torch.randn(2, 5, 3)).half(), torch.randint(256, (5, 3), dtype=torch.uint8)
        return halves, 2**50 + torch.randint(9, (5, 3)), bits

    with torch.inference_mode():
        graph = exported(calls, *inputs())
    given = inputs()
    assert_close(graph(*given), calls(*given), rtol=0, atol=0)
    given[1][4, 0] = 2**53 + 1
    assert graph(*given)["int64"].isnan().any(-1).tolist() == [False] * 4 + [True]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", oracle.FLOATS)
def test_the_other_calls_give_eagers_values(dtype):
    left_out = ("mahalanobis", "bit_hamming", "haversine", "jensenshannon")
    learnable = pk.Learnable(1.3 * pk.Matern(0.7, nu=0.5) + pk.Periodic(period=0.7) * pk.RBF(2.3).on([1])).to(dtype)

    def calls(x, y):
        weights = (y[:, 0] > y[0, 0]) + 0.3
        return {
            **{name: pk.cdist(x, y, metric=name) for name in catalogue.METRICS if name not in left_out},
            **{p: pk.pairwise_distance(x[: len(y)], y, p) for p in (-INF, -1.3, 2)},
            "learnable": learnable(x, y),
            "logsumexp": pk.kernel_logsumexp(x, y, learnable, bias=weights),
            "mmd2": pk.mmd2(x, y, y_weights=weights),
            "hsic": pk.hsic(x[: len(y)], y, unbiased=True, normalize=True),
            "chamfer": pk.chamfer_distance(x, y),
            "farthest": pk.farthest_points(x, 4),
            "masked": pk.knn(x, y, k=2, mask=weights > 1).distances,
        }

    graph = exported(calls, *sample("plain", dtype=dtype), held=learnable)
    for kind in [*KINDS, "binary"]:
        x, y = sample(kind, dtype=dtype)
        tolerance = 64 * oracle.eps(dtype)
        assert_close(graph(x, y), calls(x, y), rtol=tolerance, atol=tolerance, equal_nan=True)


def test_torchs_calls_under_accelerate():
    def calls(x, y):
        return {"cdist": torch.cdist(x, y), "rows": functional.pairwise_distance(x, y, 1, eps=1e-9)}

    with pk.accelerate():
        graph = exported(calls, *sample("plain", 30, 30))
    assert torch.DispatchKey.CompositeImplicitAutograd not in torch.ops.aten.cdist.default.py_kernels
    for kind in KINDS:
        x, y = sample(kind, 30, 30)
        found = graph(x, y)
        assert_relative(found["cdist"], oracle.distances(x, y))
        assert_relative(found["rows"], oracle.norm(oracle.wide(x) - oracle.wide(y) + 1e-9, 1))
