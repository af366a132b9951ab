"""The members of an MMD's contrast: each row's weight, the factor on the pairs within its sample, and its sample.

A sample may be spread over several ranks, of which each holds a shard. Each set of a `Ragged` is a sample.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from pairkit._dispatch import modes
from pairkit._dispatch.constants import constant
from pairkit._dispatch.floats import float64_device
from pairkit._inputs.layout import Layout
from pairkit._pairs.arithmetic import widen
from pairkit._pairs.sums import spread, summed, sums_by_owner


def uniform_members(held: int, rows: int, sample: float, unbiased: bool, like: Tensor) -> Tensor:
    """(held, 3), for so many of the sample's rows. It must not be modified."""
    if not modes.is_observed():
        return constant(((1 / rows, rows / (rows - 1) if unbiased else 1.0, sample),), like).expand(held, 3)
    # The number of rows may be a symbol.
    members = constant(((1.0, 1.0, sample),), like).expand(held, 3).clone()
    members[:, 0] /= rows
    if unbiased:
        members[:, 1] *= rows
        members[:, 1] /= rows - 1
    return members


def weighted_members(
    weights: Tensor, largest: Tensor, sample: float, unbiased: bool, gather: Callable[[Tensor], Tensor] | None = None
) -> Tensor:
    """(..., held, 3). `largest` (..., 1) is the whole sample's, and `gather` lists a value of each shard, last."""
    weights = weights / largest
    sums = summed(weights, keepdim=True) if gather is None else gather(summed(weights))
    total = sums if gather is None else sums.sum(-1, keepdim=True)
    if unbiased:
        pairs = _distinct_products(weights)
        if gather is not None:
            pairs = gather(pairs).sum(-1) + _distinct_products(sums)
        within = spread(total.square() / pairs.unsqueeze(-1), weights).expand_as(weights)
    else:
        within = torch.ones_like(weights)
    return torch.stack([weights / spread(total, weights), within, torch.full_like(weights, sample)], -1)


def _distinct_products(weights: Tensor) -> Tensor:
    """Σ wᵢwⱼ over i ≠ j. The largest is set apart, as (Σw)² - Σw² would cancel if it dominates."""
    largest, place = weights.max(-1, keepdim=True)
    return _products_beside(largest.squeeze(-1), weights.scatter(-1, place, 0), summed)


def _products_beside(largest: Tensor, rest: Tensor, add: Callable[[Tensor], Tensor]) -> Tensor:
    others = add(rest)
    return others * others.add(largest, alpha=2) - add(rest.square())


class SetMembers(NamedTuple):
    members: Tensor  # (rows, 3), finite in every set
    is_defined: Tensor  # (sets,): whether enough of its rows count


def uniform_members_by_set(layout: Layout, sample: float, unbiased: bool) -> SetMembers:
    lengths = layout.lengths()
    rows = widen(lengths.clamp(min=1 + unbiased))
    within = rows / (rows - 1) if unbiased else torch.ones_like(rows)
    by_set = torch.stack([rows.reciprocal(), within, torch.full_like(rows, sample)], -1)
    return SetMembers(layout.spread(by_set), lengths > int(unbiased))


def weighted_members_by_set(weights: Tensor, layout: Layout, sample: float, unbiased: bool) -> SetMembers:
    """From packed weights. It all takes place in float64, as backward adds up a set's rows one by one."""
    device, dtype, sets = weights.device, weights.dtype, layout.sets
    weights = weights.to(float64_device(weights)).double()
    owners = layout.owners().to(weights.device)

    def add(terms: Tensor) -> Tensor:
        return sums_by_owner(terms.unsqueeze(-1), owners, sets).squeeze(-1)

    def highest(values: Tensor) -> Tensor:
        return values.new_zeros(sets + 1).scatter_reduce(0, owners, values, "amax")[:-1]

    def divisor(by_set: Tensor) -> Tensor:
        return pad(torch.where(by_set > 0, by_set, 1), (0, 1), value=1.0)[owners]

    weights = weights / divisor(highest(weights.detach()))
    mass = add(weights)
    total, within = divisor(mass), torch.ones_like(weights)
    if unbiased:
        numbers = torch.arange(1, weights.shape[0] + 1, device=weights.device)
        is_largest = numbers == pad(highest(numbers * (weights == 1)), (0, 1))[owners]
        mass = _products_beside(add(weights * is_largest), weights * ~is_largest, add)
        within = total.square() / divisor(mass)
    members = torch.stack([weights / total, within, torch.full_like(weights, sample)], -1)
    return SetMembers(members.to(dtype).to(device), (mass > 0).to(device))
