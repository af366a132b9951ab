"""Looks for shapes on which torch is faster: `python -m benchmarks.sweep [--cases N] [--seed S]`."""

import argparse
import math
import random
import statistics
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import pairkit as pk
from benchmarks.harness import median_seconds
from benchmarks.reference import with_gradients
from benchmarks.workloads import Call

# Multiply-adds, and elements of the inputs and the result, that one case may have.
MOST_WORK, MOST_ELEMENTS = 2e8, 1e7
# Below this many multiply-adds, a call is mostly overhead.
LEAST_WORK = 5e4
PEERS: dict[str, Callable[..., Tensor]] = {
    "cdist": torch.cdist,
    "pdist": torch.pdist,
    "pairwise_distance": F.pairwise_distance,
    "cosine_similarity": F.cosine_similarity,
}


class Case(NamedTuple):
    function: str
    batch: int
    n: int
    m: int
    d: int
    p: float
    dtype: torch.dtype
    clustered: bool
    grad: bool

    def pairs(self) -> int:
        return self.batch * self.n * (self.m if self.function in ("cdist", "pdist") else 1)


def draw(rng: random.Random) -> Case:
    def up_to(most: int) -> int:
        return int(math.exp(rng.uniform(0, math.log(most + 1))))

    function = rng.choices(list(PEERS), [9, 1, 1, 1])[0]
    p = rng.choices([2, 1, math.inf, 1.7], [9, 1, 1, 1])[0] if function != "cosine_similarity" else 2
    while True:
        batch = up_to(10**4) if function == "cdist" and rng.random() < 0.4 else 1
        n, m, d = up_to(10**5), up_to(10**5), up_to(4096)
        m = n if function != "cdist" else m
        dtype = rng.choices([torch.float32, torch.float64, torch.bfloat16], [3, 2, 1])[0]
        case = Case(function, batch, n, m, d, p, dtype, rng.random() < 0.25, rng.random() < 0.4)
        work = case.pairs() * d * (1 if p == 2 and function == "cdist" else 10)
        if work <= MOST_WORK and case.pairs() + batch * (n + m) * d <= MOST_ELEMENTS and (n > 1 or function != "pdist"):
            return case


def measure(case: Case) -> dict[str, float]:
    centres = 10 * torch.randn(8, case.d)

    def points(count: int) -> Tensor:
        shape = (case.batch, count) if case.batch > 1 else (count,)
        values = torch.randn(*shape, case.d)
        values = 0.01 * values + centres[torch.randint(8, shape)] if case.clustered else values
        return values.to(case.dtype).requires_grad_(case.grad)

    inputs = [points(case.n)] if case.function == "pdist" else [points(case.n), points(case.m)]
    options = {} if case.p == 2 else {"p": case.p}

    def peer() -> Tensor:
        # Torch's exact paths have no bfloat16 on CPU.
        if case.dtype is torch.bfloat16 and case.function in ("cdist", "pdist"):
            return PEERS[case.function](*[tensor.float() for tensor in inputs], **options).bfloat16()
        return PEERS[case.function](*inputs, **options)

    calls: dict[str, Call] = {"ours": partial(getattr(pk, case.function), *inputs, **options), "peer": peer}
    if case.grad:
        upstream = torch.randn_like(calls["ours"]())
        calls = {name: with_gradients(call, inputs, upstream) for name, call in calls.items()}
    return median_seconds(calls, budget=0.03)


def report(title: str, times: dict[Case, dict[str, float]], shown: int) -> None:
    ratios = {case: seconds["peer"] / seconds["ours"] for case, seconds in times.items()}
    slower, median = sum(value < 1 for value in ratios.values()), statistics.median(ratios.values())
    print(f"\n{title}: median ratio {median:.1f}; torch is faster in {slower} of {len(ratios)}")
    print(f"\n| ratio | our µs | {' | '.join(Case._fields)} |\n|{'---|' * (len(Case._fields) + 2)}")
    for case in sorted(ratios, key=ratios.__getitem__)[:shown]:
        print(f"| {ratios[case]:.2f} | {times[case]['ours'] * 1e6:.0f} | {' | '.join(map(str, case))} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng = random.Random(arguments.seed)
    torch.manual_seed(arguments.seed)
    times = {case: measure(case) for case in (draw(rng) for _ in range(arguments.cases))}
    short = {case: seconds for case, seconds in times.items() if case.pairs() * case.d < LEAST_WORK}
    report(f"Fewer than {LEAST_WORK:,.0f} multiply-adds", short, 3)
    report("Larger calls", {case: seconds for case, seconds in times.items() if case not in short}, 20)


if __name__ == "__main__":
    main()
