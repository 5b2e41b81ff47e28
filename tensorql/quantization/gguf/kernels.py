"""Compiled loops decode the commonest GGUF types, and give the bits that the gguf library gives.

Each function decodes the bytes of one block. Importing this loads LLVM.
"""

from __future__ import annotations

from collections.abc import Callable

from tensorql.core.dtypes import dtype_named
from tensorql.jit.arrays import LANES
from tensorql.jit.decode import decode
from tensorql.jit.memory import Memory
from tensorql.jit.routine import RoutineArguments, routine
from tensorql.jit.values import F32, I8, I16, I32, I64, Value, loop, scalar


def _half(block: Memory, at: int) -> Value:
    return decode(block.from_on(at).view(I16)[0], dtype_named("float16"))


def _field(block: Memory, at: int, shift: int, bits: int) -> Value:
    """Return the same bits of a vector of bytes."""
    return (block.vector(at).to(I32, signed=False) >> shift) & ((1 << bits) - 1)


def _q8_0(block: Memory, values: Memory) -> None:
    scale = _half(block, 0)
    for at in range(0, 32, LANES):
        values[at] = block.vector(2 + at).to(F32) * scale


def _q4_0(block: Memory, values: Memory) -> None:
    scale = _half(block, 0)
    for at in range(0, 32, LANES):
        values[at] = (_field(block, 2 + at % 16, at // 16 * 4, 4) - 8).to(F32) * scale


def _with_minima(block: Memory, values: Memory, codes: Callable[[int, int], Value]) -> None:
    """Decode eight groups of 32. Their scales and minima, of 6 bits each, follow the block's two float16."""
    units = _half(block, 0), _half(block, 2)
    for group in range(8):
        pair = [block[first + group % 4].to(I32, signed=False) for first in (4, 8)]
        if group < 4:
            pair = [byte & 63 for byte in pair]
        else:
            low = block[8 + group].to(I32, signed=False)
            pair = [((low >> shift) & 15) | ((byte >> 6) << 4) for shift, byte in zip((0, 4), pair)]
        scale, minimum = (unit * count.to(F32) for unit, count in zip(units, pair))
        for at in range(0, 32, LANES):
            values[32 * group + at] = codes(group, at).to(F32) * scale - minimum


def _nibbles(block: Memory, group: int, at: int) -> Value:
    return _field(block, group // 2 * 32 + at, group % 2 * 4, 4)


def _q4_k(block: Memory, values: Memory) -> None:
    _with_minima(block, values, lambda group, at: _nibbles(block, group, 16 + at))


def _q5_k(block: Memory, values: Memory) -> None:
    def codes(group: int, at: int) -> Value:
        return _nibbles(block, group, 48 + at) | (_field(block, 16 + at, group, 1) << 4)

    _with_minima(block, values, codes)


def _q6_k(block: Memory, values: Memory) -> None:
    unit = _half(block, 208)
    for at in range(0, 256, LANES):
        half, within = divmod(at, 128)
        low = _field(block, 64 * half + within % 64, within // 64 * 4, 4)
        high = _field(block, 128 + 32 * half + within % 32, within // 32 * 2, 2)
        codes = (low | (high << 4)) - 32
        scale = unit * block[192 + at // 16].to(F32)
        values[at] = codes.to(F32) * scale


KERNELS = {"Q8_0": _q8_0, "Q4_0": _q4_0, "Q4_K": _q4_k, "Q5_K": _q5_k, "Q6_K": _q6_k}


@routine
def decode_blocks(arguments: RoutineArguments, type_name: str, block_bytes: int, per_block: int) -> Value:
    n_blocks = arguments.integer()
    blocks = arguments.memory(I8, n_blocks * block_bytes)
    values = arguments.memory(F32, n_blocks * per_block)
    for number in loop(0, n_blocks):
        KERNELS[type_name](blocks.from_on(number * block_bytes), values.from_on(number * per_block))
    return scalar(0, I64)
