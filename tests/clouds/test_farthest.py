"""Each of `farthest_points` is the farthest from those before it."""

import numpy as np
import oracle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import FLOATS, INF
from torch.nn.utils.rnn import pad_sequence

import pairkit as pk
from pairkit import _native


def assert_greedy(x, chosen, epsilons=64):
    """No row was farther by more than rounding. With 0, a tie must go to the lower index too."""
    points, nearest = oracle.wide(x), np.full(len(x), oracle.Wide(INF))
    for before, row in zip(chosen.tolist(), chosen[1:].tolist(), strict=False):
        nearest = np.minimum(nearest, oracle.norm(points - points[before]))
        nearest[before] = -1
        slack = epsilons * oracle.eps(torch.promote_types(x.dtype, torch.float32))
        assert nearest[row] >= nearest.max() * (1 - slack) and (epsilons or row == nearest.argmax())


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("kind", oracle.DATA)
def test_hard_data(isa, kind, dtype):
    for n, d, k in [(3000, 3, 100), (70, 16, 70), (200, 17, 30)]:
        x = oracle.sample(kind, n, 0, d, dtype)[0]
        assert_greedy(x, pk.farthest_points(x, k, start=5))


@pytest.mark.parametrize("d", [2, 20])
@pytest.mark.parametrize("dtype", FLOATS)
def test_every_scale_at_once(engine, d, dtype):
    info = torch.finfo(dtype)
    sizes = torch.logspace(np.log10(info.tiny) + 2, np.log10(info.max) - 2, 30, dtype=torch.float64)
    x = (torch.randn(30, d, dtype=torch.float64) * sizes[:, None]).to(dtype)
    assert_greedy(x, pk.farthest_points(x, 30))


@given(
    st.integers(1, 700), st.sampled_from([1, 2, 3, 7, 18]), st.floats(0, 1), st.sampled_from([torch.float16, *FLOATS])
)
def test_ties_go_to_the_lower_index(isa, n, d, share, dtype):
    x = torch.randint(-3, 4, (n, d)).to(dtype).T.contiguous().T
    chosen = pk.farthest_points(x, 1 + int(share * min(n - 1, 80)), start=n // 2)
    assert chosen[0] == n // 2
    assert_greedy(x, chosen, 0)


@pytest.mark.parametrize("d", [1, 20])
def test_copies_and_then_nan_come_last(engine, d):
    x = torch.tensor([1, torch.nan, 1, 4, INF, 2, torch.nan, 4])[:, None].repeat(1, d)
    x[1, 1:] = 99
    assert pk.farthest_points(x, 8).tolist() == [0, 4, 3, 5, 2, 7, 1, 6]
    assert pk.farthest_points(x, 8, start=6).tolist() == [6, 0, 4, 3, 5, 2, 7, 1]
    assert pk.farthest_points(x[[1, 6]], 2, start=1).tolist() == [1, 0]


@pytest.mark.parametrize("d", [3, 20])
def test_batches_and_sets(engine, d):
    lengths, starts = [9, 0, 40, 3], [2, 0, 39, 1]
    sets = torch.randint(5, (52, d)).float().split(lengths)
    expected = [pk.farthest_points(x, min(5, len(x)), start=start) for x, start in zip(sets, starts, strict=True)]
    expected = pad_sequence(expected, True, -1)
    points = pad_sequence(sets, True, torch.nan)
    assert torch.equal(pk.farthest_points(pk.Ragged(points, lengths=lengths), 5, start=starts), expected)
    assert torch.equal(pk.farthest_points(points[[0, 2]], 5, start=starts[::2]), expected[[0, 2]])
    flat = pk.Ragged(torch.cat(sets), batch=torch.repeat_interleave(torch.tensor(lengths)))
    over_all = torch.where(expected < 0, -1, expected + torch.tensor([[0], [9], [9], [49]]))
    assert torch.equal(pk.farthest_points(flat, 5, start=starts), over_all)


@pytest.mark.parametrize("d", [3, 40])
@pytest.mark.parametrize("lengths", [[30_000], [50, 9000, 700] + [20] * 30], ids=["one", "uneven"])
def test_any_number_of_threads(set_threads, d, lengths):
    sets = pk.Ragged(torch.randint(9, (sum(lengths), d)), batch=torch.repeat_interleave(torch.tensor(lengths)))
    set_threads(1)
    expected = pk.farthest_points(sets, 25)
    for count in (2, 5):
        set_threads(count)
        assert torch.equal(pk.farthest_points(sets, 25), expected)


def test_empty(backend):
    assert pk.farthest_points(torch.zeros(4, 0, 3), 0).shape == (4, 0)
    assert pk.farthest_points(torch.zeros(0, 4, 3), 2).shape == (0, 2)
    assert pk.farthest_points(torch.zeros(3, 0), 3).tolist() == [0, 1, 2]
    assert pk.farthest_points(pk.Ragged(torch.zeros(2, 3, 1), lengths=[0, 0]), 1).tolist() == [[-1], [-1]]
    assert pk.farthest_points(pk.Ragged(torch.zeros(2, 1), batch=[0, 0]), 3).tolist() == [[0, 1, -1]]
    assert pk.farthest_points(pk.Ragged(torch.zeros(0, 1), batch=[]), 3).shape == (0, 3)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"k": 4}, ValueError, "k is 4; it must be between 0 and the number of rows, which is 3"),
        ({"k": -1}, ValueError, "k is -1"),
        ({"k": 0.5}, TypeError, "k is 0.5; it must be an integer"),
        ({"k": 1, "start": 3}, ValueError, "start is 3"),
        ({"k": 1, "start": -1}, ValueError, "start is -1"),
        ({"k": 1, "start": [0, 1]}, ValueError, r"start has shape \(2,\)"),
        ({"k": 1, "start": 0.5}, TypeError, "start has dtype"),
    ],
)
def test_errors(options, error, message):
    with pytest.raises(error, match=message):
        pk.farthest_points(torch.zeros(3, 2), **options)


def test_a_new_point_skips_most_boxes(isa):
    _native.module.take_tally()
    pk.farthest_points(torch.rand(50_000, 3), 1000)
    assert 0 < _native.module.take_tally()["in_leaves"] < 50_000 * 1000 / 20
