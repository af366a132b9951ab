"""Metrics that count bits, against NumPy's integers."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from metric_cases import BOOLEAN, assert_agrees, reference
from torch.testing import assert_close

import pairkit as pk

INTEGERS = [np.uint8, np.int8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]


def packed(rows, width, dtype=np.uint8):
    return torch.randint(256, (rows, width * np.dtype(dtype).itemsize), dtype=torch.uint8).numpy().view(dtype)


def differing_bits(x, y):
    return torch.from_numpy(np.unpackbits((x[:, None] ^ y).view(np.uint8), -1).sum(-1).astype(np.float32))


def assert_counts(x, y, expected, metric, k):
    assert torch.equal(pk.cdist(x, y, metric=metric), expected)
    wanted = expected.sort(stable=True)
    for found in (pk.knn(x, y, k, metric=metric), pk.Index(y, metric=metric).knn(x, k)):
        assert_close(tuple(found), (wanted.values[:, :k], wanted.indices[:, :k]), rtol=0, atol=0)


@given(st.integers(1, 70), st.integers(1, 150), st.integers(1, 40), st.sampled_from(INTEGERS), st.floats(0, 1))
def test_packed_rows(isa, n, m, width, dtype, share):
    x, y = packed(n, width, dtype), packed(m, width, dtype)
    assert_counts(x, y, differing_bits(x, y), "bit_hamming", 1 + int(share * (m - 1)))
    assert torch.equal(pk.pdist(y, metric="bit_hamming"), differing_bits(y, y)[np.triu_indices(m, 1)])
    assert torch.equal(pk.cdist(y, metric="bit_hamming"), differing_bits(y, y))


@pytest.mark.parametrize("width", [124, 128, 249, 9000])
def test_every_bit_differs(engine, width):
    x = np.repeat(np.array([[0], [255]] * 10, np.uint8), width, 1)
    assert_counts(x, x.copy(), differing_bits(x, x), "bit_hamming", 15)


@pytest.mark.parametrize("dtype", [np.uint8, np.int32])
def test_packed_rows_as_users_have_them(backend, dtype):
    x, y = packed(9, 5, dtype), packed(40, 5, dtype)
    expected, tensors = differing_bits(x, y), (torch.from_numpy(x), torch.from_numpy(y))
    strided = tensors[0].T.contiguous().T, tensors[1].repeat_interleave(2, 1)[:, ::2]
    for pair in [strided, (x, tensors[1]), (np.asfortranarray(x), y)]:
        assert_counts(*pair, expected, "bit_hamming", 3)
    assert_counts(x[:, 1:2], y[:, 1:2], differing_bits(x[:, 1:2], y[:, 1:2]), "bit_hamming", 3)
    assert pk.cdist([[1, 7]], [[2, 0], [-1, 7]], metric="bit_hamming").tolist() == [[5, 63]]
    assert pk.cdist([[True, False]], [[False, True]], metric="bit_hamming").item() == 2
    assert torch.equal(pk.cdist(x[:, :0], y[:, :0], metric="bit_hamming"), torch.zeros(9, 40))
    assert pk.knn(x[:0], y, 2, metric="bit_hamming").indices.shape == (0, 2)


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int64, np.uint64])
def test_packed_rows_in_batches_and_modes(dtype):
    x, y = (torch.from_numpy(packed(rows, 3, dtype)) for rows in (12, 20))
    expected = differing_bits(x.numpy(), y.numpy()).view(3, 4, 20).sort(stable=True)

    def search(x):
        return tuple(pk.knn(x, y, 20, metric="bit_hamming"))

    for run in (search, torch.vmap(search), torch.compile(search, fullgraph=True, backend="aot_eager")):
        assert_close(run(x.view(3, 4, 3)), tuple(expected), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("x", "y", "options", "error", "message"),
    [
        (torch.ones(2, 3), None, {}, TypeError, "x1 has dtype torch.float32; .*packbits"),
        (packed(2, 8), packed(2, 1, np.int64), {}, TypeError, "packed alike"),
        (packed(2, 3, np.int64), packed(2, 1, np.int64), {}, ValueError, "x1 has 3 columns and x2 has 1"),
        (packed(1, 3, np.int64)[0], None, {}, ValueError, r"x1 has shape \(3,\)"),
        (packed(2, 3), None, {"w": [1, 1, 1]}, ValueError, "takes none of w"),
    ],
)
def test_wrong_packed_rows(x, y, options, error, message):
    with pytest.raises(error, match=message):
        pk.cdist(x, y, metric="bit_hamming", **options)


@given(
    st.sampled_from([*BOOLEAN, "hamming"]),
    st.sampled_from([1, 3, 40]),
    st.integers(1, 90),
    st.sampled_from([1, 7, 63, 64, 65, 200, 1030]),
    st.sampled_from([0.01, 0.5, 0.99]),
    st.lists(
        st.sampled_from([torch.bool, torch.bool, torch.uint8, torch.float16, torch.float64]), min_size=2, max_size=2
    ),
)
def test_truth_values_of_any_dtype(isa, name, n, m, d, density, dtypes):
    x, y = (torch.rand(rows, d) < density for rows in (n, m))
    given_x, given_y = x.to(dtypes[0]), y.to(dtypes[1])
    for pair in [(given_x, given_y), (given_x.T.contiguous().T, given_y.repeat_interleave(2, 1)[:, ::2])]:
        assert_agrees(pk.cdist(*pair, metric=name), reference(x, y, name), name)
    assert_agrees(pk.pdist(given_y, metric=name), reference(y, None, name), name)
    wide = torch.promote_types(given_x.dtype, given_y.dtype)
    expected = pk.cdist(x.to(torch.promote_types(wide, torch.float32)), y, metric=name).sort(stable=True).indices
    for k in {1, min(m, 9), m}:
        assert torch.equal(pk.knn(given_x, given_y, k, metric=name).indices, expected[:, :k])
        assert torch.equal(pk.Index(given_y, metric=name).knn(given_x, k).indices, expected[:, :k])


def test_booleans_under_a_default_of_float64(backend):
    x = torch.rand(6, 21) < 0.5
    torch.set_default_dtype(torch.float64)
    try:
        found = {name: pk.cdist(x[:2], x, metric=name) for name in ("hamming", "jaccard", "bit_hamming")}
    finally:
        torch.set_default_dtype(torch.float32)
    assert {result.dtype for result in found.values()} == {torch.float64}
    assert_agrees(found["jaccard"], reference(x[:2], x, "jaccard"), "jaccard")
    assert_agrees(found["hamming"], found["bit_hamming"] / 21, "hamming")
