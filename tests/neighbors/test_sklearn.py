"""The transformers of `pairkit.sklearn`, against scikit-learn's own."""

import inspect
import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import neighbors
from sklearn.base import clone
from sklearn.cluster import DBSCAN
from sklearn.datasets import load_digits
from sklearn.exceptions import NotFittedError
from sklearn.manifold import TSNE, Isomap, trustworthiness
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

from pairkit.sklearn import KNeighborsTransformer, RadiusNeighborsTransformer

# scikit-learn warns of a graph whose rows are not sorted.
pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.EfficiencyWarning")
each_class = pytest.mark.parametrize("kind", [KNeighborsTransformer, RadiusNeighborsTransformer])

POINTS, QUERIES = np.split(np.random.default_rng(0).random((80, 4)), [60])
WEIGHTS, COVARIANCE = np.array([0.5, 1.0, 2.0, 3.0]), np.cov(POINTS.T)
METRICS = [
    {},
    {"p": 1},
    {"p": 3},
    {"p": np.inf},
    {"p": None, "metric_params": {"p": 3}},
    {"p": 3, "metric_params": {"w": WEIGHTS}},
    {"metric_params": {"w": WEIGHTS}},
    {"metric": "manhattan", "p": 3},
    {"metric": "infinity", "algorithm": "kd_tree", "leaf_size": 5, "n_jobs": 1},
    {"metric": "seuclidean", "metric_params": {"V": WEIGHTS}},
    {"metric": "mahalanobis", "metric_params": {"VI": np.linalg.inv(COVARIANCE)}},
    {"metric": "mahalanobis", "metric_params": {"V": COVARIANCE}},
    *[{"metric": name} for name in ("sqeuclidean", "cosine", "correlation", "canberra", "braycurtis")],
]


def theirs(ours):
    return getattr(neighbors, type(ours).__name__)(**ours.get_params())


def assert_same_graph(found, expected, atol=1e-12):
    assert (type(found), found.dtype, found.shape) == (type(expected), expected.dtype, expected.shape)
    assert_array_equal(found.indptr, expected.indptr)
    # Entry by entry in the stored order, and then column by column, as rows of ones may come in any order.
    assert_allclose(found.data, expected.data, rtol=0, atol=atol)
    found, expected = found.sorted_indices(), expected.sorted_indices()
    assert_array_equal(found.indices, expected.indices)
    assert_allclose(found.data, expected.data, rtol=0, atol=atol)


@estimator_checks.parametrize_with_checks(
    [
        KNeighborsTransformer(),
        RadiusNeighborsTransformer(),
        KNeighborsTransformer(mode="connectivity", metric="cosine"),
        RadiusNeighborsTransformer(mode="connectivity", metric="nan_euclidean"),
    ]
)
def test_estimator_checks(estimator, check):
    check(estimator)


@each_class
@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_dataframe_column_names_consistency,
        estimator_checks.check_get_feature_names_out_error,
        estimator_checks.check_transformer_get_feature_names_out,
        estimator_checks.check_transformer_get_feature_names_out_pandas,
        estimator_checks.check_set_output_transform,
    ],
)
def test_checks_that_scikit_learn_adds_for_its_own(kind, check):
    check(kind.__name__, kind())


@each_class
def test_signatures(kind):
    def defaults(function):
        return [(name, each.kind, each.default) for name, each in inspect.signature(function).parameters.items()]

    original = getattr(neighbors, kind.__name__)
    for name in ["__init__", *[name for name in vars(kind) if "neighbors" in name]]:
        assert defaults(getattr(kind, name)) == defaults(getattr(original, name))


@pytest.mark.parametrize("mode", ["distance", "connectivity"])
@pytest.mark.parametrize("metric", METRICS, ids=lambda metric: "-".join(f"{k}={v!s:.12}" for k, v in metric.items()))
def test_graphs_and_attributes(metric, mode):
    radius = 1.01 * np.median(neighbors.NearestNeighbors(**metric).fit(POINTS).kneighbors()[0])
    for ours in KNeighborsTransformer(mode=mode, **metric), RadiusNeighborsTransformer(mode=mode, radius=radius):
        expected = theirs(ours.set_params(**metric))
        assert_same_graph(ours.fit_transform(POINTS), expected.fit_transform(POINTS))
        assert_same_graph(ours.transform(QUERIES), expected.transform(QUERIES))
        assert_array_equal(ours.get_feature_names_out(), expected.get_feature_names_out())
        for name in "n_samples_fit_", "n_features_in_", "effective_metric_", "effective_metric_params_":
            np.testing.assert_equal(getattr(ours, name), getattr(expected, name))


