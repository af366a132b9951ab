"""Which path a call takes, and that each path is right."""

import native_cases as cases
import oracle
import pytest
import torch
from native_cases import operation, plan

from pairkit._pairs.measures import Canberra, Cityblock, Euclidean, Similarity, Squared
from pairkit._pairs.pairsets import Rowwise, Triangle
from pairkit._pairs.reductions import Condensed
from pairkit._pairs.searches import Nearest


def part(whole, keys):
    return {key: whole[key] for key in keys}


PATHS = {
    "narrow": ((150, 3), (200, 3), {"layout": "across", "path": "fused", "transposed": False}),
    "narrow, one set": ((150, 3), None, {"path": "fused", "triangle": False}),
    "wide": ((150, 40), (200, 40), {"layout": "across", "path": "expanded"}),
    "wide, one set": ((150, 40), None, {"path": "expanded", "triangle": True}),
    "wide, few rows": ((60, 40), (200, 40), {"layout": "across", "path": "direct"}),
    "one query": ((1, 300), (200, 300), {"layout": "along", "path": "direct"}),
    "few columns": ((500, 3), (2, 3), {"layout": "across", "transposed": True}),
}


@pytest.mark.parametrize("name", PATHS)
def test_euclidean_paths(isa, name):
    x1, x2, wanted = PATHS[name]
    distances = operation(x1, x2, measure=Euclidean())
    assert part(plan(distances, 2), wanted) == wanted
    oracle.assert_relative(cases.forward(distances, 2), oracle.distances(distances.x1.data, distances.second.data))


@pytest.mark.parametrize("d", [3, 100])
def test_only_measures_that_declare_a_path_take_it(d):
    assert plan(operation((150, d), (150, d), measure=Cityblock()), 2)["path"] == "direct"
    assert not plan(operation((150, d), (150, d), measure=Cityblock()), 2, ["x1"])["expanded_gradient"]


@pytest.mark.parametrize(("d", "weighted", "expands"), [(100, False, True), (100, True, False), (40, False, False)])
def test_the_expanded_gradient(isa, d, weighted, expands):
    measure = Squared(weights=torch.rand(1, d) if weighted else None)
    kernel = operation((150, d), (200, d), measure=measure, profile=cases.gaussian(d))
    names = ["x1", "x2", "params", *["weights"] * weighted]
    assert plan(kernel, 2, names)["expanded_gradient"] == expands
    cases.check(kernel, 2, names)


def test_a_log_sum_is_never_expanded(isa):
    log_sum = cases.logsumexp((150, 100), (200, 100))
    assert plan(log_sum, 2)["path"] == plan(log_sum, 2, ["x1"])["path"] == "direct"
    cases.check(log_sum, 2, ["x1", "x2", "bias"])


@pytest.mark.parametrize("x2", [None, (2, 301), (13, 301)])
def test_few_wide_points_go_along_the_features(isa, x2):
    few = operation((11, 301), x2)
    names = ["x1", *["x2"] * bool(x2)]
    assert plan(few, 2, names)["layout"] == "along"
    for wanted in {tuple(names), (names[0],), (names[-1],)}:
        cases.check(few, 2, wanted)


@pytest.mark.parametrize(
    ("x1", "x2", "wanted"),
    [
        ((4, 3), (4, 3), {"threads": 1}),
        ((400, 8), (400, 8), {"threads": 4, "by_entry": False}),
        ((3, 400, 8), (400, 8), {"threads": 4, "by_entry": False}),
        ((8, 200, 8), (200, 8), {"threads": 4, "by_entry": True}),
        ((9999, 2, 3), (9999, 2, 3), {"threads": 4, "by_entry": True}),
    ],
)
def test_what_threads_share(isa, x1, x2, wanted):
    distances = operation(x1, x2)
    assert part(plan(distances, 4), wanted) == part(plan(distances, 4, ["x1", "x2"]), wanted) == wanted
    cases.check(distances, 4, ["x1", "x2"])


