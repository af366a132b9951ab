"""kernel_matmul and kernel_logsumexp on sets of different sizes."""

import math

import oracle
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_oracle import FAMILIES, Exact, typical_lengthscale
from oracle import FLOATS, eps, wide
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

reductions = pytest.mark.parametrize("reduction", ["matmul", "logsumexp"])
dtypes = pytest.mark.parametrize("dtype", FLOATS, ids=str)
FIRST, SECOND = [0, 5, 1, 19, 3, 0, 4], [2, 9, 1, 7, 0, 0, 18]


def call(reduction, x1, x2, factors, kernel):
    if reduction == "matmul":
        return pk.kernel_matmul(x1, x2, factors, kernel)
    return pk.kernel_logsumexp(x1, x2, kernel, bias=factors)


def case(reduction, first, second, make=KERNELS["per feature"], width=3, dtype=torch.float64, padding=math.nan):
    """Pairkit's call, the loop, and their inputs. Without `second`, each set meets itself."""
    other, is_product = second or first, reduction == "matmul"

    def ours(x1, x2, factors, *settings):
        return call(reduction, first.given(x1), second and second.given(x2), factors, make(*settings)[0])

    def of_set(x1, x2, factors, definition):
        if not (x1.isfinite().all() and x2.isfinite().all()):
            return x1.new_full((len(x1), *factors.shape[1:]), math.nan)
        if is_product:
            return definition(x1, x2) @ factors
        return (definition(x1, x2).log() + factors).logsumexp(-1) if len(x2) else x1.new_full((len(x1),), -math.inf)

    def loop(x1, x2, factors, *settings):
        sets = zip(first.split(x1), other.split(x2 if second else x1), other.split(factors), strict=True)
        return first.join([of_set(*each, make(*settings)[1]) for each in sets], 0 if is_product else -math.inf)

    points = [side.random(width, dtype=dtype, padding=padding) for side in (first, other)]
    return ours, loop, [*points, other.random(*[2] * is_product, dtype=dtype, padding=padding), *parameters(width)]


@reductions
@pytest.mark.parametrize("layouts", LAYOUTS, ids="-".join)
def test_layouts(backend, reduction, layouts):
    assert_agree(*case(reduction, *sides(layouts, FIRST, SECOND)))


@reductions
@pytest.mark.parametrize("layout", ["flat", "padded"])
def test_one_set(backend, reduction, layout):
    side = Side(layout, FIRST)
    ours, loop, inputs = case(reduction, side, None, padding=math.inf)
    assert_agree(ours, loop, inputs)
    sets, kernel = side.given(inputs[0]), pk.RBF()
    assert torch.equal(call(reduction, sets, sets, inputs[2], kernel), call(reduction, sets, None, inputs[2], kernel))


@dtypes
@pytest.mark.parametrize("width", [3, 40])
@pytest.mark.parametrize("name", KERNELS)
def test_kernels(engine, name, width, dtype):
    first, second = sides(("flat", "padded"), FIRST, SECOND)
    for reduction in ["matmul"] + ["logsumexp"] * (name != "growing"):
        assert_agree(*case(reduction, first, second if width == 3 else None, KERNELS[name], width, dtype))


@reductions
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_halves(engine, reduction, dtype):
    assert_agree(*case(reduction, *sides(("padded", "flat"), FIRST, SECOND), dtype=dtype))


@reductions
@pytest.mark.parametrize(
    ("first", "second"),
    [([0, 3], [0, 2]), ([3, 0], [2, 0]), ([0, 0], [2, 3]), ([2, 3], [0, 0]), ([0, 0], [0, 0]), ([0, 3], [3, 0])],
    ids=str,
)
def test_empty_sets(backend, reduction, first, second):
    assert_agree(*case(reduction, Side("padded", first), Side("padded", second)))
    assert_agree(*case(reduction, Side("padded", first), None))


