"""Every kernel compiles for T4, A100, RTX 4090, H100 and B200, as its launcher calls it, and fits on the chip."""

import re

import pytest
import torch
from oracle import INF

import pairkit as pk
from pairkit import _backends

if not _backends.HAS_TRITON or _backends.INTERPRETED:
    pytest.skip("needs Triton's compiler", allow_module_level=True)

from gpu.offline import compiling_for

from pairkit._backends.triton import spec
from pairkit._backends.triton.reductions import nearest
from pairkit._backends.triton.search import screen

# What a block may use.
SHARED_MEMORY = {75: 64 * 1024, 80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024}
# Bytes for each thread. Paths that are seldom taken may spill.
STACK = 1024
GROUPS = torch.arange(256) % 3


def of_bits(function, *sets, **options):
    """The points become booleans if they are of a half type, and otherwise bytes. A float64 default widens those."""
    dtype, default = sets[0].dtype, torch.get_default_dtype()
    torch.set_default_dtype(torch.promote_types(dtype, torch.float32))
    try:
        bits = [(points > 0).to(torch.bool if dtype.itemsize == 2 else torch.uint8) for points in sets]
        return function(*bits, metric="bit_hamming", **options)
    finally:
        torch.set_default_dtype(default)


def ragged(points):
    return pk.Ragged(points, batch=GROUPS.sort().values)


# Each takes x and y, which both have 256 rows and d columns, and w (d,). Only x and w need gradients.
CALLS = {
    "cdist": lambda x, y, w: pk.cdist(x, y),
    "cdist with itself": lambda x, y, w: pk.cdist(x.detach()),
    "cosine with itself": lambda x, y, w: pk.cdist(x.detach(), metric="cosine"),
    "batched pdist, p = 3": lambda x, y, w: pk.pdist(x.view(2, 128, -1), 3),
    "p = inf": lambda x, y, w: pk.cdist(x, y, INF),
    "p = 0, weighted": lambda x, y, w: pk.cdist(x, y, 0, w=w),
    "sqeuclidean, weighted": lambda x, y, w: pk.cdist(x, y, metric="sqeuclidean", w=w),
    "Matern": lambda x, y, w: pk.Matern(w)(x, y),
    "packed": lambda x, y, w: pk.PackedSymmetric.from_kernel(x, pk.Matern(w, nu=0.5)).data,
    "matmul": lambda x, y, w: pk.kernel_matmul(x, y, y[:, 0], pk.RationalQuadratic(alpha=w[0]) + pk.RBF()),
    "many columns": lambda x, y, w: pk.kernel_matmul(x, y, y[:, :1].expand(-1, 40), pk.RBF()).detach(),
    "logsumexp": lambda x, y, w: pk.kernel_logsumexp(x, y, pk.Matern(), bias=y[:, 0]),
    "mmd2": lambda x, y, w: pk.mmd2(x, y, pk.Matern(w), x_weights=x[:, 0].exp()),
    "grouped_mmd2": lambda x, y, w: pk.grouped_mmd2(x, GROUPS, pk.Polynomial()),
    "energy and Laplacian": lambda x, y, w: pk.mmd2(x, y, pk.Energy() + pk.Laplacian(w)),
    "product": lambda x, y, w: (pk.Matern(w) * pk.Periodic().on(0))(x, y),
    "product, matmul": lambda x, y, w: pk.kernel_matmul(x, y, y[:, 0], pk.Polynomial(gamma=w[0]) * pk.Energy()),
    "product, logsumexp": lambda x, y, w: pk.kernel_logsumexp(x, y, pk.Matern(w[0]) * (pk.Laplacian() + 1)),
    "product, mmd2": lambda x, y, w: pk.mmd2(x, y, pk.RBF(w[0]).on(0) * pk.Laplacian(w)),
    "three factors": lambda x, y, w: pk.mmd2(x, y, (pk.RBF(w) + 1) * pk.Laplacian().on(1) * pk.Polynomial(2)),
    "diag": lambda x, y, w: (pk.Polynomial() * pk.RBF(w)).diag(x),
    "knn": lambda x, y, w: pk.knn(y, x, 3).distances,
    "negative_dot": lambda x, y, w: pk.cdist(x, y, metric="negative_dot"),
    "negative_dot, pdist": lambda x, y, w: pk.pdist(x, metric="negative_dot"),
    "negative_dot, knn": lambda x, y, w: pk.knn(y, x, 3, metric="negative_dot").distances,
    "bit_hamming": lambda x, y, w: of_bits(pk.cdist, x, y),
    "bit_hamming, pdist": lambda x, y, w: of_bits(pk.pdist, x),
    "bit_hamming, knn": lambda x, y, w: of_bits(pk.knn, x, y, k=3).distances,
    "filtered knn": lambda x, y, w: pk.knn(x.detach(), y, 3, mask=GROUPS > 0, exclude=(GROUPS, GROUPS)).distances,
    "ragged knn": lambda x, y, w: pk.knn(ragged(y), k=3, mask=GROUPS > 0).distances,
    "ragged matmul": lambda x, y, w: pk.kernel_matmul(ragged(x), ragged(y), y[:, 0], pk.RBF()),
    "ragged, many columns": lambda x, y, w: pk.kernel_matmul(ragged(y), None, y[:, :1].expand(-1, 40), pk.RBF()),
    "ragged logsumexp": lambda x, y, w: pk.kernel_logsumexp(ragged(y), None, pk.RBF(), bias=x[:, 0]),
    "ragged mmd2": lambda x, y, w: pk.mmd2(ragged(x), ragged(y), pk.RBF()),
    "farthest_points": lambda x, y, w: pk.farthest_points(y.repeat(2, 1), 3),
    "ragged farthest_points": lambda x, y, w: pk.farthest_points(ragged(y), 3),
    "pairwise_distance": lambda x, y, w: pk.pairwise_distance(x, y[0]),
    "cosine_similarity": lambda x, y, w: pk.cosine_similarity(x, y),
    # Triton makes a constant of any integer that is 1.
    "one point": lambda x, y, w: pk.kernel_matmul(x[:1, :1].clone(), y[:1, :1].clone(), y[0, :1], pk.RBF()),
}
# Between them, these reach every kernel and each way of summing the features.
QUICK = [
    ("cdist", 64, torch.float32, 89),
    ("cdist", 64, torch.float32, 90),
    ("batched pdist, p = 3", 3, torch.float32, 80),
    ("cdist with itself", 64, torch.bfloat16, 80),
    ("cdist with itself", 64, torch.float32, 75),
    ("one point", 1, torch.float64, 90),
    ("logsumexp", 3, torch.float32, 89),
    ("mmd2", 3, torch.float32, 89),
    ("product, mmd2", 3, torch.float32, 90),
    ("knn", 40, torch.float32, 90),
    ("negative_dot, knn", 3, torch.float32, 90),
    ("filtered knn", 40, torch.float32, 90),
    ("ragged knn", 3, torch.float32, 90),
    ("ragged, many columns", 3, torch.float32, 80),
    ("ragged mmd2", 3, torch.float32, 89),
    ("farthest_points", 3, torch.float32, 90),
    ("ragged farthest_points", 20, torch.float32, 75),
    ("bit_hamming", 20, torch.float32, 90),
    ("many columns", 3, torch.float32, 80),
    ("cosine_similarity", 20, torch.float32, 75),
    ("sqeuclidean, weighted", 128, torch.float32, 80),
]
WIDTHS_AND_TYPES = [
    (3, torch.float32),
    (20, torch.float32),
    (128, torch.float32),
    (40, torch.float64),
    (64, torch.half),
]
EVERY = [(name, *case, chip) for name in CALLS for case in WIDTHS_AND_TYPES for chip in SHARED_MEMORY]
# The kernels that multiply on tensor cores, by the instruction.
PRODUCTS = {"_multiply": "HG?MMA|UTC.*MMA", "_guess": "IG?MMA", "_sift": "IG?MMA"}


