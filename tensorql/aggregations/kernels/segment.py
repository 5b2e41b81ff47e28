"""A kernel sees one segment at a time. The loop over segments is around it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from copy import copy

import numpy as np

from tensorql.aggregations.kernels.signature import KernelSignature
from tensorql.aggregations.scale import ORDINARY_EXPONENT
from tensorql.core.dtypes import dtype_named
from tensorql.core.records import dataclass
from tensorql.jit.arrays import LANES, WORDS_PER_ARRAY
from tensorql.jit.decode import carrier, decode, decode_wide, exact_type
from tensorql.jit.memory import Memory, subroutine
from tensorql.jit.routine import RoutineArguments, routine
from tensorql.jit.values import (
    BOOL,
    F32,
    F64,
    I8,
    I32,
    I64,
    Operand,
    Type,
    Value,
    Variable,
    fma,
    full,
    lane_numbers,
    loop,
    lowest_bit,
    minimum,
    scalar,
    when,
    where,
    while_,
)

_MOST_RESULTS = 16


@dataclass(frozen=True)
class Lanes:
    """`Lanes` are some neighbouring elements of each side.

    Those that are masked, or lie past the end, hold zeros.
    """

    at: Value
    ref: Value
    act: Value
    """`ref` and `act` are in the segment's `exact` type."""
    r: Value
    a: Value
    """`r` and `a` are the same as float64. What a kernel does not use is not computed."""
    kept: Value

    def error(self) -> Value:
        return abs(self.a - self.r)

    def zero_if_finite(self) -> Value:
        """Return zero where both sides are finite, and NaN elsewhere."""
        return fma(self.ref, 0, self.act * 0)


def zeros(count: int, element: Type = F64, n_lanes: int = LANES) -> list[Variable]:
    return [Variable(full(0, element, n_lanes)) for _ in range(count)]


def is_finite(value: Value) -> Value:
    return abs(value) < np.inf


@dataclass(frozen=True)
class Call:
    """A `Call` holds what one call of a kernel was given for all its segments."""

    sides: list[Memory]
    mask: Memory | None
    first: Value
    """`first` is the number of the segment that the sides start with."""
    tables: Memory
    """`tables` lists the places of the arrays in the signature."""


