"""The Triton back end's matrix products: the expansion, the staged gradient and the screen, forced on small inputs."""

from unittest import mock

import numpy as np
import oracle
import pytest
import torch
from gpu.stand_ins import TRITON_RUNS
from torch.testing import assert_close

import pairkit as pk

pytestmark = [pytest.mark.usefixtures("engine"), pytest.mark.parametrize("engine", ["triton"], indirect=True)]
if not TRITON_RUNS:
    pytest.skip("needs CUDA or TRITON_INTERPRET=1", allow_module_level=True)

from gpu.test_triton_kernels import (  # noqa: E402
    LIMITED,
    REDUCTIONS,
    assert_like_the_formulas,
    assert_limits_lose_no_neighbor,
)

from pairkit._backends.triton import digits, launch, spans, spec, staging  # noqa: E402
from pairkit._backends.triton.search import screen, shortlist  # noqa: E402

EPS = oracle.eps(torch.float32)
# The interpreter's time goes by the tile and the feature.
ON_DEVICE = torch.cuda.is_available()
SHAPES = [(20, 30, 35), *[(300, 270, 128), (130, 200, 1001)] * ON_DEVICE]


@pytest.fixture(autouse=True)
def _always(monkeypatch):
    monkeypatch.setattr(spec, "PRODUCT_WORK", 0)
    monkeypatch.setattr(spec, "PRODUCT_ROWS", 1)
    if not ON_DEVICE:
        monkeypatch.setattr(launch, "WARPS", 4)
        monkeypatch.setitem(spec.TILES, "differences", spec.Tile(64, 128, 1))
        monkeypatch.setitem(spec.TILES, "contraction", spec.Tile(32, 64, 4))


def there(tensor):
    return tensor.cuda() if ON_DEVICE else tensor


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("kind", oracle.DATA)
def test_distances_and_gradients(kind, shape):
    x, y = oracle.sample(kind, *shape, torch.float32)
    y[0] = x[0]
    upstream, differences = torch.randn(shape[:2]), oracle.differences(x, y)
    result = pk.cdist(x.requires_grad_(), y.requires_grad_())
    oracle.assert_relative(result, oracle.norm(differences))
    result.backward(upstream)
    terms = oracle.wide(upstream)[..., None] * oracle.norm_gradient(differences)
    oracle.assert_row_gradient(x.grad, terms, -2)
    oracle.assert_row_gradient(y.grad, -terms, -3)


@pytest.mark.parametrize("d", [32, 700, 32_768] if ON_DEVICE else [32, 300])
@pytest.mark.parametrize("kind", oracle.DATA)
def test_the_digits_keep_their_promise(kind, d):
    """Whatever the guard would trust is within the tolerance, in exact arithmetic and up to the last roundings."""
    x = oracle.sample(kind, 8, 0, d, torch.float32)[0]
    x = torch.cat([x, *[x + x.roll(1, 0) * step for step in (0.05, 0.2)]])
    made = digits.three_digits(there(x), digits.centre_of(there(x), there(x)), None, 24 * EPS)
    planes, facts = oracle.wide(made.digits).reshape(len(x), 3, -1), oracle.wide(made.facts)
    rows = (planes[:, 0] + planes[:, 1] / 2**8 + planes[:, 2] / 2**16) * facts[:, :1]
    rounded, exact = oracle.norm(rows[:, None] - rows), oracle.distances(x, x)
    trusted = rounded**2 > facts[:, 3:] + facts[:, 3]
    assert (np.abs(rounded - exact)[trusted] <= 24 * EPS * exact[trusted]).all()
    assert trusted.mean() > 0.5 or kind not in ("plain", "shifted", "binary", "loose clusters")


@pytest.mark.parametrize("share", [0.03, 0.5])
def test_close_pairs_are_repaired(share):
    x, y = torch.randn(40, 33), torch.randn(70, 33)
    close = torch.rand(40) < share
    x[close] = x[0].clone()
    y[:60:2] = x[:30] + 1e-3 * torch.randn(30, 33)
    oracle.assert_relative(pk.cdist(x, y), oracle.distances(x, y))


def test_one_set_is_symmetric_with_a_diagonal_of_zero_or_nan():
    x = torch.randn(70, 32)
    x[3, 5] = torch.nan
    result = pk.cdist(x)
    oracle.assert_relative(result, oracle.distances(x, x))
    assert_close(result, result.T, rtol=0, atol=0, equal_nan=True)


