"""What the functions accept, the dtype they return, and the errors they raise."""

import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import pairkit as pk

FUNCTIONS = {
    "cdist": pk.cdist,
    "cosine": lambda x, y: pk.cdist(x, y, metric="cosine"),
    "pairwise_distance": pk.pairwise_distance,
    "cosine_similarity": pk.cosine_similarity,
}
X = torch.arange(12.0).view(4, 3)


@pytest.fixture(params=FUNCTIONS)
def function(request):
    return FUNCTIONS[request.param]


def _read_only(array):
    array.flags.writeable = False
    return array


def _as_field(array):
    records = np.zeros(array.shape, [("flag", "u1"), ("value", "f8")])
    records["value"] = array
    return records["value"]


CONTAINERS = {
    "array": lambda array: array,
    "Fortran order": np.asfortranarray,
    "negative strides": lambda array: array[::-1].copy()[::-1],
    "big-endian": lambda array: array.astype(">f8"),
    "read-only": _read_only,
    "unaligned field": _as_field,
    "nothing masked": np.ma.masked_array,
    "lists": np.ndarray.tolist,
    "tuples": lambda array: tuple(map(tuple, array.tolist())),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
def test_arrays_and_lists(function, container):
    x, y = torch.randn(2, 5, 3, dtype=torch.float64)
    wrapped = [container(t.numpy().copy()) for t in (x, y)]
    for arguments in (wrapped, (x, wrapped[1]), (wrapped[0], y)):
        assert_close(function(*arguments), function(x, y), rtol=0, atol=1e-15)


def test_lists_take_the_tensors_device(function):
    assert function(X.tolist(), X.to("meta")).is_meta


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (torch.float32, torch.float64, torch.float64),
        (torch.float16, torch.float16, torch.float16),
        (torch.float16, torch.bfloat16, torch.float32),
        (torch.bfloat16, torch.float32, torch.float32),
        (torch.int64, torch.float16, torch.float16),
        (torch.int64, torch.uint8, torch.float32),
        (torch.uint32, torch.float64, torch.float64),
        (torch.bool, torch.bool, torch.float32),
    ],
)
def test_result_dtype(function, first, second, expected):
    x, y = (X + 1).to(first), (X + 1).flip(0).to(second)
    assert_close(function(x, y), function(x.double(), y.double()).to(expected))
    assert function(y, x).dtype == expected


def test_integers_follow_the_default_dtype():
    torch.set_default_dtype(torch.float64)
    try:
        assert pk.pdist(torch.tensor([[0, 0], [1, 1]], dtype=torch.uint8)).item() == math.sqrt(2)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("start", [1_700_000_000, 2**53 - 30, -(2**53)])
def test_integers_lose_nothing(backend, start):
    times = torch.arange(start, start + 31)[:, None]
    assert torch.equal(pk.cdist(times).diagonal(1), torch.ones(30))
    assert torch.equal(pk.pairwise_distance(times[1:], times[:-1], eps=0), torch.ones(30))


def test_unsigned_differences_do_not_wrap(backend):
    assert pk.pdist(torch.tensor([[0], [255]], dtype=torch.uint8)).item() == 255


@pytest.mark.parametrize(
    "shapes", [[(0, 3), (4, 3)], [(4, 3), (0, 3)], [(4, 0), (5, 0)], [(0, 4, 3), (5, 3)], [(2, 0, 0), (1, 0, 0)]]
)
@pytest.mark.parametrize("p", [0, 1, 2, 3, math.inf])
def test_empty_dimensions(backend, shapes, p):
    x, y = (torch.randn(shape, requires_grad=True) for shape in shapes)
    result = pk.cdist(x, y, p)
    assert torch.equal(result, torch.zeros((x @ y.mT).shape))
    assert_close(torch.autograd.grad(result.sum(), (x, y)), (torch.zeros_like(x), torch.zeros_like(y)))


def test_an_empty_result_takes_no_work():
    many = torch.ones(1, 1).expand(2**40, 1)
    assert pk.cdist(many, torch.ones(0, 1)).shape == (2**40, 0)
    assert pk.cdist(torch.ones(0, 2**20, 1)).shape == (0, 2**20, 2**20)


