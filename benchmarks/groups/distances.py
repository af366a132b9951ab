from functools import partial

import torch
import torch.nn.functional as F

import pairkit as pk
from benchmarks.harness import MIB, Contest, Memory, Speed
from benchmarks.reference import EPS, direct, relative_error, scaled_error, some_rows, with_gradients

INF = float("inf")


def cdist(n, m, d, p=2.0, batch=(), dtype=torch.float32, clusters=0):
    x, y = torch.randn(*batch, n, d, dtype=dtype), torch.randn(*batch, m, d, dtype=dtype)
    mode = "use_mm_for_euclid_dist_if_necessary"
    if clusters:
        centres, mode = 10 * torch.randn(clusters, d), "donot_use_mm_for_euclid_dist"
        x, y = (0.01 * points + centres[torch.randint(clusters, points.shape[:1])] for points in (x, y))
    first = (0,) * len(batch)
    expected = direct(some_rows(x[first]), y[first], p)
    pairs = x.numel() // d * m
    return Contest(
        lambda: pk.cdist(x, y, p),
        {"torch.cdist" + " exact" * bool(clusters): lambda: torch.cdist(x, y, p, mode)},
        lambda result: relative_error(some_rows(result[first]), expected),
        32 * torch.finfo(dtype).eps,
        flops=2 * pairs * d * x.itemsize / 4,
        bytes=x.nbytes + y.nbytes + pairs * x.itemsize,
    )


def cdist_gradient(n, m, d, p=2.0):
    x, y, upstream = (
        torch.randn(n, d, requires_grad=True),
        torch.randn(m, d, requires_grad=True),
        torch.randn(n, m),
    )
    rows = some_rows(x).detach().double().requires_grad_()
    (expected,) = torch.autograd.grad(direct(rows, y.detach(), p), rows, some_rows(upstream).double())
    return Contest(
        with_gradients(lambda: pk.cdist(x, y, p), (x, y), upstream),
        {"torch.cdist": with_gradients(lambda: torch.cdist(x, y, p), (x, y), upstream)},
        lambda gradients: scaled_error(some_rows(gradients[0]), expected),
        64 * EPS,
        flops=6 * n * m * d,
        bytes=2 * upstream.nbytes,
    )


def against_gpytorch(n, d, metric):
    from gpytorch.kernels.kernel import dist, sq_dist

    x, y = torch.randn(n, d, requires_grad=True), torch.randn(n, d, requires_grad=True)
    peer, exponent = (dist, 1) if metric == "euclidean" else (sq_dist, 2)
    expected = direct(some_rows(x), y) ** exponent
    return Contest(
        lambda: pk.cdist(x, y, metric=metric),
        {f"GPyTorch {peer.__name__}": lambda: peer(x, y)},
        lambda result: relative_error(some_rows(result), expected),
        32 * exponent * EPS,
        flops=2 * n * n * d,
        bytes=4 * n * n,
    )


def pdist(n, d, batch=0):
    x = torch.randn(batch, n, d) if batch else torch.randn(n, d)
    i, j = torch.triu_indices(n, n, 1)
    peers = {"torch.pdist": lambda: torch.pdist(x)}
    if batch:
        peers = {
            "torch.pdist loop": lambda: torch.stack([torch.pdist(points) for points in x]),
            "torch.cdist + gather": lambda: torch.cdist(x, x)[:, i, j],
        }
    expected = direct(x[..., :1, :], x[..., 1:, :]).squeeze(-2)
    pairs = max(batch, 1) * len(i)
    return Contest(
        lambda: pk.pdist(x),
        peers,
        lambda result: relative_error(result[..., : n - 1], expected),
        32 * EPS,
        flops=2 * pairs * d,
        bytes=x.nbytes + 4 * pairs,
    )


def rowwise(name, n, d):
    x, y = torch.randn(2, n, d)
    ours, peer = getattr(pk, name), getattr(F, name)
    expected = peer(x.double(), y.double())
    return Contest(
        lambda: ours(x, y),
        {f"F.{name}": lambda: peer(x, y)},
        lambda result: scaled_error(result, expected),
        32 * EPS,
        bytes=x.nbytes + y.nbytes,
    )


def forward_memory(function, *shapes, dtype=torch.float32):
    inputs = [torch.randn(shape, dtype=dtype) for shape in shapes]
    return lambda: function(*inputs)


def backward_memory(n, d):
    x, y = torch.randn(n, d, requires_grad=True), torch.randn(n, d, requires_grad=True)
    return partial(pk.cdist(x, y).backward, torch.randn(n, n))


