"""Opens a collective call: the ranks compare their arguments, so that all of them go on or all of them raise."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pairkit._backends.progress import each
from pairkit._dispatch.floats import float64_device
from pairkit._inputs.extents import check_storage
from pairkit.distributed._ring import Ring

# Every rank raises the same kind of error, so that all take the same `except` clause. The rest become RuntimeError.
_KINDS = (TypeError, ValueError, ImportError, MemoryError, torch.OutOfMemoryError)


@dataclass(frozen=True)
class Described:
    """A setting that is compared by its key and shown as its text."""

    key: Any
    text: str = field(compare=False)

    def __repr__(self) -> str:
        return self.text


def fingerprint(tensor: Tensor) -> tuple[tuple[int, ...], int]:
    """Tells tensors of different values apart, whatever their dtype and device."""
    bits = (tensor.detach().to(float64_device(tensor)).double() + 0.0).flatten().view(torch.int64)
    # Folding brings a round number's few high bits down, where the wrapping products cannot all drop them.
    mixed = (bits ^ (bits >> 32)) * (2 * torch.arange(len(bits), device=bits.device) + 1)
    return tuple(tensor.shape), int((mixed * (mixed >> 17 | 1)).sum())


class Agreement:
    """What one rank declares about its call. Afterwards, `facts` holds what every rank declared as its own."""

    def __init__(self, function: str, group: dist.ProcessGroup | None) -> None:
        self.ring = Ring(group)
        self.settings: dict[str, Any] = {"the function called": function}
        self.fact: Any = None
        self.facts: list[Any] = []

    def shard(
        self,
        name: str,
        tensor: Tensor | None,
        axis: int = -2,
        differentiable: bool = True,
        dtype: torch.dtype | None = None,
    ) -> None:
        """Declares a tensor whose length along the axis is the rank's own business. `dtype` stands for its own."""
        self.settings[f"whether {name} is given"] = tensor is not None
        if tensor is None:
            return
        check_storage(tensor)
        self.ring.check_sendable(name, tensor.device)
        sizes = [str(size) for size in tensor.shape]
        sizes[axis] = "rows"
        self.settings[f"the shape of {name}"] = Described(sizes, f"({', '.join(sizes)})")
        self.settings[f"the dtype of {name}"] = dtype or tensor.dtype
        self.settings[f"the device type of {name}"] = tensor.device.type
        if differentiable:
            # Backward is a collective too.
            self.settings[f"whether {name} needs a gradient"] = tensor.requires_grad and torch.is_grad_enabled()

    def result(self, dtype: torch.dtype) -> None:
        """Integer points are floats by the time they are declared, so their shards do not show this."""
        self.settings["the dtype of the result"] = dtype

    def settle(self, failure: Exception | None) -> None:
        declared: list[Any] = [None] * self.ring.size
        own = (None, self.settings, self.fact) if failure is None else (_portable(failure), None, None)
        dist.all_gather_object(declared, own, self.ring.group)
        for rank, (error, _, _) in enumerate(declared):
            if error is not None:
                raise error[0](f"on rank {rank}, {error[1]}") from failure
        for name, first in declared[0][1].items():
            for rank, (_, settings, _) in enumerate(declared):
                if settings[name] != first:
                    raise ValueError(
                        f"ranks disagree on {name}: {first!r} on rank 0, {settings[name]!r} on rank {rank}"
                    )
        self.facts = [fact for _, _, fact in declared]


def _portable(failure: Exception) -> tuple[type[Exception], str]:
    """The error as every rank can raise it: the error itself may not survive pickling."""
    for kind in _KINDS:
        if isinstance(failure, kind):
            return kind, str(failure)
    return RuntimeError, f"{type(failure).__name__}: {failure}"


@contextmanager
def agreeing(function: str, group: dist.ProcessGroup | None, progress: bool = False) -> Iterator[Agreement]:
    """The block checks this rank's arguments and declares them. What it raises, every rank raises."""
    agreement = Agreement(function, group)
    try:
        each(function if progress else "", [], print)  # fails now if tqdm is missing
        yield agreement
    except Exception as failure:
        agreement.settle(failure)
    else:
        agreement.settle(None)
