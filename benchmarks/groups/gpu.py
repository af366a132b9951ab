"""The targets for an H100, with torch at its default precision.

There are no workloads without CUDA.
"""

import dataclasses
from functools import partial

import torch

import pairkit as pk
from benchmarks import data
from benchmarks.groups import distances, kernels, sampling
from benchmarks.peers import compiled_forms
from benchmarks.reference import EPS, direct, relative_error, scaled_error, some_rows, with_gradients
from benchmarks.workloads import Contest, Speed


def normal(n, d):
    return torch.randn(n, d)


def patches(n, d):
    return data.patches(n, round((d / 3) ** 0.5)).cuda()


def embeddings(n, d):
    return data.embeddings()[:n, :d].cuda()


def clusters(n, d):
    return 10 * torch.randn(8, d)[torch.randint(8, (n,))] + 0.01 * torch.randn(n, d)


def two_sets(load, n, m, d):
    return [points.clone() for points in load(n + m, d).split([n, m])]


def cdist(n, m, d, load=normal):
    x, y = two_sets(load, n, m, d)
    expected = direct(some_rows(x), y)
    return Contest(
        lambda: pk.cdist(x, y),
        {"torch.cdist": lambda: torch.cdist(x, y)},
        lambda result: relative_error(some_rows(result), expected),
        32 * EPS,
        distances.skilled_cdist(x, y, 2) if load is normal and n == m >= N else {},
        peer_tolerance=1e-2 if load is normal else torch.inf,
    )


def cdist_gradient(n, m, d, load=normal):
    x, y = (points.requires_grad_() for points in two_sets(load, n, m, d))
    upstream, rows = torch.randn(n, m), some_rows(x).detach().double().requires_grad_()
    (expected,) = torch.autograd.grad(direct(rows, y.detach()), rows, some_rows(upstream).double())
    return Contest(
        with_gradients(lambda: pk.cdist(x, y), (x, y), upstream),
        {"torch.cdist": with_gradients(lambda: torch.cdist(x, y), (x, y), upstream)},
        lambda gradients: scaled_error(some_rows(gradients[0]), expected),
        64 * EPS,
        {"matmul, gradient by hand": lambda: distances.closed_form_gradient(x, y, upstream)} if load is normal else {},
        peer_tolerance=1e-2 if load is normal else torch.inf,
    )


def pdist(n, d):
    x = torch.randn(n, d)
    above = torch.ones(n, n, dtype=torch.bool).triu(1).flatten().nonzero()[:, 0]
    expected = direct(x[:1], x[1:])[0]
    return Contest(
        lambda: pk.pdist(x),
        {"torch.pdist": lambda: torch.pdist(x)},
        lambda result: relative_error(result[: n - 1], expected),
        32 * EPS,
        {
            "Gram matrix + gather": lambda: (
                (x @ x.T).mul_(-2).add_(s := x.square().sum(1)).add_(s[:, None]).take(above).sqrt_()
            )
        },
    )


def matmul(n, m, d, columns=1):
    x, y, v, gamma = torch.randn(n, d), torch.randn(m, d), torch.randn(m, columns), 1 / d
    expected = torch.exp(-gamma * direct(some_rows(x), y) ** 2) @ v.double()
    formula, forms = (
        (kernels.rbf_times, "unrolled matmul" if d <= 16 else "matmul") if columns == 1 else (rbf_product, "matmul")
    )
    return Contest(
        lambda: pk.kernel_matmul(x, y, v, pk.RBF(gamma=gamma)),
        {"dense torch": lambda: kernels.dense_rbf(x, y, gamma) @ v},
        lambda result: scaled_error(some_rows(result), expected),
        32 * EPS,
        compiled_forms(formula, forms, lambda: (x, y), v, gamma),
    )


def rbf_product(squared, x, y, v, gamma):
    return torch.exp(-gamma * squared(x, y)) @ v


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
    )


