"""Types of 16 bits or fewer are summed in float32, which takes a third of the instructions.

A lane adds only `_TERMS` terms before it passes their sum on to float64, which keeps a sum within 1e-6.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import reduce

from tensorql.aggregations.kernels.segment import Segment, zeros
from tensorql.core.dtypes import DType
from tensorql.jit.decode import decode
from tensorql.jit.memory import Memory
from tensorql.jit.routine import float32_lanes
from tensorql.jit.values import F32, F64, I32, Value, Variable, loop, maximum, minimum, when

_TERMS = 16
_SEARCHED_AT_ONCE = 4

Visit = Callable[[Value, Value, Sequence[Variable]], None]
"""It is given some values of the reference and of the actual, and adds to each sum."""


def sums_in_float32(part: Segment, n_sums: int, visit: Visit) -> list[Value]:
    """Return the sums over all the elements, which come in no particular order, and then some zeros."""
    width = float32_lanes()
    group = 2 * width * _TERMS
    totals = zeros(n_sums, F64, width // 2)
    for start in loop(0, part.length, group):
        sides = part.padded(start, group)
        # Two sets of sums take turns, so that an addition need not wait for the one before.
        first, second = (zeros(n_sums, F32, width) for _ in range(2))
        for at in loop(0, group, 2 * width):
            for (ref, act), sums in zip(_two_vectors(sides, part.dtypes, at, width), (first, second)):
                visit(ref, act, sums)
        for total, *halves in zip(totals, first, second):
            total += (halves[0] + halves[1]).to(F64).pairs()
    return [total.sum() for total in totals]


def places_of_error(
    segment: Segment, start: Value, stop: Value, error: Value
) -> Iterator[tuple[Value, Value]]:
    """Yield the short ranges in which some error is this large in float32."""
    width = float32_lanes()
    step = 2 * width * _SEARCHED_AT_ONCE
    for first in loop(start, stop, step):
        sides = segment.padded(first, step)
        pairs = (
            pair
            for at in range(0, step, 2 * width)
            for pair in _two_vectors(sides, segment.dtypes, at, width)
        )
        largest = reduce(maximum, (abs(act - ref).bits for ref, act in pairs))
        with when((largest >= error.bits).any()):
            yield first, minimum(first + step, stop)


def _two_vectors(
    sides: Sequence[Memory], dtypes: Sequence[DType], at: Value | int, width: int
) -> Iterator[list[Value]]:
    if all(dtype.name == "bfloat16" for dtype in dtypes):
        # A word holds two values, and one instruction makes a float32 of either.
        words = [side.vector(at, 2 * width).view(I32) for side in sides]
        yield [(word << 16).view(F32) for word in words]
        yield [(word & -(1 << 16)).view(F32) for word in words]
        return
    for offset in (0, width):
        yield [decode(side.vector(at + offset, width), dtype) for side, dtype in zip(sides, dtypes)]
