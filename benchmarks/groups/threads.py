"""Backward's memory as the threads multiply. The limit is four times the gradients, and 8 MiB a thread."""

from functools import partial

import torch

import pairkit as pk
from benchmarks.workloads import Memory

ROWS, OTHERS, WIDTH = 100_000, 512, 128
KERNEL = pk.RBF(WIDTH**0.5)
CALLS = {
    "cdist": pk.cdist,
    "knn, k = 10,": lambda x, y: pk.knn(x, y, 10).distances,
    "kernel_matmul": lambda x, y: pk.kernel_matmul(x, y, y.new_ones(len(y), 1), KERNEL),
}


def backward(name, threads):
    torch.set_num_threads(threads)
    x, y = torch.randn(OTHERS, WIDTH, requires_grad=True), torch.randn(ROWS, WIDTH, requires_grad=True)
    result = CALLS[name](x, y)
    return partial(torch.autograd.grad, result, (x, y), torch.randn_like(result))


WORKLOADS = [
    Memory(
        f"backward of {name} {OTHERS} × {ROWS:,}, d = {WIDTH}, {threads} threads",
        4 * (ROWS + OTHERS) * WIDTH * 4 / 2**20 + 8 * threads,
        partial(backward, name, threads),
    )
    for name in CALLS
    for threads in (2, 8, 32)
]
