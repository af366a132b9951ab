"""chamfer_distance, against the dense formula in float64."""

import numpy as np
import pytest
import torch
from cloud_cases import LAYOUTS, ragged, sets_of, with_gradients
from footprint import peak_mib
from oracle import sample
from torch.testing import assert_close

import pairkit as pk


def dense(x, y, squared=True):
    if x.shape[-2] == 0 or y.shape[-2] == 0:
        return torch.tensor(torch.nan, dtype=torch.float64)
    gaps = torch.linalg.vector_norm(x.double().unsqueeze(-2) - y.double().unsqueeze(-3), dim=-1) ** (1 + squared)
    return gaps.amin(-1).mean(-1) + gaps.amin(-2).mean(-1)


@pytest.mark.parametrize("squared", [True, False])
def test_batches_broadcast(backend, squared):
    x, y = torch.randn(2, 1, 13, 3, requires_grad=True), torch.randn(2, 9, 3, requires_grad=True)
    found = with_gradients(pk.chamfer_distance(x, y, squared=squared), (x, y))
    assert_close(found, with_gradients(dense(x, y, squared).float(), (x, y)))


@pytest.mark.parametrize("squared", [True, False])
def test_large_clouds_far_from_the_origin(squared):
    x, y = (torch.rand(1500, 3) + 1000).requires_grad_(), (torch.rand(700, 3) + 1000).requires_grad_()
    value = pk.chamfer_distance(x, y, squared=squared)
    assert_close(value, dense(x, y, squared).float(), rtol=4e-7, atol=0)


@pytest.mark.parametrize("d", [3, 64])
@pytest.mark.parametrize("squared", [True, False])
@pytest.mark.parametrize("kind", ["shifted", "clustered", "near duplicates"])
def test_hard_data(kind, squared, d):
    x, y = sample(kind, 600, 400, d, torch.float32)
    assert_close(pk.chamfer_distance(x, y, squared=squared), dense(x, y, squared).float(), rtol=4e-7, atol=0)


def test_a_long_mean_is_rounded_once():
    x = torch.full((300_000, 1), 0.1)
    assert pk.chamfer_distance(x, torch.zeros(1, 1), squared=False) == 2 * x[0, 0]


@pytest.mark.parametrize("layouts", LAYOUTS, ids="-".join)
def test_ragged(layouts):
    xs, ys = sets_of([5, 0, 1, 3, 0, 12]), sets_of([7, 4, 6, 0, 0, 2])
    found = pk.chamfer_distance(ragged(xs, layouts[0]), ragged(ys, layouts[1]))
    expected = torch.stack([dense(x, y) for x, y in zip(xs, ys, strict=True)])
    assert_close(with_gradients(found, xs + ys), with_gradients(expected, xs + ys), equal_nan=True)


@pytest.mark.parametrize("shape", [(6, 2), (3, 6, 2)], ids=["shared", "batched"])
def test_ragged_meets_plain(backend, shape):
    xs, y = sets_of([5, 0, 8]), torch.rand(shape, dtype=torch.float64, requires_grad=True)
    expected = torch.stack([dense(x, own, False) for x, own in zip(xs, y.expand(3, 6, 2), strict=True)])
    expected = with_gradients(expected, [*xs, y])
    for sides in ((ragged(xs, "lengths"), y), (y, ragged(xs, "batch"))):
        assert_close(with_gradients(pk.chamfer_distance(*sides, squared=False), [*xs, y]), expected, equal_nan=True)


def test_padding_has_no_gradient_and_sets_keep_their_shape():
    x, y, lengths = torch.randn(2, 2, 4, 3), torch.randn(5, 3), torch.tensor([[4, 1], [2, 3]])
    is_padding = torch.arange(4) >= lengths[..., None]
    x = x.masked_fill(is_padding[..., None], torch.nan).requires_grad_()
    values, gradient = with_gradients(pk.chamfer_distance(pk.Ragged(x, lengths=lengths), y), [x])
    assert values.shape == (2, 2) and values[1, 0] == pk.chamfer_distance(x[1, 0, :2], y)
    assert (gradient[is_padding] == 0).all() and (gradient[~is_padding] != 0).all()


