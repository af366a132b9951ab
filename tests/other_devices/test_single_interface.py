"""Every function runs on a device without float64, and what float32 cannot hold is refused."""

from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from operations import OPERATIONS, inputs
from single_device import DEVICE, there
from torch.testing import assert_close

import pairkit as pk
from pairkit._dispatch import floats
from pairkit.packed import _layout

X, Y = torch.arange(12.0).view(4, 3).sin(), torch.arange(15.0).view(5, 3).cos()
LISTED = pk.RBF([1.0, 2.0, 3.0])


def agree(found, expected, tolerance=2e-5):
    found, expected = (side if isinstance(side, (tuple, list)) else [side] for side in (found, expected))
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.device == torch.device(DEVICE)
        scale = theirs.nan_to_num().abs().max().item() + 1e-3
        assert_close(ours.cpu(), theirs, check_dtype=False, rtol=0, atol=tolerance * scale, equal_nan=True)


def outcome(function, args):
    result = function(*args)
    upstream = torch.arange(result.numel()).cos().view(result.shape).to(result)
    return result, *torch.autograd.grad(result, args, upstream, materialize_grads=True)


def test_which_devices_have_float64():
    assert [floats.has_float64(torch.device(name)) for name in ("cpu", "cuda", "meta", "mps")] == [1, 1, 1, 0]
    floats._has_float64.cache_clear()
    with torch._subclasses.FakeTensorMode():
        assert not floats.has_float64(torch.device(DEVICE))


@pytest.mark.parametrize("name", OPERATIONS)
def test_operation(name):
    args = inputs(torch.float32)
    expected = outcome(OPERATIONS[name].naive, [arg.double().requires_grad_() for arg in args])
    agree(outcome(OPERATIONS[name].ours, there(*args, grad=True)), expected)


def _of_everything(x, y, w):
    metrics = pk.cdist(x[:, :2] / 2, y[:, :2] / 2, metric="haversine") + pk.cdist(x, y, metric="correlation", w=w)
    kernels = pk.kernel_logsumexp(x, y, LISTED) + pk.kernel_matmul(x, y, [0.1] * 5, 2 * pk.RBF(w))
    return metrics.sum() + kernels.sum() + pk.mmd2(x, y, pk.Matern(w), x_weights=np.arange(4.0))


MODES = {
    "compile": lambda *args: outcome(torch.compile(_of_everything, backend="aot_eager", fullgraph=True), args),
    "vmap": lambda x, y, w: torch.func.vmap(torch.func.grad(_of_everything), (0, None, None))(x[None], y, w),
    "forward mode": lambda *args: torch.func.jvp(_of_everything, args, args),
    "second order": lambda *args: outcome(
        lambda *args: torch.autograd.grad(_of_everything(*args), args[0], create_graph=True)[0], args
    ),
}


@pytest.mark.parametrize("mode", MODES)
def test_mode(mode):
    args = X, Y, torch.tensor([1.0, 2.0, 1.5])
    on_host = [arg.double().requires_grad_() for arg in args]
    expected = outcome(_of_everything, on_host) if mode == "compile" else MODES[mode](*on_host)
    agree(MODES[mode](*there(*args, grad=True)), expected, 2e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int32, torch.int64, torch.bool], ids=str)
def test_other_dtypes(dtype):
    x = (100 * X).to(dtype)
    for call in (pk.cdist, pk.RBF(80.0), lambda x: pk.cdist(x[:, :2] % 2 if x.itemsize > 1 else x, metric="jaccard")):
        found, expected = call(there(x)), call(x)
        assert found.dtype is expected.dtype
        assert_close(found.cpu(), expected)


@pytest.mark.parametrize("given", [[0.1, 0.2, 0.3], np.array([0.1, 0.2, 0.3]), [1, 2, 2**40]], ids=repr)
def test_parameters_from_the_host(given):
    calls = [
        lambda x: pk.cdist(x, w=given),
        lambda x: pk.cdist(x, metric="seuclidean", V=given),
        lambda x: pk.Matern(given)(x),
        lambda x: pk.kernel_matmul(x, x[:3], given, pk.RBF()),
        lambda x: pk.mmd2(x[:3], x, x_weights=given),
        lambda x: pk.gp_log_likelihood(x[:3], given, pk.RBF(), given),
        lambda x: pk.PackedSymmetric.from_condensed(pk.pdist(x[:3]), 0.1) @ given,
        lambda x: pk.cdist(x, [[0.5, 1.0, 2.0]], w=[x[0, 0].abs(), 0.1, 2]),
        lambda x: pk.cdist([x[0], x[1]], np.ones((2, 3))),
    ]
    for call in calls:
        agree(call(there(X)), call(X))


