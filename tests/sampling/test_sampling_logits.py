"""`multinomial(from_logits=True)`: the law of each algorithm, and the logits that a softmax gets wrong."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from sampling_oracles import assert_follows, assert_successive, assert_tuples_follow

import pairkit as pk
from pairkit import _native

INF = math.inf
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def draw(logits, k, replace=False, **options):
    return pk.multinomial(logits, k, replace, from_logits=True, **options)


def seeded(*arguments):
    return draw(*arguments, generator=torch.Generator().manual_seed(3))


def weights_of(logits):
    return (logits.double() - logits.max()).exp()


def planted(values, n, rest=-INF, dtype=torch.float32):
    """A row with the values at its ends and in one column of a tile, and a map from its indices to the values'."""
    places = [n - 1, 0, 32, 1, n - 2, 64][: len(values)] if n > 66 else list(range(len(values)))
    logits, which = torch.full((n,), rest, dtype=dtype), torch.full((n,), len(values))
    logits[places], which[places] = torch.tensor(values, dtype=dtype), torch.arange(len(values))
    return logits, which


def rows_for(engine, n, most):
    """Tensor code has one algorithm for all sizes, and takes far longer."""
    return most if engine in _native.supported() else min(most, 10**6 // n)


@pytest.mark.parametrize(
    ("n", "k", "rows"),
    [(5, 1, 20_000), (70, 1, 20_000), (333, 1, 20_000), (4133, 4, 5000), (70_001, 60, 300), (333, 30_000, 1)],
)
def test_frequencies(engine, n, k, rows):
    logits = (2 * torch.randn(n)).masked_fill(torch.rand(n) < 0.3, -INF)
    logits[[0, -1]] = logits.max()
    assert_follows(draw(logits.expand(rows_for(engine, n, rows), -1), k, True), weights_of(logits))


def test_the_deepest_tiles(isa):
    logits, which = planted([1.0, 0.5, 0, -1, 0.7, 0.2], 2**20 + 45, rest=-13, dtype=torch.bfloat16)
    weights = torch.zeros(7, dtype=torch.float64).index_add(0, which, weights_of(logits))
    assert_follows(which[draw(logits.expand(600, -1), 1)], weights)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shift", [-60, 0, 60])
def test_each_dtype(engine, dtype, shift):
    logits = (torch.randn(100) + shift).to(dtype)
    logits[::7] = -INF
    assert_follows(draw(logits.expand(5000, -1), 1), weights_of(logits))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_number_is_read_in_order(engine, dtype):
    numbers = torch.arange(-(2**15), 2**15).short().view(dtype)
    numbers = numbers[numbers.isfinite()]
    for k, replace in [(1, True), (30, False), (len(numbers), False)]:
        assert torch.equal(seeded(numbers, k, replace), seeded(numbers.double(), k, replace))


def test_neighboring_draws_and_rows_are_independent(engine):
    logits, which = planted([0.0, 1, 2], 300)
    drawn = which[draw(logits.expand(rows_for(engine, 300, 20_000) // 2 * 2, -1), 2, True)]
    law = weights_of(torch.arange(3))
    for first, second in (drawn.T, drawn[:, 0].view(-1, 2).T):
        assert_follows(first * 3 + second, law.outer(law).flatten())


@pytest.mark.parametrize(("rows", "k"), [(4, 3000), (1, 150_000)])
def test_small_probabilities_after_a_large_one(engine, rows, k):
    """Each is below half a float32 step of the running sum."""
    logits = torch.full((200_001,), -17.5)
    logits[0] = 0
    drawn = draw(logits.expand(rows, -1), k, True)
    assert_follows((drawn + 49_999) // 50_000, [1] + [50_000 * math.exp(-17.5)] * 4)


@pytest.mark.parametrize("n", [5, 100, 5000])
@pytest.mark.parametrize("values", [[0.0, 1, -INF, 2, 0.5], [9.0, 5, 0, -0.5, 0.5]], ids=["even", "peaked"])
def test_order_without_replacement(engine, n, values):
    logits, which = planted(values, n)
    rows = which[draw(logits.expand(rows_for(engine, n, 5000), -1), 4)]
    assert_tuples_follow(rows, weights_of(torch.tensor(values)).tolist())


@pytest.mark.parametrize(("n", "k", "spread"), [(200_000, 190, 1), (200_000, 190, 8), (20_000, 15_000, 3)])
def test_long_samples_without_replacement(engine, n, k, spread):
    logits = spread * torch.randn(n) + torch.arange(n) % 4
    assert_successive(draw(logits, k), weights_of(logits))


@pytest.mark.parametrize(("n", "k"), [(20_000, 3000), (140_000, 140_000)])
def test_long_samples_far_below_the_first_draw(engine, n, k):
    logits = torch.randn(n) + torch.arange(n) % 4 - 5000
    logits[7] = 0
    drawn = draw(logits, k)
    assert drawn[0] == 7
    assert_successive(drawn[1:], (logits.double() + 5000).index_fill(0, drawn[:1], -INF).exp())


@pytest.mark.parametrize("n", [6, 5000])
@pytest.mark.parametrize("k", [3, 4])
@pytest.mark.parametrize(
    ("values", "dtype", "ratio"),
    [
        ([-1000, 0, -2000, -2001, -2000], torch.float32, math.e),
        ([0, 3e38, -3e38, -3e38, -3e38], torch.bfloat16, 1),
        ([-1e30, 1.7e308, -1.7e308, -1.7e308, -1.7e308], torch.float64, 1),
        ([1e20, 1e30, 1, 0, 1], torch.float32, math.e),
        ([-708, 0, -1e15, -1e15 - 0.125, -1e15], torch.float64, math.exp(0.125)),
    ],
    ids=str,
)
def test_no_finite_logit_is_impossible_or_loses_its_noise(engine, n, k, values, dtype, ratio):
    logits, which = planted(values, n, dtype=dtype)
    rows = which[draw(logits.expand(rows_for(engine, n, 2000), -1), k)]
    assert (rows[:, :2] == torch.tensor([1, 0])).all()
    assert_tuples_follow(rows[:, 2:] - 2, [1, 1 / Fraction(ratio), 1])


def test_logits_on_both_sides_of_underflow(engine):
    rows = draw(torch.tensor([0.0, -707, -709, -708]).expand(5000, -1), 3)
    assert_tuples_follow(rows[:, 1:] - 1, [1, math.exp(-2), math.exp(-1)])


def test_a_race_finishes_what_rejection_began(engine):
    """Each of the first 40 draws leaves the others infinitely far below, which uses up the budget of trials."""
    logits = torch.full((45_000,), -INF)
    logits[1000:41_000:1000] = -1000 * torch.arange(40.0)
    logits[:3] = torch.tensor([0, 1, 2]) - 50_000
    rows = draw(logits.expand(400 if engine in _native.supported() else 60, -1), 42)
    assert (rows[:, :40] == torch.arange(1000, 41_000, 1000)).all()
    assert_tuples_follow(rows[:, 40:], weights_of(logits[:3]).tolist())


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("n", [1, 31, 33, 64, 95, 300, 1061])
def test_each_place_is_read(engine, n, dtype):
    logits = torch.full((n, n), -INF, dtype=dtype).fill_diagonal_(torch.finfo(dtype).min)
    assert draw(logits, 1).flatten().tolist() == list(range(n))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("bad", "cause"), [(math.nan, "NaN"), (-math.nan, "NaN"), (INF, r"\+inf")])
def test_nan_and_infinity_are_found_anywhere(engine, dtype, bad, cause):
    for n, place in [(3, 1), (4133, 0), (4133, 2077), (4133, 4100), (4133, 4132)]:
        logits = torch.zeros(2, n, dtype=dtype)
        logits[1, place] = bad
        # A conversion may drop the sign of a NaN.
        logits[1:].view(torch.uint8)[0, (place + 1) * dtype.itemsize - 1] |= 128 * (math.copysign(1, bad) < 0)
        for k, replace in [(1, False), (2, False), (n, False), (n, True)]:
            with pytest.raises(ValueError, match=rf"input\[1, {place}\] is {cause}; logits must be finite or -inf"):
                draw(logits, k, replace)


@pytest.mark.parametrize("n", [4, 5000])
def test_too_few_finite_logits(engine, n):
    logits = torch.stack([torch.zeros(n), planted([0, -1e9], n)[0]])
    with pytest.raises(ValueError, match=r"3 draws without replacement: .* finite logits in input\[1\] is 2"):
        draw(logits, 3)
    logits[1] = -INF
    for k in (1, 2):
        with pytest.raises(ValueError, match=r"input\[1\] is all -inf"):
            draw(logits, k)


def test_arguments(backend):
    assert draw(torch.full((2, 3), math.nan), 0).shape == (2, 0)
    assert draw(torch.empty(0, 4, 3), 2).shape == (0, 4, 2)
    with pytest.raises(ValueError, match="only 2 items"):
        draw([0, 0], 3)
    with pytest.raises(TypeError, match="from_logits is 'yes'"):
        pk.multinomial([1], 1, from_logits="yes")
    with pytest.raises(TypeError, match="complex"):
        draw(torch.zeros(2, dtype=torch.complex64), 1)


@pytest.mark.parametrize(("k", "replace"), [(1, False), (2, False), (50, False), (50, True)])
def test_only_the_values_matter(backend, k, replace):
    numbers = torch.randint(-6, 7, (2, 3, 2100))
    before = numbers.float()
    forms = [numbers.to(dtype) for dtype in [*FLOATS, torch.int8, torch.int32, torch.float8_e4m3fn]]
    forms += [numbers.numpy(), numbers.numpy().astype(np.float16), numbers.tolist(), before.clone().requires_grad_()]
    forms += [before.repeat_interleave(2, -1)[..., ::2], torch.cat([before, before], -1)[..., :2100]]
    forms += [before.transpose(0, 1).contiguous().transpose(0, 1)]
    if backend in _native.supported():
        # A negative bit takes the operator, where only the native draws are those of a direct call.
        forms.append(torch.complex(before, -before).conj().imag)
    expected = seeded(numbers, k, replace)
    assert (expected.shape, expected.dtype) == ((2, 3, k), torch.int64)
    for form in forms:
        assert torch.equal(seeded(form, k, replace), expected)
        assert torch.equal(torch.as_tensor(form).float(), before)


@pytest.mark.parametrize(
    ("shape", "k", "spread"),
    [((1_100_000,), 1, 3), ((9, 70_000), 20, 9), ((140_000,), 70_000, 1), ((140_000,), 140_000, 1000)],
)
def test_draws_do_not_depend_on_the_thread_count(backend, set_threads, shape, k, spread):
    logits = spread * torch.randn(shape)
    set_threads(1)
    expected = [seeded(logits, k, replace) for replace in (True, False)]
    set_threads(3)
    assert all(map(torch.equal, [seeded(logits, k, replace) for replace in (True, False)], expected))


def test_compiled_calls_check_their_logits(backend):
    torch.compiler.reset()
    compiled = torch.compile(lambda logits: draw(logits, 3), backend="aot_eager", fullgraph=True)
    assert compiled(torch.tensor([-1000.0, 0, -2000])).tolist() == [1, 0, 2]
    with pytest.raises(ValueError, match=r"input\[2\] is NaN"):
        compiled(torch.tensor([0, 0, math.nan]))
