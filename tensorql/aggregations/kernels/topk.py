"""This is the kernel of `TopK`. It keeps one ordered list, `best`, for all the segments of a call."""

from __future__ import annotations

from tensorql.aggregations.kernels.constants import ENTRY
from tensorql.aggregations.kernels.maxima import largest_error
from tensorql.aggregations.kernels.segment import Segment
from tensorql.core.boxes import BLOCK
from tensorql.jit.memory import Memory
from tensorql.jit.values import F64, Value, Variable, loop, minimum, when, where, while_

_STRETCH = 1024


def _comes_before(key: list[Value], entry: Memory) -> Value:
    """Order by the larger error, then the lower id, then the earlier element."""
    error, row, element = key
    earlier = (row < entry[1]) | ((row == entry[1]) & (element < entry[2]))
    return (error > entry[0]) | ((error == entry[0]) & (error > 0) & earlier)


def top_errors(segment: Segment) -> None:
    """Stretches are searched in the order of their largest errors, until one has nothing for the list."""
    maxima = Memory.on_stack(F64, BLOCK // _STRETCH)
    n_stretches = Variable(0)
    for start, stop in segment.chunks(_STRETCH):
        maxima[n_stretches] = largest_error(segment, start, stop)
        n_stretches += 1
    last = segment.arrays["best"].from_on((segment["count"] - 1) * len(ENTRY))
    n_turns = Variable(where((segment["refused"] == 0) & (segment["wanted"] != 0), n_stretches, 0))
    for _ in loop(0, n_turns):
        top = Variable(0)
        for number in loop(1, n_stretches):
            top.set(where(maxima[number] > maxima[top], number, top))
        promising = _comes_before(_key(segment, maxima[top], top * _STRETCH), last)
        n_turns.set(where(promising, n_turns, 0))
        with when(promising):
            maxima[top] = 0
            _search(segment, top * _STRETCH, minimum((top + 1) * _STRETCH, segment.length), last)


def _key(segment: Segment, error: Value, at: Value) -> list[Value]:
    return [error, segment["id"].to(F64), (segment["start"] + at).to(F64)]


def _search(segment: Segment, start: Value, stop: Value, last: Memory) -> None:
    at = Variable(start)
    for _ in while_(lambda: at < stop):
        at.set(segment.first(lambda lanes: (lanes.error() >= last[0]) & (lanes.error() > 0), at, stop))
        with when(at < stop):
            r = segment.element(0, at)
            a = segment.element(1, at)
            key = _key(segment, abs(a - r), at)
            with when(_comes_before(key, last)):
                _insert(segment, key, [r, a])
        at.set(at + 1)


def _insert(segment: Segment, key: list[Value], values: list[Value]) -> None:
    best = segment.arrays["best"]
    width = len(ENTRY)
    place = Variable(segment["count"] - 1)

    def above() -> Memory:
        return best.from_on(where(place > 0, place - 1, 0) * width)

    for _ in while_(lambda: (place > 0) & _comes_before(key, above())):
        for field in range(width):
            best[place * width + field] = above()[field]
        place.set(place - 1)
    for field, value in enumerate([*key, *values]):
        best[place * width + field] = value
