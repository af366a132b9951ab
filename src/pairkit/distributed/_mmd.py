"""MMD over sharded samples. Each rank sums its own triangle of pairs, and half of the blocks that it shares."""

import functools
import math

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.functional import pad

from pairkit._inputs.arguments import ArrayLike, as_tensor, device_of
from pairkit._inputs.dtypes import computing_dtype
from pairkit._kernels.padding import detached_at, find_padding
from pairkit._kernels.summands import Summands
from pairkit._pairs.arithmetic import widen
from pairkit._pairs.pairsets import ALL, Triangle
from pairkit._pairs.reductions import Contrast, Matmul
from pairkit._pairs.sums import summed
from pairkit.distributed._agreement import agreeing
from pairkit.distributed._blocks import Reduce, Tour, declare_kernel, sum_blocks
from pairkit.distributed._ring import Ring, Shard
from pairkit.kernels import KernelLike
from pairkit.statistics._members import uniform_members, weighted_members
from pairkit.statistics._samples import joined, pool


def mmd2(
    x: ArrayLike,
    y: ArrayLike,
    kernel: KernelLike,
    *,
    unbiased: bool = False,
    x_weights: ArrayLike | None = None,
    y_weights: ArrayLike | None = None,
    progress: bool = False,
    group: ProcessGroup | None = None,
) -> Tensor:
    """The squared maximum mean discrepancy between two samples whose rows are spread over the ranks.

    Every rank of the group must call it, with an equal `kernel` and `unbiased`. If any rank runs backward, all must,
    from the same function of the result.

    Formula:
        ```text
        out = pairkit.mmd2(X, Y, kernel),  where X and Y are every rank's x and y, joined
        ```

    Args:
        x: This rank's rows of the first sample, `(..., n, d)`.
        y: This rank's rows of the second sample, `(..., m, d)`.
        kernel: The kernel. It has no default here, as that would depend on all the data.
        unbiased: Whether to leave out each row's pair with itself, as in [`pairkit.mmd2`][pairkit.mmd2].
        x_weights: Finite, non-negative weights of this rank's `x`, `(..., n)`. They are normalised over all the ranks.
        y_weights: The same for `y`, `(..., m)`.
        progress: Whether this rank shows a progress bar. It needs `tqdm`.
        group: The process group, if not the default one.

    Returns:
        The statistic, `(...)`, with the same bits on every rank.

    Raises:
        ValueError: If a sample has no row of positive weight on all the ranks together, or only one with `unbiased`. If
            the ranks disagree on an argument, a width, a batch shape, a dtype or what needs a gradient, or any rank's
            input is invalid. Every rank raises.
        TypeError: On every rank, if an argument on any rank has the wrong type.
        RuntimeError: In backward, with `create_graph=True`.

    Notes:
        - Rows and weights get their true gradient. Kernel parameters get this rank's share, and the shares add up to
          the true gradient.

    Examples:
        >>> import tempfile, torch.distributed as dist, pairkit.distributed
        >>> dist.init_process_group("gloo", store=dist.FileStore(tempfile.mktemp(), 1), rank=0, world_size=1)
        >>> pk.distributed.mmd2(torch.zeros(3, 1), torch.ones(2, 1), pk.Energy())
        tensor(2.)
        >>> dist.destroy_process_group()
    """
    with agreeing("mmd2", group, progress) as agreement:
        ready, unbiased = declare_kernel(agreement, kernel), bool(unbiased)
        pooled, n, dtype = pool(x, y, 0, device_of(x_weights, y_weights))
        sizes = n, pooled.shape[-2] - n
        weights = {
            name: None if given is None else _as_weights(name, given, size, pooled)
            for name, given, size in zip(("x_weights", "y_weights"), (x_weights, y_weights), sizes, strict=True)
        }
        matrices = {name: None if given is None else given.unsqueeze(-1) for name, given in weights.items()}
        ready.passes(pooled, None, matrices)  # checks that the kernel fits them
        agreement.settings["unbiased"] = unbiased
        agreement.shard("x and y", pooled)
        for name, given in weights.items():
            agreement.shard(name, given, -1)
        agreement.result(dtype)
        agreement.fact = sizes, any(given is not None and not given.all() for given in weights.values())
    ring, (shards, has_zeros), sides = agreement.ring, zip(*agreement.facts, strict=True), []
    if any(has_zeros):
        pooled, weights = _unpadded(ready.summands, pooled, sizes, weights)
    for side, (name, given) in enumerate(weights.items()):
        rows = sum(shard[side] for shard in shards)
        if rows <= unbiased:
            raise ValueError(f"{name[0]} has {rows} rows on all the ranks together; it needs at least {1 + unbiased}")
        if given is None:
            sides.append(uniform_members(sizes[side], rows, float(side), unbiased, pooled))
        else:
            sides.append(_sharded_members(ring, name, given, side, unbiased))
    members = joined(sides[0], sides[1], -2)

    points = pooled.to(computing_dtype(pooled, None))
    left, right = _factors(members, unbiased)
    block = functools.partial(_block, ring, unbiased)
    tour = Tour(ring, [sum(shard) for shard in shards], ring.size // 2 + 1, block, "mmd2" if progress else "")
    own, others = sum_blocks(tour, ready, (points, members), (points, right))
    # Where the others' sum is NaN, even a gradient of 0 would come to the weights as NaN.
    left = torch.where(others.isfinite(), left, left.detach())
    share = own.squeeze((-2, -1)) + 2 * summed((left * others).flatten(-2))
    total = ring.gather(share, reduces_gradient=False).sum(-1)
    if unbiased or ready.has_signed_mmd():
        return total.to(dtype)
    # Only rounding makes it negative, which is no reason to lose the gradient.
    return (total - total.detach().clamp(max=0)).to(dtype)


def _as_weights(name: str, given: ArrayLike, size: int, points: Tensor) -> Tensor:
    weights = widen(as_tensor(name, given, points.device))
    if weights.shape[-1:] != (size,):
        raise ValueError(f"{name} has shape {tuple(weights.shape)}; it must be (..., {size}), one for each row")
    invalid = weights.detach()[~((weights >= 0) & (weights < math.inf))]
    if len(invalid):
        raise ValueError(f"{name} has the value {invalid[0].item()}; weights must be finite and not negative")
    return weights


def _unpadded(
    summands: Summands, pooled: Tensor, sizes: tuple[int, int], weights: dict[str, Tensor | None]
) -> tuple[Tensor, dict[str, Tensor | None]]:
    """The points with a stand-in for their padding, and the weights with no gradient from it."""
    x, y = (pooled.new_ones(size) if w is None else w for w, size in zip(weights.values(), sizes, strict=True))
    padding = find_padding(summands, pooled, joined(x == 0, y == 0).unsqueeze(-1))
    sides = zip(weights.items(), padding[..., 0].split(list(sizes), -1), strict=True)
    detached = {name: None if given is None else detached_at(side, given) for (name, given), side in sides}
    # Shards travel, so every rank's must have the same batch shape.
    return torch.where(padding, 0, pooled), detached


def _sharded_members(ring: Ring, name: str, weights: Tensor, side: int, unbiased: bool) -> Tensor:
    weights = pad(weights, (0, 1))  # so that an empty shard has a largest one
    largest, positive = ring.gather(torch.stack([weights.detach().amax(-1), weights.count_nonzero(-1)]))
    if (positive.sum(-1) <= unbiased).any():
        raise ValueError(f"{name} must have at least {1 + unbiased} weights above zero on all the ranks together")
    return weighted_members(weights, largest.amax(-1, keepdim=True), side, unbiased, ring.gather)[..., :-1, :]


def _factors(members: Tensor, unbiased: bool) -> tuple[Tensor, Tensor]:
    """Two thin matrices whose product left @ right.T is the weight of each pair."""
    shares, within, side = members.split(1, -1)
    if not unbiased:
        return (shares * (1 - 2 * side),) * 2
    own_side = torch.cat([side == 0, side == 1], -1)
    return shares * own_side, shares * torch.where(own_side, within, -1)


def _block(ring: Ring, unbiased: bool, reduce: Reduce, step: int, staying: Shard, visiting: Shard) -> Tensor:
    points, members = staying
    if step == 0:
        return reduce(points, None, Triangle(diagonal=not unbiased), Contrast(members))
    rows, (visitors, factors) = points.shape[-2], visiting
    # Halfway round, two ranks hold each other's shards. They split the block by the rows of the lower rank.
    if 2 * step == ring.size and ring.rank < step:
        points = points[..., : rows // 2, :]
    elif 2 * step == ring.size:
        visitors, factors = [tensor[..., tensor.shape[-2] // 2 :, :] for tensor in visiting]
    return pad(reduce(points, visitors, ALL, Matmul(factors, centred=True)), (0, 0, 0, rows - points.shape[-2]))
