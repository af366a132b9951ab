"""The back ends, and the choice between them."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

NAMES = ("cpu", "torch")


class _Forced(threading.local):
    name = ""


_forced = _Forced()


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Force a back end for the calls that this thread makes inside the block.

    ``"cpu"`` is the native kernels and ``"torch"`` is plain tensor code. Backward uses its forward's back
    end, wherever it runs. A back end that cannot serve the tensors' device raises ``ValueError``.

    >>> with pk.backend("torch"):
    ...     pk.cdist(torch.zeros(1, 2), torch.tensor([[3.0, 4.0]]))
    tensor([[5.]])
    """
    if name not in NAMES:
        raise ValueError(f"name is {name!r}; the back ends are {', '.join(map(repr, NAMES))}")
    previous, _forced.name = _forced.name, name
    try:
        yield
    finally:
        _forced.name = previous


def choose(tensor: Tensor) -> str:
    """The name of the back end that serves this tensor's device."""
    name = _forced.name
    if not name:
        return "cpu" if tensor.is_cpu else "torch"
    if name == "cpu" and not (tensor.is_cpu or tensor.is_meta):
        raise ValueError(f"the 'cpu' back end was forced, but the tensors are on {tensor.device}")
    return name
