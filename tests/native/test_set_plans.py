"""Uneven sets are shared out evenly, and each of their pairs is walked once."""

import collections

import native_cases as cases
import pytest
import torch

from pairkit._pairs.pairsets import Sets
from pairkit._pairs.reductions import LogSumExp

SIZES = {
    "one huge": [(40, 30)] * 300 + [(6000, 5000), (0, 7), (7, 0)] + [(3, 90)] * 100,
    "three large": [(3000, 3000)] * 3,
    "many": [(10 + number % 50, 60 - number % 40) for number in range(2000)],
}


def over_sets(sizes, d):
    cuts = torch.tensor([(0, 0), *sizes]).cumsum(0)
    (n, m), longest = cuts[-1].tolist(), torch.tensor(sizes).amax(0).tolist()
    return cases.operation((n, d), (m, d), Sets.of(cuts, *longest), LogSumExp(), profile=cases.gaussian(d))


def pairs_in(span):
    return (span["rows"][1] - span["rows"][0]) * (span["columns"][1] - span["columns"][0])


@pytest.mark.parametrize("threads", [2, 8])
@pytest.mark.parametrize("name", SIZES)
def test_no_span_is_much_of_a_threads_share(name, threads):
    made, total = cases.plan(over_sets(SIZES[name], 3), threads), sum(n * m for n, m in SIZES[name])
    assert made["threads"] == threads and sum(map(pairs_in, made["spans"])) == total
    assert max(map(pairs_in, made["spans"])) < total / threads / 2


@pytest.mark.parametrize("threads", [2, 8])
@pytest.mark.parametrize("name", SIZES)
def test_owners_of_large_gradients_have_even_rounds(name, threads):
    made = cases.plan(over_sets(SIZES[name], 64), threads, ["x1", "x2"])
    assert set(made["sums"].values()) == {"owned"}
    rounds = collections.defaultdict(collections.Counter)
    for span in made["spans"]:
        rounds[span["round"]][span["shard"]] += pairs_in(span)
    total = sum(n * m for n, m in SIZES[name])
    assert sum(loads.total() for loads in rounds.values()) == total
    assert sum(max(loads.values()) for loads in rounds.values()) < 1.15 * total / threads
