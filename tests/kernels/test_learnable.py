"""`Learnable`: a kernel that follows all that torch does to a module."""

import copy
import io
import math
import operator
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import pairkit as pk
from pairkit.kernels import prepared

X = torch.arange(18.0).view(6, 3).sin()


def seasonal(size=1.0):
    trend = (2 * size) * pk.Matern([size, 3 * size], nu=1.5).on([0, 2])
    return trend * pk.Periodic(size, period=3 * size).on(1) + size / 2


def names(module):
    return list(module.state_dict())


def test_each_number_is_a_parameter_named_from_left_to_right():
    learnable = pk.Learnable(seasonal() + pk.RationalQuadratic(alpha=2) + pk.RBF(gamma=3) + pk.Polynomial(gamma=4))
    assert_close(
        {name: log.exp().tolist() for name, log in learnable.named_parameters()},
        {
            "log_scale_0": 2.0,
            "log_lengthscale_0": [1.0, 3.0],
            "log_lengthscale_1": 1.0,
            "log_period_0": 3.0,
            "log_constant_0": 0.5,
            "log_lengthscale_2": 1.0,
            "log_alpha_0": 2.0,
            "log_gamma_0": 3.0,
            "log_gamma_1": 4.0,
        },
        rtol=1e-6,
        atol=0,
    )
    assert not list(learnable.buffers()) and "period_0=tensor(3." in repr(learnable)
    assert names(pk.Learnable(pk.Polynomial() * pk.Energy())) == []


CALLS = {
    "call": lambda kernel: kernel(X, X + 1),
    "diag": lambda kernel: kernel.diag(X),
    "kernel_matmul": lambda kernel: pk.kernel_matmul(X, None, X, kernel),
    "kernel_logsumexp": lambda kernel: pk.kernel_logsumexp(X, X + 1, kernel),
    "mmd2": lambda kernel: pk.mmd2(X, X + 1, kernel),
    "mmd2 with padding": lambda kernel: pk.mmd2(X, X + 1, kernel, x_weights=torch.arange(6)),
    "mmd2 of sets": lambda kernel: pk.mmd2(pk.Ragged(X, batch=torch.arange(6) // 4), X + 1, kernel),
    "grouped_mmd2": lambda kernel: pk.grouped_mmd2(X, torch.arange(6) % 2, kernel),
    "mmd_test": lambda kernel: pk.mmd_test(X, X + 1, kernel, permutations=3).statistic,
    "from_kernel": lambda kernel: pk.PackedSymmetric.from_kernel(X, kernel).data,
    "gp_log_likelihood": lambda kernel: pk.gp_log_likelihood(X, X[:, 0], kernel, 0.5),
}


@pytest.mark.parametrize("name", CALLS)
def test_it_goes_wherever_a_kernel_does(name):
    log_size, learnable = torch.zeros((), requires_grad=True), pk.Learnable(seasonal())
    size = log_size.exp()
    trend = (2 * size) * pk.Matern(size * torch.tensor([1, 3]), nu=1.5).on([0, 2])
    found, expected = CALLS[name](learnable), CALLS[name](trend * pk.Periodic(size, period=3 * size).on(1) + size / 2)
    assert_close(found, expected)
    if name != "mmd_test":
        (found + expected).sum().backward()
        assert_close(sum(log.grad.sum() for log in learnable.parameters()), log_size.grad)


@pytest.mark.parametrize("assign", [False, True])
def test_load_state_dict(assign):
    learnable = pk.Learnable(seasonal())
    learnable(X)
    learnable.load_state_dict(pk.Learnable(seasonal(2.0)).state_dict(), assign=assign)
    assert_close(learnable(X), seasonal(2.0)(X))


def test_made_on_the_meta_device_and_loaded_later():
    with torch.device("meta"):
        learnable = pk.Learnable(seasonal())
    assert all(log.is_meta for log in learnable.parameters()) and "meta" in repr(learnable)
    assert learnable(X.to("meta")).shape == (6, 6)
    learnable.load_state_dict(pk.Learnable(seasonal(2.0)).state_dict(), assign=True)
    assert_close(learnable(X), seasonal(2.0)(X))


def test_it_follows_to():
    learnable = pk.Learnable(torch.tensor(2.0) * pk.RBF(3.0))
    assert (learnable.double().kernel.scale.dtype, learnable.kernel.lengthscale.dtype) == (torch.float64,) * 2
    assert learnable(X).dtype is torch.float32
    assert_close(learnable.bfloat16()(X), 2 * pk.RBF(torch.tensor(3.0).log().bfloat16().float().exp())(X))
    assert learnable.to("meta").kernel.scale.is_meta and learnable.kernel.lengthscale.is_meta


def test_functional_call_and_an_ensemble():
    members = [pk.Learnable(seasonal(size)) for size in (1.0, 2.0)]
    stacked, _ = torch.func.stack_module_state(members)
    found = torch.vmap(lambda state: torch.func.functional_call(members[0], state, X))(stacked)
    assert_close(found, torch.stack([seasonal(size)(X) for size in (1.0, 2.0)]))
    assert_close(members[0](X), seasonal()(X))


def safely_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    with torch.serialization.safe_globals([pk.Learnable]):
        return torch.load(file, weights_only=True)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value)), safely_loaded])