def test_a_float64_number_on_the_host_gets_its_gradient():
    lengthscale = torch.tensor(0.7, dtype=torch.float64, requires_grad=True)
    found, expected = (torch.autograd.grad(pk.RBF(lengthscale)(x).sum(), lengthscale) for x in (there(X), X))
    assert_close(found, expected, rtol=1e-5, atol=0)


def test_as_the_default_device():
    with torch.device(DEVICE):
        agree(pk.cdist([[0.5], [2.0]]), torch.tensor([[0, 1.5], [1.5, 0]], device="cpu"))
        assert pk.multinomial([0, 0.1, 0], 1).device == torch.device(DEVICE)
        assert pk.AliasTable(np.array([0, 0.1])).sample(2).tolist() == [1, 1]


REFUSED = {
    "points": (lambda x: pk.cdist(x, np.full((1, 3), 0.1)), "x2 has the value 0.1, which float32 would round"),
    "labels": (lambda x: pk.grouped_mmd2(x, [1.0, 1.0, 1 + 1e-9, 2.0], pk.RBF()), "groups has the value 1.0000"),
    "int32": (lambda x: pk.cdist(x.int() + 2**24 + 1), r"above 2\*\*24"),
    "int64": (lambda x: pk.cdist(x.long() - 2**40), r"above 2\*\*24"),
    "w": (lambda x: pk.cdist(x, w=[1, 1e-50, 1]), "w has the value 1e-50, which is outside the range"),
    "v": (lambda x: pk.kernel_matmul(x, x, np.full(4, 1e50), pk.RBF()), r"v has the value 1e\+50"),
    "gamma": (lambda x: pk.RBF(gamma=1e-50)(x), "gamma has the value 1e-50"),
    "0-d": (lambda x: pk.RBF(torch.tensor(1e50, dtype=torch.float64))(x), r"lengthscale has the value 1e\+50"),
    "list": (lambda x: pk.RBF([1, 1, 1e50])(x), r"the value 1e\+50"),
    "scales": (lambda x: (1e-30 * (1e-30 * pk.RBF()))(x), "a product of them"),
    "noise": (lambda x: pk.gp_log_likelihood(x, x[:, 0], pk.RBF(), 1e-50), "the value 1e-50"),
    "p": (lambda x: pk.choice(x, 2, False, [1, 1e-50, 0, 0]), "p has the value 1e-50"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_float32_cannot_hold_is_refused(name):
    call, message = REFUSED[name]
    with pytest.raises(ValueError, match=message) as raised:
        call(there(X))
    assert DEVICE in str(raised.value)


def test_while_tracing_it_is_nan():
    compiled = torch.compile(pk.cdist, backend="eager", fullgraph=True)
    distances = compiled(there(torch.tensor([[0], [2**24], [2**24 + 1]]))).cpu()
    assert distances[0, 1] == 2**24 and distances[2].isnan().all()
    assert compiled(there(X), np.full((1, 3), 0.1)).isnan().all()


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "haversine"])
def test_a_masked_row_adds_nothing(metric):
    x = there(torch.cat([X[:, :2], torch.full((1, 2), torch.nan)]), grad=True)
    (pk.cdist(x, metric=metric) + pk.Matern()(x))[:4, :4].sum().backward()
    assert x.grad.isfinite().all() and not x.grad[4].any()


def test_the_median_of_a_subsample():
    x = torch.randn(2100, 1)
    agree(pk.median_distance(there(x)), pk.median_distance(x), 1e-6)


def test_the_fused_and_the_independence_test():
    x = torch.arange(120.0).view(60, 2).sin()

    def results(x):
        generator = torch.Generator().manual_seed(0)
        tests = pk.mmd_test(x, 3 * x, "adaptive", generator=generator), pk.hsic_test(x, x**2, generator=generator)
        return [part for test in tests for part in (*test, test.null_distribution)]

    agree(results(there(x)), results(x))


def test_logits():
    logits = there(torch.tensor([-2000.0, 0.0, -torch.inf, -1000.0]))
    assert pk.multinomial(logits, 3, from_logits=True).tolist() == [1, 3, 0]
    assert pk.multinomial(logits, 3, True, from_logits=True).tolist() == [1, 1, 1]


