from functools import partial

import torch
import torch.nn.functional as F

import pairkit as pk
from benchmarks import data
from benchmarks.peers import augmented, blocks, compiled, compiled_forms, squared_product
from benchmarks.reference import EPS, direct, relative_error, scaled_error, some_rows, with_gradients
from benchmarks.workloads import MIB, Contest, Memory, Speed, result_limit

INF = float("inf")
EXACT = "donot_use_mm_for_euclid_dist"


def euclidean(squared, x, y):
    return squared(x, y).sqrt()


def minkowski(x, y, p):
    gaps = (x.unsqueeze(-2) - y.unsqueeze(-3)).abs()
    if p == INF:
        return gaps.amax(-1)
    # A root, or a logarithm and an exponential, cost less than `pow`.
    terms = gaps if p == 1 else gaps * gaps.sqrt() if p == 1.5 else (p * gaps.log()).exp()
    return terms.sum(-1) ** (1 / p)


def skilled_cdist(x, y, p):
    if p != 2:
        return {"compiled": lambda: compiled(minkowski)(x, y, p)}
    few_pairs, d = x.shape[-2] * y.shape[-2] <= 1024, x.shape[-1]
    forms = "direct" if few_pairs else "unrolled" if d <= 4 else "unrolled matmul" if d <= 10 else "matmul"
    return compiled_forms(euclidean, forms, lambda: (x, y))


def cdist(n, m, d, p=2.0, batch=(), dtype=torch.float32):
    x, y = torch.randn(*batch, n, d, dtype=dtype), torch.randn(*batch, m, d, dtype=dtype)
    first = (0,) * len(batch)
    expected = direct(some_rows(x[first]), y[first], p)
    pairs = x.numel() // d * m
    return Contest(
        lambda: pk.cdist(x, y, p),
        {"torch.cdist": lambda: torch.cdist(x, y, p)},
        lambda result: relative_error(some_rows(result[first]), expected),
        32 * torch.finfo(dtype).eps,
        skilled_cdist(x, y, p),
        flops=2 * pairs * d * x.itemsize / 4,
        bytes=x.nbytes + y.nbytes + pairs * x.itemsize,
    )


def changing_shapes(most, d):
    """More shapes than the native entry keeps, so each call is planned anew."""
    pairs = [(torch.randn(n, d), torch.randn(m, d)) for n in range(1, most + 1) for m in range(1, most + 1)]
    return Contest(
        lambda: [pk.cdist(x, y) for x, y in pairs],
        {"torch.cdist": lambda: [torch.cdist(x, y) for x, y in pairs]},
        lambda results: relative_error(results[-1], direct(*pairs[-1])),
        32 * EPS,
    )


def clustered(n, d, clusters=8):
    """Those who notice the error of a matrix product here ask torch for its exact mode."""
    x, y, centres = torch.randn(n, d), torch.randn(n, d), 10 * torch.randn(clusters, d)
    x, y = (0.01 * points + centres[torch.randint(clusters, (n,))] for points in (x, y))
    expected = direct(some_rows(x), y)
    return Contest(
        lambda: pk.cdist(x, y),
        {"torch.cdist exact": lambda: torch.cdist(x, y, 2.0, EXACT)},
        lambda result: relative_error(some_rows(result), expected),
        32 * EPS,
        {"torch.cdist": lambda: torch.cdist(x, y), **skilled_cdist(x, y, 2)},
        peer_tolerance=2,
        flops=2 * n * n * d,
        bytes=x.nbytes + y.nbytes + 4 * n * n,
    )


def gram_distances(x):
    gram = x @ x.T
    norms = gram.diagonal().clone()
    return gram.mul_(-2).add_(norms).add_(norms[:, None]).clamp_(min=0).sqrt_()


def mirrored_distances(x, step=256):
    left, right = augmented(x, x)
    result = x.new_empty(len(x), len(x))
    for start in range(0, len(x), step):
        block = (left[start : start + step] @ right[start:].T).clamp_(min=0).sqrt_()
        result[start : start + step, start:] = block
        result[start + step :, start : start + step] = block[:, step:].T
    return result


