"""The members of an MMD's contrast: each row's weight, the factor on the pairs within its sample, and its sample.

A sample may be spread over several ranks, of which each holds a shard.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from pairkit._dispatch import modes
from pairkit._dispatch.constants import constant
from pairkit._pairs.sums import spread, summed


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
    rest = weights.scatter(-1, place, 0)
    others = summed(rest)
    return others * others.add(largest.squeeze(-1), alpha=2) - summed(rest.square())
