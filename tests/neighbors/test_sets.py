"""A search of a `Ragged` gives the answers of its sets, one by one."""

import io
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import INF
from search_cases import HARD, METHODS, among, assert_same, by_sorting, cut_at, sample, work_of
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

import pairkit as pk


def flat(sets):
    """A last set that is empty would not show."""
    return pk.Ragged(torch.cat(sets), batch=torch.repeat_interleave(torch.tensor([len(own) for own in sets])))


def padded(sets):
    return pk.Ragged(pad_sequence(sets, True, torch.nan), lengths=[len(own) for own in sets])


def one_by_one(xs, ys, k, mask=None, exclude=None, **options):
    """Flat, with indices over all rows."""
    found, queries, rows = [], slice(0, 0), slice(0, 0)
    for x, y in zip(xs, ys or [None] * len(xs), strict=True):
        queries, rows = (
            slice(queries.stop, queries.stop + len(x)),
            slice(rows.stop, rows.stop + len(x if y is None else y)),
        )
        if len(x):
            labels = exclude and (exclude[0][queries], exclude[1][rows])
            distances, indices = among(
                by_sorting(x, y, None, **options), k, None if mask is None else mask[rows], labels
            )
            found.append((distances, torch.where(indices < 0, -1, indices + rows.start)))
    return tuple(map(torch.cat, zip(*found, strict=True)))


def assert_methods_agree(force_search, xs, ys, k, **options):
    expected = one_by_one(xs, ys, k, **options)
    r = expected[0][:, 0].nan_to_num(1.0, 1.0).median().abs().item()
    everything = one_by_one(xs, ys, max(map(len, ys or xs)), **options)
    for method in METHODS:
        force_search(method)
        assert_same(pk.knn(flat(xs), ys and flat(ys), k, **options), expected)
        assert_same(pk.radius(flat(xs), ys and flat(ys), r=r, **options), cut_at(everything, r))


SIZES = st.lists(st.tuples(st.sampled_from([0, 1, 2, 7, 40, 150]), st.sampled_from([0, 1, 3, 17, 200])), max_size=6)


@given(
    st.sampled_from(list(HARD)),
    st.sampled_from(["euclidean", "cityblock", "cosine", "negative_dot"]),
    SIZES,
    st.sampled_from([2, 3, 20, 70]),
    st.sampled_from([1, 6, 50]),
    st.booleans(),
)
def test_any_sets(isa, force_search, kind, metric, sizes, d, k, filtered):
    ns, ms = zip(*sizes, (2, 2), strict=True)
    x, y = sample(kind, sum(ns), sum(ms), d)
    filters = {"mask": torch.rand(len(y)) < 0.7, "exclude": (torch.randint(3, (len(x),)), torch.randint(3, (len(y),)))}
    assert_methods_agree(force_search, x.split(ns), y.split(ms), k, metric=metric, **filters if filtered else {})
    assert_methods_agree(force_search, y.split(ms), None, k, metric=metric)


@pytest.mark.parametrize("kind", ["plain", "few distinct"])
@pytest.mark.parametrize(
    "sizes",
    [[(30, 25)] * 40 + [(900, 800), (0, 9), (9, 0)] + [(5, 60)] * 9, [(3, 20_000), (20, 30), (2, 15_000)]],
    ids=["uneven", "few queries"],
)
def test_any_number_of_threads(force_search, set_threads, sizes, kind):
    ns, ms = zip(*sizes, strict=True)
    x, y = sample(kind, sum(ns), sum(ms), 6)
    for count in (2, 5):
        set_threads(count)
        assert_methods_agree(force_search, x.split(ns), y.split(ms), 4)


def in_layout(values, lengths, layout, padding):
    return values if layout is flat else pad_sequence(values.split(lengths), True, padding)


