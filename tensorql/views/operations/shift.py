"""`flip`, `roll` and `pad` move values along an axis."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorql.core.boxes import Box, Shape, box_shape
from tensorql.core.dtypes import Array, DType
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.core.tensor import Tensor
from tensorql.views.operations.cast import cast
from tensorql.views.operations.concat import concatenated
from tensorql.views.operations.derived import UnaryView, checked_axis
from tensorql.views.operations.elementwise import holding_type
from tensorql.views.operations.reshape import reshaped
from tensorql.views.operations.slice import sliced_along
from tensorql.views.operations.take import Positions, picked

Widths = Sequence[Sequence[int]]
"""Each axis, or all at once, has how much goes before and after it, or one number for both."""

_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


def _distinct_axes(axes: Sequence[int] | None, shape: Shape) -> list[int]:
    """If no axis is given, all of them are meant."""
    chosen = list(range(len(shape))) if axes is None else [checked_axis(axis, len(shape)) for axis in axes]
    if len(set(chosen)) < len(chosen):
        raise TensorQLError(f"an axis is named twice in {list(axes or ())}")
    return chosen


def flipped(tensor: Tensor, axes: Sequence[int] | None) -> Tensor:
    return Flipped(tensor.dtype, tensor.shape, tensor, tuple(_distinct_axes(axes, tensor.shape)))


@dataclass(frozen=True, eq=False)
class Flipped(UnaryView):
    axes: tuple[int, ...]

    def read(self, box: Box) -> Array:
        mirrored = tuple(
            slice(size - part.stop, size - part.start) if axis in self.axes else part
            for axis, (part, size) in enumerate(zip(box, self.shape))
        )
        return np.asarray(np.flip(self.source.read(mirrored), self.axes))


def rolled(tensor: Tensor, shifts: Sequence[int], axes: Sequence[int] | None) -> Tensor:
    if axes is None:
        return reshaped(rolled(reshaped(tensor, [tensor.numel]), shifts, [0]), tensor.shape)
    if len(shifts) not in (1, len(axes)):
        raise TensorQLError(f"give one shift, or one for each axis, not {list(shifts)}")
    for number, axis in enumerate(_distinct_axes(axes, tensor.shape)):
        if tensor.numel and (cut := -shifts[number % len(shifts)] % tensor.shape[axis]):
            halves = slice(cut, None), slice(cut)
            tensor = concatenated([sliced_along(tensor, axis, half) for half in halves], axis)
    return tensor


def padded(tensor: Tensor, widths: Widths, mode: str, fill: float, axes: Sequence[int] | None) -> Tensor:
    chosen = _distinct_axes(axes, tensor.shape)
    if mode not in _MODES:
        raise TensorQLError(f"unknown mode '{mode}'", hints=[f"there are {', '.join(_MODES)}"])
    if len(widths) not in (1, len(chosen)) or any(len(pair) not in (1, 2) for pair in widths):
        hint = "give [before, after] for each axis, or once with axis="
        raise TensorQLError(f"these widths do not fit {list(tensor.shape)}", hints=[hint])
    if any(width < 0 for pair in widths for width in pair):
        raise TensorQLError("a width cannot be negative", hints=["to crop, use a subscript: x[1:-1]"])
    if fill and mode != "constant":
        raise TensorQLError(f"mode '{mode}' takes no constant_values")
    if mode == "constant":
        tensor = cast(tensor, holding_type((tensor, fill)) if fill or tensor.dtype.inexact else tensor.dtype)
    for number, axis in enumerate(chosen):
        pair = widths[number % len(widths)]
        shape = tensor.shape
        if not any(pair):
            continue
        if mode == "constant":
            before, after = (
                Filled(tensor.dtype, (*shape[:axis], width, *shape[axis + 1 :]), fill)
                for width in (pair[0], pair[-1])
            )
            tensor = concatenated([before, tensor, after], axis)
        elif shape[axis]:
            size = pair[0] + shape[axis] + pair[-1]
            tensor = picked(tensor, axis, size, Extended(mode, pair[0], shape[axis]))
        else:
            raise TensorQLError(
                f"axis {axis} of {list(shape)} is empty, so mode '{mode}' has nothing to repeat"
            )
    return tensor


@dataclass(frozen=True)
class Filled(Tensor):
    dtype: DType
    shape: Shape
    value: float

    def read(self, box: Box) -> Array:
        value = float(self.value) if self.dtype.inexact else self.value
        return np.full(box_shape(box), self.dtype.encode(np.array(value)))


@dataclass(frozen=True)
class Extended(Positions):
    """An axis of `size` is continued at both ends, as by the modes of `numpy.pad`."""

    mode: str
    before: int
    size: int

    def between(self, start: int, stop: int) -> Array:
        positions = np.arange(start, stop) - self.before
        if self.mode == "edge" or self.size == 1:
            return positions.clip(0, self.size - 1)
        if self.mode == "wrap":
            return positions % self.size
        repeats_edge = self.mode == "symmetric"
        period = 2 * (self.size - 1 + repeats_edge)
        positions %= period
        return np.where(positions < self.size, positions, period - repeats_edge - positions)