def test_small_integers_stay_exact():
    x, y = torch.randint(256, (2, 9, 40)).float()
    assert torch.equal(pk.cdist(x, y, metric="sqeuclidean"), (x[:, None] - y).square().sum(-1))


@pytest.mark.parametrize("kind", ["plain", "one large feature", "constant rows"])
def test_cosines(kind):
    x, y = oracle.sample(kind, 9, 11, 64, torch.float32)
    oracle.assert_within(pk.cdist(x, y, metric="cosine"), 1 - oracle.cosines(x, y), 32 * EPS)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types(dtype):
    x, y = torch.randn(2, 9, 40).to(dtype)
    oracle.assert_relative(pk.cdist(x, y), oracle.distances(x, y), 1)


WIDE = {
    "dense": REDUCTIONS["dense"],
    "one set": lambda x, y, w: pk.cdist(y, metric="sqeuclidean") / 64,
    "condensed": REDUCTIONS["condensed"],
    "packed": lambda x, y, w: pk.PackedSymmetric.from_kernel(y, pk.RBF(6.0)).data,
    "matmul": lambda x, y, w: pk.kernel_matmul(x, y, y[..., :2], y[..., :1, :1].exp().mean() * pk.RBF(6.0)),
    "logsumexp": lambda x, y, w: pk.kernel_logsumexp(x, y, pk.RBF(), bias=y[..., 0]),
    "contrast": lambda x, y, w: pk.mmd2(x, y, pk.RBF(6.0), unbiased=True, x_weights=x[..., 0].exp()),
}


