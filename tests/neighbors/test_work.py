"""How much a search does, counted in pairs and in memory."""

import pytest
import torch
from footprint import peak_mib
from search_cases import assert_same, has_screen, sample, work_of

import pairkit as pk


def test_a_tree_meets_as_many_rows_a_query_at_any_size(isa):
    small, large = (work_of(lambda n=n: pk.knn(torch.rand(n, 3), k=8))["in_leaves"] / n for n in (10_000, 100_000))
    assert 0 < large < 1.25 * small and large < 400


@pytest.mark.parametrize("kind", ["line", "surface", "clustered", "outliers", "one huge feature", "shifted"])
@pytest.mark.parametrize("p", [1, 2, 3, float("inf")])
def test_a_tree_skips_most_rows(kind, p):
    x, y = sample(kind, 2000, 20_000, 3, torch.float64)
    work = work_of(lambda: pk.knn(x, y, 4, p=p))
    assert work["in_leaves"] > 0 and work["in_leaves"] + work["measured"] < len(x) * len(y) / 20


def test_scattered_queries_each_start_near_home(isa):
    index, x = pk.Index(torch.rand(200_000, 3)), torch.rand(16, 3)
    together = work_of(lambda: index.knn(x, 4))["in_leaves"]
    assert (
        0 < together <= 2 * sum(work_of(lambda query=query: index.knn(query, 4))["in_leaves"] for query in x.split(1))
    )


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "negative_dot"])
@pytest.mark.parametrize("kind", ["plain", "loose clusters", "outliers"])
def test_a_screen_leaves_few_rows_to_measure(isa, metric, kind):
    x, y = sample(kind, 200, 15_000, 192)
    x = x.clamp(-9, 9)  # from far away, all rows tie
    work = work_of(lambda: pk.knn(x, y, 5, metric=metric))
    assert work["screened" if has_screen() else "scanned"] == len(x) * len(y)
    assert work["measured"] < len(x) * len(y) / 100


@pytest.mark.parametrize("kind", ["clustered", "one huge feature", "tiny"])
def test_a_screen_that_is_defeated_gives_up_early(isa, threads, force_search, kind):
    x, y = sample(kind, 300, 8000, 128)
    if kind == "one huge feature":
        x[:, 0], y[:, 0] = x[:, 0].sign() * 1e6, y[:, 0].sign() * 1e6
    found, work = pk.knn(x, y, 5), work_of(lambda: pk.knn(x, y, 5))
    force_search("scan")
    assert_same(found, pk.knn(x, y, 5))
    assert work["scanned"] == len(x) * len(y)
    assert work["measured"] <= work_of(lambda: pk.knn(x, y, 5))["measured"] + len(x) * len(y) / 20


TIES = ["all equal", "few distinct", "sparse", *[f"padded with {value}" for value in (0, 1e6, "nan", "inf")]]


@pytest.mark.parametrize("kind", TIES)
@pytest.mark.parametrize(("d", "metric"), [(3, "euclidean"), (40, "euclidean"), (40, "cityblock")])
def test_ties_and_padding_are_not_measured_one_by_one(kind, d, metric):
    x, y = sample(kind, 1000, 10_000, d)
    for queries, rows in [(x, y), (y[:4000], None), (x, torch.randn_like(y))]:
        work = work_of(lambda queries=queries, rows=rows: pk.knn(queries, rows, 5, metric=metric))
        assert work["measured"] < 40 * len(queries)


@pytest.mark.parametrize("kind", TIES[:3])
def test_a_few_queries_skip_most_copies(kind):
    x, y = sample(kind, 5, 50_000, 4)
    assert work_of(lambda: pk.knn(x, y, 5))["measured"] < 2000


@pytest.mark.parametrize(("kind", "step"), [("plain", "expanded"), ("shifted", "expanded"), ("clustered", "scanned")])
def test_the_nearest_centre(isa, kind, step):
    x, y = sample(kind, 5000, 200, 16)
    work = work_of(lambda: pk.knn(x, y))
    assert work[step] == len(x) * len(y) and work["measured"] < 2 * len(x)


@pytest.mark.parametrize(
    ("metric", "kind", "step"),
    [
        ("euclidean", "shifted", "streamed"),
        ("cosine", "plain", "streamed"),
        ("negative_dot", "plain", "streamed"),
        ("cosine", "shifted", "scanned"),
    ],
)
def test_a_few_queries_read_the_rows_as_they_are(isa, metric, kind, step):
    x, y = sample(kind, 2, 20_000, 100)
    work = work_of(lambda: pk.knn(x, y, 5, metric=metric))
    assert work[step] == len(x) * len(y) and work["measured"] < len(y) / 10


def searching(metric, n, m, d, dtype):
    x, y = ((100 * torch.randn(rows, d)).clamp(min=0).to(dtype) for rows in (n, m))
    pk.knn(x[:9], y[:2000], 3, metric=metric)
    return lambda: pk.knn(x, y, 10, metric=metric)


@pytest.mark.parametrize(
    ("metric", "n", "m", "d", "dtype"),
    [
        ("cosine", 1, 100_000, 256, torch.float32),
        ("cosine", 1100, 100_000, 256, torch.float32),
        ("negative_dot", 1100, 150_000, 256, torch.float16),
        ("jaccard", 20, 100_000, 1024, torch.bool),
        ("bit_hamming", 20, 400_000, 32, torch.int64),
        ("euclidean", 2000, 4_000_000, 3, torch.float32),
    ],
    ids=str,
)
def test_memory(metric, n, m, d, dtype):
    points = (n + m) * d * dtype.itemsize / 2**20
    assert peak_mib(searching, metric, n, m, d, dtype) < (3 if d <= 8 else 0.3) * points + 32
