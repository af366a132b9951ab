"""Measures one workload of any kind, and gives its row of the table."""

import functools
from typing import NamedTuple

import numpy
import torch

from benchmarks import catalogue
from benchmarks.harness import median_seconds, peak_mib, seconds_to_stop
from benchmarks.markdown import duration
from benchmarks.worker import Worker
from benchmarks.workloads import Call, Contest, Interrupt, Memory, MemoryRatio, Speed, TimeRatio


class Row(NamedTuple):
    cells: list[str]
    # Each target that the row misses, with what was measured.
    misses: list[str]
    # Of a speed row: each contender's seconds, and the ratios to the usual code and to the best peer.
    seconds: dict[str, float] | None = None
    ratios: tuple[float, float] | None = None


@functools.cache
def machine_rates(device: str = "cpu") -> tuple[float, float]:
    """The best rates seen here: float32 operations of a matrix product, and bytes of a copy, per second."""
    side = 2048 if device == "cpu" else 8192
    a, product = torch.randn(2, side, side, device=device)
    source, copy = torch.ones(2, 8 * side**2, device=device)

    def seconds(call: Call) -> float:
        return median_seconds({"": call}, budget=0.5, device=device)[""]

    copying, multiplying = seconds(lambda: copy.copy_(source)), seconds(lambda: torch.mm(a, a, out=product))
    if device == "cpu":
        # NumPy's BLAS uses AVX-512 on some processors where torch's does not.
        multiplying = min(multiplying, seconds(lambda: numpy.matmul(a.numpy(), a.numpy(), out=product.numpy())))
    return 2 * side**3 / multiplying, 2 * source.nbytes / copying


def checked_error(contest: Contest, name: str, call: Call, tolerance: float) -> float:
    error = contest.error(call())
    if not error <= tolerance:
        raise ArithmeticError(f"{name} has an error of {error:.3g}, above {tolerance:.3g}")
    return error


def speed_row(workload: Speed) -> Row:
    contest = workload.prepare()
    peers = {**contest.usual, **contest.skilled}
    error = checked_error(contest, "pairkit", contest.ours, contest.tolerance)
    allowed = max(contest.tolerance, contest.peer_tolerance)
    errors = {name: checked_error(contest, name, call, allowed) for name, call in peers.items()}
    seconds = median_seconds(
        {"pairkit": contest.ours, **peers}, workload.budget, contest.device, contest.own_threads, warm=True
    )
    ratios = {name: seconds[name] / seconds["pairkit"] for name in peers}
    usual, best = (min(names, key=ratios.__getitem__) for names in (contest.usual, peers))
    misses = [
        f"{ratios[peer]:.2f} against {peer}, for {target:g}"
        for peer, target in [(workload.target_peer or usual, workload.target), (best, workload.best_target)]
        if target is not None and ratios[peer] < target
    ]
    flop_rate, byte_rate = machine_rates(contest.device)
    share = max(contest.flops / flop_rate, contest.bytes / byte_rate) / seconds["pairkit"]
    cells = [duration(seconds["pairkit"]), f"{error:.2g}", usual, f"{ratios[usual]:.2f}"]
    cells += ["the same" if best == usual else best, f"{ratios[best]:.2f}", f"{errors[best]:.2g}"]
    return Row([*cells, f"{share:.0%}" if share else ""], misses, seconds, (ratios[usual], ratios[best]))


def excess(value: float, limit: float | None) -> list[str]:
    return [f"{value:.3g}, for at most {limit:.3g}"] if limit is not None and value > limit else []


def fresh_peak_mib(prepare) -> float:
    with Worker() as worker:
        return worker(peak_mib, prepare)


def memory_row(workload: Memory) -> Row:
    peak = fresh_peak_mib(workload.prepare)
    return Row([f"{peak:.0f}"], excess(peak, workload.limit_mib))


def time_ratio_row(workload: TimeRatio) -> Row:
    calls = {"hard": workload.hard(), "easy": workload.easy()}
    for name, call in calls.items():
        result = call()
        if not all(part.isfinite().all() for part in (result if isinstance(result, tuple) else [result])):
            raise ArithmeticError(f"the {name} input gives a result that is not finite")
    hard, easy = median_seconds(calls, budget=1, warm=True).values()
    ratio = hard / easy
    return Row([duration(hard), workload.twin, duration(easy), f"{ratio:.2f}"], excess(ratio, workload.limit))


def memory_ratio_row(workload: MemoryRatio) -> Row:
    hard, easy = fresh_peak_mib(workload.hard), fresh_peak_mib(workload.easy)
    ratio = hard / easy
    return Row([f"{hard:.0f}", workload.twin, f"{easy:.0f}", f"{ratio:.2f}"], excess(ratio, workload.limit))


def interrupt_row(workload: Interrupt) -> Row:
    late = seconds_to_stop(workload.prepare(), window=5)
    return Row([f"{late:.2f}"], excess(late, workload.limit_seconds))


TABLES = {
    Speed: (speed_row, "Work|Time|Error|Usual code|Ratio|Best peer|Ratio|Its error|Share of limit"),
    TimeRatio: (time_ratio_row, "Work|Time|Against|Its time|Ratio"),
    MemoryRatio: (memory_ratio_row, "Work|Peak MiB|Against|Its peak|Ratio"),
    Memory: (memory_row, "Work|Peak MiB"),
    Interrupt: (interrupt_row, "Ctrl-C during|Seconds to stop"),
}


def measure(group: str, position: int) -> Row:
    workload = catalogue.module(group).WORKLOADS[position]
    torch.manual_seed(0)
    return TABLES[type(workload)][0](workload)
