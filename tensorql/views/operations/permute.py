"""Put the axes in another order."""

from __future__ import annotations

from collections.abc import Sequence

from tensorql.core.boxes import Box
from tensorql.core.dtypes import Array
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.core.tensor import Tensor
from tensorql.views.operations.derived import UnaryView, as_fast_axis, checked_axis, moving_axis


def permuted(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    ndim = len(tensor.shape)
    order = tuple(checked_axis(axis, ndim) for axis in axes)
    if sorted(order) != list(range(ndim)):
        raise TensorQLError(f"{list(axes)} does not name each axis of {list(tensor.shape)} once")
    if isinstance(tensor, Permuted):
        order = tuple([tensor.axes[axis] for axis in order])
        tensor = tensor.source
    if list(order) == sorted(order):
        return tensor
    return Permuted(tensor.dtype, tuple(tensor.shape[axis] for axis in order), tensor, order)


def transposed(tensor: Tensor) -> Tensor:
    ndim = len(tensor.shape)
    if ndim < 2:
        raise TensorQLError(f"cannot transpose {list(tensor.shape)}: that takes two axes")
    return permuted(tensor, [*range(ndim - 2), ndim - 1, ndim - 2])


@dataclass(frozen=True, eq=False)
class Permuted(UnaryView):
    axes: tuple[int, ...]

    @property
    def fast_axis(self) -> int:
        return as_fast_axis(self.shape, self.axes.index(moving_axis(self.source)))

    def read(self, box: Box) -> Array:
        source_box = tuple(box[self.axes.index(axis)] for axis in range(len(box)))
        return self.source.read(source_box).transpose(self.axes)
