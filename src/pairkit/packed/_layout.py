"""Where the lower triangle lies in LAPACK's rectangular full packed layout, with TRANSR = 'N' and UPLO = 'L'.

The first ceil(n / 2) columns are stored column by column. The triangle that remains fills the gap above
them, row by row. Both are strided views of the data, and what lies above a view's diagonal is the other's.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from pairkit._dispatch.sizes import for_device

# Columns handled at a time. Narrower panels make more passes over the matrix, and wider ones larger temporaries.
PANEL = 192
# Off the CPU they are wider: there are at most so many, and fewer if they would hold less than so many numbers.
_MOST_PANELS, _LEAST_NUMBERS = 16, 2**22
# A GPU's matrix products work in tiles, and a part of one costs as much as the whole.
_TILE = 64


class Panel(NamedTuple):
    """Views of some columns, from the diagonal down. Only the lower triangle of `top` belongs to them."""

    begin: int
    end: int
    top: Tensor
    rest: Tensor

    def rows(self, begin: int, end: int) -> Tensor:
        """Some of `rest`, by their numbers in the matrix."""
        return self.rest[..., begin - self.end : end - self.end, :]

    def write(self, values: Tensor) -> None:
        """`values` has the rows from `begin` on."""
        width = self.end - self.begin
        write_lower(self.top, values[..., :width, :])
        self.rest.copy_(values[..., width:, :])


def length(n: int) -> int:
    return n * (n + 1) // 2


def _views(data: Tensor, n: int) -> tuple[Tensor, Tensor]:
    odd = n % 2
    array = data.reshape(*data.shape[:-1], (n + 1) // 2, n + 1 - odd)
    return array.narrow(-1, 1 - odd, n).mT, array.narrow(-2, odd, n // 2).narrow(-1, 0, n // 2)


def panel_width(like: Tensor, n: int) -> int:
    """For the matrices of a tensor whose dimensions but the last are their batch."""
    rows = max(math.prod(like.shape[:-1]) * n, 1)
    wide = max(math.ceil(n / (_MOST_PANELS * _TILE)), _LEAST_NUMBERS // (rows * _TILE)) * _TILE
    return for_device(like, PANEL, max(PANEL, wide))


def panels(data: Tensor, n: int) -> list[Panel]:
    found, width = [], panel_width(data, n)
    for offset, view in zip((0, (n + 1) // 2), _views(data, n), strict=True):
        for begin in range(0, view.shape[-1], width):
            end = min(begin + width, view.shape[-1])
            found.append(
                Panel(offset + begin, offset + end, view[..., begin:end, begin:end], view[..., end:, begin:end])
            )
    return found


def rectangle(data: Tensor, n: int, begin: int, end: int) -> list[tuple[slice, Tensor]]:
    """Some rows, in the columns before the first one's diagonal: at most two views, each with its columns."""
    found = []
    for offset, view in zip((0, (n + 1) // 2), _views(data, n), strict=True):
        if (width := min(begin - offset, view.shape[-1])) > 0:
            found.append((slice(offset, offset + width), view[..., begin - offset : end - offset, :width]))
    return found


def diagonal_places(n: int, device: torch.device) -> Tensor:
    odd, half = n % 2, (n + 1) // 2
    step = n + 2 - odd
    i = torch.arange(n, device=device)
    return torch.where(i < half, i * step + (1 - odd), (i - half) * step + odd * n)


def diagonal(data: Tensor, n: int) -> Tensor:
    return data.index_select(-1, diagonal_places(n, data.device))


def scale_diagonal(data: Tensor, n: int, factor: float) -> Tensor:
    """In place."""
    places = diagonal_places(n, data.device)
    data[..., places] = data[..., places] * factor
    return data


def lower_mask(square: Tensor) -> Tensor:
    return torch.ones(square.shape[-2:], dtype=torch.bool, device=square.device).tril_()


def write_lower(square: Tensor, values: Tensor) -> None:
    torch.where(lower_mask(square), values, square, out=square)


def mirrored(square: Tensor) -> Tensor:
    """The symmetric matrix with this lower triangle."""
    return torch.where(lower_mask(square), square, square.mT)


def unpacked(data: Tensor, n: int) -> Tensor:
    """The dense lower triangle, as differentiable tensor code."""
    leading, trailing = _views(data, n)
    return torch.cat([leading.tril(), pad(trailing.tril(), (0, 0, (n + 1) // 2, 0))], -1)


def packed(square: Tensor, n: int) -> Tensor:
    """The inverse of `unpacked`."""
    odd, half = n % 2, (n + 1) // 2
    leading = pad(square.narrow(-1, 0, half).tril().mT, (1 - odd, 0))
    trailing = pad(square.narrow(-1, half, n // 2).narrow(-2, half, n // 2).tril(), (0, half + 1 - odd, odd, 0))
    return (leading + trailing).reshape(*square.shape[:-2], length(n))
