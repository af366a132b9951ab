"""sinkhorn_divergence, against POT's converged plans in float64."""

import math

import numpy as np
import ot
import pytest
import torch
from cloud_cases import LAYOUTS, laid_out, ragged, sets_of, with_gradients
from footprint import peak_mib
from oracle import sample
from sinkhorn_cases import BLUR, TIGHT, agree, ours, weighted_pair, weights_of
from torch.testing import assert_close

import pairkit as pk

pytestmark = pytest.mark.filterwarnings("error:sinkhorn_divergence")


def costs(x, y, p):
    return torch.linalg.vector_norm(x.double()[:, None] - y.double(), dim=-1) ** p / p


def transport(x, y, a, b, blur, p):
    """The dual objective at POT's potentials, which has the true gradients there."""
    cost, epsilon = costs(x, y, p), blur**p
    given = [tensor.detach().numpy() for tensor in (a, b, cost)]
    log = ot.sinkhorn(*given, epsilon, numItermax=100_000, stopThr=1e-13, log=True)[1]
    assert log["err"][-1] < 1e-13
    f, g = epsilon * torch.tensor(np.log(log["u"] / given[0])), epsilon * torch.tensor(np.log(log["v"] / given[1]))
    return a @ f + b @ g - epsilon * (a @ ((f[:, None] + g - cost) / epsilon).exp() @ b - 1)


def oracle(x, y, a=None, b=None, blur=BLUR, p=2):
    if len(x) == 0 or len(y) == 0:
        return torch.tensor(torch.nan, dtype=torch.float64)
    a, b = (torch.ones(len(z)).double() if w is None else w.double() for z, w in ((x, a), (y, b)))
    a, b = a / a.sum(), b / b.sum()
    return transport(x, y, a, b, blur, p) - (transport(x, x, a, a, blur, p) + transport(y, y, b, b, blur, p)) / 2


@pytest.mark.parametrize("p", [1, 2])
def test_values_and_gradients(p):
    sets = [*sets_of([40], 3), *sets_of([31], 3, 0.3)]
    inputs = *sets, *weights_of(sets)
    agree(with_gradients(ours(*inputs, p=p), inputs), with_gradients(oracle(*inputs, p=p), inputs))


@pytest.mark.parametrize("p", [1, 2])
def test_float32_on_each_back_end(backend, p):
    inputs = [tensor.detach().float().requires_grad_() for tensor in weighted_pair()]
    found = with_gradients(ours(*inputs, blur=1.0, p=p, tol=1e-4), inputs)
    assert all(tensor.dtype is torch.float32 for tensor in found)
    agree(found, with_gradients(oracle(*inputs, blur=1.0, p=p), inputs), 1e-4)


def test_the_default_tolerance_leaves_an_error_of_second_order():
    x, y = *sets_of([60]), *sets_of([50], shift=0.2)
    agree(pk.sinkhorn_divergence(x, y, 0.15), oracle(x, y, blur=0.15), 1e-6)


def test_points_and_weights_broadcast():
    shapes = (2, 1, 6, 2), (5, 2), (6,), (3, 5)
    inputs = x, y, a, b = [(torch.rand(shape, dtype=torch.float64) + 0.1).requires_grad_() for shape in shapes]
    expected = torch.stack([oracle(x[i, 0], y, a, b[j]) for i in range(2) for j in range(3)]).view(2, 3)
    agree(with_gradients(ours(*inputs), inputs), with_gradients(expected, inputs))


@pytest.mark.parametrize(("layouts", "p"), list(zip(LAYOUTS, [2, 1, 1, 2], strict=True)), ids=str)
def test_ragged(layouts, p):
    xs, ys = sets_of([5, 0, 1, 3, 0, 9]), sets_of([7, 4, 6, 0, 0, 2], shift=0.3)
    a, b = weights_of(xs), weights_of(ys)
    sides = ragged(xs, layouts[0]), ragged(ys, layouts[1]), laid_out(a, layouts[0]), laid_out(b, layouts[1])
    expected = torch.stack([oracle(*one, p=p) for one in zip(xs, ys, a, b, strict=True)])
    agree(with_gradients(ours(*sides, p=p), xs + ys + a + b), with_gradients(expected, xs + ys + a + b))


