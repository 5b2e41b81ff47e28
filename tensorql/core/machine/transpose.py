"""A copy into C order of an array whose neighbours in memory lie along another axis than the last."""

from __future__ import annotations

import numpy as np

from tensorql.core.dtypes import Array
from tensorql.core.machine import program
from tensorql.core.machine.decode import INTEGERS
from tensorql.core.machine.routine import routine
from tensorql.core.machine.values import I64, LANES, Memory, Value, loop, minimum, scalar, shuffle
from tensorql.core.tensor import flattened

_BAND = 4 * LANES  # Rows that are copied together, so that each line of the cache is fetched once.
_LEAST_MATRIX = 1024


def flattened_by_kernel(array: Array) -> Array:
    """The same as `flattened`."""
    axes = [axis for axis in range(array.ndim - 1) if array.strides[axis] == array.itemsize]
    axis = max(axes, key=array.shape.__getitem__, default=None)
    if axis is None or array.itemsize not in INTEGERS or array.strides[-1] % array.itemsize:
        return flattened(array)
    n_rows = array.shape[axis]
    n_columns = array.shape[-1]
    if min(n_rows, n_columns) < LANES or n_rows * n_columns < _LEAST_MATRIX:
        return flattened(array)
    copy = np.empty(array.shape, array.dtype)
    strides = array.strides[-1] // array.itemsize, copy.strides[axis] // array.itemsize
    matrices = _matrices(array, axis), _matrices(copy, axis)
    program.run(program.calls(_transpose(array.itemsize), *matrices, n_rows, n_columns, *strides))
    return copy.reshape(-1)


def _matrices(array: Array, axis: int) -> Array:
    """The address of each matrix that `axis` and the last axis span."""
    addresses = np.array([array.ctypes.data])
    for other in range(array.ndim - 1):
        if other != axis:
            addresses = np.add.outer(addresses, np.arange(array.shape[other]) * array.strides[other])
    return addresses.reshape(-1)


@routine
def _transpose(arguments: Memory, itemsize: int) -> Value:
    """In squares of `LANES`. The last square of a row or column overlaps the one before it."""
    source, target = (Memory(arguments[at], INTEGERS[itemsize]) for at in (0, 1))
    n_rows, n_columns, column_stride, row_stride = (arguments[at] for at in range(2, 6))
    zipped = [lane for at in range(LANES) for lane in (at, LANES + at)]
    for band in loop(0, n_rows, _BAND):
        for column in loop(0, n_columns, LANES):
            column = minimum(column, n_columns - LANES)
            for row in loop(band, minimum(band + _BAND, n_rows), LANES):
                row = minimum(row, n_rows - LANES)
                square = [source.vector((column + at) * column_stride + row) for at in range(LANES)]
                for _ in range(LANES.bit_length() - 1):
                    pairs = zip(square, square[LANES // 2 :])
                    square = [
                        shuffle(*pair, half) for pair in pairs for half in (zipped[:LANES], zipped[LANES:])
                    ]
                for at, vector in enumerate(square):
                    target[(row + at) * row_stride + column] = vector
    return scalar(0, I64)
