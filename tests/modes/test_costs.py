"""Which modes reach the native kernels, and how much memory they take."""

import pytest
import torch
from footprint import peak_mib
from operations import OPERATIONS, inputs
from torch import func
from torch.autograd import forward_ad

import pairkit as pk
from pairkit._backends import transparent

# Each with the native calls that it should come to, however many samples there are.
REVERSE_MODES = {
    "vmap": (lambda f, x: func.vmap(f)(x), ["forward"]),
    "nested vmap": (lambda f, x: func.vmap(func.vmap(f))(x[None]), ["forward"]),
    "grad": (lambda f, x: func.grad(f)(x[0]), ["forward", "backward"]),
    "per-sample grad": (lambda f, x: func.vmap(func.grad(f))(x), ["forward", "backward"]),
    "jacrev": (lambda f, x: func.jacrev(lambda z: f(z) * torch.ones(2))(x[0]), ["forward", "backward"]),
}


@pytest.mark.parametrize("mode", REVERSE_MODES)
@pytest.mark.parametrize("name", ["cdist p=2", "cdist p=1", "cosine", "pdist", "pairwise_distance", "Matern", "mmd2"])
def test_transforms_reach_the_native_kernels(native_calls, monkeypatch, name, mode):
    monkeypatch.delattr(transparent, "evaluate")
    (x, y, w), (transformed, expected) = inputs(), REVERSE_MODES[mode]
    transformed(lambda z: OPERATIONS[name].ours(z, y, w).sum(), torch.stack([x, 2 * x, 3 * x]))
    assert native_calls == expected


def test_tensors_without_tangents_stay_native_in_forward_mode(native_calls):
    x = torch.randn(5, 3, requires_grad=True)
    with forward_ad.dual_level():
        pk.cdist(x).sum().backward()
    assert native_calls == ["forward", "backward"]


def gradient_penalty(f, x):
    x = x[0].clone().requires_grad_()
    (gradient,) = torch.autograd.grad(f(x), x, create_graph=True)
    gradient.square().sum().backward()


def derivative(mode, metric, rows):
    transformed = gradient_penalty if mode == "double backward" else REVERSE_MODES[mode][0]
    x, y = torch.randn(2, rows, 256, dtype=torch.float64), torch.randn(rows, 256, dtype=torch.float64)

    def call(x, y):
        return transformed(lambda z: pk.cdist(z, y, metric=metric).square().sum(), x)

    call(x[:, :2], y[:2])
    return lambda: call(x, y)


@pytest.mark.parametrize("mode", REVERSE_MODES)
@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cosine"])
def test_transforms_hold_no_differences(metric, mode):
    # The result is 0.5 MiB a sample, and the differences would be 128 MiB.
    assert peak_mib(derivative, mode, metric, 256) < 32


def test_double_backward_holds_no_differences():
    # The differences would be 200 MiB, and autograd would keep several.
    assert peak_mib(derivative, "double backward", "euclidean", 320) < 128
