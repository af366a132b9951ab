"""Compiles kernels without a GPU, through their real launchers, and reports what each one uses."""

import re
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

import pairkit as pk
from pairkit import _backends
from pairkit._backends.triton import spec, staging


class Compiled(NamedTuple):
    name: str
    registers: int
    stack: int  # bytes per thread, where spilled registers go
    shared: int
    ptx: str
    disk_key: str
    cubin: str

    def loops(self):
        """The instructions of each loop of the machine code, with those of the loops inside it."""
        listing = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", self.cubin], text=True)
        lines, labels, found = [], {}, []
        for label, guard, text in re.findall(r"^(\.L_x_\d+):|/\*[0-9a-f]{4,}\*/\s+(@\S+ )?([^;]*);", listing, re.M):
            if label:
                labels[label] = len(lines)
                continue
            lines.append(text.split()[0])
            # Detours lie past the exit, and their way back is no loop.
            if lines[-1] == "EXIT" and not guard:
                labels.clear()
            if (target := re.search(r"BRA.*(\.L_x_\d+)", text)) and target[1] in labels:
                found.append(lines[labels[target[1]] :])
        return found


def _inspect(kernel):
    cubin = next(path for name, path in kernel.metadata_group.items() if name.endswith(".cubin"))
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin]
    usage = dict(re.findall(r"(REG|STACK):(\d+)", subprocess.check_output(command, text=True)))
    registers, stack = int(usage["REG"]), int(usage["STACK"])
    return Compiled(kernel.name, registers, stack, kernel.metadata.shared, kernel.asm["ptx"], kernel.hash, cubin)


@contextmanager
def compiling_for(capability):
    """Inside, a call on CPU tensors compiles each kernel that it would launch, and returns garbage."""
    compiled = []
    stand_in = SimpleNamespace(
        # Triton keeps its kernels by device.
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )

    def run(function, *arguments, warmup, run=JITFunction.run, **options):
        compiled.append(_inspect(run(function, *arguments, warmup=True, **options)))

    with (
        mock.patch.object(driver, "_active", stand_in),
        mock.patch.object(JITFunction, "run", run),
        mock.patch.object(_backends, "INTERPRETED", True),
        mock.patch.object(spec, "generation", lambda device: capability // 10),
        mock.patch.object(staging, "generation", lambda device: capability // 10),
        pk.backend("triton"),
    ):
        yield compiled
