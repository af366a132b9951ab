"""The lower median of the distances that are not 0, by the fastest method that suits their number and device."""

import math

import torch
from torch import Tensor

from pairkit._dispatch import modes
from pairkit._dispatch.floats import float64_device

# From this many distances on, it pays to bracket their median by that of some of them.
_MANY, _SOME = 2**15, 2**12
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


def non_zero_median(distances: Tensor) -> Tensor:
    # Comparing a symbolic size would bound it.
    if not modes.is_readable(distances) or distances.shape[-1] < _MANY or not distances.numel():
        return _selected_median(distances)
    lines = distances.reshape(-1, distances.shape[-1])
    return torch.stack([_bracketed_median(line) for line in lines]).view(distances.shape[:-1])


def _selected_median(distances: Tensor) -> Tensor:
    if not distances.is_cpu:
        return _sorted_median(distances)
    return distances.masked_fill(distances == 0, torch.nan).nanmedian(-1).values


def _sorted_median(distances: Tensor) -> Tensor:
    """The same value. On CUDA, `nanmedian` picks any of several ties, and deterministic mode refuses it."""
    counted = distances > 0
    count = counted.sum(-1, keepdim=True)
    ordered = torch.where(counted, distances, torch.inf).sort(dim=-1, stable=True).values
    median = ordered.gather(-1, (count - 1).clamp(min=0) // 2)
    return torch.where(count > 0, median, torch.nan).squeeze(-1)


def _bracketed_median(distances: Tensor) -> Tensor:
    """The same value. Selection is slow and serial, so it is given only the few that lie near the middle."""
    values = distances.detach()
    some = values[subsample(len(values), _SOME, values)]
    some = some[some > 0]
    if len(some):
        low, high = (some.kthvalue(int(share * len(some)) + 1).values for share in (0.47, 0.53))
        from_low = values >= low
        count = int((values > 0).count_nonzero())
        rank = (count + 1) // 2 - (count - int(from_low.count_nonzero()))
        inside = distances[from_low.logical_and_(values <= high)]
        if 1 <= rank <= len(inside):
            return inside.kthvalue(rank).values
    return _selected_median(distances)


def subsample(size: int | Tensor, count: int, like: Tensor) -> Tensor:
    """One index from each of `count` equal runs, at places that no period in the data lines up with."""
    runs = torch.arange(count + 1, device=float64_device(like))
    bounds = runs * (size.to(runs.device) if isinstance(size, Tensor) else size) // count
    return (bounds[..., :-1] + ((runs[:-1].double() * _GOLDEN_RATIO).frac() * bounds.diff()).long()).to(like.device)