def test_ragged_meets_plain_and_padding_has_no_gradient():
    x, lengths, (y,) = torch.rand(2, 1, 4, 2, dtype=torch.float64), [[4], [2]], sets_of([5])
    x[1, 0, 2:] = torch.nan
    x.requires_grad_()
    expected = with_gradients(torch.stack([oracle(x[0, 0], y), oracle(x[1, 0, :2], y)])[:, None], (x, y))
    agree(with_gradients(ours(pk.Ragged(x, lengths=lengths), y), (x, y)), expected)
    agree(with_gradients(ours(y, pk.Ragged(x, lengths=lengths)), (x, y)), expected)


def annealed(x, y, a, b, blur, p, diameter):
    """GeomLoss's schedule, in dense form."""
    a, b = a / a.sum(), b / b.sum()
    sides = [(x, y, b), (y, x, a), (x, x, a), (y, y, b)]

    def targets(potentials, epsilon):
        facing = zip(sides, [potentials[at] for at in (1, 0, 2, 3)], strict=True)
        logs = [(w.log() + f / epsilon).detach() - costs(u, v.detach(), p) / epsilon for (u, v, w), f in facing]
        return [-epsilon * terms.logsumexp(-1) for terms in logs]

    potentials = targets([0] * 4, diameter**p)
    for scale in [diameter, *np.exp(np.arange(math.log(diameter), math.log(blur), math.log(0.5))), blur]:
        potentials = [(f + t) / 2 for f, t in zip(potentials, targets(potentials, scale**p), strict=True)]
    f, g, of_x, of_y = targets(potentials, blur**p)
    return a @ (f - of_x) + b @ (g - of_y)


@pytest.mark.parametrize(("p", "blur"), [(1, 0.05), (2, 0.05), (2, 10.0)])
def test_annealing_alone(p, blur):
    inputs = weighted_pair()
    pooled = torch.cat(inputs[:2]).detach()
    expected = annealed(*inputs, blur, p, (pooled.amax(0) - pooled.amin(0)).norm().item())
    agree(with_gradients(ours(*inputs, blur, None, p=p), inputs), with_gradients(expected, inputs), 1e-13)


@pytest.mark.parametrize("d", [3, 64])
@pytest.mark.parametrize("p", [1, 2])
@pytest.mark.parametrize("kind", ["shifted", "clustered", "near duplicates"])
def test_annealing_of_hard_data(kind, p, d):
    x, y = sample(kind, 150, 120, d, torch.float32)
    pooled = torch.cat([x, y]).double()
    diameter = (pooled.amax(0) - pooled.amin(0)).norm().item()
    expected = annealed(x, y, torch.ones(150).double(), torch.ones(120).double(), BLUR, p, diameter)
    assert_close(ours(x, y, p=p, tol=None), expected.float())


def test_annealing_gives_what_geomloss_gave():
    """Its SamplesLoss() in version 0.3.1. The two sets of the batch share their schedule."""
    x, y = torch.arange(60.0).double().view(2, 10, 3).sin(), torch.arange(42.0).double().view(2, 7, 3).square().cos()
    recorded = torch.tensor([0.49093030515982716, 0.6306401615431585], dtype=torch.float64)
    agree(pk.sinkhorn_divergence(x, y, tol=None), recorded, 1e-13)


def test_annealing_makes_no_needless_pass(native_calls):
    x, y = torch.tensor([[0.0], [0.5]], requires_grad=True), torch.tensor([[0.7]])
    pk.sinkhorn_divergence(x, y, 0.1, tol=None).backward()
    # Four potentials at the blurs 0.7 (three times), 0.35, 0.175 and 0.1 (twice), and two gradients for x.
    assert (native_calls.count("forward"), native_calls.count("backward")) == (4 * 7, 2)


def _clusters():
    """One point in 50 must cross to the other cluster."""
    x, y = 0.1 * torch.randn(2, 200, 2)
    x[:100] += 2
    y[:104] += 2
    return x, y


