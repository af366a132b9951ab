"""`choice` and `AliasTable` against NumPy, torch and SciPy, and a sweep of k/n from 1e-6 to 1.

A sample's error is how far its mean index lies from the expected one, in standard errors, or infinity if it
is not a valid sample at all.
"""

import functools
import math

import numpy as np
import torch
from scipy.stats.sampling import DiscreteAliasUrn

import pairkit as pk
from benchmarks.workloads import MIB, Call, Contest, Memory, Speed

TOLERANCE = 5.0


def sample_error(result, weights: torch.Tensor, k: int, replace: bool) -> float:
    indices, n = torch.as_tensor(result).long().cpu(), len(weights)
    if len(indices) != k or indices.min() < 0 or indices.max() >= n:
        return math.inf
    if not replace:
        if torch.bincount(indices).max() > 1:
            return math.inf
        # Only the early draws still follow the weights.
        indices = indices[: max(1, int(0.01 * weights.sum() / weights.max()))]
    p, items = weights.double() / weights.double().sum(), torch.arange(n, dtype=torch.float64)
    mean = p @ items
    return float((indices.double().mean() - mean).abs() / (p @ (items - mean) ** 2 / len(indices)).sqrt())


def rising_weights(n: int) -> torch.Tensor:
    """Random, with a trend that moves the mean index, so that ignoring them counts as an error."""
    return (1 - torch.rand(n)) * torch.linspace(0.5, 1.5, n)


def zipf_weights(n: int) -> torch.Tensor:
    """A few items hold nearly all the weight, so most draws with replacement would be repeats."""
    return (torch.randperm(n) + 1.0) ** -1.5


def by_search(w: torch.Tensor, k: int) -> torch.Tensor:
    sums = w.cumsum(0)
    return torch.searchsorted(sums, torch.rand(k, device=w.device).mul_(sums[-1]))


def by_redraws(w: torch.Tensor, k: int) -> torch.Tensor:
    """Draws with replacement and drops the repeats, which suits a small share of fairly even weights."""
    sums, drawn, first = w.cumsum(0), torch.empty(0, dtype=torch.long), ()
    while len(first) < k:
        drawn = torch.cat([drawn, torch.searchsorted(sums, torch.rand(k - len(first) + k // 8).mul_(sums[-1]))])
        first = np.unique(drawn.numpy(), return_index=True)[1]
    return drawn[torch.from_numpy(np.sort(first)[:k])]


def by_keys(w: torch.Tensor, k: int) -> torch.Tensor:
    return torch.rand_like(w).log_().div_(w).topk(k).indices


def choice_contest(k: int, n: int, make_weights, replace: bool, from_tensor: bool, device: str) -> Contest:
    w = make_weights(n).to(device) if make_weights else None
    population = torch.arange(n, device=device) if from_tensor else n
    # Each peer is written as a user would write it, with no wrapper: the small calls would notice one.
    calls = {"ours": lambda: pk.choice(population, k, replace, w)}
    if w is not None:
        calls["torch"] = (
            (lambda: population[torch.multinomial(w, k, replace)])
            if from_tensor
            else lambda: torch.multinomial(w, k, replace)
        )
    elif replace:
        calls["torch"] = (
            (lambda: population[torch.randint(n, (k,), device=device)])
            if from_tensor
            else lambda: torch.randint(n, (k,))
        )
    else:
        calls["torch"] = (
            (lambda: population[torch.randperm(n, device=device)[:k]]) if from_tensor else lambda: torch.randperm(n)[:k]
        )
    skilled = {}
    if w is not None and n > 10:
        name, draw = ("cumsum + searchsorted", by_search) if replace else ("random keys + topk", by_keys)
        if not replace and make_weights is rising_weights and k <= n // 100 and device == "cpu":
            name, draw = "searchsorted, dropping repeats", by_redraws
        skilled[name] = (lambda: population[draw(w, k)]) if from_tensor else lambda: draw(w, k)
    if device == "cuda":
        calls, skilled = (
            {name: functools.partial(finished, call) for name, call in some.items()} for some in (calls, skilled)
        )
    # NumPy redraws until it has enough distinct items, which takes minutes on skewed weights.
    elif make_weights is not zipf_weights:
        rng, array = np.random.default_rng(0), population.numpy() if from_tensor else n
        p = None if w is None else (w.double() / w.double().sum()).numpy()
        calls["NumPy, 1 thread"] = lambda: rng.choice(array, k, replace, p)
    return Contest(
        ours=calls.pop("ours"),
        usual=calls,
        skilled=skilled,
        error=lambda result: sample_error(result, torch.ones(n) if w is None else w.cpu(), k, replace),
        tolerance=TOLERANCE,
        bytes=(8 * k * (1 + 3 * from_tensor) + (0 if w is None else w.nbytes)) * (device == "cpu"),
    )


def finished(call: Call) -> torch.Tensor:
    result = call()
    torch.cuda.synchronize()
    return result


def choice_speed(k, n, make_weights, replace, target, from_tensor=False, prefix="choice", device="cpu") -> Speed:
    kind = {None: "uniform", rising_weights: "weighted", zipf_weights: "Zipf"}[make_weights]
    population = f"a tensor of {n:,}" if from_tensor else f"{n:,}"
    name = f"{prefix} {k:,} of {population}, {kind} with{'out' * (not replace)} replacement"
    prepare = functools.partial(choice_contest, k, n, make_weights, replace, from_tensor, device)
    return Speed(name, target, prepare, budget=0.1 if target is None else 0.4)


def alias_contest(k: int, n: int) -> Contest:
    w = rising_weights(n)
    table, urn = pk.AliasTable(w), DiscreteAliasUrn(w.double().numpy(), random_state=np.random.default_rng(0))
    return Contest(
        ours=lambda: table.sample(k),
        usual={"SciPy, 1 thread": lambda: urn.rvs(k)},
        error=lambda result: sample_error(result, w, k, True),
        tolerance=TOLERANCE,
        bytes=24 * k,
    )


def uniform_call(k: int, n: int, replace: bool) -> Call:
    return lambda: pk.choice(n, k, replace)


MODES = [(None, True), (None, False), (rising_weights, True), (rising_weights, False)]
TARGETS = [
    *[(2000, 10_000, *mode, target) for mode, target in zip(MODES, [1.3, 1.5, 3, 4], strict=True)],
    *[(10**4, 10**7, *mode, target) for mode, target in zip(MODES[1:], [1.5, 6, 15], strict=True)],
    *[(6, 10, *mode, 0.8) for mode in MODES],
]
# Both sides of each change of algorithm: 1/256 and 3/4 for uniform draws, 1/2 for weighted ones.
SWEEP = [1, 10, 100, 1000, 3800, 4000, *[n * 10**4 for n in (1, 3, 10, 25, 49, 51, 74, 76, 100)]]

WORKLOADS = [
    *[choice_speed(*row, from_tensor) for from_tensor in (False, True) for row in TARGETS],
    Speed("AliasTable.sample, 1,000,000 of 1,000,000", 2, functools.partial(alias_contest, 10**6, 10**6)),
    *[choice_speed(k, 10**6, *mode, None, prefix="sweep") for mode in [*MODES, (zipf_weights, False)] for k in SWEEP],
    # O(k), read as 64 bytes a draw, whatever n is.
    *[
        Memory(
            f"uniform choice of 1,000,000 from {n:.0e}, with{'out' * (not replace)} replacement",
            64 * 10**6 / MIB,
            functools.partial(uniform_call, 10**6, n, replace),
        )
        for n, replace in [(10**18, True), (10**18, False), (25 * 10**7, False)]
    ],
]
