"""Each operation that takes a kernel, against a `Twin`'s values and gradients. Each check takes (twin, x, y)."""

import numpy as np
import torch
from algebra_oracle import assert_gradients
from kernel_oracle import mmd_weights
from oracle import assert_within, eps, matmul, wide

import pairkit as pk


def _leaves(*tensors):
    return [tensor.detach().requires_grad_() for tensor in tensors]


def _random(*shape, like):
    return torch.randn(shape, dtype=like.dtype).to(like.device)


def _check_entries(twin, result, x, y=None):
    exact, upstream = twin.exact(x, y), _random(*result.shape, like=x)
    assert_within(result, exact.value, 32 * eps(x.dtype) * exact.size)
    assert_gradients(twin, exact, (result * upstream).sum(), wide(upstream), x, y)


def check_matrix(twin, x, y):
    x, y = _leaves(x, y)
    _check_entries(twin, twin.kernel(x, y), x, y)


def check_one_set(twin, x, y):
    (x,) = _leaves(x)
    result = twin.kernel(x)
    assert torch.equal(result, result.mT)
    _check_entries(twin, result, x)


def check_packed(twin, x, y):
    (x,) = _leaves(x)
    exact, upstream = twin.exact(x), _random(len(x), len(x), like=x).triu()
    result = pk.PackedSymmetric.from_kernel(x, twin.kernel).to_dense()
    assert_within(result, exact.value, 32 * eps(x.dtype) * exact.size)
    assert_gradients(twin, exact, (result * upstream).sum(), wide(upstream), x)


def check_diag(twin, x, y):
    (x,) = _leaves(x)
    exact, result, upstream = twin.exact(x), twin.kernel.diag(x), _random(len(x), like=x)
    assert_within(result, exact.value.diagonal(), 32 * eps(x.dtype) * exact.size.diagonal())
    assert_gradients(twin, exact, (result * upstream).sum(), np.diag(wide(upstream)), x)


def check_matmul(twin, x, y):
    x, y = _leaves(x, y)
    exact, v, upstream = twin.exact(x, y), _random(len(y), like=x), _random(len(x), like=x)
    result = pk.kernel_matmul(x, y, v, twin.kernel)
    assert_within(result, matmul(exact.value, wide(v)), matmul(32 * eps(x.dtype) * exact.size, np.abs(wide(v))))
    assert_gradients(twin, exact, (result * upstream).sum(), np.outer(wide(upstream), wide(v)), x, y)


def check_logsumexp(twin, x, y):
    x, y = _leaves(x, y)
    exact, bias, upstream = twin.exact(x, y), _random(len(y), like=x), _random(len(x), like=x)
    expected = np.logaddexp.reduce(exact.log + wide(bias), -1)
    pulls = np.exp(wide(bias) - expected[:, None])
    # Each term's share of the sum, times how much its logarithm is rounded.
    rounding = (pulls * (exact.count + exact.value * (np.abs(exact.log) + np.abs(wide(bias))))).sum(-1)
    result = pk.kernel_logsumexp(x, y, twin.kernel, bias=bias)
    assert_within(result, expected, 32 * eps(x.dtype) * rounding)
    assert_gradients(twin, exact, (result * upstream).sum(), pulls * wide(upstream)[:, None], x, y, rounding[:, None])


def check_mmd2(twin, x, y):
    (pooled,), n = _leaves(torch.cat([x, y])), len(x)
    given = _random(n, like=x).abs() + 0.1
    exact, weights = twin.exact(pooled), mmd_weights(n, len(y), n > 1 and len(y) > 1, given)
    result = pk.mmd2(pooled[:n], pooled[n:], twin.kernel, unbiased=n > 1 and len(y) > 1, x_weights=given)
    assert_within(result, (weights * exact.centred).sum(), 32 * eps(x.dtype) * (np.abs(weights) * exact.size).sum())
    assert_gradients(twin, exact, result, weights, pooled)


LINEAR = [check_matrix, check_one_set, check_packed, check_diag, check_matmul, check_mmd2]
EVERY = [*LINEAR, check_logsumexp]
