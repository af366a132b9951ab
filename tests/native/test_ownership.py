"""Sums that are too large to copy for each thread: who owns their rows, and that they stay right and repeatable."""

import itertools
from collections import defaultdict

import native_cases as cases
import oracle
import pytest
import torch
from native_cases import contrast, listed, logsumexp, matmul, operation, plan, rowwise
from processes import assert_ctrl_c_stops

from pairkit._pairs.measures import Squared
from pairkit._pairs.pairsets import Listed, Triangle
from pairkit._pairs.reductions import Condensed, Matmul

BOTH = {"x1": "owned", "x2": "owned"}


def of_types(dtype, other=None):
    return operation(torch.randn(610, 700).to(dtype), torch.randn(650, 700).to(other or dtype), dtype=other or dtype)


def with_weights(x1, x2, weights):
    return operation(x1, x2, measure=Squared(weights=torch.rand(weights)))


# Each with the way that its sums are kept on three threads. A result's is forward's.
CASES = {
    "small": (lambda: operation((300, 20), (400, 20)), {"x1": "copied", "x2": "copied"}),
    "two sets": (lambda: operation((610, 701), (650, 701)), BOTH),
    "x1 alone": (lambda: operation((610, 700), (650, 700)), {"x1": "owned"}),
    "x2 alone": (lambda: operation((610, 700), (650, 700)), {"x2": "owned"}),
    "x2 alone, narrow": (lambda: operation((610, 40), (9000, 40)), {"x2": "written"}),
    "very wide": (lambda: operation((9, 70_001), (11, 70_001)), BOTH),
    "many rows, one panel": (lambda: operation((20_000, 20), (60, 20)), {"x1": "written", "x2": "copied"}),
    "many rows, two panels": (lambda: operation((9000, 40), (300, 40)), {"x1": "owned", "x2": "copied"}),
    "many columns": (lambda: operation((9, 20), (20_000, 20)), {"x1": "copied", "x2": "written"}),
    "one set": (lambda: operation((610, 701)), {"x1": "owned"}),
    "condensed": (lambda: operation((610, 700), None, Triangle(False), Condensed()), {"x1": "owned"}),
    "triangle": (lambda: contrast([610], 700), {"x1": "owned", "members": "copied", "params": "copied"}),
    "segments": (lambda: contrast([400, 0, 3, 1, 170, 90], 700), {"x1": "owned"}),
    "members": (lambda: contrast([900, *[150] * 350], 2), {"x1": "copied", "members": "owned"}),
    "log sum": (lambda: logsumexp((610, 700), (650, 700)), {**BOTH, "bias": "copied"}),
    "log sum, one set": (lambda: logsumexp((610, 700), None), {"x1": "owned", "bias": "copied"}),
    "matmul": (lambda: matmul((610, 700), (650, 700), 3), {**BOTH, "result": "copied"}),
    "wide matmul": (lambda: matmul((610, 3), (650, 3), 700), {"result": "written"}),
    "wide matmul, one set": (lambda: matmul((610, 3), None, 700), {"result": "owned"}),
    "an entry each": (lambda: operation((3, 500, 900), (3, 300, 900)), BOTH),
    "entries in turn": (lambda: operation((2, 500, 1100), (2, 450, 1100)), BOTH),
    "shared x2": (lambda: operation((6, 20, 700), (650, 700)), {"x1": "copied", "x2": "owned"}),
    "shared x1": (lambda: operation((650, 700), (6, 90, 700)), {"x1": "owned", "x2": "copied"}),
    "sets against sets": (lambda: operation((13, 1, 20, 1500), (14, 20, 1500)), BOTH),
    "shared weights": (lambda: with_weights((400, 2, 2, 900), (2, 900), (400, 1, 1, 900)), {"weights": "owned"}),
    "listed": (lambda: listed((4000, 99), (5000, 99), 3), BOTH),
    "listed, few queries": (lambda: listed((300, 99), (5000, 99), 5), {"x1": "copied", "x2": "owned"}),
    "listed, narrow": (lambda: listed((170_000, 3), (180_000, 3), 2), BOTH),
    "listed, one set": (lambda: listed((4000, 99), None, 3), {"x1": "owned"}),
    "listed, shared x2": (lambda: listed((3, 400, 99), (5000, 99), 3), {"x1": "copied", "x2": "owned"}),
    "listed, tiny entries": (lambda: listed((2000, 2, 99), (5000, 99), 2), BOTH),
    "listed, an entry each": (lambda: listed((3, 400, 99), (3, 5000, 99), 3), {"x1": "copied", "x2": "owned"}),
    "rowwise": (lambda: rowwise((5000, 99), (99,)), {"x1": "written", "x2": "copied"}),
    "rowwise, outer": (lambda: rowwise((5000, 1, 99), (5000, 2, 99)), {"x1": "owned", "x2": "written"}),
    "rowwise, inner": (lambda: rowwise((2, 170_000, 3), (170_000, 3)), {"x1": "written", "x2": "owned"}),
    "rowwise, crossed": (lambda: rowwise((40, 1, 9001), (41, 9001)), BOTH),
    "float16": (lambda: of_types(torch.float16), BOTH),
    "bfloat16": (lambda: of_types(torch.bfloat16), BOTH),
    "float64": (lambda: of_types(torch.float64), BOTH),
    "float32 against float64": (lambda: of_types(torch.float32, torch.float64), BOTH),
    "float16 against float64": (lambda: of_types(torch.float16, torch.float64), BOTH),
}


