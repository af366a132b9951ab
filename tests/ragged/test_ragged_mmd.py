"""mmd2 on sets of different sizes."""

import math
from functools import partial

import naive
import numpy as np
import oracle
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_oracle import FAMILIES, Exact, assert_mmd, mmd_weights
from oracle import FLOATS
from ragged_sides import (
    KERNELS,
    LAYOUTS,
    MODES,
    Module,
    Side,
    assert_agree,
    assert_mode,
    cheaply,  # noqa: F401
    parameters,
    rbf_of_products,
    sides,
    without_float64,
)

import pairkit as pk
from pairkit._backends import progress
from pairkit.statistics import _median

dtypes = pytest.mark.parametrize("dtype", FLOATS, ids=str)
estimates = pytest.mark.parametrize("unbiased", [False, True], ids=["biased", "unbiased"])
weightings = pytest.mark.parametrize("weighted", [False, True], ids=["uniform", "weighted"])
FIRST, SECOND = [0, 5, 1, 19, 3, 0, 2, 4], [2, 9, 1, 7, 0, 0, 2, 18]
KERNELS = {**KERNELS, "default": lambda lengthscale, scale: (None, None)}
given_or_default = pytest.mark.parametrize("name", ["per feature", "default"])


def of_set(x, y, a, b, definition, unbiased):
    """NaN with no gradient, if it has no statistic."""
    a, b = (torch.ones(len(z), dtype=z.dtype) if w is None else w for z, w in ((x, a), (y, b)))
    # A row of weight 0 stays, for the gradient of that weight, unless it is padding.
    of_x, of_y = ((w != 0) | z.isfinite().all(-1) for z, w in ((x, a), (y, b)))
    x, a, y, b = x[of_x], a[of_x], y[of_y], b[of_y]
    counted = torch.cat([x[a != 0], y[b != 0]]).detach()
    if min(a.count_nonzero(), b.count_nonzero()) <= unbiased or counted.isnan().any():
        return x.new_tensor(math.nan)
    if definition is None:
        distances = naive.upper(naive.cdist(counted, counted))
        definition = partial(naive.rbf, lengthscale=distances[distances > 0].median())
    return naive.mmd2(x, y, definition, unbiased, a, b)


def case(first, second, make=KERNELS["per feature"], unbiased=False, weighted=True, width=3, dtype=torch.float64):
    """Pairkit's call, the loop, and their inputs."""

    def ours(x, y, a, b, *settings):
        weights = {"x_weights": a, "y_weights": b} if weighted else {}
        return pk.mmd2(first.given(x), second.given(y), make(*settings)[0], unbiased=unbiased, **weights)

    def loop(x, y, a, b, *settings):
        a, b = (a, b) if weighted else (None, None)
        sets = zip(first.split(x), second.split(y), first.split(a), second.split(b), strict=True)
        return torch.stack([of_set(*each, make(*settings)[1], unbiased) for each in sets])

    points = first.random(width, dtype=dtype), second.random(width, dtype=dtype, low=0.2, padding=math.inf)
    weights = first.random(dtype=dtype, low=0.5), second.random(dtype=dtype, low=0.5, padding=-1.0)
    return ours, loop, [*points, *weights, *parameters(width)]


@given_or_default
@pytest.mark.parametrize("layouts", LAYOUTS, ids="-".join)
def test_layouts(backend, layouts, name):
    for unbiased, weighted in [(False, False), (True, True)]:
        assert_agree(*case(*sides(layouts, FIRST, SECOND), KERNELS[name], unbiased, weighted))


@dtypes
@pytest.mark.parametrize("width", [3, 40])
@pytest.mark.parametrize("name", KERNELS)
def test_kernels(engine, name, width, dtype):
    first, second = sides(("flat", "padded"), FIRST, SECOND)
    unbiased = dtype is torch.float32
    assert_agree(*case(first, second, KERNELS[name], unbiased, unbiased == (width == 40), width, dtype))


@given_or_default
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_halves(engine, name, dtype):
    assert_agree(*case(*sides(("padded", "flat"), FIRST, SECOND), KERNELS[name], dtype=dtype))


