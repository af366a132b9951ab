"""`choice`, `AliasTable` and draws from logits against NumPy, torch and SciPy, and a sweep of k/n from 1e-6 to 1.

A sample's error is how far its mean index lies from the expected one, in standard errors, or infinity if it
is not a valid sample at all.
"""

import functools
import math

import numpy as np
import torch
from scipy.stats.sampling import DiscreteAliasUrn

import pairkit as pk
from benchmarks.peers import compiled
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


def normal_logits(rows: int, n: int) -> torch.Tensor:
    return torch.randn(rows, n)


def peaked_logits(rows: int, n: int) -> torch.Tensor:
    """Shaped like a language model's: a wide bulk, and a few tokens that hold nearly all the probability."""
    leaders = 22 - 2.5 * torch.arange(1.0, 41).log() + torch.randn(rows, 40)
    return (2.5 * torch.randn(rows, n)).scatter_(1, torch.randint(n, (rows, 40)), leaders)


def top_k_logits(rows: int, n: int) -> torch.Tensor:
    logits = peaked_logits(rows, n)
    return logits.masked_fill_(logits < logits.topk(50).values[:, -1:], -math.inf)


def token_by_search(logits: torch.Tensor) -> torch.Tensor:
    sums = logits.softmax(-1, dtype=torch.float32).cumsum_(-1)
    return torch.searchsorted(sums, torch.rand(len(sums), 1).mul_(sums[:, -1:]))


def token_by_blocks(logits: torch.Tensor) -> torch.Tensor:
    """A few rows at a time, whose probabilities stay in the cache."""
    return torch.cat([token_by_search(rows) for rows in logits.split(8)])


def token_by_gumbel(logits: torch.Tensor) -> torch.Tensor:
    return (logits - torch.rand(logits.shape).log_().neg_().log_()).argmax(-1, keepdim=True)


def token_error(tokens: torch.Tensor, logits: torch.Tensor) -> float:
    """How far the tokens' places in their rows' laws, from the likeliest down, are from uniform. In standard errors."""
    p = logits.double().softmax(-1)
    own = p.gather(-1, tokens)
    if tokens.shape != (len(logits), 1) or not own.all():
        return math.inf
    places = (p * (p > own)).sum(-1) + (p * (p == own)).sum(-1) / 2
    return abs(float(places.mean()) - 0.5) * math.sqrt(12 * len(places))


def token_contest(rows: int, n: int, make_logits, dtype: torch.dtype) -> Contest:
    logits = make_logits(rows, n).to(dtype)
    return Contest(
        ours=lambda: pk.multinomial(logits, 1, from_logits=True),
        usual={
            "softmax + cumsum + searchsorted": lambda: token_by_search(logits),
            "softmax + torch.multinomial": lambda: torch.multinomial(logits.softmax(-1, dtype=torch.float32), 1),
        },
        skilled={
            "compiled softmax + cumsum + searchsorted": lambda: compiled(token_by_search)(logits),
            "softmax + cumsum + searchsorted, 8 rows at a time": lambda: token_by_blocks(logits),
            "compiled Gumbel argmax": lambda: compiled(token_by_gumbel)(logits),
        },
        error=lambda tokens: token_error(tokens, logits),
        tolerance=TOLERANCE,
        peer_tolerance=TOLERANCE,
        bytes=logits.nbytes,
    )


def token_speed(rows: int, n: int, make_logits, dtype: torch.dtype) -> Speed:
    kind = {normal_logits: "normal", peaked_logits: "peaked", top_k_logits: "top-50"}[make_logits]
    name = f"one token from {kind} logits, {rows} × {n:,}, {str(dtype).removeprefix('torch.')}"
    return Speed(name, 3, functools.partial(token_contest, rows, n, make_logits, dtype), best_target=3)


def uniform_call(k: int, n: int, replace: bool) -> Call:
    return lambda: pk.choice(n, k, replace)


MODES = [(None, True), (None, False), (rising_weights, True), (rising_weights, False)]
TARGETS = [
    *[(2000, 10_000, *mode, target) for mode, target in zip(MODES, [1.3, 1.5, 3, 4], strict=True)],
    *[(10**4, 10**7, *mode, target) for mode, target in zip(MODES[1:], [1.5, 6, 15], strict=True)],
    *[(6, 10, *mode, 0.8) for mode in MODES],
]
TOKENS = [
    *[(64, 128_256, make_logits, torch.float32) for make_logits in (normal_logits, peaked_logits, top_k_logits)],
    (64, 128_256, peaked_logits, torch.bfloat16),
    (1, 128_256, peaked_logits, torch.float32),
    (61, 50_257, peaked_logits, torch.float32),
]
# Both sides of each change of algorithm: 1/256 and 3/4 for uniform draws, 1/2 for weighted ones.
SWEEP = [1, 10, 100, 1000, 3800, 4000, *[n * 10**4 for n in (1, 3, 10, 25, 49, 51, 74, 76, 100)]]

WORKLOADS = [
    *[choice_speed(*row, from_tensor) for from_tensor in (False, True) for row in TARGETS],
    Speed("AliasTable.sample, 1,000,000 of 1,000,000", 2, functools.partial(alias_contest, 10**6, 10**6)),
    *[token_speed(*row) for row in TOKENS],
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
