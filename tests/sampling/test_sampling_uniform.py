"""The generator, and uniform draws."""

import pytest
import torch
from sampling_oracles import SIGNIFICANCE, assert_follows, assert_successive, assert_tuples_follow, fit

import pairkit as pk
from pairkit import _native
from pairkit.sampling import _tensor_draws

# The counter, key and result of the three "philox4x32 10" lines in Random123's kat_vectors.
PUBLISHED = [
    ("00000000 00000000 00000000 00000000", "00000000 00000000", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
    ("ffffffff ffffffff ffffffff ffffffff", "ffffffff ffffffff", "408f276d 41c83b0e a20bc7c6 6d5451fd"),
    ("243f6a88 85a308d3 13198a2e 03707344", "a4093822 299f31d0", "d16cfe09 94fdcceb 5001e420 24126ea1"),
]


def as_words(text):
    halves = text.split()
    return tuple(int(high + low, 16) for low, high in zip(halves[::2], halves[1::2], strict=True))


@pytest.mark.parametrize(("counter", "key", "result"), PUBLISHED)
def test_philox_matches_its_published_vectors(isa, counter, key, result):
    assert _native.module.philox(*as_words(key), *as_words(counter)) == as_words(result)


def test_the_oracles_catch_a_bias():
    assert fit(torch.multinomial(torch.tensor([1.0, 1.0, 1.03]), 300_000, True), [1, 1, 1]) < SIGNIFICANCE
    weights = torch.tensor([1.0, 2.0, 3.0, 4.0])
    with pytest.raises(AssertionError):
        assert_tuples_follow(torch.multinomial(weights.expand(20_000, 4), 2).flip(1), weights.tolist())
    with pytest.raises(AssertionError):
        assert_successive(torch.multinomial(weights.repeat(10_000) ** 0.85, 30_000), weights.repeat(10_000))


@pytest.mark.parametrize("n", [2, 7, 64, 1000])
def test_frequencies_and_neighbors(engine, n):
    draws = pk.choice(n, 400_000)
    assert_follows(draws, [1] * n)
    # The lags at which draws share a word, a counter, a batch or a thread's range.
    m = min(n, 8)
    for lag in (1, 16, 32, 64, 2**14):
        first, second = (draws[: 24 * 2**14] % m).view(-1, 2, lag).unbind(1)
        assert_follows(first * m + second, [1] * m * m)


@pytest.mark.parametrize("replace", [True, False])
@pytest.mark.parametrize("n", [2**24 - 99_999, 2**24 + 1, 2**31, 2**31 + 1, 3 * 2**30, 3 * 2**61, 2**63 - 1])
def test_high_and_low_digits_are_uniform(engine, n, replace):
    draws = pk.choice(n, 60_000, replace)
    assert draws.min() >= 0
    assert draws.max() < n
    assert_follows(draws // (n // 48 + 1), [1] * 48)
    assert_follows(draws % 48, [1] * 48)


def test_no_modulo_bias_at_2e8(engine):
    n = 2 * 10**8
    share = (pk.choice(n, 10**6) < 2**32 % n).double().mean()
    assert share == pytest.approx(0.4748, abs=0.0025)


def test_half_words_are_rejected(isa):
    # Without rejection, these results would have 256 half words each and the others 257.
    n = 2**24 - 2**15
    draws = pk.choice(n, 8 * 10**6)
    short = (-(draws << 32) % n) + 256 * n >= 2**32
    items = torch.arange(n)
    expected = int(((-(items << 32) % n) + 256 * n >= 2**32).sum())
    assert_follows(short.long(), [n - expected, expected])


@pytest.mark.parametrize("n", [1, 10, 2**31, 2**31 + 1, 10**18 + 9, 2**63 - 1])
def test_tensor_arithmetic_is_exact(n):
    draws = _tensor_draws._integers(torch.Generator().manual_seed(1), n, 500, torch.empty(0))
    generator = torch.Generator().manual_seed(1)
    if n <= 2**31:
        words = torch.randint(2**62, (2, 500), generator=generator).T.tolist()
        assert draws.tolist() == [((high << 62) + low) % n for high, low in words]
    else:
        digits = torch.randint(2**31, (4, 500), generator=generator).T.tolist()
        assert draws.tolist() == [n * sum(d << 31 * i for i, d in enumerate(row)) >> 124 for row in digits]


@pytest.mark.parametrize(("n", "k"), [(5, 2), (4, 3), (4, 4), (5, 5)])
def test_ordered_tuples(engine, n, k):
    assert_tuples_follow(torch.stack([pk.choice(n, k, False) for _ in range(5000)]), [1] * n)


def test_the_shuffled_tail_is_uniform(engine):
    # The last quarter is shuffled, not drawn: look at the relative order of its items.
    tails = torch.stack([pk.choice(16, 16, False)[12:] for _ in range(3000)])
    assert_tuples_follow(tails.argsort(1), [1] * 4)


@pytest.mark.parametrize("k", [1000, 1600, 30_000, 99_000, 300_000, 310_000, 400_000])
def test_long_samples_without_replacement(engine, k):
    n = 400_000
    sample = pk.choice(n, k, False)
    assert_successive(sample, torch.ones(n))
    for part in (sample[:1000], sample[-1000:]):
        assert_follows(part // (n // 10), [1] * 10)


def test_every_small_size_is_valid(engine):
    for n in [*range(1, 12), 63, 64, 65, 127, 128, 129, 300, 1025]:
        for k in {1, n // 2, 3 * n // 4, 3 * n // 4 + 1, n - 1, n}:
            sample = pk.choice(n, k, False).tolist()
            assert len(sample) == len(set(sample)) == k
            assert set(sample) <= set(range(n))


def test_repeats_are_dropped_from_a_sparse_sample(engine):
    # About 39 of these draws are repeats.
    assert len(pk.choice(5_200_000, 20_000, False).unique()) == 20_000


def test_instruction_sets_agree(monkeypatch):
    results = []
    for name in _native.supported():
        monkeypatch.setattr(_native, "module", _native.load(name))
        torch.manual_seed(3)
        results.append([pk.choice(n, 999, r).tolist() for n in (1000, 10**7, 10**18) for r in (True, False)])
    assert all(result == results[0] for result in results)
