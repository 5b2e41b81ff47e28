"""One compiled loop makes many calls of routines, since each call from Python would hand over the GIL.

A program is a matrix of integers with a row for each call: a routine's address, and then its arguments.
"""

from __future__ import annotations

import numpy as np

from tensorql.core.dtypes import Array
from tensorql.jit.arrays import ArrayPlace, place_of
from tensorql.jit.memory import return_if_trap
from tensorql.jit.routine import SIGNATURE, Routine, RoutineArguments, unoptimised_routine
from tensorql.jit.values import I8, I32, I64, Value, Variable, builder, call, loop, when

_WIDTH = 12


def calls(called: Routine, *arguments: ArrayPlace | Array | int) -> Array:
    """Return a row for each call. An array of integers gives each call its own, and the rest is shared."""
    words = called.words(arguments)
    rows = np.zeros((np.broadcast(*words).size, _WIDTH), np.int64)
    for column, values in enumerate((called.address, *words)):
        rows[:, column] = values
    return rows


def reads(descriptors: Array | int, offsets: Array, sizes: Array | int, targets: ArrayPlace) -> Array:
    """Return calls that read from files into bytes, and fail if they read less than they ask for."""
    return calls(_read(), descriptors, offsets, sizes, targets)


def run(program: Array, start: int = 0) -> int:
    """Run the calls from `start` on, until one fails by returning other than 0.

    Return the row of that call, or else the length of the program.
    """
    return _interpret()(start, len(program), program)


def read_rows(descriptor: int, offsets: Array, rows: Array) -> int:
    """Return how many rows of a byte matrix were filled before the first short or failed read."""
    n_rows, width = rows.shape
    targets = place_of(rows).from_on(np.arange(n_rows) * width)
    return run(reads(descriptor, offsets, width, targets))


@unoptimised_routine
def _read(arguments: RoutineArguments) -> Value:
    descriptor = arguments.integer()
    offset = arguments.integer()
    size = arguments.integer()
    target = arguments.memory(I8, size)
    return call("pread", I64, descriptor.to(I32), target.start, size, offset) != size


@unoptimised_routine
def _interpret(arguments: RoutineArguments) -> Value:
    start = arguments.integer()
    stop = Variable(arguments.integer())
    program = arguments.memory(I64, stop * _WIDTH)
    emit = builder.get()
    for number in loop(start, stop):
        row = program.part(number * _WIDTH, _WIDTH)
        called = emit.inttoptr(row[0].raw, SIGNATURE.as_pointer())
        result = Value(emit.call(called, [row.from_on(1).start.raw]))
        return_if_trap(result)
        with when(result != 0):
            stop.set(number)
    return stop