@pytest.fixture(autouse=True)
def _as_for_large_inputs(monkeypatch):
    monkeypatch.setattr(spec, "PRODUCT_WORK", 0)
    monkeypatch.setattr(nearest, "suits_sorting", lambda *_: False)
    monkeypatch.setattr(screen, "capacity", lambda k, m: 64)


@pytest.mark.parametrize(
    ("name", "d", "dtype", "capability"),
    [*QUICK, *[pytest.param(*case, marks=pytest.mark.slow) for case in EVERY if case not in QUICK]],
    ids=str,
)
def test_compiles_and_fits(name, d, dtype, capability):
    x, y, w = torch.randn(256, d).to(dtype), torch.randn(256, d).to(dtype), torch.rand(d) + 1
    with compiling_for(capability) as kernels:
        result = CALLS[name](x.requires_grad_(), y, w.requires_grad_())
        if result.requires_grad:
            result.backward(torch.ones_like(result))
    assert kernels
    for kernel in kernels:
        assert kernel.shared <= SHARED_MEMORY[capability]
        assert "trap;" not in kernel.ptx or "st.global" in kernel.ptx, "tensor memory is too small"
        # The interpreter's stand-in models these approximations, and no flushing of subnormal numbers.
        inexact = set(re.findall(r"\b\w+\.[\w.]*(?:approx|full|ftz|tf32)[\w.]*f32\b", kernel.ptx))
        assert inexact <= {"ex2.approx.f32", "div.full.f32", "rsqrt.approx.f32", "sqrt.approx.f32"}
        if dtype is torch.float64:
            continue
        assert kernel.stack <= STACK, f"{kernel.name} spills {kernel.stack} bytes"
        loops = sorted(kernel.loops(), key=len)
        # Backward's outermost loop is over the batch, whose parameters it converts.
        for loop in loops[: -1 if kernel.name == "_gradient" else None]:
            assert not [step for step in loop if re.match(r"D(ADD|MUL|FMA|SETP|MMA)|.*F64", step)], kernel.name
        if kernel.name in PRODUCTS or (kernel.name, name, d >= 32 and capability >= 80) == (
            "store_kernel",
            "cdist",
            True,
        ):
            product = next(loop for loop in loops if re.search(PRODUCTS.get(kernel.name, "IG?MMA"), " ".join(loop)))
            assert not any(step.startswith("STL") for step in product), f"{kernel.name} spills in its product"
