"""`DistributedWeightedSampler`: every rank makes the same draw, and keeps its own share."""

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
    """Yields one rank's share of a weighted draw of indices to a `DataLoader`.

    Every rank makes the same draw and keeps its own part of it. The ranks never communicate, so give all of them the
    same weights and the same `seed`, and call `set_epoch` before each epoch.

    Formula:
        ```text
        drawn = num_samples indices, distributed as multinomial(weights, num_samples, replacement)
        share = drawn[rank::num_replicas], cut to num_samples // num_replicas indices
        ```

    Args:
        weights: Finite, non-negative weights of the whole data set, `(n,)`. They are kept on the CPU.
        num_samples: The number of draws of all the ranks together. The last `num_samples % num_replicas` are dropped.
        replacement: Whether an index can be drawn again. If not, no two ranks share an index.
        num_replicas: The number of ranks, if not that of the default process group.
        rank: This rank's number, if not its number in the default process group.
        seed: Any integer, the same on every rank.

    Raises:
        ValueError: If `num_replicas` or `rank` is out of range, or is left out when there is no process group. If
            `weights` is empty or not one-dimensional, `num_samples` is negative, or there are more draws than items
            without replacement. The weights' values are checked at the start of each pass, as in
            [`multinomial`][pairkit.multinomial].
        TypeError: If `num_samples`, `num_replicas`, `rank` or `seed` is not an integer.

    Notes:
        - The draw depends on the weights' values, `num_samples`, `replacement`, `seed`, the epoch and pairkit's
          version. It does not depend on the number of ranks or threads, torch's seed, the default device, the back end
          or `PAIRKIT_ISA`, as it always runs on the CPU's baseline instruction set.
        - An x86 and an Arm machine round differently, and so can two C math libraries. Give all ranks one platform.
        - The arguments become attributes of the same names, and are read afresh at the start of each pass. If you
          change the weights, change them on every rank alike.
        - A pickle keeps `rank`, `num_replicas` and the epoch. If all ranks load one checkpoint, set `sampler.rank` on
          each.

    Examples:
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
        """Chooses the draw of the passes that follow, as in torch's `DistributedSampler`.

        Call it on every rank before each epoch. Otherwise every epoch repeats the first.

        Args:
            epoch: Any integer, the same on every rank.

        Raises:
            TypeError: If `epoch` is not an integer.

        Examples:
            >>> sampler = pk.DistributedWeightedSampler([1] * 100, 20, num_replicas=2, rank=0)
            >>> first = list(sampler)
            >>> sampler.set_epoch(1)
            >>> list(sampler) == first
            False
        """
        self.epoch = int(as_integer("epoch", epoch))

    def __len__(self) -> int:
        """The number of indices that this rank yields in each pass."""
        return self.num_samples // self.num_replicas

    def __iter__(self) -> Iterator[int]:
        """Makes the epoch's draw, and yields this rank's share."""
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
