"""How sets of different sizes lie in a user's tensors, and their packed form: one set's rows after another's."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pairkit._dispatch import modes
from pairkit._inputs.arguments import ArrayLike, as_tensor
from pairkit._pairs.shapes import broadcast
from pairkit._pairs.sums import sums_by_owner

# A vector of ids that was passed as `batch` would otherwise ask for a set for each possible id.
_MOST_SETS = 2**31


@dataclass(eq=False, slots=True)
class Layout:
    shape: tuple[int, ...]  # of the sets
    room: int | None  # the rows of each padded set, or None if the rows are flat
    count: int  # of the packed rows
    longest: int  # no set is longer
    offsets: Tensor  # (sets + 1,): where each set starts among the packed rows
    # Where each packed row lies among the padded ones, unless that is at its own number.
    places: Tensor | None = None
    # A graph cannot count the rows, so there the padding is packed too, as zeros after the last set.
    is_real: Tensor | None = None

    @property
    def sets(self) -> int:
        return math.prod(self.shape)

    @property
    def row_shape(self) -> tuple[int, ...]:
        """Of a tensor with one number for each row, as the user has it."""
        return (self.count,) if self.room is None else (*self.shape, self.room)

    def lengths(self) -> Tensor:
        return self.offsets.diff()

    def owners(self) -> Tensor:
        """Each packed row's set, or the number of sets for padding."""
        sizes = self.offsets.diff(append=self.offsets.new_full((1,), self.count))
        return torch.repeat_interleave(sizes, output_size=self.count)

    def pack(self, name: str, values: Tensor, columns: bool = False) -> Tensor:
        """(count, c) from a number for each row, or with `columns` from c of them. They may be shared by the sets."""
        matrix, wanted = values if columns else values.unsqueeze(-1), self.row_shape
        given = tuple(matrix.shape[:-1])
        if given[-1:] != wanted[-1:] or broadcast([given, wanted]) != wanted:
            accepted = ", ".join([*map(str, wanted), *["c"] * columns]) + "," * (len(wanted) + columns == 1)
            raise ValueError(f"{name} has shape {tuple(values.shape)}; for these sets it must be ({accepted})")
        flat = matrix.expand(*wanted, -1).flatten(0, -2)
        packed = flat if self.places is None else flat.index_select(0, self.places)
        return packed if self.is_real is None else torch.where(self.is_real, packed, packed.new_zeros(()))

    def unpack(self, packed: Tensor, padding: float) -> Tensor:
        """From (count, c) to the user's layout."""
        if self.is_real is not None:
            packed = packed.masked_fill(~self.is_real, padding)
        if self.places is not None:
            padded = packed.new_full((math.prod(self.row_shape), packed.shape[-1]), padding)
            packed = padded.index_put_((self.places,), packed)
        return packed.reshape(*self.row_shape, packed.shape[-1])

    def sums(self, packed: Tensor) -> Tensor:
        """Each set's sum of a (count,) tensor, as (sets,) in the widest float."""
        return sums_by_owner(packed.unsqueeze(-1), self.owners(), self.sets).squeeze(-1)

    def spread(self, by_set: Tensor) -> Tensor:
        """From (sets, ...) to each packed row's own entry, which is 0 for padding."""
        return torch.cat([by_set, by_set.new_zeros(1, *by_set.shape[1:])])[self.owners()]


def even_layout(shape: tuple[int, ...], room: int, device: torch.device) -> Layout:
    sets = math.prod(shape)
    return Layout(shape, room, sets * room, room, torch.arange(sets + 1, device=device) * room)


def padded_layout(points: Tensor, given: ArrayLike) -> Layout:
    lengths, shape, room = _as_counts("lengths", given, points), tuple(points.shape[:-2]), points.shape[-2]
    if lengths.shape != shape:
        raise ValueError(
            f"lengths has shape {tuple(lengths.shape)}; for points of shape {tuple(points.shape)} it must be {shape}"
        )
    lengths = lengths.flatten()
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    is_real = (torch.arange(room, device=points.device) < lengths[:, None]).flatten()
    if modes.is_observed() or lengths.is_meta:
        torch._assert_async(((lengths >= 0) & (lengths <= room)).all(), "lengths must lie between 0 and the rows")
        places = (~is_real).to(torch.uint8).argsort(stable=True)
        return Layout(shape, room, is_real.shape[0], room, offsets, places, is_real[places, None])
    least, most = (int(bound) for bound in lengths.aminmax()) if lengths.numel() else (0, 0)
    if least < 0 or most > room:
        raise ValueError(
            f"lengths has the value {least if least < 0 else most}; each must be between 0 and the number of rows, "
            f"which is {room}"
        )
    return Layout(shape, room, int(offsets[-1]), most, offsets, None if least == room else is_real.nonzero()[:, 0])


def flat_layout(points: Tensor, given: ArrayLike) -> Layout:
    batch, count = _as_counts("batch", given, points), points.shape[0]
    if points.ndim != 2:
        raise ValueError(f"points has shape {tuple(points.shape)}; with batch it must be (N, d), and not padded")
    if batch.shape != (count,):
        raise ValueError(f"batch has shape {tuple(batch.shape)}; it must be ({count},), one set's number for each row")
    if count == 0:
        return Layout((0,), None, 0, 0, batch.new_zeros(1))
    if (falls := batch[1:] < batch[:-1]).any():
        row = int(falls.nonzero()[0]) + 1
        raise ValueError(
            f"batch is not sorted: it falls from {int(batch[row - 1])} to {int(batch[row])} at row {row}; order the "
            "points by batch.argsort(stable=True)"
        )
    first, last = int(batch[0]), int(batch[-1])
    if first < 0 or last >= _MOST_SETS:
        raise ValueError(f"batch has the value {first if first < 0 else last}; sets are numbered from 0 to 2**31 - 1")
    offsets = torch.searchsorted(batch.contiguous(), torch.arange(last + 2, device=batch.device))
    return Layout((last + 1,), None, count, int(offsets.diff().max()), offsets)


def _as_counts(name: str, given: ArrayLike, points: Tensor) -> Tensor:
    # Lengths often stay on the host, as torch's own packing asks.
    counts = as_tensor(name, given.to(points.device) if isinstance(given, Tensor) else given, points.device)
    if counts.numel() and (counts.is_floating_point() or counts.dtype is torch.bool):
        raise TypeError(f"{name} has dtype {counts.dtype}; it must hold integers")
    return counts.long()
