"""Shapes, dtypes and errors, against NumPy where it has an opinion."""

import inspect
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pairkit as pk


def seeded(call):
    torch.manual_seed(5)
    return call()


@settings(max_examples=400)
@given(
    population=st.one_of(st.integers(-1, 5), st.lists(st.integers(0, 4), min_size=1, max_size=3)),
    size=st.one_of(st.none(), st.integers(-1, 6), st.lists(st.integers(0, 3), max_size=3).map(tuple)),
    replace=st.booleans(),
    weighted=st.booleans(),
    axis=st.integers(-3, 2),
    shuffle=st.booleans(),
)
def test_shapes_and_errors_match_numpy(population, size, replace, weighted, axis, shuffle):
    if isinstance(population, int):
        n = population
    else:
        n = population[axis] if -len(population) <= axis < len(population) else None
        population = np.arange(math.prod(population)).reshape(population)
    if n is not None and n < 0 and not np.prod(size if size is not None else 1):
        assert pk.choice(population, size, replace).numel() == 0  # NumPy refuses some of these
        return
    p = np.full(n, 1 / n) if weighted and n and n > 0 else None
    try:
        expected = np.shape(np.random.default_rng(0).choice(population, size, replace, p, axis, shuffle))
    except (ValueError, IndexError):
        with pytest.raises(ValueError, match=r"input|size|axis"):
            pk.choice(population, size, replace, p, axis, shuffle)
    else:
        assert pk.choice(population, size, replace, p, axis, shuffle).shape == expected


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_slices_are_those_of_the_drawn_indices(backend, dim, replace, weighted):
    x = torch.randn(7, 9, 16)[..., ::2].transpose(0, 1).requires_grad_()
    n = x.shape[dim]
    p = torch.rand(n, requires_grad=True) if weighted else None
    indices = seeded(lambda: pk.choice(n, (2, 3), replace, p))
    chosen = seeded(lambda: pk.choice(x, (2, 3), replace, p, dim=dim))
    assert np.array_equal(chosen.detach(), np.take(x.detach().numpy(), indices.numpy(), dim))
    chosen.mul_(2).sum().backward()
    times = torch.bincount(indices.flatten(), minlength=n)
    assert (x.grad.movedim(dim, -1) == 2 * times).all()
    assert p is None or p.grad is None


@pytest.mark.parametrize("shape", [(6,), (6, 2)])
@pytest.mark.parametrize("dim", [0, -1])
@pytest.mark.parametrize(
    "dtype",
    ["bool", "uint8", "int16", "uint16", "uint32", "uint64", "float8_e4m3fn", "bfloat16", "complex64"],
)
def test_any_dtype_can_be_drawn_from(dtype, dim, shape):
    x = (torch.arange(math.prod(shape)).view(shape) % 5).to(getattr(torch, dtype))
    chosen = seeded(lambda: pk.choice(x, 9, dim=dim))
    assert chosen.dtype == x.dtype
    assert chosen.tolist() == np.take(x.tolist(), seeded(lambda: pk.choice(shape[dim], 9)), dim).tolist()


WEIGHTS = torch.tensor([3.0, 0.0, 1.0, 4.0, 2.0])
FORMS = {
    "list": WEIGHTS.tolist(),
    "tuple of ints": (3, 0, 1, 4, 2),
    "list of tensors": list(WEIGHTS),
    "reversed array": np.array([2.0, 4, 1, 0, 3])[::-1],
    "strided": WEIGHTS.repeat_interleave(2)[::2],
    "negative bit": torch.complex(WEIGHTS, -WEIGHTS).conj().imag,
    "parameter": torch.nn.Parameter(WEIGHTS),
    **{name: WEIGHTS.to(getattr(torch, name)) for name in ("int64", "uint8", "uint32", "half", "bfloat16")},
}


