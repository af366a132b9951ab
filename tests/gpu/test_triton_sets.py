"""The Triton back end on sets of different sizes, searches with filters and farthest points, against the formulas."""

from dataclasses import replace
from unittest import mock

import oracle
import pytest
import torch
from gpu.stand_ins import TRITON_RUNS
from oracle import INF
from torch.testing import assert_close

import pairkit as pk
from pairkit import _backends
from pairkit._engine.request import run
from pairkit._pairs import measures, terms
from pairkit._pairs.operation import Operation, Points
from pairkit._pairs.pairsets import ALL, Sets, SetTriangles
from pairkit._pairs.reductions import Contrasts, LogSumExp, Matmul
from pairkit._pairs.searches import Farthest, Nearest

pytestmark = [pytest.mark.usefixtures("engine"), pytest.mark.parametrize("engine", ["triton"], indirect=True)]
if not TRITON_RUNS:
    pytest.skip("needs CUDA or TRITON_INTERPRET=1", allow_module_level=True)

from gpu.test_triton_kernels import assert_like_the_formulas, search, small_tiles, with_gradients  # noqa: E402, F401

from pairkit._backends.triton import launch, spec  # noqa: E402
from pairkit._backends.triton.reductions import nearest  # noqa: E402

NAN = torch.nan
# Sets straddle small tiles, some are empty on one side or both, and a whole tile of x1 lies past the last.
FIRST, SECOND, N, M = [3, 0, 7, 2, 0, 1], [6, 2, 5, 0, 0, 1], 18, 15


def sets_of(first, second, kind=Sets, **fields):
    cuts = torch.tensor([[0, 0], *zip(first, second, strict=True)]).cumsum(0)
    return kind.of(cuts, max(first), max(second), **fields)


def kernel_sum(x, y, params, pairs, reduction):
    profile, rows = terms.Profile((terms.Exponential(),), params), None if y is None else Points(y)
    return run(Operation(Points(x), rows, pairs, measures.Squared(), profile, reduction, x.dtype))


def contrasts(x, y, v, params, diagonal=True):
    groups = (torch.arange(N) % 2).to(v).expand(v.shape[:-1])
    # Within is the same throughout a group, and so only the sum of its gradient there means anything.
    members = torch.stack([v[..., 0], 1 + diagonal + groups * params[0, 0], groups], -1)
    return kernel_sum(x, None, params, sets_of(FIRST, FIRST, SetTriangles, diagonal=diagonal), Contrasts(members))


def log_sums(x, y, v, params, second):
    pairs = sets_of(FIRST, second)
    return kernel_sum(x, y, params, pairs, LogSumExp(v[..., :1])).sum(-1, keepdim=True)


# Each takes x and v with N rows, y with M, and the kernel's parameters.
SUMS = {
    "matmul": lambda x, y, v, params: kernel_sum(x, y, params, sets_of(FIRST, SECOND), Matmul(v[..., :M, :])),
    "matmul, one set": lambda x, y, v, params: kernel_sum(x, None, params, sets_of(FIRST, FIRST), Matmul(v[..., :1])),
    "logsumexp": lambda x, y, v, params: log_sums(x, y, v[..., :M, :], params, SECOND),
    "logsumexp, one set": lambda x, y, v, params: log_sums(x, None, v, params, FIRST),
    "contrasts": contrasts,
    "contrasts, no diagonal": lambda x, y, v, params: contrasts(x, y, v, params, diagonal=False),
}
ONE_OF_EACH = ["matmul", "logsumexp", "contrasts"]


def arguments(d=2, dtype=torch.float64):
    x, y, v, params = torch.randn(N, d), torch.randn(M, d), torch.rand(N, 2) / 2, torch.tensor([[1.5, 1 / d, 0]])
    return [tensor.to(dtype) for tensor in (x, y, v, params)]


@pytest.mark.parametrize("name", SUMS)
def test_sums_over_sets_that_straddle_tiles(small_tiles, monkeypatch, name):  # noqa: F811
    monkeypatch.setattr(launch, "WARPS", 6)
    x, y, v, params = arguments()
    # These are in no set.
    x[sum(FIRST) :], y[sum(SECOND) :], v[sum(SECOND) :] = NAN, NAN, NAN
    assert_like_the_formulas(SUMS[name], x, y, v, params)


@pytest.fixture
def one_tile(monkeypatch):
    """All the sets share it."""
    monkeypatch.setattr(launch, "WARPS", 1)
    for name in ("kernel", "product", "held gradient", "gradient", "costly"):
        monkeypatch.setitem(spec.TILES, name, spec.Tile(16, 32, 1))


