"""A reshaped tensor has the same values in the same C order, under another shape."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise, starmap
from math import prod

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tensorql.core.boxes import Box, Shape, box_shape, c_strides, flat_range, unravel
from tensorql.core.dtypes import Array
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.core.tensor import ByteTensor, Tensor, Undecodable
from tensorql.views.operations.derived import UnaryView, as_fast_axis, checked_axis, moving_axis, with_part

_CHEAP_WASTE = 1 << 14  # Reading this many unwanted elements costs about as much as another call.


def reshaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """One size may be -1."""
    known = prod(size for size in shape if size != -1)
    if list(shape).count(-1) == 1 and known > 0 and tensor.numel % known == 0:
        shape = [tensor.numel // known if size == -1 else size for size in shape]
    if min(shape, default=0) < 0 or prod(shape) != tensor.numel:
        raise TensorQLError(f"cannot reshape {list(tensor.shape)} to {list(shape)}")
    if isinstance(tensor, Reshaped):
        tensor = tensor.source
    if tuple(shape) == tensor.shape:
        return tensor
    if isinstance(tensor, Undecodable) or (type(tensor) is ByteTensor and tensor.strides is None):
        return replace(tensor, shape=tuple(shape))
    return Reshaped(tensor.dtype, tuple(shape), tensor)


def squeezed(tensor: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    shape = tensor.shape
    ones = [axis for axis, size in enumerate(shape) if size == 1]
    dropped = ones if axes is None else [checked_axis(axis, len(shape)) for axis in axes]
    for axis in dropped:
        if axis not in ones:
            raise TensorQLError(f"cannot squeeze axis {axis} of {list(shape)}: its size is not 1")
    return reshaped(tensor, [size for axis, size in enumerate(shape) if axis not in dropped])


@dataclass(frozen=True, eq=False)
class Reshaped(UnaryView):
    @property
    def fast_axis(self) -> int:
        if self.numel <= 1:
            return len(self.shape) - 1
        step = c_strides(self.source.shape)[moving_axis(self.source)]
        axis = next(axis for axis, stride in enumerate(c_strides(self.shape)) if stride <= step)
        return as_fast_axis(self.shape, axis)

    def read_flat(self, start: int, stop: int) -> Array:
        return self.source.read_flat(start, stop)

    def read(self, box: Box) -> Array:
        sizes = box_shape(box)
        if 0 in sizes:
            return np.empty(sizes, self.dtype.storage)
        if self.numel == 1:
            return self.read_flat(0, 1).reshape(sizes)
        covers = [_cover(box[own], self.shape[own], self.source.shape[other]) for own, other in self._groups]
        if prod(cover.length for cover in covers) > 2 * prod(sizes) + _CHEAP_WASTE:
            return self._read_halves(box, covers)
        values = self.source.read(tuple(part for cover in covers for part in cover.box))
        values = values.reshape([cover.length for cover in covers])
        steps = [
            stride * step
            for (own, _), step in zip(self._groups, values.strides)
            for stride in c_strides(self.shape[own])
        ]
        first = values[tuple(slice(cover.skipped, None) for cover in covers)]
        return as_strided(first, sizes, steps, writeable=False)

    def _read_halves(self, box: Box, covers: list[_Cover]) -> Array:
        if (span := flat_range(box, self.shape)) is not None:
            return self.read_flat(*span).reshape(box_shape(box))
        sizes = box_shape(box)
        wastes = [cover.length / prod(sizes[own]) for cover, (own, _) in zip(covers, self._groups)]
        group = self._groups[wastes.index(max(wastes))][0]
        axis = next(axis for axis in range(group.start, group.stop) if sizes[axis] > 1)
        start = box[axis].start
        middle = box[axis].start + sizes[axis] // 2
        stop = box[axis].stop
        halves = with_part(box, axis, start, middle), with_part(box, axis, middle, stop)
        return np.concatenate([self.read(half) for half in halves], axis)

    @cached_property
    def _groups(self) -> list[tuple[slice, slice]]:
        """Return runs of this tensor's axes and of the source's that hold the same elements."""
        own = _cuts(self.shape)
        other = _cuts(self.source.shape)
        counts = [count for count in own if count in other and count > 1]
        own_runs = starmap(slice, pairwise([0, *(own[count] for count in counts)]))
        other_runs = starmap(slice, pairwise([0, *(other[count] for count in counts)]))
        return list(zip(own_runs, other_runs))


def _cuts(shape: Shape) -> dict[int, int]:
    """Return for each count of elements, the most leading axes that have it."""
    return {prod(shape[:cut]): cut for cut in range(1, len(shape) + 1)}


@dataclass(frozen=True)
class _Cover:
    """A cover is a gapless box of the source around the wanted elements, with `skipped` before the first."""

    box: Box
    length: int
    skipped: int


def _cover(box: Box, shape: Shape, source_shape: Shape) -> _Cover:
    strides = c_strides(shape)
    first = sum(part.start * stride for part, stride in zip(box, strides))
    last = sum((part.stop - 1) * stride for part, stride in zip(box, strides))
    parts: list[slice] = []
    spread = False
    for low, high, size in zip(unravel(first, source_shape), unravel(last, source_shape), source_shape):
        parts.append(slice(0, size) if spread else slice(low, high + 1))
        spread = spread or low != high
    start = sum(part.start * stride for part, stride in zip(parts, c_strides(source_shape)))
    return _Cover(tuple(parts), prod(box_shape(tuple(parts))), first - start)
