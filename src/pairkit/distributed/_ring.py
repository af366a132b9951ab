"""Moves tensors between the ranks of a group. Ranks are numbered within the group."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pairkit._backends.progress import each

Shard = Sequence[Tensor]


class Ring:
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group, self.rank, self.size = group, dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError(f"group does not include this process, which is rank {dist.get_rank()}")

    def behind(self, steps: int) -> int:
        """The rank whose shard is here after so many steps."""
        return (self.rank - steps) % self.size

    def check_sendable(self, name: str, device: torch.device) -> None:
        """Gloo takes GPU tensors in its collectives, but not in the sends that pass shards on."""
        if device.type == "cpu" or self.size == 1:
            return
        if f"{device.type}:gloo" in dist.get_backend_config(self.group).split(","):
            raise ValueError(
                f"the device of {name} is {device}, but the group's backend, gloo, sends only CPU tensors; "
                'move the tensors to the CPU, or pass a group made with backend="nccl"'
            )

    def exchange(self, shard: Shard, distance: int, rows: int) -> Callable[[], Shard]:
        """Starts sending a shard so far ahead, and receiving one of `rows` rows. The result waits for both."""
        sent = [tensor.detach().contiguous() for tensor in shard]
        received = [tensor.new_empty(*tensor.shape[:-2], rows, tensor.shape[-1]) for tensor in sent]
        transfers = [
            dist.P2POp(operation, tensor, group=self.group, group_peer=self.behind(steps))
            for operation, tensors, steps in ((dist.irecv, received, distance), (dist.isend, sent, -distance))
            for tensor in tensors
            if tensor.numel()
        ]
        requests = dist.batch_isend_irecv(transfers) if transfers else []

        def arrived() -> Shard:
            for request in requests:
                request.wait()
            transfers.clear()  # held until now, as their tensors were in use
            return received

        return arrived

    def circulate(
        self, shard: Shard, rows: Sequence[int], steps: int, work: Callable[[int, Shard], None], title: str = ""
    ) -> None:
        """Works on this rank's shard, then on each that comes round, while the next is on its way.

        `rows` has the length of every rank's shard. A title shows a progress bar.
        """

        def visit(step: int) -> None:
            nonlocal shard
            following = self.exchange(shard, 1, rows[self.behind(step + 1)]) if step + 1 < steps else tuple
            work(step, shard)
            shard = following()

        each(title, range(steps), visit)

    def gather(self, tensor: Tensor, reduces_gradient: bool = True) -> Tensor:
        """Every rank's tensor, along a new last dimension.

        Its gradient is summed over the ranks, unless they all go on to compute the same thing from it.
        """
        return _Gather.apply(self, reduces_gradient, tensor)


def refuse_second_order() -> None:
    """For a backward that communicates, which autograd cannot see."""
    if torch.is_grad_enabled():
        raise RuntimeError("pairkit.distributed has first derivatives only; call backward without create_graph=True")


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ring: Ring, reduces_gradient: bool, tensor: Tensor) -> Tensor:
        ctx.ring, ctx.reduces_gradient = ring, reduces_gradient
        parts = [tensor.new_empty(tensor.shape) for _ in range(ring.size)]
        dist.all_gather(parts, tensor.contiguous(), ring.group)
        return torch.stack(parts, -1)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, None, Tensor]:
        refuse_second_order()
        if ctx.reduces_gradient:
            upstream = upstream.clone(memory_format=torch.contiguous_format)
            dist.all_reduce(upstream, group=ctx.ring.group)
        return None, None, upstream[..., ctx.ring.rank]
