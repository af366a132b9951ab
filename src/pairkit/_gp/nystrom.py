"""A preconditioner Fᵀ F + D for K + noise·I, where F is a partial Cholesky factor of K with random pivots.

It only has to be positive definite: what it gets wrong costs iterations, and never accuracy.
"""

import math

import numpy as np
import torch
from torch import Tensor

from pairkit._dispatch.floats import float64_device
from pairkit._gp.system import System

_BLOCK, _MOST_ROWS, _MOST_BYTES = 128, 4096, 2**29
# What a pair costs in a product with K, in the floating-point operations that a matrix product does meanwhile.
_PAIR_WORK, _FEATURE_WORK, _COLUMN_WORK = 80, 4, 4
# Roundings by which its sums may be off.
_SLACK = 16


class Preconditioner:
    def __init__(self, system: System, diagonal: Tensor, columns: int) -> None:
        """`diagonal` is K's, (..., n), with the whole batch."""
        noise, self._slack = system.noise.squeeze(-1), _SLACK * torch.finfo(diagonal.dtype).eps
        rounding = (self._slack * diagonal).abs().mean(-1, keepdim=True)
        floor = (noise + rounding).clamp(min=torch.finfo(diagonal.dtype).tiny)
        rows, residual = _partial_factor(system, diagonal, floor, rounding, columns)
        # Where there is little noise, what F leaves of K takes its place.
        self._scales = torch.maximum(floor, residual.mean(-1, keepdim=True) / 4).rsqrt().unsqueeze(-1)
        self._rows = rows.mul_(self._scales.mT)
        gram = torch.zeros(*rows.shape[:-1], rows.shape[-2], dtype=torch.float64, device=float64_device(rows))
        for begin in range(0, rows.shape[-2], 2 * _BLOCK):
            end = begin + 2 * _BLOCK
            gram[..., begin:end, :end] = (rows[..., begin:end, :] @ rows[..., :end, :].mT).to(gram.device)
        gram.diagonal(0, -2, -1).mul_(1 + self._slack).add_(1)
        self._factor, _ = torch.linalg.cholesky_ex(gram)

    def __call__(self, residual: Tensor) -> Tensor:
        """Its inverse times (..., n, c), by Woodbury's identity."""
        rows, factor, scaled = self._rows, self._factor, residual * self._scales
        inner = (rows @ scaled.to(rows.dtype)).to(factor.device).double()
        # Unlike cholesky_solve, these do not copy the factor.
        inner = torch.linalg.solve_triangular(factor, inner, upper=False)
        inner = torch.linalg.solve_triangular(factor.mT, inner, upper=True).to(rows.dtype).to(rows.device)
        return ((1 + self._slack) * scaled - (inner.mT @ rows).mT) * self._scales


def _partial_factor(
    system: System, diagonal: Tensor, noise: Tensor, rounding: Tensor, columns: int
) -> tuple[Tensor, Tensor]:
    """F, (..., rank, n), and what it leaves of the diagonal. It grows while that saves more than it costs."""
    *batch, n = diagonal.shape
    most = min(n, _MOST_ROWS, _MOST_BYTES // diagonal.nbytes)
    rows, residual = diagonal.new_empty(*batch, most, n), diagonal.clamp(min=0)
    pair_work = sum([_PAIR_WORK + _FEATURE_WORK * part.x1.width + _COLUMN_WORK * columns for part in system.passes])
    # Its own generator leaves the caller's random numbers alone, and makes the result repeatable.
    generator, rank = np.random.default_rng(0), 0
    while rank < most:
        count, done = min(_BLOCK, most - rank), rows[..., :rank, :]
        waits = torch.from_numpy(generator.standard_exponential(n, np.float32)).to(residual.device)
        pivots = (residual / noise / waits).topk(count, sorted=False).indices
        block = system.kernel_rows(pivots)
        block -= _at(done, pivots).mT @ done
        new = rows[..., rank : rank + count, :].copy_(_whitening(_at(block, pivots), rounding) @ block)
        explained = torch.square(new, out=block).sum(-2)
        residual, rank = (residual - explained).clamp_(min=0), rank + count
        # A block's share of the eigenvalues says how many iterations are left. Those fall about as 1 / rank.
        gain = min((explained / noise).sum(-1).max().item() / count, (residual / noise).sum(-1).max().item())
        if not 4 * math.sqrt(gain) * n * pair_work > 8 * rank**2:
            break
    return rows[..., :rank, :], residual


def _at(rows: Tensor, columns: Tensor) -> Tensor:
    return rows.gather(-1, columns.unsqueeze(-2).expand(*rows.shape[:-1], -1))


def _whitening(square: Tensor, rounding: Tensor) -> Tensor:
    """W with W square Wᵀ = I, but for the directions that rounding hides. Equal pivots make it singular."""
    wide = float64_device(square)
    values, vectors = torch.linalg.eigh(square.to(wide).double().nan_to_num_(0.0, 0.0, 0.0))
    scales = torch.where(values > _SLACK * rounding.to(wide), values.rsqrt(), 0)
    return (vectors * scales.unsqueeze(-2)).mT.to(square.dtype).to(square.device)
