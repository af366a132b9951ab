"""Kernels as values, the forms that arguments may take, the errors, and the progress bar."""

import copy
import math
import pickle
import sys

import naive
import numpy as np
import pytest
import torch
import tqdm.auto

import pairkit as pk
from pairkit._backends import cpu

X, Y = torch.arange(10.0).view(5, 2), torch.ones(4, 2)
LABELS, K = [0, 1, 0, 1, 1], pk.RBF()

VALUE_ERRORS = {
    "lengthscale has the value 0": lambda: pk.RBF(0),
    "lengthscale has the value -1": lambda: pk.Matern([1, -1]),
    "lengthscale has the value inf": lambda: pk.Laplacian(math.inf),
    "lengthscale is beyond the range of float64": lambda: pk.RBF(10**400),
    "lengthscale has the value nan": lambda: pk.RBF(torch.tensor([1, math.nan])),
    r"lengthscale has shape \(2, 2\)": lambda: pk.RBF(torch.ones(2, 2)),
    "lengthscale has 3 entries": lambda: pk.RBF([1, 2, 3])(X),
    "lengthscale and gamma were both given": lambda: pk.RBF(1, gamma=1),
    "gamma has the value 0": lambda: pk.RBF(gamma=0),
    r"gamma has shape \(2,\)": lambda: pk.RBF(gamma=[1, 2]),
    "alpha has the value -1": lambda: pk.RationalQuadratic(alpha=-1),
    "coef0 has the value -1": lambda: pk.Polynomial(coef0=-1),
    "scale has the value -2": lambda: -2 * K,
    "constant has the value -1": lambda: K + -1,
    r"constant has shape \(2,\)": lambda: K + torch.ones(2),
    "nu is 2.0": lambda: pk.Matern(nu=2),
    "nu is 21.5": lambda: pk.Matern(nu=21.5),
    "nu is nan": lambda: pk.Matern(nu=math.nan),
    "degree is 0": lambda: pk.Polynomial(0),
    "degree is 1025": lambda: pk.Polynomial(1025),
    "must broadcast.*lengthscale": lambda: pk.RBF(torch.ones(3, 1, 1))(X.expand(2, 5, 2)),
    "must have the same width": lambda: K(X, Y.T),
    r"v has shape \(5,\)": lambda: pk.kernel_matmul(X, Y, X[:, 0], K),
    "must broadcast.*v has": lambda: pk.kernel_matmul(X.expand(2, 5, 2), Y, torch.ones(3, 4, 1), K),
    r"bias has shape \(5,\)": lambda: pk.kernel_logsumexp(X, Y, K, bias=X[:, 0]),
    "a logarithm needs": lambda: pk.kernel_logsumexp(X, Y, K + pk.Energy()),
    "x has 0 rows": lambda: pk.mmd2(X[:0], Y, K),
    "y has 1 rows; the unbiased": lambda: pk.mmd2(X, Y[:1], K, unbiased=True),
    r"x has shape \(\)": lambda: pk.mmd2(X[0, 0], Y, K),
    "x_weights has the value -1": lambda: pk.mmd2(X, Y, K, x_weights=[1, 1, -1, 1, 1]),
    "y_weights has the value nan": lambda: pk.mmd2(X, Y, K, y_weights=[1, 1, math.nan, 1]),
    r"y_weights has shape \(5,\)": lambda: pk.mmd2(X, Y, K, y_weights=LABELS),
    "at least 1 weights above zero": lambda: pk.mmd2(X, Y, K, y_weights=[0, 0, 0, 0]),
    "at least 2 weights above zero": lambda: pk.mmd2(X, Y, K, unbiased=True, y_weights=[0, 3, 0, 0]),
    r"groups has shape \(4,\)": lambda: pk.grouped_mmd2(X, LABELS[:4], K),
    r"groups has shape \(5, 2, 1\)": lambda: pk.grouped_mmd2(X, X[..., None], K),
    r"strata has shape \(4, 2\)": lambda: pk.grouped_mmd2(X, LABELS, K, strata=Y),
    "groups holds NaN": lambda: pk.grouped_mmd2(X, [math.nan] * 5, K),
    r"z has shape \(1, 5, 2\)": lambda: pk.grouped_mmd2(X[None], LABELS, K),
    r"z has shape \(0, 2\)": lambda: pk.grouped_mmd2(X[:0], [], K),
    "x has 1 rows": lambda: pk.mmd_test(X[:1], Y),
    "permutations is 0": lambda: pk.mmd_test(X, Y, permutations=0),
    "x and y have batch shape": lambda: pk.mmd_test(X[None], Y),
    "kernel has batch shape": lambda: pk.mmd_test(X, Y, pk.RBF(torch.ones(3, 1, 1))),
    "median distance needs at least 2": lambda: pk.median_distance(X[:1]),
}