def on_torch_backend(x, y):
    with pk.backend("torch"):
        return pk.cdist(x, y)


def result_limit(elements, itemsize=4):
    return 1.1 * elements * itemsize / MIB + 32


WORKLOADS = [
    *(
        Speed(f"cdist 2048², d = {d}", target, partial(cdist, 2048, 2048, d))
        for d, target in [(3, 3.5), (16, 2.3), (128, 1.2), (1024, 1.1)]
    ),
    *(
        Speed(f"cdist 1999 × 2101, d = {d}", target, partial(cdist, 1999, 2101, d))
        for d, target in [(3, 3.5), (17, 2.3), (131, 1.2), (1001, 1.1)]
    ),
    Speed("cdist 2048², d = 128, 8 tight clusters", 15, partial(cdist, 2048, 2048, 128, clusters=8)),
    *(
        Speed(f"{metric} 2048², d = 10, requiring grad", 3, partial(against_gpytorch, 2048, 10, metric))
        for metric in ("euclidean", "sqeuclidean")
    ),
    Speed("cdist 8192², d = 16", 4, partial(cdist, 8192, 8192, 16)),
    Speed("cdist float64, 16 of 3000 × 500, d = 10", 3, partial(cdist, 3000, 500, 10, 2.0, (16,), torch.float64)),
    Speed("cdist float64, 1600 of 30 × 5, d = 1000", 5, partial(cdist, 30, 5, 1000, 2.0, (1600,), torch.float64)),
    Speed("cdist +grad 2048², d = 16", 4, partial(cdist_gradient, 2048, 2048, 16)),
    Speed("cdist +grad 2048², d = 128", 1.3, partial(cdist_gradient, 2048, 2048, 128)),
    Speed("cdist +grad 1999 × 2101, d = 131", 1.3, partial(cdist_gradient, 1999, 2101, 131)),
    Speed("cdist +grad 2048², d = 1024", None, partial(cdist_gradient, 2048, 2048, 1024)),
    *(Speed(f"cdist 1024², d = 128, p = {p}", 10, partial(cdist, 1024, 1024, 128, p)) for p in (1, INF, 1.5)),
    Speed("cdist 1024², d = 128, p = 1.7", None, partial(cdist, 1024, 1024, 128, 1.7)),
    Speed("cdist +grad 1024², d = 128, p = 1", 6, partial(cdist_gradient, 1024, 1024, 128, 1)),
    Speed("pdist 2048, d = 128", 3, partial(pdist, 2048, 128)),
    Speed("pdist, 256 of 64, d = 32", 4, partial(pdist, 64, 32, 256)),
    Speed("one cdist call 32², d = 16", 2.5, partial(cdist, 32, 32, 16)),
    Speed("one cdist call +grad 32², d = 16", 1.8, partial(cdist_gradient, 32, 32, 16)),
    Speed("pairwise_distance 100,000 × 128", 3, partial(rowwise, "pairwise_distance", 100_000, 128)),
    Speed("cosine_similarity 100,000 × 128", 5, partial(rowwise, "cosine_similarity", 100_000, 128)),
    Memory(
        "cdist 8192², d = 128",
        result_limit(8192**2),
        partial(forward_memory, pk.cdist, (8192, 128), (8192, 128)),
    ),
    Memory(
        "cdist 8192², d = 128, bfloat16",
        result_limit(8192**2, 2),
        partial(forward_memory, pk.cdist, (8192, 128), (8192, 128), dtype=torch.bfloat16),
    ),
    Memory(
        "cdist 2048², d = 128, torch back end",
        result_limit(2048**2),
        partial(forward_memory, on_torch_backend, (2048, 128), (2048, 128)),
    ),
    Memory("pdist 8192, d = 128", result_limit(8192 * 8191 // 2), partial(forward_memory, pk.pdist, (8192, 128))),
    Memory("squareform 8192", result_limit(8192**2), partial(forward_memory, pk.squareform, (8192 * 8191 // 2,))),
    Memory(
        "cdist of (200, 1, 128) and (2000, 128)",
        result_limit(200 * 2000),
        partial(forward_memory, pk.cdist, (200, 1, 128), (2000, 128)),
    ),
    Memory(
        "cosine_similarity of (512, 1, 256) and (1, 512, 256)",
        result_limit(512**2),
        partial(forward_memory, partial(pk.cosine_similarity, dim=-1), (512, 1, 256), (1, 512, 256)),
    ),
    # The gradients, and twice their size again for each of two threads.
    Memory("cdist backward 8192², d = 128", 5 * 2 * 8192 * 128 * 4 / MIB, partial(backward_memory, 8192, 128)),
]
