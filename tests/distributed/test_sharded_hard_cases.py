"""Padding across ranks, errors that are not about arguments, and devices that the group cannot send from."""

import math
from functools import partial
from unittest import mock

import naive
import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import pairkit as pk
import pairkit.distributed
from pairkit.distributed import _mmd
from pairkit.distributed._agreement import agreeing

X = torch.arange(12.0).view(4, 3)


def weighted_mmd(x, y, weights, unbiased, unit, group):
    leaves = [tensor.clone().requires_grad_() for tensor in (x, y, weights)]
    value = pk.distributed.mmd2(*leaves[:2], pk.RBF(unit), unbiased=unbiased, x_weights=leaves[2], group=group)
    return value.detach(), *torch.autograd.grad(value, leaves)


@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize(("filler", "unit"), [(math.nan, 1.0), (math.inf, 1e30), (1e308, 1.0)])
def test_rows_of_weight_zero(ranks, filler, unit, unbiased):
    x, y = unit * torch.randn(2, 9, 2).double()
    # The last rank has no y, and no row that counts.
    weights, real = torch.tensor([1, 0, 2, 3, 0, 1, 0, 0, 0]).double(), [0, 1, 2, 3, 5, 6, 7]
    x[[4, 8]] = filler
    shards = x.split(3), y.split([4, 5, 0]), weights.split(3)
    values, *gradients = zip(*ranks.run(weighted_mmd, *shards, [unbiased] * 3, [unit] * 3), strict=True)
    leaves = [tensor.requires_grad_() for tensor in (x.clone(), y.clone(), weights.clone())]
    expected = naive.mmd2(leaves[0][real], leaves[1], partial(naive.rbf, lengthscale=unit), unbiased, leaves[2][real])
    assert_close(values, (expected,) * 3)
    assert_close([torch.cat(parts) for parts in gradients], torch.autograd.grad(expected, leaves))


class UnpicklableError(OSError):
    def __reduce__(self):
        raise NotImplementedError


def failing(kind, group):
    with mock.patch.object(_mmd, "pool", side_effect=kind("no room") if kind else _mmd.pool):
        return pk.distributed.mmd2(X, X + 1, pk.RBF(), group=group)


@pytest.mark.parametrize(
    ("kind", "raised", "prefix"),
    [
        (torch.OutOfMemoryError, torch.OutOfMemoryError, ""),
        (MemoryError, MemoryError, ""),
        (ModuleNotFoundError, ImportError, ""),
        (RuntimeError, RuntimeError, "RuntimeError: "),
        (UnpicklableError, RuntimeError, "UnpicklableError: "),
    ],
)
def test_other_errors_do_not_become_value_errors(ranks, kind, raised, prefix):
    outcomes = ranks.attempt(failing, [None, kind])
    assert [(type(error), str(error)) for error in outcomes] == [(raised, f"on rank 1, {prefix}no room")] * 2
    ranks.run(failing, [None, None])  # the group is still usable


class OnGpu(torch.Tensor):
    device = torch.device("cuda", 0)


def declare_gpu_rows(backends, group):
    with (
        mock.patch.object(
            dist, "get_backend_config", (lambda group: backends) if backends else dist.get_backend_config
        ),
        agreeing("knn", group) as agreement,
    ):
        agreement.shard("x1", X.as_subclass(OnGpu))
    return agreement.settings["the device type of x1"]


def test_gloo_with_gpu_tensors_is_refused(ranks):
    for error in ranks.attempt(declare_gpu_rows, [None, None]):
        assert isinstance(error, ValueError)
        assert "x1 is cuda:0" in str(error) and "gloo, sends only CPU" in str(error) and "nccl" in str(error)


@pytest.mark.parametrize("backends", [[None], ["cuda:nccl"] * 2, ["cpu:gloo,cuda:nccl"] * 2], ids=str)
def test_gpu_tensors_that_gloo_need_not_send(ranks, backends):
    assert ranks.run(declare_gpu_rows, backends) == ["cuda"] * len(backends)
