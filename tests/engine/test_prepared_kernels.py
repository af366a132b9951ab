"""What a kernel keeps between calls."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close

import pairkit as pk
from pairkit._kernels import prepared
from pairkit._kernels.summands import Summand
from pairkit._pairs.measures import Canberra
from pairkit._pairs.terms import Exponential

X = torch.arange(8.0).view(4, 2) / 4


def test_equal_kernels_are_lowered_once_for_each_width(monkeypatch):
    widths, lower = [], prepared.lower
    monkeypatch.setattr(
        prepared, "lower", lambda summands, x, *rest: widths.append(x.shape[-1]) or lower(summands, x, *rest)
    )
    prepared._fixed.cache_clear()
    for x in (X, X[:3], X[:, :1], X.double()):
        kernel = pk.RBF(3.0) + pk.Polynomial()
        expected = (-torch.cdist(x, x).square() / 18).exp() + (x @ x.T / x.shape[1] + 1) ** 3
        assert_close(kernel(x), expected)
        assert_close(pk.kernel_matmul(x, None, x, kernel), expected @ x)
        assert_close(pk.mmd2(x[:1], x[1:2], kernel), expected[0, 0] + expected[1, 1] - 2 * expected[0, 1])
    assert widths == [2, 1]


def test_a_tensor_parameter_is_read_at_every_call():
    lengthscale = torch.tensor(1.0)
    kernel = pk.RBF(lengthscale)
    assert_close(kernel(X), pk.RBF(1.0)(X))
    lengthscale.fill_(2)
    assert_close(kernel(X), pk.RBF(2.0)(X))


def test_use_does_not_change_what_is_stored():
    kernel = 2 * pk.Matern(nu=1.5)
    unused = pickle.dumps(kernel)
    kernel(X)
    assert pickle.dumps(kernel) == unused


def test_a_kernel_that_is_defined_anew():
    kernel = pk.RBF(1.0)
    kernel(X)
    kernel.__init__(3.0)
    assert torch.equal(kernel(X), pk.RBF(3.0)(X))


def test_a_measure_with_no_degree_is_refused():
    kernel = pk.RBF()
    kernel._define((), Summand(Canberra, Exponential(), 1.0, 2.0))
    with pytest.raises(NotImplementedError, match="Canberra declares no degree"):
        kernel(X)


class OwnState(pk.Matern):
    def __getstate__(self):
        return vars(self)

    def __setstate__(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda kernel: pickle.loads(pickle.dumps(kernel))])
def test_a_subclass_that_restores_its_own_state(duplicate):
    kernel = OwnState(torch.tensor([1.0, 2.0]), nu=3.5)
    assert_close(kernel(X), duplicate(kernel)(X), rtol=0, atol=0)
    assert b"PreparedKernel" not in pickle.dumps(kernel)
