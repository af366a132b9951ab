"""Properties of every native operation over shapes, strides, dtypes and special values.

Nothing here starts a process or measures memory, and each input owns an allocation that ends with its last element.
So with the module built with `-fsanitize=address`, this file also finds reads and writes out of bounds.
"""

import math
from typing import NamedTuple

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import pairkit as pk


def _norm(p):
    return lambda x, y: pk.cdist(x, y, p)


def _knn(x, y):
    if y.shape[-2] == 0:
        return pk.cdist(x, y)
    return pk.knn(x, y, min(3, y.shape[-2])).distances


def _mmd2(x, y):
    return pk.mmd2(x, y, pk.Matern(2.0)) if x.shape[-2] and y.shape[-2] else pk.cdist(x, y)


CALLS = {
    **{f"cdist p={p}": _norm(p) for p in (0, 1, 2, 3, math.inf)},
    "sqeuclidean": lambda x, y: pk.cdist(x, y, metric="sqeuclidean"),
    "cosine": lambda x, y: pk.cdist(x, y, metric="cosine"),
    "with itself": lambda x, y: pk.cdist(x),
    "pdist": lambda x, y: pk.pdist(y),
    "pairwise_distance": lambda x, y: pk.pairwise_distance(x[..., None, :], y[..., None, :, :]),
    "cosine_similarity": lambda x, y: pk.cosine_similarity(x[..., None, :], y[..., None, :, :], -1),
    "knn": _knn,
    "kernel": lambda x, y: (pk.RBF(2.0) + pk.Laplacian(5.0))(x, y),
    "kernel_matmul": lambda x, y: pk.kernel_matmul(x, y, y[..., :3], pk.RBF(2.0)),
    "kernel_logsumexp": lambda x, y: pk.kernel_logsumexp(x, y, pk.RBF(2.0)),
    "mmd2": _mmd2,
}
FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
SIZES = st.sampled_from([3, 1, 2, 0, 5, 7, 15, 16, 17, 33, 65])
BATCHES = st.sampled_from([((), ()), ((2,), ()), ((3,), (3,)), ((2, 1), (3,)), ((1,), (2, 1)), ((0,), (1,))])


class Layout(NamedTuple):
    shape: tuple
    order: list  # of the dimensions in memory, innermost first
    gaps: list  # each dimension's step, in units of the ones inside it; 0 broadcasts
    offset: int

    def filled(self, dtype):
        strides, extent = [0] * len(self.shape), 1
        for dim in self.order:
            strides[dim] = extent * self.gaps[dim]
            extent += strides[dim] * max(self.shape[dim] - 1, 0)
        values = torch.randn(self.offset + extent)
        memory = values.to(dtype) if dtype.is_floating_point else (3 * values).abs().long().to(dtype)
        return memory.as_strided(self.shape, strides, self.offset)


@st.composite
def layouts(draw, shape):
    gaps = draw(st.lists(st.sampled_from([1, 1, 1, 2, 0]), min_size=len(shape), max_size=len(shape)))
    return Layout(shape, draw(st.permutations(range(len(shape))[::-1])), gaps, draw(st.integers(0, 3)))


@st.composite
def pairs_of_points(draw, dtypes):
    torch.manual_seed(draw(st.integers(0, 99)))
    # The last reaches the guarded expansion.
    usual = st.tuples(BATCHES, SIZES, SIZES, SIZES)
    batches, n, m, d = draw(usual) if draw(st.integers(0, 15)) < 15 else (((), ()), 129, 131, 97)
    shapes = (*batches[0], n, d), (*batches[1], m, d)
    return [draw(layouts(shape)).filled(draw(st.sampled_from(dtypes))) for shape in shapes]


def outputs(call, x, y, upstream=None):
    """The result, then any gradients."""
    x, y = (t.detach().requires_grad_(t.is_floating_point()) for t in (x, y))
    result = call(x, y)
    if not result.requires_grad:
        return [result]
    upstream = torch.ones(()).expand_as(result) if upstream is None else upstream
    wanted = [t for t in (x, y) if t.requires_grad]
    return [result, *torch.autograd.grad(result, wanted, upstream.to(result.dtype), materialize_grads=True)]