@given_or_default
def test_integers_and_a_shape_of_sets(backend, name):
    x, y, lengths = torch.randint(9, (2, 3, 5, 2)), torch.randint(9, (3, 4, 2)), torch.tensor([[5, 1, 2], [3, 5, 4]])
    kernel = None if name == "default" else pk.RBF(3.0)
    values = pk.mmd2(pk.Ragged(x, lengths=lengths), y, kernel, y_weights=[1, 2, 3, 4])
    for at in np.ndindex(2, 3):
        torch.testing.assert_close(values[at], pk.mmd2(x[at][: lengths[at]], y[at[1]], kernel, y_weights=[1, 2, 3, 4]))
    alone = pk.mmd2(pk.Ragged(x[1, 0], lengths=3), y[0], kernel, y_weights=[1, 2, 3, 4])
    torch.testing.assert_close(alone, values[1, 0])


@given_or_default
@weightings
@pytest.mark.parametrize(
    ("first", "second"), [([0, 3], [0, 2]), ([3, 0], [2, 0]), ([0, 0], [2, 3]), ([0, 0], [0, 0]), ([1], [0])], ids=str
)
def test_empty_sets(backend, name, weighted, first, second):
    assert_agree(*case(Side("padded", first), Side("padded", second), KERNELS[name], weighted, weighted))


@given_or_default
@weightings
@pytest.mark.parametrize("layout", ["flat", "padded"])
def test_no_sets(backend, name, weighted, layout):
    ours, _, inputs = case(Side(layout, []), Side(layout, []), KERNELS[name], True, weighted)
    values = ours(*inputs)
    assert values.shape == (0,)
    assert not torch.autograd.grad(values.sum(), inputs, materialize_grads=True)[-1].any()


@given_or_default
def test_a_set_with_no_statistic_takes_no_gradient(backend, name):
    ours, _, inputs = case(*sides(("padded", "shared"), [3, 0, 1, 4], [5] * 4), KERNELS[name], unbiased=True)
    values = ours(*inputs)
    assert values.isnan().tolist() == [False, True, True, False]
    gradients = [
        torch.autograd.grad(kept.square().sum(), inputs, retain_graph=True, materialize_grads=True)
        for kept in (values, values[::3])
    ]
    torch.testing.assert_close(*gradients)


@weightings
@pytest.mark.parametrize("name", ["per feature", "growing", "default"])
@pytest.mark.parametrize("width", [3, 40])
def test_a_set_of_nan_spoils_no_other(engine, name, weighted, width):
    first, second = sides(("flat", "padded"), [4, 0, 3, 20, 5], [6, 0, 8, 2, 3])
    ours, loop, inputs = case(first, second, KERNELS[name], weighted, weighted, width, torch.float32)
    first.split(inputs[0].detach())[2][0, 1] = math.nan
    assert_agree(ours, loop, inputs)


@given_or_default
def test_inf_in_one_set_leaves_the_others(engine, name):
    ours, _, inputs = case(*sides(("padded", "padded"), [4, 3, 20], [6, 8, 2]), KERNELS[name], dtype=torch.float32)

    def others():
        kept = ours(*inputs)[::2]
        return kept, torch.autograd.grad(kept.sum(), inputs, materialize_grads=True)

    expected = others()
    inputs[0].detach()[1, 1] = math.inf
    torch.testing.assert_close(others(), expected)


@estimates
@pytest.mark.parametrize("name", ["per feature", "growing", "default"])
def test_rows_of_weight_zero(engine, name, unbiased):
    first, second = sides(("flat", "padded"), [6, 3, 3, 20], [7, 2, 4, 5])
    ours, loop, inputs = case(first, second, KERNELS[name], unbiased)
    x, a = (first.split(tensor.detach()) for tensor in inputs[:3:2])
    a[0][:3], a[1][:], a[2][1:], a[3][::2] = 0, 0, 0, 0
    x[0][0], x[3][2, 1], x[0][1] = math.nan, -math.inf, 2.0
    inputs[3].detach()[0, 6], inputs[1].detach()[0, 6] = 0, math.nan
    assert ours(*inputs).isnan().tolist() == [False, True, unbiased, False]
    assert_agree(ours, loop, inputs)


def test_a_sample_against_itself_is_never_negative(engine):
    side = Side("flat", list(range(1, 14)))
    sets = side.given(side.random(3, dtype=torch.float32))
    for kernel in (pk.RBF(), None):
        values = pk.mmd2(sets, sets, kernel)
        assert ((values >= 0) & (values < 32 * oracle.eps(torch.float32))).all()