@reductions
@pytest.mark.parametrize("layout", ["flat", "padded"])
def test_no_sets(backend, reduction, layout):
    side = Side(layout, [])
    x, factors = side.random(3), side.random(*[2] * (reduction == "matmul"))
    lengthscale, _ = parameters(3)
    result = call(reduction, side.given(x), side.given(x.clone()), factors, pk.RBF(lengthscale))
    assert result.shape == factors.shape
    assert not torch.autograd.grad(result.sum(), (lengthscale, x, factors))[0].any()


@reductions
@pytest.mark.parametrize("name", ["per feature", "sum"])
@pytest.mark.parametrize("width", [3, 40])
def test_a_set_of_nan_spoils_no_other(engine, reduction, name, width):
    first, second = sides(("flat", "padded"), [4, 3, 20, 5], [6, 18, 2, 3])
    for other in (second, None):
        ours, loop, inputs = case(reduction, first, other, KERNELS[name], width, torch.float32)
        first.split(inputs[0].detach())[1][:, 0] = math.nan
        if other:
            second.split(inputs[1].detach())[2][1, 1] = math.nan
        assert_agree(ours, loop, inputs)


@reductions
def test_inf_in_one_set_leaves_the_others(engine, reduction):
    first, second = sides(("flat", "flat"), [4, 3, 20], [6, 18, 2])
    ours, _, inputs = case(reduction, first, second, dtype=torch.float32)

    def others():
        kept = torch.cat(first.split(ours(*inputs))[::2])
        return kept, torch.autograd.grad(kept.sum(), inputs)

    expected = others()
    for side, tensor in zip((first, second), inputs, strict=False):
        side.split(tensor.detach())[1][1] = math.inf
    torch.testing.assert_close(others(), expected)


@reductions
@dtypes
def test_uneven_sets_over_many_tiles(isa, reduction, dtype):
    first, second = sides(("flat", "flat"), [1, 2, 290, 0, *[3] * 9, 1, 70], [140, 1, 150, 4, *[2] * 9, 270, 1])
    for other in (second, None):
        assert_agree(*case(reduction, first, other, rbf_of_products, 2, dtype), threads=(1, 2))


@reductions
def test_sets_that_span_several_chunks_of_a_formula(backend, reduction):
    assert_agree(*case(reduction, *sides(("flat", "flat"), [2, 70, 0, 40], [9, 50, 4, 20]), rbf_of_products, 130))


@reductions
@pytest.mark.parametrize("width", [24, 160])
def test_gradients_of_more_than_a_mebibyte(isa, reduction, width):
    lengths = [3, 600, 0, 1, *[40 if width == 160 else 130] * (6 if width == 160 else 39), 170]
    first, second = sides(("flat", "flat"), lengths, [2, 430, *lengths[:1:-1][:-1], 9 + 170])
    for other in (second, None):
        ours, loop, inputs = case(reduction, first, other, rbf_of_products, width)
        assert min(inputs[0].nbytes, inputs[1].nbytes) > 2**20
        assert_agree(ours, loop, inputs, threads=(1, 2, 5))


@dtypes
@pytest.mark.parametrize("width", [5, 48])
def test_the_bounds_hold_in_sets_that_are_far_apart(engine, width, dtype):
    pairs = [oracle.sample(kind, 21, 34, width, dtype) for kind in ("plain", "shifted", "clustered", "near duplicates")]
    first, second = sides(("flat", "flat"), [21] * 4, [34] * 4)
    x, y = (torch.cat(side).requires_grad_() for side in zip(*pairs, strict=True))
    v, lengthscale = torch.rand(len(y), dtype=dtype), typical_lengthscale(*pairs[0], 2)
    product = pk.kernel_matmul(first.given(x), second.given(y), v, pk.RBF(lengthscale))
    of_x, of_y = torch.autograd.grad(product.sum(), (x, y))
    for at, (pair, factors) in enumerate(zip(pairs, second.split(v), strict=True)):
        exact = Exact(FAMILIES["RBF"], *pair, lengthscale)
        bound = 32 * eps(dtype) * wide(factors).sum()
        oracle.assert_within(first.split(product)[at], oracle.matmul(exact.value, wide(factors)), bound)
        exact.assert_gradient(first.split(of_x)[at], exact.terms(wide(factors)), -2)
        exact.assert_gradient(second.split(of_y)[at], -exact.terms(wide(factors)), -3)


