"""The compiled loops that unpack and scale codes. Importing this loads LLVM."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from llvmlite import ir

from tensorql.core.dtypes import DType
from tensorql.core.machine.decode import decode
from tensorql.core.machine.routine import routine
from tensorql.core.machine.values import F32, I8, I32, I64, LANES, Memory, Value, loop, scalar


def _positions(start: Value, stop: Value) -> Iterator[tuple[Value, Callable[[Memory, Value], Value]]]:
    """Whole vectors and then single elements, each with the way to load one."""
    middle = stop - (stop - start) % LANES
    yield from ((at, Memory.vector) for at in loop(start, middle, LANES))
    yield from ((at, Memory.__getitem__) for at in loop(middle, stop))


@routine
def split_bits(arguments: Memory, bits: int, high_first: bool) -> Value:
    """Eight codes take `bits` bytes."""
    data = Memory(arguments[0], I8)
    codes = Memory(arguments[1], I8)
    n_codes = arguments[2]
    word = I32 if bits <= 4 else I64
    shifts = Value(ir.VectorType(word, LANES)([(lane ^ high_first) * bits for lane in range(LANES)]))
    for number in loop(0, n_codes // LANES):
        packed = Memory(data.from_on(number * bits).address, ir.IntType(8 * bits))[0]
        codes[number * LANES] = packed.to(word, signed=False) >> shifts & (1 << bits) - 1
    return scalar(0, I64)


@routine
def split_word_rows(arguments: Memory, bits: int, shifts: Sequence[int]) -> Value:
    words = Memory(arguments[0], I32)
    codes = Memory(arguments[1], I8)
    n_rows = arguments[2]
    width = arguments[3]
    for row in loop(0, n_rows):
        source = words.from_on(row * width)
        for position, shift in enumerate(shifts):
            target = codes.from_on((row * len(shifts) + position) * width)
            for at, load in _positions(scalar(0, I64), width):
                target[at] = load(source, at) >> shift & (1 << bits) - 1
    return scalar(0, I64)


@routine
def scale_codes(arguments: Memory, dtype: DType | None, in_runs: bool) -> Value:
    """Codes of no `dtype` are looked up in the table.

    In runs, the factors of block b hold from column `blocks[b]` to the next such edge. Otherwise column c has
    those of `blocks[c]`. `rows` gives each row of codes its row of the factors.
    """
    codes = Memory(arguments[0], I8)
    rows = Memory(arguments[1], I64)
    blocks = Memory(arguments[2], I64)
    values, table, *factors = (Memory(arguments[number], F32) for number in range(3, 8))
    n_rows, width, n_blocks = (arguments[number] for number in range(8, 11))

    def scaled(code: Value, zero: Value, scale: Value, bias: Value) -> Value:
        value = table[code.to(I64, signed=False)] if dtype is None else decode(code, dtype)
        return (value - zero) * scale + bias

    for row in loop(0, n_rows):
        source = codes.from_on(row * width)
        target = values.from_on(row * width)
        own = [factor.from_on(rows[row] * n_blocks) for factor in factors]
        if not in_runs:
            for at in loop(0, width):
                block = blocks[at]
                target[at] = scaled(source[at], *(factor[block] for factor in own))
            continue
        for block in loop(0, n_blocks):
            shared = [factor[block] for factor in own]
            start = blocks[block]
            stop = blocks[block + 1]
            if dtype is None:
                for at in loop(start, stop):
                    target[at] = scaled(source[at], *shared)
            else:
                for at, load in _positions(start, stop):
                    target[at] = scaled(load(source, at), *shared)
    return scalar(0, I64)
