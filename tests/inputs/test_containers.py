"""Frames, object arrays, lists of rows and read-only memory."""

import array
import gc
from collections import deque

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from scipy.spatial import distance
from torch.testing import assert_close

import pairkit as pk

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X = torch.arange(12.0).view(4, 3)
FRAME = pd.DataFrame({"size": [0.1, 2.5, -1.0], "flag": [True, False, True], "count": [3, 2**53, 7]})
TABLES = {
    "mixed": FRAME,
    "nullable": FRAME.convert_dtypes(),
    "missing": pd.DataFrame({"a": pd.array([1, None, 4], "Int64"), "b": pd.array([True, False, True], "boolean")}),
    "objects": FRAME.to_numpy(object),
}


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
def test_tables_are_read_as_floats(table):
    floats = np.asarray(table.astype(float))
    np.testing.assert_allclose(pk.pdist(table), distance.pdist(floats), 1e-15)
    drawn = pk.choice(table, 3, replace=False).numpy()
    np.testing.assert_array_equal(np.sort(drawn, 0), np.sort(floats, 0))


def test_large_integers_beside_floats_become_floats():
    frame = pd.DataFrame({"size": [1.0, 1.0], "nanoseconds": [1700000000123456789, 1700000100123456789]})
    assert pk.pdist(frame).item() == pk.pdist(frame.astype(object).to_numpy().tolist()).item() == pytest.approx(1e11)
    assert pk.RBF([10**25, 1.0]) == pk.RBF([1e25, 1.0])


@pytest.mark.parametrize("number", [np.float16, np.float32, torch.tensor, lambda value: torch.tensor([value]).half()])
def test_listed_numbers_count_as_float64(number):
    found = pk.cdist([[number(6e4), 0]], [[number(-6e4), number(0.0)]])
    assert (found.item(), found.dtype) == (1.2e5, torch.float64)
    assert pk.choice([number(1.0)]).dtype is torch.float64


def test_other_sequences_are_lists():
    assert pk.choice(array.array("f", [1])).dtype is torch.float64
    assert pk.choice(bytearray([1])).dtype is torch.int64
    assert pk.choice(2, p=deque([torch.tensor(0.0), torch.tensor(1.0, requires_grad=True)])).item() == 1


def test_a_kernel_refuses_a_list_whose_updates_it_would_miss():
    with pytest.raises(TypeError, match=r"lengthscale is a list of tensors.*torch\.stack"):
        pk.RBF([torch.tensor(1.0, requires_grad=True), 2.0])


def test_a_kernel_made_from_a_list_exports():
    class Similarity(torch.nn.Module):
        def forward(self, x):
            return pk.RBF([1.0, 2, 3])(x)

    assert_close(torch.export.export(Similarity(), (X,)).module()(X), pk.RBF()(X / torch.tensor([1, 2, 3])))


def test_integers_beside_float32_keep_their_digits():
    assert sorted(pk.choice([torch.tensor(0.5), 2**24 + 1], 2, False).tolist()) == [0.5, 2**24 + 1]


@pytest.mark.parametrize("number", [0.3 + 0.1j, np.complex128(0.3 + 0.1j)])
def test_complex_numbers_are_exact(number):
    assert pk.choice([number]).item() == pk.choice(np.array([number], object)).item() == 0.3 + 0.1j


def test_numpy_rows_keep_their_dtype():
    assert_close(pk.cdist(list(X.numpy())), torch.cdist(X, X))
    assert pk.choice([np.ones(2, ">f4")]).tolist() == [1, 1]


CALLS = {
    "points": (lambda rows: pk.cdist(rows, X), lambda rows: torch.cdist(rows, X)),
    "v": (lambda rows: pk.kernel_matmul(X, None, rows, pk.Energy()), lambda rows: -torch.cdist(X, X) @ rows),
    "w": (lambda rows: pk.pdist(X, 1, w=list(rows[0])), lambda rows: torch.pdist(X * rows[0], 1)),
}


@pytest.mark.parametrize(("call", "oracle"), CALLS.values(), ids=CALLS)
def test_lists_of_tensors_are_their_stack(call, oracle):
    rows = (5 + torch.rand(4, 3)).requires_grad_()

    def listed(rows):
        return call(list(rows))

    assert_close(listed(rows), oracle(rows))
    assert_close(*(torch.autograd.grad(f(rows).sum(), rows) for f in (listed, oracle)))
    assert_close(torch.func.jacfwd(listed)(rows.detach()), torch.autograd.functional.jacobian(oracle, rows))
    assert_close(torch.vmap(listed)(rows.detach()[None])[0], oracle(rows))
    assert_close(torch.compile(listed, backend="eager", fullgraph=True)(rows), oracle(rows))


