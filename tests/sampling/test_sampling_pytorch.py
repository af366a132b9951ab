"""Seeds, threads, DataLoaders, compilers and transforms: all as for torch's own random operators."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from processes import assert_ctrl_c_stops
from sampling_oracles import assert_follows, assert_tuples_follow
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import pairkit as pk
from pairkit.sampling import _tensor_draws as tensor_path
from pairkit.sampling import _tensor_logits

CALLS = {
    "uniform": lambda w, k, **g: pk.choice(w, k, **g),
    "uniform distinct": lambda w, k, **g: pk.choice(w, k, False, **g),
    "weighted": lambda w, k, **g: pk.choice(len(w), k, p=w, **g),
    "weighted distinct": lambda w, k, **g: pk.multinomial(w, k, **g),
    "logits": lambda w, k, **g: pk.multinomial(w, k, True, from_logits=True, **g),
    "logits distinct": lambda w, k, **g: pk.multinomial(w, k, from_logits=True, **g),
    "alias": lambda w, k, **g: pk.AliasTable(w).sample(k, **g),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def seeded(call, *arguments):
    torch.manual_seed(7)
    return call(*arguments)


@each_call
def test_seeds_and_generators(backend, call):
    w = torch.rand(100)
    first = seeded(call, w, 20)
    assert not torch.equal(call(w, 20), first)
    assert torch.equal(seeded(call, w, 20), first)
    state, generator = torch.get_rng_state(), torch.Generator().manual_seed(7)
    assert torch.equal(call(w, 20, generator=generator), first)
    assert not torch.equal(call(w, 20, generator=generator), first)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.fixture(params=[("cpu", "cpu"), ("torch", "cpu"), ("torch", "cuda")], ids="-on-".join)
def device(request):
    backend, name = request.param
    if name == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    with pk.backend(backend):
        yield torch.device(name)


def test_distributions_on_each_device(device):
    w = torch.tensor([1.0, 0.0, 2.0, 4.0], device=device)
    generator = torch.Generator(device).manual_seed(0)
    draws = [pk.choice(4, 30_000, p=w), pk.AliasTable(w).sample(30_000, generator=generator)]
    pairs, uniform = (
        pk.multinomial(w.expand(30_000, -1), 2),
        pk.choice(2**62, 30_000, False, generator=generator),
    )
    assert {result.device for result in (*draws, pairs, uniform)} == {w.device}
    assert_follows(torch.cat(draws).cpu(), w.cpu())
    assert_tuples_follow(pairs.cpu(), w.tolist())
    assert_follows(pk.multinomial(w.log(), 30_000, True, from_logits=True).cpu(), w.cpu())
    assert_tuples_follow(pk.multinomial(w.log().expand(30_000, -1), 2, from_logits=True).cpu(), w.tolist())
    assert_follows(uniform.cpu() >> 58, [1] * 16)


@pytest.mark.parametrize("replace", [True, False])
@pytest.mark.parametrize("weights", [None, torch.tensor([1.0, 2.0, 4.0])])
def test_consecutive_single_draws_are_independent(device, weights, replace):
    items, p = torch.arange(3, device=device), None if weights is None else weights.to(device)

    def draws(count):
        return torch.stack([pk.choice(items, None, replace, p) for _ in range(count)]).cpu()

    sequence, law = seeded(draws, 2000), torch.ones(3) if weights is None else weights
    assert_follows(sequence[::2] * 3 + sequence[1::2], law.outer(law).flatten())
    assert torch.equal(seeded(draws, 50), sequence[:50])


@pytest.mark.parametrize("skew", [0, 60])
@pytest.mark.parametrize(
    ("shape", "k"), [((300_001,), 3000), ((300_001,), 200_000), ((3, 70_000), 20_000), ((3000, 50), 9)]
)
def test_draws_do_not_depend_on_the_thread_count(engine, set_threads, shape, k, skew):
    w = torch.rand(shape, dtype=torch.float64) + 0.01
    w *= torch.randn(shape).double().mul(skew / 10).exp()

    def draw_all():
        uniform = [pk.choice(w.numel(), k, replace) for replace in (True, False)]
        weighted = [pk.multinomial(w, k, replace) for replace in (True, False)]
        return [*uniform, *weighted, pk.AliasTable(w.flatten()).sample(k)]

    set_threads(1)
    expected = seeded(draw_all)
    set_threads(3)
    assert all(map(torch.equal, seeded(draw_all), expected))


def test_python_threads_do_not_share_a_seed():
    def draws(seed):
        generator = torch.Generator().manual_seed(seed)
        return [pk.choice(2**60, generator=generator).item() for _ in range(1000)]

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(draws, range(3))) == list(map(draws, range(3)))


def test_a_thread_may_start_in_inference_mode():
    def draws():
        with torch.inference_mode():
            pk.choice(5, 2)
        return pk.choice(torch.ones(5, requires_grad=True), 2)

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(draws).result().requires_grad


class RandomItems(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return pk.multinomial(torch.ones(300_000), 5000)[:8]


def test_dataloader_workers_differ_and_repeat(set_threads):
    set_threads(2)
    RandomItems()[0]  # starts the thread pool before the fork

    def epoch():
        return torch.cat(list(DataLoader(RandomItems(), num_workers=2, timeout=60)))

    items = seeded(epoch)
    assert len(items.unique(dim=0)) == 4
    assert torch.equal(seeded(epoch), items)


def test_the_sampler_is_a_drop_in(backend):
    ours, theirs = (
        kind([1, 0, 3], 70_000) for kind in (pk.WeightedRandomSampler, torch.utils.data.WeightedRandomSampler)
    )
    assert isinstance(ours, type(theirs))
    assert vars(ours).keys() == vars(theirs).keys()
    assert ours.weights.dtype == theirs.weights.dtype
    epoch = list(ours)
    assert len(epoch) == len(ours) == 70_000
    assert type(epoch[0]) is int
    assert_follows(epoch, [1, 0, 3])
    assert list(ours) != epoch
    ours.weights, ours.num_samples, ours.replacement = torch.tensor([0, 2, 0, 1]), 2, False
    assert sorted(next(iter(DataLoader(range(4), batch_size=2, sampler=ours))).tolist()) == [1, 3]
    twins = [pk.WeightedRandomSampler([1, 2], 50, generator=torch.Generator().manual_seed(1)) for _ in "ab"]
    assert list(twins[0]) == list(twins[1])


@each_call
def test_compiled_calls_differ_and_repeat_eager_ones(call):
    def twice(w, k):
        return call(w, k), call(w, k)

    torch.compiler.reset()
    compiled = torch.compile(twice, backend="aot_eager", fullgraph=True, dynamic=True)
    for n, k in [(100, 20), (90, 31)]:
        w = torch.rand(n, requires_grad=True)
        first, second = seeded(compiled, w, k)
        assert not torch.equal(first, second)
        assert all(map(torch.equal, (first, second), seeded(twice, w, k)))


@pytest.mark.slow
def test_inductor_draws_afresh_for_each_call(cpp_compiler):
    compiled = torch.compile(lambda w: [call(w, 20).float() for call in [*CALLS.values()] * 2], fullgraph=True)
    w = torch.rand(100)
    samples = seeded(compiled, w)
    assert len(torch.stack(samples + compiled(w)).unique(dim=0)) == 4 * len(CALLS)
    assert all(map(torch.equal, seeded(compiled, w), samples))


def test_compiled_calls_check_their_weights(backend):
    torch.compiler.reset()
    compiled = torch.compile(lambda w: pk.choice(3, (2, 1), False, w), backend="aot_eager", fullgraph=True)
    assert sorted(compiled(torch.tensor([1.0, 0.0, 1.0])).tolist()) == [[0], [2]]
    with pytest.raises(ValueError, match="negative"):
        compiled(torch.tensor([1.0, -1.0, 1.0]))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@each_call
def test_exported_and_traced_calls_stay_random(call):
    class Model(torch.nn.Module):
        def forward(self, w):
            return call(w, 20)

    w = torch.rand(100)
    models = [torch.export.export(Model(), (w,)).module()]
    if hasattr(torch.jit, "trace"):
        models.append(torch.jit.trace(Model(), w, check_trace=False))
    for model in models:
        assert torch.equal(seeded(model, w), seeded(call, w, 20))
        assert not torch.equal(model(w), model(w))


def test_export_with_a_dynamic_population():
    class Bootstrap(torch.nn.Module):
        def forward(self, x):
            n = x.shape[0]
            return pk.choice(x, n, p=x), pk.choice(n, n, False), pk.choice(x, 5)

    program = torch.export.export(Bootstrap(), (torch.ones(9),), dynamic_shapes=({0: torch.export.Dim("n")},))
    assert [len(result) for result in program.module()(torch.ones(3))] == [3, 3, 5]


@each_call
def test_vmap_follows_its_randomness_argument(backend, call):
    w = torch.rand(100).expand(3, -1)
    same = torch.vmap(lambda row: call(row, 20), randomness="same")
    different = torch.vmap(lambda row: call(row, 20), randomness="different")
    assert len(same(w).unique(dim=0)) == 1
    assert len(different(w).unique(dim=0)) == 3
    assert different(w[:0]).shape == (0, 20)
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(lambda row: call(row, 20))(w)


def test_derivatives_reach_the_chosen_items():
    def total(x):
        return pk.choice(x, 30, p=x).sum()

    x = torch.rand(10, dtype=torch.float64, requires_grad=True)
    times = torch.bincount(seeded(lambda: pk.choice(10, 30, p=x)), minlength=10).double()
    assert torch.equal(seeded(torch.func.grad(total), x), times)
    assert seeded(torch.func.jvp, total, (x,), (torch.arange(10.0).double(),))[1] == times @ torch.arange(10.0).double()
    seeded(lambda: checkpoint(total, x, use_reentrant=False)).backward()
    assert torch.equal(x.grad, times)


@each_call
def test_autocast_changes_nothing(backend, call):
    w = torch.rand(100)
    with torch.autocast("cpu"):
        inside = seeded(call, w, 20)
    assert torch.equal(inside, seeded(call, w, 20))


@each_call
def test_meta_and_fake_tensors(backend, call):
    result = call(torch.empty(100, device="meta"), 20)
    assert result.is_meta
    assert result.shape == (20,)
    with FakeTensorMode():
        assert call(torch.empty(100), 20).shape == (20,)


def test_gradients_off_the_cpu_have_the_right_shape():
    x = torch.empty(4, 9, 2, device="meta", requires_grad=True)
    chosen = pk.choice(x, (3, 5), dim=1)
    assert chosen.shape == (4, 3, 5, 2)
    assert torch.autograd.grad(chosen.sum(), x)[0].shape == x.shape


def test_the_device_of_an_integer_population():
    weights, generator = torch.ones(3), torch.Generator()
    with torch.device("meta"):
        assert pk.choice(3, 2).is_meta
        assert torch.compile(lambda: pk.choice(3, 2), backend="eager", fullgraph=True)().is_meta
        assert pk.choice(3, 2, p=[1, 2, 3]).is_meta
        assert pk.choice(3, 2, p=weights).is_cpu
        assert pk.choice(weights, 2, p=[1, 2, 3]).is_cpu
        assert pk.choice(3, 2, generator=generator).is_cpu
        assert pk.choice(3, 2, p=[1, 2, 3], generator=generator).is_cpu
        assert pk.choice([4, 5, 6], 2, generator=generator).is_cpu


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.names.append(function.__name__)
        return function(*arguments, **keywords or {})


@pytest.mark.parametrize(("n", "k"), [(10, 5), (10**5, 100), (10**5, 10**5)])
def test_the_tensor_path_takes_few_operations_and_synchronises_at_most_once(n, k):
    w = torch.rand(n) + 1
    table = tensor_path.build_alias(w)
    for synchronisations, call in [
        (0, lambda: tensor_path.draw_uniform(None, n, k, True, w)),
        (0, lambda: tensor_path.draw_uniform(None, n, k, False, w)),
        (0, lambda: tensor_path.draw_uniform(None, 10**18, k, False, w)),
        (0, lambda: tensor_path.draw_alias(None, table, k)),
        (1, lambda: tensor_path.draw_weighted(None, w, k, True)),
        (1, lambda: tensor_path.draw_weighted(None, w, k, False)),
        (1, lambda: tensor_path.build_alias(w)),
        (1, lambda: _tensor_logits.draw_logits(None, w, k, True)),
    ]:
        with Operations() as seen:
            call()
        assert len(seen.names) < 45
        assert seen.names.count("_local_scalar_dense.default") == synchronisations


@pytest.mark.parametrize("n", [10, 10**5])
def test_the_tensor_race_of_logits_takes_few_operations_and_synchronises_once(n):
    logits = torch.randn(n)
    with Operations() as seen:
        _tensor_logits.draw_logits(None, logits, 5, False)
    assert len(seen.names) < 80
    assert seen.names.count("_local_scalar_dense.default") == 1


@pytest.mark.parametrize("from_logits", [False, True])
def test_ctrl_c_stops_a_long_call(threads, from_logits):
    weights = torch.rand(10**6).expand(10**7, -1)  # tens of terabytes to read
    assert_ctrl_c_stops(lambda: pk.multinomial(weights, 1, from_logits=from_logits))


def test_a_first_call_stays_light():
    script = """
import sys, pairkit as pk
pk.choice(5, 2), pk.multinomial([1, 2], 1), pk.AliasTable([1]).sample()
list(pk.WeightedRandomSampler([1], 1))
assert not {"torch._dynamo", "sympy", "triton", "scipy"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
