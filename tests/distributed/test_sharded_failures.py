"""What goes wrong on one rank raises on all of them."""

import os
import re
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import pairkit as pk
import pairkit.distributed

X = torch.arange(12.0).view(4, 3)
GOOD = {
    "knn": {"x1": X, "x2": X + 1, "k": 2},
    "kernel_matmul": {"x1": X, "x2": None, "v": X[:, 0], "kernel": pk.RBF(torch.ones(3))},
    "mmd2": {"x": X, "y": X + 1, "kernel": pk.RBF()},
    "choice": {"weights": X[1], "size": 2},
}


def call(name, changes, group):
    return getattr(pk.distributed, name)(**GOOD[name] | changes, group=group)


def assert_all_raise(outcomes, error, message):
    for outcome in outcomes:
        assert isinstance(outcome, error) and re.search(message, str(outcome)), outcome


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize(
    ("name", "changes", "error", "message"),
    [
        (
            "knn",
            {"x1": X[:, :2], "x2": X[:, :2]},
            ValueError,
            r"shape of x1: \(rows, 3\) on rank 0, \(rows, 2\) on rank 1",
        ),
        ("knn", {"x2": X.double()}, ValueError, "dtype of x2: torch.float32 on rank 0, torch.float64 on rank 1"),
        ("knn", {"x2": None}, ValueError, "disagree on whether x2 is given"),
        ("knn", {"k": 3}, ValueError, "disagree on k: 2 on rank 0, 3 on rank 1"),
        ("knn", {"p": 1}, ValueError, "disagree on metric"),
        ("knn", {"w": [1, 2, 3]}, ValueError, "disagree on w"),
        ("knn", {"x1": X[0]}, ValueError, "on rank 1, x1 has shape"),
        ("knn", {"x1": X.cfloat()}, TypeError, "on rank 1, x1 has dtype"),
        ("knn", {"metric": "seuclidean"}, ValueError, "on rank 1, V is None"),
        ("knn", {"metric": "mahalanobis"}, ValueError, "on rank 1, VI is None"),
        ("kernel_matmul", {"v": X}, ValueError, "disagree on the shape of v"),
        ("kernel_matmul", {"v": X[0]}, ValueError, "on rank 1, v has shape"),
        ("kernel_matmul", {"x1": X[None]}, ValueError, "disagree on the shape of x1"),
        ("kernel_matmul", {"x1": X.clone().requires_grad_()}, ValueError, "whether x1 needs a gradient"),
        ("kernel_matmul", {"kernel": pk.RBF(torch.tensor([1, 1, 1 + 2e-7]))}, ValueError, "disagree on kernel"),
        ("kernel_matmul", {"kernel": pk.RBF(torch.ones(3, requires_grad=True))}, ValueError, "need a gradient"),
        ("kernel_matmul", {"kernel": pk.RBF([1, 2])}, ValueError, "on rank 1, lengthscale has 2 entries"),
        ("mmd2", {"kernel": None}, TypeError, "on rank 1, kernel is None"),
        ("mmd2", {"kernel": pk.Matern()}, ValueError, r"kernel: RBF\(.*Matern\("),
        ("mmd2", {"unbiased": True}, ValueError, "disagree on unbiased"),
        ("mmd2", {"x_weights": [1, 1, 1, 1]}, ValueError, "whether x_weights is given"),
        ("mmd2", {"y_weights": [1, -1, 1, 1]}, ValueError, "on rank 1, y_weights has the value -1"),
        ("mmd2", {"y_weights": [1]}, ValueError, "on rank 1, y_weights has shape"),
        ("choice", {"size": 3}, ValueError, "disagree on size"),
        ("choice", {"replace": False}, ValueError, "disagree on replace"),
        ("choice", {"weights": [1, float("nan")]}, ValueError, "on rank 1, weights has the value nan"),
        ("choice", {"weights": X}, ValueError, "on rank 1, weights has shape"),
    ],
)
def test_one_rank_differs(ranks, size, name, changes, error, message):
    assert_all_raise(ranks.attempt(call, [name] * size, [{}, changes, {}][:size]), error, message)
    ranks.run(call, [name] * size, [{}] * size)  # the group is still usable


@pytest.mark.parametrize(("name", "keys"), [("knn", ["x1", "x2"]), ("kernel_matmul", ["x1"]), ("mmd2", ["x", "y"])])
def test_integers_on_one_rank_and_float64_on_another(ranks, name, keys):
    changes = [dict.fromkeys(keys, X.to(dtype)) for dtype in (torch.float64, torch.int64)]
    message = "dtype of the result: torch.float64 on rank 0, torch.float32 on rank 1"
    assert_all_raise(ranks.attempt(call, [name] * 2, changes), ValueError, message)


def test_ranks_call_different_functions(ranks):
    assert_all_raise(ranks.attempt(call, ["knn", "mmd2"], [{}, {}]), ValueError, "disagree on the function called")


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("knn", {"k": 9}, "k is 9.*which is 8"),
        ("knn", {"x2": None, "k": 8}, "k is 8.*which is 7"),
        ("mmd2", {"y": X[:0]}, "y has 0 rows"),
        ("mmd2", {"x_weights": [0] * 4}, "x_weights must have at least 1"),
        ("choice", {"weights": [0, 0]}, "0 entries above zero"),
        ("choice", {"weights": [0, 1], "size": 3, "replace": False}, "2 entries above zero.*need 3"),
    ],
)
def test_too_little_on_all_ranks_together(ranks, name, changes, message):
    assert_all_raise(ranks.attempt(call, [name] * 2, [changes] * 2), ValueError, message)


def differentiate_twice(name, key, group):
    x = X.clone().requires_grad_()
    torch.autograd.grad(call(name, {key: x}, group).sum(), x, create_graph=True)


@pytest.mark.parametrize(("name", "key"), [("mmd2", "x"), ("kernel_matmul", "x1")])
def test_second_derivatives_are_refused(ranks, name, key):
    assert_all_raise(ranks.attempt(differentiate_twice, [name] * 2, [key] * 2), RuntimeError, "first derivatives only")


def from_outside(_, group):
    return call("knn", {}, dist.GroupMember.NON_GROUP_MEMBER)


def test_a_process_outside_the_group(ranks):
    assert_all_raise(ranks.attempt(from_outside, [None]), ValueError, "does not include this process")


def with_a_fault(fault, group):
    impatient = dist.new_group(timeout=timedelta(seconds=3))
    if fault == "dies at once":
        os._exit(1)
    if fault == "dies in the ring":
        dist.batch_isend_irecv = lambda transfers: os._exit(1)
    if fault == "falls silent":
        return None
    return call("kernel_matmul", {}, impatient)


@pytest.mark.parametrize("fault", ["dies at once", "dies in the ring", "falls silent"])
def test_a_lost_rank_fails_the_others(disposable_ranks, fault):
    first, _, last = disposable_ranks.attempt(with_a_fault, [None, fault, None])
    assert isinstance(first, RuntimeError) and isinstance(last, RuntimeError)


def test_the_example_under_torchrun():
    example = Path(__file__).parents[2] / "examples" / "sharded_embeddings.py"
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--rdzv-conf=is_host=true"]
    done = subprocess.run([*launch, example], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    before, after = map(float, re.findall(r"MMD² (\S+)", done.stdout))
    assert after < before / 5