def test_tensors_among_numbers_keep_their_gradient():
    a = torch.tensor(6.0, requires_grad=True)
    pk.pdist([[0, 2.0], (3, a)]).backward()
    assert_close(a.grad, torch.tensor(0.8))


def test_a_list_of_tensors_sets_the_device():
    assert pk.cdist(X.numpy(), list(X.to("meta"))).is_meta


@pytest.mark.parametrize("row", [torch.tensor, np.array])
def test_rows_of_weights(row):
    assert pk.multinomial([row([0.0, 1]), row([2.0, 0])], 1).tolist() == [[1], [0]]


def test_a_list_of_weights_compiles():
    draw = torch.compile(lambda p: pk.choice(2, 3, p=list(p)), backend="eager", fullgraph=True)
    assert draw(torch.tensor([0.0, 1])).tolist() == [1, 1, 1]


@pytest.fixture
def mapped(tmp_path):
    """Writing to its result would end the process."""

    def load(values):
        np.save(tmp_path / "array.npy", values)
        return np.load(tmp_path / "array.npy", mmap_mode="r")

    return load


def test_read_only_memory_is_not_copied():
    # A copy would take 8 TB.
    rows = np.broadcast_to(np.arange(4.0), (2**38, 4))
    assert pk.choice(rows, 2).tolist() == [[0, 1, 2, 3]] * 2
    assert pk.choice(pd.DataFrame(rows, copy=False), 2).tolist() == [[0, 1, 2, 3]] * 2


def test_mapped_points_outlive_their_array(mapped):
    x, y = torch.randn(1000, 3).double(), torch.ones(2, 3).double().requires_grad_()
    result = pk.cdist(mapped(x.numpy()), y)
    gc.collect()
    assert_close(*(torch.autograd.grad(d.sum(), y) for d in (result, torch.cdist(x, y))))


def test_read_only_memory_is_never_written(mapped):
    data = mapped(np.tile([10.0, 4, 2], (1000, 1)))
    assert pk.PackedSymmetric(data).cholesky(overwrite=True).lower().tolist() == [[[2, 0], [1, 3]]] * 1000
    packed = pk.PackedSymmetric(data)
    packed.data.mul_(2)
    assert packed.to_dense().tolist() == [[[8, 4], [4, 20]]] * 1000
    sampler = pk.WeightedRandomSampler(data.reshape(-1), 2)
    sampler.weights[1:] = 0
    assert list(sampler) == [0, 0]
    assert data.tolist() == [[10, 4, 2]] * 1000


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (scipy.sparse.csr_matrix(np.eye(2)), r"sparse csr_matrix.*\.toarray\(\)"),
        (scipy.sparse.coo_array(np.eye(2)), r"sparse coo_array.*\.toarray\(\)"),
        (["a", "b"], "strings.*indices"),
        (["1", "2"], "strings"),
        (pd.DataFrame({"size": [1.0], "code": ["2"]}), "strings.*encode"),
        ([1.0, None], "found NoneType"),
        (pd.Series([np.ones(2), np.ones(2)]), "need stacking"),
        ([torch.ones(2), torch.ones(3)], "rectangular.*equal size"),
        ([np.ma.masked_equal([1, 2], 1)], "masked entries"),
    ],
)
def test_messages_name_the_cure(value, message):
    with pytest.raises(TypeError, match=f"^input .*{message}"):
        pk.choice(value)


def test_kernels_made_on_the_meta_device():
    with torch.device("meta"):
        kernel = np.array([2.0]) * pk.Matern([1.0, 2.0]) + pk.RBF(np.ones(2))
        with pytest.raises(ValueError, match="lengthscale has the value -1"):
            pk.RBF([-1.0])
    assert kernel == np.array([2.0]) * pk.Matern([1.0, 2.0]) + pk.RBF(np.ones(2))


def test_int64_points_take_one_copy():
    points = torch.randint(100, (1000, 64))
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        pk.cdist(points, torch.zeros(1, 64))
    assert sum(max(event.self_cpu_memory_usage, 0) for event in profile.events()) < 1.05 * points.nbytes


def test_tensors_of_one_element_are_numbers_unless_they_must_be_rows():
    items = [torch.tensor([1.0]), torch.tensor([3.0])]
    assert pk.RBF(items) == pk.RBF([1.0, 3.0])
    assert pk.choice(items, 5).shape == (5,)
    assert pk.cdist([items], [[1.0, 0.0]]).tolist() == [[3.0]]
    assert pk.cdist(items).dtype is torch.float32
    assert pk.cdist(items).tolist() == [[0, 2], [2, 0]]
    assert pk.cdist(items, items[:1], w=[4.0]).tolist() == [[0], [4]]
