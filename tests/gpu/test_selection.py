"""Which back end serves a tensor, and when Triton is imported."""

import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from gpu.stand_ins import OnDevice

import pairkit as pk
from pairkit import _backends
from pairkit._metrics.catalogue import METRICS
from pairkit._pairs.operation import Operation, Points
from pairkit._pairs.pairsets import ALL
from pairkit._pairs.reductions import DENSE

ON_CUDA = SimpleNamespace(is_cpu=False, is_cuda=True, is_meta=False, device="cuda:0")
needs_triton = pytest.mark.skipif(not _backends.HAS_TRITON, reason="needs Triton")


def test_cpu_calls_do_not_import_triton():
    call = "pk.cdist(torch.ones(2, 2, requires_grad=True)).sum().backward(); pk.choice(5, 2)"
    subprocess.run(
        [sys.executable, "-c", f"import sys, torch, pairkit as pk; {call}; assert 'triton' not in sys.modules"],
        check=True,
    )


@needs_triton
def test_cuda_tensors_get_triton_unless_another_is_forced():
    assert _backends.choose(ON_CUDA) == "triton"
    with pk.backend("torch"):
        assert _backends.choose(ON_CUDA) == "torch"


def test_without_triton(monkeypatch):
    monkeypatch.setattr(_backends, "HAS_TRITON", False)
    _backends._warn_of_missing_triton.cache_clear()
    with pytest.warns(UserWarning, match="Triton is not installed") as warned:
        served = [_backends.choose(ON_CUDA) for _ in range(2)]
    assert served == ["torch", "torch"] and len(warned) == 1
    with pytest.raises(ValueError, match="not installed"), pk.backend("triton"):
        pass


@needs_triton
def test_triton_refuses_cpu_tensors(monkeypatch):
    monkeypatch.setattr(_backends, "INTERPRETED", False)
    with pk.backend("triton"), pytest.raises(ValueError, match="on cpu; it needs CUDA"):
        pk.cdist(torch.ones(2, 2))


@needs_triton
def test_the_docs_list_the_metrics_that_have_no_kernel():
    page = (Path(__file__).parents[2] / "docs/gpu.md").read_text(encoding="utf-8")
    listed = set(re.findall(r"`(\w+)`", re.search(r"^\| The metrics (.*?) \|", page, re.M)[1]))
    supports, x = _backends.load("triton").supports, Points(torch.ones(2, 2))
    calls = {
        name: Operation(x, None, ALL, metric.measure, None, DENSE, torch.float32) for name, metric in METRICS.items()
    }
    assert listed == {name for name, operation in calls.items() if not supports(operation)}


def test_the_mirror_that_takes_shared_tests_to_a_gpu(monkeypatch):
    x, y = torch.randn(9, 8, requires_grad=True), torch.randn(3).expand(4, 3)

    def outcome():
        result = pk.cdist(x[1::2, 2:5], y)
        return result, torch.autograd.grad(result.sum(), x)

    expected = outcome()
    monkeypatch.setitem(_backends._BACKENDS, "cpu", OnDevice("cpu", _backends.load("cpu")))
    torch.testing.assert_close(outcome(), expected, rtol=0, atol=0)