def test_batches_broadcast(backend):
    x, y = torch.randn(2, 1, 5, 3), torch.randn(4, 6, 3)
    assert_close(pk.cdist(x, y), torch.stack([torch.stack([pk.cdist(a[0], b) for b in y]) for a in x]))
    assert_close(pk.pdist(y), torch.stack([pk.pdist(b) for b in y]))


def test_only_the_gradients_asked_for(backend):
    x, y = torch.randn(5, 3, requires_grad=True), torch.randn(6, 3, requires_grad=True)
    both = torch.autograd.grad(pk.cdist(x, y).sum(), (x, y))
    alone = torch.autograd.grad(pk.cdist(x, y.detach()).sum() + pk.cdist(x.detach(), y).sum(), (x, y))
    assert_close(alone, both)


def test_editing_an_input_before_backward_raises():
    x = torch.randn(5, 3, requires_grad=True).clone()
    result = pk.cdist(x)
    x.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_spellings_of_one_distance():
    expected = pk.cdist(X, p=3.0)
    for p in (3, np.float32(3), np.array(3), torch.tensor(3.0)):
        assert torch.equal(pk.cdist(X, p=p, metric="minkowski"), expected)
    for metric, p in [("euclidean", 2), ("cityblock", 1), ("chebyshev", math.inf)]:
        assert torch.equal(pk.pdist(X, metric=metric), pk.pdist(X, p))
    for mode in ("use_mm_for_euclid_dist_if_necessary", "use_mm_for_euclid_dist", "donot_use_mm_for_euclid_dist"):
        assert torch.equal(pk.cdist(X, X, 2, mode), pk.cdist(X))


