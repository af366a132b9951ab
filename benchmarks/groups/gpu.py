"""The targets for an H100, with torch at its default precision. The sampling group has those of `choice`.

There are no workloads without CUDA.
"""

import dataclasses
from functools import partial

import torch

import pairkit as pk
from benchmarks.groups import distances, kernels
from benchmarks.peers import compiled_forms
from benchmarks.reference import EPS, direct, relative_error, scaled_error, some_rows, with_gradients
from benchmarks.workloads import Contest, Speed


def matmul(n, m, d):
    x, y, v, gamma = torch.randn(n, d), torch.randn(m, d), torch.randn(m, 1), 1 / d
    expected = torch.exp(-gamma * direct(some_rows(x), y) ** 2) @ v.double()
    return Contest(
        lambda: pk.kernel_matmul(x, y, v, pk.RBF(gamma=gamma)),
        {"dense torch": lambda: kernels.dense_rbf(x, y, gamma) @ v},
        lambda result: scaled_error(some_rows(result), expected),
        32 * EPS,
        compiled_forms(kernels.rbf_times, "direct matmul", lambda: (x, y), v, gamma),
        flops=2 * n * m * (d + 1),
    )


def mmd2_gradient(n, m, d):
    x, y, gamma = torch.randn(n, d, requires_grad=True), (torch.randn(m, d) + 0.5).requires_grad_(), 1 / d
    # The whole reference would not fit in float64. These are the terms that some rows take part in.
    rows = some_rows(x).detach().double().requires_grad_()
    within, across = (torch.exp(-gamma * direct(rows, side.detach()) ** 2).sum() for side in (x, y))
    (expected,) = torch.autograd.grad(2 * within / n**2 - 2 * across / (n * m), rows)
    forms = compiled_forms(kernels.mmd2_formula, "matmul", lambda: (x, y), gamma)
    return Contest(
        with_gradients(lambda: pk.mmd2(x, y, pk.RBF(gamma=gamma)), (x, y)),
        {"three means": with_gradients(lambda: kernels.dense_mmd2(x, y, gamma), (x, y))},
        lambda gradients: scaled_error(some_rows(gradients[0]), expected),
        64 * EPS,
        {name: with_gradients(call, (x, y)) for name, call in forms.items()},
        flops=3 * (n + m) ** 2 * d,
    )


def knn(n, m, d, k=10):
    x, y = torch.randn(n, d), torch.randn(m, d)
    exact = torch.cat([direct(some_rows(x), block) for block in y.split(2**14)], -1)
    least = exact.topk(k, largest=False).values
    return Contest(
        lambda: pk.knn(x, y, k).indices,
        {"cdist + topk": lambda: torch.cat([torch.cdist(rows, y).topk(k, largest=False)[1] for rows in x.split(1024)])},
        lambda indices: relative_error(exact.gather(-1, some_rows(indices)), least),
        64 * EPS,
        flops=2 * n * m * d,
    )


def on_cuda(prepare, *sizes):
    with torch.device("cuda"):
        return dataclasses.replace(prepare(*sizes), device="cuda")


N = 16_384
TARGETS = [
    *[
        (f"cdist {n:,} × {m:,}, d = {d}", target, distances.cdist, n, m, d)
        for n, m, widths in [(N, N, (3, 16, 128, 1024)), (15_999, 16_811, (3, 17, 131, 1001))]
        for d, target in zip(widths, (3, 2.5, 1.3, 1.1), strict=True)
    ],
    ("cdist +grad 16,384², d = 16", 3, distances.cdist_gradient, N, N, 16),
    ("cdist 16,384², d = 128, p = 1", 10, distances.cdist, N, N, 128, 1),
    ("pdist 16,384, d = 128", 10, distances.pdist, N, 128),
    ("Matérn 5/2 ARD +grad 16,384², d = 10", 8, kernels.matern, N, N, 10, True),
    ("mmd2 +grad 32,768 + 32,768, d = 16", 10, mmd2_gradient, 2 * N, 2 * N, 16),
    ("RBF kernel_matmul 32,768², d = 16", 10, matmul, 2 * N, 2 * N, 16),
    ("knn 16,384 × 1,000,000, d = 128, k = 10", 3, knn, N, 10**6, 128),
]
BEST_TARGETS = {kernels.matern: 2, mmd2_gradient: 3, matmul: 3}
WORKLOADS = [
    Speed(name, target, partial(on_cuda, *call), BEST_TARGETS.get(call[0]))
    for name, target, *call in TARGETS
    if torch.cuda.is_available()
]