@settings(max_examples=15)
@given(
    st.lists(st.tuples(st.integers(0, 20), st.integers(0, 20)), max_size=5),
    st.sampled_from(LAYOUTS),
    st.sampled_from(["matmul", "logsumexp"]),
    st.sampled_from([1, 4, 33]),
    st.booleans(),
)
def test_any_sizes(engine, lengths, layouts, reduction, width, is_one_set):
    first, second = sides(layouts, *map(list, zip(*lengths, (2, 3), strict=True)))
    is_one_set &= first.layout in ("flat", "padded")
    assert_agree(*case(reduction, first, None if is_one_set else second, width=width))


def test_far_in_the_tails_and_with_a_bias_that_leaves_rows_out(engine):
    x1 = pk.Ragged(torch.tensor([[0.0], [0.0], [0.0]]), batch=[0, 1, 2])
    x2 = pk.Ragged(torch.tensor([[100.0], [math.nan], [1.0], [0.0]]), batch=[0, 1, 1, 2])
    logs = pk.kernel_logsumexp(x1, x2, pk.RBF(), bias=[0, -math.inf, 2, -math.inf])
    assert logs.tolist() == [-5000, 1.5, -math.inf]
    assert pk.kernel_logsumexp(x1, x2, pk.RBF())[::2].tolist() == [-5000, 0]


def test_vectors_and_factors_that_the_sets_share(backend):
    x, v, kernel = torch.randn(2, 3, 4, 2), torch.randn(4), pk.RBF()
    lengths = torch.tensor([[4, 0, 2], [1, 3, 4]])
    sets, is_real = pk.Ragged(x, lengths=lengths), torch.arange(4) < lengths[..., None]
    matrix = kernel(x) * is_real[..., None] * is_real[..., None, :]
    torch.testing.assert_close(pk.kernel_matmul(sets, None, v, kernel), matrix @ v)
    torch.testing.assert_close(pk.kernel_matmul(sets, None, v[:, None], kernel), matrix @ v[:, None])
    torch.testing.assert_close(pk.kernel_logsumexp(sets, None, kernel, bias=v), (matrix @ v.exp()).log())
    flat = pk.Ragged(x[0, 0].numpy(), batch=[0, 0, 0, 0])
    torch.testing.assert_close(pk.kernel_matmul(flat, None, v.tolist(), kernel, progress=True), matrix[0, 0] @ v)


@reductions
def test_errors(reduction):
    sets, name = pk.Ragged(torch.randn(5, 2), batch=[0, 0, 1, 1, 1]), "v" if reduction == "matmul" else "bias"
    for x2, factors, kernel, message in [
        (None, torch.ones(4), pk.RBF(), f"{name} has shape"),
        (None, torch.ones(2, 5, 1), pk.RBF(), f"{name} has shape"),
        (None, torch.tensor(1.0), pk.RBF(), f"{name} has shape"),
        (None, torch.ones(5), pk.RBF(torch.ones(2, 1, 1)), "batch dimensions"),
        (None, torch.ones(5), pk.RBF(torch.ones(3)), "lengthscale has 3"),
        (torch.ones(3, 5, 2), torch.ones(5), pk.RBF(), "numbers of sets"),
        (pk.Ragged(torch.ones(5, 2), batch=[0] * 5), torch.ones(5), pk.RBF(), "numbers of sets"),
        (torch.ones(5, 3), torch.ones(5), pk.RBF(), "same width"),
    ]:
        with pytest.raises(ValueError, match=message):
            call(reduction, sets, x2, factors, kernel)
    with pytest.raises(TypeError, match="only as points"):
        call(reduction, sets, None, sets, pk.RBF())


