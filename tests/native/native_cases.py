"""Operations for the native module itself, and what they should give."""

import itertools

import torch

from pairkit import _native
from pairkit._pairs.measures import Squared
from pairkit._pairs.operation import Operation, Points
from pairkit._pairs.pairsets import ALL, Listed, Rowwise, Segments, Triangle
from pairkit._pairs.reductions import DENSE, Condensed, Contrast, LogSumExp, Matmul
from pairkit._pairs.terms import Exponential, Profile


def operation(x1, x2=None, pairs=ALL, reduction=DENSE, *, measure=None, profile=None, dtype=None):
    """Points are tensors, or the shapes of random ones."""
    x1, x2 = (torch.randn(x) if isinstance(x, tuple) else x for x in (x1, x2))
    second = None if x2 is None else Points(x2)
    return Operation(Points(x1), second, pairs, measure or Squared(), profile, reduction, dtype or x1.dtype)


def gaussian(d):
    return Profile((Exponential(),), torch.tensor([[1.5, 1 / d, 0.0]], dtype=torch.float64))


def listed(x1, x2, k):
    m = (x2 or x1)[-2]
    return operation(x1, x2, Listed(torch.randint(m, (*x1[:-1], k))))


def rowwise(x1, x2):
    return operation((*x1[:-1], 1, x1[-1]), (*x2[:-1], 1, x2[-1]), Rowwise())


def matmul(x1, x2, c):
    return operation(x1, x2, reduction=Matmul(torch.randn((x2 or x1)[-2], c)), profile=gaussian(x1[-1]))


def logsumexp(x1, x2):
    return operation(x1, x2, reduction=LogSumExp(torch.randn((x2 or x1)[-2], 1)), profile=gaussian(x1[-1]))


def contrast(sizes, d):
    n, bounds = sum(sizes), torch.tensor([0, *itertools.accumulate(sizes)]).unsqueeze(-1)
    members = torch.stack([torch.rand(n), torch.ones(n), torch.arange(n) // 7 % 2], -1).double()
    pairs = Triangle(True) if len(sizes) == 1 else Segments(True, bounds)
    return operation((n, d), None, pairs, Contrast(members), profile=gaussian(d), dtype=torch.float64)


def empty_result(operation):
    return torch.empty(operation.shape(), dtype=operation.dtype)


def forward(operation, threads):
    result = empty_result(operation).fill_(-1 if operation.dtype == torch.int64 else torch.nan)
    _native.module.forward(operation, result, threads, None)
    return result


def backward(operation, result, upstream, names, threads):
    gradients = {name: torch.full_like(operation.tensors()[name], torch.nan) for name in names}
    _native.module.backward(operation, result, upstream, gradients, threads)
    return gradients


def plan(operation, threads, names=()):
    """Backward's, if any gradients are named."""
    result, gradients = empty_result(operation), {name: torch.empty_like(operation.tensors()[name]) for name in names}
    return _native.module.plan(operation, result, result if names else None, gradients, threads)


def expected(operation, upstream, names):
    """The result and gradients of an operation on `Squared`, by matrix products in float64."""
    tensors = {
        name: tensor.double().detach().requires_grad_(name in names) if tensor.is_floating_point() else tensor
        for name, tensor in operation.tensors().items()
    }
    result = _result(operation.holding(tensors))
    gradients = torch.autograd.grad(result, [tensors[name] for name in names], upstream.double()) if names else ()
    return result.detach(), dict(zip(names, gradients, strict=True))


def _values(operation, x, y):
    weights = 1 if operation.measure.weights is None else operation.measure.weights
    squares = (weights * x * x).sum(-1, keepdim=True) + (weights * y * y).sum(-1, keepdim=True).mT
    squares = squares - 2 * torch.einsum("...ik,...jk->...ij", weights * x, y)
    if operation.profile is None:
        return squares
    scale, rate, _ = operation.profile.params[0]
    return scale * (torch.exp(-rate * squares) - float(operation.reduction.form == "centred"))


def _result(operation):
    x, y, pairs, reduction = operation.x1.data, operation.second.data, operation.pairs, operation.reduction
    if isinstance(pairs, Listed):
        entries = (torch.arange(len(y)).view(-1, 1, 1),) if y.dim() == 3 else ()
        return (x.unsqueeze(-2) - y[(*entries, pairs.indices)]).square().sum(-1)
    if isinstance(reduction, Contrast):
        sizes = pairs.bounds.flatten().diff().tolist() if isinstance(pairs, Segments) else len(x)
        total = 0
        for points, members in zip(x.split(sizes), reduction.members.split(sizes), strict=True):
            a, within, group = members.T
            # The gradient of `within` goes to the later point of a pair.
            terms = (
                a[:, None] * a * torch.where(group[:, None] == group, within, -1) * _values(operation, points, points)
            )
            total = total + terms.triu().sum() + terms.triu(1).sum()
        return total.reshape(1, 1)
    values = _values(operation, x, y)
    if isinstance(reduction, Condensed):
        return values[tuple(torch.triu_indices(len(x), len(x), 1))].unsqueeze(0)
    if isinstance(reduction, Matmul):
        return values @ reduction.v
    if isinstance(reduction, LogSumExp):
        logs = values.log() + reduction.bias.mT
        peak = logs.detach().amax(-1, keepdim=True)
        return torch.cat([peak, (logs - peak).logsumexp(-1, keepdim=True)], -1)
    return values


def assert_near(actual, wanted):
    """Each row to within rounding of the largest, which a tile that was missed or met twice is far beyond."""
    assert actual.shape == wanted.shape
    share = max(64 * torch.finfo(torch.float32).eps, torch.finfo(actual.dtype).eps)
    assert (actual - wanted).norm(dim=-1).max() <= share * wanted.norm(dim=-1).max()


def check(operation, threads, names=()):
    result = forward(operation, threads)
    upstream = torch.randn_like(result)
    wanted, gradients = expected(operation, upstream, names)
    assert_near(result, wanted)
    for name, gradient in backward(operation, result, upstream, names, threads).items():
        assert_near(gradient, gradients[name])
