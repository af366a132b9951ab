"""Times pairkit's side of the speed rows in two checkouts, each in its own process. No peer is timed."""

from functools import partial
from pathlib import Path

import torch

from benchmarks import catalogue
from benchmarks.harness import Timer, interleaved, timer
from benchmarks.markdown import duration, print_failure, print_header, print_row
from benchmarks.worker import Failure, Worker
from benchmarks.workloads import Speed

# The share of a row's own budget.
SHARE = 0.5
# A row under this ratio is timed again, for longer, and marked if it stays there.
NOISE = 0.95
# A worker's current row.
_timer: Timer | None = None


def location() -> Path:
    import pairkit

    return Path(pairkit.__file__).resolve().parent.parent


def prepare(group: str, position: int) -> float:
    """Returns the seconds to spend on the row."""
    global _timer
    _timer = None  # frees the last row's inputs
    torch.manual_seed(0)
    workload = catalogue.module(group).WORKLOADS[position]
    contest = workload.prepare()
    contest.ours()
    _timer = timer(contest.ours, contest.device, shares_cores=True)
    return SHARE * workload.budget


def turn() -> float:
    return _timer()


def compare(here: Worker, other: Worker, group: str, position: int) -> list[str]:
    seconds = here(prepare, group, position)
    try:
        other(prepare, group, position)
    except Failure as failure:
        return ["", f"cannot run: {failure}"[:80], ""]
    for budget in (seconds, 1 + 2 * seconds):
        ours, theirs = interleaved({"here": partial(here, turn), "other": partial(other, turn)}, budget).values()
        if theirs / ours >= NOISE:
            break
    return [duration(ours), duration(theirs), f"{theirs / ours:.2f}" + " (slower)" * (theirs / ours < NOISE)]


def print_group(here: Worker, other: Worker, group: str, text: str) -> list[str]:
    """Returns the names of the rows that failed in this checkout."""
    names = {position: name for position, kind, name in here(catalogue.chosen, group, text) if kind is Speed}
    failed = []
    if names:
        print(f"\n## {group}")
        print_header("Work|This checkout|The other|Its time over ours")
    for position, name in names.items():
        try:
            print_row(name, *compare(here, other, group, position))
        except Failure as failure:
            print_failure(name, failure)
            failed.append(name)
    return failed
