"""Measures calls: their time, their peak memory, and how soon they stop."""

import contextlib
import itertools
import math
import signal
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from benchmarks.workloads import Call, Within

# Returns the seconds of one call.
Timer = Callable[[], float]
# An idle thread pool spins on the cores that the next contender needs: OpenBLAS's for about a tenth of a second.
SPIN_SECONDS = 0.12
SLOW_SECONDS, VERY_SLOW_SECONDS = 0.4, 1.5


def _host_seconds(call: Call, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return time.perf_counter() - start


def _device_seconds(call: Call, repeats: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000


def timer(call: Call, device: str = "cpu", shares_cores: bool = False) -> Timer:
    """Repeats a short call. If another thread pool `shares_cores`, it first runs untimed until that one sleeps."""
    if isinstance(call, Within):
        return Within(call.setting, timer(call.call, device, shares_cores))
    measure = _device_seconds if device == "cuda" else _host_seconds
    seconds = math.inf

    def turn() -> float:
        nonlocal seconds
        if shares_cores and seconds < 3 * SPIN_SECONDS:
            measure(call, math.ceil(SPIN_SECONDS / seconds))
        repeats = max(1, int(2e-3 / seconds))
        seconds = measure(call, repeats) / repeats
        return seconds

    return turn


def interleaved(timers: Mapping[str, Timer], budget: float) -> dict[str, float]:
    """Median seconds. The timers take turns, so that a noisy moment hits them all."""
    first = {name: turn() for name, turn in timers.items()}
    # A slow call runs only two or three times, spread over the rounds, and its first time counts.
    samples = {name: [seconds] * (seconds > SLOW_SECONDS) for name, seconds in first.items()}
    more = {name: 1 + (seconds < VERY_SLOW_SECONDS) for name, seconds in first.items() if seconds > SLOW_SECONDS}
    start = time.perf_counter()
    for name, turn in timers.items():
        if name not in more:
            samples[name].append(turn())
    rounds = min(100, max(4, int(budget / (time.perf_counter() - start))))
    for done in range(1, rounds + 1):
        for name, turn in timers.items():
            count = more.get(name, rounds)
            if done * count % rounds < count:
                samples[name].append(turn())
    return {name: statistics.median_low(times) for name, times in samples.items()}


def median_seconds(
    calls: Mapping[str, Call], budget: float = 2.0, device: str = "cpu", shares_cores: bool = False, warm: bool = False
) -> dict[str, float]:
    """Calls that are `warm` have run before, so they will import and compile nothing."""
    if not warm:
        for call in calls.values():
            call()
    return interleaved({name: timer(call, device, shares_cores) for name, call in calls.items()}, budget)


def _status_mib(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def peak_mib(prepare: Callable[[], Call]) -> float:
    """The call's peak resident memory above its inputs. The process must be fresh."""
    torch.set_num_threads(2)
    torch.manual_seed(0)
    # Torch's first backward imports modules that would count as ours.
    torch.ones(1, requires_grad=True).clone().backward(torch.ones(1))
    call = prepare()
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _status_mib("VmRSS")
    call()
    return _status_mib("VmHWM") - before


class _Stop(KeyboardInterrupt):
    pass


def seconds_to_stop(call: Call, window: float) -> float:
    """The longest that Ctrl-C would wait, at any moment in the first `window` seconds of the call.

    An alarm keeps ringing, and Python runs its handler whenever it could run Ctrl-C's. The last one ends the call.
    """
    moments = [time.perf_counter()]

    def ring(*_: object) -> None:
        moments.append(time.perf_counter())
        if moments[-1] - moments[0] > window:
            raise _Stop
        signal.setitimer(signal.ITIMER_REAL, 0.005)

    previous = signal.signal(signal.SIGALRM, ring)
    try:
        with contextlib.suppress(_Stop):
            ring()
            call()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    return max(later - earlier for earlier, later in itertools.pairwise([*moments, time.perf_counter()]))