@pytest.mark.parametrize(
    ("clouds", "most"),
    [
        (lambda: torch.rand(2, 200, 3), 200),
        (lambda: (torch.randn(200, 3), torch.randn(150, 3) + 1), 600),
        (lambda: torch.randn(2, 50, 64), 600),
        (_clusters, 700),
        (lambda: (torch.cat([torch.randn(100, 2), torch.tensor([[30.0, 0.0]])]), torch.randn(100, 2)), 1200),
    ],
    ids=["cube", "normal", "wide", "clusters", "outlier"],
)
def test_the_default_call_converges_in_few_passes(clouds, most, native_calls, set_threads):
    """Plain Sinkhorn takes thousands on all but the first."""
    set_threads(1)  # on a busy machine, each short pass would wait for the other threads
    x, y = clouds()
    exact = ot.emd2([], [], costs(x, y, 2).numpy())
    # Entropy moves each transport by at most ε log n.
    assert abs(pk.sinkhorn_divergence(x, y) - exact) < 0.05**2 * math.log(len(x))
    assert len(native_calls) < most


def test_it_warns_at_the_line_that_called():
    with pytest.warns(UserWarning, match="did not converge.*max_iterations=2, tol=0.001 or blur=0.05") as caught:
        value = pk.sinkhorn_divergence(torch.randn(30, 2), torch.randn(20, 2), max_iterations=2)
    assert [warning.filename for warning in caught] == [__file__] and value.isfinite()


def test_the_warning_gives_the_error_of_a_plain_step():
    x, y = 10 * torch.randn(100, 3), 10 * torch.randn(99, 3)
    with pytest.warns(UserWarning, match=r"error is 0\.0[01]"):
        pk.sinkhorn_divergence(x, y, max_iterations=200)


@pytest.mark.parametrize("seed", [0, 1])
def test_clouds_of_a_thousand_blurs_converge(seed, set_threads):
    set_threads(1)
    torch.manual_seed(seed)
    x, y = 10 * torch.randn(100, 3), 10 * torch.randn(99, 3)
    assert abs(pk.sinkhorn_divergence(x, y) - ot.emd2([], [], costs(x, y, 2).numpy())) < 0.05**2 * math.log(100)


@pytest.mark.parametrize("is_ragged", [False, True])
@pytest.mark.parametrize("far", [1e7, 1e18])
def test_a_far_set_does_not_spoil_the_annealing_of_another(far, is_ragged):
    x, y = torch.rand(2, 50, 3), torch.rand(40, 3, requires_grad=True)
    x[1, 0, 0] = far
    x.requires_grad_()
    found = pk.sinkhorn_divergence(pk.Ragged(x, lengths=[50, 50]) if is_ragged else x, y, tol=None)[0]
    # The same blurs, from where they are still far above the first set.
    diameter = far / 2 ** math.floor(math.log2(far / 1e4))
    expected = annealed(x[0], y, torch.ones(50).double(), torch.ones(40).double(), 0.05, 2, diameter)
    agree(with_gradients(found, (x, y)), with_gradients(expected, (x, y)), 1e-6)


@pytest.mark.parametrize("moved", [(1,), (1, 0, 0)], ids=["offset", "outlier"])
def test_annealing_in_float32_is_that_in_float64(moved):
    x, y = torch.rand(2, 2, 40, 3)
    x[moved] = x[moved].round() + 5e6
    y[moved] = y[moved].round() + 5e6
    agree(pk.sinkhorn_divergence(x, y, tol=None), pk.sinkhorn_divergence(x.double(), y.double(), tol=None), 1e-6)


@pytest.mark.parametrize("tol", [None, 1e-3])
def test_small_sets_keep_their_digits_in_a_large_box(tol):
    x, y = 1e-4 * torch.rand(50, 3), 1e-4 * torch.rand(40, 3)
    found = pk.sinkhorn_divergence(torch.stack([x, x + 1]), torch.stack([y, y + 1]), tol=tol)[0]
    assert_close(found, pk.sinkhorn_divergence(x, y, tol=tol), rtol=1e-3, atol=0)


def test_float32_points_reach_a_tolerance_below_their_rounding():
    x, y = torch.rand(7, 2, requires_grad=True), torch.rand(5, 2) + 100
    # A shift leaves the plan as it is, and adds to each row's gradient its share of the shift.
    expected = with_gradients(oracle(x, y - 100), [x])[1] - 100 / 7
    assert_close(with_gradients(ours(x, y), [x])[1], expected, rtol=2e-7, atol=0)


def test_a_wide_blur_keeps_its_digits():
    x, y = torch.rand(7, 2), torch.rand(5, 2) + 1
    assert_close(pk.sinkhorn_divergence(x, y, 1000), oracle(x, y, blur=1000).float())


