"""Small float64 tensors made from Python numbers, without a copy from the host."""

import functools
from typing import Any, TypeAlias

import torch
from torch import Tensor

from pairkit._dispatch import modes

# A number, or nested tuples of them.
Numbers: TypeAlias = Any


def constant(numbers: Numbers, like: Tensor) -> Tensor:
    """A tensor on `like`'s device, which must not be modified."""
    if is_cacheable(like):
        return _cached(numbers)
    if like.is_cuda:
        # A copy from the host would synchronise, and could not be captured in a CUDA graph.
        return _filled(numbers, like.device)
    return torch.tensor(numbers, dtype=torch.float64, device=like.device)


def is_cacheable(like: Tensor) -> bool:
    """Whether a tensor made now would be an ordinary one, fit for later calls."""
    return modes.is_unwatched() and not torch.is_inference_mode_enabled() and like.is_cpu


@functools.lru_cache(maxsize=256)
def _cached(numbers: Numbers) -> Tensor:
    return torch.tensor(numbers, dtype=torch.float64, device="cpu")


def _filled(numbers: Numbers, device: torch.device) -> Tensor:
    if isinstance(numbers, tuple):
        return torch.stack([_filled(item, device) for item in numbers])
    return torch.full((), numbers, dtype=torch.float64, device=device)
