"""Draws from logits with a fixed number of tensor operations, on any device that has float64."""

import torch
from torch import Generator, Tensor

from pairkit._pairs.sums import rounding_error
from pairkit.sampling._tensor_draws import as_generator, exponential_times, search, top


def draw_logits(source: Generator | Tensor | None, logits: Tensor, count: int, replace: bool) -> Tensor | None:
    """None if some row cannot be drawn from. Synchronises once."""
    logits = logits.detach()
    high = logits.amax(-1, keepdim=True)
    if replace or count == 1:
        if not high.isfinite().all():
            return None
        weights = (logits - high.double()).exp_()
        return search(as_generator(source), weights, count)
    cutoff = logits.gather(-1, top(logits, count)[..., -1:])
    if not (high.isfinite() & cutoff.isfinite()).all():
        return None
    return _race(as_generator(source), logits, cutoff.double(), count)


def _race(generator: Generator | None, logits: Tensor, cutoff: Tensor, count: int) -> Tensor:
    """The largest of logit + Gumbel noise come in the order of successive draws.

    Beside a logit such as -1e30 the noise would be rounded away. Who wins is in doubt only near the `count`-th
    largest logit, so that `cutoff` is subtracted first. The winners are then ordered by their exact sums.
    """
    noise = exponential_times(generator, logits).log_().neg_()
    winners = top((logits - cutoff).add_(noise), count)
    logits, noise = logits.gather(-1, winners).double(), noise.gather(-1, winners)
    rounded = logits + noise
    order = rounding_error(logits, noise, rounded).argsort(descending=True, stable=True)
    order = order.gather(-1, torch.argsort(rounded.gather(-1, order), descending=True, stable=True))
    return winners.gather(-1, order)
