"""How large the boxes around two clouds are, counting the finite coordinates of the rows that have weight."""

import functools
import math
import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pairkit._pairs.arithmetic import widen
from pairkit.clouds._transport import Mass


class Extent(NamedTuple):
    """Diagonals of boxes."""

    whole: float  # around all the sets
    least: float  # around a pair of sets that is more than one point, or else inf


def extent_of(masses: Sequence[Mass]) -> Extent:
    if not (corners := _joint_corners(masses)).numel():
        return Extent(0.0, math.inf)
    by_set = _diagonals(corners)
    is_solved = (by_set > 0) & ~masses[0].is_empty & ~masses[1].is_empty
    of_all = _sides(corners.reshape(-1, corners.shape[-1]).amax(0))
    least, *whole = torch.cat([torch.where(is_solved, by_set, math.inf).amin().view(1), of_all]).tolist()
    return Extent(min(math.hypot(*whole), sys.float_info.max), least)


def diameters_of(masses: Sequence[Mass]) -> Tensor:
    """The diagonal for each set, or each pair of them."""
    return _diagonals(_joint_corners(masses))


def _diagonals(corners: Tensor) -> Tensor:
    sides = _sides(corners)
    # The squares of the sides themselves may be out of range.
    longest = sides.amax(-1, keepdim=True)
    return longest.squeeze(-1) * torch.linalg.vector_norm((sides / longest).nan_to_num(1.0), dim=-1)


def _joint_corners(masses: Sequence[Mass]) -> Tensor:
    return widen(functools.reduce(torch.maximum, map(_corners, masses)))


def _corners(mass: Mass) -> Tensor:
    """(..., 2 d): each set's highest coordinates, and then its lowest, negated. They are -inf if it has none."""
    points, layout = mass.cloud
    both = torch.cat([points, -points], -1).nan_to_num(-math.inf, -math.inf, -math.inf)
    both = torch.where(mass.counts.unsqueeze(-1), both, -math.inf)
    if layout is None:
        return both.amax(-2) if both.shape[-2] else both.sum(-2) - math.inf
    corners = both.new_full((layout.sets + 1, both.shape[-1]), -math.inf)
    corners.scatter_reduce_(0, layout.owners().unsqueeze(-1).expand_as(both), both, "amax")
    return corners[:-1].reshape(*layout.shape, both.shape[-1])


def _sides(corners: Tensor) -> Tensor:
    return torch.add(*corners.chunk(2, -1)).clamp(min=0)
