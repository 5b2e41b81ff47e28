"""Codes out of packed integers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorql.core.boxes import Box
from tensorql.core.dtypes import Array, dtype_named
from tensorql.core.errors import TensorQLError
from tensorql.core.tensor import Tensor
from tensorql.views.derived import UnaryView, checked_axis, moving_axis, read_tiled, with_part


def unpacked(tensor: Tensor, bits: int, axis: int, order: Sequence[int] | None, signed: bool) -> Tensor:
    """Each word gives its fields, counted from the lowest bits, in `order`."""
    axis = checked_axis(axis, len(tensor.shape))
    width = tensor.dtype.bits
    if tensor.dtype.kind != "int":
        hints = [] if width % 8 else [f"to use the bytes, write bitcast(x, 'uint{width}')"]
        raise TensorQLError(f"unpack takes integers, not {tensor.dtype}", hints=hints)
    if not 0 < bits <= width or width % bits:
        raise TensorQLError(f"the {width} bits of {tensor.dtype} do not divide into codes of {bits}")
    fields = list(range(width // bits))
    if order is not None and sorted(order) != fields:
        raise TensorQLError(f"order must name each of the codes 0 to {fields[-1]} once, not {list(order)}")
    dtype = dtype_named(f"{'int' if signed else 'uint'}{max(8, bits)}")
    shape = (*tensor.shape[:axis], tensor.shape[axis] * len(fields), *tensor.shape[axis + 1 :])
    return Unpacked(dtype, shape, tensor, axis, bits, tuple(order or fields))


@dataclass(frozen=True, eq=False)
class Unpacked(UnaryView):
    axis: int
    bits: int
    order: tuple[int, ...]

    def read(self, box: Box) -> Array:
        return read_tiled(self, box, self._compute, (moving_axis(self.source),))

    def _compute(self, box: Box) -> Array:
        part = box[self.axis]
        per_word = len(self.order)
        first = part.start // per_word
        words = self.source.read(with_part(box, self.axis, first, -(-part.stop // per_word)))
        unsigned = np.dtype(f"u{words.itemsize}")
        word, place = np.divmod(np.arange(part.start, part.stop), per_word)
        shifts = (np.array(self.order, unsigned) * self.bits)[place]
        shifted = words.view(unsigned).take(word - first, self.axis)
        shifted >>= shifts.reshape(-1, *[1] * (len(box) - 1 - self.axis))
        # Moving a code to the top of its type and back clears the other bits, or extends its sign.
        spare = self.dtype.bits - self.bits
        return np.asarray(shifted.astype(self.dtype.storage) << spare >> spare)