@dtypes
@estimates
def test_uneven_sets_over_many_tiles(isa, unbiased, dtype):
    first, second = sides(("flat", "flat"), [2, 290, 0, *[3] * 9, 1, 70], [140, 50, 4, *[2] * 9, 130, 2])
    assert_agree(*case(first, second, rbf_of_products, unbiased, width=2, dtype=dtype), threads=(1, 2))


def test_sets_that_span_several_chunks_of_a_formula(backend):
    assert_agree(*case(*sides(("flat", "flat"), [2, 30, 0, 20], [9, 25, 4, 10]), rbf_of_products, width=130))


@pytest.mark.parametrize("width", [24, 160])
def test_gradients_of_more_than_a_mebibyte(isa, width):
    lengths = [3, 0, 1, *[20 if width == 160 else 90] * (5 if width == 160 else 27), 170]
    first, second = sides(("flat", "flat"), [400, *lengths], [230, *lengths[::-1]])
    ours, loop, inputs = case(first, second, rbf_of_products, width == 24, width=width)
    assert inputs[0].nbytes + inputs[1].nbytes > 2**20
    assert_agree(ours, loop, inputs, threads=(1, 2, 5))


def assert_bounds(pairs, lengthscale, unbiased, weights=None, device="cpu"):
    """Those of docs/mmd.md, for each pair of samples. Without a lengthscale it takes the default kernel."""
    first, second = sides(("flat", "flat"), *([len(z) for z in side] for side in zip(*pairs, strict=True)))
    x, y = (torch.cat(side).to(device).requires_grad_() for side in zip(*pairs, strict=True))
    options = {"unbiased": unbiased, "x_weights": None if weights is None else weights.to(device)}
    values = pk.mmd2(first.given(x), second.given(y), lengthscale and pk.RBF(lengthscale), **options)
    of_x, of_y = torch.autograd.grad(values.sum(), (x, y))
    for pair, value, a, *gradient in zip(
        pairs, values, first.split(weights), first.split(of_x), second.split(of_y), strict=True
    ):
        pooled, factors = torch.cat(pair), mmd_weights(*map(len, pair), unbiased, a)
        exact = Exact(FAMILIES["RBF"], pooled, pooled, lengthscale or pk.median_distance(pooled).item())
        assert_mmd(value, factors, exact.centred)
        exact.assert_gradient(torch.cat(gradient), exact.terms(2 * factors), -2)


@dtypes
@pytest.mark.parametrize("width", [5, 48])
def test_the_bounds_hold_in_sets_that_are_far_apart(engine, width, dtype):
    pairs = [oracle.sample(kind, 13, 21, width, dtype) for kind in ("plain", "shifted", "clustered", "near duplicates")]
    for lengthscale, unbiased in [(3.0, False), (1e6, True)]:
        assert_bounds(pairs, lengthscale, unbiased)


@dtypes
def test_the_default_kernel_keeps_the_bounds_at_every_scale(engine, dtype):
    pairs = [oracle.sample(kind, 9 + at, 11, 3, dtype) for at, kind in enumerate(["plain", "shifted", "huge", "tiny"])]
    # No shift brings both of these clusters near the origin, so dividing by the median would round their distances.
    x, y = oracle.sample("plain", 14, 15, 3, dtype)
    x[:2] += 1e5
    y[:2] += 1e5
    assert_bounds([*pairs, (x, y)], None, True)


@dtypes
@estimates
def test_weights_however_uneven(engine, unbiased, dtype):
    pairs = [oracle.sample("plain", n, 5, 3, dtype) for n in (2, 7, 7, 30)]
    sizes = torch.tensor([1e-200, 1e200, 1, 1], dtype=torch.float64).repeat_interleave(torch.tensor([2, 7, 7, 30]))
    weights = (8 * torch.randn(46)).exp() * sizes
    weights[9:11] = 1e20
    assert_bounds(pairs, 2.0, unbiased, weights)


