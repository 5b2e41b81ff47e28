"""The tensors of views have these base classes and helpers in common."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from tensorql.core.boxes import BLOCK, Box, Shape, box_shape, tile_shape, tiles
from tensorql.core.dtypes import Array, DType
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.core.tensor import Tensor

WORKING_TILE = 8 * BLOCK
"""At most this many elements are computed at once, since temporaries take up to 16 bytes for each."""


class Derived(Tensor):
    """A `Derived` tensor reads from others."""

    @property
    @abstractmethod
    def sources(self) -> Sequence[Tensor]: ...

    @cached_property
    def known_fast_axis(self) -> int:
        """Each read asks for it at each level, and finding it walks all the levels below."""
        return self.fast_axis

    @cached_property
    def depth(self) -> int:
        return 1 + max((source.depth for source in self.sources if isinstance(source, Derived)), default=0)

    @cached_property
    def n_operations(self) -> int:
        return 1 + sum(source.n_operations for source in self.sources if isinstance(source, Derived))


@dataclass(frozen=True, eq=False)
class UnaryView(Derived):
    """An `UnaryView` reads from one source, and by default keeps its axes."""

    dtype: DType
    shape: Shape
    source: Tensor

    @property
    def sources(self) -> Sequence[Tensor]:
        return (self.source,)

    @property
    def fast_axis(self) -> int:
        return as_fast_axis(self.shape, moving_axis(self.source))


def checked_axis(axis: int, ndim: int) -> int:
    if not -ndim <= axis < ndim:
        raise TensorQLError(
            f"there is no axis {axis} in a tensor of {ndim} {'axis' if ndim == 1 else 'axes'}"
        )
    return axis % ndim


def moving_axis(tensor: Tensor) -> int:
    """Return the `fast_axis`, or the last axis longer than 1 where that one is not."""
    axis = tensor.known_fast_axis if isinstance(tensor, Derived) else tensor.fast_axis
    return axis if not tensor.shape or tensor.shape[axis] > 1 else _last_long_axis(tensor.shape)


def as_fast_axis(shape: Shape, axis: int) -> int:
    """Return `axis` as a `fast_axis`, which is the last axis whenever the order amounts to C order."""
    in_c_order = not shape or shape[axis] <= 1 or axis == _last_long_axis(shape)
    return len(shape) - 1 if in_c_order else axis


def _last_long_axis(shape: Shape) -> int:
    return max((axis for axis, size in enumerate(shape) if size > 1), default=len(shape) - 1)


def with_part(box: Box, axis: int, start: int, stop: int) -> Box:
    return (*box[:axis], slice(start, stop), *box[axis + 1 :])


def read_tiled(tensor: Tensor, box: Box, compute: Callable[[Box], Array], fast_axes: Sequence[int]) -> Array:
    """Return `box` of `tensor`, computed a working tile at a time."""
    sizes = box_shape(box)
    if 0 in sizes:
        return np.empty(sizes, tensor.dtype.storage)
    tile = tile_shape(sizes, WORKING_TILE, fast_axes)
    if tile == sizes:
        return compute(box)
    values = np.empty(sizes, tensor.dtype.storage)
    for inner in tiles(sizes, tile):
        shifted = (slice(at.start + part.start, at.start + part.stop) for at, part in zip(box, inner))
        values[inner] = compute(tuple(shifted))
    return values
