"""Reference values in `Wide`, a NumPy type with more digits and more range than float64, and test data.

`Wide` is long double where that is wide enough. On Apple silicon and Windows it is not, and `Wide` is the slower quad
precision of numpy-quaddtype. PAIRKIT_TEST_ORACLE=quad chooses that anywhere. Its version 1.0.0 has these pitfalls:

- `@` and `np.einsum` give wrong values, with no error. Use `matmul` below.
- `Wide(scalar)` rounds a scalar that is wide already to float64, and so do `mean` and `median` of a whole array.
- A sum of nothing needs `initial=0`, and a comparison of scalars may give Python's bool, which has no `all`.
"""

import os

import numpy as np
import torch

if np.finfo(np.longdouble).maxexp > 1024 and os.environ.get("PAIRKIT_TEST_ORACLE") != "quad":
    Wide = np.longdouble
else:
    from numpy_quaddtype import QuadPrecision as Wide

INF = float("inf")
FLOATS = [torch.float32, torch.float64]


def wide(tensor):
    return tensor.detach().cpu().double().numpy().astype(Wide)


def eps(dtype):
    return torch.finfo(dtype).eps


def matmul(a, b):
    """`a @ b`, where `b` is a vector or a matrix."""
    if Wide is np.longdouble:
        return a @ b
    return (a * b).sum(-1, initial=0) if b.ndim == 1 else np.stack([matmul(a, column) for column in b.T], -1)


def differences(x, y):
    return wide(x)[..., :, None, :] - wide(y)[..., None, :, :]


def norm(vectors, p=2):
    size = np.abs(vectors)
    if p == 0:
        return (size != 0).sum(-1).astype(Wide)
    if p == 1:
        return size.sum(-1, initial=0)
    if p == 2:
        return np.sqrt((size * size).sum(-1, initial=0))
    largest = size.max(-1, initial=0)
    if p == INF:
        return largest
    unit = np.where(largest > 0, largest, 1)
    return unit * ((size / unit[..., None]) ** p).sum(-1, initial=0) ** (1 / Wide(p))


def norm_gradient(vectors, p=2):
    """The derivative of `norm` in each vector: 0 where there is none, and shared between ties."""
    size, length = np.abs(vectors), norm(vectors, p)[..., None]
    if p == 0:
        return np.zeros_like(size)
    if p == INF:
        ties = size == length
        return np.sign(vectors) * ties / ties.sum(-1, keepdims=True)
    ratio = np.where(size > 0, size, 1) / np.where(size > 0, length, 1)
    return np.sign(vectors) * ratio ** (Wide(p) - 1)


def distances(x, y, p=2):
    return norm(differences(x, y), p)


def unit_rows(x):
    return wide(x) / norm(wide(x))[..., None]


def cosines(x, y):
    return (unit_rows(x)[..., :, None, :] * unit_rows(y)[..., None, :, :]).sum(-1)


def assert_within(actual, expected, bound):
    assert actual.shape == np.shape(expected)
    error = np.abs(wide(actual) - expected)
    assert np.all(error <= bound), f"error is {np.max(error / (bound + Wide('1e-4000'))):.3g} of the bound"


def assert_relative(actual, expected, epsilons=32):
    """The promise covers true values that are 0 or normal numbers of the result's dtype.

    A larger one may become an infinity of its sign, and a smaller one may be off by the least normal number. NaN is
    right only where it is expected.
    """
    assert actual.shape == expected.shape
    info, found, size = torch.finfo(actual.dtype), wide(actual), np.abs(expected)
    overflowed = (size > info.max) & (found == np.copysign(INF, expected))
    rest = np.asarray(~(overflowed | (np.isnan(expected) & np.isnan(found))))
    assert np.isfinite(expected[rest]).all(), f"{found[rest & ~np.isfinite(expected)]} should be inf or NaN"
    bound = np.where((size > 0) & (size < info.tiny), info.tiny, epsilons * info.eps * size)
    assert_within(actual[torch.from_numpy(rest)], expected[rest], bound[rest])


def assert_row_gradient(actual, terms, axis, counts=1):
    """`terms` is (..., n, m, d); the gradient is its sum over `axis`."""
    error = norm(wide(actual) - terms.sum(axis))
    bound = 64 * eps(actual.dtype) * (norm(terms) * counts).sum(axis + 1) + 4 * torch.finfo(actual.dtype).tiny
    assert np.all(error <= bound), f"error is {np.max(error / bound):.3g} of the bound"


def _one_large_feature(rows, d, dtype):
    # Each small square is just under half a unit in the last place of the large one, so every addition rounds down.
    signs = torch.randint(2, (rows, 1)) - 0.5
    points = signs * torch.full((rows, d), 0.99 * (eps(dtype) / 2) ** 0.5, dtype=torch.float64)
    points[:, :1] = signs
    return points


def _randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def _pick(centres, rows):
    return centres[torch.randint(len(centres), (rows,))]


def _extreme(dtype):
    return torch.finfo(dtype).max ** 0.8


DATA = {
    "plain": lambda rows, d, dtype: _randn(rows, d),
    "shifted": lambda rows, d, dtype: _randn(rows, d) + 1e4,
    "clustered": lambda rows, d, dtype: _pick(100 * _randn(8, d), rows) + 0.01 * _randn(rows, d),
    "loose clusters": lambda rows, d, dtype: _pick(1.4 * _randn(40, d), rows) + _randn(rows, d),
    "near duplicates": lambda rows, d, dtype: (
        _pick(_randn(rows // 2 + 1, d), rows) * (1 + 4 * eps(dtype) * _randn(rows, d) * torch.randint(2, (rows, 1)))
    ),
    "constant rows": lambda rows, d, dtype: _randn(rows, 1).repeat(1, d),
    "binary": lambda rows, d, dtype: 0.1 * torch.randint(2, (rows, d)).double(),
    "one large feature": _one_large_feature,
    "uneven features": lambda rows, d, dtype: _randn(rows, d) * torch.logspace(-6, 6, d),
    "huge": lambda rows, d, dtype: _randn(rows, d) * _extreme(dtype),
    "tiny": lambda rows, d, dtype: _randn(rows, d) / _extreme(dtype),
    "uneven rows": lambda rows, d, dtype: _randn(rows, d) * _extreme(dtype) ** torch.randint(-1, 2, (rows, 1)).double(),
}
# Those whose points are close together for their size.
CROWDED = ["shifted", "clustered", "loose clusters", "near duplicates"]


def sample(kind, n, m, d, dtype):
    """Two sets of points from one population."""
    points = DATA[kind](n + m, d, dtype).to(dtype)
    return points[:n].clone(), points[n:].clone()