@pytest.mark.parametrize("weights", FORMS.values(), ids=FORMS)
def test_weights_in_any_form_give_the_same_draws(weights):
    for call in (
        lambda w: pk.choice(5, 20, p=w),
        lambda w: pk.choice([1.5, 2, 3, 4, 5], 4, False, w),
        lambda w: pk.multinomial(w, 3),
        lambda w: pk.AliasTable(w).sample(20),
        lambda w: torch.tensor(list(pk.WeightedRandomSampler(w, 20))),
    ):
        assert torch.equal(seeded(lambda: call(weights)), seeded(lambda: call(WEIGHTS)))  # noqa: B023


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_weights_are_not_modified(backend, dtype):
    weights = WEIGHTS.to(dtype, copy=True)
    pk.multinomial(weights, 3), pk.multinomial(weights, 99, True), pk.AliasTable(weights)
    assert weights.tolist() == WEIGHTS.tolist()


def test_numpy_and_python_arguments():
    expected = seeded(lambda: pk.choice(9, (2, 3), False))
    assert expected.dtype == torch.int64
    for population in (np.int32(9), np.array(9), range(9), list(range(9)), np.arange(9)):
        for size in ([2, 3], np.array([2, 3]), torch.Size([2, 3]), torch.tensor([2, 3])):
            assert torch.equal(seeded(lambda: pk.choice(population, size, np.False_)), expected)  # noqa: B023
    assert pk.choice([0.1], np.int64(2), 1).tolist() == [0.1, 0.1]
    assert pk.choice(np.array([1j])).item() == 1j


def test_integer_weights_beyond_int64():
    assert pk.multinomial([10**200, 0, 10**100, 1], 3).tolist() == [0, 2, 3]


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_a_huge_view_is_not_copied(dim):
    x = torch.ones(1).expand([2**45 if d == dim else 2 for d in range(3)])
    assert pk.choice(x, 2, False, dim=dim).tolist() == torch.ones(2, 2, 2).tolist()


