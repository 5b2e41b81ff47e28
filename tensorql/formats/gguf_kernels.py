"""Compiled loops for the commonest GGUF types, which give the bits that the gguf library gives.

Each takes the bytes of whole blocks, and a table of every float16. Importing this imports numba.
"""

# mypy: allow-untyped-calls, allow-untyped-decorators, no-warn-return-any

from __future__ import annotations

import numba
import numpy as np

from tensorql.core.dtypes import Array
from tensorql.core.jit import jit

HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


@numba.njit(fastmath=False)
def _times(scale: float, code: int) -> float:
    return scale * np.float32(code)


@numba.njit(fastmath=False)
def _times_less(scale: float, code: int, least: float) -> float:
    return scale * np.float32(code) - least


@numba.njit(inline="always")
def _half(data: Array, at: int, halves: Array) -> float:
    return halves[np.uintp(data[np.uintp(at)] | data[np.uintp(at + 1)] << 8)]


@numba.njit(inline="always")
def _byte(data: Array, at: int) -> int:
    """An unsigned index spares the test for a negative one, which keeps a loop from vectorising."""
    return np.int32(data[np.uintp(at)])


@numba.njit(inline="always")
def _scale_and_least(data: Array, at: int, group: int, halves: Array) -> tuple[float, float]:
    """Eight pairs of 6 bits lie in the 12 bytes after a block's two float16."""
    scale, least = _byte(data, at + 4 + group % 4), _byte(data, at + 8 + group % 4)
    if group < 4:
        scale, least = scale & 63, least & 63
    else:
        low = _byte(data, at + 8 + group)
        scale, least = low & 15 | scale >> 6 << 4, low >> 4 | least >> 6 << 4
    return _times(_half(data, at, halves), scale), _times(_half(data, at + 2, halves), least)


@jit
def q8_0(data: Array, halves: Array, width: int, out: Array) -> None:
    for block in range(len(data) // 34):
        scale = _half(data, 34 * block, halves)
        for i in range(width):
            out[np.uintp(32 * block + i)] = _times(scale, np.int8(data[np.uintp(34 * block + 2 + i)]))


@jit
def q4_0(data: Array, halves: Array, width: int, out: Array) -> None:
    for block in range(len(data) // 18):
        scale = _half(data, 18 * block, halves)
        for side in range(2):
            for i in range(width // 2):
                code = np.int32((_byte(data, 18 * block + 2 + i) >> 4 * side & 15) - 8)
                out[np.uintp(32 * block + 16 * side + i)] = _times(scale, code)


@jit
def q4_k(data: Array, halves: Array, width: int, out: Array) -> None:
    for block in range(len(data) // 144):
        for group in range(8):
            scale, least = _scale_and_least(data, 144 * block, group, halves)
            source, target, shift = (
                144 * block + 16 + group // 2 * 32,
                256 * block + 32 * group,
                group % 2 * 4,
            )
            for i in range(width):
                out[np.uintp(target + i)] = _times_less(
                    scale, np.uint8(_byte(data, source + i) >> shift & 15), least
                )


@jit
def q5_k(data: Array, halves: Array, width: int, out: Array) -> None:
    for block in range(len(data) // 176):
        for group in range(8):
            scale, least = _scale_and_least(data, 176 * block, group, halves)
            source, target, shift = (
                176 * block + 48 + group // 2 * 32,
                256 * block + 32 * group,
                group % 2 * 4,
            )
            for i in range(width):
                code = (
                    _byte(data, source + i) >> shift & 15
                    | (_byte(data, 176 * block + 16 + i) >> group & 1) << 4
                )
                out[np.uintp(target + i)] = _times_less(scale, np.uint8(code), least)


@jit
def q6_k(data: Array, halves: Array, width: int, out: Array) -> None:
    for block in range(len(data) // 210):
        at = 210 * block
        for group in range(16):
            scale = _times(_half(data, at + 208, halves), np.int8(data[np.uintp(at + 192 + group)]))
            low, high = at + group // 8 * 64 + group % 4 * 16, at + 128 + group // 8 * 32 + group % 2 * 16
            low_shift, high_shift = group % 8 // 4 * 4, group % 8 // 2 * 2
            for i in range(width // 2):
                code = _byte(data, low + i) >> low_shift & 15 | (_byte(data, high + i) >> high_shift & 3) << 4
                out[np.uintp(256 * block + 16 * group + i)] = _times(scale, np.int8(code - 32))


KERNELS = {"Q8_0": q8_0, "Q4_0": q4_0, "Q4_K": q4_k, "Q5_K": q5_k, "Q6_K": q6_k}


def dequantize(type_name: str, data: Array, out: Array) -> None:
    # As a constant, the 32 would have the inner loops unrolled into scalar code before they could vectorise.
    KERNELS[type_name](data, HALVES, 32, out)
