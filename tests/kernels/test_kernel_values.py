"""Kernels as immutable values: what they were made with, their equality, their text and their pickles."""

import copy
import doctest
import inspect
import pickle

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import pairkit as pk
from pairkit._kernels import algebra

A, B, C = pk.RBF(2.0), pk.Periodic([1, 2], period=3), pk.Polynomial(2)
X = torch.arange(8.0).view(4, 2).sin()
DISTINCT = [
    A,
    B,
    pk.Periodic([1, 2], period=4),
    A * B,
    A * (2 * B),
    2 * (A * B) * C,
    2 * (3 * A),
    A + 1,
    1 + (2 + (3 + A)),
    (A + 1) * (B + C),
    A + 1 * B + C,
    A.on(0),
    A.on(slice(1)),
    (2 * A).on([1, 0]).on([1, 1]),
    (A * B).on([1, 0]),
    [[[2.0]]] * A + [[[1.0]]],
]


@pytest.mark.parametrize("kernel", DISTINCT, ids=repr)
def test_copies_are_equal_and_no_others(kernel):
    kernel(X)
    for same in (eval(repr(kernel), vars(pk)), pickle.loads(pickle.dumps(kernel)), copy.deepcopy(kernel)):
        assert (same, hash(same), repr(same)) == (kernel, hash(kernel), repr(kernel))
        assert torch.equal(same(X), kernel(X))
    assert DISTINCT.count(kernel) == 1


def test_grouping_does_not_matter():
    assert (A * B) * C == A * (B * C) and (A + 1) + B == A + (1 + B) and A + 0 is A


@pytest.mark.parametrize("constant", [2, np.float32(2), np.full((1, 1), 2), torch.tensor(2.0), [[2.0]]], ids=repr)
def test_a_constant_goes_on_either_side(constant):
    for kernel in (A + constant, constant + A):
        assert_close(kernel(X), A(X) + 2)


def test_what_a_kernel_was_made_with():
    tensor = torch.ones(2)
    assert (A.lengthscale, A.gamma, B.lengthscale, B.period, A.parts) == (2, None, (1, 2), 3, ())
    assert (C.degree, C.gamma, C.coef0, pk.Matern(nu=0.5).nu, pk.RationalQuadratic(alpha=3).alpha) == (
        2,
        None,
        1,
        0.5,
        3,
    )
    wrapped = 3 * pk.Laplacian(tensor).on(slice(2))
    assert wrapped.lengthscale is tensor and (wrapped.scale, wrapped.columns) == (3, slice(None, 2, 1))
    product, constant = (A * B * C + 4).parts
    assert product.parts == (A, B, C) and constant.constant == 4


@pytest.mark.parametrize(
    ("read", "message"),
    [
        (lambda: A.period, "'RBF' object has no attribute 'period'"),
        (lambda: (A + B).lengthscale, r"a sum has no lengthscale; read those of its \.parts"),
        (lambda: (2 * (A * B)).period, "a product has no period"),
        (lambda: setattr(B, "period", 1.0), "immutable"),
        (lambda: setattr(A * B, "parts", ()), "immutable"),
    ],
)
def test_what_cannot_be_read_or_written(read, message):
    with pytest.raises(AttributeError, match=message):
        read()


def test_a_module_that_holds_a_kernel_gains_no_state():
    module = torch.nn.Module()
    module.kernel = torch.nn.Parameter(torch.ones(())) * A * B + 1
    assert not module.state_dict()


def test_the_examples_of_kernels_methods():
    """doctest passes over them by default, as the class names another module than the one that defines it."""
    runner = doctest.DocTestRunner()
    for test in doctest.DocTestFinder().find(pk.Kernel, module=False, globs={"pk": pk, "torch": torch}):
        runner.run(test)
    assert runner.failures == 0 and runner.tries == inspect.getsource(algebra).count(">>>")
