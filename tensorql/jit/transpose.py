"""Copy into C order an array whose neighbours in memory lie along another axis than the last."""

from __future__ import annotations

import numpy as np

from tensorql.core.dtypes import Array
from tensorql.core.tensor import flattened
from tensorql.jit import program
from tensorql.jit.arrays import LANES, ArrayPlace
from tensorql.jit.decode import INTEGERS
from tensorql.jit.routine import RoutineArguments, routine
from tensorql.jit.values import I64, Value, loop, minimum, scalar, shuffle

_BAND = 4 * LANES  # These rows are copied together, so that each line of the cache is fetched once.
_LEAST_MATRIX = 1024


def flattened_by_kernel(array: Array) -> Array:
    """Return what `flattened` does."""
    axis = _axis_of_neighbours(array)
    if axis is None:
        return flattened(array)
    copy = np.empty(array.shape, array.dtype)
    n_rows = array.shape[axis]
    n_columns = array.shape[-1]
    column_stride = array.strides[-1] // array.itemsize
    row_stride = copy.strides[axis] // array.itemsize
    sizes = n_rows, n_columns, column_stride, row_stride
    transpose = _transpose(array.itemsize)
    program.run(program.calls(transpose, *sizes, _matrices(array, axis), _matrices(copy, axis)))
    return copy.reshape(-1)


def _axis_of_neighbours(array: Array) -> int | None:
    """Return the axis to exchange with the last one, or None if the routine would not help."""
    axes = [axis for axis in range(array.ndim - 1) if array.strides[axis] == array.itemsize]
    if not axes or not array.size or array.itemsize not in INTEGERS:
        return None
    if min(array.strides) < 0 or array.strides[-1] % array.itemsize:
        return None
    axis = max(axes, key=array.shape.__getitem__)
    n_rows = array.shape[axis]
    n_columns = array.shape[-1]
    if min(n_rows, n_columns) < LANES or n_rows * n_columns < _LEAST_MATRIX:
        return None
    return axis


def _matrices(array: Array, axis: int) -> ArrayPlace:
    """Return the place of each matrix that `axis` and the last axis span."""
    start, end = np.lib.array_utils.byte_bounds(array)
    starts = np.array([start])
    for other in range(array.ndim - 1):
        if other != axis:
            starts = np.add.outer(starts, np.arange(array.shape[other]) * array.strides[other])
    return ArrayPlace(starts.reshape(-1), end, array.itemsize)


@routine
def _transpose(arguments: RoutineArguments, itemsize: int) -> Value:
    """Copy in squares of `LANES`. The last square of a row or column overlaps the one before it."""
    n_rows = arguments.integer()
    n_columns = arguments.integer()
    column_stride = arguments.integer()
    row_stride = arguments.integer()
    source = arguments.memory(INTEGERS[itemsize], (n_columns - 1) * column_stride + n_rows)
    target = arguments.memory(INTEGERS[itemsize], (n_rows - 1) * row_stride + n_columns)
    for band in loop(0, n_rows, _BAND):
        for column in loop(0, n_columns, LANES):
            column = minimum(column, n_columns - LANES)
            for row in loop(band, minimum(band + _BAND, n_rows), LANES):
                row = minimum(row, n_rows - LANES)
                square = [source.vector((column + at) * column_stride + row) for at in range(LANES)]
                for at, vector in enumerate(_transposed(square)):
                    target[(row + at) * row_stride + column] = vector
    return scalar(0, I64)


def _transposed(square: list[Value]) -> list[Value]:
    """Interleave the first half of the vectors with the second, once for each bit of a lane's number."""
    interleaved = [lane for at in range(LANES) for lane in (at, LANES + at)]
    halves = interleaved[:LANES], interleaved[LANES:]
    for _ in range(LANES.bit_length() - 1):
        pairs = zip(square, square[LANES // 2 :])
        square = [shuffle(first, second, half) for first, second in pairs for half in halves]
    return square
