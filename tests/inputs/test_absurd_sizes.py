"""Expanded tensors can have sizes that no memory holds."""

import pytest
import torch

import pairkit as pk

K = pk.RBF()


def ones(*shape):
    return torch.ones(1).expand(shape)


WIDE = {
    "cdist": pk.cdist,
    "cosine": lambda x: pk.cdist(x, metric="cosine"),
    "pdist": pk.pdist,
    "knn": pk.knn,
    "pairwise_distance": lambda x: pk.pairwise_distance(ones(1), x),
    "cosine_similarity": lambda x: pk.cosine_similarity(x.T, x.T, 0),
    "kernel": K,
    "kernel_matmul": lambda x: pk.kernel_matmul(x, None, ones(2), K),
    "kernel_logsumexp": lambda x: pk.kernel_logsumexp(x, None, K),
    "mmd2": lambda x: pk.mmd2(x, x),
    "mmd_test": lambda x: pk.mmd_test(x, x),
    "grouped_mmd2": lambda x: pk.grouped_mmd2(x, [0, 1], K),
    "median_distance": pk.median_distance,
    "gp_log_likelihood": lambda x: pk.gp_log_likelihood(x, ones(2), K, 0.1),
    "from_kernel": lambda x: pk.PackedSymmetric.from_kernel(x, K),
    "compiled": lambda x: torch.compile(pk.cdist, backend="eager", fullgraph=True)(x),
}


@pytest.mark.parametrize("width", [2**32 + 1, 2**61])
@pytest.mark.parametrize("call", WIDE.values(), ids=WIDE)
def test_too_many_features(call, width):
    with pytest.raises(ValueError, match=rf"has {width} features; at most 2\*\*32"):
        call(ones(2, width))


N = 2**60
LONG = {
    "rows": lambda: pk.knn(ones(1, 1), ones(N, 1)),
    "batch": lambda: pk.cdist(ones(2**30, 2**30, 1, 1)),
    "rows of a product": lambda: pk.kernel_matmul(ones(1, 1), ones(N, 1), ones(N), K),
    "columns of v": lambda: pk.kernel_matmul(ones(1, 1), None, ones(1, N), K),
    "columns of b": lambda: pk.PackedSymmetric(ones(1)) @ ones(1, N),
    "lengthscale": lambda: pk.RBF(ones(N, 1, 1)),
    "weights": lambda: pk.multinomial(ones(N), 1),
    "condensed": lambda: pk.squareform(ones(N, 1)),
    "pairs": lambda: pk.pdist(ones(2**32, 1)),
    "packed pairs": lambda: pk.PackedSymmetric.from_kernel(ones(2**32, 1), K),
}


@pytest.mark.parametrize("call", LONG.values(), ids=LONG)
def test_too_many_entries(call):
    with pytest.raises(ValueError, match=r"at most 2\*\*.*pass (it|them) in parts"):
        call()


def test_sizes_that_take_no_work_are_not_limited():
    assert pk.choice(ones(N), 2).tolist() == [1, 1]
    assert pk.cdist(torch.empty(2, 2**50, device="meta")).shape == (2, 2)