@pytest.mark.parametrize("name", WIDE)
def test_each_reduction_over_several_spans(monkeypatch, name):
    monkeypatch.setattr(spans, "STORED", 1)
    x, y, w = torch.randn(32, 5).T, torch.randn(135 if ON_DEVICE or name != "packed" else 9, 32), torch.rand(32) + 5
    assert_like_the_formulas(lambda x, y: WIDE[name](x, y, w.to(x)), x, y, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("d", [20, 32])
def test_batches_that_broadcast(d):
    assert_like_the_formulas(pk.cdist, torch.randn(2, 33, d), torch.randn(32, d), rtol=1e-5, atol=1e-5)


def test_masked_rows_add_nothing():
    x, y = torch.randn(6, 32), torch.randn(7, 32)
    x[5], y[6, 1] = torch.nan, torch.inf
    assert_like_the_formulas(lambda x, y: pk.cdist(x, y)[:5, :6], x, y, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("scale", [1e-30, 1e-14, 1e15, 1e30])
def test_any_scale_of_the_incoming_gradient(scale):
    x, y = (1e8 * torch.randn(5, 32)).requires_grad_(), 1e8 * torch.randn(40, 32)
    pk.cdist(x, y).backward(torch.full((5, 40), scale))
    oracle.assert_row_gradient(x.grad, scale * oracle.norm_gradient(oracle.differences(x, y)), -2)


@pytest.mark.parametrize("small", [0.24, 0.49, 0.99])
def test_small_terms_after_a_large_one(small):
    """Tensor cores cut each to the largest one's last bits."""
    x, y = torch.zeros(1, 32, requires_grad=True), torch.cat([torch.ones(64, 32), torch.zeros(130, 32)])
    upstream = torch.zeros(1, 194)
    upstream[0, :64], upstream[0, 0] = small * EPS, 1
    pk.cdist(x, y).backward(upstream)
    terms = oracle.wide(upstream)[..., None] * oracle.norm_gradient(oracle.differences(x, y))
    oracle.assert_row_gradient(x.grad, terms, -2)


def test_plain_data_needs_no_differences_in_backward():
    x, y = torch.randn(20, 64, requires_grad=True), torch.randn(64, 64)
    expected = torch.autograd.grad(pk.cdist(x, y).sum(), x)
    with mock.patch.object(staging, "_subtract", mock.MagicMock()):
        assert_close(torch.autograd.grad(pk.cdist(x, y).sum(), x), expected, rtol=0, atol=0)


@pytest.fixture
def failures(monkeypatch):
    """How many queries the screen left to the shortlist, in each search."""
    counts, search = [], shortlist.search

    def counting(operation, found, wanted):
        counts.append(int(wanted.sum()))
        search(operation, found, wanted)

    monkeypatch.setattr(shortlist, "search", counting)
    if not ON_DEVICE:
        monkeypatch.setattr(screen, "capacity", lambda k, m: 24)
        monkeypatch.setitem(spec.TILES, "paired", spec.Tile(256, 32, 4))
        monkeypatch.setitem(spec.TILES, "nearest", spec.Tile(32, 16, 1))
    return counts


def assert_nearest(found, distances):
    """No row that is left out is nearer by more than rounding."""
    chosen = np.take_along_axis(distances, found.indices.numpy(), -1)
    least = np.sort(distances)[..., : chosen.shape[-1]]
    assert (np.abs(chosen - least) <= 64 * EPS * least).all()
    assert (found.indices.sort().values.diff() > 0).all()


@pytest.mark.parametrize("kind", oracle.DATA)
def test_the_screen(failures, kind):
    n, m, d, k = (150, 4000, 40, 20) if ON_DEVICE else (9, 260, 32, 3)
    x, y = oracle.sample(kind, n, m, d, torch.float32)
    assert_nearest(pk.knn(x, y, k), oracle.distances(x, y))
    assert failures == [0] or kind not in ("plain", "shifted", "loose clusters")


def test_a_second_digit_serves_what_defeats_the_first(failures):
    x, y = torch.randn(9, 32), torch.randn(2000 if ON_DEVICE else 260, 32)
    x[:, 0], y[:, 0] = 25, 25 * torch.randn(len(y)).sign()
    x[::2, 0] = -25
    assert_nearest(pk.knn(x, y, 3), oracle.distances(x, y))
    assert failures == [0]


def test_the_screen_leaves_only_the_queries_that_it_cannot_serve(failures, monkeypatch):
    monkeypatch.setattr(screen, "LISTED", 1)
    m = 1600 if ON_DEVICE else 150
    x, y = torch.randn(2, 130 if ON_DEVICE else 6, 32), torch.randn(m, 32)
    y[m // 2 :] = 9
    x[0, 1], x[1, 2], x[1, 4], y[7], y[8] = 9, torch.nan, 1e20, torch.nan, 1e20
    with pk.backend("cpu"):
        expected = pk.knn(x, y, 3)
    assert_close(pk.knn(x, y, 3), expected, equal_nan=True)
    assert failures == [3]


@pytest.mark.parametrize("options", [{"metric": "cosine"}, {"w": torch.arange(32.0)}], ids=["cosine", "weighted"])
def test_the_screen_within_one_set(failures, options):
    x = torch.randn(700 if ON_DEVICE else 60, 32)
    x[40:44] = x[2]
    with pk.backend("cpu"):
        expected = pk.knn(x, k=2, **options)
    assert_close(pk.knn(x, k=2, **options), expected)
    assert failures == [0]


def test_the_screen_admits_only_what_the_filters_do(failures, monkeypatch):
    monkeypatch.setattr(screen, "LISTED", 1)
    monkeypatch.setitem(spec.TILES, "screen", spec.TILES["screen"]._replace(rows=16))
    x, y = torch.randn(19, 32), torch.randn(1600 if ON_DEVICE else 150, 32)
    mask, labels, row_labels = torch.rand(len(y)) < 0.5, torch.arange(19) + 1, torch.zeros(len(y), dtype=torch.int64)
    # Each query's two nearest are not admitted, and the last but one has too few rows for the screen.
    y[:19], y[19:38], mask[:19], mask[19:38], row_labels[:19] = x, x, True, False, labels
    labels[17], mask[1:18] = 0, False
    with pk.backend("torch"):
        expected = pk.knn(x, y, 3, mask=mask, exclude=(labels, row_labels))
    assert_close(pk.knn(x, y, 3, mask=mask, exclude=(labels, row_labels)), expected)
    assert failures == [1] and expected.indices[17, -1] == -1


@pytest.mark.parametrize("batches", LIMITED[1::2], ids=str)
def test_the_screen_with_limits(failures, batches):
    rows = 700 if ON_DEVICE else 20
    assert_limits_lose_no_neighbor(batches, rows if batches[1] is None else 3, rows, 32)
    assert failures == [0]
