"""`backend`, `show_config` and `PAIRKIT_ISA`."""

import importlib.util
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import pairkit as pk
from pairkit import _native


def is_native(native_calls):
    native_calls.clear()
    pk.cdist(torch.randn(3, 2))
    return bool(native_calls)


def test_backend_nests_and_is_restored(native_calls):
    assert is_native(native_calls)
    with pytest.raises(KeyError), pk.backend("torch"):
        with pk.backend("cpu"):
            assert is_native(native_calls)
        assert not is_native(native_calls)
        raise KeyError
    assert is_native(native_calls)


def test_backend_is_thread_local(native_calls):
    with pk.backend("torch"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(is_native, native_calls).result()
        assert not is_native(native_calls)


@pytest.mark.parametrize(
    ("first", "later", "expected"), [("cpu", "torch", ["forward", "backward"]), ("torch", "cpu", [])]
)
def test_backward_uses_the_back_end_of_its_forward(native_calls, first, later, expected):
    with pk.backend(first):
        result = pk.cdist(torch.randn(3, 2, requires_grad=True))
    with pk.backend(later):
        result.sum().backward()
    assert native_calls == expected


def test_unknown_backend():
    with pytest.raises(ValueError, match=r"name is 'gpu'.*'cpu'.*'torch'"), pk.backend("gpu"):
        pass


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a device other than the CPU")
def test_backend_that_cannot_serve_the_device():
    with pk.backend("cpu"), pytest.raises(ValueError, match="cuda"):
        pk.cdist(torch.ones(2, 2, device="cuda"))


def test_show_config(capsys, threads):
    with pk.backend("torch"):
        pk.show_config()
    shown = dict(line.split(": ", 1) for line in capsys.readouterr().out.splitlines())
    assert (shown["pairkit"], shown["torch"], shown["threads"]) == (pk.__version__, torch.__version__, str(threads))
    assert shown["instruction set"].startswith(_native.isa)
    assert "cpu" in shown["back ends"] and "forced: torch" in shown["back ends"]


def import_afresh():
    module = importlib.util.module_from_spec(_native.__spec__)
    _native.__spec__.loader.exec_module(module)
    return module


@pytest.mark.parametrize("cap", _native.supported())
def test_the_instruction_set_is_capped(monkeypatch, cap):
    monkeypatch.setenv("PAIRKIT_ISA", cap)
    assert import_afresh().module.__name__.endswith(cap)


def test_an_unknown_cap(monkeypatch):
    monkeypatch.setenv("PAIRKIT_ISA", "sse2")
    with pytest.raises(ValueError, match=r"PAIRKIT_ISA is 'sse2'.*baseline, avx2, avx512"):
        import_afresh()


def test_a_cap_above_the_cpu_gives_its_baseline(monkeypatch):
    monkeypatch.setenv("PAIRKIT_ISA", "avx512")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    assert import_afresh().isa == "baseline"
