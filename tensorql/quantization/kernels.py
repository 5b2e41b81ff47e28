"""Compiled loops unpack and scale codes. Importing this loads LLVM."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from tensorql.core.dtypes import DType
from tensorql.jit.arrays import LANES
from tensorql.jit.decode import INTEGERS, decode
from tensorql.jit.llvm import ir
from tensorql.jit.memory import Memory
from tensorql.jit.routine import RoutineArguments, routine
from tensorql.jit.values import F32, I8, I32, I64, Value, loop, scalar


def _positions(start: Value, stop: Value) -> Iterator[tuple[Value, Callable[[Memory, Value], Value]]]:
    """Yield the positions of whole vectors and then of single elements, each with the way to load one."""
    middle = stop - (stop - start) % LANES
    for at in loop(start, middle, LANES):
        yield at, Memory.vector
    for at in loop(middle, stop):
        yield at, Memory.__getitem__


@routine
def split_bits(arguments: RoutineArguments, bits: int, high_first: bool) -> Value:
    """Unpack groups of eight codes, each of which takes `bits` bytes."""
    n_groups = arguments.integer()
    data = arguments.memory(I8, n_groups * bits)
    codes = arguments.memory(I8, n_groups * LANES)
    word = I32 if bits <= 4 else I64
    shifts = Value(ir.VectorType(word, LANES)([(lane ^ high_first) * bits for lane in range(LANES)]))
    mask = (1 << bits) - 1
    for number in loop(0, n_groups):
        packed = data.from_on(number * bits).view(ir.IntType(8 * bits))[0]
        codes[number * LANES] = (packed.to(word, signed=False) >> shifts) & mask
    return scalar(0, I64)


@routine
def split_word_rows(arguments: RoutineArguments, word_size: int, bits: int) -> Value:
    """Unpack each row of words into a row of codes for each shift."""
    word = INTEGERS[word_size]
    n_rows = arguments.integer()
    width = arguments.integer()
    shifts = arguments.memory(I64)
    words = arguments.memory(word, n_rows * width)
    codes = arguments.memory(I8, n_rows * shifts.length * width)
    mask = (1 << bits) - 1
    for row in loop(0, n_rows):
        source = words.from_on(row * width)
        for position in loop(0, shifts.length):
            shift = shifts[position].to(word)
            target = codes.from_on((row * shifts.length + position) * width)
            for at, load in _positions(scalar(0, I64), width):
                target[at] = (load(source, at) >> shift) & mask
    return scalar(0, I64)


@routine
def scale_codes(arguments: RoutineArguments, dtype: DType | None, in_runs: bool) -> Value:
    """Compute `(code - zero) * scale + bias`. Codes of no `dtype` are looked up in a table first.

    In runs, the factors of block b hold from column `blocks[b]` to the next such edge. Otherwise column c has
    those of `blocks[c]`. `rows` gives each row of codes its row of the factors.
    """
    n_rows = arguments.integer()
    width = arguments.integer()
    n_blocks = arguments.integer()
    codes = arguments.memory(I8, n_rows * width)
    values = arguments.memory(F32, n_rows * width)
    rows = arguments.memory(I64, n_rows)
    blocks = arguments.memory(I64, n_blocks + 1 if in_runs else width)
    zeros = arguments.memory(F32)
    scales = arguments.memory(F32)
    biases = arguments.memory(F32)
    table = arguments.memory(F32, 256 if dtype is None else 0)

    def scaled(code: Value, zero: Value, scale: Value, bias: Value) -> Value:
        value = table[code.to(I64, signed=False)] if dtype is None else decode(code, dtype)
        return (value - zero) * scale + bias

    for row in loop(0, n_rows):
        source = codes.from_on(row * width)
        target = values.from_on(row * width)
        factors = [matrix.part(rows[row] * n_blocks, n_blocks) for matrix in (zeros, scales, biases)]
        if not in_runs:
            for at in loop(0, width):
                block = blocks[at]
                target[at] = scaled(source[at], *(factor[block] for factor in factors))
            continue
        for block in loop(0, n_blocks):
            shared = [factor[block] for factor in factors]
            start = blocks[block]
            stop = blocks[block + 1]
            if dtype is None:
                for at in loop(start, stop):
                    target[at] = scaled(source[at], *shared)
            else:
                for at, load in _positions(start, stop):
                    target[at] = scaled(load(source, at), *shared)
    return scalar(0, I64)