@each_class
def test_haversine_and_missing_values(kind):
    holed = np.where(np.eye(60, 4, dtype=bool), np.nan, POINTS)
    for metric, points in ("haversine", POINTS[:, :2]), ("nan_euclidean", holed):
        ours = kind(metric=metric).fit(points[::2])
        assert_same_graph(ours.transform(points[1::2]), theirs(ours).fit(points[::2]).transform(points[1::2]))


@each_class
@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine", "nan_euclidean"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int64])
def test_dtypes(kind, metric, dtype):
    points, queries = [(1000 * each).astype(dtype) for each in (POINTS, QUERIES)]
    ours = kind(metric=metric)
    if kind is RadiusNeighborsTransformer:
        ours.set_params(radius=0.05 if metric == "cosine" else 500.5)
    found = ours.fit(points).transform(queries)
    exact = theirs(ours).fit(points.astype(float)).transform(queries.astype(float))
    assert found.dtype == theirs(ours).fit(points).transform(queries).dtype
    eps = np.finfo(np.float32 if dtype is np.float32 else float).eps
    found.data = found.data.astype(float)
    assert_same_graph(found, exact, atol=32 * eps * (1 if metric == "cosine" else 1000))


@pytest.mark.parametrize("metric", ["hamming", "jaccard"])
@pytest.mark.parametrize("dtype", [bool, np.float32])
def test_ratios_of_counts_that_equal_the_radius(metric, dtype):
    points = (np.random.default_rng(0).random((60, 10)) < 0.8).astype(dtype)
    ours = RadiusNeighborsTransformer(metric=metric, radius=0.3)
    graph = ours.fit_transform(points)
    assert graph.data.max() == 0.3
    assert_same_graph(graph, theirs(ours).fit_transform(points))


def test_no_float32_distance_is_above_the_radius():
    points = np.float32([[0], [0.1]])
    assert RadiusNeighborsTransformer(radius=0.1).fit_transform(points).nnz == 2
    assert RadiusNeighborsTransformer(radius=float(points[1, 0])).fit_transform(points).nnz == 4


def test_names_that_only_pairkit_has():
    codes = np.uint8([[0b0000], [0b0001], [0b0111]])
    assert KNeighborsTransformer(metric="bit_hamming").fit(codes).kneighbors(None, 1)[0].tolist() == [[1], [1], [2]]
    products = RadiusNeighborsTransformer(metric="negative_dot", radius=-3).fit_transform([[1.0], [2.0]])
    assert products.toarray().tolist() == [[0, 0], [0, -4]]
    assert KNeighborsTransformer(metric="PNorm", p=1, n_neighbors=1).fit_transform([[0, 0], [3, 4]])[0, 1] == 7


@each_class
def test_equal_rows_are_explicit_zeros(kind):
    graph = kind().fit_transform(np.tile(POINTS, (2, 1)))
    assert np.count_nonzero(graph.data == 0) == 4 * len(POINTS)


@pytest.mark.parametrize("weights", [None, [1.0, 2.0]])
def test_a_zero_row_is_at_a_right_angle_under_cosine(weights):
    ours = KNeighborsTransformer(n_neighbors=2, metric="cosine", metric_params={"w": weights})
    graph = ours.fit_transform([[1.0, 0.0], [-2.0, 0.0], [0.0, 0.0]])
    assert_allclose(graph.toarray(), [[0, 2, 1], [2, 0, 1], [1, 1, 0]], atol=1e-14)
    assert graph.indices[:3].tolist() == [0, 2, 1]


def test_cosine_of_booleans_differs_only_between_zero_rows():
    points = POINTS[:20] > 0.6
    is_zero = ~points.any(axis=1)
    ours = KNeighborsTransformer(n_neighbors=19, metric="cosine")
    expected = theirs(ours).fit(points).transform(points.copy()).toarray()
    assert is_zero.any()
    assert_allclose(ours.fit_transform(points).toarray(), expected - np.outer(is_zero, is_zero), atol=1e-12)


def test_the_metric_p_is_minkowski():
    found, expected = (KNeighborsTransformer(metric=name, p=3).fit_transform(POINTS) for name in ("p", "minkowski"))
    assert_same_graph(found, expected)


def test_sokalmichener():
    found, expected = (
        KNeighborsTransformer(metric=name).fit_transform(POINTS > 0.5) for name in ("sokalmichener", "rogerstanimoto")
    )
    assert_same_graph(found, expected)


