"""Many calls of routines, made by one compiled loop. Each call from Python would hand over the GIL.

A program is a matrix of integers with a row for each call: a routine's address, and then its arguments.
"""

from __future__ import annotations

import numpy as np

from tensorql.core.dtypes import Array
from tensorql.core.machine.routine import SIGNATURE, Routine, routine
from tensorql.core.machine.values import I32, I64, Memory, Value, Variable, builder, call, loop, when

_WIDTH = 8


def calls(called: Routine, *arguments: Array | int) -> Array:
    """A row for each element of the arguments, which broadcast."""
    rows = np.zeros((np.broadcast(*arguments).size, _WIDTH), np.int64)
    for column, values in enumerate((called.address, *arguments)):
        rows[:, column] = values
    return rows


def reads(descriptors: Array | int, offsets: Array, addresses: Array, sizes: Array | int) -> Array:
    """Calls that fail if they read less than they ask for."""
    return calls(_read(), descriptors, addresses, sizes, offsets)


def run(program: Array, start: int = 0) -> int:
    """The row of the first call from `start` on that fails, by returning other than 0, or else the length."""
    return _interpret()(program.ctypes.data, start, len(program))


def read_rows(descriptor: int, offsets: Array, rows: Array) -> int:
    """How many rows of a byte matrix were filled before the first short or failed read."""
    addresses = rows.ctypes.data + np.arange(len(rows)) * rows.strides[0]
    return run(reads(descriptor, offsets, addresses, rows.shape[1]))


@routine
def _read(arguments: Memory) -> Value:
    descriptor, address, size, offset = (arguments[number] for number in range(4))
    return call("pread", I64, descriptor.to(I32), address, size, offset) != size


@routine
def _interpret(arguments: Memory) -> Value:
    program = Memory(arguments[0], I64)
    stop = Variable(arguments[2])
    emit = builder.get()
    for number in loop(arguments[1], stop):
        row = program.from_on(number * _WIDTH)
        called = emit.inttoptr(row[0].raw, SIGNATURE.as_pointer())
        with when(Value(emit.call(called, [row.from_on(1).address.raw])) != 0):
            stop.set(number)
    return stop
