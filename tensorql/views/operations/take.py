"""Take positions along one axis, as a list, a tensor, a stride or the rotary row order chooses them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import pairwise
from math import prod

import numpy as np

from tensorql.core.boxes import BLOCK, Box, box_shape
from tensorql.core.dtypes import Array
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.core.tensor import Tensor
from tensorql.views.operations.derived import UnaryView, checked_axis, moving_axis, read_tiled, with_part
from tensorql.views.operations.reshape import reshaped

_CHEAP_GAP = 1 << 13  # Reading through this many elements costs about as much as another call.


class Positions(ABC):
    @property
    def sources(self) -> Sequence[Tensor]:
        """Return the tensors that the positions are read from."""
        return ()

    @abstractmethod
    def between(self, start: int, stop: int) -> Array:
        """Return where the source holds these output positions."""


@dataclass(frozen=True, eq=False)
class Listed(Positions):
    positions: Array

    def between(self, start: int, stop: int) -> Array:
        return self.positions[start:stop]


@dataclass(frozen=True, eq=False)
class Indexed(Positions):
    """The positions are the elements of a tensor in C order, for an axis of `size`."""

    indices: Tensor
    size: int

    @property
    def sources(self) -> Sequence[Tensor]:
        return (self.indices,)

    def between(self, start: int, stop: int) -> Array:
        given = self.indices.read_flat(start, stop)
        for index in (int(given.min()), int(given.max())):
            if not -self.size <= index < self.size:
                raise TensorQLError(f"take: index {index} is outside an axis of size {self.size}")
        return given.astype(np.int64) % self.size


@dataclass(frozen=True)
class Stepped(Positions):
    first: int
    step: int

    def between(self, start: int, stop: int) -> Array:
        return self.first + self.step * np.arange(start, stop)


@dataclass(frozen=True)
class Riffled(Positions):
    """Within each head, a grid of `rows` by `columns` positions is read column by column."""

    rows: int
    columns: int

    def between(self, start: int, stop: int) -> Array:
        head, within = np.divmod(np.arange(start, stop), self.rows * self.columns)
        column, row = np.divmod(within, self.rows)
        return np.asarray((head * self.rows + row) * self.columns + column)


def picked(tensor: Tensor, axis: int, count: int, positions: Positions) -> Tensor:
    shape = (*tensor.shape[:axis], count, *tensor.shape[axis + 1 :])
    return Taken(tensor.dtype, shape, tensor, axis, positions)


def taken(tensor: Tensor, indices: Sequence[int], axis: int) -> Tensor:
    axis = checked_axis(axis, len(tensor.shape))
    size = tensor.shape[axis]
    positions = np.array(indices, np.int64)
    if len(outside := positions[(positions < -size) | (positions >= size)]):
        raise TensorQLError(f"index {outside[0]} is outside axis {axis} of {list(tensor.shape)}")
    return picked(tensor, axis, len(positions), Listed(np.where(positions < 0, positions + size, positions)))


def looked_up(tensor: Tensor, indices: Tensor, axis: int) -> Tensor:
    """As in numpy, the axes of `indices` take the place of `axis`."""
    axis = checked_axis(axis, len(tensor.shape))
    if indices.dtype.kind != "int":
        hint = "if they are whole numbers, cast them: cast(tensor('idx'), 'int64')"
        raise TensorQLError(f"positions must be integers, not {indices.dtype}", hints=[hint])
    flat = picked(tensor, axis, indices.numel, Indexed(indices, tensor.shape[axis]))
    return reshaped(flat, (*tensor.shape[:axis], *indices.shape, *tensor.shape[axis + 1 :]))


def rotary(tensor: Tensor, heads: int, axis: int, interleave: bool) -> Tensor:
    axis = checked_axis(axis, len(tensor.shape))
    size = tensor.shape[axis]
    if heads < 1 or size % (2 * heads):
        raise TensorQLError(f"axis {axis} of {list(tensor.shape)} is not {heads} heads of an even size")
    half = size // (2 * heads)
    return picked(tensor, axis, size, Riffled(2, half) if interleave else Riffled(half, 2))


@dataclass(frozen=True, eq=False)
class Taken(UnaryView):
    axis: int
    positions: Positions

    @property
    def sources(self) -> Sequence[Tensor]:
        return self.source, *self.positions.sources

    def read(self, box: Box) -> Array:
        return read_tiled(self, box, self._read_tile, (moving_axis(self.source),))

    def _read_tile(self, box: Box) -> Array:
        """Nearby positions share a read, and no read is larger than the box or one block."""
        axis = self.axis
        sizes = box_shape(box)
        wanted = self.positions.between(box[axis].start, box[axis].stop)
        across = prod(sizes) // len(wanted)
        if np.ptp(wanted) < max(len(wanted), _CHEAP_GAP // across):
            return self._read_near(box, wanted)
        places = np.argsort(wanted, kind="stable")
        ascending = wanted[places]
        inner = 1 if axis == moving_axis(self.source) else across
        window = (ascending - ascending[0]) // max(len(wanted), BLOCK // across)
        is_far = (np.diff(ascending) - 1) * inner > _CHEAP_GAP
        breaks = np.flatnonzero(is_far | (np.diff(window) > 0)) + 1
        if not len(breaks):
            return self._read_near(box, wanted)
        values = np.empty(sizes, self.dtype.storage)
        for start, stop in pairwise([0, *breaks.tolist(), len(wanted)]):
            near = self._read_near(box, ascending[start:stop])
            np.moveaxis(values, axis, 0)[places[start:stop]] = np.moveaxis(near, axis, 0)
        return values

    def _read_near(self, box: Box, wanted: Array) -> Array:
        low = int(wanted.min())
        span = self.source.read(with_part(box, self.axis, low, int(wanted.max()) + 1))
        return span.take(wanted - low, self.axis)
