import os
import shutil
import sys

import pytest
import torch
from gpu import stand_ins
from hypothesis import HealthCheck, settings

import pairkit as pk
from pairkit import _backends, _native

settings.register_profile(
    "quick",
    max_examples=40,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
# Process groups, those of the docs included, stay on loopback.
os.environ["GLOO_SOCKET_IFNAME"] = {"darwin": "lo0", "win32": "Loopback Pseudo-Interface 1"}.get(sys.platform, "lo")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=_native.supported())
def isa(request, monkeypatch):
    """Runs the test on the native kernels of each instruction set that this CPU has."""
    monkeypatch.setattr(_native, "module", _native.load(request.param))
    return request.param


OTHER_BACK_ENDS = ["torch", *["triton"] * stand_ins.TRITON_RUNS]


def _running_on(choice, monkeypatch):
    name = choice if choice in _backends.NAMES else "cpu"
    if name == "cpu":
        monkeypatch.setattr(_native, "module", _native.load(choice))
    if name == "triton":
        stand_ins.serve_cpu_tensors(monkeypatch)
    with pk.backend(name):
        yield choice


@pytest.fixture(params=[*_native.supported(), *OTHER_BACK_ENDS])
def engine(request, monkeypatch):
    """Runs the test on each instruction set, on the torch back end, and on Triton's where that can run."""
    yield from _running_on(request.param, monkeypatch)


@pytest.fixture(params=[_native.isa, *OTHER_BACK_ENDS])
def backend(request, monkeypatch):
    """The same with only the widest instruction set, for conventions and errors, which no vector code decides."""
    yield from _running_on(request.param, monkeypatch)


@pytest.fixture
def force_search():
    """Makes the native searches take a method wherever it can serve them, or with "" choose their own."""
    modules = []

    def force(method):
        modules.append(_native.module)
        _native.module.force_search(method)

    yield force
    for module in modules:
        module.force_search("")


@pytest.fixture
def cpp_compiler():
    """Skips the test unless the compiler that Inductor would call is installed."""
    name = os.environ.get("CXX") or {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    if not shutil.which(name):
        pytest.skip(f"Inductor needs {name}")


@pytest.fixture
def set_threads():
    previous = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(previous)


@pytest.fixture(params=[1, 2], ids=["1thread", "2threads"])
def threads(request, set_threads):
    set_threads(request.param)
    return request.param


@pytest.fixture
def native_calls(monkeypatch):
    """Gains "forward" or "backward" whenever the native kernels compute one, by whichever route."""
    done = []
    passes = {"forward": "forward", "backward": "backward", "enter": "forward", "enter_backward": "backward"}

    def counted(name, function):
        def call(*arguments):
            result = function(*arguments)
            # The entry gives None for a call that it leaves to the usual route.
            if result is not None or not name.startswith("enter"):
                done.append(passes[name])
            return result

        return call

    for name in passes:
        monkeypatch.setattr(_native.module, name, counted(name, getattr(_native.module, name)))
    return done