def test_zero_draws_always_succeed(backend):
    for replace in (True, False):
        assert pk.choice(0, 0, replace).shape == (0,)
        assert pk.choice([], 0, replace, []).shape == (0,)
        assert pk.choice(3, (2, 0), replace, [0, 0, 0]).shape == (2, 0)
        assert pk.choice(torch.ones(0, 4), 0, replace).shape == (0, 4)
        assert pk.multinomial(torch.zeros(2, 3, 0), 0, replace).shape == (2, 3, 0)
        assert pk.multinomial(torch.ones(2, 0, 5), 3, replace).shape == (2, 0, 3)
        assert list(pk.WeightedRandomSampler([], 0, replace)) == []
    x = torch.ones(3, 0, requires_grad=True)
    pk.choice(x, 0, axis=1).sum().backward()
    assert x.grad.shape == (3, 0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize(("n", "place"), [(3, 1), (1000, 517), (1000, 999), (200_001, 150_000)])
@pytest.mark.parametrize(
    ("value", "cause"),
    [(-1e-4, "negative"), (math.nan, "NaN"), (math.inf, "infinite"), (-math.inf, "negative")],
)
def test_a_bad_weight_is_named(engine, value, cause, n, place, dtype):
    weights = torch.ones(n, dtype=dtype)
    weights[place] = value
    for name, call in [
        ("p", lambda: pk.choice(n, 2, True, weights)),
        ("p", lambda: pk.choice(n, n, False, weights)),
        ("weights", lambda: pk.AliasTable(weights)),
        ("weights", lambda: list(pk.WeightedRandomSampler(weights, 2))),
    ]:
        with pytest.raises(ValueError, match=rf"^{name}\[{place}\] is {cause}"):
            call()


ELSEWHERE = torch.ones(3, device="meta")
REFUSED = [
    (ValueError, "p is all zero", lambda: pk.choice(3, 1, p=[0, 0, 0])),
    (ValueError, "weights is all zero", lambda: pk.AliasTable([0.0])),
    (ValueError, r"input\[1\] is all zero", lambda: pk.multinomial([[1, 1], [0, 0]], 1)),
    (ValueError, r"input\[1, 0\] is negative", lambda: pk.multinomial([[1, 1], [-1, 2]], 1)),
    (ValueError, "non-zero weights in p is 1", lambda: pk.choice(3, 2, False, [5, 0, 0])),
    (ValueError, r"non-zero weights in input\[1\] is 1", lambda: pk.multinomial([[1, 1], [0, 1]], 2)),
    (ValueError, "only 3 items", lambda: pk.choice(3, (2, 2), False)),
    (ValueError, "only 3 items", lambda: pk.multinomial([1, 2, 3], 4)),
    (ValueError, "only 3 items", lambda: pk.WeightedRandomSampler([1, 2, 3], 4, False)),
    (ValueError, r"p has shape \(2,\).*length", lambda: pk.choice(3, 1, p=[1, 2])),
    (ValueError, r"p has shape \(1, 3\)", lambda: pk.choice(3, 1, p=[[1, 2, 3]])),
    (ValueError, "empty population", lambda: pk.choice(0)),
    (ValueError, "empty population", lambda: pk.choice([], 1)),
    (ValueError, "empty population", lambda: pk.multinomial(torch.ones(2, 0), 1, True)),
    (ValueError, "empty population", lambda: pk.AliasTable([])),
    (ValueError, "0-d tensor", lambda: pk.choice(torch.tensor(5))),
    (ValueError, "0-d tensor", lambda: pk.multinomial(torch.tensor(5.0), 1)),
    (ValueError, "input is 2.5", lambda: pk.choice(2.5)),
    (ValueError, r"2\*\*63 - 1", lambda: pk.choice(2**63)),
    (ValueError, "pass weights as p=", lambda: pk.choice(3, 2, torch.ones(3))),
    (ValueError, "pass weights as p=", lambda: pk.choice(3, 2, [0.2, 0.3, 0.5])),
    (ValueError, "pass weights as p=", lambda: pk.choice(1, 2, np.ones(1))),
    (ValueError, "give only one", lambda: pk.choice(torch.ones(2, 2), axis=0, dim=0)),
    (ValueError, "dim is 2", lambda: pk.choice(torch.ones(2, 2), dim=2)),
    (ValueError, "size is .* negative", lambda: pk.choice(3, (-1, -1))),
    (ValueError, "more draws than a tensor can hold", lambda: pk.choice(3, (2**40, 2**40))),
    (ValueError, "num_samples is -1", lambda: pk.multinomial([1], -1)),
    (ValueError, "num_samples is 1.5", lambda: pk.WeightedRandomSampler([1], 1.5)),
    (ValueError, "replacement is 'no'", lambda: pk.WeightedRandomSampler([1], 1, "no")),
    (ValueError, "one dimension", lambda: pk.WeightedRandomSampler([[1]], 1)),
    (ValueError, "one dimension", lambda: pk.AliasTable([[1]])),
    (ValueError, "p is on meta", lambda: pk.choice(torch.ones(3), 1, p=ELSEWHERE)),
    (TypeError, "size is 2.0", lambda: pk.choice(3, 2.0)),
    (TypeError, "replace is None", lambda: pk.choice(3, 2, None)),
    (TypeError, "p has dtype torch.complex64", lambda: pk.choice(1, p=torch.tensor([1j]))),
    (TypeError, "input is a sparse", lambda: pk.choice(torch.eye(2).to_sparse())),
    (TypeError, "input is a list", lambda: pk.choice(["a", "b"])),
    (TypeError, "torch.Generator", lambda: pk.choice(3, generator=np.random.default_rng(0))),
    (TypeError, "torch.Generator", lambda: pk.multinomial([1], 1, generator=0)),
]


@pytest.mark.parametrize(("kind", "message", "call"), REFUSED)
def test_wrong_calls_name_the_cause(backend, kind, message, call):
    with pytest.raises(kind, match=message):
        call()


def test_the_default_axis_reads_as_zero():
    assert repr(inspect.signature(pk.choice).parameters["axis"].default) == "0"


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_a_list_of_complex_weights(dtype):
    with pytest.raises(TypeError, match=r"p has dtype torch\.complex"):
        pk.choice(3, 4, p=list(np.array([0, 1j, 1], dtype)))