class Segment:
    def __init__(self, call: Call, number: Value, signature: KernelSignature) -> None:
        self.number = number
        self.dtypes = signature.dtypes
        self.zeroed = signature.zeroed
        self.exact = F64 if any(exact_type(dtype) == F64 for dtype in self.dtypes) else F32
        self.integer = I64 if self.exact == F64 else I32
        self.arrays = {
            name: call.tables.listed(at, carrier(dtype_named(dtype)))
            for at, (name, dtype) in enumerate(signature.arrays)
        }
        self.is_narrow = all(dtype.is_narrow for dtype in self.dtypes)
        self.sums_in_float32 = self.is_narrow and signature.zeroed == "nothing" and not signature.masked
        self._fields = signature.fields
        self._skips_zeroed = signature.skips_zeroed
        self._single = signature.single
        self.length = self["length"]
        start = self["start"] - self.arrays["start"].part(call.first, 1)[0]
        self._sides = [side.part(start, self.length) for side in call.sides]
        self._mask = call.mask.part(start, self.length) if call.mask else None

    def __getitem__(self, name: str) -> Value:
        """Return this segment's element of an array of the call."""
        at = 0 if name in self._single else self.number
        return self.arrays[name].part(at, 1)[0]

    def write(self, slot: Value | int = 0, n_slots: int = 1, /, **fields: Operand) -> None:
        """Fill one of this segment's `n_slots` records. Fields that are not given stay zero."""
        width = len(self._fields)
        record = self.arrays["out"].part((self.number * n_slots + slot) * width, width)
        for name, value in fields.items():
            assert not (isinstance(value, Value) and value.n_lanes), name
            record[self._fields.index(name)] = value

    def refuse_unless(self, condition: Value) -> None:
        """Leave the segment to numpy. Its records are then ignored."""
        with when(~condition):
            self.arrays["refused"][self.number] = 1

    def apart(
        self, work: Callable[..., Sequence[Value]], start: Value, stop: Value, *more: Value
    ) -> list[Value]:
        """Run `work(part, *more)` as a subroutine that gives floats. It may use only the values of `part`."""
        memories = [*self._sides, self._mask] if self._mask else self._sides
        results = Memory.on_stack(F64, _MOST_RESULTS)
        passed = [results, *(memory.part(start, stop - start) for memory in memories)]
        part = copy(self)
        with subroutine(passed, [stop - start, *more]) as ((out, *own), (part.length, *own_more)):
            part._sides = own[: len(self._sides)]
            part._mask = self._mask and own[-1]
            found = work(part, *own_more)
            for at, value in enumerate(found):
                out[at] = value
        return [results[at] for at in range(len(found))]

    def chunks(self, size: int) -> Iterator[tuple[Value, Value]]:
        for start in loop(0, self.length, size):
            yield start, minimum(start + size, self.length)

    def padded(self, start: Value, length: int) -> list[Memory]:
        """Return that many elements of each side, with zeros past the segment's end."""
        return [side.padded(start, length) for side in self._sides]

    def stored(self, start: Value | int = 0, stop: Value | None = None) -> Iterator[tuple[Value, ...]]:
        """Yield a position, the kept lanes and each side's bits: of whole vectors, and then of the rest.

        A `stop` that is a `Variable` may be lowered to end the loop early.
        """
        stop = self.length if stop is None else stop
        rest = Variable(start)
        for _ in while_(lambda: rest <= stop - LANES):
            at = Value(rest.raw)
            kept = full(1, BOOL) if self._mask is None else self._mask.vector(at) == 0
            yield at, kept, *(side.vector(at) for side in self._sides)
            rest.set(at + LANES)
        with when(rest < stop):
            count = stop - rest
            kept = lane_numbers(I32) < count.to(I32)
            if self._mask is not None:
                kept &= self._mask.partial_vector(rest, count) == 0
            yield rest, kept, *(side.partial_vector(rest, count) for side in self._sides)

    def vectors(
        self, start: Value | int = 0, stop: Value | None = None, as_stored: bool = False
    ) -> Iterator[Lanes]:
        """With `as_stored`, no NaN or inf is zeroed."""
        for at, kept, *stored in self.stored(start, stop):
            ends = [(stored[side], self.dtypes[side]) for side in (0, -1)]
            ref, act = (decode(*end).to(self.exact) for end in ends)
            if self.zeroed == "nothing" or as_stored:
                if self._mask is None:
                    yield Lanes(at, ref, act, decode_wide(*ends[0]), decode_wide(*ends[1]), kept)
                    continue
                shown = kept
            else:
                shown = kept & ~self._is_zeroed(ref, act)
            ref = where(shown, ref, 0)
            act = where(shown, act, 0)
            yield Lanes(at, ref, act, ref.to(F64), act.to(F64), shown if self._skips_zeroed else kept)

    def _is_zeroed(self, ref: Value, act: Value) -> Value:
        if self.zeroed == "inf or NaN":
            return ~(is_finite(ref) & is_finite(act))
        equal = (ref == act) & (abs(ref) == np.inf)
        return equal if self.zeroed == "equal inf" else equal | ((ref != ref) & (act != act))

    def element(self, side: int, at: Value | int) -> Value:
        return decode(self._sides[side][at], self.dtypes[side]).to(F64)

    def n_kept(self, start: Value | int = 0, stop: Value | None = None) -> Value:
        if self._mask is None and not self._skips_zeroed:
            return (self.length if stop is None else stop) - start
        (count,) = zeros(1, I32)
        for lanes in self.vectors(start, stop):
            count += lanes.kept.to(I32)
        return count.sum().to(I64)

    def first(self, test: Callable[[Lanes], Value], start: Value, stop: Value) -> Value:
        """Return the first kept position that passes the test, or `stop`."""
        found = Variable(stop)
        for lanes in self.vectors(start, found):
            flags = (test(lanes) & lanes.kept).flags()
            with when(flags != 0):
                found.set(lanes.at + lowest_bit(flags))
        return found

    def rows(self) -> Iterator[tuple[Value, Value, Value, Value]]:
        """Yield each last-axis row, or part of one: its number, its first column, and its start and stop."""
        width = self["n_columns"]
        with when(width > 0):
            first_row = self["origin"] // width
            first_column = self["origin"] % width
            n_rows = where(self.length > 0, (first_column + self.length + width - 1) // width, 0)
            for number in loop(0, n_rows):
                begin = number * width - first_column
                start = where(number > 0, begin, 0)
                yield first_row + number, start - begin, start, minimum(begin + width, self.length)

    def empty_unless_ordinary(self) -> None:
        """Only 64-bit types hold values whose squares leave float64, or that float64 rounds."""
        if all(dtype.itemsize < 8 for dtype in self.dtypes):
            return
        (odd,) = zeros(1, I64)
        for lanes in self.vectors():
            for size in map(abs, (lanes.ref, lanes.act)):
                within = (size > 2.0**-ORDINARY_EXPONENT) & (size < 2.0**ORDINARY_EXPONENT)
                odd += (~within & (size != 0)).to(I64)
        ordinary = odd.sum() == 0
        self.refuse_unless(ordinary)
        self.length = where(ordinary, self.length, 0)


@routine
def over_segments(
    arguments: RoutineArguments, kernel: Callable[..., None], signature: KernelSignature
) -> Value:
    """Run a kernel on a range of segments, and fail if it refused any of them."""
    first = arguments.integer()
    stop = arguments.integer()
    tables = arguments.memory(I64, WORDS_PER_ARRAY * len(signature.arrays))
    sides = [arguments.memory(carrier(dtype)) for dtype in signature.dtypes]
    mask = arguments.memory(I8) if signature.masked else None
    call = Call(sides, mask, first, tables)
    refused = Variable(scalar(0, I8))
    for number in loop(first, stop):
        segment = Segment(call, number, signature)
        segment.empty_unless_ordinary()
        kernel(segment, *signature.options)
        refused.raise_to(segment["refused"])
    return refused
