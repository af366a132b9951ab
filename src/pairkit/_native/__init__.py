"""Loads the compiled module for the widest instruction set that the CPU has and ``PAIRKIT_ISA`` allows."""

import ctypes
import importlib
import os
import sys
from types import ModuleType

import torch

_ISAS = ("baseline", "avx2", "avx512")


def supported() -> tuple[str, ...]:
    """The instruction sets that this CPU runs, narrowest first."""
    return _ISAS[: {"AVX512": 3, "AVX2": 2}.get(torch.backends.cpu.get_cpu_capability(), 1)]


def load(name: str) -> ModuleType:
    loaded = importlib.import_module(f"{__name__}.{name}")
    loaded.borrow_threads(_PARALLEL_FOR)
    return loaded


def _find_parallel_for() -> int:
    """The address of the function that lends torch's threads, so that the modules need not link libtorch."""
    # Both are loaded already. Outside Windows, a library's symbols include those of its dependencies.
    library = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__)
    return ctypes.cast(library.torch_parallel_for, ctypes.c_void_p).value or 0


def _widest_allowed() -> str:
    cap = os.environ.get("PAIRKIT_ISA") or _ISAS[-1]
    if cap not in _ISAS:
        raise ValueError(f"PAIRKIT_ISA is {cap!r}; it must be one of {', '.join(_ISAS)}")
    return supported()[: _ISAS.index(cap) + 1][-1]


_PARALLEL_FOR = _find_parallel_for()
isa = _widest_allowed()
module = load(isa)