def test_missing_values():
    points, queries = (np.where(rows < 0.1, 0, rows) for rows in (POINTS, QUERIES))
    ours = KNeighborsTransformer(metric="nan_euclidean", metric_params={"missing_values": 0})
    assert_same_graph(ours.fit(points).transform(queries), theirs(ours).fit(points).transform(queries))


@each_class
def test_a_failed_fit_leaves_the_last_one(kind):
    ours = kind().fit(POINTS)
    expected = ours.transform(QUERIES)
    for parameters, points in [(None, POINTS * np.nan), ({"w": WEIGHTS}, POINTS[:, :3])]:
        with pytest.raises(ValueError):
            ours.set_params(metric="cosine", metric_params=parameters).fit(points)
        assert_same_graph(ours.transform(QUERIES), expected)


@each_class
@pytest.mark.parametrize("settings", [{}, {"metric": "cosine", "metric_params": {"w": WEIGHTS}}], ids=["plain", "w"])
def test_the_default_device_does_not_matter(kind, settings):
    with torch.device("meta"):
        found = kind(**settings).fit(POINTS).transform(QUERIES)
    assert_same_graph(found, kind(**settings).fit(POINTS).transform(QUERIES))


@pytest.mark.skipif("sparse_interface" not in sklearn.get_config(), reason="this scikit-learn gives only matrices")
@each_class
@pytest.mark.parametrize("interface", ["spmatrix", "sparray"])
def test_sparse_interface(kind, interface):
    with sklearn.config_context(sparse_interface=interface):
        found, expected = kind().fit_transform(POINTS), theirs(kind()).fit_transform(POINTS)
    assert_same_graph(found, expected)
    assert found.indices.dtype == expected.indices.dtype


@pytest.mark.parametrize("queries", [None, QUERIES], ids=["itself", "queries"])
def test_kneighbors(queries):
    ours, expected = KNeighborsTransformer().fit(POINTS), neighbors.KNeighborsTransformer().fit(POINTS)
    assert_allclose(ours.kneighbors(queries), expected.kneighbors(queries), rtol=1e-14)
    assert_array_equal(ours.kneighbors(queries, 2, False), expected.kneighbors(queries, 2, False), strict=True)
    for arguments in (), (3, "distance"):
        assert_same_graph(ours.kneighbors_graph(queries, *arguments), expected.kneighbors_graph(queries, *arguments))


@pytest.mark.parametrize("queries", [None, QUERIES], ids=["itself", "queries"])
@pytest.mark.parametrize("radius", [None, 0, 0.3, np.inf])
def test_radius_neighbors(queries, radius):
    ours, expected = RadiusNeighborsTransformer().fit(POINTS), neighbors.RadiusNeighborsTransformer().fit(POINTS)
    both = [each.radius_neighbors(queries, radius, sort_results=True) for each in (ours, expected)]
    for found, wanted in zip(*both, strict=True):
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        for row, wanted_row in zip(found, wanted, strict=True):
            assert_allclose(row, wanted_row, rtol=1e-14)
    unsorted = ours.radius_neighbors(queries, radius, return_distance=False)
    assert [row.tolist() for row in unsorted] == [sorted(row) for row in both[1][1]]
    assert_same_graph(ours.radius_neighbors_graph(queries, radius), expected.radius_neighbors_graph(queries, radius))


def test_a_radius_for_each_query():
    found = RadiusNeighborsTransformer().fit([[0.0], [2.0]]).radius_neighbors([[0.0], [0.0]], [1, 2], False)
    assert [row.tolist() for row in found] == [[0], [0, 1]]


@each_class
@pytest.mark.parametrize("is_read_only", [False, True])
def test_later_edits_change_nothing(kind, is_read_only):
    points, weights = POINTS.copy(), WEIGHTS.copy()
    view = points.view()
    view.flags.writeable = not is_read_only
    ours = kind(metric_params={"w": weights}).fit(view)
    before = ours.transform(QUERIES)
    points[:], weights[:] = 0, 1
    assert_same_graph(ours.transform(QUERIES), before, atol=0)
    assert_same_graph(pickle.loads(pickle.dumps(ours)).transform(QUERIES), before, atol=0)


