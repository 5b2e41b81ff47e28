"""These are the kernels of `Differences` and `Details`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from tensorql.aggregations.kernels.constants import (
    ALIKE_ENERGY,
    BELOW_ROUNDING,
    LARGEST_FACTOR,
    LEAST_SQUARES,
)
from tensorql.aggregations.kernels.maxima import largest_error
from tensorql.aggregations.kernels.narrow import places_of_error, sums_in_float32
from tensorql.aggregations.kernels.segment import Lanes, Segment, is_finite, zeros
from tensorql.aggregations.tolerance import ORDINARY_SIZE
from tensorql.core.boxes import BLOCK
from tensorql.jit.arrays import LANES
from tensorql.jit.memory import Memory
from tensorql.jit.routine import float32_lanes
from tensorql.jit.values import (
    BOOL,
    F32,
    F64,
    I32,
    I64,
    Value,
    Variable,
    fma,
    maximum,
    minimum,
    scalar,
    when,
    where,
)

_CHUNK = 4096  # Only the chunk with the largest error is searched for its position.


def _mismatches(lanes: Lanes, atol: Value, rtol: Value) -> Value:
    """The bound is rounded twice, as numpy does, so that both count the same elements."""
    return lanes.error() > atol + rtol * abs(lanes.r)


def _chunk_sums(chunk: Segment, rtol: Value | None = None, *, sized: bool) -> list[Value]:
    """This loop serves wide types. Its time follows its instructions, and it just fits 16 registers."""
    dd, rr, aa = zeros(3)
    abs_d, abs_r, largest, excess = zeros(4, F64, LANES // 2)
    for lanes in chunk.vectors():
        aa.add_product(lanes.a, lanes.a)  # In this order, each value is done with before the next is made.
        rr.add_product(lanes.r, lanes.r)
        d = lanes.a - lanes.r
        dd.add_product(d, d)
        if sized:
            abs_r += abs(lanes.r).pairs()
        if rtol is not None:
            excess.raise_to(fma(-rtol, abs(lanes.r), abs(d)).pairs(maximum))
        largest.raise_to(abs(d).pairs(maximum))
        abs_d += abs(d).pairs()
    return [
        abs_d.sum(),
        abs_r.sum(),
        dd.sum(),
        rr.sum(),
        aa.sum(),
        largest.max(),
        (largest if rtol is None else excess).max(),
    ]


def _narrow_chunk_sums(chunk: Segment, rtol: Value | None = None, *, sized: bool) -> list[Value]:
    """Do the same in float32, where the largest error may be rounded."""
    largest, excess = zeros(2, F32, float32_lanes())
    slack = None if rtol is None else -minimum(rtol, LARGEST_FACTOR).to(F32)

    def visit(r: Value, a: Value, sums: Sequence[Variable]) -> None:
        abs_d, dd, rr, aa, abs_r = sums
        aa.add_product(a, a)
        rr.add_product(r, r)
        error = abs(a - r)
        dd.add_product(error, error)
        abs_d += error
        _raise_magnitude(largest, error)
        if sized:
            abs_r += abs(r)
        if slack is not None:
            _raise_magnitude(excess, fma(slack, abs(r), error))

    abs_d, dd, rr, aa, abs_r = sums_in_float32(chunk, 5, visit)
    return [abs_d, abs_r, dd, rr, aa, largest.max(), (largest if rtol is None else excess).max()]


def _raise_magnitude(largest: Variable, value: Value) -> None:
    """Floats that are not negative are ordered as their bits are, and integers compare in fewer cycles."""
    largest.set(maximum(value.bits, largest.bits).view(F32))


def _equal_chunk_sums(chunk: Segment) -> list[Value]:
    """Return whether any bits differ, and the two sums that are not zero if none do."""
    (changed,) = zeros(1, I32, float32_lanes())

    def visit(r: Value, a: Value, sums: Sequence[Variable]) -> None:
        abs_r, rr = sums
        changed.set(changed | (r.bits ^ a.bits))
        abs_r += abs(r)
        rr.add_product(r, r)

    sums = sums_in_float32(chunk, 2, visit)
    return [(changed != 0).any(), *sums]


def _largest_magnitude(segment: Segment, side: int, start: Value | int, stop: Value) -> Value:
    (largest,) = zeros(1, segment.exact)
    for lanes in segment.vectors(start, stop):
        largest.raise_to(abs((lanes.ref, lanes.act)[side]))
    return largest.max().to(F64)


class _Sums:
    def __init__(self, in_float32: bool) -> None:
        self.abs_d, self.abs_r, self.dd, self.rr, self.aa, self.chunk_max = (Variable(0.0) for _ in range(6))
        self._of_chunk = _narrow_chunk_sums if in_float32 else _chunk_sums

    def add(self, segment: Segment, start: Value, stop: Value, *rtol: Value, sized: bool = True) -> Value:
        """Add to the sums.

        Return the largest error, each less `rtol` times its reference if that is given.
        """
        *parts, largest, excess = segment.apart(partial(self._of_chunk, sized=sized), start, stop, *rtol)
        for total, part in zip((self.abs_d, self.abs_r, self.dd, self.rr, self.aa), parts):
            total += part
        self.chunk_max.set(largest)
        return excess

    def add_if_equal(self, segment: Segment, start: Value, stop: Value) -> Value:
        """Return whether the chunk is equal, and so has been added."""
        changed, abs_r, rr = segment.apart(_equal_chunk_sums, start, stop)
        with when(changed == 0):
            self.abs_r += abs_r
            self.rr += rr
            self.aa += rr
        return changed == 0

    def refuse_beyond_float32(self, segment: Segment, max_d: Value) -> None:
        """The kernel's form for NaN and inf then takes the segment, in float64."""
        segment.refuse_unless(is_finite(self.rr + self.aa) & ((self.dd >= LEAST_SQUARES) | (max_d <= 0)))
        for side, squares in enumerate((self.rr, self.aa)):
            with when(squares < LEAST_SQUARES):
                segment.refuse_unless(_largest_magnitude(segment, side, 0, segment.length) == 0)

    def dot_product(self, segment: Segment) -> Value:
        """It follows from the other sums, unless one side's would drown the other's."""
        total = Variable((self.rr + self.aa - self.dd) / 2)
        with when((self.rr > ALIKE_ENERGY * self.aa) | (self.aa > ALIKE_ENERGY * self.rr)):
            (ra,) = zeros(1)
            for lanes in segment.vectors():
                ra.add_product(lanes.r, lanes.a)
            total.set(ra.sum())
        return total