def test_it_gives_up_on_a_tolerance_below_all_rounding(native_calls):
    x, y = sets_of([40, 30])
    with pytest.warns(UserWarning, match="rounding in torch.float64"):
        value = ours(x, y, tol=1e-20, max_iterations=100_000)
    assert len(native_calls) < 1000
    agree(value, oracle(x, y), 1e-13)


@pytest.mark.parametrize("scale", [2.0**-60, 2.0**55])
@pytest.mark.parametrize("p", [1, 2])
def test_the_unit_of_length_does_not_matter(p, scale):
    x, y = torch.rand(7, 2, requires_grad=True), torch.rand(5, 2)
    scaled = ours(x * scale, y * scale, blur=BLUR * scale, p=p, tol=None).double() / scale**p
    agree(with_gradients(scaled, [x]), with_gradients(ours(x, y, p=p, tol=None), [x]), 1e-6)


@pytest.mark.parametrize("p", [1, 2])
def test_equal_clouds(p):
    x = torch.rand(20, 2, requires_grad=True)
    assert not any(result.any() for result in with_gradients(pk.sinkhorn_divergence(x, x, p=p, tol=None), [x]))
    assert 0 <= pk.sinkhorn_divergence(x, x, p=p) < 1e-5
    assert pk.sinkhorn_divergence(torch.ones(3, 2), torch.ones(2, 2), p=p).abs() < 1e-9


@pytest.mark.parametrize("tol", [None, TIGHT])
@pytest.mark.parametrize("held", [torch.nan, torch.inf, 1e300, 50.0])
def test_a_row_of_weight_zero_is_left_out(held, tol):
    inputs = x, y, a, b = weighted_pair()
    row, weight = torch.full((1, 2), held, dtype=x.dtype, requires_grad=True), a.new_zeros(1).requires_grad_()
    value = ours(torch.cat([row, x]), y, torch.cat([weight, a]), b, tol=tol)
    *found, of_row, of_weight = with_gradients(value, [*inputs, row, weight])
    agree(found, with_gradients(ours(*inputs, tol=tol), inputs), 1e-12)
    assert not of_row.any() and of_weight.isfinite() and (of_weight != 0) == (held == 50)


def test_a_weight_of_zero_has_its_true_gradient():
    x, y, a, b = weighted_pair()
    nearly, exactly = (a.detach().index_fill(0, torch.tensor(2), least).requires_grad_() for least in (1e-12, 0.0))
    agree(with_gradients(ours(x, y, exactly, b), [exactly]), with_gradients(oracle(x, y, nearly, b), [nearly]))


@pytest.mark.parametrize("is_ragged", [False, True])
@pytest.mark.parametrize("held", [torch.nan, torch.inf])
def test_a_set_that_is_not_finite_spoils_no_other(held, is_ragged):
    x, (y,) = torch.rand(2, 5, 2, dtype=torch.float64), sets_of([4])
    x[1, 2, 0] = held
    x.requires_grad_()
    values = ours(pk.Ragged(x, lengths=[5, 5]) if is_ragged else x, y)
    assert torch.autograd.grad(values.sum(), x, retain_graph=True)[0].isnan().any((1, 2)).tolist() == [False, True]
    expected = torch.stack([oracle(x[0], y), torch.tensor(torch.nan)])
    agree(with_gradients(values, (x, y)), with_gradients(expected, (x, y)))


@pytest.mark.parametrize("tol", [None, 1e-3])
@pytest.mark.parametrize(("n", "m"), [(0, 3), (3, 0), (0, 0)])
def test_an_empty_set_gives_nan_and_no_gradient(n, m, tol):
    inputs = [torch.rand(shape, requires_grad=True) for shape in ((2, n, 3), (m, 3), (n,), (m,))]
    values = ours(*inputs, tol=tol)
    assert values.shape == (2,) and values.isnan().all()
    assert not any(gradient.any() for gradient in torch.autograd.grad(values.sum(), inputs))