def assert_long_sums(dtype, n, m, device="cpu"):
    x, y = torch.zeros(n + 2, 1, dtype=dtype, device=device), torch.ones(m + 2, 1, dtype=dtype, device=device)
    sets, weights = (Side("flat", [2, n]).given(x), Side("flat", [2, m]).given(y)), torch.full_like(x[:, 0], 0.1)
    weights[2] = 1
    for options in ({}, {"x_weights": weights, "unbiased": True}):
        values = pk.mmd2(*sets, pk.RBF(), **options).cpu()
        oracle.assert_relative(values, np.full(2, -2 * np.expm1(oracle.Wide(-0.5))), 8)


@dtypes
def test_long_sums_of_equal_terms(engine, dtype):
    assert_long_sums(dtype, 1001, 203)


def test_the_default_kernel_of_one_huge_and_many_tiny_sets(monkeypatch):
    first, second = sides(("flat", "flat"), [*[3] * 200, 1500, 130, 140], [*[2] * 200, 700, 100, 101])
    x, y = first.random(2, dtype=torch.float32), second.random(2, dtype=torch.float32, low=0.2)
    weights, measured = (torch.rand(len(x)) > 0.02).float(), []
    for options in ({}, {"x_weights": weights}):
        with monkeypatch.context() as patch:
            patch.setattr(_median, "pdist", lambda rows: measured.append(pk.pdist(rows)) or measured[-1])
            values = pk.mmd2(first.given(x), second.given(y), **options)
        sets = list(zip(first.split(x), second.split(y), first.split(options.get("x_weights")), strict=True))
        expected = torch.stack([pk.mmd2(u, v, x_weights=a) for u, v, a in sets[-20:]])
        torch.testing.assert_close(values[-20:], expected, atol=32 * oracle.eps(x.dtype), rtol=0)
    assert len(measured) <= 8 and sum(distances.numel() for distances in measured) < 1.1 * 2048**2


def test_equal_rows_give_zero_with_the_default_kernel(backend):
    x, y = pk.Ragged(torch.ones(4, 2), batch=[0, 0, 1, 1]), torch.tensor([[[1.0, 1.0]], [[1.0, 2.0]]])
    torch.testing.assert_close(pk.mmd2(x, y), torch.tensor([0, -2 * math.expm1(-0.5)]))


@settings(max_examples=15)
@given(
    st.lists(st.tuples(st.integers(0, 20), st.integers(0, 20)), max_size=5),
    st.sampled_from(LAYOUTS),
    st.sampled_from(["scalar", "default"]),
    st.booleans(),
    st.booleans(),
    st.sampled_from([1, 4, 33]),
)
def test_any_sizes(engine, lengths, layouts, name, unbiased, weighted, width):
    first, second = sides(layouts, *map(list, zip(*lengths, (2, 3), strict=True)))
    assert_agree(*case(first, second, KERNELS[name], unbiased, weighted, width))


@pytest.mark.parametrize("kernel", [None, pk.RBF() + pk.Laplacian()], ids=["default", "sum"])
def test_progress_is_one_bar(backend, monkeypatch, kernel):
    first, second = sides(("flat", "flat"), [3, 40], [2, 30])
    sets, titles, bar = (first.given(first.random(2)), second.given(second.random(2))), [], progress._bar
    monkeypatch.setattr(progress, "_bar", lambda title, *rest: titles.append(title) or bar(title, *rest))
    torch.testing.assert_close(pk.mmd2(*sets, kernel, progress=True), pk.mmd2(*sets, kernel))
    assert titles == ["mmd2"]


def test_errors():
    sets, y = pk.Ragged(torch.randn(5, 2), batch=[0, 0, 1, 1, 1]), torch.randn(4, 2)
    for other, options, message in [
        (y, {"x_weights": torch.ones(4)}, "x_weights has shape"),
        (y, {"x_weights": torch.ones(2, 5)}, "x_weights has shape"),
        (y, {"y_weights": 1.0}, "y_weights has shape"),
        (y, {"x_weights": [1, 1, -2, 1, 1]}, "x_weights has the value -2"),
        (y, {"y_weights": [1, 1, math.inf, 1]}, "y_weights has the value inf"),
        (y, {"y_weights": [1, 1, math.nan, 1]}, "y_weights has the value nan"),
        (y, {"kernel": pk.RBF(torch.ones(2, 1, 1))}, "batch dimensions"),
        (torch.ones(3, 4, 2), {}, "numbers of sets"),
        (torch.ones(4, 3), {}, "x has 2 columns and y has 3"),
    ]:
        with pytest.raises(ValueError, match=message):
            pk.mmd2(sets, other, **options)
    for other, kernel, message in [(None, None, "y is None"), (y, "rbf", "kernel")]:
        with pytest.raises(TypeError, match=message):
            pk.mmd2(sets, other, kernel)
    for refused in (pk.mmd_test, pk.median_distance):
        with pytest.raises(TypeError, match="take a Ragged"):
            refused(sets, y)


