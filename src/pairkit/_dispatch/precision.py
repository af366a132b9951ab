"""Keeps torch's matrix products at the precision of their dtype."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


class _SharedSetting:
    """One of torch's matmul precisions. It is process-wide, so the last of the overlapping callers restores it."""

    def __init__(self, backend: Any) -> None:
        self._matmul, self._lock = backend.matmul, threading.Lock()
        self._callers = 0
        self._original: str | None = None

    def __enter__(self) -> None:
        with self._lock:
            if (lowered := self._matmul.fp32_precision) in ("tf32", "bf16"):
                # Reading gives the inherited value if there is no override, and writing that back would make it one.
                self._matmul.fp32_precision = "none"
                self._original = "none" if self._matmul.fp32_precision == lowered else lowered
                self._matmul.fp32_precision = "ieee"
            self._callers += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._callers -= 1
            if self._callers == 0 and self._original is not None:
                self._matmul.fp32_precision, self._original = self._original, None


_CUDA, _CPU = _SharedSetting(torch.backends.cuda), _SharedSetting(torch.backends.mkldnn)
_UNCHANGED = contextlib.nullcontext()


@contextlib.contextmanager
def full_precision(like: Tensor) -> Iterator[None]:
    """Autocast, or a lowered float32 matmul precision, would cost the products half their digits."""
    device = like.device.type
    casts = not like.is_meta and torch.is_autocast_enabled(device)
    setting = _UNCHANGED if like.dtype is not torch.float32 else _CUDA if like.is_cuda else _CPU
    with torch.autocast(device, enabled=False) if casts else _UNCHANGED, setting:
        yield