def one_set(load, n):
    x = load()[:n].clone()
    expected = direct(some_rows(x), x)
    return Contest(
        lambda: pk.cdist(x),
        {"torch.cdist": lambda: torch.cdist(x, x)},
        # The diagonal is 0, so there is no relative error.
        lambda result: scaled_error(some_rows(result), expected),
        32 * EPS,
        {"Gram matrix in place": lambda: gram_distances(x), "blocked, one triangle": lambda: mirrored_distances(x)},
        flops=n * x.numel(),
        bytes=x.nbytes + 4 * n * n,
    )


@torch.no_grad()
def closed_form_gradient(x, y, upstream):
    weights = torch.div(upstream, distances := squared_product(x, y).clamp_(min=0).sqrt_(), out=distances)
    return (
        (weights.sum(1, keepdim=True) * x).addmm_(weights, y, alpha=-1),
        (weights.sum(0).unsqueeze(1) * y).addmm_(weights.T, x, alpha=-1),
    )


def signed_sum(x, y, upstream):
    weights = upstream.unsqueeze(-1)
    return torch.where(x.unsqueeze(1) > y, weights, -weights).sum(1)


def cityblock_gradient(x, y, upstream):
    compiled(minkowski)(x, y, 1)  # the other contenders make the distances too
    return compiled(signed_sum)(x, y, upstream), compiled(signed_sum)(y, x, upstream.T.contiguous())


def cdist_gradient(n, m, d, p=2.0):
    return two_set_gradient(torch.randn(n, d), torch.randn(m, d), p)


def real_gradient(load, n):
    return two_set_gradient(*(half.clone() for half in load()[: 2 * n].chunk(2)))


def two_set_gradient(x, y, p=2.0):
    """p is 1 or 2."""
    x, y, upstream = x.requires_grad_(), y.requires_grad_(), torch.randn(len(x), len(y))
    rows = some_rows(x).detach().double().requires_grad_()
    (expected,) = torch.autograd.grad(direct(rows, y.detach(), p), rows, some_rows(upstream).double())
    if p == 2:
        skilled = {"matmul, gradient by hand": lambda: closed_form_gradient(x, y, upstream)}
    else:
        skilled = {"compiled, gradient by hand": lambda: cityblock_gradient(x.detach(), y.detach(), upstream)}
    return Contest(
        with_gradients(lambda: pk.cdist(x, y, p), (x, y), upstream),
        {"torch.cdist": with_gradients(lambda: torch.cdist(x, y, p), (x, y), upstream)},
        lambda gradients: scaled_error(some_rows(gradients[0]), expected),
        64 * EPS,
        skilled,
        flops=6 * len(x) * y.numel(),
        bytes=2 * upstream.nbytes,
    )


@torch.no_grad()
def one_set_closed_form(x, upstream):
    weights = (upstream + upstream.T).div_(gram_distances(x)).fill_diagonal_(0)
    return ((weights.sum(1, keepdim=True) * x).addmm_(weights, x, alpha=-1),)


def one_set_gradient(load, n):
    x, upstream = load()[:n].clone().requires_grad_(), torch.randn(n, n)
    rows = some_rows(x).detach().double().requires_grad_()
    (expected,) = torch.autograd.grad(direct(rows, x.detach()), rows, some_rows(upstream + upstream.T).double())
    return Contest(
        with_gradients(lambda: pk.cdist(x), (x,), upstream),
        {"torch.cdist": with_gradients(lambda: torch.cdist(x, x), (x,), upstream)},
        lambda gradients: scaled_error(some_rows(gradients[0]), expected),
        64 * EPS,
        {"matmul, gradient by hand": lambda: one_set_closed_form(x, upstream)},
        flops=3 * n * x.numel(),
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
        compiled_forms(euclidean, "unrolled matmul", lambda: (x, y))
        if exponent == 1
        else {"one matmul": lambda: squared_product(x, y)},
        flops=2 * n * n * d,
        bytes=4 * n * n,
    )


