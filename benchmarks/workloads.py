"""The kinds of row that a group lists in its `WORKLOADS`."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

Call = Callable[[], Any]
MIB = 2**20


@dataclass(frozen=True)
class Within:
    """A call that needs a setting. Entering and leaving that is not timed."""

    setting: Callable[[], AbstractContextManager[Any]]
    call: Call

    def __call__(self) -> Any:
        with self.setting():
            return self.call()


@dataclass(frozen=True)
class Contest:
    """Calls that do the same job on the same inputs.

    Timing two checkouts runs `ours` alone, so a peer's compilation and a slow oracle wait for their first use.
    """

    ours: Call
    # What people write today. Of several, the fastest counts.
    usual: Mapping[str, Call]
    # Maps a call's result to its error against an oracle.
    error: Callable[[Any], float]
    tolerance: float
    # What a skilled user would write or install.
    skilled: Mapping[str, Call] = field(default_factory=dict)
    # A peer may be inexact, but it must do the same job.
    peer_tolerance: float = 1e-2
    # Whether a peer has a thread pool that is not torch's.
    own_threads: bool = False
    # The least work that the job needs: float32 operations (a float64 one counts twice) and bytes moved.
    flops: float = 0
    bytes: float = 0
    device: str = "cpu"


@dataclass(frozen=True)
class Speed:
    """A peer's time over ours. A target of None only reports."""

    name: str
    # Against the usual code, or against `target_peer` if that is named.
    target: float | None
    prepare: Callable[[], Contest]
    best_target: float | None = None
    target_peer: str | None = None
    # Seconds of timing. Slow calls take longer.
    budget: float = 0.7


@dataclass(frozen=True)
class Memory:
    """Peak memory. `prepare` builds the inputs and returns the call; it must be picklable."""

    name: str
    limit_mib: float | None
    prepare: Callable[[], Call]


@dataclass(frozen=True)
class TimeRatio:
    """Our time on a hard input over our time on its easy twin. Both must give finite results."""

    name: str
    twin: str
    limit: float | None
    hard: Callable[[], Call]
    easy: Callable[[], Call]


@dataclass(frozen=True)
class MemoryRatio:
    """Our peak memory on a hard input over that on its easy twin."""

    name: str
    twin: str
    limit: float | None
    hard: Callable[[], Call]
    easy: Callable[[], Call]


@dataclass(frozen=True)
class Interrupt:
    """The longest time from Ctrl-C to `KeyboardInterrupt`, in a long call."""

    name: str
    limit_seconds: float
    prepare: Callable[[], Call]


def result_limit(elements: int, itemsize: int = 4) -> float:
    """The MiB allowed to a call that holds this much, with its scratch."""
    return 1.1 * elements * itemsize / MIB + 32
