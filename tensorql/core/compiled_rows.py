"""A loop of `pread` calls that runs without the GIL, for tiles whose rows lie apart in a file."""

# mypy: allow-untyped-decorators

from numba import types

from tensorql.core.dtypes import Array
from tensorql.core.jit import jit

_pread = types.ExternalFunction("pread", types.intp(types.intc, types.uintp, types.uintp, types.int64))


@jit
def read_rows(descriptor: int, offsets: Array, rows: Array) -> int:
    """How many rows were filled before the first short or failed read."""
    for number in range(len(offsets)):
        if _pread(descriptor, rows[number].ctypes.data, rows.shape[1], offsets[number]) != rows.shape[1]:
            return number
    return len(offsets)