def blocked_pdist(x, positions):
    """Skips most of the lower triangle. `positions` are those of each block's pairs."""
    left, right = augmented(x, x)
    parts = [(left[rows] @ right[rows.start :].T).view(-1).index_select(0, index) for rows, index in positions]
    return torch.cat(parts).clamp_(min=0).sqrt_()


def pdist(n, d, batch=0):
    x = torch.randn(batch, n, d) if batch else torch.randn(n, d)
    i, j = torch.triu_indices(n, n, 1)
    if batch:
        usual = {
            "torch.pdist loop": lambda: torch.stack([torch.pdist(points) for points in x]),
            "torch.cdist + gather": lambda: torch.cdist(x, x)[:, i, j],
        }
        skilled = {}
    else:
        usual = {"torch.pdist": lambda: torch.pdist(x)}
        positions = [
            (rows, torch.ones(rows.stop - rows.start, n - rows.start).triu(1).view(-1).nonzero()[:, 0])
            for rows in blocks(n, n)
        ]
        skilled = {"blocked matmul + gather": lambda: blocked_pdist(x, positions)}
    expected = direct(x[..., :1, :], x[..., 1:, :]).squeeze(-2)
    pairs = max(batch, 1) * len(i)
    return Contest(
        lambda: pk.pdist(x),
        usual,
        lambda result: relative_error(result[..., : n - 1], expected),
        32 * EPS,
        skilled,
        flops=2 * pairs * d,
        bytes=x.nbytes + 4 * pairs,
    )


def pairwise_distance(x, y):
    return (x - y + 1e-6).square().sum(-1).sqrt()


def cosine_similarity(x, y):
    return (x * y).sum(-1) * ((x * x).sum(-1) * (y * y).sum(-1)).rsqrt()


def rowwise(formula, n, d):
    x, y = torch.randn(2, n, d)
    name = formula.__name__
    ours, peer = getattr(pk, name), getattr(F, name)
    expected = peer(x.double(), y.double())
    return Contest(
        lambda: ours(x, y),
        {f"F.{name}": lambda: peer(x, y)},
        lambda result: scaled_error(result, expected),
        32 * EPS,
        {"compiled": lambda: compiled(formula)(x, y)},
        bytes=x.nbytes + y.nbytes,
    )


def nan_euclidean_by_matmul(x, y):
    in_x, in_y = (points.isnan().logical_not_().to(points.dtype) for points in (x, y))
    x, y = x.nan_to_num(), y.nan_to_num()
    squared = torch.cat([x * x, -2 * x, in_x], 1) @ torch.cat([in_y, y, y * y], 1).T
    return squared.clamp_(min=0).div_((in_x / x.shape[1]) @ in_y.T).sqrt_()