def test_mmd_test():
    x, y = there(torch.randn(30, 2), torch.randn(40, 2))
    statistic, pvalue = pk.mmd_test(x, y + 3, permutations=99)
    agree([statistic, pvalue], [pk.mmd2(x.cpu(), y.cpu() + 3, unbiased=True), torch.tensor(0.01)])
    assert pk.mmd_test(x[:1].expand(9, 2), x[:1].expand(5, 2), pk.RBF(), permutations=99).pvalue == 1


def test_a_likelihood_of_several_panels():
    def likelihood(x, y, w):
        return pk.gp_log_likelihood(x, y, pk.Matern(w) + pk.Laplacian(), 0.1)

    args = torch.randn(130, 2), torch.randn(130), torch.ones(2)
    expected = outcome(likelihood, [arg.double().requires_grad_() for arg in args])
    with mock.patch.object(_layout, "panel_width", lambda like, n: 40):
        agree(outcome(likelihood, there(*args, grad=True)), expected, 2e-4)


def test_sampling():
    weights = there(torch.tensor([0, 1, 3, 0]) * 2**40)
    draws = [
        pk.choice(4, 4000, p=weights),
        pk.choice(there(torch.arange(4)), 4000, p=[0, 0.1, 0.3, 0]),
        pk.multinomial(weights.expand(4000, 4).half().sign() * there(torch.tensor([0, 1, 3, 0])), 2)[:, 0],
        pk.AliasTable(weights).sample(4000),
        there(torch.tensor(list(pk.WeightedRandomSampler(weights, 4000)))),
    ]
    for drawn in draws:
        # Five standard deviations.
        agree(drawn.bincount(minlength=4) / 4000, torch.tensor([0, 0.25, 0.75, 0]), 0.046)
        assert ((drawn == 1) | (drawn == 2)).all()
    for population in (50, 10_000):
        assert len(pk.choice(torch.arange(population, device=DEVICE), 50, False).unique()) == 50
    with pytest.raises(ValueError, match=r"input\[1\] is negative"):
        pk.multinomial(there(torch.tensor([1.0, -1.0])), 1)


def test_weights_of_any_size_are_drawn():
    weights = there(torch.tensor([1e-37, 3e38, 0, 3e38, 1.0]))
    assert pk.multinomial(weights, 4).tolist()[2:] == [4, 0]


def test_one_rank():
    """Gloo cannot take the stand-in's tensors, and with one rank a collective is a copy."""

    def calls(module, x, y, w):
        mmd = module.mmd2(x, y, pk.RBF(w), unbiased=True, x_weights=[0.1, 0.2, 0, 0.4]) + module.mmd2(x, y, pk.RBF(w))
        return mmd + module.kernel_matmul(x, y, y, pk.RBF(w)) + module.knn(x, y, 3, w=w).distances.detach()

    args = X, Y, torch.tensor([1.0, 2.0, 1.5])
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with mock.patch.object(dist, "all_gather", lambda parts, tensor, group: parts[0].copy_(tensor)):
            found = outcome(lambda *args: calls(pk.distributed, *args), there(*args, grad=True))
        with pytest.raises(ValueError, match="which has no float64"):
            pk.distributed.choice(there(torch.ones(3)), 1)
    finally:
        dist.destroy_process_group()
    agree(found, outcome(lambda *args: calls(pk, *args), [arg.double().requires_grad_() for arg in args]))


@pytest.mark.parametrize("is_matrix_free", [False, True])
def test_gpytorch(is_matrix_free):
    import gpytorch

    from pairkit.gpytorch import ExactMarginalLogLikelihood, MatrixFreeKernel, accelerate

    def loss_and_gradients(x, y):
        base, likelihood = gpytorch.kernels.MaternKernel(ard_num_dims=3), gpytorch.likelihoods.GaussianLikelihood()
        kernel = gpytorch.kernels.ScaleKernel(MatrixFreeKernel(base) if is_matrix_free else base).to(x)
        mll = ExactMarginalLogLikelihood(likelihood.to(x), gpytorch.models.ExactGP(x, y, likelihood))
        with accelerate():
            loss = mll(gpytorch.distributions.MultivariateNormal(0 * y, kernel(x)), y) + (kernel(x) @ y).sum()
            loss = loss + gpytorch.kernels.RQKernel().to(x)(x).to_dense().sum() + kernel(x, diag=True).sum()
        return loss, *torch.autograd.grad(loss, [*kernel.parameters(), *likelihood.parameters()])

    agree(loss_and_gradients(*there(X, Y[:4, 0])), loss_and_gradients(X.double(), Y[:4, 0].double()))