def of_lengths(reduction):
    def function(x1, x2, factors, lengthscale, scale, first, second):
        sets = pk.Ragged(x1, lengths=first), pk.Ragged(x2, lengths=second)
        return call(reduction, *sets, factors, scale * pk.RBF(lengthscale))

    return function


@reductions
@pytest.mark.parametrize("mode", MODES)
def test_modes(reduction, mode):
    first, second = sides(("padded", "padded"), [3, 0, 4, 2], [2, 3, 5, 0])
    _, loop, inputs = case(reduction, first, second)
    lengths = torch.tensor(first.lengths), torch.tensor(second.lengths)
    assert_mode(mode, lambda *tensors: of_lengths(reduction)(*tensors, *lengths), loop, inputs)


@reductions
@pytest.mark.parametrize("mode", MODES[1:])
def test_modes_on_flat_sets(reduction, mode):
    assert_mode(mode, *case(reduction, Side("flat", [3, 0, 4]), None))


@reductions
def test_an_exported_program_takes_other_lengths(reduction):
    _, loop, inputs = case(reduction, *sides(("padded", "padded"), [3, 0, 4], [2, 3, 0]))
    examples = (*[tensor.detach() for tensor in inputs], torch.tensor([1, 1, 1]), torch.tensor([4, 4, 4]))
    program = torch.export.export(Module(of_lengths(reduction)), examples).module()
    assert_agree(lambda *tensors: program(*tensors, torch.tensor([3, 0, 4]), torch.tensor([2, 3, 0])), loop, inputs)


@reductions
def test_meta(reduction):
    _, _, inputs = case(reduction, *sides(("padded", "padded"), [3, 0, 4], [2, 3, 0]))
    inputs = [tensor.to("meta") for tensor in inputs]
    result = of_lengths(reduction)(*inputs, *torch.empty(2, 3, dtype=torch.int64, device="meta"))
    assert result.is_meta and result.shape == (3, 5, *inputs[2].shape[2:])
    assert torch.autograd.grad(result.sum(), inputs)[0].shape == inputs[0].shape


def on_a_device(device):
    for reduction in ("matmul", "logsumexp"):
        for first, second in [sides(("flat", "padded"), FIRST, SECOND), sides(("flat", "flat"), [2, 3], [1, 3000])]:
            ours, loop, inputs = case(reduction, first, second, KERNELS["sum"], dtype=torch.float32)
            assert_agree(ours, loop, [tensor.float() for tensor in inputs], device)
    # Backward adds up equal terms for each row of x2.
    x1, x2 = torch.zeros(20_000, 1, device=device), torch.full((1, 1), 0.7, device=device, requires_grad=True)
    sets = Side("flat", [20_000]).given(x1), Side("flat", [1]).given(x2)
    (gradient,) = torch.autograd.grad(pk.kernel_logsumexp(*sets, pk.RBF()).sum(), x2)
    oracle.assert_relative(gradient.cpu(), -20_000 * wide(x2), 64)


def test_a_device_without_float64(monkeypatch):
    without_float64(on_a_device, monkeypatch)


@pytest.mark.parametrize("sets", [3, 4])
def test_a_number_for_each_padded_row(sets):
    x, v = pk.Ragged(torch.rand(sets, 3, 2), lengths=[3, 2, 1, 0][:sets]), torch.rand(sets, 3)
    assert torch.equal(
        pk.kernel_matmul(x, None, v, pk.RBF()), pk.kernel_matmul(x, None, v[..., None], pk.RBF())[..., 0]
    )


def test_each_set_may_weigh_one_plain_set_in_its_own_way():
    x, y, v = pk.Ragged(torch.rand(2, 3, 2), lengths=[3, 3]), torch.rand(5, 2), torch.rand(2, 5, 1)
    expected = pk.RBF()(x.points, y) @ v
    torch.testing.assert_close(pk.kernel_matmul(x, y, v, pk.RBF()), expected)
    torch.testing.assert_close(pk.kernel_logsumexp(x, y, pk.RBF(), bias=v[..., 0].log()).exp(), expected[..., 0])
