"""`DistributedWeightedSampler` with its ranks side by side in one process."""

import io
import pickle

import numpy as np
import pytest
import torch
from sampling_oracles import assert_follows, assert_successive, assert_tuples_follow

import pairkit as pk
from pairkit import _native

each_mode = pytest.mark.parametrize("replace", [True, False])


def alone(weights, k, replace=True, **options):
    return pk.DistributedWeightedSampler(weights, k, replace, num_replicas=1, rank=0, **options)


def joined(weights, k, replace, ranks):
    samplers = [pk.DistributedWeightedSampler(weights, k, replace, num_replicas=ranks, rank=r) for r in range(ranks)]
    shares = [list(sampler) for sampler in samplers]
    assert {*map(len, samplers), *map(len, shares)} == {k // ranks}
    return [index for step in zip(*shares, strict=True) for index in step]


def in_epoch(sampler, epoch):
    sampler.set_epoch(epoch)
    return list(sampler)


def test_frequencies(engine):
    assert_follows(joined([1, 0, 3, 0.5], 140_001, True, 2), [1, 0, 3, 0.5])
    weights = torch.rand(20_000) * (1 + torch.arange(20_000) % 4)
    assert_successive(torch.tensor(joined(weights, 9000, False, 3)), weights)


def test_epochs_and_seeds_are_independent():
    sampler = alone([1, 2, 0, 4], 2, False)
    assert_tuples_follow(torch.tensor([in_epoch(sampler, epoch) for epoch in range(2000)]), [1, 2, 0, 4])
    runs = [alone(torch.ones(1000), 10, seed=seed) for seed in (0, 1, -1, 2**32, 2**64)]
    assert len({tuple(in_epoch(run, epoch)) for run in runs for epoch in (0, 1, 2)}) == 15
    assert in_epoch(runs[0], 0) == list(runs[0]) == list(alone(torch.ones(1000), 10))


@each_mode
@pytest.mark.parametrize("k", [0, 5, 83])  # at 82 draws from 100 the algorithm changes
def test_the_ranks_only_cut_the_draw(replace, k):
    weights = torch.rand(100) + 0.1
    whole = list(alone(weights, k, replace))
    for ranks in (2, 3, 7):
        assert joined(weights, k, replace, ranks) == whole[: k - k % ranks]


@each_mode
def test_nothing_about_a_rank_changes_the_draw(engine, set_threads, monkeypatch, replace):
    weights = (5 * torch.randn(70_000)).exp()
    set_threads(1)
    with pk.backend("cpu"):
        expected = list(alone(weights, 9000, replace))
    set_threads(3)
    state = torch.manual_seed(1).get_state()
    # Instruction sets round differently too seldom for a test to see, so it checks that the chosen one is not asked.
    monkeypatch.setattr(_native, "module", None)
    with torch.device("meta"):
        for form in (weights, weights.numpy(), weights.tolist()):
            assert list(alone(form, 9000, replace)) == expected
    assert torch.equal(torch.get_rng_state(), state)


def test_weights_are_read_at_the_start_of_each_pass():
    sampler = alone(torch.tensor([0.0, 1, 0], requires_grad=True), 2)
    started = iter(sampler)
    sampler.weights[:] = torch.tensor([0, 0, 1])
    assert (list(started), list(sampler)) == ([1, 1], [2, 2])
    sampler.weights[0] = -1
    with pytest.raises(ValueError, match=r"weights\[0\] is negative"):
        iter(sampler)
    with pytest.raises(ValueError, match="non-zero weights in weights is 1"):
        iter(alone([0, 1], 2, False))


def test_it_pickles_and_loads_safely():
    sampler = pk.DistributedWeightedSampler(
        np.arange(50), np.int64(20), np.False_, num_replicas=np.int32(2), rank=torch.tensor(1), seed=np.int64(5)
    )
    expected, file = in_epoch(sampler, np.int64(3)), io.BytesIO()
    torch.save(sampler, file)
    file.seek(0)
    with torch.serialization.safe_globals([pk.DistributedWeightedSampler]):
        loaded = torch.load(file, weights_only=True)
    assert list(loaded) == list(pickle.loads(pickle.dumps(sampler))) == expected
    assert type(expected[0]) is int


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"num_replicas": None, "rank": None}, ValueError, "init_process_group first, or pass both"),
        ({"rank": None}, ValueError, "init_process_group first, or pass both"),
        ({"num_replicas": 0}, ValueError, "num_replicas is 0"),
        ({"rank": 2}, ValueError, "rank is 2; .* from 0 to 1"),
        ({"rank": -1}, ValueError, "rank is -1"),
        ({"seed": 0.5}, TypeError, "seed is 0.5"),
        ({"num_samples": -1}, ValueError, "num_samples is -1"),
        ({"weights": [[1, 2]]}, ValueError, "one dimension"),
        ({"weights": []}, ValueError, "empty population"),
        ({"replacement": False}, ValueError, "only 2 items"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        pk.DistributedWeightedSampler(**{"weights": [1, 2], "num_samples": 4, "num_replicas": 2, "rank": 0} | changes)
