"""A root of a covariance matrix, which rounding may have left singular or slightly indefinite."""

import torch
from torch import Tensor

from pairkit._dispatch import modes
from pairkit.packed._routines import CURES

# Eigenvalues below this many roundings of the largest, for each row, are noise.
_ROUNDINGS = 8


def root_of(covariance: Tensor, prior: Tensor, dtype: torch.dtype) -> Tensor:
    """R with R Rᵀ = covariance, which was computed in `dtype` from these prior variances, (..., m)."""
    limits, prior = torch.finfo(dtype), prior.detach()
    if not modes.is_observed():
        factor, failed = torch.linalg.cholesky_ex(covariance)
        # Backward divides by the pivots. With one of mere rounding, the terms that should cancel swamp the rest.
        is_noise = factor.detach().diagonal(0, -2, -1).square() < limits.eps * prior
        if not _anywhere((failed != 0) | is_noise.any(-1)):
            return factor
    # An entry's rounding error goes with its prior deviations. Unscaled, a large variance would hide the small ones.
    units = torch.where(prior > 0, prior.clamp(min=limits.tiny / limits.eps).sqrt(), 1).unsqueeze(-1)
    return units * _singular_root(covariance / units / units.mT, limits.eps)


def _singular_root(covariance: Tensor, eps: float) -> Tensor:
    """For prior variances of 1, which were rounded to `eps`."""
    values, vectors = torch.linalg.eigh(covariance.detach().nan_to_num(0.0, 0.0, 0.0))
    if not modes.is_observed() and _anywhere(values[..., 0] < -(eps**0.5) * values.shape[-1]):
        raise torch.linalg.LinAlgError(f"the posterior's covariance is not positive semi-definite. {CURES}")  # type: ignore[attr-defined]
    # Eigenvectors have no derivative where eigenvalues meet. So they are a fixed basis, in which the matrix is I.
    rounding = _ROUNDINGS * values.shape[-1] * torch.finfo(values.dtype).eps * values[..., -1:].abs()
    # The entries' own errors have moved eigenvalues about as far up as down.
    kept = values > torch.maximum(rounding, -2 * values[..., :1]).clamp(min=eps)
    basis = vectors * torch.where(kept, values.rsqrt(), 0).unsqueeze(-2)
    projected = covariance @ basis
    factor, _ = torch.linalg.cholesky_ex(basis.mT @ projected + (~kept).to(values.dtype).diag_embed())
    return torch.linalg.solve_triangular(factor.mT, projected, upper=True, left=False)


def _anywhere(mask: Tensor) -> bool:
    """In any sample of any transform."""
    mask = torch.func.debug_unwrap(mask)
    with modes.outside_transforms():
        return not mask.is_meta and bool(mask.any())