@pytest.mark.parametrize(
    ("points", "error", "message"),
    [
        (X.cfloat(), TypeError, "has dtype torch.complex64"),
        ([[1j, 0, 0]], TypeError, "has dtype torch.complex"),
        (X.to(torch.float8_e5m2), TypeError, "has dtype torch.float8_e5m2"),
        (X.to_sparse(), TypeError, "is a sparse"),
        ([[1, 2, 3], [4]], TypeError, "is a list that does not hold a rectangular array"),
        ("points", TypeError, "is a str"),
        (np.full((4, 3), "a"), TypeError, "is a ndarray"),
        (np.zeros((4, 3), dtype=[]), TypeError, "is a ndarray"),
        (np.ma.masked_equal(X.numpy(), 5), TypeError, "has masked entries"),
        (torch.full((4, 3), 2**53 + 1), ValueError, r"holds integers above 2\*\*53"),
        (torch.full((4, 3), -(2**63)), ValueError, r"holds integers above 2\*\*53"),
        (np.full((4, 3), 2**64 - 1, np.uint64), ValueError, r"holds integers above 2\*\*53"),
    ],
)
def test_bad_points_are_named(function, points, error, message):
    with pytest.raises(error, match=f"x1 {message}"):
        function(points, X)
    with pytest.raises(error, match=f"x2 {message}"):
        function(X, points)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pk.cdist(X[0]), ValueError, r"x1 has shape \(3,\).*\(\.\.\., n, d\)"),
        (lambda: pk.cdist(X, 2), ValueError, r"x2 has shape \(\)"),
        (lambda: pk.pdist(X[0]), ValueError, "input has shape"),
        (lambda: pk.cdist(X, X.T), ValueError, "x1 has 3 columns and x2 has 4"),
        (lambda: pk.cdist(X.expand(2, 4, 3), X.expand(5, 4, 3)), ValueError, r"x1 has \(2,\), x2 has \(5,\)"),
        (lambda: pk.cdist(X, X.to("meta")), ValueError, "x2 is on meta.*cpu"),
        (lambda: pk.cdist(X, p=-1), ValueError, "p is -1.*between 0 and inf"),
        (lambda: pk.cdist(X, p=math.nan), ValueError, "p is nan"),
        (lambda: pk.cdist(X, p=10**400), ValueError, "p is beyond"),
        (lambda: pk.cdist(X, p=None), TypeError, "p is None"),
        (lambda: pk.cdist(X, p=torch.tensor(2j)), TypeError, "real number"),
        (lambda: pk.cdist(X, p=torch.ones((), requires_grad=True)), TypeError, "p is a tensor that requires grad"),
        (lambda: pk.pdist(X, "cosine"), TypeError, "write metric='cosine'"),
        (lambda: pk.cdist(X, metric="manhatan"), ValueError, "metric is 'manhatan'.*cityblock"),
        (lambda: pk.cdist(X, p=1, metric="cosine"), ValueError, "'cosine' takes no p"),
        (lambda: pk.cdist(X, compute_mode="fast"), ValueError, "compute_mode is 'fast'.*use_mm_for_euclid_dist"),
        (lambda: pk.pairwise_distance(X, X[:3]), ValueError, "must broadcast"),
        (lambda: pk.pairwise_distance(X, None), TypeError, "x2 is None"),
        (lambda: pk.pairwise_distance(X, X, eps=math.inf), ValueError, "eps is inf"),
        (lambda: pk.cosine_similarity(X, X, eps=-1), ValueError, "eps is -1"),
        (lambda: pk.cosine_similarity(X, X, dim=2), ValueError, "dim is 2.*between -2 and 1"),
        (lambda: pk.cosine_similarity(X, X, dim=1.0), TypeError, "dim is 1.0"),
    ],
)
def test_wrong_calls(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_result_too_large_to_allocate(backend):
    # More bytes than a process can address, so no setting of overcommit grants them.
    x = torch.ones(1, 1).expand(2**29, 1)
    for call in (pk.cdist, pk.pdist, lambda x: pk.pairwise_distance(x[:, None], x)):
        with pytest.raises(RuntimeError, match="allocate"):
            call(x)
    assert pk.pdist([[0], [2]]).item() == 2


@pytest.mark.parametrize("kept", [0, 16, 399_999])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
@pytest.mark.parametrize("name", [*FUNCTIONS, "mmd2"])
def test_freed_or_resized_storage(backend, name, dtype, kept):
    whole, shrunk = torch.ones(100, 1000), torch.ones(1000, 100, dtype=dtype).T
    shrunk.untyped_storage().resize_(kept)
    for pair in [(whole, shrunk), (shrunk, whole)]:
        with pytest.raises((ValueError, RuntimeError), match="storage"):
            FUNCTIONS.get(name, pk.mmd2)(*pair)


def test_storage_freed_before_backward(backend):
    x = torch.randn(50, 3, requires_grad=True)
    result = pk.cdist(x)
    x.untyped_storage().resize_(0)
    with pytest.raises((ValueError, RuntimeError), match="storage"):
        result.sum().backward()


@pytest.mark.slow
@pytest.mark.parametrize("form", ["square", "condensed"])
def test_more_than_2_to_the_31_results(form):
    """Needs 9 GB. Points on a line give each pair a known distance."""
    n = 46_400 if form == "square" else 65_600
    x = torch.arange(n, dtype=torch.float32)[:, None].requires_grad_()
    result = pk.cdist(x, x + 0) if form == "square" else pk.pdist(x)
    assert result.numel() > 2**31
    line, start = torch.arange(n, dtype=torch.float32), 0
    for i in range(n):
        expected = (line - i).abs() if form == "square" else line[1 : n - i]
        assert torch.equal(result.detach().view(-1)[start : start + len(expected)], expected)
        start += len(expected)
    # The result is its own upstream gradient, so backward too reads past 2³¹.
    (gradient,) = torch.autograd.grad(result, x, result.detach())
    expected = (2 if form == "square" else 1) * n * (line - (n - 1) / 2)
    assert_close(gradient[:, 0], expected, rtol=0, atol=64 * torch.finfo().eps * n * n)


def test_a_list_of_scalar_tensors():
    assert_close(pk.cdist(X, w=[torch.tensor(2.0)] * 3), torch.cdist(X, X) * math.sqrt(2))


def test_errors_of_conversion_name_their_cause():
    with pytest.raises(ValueError, match=r"^x1 holds an integer beyond the range of int64"):
        pk.cdist([[2**63]])
    with pytest.raises(TypeError, match=r"^x1 has masked entries"):
        pk.cdist(np.ma.masked_equal(X.numpy(), 5))
