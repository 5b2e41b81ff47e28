"""Routines reach memory only through a `Memory`, which knows its length.

The sizes of arguments, and each `part`, are always checked. Single indices are checked only while the
environment variable `TENSORQL_CHECK_BOUNDS` is 1, as it is in the tests, because that slows the inner loops.
A check that fails makes the routine return a *trap*, which is a negative number.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tensorql.jit.arrays import LANES, WORDS_PER_ARRAY
from tensorql.jit.llvm import ir
from tensorql.jit.values import (
    I32,
    I64,
    Operand,
    Type,
    Value,
    Variable,
    allocate,
    as_value,
    bits_of,
    builder,
    call,
    full,
    loop,
    maximum,
    scalar,
    shaped,
    when,
    writing,
)

WRONG_SIZE = -1
BAD_INDEX = -2


def checks_bounds() -> bool:
    return os.environ.get("TENSORQL_CHECK_BOUNDS") == "1"


def return_if_trap(result: Value) -> None:
    """Pass on the trap of a routine that was called."""
    _return_if(result < 0, result)


def _return_if(condition: Value, result: Value) -> None:
    emit = builder.get()
    with emit.if_then(condition.raw, likely=False):
        emit.ret(result.raw)


class Memory:
    """A `Memory` holds elements of one type, between two addresses. They need not be aligned."""

    def __init__(self, start: Value, end: Value, element: Type) -> None:
        self.start = start
        self.end = end
        self.element = element
        self._itemsize = bits_of(element) // 8
        self._first = builder.get().inttoptr(start.raw, element.as_pointer())

    @staticmethod
    def on_stack(element: Type, length: int) -> Memory:
        start = Value(builder.get().ptrtoint(allocate(element, length), I64))
        return Memory(start, start + length * bits_of(element) // 8, element)

    @property
    def length(self) -> Value:
        return maximum(self.end - self.start, 0) // self._itemsize

    def __getitem__(self, at: Value | int) -> Value:
        return Value(builder.get().load(self._pointer(at, 0), align=1))

    def __setitem__(self, at: Value | int, value: Operand) -> None:
        value = as_value(value, self.element).to(self.element)
        builder.get().store(value.raw, self._pointer(at, value.n_lanes), align=1)

    def vector(self, at: Value | int, n_lanes: int = LANES) -> Value:
        return Value(builder.get().load(self._pointer(at, n_lanes), align=1))

    def padded(self, at: Value, length: int) -> Memory:
        """Return `length` elements from `at` on. Where fewer are left, that is a copy which ends in zeros."""
        rest = self.from_on(at)
        start = Variable(rest.start)
        with when(rest.length < length):
            copy = Memory.on_stack(self.element, length)
            call("memset", I64, copy.start, scalar(0, I32), copy.end - copy.start)
            call("memcpy", I64, copy.start, rest.start, rest.length * self._itemsize)
            start.set(copy.start)
        return Memory(Value(start.raw), start + length * self._itemsize, self.element)

    def partial_vector(self, at: Value, count: Value) -> Value:
        """Only `count` elements are read. The other lanes are zero."""
        padded = Memory.on_stack(self.element, LANES)
        padded[0] = full(0, self.element)
        for lane in loop(0, count):
            padded[lane] = self[at + lane]
        return padded.vector(0)

    def from_on(self, at: Value | int) -> Memory:
        if checks_bounds():
            self._require(at, 0, BAD_INDEX)
        return Memory(self.start + at * self._itemsize, self.end, self.element)

    def part(self, at: Value | int, length: Value | int) -> Memory:
        """Return `length` elements from `at` on. The routine always traps if they are not all there."""
        self._require(at, length, WRONG_SIZE)
        start = self.start + at * self._itemsize
        return Memory(start, start + length * self._itemsize, self.element)

    def view(self, element: Type) -> Memory:
        """Return the same bytes as elements of another type."""
        return Memory(self.start, self.end, element)

    def listed(self, number: int, element: Type) -> Memory:
        """Return one of the arrays whose places this lists."""
        at = number * WORDS_PER_ARRAY
        return Memory(self[at], self[at + 1], element)

    def _pointer(self, at: Value | int, n_lanes: int) -> Any:
        if checks_bounds():
            self._require(at, max(n_lanes, 1), BAD_INDEX)
        emit = builder.get()
        pointer = emit.gep(self._first, [as_value(at, I64).raw])
        return emit.bitcast(pointer, shaped(self.element, n_lanes).as_pointer())

    def _require(self, at: Value | int, count: Value | int, trap: int) -> None:
        first = as_value(at, I64).to(I64)
        n_elements = as_value(count, I64).to(I64)
        is_outside = (first < 0) | (n_elements < 0) | (first > self.length - n_elements)
        _return_if(is_outside, scalar(trap, I64))


@contextmanager
def subroutine(
    memories: Sequence[Memory], values: Sequence[Value]
) -> Iterator[tuple[list[Memory], list[Value]]]:
    """The body becomes a function that is called here. It may use only the copies that are yielded.

    Around an inner loop, that keeps the outer loop's values from taking its registers.
    """
    module = builder.get().module
    passed = [*(memory.start for memory in memories), *(memory.end for memory in memories), *values]
    raws = [value.raw for value in passed]
    signature = ir.FunctionType(I64, [raw.type for raw in raws])
    function = ir.Function(module, signature, module.get_unique_name("subroutine"))
    function.attributes.add("noinline")
    with writing(function) as arguments:
        starts = arguments[: len(memories)]
        ends = arguments[len(memories) : 2 * len(memories)]
        copies = [Memory(start, end, memory.element) for start, end, memory in zip(starts, ends, memories)]
        yield copies, arguments[2 * len(memories) :]
        builder.get().ret(I64(0))
    return_if_trap(Value(builder.get().call(function, raws)))
