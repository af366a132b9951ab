"""In-place linear algebra on packed data, a panel of columns at a time.

Factorising and inverting are both a series of low-rank updates, so nearly all their work lands in `add_outer`.
Torch's factorisations and solves would copy a view, or overwrite its other triangle, so they get single panels.
All operands have no batch dimension, or the same single one.
"""

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from pairkit import _backends
from pairkit._backends import cpu
from pairkit._pairs.measures import Dot
from pairkit._pairs.operation import Operation, Points
from pairkit._pairs.pairsets import ALL
from pairkit._pairs.reductions import PackedUpdate
from pairkit.packed import _layout


def add_product(total: Tensor, left: Tensor, right: Tensor, sign: float = 1) -> None:
    (total.addmm_ if total.ndim == 2 else total.baddbmm_)(left, right, alpha=sign)


def add_outer(
    n: int, data: Tensor, left: Tensor, right: Tensor, sign: float = 1, row: int = 0, column: int = 0
) -> None:
    """Adds sign * left rightᵀ to the lower triangle, in a block of whole panels that starts at (row, column)."""
    if not (left.numel() and right.numel()):
        return
    if _backends.choose(data) == "cpu":
        # Torch has no product that fills one triangle, and its BLAS runs at half speed on AMD cores.
        update, second = PackedUpdate(n, column, row, sign), None if left is right else Points(left)
        cpu.forward(Operation(Points(right), second, ALL, Dot(), None, update, data.dtype), data.unsqueeze(-2))
        return
    for panel in _layout.panels(data, n):
        if column <= panel.begin < column + right.shape[-2]:
            columns = right[..., panel.begin - column : panel.end - column, :].mT
            if row <= panel.begin:
                panel.top.add_((left[..., panel.begin - row : panel.end - row, :] @ columns).tril_(), alpha=sign)
            below = max(panel.end, row)
            add_product(panel.rows(below, row + left.shape[-2]), left[..., below - row :, :], columns, sign)


def dense_factor(square: Tensor) -> Tensor:
    """The first minor that is not positive definite leaves NaN on the diagonal."""
    factor, failed = torch.linalg.cholesky_ex(square)
    orders = torch.arange(1, square.shape[-1] + 1, device=square.device)
    factor.diagonal(0, -2, -1).masked_fill_(orders == failed.unsqueeze(-1), torch.nan)
    return factor


def _scratch(n: int, data: Tensor) -> Tensor:
    """Room for any panel, row by row. Allocating a different size at each step would fragment the heap."""
    return data.new_empty(*data.shape[:-1], n, min(_layout.PANEL, (n + 1) // 2))


def factorise(n: int, data: Tensor) -> None:
    """A = L, where L Lᵀ = A."""
    scratch = _scratch(n, data)
    for begin, end, top, rest in _layout.panels(data, n):
        factor = dense_factor(top)
        _layout.write_lower(top, factor)
        if end < n:
            below = scratch[..., end:, : end - begin]
            solve_triangular(factor, rest.mT, upper=False, out=below.mT)
            rest.copy_(below)
            add_outer(n, data, below, below, -1, end, end)


def solve(n: int, factor: Tensor, b: Tensor) -> None:
    """b = (L Lᵀ)⁻¹ b."""
    parts = [(top, rest, b[..., begin:end, :], b[..., end:, :]) for begin, end, top, rest in _layout.panels(factor, n)]
    for top, rest, own, later in parts:
        own.copy_(solve_triangular(top, own, upper=False))
        add_product(later, rest, own, -1)
    for top, rest, own, later in reversed(parts):
        add_product(own, rest.mT, later, -1)
        own.copy_(solve_triangular(top.mT, own, upper=True))


def invert(n: int, factor: Tensor) -> None:
    """L = (L Lᵀ)⁻¹, which is Mᵀ M for M = L⁻¹.

    One sweep does both. Each step finishes a band of M's rows, adds its share of Mᵀ M to the triangle above, and
    eliminates it from the rows below, as forward substitution on the identity would.
    """
    panels, scratch = _layout.panels(factor, n), _scratch(n, factor)
    for index, (begin, end, top, rest) in enumerate(panels):
        band = scratch[..., :end, : end - begin].mT
        band[..., begin:].zero_()
        band.diagonal(begin, -2, -1).fill_(1)
        for earlier in panels[:index]:
            stored = earlier.rows(begin, end)
            band[..., earlier.begin : earlier.end] = stored
            stored.zero_()
        finished = solve_triangular(top, band, upper=False, out=band).mT
        below = scratch[..., end:, : end - begin].copy_(rest)
        top.triu_(1)
        rest.zero_()
        add_outer(n, factor, finished, finished)
        add_outer(n, factor, below, finished, -1, end)