def by_scores(x, y, k):
    """‖y‖² - 2 x·y has the distances' order, and takes one product."""
    norms = y.square().sum(1)
    return torch.cat([torch.addmm(norms, rows, y.T, alpha=-2).topk(k, largest=False)[1] for rows in x.split(512)])


def knn(n, m, d, k, load=normal):
    x, y = two_sets(load, n, m, d)
    exact = torch.cat([direct(some_rows(x), block) for block in y.split(2**14)], -1)
    least = exact.topk(k, largest=False).values
    return Contest(
        lambda: pk.knn(x, y, k).indices,
        {"cdist + topk": lambda: torch.cat([torch.cdist(rows, y).topk(k, largest=False)[1] for rows in x.split(512)])},
        lambda indices: relative_error(exact.gather(-1, some_rows(indices)), least),
        64 * EPS,
        {"addmm + topk": lambda: by_scores(x, y, k)},
        peer_tolerance=1e-2 if load is normal and d > 3 else torch.inf,
    )


def on_cuda(prepare, *sizes):
    with torch.device("cuda"):
        return dataclasses.replace(prepare(*sizes), device="cuda")


def row(name, target, *call, best=None):
    return Speed(name, target, partial(on_cuda, *call), best, budget=0.2)


N, M = 16_384, 10**6
ROWS = [
    *[
        row(f"cdist {n:,} × {m:,}, d = {d}", target, cdist, n, m, d)
        for n, m, widths in [(N, N, (3, 16, 128, 1024)), (15_999, 16_811, (3, 17, 131, 1001))]
        for d, target in zip(widths, (3, 2.5, 1.3, 1), strict=True)
    ],
    *[row(f"cdist {n:,}², d = {d}", None, cdist, n, n, d) for n, d in [(N, 48), (2048, 128), (128, 16)]],
    *[
        row(f"cdist +grad 16,384², d = {d}", target, cdist_gradient, N, N, d)
        for d, target in [(16, 3), (48, None), (128, 1.2), (768, 1)]
    ],
    *[
        row(f"cdist{' +grad' * (call is cdist_gradient)} {n:,}², {name}, d = {d}", None, call, n, n, d, load)
        for name, load, n, d in [
            ("photo patches", patches, N, 768),
            ("tight clusters", clusters, N, 768),
            *[("MiniLM", embeddings, 2048, 384)] * data.CACHE.exists(),
        ]
        for call in (cdist, cdist_gradient)
    ],
    row("cdist 16,384², d = 128, p = 1", 10, distances.cdist, N, N, 128, 1),
    row("pdist 16,384, d = 128", 10, pdist, N, 128),
    row("Matérn 5/2 ARD +grad 16,384², d = 10", None, kernels.matern, N, N, 10, True, best=2),
    *[
        row(f"mmd2 +grad 16,384 + 16,384, d = {d}", None, mmd2_gradient, N, N, d, best=target)
        for d, target in [(16, 3), (512, None)]
    ],
    *[
        row(f"RBF kernel_matmul 32,768², d = {d}, c = {c}", None, matmul, 2 * N, 2 * N, d, c, best=target)
        for d, c, target in [(3, 1, 3), (16, 1, 3), (128, 1, 3), (16, 64, None)]
    ],
    *[
        row(f"knn 16,384 × 10⁶, d = {d}, k = {k}", target, knn, N, M, d, k)
        for d, target in [(3, None), (128, 5), (768, 3)]
        for k in (10, 100)
    ],
    row("knn 16,384 × 250,000 photo patches, d = 192, k = 10", None, knn, N, 250_000, 192, 10, patches),
    row("knn 1 × 10⁶, d = 128, k = 10", None, knn, 1, M, 128, 10),
    *[sampling.choice_speed(10**4, 10**7, *mode, 2, True, device="cuda") for mode in sampling.MODES[2:]],
    *[sampling.choice_speed(1000, 10**5, *mode, 1, True, device="cuda") for mode in sampling.MODES],
]
WORKLOADS = ROWS if torch.cuda.is_available() else []