TYPE_ERRORS = {
    "kernel is 'rbf'": lambda: pk.mmd2(X, Y, "rbf"),
    "kernel is <class": lambda: pk.kernel_matmul(X, X, X, pk.RBF),
    "kernel is None": lambda: pk.grouped_mmd2(X, LABELS, None),
    "Kernel is for annotations": lambda: pk.Kernel(),
    "scale is a str": lambda: K * "rbf",
    "unsupported operand": lambda: K + "rbf",
    "unsupported operand.* for -": lambda: K - 1,
    "lengthscale is a str": lambda: pk.RBF("median"),
    "lengthscale has dtype torch.complex64": lambda: pk.RBF(torch.tensor(1j)),
    "degree is 2.5": lambda: pk.Polynomial(2.5),
    "y is None": lambda: pk.mmd2(X, None),
    "permutations is 9.5": lambda: pk.mmd_test(X, Y, permutations=9.5),
    "generator is 3": lambda: pk.mmd_test(X, Y, generator=3),
}


@pytest.mark.parametrize("message", [*VALUE_ERRORS, *TYPE_ERRORS])
def test_a_wrong_call_names_its_cause(message):
    with pytest.raises(ValueError if message in VALUE_ERRORS else TypeError, match=message):
        (VALUE_ERRORS | TYPE_ERRORS)[message]()


@pytest.mark.parametrize(
    "call",
    [
        pk.RBF,
        pk.RBF(1e30),
        pk.RationalQuadratic(),
        pk.Periodic(),
        pk.Matern() * pk.Laplacian(),
        pk.RBF().on([1, 0]),
        pk.RBF().diag,
        lambda freed: pk.grouped_mmd2(freed, [0], K),
        pk.median_distance,
    ],
)
def test_freed_storage_is_refused(call):
    freed = torch.ones(1, 2, dtype=torch.float16)
    freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage"):
        call(freed)


def test_a_tensor_parameter_is_held_by_reference_and_checked_at_each_call():
    lengthscale = torch.tensor(1.0)
    kernel = pk.RBF(lengthscale)
    kernel(X)
    lengthscale.fill_(2)
    assert torch.equal(kernel(X), pk.RBF(2)(X))
    lengthscale.fill_(-1)
    with pytest.raises(ValueError, match="lengthscale has the value -1"):
        kernel(X)


def test_an_invalid_parameter_that_cannot_be_checked_gives_nan():
    values = torch.vmap(lambda lengthscale: pk.RBF(lengthscale)(X, Y))(torch.tensor([1.0, -1.0]))
    assert values.isnan().flatten(1).float().mean(1).tolist() == [0, 1]


def test_a_cpu_scalar_reaches_another_device_checked_and_without_a_copy(monkeypatch):
    x, value, to = X.to("meta"), torch.tensor(2.0), torch.Tensor.to

    def refusing_the_host(tensor, *args, **options):
        assert not tensor.is_cpu
        return to(tensor, *args, **options)

    monkeypatch.setattr(torch.Tensor, "to", refusing_the_host)
    kernel = pk.RBF(value)
    calls = [lambda: kernel(x), lambda: pk.PackedSymmetric.from_kernel(x, K, value).data]
    assert all(call().is_meta for call in calls)
    value.fill_(-1)
    for call in calls:
        with pytest.raises(ValueError, match="has the value -1"):
            call()


def test_kernels_are_immutable_values():
    array = np.array([1.0, 2.0])
    kernel = np.float32(2) * (pk.Matern(array, nu=1.5) + pk.Polynomial(2)) + pk.Energy()
    array[0] = 5
    assert repr(kernel) == "2.0 * (Matern(lengthscale=(1.0, 2.0), nu=1.5) + Polynomial(degree=2, coef0=1.0)) + Energy()"
    assert len({kernel, copy.deepcopy(kernel), pickle.loads(pickle.dumps(kernel))}) == 1
    assert pk.RBF(torch.ones(1)) != pk.RBF(torch.ones(1))
    with pytest.raises(AttributeError, match="immutable"):
        kernel.lengthscale = 3


