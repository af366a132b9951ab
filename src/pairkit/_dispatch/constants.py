"""Small tensors made from Python numbers, and the places for which tensors may be kept between calls."""

import functools
from typing import Any, TypeAlias

import torch
from torch import Tensor

from pairkit._dispatch import modes
from pairkit._dispatch.floats import check_number, has_float64

# A number, or nested tuples of them.
Numbers: TypeAlias = Any
# A device's name, and on CUDA a stream. Another stream would not wait for a tensor's values, nor hold its memory.
Place: TypeAlias = tuple[str, int]

_HOST: Place = ("cpu", 0)
# Up to this many bytes, CUDA copies pageable memory without waiting for the stream.
_STAGED = 2**16


def constant(numbers: Numbers, like: Tensor) -> Tensor:
    """A tensor on `like`'s device, in its widest float, which must not be modified."""
    if place := place_of(like):
        return _kept(numbers, place)
    if like.is_cuda and (modes.is_observed() or modes.in_transform() or _is_capturing(like)):
        # A graph would read the host's memory again at each replay.
        return _filled(numbers, like.device)
    return _copied(numbers, like.device)


def place_of(like: Tensor) -> Place | None:
    """The key for tensors that are kept beside this one, or None if one made now would be unfit for later calls."""
    if not modes.is_unwatched() or torch.is_inference_mode_enabled():
        return None
    if like.is_cpu:
        return _HOST
    # A capture runs nothing, and its replays would read a kept tensor after the cache had dropped it.
    if not modes.is_plain(like) or (like.is_cuda and _is_capturing(like)):
        return None
    return str(like.device), modes.current_stream(like.get_device()) if like.is_cuda else 0


def _is_capturing(like: Tensor) -> bool:
    if like.get_device() == torch.cuda.current_device():
        return torch.cuda.is_current_stream_capturing()
    with torch.cuda.device(like.device):
        return torch.cuda.is_current_stream_capturing()


@functools.lru_cache(maxsize=256)
def _kept(numbers: Numbers, place: Place) -> Tensor:
    return _copied(numbers, torch.device(place[0]))


def _copied(numbers: Numbers, device: torch.device) -> Tensor:
    if not has_float64(device):
        _check(numbers, device)
        return torch.tensor(numbers, dtype=torch.float32, device="cpu").to(device)
    if device.type != "cuda":
        return torch.tensor(numbers, dtype=torch.float64, device=device)
    host = torch.tensor(numbers, dtype=torch.float64, device="cpu")
    return (host if host.nbytes <= _STAGED else host.pin_memory()).to(device, non_blocking=True)


def _check(numbers: Numbers, device: torch.device) -> None:
    if isinstance(numbers, tuple):
        for item in numbers:
            _check(item, device)
    else:
        check_number("a parameter, or a product of them,", numbers, device)


def _filled(numbers: Numbers, device: torch.device) -> Tensor:
    if isinstance(numbers, tuple):
        return torch.stack([_filled(item, device) for item in numbers])
    return torch.full((), numbers, dtype=torch.float64, device=device)
