"""Times a workload beside its peers, and measures the peak memory of one call."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

Call = Callable[[], Any]
MIB = 2**20


@dataclass(frozen=True)
class Contest:
    """Calls that do the same job on the same inputs."""

    ours: Call
    peers: Mapping[str, Call]
    # Maps a call's result to its error against an oracle. Ours is not timed unless it is within `tolerance`.
    error: Callable[[Any], float]
    tolerance: float
    # The least work that the job needs: float32 operations (a float64 one counts twice) and bytes moved.
    flops: float = 0
    bytes: float = 0
    device: str = "cpu"


@dataclass(frozen=True)
class Speed:
    """A speed target: the fastest peer's time over ours. A target of None only reports."""

    name: str
    target: float | None
    prepare: Callable[[], Contest]


@dataclass(frozen=True)
class Memory:
    """A memory target. `prepare` builds the inputs and returns the call; it must be picklable."""

    name: str
    limit_mib: float
    prepare: Callable[[], Call]


def _device_seconds(call: Call, repeats: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000


def median_seconds(calls: Mapping[str, Call], budget: float = 2.0, device: str = "cpu") -> dict[str, float]:
    """Interleaves the calls, so that a noisy moment hits them all."""

    def once(call: Call, repeats: int) -> float:
        if device == "cuda":
            return _device_seconds(call, repeats) / repeats
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        return (time.perf_counter() - start) / repeats

    warm = {name: min(once(call, 1), once(call, 1)) for name, call in calls.items()}
    repeats = {name: max(1, int(2e-3 / seconds)) for name, seconds in warm.items()}
    round_seconds = sum(warm[name] * repeats[name] for name in calls)
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(min(101, max(5, int(budget / round_seconds)))):
        for name, call in calls.items():
            samples[name].append(once(call, repeats[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


def _status_mib(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def _peak_here(prepare: Callable[[], Call]) -> float:
    torch.set_num_threads(2)
    # Torch's first backward imports modules that would count as ours.
    torch.ones(1, requires_grad=True).clone().backward(torch.ones(1))
    call = prepare()
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _status_mib("VmRSS")
    call()
    return _status_mib("VmHWM") - before


def peak_mib(workload: Memory) -> float:
    """The call's peak resident memory above its inputs, in a fresh process."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_peak_here, workload.prepare).result()
