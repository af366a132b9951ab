"""The widest float of each device. Apple's GPUs and some of Intel's have no float64."""

import functools
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from pairkit._dispatch import modes

HOST = torch.device("cpu")
_FLOAT32 = torch.finfo(torch.float32)


def widest(like: Tensor) -> torch.dtype:
    """The widest float of this tensor's device."""
    return torch.float64 if like.is_cpu or like.is_cuda or has_float64(like.device) else torch.float32


def float64_device(like: Tensor) -> torch.device:
    """Where work beside this tensor goes if it cannot do without float64."""
    return like.device if widest(like) is torch.float64 else HOST


@modes.asked_while_compiling
def has_float64(device: torch.device) -> bool:
    return _has_float64(device)


@functools.cache
def _has_float64(device: torch.device) -> bool:
    if device.type in ("cpu", "cuda", "meta", "mps"):
        return device.type != "mps"
    if device.type == "xpu" and torch.xpu.is_available():
        return torch.xpu.get_device_properties(device).has_fp64
    # Another thread is outside the caller's modes, which would fake the trial or record it.
    with ThreadPoolExecutor(1) as outside:
        single, double = outside.map(_can_add, [device] * 2, [torch.float32, torch.float64])
    # A program may be exported for a device that is not there.
    return double or not single


def _can_add(device: torch.device, dtype: torch.dtype) -> bool:
    try:
        return torch.ones(1, dtype=dtype, device=device).add(1).dtype is dtype
    except (TypeError, RuntimeError, AssertionError, ImportError):
        return False


def check_number(name: str, number: float, device: torch.device) -> None:
    """Refuses a finite number that the device would take for 0 or inf."""
    if not (has_float64(device) or number == 0 or _FLOAT32.tiny <= abs(number) <= _FLOAT32.max):
        raise beyond_float32(name, number, device)


def beyond_float32(name: str, number: float, device: torch.device) -> ValueError:
    return ValueError(
        f"{name} has the value {number}, which is outside the range of float32, and {device} has no float64; "
        "rescale it, or compute on the CPU"
    )
