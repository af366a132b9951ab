"""Batches, input as users have it, overwriting and refusals."""

import pickle

import numpy as np
import pytest
import torch
from footprint import peak_mib
from torch.testing import assert_close

import pairkit as pk
from pairkit import PackedSymmetric
from pairkit.packed import _layout

A = [[4, 2, 0], [2, 5, 1], [0, 1, 6]]


def covariance(*shape):
    root = torch.randn(*shape, shape[-1], dtype=torch.float64)
    return root @ root.mT + torch.eye(shape[-1])


def results(matrix, b):
    factor = matrix.cholesky()
    return (
        matrix @ b,
        factor.solve(b),
        factor.logdet(),
        factor.inverse().to_dense(),
        factor.solve_lower(b),
        factor.lower(),
    )


def dense_results(a, b):
    a = a.tril() + a.tril(-1).mT
    lower = torch.linalg.cholesky(a)
    return a @ b, a.inverse() @ b, a.logdet(), a.inverse(), lower.inverse() @ b, lower


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize(
    ("shape", "b_shape"),
    [
        ((11,), (11,)),
        ((10,), (2, 3, 10, 2)),
        ((2, 1, 11), (4, 1, 3, 11, 2)),
        ((2, 3, 10), (10,)),
        ((1, 7), (7, 1)),
        ((0, 4), (4, 2)),
        ((4,), (0, 4, 2)),
        ((2, 4), (4, 0)),
        ((2, 0), (0, 2)),
    ],
)
def test_batches_and_their_gradients(shape, b_shape, backend, monkeypatch):
    monkeypatch.setattr(_layout, "PANEL", 4)
    a, b = covariance(*shape).requires_grad_(), torch.randn(b_shape, dtype=torch.float64, requires_grad=True)
    with pk.backend(backend):
        for ours, expected in zip(results(PackedSymmetric.from_dense(a), b), dense_results(a, b), strict=True):
            assert_close(ours, expected)
            upstream, options = torch.randn_like(expected), {"retain_graph": True, "materialize_grads": True}
            assert_close(*(torch.autograd.grad(value, (a, b), upstream, **options) for value in (ours, expected)))


def test_strided_data():
    data, b = PackedSymmetric.from_dense(covariance(2, 6)).data, torch.randn(3, 6, dtype=torch.float64).mT
    expected = results(PackedSymmetric(data), b.contiguous())
    for strided in (data.mT.contiguous().mT, data.repeat_interleave(2, -1)[..., ::2]):
        assert_close(results(PackedSymmetric(strided), b), expected)
        assert_close(PackedSymmetric(strided).cholesky(overwrite=True).lower(), expected[-1])
    assert_close(PackedSymmetric(data[0].expand(3, -1)).cholesky(overwrite=True).lower()[2], expected[-1][0])


@pytest.mark.parametrize(
    ("a", "dtype"),
    [
        (A, torch.float32),
        (np.array(A, dtype=float)[::-1, ::-1][::-1, ::-1], torch.float64),
        (torch.tensor(A, dtype=torch.uint8), torch.float32),
        (torch.tensor(A, dtype=torch.float16), torch.float16),
        (torch.tensor(A, dtype=torch.bfloat16), torch.bfloat16),
    ],
)
def test_other_types(a, dtype):
    expected = dense_results(torch.tensor(A, dtype=torch.float64), torch.tensor([1, 2, 3.0], dtype=torch.float64))
    assert_close(results(PackedSymmetric.from_dense(a), [1, 2, 3]), [value.to(dtype) for value in expected])


def test_integer_points_lose_nothing():
    times = torch.tensor([[1_700_000_000], [1_700_000_001]])
    assert_close(PackedSymmetric.from_kernel(times, pk.RBF(), 0.5).data, torch.tensor([1.5, 1.5, 0.60653066]))


def test_pickling():
    matrix = PackedSymmetric.from_dense(covariance(5))
    copy, factor = pickle.loads(pickle.dumps((matrix, matrix.cholesky())))
    assert torch.equal(copy.cholesky().lower(), factor.lower())