def test_a_copy_has_parameters_of_its_own(duplicate):
    inner = pk.Learnable(seasonal())
    original = inner * inner.on(slice(None, None, -1)) + torch.tensor(1.0) * pk.RBF()
    expected, twin = original(X), duplicate(original)
    nn.init.ones_(inner.log_scale_0)
    assert names(twin) == names(original) and len(list(twin.parameters())) == 5
    assert torch.equal(twin(X), expected) and not torch.equal(original(X), expected)


def test_one_graph_follows_the_parameters():
    torch.compiler.reset()
    learnable = pk.Learnable(2 * pk.Periodic().on(1)) * pk.Matern()
    compiled = torch.compile(learnable, fullgraph=True, backend="aot_eager")
    compiled(X)
    logs = [nn.init.constant_(log, 0.5) for log in learnable.parameters()]
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(*[(one, torch.autograd.grad(one.sum(), logs)) for one in (compiled(X), learnable(X))])


@pytest.mark.parametrize("tensor_first", [False, True], ids=["learnable first", "tensor first"])
@pytest.mark.parametrize("combine", [operator.mul, operator.add])
def test_it_is_combined_with_a_tensor_in_a_compiled_graph(combine, tensor_first):
    torch.compiler.reset()
    learnable, number = pk.Learnable(pk.RBF(2.0)), torch.tensor(3.0, requires_grad=True)

    def matrix(x):
        return (combine(number, learnable) if tensor_first else combine(learnable, number))(x)

    results = torch.compile(matrix, fullgraph=True, backend="aot_eager")(X), combine(learnable(X), number)
    assert_close(*[(one, torch.autograd.grad(one.sum(), [number, *learnable.parameters()])) for one in results])


def test_an_exported_program_is_saved_and_loaded():
    learnable, file = pk.Learnable(seasonal()), io.BytesIO()
    torch.export.save(torch.export.export(learnable, (X,), dynamic_shapes=({0: torch.export.Dim.AUTO},)), file)
    file.seek(0)
    loaded, x = torch.export.load(file).module(), torch.randn(9, 3, requires_grad=True)
    assert_close(*[(one, torch.autograd.grad(one.sum(), x)) for one in (loaded(x), learnable(x))])


def test_tensors_stay_what_they_are():
    fixed, free = torch.tensor(0.0), nn.Parameter(torch.tensor(2.0))
    learnable = pk.Learnable(pk.RBF(free) + fixed * pk.Polynomial(gamma=free, coef0=fixed))
    assert [(name, id(tensor)) for name, tensor in learnable.named_parameters()] == [("lengthscale_0", id(free))]
    assert [(name, id(tensor)) for name, tensor in learnable.named_buffers()] == [("scale_0", id(fixed))]
    learnable.load_state_dict({"lengthscale_0": torch.tensor(3.0), "scale_0": torch.tensor(1.0)}, assign=True)
    assert_close(learnable(X), (pk.RBF(3) + pk.Polynomial(gamma=3))(X))