def assert_near(found, wanted, result):
    """Within the error of the type that `result` was computed in, plus the rounding of narrower results."""
    computed = 64 * torch.finfo(torch.promote_types(result.dtype, torch.float32)).eps
    rounded = 2 * max(torch.finfo(t.dtype).eps for t in (found, result))
    scale = 1 + wanted.detach().double().nan_to_num(0, 0, 0).abs().max().item() if wanted.numel() else 0
    assert_close(found.double(), wanted.double(), rtol=0, atol=max(computed, rounded) * scale, equal_nan=True)


def memory_of(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).clone()


@pytest.mark.parametrize("name", CALLS)
@settings(max_examples=15)
@given(points=pairs_of_points([*FLOATS, torch.int64, torch.uint8, torch.bool]), data=st.data())
def test_any_layout_and_dtype_equals_clean_input(isa, name, points, data):
    before = [memory_of(t) for t in points]
    shape = CALLS[name](*points).shape
    upstream = data.draw(layouts(shape)).filled(torch.bfloat16)  # exact in every dtype
    actual = outputs(CALLS[name], *points, upstream)
    assert all(torch.equal(memory_of(t), old) for t, old in zip(points, before, strict=True))

    with pk.backend("torch"):
        clean = [t.double().contiguous() if t.is_floating_point() else t.long().contiguous() for t in points]
        expected = outputs(CALLS[name], *clean, upstream.contiguous())
    if name in ("cdist p=inf", "knn"):
        # Which of two nearly tied terms gets the gradient depends on the dtype.
        actual, expected = actual[:1], expected[:1]
    for found, wanted in zip(actual, expected, strict=True):
        if name == "cosine_similarity" and found.dtype is torch.float16:
            wanted = wanted.half()  # a zero row's gradient is 1 / eps
        assert_near(found, wanted, actual[0])


@pytest.mark.parametrize("name", [name for name in CALLS if name not in ("mmd2", "pdist", "with itself")])
@settings(max_examples=8)
@given(points=pairs_of_points(FLOATS), data=st.data())
def test_a_special_value_stays_in_its_row(isa, name, points, data):
    x, y = points[0].contiguous().clone(), points[1]
    assume(x.numel())
    clean = outputs(CALLS[name], x, y)
    info = torch.finfo(x.dtype)
    special = data.draw(st.sampled_from([math.nan, math.inf, -math.inf, info.max, -info.max, info.tiny / 4, -0.0]))
    row = data.draw(st.integers(0, x.shape[-2] - 1))
    x[..., row, data.draw(st.integers(0, x.shape[-1] - 1))] = special
    spoiled = outputs(CALLS[name], x, y)

    others = torch.arange(x.shape[-2]) != row
    if name == "kernel_logsumexp":
        clean[0], spoiled[0] = clean[0][..., None], spoiled[0][..., None]
    for found, wanted in zip(spoiled[:2], clean[:2], strict=True):
        assert_near(found[..., others, :], wanted[..., others, :], clean[0])
    if not math.isfinite(special):
        with pk.backend("torch"):
            direct = CALLS[name](x, y)
        assert_near(spoiled[0].reshape(direct.shape), direct, direct)


@given(layout=st.tuples(SIZES, SIZES.filter(bool)).flatmap(layouts), dtype=st.sampled_from([*FLOATS, torch.int32]))
def test_any_weights_draw_like_clean_ones(isa, layout, dtype):
    weights = layout.filled(dtype)
    memory = weights.as_strided([weights.untyped_storage().nbytes() // dtype.itemsize], [1], 0)
    memory.abs_().add_(1)
    for count, replace in [(40, True), (weights.shape[1], False)]:
        draws = [
            pk.multinomial(w, count, replace, generator=torch.Generator().manual_seed(1))
            for w in (weights, weights.contiguous())
        ]
        assert torch.equal(*draws)
