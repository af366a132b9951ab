"""Calls that are valid, but probably not what was meant."""

import pytest
import torch
from scipy.spatial import distance
from torch.testing import assert_close

import pairkit as pk

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X, Y = torch.arange(10.0).view(5, 2), torch.ones(5)


@pytest.mark.parametrize("n", [3, 6, 28])
@pytest.mark.parametrize("cdist", [pk.cdist, torch.cdist])
def test_squareform_of_a_distance_matrix(cdist, n):
    x = torch.randn(n, 8)
    square = cdist(x, x)
    with pytest.warns(UserWarning, match="symmetric.*call condense") as caught:
        result = pk.squareform(square)
    assert [warning.filename for warning in caught] == [__file__]
    assert result.tolist() == [distance.squareform(row).tolist() for row in square.numpy()]


def test_errors_name_the_other_direction():
    with pytest.raises(ValueError, match="call condense"):
        pk.squareform(pk.cdist(X))
    with pytest.raises(ValueError, match="call squareform"):
        pk.condense(pk.pdist(X))


@pytest.mark.parametrize("flat", [torch.arange(36).view(6, 6), torch.zeros(6, 6), torch.ones(3, 3), torch.zeros(1, 1)])
def test_true_batches_of_condensed_distances_are_quiet(flat):
    assert torch.equal(pk.condense(pk.squareform(flat)), flat)


DIAGONALS = {
    "likelihood": lambda noise: pk.gp_log_likelihood(X, Y, pk.RBF([1, 2]) + pk.Laplacian(), noise),
    "from_kernel": lambda noise: pk.PackedSymmetric.from_kernel(X, pk.RBF(), noise).data,
    "from_condensed": lambda noise: pk.PackedSymmetric.from_condensed(pk.pdist(X), noise).data,
}


@pytest.mark.parametrize("columns", [1, 5])
@pytest.mark.parametrize("call", DIAGONALS.values(), ids=DIAGONALS)
def test_a_diagonal_that_is_read_as_a_batch(call, columns):
    noise = torch.rand(5, columns)
    with pytest.warns(UserWarning, match=r"batch of 5.*squeeze\(-1\).*shape \(5,\)") as caught:
        result = call(noise)
    assert [warning.filename for warning in caught] == [__file__]
    assert_close(result, torch.stack([call(row) for row in noise]))
    assert_close(call(noise[None])[0], result)
    assert_close(call(noise[:4]), result[:4])


@pytest.mark.parametrize(
    ("x", "y", "kernel"),
    [
        (X.expand(5, 5, 2), Y, pk.RBF()),
        (X, Y.expand(5, 5), pk.RBF()),
        (X, Y, pk.RBF(torch.ones(5, 1, 2))),
        (X, Y, pk.RBF([1, 2]) + torch.ones(5, 1, 1) * pk.Laplacian()),
    ],
)
def test_noise_that_shares_its_batch_is_quiet(x, y, kernel):
    assert pk.gp_log_likelihood(x, y, kernel, torch.ones(5, 1)).shape == (5,)
