"""The native entry: it serves plain calls as the usual route would, and leaves all others to that."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import pairkit as pk
from pairkit import _backends
from pairkit._engine import entry, request
from pairkit.sampling import _choice

CALLS = {
    "cdist": pk.cdist,
    "cdist, p = 1.5": lambda x, y: pk.cdist(x, y, 1.5),
    "cdist, canberra": lambda x, y: pk.cdist(x, y, metric="canberra"),
    "cdist, one set": lambda x, y: pk.cdist(x, x) + y[..., :1],
    "pdist": lambda x, y: pk.pdist(x) * pk.pdist(y, 1),
    "pairwise_distance": pk.pairwise_distance,
    "pairwise_distance, keepdim": lambda x, y: pk.pairwise_distance(x, y[..., :1, :], 1, 0.25, True),
    "pairwise_distance, twice": lambda x, y: pk.pairwise_distance(x, x) + y[..., 0],
    "cosine_similarity": lambda x, y: pk.cosine_similarity(x, y, -1),
    "kernel": pk.Matern(2.0) + pk.RBF(3.0),
    "polynomial": pk.Polynomial(2),
    "mmd2": lambda x, y: pk.mmd2(x, y[..., 1:, :], pk.RBF(3.0)),
    "unbiased mmd2": lambda x, y: pk.mmd2(x, y, pk.Energy(), unbiased=True),
}


def with_gradients(call, x, y):
    x, y = x.detach().requires_grad_(), y.detach().requires_grad_()
    result = call(x, y)
    return result, *torch.autograd.grad(result, (x, y), torch.arange(result.numel()).view(result.shape).cos())


def by_the_usual_route(monkeypatch, call, *arguments):
    with monkeypatch.context() as patch:
        patch.setattr(entry, "admits_entry", lambda: False)
        patch.setattr(_backends, "admits_entry", lambda: False)
        return call(*arguments)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("shape", [(5, 3), (2, 3, 4, 40), (40, 2, 2)])
@pytest.mark.parametrize("name", CALLS)
def test_it_gives_the_usual_bits_each_time(isa, monkeypatch, name, shape, dtype):
    # The later calls reuse the first one's walker, and must see nothing of its points.
    for scale, first in [(1, 0.5), (1e-30, 0), (3, torch.nan), (1, 0.5)]:
        x, y = scale * torch.randn(2, *shape).to(dtype)
        x.view(-1)[0] = first
        expected = by_the_usual_route(monkeypatch, with_gradients, CALLS[name], x, y)
        with monkeypatch.context() as patch:
            patch.delattr(request, "Request")
            assert_same(with_gradients(CALLS[name], x, y), expected)


def test_a_kept_call_is_not_taken_for_another(monkeypatch):
    store = torch.randn(2, 6, 6)
    views = [lambda t: t, torch.t, lambda t: t[:3], lambda t: t[::2], lambda t: t[:1].expand(6, 6), torch.Tensor.double]
    for view in views * 2:
        for p in (2, 1, 1.0, 3):
            x, y = view(store[0]), view(store[1])
            assert_same(pk.cdist(x, y, p), by_the_usual_route(monkeypatch, pk.cdist, x, y, p))
    x, y = store.requires_grad_()
    for wanted, upstream in [((x,), store[0]), ((y,), store[0]), ((x, y), store[0]), ((x, y), store[0].T)] * 2:

        def gradients(wanted=wanted, upstream=upstream):
            points = [t if any(t is w for w in wanted) else t.detach() for t in (x, y)]
            return torch.autograd.grad(pk.cdist(*points), wanted, upstream)

        assert_same(gradients(), by_the_usual_route(monkeypatch, gradients))


def test_a_setting_that_can_change_is_read_each_time():
    x, y, p = torch.zeros(1, 2), torch.tensor([[3.0, 4.0]]), torch.tensor(2.0)
    assert pk.cdist(x, y, p) == 5
    assert pk.cdist(x, y, p.fill_(1)) == 7


def test_an_equal_setting_of_another_type_is_checked_again():
    x = torch.ones(2, 2)
    assert pk.cosine_similarity(x, x, 1).shape == (2,)
    with pytest.raises(TypeError, match="dim"):
        pk.cosine_similarity(x, x, 1.0)
    with pytest.raises(ValueError, match="dim"):
        pk.cosine_similarity(x, x, 2**70)


@pytest.mark.parametrize(
    "disguise",
    [
        lambda x: torch._neg_view(-x),
        lambda x: x.as_subclass(type("Mine", (torch.Tensor,), {})),
        lambda x: x.long(),
        lambda x: x.numpy(),
    ],
)
def test_other_tensors_take_the_usual_route(disguise):
    x, y = torch.tensor([[1.0, 2.0]]), torch.tensor([[4.0, 6.0]])
    assert pk.cdist(disguise(x), y).item() == pk.pairwise_distance(y, disguise(x), eps=0).item() == 5


def test_a_mode_sees_the_call():
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(str(func))
            return func(*args, **(kwargs or {}))

    x = torch.randn(3, 2, requires_grad=True)
    loss = pk.pdist(x).sum()
    with Watch():
        loss.backward()
        pk.cdist(x)
        pk.choice(5, 2)
    assert [name.split(".")[1] for name in seen if "pairkit" in name] == ["operation", "operation", "draw_uniform"]


def test_an_outline_from_inference_mode_serves_training():
    x, kernel = torch.randn(4, 2, dtype=torch.float64, requires_grad=True), pk.RBF(1.2345)
    with torch.inference_mode():
        assert kernel(x).is_inference() and pk.mmd2(x[:1], x[1:], kernel).is_inference()
    assert torch.autograd.gradgradcheck(lambda x: kernel(x).sum() + pk.mmd2(x[:1], x[1:], kernel), x)


def test_results_are_ordinary_tensors():
    x = torch.randn(4, 2)
    for result in (pk.pdist(x), pk.pairwise_distance(x, x), pk.choice(9, 3)):
        assert result._base is None
        assert result.resize_(100).shape == (100,)


def test_it_keeps_no_tensor_alive():
    x = torch.randn(4, 40, requires_grad=True)
    result = pk.cdist(x)
    result.sum().backward()
    references = [weakref.ref(tensor.untyped_storage()) for tensor in (x, result)]
    del x, result
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_threads_do_not_share_a_kept_call():
    # Long enough to give up the GIL, and short enough to be kept.
    points = torch.randn(4, 2, 60, 40)
    expected = [pk.cdist(*pair) for pair in points]

    def repeat(index):
        return all(torch.equal(pk.cdist(*points[index]), expected[index]) for _ in range(500))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(repeat, range(4)))


@pytest.mark.parametrize("seeded", [False, True])
@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("p", [None, torch.arange(10.0), torch.arange(20.0).double()[10:]])
def test_choice_draws_the_usual_indices(monkeypatch, p, replace, seeded):
    def draw():
        torch.manual_seed(3)
        generator = torch.Generator().manual_seed(4) if seeded else None
        return [pk.choice(population, 6, replace, p, generator=generator) for population in (10, torch.eye(10), 10)]

    expected = by_the_usual_route(monkeypatch, draw)
    monkeypatch.delattr(_choice, "_draw")
    assert_same(draw(), expected)
