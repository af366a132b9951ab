"""The distributions of weighted draws, for each algorithm, and the weights that other samplers get wrong."""

import copy
import pickle
from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sampling_oracles import assert_follows, assert_successive, assert_tuples_follow

import pairkit as pk

DTYPES = [torch.float32, torch.float64]
# Searching, an alias table made for the call, and one made beforehand.
WITH_REPLACEMENT = {
    "search": lambda w, k: pk.multinomial(w.expand(k // 25, -1), 25, True),
    "choice": lambda w, k: pk.choice(len(w), k, p=w),
    "table": lambda w, k: pk.AliasTable(w).sample(k),
}
with_replacement = pytest.mark.parametrize("draw", WITH_REPLACEMENT.values(), ids=WITH_REPLACEMENT)


def doubles(*values):
    return torch.tensor(values, dtype=torch.float64)


def patchy(n, dtype=torch.float32):
    return torch.rand(n, dtype=dtype) ** 3 * (torch.rand(n) < 0.7)


@with_replacement
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("n", [5, 16, 17, 100, 257])
def test_frequencies(engine, draw, n, dtype):
    weights = patchy(n, dtype)
    weights[[1, -1]] = 0.5
    assert_follows(draw(weights, 100_000), weights)


@pytest.mark.parametrize(("k", "rows"), [(1, 1000), (40, 100), (1000, 20), (9000, 4)])
def test_frequencies_at_each_block_size(engine, k, rows):
    weights = torch.zeros(20_011)
    weights[[0, 15, 16, 31, 32, 511, 512, 7777, 19_999, 20_000, 20_010]] = torch.arange(1.0, 12.0)
    assert_follows(pk.multinomial(weights.expand(rows, -1), k, True), weights)


@with_replacement
def test_neighboring_draws_are_independent(engine, draw):
    weights = doubles(1, 2, 5)
    first, second = draw(weights, 100_000).view(-1, 2).T
    assert_follows(first * 3 + second, weights.outer(weights).flatten())


@with_replacement
@pytest.mark.parametrize(
    "weights",
    [
        torch.tensor([3e38, 3e38]),
        torch.tensor([1e-45, 0, 3e-45]),
        doubles(1.7e308, 1e-300, 1.7e308, 0.8e308),
        doubles(5e-324, 0, 1e-323, 5e-324),
        doubles(1e-280, -0.0, 3e-280),
        torch.tensor([2**63 - 1, 0, 2**62]),
        torch.tensor([60_000, 30_000], dtype=torch.float16),
        torch.tensor([True, False, True]),
    ],
    ids=str,
)
def test_extreme_weights(engine, draw, weights):
    assert_follows(draw(weights, 20_000), weights)


def test_small_weights_after_a_large_one(engine):
    weights = torch.cat([torch.ones(1), torch.full((10**6,), 5e-8)])
    for draws in (pk.choice(len(weights), 100_000, p=weights), pk.AliasTable(weights).sample(100_000)):
        assert (draws > 0).sum() == pytest.approx(4762, abs=300)
        assert_follows((draws[draws > 0] - 1) // 10**5, [1] * 10)


@pytest.mark.parametrize("replace", [True, False])
def test_more_than_2_to_the_24_weights(engine, replace):
    weights = torch.zeros(2**24 + 1)
    weights[[3, -2, -1]] = 1
    assert set(pk.multinomial(weights, 50 if replace else 3, replace).tolist()) == {3, 2**24 - 1, 2**24}


@pytest.mark.parametrize("hot", [0, 54_321, 99_999])
def test_half_precision_one_hot(engine, hot):
    weights = torch.zeros(100_000, dtype=torch.float16)
    weights[hot] = 1
    assert (pk.multinomial(weights.expand(30, -1), 1) == hot).all()
    assert (pk.multinomial(weights, 10_000, True) == hot).all()
    assert (pk.AliasTable(weights).sample(200_000) == hot).all()


@pytest.mark.parametrize(
    ("weights", "k"),
    [
        (torch.tensor([1.0, 2.0, 3.0, 4.0]), 2),
        (torch.tensor([1.0, 0.0, 3.0, 4.0, 2.0]), 4),
        # Repeats are common, so some rows turn to the race partway and others do not.
        (torch.tensor([60.0, 1.0, 2.0, 3.0, 0.0, 1.0]), 3),
        (torch.tensor([1e30, 1e-30, 2e-30, 3e-30, 1e-45]), 4),
        (doubles(1e-300, 1.7e308, 3e-300, 1.0, 0.8e308, 2e-300), 5),
        (doubles(5e-324, 1e300, 1e-323, 0, 1.5e-323), 3),
    ],
    ids=str,
)
@pytest.mark.parametrize("padding", [0, 20, 300], ids=["race", "one round first", "several rounds first"])
def test_ordered_tuples(engine, weights, k, padding):
    padded = torch.cat([weights.new_zeros(padding), weights]).expand(
        10_000 if engine in ("torch", "triton") else 60_000, -1
    )
    assert_tuples_follow(pk.multinomial(padded, k) - padding, weights.tolist())


def test_ordered_tuples_from_the_race_among_many(engine):
    # Past the first draw only a race finds anything, and the light items fill its buffer again and again.
    weights, places = torch.full((700,), 1e-200, dtype=torch.float64), torch.tensor([5, 200, 450, 699])
    weights[places], weights[300] = doubles(1, 2, 3, 4), 1e200
    rows = pk.multinomial(weights.expand(5000, -1), 4)
    assert (rows[:, 0] == 300).all()
    assert torch.isin(rows[:, 1:], places).all()
    assert_tuples_follow(torch.searchsorted(places, rows[:, 1:].contiguous()), [1, 2, 3, 4])


@pytest.mark.parametrize("k", [1000, 20_000, 100_000, 150_003])
@pytest.mark.parametrize("shape", ["flat", "one giant", "rising", "falling"])
def test_long_samples_without_replacement(engine, shape, k):
    n = 150_003
    weights = doubles(1, 2, 4, 8).repeat(n // 4 + 1)[:n]
    if shape == "one giant":
        weights[n // 2] = 1e30
    elif shape != "flat":
        weights *= torch.logspace(-250, 250, n, dtype=torch.float64) ** (1 if shape == "rising" else -1)
    assert_successive(pk.choice(n, k, False, weights), weights)


def test_far_apart_weights_come_in_order(engine):
    for n, k in [(30, 30), (70_001, 30)]:
        weights, order = torch.zeros(n, dtype=torch.float64), torch.randperm(n - 1)[:29]
        order = torch.cat([order, torch.tensor([n - 1])])
        weights[order] = torch.logspace(300, -300, 30, dtype=torch.float64)
        assert pk.choice(n, k, False, weights).tolist() == order.tolist()


WEIGHTS = st.lists(st.one_of(st.just(0.0), st.floats(0, 1), st.floats(0, 1.7e308)), min_size=1, max_size=150)


@given(weights=WEIGHTS.filter(any), repeats=st.integers(1, 20))
def test_exactly_the_positive_weights_can_be_drawn(engine, weights, repeats):
    weights = doubles(*weights).repeat(repeats)
    positive = weights.nonzero().flatten().tolist()
    assert sorted(pk.multinomial(weights, len(positive)).tolist()) == positive
    for k in (20, 3000):
        assert (weights[pk.multinomial(weights, k, True)] > 0).all()
    with pytest.raises(ValueError, match="without replacement"):
        pk.multinomial(weights, len(positive) + 1)


@given(weights=st.one_of(WEIGHTS, st.lists(st.integers(0, 3), max_size=150)).filter(any))
def test_an_alias_table_holds_the_exact_probabilities(engine, weights):
    masses = [0] * len(weights)
    for column, (keep, alias) in enumerate(pk.AliasTable(weights)._table.tolist()):
        assert 0 <= keep <= 2**62
        masses[column] += keep
        masses[alias] += 2**62 - keep
    total = sum(map(Fraction, weights))
    for mass, weight in zip(masses, weights, strict=True):
        assert abs(Fraction(mass, len(weights) << 62) - Fraction(weight) / total) < (1e-15 if weight else 1e-99)


def test_an_alias_table_is_a_picklable_snapshot(backend):
    weights = torch.rand(50)
    table = pk.AliasTable(weights)
    weights.zero_()
    samples = [
        twin.sample((3, 40), generator=torch.Generator().manual_seed(1))
        for twin in (table, pickle.loads(pickle.dumps(table)), copy.deepcopy(table))
    ]
    assert len(samples[0].unique()) > 20
    assert all(torch.equal(sample, samples[0]) for sample in samples)
    assert [table.sample(size).shape for size in (None, (), 0, (2, 0))] == [(), (), (0,), (2, 0)]


@pytest.mark.parametrize("replace", [True, False])
def test_each_row_of_a_batch_has_its_own_weights(engine, replace):
    weights = torch.rand(6, 3, 1, 2).permute(3, 1, 2, 0).expand(2, 3, 8000, 6)
    draws = pk.multinomial(weights, 2, replace)
    assert draws.shape == (2, 3, 8000, 2)
    for row, sample in zip(weights[:, :, 0].flatten(0, 1), draws.flatten(0, 1), strict=True):
        assert_follows(sample[:, 0], row)


def test_batch_strides_are_followed(engine):
    weights = torch.eye(24).view(2, 3, 4, 24).permute(2, 0, 1, 3)[::2, :, 1:]
    assert torch.equal(pk.multinomial(weights, 1)[..., 0], weights.argmax(-1))
