"""Sampling with a fixed number of tensor operations, on any device.

Cumulative sums are taken in integers. A GPU's floating-point scan is neither repeatable nor monotonic, so it
could give a zero weight an interval.
"""

import math

import torch
from torch import Generator, Tensor

# Random integers are drawn below this power of two, the only kind of bound at which randint has no bias.
_WORD = 2**62
_HALF_BITS = 31
_HALF = 2**_HALF_BITS


def as_generator(source: Generator | Tensor | None) -> Generator | None:
    return Generator(source.device).manual_seed(int(source)) if isinstance(source, Tensor) else source


def _words(generator: Generator | None, like: Tensor, *shape: int, below: int = _WORD) -> Tensor:
    return torch.randint(below, shape, generator=generator, device=like.device)


def _integers(generator: Generator | None, population: int, count: int, like: Tensor) -> Tensor:
    """Reduces 124 random bits to each draw, which leaves a bias below 2⁻⁶¹ without a rejection loop."""
    if population <= _HALF:
        high, low = _words(generator, like, 2, count)
        return low.add_(high.remainder_(population), alpha=_WORD % population) % population
    # floor(population * fraction), by long multiplication from the fraction's last digit.
    upper, lower = divmod(population, _HALF)
    carry = like.new_zeros(count, dtype=torch.int64)
    for digit in _words(generator, like, 4, count, below=_HALF):
        spill = (carry & (_HALF - 1)).add_(digit, alpha=lower) >> _HALF_BITS
        carry = spill.add_(carry >> _HALF_BITS).add_(digit, alpha=upper)
    return carry


def _distinct_integers(generator: Generator | None, population: int, count: int, like: Tensor) -> Tensor:
    """The first occurrences among a few more draws than are needed."""
    # By Bernstein's inequality, the chance of more repeats than this is below 2⁻⁶⁴.
    expected = (2 * count + 200) * count / population
    spare = math.ceil(expected + math.sqrt(90 * expected)) + 30
    draws = _integers(generator, population, count + spare, like)
    ordered, positions = draws.sort(stable=True)
    starts_run = torch.ones_like(draws)
    torch.ne(ordered[1:], ordered[:-1], out=starts_run[1:])
    distinct_so_far = torch.empty_like(draws).index_copy_(0, positions, starts_run).cumsum_(0)
    return draws[torch.searchsorted(distinct_so_far, torch.arange(count, device=like.device), right=True)]


def draw_uniform(source: Generator | Tensor | None, population: int, count: int, replace: bool, like: Tensor) -> Tensor:
    generator = as_generator(source)
    if replace:
        return _integers(generator, population, count, like)
    if population >= 4 * count + 256:
        return _distinct_integers(generator, population, count, like)
    return _words(generator, like, population).argsort(stable=True)[:count].clone()


def _normalisable(weights: Tensor, positive: int) -> Tensor | None:
    """Each row's largest weight, if every row is valid and has that many positive weights. Synchronises."""
    low, high = weights.aminmax(dim=-1, keepdim=True)
    enough = high > 0 if positive == 1 else (weights > 0).sum(-1, keepdim=True) >= positive
    return high if (enough & (low >= 0) & (high < math.inf)).all() else None


def _masses(weights: Tensor, high: Tensor | None, total: int) -> Tensor:
    """Integers in the weights' proportions, whose sum over a row is `total` but for rounding."""
    if weights.dtype is torch.float64 and high is not None:
        weights = weights / high  # or the sum could overflow
    return (weights * (float(total) / weights.sum(-1, keepdim=True, dtype=torch.float64))).long()


def top(keys: Tensor, count: int) -> Tensor:
    """The indices of `topk`. For few of many, it looks only inside the groups with the largest maxima."""
    size = keys.shape[-1]
    members = min(64, math.isqrt(size // count))
    if members < 8 or size < 2**16:
        return keys.topk(count).indices
    groups = size // members
    best = keys[..., : members * groups].unflatten(-1, (members, groups)).amax(-2).topk(count, sorted=False)
    offsets = torch.arange(0, members * groups, groups, device=keys.device)
    ungrouped = torch.arange(members * groups, size, device=keys.device).expand(*keys.shape[:-1], -1)
    candidates = torch.cat([(best.indices[..., None] + offsets).flatten(-2), ungrouped], -1)
    return candidates.gather(-1, keys.gather(-1, candidates).topk(count).indices)


def exponential_times(generator: Generator | None, like: Tensor) -> Tensor:
    times = like.new_empty(like.shape, dtype=torch.float64).exponential_(generator=generator)
    return times.clamp_(min=1e-200)  # a zero weight over a zero time would be NaN, which ranks first


def _race(generator: Generator | None, weights: Tensor, count: int) -> Tensor:
    """The largest of weight / E, with E exponential, come in the order of successive draws."""
    times = exponential_times(generator, weights)
    if weights.dtype is torch.float64:
        return top(weights.log().sub_(times.log_()), count)  # the quotient could overflow or underflow
    return top(torch.div(weights, times, out=times), count)


def draw_weighted(source: Generator | Tensor | None, weights: Tensor, count: int, replace: bool) -> Tensor | None:
    weights = weights.detach()
    high = _normalisable(weights, 1 if replace else count)
    if high is None:
        return None
    generator = as_generator(source)
    if not replace and count > 1:
        return _race(generator, weights, count)
    return search(generator, weights, count, high)


def search(generator: Generator | None, weights: Tensor, count: int, high: Tensor | None = None) -> Tensor:
    """With replacement. `high` is each row's largest weight, unless that is 1."""
    cumulative = _masses(weights, high, _WORD).cumsum_(-1).contiguous()
    # The total is within rounding of the words' bound, so wrapping them is no bias beyond that rounding.
    targets = _words(generator, weights, *weights.shape[:-1], count).remainder_(cumulative[..., -1:])
    return torch.searchsorted(cumulative, targets, right=True)


def build_alias(weights: Tensor) -> Tensor | None:
    """The native sweep in closed form: heavy items, in order, top up the light columns, in order."""
    weights = weights.detach()
    high = _normalisable(weights, 1)
    if high is None:
        return None
    size = len(weights)
    shift = size.bit_length()
    full = _WORD >> shift
    masses = _masses(weights, high, full * size)
    masses.index_add_(0, masses.argmax(0, keepdim=True), full * size - masses.sum(0, keepdim=True))
    light = masses <= full
    deficit = (full - masses).clamp_(min=0)
    needed, offered = deficit.cumsum(0), (masses - full).clamp_(min=0).cumsum(0)
    # A heavy item keeps what is left after the column that exhausts its excess.
    overdrawn = needed[torch.searchsorted(needed, offered)] - offered
    keep = torch.where(light, masses, full - overdrawn)
    alias = torch.searchsorted(offered, torch.where(light, needed - deficit, offered), right=True)
    # Only full columns, whose alias is never used, find no donor.
    return torch.stack([keep << shift, alias.clamp_(max=size - 1)], 1)


def draw_alias(source: Generator | Tensor | None, table: Tensor, count: int) -> Tensor:
    generator = as_generator(source)
    columns = _integers(generator, len(table), count, table)
    keep, alias = table[columns].unbind(1)
    return torch.where(_words(generator, table, count) < keep, columns, alias)
