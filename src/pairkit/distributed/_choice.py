"""Weighted draws from a sharded population. The ranks settle whose item each draw is, and each fills in its own."""

import math

import torch
import torch.distributed as dist
from torch import Generator, Tensor
from torch.nn.functional import pad

from pairkit._dispatch.floats import widest
from pairkit._inputs.arguments import ArrayLike
from pairkit.distributed._agreement import agreeing
from pairkit.distributed._ring import Ring
from pairkit.sampling._checks import Size, as_flag, as_row, as_shape, check_generator
from pairkit.sampling._draws import draw_weighted


@torch.no_grad()
def choice(
    weights: ArrayLike,
    size: Size,
    replace: bool = True,
    *,
    generator: Generator | None = None,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    """Draws indices by weight from the items of all the ranks.

    Every rank of the group must call it, with an equal `size` and `replace`.

    Formula:
        ```text
        P(a draw is i) = W[i] / Σ_j W[j],  where W is every rank's weights, joined in rank order
        ```
        Without replacement, the sum is over the items that have not been drawn yet.

    Args:
        weights: Finite, non-negative weights of this rank's n items, `(n,)`.
        size: The shape of the draws. `None` makes one draw, as a 0-d tensor.
        replace: Whether an item can be drawn again. If not, the result is in the order of successive draws.
        generator: The source of randomness, if not torch's default generator.
        group: The process group, if not the default one.

    Returns:
        The indices, as int64, in the shape `size`. They are the same on every rank, and count the items of all the
        ranks in rank order.

    Raises:
        ValueError: If a weight is negative, NaN or infinite, all the ranks together have too few positive weights,
            `weights` is not one-dimensional or is on a device without float64, or the ranks disagree on an argument.
            Every rank raises.
        TypeError: On every rank, if an argument on any rank has the wrong type.

    Notes:
        - Each rank takes one seed from its generator, so generators that were in step stay so. Only rank 0's seed
          decides the result.
        - The draws also depend on how the items are spread over the ranks.

    Examples:
        >>> import tempfile, torch.distributed as dist, pairkit.distributed
        >>> dist.init_process_group("gloo", store=dist.FileStore(tempfile.mktemp(), 1), rank=0, world_size=1)
        >>> pk.distributed.choice([0, 0, 5], 3)
        tensor([2, 2, 2])
        >>> dist.destroy_process_group()
    """
    with agreeing("choice", group) as agreement:
        (shape, count), replace = as_shape("size", size), as_flag("replace", replace)
        if generator is not None:
            check_generator(generator)
        device = None if generator is None else generator.device
        weights = as_row(weights, 0, device=None if isinstance(weights, Tensor) else device)  # a shard may be empty
        if widest(weights) is not torch.float64:
            raise ValueError(
                f"weights is on {weights.device}, which has no float64 for the ranks' totals; pass weights on the CPU"
            )
        if weights.dtype not in (torch.float32, torch.float64):
            weights = weights.double()
        agreement.settings |= {"size": shape, "replace": replace, "the device type of weights": weights.device.type}
        # Every rank draws, so that generators that were in step stay so.
        seed = int(torch.randint(2**62, (), generator=generator, device=device))
        agreement.fact = (len(weights), _count_positive(weights) if count else 0, seed)
    if count == 0:
        return torch.empty(shape, dtype=torch.int64, device=weights.device)
    ring, (lengths, positive, seeds) = agreement.ring, zip(*agreement.facts, strict=True)
    if sum(positive) < (needed := 1 if replace else count):
        raise ValueError(f"weights has {sum(positive)} entries above zero on all the ranks; these draws need {needed}")

    source = Generator(weights.device).manual_seed(seeds[0] + ring.rank)
    if replace:
        mine = _owners(ring, weights, count, source) == ring.rank
        drawn = draw_weighted("weights", weights, int(mine.sum()), True, source)
    else:
        drawn = draw_weighted("weights", weights, min(count, positive[ring.rank]), False, source)
        width = min(count, max(positive))
        times = pad(_log_arrival_times(weights, drawn, source), (0, width - len(drawn)), value=math.inf)
        mine = ring.gather(times).flatten().argsort(stable=True)[:count] % ring.size == ring.rank
    indices = drawn.new_zeros(count).masked_scatter_(mine, drawn + sum(lengths[: ring.rank]))
    dist.all_reduce(indices, group=ring.group)
    return indices.view(shape)


def _count_positive(weights: Tensor) -> int:
    least, most = map(float, weights.aminmax()) if len(weights) else (0, 0)
    if not (least >= 0 and most < math.inf):
        raise ValueError(f"weights has the value {most if least >= 0 else least}; they must be finite and not negative")
    return len(weights) if least > 0 else int(weights.count_nonzero())


def _log_total(weights: Tensor) -> Tensor:
    """In float64, for sums that may be out of any dtype's range."""
    largest = weights.amax() if len(weights) else weights.new_zeros(())
    total = (weights / largest.where(largest > 0, 1)).sum(dtype=torch.float64)
    return total.log() + largest.double().log()


def _owners(ring: Ring, weights: Tensor, count: int, source: Generator) -> Tensor:
    """The rank of each draw with replacement. One rank decides, as different CPUs may round differently."""
    totals = ring.gather(_log_total(weights))
    owners = totals.new_empty(count, dtype=torch.int64)
    if ring.rank == 0:
        owners = draw_weighted("weights", totals.softmax(0), count, True, source)
    dist.broadcast(owners, group=ring.group, group_src=0)
    return owners


def _log_arrival_times(weights: Tensor, drawn: Tensor, source: Generator) -> Tensor:
    """When each draw would finish, in a race where an item takes an exponential time at the rate of its weight.

    Successive draws are the order of finishing in such a race, so the ranks' draws merge by time. Given the order,
    each wait is exponential at the rate of the weight that is still running.
    """
    never_drawn = _log_total(weights.index_fill(0, drawn, 0))
    running = weights[drawn].double().log().flip(0).logcumsumexp(0).flip(0).logaddexp(never_drawn)
    return (torch.empty_like(running).exponential_(generator=source).log() - running).logcumsumexp(0)
