"""The steps of linear algebra on packed data that are the same on every back end, a panel of columns at a time.

Torch's factorisations and solves would copy a view, or overwrite its other triangle, so they get single panels.
All operands have no batch dimension, or the same single one.
"""

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from pairkit.packed import _layout


def add_product(total: Tensor, left: Tensor, right: Tensor, sign: float = 1) -> None:
    (total.addmm_ if total.ndim == 2 else total.baddbmm_)(left, right, alpha=sign)


def dense_factor(square: Tensor) -> Tensor:
    """The first minor that is not positive definite leaves NaN on the diagonal."""
    factor, failed = torch.linalg.cholesky_ex(square)
    orders = torch.arange(1, square.shape[-1] + 1, device=square.device)
    factor.diagonal(0, -2, -1).masked_fill_(orders == failed.unsqueeze(-1), torch.nan)
    return factor


def new_scratch(n: int, data: Tensor) -> Tensor:
    """Room for any panel, row by row. Allocating a different size at each step would fragment the heap."""
    return data.new_empty(*data.shape[:-1], n, min(_layout.panel_width(data, n), (n + 1) // 2))


def solve_lower(n: int, factor: Tensor, b: Tensor) -> None:
    """b = L⁻¹ b."""
    for begin, end, top, rest in _layout.panels(factor, n):
        own = b[..., begin:end, :]
        own.copy_(solve_triangular(top, own, upper=False))
        add_product(b[..., end:, :], rest, own, -1)


def solve_upper(n: int, factor: Tensor, b: Tensor) -> None:
    """b = L⁻ᵀ b."""
    for begin, end, top, rest in reversed(_layout.panels(factor, n)):
        own = b[..., begin:end, :]
        add_product(own, rest.mT, b[..., end:, :], -1)
        own.copy_(solve_triangular(top.mT, own, upper=True))
