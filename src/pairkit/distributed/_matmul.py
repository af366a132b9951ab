"""Kernel products over sharded rows."""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from pairkit._inputs.arguments import ArrayLike
from pairkit._inputs.dtypes import computing_dtype
from pairkit._inputs.points import as_product
from pairkit._pairs.pairsets import ALL
from pairkit._pairs.reductions import Matmul
from pairkit.distributed._agreement import agreeing
from pairkit.distributed._blocks import Reduce, Tour, declare_kernel, sum_blocks
from pairkit.distributed._ring import Shard
from pairkit.kernels import KernelLike


def kernel_matmul(
    x1: ArrayLike,
    x2: ArrayLike | None,
    v: ArrayLike,
    kernel: KernelLike,
    *,
    progress: bool = False,
    group: ProcessGroup | None = None,
) -> Tensor:
    """This rank's rows of a kernel matrix times `v`, where the columns come from all the ranks.

    Every rank of the group must call it, with an equal kernel, and every rank must run backward if any does.

    Formula:
        ```text
        out = Σ_r kernel(x1, x2 of rank r) @ (v of rank r)
        ```

    Args:
        x1: This rank's points for the rows, `(..., n, d)`.
        x2: This rank's points for the columns, `(..., m, d)`, or `None` for `x1` itself.
        v: The values at this rank's `x2`: one vector `(m,)`, or columns `(..., m, c)`.
        kernel: The kernel.
        progress: Whether this rank shows a progress bar. It needs `tqdm`.
        group: The process group, if not the default one.

    Returns:
        This rank's rows of the product: `(..., n)` for a vector `v`, and otherwise `(..., n, c)`.

    Raises:
        ValueError: If the ranks disagree on the kernel, a width, a batch shape, a dtype or what needs a gradient, or
            any rank's input is invalid. Every rank raises.
        TypeError: On every rank, if an argument on any rank has the wrong type.
        RuntimeError: In backward, with `create_graph=True`.

    Notes:
        - `x1`, `x2` and `v` get the true gradient of the sum of all the ranks' losses. Kernel parameters get this
          rank's share of it, and the shares add up to the true gradient.

    Examples:
        >>> import tempfile, torch.distributed as dist, pairkit.distributed
        >>> dist.init_process_group("gloo", store=dist.FileStore(tempfile.mktemp(), 1), rank=0, world_size=1)
        >>> pk.distributed.kernel_matmul(torch.zeros(2, 1), None, torch.tensor([1.0, 2.0]), pk.RBF())
        tensor([3., 3.])
        >>> dist.destroy_process_group()
    """
    with agreeing("kernel_matmul", group, progress) as agreement:
        ready, with_itself = declare_kernel(agreement, kernel), x2 is None
        x1, x2, v, dtype = as_product(x1, x2, v)
        x2 = x1 if x2 is None else x2
        columns = v if v.ndim > 1 else v.unsqueeze(-1)
        ready.passes(x1, x2, {"v": columns})  # checks that the kernel fits them
        agreement.shard("x1", x1)
        agreement.shard("x2", None if with_itself else x2)
        agreement.shard("v", v, -2 if v.ndim > 1 else -1)
        agreement.result(dtype)
        agreement.fact = x2.shape[-2]

    def block(reduce: Reduce, step: int, staying: Shard, visiting: Shard) -> Tensor:
        (rows,), (visitors, factors) = staying, visiting
        return reduce(rows, None if with_itself and step == 0 else visitors, ALL, Matmul(factors))

    # Gradients travel in these dtypes, and a half would be rounded once per rank.
    wide = computing_dtype(x1, x2)
    travelling = x2.to(wide), columns.to(torch.promote_types(columns.dtype, wide))
    tour = Tour(agreement.ring, agreement.facts, agreement.ring.size, block, "kernel_matmul" if progress else "")
    own, others = sum_blocks(tour, ready, [x1.to(wide)], travelling)
    product = (own + others).to(dtype)
    return product if v.ndim > 1 else product.squeeze(-1)
