"""`mask` and `exclude` give the answer of sorting every pair and striking out the others."""

import numpy as np
import oracle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import FLOATS, INF
from search_cases import HARD, METHODS, among, assert_same, by_sorting, cut_at, sample, work_of
from torch.testing import assert_close

import pairkit as pk


def filters_of(n, m, share, classes, one_set=False):
    mask = None if share is None else torch.rand(m) < share
    # Labels that differ only in their high bits.
    labels = None if classes is None else (torch.randint(classes, (n + m,)) - 1 << 40).split([n, m])
    return {"mask": mask, "exclude": labels[1] if labels and one_set else labels}


def assert_methods_agree(force_search, x, y, k, filters, **options):
    expected = among(by_sorting(x, y, None, **options), k, **filters)
    r = expected[0][:, -1].float().nan_to_num(1.0, 1.0).median().abs().item()
    index = pk.Index(x if y is None else y, **options)
    for method in METHODS:
        force_search(method)
        assert_same(pk.knn(x, y, k, **filters, **options), expected)
        assert_same(index.knn(None if y is None else x, k, **filters), expected)
        assert_same(pk.radius(x, y, r=r, max_neighbors=k, **filters, **options), cut_at(expected, r))


@pytest.mark.parametrize("kind", ["plain", "grid", "few distinct", "all equal", "some NaN", "nearly all NaN"])
@pytest.mark.parametrize(("share", "classes"), [(0.5, None), (0.01, None), (0, None), (None, 3), (None, 1), (0.9, 40)])
def test_every_method(isa, force_search, kind, share, classes):
    for n, m, d, k, dtype in [(70, 400, 3, 7, torch.float32), (37, 300, 13, 1, torch.float64)]:
        x, y = sample(kind, n, m, d, dtype)
        assert_methods_agree(force_search, x, y, k, filters_of(n, m, share, classes))
        assert_methods_agree(force_search, y[:130], None, k, filters_of(0, 130, share, classes, one_set=True))


@given(
    st.sampled_from(list(HARD)),
    st.sampled_from(["euclidean", "chebyshev", "cosine", "negative_dot", "jaccard"]),
    st.sampled_from(FLOATS),
    st.integers(1, 90),
    st.integers(1, 400),
    st.sampled_from([1, 2, 5, 17, 65]),
    st.sampled_from([1, 2, 9, 45, 500]),
    st.sampled_from([None, 0.05, 0.7, 1]),
    st.sampled_from([2, 50]),
)
def test_any_shape(isa, force_search, kind, metric, dtype, n, m, d, k, share, classes):
    x, y = sample(kind, n, m, d, dtype)
    assert_methods_agree(force_search, x, y, k, filters_of(n, m, share, classes), metric=metric)


@pytest.mark.parametrize("kind", ["plain", "few distinct"])
@pytest.mark.parametrize(("n", "m", "d", "k"), [(3, 30_000, 12, 4), (1100, 700, 5, 1)])
def test_any_number_of_threads(force_search, set_threads, n, m, d, k, kind):
    x, y = sample(kind, n, m, d)
    for count in (2, 5):
        set_threads(count)
        assert_methods_agree(force_search, x, y, k, filters_of(n, m, 0.3, 4))


def test_against_the_oracle(engine):
    x, y = sample("shifted", 20, 60, 4)
    filters = filters_of(20, 60, 0.6, 3)
    admitted = (filters["mask"] & (filters["exclude"][0][:, None] != filters["exclude"][1])).numpy()
    exact = np.where(admitted, oracle.distances(x, y), INF)
    found = pk.knn(x, y, 5, **filters)
    assert found.indices.tolist() == exact.argsort(-1)[:, :5].tolist()
    oracle.assert_relative(found.distances, np.sort(exact, -1)[:, :5])


def test_one_set_may_have_two_kinds_of_label(force_search):
    x = sample("few distinct", 300, 0, 3)[0]
    assert_methods_agree(force_search, x, None, 4, filters_of(300, 300, None, 2))


@pytest.mark.parametrize("shapes", [((3, 9), (3, 40)), ((3, 9), (40,)), ((9,), (3, 40))])
@pytest.mark.parametrize(
    ("mask", "first", "second"), [((), (), ()), ((3,), (3,), ()), ((), (3,), (3,)), ((1,), (), ())]
)
def test_batches(backend, shapes, mask, first, second):
    x, y = (torch.randn(*shape, 2) for shape in shapes)
    labels = torch.randint(3, (*first, 9)), torch.randint(3, (*second, 40))
    filters = {"mask": torch.rand(*mask, 40) < 0.2, "exclude": labels}
    assert_same(pk.knn(x, y, 6, **filters), among(by_sorting(x, y, None), 6, **filters))


def test_the_rest_is_inf_and_has_no_gradient(backend):
    x, y = torch.tensor([[0.0]], requires_grad=True), torch.tensor([[torch.nan], [3], [torch.nan]], requires_grad=True)
    found = pk.knn(x, y, 4, mask=[False, True, True])
    assert found.indices.tolist() == [[1, 2, -1, -1]]
    assert_close(found.distances, torch.tensor([[3, torch.nan, INF, INF]]), equal_nan=True)
    found.distances.backward(torch.tensor([[1.0, 0, 1, 1]]))
    assert x.grad.tolist() == [[-1]] and y.grad.tolist() == [[0], [1], [0]]
    assert found.edge_index().tolist() == [[1, 2], [0, 0]]