@pytest.mark.filterwarnings("error")
def test_a_read_only_memory_map_is_not_copied(tmp_path):
    points = np.random.default_rng(0).random((2000, 64))
    np.save(tmp_path / "points.npy", points)
    expected = KNeighborsTransformer().fit(points).transform(points[:9])
    mapped = np.load(tmp_path / "points.npy", mmap_mode="r")
    tracemalloc.start()
    try:
        ours = KNeighborsTransformer().fit(mapped)
        assert tracemalloc.get_traced_memory()[1] < points.nbytes / 2
    finally:
        tracemalloc.stop()
    for each in ours, pickle.loads(pickle.dumps(ours)):
        assert_same_graph(each.transform(mapped[:9]), expected, atol=0)


@each_class
def test_frames_and_clones(kind):
    frame = pd.DataFrame(POINTS, columns=list("abcd"))
    ours = kind(metric="cosine").fit(frame)
    assert ours.feature_names_in_.tolist() == list("abcd")
    assert_same_graph(ours.transform(frame), clone(ours).fit_transform(POINTS), atol=0)
    with pytest.raises(NotFittedError):
        clone(ours).transform(frame)


@each_class
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"metric": "precomputed"}, "use the class in sklearn.neighbors"),
        ({"metric": np.dot}, "use the class in sklearn.neighbors"),
        ({"metric": "kulsinski"}, "the known metrics are"),
        ({"metric": "seuclidean"}, "needs metric_params, such as {'V'"),
        ({"metric": "mahalanobis"}, "needs metric_params, such as {'VI'"),
        ({"metric_params": {"V": WEIGHTS}}, "metric_params has V, but .* takes only w"),
        ({"metric_params": {"w": [1.0]}}, r"w has shape \(1,\); .* must be \(4,\)"),
        ({"metric": "cosine", "metric_params": {"w": [1.0]}}, r"w has shape \(1,\); .* must be \(4,\)"),
        ({"p": -1}, "p is -1"),
        ({"mode": "weights"}, "mode is 'weights'"),
    ],
)
def test_wrong_arguments(kind, arguments, message):
    with pytest.raises(ValueError, match=message):
        kind(**arguments).fit(POINTS)


def test_wrong_counts_and_radii():
    with pytest.raises(ValueError, match="n_neighbors is 0"):
        KNeighborsTransformer(n_neighbors=0).fit(POINTS)
    with pytest.raises(TypeError, match="n_neighbors"):
        KNeighborsTransformer(n_neighbors=2.5).fit(POINTS)
    with pytest.raises(ValueError, match=r"asks for 6 rows.* leaves 5"):
        KNeighborsTransformer().fit_transform(POINTS[:5])
    with pytest.raises(ValueError, match=r"asks for 5 rows.* leaves 4"):
        KNeighborsTransformer().fit(POINTS[:5]).kneighbors()
    with pytest.raises(ValueError, match="radius is -1"):
        RadiusNeighborsTransformer(radius=-1).fit(POINTS)


@each_class
def test_sparse_points_are_refused(kind):
    for call in kind().fit, kind().fit(POINTS).transform:
        with pytest.raises(TypeError, match="toarray"):
            call(scipy.sparse.csr_matrix(POINTS))


def test_pairkit_alone_does_not_import_scikit_learn():
    code = "import sys, pairkit; print('sklearn' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.fixture(scope="module")
def digits():
    # The noise breaks ties, which the libraries may order differently.
    return load_digits().data[:400] + np.random.default_rng(0).normal(0, 1e-3, (400, 64))


def test_dbscan(digits):
    pipeline = make_pipeline(RadiusNeighborsTransformer(radius=22), DBSCAN(eps=22, metric="precomputed"))
    labels = pipeline.fit_predict(digits)
    assert labels.max() >= 9
    assert_array_equal(labels, DBSCAN(eps=22).fit_predict(digits))


def test_isomap(digits):
    settings = {"n_neighbors": 15, "eigen_solver": "dense"}
    pipeline = make_pipeline(KNeighborsTransformer(n_neighbors=15), Isomap(metric="precomputed", **settings))
    expected = Isomap(**settings)
    assert_allclose(pipeline.fit_transform(digits[:300]), expected.fit_transform(digits[:300]), atol=1e-8)
    assert_allclose(pipeline.transform(digits[300:]), expected.transform(digits[300:]), atol=1e-8)


def test_tsne(digits):
    tsne = TSNE(metric="precomputed", perplexity=10, init="random", max_iter=300, random_state=0)
    embedding = make_pipeline(KNeighborsTransformer(n_neighbors=31), tsne).fit_transform(digits[:200])
    assert trustworthiness(digits[:200], embedding) > 0.95
