"""From codes and scales to values: per tensor, per channel or per block."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorql.core.boxes import Box, Shape, box_shape, grid_shape
from tensorql.core.dtypes import FLOAT32, Array
from tensorql.core.errors import TensorQLError
from tensorql.core.tensor import Tensor
from tensorql.views.arithmetic import Operand, combined
from tensorql.views.cast import cast
from tensorql.views.derived import UnaryView, checked_axis
from tensorql.views.reshape import reshaped


def dequantized(
    codes: Tensor, scale: Operand, zero: Operand, axis: int | None, block: Sequence[int] | None
) -> Tensor:
    """`(codes - zero) * scale`, in float32 unless an operand needs more."""
    shape = codes.shape
    axis = None if axis is None else checked_axis(axis, len(shape))
    sides = None if block is None else _block_sides(shape, axis, block)
    values = cast(codes, FLOAT32) if codes.dtype.bits <= 16 else codes
    if isinstance(zero, Tensor) or zero:
        values = combined("-", values, _spread(zero, "zero", shape, axis, sides))
    return combined("*", values, _spread(scale, "scale", shape, axis, sides))


def _block_sides(shape: Shape, axis: int | None, block: Sequence[int]) -> Shape:
    if min(block, default=0) < 1 or len(block) > (len(shape) if axis is None else 1):
        hint = "give a size for each of the last axes, or one size and its axis"
        raise TensorQLError(f"block={list(block)} does not fit {list(shape)}", hints=[hint])
    before = len(shape) - len(block) if axis is None else axis
    return (1,) * before + tuple(block) + (1,) * (len(shape) - len(block) - before)


def _spread(factor: Operand, role: str, shape: Shape, axis: int | None, sides: Shape | None) -> Operand:
    """`factor` in a shape that broadcasts against the codes."""
    if not isinstance(factor, Tensor):
        return factor
    if factor.numel == 1 and (role == "zero" or (axis is None and sides is None) or not factor.shape):
        return reshaped(factor, ())
    misfit = f"a {role} of shape {list(factor.shape)} does not fit {list(shape)}"
    if sides is not None:
        grid = grid_shape(shape, sides)
        if _long_sizes(factor.shape) != _long_sizes(grid):
            raise TensorQLError(f"{misfit} in blocks of {list(sides)}", hints=[f"that takes {list(grid)}"])
        return Repeated(factor.dtype, shape, reshaped(factor, grid), sides)
    same_rank = len(factor.shape) == len(shape)
    if axis is None and same_rank and all(own in (1, size) for own, size in zip(factor.shape, shape)):
        return factor
    is_vector = len(_long_sizes(factor.shape)) <= 1
    fitting = [
        at for at, size in enumerate(shape) if is_vector and size == factor.numel and axis in (None, at)
    ]
    if len(fitting) == 1:
        return reshaped(factor, [size if at == fitting[0] else 1 for at, size in enumerate(shape)])
    if fitting:
        hint = f"say which axis it runs along: {' or '.join(f'axis={at}' for at in fitting)}"
    elif axis is None and same_rank and all(0 < own <= size for own, size in zip(factor.shape, shape)):
        # The last block may be partial, so the count of blocks does not fix their size.
        hint = f"give the size of its blocks, such as block={list(grid_shape(shape, factor.shape))}"
    else:
        raise TensorQLError(misfit if axis is None else f"{misfit} along axis {axis}")
    raise TensorQLError(
        f"a {role} of shape {list(factor.shape)} is ambiguous for {list(shape)}", hints=[hint]
    )


def _long_sizes(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


@dataclass(frozen=True, eq=False)
class Repeated(UnaryView):
    """Each value of the source, filling a block of `sides`."""

    sides: Shape

    def read(self, box: Box) -> Array:
        if 0 in box_shape(box):
            return np.empty(box_shape(box), self.dtype.storage)
        blocks = tuple(
            slice(part.start // side, -(-part.stop // side)) for part, side in zip(box, self.sides)
        )
        values = self.source.read(blocks)
        for axis in reversed(range(len(box))):
            if self.sides[axis] > 1:
                positions = np.arange(box[axis].start, box[axis].stop) // self.sides[axis]
                values = values.take(positions - blocks[axis].start, axis)
        return values
