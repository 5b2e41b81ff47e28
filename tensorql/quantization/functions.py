"""The functions `unpack` and `dequantize` of view expressions decode a layout that the user describes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorql.core.boxes import Shape, grid_shape, long_sizes
from tensorql.core.dtypes import FLOAT32, DType, dtype_of
from tensorql.core.errors import TensorQLError
from tensorql.core.tensor import Tensor
from tensorql.quantization.codes import word_fields
from tensorql.quantization.scaled import ScaledCodes, block_along
from tensorql.views.operations.arithmetic import Operand, result_type
from tensorql.views.operations.cast import cast
from tensorql.views.operations.derived import checked_axis
from tensorql.views.operations.reshape import reshaped


def unpacked(tensor: Tensor, bits: int, axis: int, order: Sequence[int] | None, signed: bool) -> Tensor:
    """Return the fields of each word in `order`, in which they count from the lowest bits."""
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
    return word_fields(tensor, bits, axis, order or fields, signed)


def dequantized(
    codes: Tensor, scale: Operand, zero: Operand, axis: int | None, block: Sequence[int] | None
) -> Tensor:
    """Return `(codes - zero) * scale`, in float32 unless an operand needs more."""
    shape = codes.shape
    axis = None if axis is None else checked_axis(axis, len(shape))
    sides = None if block is None else _block_sides(shape, axis, block)
    zero = _spread(zero, "zero", shape, axis, sides)
    scale = _spread(scale, "scale", shape, axis, sides)
    dtype = _result_type(codes, scale, zero)
    sides = sides or block_along(shape, _varying_axes(scale) | _varying_axes(zero))
    return ScaledCodes(dtype, shape, codes, sides, scale, zero, refuses_overflow=True)


def _result_type(codes: Tensor, scale: Operand, zero: Operand) -> DType:
    values = cast(codes, FLOAT32) if codes.dtype.bits <= 16 else codes
    centred = result_type("-", values, zero)
    scaled = result_type("*", values, scale)
    return dtype_of(np.result_type(np.float32, centred.storage, scaled.storage))


def _varying_axes(factor: Operand) -> set[int]:
    if not isinstance(factor, Tensor):
        return set()
    return {axis for axis, size in enumerate(factor.shape) if size > 1}


def _block_sides(shape: Shape, axis: int | None, block: Sequence[int]) -> Shape:
    if min(block, default=0) < 1 or len(block) > (len(shape) if axis is None else 1):
        hint = "give a size for each of the last axes, or one size and its axis"
        raise TensorQLError(f"block={list(block)} does not fit {list(shape)}", hints=[hint])
    before = len(shape) - len(block) if axis is None else axis
    return (1,) * before + tuple(block) + (1,) * (len(shape) - len(block) - before)


def _spread(factor: Operand, role: str, shape: Shape, axis: int | None, sides: Shape | None) -> Operand:
    """Return `factor` in a shape that broadcasts against the blocks of the codes."""
    if not isinstance(factor, Tensor):
        return factor
    is_unplaced = axis is None and sides is None
    if factor.numel == 1 and (role == "zero" or is_unplaced or not factor.shape):
        return reshaped(factor, ())
    misfit = f"a {role} of shape {list(factor.shape)} does not fit {list(shape)}"
    if sides is not None:
        grid = grid_shape(shape, sides)
        if long_sizes(factor.shape) != long_sizes(grid):
            raise TensorQLError(f"{misfit} in blocks of {list(sides)}", hints=[f"that takes {list(grid)}"])
        return reshaped(factor, grid)
    same_rank = len(factor.shape) == len(shape)
    if axis is None and same_rank and all(own in (1, size) for own, size in zip(factor.shape, shape)):
        return factor
    is_vector = len(long_sizes(factor.shape)) <= 1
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
