"""Sets of rows in each layout, and the comparison of a call on them with a float64 loop over the sets."""

import gc
import math
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import naive
import pytest
import torch
from processes import FRESH

import pairkit as pk


@pytest.fixture(autouse=True)
def cheaply(set_threads):
    """A loop's small steps only wait for other threads, and tracing sets off many collections."""
    set_threads(1)
    gc.freeze()
    yield
    gc.unfreeze()


@dataclass
class Side:
    """`layout` is "flat", "padded", "plain" for a batch of equal sets, or "shared" for one set that all meet."""

    layout: str
    lengths: list[int]

    def random(self, *columns, dtype=torch.float64, low=0.0, padding=math.nan):
        """A leaf with one entry a row, from `low` to `low + 1`."""
        if self.layout in ("flat", "shared"):
            rows = (sum(self.lengths) if self.layout == "flat" else self.lengths[0],)
        else:
            rows = (len(self.lengths), max(self.lengths, default=0) + (self.layout == "padded"))
        values = torch.full((*rows, *columns), padding, dtype=dtype)
        for part in self.split(values):
            part.copy_(low + torch.rand(part.shape, dtype=torch.float64))
        return values.requires_grad_()

    def split(self, values):
        if values is None or self.layout == "shared":
            return [values] * len(self.lengths)
        if self.layout == "flat":
            return list(values.split(self.lengths)) if self.lengths else []
        return [rows[:length] for rows, length in zip(values, self.lengths, strict=True)]

    def join(self, parts, padding):
        """The inverse of `split`."""
        if self.layout == "flat":
            return torch.cat(parts)
        room = max(self.lengths) + (self.layout == "padded")
        return torch.stack([torch.cat([p, p.new_full((room - len(p), *p.shape[1:]), padding)]) for p in parts])

    def given(self, points):
        lengths = torch.tensor(self.lengths, dtype=torch.int64)
        if self.layout == "flat":
            return pk.Ragged(points, batch=torch.repeat_interleave(lengths))
        return pk.Ragged(points, lengths=lengths) if self.layout == "padded" else points


LAYOUTS = [
    ("flat", "flat"),
    ("padded", "padded"),
    ("flat", "padded"),
    ("padded", "flat"),
    ("plain", "flat"),
    ("padded", "plain"),
    ("flat", "shared"),
    ("shared", "padded"),
]


def sides(layouts, first, second):
    """A side that is no `Ragged` has its last length throughout."""
    return [
        Side(layout, lengths if layout in ("flat", "padded") else lengths[-1:] * len(lengths))
        for layout, lengths in zip(layouts, (first, second), strict=True)
    ]


def parameters(width):
    """A lengthscale for each feature, at which distances are near 1, and a scale."""
    lengthscale = (0.3 + 0.2 * torch.rand(width, dtype=torch.float64)) * width**0.5
    return lengthscale.requires_grad_(), torch.tensor(1.5, dtype=torch.float64, requires_grad=True)


# From those two: pairkit's kernel, and its definition.
KERNELS = {
    "fixed": lambda lengthscale, scale: (pk.RBF(2.0), lambda x, y: naive.rbf(x, y, 2.0)),
    "scalar": lambda lengthscale, scale: (pk.Matern(scale), lambda x, y: naive.matern52(x, y, scale)),
    "per feature": lambda lengthscale, scale: (
        scale * pk.RBF(lengthscale),
        lambda x, y: scale * naive.rbf(x, y, lengthscale),
    ),
    "sum": lambda lengthscale, scale: (
        scale * pk.Matern(lengthscale) + pk.Laplacian(scale) + pk.RationalQuadratic(alpha=2.0),
        lambda x, y: (
            scale * naive.matern52(x, y, lengthscale) + naive.laplacian(x, y, scale) + naive.rational_quadratic(x, y, 2)
        ),
    ),
    "growing": lambda lengthscale, scale: (
        pk.Polynomial(2, coef0=scale) + pk.Energy(),
        lambda x, y: (x @ y.mT / x.shape[-1] + scale) ** 2 - naive.cdist(x, y),
    ),
}


