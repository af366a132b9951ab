"""Solves with a kernel matrix that is never built."""

import torch
from torch import Tensor

from pairkit import _backends
from pairkit._gp.implicit import Limits, solve
from pairkit._gp.system import System
from pairkit._inputs.arguments import ArrayLike, as_integer, as_number, as_tensor, device_of
from pairkit._inputs.points import as_points, check_storage
from pairkit._pairs.pairsets import ALL
from pairkit._pairs.reductions import DENSE
from pairkit._pairs.shapes import batch_of
from pairkit.kernels import KernelLike, prepared
from pairkit.packed._sources import as_noise, warn_of_rows


def kernel_solve(
    x: ArrayLike,
    y: ArrayLike,
    kernel: KernelLike,
    noise: ArrayLike,
    *,
    tol: float = 1e-4,
    max_iterations: int = 1000,
    progress: bool = False,
) -> Tensor:
    """``(kernel(x) + noise·I)⁻¹ y`` by preconditioned conjugate gradients, without the matrix.

    ``x`` is (..., n, d). ``y`` of shape (n,) gives (..., n), and (..., n, c) gives (..., n, c). ``noise`` is a
    variance: a scalar, (..., 1) or (..., n). Each column is solved to a residual of ``tol`` times its norm; if rounding
    or ``max_iterations`` ends that sooner, there is a warning. A matrix that proves not to be positive definite raises
    ``torch.linalg.LinAlgError``. Backward is one more solve. ``progress`` shows a bar on long calls.

    >>> pk.kernel_solve(torch.zeros(2, 1), torch.tensor([1.0, 1.0]), pk.RBF(), 1.0)
    tensor([0.3333, 0.3333])
    """
    ready, limits = (
        prepared(kernel),
        Limits(as_number("tol", tol), as_integer("max_iterations", max_iterations), bool(progress)),
    )
    if not 0 < limits.tol < 1:
        raise ValueError(f"tol is {tol}; it must be above 0 and below 1")
    if limits.max_iterations < 1:
        raise ValueError(f"max_iterations is {max_iterations}; it must be at least 1")
    x, _, dtype = as_points(x, None, ("x", ""), device_of(y, noise))
    y, n, computed = as_tensor("y", y, x.device), x.shape[-2], torch.promote_types(dtype, torch.float32)
    if y.ndim == 0 or y.shape[-2 if y.ndim > 1 else 0] != n:
        raise ValueError(f"y has shape {tuple(y.shape)}; it must be ({n},) or (..., {n}, c), with a row for each of x")
    check_storage(x, y)
    columns, variances = (y if y.ndim > 1 else y.unsqueeze(-1)).to(computed), as_noise(noise, x).unsqueeze(-1)
    passes = [
        part.operation(ALL, DENSE, computed) for part in ready.passes(x, None, {"y": columns, "noise": variances})
    ]
    if not batch_of([columns, *[tensor for part in passes for tensor in part.tensors().values()]]):
        warn_of_rows("noise", variances.shape[:-2], n)
    system = System(passes, variances.to(computed).expand(*variances.shape[:-2], n, 1), _backends.forced())
    solution = solve(system, columns, limits).to(dtype)
    return solution if y.ndim > 1 else solution.squeeze(-1)