def test_only_overwrite_changes_the_data():
    matrix = PackedSymmetric.from_dense(covariance(9))
    data, before = matrix.data, matrix.data.clone()
    expected = results(matrix, torch.ones(9))[-1]
    assert torch.equal(data, before)
    assert torch.equal(matrix.cholesky(overwrite=True).lower(), expected)
    assert torch.equal(data, PackedSymmetric.from_dense(expected).data)
    for use in (lambda: matrix.data, matrix.to_dense, matrix.cholesky, lambda: matrix @ torch.ones(9)):
        with pytest.raises(ValueError, match="overwrite=True"):
            use()


def test_overwriting_cannot_corrupt_a_gradient():
    leaf = PackedSymmetric.from_dense(covariance(2, 4)).data.requires_grad_()
    for data in (leaf, leaf[0]):
        with pytest.raises(ValueError, match="leaf"):
            PackedSymmetric(data).cholesky(overwrite=True)
    matrix = PackedSymmetric(leaf.clone())
    product = matrix @ torch.ones(4, requires_grad=True)
    matrix.cholesky(overwrite=True)
    with pytest.raises(RuntimeError, match="inplace"):
        product.sum().backward()


def solve_in_place(n):
    matrix = PackedSymmetric.from_kernel(torch.rand(n, 3), pk.Matern(), 1.0)
    PackedSymmetric.from_dense(torch.eye(600)).cholesky()
    return lambda: matrix.cholesky(overwrite=True).solve(torch.ones(n))


def test_overwriting_needs_no_second_matrix():
    size = 5000 * 5001 / 2 * 4 / 2**20
    assert peak_mib(solve_in_place, 5000) < size / 2


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: PackedSymmetric(torch.ones(4)), ValueError, r"data has shape \(4,\)"),
        (lambda: PackedSymmetric(1.0), ValueError, "data has shape"),
        (lambda: PackedSymmetric(torch.ones(3) * 1j), TypeError, "data has dtype"),
        (lambda: PackedSymmetric.from_dense(torch.ones(2, 3)), ValueError, "a has shape"),
        (lambda: PackedSymmetric.from_dense(torch.eye(2).to_sparse()), TypeError, "sparse"),
        (lambda: PackedSymmetric.from_condensed(torch.ones(2), 0), ValueError, "condensed has shape"),
        (lambda: PackedSymmetric.from_condensed(torch.ones(3), [1, 2]), ValueError, "diagonal has shape"),
        (lambda: PackedSymmetric.from_kernel(torch.ones(3), pk.RBF()), ValueError, "x has shape"),
        (lambda: PackedSymmetric.from_kernel(A, "rbf"), TypeError, "kernel is"),
        (lambda: PackedSymmetric.from_kernel(A, pk.RBF(), -1), ValueError, "noise has the value -1"),
        (lambda: PackedSymmetric.from_kernel(A, pk.RBF(), [1, 1]), ValueError, "noise has shape"),
        (lambda: PackedSymmetric.from_kernel([A, A], pk.RBF(), torch.ones(3, 1)), ValueError, "noise has"),
        (lambda: PackedSymmetric.from_dense(A) @ [1, 2], ValueError, "b has shape"),
        (lambda: PackedSymmetric.from_dense([A, A]) @ torch.ones(3, 3, 1), ValueError, "broadcast"),
        (lambda: PackedSymmetric.from_dense(A) @ torch.ones(3, device="meta"), ValueError, "b is on meta"),
        (lambda: PackedSymmetric([1, 1, float("nan")]).cholesky(), torch.linalg.LinAlgError, "order 2"),
        (lambda: pk.gp_log_likelihood(A, [1, 2], pk.RBF(), 1), ValueError, "y has shape"),
        (lambda: pk.gp_log_likelihood([[0], [0]], [1, 2], pk.RBF(), 0), torch.linalg.LinAlgError, "order 2"),
        (pk.PackedCholesky, TypeError, "annotations"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()