@pytest.mark.parametrize("name", ["matmul, one set", *ONE_OF_EACH])
def test_a_bad_set_spoils_no_other(one_tile, name):
    clean, per_set = arguments(dtype=torch.float32), name == "contrasts"
    x, y, v, params = [tensor.clone() for tensor in clean]
    x[0, 0], y[1, 1], v[1], v[2] = NAN, INF, NAN, INF

    def others(*args):
        return SUMS[name](*args)[1 if per_set else FIRST[0] :]

    with pk.backend("torch"):
        expected = with_gradients(others, clean)
    result, of_x, of_y, of_v, _ = with_gradients(others, (x, y, v, params))
    assert_close(
        (result, of_x[3:], of_y[6:], of_v[3:]), (expected[0], expected[1][3:], expected[2][6:], expected[3][3:])
    )
    assert SUMS[name](x, y, v, params)[0].isnan().all()


def test_a_set_that_nothing_pulls_has_no_gradient(one_tile):
    x, y, v, params = arguments()
    x[0], v[1] = NAN, NAN
    _, of_x, _, of_v, of_params = with_gradients(lambda *args: contrasts(*args)[1:], (x, y, v, params))
    assert not of_x[:3].any() and not of_v[:3].any() and of_params.isfinite().all() and of_params.any()


def test_an_infinite_factor_reaches_its_own_set(one_tile):
    x, y, v, params = arguments()
    v[0, 0] = -INF
    with pk.backend("torch"):
        expected = SUMS["matmul"](x, y, v, params)
    assert (expected == -INF).sum() == FIRST[0]
    assert_close(SUMS["matmul"](x, y, v, params), expected)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_sums_over_sets_in_a_batch(one_tile, name):
    x, y, v, params = arguments()
    assert_like_the_formulas(SUMS[name], x, y, torch.stack([v, v.flip(0)]), params)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_wide_sets_share_no_centre(one_tile, monkeypatch, name):
    """The products would serve these, were they one set."""
    monkeypatch.setattr(spec, "PRODUCT_WORK", 0)
    monkeypatch.setattr(spec, "PRODUCT_ROWS", 1)
    x, y, v, params = arguments(33, torch.float32)
    x[3:] += 1e4
    y[6:] += 1e4
    assert_like_the_formulas(lambda x: SUMS[name](x, y.to(x), v, params), x)


def assert_same_choices(operation):
    with pk.backend("torch"):
        expected = run(operation)
    with mock.patch.object(_backends.reference, "evaluate", side_effect=AssertionError("no kernel took it")):
        assert run(operation).tolist() == expected.tolist()
    return expected


def searching(x, y, pairs, k, **filters):
    columns = {name: values.unsqueeze(-1) for name, values in filters.items()}
    rows = None if y is None else Points(y)
    return Operation(Points(x), rows, pairs, measures.Euclidean(), None, Nearest(k, **columns), torch.int64)


def lattice(*shape, dtype=torch.float32):
    return torch.randint(4, (*shape, 2)).to(dtype)


@pytest.mark.parametrize(("k", "dtype"), [(2, torch.float32), (40, torch.float64)], ids=str)
def test_filters_leave_the_admitted_then_nan_then_nothing(search, monkeypatch, k, dtype):  # noqa: F811
    monkeypatch.setattr(nearest, "_SORTED", 150)
    x, y, mask, labels = (
        lattice(4, dtype=dtype),
        lattice(110, dtype=dtype),
        torch.rand(110) < 0.4,
        torch.zeros(110).long(),
    )
    y[[5, 70]], mask[[5, 70, 71]], labels[[70, 71]] = NAN, True, 1
    asked = torch.tensor([1, 2, 0, 1])
    found = assert_same_choices(searching(x, y, ALL, k, mask=mask, query_labels=asked, row_labels=labels))
    assert found[2].tolist() == [71, 70] + [-1] * (k - 2)


def test_filters_within_one_set(search):  # noqa: F811
    x, mask = lattice(9), torch.arange(9) % 3 == 0
    assert (assert_same_choices(searching(x, None, ALL, 3, mask=mask))[::3, -1] == -1).all()
    labels = torch.arange(9) // 7
    assert (assert_same_choices(searching(x, None, ALL, 3, query_labels=labels, row_labels=labels))[:7, -1] == -1).all()


def test_filters_in_a_batch(search):  # noqa: F811
    x, y, labels = lattice(3), lattice(7), torch.randint(2, (2, 10))
    assert_same_choices(searching(x, y, ALL, 3, mask=torch.tensor([[True] * 4 + [False] * 3, [False] * 7])))
    assert_same_choices(searching(x, y, ALL, 3, query_labels=labels[:, :3], row_labels=labels[0, 3:]))


