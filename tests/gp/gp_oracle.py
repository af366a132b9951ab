"""A covariance with a product, a period and a constant, and linear algebra on it in wide numbers."""

import numpy as np
import oracle
import torch

import pairkit as pk


def kernel_of(w):
    return w[0] * pk.RBF(w[1:3]).on([0, 1]) * pk.Periodic(1.5, period=w[3]).on(2) + pk.Laplacian(4.0) + 0.5


def dense_of(x, y, w):
    """The same for tensors, which it differentiates, or for arrays."""
    library = torch if torch.is_tensor(x) else np
    gaps = x[..., :, None, :] - y[..., None, :, :]
    smooth = ((gaps[..., :2] / w[1:3]) ** 2).sum(-1) / 2 + 2 * (library.sin(np.pi * gaps[..., 2] / w[3]) / 1.5) ** 2
    return w[0] * library.exp(-smooth) + library.exp(-abs(gaps).sum(-1) / 4) + 0.5


def parameters(dtype=torch.float64):
    return torch.tensor([2.0, 0.75, 1.25, 3.0], dtype=dtype)


def covariance(x, y, noise=0.0):
    matrix = dense_of(oracle.wide(x), oracle.wide(y), oracle.wide(parameters()))
    noise = oracle.wide(torch.as_tensor(noise, dtype=torch.float64))
    return matrix + noise * np.eye(*matrix.shape)


def solved(matrix, b):
    """Refined until the residual is as small as wide numbers allow."""
    solution = np.zeros_like(b)
    for _ in range(3):
        solution += np.linalg.solve(matrix.astype(float), (b - oracle.matmul(matrix, solution)).astype(float))
    return solution