@pytest.mark.parametrize(("first", "second"), list(itertools.product([flat, padded], repeat=2)))
def test_layouts(backend, first, second):
    ns, ms = [0, 5, 3, 4, 2], [2, 0, 7, 1, 6]
    x, y = torch.randn(14, 2, requires_grad=True), torch.randn(16, 2, requires_grad=True)
    mask, labels, radii = torch.rand(16) < 0.8, (torch.randint(4, (14,)), torch.randint(4, (16,))), 3 * torch.rand(14)
    distances, indices = one_by_one(x.split(ns), y.split(ms), 8, mask, labels)
    if second is padded:
        starts = torch.tensor([0, *ms[:-1]]).cumsum(0).repeat_interleave(torch.tensor(ns))
        indices = (indices - starts[:, None]).clamp(min=-1)
    expected = in_layout(distances, ns, first, INF), in_layout(indices, ns, first, -1)
    sides = first(x.split(ns)), second(y.split(ms))
    exclude = in_layout(labels[0], ns, first, 0), in_layout(labels[1], ms, second, 0)
    filters = {"mask": in_layout(mask, ms, second, True), "exclude": exclude}
    found = pk.knn(*sides, 8, **filters)
    assert_same(found, expected)
    within = pk.radius(*sides, r=in_layout(radii, ns, first, -1), **filters)
    wanted = cut_at(expected, in_layout(radii, ns, first, 0))
    assert_same(within, wanted)
    for ours, theirs in [(found[0], expected[0]), (within[0], wanted[0])]:
        assert_close(*[torch.autograd.grad(d[d < INF].sum(), (x, y), retain_graph=True) for d in (ours, theirs)])


def test_padding_gets_a_gradient_of_zero(backend):
    points = torch.tensor([[[0.0], [2], [torch.nan]], [[1], [INF], [-INF]]], requires_grad=True)
    found = pk.knn(pk.Ragged(points, lengths=[2, 1]), k=2)
    assert found.indices.tolist() == [[[1, -1], [0, -1], [-1, -1]], [[-1, -1]] * 3]
    found.distances.backward(torch.ones(2, 3, 2))
    assert points.grad.flatten().tolist() == [-2, 2, 0, 0, 0, 0]


@pytest.mark.parametrize("shape", [(6,), (1, 6), (3, 6), (2, 1, 6)])
def test_plain_points_on_either_side(backend, shape):
    points, lengths, plain = torch.randn(2, 3, 5, 2), torch.tensor([[5, 0, 2], [1, 4, 3]]), torch.randn(*shape, 2)
    sets, is_real = pk.Ragged(points, lengths=lengths), torch.arange(5) < lengths[..., None]
    assert_same(pk.knn(plain, sets, 3), pk.knn(plain, points, 3, mask=is_real))
    distances, indices = pk.knn(points, plain, 3)
    expected = distances.masked_fill(~is_real[..., None], INF), indices.masked_fill(~is_real[..., None], -1)
    assert_same(pk.knn(sets, plain, 3), expected)


def test_the_same_sets_twice_find_themselves(backend):
    sets = flat(torch.randn(9, 2).split([4, 5]))
    assert pk.knn(sets, sets).indices.flatten().tolist() == list(range(9))


def test_edge_index():
    sets = pk.Ragged([[0], [1], [0], [5], [7]], batch=[0, 0, 1, 2, 2])
    assert pk.knn(sets, k=2).edge_index().tolist() == [[1, 0, 4, 3], [0, 1, 3, 4]]
    assert pk.radius(sets, r=1).edge_index().tolist() == [[1, 0], [0, 1]]
    for result in (pk.knn(padded([torch.eye(2)])), pk.radius(padded([torch.eye(2)]), r=1), pk.knn(torch.ones(1, 2, 2))):
        with pytest.raises(ValueError, match="for 2-D points"):
            result.edge_index()


@pytest.mark.parametrize(
    ("sets", "shape"),
    [
        (lambda: pk.Ragged(torch.zeros(0, 2), batch=[]), (0,)),
        (lambda: pk.Ragged(torch.zeros(0, 4, 2), lengths=[]), (0, 4)),
        (lambda: pk.Ragged(torch.zeros(3, 0, 2), lengths=[0, 0, 0]), (3, 0)),
        (lambda: pk.Ragged(torch.zeros(3, 4, 2), lengths=[0, 0, 0]), (3, 4)),
        (lambda: pk.Ragged(torch.zeros(4, 2), lengths=1), (4,)),
    ],
)
def test_nothing_to_find(backend, sets, shape):
    assert_same(pk.knn(sets(), k=2), (torch.full((*shape, 2), INF), torch.full((*shape, 2), -1)))
    assert pk.radius(sets(), r=1).offsets.tolist() == [0] * (np.prod(shape) + 1)


def test_input_as_users_have_it():
    points = torch.randint(9, (3, 6, 2))
    expected = pk.knn(pk.Ragged(points.float(), lengths=[6, 2, 4]), k=2)
    points[1, 2:] = 2**62
    for given_points in (points, points.numpy(), points.mT.contiguous().mT, points.tolist()):
        assert_same(pk.knn(pk.Ragged(given_points, lengths=np.array([6, 2, 4], dtype=np.uint8)), k=2), expected)