@pytest.mark.parametrize("two_sets", [True, False])
def test_neighbors_within_sets(small_tiles, two_sets):  # noqa: F811
    x, y = lattice(N), lattice(2, M)
    x[4], y[0, 1] = NAN, NAN
    if two_sets:
        labels = {"query_labels": torch.arange(N) % 4, "row_labels": torch.arange(M) % 4}
        found = assert_same_choices(searching(x, y, sets_of(FIRST, SECOND), 5, mask=torch.arange(M) != 9, **labels))
    else:
        found = assert_same_choices(searching(x, None, sets_of(FIRST, FIRST), 6))
    assert (found[..., sum(FIRST) :, :] == -1).all()


def test_long_sets_are_split_between_programs():
    x, y = lattice(3), lattice(220)
    assert_same_choices(searching(x, y, sets_of([0, 2, 1], [50, 125, 45]), 3))


@pytest.mark.skipif(not _backends.INTERPRETED, reason="counts the interpreter's loads")
@pytest.mark.parametrize("call", ["knn", "kernel_matmul", "kernel_logsumexp"])
def test_a_walk_reads_only_the_sets_that_it_meets(small_tiles, monkeypatch, call):  # noqa: F811
    from gpu.strict_interpreter import Memory

    x, y, read = torch.randn(3, 1, requires_grad=True), torch.randn(64, 1), set()
    monkeypatch.setattr(Memory, "read", lambda self, addresses: read.update(addresses.flatten().tolist()))
    pairs, params = sets_of([0, 2, 0, 1], [16, 16, 32, 0]), torch.ones(1, 3)
    if call == "knn":
        _backends.load("triton").forward(searching(x.detach(), y, pairs, 1), torch.empty(3, 1, dtype=torch.int64))
    else:
        reduction = Matmul(y.clone()) if call == "kernel_matmul" else LogSumExp()
        kernel_sum(x, y, params, pairs, reduction)[:2].sum().backward()
    # Row 0 stands in for a missing neighbor.
    assert [row for row in range(1, 64) if y[row].data_ptr() in read] == list(range(16, 32))


def test_radius_within_sets():
    x = pk.Ragged(lattice(2, 6), lengths=[6, 3])
    with pk.backend("torch"):
        expected = pk.radius(x, r=2.0, exclude=torch.arange(6) % 3)
    assert len(expected.indices)
    assert_close(pk.radius(x, r=2.0, exclude=torch.arange(6) % 3), expected)


def farthest(x, pairs, k, starts):
    reduction = Farthest(k, torch.as_tensor(starts).unsqueeze(-1))
    return Operation(Points(x), None, pairs, measures.Euclidean(), None, reduction, torch.int64)


@pytest.mark.parametrize("start", [5, 3])
def test_farthest_points_with_ties_duplicates_and_bad_rows(small_tiles, start):  # noqa: F811
    x = lattice(13)
    x[3, 1], x[9, 0], x[6, 0], x[11], x[12] = NAN, NAN, INF, x[6], x[1]
    assert assert_same_choices(farthest(x, ALL, 13, [start]))[0, -1] == 9


def test_farthest_points_of_each_set(small_tiles):  # noqa: F811
    x, lengths = lattice(2, 26), [3, 0, 19, 1]
    x[0, 1], x[:, 23:] = NAN, NAN
    found = assert_same_choices(farthest(x, sets_of(lengths, lengths), 4, [2, 0, 17, 0]))
    assert (found >= 0).sum(-1).tolist() == [[3, 0, 4, 1]] * 2


def test_farthest_points_from_several_starts():
    assert_same_choices(farthest(lattice(6), ALL, 3, [[0, 4], [5, 1]]))


@pytest.mark.parametrize("dtype", [*oracle.FLOATS, torch.bfloat16])
def test_farthest_points_at_any_scale(dtype):
    info, x = torch.finfo(dtype), torch.randperm(40)[:14].view(7, 2).to(dtype)
    scales = torch.tensor([info.tiny, info.tiny**0.5 / 2**20, 1, 2 / info.tiny / 64], dtype=dtype)
    found = assert_same_choices(farthest(x * scales[:, None, None], ALL, 5, [0]))
    assert (found == found[2]).all()


def test_farthest_points_too_wide_for_registers():
    operation = farthest(torch.randn(35, 6).T, ALL, 4, [1])
    assert_same_choices(operation)
    assert_same_choices(replace(operation, x1=Points(operation.x1.data[:, :17].double())))
