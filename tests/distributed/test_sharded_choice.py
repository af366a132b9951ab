import itertools
from functools import partial

import pytest
import torch
from scipy.stats import chisquare

import pairkit as pk
import pairkit.distributed


def seeded(size, replace, calls, weights, seed, group):
    generator = torch.Generator().manual_seed(seed)
    draws = [pk.distributed.choice(weights, size, replace, generator=generator, group=group) for _ in range(calls)]
    return torch.stack(draws)


def draws(ranks, shards, size, replace, calls=1, seeds=(1, 2, 3)):
    found = ranks.run(partial(seeded, size, replace, calls), shards, seeds[: len(shards)])
    assert all(torch.equal(other, found[0]) for other in found)
    return found[0]


@pytest.mark.parametrize(
    "shards",
    [
        [[1, 0, 3], [2, 2]],
        [[], [0, 0], [1, 5]],
        [[1.5e308, 1e308], [1.7e308], [5e307]],
        [torch.tensor([1, 2]), torch.tensor([0.5]).half(), torch.tensor([3.0, 0, 1, 0])[::2]],
    ],
)
def test_shares_with_replacement(ranks, shards):
    weights = torch.cat([torch.as_tensor(shard, dtype=torch.float64) for shard in shards])
    shares = (weights / weights.max()) / (weights / weights.max()).sum()
    found = draws(ranks, shards, (20_000, 2), True)[0]
    # Consecutive draws are independent.
    counts = (found[:, 0] * len(shares) + found[:, 1]).bincount(minlength=len(shares) ** 2)
    expected = 20_000 * shares.outer(shares).flatten()
    assert not counts[expected == 0].any()
    assert chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-4


def test_order_is_that_of_successive_draws(ranks):
    weights = [4, 1, 2, 3]
    found = draws(ranks, [weights[:3], weights[3:]], 2, False, 600).tolist()
    pairs = list(itertools.permutations(range(4), 2))
    expected = [600 * weights[i] / 10 * weights[j] / (10 - weights[i]) for i, j in pairs]
    assert chisquare([found.count(list(pair)) for pair in pairs], expected).pvalue > 1e-4


def test_a_heavy_shard_runs_out_like_a_local_one(ranks):
    shards = [torch.full((20_000,), 8.0), torch.ones(50_000), torch.full((30_000,), 2.0)]
    found = draws(ranks, shards, 60_000, False)[0]
    assert len(found.unique()) == 60_000
    bounds, local = torch.tensor([19_999, 69_999]), pk.choice(100_000, 60_000, False, torch.cat(shards))
    for ours, theirs in zip(found.split(10_000), local.split(10_000), strict=True):
        counts = [torch.bucketize(part, bounds).bincount(minlength=3) for part in (ours, theirs)]
        assert (counts[0] - counts[1]).abs().max() < 300  # over four standard errors


def test_weights_far_apart_come_in_order(ranks):
    assert draws(ranks, [[1e-320, 0, 1e100], [], [1e300, 1e-100, 1.0]], 5, False).tolist() == [[3, 2, 5, 4, 0]]


@pytest.mark.parametrize("replace", [True, False])
def test_only_the_first_ranks_seed_counts(ranks, replace):
    shards = list(torch.rand(3, 100))
    first, again, other = (draws(ranks, shards, 20, replace, 2, seeds) for seeds in [(1, 2, 3), (1, 7, 7), (4, 2, 3)])
    assert torch.equal(first, again)
    assert not torch.equal(first, other) and not torch.equal(first[0], first[1])


@pytest.mark.parametrize(("shards", "size", "shape"), [([[0], [1]], None, ()), ([[], [-1]], (2, 0), (2, 0))])
def test_shapes(ranks, shards, size, shape):
    assert torch.equal(draws(ranks, shards, size, False)[0], torch.ones(shape, dtype=torch.int64))