@pytest.mark.parametrize("is_ragged", [False, True])
def test_nan_spoils_only_its_set(is_ragged):
    x, y = torch.randn(2, 5, 3), torch.randn(4, 3, requires_grad=True)
    x[1, 2, 0] = torch.nan
    x.requires_grad_()
    values = pk.chamfer_distance(pk.Ragged(x, lengths=[5, 5]) if is_ragged else x, y)
    assert values.isnan().tolist() == [False, True]
    assert_close(with_gradients(values, (x, y))[1:], with_gradients(dense(x[0], y), (x, y))[1:])


@pytest.mark.parametrize(("n", "m"), [(0, 3), (3, 0), (0, 0)])
def test_an_empty_set_gives_nan_and_no_gradient(n, m):
    x, y = torch.randn(2, n, 3, requires_grad=True), torch.randn(m, 3, requires_grad=True)
    values = pk.chamfer_distance(x, y)
    assert values.shape == (2,) and values.isnan().all()
    assert not any(gradient.any() for gradient in torch.autograd.grad(values.sum(), (x, y)))


def test_no_sets():
    assert pk.chamfer_distance(torch.zeros(0, 4, 3), torch.zeros(2, 3)).shape == (0,)
    none = pk.Ragged(torch.zeros(0, 3), batch=[])
    assert pk.chamfer_distance(none, none).shape == (0,)


def test_coincident_points_have_a_gradient_of_zero(backend):
    x = torch.randn(6, 2, requires_grad=True)
    for y in (x, x.detach().flip(0)):
        value, gradient = with_gradients(pk.chamfer_distance(x, y, squared=False), [x])
        assert value == 0 and not gradient.any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_halves_are_rounded_once(dtype):
    x, y = torch.randn(200, 2).to(dtype), torch.randn(30, 2).to(dtype)
    x[0] = 300  # its square is beyond float16, and its share of the mean is not
    assert_close(pk.chamfer_distance(x, y), dense(x, y).to(dtype), rtol=0, atol=0)


def test_other_inputs():
    assert_close(pk.chamfer_distance([[2**40], [2**40 + 3]], np.array([[2**40 + 1]])), torch.tensor(3.5))
    assert_close(pk.chamfer_distance(np.array([[0.0], [3.0]]), torch.ones(1, 1)), torch.tensor(3.5).double())


def test_ragged_in_other_modes():
    x, y, lengths = torch.randn(3, 5, 2, requires_grad=True), torch.randn(4, 2), torch.tensor([5, 2, 1])

    def loss(points):
        return pk.chamfer_distance(pk.Ragged(points, lengths=lengths), y).sum()

    expected = with_gradients(loss(x), [x])
    assert_close(with_gradients(torch.compile(loss, backend="aot_eager", fullgraph=True)(x), [x]), expected)
    assert_close(torch.func.vmap(torch.func.grad(loss))(x[None])[0], expected[1])
    assert_close(torch.func.jvp(loss, (x,), (x,))[1], (expected[1] * x).sum())


@pytest.mark.parametrize(
    ("x", "y", "error", "message"),
    [
        (torch.zeros(3), torch.zeros(2, 3), ValueError, "x has shape"),
        (torch.zeros(2, 3), torch.zeros(2, 4), ValueError, "x has 3 columns and y has 4"),
        (torch.zeros(2, 2, 3), torch.zeros(3, 2, 3), ValueError, r"x has \(2,\), y has \(3,\)"),
        (torch.zeros(2, 3), None, TypeError, "y is None"),
        (torch.zeros(2, 3), torch.zeros(2, 3, dtype=torch.complex64), TypeError, "y has dtype"),
        (pk.Ragged(torch.zeros(2, 3), batch=[0, 1]), torch.zeros(3, 2, 3), ValueError, "y has 3 sets and x has 2"),
    ],
)
@pytest.mark.parametrize("loss", [pk.chamfer_distance, pk.sinkhorn_divergence])
def test_errors_name_the_points(loss, x, y, error, message):
    with pytest.raises(error, match=message):
        loss(x, y)


def _large_call():
    x, y = torch.rand(50_000, 3, requires_grad=True), torch.rand(50_000, 3, requires_grad=True)
    pk.chamfer_distance(x[:99], y[:99]).backward()
    return lambda: pk.chamfer_distance(x, y).backward()


def test_memory_is_linear():
    assert peak_mib(_large_call) < 32