def gradients_in(sums):
    return [name for name in sums if name != "result"]


@pytest.mark.parametrize("name", CASES)
def test_sums_are_right_and_repeatable(isa, set_threads, name):
    make, sums = CASES[name]
    call, names = make(), gradients_in(sums)
    kept = plan(call, 3)["sums"] | (plan(call, 3, names)["sums"] if names else {})
    assert {name: kept[name] for name in sums} == sums
    upstream = torch.randn_like(cases.empty_result(call))
    wanted, gradients = cases.expected(call, upstream, names)

    def computed(threads, granted):
        set_threads(granted)
        result = cases.forward(call, threads)
        return [result, *(cases.backward(call, result, upstream, names, threads).values() if names else ())]

    for threads in (1, 2, 3, 32):
        found = computed(threads, threads)
        for ours, reference in zip(found, [wanted, *gradients.values()], strict=True):
            cases.assert_near(ours, reference)
        # Torch may run the shards on fewer threads, or one after another.
        for granted in {3: (1, 2), 32: (2,)}.get(threads, ()):
            assert all(map(torch.equal, computed(threads, granted), found))


def overlap(one, other):
    return max(one[0], other[0]) < min(one[1], other[1])


@pytest.mark.parametrize("threads", [2, 3, 8, 32])
@pytest.mark.parametrize("name", ["two sets", "one set", "segments", "log sum, one set", "listed", "listed, one set"])
def test_no_two_shards_meet_a_row_in_one_round(name, threads):
    make, sums = CASES[name]
    call = make()
    rounds = defaultdict(list)
    for span in plan(call, threads, gradients_in(sums))["spans"]:
        rounds[span["round"]].append(span)
    sides = [("rows", "rows"), ("columns", "columns"), *[("rows", "columns"), ("columns", "rows")] * (call.x2 is None)]
    rivals = [
        (a, b) for spans in rounds.values() for a, b in itertools.combinations(spans, 2) if a["shard"] != b["shard"]
    ]
    assert len(rounds) > 1 and rivals
    assert not any(overlap(a[mine], b[theirs]) for a, b in rivals for mine, theirs in sides)


@pytest.mark.parametrize("threads", [2, 8, 32])
@pytest.mark.parametrize("x2", [None, (12_288, 64)])
def test_every_shard_has_an_equal_share_of_every_round(threads, x2):
    areas = defaultdict(lambda: [0] * threads)
    for span in plan(operation((12_288, 64), x2), threads, ["x1", *["x2"] * bool(x2)])["spans"]:
        (top, bottom), (left, right) = span["rows"], span["columns"]
        areas[span["round"]][span["shard"]] += (bottom - top) * (right - left)
    assert len(areas) == (threads if x2 else 2 * threads - 1)
    assert all(min(shares) == max(shares) for shares in areas.values())


