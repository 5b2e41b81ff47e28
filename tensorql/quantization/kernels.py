"""The compiled loops that unpack and scale codes. Each fills `out`. Importing this imports numba."""

# mypy: allow-untyped-calls, allow-untyped-decorators, no-warn-return-any

from __future__ import annotations

import numba
import numpy as np

from tensorql.core.dtypes import Array
from tensorql.core.jit import jit


@numba.njit(fastmath=False)
def _affine(value: float, zero: float, scale: float, bias: float) -> float:
    """Rounded at each operation, as numpy does."""
    return (value - zero) * scale + bias


@jit
def split_nibbles(data: Array, first_shift: int, out: Array) -> None:
    """`out` is uint16, an element for each byte."""
    for i in range(len(data)):
        out[i] = (data[i] >> first_shift) & 15 | ((data[i] >> (4 - first_shift)) & 15) << 8


@jit
def split_bits(data: Array, bits: int, out: Array) -> None:
    """`out` is uint64: an element for each 8 codes, which take `bits` bytes."""
    for i in range(len(out)):
        packed = codes = 0
        for byte in range(bits):
            packed |= np.int64(data[np.uintp(i * bits + byte)]) << 8 * byte
        for code in range(8):
            codes |= (packed >> code * bits & (1 << bits) - 1) << 8 * code
        out[i] = codes


@jit
def split_word_rows(words: Array, shifts: Array, mask: int, out: Array) -> None:
    for row in range(len(out)):
        source, target, shift = words[row // len(shifts)], out[row], shifts[row % len(shifts)]
        for i in range(len(target)):
            target[i] = source[i] >> shift & mask


@jit
def scale_runs(
    codes: Array, table: Array, zero: Array, scale: Array, bias: Array, rows: Array, edges: Array, out: Array
) -> None:
    """The factors of group g hold from column `edges[g]` to the next edge."""
    for row in range(len(codes)):
        source, target, at = codes[row], out[row], rows[row]
        for group in range(len(edges) - 1):
            z, s, b = zero[at, group], scale[at, group], bias[at, group]
            for i in range(np.uintp(edges[group]), np.uintp(edges[group + 1])):
                target[i] = _affine(table[source[i]], z, s, b)


@jit
def scale_columns(
    codes: Array, table: Array, zero: Array, scale: Array, bias: Array, rows: Array, groups: Array, out: Array
) -> None:
    """Column i has the factors of `groups[i]`."""
    for row in range(len(codes)):
        source, target = codes[row], out[row]
        z, s, b = zero[rows[row]], scale[rows[row]], bias[rows[row]]
        for i in range(len(target)):
            group = np.uintp(groups[i])
            target[i] = _affine(table[source[i]], z[group], s[group], b[group])