def test_a_part_that_is_used_twice_has_one_parameter_and_one_pass():
    shared = pk.RBF([1, 2, 3])
    learnable = pk.Learnable(shared + 2 * shared)
    assert names(learnable) == ["log_lengthscale_0", "log_scale_0"]
    assert len(prepared(learnable).passes(X, None, {})) == 1
    assert names(pk.Learnable(pk.RBF() + pk.RBF())) == ["log_lengthscale_0", "log_lengthscale_1"]


@pytest.mark.parametrize(
    "expression",
    [
        lambda a, b: a + b,
        lambda a, b: a * b * a + b * (a + b),
        lambda a, b: (scaled := torch.tensor(2.0) * a) * (b + scaled.on([2, 1, 0])),
        lambda a, b: 2 * a + b * 3 + 1,
        lambda a, b: 1 + pk.RBF(2) * a * pk.Energy() + (pk.Laplacian() + b),
        lambda a, b: torch.tensor(2.0) * a + (np.full((1, 1), 3.0) * b + torch.tensor(1.0)),
        lambda a, b: torch.tensor(2.0) + sum([a, b]).on([2, 1, 0]),
    ],
)
def test_algebra_shares_the_parameters_and_learns_no_more(expression):
    first, second = pk.Learnable(seasonal()), pk.Learnable(pk.RBF())
    result = expression(first, second)
    assert isinstance(result, pk.Learnable) and set(result.parameters()) == {*first.parameters(), *second.parameters()}
    first.load_state_dict(pk.Learnable(seasonal(2.0)).state_dict(), assign=True)
    expected = expression(seasonal(2.0), pk.RBF())(X)
    assert_close(result(X), expected)
    zeros = {name: torch.zeros_like(log) for name, log in result.named_parameters()}
    assert not torch.allclose(torch.func.functional_call(result, zeros, X), expected)
    assert_close(result(X), expected)


def test_a_long_sum_of_modules_is_flat():
    total = sum(pk.Learnable(pk.RBF()) for _ in range(40))
    assert names(total) == [f"part_{number}.log_lengthscale_0" for number in range(40)]
    assert_close(total(X), 40 * pk.RBF()(X))


@pytest.mark.parametrize("log", [-1e4, 1e4, math.inf])
def test_any_step_leaves_a_valid_kernel(log):
    learnable = pk.Learnable(pk.RBF())
    nn.init.constant_(learnable.log_lengthscale_0, log)
    assert torch.equal(learnable(X), torch.eye(6) if log < 0 else torch.ones(6, 6))


@pytest.mark.parametrize(
    ("make", "steps"),
    [
        (lambda logs: torch.optim.Adam(logs, 0.03), 120),
        (lambda logs: torch.optim.LBFGS(logs, line_search_fn="strong_wolfe"), 2),
    ],
    ids=["Adam", "LBFGS"],
)
def test_fitting_finds_the_period(make, steps):
    x = 8 * torch.rand(60, 1, dtype=torch.float64)
    y = (2 * math.pi * x[:, 0] / 2.5).sin() + 0.1 * torch.randn(60)
    learnable = pk.Learnable(1.0 * pk.Periodic(period=2.4) * pk.RBF(20.0)).double()
    optimiser = make(learnable.parameters())

    def loss():
        optimiser.zero_grad()
        value = -pk.gp_log_likelihood(x, y, learnable, 0.01) / 60
        value.backward()
        return value

    before = loss()
    for _ in range(steps):
        optimiser.step(loss)
    assert loss() < before and learnable.kernel.parts[0].period.item() == pytest.approx(2.5, abs=0.02)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pk.Learnable(pk.RBF), TypeError, "it must be a pairkit kernel"),
        (lambda: pk.Learnable(pk.Learnable(pk.RBF())), TypeError, "learnable already"),
        (lambda: pk.Learnable(0 * pk.RBF()), ValueError, "scale is 0.0, but to be learned.*give it as a tensor"),
        (lambda: pk.Learnable(pk.RBF(1e60)), ValueError, "within the range of torch.float32"),
        (lambda: pk.Learnable(pk.RBF()) + "rbf", TypeError, "'Learnable' and 'str'"),
        (lambda: None + pk.Learnable(pk.RBF()), TypeError, "'NoneType' and 'Learnable'"),
        (lambda: -1 * pk.Learnable(pk.RBF()), ValueError, "scale has the value -1"),
    ],
)
def test_a_wrong_call_names_its_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()