class _WorstChunk:
    """This finds the first chunk with the largest error."""

    def __init__(self) -> None:
        self.max_d = Variable(-1.0)
        self.start = Variable(0)
        self.stop = Variable(0)
        self._maxima = Memory.on_stack(F64, BLOCK // _CHUNK)

    def see(self, segment: Segment, largest: Value, start: Value, stop: Value) -> None:
        self._maxima.part(start // _CHUNK, 1)[0] = largest
        with when(largest > self.max_d), when(segment.n_kept(start, stop) > 0):
            self.max_d.set(largest)
            self.start.set(start)
            self.stop.set(stop)

    def make_exact(self, segment: Segment) -> None:
        """Rounding keeps the order of errors, so the largest is among those that round to the largest."""
        rounded = Value(self.max_d.raw)
        with when(rounded > 0):
            self.max_d.set(0)
            for start, stop in segment.chunks(_CHUNK):
                with when(self._maxima[start // _CHUNK] == rounded):
                    for first, last in places_of_error(segment, start, stop, rounded.to(F32)):
                        self._see_exactly(segment, first, last)

    def _see_exactly(self, segment: Segment, start: Value, stop: Value) -> None:
        largest = largest_error(segment, start, stop)
        with when(largest > self.max_d):
            self.max_d.set(largest)
            self.start.set(start)
            self.stop.set(stop)


def differences(segment: Segment) -> None:
    """Chunks are screened for a mismatch while there are errors beyond `atol` and none has been found."""
    atol = segment["atol"]
    rtol = segment["rtol"]
    in_float32 = segment.sums_in_float32
    sums = _Sums(in_float32)
    worst_chunk = _WorstChunk()
    mismatched = Variable(scalar(0, BOOL))
    screens = Variable(scalar(1, BOOL))
    is_equal = Variable(scalar(in_float32, BOOL))
    excess = Variable(0.0)
    size_max = Variable(0.0)
    for start, stop in segment.chunks(_CHUNK):
        if in_float32:
            with when(is_equal):
                is_equal.set(sums.add_if_equal(segment, start, stop))
        with when(~is_equal & screens):
            excess.set(sums.add(segment, start, stop, rtol * BELOW_ROUNDING))
        with when(~is_equal & ~screens & ~mismatched):
            excess.set(sums.add(segment, start, stop))
        with when(mismatched):
            sums.add(segment, start, stop, sized=False)
        with when(~mismatched & (excess > atol * BELOW_ROUNDING)):
            mismatched.set(segment.first(lambda lanes: _mismatches(lanes, atol, rtol), start, stop) < stop)
        with when(~mismatched & (size_max < ORDINARY_SIZE)):
            size_max.raise_to(_largest_magnitude(segment, 0, start, stop))
        screens.set(~mismatched & (is_equal | (sums.chunk_max > atol)))
        worst_chunk.see(segment, sums.chunk_max, start, stop)
    segment.refuse_unless(is_finite(sums.dd))
    if in_float32:
        sums.refuse_beyond_float32(segment, worst_chunk.max_d)
        worst_chunk.make_exact(segment)
    max_d = worst_chunk.max_d
    worst = segment.first(lambda lanes: lanes.error() == max_d, worst_chunk.start, worst_chunk.stop)
    worst = where(worst < worst_chunk.stop, worst, 0)
    n_compared = segment.n_kept()
    segment.write(
        n_compared=n_compared,
        n_masked=segment.length - n_compared,
        mismatched=mismatched,
        max_d=maximum(max_d, 0),
        scale_r=sums.rr > 0,  # A scale only picks the units, and any ordinary magnitude picks the same.
        scale_a=sums.aa > 0,
        sum_abs_d=sums.abs_d,
        size_sum=sums.abs_r,
        size_max=minimum(size_max, ORDINARY_SIZE),
        sum_dd=sums.dd,
        sum_rr=sums.rr,
        sum_aa=sums.aa,
        sum_ra=sums.dot_product(segment),
        worst_at=worst,
        ref_value=segment.element(0, worst),
        act_value=segment.element(1, worst),
    )


def _detail_sums(part: Segment, atol: Value, rtol: Value) -> list[Value]:
    (n_diff,) = zeros(1, part.integer)
    (n_mismatch,) = zeros(1, I64, LANES // 2)
    max_r, max_a = zeros(2, part.exact)
    sum_d, sum_abs_r, sum_tolerated = zeros(3, F64, LANES // 2)
    for lanes in part.vectors():
        n_diff += (lanes.ref != lanes.act).to(part.integer)
        max_a.raise_to(abs(lanes.act))
        max_r.raise_to(abs(lanes.ref))
        r = lanes.ref.to(F64)
        d = lanes.act.to(F64) - r
        size = abs(r)
        sum_d += d.pairs()
        sum_abs_r += size.pairs()
        beyond = abs(d) > atol + rtol * size
        n_mismatch += beyond.to(I64).pairs()
        sum_tolerated += where(beyond, 0, abs(d)).pairs()
    sums = (n_diff, n_mismatch, sum_d, sum_abs_r, sum_tolerated)
    return [max_r.max(), max_a.max(), *(total.sum() for total in sums)]


def details(segment: Segment) -> None:
    found = segment.apart(_detail_sums, Variable(0), segment.length, segment["atol"], segment["rtol"])
    names = ("max_r", "max_a", "n_diff", "n_mismatch", "sum_d", "sum_abs_r", "sum_tolerated")
    fields = dict(zip(names, found))
    segment.refuse_unless(is_finite(fields["sum_d"]))
    segment.write(scale_d=fields["n_diff"] > 0, **fields)
