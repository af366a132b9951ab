"""Keeps torch's matrix products at the precision of their dtype."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor


@contextlib.contextmanager
def full_precision(like: Tensor) -> Iterator[None]:
    """Autocast, or a lowered float32 matmul precision, would cost the products half their digits."""
    with contextlib.ExitStack() as stack:
        if not like.is_meta and torch.is_autocast_enabled(like.device.type):
            stack.enter_context(torch.autocast(like.device.type, enabled=False))
        matmul = (torch.backends.cuda if like.is_cuda else torch.backends.mkldnn).matmul
        if like.dtype is torch.float32 and matmul.fp32_precision in ("tf32", "bf16"):
            # Reading gives the inherited value if there is no override, and writing that back would make it one.
            lowered, matmul.fp32_precision = matmul.fp32_precision, "none"
            stack.callback(setattr, matmul, "fp32_precision", "none" if matmul.fp32_precision == lowered else lowered)
            matmul.fp32_precision = "ieee"
        yield
