"""`Kernel.on`."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import pairkit as pk

X = torch.arange(30.0).view(6, 5).sin()
KERNEL = pk.Matern() * pk.Periodic() + pk.Polynomial() + 1


@pytest.mark.parametrize(
    ("columns", "numbers"),
    [
        (3, [3]),
        (-1, [4]),
        ([4, 0], [4, 0]),
        ((1, 1, -4), [1, 1, 1]),
        (range(1, 4), [1, 2, 3]),
        (slice(None), [0, 1, 2, 3, 4]),
        (slice(-2, 99), [3, 4]),
        (slice(None, None, -2), [4, 2, 0]),
        (slice(np.int64(1), torch.tensor(3)), [1, 2]),
        (np.int32(2), [2]),
        (np.array([3, 1]), [3, 1]),
        (torch.tensor(2), [2]),
        (torch.tensor([0, -1]), [0, 4]),
        ([np.int64(1), torch.tensor(3)], [1, 3]),
        (pd.Index([2, 0]), [2, 0]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_it_is_the_kernel_of_those_columns(columns, numbers):
    kernel = KERNEL.on(columns)
    assert_close(kernel(X, X[:2]), KERNEL(X[:, numbers], X[:2, numbers]))
    assert kernel == eval(repr(kernel), vars(pk))


def test_an_inner_choice_is_among_the_outer_ones():
    kernel = (pk.RBF([1, 2]).on([2, 0]) * pk.Laplacian().on(-1)).on(slice(1, 4))
    assert_close(kernel(X), pk.RBF([1, 2])(X[:, [3, 1]]) * pk.Laplacian()(X[:, 3:4]))


def test_the_numbers_are_copied():
    numbers = torch.tensor([0, 1])
    kernel = pk.RBF().on(numbers)
    numbers += 1
    assert kernel == pk.RBF().on([0, 1]) != pk.RBF().on([1, 0])


def test_one_kernel_serves_points_of_any_width():
    kernel = pk.RBF().on(-1)
    for width in (1, 5, 2):
        assert torch.equal(kernel(X[:, :width]), pk.RBF()(X[:, width - 1 : width]))


@pytest.mark.parametrize(
    ("columns", "error", "message"),
    [
        ([], ValueError, "columns is empty"),
        (slice(0, 2, 0), ValueError, "a step of 0"),
        (slice(5, None), ValueError, r"on columns slice\(5, None, 1\), but that is none of the 5"),
        ([0, 5], ValueError, "on column 5, but it is given only 5"),
        (-6, ValueError, "on column -6, but it is given only 5"),
        ([0, 1, 2], ValueError, "lengthscale has 2 entries.*each of the 3 features"),
        ([True, False], TypeError, "columns holds booleans"),
        (np.ones(5, bool), TypeError, "columns holds booleans"),
        (torch.ones(5, dtype=torch.bool), TypeError, "columns holds booleans"),
        ("age", TypeError, "columns holds 'age'.*get_indexer"),
        (slice("a", "c"), TypeError, "columns is 'a'; it must be an integer"),
        (1.0, TypeError, "an entry of columns is 1.0"),
        (None, TypeError, "an entry of columns is None"),
        ([[0, 1]], TypeError, r"an entry of columns is \[0, 1\]"),
    ],
)
def test_a_wrong_choice_names_its_cause(columns, error, message):
    with pytest.raises(error, match=message):
        pk.RBF([1, 2]).on(columns)(X)


CALLS = {
    "matrix": lambda x, w, kernel: kernel(x, x[:2]),
    "diag": lambda x, w, kernel: kernel.diag(x),
    "kernel_logsumexp": lambda x, w, kernel: pk.kernel_logsumexp(x, None, kernel, bias=w),
    "mmd2 with a weight of 0": lambda x, w, kernel: pk.mmd2(x, x[:3] + 1, kernel, x_weights=w),
    "gp_log_likelihood": lambda x, w, kernel: pk.gp_log_likelihood(x, w, kernel, 0.5),
}


@pytest.mark.parametrize("name", CALLS)
def test_nan_in_an_unused_column_has_no_effect(backend, name):
    size = torch.tensor(1.5, requires_grad=True)
    kernel = pk.Matern(size).on([1, 3]) * pk.Periodic(period=size).on(-1) + size

    def results(unused):
        leaves = X.index_fill(1, torch.tensor([0, 2]), unused).requires_grad_(), torch.arange(6.0).requires_grad_()
        result = CALLS[name](*leaves, kernel)
        return result, *torch.autograd.grad(result.sum(), (*leaves, size), materialize_grads=True)

    found = results(math.nan)
    assert_close(found, results(0.0), rtol=0, atol=0)
    assert not found[1][:, [0, 2]].any()
