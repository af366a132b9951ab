"""The vector exp, expm1 and log1p over their whole range, through kernels that hand them their argument exactly."""

import math

import numpy as np
import pytest
import torch
from oracle import FLOATS, assert_relative, assert_within, eps, wide

import pairkit as pk

pytestmark = pytest.mark.parametrize("dtype", FLOATS, ids=str)


def arguments(dtype):
    """From 0 to the largest number, and densely up to where exp(-x) underflows."""
    info = torch.finfo(dtype)
    spread = torch.logspace(math.log10(info.tiny), math.log10(info.max) - 1e-3, 10_000, dtype=torch.float64)
    dense = -1.1 * math.log(info.tiny) * torch.rand(20_000, dtype=torch.float64) ** 2
    # The range reduction changes step at the odd multiples.
    steps = torch.arange(2200, dtype=torch.float64) * math.log(2) / 2
    return torch.cat([spread, dense, steps, steps * (1 + eps(dtype)), steps * (1 - eps(dtype))]).to(dtype)[:, None]


def test_exp(isa, dtype):
    x = arguments(dtype)
    expected, size = np.exp(-wide(x)), np.minimum(wide(x), 1000)
    # Its argument is multiplied by log2(e), and rounds.
    bound = (2 + 0.75 * size) * eps(dtype) * expected + torch.finfo(dtype).tiny
    assert_within(pk.Laplacian()(x, x.new_zeros(1, 1)), expected, bound)


def test_expm1(isa, dtype):
    x = arguments(dtype)[..., None]
    assert_relative(pk.mmd2(x, x.new_zeros(1, 1), pk.Laplacian()), -2 * np.expm1(-wide(x[:, 0, 0])), 2)


def test_log1p(isa, dtype):
    x = arguments(dtype).sqrt()
    logs = pk.kernel_logsumexp(x, x.new_zeros(1, 1), pk.RationalQuadratic(alpha=0.5))
    assert_relative(logs, -0.5 * np.log1p(wide(x[:, 0]) ** 2), 3)


def test_infinity_and_nan(isa, dtype):
    x, origin = torch.tensor([[math.inf], [math.nan]], dtype=dtype), torch.zeros(1, 1, dtype=dtype)
    for kernel in (pk.Laplacian(), pk.Matern(), pk.Matern(nu=20.5), pk.RationalQuadratic()):
        np.testing.assert_equal(kernel(x, origin)[:, 0].numpy(), [0, math.nan])
        np.testing.assert_equal(pk.kernel_logsumexp(x, origin, kernel).numpy(), [-math.inf, math.nan])
