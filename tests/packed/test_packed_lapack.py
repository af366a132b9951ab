"""The layout and the linear algebra, against LAPACK's routines for rectangular full packed matrices."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import oracle
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import lapack
from torch.testing import assert_close

import pairkit as pk
from pairkit.packed import _layout, _routines

RFP = {"transr": "N", "uplo": "L"}


def positive_definite(*shape, dtype=torch.float64):
    root = torch.randn(*shape, shape[-1], dtype=torch.float64)
    return (root @ root.mT / max(shape[-1], 1) + torch.eye(shape[-1])).to(dtype)


def lapack_packed(dense):
    return lapack.dtrttf(dense.double().numpy(), **RFP)[0]


def assert_near(actual, expected, epsilons=64):
    oracle.assert_within(actual, expected, epsilons * oracle.eps(actual.dtype) * np.abs(expected).max())


def check_against_lapack(n, dtype):
    dense, b = positive_definite(n, dtype=dtype), torch.randn(n, 3, dtype=dtype)
    matrix = pk.PackedSymmetric.from_dense(dense.tril())
    assert np.array_equal(matrix.data, lapack_packed(dense))
    assert torch.equal(matrix.to_dense(), dense.tril() + dense.tril(-1).mT)
    assert_near(matrix @ b, oracle.matmul(oracle.wide(matrix.to_dense()), oracle.wide(b)))
    expected = lapack.dpftrf(n, lapack_packed(dense), **RFP)[0]
    lower = lapack.dtfttr(n, expected, **RFP)[0]
    factor = matrix.cholesky()
    assert_near(factor.lower(), np.tril(lower))
    assert_near(factor.solve(b), lapack.dpftrs(n, expected, b.double().numpy(), **RFP)[0])
    assert_near(factor.solve_lower(b), lapack.dtrtrs(lower, b.double().numpy(), lower=1)[0])
    assert_near(factor.inverse().data, lapack.dpftri(n, expected, **RFP)[0])
    oracle.assert_within(factor.logdet(), 2 * np.log(lower.diagonal()).sum(), 8 * n * oracle.eps(dtype))


@pytest.mark.parametrize("sample", json.loads(Path(__file__).with_name("stored_sample.json").read_text()))
def test_stored_sample(sample):
    """Users save `data`, so every release must read this file as it stands."""
    assert pk.PackedSymmetric(sample["data"]).to_dense().tolist() == sample["dense"]
    assert pk.PackedSymmetric.from_dense(sample["dense"]).data.tolist() == sample["data"]


@pytest.mark.parametrize("dtype", oracle.FLOATS)
@pytest.mark.parametrize("n", [1, 2, 3, 4, 31, 32, 401, 402])
def test_against_lapack(engine, n, dtype):
    check_against_lapack(n, dtype)


@settings(max_examples=20)
@given(st.integers(1, 40), st.integers(1, 9), st.sampled_from(oracle.FLOATS))
def test_any_order_and_panel_width(engine, n, width, dtype):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_layout, "PANEL", width)
        check_against_lapack(n, dtype)


@pytest.mark.parametrize("dtype", oracle.FLOATS)
@pytest.mark.parametrize(("n", "d"), [(1, 1), (2, 3), (9, 200), (26, 1), (301, 3), (270, 70)])
def test_kernels_write_the_layout(engine, n, d, dtype):
    x, noise = 1000 + torch.randn(n, d, dtype=dtype), torch.rand(n, dtype=dtype)
    kernel = pk.RBF(d**0.5) + 0.5 * pk.Laplacian(d)
    values = np.exp(-(oracle.distances(x, x) ** 2) / (2 * d)) + np.exp(-oracle.distances(x, x, 1) / d) / 2
    expected = lapack.dtrttf((values + np.diag(oracle.wide(noise))).astype(float), **RFP)[0]
    oracle.assert_within(pk.PackedSymmetric.from_kernel(x, kernel, noise).data, expected, 48 * oracle.eps(dtype))


@pytest.mark.parametrize("n", [1, 2, 7, 530, 531])
def test_from_condensed(n):
    x, diagonal = torch.randn(2, n, 2), torch.rand(n)
    matrix = pk.PackedSymmetric.from_condensed(pk.pdist(x), diagonal)
    assert torch.equal(matrix.to_dense(), pk.squareform(pk.pdist(x)) + diagonal.diag())


@pytest.mark.parametrize("order", [1, 4, 5, 6, 11])
def test_failing_minor(order, monkeypatch):
    monkeypatch.setattr(_layout, "PANEL", 4)
    dense = positive_definite(2, 3, 11)
    dense[1, 2, order - 1, order - 1] = -1
    assert lapack.dpftrf(11, lapack_packed(dense[1, 2]), **RFP)[1] == order
    with pytest.raises(torch.linalg.LinAlgError, match=rf"index \(1, 2\).* order {order} "):
        pk.PackedSymmetric.from_dense(dense).cholesky()


def test_ill_conditioned_factor_is_backward_stable(engine):
    matrix = pk.PackedSymmetric.from_kernel(torch.linspace(0, 30, 700).unsqueeze(-1), pk.RBF(), 1e-4)
    lower = matrix.cholesky().lower().double()
    assert_close(lower @ lower.mT, matrix.to_dense().double(), rtol=0, atol=16 * oracle.eps(torch.float32))


def test_lowered_matmul_precision_is_ignored(request):
    matrix, b = pk.PackedSymmetric.from_dense(positive_definite(300, dtype=torch.float32)), torch.randn(300, 64)
    expected = matrix.cholesky().solve(b)
    matmul = torch.backends.mkldnn.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "bf16"
    assert torch.equal(matrix.cholesky().solve(b), expected)
    assert matmul.fp32_precision == "bf16"


def test_an_inherited_matmul_precision_stays_inherited(request):
    matmul = torch.backends.mkldnn.matmul
    for level in (matmul, torch.backends):
        request.addfinalizer(partial(setattr, level, "fp32_precision", level.fp32_precision))
    matmul.fp32_precision, torch.backends.fp32_precision = "none", "tf32"
    pk.PackedSymmetric.from_dense(torch.eye(3)).cholesky()
    assert matmul.fp32_precision == "tf32"
    torch.backends.fp32_precision = "ieee"
    assert matmul.fp32_precision == "ieee"


def test_the_condensed_order_is_read_without_looking_at_values():
    n = 2 * _layout.PANEL + 3
    i, j = np.triu_indices(n, 1)
    square = torch.randn(2, n, n)
    data = pk.PackedSymmetric.from_dense(square).data
    assert np.array_equal(_routines.to_condensed(n, data), square.mT.numpy()[:, i, j])
    # A meta tensor refuses whatever would make a device synchronise.
    assert _routines.to_condensed(n, data.to("meta")).shape == (2, n * (n - 1) // 2)