def test_terms_that_share_a_distance_share_a_pass(monkeypatch):
    operations, forward, ard = [], cpu.forward, torch.tensor([1.0, 2.0])
    monkeypatch.setattr(cpu, "forward", lambda first, *rest: operations.append(first) or forward(first, *rest))
    pk.kernel_matmul(X, Y, Y, sum(pk.RBF(gamma=10.0**power) for power in range(-3, 4)))
    (pk.RBF(ard) + pk.Laplacian() + 2 * pk.Matern(ard) + pk.Matern(ard[0]) + pk.RationalQuadratic())(X)
    assert [len(operation.profile.terms) for operation in operations] == [7, 2, 1, 2]


@pytest.mark.parametrize("shape", [(1,), (1, 2), (3, 1, 1), (3, 1, 2), (2, 1, 1, 2)])
def test_batched_parameters(backend, shape):
    x, y = torch.randn(3, 5, 2).double(), torch.randn(4, 2).double()
    lengthscale, scale = ((1 + torch.rand(size).double()).requires_grad_() for size in (shape, (3, 1, 1)))
    ours = (scale * pk.Matern(lengthscale))(x, y)
    expected = scale * naive.matern52(x, y, lengthscale.unsqueeze(-2) if len(shape) > 1 else lengthscale)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(k.sum(), (lengthscale, scale)) for k in (ours, expected)))


def test_input_as_users_have_it(backend):
    x, kernel = torch.randint(5, (6, 4)), pk.RationalQuadratic(torch.arange(1, 5)) + pk.Polynomial()
    expected = kernel(x.double())
    for points in (x, x.tolist(), x.numpy(), x.float().T.contiguous().T, x.float().repeat_interleave(2, 1)[:, ::2]):
        torch.testing.assert_close(kernel(points), expected.float())
    assert pk.RBF()([[1_700_000_000]], [[1_700_000_001]]).item() == pytest.approx(math.exp(-0.5))


@pytest.mark.parametrize("shape", [(0, 3), (0, 4, 3), (4, 0)])
def test_empty_dimensions(backend, shape):
    x, lengthscale = torch.ones(shape, requires_grad=True), torch.ones(shape[-1], requires_grad=True)
    values = (pk.RationalQuadratic(lengthscale) + pk.Polynomial())(x)
    assert torch.equal(values, torch.full((*shape[:-1], shape[-2]), 2.0))
    values.sum().backward()
    assert x.grad.shape == shape
    assert torch.equal(lengthscale.grad, torch.zeros(shape[-1]))


WITH_PROGRESS = {
    "kernel_matmul": lambda x, kernel, **options: pk.kernel_matmul(x, None, x, kernel, **options),
    "mmd2": lambda x, kernel, **options: pk.mmd2(x[:100], x[100:], kernel, **options),
    "mmd_test": lambda x, kernel, **options: pk.mmd_test(x[:100], x[100:], kernel, permutations=1, **options)[0],
}


@pytest.mark.parametrize("name", WITH_PROGRESS)
def test_progress_shows_a_bar_that_ends_full(backend, name, monkeypatch, capsys):
    x, kernel, bar = torch.randn(300, 2), pk.RBF() + pk.Laplacian(), tqdm.auto.tqdm
    monkeypatch.setattr(tqdm.auto, "tqdm", lambda **options: bar(**options | {"delay": 0}))
    expected = WITH_PROGRESS[name](x, kernel)
    assert capsys.readouterr().err == ""
    torch.testing.assert_close(WITH_PROGRESS[name](x, kernel, progress=True), expected)
    assert f"{name}: 100%" in capsys.readouterr().err


def test_progress_moves_during_one_long_pass(monkeypatch):
    shares = []

    def stop_at_the_first_report(self, step):
        shares.append(step)
        raise KeyboardInterrupt

    monkeypatch.setattr(tqdm.auto.tqdm, "update", stop_at_the_first_report)
    with pytest.raises(KeyboardInterrupt):
        pk.mmd2(*torch.zeros(2, 200_000, 1), K, progress=True)
    assert 0 < shares[0] < 1


def test_progress_without_tqdm_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "tqdm.auto", None)
    with pytest.raises(ImportError, match="progress"):
        pk.mmd2(X, Y, K, progress=True)
