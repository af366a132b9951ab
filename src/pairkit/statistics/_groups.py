"""From the labels of groups and strata to the segments and members of their contrast."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pairkit import _backends, _native
from pairkit._dispatch import modes
from pairkit._inputs.arguments import ArrayLike
from pairkit._inputs.labels import as_labels
from pairkit._inputs.parameters import extremes
from pairkit._pairs.arithmetic import widen

# Two labels below this fit in one int64.
_MOST_CODES = 2**31


def label_columns(name: str, labels: ArrayLike, points: Tensor) -> tuple[Tensor, ...]:
    """The columns of the labels, as int64 or floats."""
    labels, n = as_labels(name, labels, points.device), points.shape[0]
    if labels.ndim not in (1, 2) or labels.shape[0] != n or (name == "groups" and not labels.numel()):
        raise ValueError(
            f"{name} has shape {tuple(labels.shape)}; it must be ({n},) or ({n}, columns), one label for each row"
        )
    return (labels,) if labels.ndim == 1 else labels.unbind(1)


def combined(columns: Sequence[Tensor]) -> Tensor:
    """One column of labels that are equal where all the columns are."""
    return columns[0] if len(columns) == 1 else _key([_codes(column) for column in columns])


def arranged(groups: Tensor, strata: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Sorts the rows by stratum, then group. Returns that order, the sorted members, and the strata's bounds."""
    if groups.is_cpu and _backends.admits_entry() and modes.is_eager(groups, *strata):
        labels = [_codes(column)[0] if column.is_floating_point() else column for column in (*strata, groups)]
        return _native.module.group(labels, modes.allocate_on_cpu)
    columns = [_codes(column) for column in (*strata, groups)]
    key, order = _key(columns).sort(stable=True)
    cells, cell_of_row, cell_sizes = key.unique_consecutive(return_inverse=True, return_counts=True)
    cell_strata = cells // columns[-1][1]
    _, stratum_of_cell, cell_counts = cell_strata.unique_consecutive(return_inverse=True, return_counts=True)
    # A group meets each of the others in its stratum once.
    others = cell_counts.index_select(0, stratum_of_cell) - 1
    numbers = torch.arange(len(cells), device=cells.device)
    by_cell = torch.stack([widen(cell_sizes).reciprocal(), others, numbers], -1)
    members = by_cell.index_select(0, cell_of_row)
    sizes = torch.zeros_like(cell_counts).scatter_add_(0, stratum_of_cell, cell_sizes)
    if not others.all():
        # A stratum with one group adds 0, even if it holds NaN.
        kept = members[:, 1] > 0
        order, members, sizes = order[kept], members[kept], sizes[cell_counts > 1]
    return order, members, torch.nn.functional.pad(sizes.cumsum(0), (1, 0)).unsqueeze(-1)


def _key(columns: Sequence[tuple[Tensor, int]]) -> Tensor:
    """An integer for each row, whose digits are its codes."""
    key, count = columns[0]
    for codes, size in columns[1:]:
        if count > _MOST_CODES:
            key, count = _codes(key)
        key, count = codes.add(key, alpha=size), count * size
    return key


def _codes(labels: Tensor) -> tuple[Tensor, int]:
    """Small integers from 0 that are equal where the labels are, and a bound on them."""
    if not labels.is_floating_point():
        least, most = extremes(labels)
        if least >= 0 and most < _MOST_CODES:
            return labels, int(most) + 1
    distinct, codes = labels.unique(return_inverse=True)
    return codes, len(distinct)
