"""Runs the workloads and prints Markdown tables: `python -m benchmarks [group ...] [-k text]`."""

import argparse
import functools
import importlib
import pkgutil

import numpy
import torch

from benchmarks import groups
from benchmarks.harness import Call, Memory, Speed, median_seconds, peak_mib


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


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.3g} µs" if seconds < 1e-3 else f"{float(f'{seconds * 1e3:.3g}'):g} ms"


def speed_row(workload: Speed) -> str:
    torch.manual_seed(0)
    contest = workload.prepare()
    error = contest.error(contest.ours())
    if not error <= contest.tolerance:
        raise SystemExit(f"{workload.name}: error {error:.3g} exceeds {contest.tolerance:.3g}")
    seconds = median_seconds({"pairkit": contest.ours, **contest.peers}, device=contest.device)
    ours = seconds.pop("pairkit")
    peer = min(seconds, key=seconds.__getitem__)
    ratio = seconds[peer] / ours
    flop_rate, byte_rate = machine_rates(contest.device)
    limit = max(contest.flops / flop_rate, contest.bytes / byte_rate)
    target = "" if workload.target is None else f"{workload.target:g}" + " (short)" * (ratio < workload.target)
    cells = [workload.name, duration(ours), f"{error:.2g}", peer, duration(seconds[peer])]
    cells += [f"{contest.error(contest.peers[peer]()):.2g}", f"{ratio:.2f}", target]
    return "| " + " | ".join([*cells, f"{limit / ours:.0%}" if limit else ""]) + " |"


def memory_row(workload: Memory) -> str:
    peak = peak_mib(workload)
    return f"| {workload.name} | {peak:.0f} | {workload.limit_mib:.0f}{' (over)' * (peak > workload.limit_mib)} |"


TABLES = [
    (Speed, speed_row, "Work|pairkit|Error|Fastest peer|Its time|Its error|Ratio|Target|Share of limit"),
    (Memory, memory_row, "Work|Peak MiB|Limit"),
]


def main() -> None:
    known = [module.name for module in pkgutil.iter_modules(groups.__path__)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", default=known, help=", ".join(known))
    parser.add_argument("-k", default="", help="only workloads whose name contains this text")
    arguments = parser.parse_args()
    for group in arguments.groups:
        workloads = importlib.import_module(f"{groups.__name__}.{group}").WORKLOADS
        if workloads:
            print(f"\n## {group}")
        for kind, row, header in TABLES:
            chosen = [w for w in workloads if isinstance(w, kind) and arguments.k in w.name]
            if chosen:
                print(f"\n| {header.replace('|', ' | ')} |\n|{'---|' * (header.count('|') + 1)}")
            for workload in chosen:
                print(row(workload), flush=True)


if __name__ == "__main__":
    main()
