"""How much work tensor code takes at a time, on the CPU and off it."""

from torch import Tensor


def for_device(like: Tensor, on_cpu: int, elsewhere: int) -> int:
    """A CPU is fastest on what fits its cache. A device idles unless each operation outlasts the next one's launch."""
    return on_cpu if is_host(like) else elsewhere


def is_host(like: Tensor) -> bool:
    return like.is_cpu