def test_nothing_to_search(backend):
    found = pk.knn(torch.zeros(2, 3), torch.zeros(0, 3), 2, mask=[])
    assert found.indices.tolist() == [[-1, -1]] * 2 and found.distances.isinf().all()
    assert pk.knn(torch.zeros(0, 3), torch.zeros(4, 3), 2, exclude=([], [1] * 4)).indices.shape == (0, 2)
    assert pk.knn(torch.zeros(1, 3), exclude=[0]).indices.tolist() == [[-1]]


@pytest.mark.parametrize(
    "labels",
    [
        ["a", "a", "é", "é"],
        np.array(["a", "a", "b", "b"], dtype=object),
        [True, True, False, False],
        (7, 7, 8, 8),
        torch.tensor([0.0, -0.0, 0.5, 0.5]),
        np.array([2**64 - 1, 2**64 - 1, 1, 1], dtype=np.uint64),
        torch.tensor([5, 0, 5, 0, 6, 0, 6, 0], dtype=torch.int8)[::2],
        (torch.tensor([1, 1, 2, 2]), [1.0, 1, 2, 2]),
    ],
    ids=str,
)
def test_labels_as_users_have_them(labels):
    assert pk.knn(torch.arange(4.0)[:, None], exclude=labels).indices.flatten().tolist() == [2, 2, 1, 1]


def test_two_labels_are_not_a_pair():
    x = torch.tensor([[0.0], [1]])
    for labels in ([0, 1], (0, 1), tuple(torch.arange(2)), ("a", "b")):
        assert pk.knn(x, exclude=labels).indices.tolist() == [[1], [0]]


@pytest.mark.parametrize(
    ("queries", "rows", "nearest"),
    [
        (["1", 1, "a"], [1, "1", "b"], [0, 1, 0]),
        (["None", None, "a"], np.array([None, "None", "b"]), [0, 0, 0]),
        (["nan", torch.nan, "a"], [torch.nan, "nan", "b"], [0, 0, 0]),
        ([None, "a", "b"], ["a", "b", None], [0, 1, 0]),
        (np.array([b"a", b"b", b"c"]), ["a", "b", "c"], [1, 0, 0]),
    ],
    ids=str,
)
def test_mixed_labels_are_not_turned_into_text(queries, rows, nearest):
    found = pk.knn(torch.zeros(3, 1), torch.arange(3.0)[:, None], exclude=(queries, rows))
    assert found.indices.flatten().tolist() == nearest


def test_a_label_of_nan_equals_nothing():
    assert pk.knn(torch.arange(3.0)[:, None], exclude=[torch.nan] * 3).indices.flatten().tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mask": [1, 0, 1]}, TypeError, "mask has dtype torch.int64; it must be boolean"),
        ({"mask": [True] * 2}, ValueError, r"mask has shape \(2,\); it must be \(3,\), one for each row"),
        ({"mask": torch.ones(2, 3, dtype=torch.bool)}, ValueError, r"mask has shape \(2, 3\)"),
        ({"mask": True}, ValueError, r"mask has shape \(\)"),
        ({"exclude": [0, 1]}, TypeError, "exclude must be a pair of label vectors"),
        (
            {"exclude": ([0, 1, 2], [0, 1])},
            ValueError,
            r"exclude has shape \(3,\); it must be \(2,\), one for each query",
        ),
        ({"exclude": ([0, 1], list("abc"))}, TypeError, "exclude has strings on one side only"),
        ({"mask": [True] * 3, "k": 0}, ValueError, "k is 0"),
    ],
)
def test_errors(options, error, message):
    with pytest.raises(error, match=message):
        pk.knn(torch.zeros(2, 1), torch.zeros(3, 1), **options)


@pytest.mark.parametrize("d", [3, 64])
def test_masked_rows_are_never_met(d):
    x, y, mask = torch.rand(500, d), torch.rand(40_000, d), torch.rand(40_000) < 0.02
    work = work_of(lambda: pk.knn(x, y, 5, mask=mask))
    assert work["scanned"] + work["screened"] + work["in_leaves"] <= 1.1 * len(x) * mask.sum()


@pytest.mark.parametrize("d", [3, 64])
def test_an_index_prepares_nothing_for_a_filter(d):
    y = torch.rand(40_000, d)
    index, filters = pk.Index(y), filters_of(1, 40_000, 0.9, 5)
    assert work_of(lambda: index.knn(y[:1], 5, **filters))["prepared"] == 0


@pytest.mark.parametrize("metric", ["euclidean", "chebyshev"])
def test_copies_with_other_labels_are_not_measured_one_by_one(metric):
    x, labels = sample("padded with 0", 4000, 0, 3)[0], torch.arange(4000) // 2
    assert work_of(lambda: pk.knn(x, k=4, exclude=labels, metric=metric))["measured"] < 10 * len(x)


@pytest.mark.parametrize("metric", ["euclidean", "chebyshev", "cosine"])
@pytest.mark.parametrize("k", [1, 3, 50])
def test_copies_that_tie_with_other_rows(isa, force_search, metric, k):
    x, y = torch.randint(1, 4, (2, 300, 3)).float()
    assert_methods_agree(force_search, x + 0.5, y, k, filters_of(300, 300, None, 2), metric=metric)
    assert_methods_agree(force_search, y, None, k, filters_of(0, 300, 0.8, 2, one_set=True), metric=metric)


def test_a_tree_skips_boxes_that_the_filters_empty(isa, force_search):
    x = torch.rand(20_000, 3)
    side, index = x[:, 0] > 0.5, pk.Index(x)
    force_search("tree")
    assert work_of(lambda: pk.knn(x, exclude=side))["in_leaves"] < 1000 * len(x)
    assert work_of(lambda: index.knn(mask=side))["in_leaves"] < 1000 * len(x)
    assert_methods_agree(force_search, x[:1500], None, 3, {"mask": x[:1500, 1] > 0.3, "exclude": side[:1500]})