@pytest.mark.parametrize("layout", [flat, padded])
def test_it_saves_as_its_arguments(layout):
    sets, file = layout(torch.randn(9, 2).split([4, 0, 5])), io.BytesIO()
    torch.save((sets, pk.radius(sets, r=1)), file)
    file.seek(0)
    with torch.serialization.safe_globals([pk.Ragged, pk.RadiusNeighbors]):
        loaded, found = torch.load(file, weights_only=True)
    assert loaded.lengths.tolist() == [4, 0, 5]
    assert_same(pk.radius(loaded, r=1), found)


FLAT, PADDED = torch.zeros(3, 2), torch.zeros(2, 3, 2)
TWO = pk.Ragged(FLAT, batch=[0, 0, 1])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pk.Ragged(FLAT), TypeError, "either lengths, for padded points, or batch"),
        (lambda: pk.Ragged(FLAT, lengths=1, batch=[0] * 3), TypeError, "either lengths"),
        (lambda: pk.Ragged(FLAT, batch=[0, 2, 1]), ValueError, "batch is not sorted: it falls from 2 to 1 at row 2"),
        (lambda: pk.Ragged(FLAT, batch=[-1, 0, 0]), ValueError, "batch has the value -1"),
        (lambda: pk.Ragged(FLAT, batch=[0, 0, 2**40]), ValueError, "batch has the value 1099511627776"),
        (lambda: pk.Ragged(FLAT, batch=[0, 1]), ValueError, r"batch has shape \(2,\); it must be \(3,\)"),
        (lambda: pk.Ragged(FLAT, batch=[0, 0.5, 1]), TypeError, "batch has dtype torch.float64"),
        (lambda: pk.Ragged(PADDED, batch=[0, 1]), ValueError, r"with batch it must be \(N, d\)"),
        (lambda: pk.Ragged(FLAT[0], batch=[0, 1]), ValueError, "points are rows"),
        (lambda: pk.Ragged(PADDED, lengths=[1, 4]), ValueError, "lengths has the value 4; each must be between 0 and"),
        (lambda: pk.Ragged(PADDED, lengths=[-1, 2]), ValueError, "lengths has the value -1"),
        (lambda: pk.Ragged(FLAT, lengths=[1, 2]), ValueError, r"lengths has shape \(2,\)"),
        (lambda: pk.knn(TWO, pk.Ragged(FLAT, batch=[0, 1, 2])), ValueError, "x2 has 3 sets and x1 has 2"),
        (lambda: pk.knn(torch.zeros(3, 1, 2), TWO), ValueError, "x1 has 3 sets and x2 has 2"),
        (lambda: pk.knn(TWO, torch.zeros(2, 1, 3)), ValueError, "x1 has 2 columns and x2 has 3"),
        (lambda: pk.knn(TWO, mask=[True] * 2), ValueError, r"mask has shape \(2,\); for these sets it must be \(3,?\)"),
        (lambda: pk.knn(TWO, w=torch.ones(2, 2)), ValueError, r"w has shape \(2, 2\)"),
        (lambda: pk.knn(TWO, metric="seuclidean"), ValueError, "would estimate V across the sets"),
        (lambda: pk.cdist(TWO), TypeError, "x1 is a Ragged.*only knn, radius"),
        (lambda: pk.Index(TWO), TypeError, "points is a Ragged"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_sets_are_one_native_call_that_meets_no_other_set(native_calls):
    lengths = torch.randint(10, 60, (200,))
    sets = pk.Ragged(torch.randn(200, 60, 20), lengths=lengths)
    assert work_of(lambda: pk.knn(sets, k=6))["scanned"] == lengths.square().sum()
    assert native_calls == ["forward", "forward"]


def test_each_set_has_its_own_method():
    work = work_of(lambda: pk.knn(flat(torch.rand(20_030, 3).split([30, 20_000])), k=4))
    assert work["scanned"] == 30**2 and 0 < work["in_leaves"] < 400 * 20_000


@pytest.mark.parametrize("shape", [(50,), (1, 50)])
def test_one_plain_set_is_not_copied_unless_each_set_masks_it(shape):
    sets, y = flat(torch.randn(9, 2).split([4, 5])), torch.randn(*shape, 2)
    assert work_of(lambda: pk.knn(sets, y))["prepared"] == 50
    mask = torch.rand(2, 50) < 0.5
    assert_same(pk.knn(sets, y, 3, mask=mask), pk.knn(sets, y.expand(2, 50, 2), 3, mask=mask))
