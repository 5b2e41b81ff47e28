"""Reduce along an axis of any length. Softmax is built from these reductions."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import field
from functools import cached_property, partial
from itertools import product

import numpy as np

from tensorql.core.boxes import BLOCK, Box, Shape, box_shape, tile_shape
from tensorql.core.dtypes import FLOAT64, Array, dtype_named
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.core.tensor import Tensor
from tensorql.views.operations.arithmetic import combined, refusing_overflow, result_type, unwrapped
from tensorql.views.operations.cast import cast, require_ordered
from tensorql.views.operations.derived import UnaryView, checked_axis, moving_axis, with_part
from tensorql.views.operations.elementwise import real_function
from tensorql.views.operations.memo import Memo
from tensorql.views.operations.reshape import reshaped, squeezed

_PIECE = 2 * BLOCK  # This many elements are read at once.
_LEAST_RUN = 1024  # This many stored neighbours are reduced side by side, so that reads stay long.


def reduced(function: str, tensor: Tensor, axis: int | None, keepdims: bool) -> Tensor:
    """Apply `sum`, `mean`, `max`, `min` or `argmax`. Without an axis, it covers all the elements."""
    if axis is None:
        flat = reduced(function, reshaped(tensor, [tensor.numel]), 0, False)
        return reshaped(flat, [1] * len(tensor.shape) if keepdims else [])
    axis = checked_axis(axis, len(tensor.shape))
    if function in ("sum", "mean"):
        dtype = result_type("+" if function == "sum" else "/", tensor, 1)
    else:
        require_ordered(tensor)
        if not tensor.shape[axis]:
            raise TensorQLError(f"axis {axis} of {list(tensor.shape)} is empty, so it has no {function}")
        dtype = dtype_named("int64") if function == "argmax" else tensor.dtype
    shape = (*tensor.shape[:axis], 1, *tensor.shape[axis + 1 :])
    result = Reduced(dtype, shape, tensor, axis, function)
    return result if keepdims else squeezed(result, [axis])


def softmax(tensor: Tensor, axis: int, log: bool) -> Tensor:
    """It is computed in float64, from the distance to the largest value."""
    require_ordered(tensor)
    dtype = result_type("/", tensor, 1)
    axis = checked_axis(axis, len(tensor.shape))
    if not tensor.numel:
        return cast(tensor, dtype)
    shifted = combined("-", cast(tensor, FLOAT64), reduced("max", tensor, axis, keepdims=True))
    weights = real_function("exp", shifted)
    assert isinstance(weights, Tensor)
    total = reduced("sum", weights, axis, keepdims=True)
    result = combined("-", shifted, real_function("log", total)) if log else combined("/", weights, total)
    return cast(result, dtype)


@dataclass(frozen=True, eq=False)
class Reduced(UnaryView):
    """A `Reduced` tensor keeps the axis, with size 1.

    Results are computed in the cells of a fixed grid, so that a sum does not depend on the box in which it is
    read. Cells are remembered, since an expression that broadcasts them asks again for each of its boxes.
    """

    axis: int
    function: str
    memo: Memo = field(default_factory=Memo)

    @cached_property
    def _cell(self) -> Shape:
        fast = moving_axis(self.source)
        length = self.source.shape[self.axis]
        least = 1 if fast == self.axis else min(_LEAST_RUN, self.shape[fast])
        return tile_shape(self.shape, max(1, least, _PIECE // max(1, length)), [fast])

    def read(self, box: Box) -> Array:
        values = np.empty(box_shape(box), self.dtype.storage)
        starts = (range(part.start // side * side, part.stop, side) for part, side in zip(box, self._cell))
        for corner in product(*starts) if values.size else ():
            cell = tuple(
                slice(at, min(at + side, size)) for at, side, size in zip(corner, self._cell, self.shape)
            )
            shared = [slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(box, cell)]
            results = self.memo.get(corner, partial(self._compute, cell))
            values[_within(box, shared)] = results[_within(cell, shared)]
        return values

    def _pieces(self, cell: Box) -> Iterator[tuple[int, Array]]:
        length = self.source.shape[self.axis]
        step = max(1, _PIECE // int(np.prod(box_shape(cell))))
        for start in range(0, length, step):
            piece = self.source.read(with_part(cell, self.axis, start, min(length, start + step)))
            yield start, self.source.dtype.decode(piece)

    def _compute(self, cell: Box) -> Array:
        if self.function in ("sum", "mean"):
            return self._float_sum(cell) if self.dtype.inexact else self._integer_sum(cell)
        if self.function == "argmax":
            return self._argmax(cell)
        choose = np.maximum if self.function == "max" else np.minimum
        best = None
        for _, piece in self._pieces(cell):
            found = choose.reduce(piece, self.axis, keepdims=True)
            best = found if best is None else choose(best, found)
        return self.dtype.encode(np.asarray(best))

    def _float_sum(self, cell: Box) -> Array:
        total = np.zeros(box_shape(cell), np.result_type(self.dtype.storage, np.float64))
        for _, piece in self._pieces(cell):
            with refusing_overflow(self.dtype):
                total += piece.sum(self.axis, total.dtype, keepdims=True)
        with refusing_overflow(self.dtype):
            result = total / self.source.shape[self.axis] if self.function == "mean" else total
            return result.astype(self.dtype.storage)

    def _integer_sum(self, cell: Box) -> Array:
        total = np.zeros(box_shape(cell), self.dtype.storage)
        estimate = np.zeros(box_shape(cell))
        for _, piece in self._pieces(cell):
            total += piece.sum(self.axis, total.dtype, keepdims=True)
            estimate += piece.sum(self.axis, np.float64, keepdims=True)
        return unwrapped(total, estimate, self.dtype)

    def _argmax(self, cell: Box) -> Array:
        """Find the first of the largest. As in numpy, NaN counts as the largest."""
        best = None
        positions = np.zeros(box_shape(cell), np.int64)
        for start, piece in self._pieces(cell):
            at = piece.argmax(self.axis, keepdims=True)
            found = np.take_along_axis(piece, at, self.axis)
            better = True if best is None else ~(found <= best) & ~np.isnan(best)
            best = found if best is None else np.where(better, found, best)
            positions = np.where(better, start + at, positions)
        return positions


def _within(outer: Box, inner: list[slice]) -> Box:
    return tuple(slice(part.start - at.start, part.stop - at.start) for at, part in zip(outer, inner))
