"""Inputs that could cost far more than they should, each beside an easy twin."""

import functools
import operator
from functools import partial

import torch

import pairkit as pk
from benchmarks import data
from benchmarks.reference import with_gradients
from benchmarks.workloads import Interrupt, Memory, MemoryRatio, TimeRatio, result_limit


def tiny_feature(scale):
    x = torch.randn(256, 384, generator=torch.Generator().manual_seed(0))
    x[:, 100] *= scale
    return partial(pk.cdist, x)


def embeddings(least):
    x = data.embeddings()[:256]
    return partial(pk.cdist, x.where(x.abs() >= least, 0))


def padded(fill, n=2048, d=128):
    """The last quarter of the rows is padding, and the upstream gradient masks its pairs."""
    generator = torch.Generator().manual_seed(0)
    x, upstream, kept = torch.randn(n, d, generator=generator), torch.randn(n, n, generator=generator), 3 * n // 4
    x[kept:] *= fill
    upstream[kept:] = upstream[:, kept:] = 0
    return with_gradients(lambda: pk.cdist(x), (x.requires_grad_(),), upstream)


def square_by_pdist(x):
    return pk.squareform(pk.pdist(x))


def square_backward(function, n=5000, d=16):
    x = torch.randn(n, d, requires_grad=True)
    return partial(torch.autograd.grad, function(x), x, torch.randn(n, n), retain_graph=True)


def square_step(function, n=5000, d=16):
    x = torch.randn(n, d, requires_grad=True)
    return with_gradients(lambda: function(x), (x,), torch.randn(n, n))


def weighted_choice(decades, n=10**6, k=1000):
    weights = torch.logspace(-decades, decades, n, dtype=torch.float64)
    return partial(pk.choice, n, k, False, weights)


def kernel_sum(lengthscales, kind=pk.RBF):
    return functools.reduce(operator.add, map(kind, lengthscales))


def own_lengthscales(terms, n, d=8):
    return partial(kernel_sum(1 + torch.rand(terms, d)), *torch.randn(2, n, d))


def int64_points(n, d):
    return partial(pk.cdist, torch.randint(1000, (n, d)), torch.randint(1000, (1, d)))


def scaled_kernel(scale, n=2048, d=10):
    return partial(pk.RBF(scale * d**0.5), *(scale * torch.randn(2, n, d)))


def long_knn():
    return partial(pk.knn, torch.randn(256, 16), torch.randn(250_000, 16), 200_000)


def long_matmul():
    x, v = torch.randn(8192, 16), torch.ones(8192, 20_000)
    return partial(pk.kernel_matmul, x, None, v, pk.RBF(4.0))


def long_kernel():
    return partial(pk.mmd2, *torch.randn(2, 20_000, 16), kernel_sum(torch.linspace(1, 9, 3000).tolist(), pk.Matern))


SQUAREFORM = "squareform(pdist(x))"
WORKLOADS = [
    TimeRatio(
        "cdist(x), 256 rows, d = 384, one feature of 1e-32",
        "that feature at 0",
        1.1,
        partial(tiny_feature, 1e-32),
        partial(tiny_feature, 0),
    ),
    TimeRatio(
        "cdist(x), 256 MiniLM embeddings",
        "their tiny features at 0",
        1.1,
        partial(embeddings, 0),
        partial(embeddings, 1e-20),
    ),
    # The limit is that of `knn` on padding.
    TimeRatio(
        "cdist(x) +grad, 2048 rows, d = 128, a quarter NaN and masked",
        "finite rows",
        3,
        partial(padded, torch.nan),
        partial(padded, 1),
    ),
    *(
        TimeRatio(
            f"backward of {SQUAREFORM}, 5000 rows, d = {d}",
            "cdist(x)",
            3,
            partial(square_backward, square_by_pdist, d=d),
            partial(square_backward, pk.cdist, d=d),
        )
        for d in (3, 16)
    ),
    TimeRatio(
        "choice 1,000 of 1,000,000 without replacement, weights rising geometrically",
        "even weights",
        4,
        partial(weighted_choice, 300),
        partial(weighted_choice, 0),
    ),
    # Linear time, with a fifth more for noise and caches.
    TimeRatio(
        "a kernel of 3,000 terms, 32²",
        "300 terms",
        12,
        partial(own_lengthscales, 3000, 32),
        partial(own_lengthscales, 300, 32),
    ),
    TimeRatio(
        "RBF 2048², d = 10, a lengthscale that needs float64",
        "an ordinary one",
        None,
        partial(scaled_kernel, 2.0**40),
        partial(scaled_kernel, 1),
    ),
    # With forward, as the backward of `cdist` alone holds next to nothing.
    MemoryRatio(
        f"{SQUAREFORM} +grad, 5000 rows, d = 16",
        "cdist(x)",
        2,
        partial(square_step, square_by_pdist),
        partial(square_step, pk.cdist),
    ),
    Memory(
        "30 kernels with their own lengthscales, 4096²: two matrices",
        result_limit(2 * 4096**2),
        partial(own_lengthscales, 30, 4096),
    ),
    Memory(
        "cdist of int64 points, 250,000 × 1, d = 128: one copy",
        result_limit(250_000 * 128, 8),
        partial(int64_points, 250_000, 128),
    ),
    Interrupt("knn, k = 200,000", 0.3, long_knn),
    Interrupt("kernel_matmul of one set with 20,000 columns", 0.3, long_matmul),
    Interrupt("mmd2 with a kernel of 3,000 terms", 0.3, long_kernel),
]