def test_an_empty_set_keeps_an_incoming_nan_from_the_others():
    x, y = torch.rand(3, 8, 3, requires_grad=True), torch.rand(6, 3, requires_grad=True)
    values = pk.sinkhorn_divergence(pk.Ragged(x, lengths=[8, 0, 5]), y)
    found = torch.autograd.grad(values.sqrt().nanmean(), (x, y), retain_graph=True)
    assert_close(found, torch.autograd.grad(values[::2].sqrt().mean(), (x, y)))


def test_no_sets_and_sets_with_no_weight():
    none = pk.Ragged(torch.zeros(0, 3), batch=[])
    assert ours(torch.zeros(0, 4, 3), torch.zeros(2, 3)).shape == ours(none, none).shape == (0,)
    values = ours(pk.Ragged(torch.zeros(2, 1), batch=[0, 1]), torch.ones(1, 1), [1e308, 0])
    assert_close(values, torch.tensor([0.5, torch.nan]), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_halves_are_rounded_once(dtype):
    x, y = torch.rand(9, 2).to(dtype).requires_grad_(), torch.rand(8, 2).to(dtype)
    value, gradient = with_gradients(pk.sinkhorn_divergence(x.float(), y.float()), [x])
    assert_close(with_gradients(pk.sinkhorn_divergence(x, y), [x]), (value.to(dtype), gradient), rtol=0, atol=0)


def test_other_inputs():
    found = pk.sinkhorn_divergence([[2**40], [7]], np.array([[2**40 + 3]]), np.float32(1), x_weights=[True, False])
    assert_close(found, torch.tensor(4.5))
    assert_close(pk.sinkhorn_divergence(np.zeros((1, 1)), [[3.0]], p=1.0), torch.tensor(3.0).double())


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"blur": 0}, ValueError, "blur has the value 0"),
        ({"blur": math.nan}, ValueError, "blur has the value nan"),
        ({"blur": torch.tensor(1.0, requires_grad=True)}, TypeError, "blur is a tensor that requires grad"),
        ({"p": 3}, ValueError, "p is 3"),
        ({"tol": -1}, ValueError, "tol has the value -1"),
        ({"tol": "tight"}, TypeError, "tol is 'tight'"),
        ({"max_iterations": 0}, ValueError, "max_iterations is 0"),
        ({"max_iterations": 1.5}, TypeError, "max_iterations is 1.5"),
        ({"x_weights": [1, 2]}, ValueError, r"x_weights has shape \(2,\)"),
        ({"y_weights": [1, -2]}, ValueError, "y_weights has the value -2"),
        ({"y_weights": [1, math.inf]}, ValueError, "y_weights has the value inf"),
        ({"y_weights": [[1, 1], [0, 0]]}, ValueError, "y_weights must have at least 1 weight above zero"),
        ({"x_weights": torch.ones(2, 3), "y_weights": torch.ones(3, 2)}, ValueError, r"x_weights has \(2,\)"),
    ],
)
def test_errors_name_the_argument(settings, error, message):
    with pytest.raises(error, match=message):
        pk.sinkhorn_divergence(torch.zeros(3, 1), torch.ones(2, 1), **settings)


@pytest.mark.parametrize("tol", [None, 1e-3])
def test_progress_is_one_bar_that_fills(tol, monkeypatch):
    import tqdm.auto

    bars = []

    class Bar(tqdm.auto.tqdm):
        def __init__(self, **settings):
            super().__init__(**settings)
            bars.append([])

        def update(self, step):
            super().update(step)
            bars[-1].append(self.n)

    monkeypatch.setattr(tqdm.auto, "tqdm", Bar)
    inputs = weighted_pair()
    assert ours(*inputs, tol=tol, progress=True) == ours(*inputs, tol=tol)
    (shares,) = bars
    assert 0 < shares[len(shares) // 2] < 1 and shares[-1] == pytest.approx(1)


def _large_call(rows, blur):
    x, y = torch.rand(rows, 3, requires_grad=True), torch.rand(rows, 3, requires_grad=True)
    pk.sinkhorn_divergence(x[:99], y[:99], 1.0).backward()
    return lambda: pk.sinkhorn_divergence(x, y, blur).backward()


@pytest.mark.parametrize(("rows", "blur"), [(4_000, 1.0), pytest.param(50_000, 1.0, marks=pytest.mark.slow)])
def test_memory_is_linear(rows, blur):
    """One matrix of the smaller size would take 61 MiB."""
    assert peak_mib(_large_call, rows, blur) < 128 * rows / 50_000
