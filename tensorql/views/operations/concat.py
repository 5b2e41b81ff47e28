"""Lay tensors side by side."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from tensorql.core.boxes import Box, Shape, box_shape
from tensorql.core.dtypes import Array, DType
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.core.tensor import Tensor
from tensorql.views.operations.cast import cast, common_type
from tensorql.views.operations.derived import Derived, as_fast_axis, checked_axis, moving_axis, with_part
from tensorql.views.operations.reshape import reshaped


def concatenated(parts: Sequence[Tensor], axis: int) -> Tensor:
    first = parts[0].shape
    axis = checked_axis(axis, len(first))
    before = first[:axis]
    after = first[axis + 1 :]
    for part in parts:
        if len(part.shape) != len(first) or (part.shape[:axis], part.shape[axis + 1 :]) != (before, after):
            raise TensorQLError(f"cannot join {list(first)} and {list(part.shape)} along axis {axis}")
    dtype = common_type(parts)
    edges = tuple(accumulate((part.shape[axis] for part in parts), initial=0))
    shape = (*before, edges[-1], *after)
    return Joined(dtype, shape, tuple(cast(part, dtype) for part in parts), axis, edges)


def stacked(parts: Sequence[Tensor], axis: int) -> Tensor:
    shape = parts[0].shape
    axis = checked_axis(axis, len(shape) + 1)
    for part in parts:
        if part.shape != shape:
            raise TensorQLError(f"cannot stack {list(shape)} and {list(part.shape)}")
    return concatenated([reshaped(part, (*shape[:axis], 1, *shape[axis:])) for part in parts], axis)


@dataclass(frozen=True, eq=False)
class Joined(Derived):
    dtype: DType
    shape: Shape
    parts: tuple[Tensor, ...]
    axis: int
    edges: tuple[int, ...]

    @property
    def sources(self) -> Sequence[Tensor]:
        return self.parts

    @property
    def fast_axis(self) -> int:
        return as_fast_axis(self.shape, moving_axis(max(self.parts, key=lambda part: part.numel)))

    def read(self, box: Box) -> Array:
        if 0 in box_shape(box):
            return np.empty(box_shape(box), self.dtype.storage)
        start = box[self.axis].start
        stop = box[self.axis].stop
        pieces = []
        for number in range(bisect_right(self.edges, start) - 1, bisect_left(self.edges, stop)):
            low, high = self.edges[number : number + 2]
            inner = with_part(box, self.axis, max(start, low) - low, min(stop, high) - low)
            pieces.append(self.parts[number].read(inner))
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces, self.axis)
