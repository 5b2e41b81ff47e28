"""A matrix product is computed a tile of the result at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import numpy as np

from tensorql.core.boxes import Box, Shape, box_shape
from tensorql.core.dtypes import Array, DType
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.core.tensor import Tensor
from tensorql.views.operations.arithmetic import (
    broadcast_box,
    broadcast_shape,
    refusing_overflow,
    result_type,
    unwrapped,
)
from tensorql.views.operations.derived import WORKING_TILE, Derived, read_tiled
from tensorql.views.operations.reshape import reshaped, squeezed


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """As in numpy, leading axes broadcast, and a vector is a row on the left or a column on the right."""
    if not left.shape or not right.shape or left.shape[-1] != right.shape[-2:][0]:
        raise TensorQLError(f"cannot multiply matrices of shapes {list(left.shape)} and {list(right.shape)}")
    if len(left.shape) == 1:
        return squeezed(matmul(reshaped(left, (1, left.numel)), right), [-min(2, len(right.shape))])
    if len(right.shape) == 1:
        return squeezed(matmul(left, reshaped(right, (right.numel, 1))), [-1])
    shape = (*broadcast_shape(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1])
    return Product(result_type("*", left, right), shape, left, right)


@dataclass(frozen=True, eq=False)
class Product(Derived):
    """Sums are float64, so that a value hardly depends on the box in which it is read."""

    dtype: DType
    shape: Shape
    left: Tensor
    right: Tensor

    @property
    def sources(self) -> Sequence[Tensor]:
        return self.left, self.right

    def read(self, box: Box) -> Array:
        return read_tiled(self, box, self._compute, (len(box) - 2, len(box) - 1))

    def _compute(self, box: Box) -> Array:
        if not self.dtype.inexact:
            return unwrapped(self._sum(box, np.uint64), self._sum(box, np.float64), self.dtype)
        with refusing_overflow(self.dtype):
            return self._sum(box, np.result_type(self.dtype.storage, np.float64)).astype(self.dtype.storage)

    def _sum(self, box: Box, wide: Any) -> Array:
        total = np.zeros(box_shape(box), wide)
        for left, right in self._factors(box):
            total += left.astype(wide) @ right.astype(wide)
        return total

    def _factors(self, box: Box) -> Iterator[tuple[Array, Array]]:
        left = self.left
        right = self.right
        sizes = box_shape(box)
        inner = self.left.shape[-1]
        step = max(1, WORKING_TILE // (prod(sizes[:-2]) * max(sizes[-2:])))
        for start in range(0, inner, step):
            part = slice(start, min(inner, start + step))
            rows = left.read((*broadcast_box(box[:-2], left.shape[:-2]), box[-2], part))
            columns = right.read((*broadcast_box(box[:-2], right.shape[:-2]), part, box[-1]))
            yield left.dtype.decode(rows), right.dtype.decode(columns)
