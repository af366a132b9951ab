"""Draws without replacement from many weights so uneven that searching finds little but repeats.

Rows of more than 4,096 such weights are finished by a race with a time limit.
"""

import numpy as np
import pytest
import torch
from oracle import matmul, wide
from sampling_oracles import assert_follows, assert_successive, assert_tuples_follow

import pairkit as pk
from pairkit import _native

N = 4201


def rising(n, ratio, largest=1e30):
    return (np.log(largest) - np.log(ratio) * torch.arange(n - 1, -1, -1, dtype=torch.float64)).exp()


def with_giants(weights):
    weights[[7, len(weights) // 2, -1]] = torch.tensor([1e36, 1e24, 1e12], dtype=weights.dtype)
    return weights


SHAPES = {
    "rising slowly": lambda n: rising(n, 1.04),
    "rising steeply": lambda n: rising(n, 1.7),
    "falling": lambda n: rising(n, 1.1).flip(0),
    "shuffled": lambda n: rising(n, 1.1)[torch.randperm(n)],
    "zipf": lambda n: torch.arange(1, n + 1, dtype=torch.float64) ** -2,
    "giants": lambda n: with_giants(torch.rand(n, dtype=torch.float64)),
    "mostly zeros": lambda n: with_giants(torch.rand(n, dtype=torch.float64) * (torch.rand(n) < 0.06)),
}


def assert_every_draw_follows(rows, weights):
    """Lays out the weights left before each draw, lightest first. A random point of the item drawn is then uniform.

    Early and late draws are counted apart, since a time limit would bias the late ones.
    """
    assert (rows.sort().values.diff() > 0).all()
    assert (weights[rows] > 0).all()
    ordered, order = weights.sort()
    ordered, k = wide(ordered), rows.shape[1]
    cells = []
    for ranks in order.argsort()[rows].numpy():
        drawn, never = ordered[ranks], ordered.copy()
        never[ranks] = 0
        lighter = never.cumsum()[ranks] + matmul(np.triu(ranks < ranks[:, None]), drawn)
        points = (lighter + torch.rand(k).numpy() * drawn) / (never.sum() + drawn[::-1].cumsum()[::-1])
        cells.append(np.arange(k) * 4 // k * 10 + (points * 10).astype(int))
    assert_follows(np.concatenate(cells), [1] * 40)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", SHAPES)
def test_each_draw_follows_the_weights_left(isa, shape, dtype):
    weights = SHAPES[shape](N).to(dtype)
    assert_every_draw_follows(pk.multinomial(weights.expand(200, -1), 200), weights)


def test_draws_cross_the_whole_float64_range(isa):
    weights = torch.zeros(N, dtype=torch.float64)
    weights[1000:1400] = torch.logspace(-323, 308, 400, dtype=torch.float64)
    assert_every_draw_follows(pk.multinomial(weights.expand(50, -1), 396), weights)


@pytest.mark.parametrize(
    ("giant", "weights"),
    [
        (1e300, [1, 2, 3, 4, 5]),
        (1.7e308, [5e-324, 1.5e-323, 1e-323, 5e-324, 2e-323]),
        (1, [1e-308, 2e-308, 3e-308, 4e-308, 1e-308]),
        (1e300, [1e-300, 1e100, 3e-300, 2e100, 2e-300]),
    ],
    ids=str,
)
def test_ordered_tuples_after_a_giant(isa, giant, weights):
    # Neighbors of the giant, both sides of a block's edge, and the end of an incomplete block.
    padded, places = torch.zeros(N, dtype=torch.float64), torch.tensor([0, 2, 31, 32, N - 1])
    padded[places], padded[1] = torch.tensor(weights, dtype=torch.float64), giant
    rows = pk.multinomial(padded.expand(8000, -1), 5)
    assert (rows[:, 0] == 1).all()
    assert torch.isin(rows[:, 1:], places).all()
    assert_tuples_follow(torch.searchsorted(places, rows[:, 1:].contiguous()), weights)


def test_blocks_whose_sum_overflows(isa):
    weights = rising(N, 1.02, largest=1.7e308)
    assert_every_draw_follows(pk.multinomial(weights.expand(50, -1), 400), weights)


def test_races_that_run_out_of_time_are_finished(isa):
    # The limit is too short in a few of these rows.
    weights = with_giants(torch.ones(N))
    rows = pk.multinomial(weights.expand(20_000, -1), 8)
    assert (rows[:, :3] == torch.tensor([7, N // 2, N - 1])).all()
    assert (rows.sort().values.diff() > 0).all()
    assert_follows(rows[:, 3:], weights == 1)


def test_distant_parts_of_a_row_are_independent(isa):
    weights = torch.zeros(2**17)
    places = torch.arange(4) * 2**15 + 5
    weights[places], weights[-1] = torch.tensor([1.0, 1.0, 2.0, 2.0]), 1e30
    rows = pk.multinomial(weights.expand(1500, -1), 4)
    assert_tuples_follow(torch.searchsorted(places, rows[:, 1:].contiguous()), [1, 1, 2, 2])


def test_a_long_sample_shared_between_threads(isa, threads):
    n = 200_000
    weights = rising(n, 1.0003) * torch.tensor([1, 2, 4, 8]).repeat(n // 4)
    assert_successive(pk.choice(n, n // 3, False, weights), weights)


def test_every_positive_weight_can_be_drawn_and_no_more(isa):
    weights = rising(100_000, 2, largest=1e308)
    positive = weights.nonzero().flatten()
    assert torch.equal(pk.multinomial(weights, len(positive)).sort().values, positive)
    with pytest.raises(ValueError, match="without replacement"):
        pk.multinomial(weights, len(positive) + 1)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_seed_gives_the_same_draws_everywhere(monkeypatch, set_threads, shape):
    weights, samples = SHAPES[shape](200_003).float(), []
    for name in _native.supported():
        monkeypatch.setattr(_native, "module", _native.load(name))
        for count, dtype in [(1, torch.float32), (2, torch.float64), (3, torch.float32)]:
            set_threads(count)
            samples.append(pk.multinomial(weights.to(dtype), 250, generator=torch.Generator().manual_seed(1)))
    assert all(torch.equal(sample, samples[0]) for sample in samples)
