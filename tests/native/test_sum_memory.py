"""A call takes at most 4 times its sums, which count too, and 8 MiB a thread."""

import native_cases as cases
import pytest
import torch
from footprint import peak_mib
from native_cases import contrast, listed, logsumexp, matmul, operation, rowwise

from pairkit._pairs.pairsets import Triangle
from pairkit._pairs.reductions import Condensed

# The narrowest panel, which points this wide get. It depends on the instruction set, and so does what a thread costs.
STRIP = cases.plan(operation(torch.empty(128, 2**14)), 1)["tile"][1]

# Each with the gradients to take, or none for forward, and the MiB of its sums.
CASES = {
    "two sets": (lambda: operation((1024, 2048), (1024, 2048)), ["x1", "x2"], 16),
    "very wide": (lambda: operation((16 * STRIP, 2**18 // STRIP), (16 * STRIP, 2**18 // STRIP)), ["x1", "x2"], 32),
    "skinny": (lambda: operation((2**16, 128), (300, 128)), ["x1"], 32),
    "one set": (lambda: operation((2048, 2048)), ["x1"], 16),
    "triangle": (lambda: operation((2048, 2048), None, Triangle(False), Condensed()), ["x1"], 16),
    "segments": (lambda: contrast([256] * 256, 128), ["x1"], 32),
    "members": (lambda: contrast([32] * 2**15, 1), ["members"], 24),
    "bias": (lambda: logsumexp((300, 1), (2**20, 1)), ["x2", "bias"], 8),
    "matmul": (lambda: matmul((2048, 1), None, 2048), [], 16),
    "matmul, few rows": (lambda: matmul((512, 1), None, 8192), [], 16),
    "matmul, few queries": (lambda: matmul((8 * STRIP, 1), (9000, 1), 2**17 // STRIP), [], 4),
    "shared across a batch": (lambda: operation((32, 2, 128), (2**16, 128)), ["x2"], 32),
    "listed": (lambda: listed((2**15, 128), (2**15, 128), 8), ["x1", "x2"], 32),
    "listed, one set": (lambda: listed((2**16, 128), None, 8), ["x1"], 32),
    "listed, tiny entries": (lambda: listed((2**12, 1, 128), (2**16, 128), 4), ["x2"], 32),
    "rowwise": (lambda: rowwise((8, 1, 128), (2**16, 128)), ["x2"], 32),
    "float16": (lambda: operation(torch.randn(2**17, 128).half(), torch.randn(300, 128).half()), ["x1"], 32),
    "float16 against float64": (
        lambda: operation(torch.randn(2**17, 128).half(), torch.randn(300, 128).double(), dtype=torch.float64),
        ["x1"],
        32,
    ),
}


def summing(name, threads):
    make, names, mib = CASES[name]
    call = make()
    torch.set_num_threads(threads)
    cases.forward(operation((300, 9)), threads)
    assert cases.plan(call, threads, names)["threads"] >= min(threads, 4)
    if not names:
        assert cases.empty_result(call).nbytes == mib * 2**20
        return lambda: cases.forward(call, threads)
    assert sum(call.tensors()[name].nbytes for name in names) == mib * 2**20
    # Points this far apart are trusted by the expanded gradient, which has the most scratch.
    result, upstream = (torch.tensor(value, dtype=call.dtype).expand(call.shape()) for value in (3e4, 1.0))
    return lambda: cases.backward(call, result, upstream, names, threads)


@pytest.mark.parametrize("threads", [2, 8, 32])
@pytest.mark.parametrize("name", CASES)
def test_memory_does_not_grow_with_the_threads(name, threads):
    mib = CASES[name][2]
    assert mib <= peak_mib(summing, name, threads) <= 4 * mib + 8 * threads


def few_wide_rows():
    call = operation(torch.randn(400, 15_000).double(), torch.randn(24, 15_000).double())
    cases.forward(operation((300, 9)), 1)
    result, upstream = (torch.tensor(value).double().expand(call.shape()) for value in (3e4, 1.0))
    return lambda: cases.backward(call, result, upstream, ["x2"], 1)


def test_a_small_gradient_of_wide_points_leaves_no_room_for_products():
    mib = 24 * 15_000 * 8 / 2**20
    assert mib <= peak_mib(few_wide_rows) <= 4 * mib + 8
