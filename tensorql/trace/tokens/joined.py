"""The tokens of one step are read from wherever the passes of a run have them."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tensorql.core.boxes import Box, Shape, box_shape
from tensorql.core.dtypes import Array, DType
from tensorql.core.records import dataclass
from tensorql.core.tensor import Tensor, Undecodable
from tensorql.views.operations.reshape import reshaped
from tensorql.views.operations.slice import sliced_along


class Stretch(NamedTuple):
    """A stretch is some tokens that are neighbours in one row of one pass."""

    start: int
    """`start` is its place among all the tokens that are joined."""
    length: int
    number: int
    row: int
    column: int


def stretches_of(places: Array, width: int) -> list[Stretch]:
    """No stretch crosses from one row of this width into the next."""
    is_first = np.arange(len(places)) % width == 0
    is_first[1:] |= (np.diff(places, axis=0) != (0, 0, 1)).any(axis=1)
    starts = np.flatnonzero(is_first)
    lengths = np.diff(starts, append=len(places))
    return [Stretch(*each) for each in np.column_stack([starts, lengths, places[starts]]).tolist()]


def joined(sources: Mapping[int, Tensor], stretches: Sequence[Stretch], shape: Shape) -> Tensor:
    """The source of each pass, and `shape`, have the axes [rows, before, tokens, after]."""
    first = sources[stretches[0].number]
    if unreadable := next((each for each in sources.values() if isinstance(each, Undecodable)), None):
        return Undecodable(unreadable.dtype, shape, unreadable.problem)
    if any(each.dtype is not first.dtype for each in sources.values()):
        return Undecodable(first.dtype, shape, "its type changes from one forward pass to the next")
    whole = [Stretch(row * shape[2], shape[2], stretches[0].number, row, 0) for row in range(shape[0])]
    if first.shape == shape and list(stretches) == whole:
        return first
    return Joined(first.dtype, shape, sources, stretches)


@dataclass(frozen=True, eq=False)
class Joined(Tensor):
    dtype: DType
    shape: Shape
    sources: Mapping[int, Tensor]
    stretches: Sequence[Stretch]

    def read(self, box: Box) -> Array:
        rows, before, tokens, after = box
        values = np.empty(box_shape(box), self.dtype.storage)
        for row in range(rows.start, rows.stop):
            first = row * self.shape[2] + tokens.start
            for stretch, low, high in self._overlaps(first, first + tokens.stop - tokens.start):
                source = self.sources[stretch.number]
                column = stretch.column + low - stretch.start
                part = slice(stretch.row, stretch.row + 1), before, slice(column, column + high - low), after
                # Decoding gives many small tensors, which are fastest to read whole.
                is_whole = box_shape(part) == source.shape
                read = (
                    source.read_flat(0, source.numel).reshape(source.shape) if is_whole else source.read(part)
                )
                values[row - rows.start, :, low - first : high - first] = read[0]
        return values

    def _overlaps(self, start: int, stop: int) -> Iterator[tuple[Stretch, int, int]]:
        for stretch in self.stretches[bisect_right(self._starts, start) - 1 :]:
            if stretch.start >= stop:
                return
            yield stretch, max(start, stretch.start), min(stop, stretch.start + stretch.length)

    @cached_property
    def _starts(self) -> list[int]:
        return [stretch.start for stretch in self.stretches]


def scatter(tensor: Tensor, shape: Shape, stretches: Sequence[Stretch]) -> Iterator[tuple[Stretch, Tensor]]:
    """Yield the part of a joined tensor that each of these stretches has."""
    viewed = reshaped(tensor, shape)
    for stretch in stretches:
        row, column = divmod(stretch.start, shape[2])
        yield stretch, sliced_along(sliced_along(viewed, 2, slice(column, column + stretch.length)), 0, row)
