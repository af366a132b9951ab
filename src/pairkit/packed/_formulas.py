"""The operations on packed data as dense tensor code, for the modes that silently get custom derivatives wrong.

A factor holds the values of L, but its derivatives are those of the matrix A = L Lᵀ, as `_operations.py` explains.
"""

import torch
from torch import Tensor

from pairkit.condensed import squareform
from pairkit.packed import _layout


def symmetric(n: int, data: Tensor) -> Tensor:
    return _layout.mirrored(_layout.unpacked(data, n))


def from_condensed(n: int, condensed: Tensor, diagonal: Tensor) -> Tensor:
    # With n = 0, the diagonal's 0 × 0 wins over the 1 × 1 of squareform.
    return _layout.packed(squareform(condensed) + diagonal.diag_embed(), n)


def cholesky(n: int, data: Tensor) -> Tensor:
    constant = data.detach()
    return _layout.packed(torch.linalg.cholesky(symmetric(n, constant)), n) + (data - constant)


def lower(n: int, factor: Tensor) -> Tensor:
    """chol(A + E) = L chol(I + L⁻¹ E L⁻ᵀ), where E is zero but carries every derivative."""
    constant = factor.detach()
    root, change = _layout.unpacked(constant, n), symmetric(n, factor - constant)
    for _ in range(2):
        change = torch.linalg.solve_triangular(root, change, upper=False).mT
    return root @ torch.linalg.cholesky(change + torch.eye(n, dtype=factor.dtype, device=factor.device))


def solve(n: int, factor: Tensor, b: Tensor) -> Tensor:
    root = lower(n, factor)
    return torch.linalg.solve_triangular(root.mT, torch.linalg.solve_triangular(root, b, upper=False), upper=True)


def solve_lower(n: int, factor: Tensor, b: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(lower(n, factor), b, upper=False)


def solve_upper(n: int, factor: Tensor, b: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(lower(n, factor).mT, b, upper=True)


def inverse(n: int, factor: Tensor) -> Tensor:
    return _layout.packed(solve(n, factor, torch.eye(n, dtype=factor.dtype, device=factor.device)), n)


def sandwich(n: int, outer: Tensor, inner: Tensor) -> Tensor:
    dense = symmetric(n, outer)
    return _layout.packed(dense @ symmetric(n, inner) @ dense, n)


def quadratic(n: int, factor: Tensor, b: Tensor) -> Tensor:
    return solve_lower(n, factor, b).square().sum(-2, keepdim=True)


def logdet(n: int, factor: Tensor) -> Tensor:
    return 2 * lower(n, factor).diagonal(0, -2, -1).log().sum(-1)
