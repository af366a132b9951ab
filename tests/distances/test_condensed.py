import math

import pytest
import torch
from footprint import peak_mib
from scipy.spatial import distance

import pairkit as pk


@pytest.mark.parametrize("n", [1, 2, 3, 8, 600])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64, torch.uint16, torch.bool])
def test_against_scipy(n, dtype):
    flat = torch.randint(2 if dtype is torch.bool else 2000, (n * (n - 1) // 2,)).to(dtype)
    square = pk.squareform(flat)
    assert square.dtype == dtype
    assert torch.equal(square, torch.from_numpy(distance.squareform(flat.numpy())))
    assert torch.equal(pk.condense(square), flat)


@pytest.mark.parametrize("batch", [(3,), (2, 1), (0,), (40,)])
def test_strided_batches(batch):
    x = torch.randn(*batch, 100, 2)
    square, flat = pk.cdist(x), pk.pdist(x)
    assert torch.equal(pk.squareform(flat.repeat_interleave(2, -1)[..., ::2]), square)
    assert torch.equal(pk.condense(square.mT), flat)


def test_only_the_upper_triangle_matters():
    nan = float("nan")
    assert pk.condense([[nan, 1, 2], [nan, nan, 3], [nan, nan, nan]]).tolist() == [1, 2, 3]
    assert not pk.squareform([nan, nan, nan]).diagonal().any()
    assert pk.condense(torch.empty(0, 0)).shape == (0,)


def conversion(function, shape):
    pk.condense(pk.squareform(torch.ones(3)))
    given = torch.ones(shape)
    return lambda: function(given)


def test_indices_do_not_outweigh_the_result():
    flat, square = (3000 * 2999 // 2,), (3000, 3000)
    assert peak_mib(conversion, pk.squareform, flat) < 1.1 * 4 * math.prod(square) / 2**20 + 32
    assert peak_mib(conversion, pk.condense, square) < 1.1 * 4 * math.prod(flat) / 2**20 + 32


@pytest.mark.parametrize("shape", [(), (2,), (3, 5), (4999,)])
def test_wrong_shapes(shape):
    with pytest.raises(ValueError, match=r"condensed has shape .*n\(n-1\)/2"):
        pk.squareform(torch.zeros(shape))
    with pytest.raises(ValueError, match=r"square has shape .*n, n"):
        pk.condense(torch.zeros(shape))
