"""The back ends, and the choice between them."""

import functools
import importlib.util
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import torch
from torch import Tensor

from pairkit._backends import cpu, reference
from pairkit._dispatch.modes import is_unwatched
from pairkit._pairs.operation import Gradients, Operation


class Backend(Protocol):
    """Fills fresh, contiguous tensors. Only the reference back end is given empty ones."""

    def supports(self, operation: Operation) -> bool:
        """True only if it knows every record by name, and takes them together."""

    def forward(self, operation: Operation, result: Tensor) -> None: ...

    def reads_result(self, operation: Operation) -> bool:
        """Whether backward is faster with the result, which the measure can reuse. It need not be supported."""

    def sums_in_backward(self, operation: Operation) -> bool:
        """Of a scalar reduction: whether backward also fills a "result" among its gradients, at little cost."""

    def backward(self, operation: Operation, result: Tensor | None, upstream: Tensor, gradients: Gradients) -> None:
        """Fills the gradients that the reduction left to it, each summed to its tensor's shape.

        `result` is forward's: always there if the reduction needs it, and otherwise a hint that may be missing.
        """


_BACKENDS: dict[str, Backend] = {"cpu": cpu, "torch": reference}
NAMES = ("cpu", "triton", "torch")
# Importing Triton takes a while, so that waits for the first call that needs it.
HAS_TRITON = importlib.util.find_spec("triton") is not None
# Triton then runs kernels on the CPU, with NumPy.
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
# ROCm's devices call themselves CUDA too.
_IS_ROCM = torch.version.hip is not None


class _Forced(threading.local):
    def __init__(self) -> None:
        # Not a class attribute, which torch.compile 2.11 would read in place of the thread's own.
        self.name = ""


_forced = _Forced()


@contextmanager
def backend(name: str) -> Iterator[None]:
    """A context manager that forces a back end for the calls that this thread makes inside it.

    Without it, the tensors' device chooses the back end.

    Args:
        name: `"cpu"` for the native CPU kernels, `"triton"` for the CUDA kernels, or `"torch"` for plain tensor code,
            which runs on any device.

    Returns:
        The context manager. On leaving, it restores the thread's previous choice.

    Raises:
        ValueError: On entering, if `name` is unknown, or is `"triton"` and Triton is not installed. A call inside the
            block raises it too, if the back end cannot serve the device of its tensors.

    Notes:
        - Backward uses the back end of its forward, even outside the block or on another thread.
        - An operation for which the forced back end has no kernel runs on `"torch"`.
        - A traced graph keeps the back end that was in force when it was traced. `torch.compile` traces again if that
          changes.

    Examples:
        >>> with pk.backend("torch"):
        ...     pk.cdist(torch.zeros(1, 2), torch.tensor([[3.0, 4.0]]))
        tensor([[5.]])
    """
    if name not in NAMES:
        raise ValueError(f"name is {name!r}; the back ends are {', '.join(map(repr, NAMES))}")
    if name == "triton" and not HAS_TRITON:
        raise ValueError("the 'triton' back end was forced, but Triton is not installed")
    previous, _forced.name = _forced.name, name
    try:
        yield
    finally:
        _forced.name = previous


def forced() -> str:
    """The back end that this thread asked for, or "" for the device's own."""
    return _forced.name


def admits_entry() -> bool:
    """Whether a call on plain CPU tensors may go straight to the native module."""
    return is_unwatched() and _forced.name in ("", "cpu")


def resolve(name: str, points: Tensor) -> str:
    if not name:
        return "cpu" if points.is_cpu else _for_cuda() if points.is_cuda and not _IS_ROCM else "torch"
    if name == "cpu" and not (points.is_cpu or points.is_meta):
        raise ValueError(f"the 'cpu' back end was forced, but the tensors are on {points.device}")
    if name == "triton" and not (points.is_cuda or points.is_meta or (points.is_cpu and INTERPRETED)):
        raise ValueError(f"the 'triton' back end was forced, but the tensors are on {points.device}; it needs CUDA")
    return name


def _for_cuda() -> str:
    if not (HAS_TRITON or torch.compiler.is_compiling()):
        _warn_of_missing_triton()
    return "triton" if HAS_TRITON else "torch"


@functools.cache
def _warn_of_missing_triton() -> None:
    warnings.warn("Triton is not installed, so CUDA tensors use pairkit's slower 'torch' back end", stacklevel=1)


def choose(points: Tensor) -> str:
    """The name of the back end that serves this tensor's device."""
    name = _forced.name
    return "cpu" if not name and points.is_cpu else resolve(name, points)


def serving(operation: Operation, name: str, like_result: Tensor) -> Backend:
    """The back end that was forced or is the device's own, or the reference where that has no kernel."""
    chosen, x2 = cpu if not name and like_result.is_cpu else load(resolve(name, like_result)), operation.x2
    filled = like_result.numel() and operation.x1.data.numel() and (x2 is None or x2.data.numel())
    return chosen if filled and chosen.supports(operation) else reference


def load(name: str) -> Backend:
    return _BACKENDS.get(name) or _load_triton()


@functools.cache
def _load_triton() -> Backend:
    from pairkit._backends import triton

    return triton
