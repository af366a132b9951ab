"""Ten times the rows on each side is 100 times the pairs. All calls are at d = 16, with gradients."""

from functools import partial

import torch

import pairkit as pk
from benchmarks.reference import with_gradients
from benchmarks.workloads import Memory, TimeRatio

SMALL, LARGE, WIDTH = 2048, 20_480, 16
KERNEL = pk.RBF(WIDTH**0.5)
# Each call, and the shape of its result.
CALLS = {
    "cdist": (pk.cdist, lambda n: (n, n)),
    "knn, k = 10,": (lambda x, y: pk.knn(x, y, 10).distances, lambda n: (n, 10)),
    "kernel_matmul": (lambda x, y: pk.kernel_matmul(x, y, y.new_ones(len(y), 1), KERNEL), lambda n: (n, 1)),
    "mmd2": (lambda x, y: pk.mmd2(x, y, KERNEL), lambda n: ()),
}


def step(name, n):
    function, shape = CALLS[name]
    x, y = torch.randn(n, WIDTH, requires_grad=True), torch.randn(n, WIDTH, requires_grad=True)
    return with_gradients(lambda: function(x, y), (x, y), torch.randn(shape(n)))


WORKLOADS = [
    *(
        TimeRatio(f"{name} +grad {LARGE:,}²", f"{SMALL}²", None, partial(step, name, LARGE), partial(step, name, SMALL))
        for name in CALLS
    ),
    *(Memory(f"{name} +grad {LARGE:,}²", None, partial(step, name, LARGE)) for name in CALLS),
]
