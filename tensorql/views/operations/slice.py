"""Subscripts such as `x[0, :8]` and `x[..., ::-1]` mean what they do in numpy."""

from __future__ import annotations

from dataclasses import replace
from types import EllipsisType

from tensorql.core.boxes import Box, Shape, flat_range
from tensorql.core.dtypes import Array
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.core.tensor import ByteTensor, Tensor, Undecodable
from tensorql.views.operations.derived import UnaryView
from tensorql.views.operations.reshape import squeezed
from tensorql.views.operations.take import Stepped, picked

Key = tuple[int | slice | EllipsisType, ...]


def selected(shape: Shape, key: Key) -> list[int | range]:
    """Return for each axis, the position or the positions that `key` selects."""
    n_given = sum(part is not ... for part in key)
    if len(key) - n_given > 1:
        raise TensorQLError("a subscript can hold only one '...'")
    if n_given > len(shape):
        raise TensorQLError(f"too many subscripts for a tensor of shape {list(shape)}")
    gap = key.index(...) if ... in key else len(key)
    parts = [*key[:gap], *[slice(None)] * (len(shape) - n_given), *key[gap + 1 :]]
    chosen: list[int | range] = []
    for axis, (part, size) in enumerate(zip(parts, shape)):
        if isinstance(part, slice):
            if part.step == 0:
                raise TensorQLError("a slice cannot have a step of 0")
            chosen.append(range(size)[part])
        elif isinstance(part, int) and -size <= part < size:
            chosen.append(part % size)
        else:
            raise TensorQLError(f"index {part} is outside axis {axis} of {list(shape)}")
    return chosen


def sliced(tensor: Tensor, key: Key) -> Tensor:
    chosen = selected(tensor.shape, key)
    if isinstance(tensor, Undecodable):
        return replace(tensor, shape=tuple(len(part) for part in chosen if isinstance(part, range)))
    ranges = [part if isinstance(part, range) else range(part, part + 1) for part in chosen]
    stepped = [axis for axis, part in enumerate(ranges) if part.step != 1 and len(part) > 1]
    window = [range(tensor.shape[axis]) if axis in stepped else part for axis, part in enumerate(ranges)]
    if (shape := tuple(map(len, window))) != tensor.shape:
        tensor = _window(tensor, shape, tuple(part[0] if part else 0 for part in window))
    for axis in stepped:
        tensor = picked(tensor, axis, len(ranges[axis]), Stepped(ranges[axis].start, ranges[axis].step))
    return squeezed(tensor, [axis for axis, part in enumerate(chosen) if isinstance(part, int)])


def sliced_along(tensor: Tensor, axis: int, part: int | slice) -> Tensor:
    return sliced(tensor, (*[slice(None)] * axis, part))


def _window(tensor: Tensor, shape: Shape, corner: tuple[int, ...]) -> Tensor:
    """A gapless part of plain bytes is plain bytes, which scans read fastest."""
    span = flat_range(tuple(slice(at, at + size) for at, size in zip(corner, shape)), tensor.shape)
    if span is not None and type(tensor) is ByteTensor and tensor.strides is None:
        return replace(tensor, shape=shape, offset=tensor.offset + span[0] * tensor.dtype.itemsize)
    return Window(tensor.dtype, shape, tensor, corner)


@dataclass(frozen=True, eq=False)
class Window(UnaryView):
    corner: tuple[int, ...]

    def read(self, box: Box) -> Array:
        shifted = (slice(at + part.start, at + part.stop) for at, part in zip(self.corner, box))
        return self.source.read(tuple(shifted))
