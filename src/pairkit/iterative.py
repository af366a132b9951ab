"""Solves with a kernel matrix that is never built."""

import torch
from torch import Tensor

from pairkit import _backends
from pairkit._dispatch.floats import widest
from pairkit._engine.several import tensors_in
from pairkit._gp.implicit import Limits, solve
from pairkit._gp.system import System
from pairkit._inputs.arguments import ArrayLike, as_integer, as_number, as_tensor, device_of
from pairkit._inputs.extents import check_storage
from pairkit._inputs.points import as_points
from pairkit._kernels.prepared import PreparedKernel
from pairkit._pairs.operation import Operation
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
    """Solves a linear system with a kernel matrix by preconditioned conjugate gradients, without building the matrix.

    All the columns of `y` are solved at once. All the tensors and the kernel's parameters can have gradients, of any
    order. Backward does not go through the iterations: it is one more solve, to the same `tol`.

    Formula:
        ```text
        A   = kernel(x) + noise·I
        out ≈ A⁻¹ y,  with ‖A out − y‖ ≤ tol · ‖y‖ for each column
        ```

    Args:
        x: Points, `(..., n, d)`. They set the result's dtype.
        y: The right-hand side: one vector `(n,)`, or columns `(..., n, c)`.
        kernel: The kernel whose matrix is solved with.
        noise: The variance on the diagonal: a scalar, `(..., 1)`, or `(..., n)` for one variance a row.
        tol: The relative residual to reach, above 0 and below 1.
        max_iterations: The most iterations to take. Each costs one [`kernel_matmul`][pairkit.kernel_matmul].
        progress: Whether to show a progress bar on long calls. It needs `tqdm`.

    Returns:
        The solution: `(..., n)` for a vector `y`, and otherwise `(..., n, c)`.

    Raises:
        torch.linalg.LinAlgError: If A proves not to be positive definite, or `x` holds NaN or inf.
        ValueError: If the shapes do not fit together, `noise` is negative or not finite, `tol` is out of range, or
            `max_iterations` is below 1.
        TypeError: If `kernel` is not a pairkit kernel, or `max_iterations` is not an integer.

    Warns:
        UserWarning: If rounding or `max_iterations` stops the solve before `tol`. The warning gives the residual that
            was reached, and that solution is returned. Also if `noise` is `(n, 1)` or `(n, n)`, as in
            [`gp_log_likelihood`][pairkit.gp_log_likelihood].

    Notes:
        - A column of `y` that holds NaN or inf gives a column of NaN.
        - An indefinite A raises only if an iteration meets a direction of negative curvature. If none does, the
          solution still meets `tol`.
        - The preconditioner's random pivots are the same at each call, and torch's generator is not used.

    Examples:
        >>> pk.kernel_solve(torch.zeros(2, 1), torch.tensor([1.0, 1.0]), pk.RBF(), 1.0)
        tensor([0.3333, 0.3333])
    """
    ready, tol, max_iterations = prepared(kernel), as_number("tol", tol), as_integer("max_iterations", max_iterations)
    if not 0 < tol < 1:
        raise ValueError(f"tol is {tol}; it must be above 0 and below 1")
    if max_iterations < 1:
        raise ValueError(f"max_iterations is {max_iterations}; it must be at least 1")
    x, _, dtype = as_points(x, None, ("x", ""), device_of(y, noise))
    y, n, computed = as_tensor("y", y, x.device), x.shape[-2], torch.promote_types(dtype, torch.float32)
    if y.ndim == 0 or y.shape[-2 if y.ndim > 1 else 0] != n:
        raise ValueError(f"y has shape {tuple(y.shape)}; it must be ({n},) or (..., {n}, c), with a row for each of x")
    check_storage(x, y)
    columns, variances = (y if y.ndim > 1 else y.unsqueeze(-1)).to(computed), as_noise(noise, x).unsqueeze(-1)
    others: dict[str, Tensor | None] = {"y": columns, "noise": variances}
    passes = [part.operation(ALL, DENSE, computed) for part in ready.passes(x, None, others)]
    if not batch_of([columns, *tensors_in(passes)]):
        warn_of_rows("noise", variances.shape[:-2], n)
    variances = variances.to(computed).expand(*variances.shape[:-2], n, 1)
    system = System(passes, variances, _backends.forced(), _exact_passes(ready, x, computed))
    solution = solve(system, columns, Limits(tol, max_iterations, bool(progress), dtype)).to(dtype)
    return solution if y.ndim > 1 else solution.squeeze(-1)


def _exact_passes(kernel: PreparedKernel, x: Tensor, dtype: torch.dtype) -> list[Operation]:
    """Points that are lifted to circles are rounded there, which widening them afterwards would not undo."""
    if x.dtype is widest(x) or all([summand.period is None for summand in kernel.leaves]):  # noqa: C419
        return []
    return [part.operation(ALL, DENSE, dtype).detached() for part in kernel.passes(x.to(widest(x)), None, {})]
