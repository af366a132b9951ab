"""Loads the compiled module for the widest instruction set that the CPU has and ``PAIRKIT_ISA`` allows."""

import importlib
import os
from types import ModuleType

import torch  # Loaded first, so that the module finds torch's OpenMP runtime and shares its threads.

_ISAS = ("baseline", "avx2", "avx512")


def supported() -> tuple[str, ...]:
    """The instruction sets that this CPU runs, narrowest first."""
    return _ISAS[: {"AVX512": 3, "AVX2": 2}.get(torch.backends.cpu.get_cpu_capability(), 1)]


def load(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")


def _widest_allowed() -> str:
    cap = os.environ.get("PAIRKIT_ISA") or _ISAS[-1]
    if cap not in _ISAS:
        raise ValueError(f"PAIRKIT_ISA is {cap!r}; it must be one of {', '.join(_ISAS)}")
    return supported()[: _ISAS.index(cap) + 1][-1]


isa = _widest_allowed()
module = load(isa)
