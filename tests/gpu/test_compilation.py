"""Every kernel compiles for A100 and H100, as its launcher calls it, and fits on the chip."""

import re

import pytest
import torch
from oracle import INF

import pairkit as pk
from pairkit import _backends

if not _backends.HAS_TRITON or _backends.INTERPRETED:
    pytest.skip("needs Triton's compiler", allow_module_level=True)

from gpu.offline import compiling_for

# What a block may use on every chip from sm_80 on.
SHARED_MEMORY = 99 * 1024
GROUPS = torch.arange(256) % 3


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
    "logsumexp": lambda x, y, w: pk.kernel_logsumexp(x, y, pk.Matern(), bias=y[:, 0]),
    "mmd2": lambda x, y, w: pk.mmd2(x, y, pk.Matern(w), x_weights=x[:, 0].exp()),
    "grouped_mmd2": lambda x, y, w: pk.grouped_mmd2(x, GROUPS, pk.Polynomial()),
    "energy and Laplacian": lambda x, y, w: pk.mmd2(x, y, pk.Energy() + pk.Laplacian(w)),
    "knn": lambda x, y, w: pk.knn(y, x, 32).distances,
    "pairwise_distance": lambda x, y, w: pk.pairwise_distance(x, y[0]),
    "cosine_similarity": lambda x, y, w: pk.cosine_similarity(x, y),
    # Triton makes a constant of any integer that is 1.
    "one point": lambda x, y, w: pk.kernel_matmul(x[:1, :1].clone(), y[:1, :1].clone(), y[0, :1], pk.RBF()),
}
# Between them, these reach every kernel and each way of summing the features.
QUICK = [
    ("cdist", 64, torch.float32),
    ("batched pdist, p = 3", 3, torch.float32),
    ("cdist with itself", 64, torch.bfloat16),
    ("one point", 1, torch.float64),
    ("logsumexp", 3, torch.float32),
    ("mmd2", 40, torch.float32),
    ("knn", 40, torch.float32),
    ("matmul", 3, torch.float32),
]
WIDTHS_AND_TYPES = [(3, torch.float32), (128, torch.float32), (40, torch.float64), (64, torch.float16)]
SLOW = [(name, d, dtype) for name in CALLS for d, dtype in WIDTHS_AND_TYPES if (name, d, dtype) not in QUICK]


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("name", "d", "dtype"), [*QUICK, *[pytest.param(*case, marks=pytest.mark.slow) for case in SLOW]], ids=str
)
def test_compiles_and_fits(name, d, dtype, capability):
    x, y, w = torch.randn(256, d).to(dtype), torch.randn(256, d).to(dtype), torch.rand(d) + 1
    with compiling_for(capability) as kernels:
        result = CALLS[name](x.requires_grad_(), y, w.requires_grad_())
        if result.requires_grad:
            result.backward(torch.ones_like(result))
    assert kernels
    for kernel in kernels:
        assert kernel.shared <= SHARED_MEMORY
        assert kernel.stack == 0 or dtype is torch.float64, f"{kernel.name} spills {kernel.stack} bytes"
        # The interpreter's stand-in models these two approximations, and no flushing of subnormal numbers.
        inexact = set(re.findall(r"\b\w+\.[\w.]*(?:approx|full|ftz|tf32)[\w.]*f32\b", kernel.ptx))
        assert inexact <= {"ex2.approx.f32", "div.full.f32"}
    if name == "cdist" and d >= 64 and dtype is torch.float32:
        assert re.search(r"mma\.sync\S+f64", kernels[0].ptx)