@pytest.mark.parametrize(
    ("name", "dims"), [("rowwise, outer", [-2]), ("rowwise, inner", [-1]), ("sets against sets", [-2, -1])]
)
def test_a_batch_is_dealt_along_the_dimensions_of_its_shared_sums(name, dims):
    made = plan(CASES[name][0](), 3, ["x1", "x2"])
    assert (made["by_entry"], made["owned_dims"], made["threads"]) == (True, dims, 3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_an_owned_sum_is_compensated(isa, dtype):
    # After the first term, each is just too small to change a plain sum.
    count, eps = 300_000, min(torch.finfo(dtype).eps, torch.finfo(torch.float32).eps)
    upstream = torch.full((1, count), 0.49 * eps, dtype=torch.promote_types(dtype, torch.float32))
    upstream[0, 0] = 1
    x, y = torch.zeros(1, 19, dtype=dtype), torch.full((20_000, 19), 0.5, dtype=dtype)
    hub = operation(x, y, Listed(torch.full((1, count), 7)))
    assert plan(hub, 2, ["x2"])["sums"] == {"x2": "owned"}
    gradient = cases.backward(hub, None, upstream, ["x2"], 2)["x2"]
    oracle.assert_relative(gradient[7], oracle.wide(upstream).sum().repeat(19), 1 if dtype.itemsize == 2 else 16)
    assert gradient.count_nonzero() == 19


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_halves_that_are_summed_in_float64_keep_small_terms_and_special_values(isa, dtype):
    count, nan = 300_000, torch.tensor(-1).view(torch.float64)  # all of its bits are set
    upstream, indices = torch.full((1, count), 2.0**-25, dtype=torch.float64), torch.full((1, count), 7)
    upstream[0, :5] = torch.tensor([1, 1e300, -1e300, torch.inf, 0], dtype=torch.float64)
    upstream[0, 4], indices[0, 1:5] = nan, torch.tensor([1, 2, 3, 4])
    hub = operation(torch.zeros(1, 19).double(), torch.full((20_000, 19), 0.5, dtype=dtype), Listed(indices))
    assert plan(hub, 2, ["x2"])["sums"] == {"x2": "owned"}
    wanted = torch.zeros(20_000, 19).double().index_add(0, indices[0], upstream.T.expand(count, 19)).to(dtype)
    gradient = cases.backward(hub, None, upstream, ["x2"], 2)["x2"]
    torch.testing.assert_close(gradient, wanted, rtol=0, atol=0, equal_nan=True)


def test_an_index_out_of_range_is_found_whoever_owns_its_row():
    chosen = CASES["listed"][0]()
    chosen.pairs.indices[-1, -1] = 5000
    with pytest.raises(ValueError, match="index is out of range"):
        cases.backward(chosen, None, torch.ones(4000, 3), ["x1", "x2"], 3)


@pytest.mark.parametrize("granted", [1, 3])
@pytest.mark.parametrize("one_set", [False, True])
def test_ctrl_c_stops_the_rounds(set_threads, one_set, granted):
    points = torch.ones(()).expand(10**6, 2)
    endless = operation(points, None if one_set else points, profile=cases.gaussian(2))
    upstream = torch.ones(()).expand(endless.shape())
    set_threads(granted)
    assert_ctrl_c_stops(lambda: cases.backward(endless, None, upstream, ["x1", *["x2"] * (not one_set)], 3))
    cases.check(CASES["two sets"][0](), 3, ["x1", "x2"])


def unfilled(*shape):
    return torch.zeros(()).expand(shape)


FEW_WIDE_ROWS = {
    "centroids": (lambda n: operation(unfilled(n, 1024), unfilled(300, 1024)), ["x2"]),
    "wide matmul": (lambda n: operation(unfilled(300, 3), unfilled(n, 3), reduction=Matmul(unfilled(n, 1024))), []),
}


@pytest.mark.parametrize("threads", [32, 64, 256])
@pytest.mark.parametrize("name", FEW_WIDE_ROWS)
def test_a_sum_of_few_wide_rows_does_not_idle_the_threads(isa, name, threads):
    make, names = FEW_WIDE_ROWS[name]
    made = plan(make(10**5), threads, names)
    assert min(made["threads"], len(made["spans"])) >= 0.75 * threads


def test_a_sum_that_is_copied_for_want_of_owners_is_right_and_repeatable(isa):
    call = operation((9000, 1024), (300, 1024))
    assert plan(call, 2, ["x2"])["sums"] != plan(call, 64, ["x2"])["sums"] == {"x2": "copied"}
    upstream = torch.randn(9000, 300)
    first, second = (cases.backward(call, None, upstream, ["x2"], 64)["x2"] for _ in range(2))
    cases.assert_near(first, cases.expected(call, upstream, ["x2"])[1]["x2"])
    assert torch.equal(first, second)


@pytest.mark.parametrize(
    ("make", "names", "pairs"),
    [
        (lambda: operation((4096, 128), (4096, 128)), ["x1", "x2"], 4096**2),
        (lambda: operation((8192, 64)), ["x1"], 8192**2 // 2),
        (lambda: contrast([8192] * 8, 16), ["x1"], 8 * 8192**2 // 2),
        (lambda: listed((10**5, 16), None, 8), ["x1"], 8 * 10**5),
    ],
)
def test_many_threads_do_not_cut_a_call_into_crumbs(isa, make, names, pairs):
    made = plan(make(), 256, names)
    assert made["threads"] >= 16
    assert pairs / len(made["spans"]) >= 16 * 20