def of_lengths(name, weighted=True):
    def function(x, y, a, b, lengthscale, scale, first, second):
        sets, kernel = (pk.Ragged(x, lengths=first), pk.Ragged(y, lengths=second)), KERNELS[name](lengthscale, scale)[0]
        return pk.mmd2(*sets, kernel, unbiased=True, **({"x_weights": a, "y_weights": b} if weighted else {}))

    return function


@pytest.mark.parametrize(("name", "weighted"), [("per feature", True), ("default", False)])
@pytest.mark.parametrize("mode", MODES)
def test_modes(name, weighted, mode):
    first, second = sides(("padded", "padded"), [3, 0, 4, 1, 9], [2, 3, 5, 2, 10])
    _, loop, inputs = case(first, second, KERNELS[name], True, weighted)
    lengths, function = (torch.tensor(first.lengths), torch.tensor(second.lengths)), of_lengths(name, weighted)
    assert_mode(mode, lambda *tensors: function(*tensors, *lengths), loop, inputs)


def test_under_a_transform_a_weight_out_of_range_gives_nan_in_its_set():
    ours, _, (x, y, a, *rest) = case(*sides(("flat", "flat"), [3, 4, 2], [2, 3, 5]), unbiased=True)
    weights = a.detach().repeat(3, 1)
    weights[1, 0], weights[2, 4] = -1, math.inf
    expected = ours(x, y, a, *rest).repeat(3, 1)
    expected[1, 0] = expected[2, 1] = math.nan
    torch.testing.assert_close(torch.func.vmap(lambda a: ours(x, y, a, *rest))(weights), expected, equal_nan=True)


@given_or_default
def test_an_exported_program_takes_other_lengths(name):
    _, loop, inputs = case(*sides(("padded", "padded"), [3, 0, 4], [2, 3, 3]), KERNELS[name], True)
    examples = (*[tensor.detach() for tensor in inputs], torch.tensor([1, 1, 1]), torch.tensor([4, 4, 4]))
    program = torch.export.export(Module(of_lengths(name)), examples).module()
    assert_agree(lambda *tensors: program(*tensors, torch.tensor([3, 0, 4]), torch.tensor([2, 3, 3])), loop, inputs)


def test_the_default_kernel_under_functionalize():
    def loss(x, y):
        return pk.mmd2(pk.Ragged(x, lengths=[40, 0, 3]), y)

    x, y = torch.rand(3, 40, 2), torch.rand(5, 2)
    torch.testing.assert_close(torch.func.functionalize(loss)(x, y), loss(x, y), equal_nan=True)


@given_or_default
def test_meta(name):
    _, _, inputs = case(*sides(("padded", "padded"), [3, 0, 4], [2, 3, 0]))
    inputs = [tensor.to("meta") for tensor in inputs]
    values = of_lengths(name)(*inputs, *torch.empty(2, 3, dtype=torch.int64, device="meta"))
    assert values.is_meta and values.shape == (3,)
    assert torch.autograd.grad(values.sum(), inputs[0])[0].shape == inputs[0].shape


def on_a_device(device):
    for name, weighted in [("sum", True), ("fixed", False), ("default", True)]:
        first, second = sides(("flat", "padded"), FIRST, SECOND)
        ours, loop, inputs = case(first, second, KERNELS[name], True, weighted, dtype=torch.float32)
        assert_agree(ours, loop, [tensor.float() for tensor in inputs], device)
    assert_long_sums(torch.float32, 1001, 203, device)
    assert_bounds([(torch.zeros(500, 1), torch.full((3, 1), 0.7))], 1.0, False, device=device)


def test_a_device_without_float64(monkeypatch):
    without_float64(on_a_device, monkeypatch)
