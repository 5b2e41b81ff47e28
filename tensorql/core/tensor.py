"""A tensor serves its values box by box."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from math import prod

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tensorql.core.blob import Blob
from tensorql.core.boxes import (
    BLOCK,
    Box,
    Shape,
    box_shape,
    c_strides,
    flat_boxes,
    flat_range,
    tile_shape,
    tiles,
)
from tensorql.core.dtypes import Array, DType, to_storage
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.core.units import KIB, MIB

_CHEAP_GAP = 2 * KIB  # Reading through a gap this long costs about as much as another call.
_MAX_ROWS = 1 << 15
_CACHE_SET_STRIDE = 256


class Tensor(ABC):
    """A tensor is a small handle that pickles.

    Reads return `dtype.storage` values that the caller must not change.
    """

    dtype: DType
    shape: Shape

    @abstractmethod
    def read(self, box: Box) -> Array:
        """Return the values in `box`, in memory proportional to it."""

    def read_flat(self, start: int, stop: int) -> Array:
        """Return C-order positions `start` to `stop`, as a contiguous array."""
        parts = [flattened(self.read(box)) for box in flat_boxes(self.shape, start, stop)]
        if len(parts) == 1:
            return parts[0]
        return np.concatenate(parts) if parts else np.empty(0, self.dtype.storage)

    def read_pieces(self, edges: Sequence[int]) -> Iterator[Array]:
        """Yield the result of one `read_flat`, cut at these positions."""
        values = self.read_flat(edges[0], edges[-1])
        return (values[low - edges[0] : high - edges[0]] for low, high in pairwise(edges))

    @property
    def wants_long_reads(self) -> bool:
        """Tell whether `read_pieces` gains from a whole task's range, and can take it in the memory of a
        slab.
        """
        return False

    @property
    def fast_axis(self) -> int:
        """Return the axis whose neighbours are stored side by side. Scans make their tiles long on it."""
        return len(self.shape) - 1

    @property
    def numel(self) -> int:
        return prod(self.shape)


class FlatTensor(Tensor):
    """A `FlatTensor` is a tensor that is simplest to read by C-order range."""

    @abstractmethod
    def read_flat(self, start: int, stop: int) -> Array: ...

    def read(self, box: Box) -> Array:
        if (span := flat_range(box, self.shape)) is not None:
            return self.read_flat(*span).reshape(box_shape(box))
        return read_strided(self.read_runs, box, c_strides(self.shape), self.dtype)

    def read_runs(self, starts: Array, length: int) -> Array:
        """Return one row of `length` values from each of `starts`."""
        return np.stack([self.read_flat(start, start + length) for start in starts.tolist()])


@dataclass(frozen=True)
class ByteTensor(Tensor):
    """A `ByteTensor` holds values that lie in a blob as they are stored, from byte `offset` on."""

    dtype: DType
    shape: Shape
    blob: Blob
    offset: int
    strides: Shape | None = None
    """Strides are in elements, and none is negative. None stands for C order."""
    big_endian: bool = False

    @property
    def plain(self) -> bool:
        return self.strides is None and not self.big_endian

    @property
    def fast_axis(self) -> int:
        return _fast_axis(self.shape, self.strides or c_strides(self.shape))

    def read(self, box: Box) -> Array:
        return read_strided(self._read_runs, box, self.strides or c_strides(self.shape), self.dtype)

    def read_flat(self, start: int, stop: int) -> Array:
        if self.strides is not None or start == stop:
            return super().read_flat(start, stop)
        return self._read_runs(np.array([start]), stop - start).reshape(-1)

    def _read_runs(self, starts: Array, length: int) -> Array:
        rows = np.empty((len(starts), length), self.dtype.storage)
        self.blob.read_rows(self.offset + starts * self.dtype.itemsize, rows.view(np.uint8))
        return rows.byteswap(inplace=True) if self.big_endian else rows


@dataclass(frozen=True, eq=False)
class ArrayTensor(Tensor):
    """An `ArrayTensor` is a numpy or ml_dtypes array in memory."""

    dtype: DType
    shape: Shape
    array: Array

    @property
    def fast_axis(self) -> int:
        return _fast_axis(self.shape, tuple(abs(stride) for stride in self.array.strides))

    def read(self, box: Box) -> Array:
        return to_storage(np.asarray(self.array[box]))


@dataclass(frozen=True)
class Undecodable(Tensor):
    """An `Undecodable` is a tensor that is there, but whose values cannot be read.

    Its rows are `unchecked`.
    """

    dtype: DType
    shape: Shape
    problem: str

    def read(self, box: Box) -> Array:
        raise TensorQLError(f"the values cannot be read: {self.problem}")


def decoded_blocks(tensor: Tensor) -> Iterator[Array]:
    """Yield all the values of a tensor, up to a block at a time."""
    for box in tiles(tensor.shape, tile_shape(tensor.shape, BLOCK)):
        yield tensor.dtype.decode(tensor.read(box))


def flattened(array: Array) -> Array:
    """Return the values as one contiguous run in C order."""
    transposed = array.ndim > 1 and array.strides[-2] == array.itemsize and min(array.shape[-2:]) > 16
    if transposed and array.strides[-1] % _CACHE_SET_STRIDE == 0:
        # Columns a power of two apart evict each other from the cache. A padded copy is five times faster.
        *outer, rows, columns = array.shape
        padded = np.empty((*outer, columns, rows + 16), array.dtype)[..., :rows].swapaxes(-1, -2)
        padded[...] = array
        array = padded
    return np.ascontiguousarray(array).reshape(-1)


def _fast_axis(shape: Shape, strides: Shape) -> int:
    moving = [axis for axis, size in enumerate(shape) if size > 1 and strides[axis] > 0]
    fastest = min(reversed(moving), key=strides.__getitem__, default=None)
    return len(shape) - 1 if fastest is None or fastest == moving[-1] else fastest


def read_strided(read_runs: Callable[[Array, int], Array], box: Box, strides: Shape, dtype: DType) -> Array:
    """Return the values of `box`, fetched as equal-length runs of elements."""
    sizes = box_shape(box)
    if 0 in sizes:
        return np.empty(sizes, dtype.storage)
    outer = sorted((axis for axis, size in enumerate(sizes) if size > 1), key=lambda axis: -strides[axis])
    longest = outer[0] if outer else 0
    length = 1
    while outer and (strides[outer[-1]] - length) * dtype.itemsize <= _CHEAP_GAP:
        length += (sizes[outer[-1]] - 1) * strides[outer.pop()]
    n_runs = prod(sizes[axis] for axis in outer)
    if n_runs > _MAX_ROWS or n_runs * length > prod(sizes) + MIB // dtype.itemsize:
        start = box[longest].start
        stop = box[longest].stop
        middle = start + sizes[longest] // 2
        halves = [
            (*box[:longest], half, *box[longest + 1 :])
            for half in (slice(start, middle), slice(middle, stop))
        ]
        return np.concatenate([read_strided(read_runs, half, strides, dtype) for half in halves], longest)
    starts = np.array([sum(part.start * stride for part, stride in zip(box, strides))])
    steps = [stride if size > 1 else 0 for stride, size in zip(strides, sizes)]
    for axis in outer:
        starts = (starts[:, None] + np.arange(sizes[axis]) * strides[axis]).reshape(-1)
        steps[axis] = n_runs // len(starts) * length
    runs = np.ascontiguousarray(read_runs(starts, length))
    return as_strided(runs, sizes, [step * dtype.itemsize for step in steps], writeable=False)
