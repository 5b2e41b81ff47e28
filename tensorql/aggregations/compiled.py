"""When the numba kernels apply, and how to call them. Importing this does not import numba."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from tensorql.aggregations.batch import Segments, Side
from tensorql.core.dtypes import Array, DType

_BREAK_EVEN_ELEMENTS = 1 << 25  # numpy gets through about this many while numba loads.

# The kernels tell a type by the integers that carry it.
_CARRIERS = {"float32": np.float32, "bfloat16": np.uint16, "float16": np.int16}


def worthwhile(kernel_setting: str, n_elements: int) -> bool:
    return kernel_setting == "numba" or (kernel_setting == "auto" and n_elements >= _BREAK_EVEN_ELEMENTS)


@cache
def encoding(dtype: DType) -> tuple[Any, Array] | None:
    """The type that carries `dtype` into a kernel, and the table of a one-byte type's values."""
    if dtype.name in _CARRIERS:
        return _CARRIERS[dtype.name], np.zeros(0, np.float32)
    if dtype.itemsize > 1:
        return None
    return np.uint8, dtype.decode(np.arange(256, dtype=np.uint8).view(dtype.storage)).astype(np.float32)


@cache
def kernel_named(name: str) -> Any:
    from tensorql.aggregations.kernels import KERNELS

    return KERNELS[name]


@cache
def _record(fields: tuple[str, ...]) -> np.dtype[np.void]:
    return np.dtype([(name, np.float64) for name in fields], align=True)


def run(
    name: str,
    sides: Sequence[Side],
    segments: Segments,
    fields: tuple[str, ...] | int,
    *settings: float | Array,
) -> Array | None:
    """A row of fields for each segment, or None if there is no kernel for these types.

    The kernel sees a row as a record of the named `fields`, or as a plain array if that is a number of bins.
    """
    arguments: list[Array] = []
    for side in sides:
        if (found := encoding(side.dtype)) is None:
            return None
        carrier, table = found
        carried = (side.stored if side.stored.flags.aligned else side.stored.copy()).view(carrier)
        carried.flags.writeable = False  # Else numba compiles twice, for read-only and writable arrays.
        arguments += carried, table
    out = np.zeros((len(segments.starts), fields if isinstance(fields, int) else len(fields)))
    rows: Array = out if isinstance(fields, int) else out.view(_record(fields)).reshape(-1)
    kernel_named(name)(*arguments, segments.starts, rows, *settings)
    return out
