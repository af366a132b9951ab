"""Factorises and inverts in place as a series of low-rank updates, each one walk of the native kernels.

Torch has no product that fills one triangle, and its BLAS runs at half speed on AMD cores.
"""

from torch import Tensor
from torch.linalg import solve_triangular

from pairkit._backends import cpu
from pairkit._pairs.measures import Dot
from pairkit._pairs.operation import Operation, Points
from pairkit._pairs.pairsets import ALL
from pairkit._pairs.reductions import PackedUpdate
from pairkit.packed import _layout
from pairkit.packed._blocked import dense_factor, new_scratch


def add_outer(
    n: int, data: Tensor, left: Tensor, right: Tensor, sign: float = 1, row: int = 0, column: int = 0
) -> None:
    """Adds sign * left rightᵀ to the lower triangle, in a block that starts at (row, column)."""
    if left.numel() and right.numel():
        update, second = PackedUpdate(n, column, row, sign), None if left is right else Points(left)
        cpu.forward(Operation(Points(right), second, ALL, Dot(), None, update, data.dtype), data.unsqueeze(-2))


def factorise(n: int, data: Tensor) -> None:
    """A = L, where L Lᵀ = A."""
    scratch = new_scratch(n, data)
    for begin, end, top, rest in _layout.panels(data, n):
        factor = dense_factor(top)
        _layout.write_lower(top, factor)
        if end < n:
            below = scratch[..., end:, : end - begin]
            solve_triangular(factor, rest.mT, upper=False, out=below.mT)
            rest.copy_(below)
            add_outer(n, data, below, below, -1, end, end)


def invert(n: int, factor: Tensor) -> None:
    """L = (L Lᵀ)⁻¹, which is Mᵀ M for M = L⁻¹.

    One sweep does both. Each step finishes a band of M's rows, adds its share of Mᵀ M to the triangle above, and
    eliminates it from the rows below, as forward substitution on the identity would.
    """
    panels, scratch = _layout.panels(factor, n), new_scratch(n, factor)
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