def rbf_of_products(lengthscale, scale):
    """The same as "per feature", with a definition that is quick on large sets."""

    def definition(x, y):
        x, y = (x - 0.5) / lengthscale, (y - 0.5) / lengthscale
        return scale * (x @ y.mT - x.square().sum(-1, keepdim=True) / 2 - y.square().sum(-1) / 2).exp()

    return scale * pk.RBF(lengthscale), definition


def assert_near(actual, expected, dtype):
    """Within 64 eps of the largest entry, or of 1. Halves are computed in float32, and rounded once."""
    largest = max(1, expected.nan_to_num(0.0, 0.0, 0.0).abs().max().item()) if expected.numel() else 1
    is_half = dtype.itemsize == 2
    atol = 64 * torch.finfo(torch.float32 if is_half else dtype).eps * largest
    rtol = torch.finfo(dtype).eps if is_half else 0
    torch.testing.assert_close(actual.cpu().double(), expected, atol=atol, rtol=rtol, equal_nan=True)


def assert_agree(ours, loop, inputs, device="cpu", threads=(1,)):
    """In value, and in the gradients of the results that are finite. The first input has the dtype of the points."""
    dtype = inputs[0].dtype
    given, wide = ([t.detach().to(to).requires_grad_() for t in inputs] for to in (device, torch.float64))
    expected = loop(*wide) + sum(tensor.flatten()[:0].sum() for tensor in wide)
    upstream = (0.5 + torch.rand(expected.shape)).to(dtype) * expected.isfinite()
    wanted = torch.autograd.grad(expected, wide, upstream.double())

    def computed():
        result = ours(*given)
        return result.detach(), *torch.autograd.grad(result, given, upstream.to(device), materialize_grads=True)

    for count in threads:
        torch.set_num_threads(count)
        actual, *found = computed()
        if count > 1:
            torch.testing.assert_close(computed(), (actual, *found), atol=0, rtol=0, equal_nan=True)
        torch.set_num_threads(1)
        assert actual.dtype is dtype
        assert_near(actual, expected.detach(), dtype)
        for gradient, exact, tensor in zip(found, wanted, inputs, strict=True):
            assert exact.isfinite().all()
            assert_near(gradient, exact, dtype)
            assert not gradient.cpu()[~tensor.isfinite()].any()


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


def assert_mode(mode, ours, loop, inputs):
    """A derivative or a transform of a function of float64 tensors, of which the first holds points."""

    def loss(function):
        return lambda *tensors: function(*tensors).nan_to_num(0.0, 0.0, 0.0).sin().sum()

    if mode == "compile":
        torch.compiler.reset()
        assert_agree(torch.compile(ours, fullgraph=True, backend="aot_eager"), loop, inputs)
        return
    inputs = tuple(tensor.detach() for tensor in inputs)
    directions = tuple(torch.rand_like(tensor) for tensor in inputs)
    points = torch.stack([inputs[0], inputs[0].square()])

    def mapped(function):
        if function is loop:
            return lambda f: torch.stack([f(each, *inputs[1:]) for each in points])
        return lambda f: torch.func.vmap(lambda each: f(each, *inputs[1:]))(points)

    def transformed(function):
        if mode == "vmap":
            return mapped(function)(function), mapped(function)(torch.func.grad(loss(function)))
        if mode == "jvp":
            return torch.func.jvp(loss(function), inputs, directions)
        return torch.autograd.functional.vhp(loss(function), inputs, directions)

    actual, expected = transformed(ours), transformed(loop)
    torch.testing.assert_close(actual[0], expected[0], atol=1e-12, rtol=1e-10, equal_nan=True)
    torch.testing.assert_close(actual[1], expected[1], atol=1e-12, rtol=1e-10)


MODES = ["compile", "vmap", "jvp", "double backward"]


def without_float64(test, monkeypatch):
    """Runs test(device) in another process, as the stand-in device cannot be uninstalled."""
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "other_devices")
    import single_device

    with ProcessPoolExecutor(1, FRESH, single_device.install) as worker:
        worker.submit(single_device.run_test, test, {"device": single_device.DEVICE}).result()
