"""Preconditioned conjugate gradients, restarted from the true residual until that is small or stops falling."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from pairkit._dispatch.floats import widest
from pairkit._gp.nystrom import Preconditioner
from pairkit._gp.system import System
from pairkit._inputs.arguments import warn
from pairkit._pairs.arithmetic import exact_unit
from pairkit.packed._routines import CURES

# The recurrence's residual drifts from the true one, so it aims this far below the tolerance.
_MARGIN = 0.7


def solve(
    system: System, b: Tensor, result: torch.dtype, tol: float, max_iterations: int, report: Callable[[float], None]
) -> Tensor:
    """`b` is (..., n, c), with the system's batch. The solution is checked as it will be in the type `result`.

    `report` takes the share that is done.
    """
    dtype, wide = b.dtype, widest(b)
    diagonal = system.kernel_diagonal().expand(b.shape[:-1])
    if not (diagonal + system.noise.squeeze(-1)).log().isfinite().all():
        raise _not_positive_definite()
    # A power of two keeps the squares in range, and a column that is not finite waits outside as zeros.
    unit = torch.where(b.isfinite().all(-2, keepdim=True), exact_unit(b.mT.to(wide)).mT, math.nan)
    target = (b / unit).nan_to_num_(0.0)
    iteration = _Iteration(system, Preconditioner(system, diagonal, b.shape[-1]), target, tol, report)
    exact, solution, residual = system.widened(wide), torch.zeros_like(target), target
    error = iteration.relative(residual)
    is_open = error > tol
    while is_open.any() and iteration.count < max_iterations:
        is_first = iteration.count == 0
        goal = torch.where(is_open, (error * torch.finfo(dtype).eps).clamp(min=_MARGIN * tol), math.inf)
        tried = (solution + iteration.correction(residual, goal, max_iterations)).to(dtype).to(wide)
        left = target - exact.times(tried)
        new_error = iteration.relative(left)
        is_taken = is_open & ((new_error < error) | is_first)
        is_open = is_open & (new_error > tol) & (new_error < _MARGIN * error)
        solution, residual = torch.where(is_taken, tried, solution), torch.where(is_taken, left, residual)
        error = torch.where(is_taken, new_error, error)
    is_cut_short = iteration.count >= max_iterations and bool((error > tol).any())
    # A half type loses digits here, and any type may overflow or underflow.
    returned = torch.where(unit.isnan(), 0, (solution * unit).to(result).to(wide) / unit)
    if not torch.equal(returned, solution):
        error = iteration.relative(target - exact.times(returned)).nan_to_num_(math.inf, math.inf)
    if not (worst := error.max().item()) <= tol:
        cure = "raise max_iterations" if is_cut_short else "raise tol" if result is torch.float64 else "use float64"
        warn(
            f"kernel_solve reached a relative residual of {worst:.2g}, not tol = {tol:.2g}, in {iteration.count} "
            f"iterations{'' if is_cut_short else ', and rounding lets it get no further'}; {cure}, or add more noise"
        )
    return (solution * unit).to(dtype)


class _Iteration:
    def __init__(
        self, system: System, preconditioner: Preconditioner, b: Tensor, tol: float, report: Callable[[float], None]
    ) -> None:
        self._system, self._preconditioner, self._tol, self._report = system, preconditioner, tol, report
        self._size = _dots(b, b).sqrt().clamp(min=1)
        self.count = 0

    def relative(self, residual: Tensor) -> Tensor:
        return _dots(residual, residual).sqrt() / self._size

    def correction(self, residual: Tensor, goal: Tensor, max_iterations: int) -> Tensor:
        """Solves for this residual until each column's relative one is at its goal."""
        total, direction, previous = torch.zeros_like(residual), torch.zeros_like(residual), residual
        energy, is_active = torch.ones_like(goal), goal < math.inf
        while is_active.any() and self.count < max_iterations:
            eased = self._preconditioner(residual)
            # Polak and Ribière's factor bears a preconditioner that rounds.
            turn, energy = _dots(eased, residual - previous) / energy, _dots(eased, residual)
            direction = torch.where(is_active, eased + turn * direction, 0)
            direction = direction.to(self._system.noise.dtype).to(residual.dtype)
            pushed = self._system.times(direction)
            curvature = _dots(direction, pushed)
            if not ((curvature > 0) | ~is_active).all():
                raise _not_positive_definite()
            step = torch.where(is_active, _dots(direction, residual) / curvature, 0)
            total, previous, residual = total + step * direction, residual, residual - step * pushed
            error = self.relative(residual)
            is_active, self.count = is_active & (error > goal), self.count + 1
            converged = math.log(max(error.max().item(), self._tol)) / math.log(self._tol)
            self._report(max(converged, self.count / max_iterations))
        return total


def _dots(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(-2, keepdim=True)


def _not_positive_definite() -> Exception:
    return torch.linalg.LinAlgError(f"the matrix kernel(x) + noise·I is not positive definite. {CURES}")  # type: ignore[attr-defined]
