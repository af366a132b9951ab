"""``DistributedWeightedSampler``: every rank makes the same draw, and keeps its own share."""

import hashlib
from collections.abc import Iterator
from itertools import chain

import torch
import torch.distributed as dist
import torch.utils.data
from torch import Tensor

from pairkit._dispatch.floats import HOST
from pairkit._inputs.arguments import ArrayLike, as_integer
from pairkit._inputs.conversion import is_read_only
from pairkit.sampling._checks import as_flag, as_num_samples, as_row
from pairkit.sampling._draws import draw_portably


class DistributedWeightedSampler(torch.utils.data.Sampler[int]):
    """One rank's share of a weighted draw of indices, for a ``DataLoader``. The ranks never communicate.

    Every rank makes the same draw, which depends only on the first three arguments, ``seed`` and the epoch, and
    yields every ``num_replicas``-th index of it. The arguments are attributes of the same names, read afresh at
    the start of each pass, where the weights' values are also checked.

    Args:
        weights: ``(n,)`` finite, non-negative weights of the whole data set. They are kept on the CPU.
        num_samples: the draws of all the ranks together. Each rank yields ``num_samples // num_replicas``.
        replacement: whether an index can be drawn again. If not, no two ranks share an index.
        num_replicas: the number of ranks, if not that of the default process group.
        rank: this one's number, if not that in the default process group.
        seed: any integer, the same on every rank.

    >>> shares = [pk.DistributedWeightedSampler([1, 0, 2, 3, 4], 4, False, num_replicas=2, rank=r) for r in (0, 1)]
    >>> len(shares[0]), sorted([*shares[0], *shares[1]])
    (2, [0, 2, 3, 4])
    """

    def __init__(
        self,
        weights: ArrayLike,
        num_samples: int,
        replacement: bool = True,
        *,
        num_replicas: int | None = None,
        rank: int | None = None,
        seed: int = 0,
    ) -> None:
        self.num_samples = as_num_samples(num_samples)
        self.replacement = as_flag("replacement", replacement)
        self.weights = _on_host(weights, self.num_samples, self.replacement)
        self.num_replicas, self.rank = _as_place(num_replicas, rank)
        self.seed = int(as_integer("seed", seed))
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Choose the draw of the passes that follow. Call it on every rank before each epoch, or they all repeat.

        >>> sampler = pk.DistributedWeightedSampler([1] * 100, 20, num_replicas=2, rank=0)
        >>> first = list(sampler)
        >>> sampler.set_epoch(1)
        >>> list(sampler) == first
        False
        """
        self.epoch = int(as_integer("epoch", epoch))

    def __len__(self) -> int:
        return self.num_samples // self.num_replicas

    def __iter__(self) -> Iterator[int]:
        ranks, rank = _as_place(self.num_replicas, self.rank)
        weights = _on_host(self.weights, self.num_samples, self.replacement)
        # Rounded down only afterwards: the number of draws chooses the algorithm, and so changes them all.
        drawn = draw_portably("weights", weights, self.num_samples, self.replacement, _key(self.seed, self.epoch))
        share = drawn[rank : len(self) * ranks : ranks].contiguous()
        # A list of Python integers takes five times the tensor's memory.
        return chain.from_iterable(piece.tolist() for piece in share.split(2**16))


def _on_host(weights: ArrayLike, count: int, replace: bool) -> Tensor:
    row = as_row(weights, count, replace, None if isinstance(weights, Tensor) else HOST)
    # Users edit the attribute in place.
    return row.detach().cpu().to(torch.float64, copy=is_read_only(weights))


def _as_place(num_replicas: int | None, rank: int | None) -> tuple[int, int]:
    if (num_replicas is None or rank is None) and not (dist.is_available() and dist.is_initialized()):
        raise ValueError(
            f"num_replicas is {num_replicas} and rank is {rank}, but there is no process group to ask; call "
            "torch.distributed.init_process_group first, or pass both (num_replicas=1, rank=0 for one process)"
        )
    num_replicas = dist.get_world_size() if num_replicas is None else int(as_integer("num_replicas", num_replicas))
    rank = dist.get_rank() if rank is None else int(as_integer("rank", rank))
    if num_replicas < 1:
        raise ValueError(f"num_replicas is {num_replicas}; it must be at least 1")
    if not 0 <= rank < num_replicas:
        raise ValueError(f"rank is {rank}; with num_replicas={num_replicas} it must be from 0 to {num_replicas - 1}")
    return num_replicas, rank


def _key(seed: int, epoch: int) -> int:
    """A hash, since with their sum the run of each seed would repeat that of the one before, an epoch ahead."""
    return int.from_bytes(hashlib.sha256(f"{seed} {epoch}".encode()).digest()[:8], "little") >> 2