def nan_euclidean(n, d):
    from sklearn.metrics.pairwise import nan_euclidean_distances

    x, y = torch.randn(2, n, d).masked_fill_(torch.rand(2, n, d) < 0.1, torch.nan)
    expected = (d * (some_rows(x).double()[:, None] - y.double()).square().nanmean(-1)).sqrt()
    return Contest(
        lambda: pk.cdist(x, y, metric="nan_euclidean"),
        {"scikit-learn": lambda: nan_euclidean_distances(x.numpy(), y.numpy())},
        lambda result: relative_error(some_rows(torch.as_tensor(result)), expected),
        64 * EPS,
        {"two matmuls": lambda: nan_euclidean_by_matmul(x, y)},
        own_threads=True,
        flops=2 * n * n * d,
        bytes=4 * n * n,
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


REAL_FEATURES = {
    "MiniLM embeddings": data.embeddings,
    "ReLU outputs, untrained": partial(data.activations, 0),
    "ReLU outputs, 10 trained classes": partial(data.activations, 100),
    "patches of photographs, d = 768": partial(data.patches, 1024, 16),
}

WORKLOADS = [
    *(
        Speed(f"cdist 2048², d = {d}", target, partial(cdist, 2048, 2048, d))
        for d, target in [(3, 3.5), (16, 2.3), (128, 1.2), (1024, 1.1)]
    ),
    *(
        Speed(f"cdist 1999 × 2101, d = {d}", target, partial(cdist, 1999, 2101, d))
        for d, target in [(3, 3.5), (17, 2.3), (131, 1.2), (1001, 1.1)]
    ),
    Speed("cdist 2048², d = 128, 8 tight clusters", 15, partial(clustered, 2048, 128)),
    Speed("cdist 512², d = 1024, 8 tight clusters", None, partial(clustered, 512, 1024)),
    Speed("cdist of 1797 digits, d = 64", None, partial(one_set, data.digits, 1797)),
    *(Speed(f"cdist of {n} MiniLM embeddings", None, partial(one_set, data.embeddings, n)) for n in (256, 2048)),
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
    Speed("cdist +grad 2048², d = 1024", 1, partial(cdist_gradient, 2048, 2048, 1024)),
    *(Speed(f"cdist +grad {n}², d = 384", 1.05, partial(cdist_gradient, n, n, 384)) for n in (256, 512)),
    Speed("cdist +grad of 1797 digits, d = 64", None, partial(one_set_gradient, data.digits, 1797)),
    Speed("cdist +grad of 256 MiniLM embeddings", 1.3, partial(one_set_gradient, data.embeddings, 256)),
    *(
        Speed(f"cdist +grad of 256 {name}", None, partial(one_set_gradient, load, 256))
        for name, load in list(REAL_FEATURES.items())[1:]
    ),
    *(
        Speed(f"cdist +grad, two sets of 512 {name}", 1.05, partial(real_gradient, load, 512))
        for name, load in REAL_FEATURES.items()
    ),
    *(Speed(f"cdist 1024², d = 128, p = {p}", 10, partial(cdist, 1024, 1024, 128, p)) for p in (1, INF, 1.5)),
    Speed("cdist 1024², d = 128, p = 1.7", None, partial(cdist, 1024, 1024, 128, 1.7)),
    Speed("cdist +grad 1024², d = 128, p = 1", 6, partial(cdist_gradient, 1024, 1024, 128, 1)),
    Speed("pdist 2048, d = 128", 3, partial(pdist, 2048, 128)),
    Speed("pdist, 256 of 64, d = 32", 4, partial(pdist, 64, 32, 256)),
    Speed("one pdist call of 32 rows, d = 3", None, partial(pdist, 32, 3)),
    Speed("one pdist call of 4 rows, d = 3", None, partial(pdist, 4, 3)),
    Speed("one cdist call 4², d = 3", 1, partial(cdist, 4, 4, 3)),
    Speed("64 cdist calls of 1² to 8², d = 3", None, partial(changing_shapes, 8, 3)),
    Speed("one cdist call 32², d = 16", 3.5, partial(cdist, 32, 32, 16)),
    Speed("one cdist call +grad 32², d = 16", 1.8, partial(cdist_gradient, 32, 32, 16)),
    *(
        Speed(f"cdist, 10,000 of {n}², d = 3", target, partial(cdist, n, n, 3, 2.0, (10_000,)))
        for n, target in [(2, 1.2), (8, 2)]
    ),
    Speed("pairwise_distance 100,000 × 128", 3, partial(rowwise, pairwise_distance, 100_000, 128)),
    Speed("cosine_similarity 100,000 × 128", 5, partial(rowwise, cosine_similarity, 100_000, 128)),
    Speed("pairwise_distance 100,000 × 1", None, partial(rowwise, pairwise_distance, 100_000, 1)),
    Speed("cosine_similarity 100,000 × 1", None, partial(rowwise, cosine_similarity, 100_000, 1)),
    Speed("nan_euclidean 1024², d = 128, a tenth missing", None, partial(nan_euclidean, 1024, 128)),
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