def test_a_triangle_has_no_span_below_its_diagonal(isa):
    distances = operation((900, 5), None, Triangle(False), Condensed())
    made = plan(distances, 4)
    assert made["triangle"] and len(made["spans"]) > 4
    assert all(span["rows"][0] < span["columns"][1] for span in made["spans"])
    cases.check(distances, 4, ["x1"])


@pytest.mark.parametrize(("n", "m", "is_split"), [(5, 20_000, True), (40, 20_000, True), (600, 600, False)])
@pytest.mark.parametrize("threads", [2, 7])
def test_queries_are_complete_however_their_rows_are_cut(isa, threads, n, m, is_split):
    x, y = torch.randint(9, (3, n, 4)).float(), torch.randint(9, (m, 4)).float()
    search = operation(x, y, reduction=Nearest(6), measure=Euclidean(), dtype=torch.int64)
    assert any(span["rows"] != (0, m) for span in plan(search, threads)["spans"]) == is_split
    squares = (x * x).sum(-1, keepdim=True) + (y * y).sum(-1) - 2 * x @ y.T
    keys = squares.long() * m + torch.arange(m)
    assert torch.equal(cases.forward(search, threads), keys.topk(6, largest=False).indices)


@pytest.mark.parametrize(("n", "k", "cut"), [(4000, 9, "rows"), (1, 30_000, "columns")])
def test_listed_pairs_are_cut_along_the_side_that_is_long(isa, n, k, cut):
    chosen = cases.listed((n, 6), (500, 6), k)
    assert len({span[cut] for span in plan(chosen, 3)["spans"]}) == 3
    cases.check(chosen, 3, ["x1", "x2"])


@pytest.mark.parametrize(
    ("measure", "d", "layout"),
    [
        (Euclidean(), 3, "stacked"),
        (Similarity(0.0), 3, "stacked"),
        (Euclidean(), 40, "along"),
        (Similarity(0.0), 80, "paired"),
        (Canberra(), 80, "paired"),
    ],
)
def test_wide_rowwise_pairs_are_subtracted_only_for_a_measure_of_differences(isa, measure, d, layout):
    pairs = operation((300, 1, d), (300, 1, d), Rowwise(), measure=measure)
    assert plan(pairs, 2)["layout"] == layout
    x, y = (side.data.double().requires_grad_() for side in (pairs.x1, pairs.x2))
    wanted, upstream = measure.formula(x, y, None).unsqueeze(-1), torch.randn(300, 1, 1)
    cases.assert_near(cases.forward(pairs, 2), wanted)
    ours = cases.backward(pairs, None, upstream, ["x1", "x2"], 2).values()
    for gradient, reference in zip(ours, torch.autograd.grad(wanted, (x, y), upstream.double()), strict=True):
        cases.assert_near(gradient, reference)


@pytest.mark.parametrize(
    "make", [lambda: cases.listed((3, 70, 4), (50, 4), 5), lambda: cases.rowwise((3, 70, 4), (4,))]
)
def test_picked_pairs_take_an_upstream_of_any_strides(isa, make):
    pairs = make()
    shape = pairs.shape()
    wide = torch.randn(*shape[:-1], 2 * shape[-1])
    for upstream in (
        wide[..., ::2],
        wide[:, :1, ..., : shape[-1]].expand(shape),
        torch.randn(shape[::-1]).permute(*reversed(range(len(shape)))),
    ):
        strided, packed = (cases.backward(pairs, None, u, ["x1"], 2)["x1"] for u in (upstream, upstream.contiguous()))
        assert torch.equal(strided, packed)


def test_a_wide_right_hand_side_counts_as_work(isa):
    narrow, wide = (cases.matmul((100, 3), (100, 3), c) for c in (1, 3000))
    assert (plan(narrow, 2)["threads"], plan(wide, 2)["threads"]) == (1, 2)
    cases.check(wide, 2, ["x1", "x2"])
