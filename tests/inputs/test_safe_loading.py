"""``torch.load(weights_only=True)`` with public names alone."""

import copy
import io

import pytest
import torch
from torch.testing import assert_close

import pairkit as pk

X = torch.arange(8.0).view(4, 2) / 4
PUBLIC = [value for name in pk.__all__ if isinstance(value := getattr(pk, name), type)]


def reloaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    with torch.serialization.safe_globals(PUBLIC):
        return torch.load(file, weights_only=True)


@pytest.mark.parametrize(
    "kernel",
    [
        pk.RBF(gamma=2),
        pk.Matern([1, 2], nu=3.5),
        pk.Polynomial(2),
        2 * pk.Energy(),
        3 * (pk.RationalQuadratic(alpha=2) + pk.Laplacian()) + pk.RBF(),
        (pk.Periodic(period=[2, 3]) + 1) * pk.Matern().on(slice(1)).on([1, 0]),
    ],
    ids=repr,
)
def test_kernels(kernel):
    loaded = reloaded(kernel)
    assert (loaded, repr(loaded), type(loaded)) == (kernel, repr(kernel), type(kernel))
    assert torch.equal(loaded(X), kernel(X))


@pytest.mark.parametrize("duplicate", [reloaded, copy.deepcopy])
def test_a_kernel_still_shares_its_parameter(duplicate):
    scale = torch.nn.Parameter(torch.tensor(2.0))
    scale, kernel = duplicate((scale, scale * pk.RBF() + scale * pk.Laplacian()))
    kernel(X[:1]).backward()
    assert scale.grad == 2


def test_named_results():
    results = pk.knn(X), pk.mmd_test(X, X + 1, permutations=9)
    loaded = reloaded(results)
    assert list(map(type, loaded)) == [pk.Neighbors, pk.MMDTestResult]
    assert_close(loaded, results)


def test_matrices_and_samplers():
    packed = pk.PackedSymmetric([10.0, 4, 2])
    objects = packed, packed.cholesky(), pk.AliasTable([0, 1]), pk.WeightedRandomSampler([0, 1], 2)
    packed, factor, table, sampler = reloaded(objects)
    assert packed.to_dense().tolist() == [[4, 2], [2, 10]]
    assert factor.lower().tolist() == [[2, 0], [1, 3]]
    assert table.sample(2).tolist() == list(sampler) == [1, 1]
