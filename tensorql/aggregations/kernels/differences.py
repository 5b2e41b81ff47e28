"""These are the kernels of `Differences` and `Details`."""

from __future__ import annotations

from functools import partial

from tensorql.aggregations.kernels.segment import Lanes, Segment, is_finite, zeros
from tensorql.aggregations.tolerance import ORDINARY_SIZE
from tensorql.jit.values import (
    BOOL,
    F64,
    I64,
    LANES,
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
_BELOW_ROUNDING = 1 - 2.0**-20
_ALIKE_ENERGY = 16


def _mismatches(lanes: Lanes, atol: Value, rtol: Value) -> Value:
    """The bound is rounded twice, as numpy does, so that both count the same elements."""
    return lanes.error() > atol + rtol * abs(lanes.r)


def _chunk_sums(chunk: Segment, rtol: Value | None = None, *, sized: bool) -> list[Value]:
    """This loop is behind every `diff`. Its time follows its instructions, and it just fits 16 registers."""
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


def _largest_reference(segment: Segment, start: Value, stop: Value) -> Value:
    (largest,) = zeros(1, segment.exact)
    for lanes in segment.vectors(start, stop):
        largest.raise_to(abs(lanes.ref))
    return largest.max().to(F64)


class _Sums:
    def __init__(self) -> None:
        self.abs_d, self.abs_r, self.dd, self.rr, self.aa, self.chunk_max = (Variable(0.0) for _ in range(6))

    def add(self, segment: Segment, start: Value, stop: Value, *rtol: Value, sized: bool = True) -> Value:
        """Add to the sums.

        Return the largest error, each less `rtol` times its reference if that is given.
        """
        *parts, largest, excess = segment.apart(partial(_chunk_sums, sized=sized), start, stop, *rtol)
        for total, part in zip((self.abs_d, self.abs_r, self.dd, self.rr, self.aa), parts):
            total += part
        self.chunk_max.set(largest)
        return excess

    def dot_product(self, segment: Segment) -> Value:
        """It follows from the other sums, unless one side's would drown the other's."""
        total = Variable((self.rr + self.aa - self.dd) / 2)
        with when((self.rr > _ALIKE_ENERGY * self.aa) | (self.aa > _ALIKE_ENERGY * self.rr)):
            (ra,) = zeros(1)
            for lanes in segment.vectors():
                ra.add_product(lanes.r, lanes.a)
            total.set(ra.sum())
        return total


def differences(segment: Segment) -> None:
    """Chunks are screened for a mismatch while there are errors beyond `atol` and none has been found."""
    atol = segment["atol"]
    rtol = segment["rtol"]
    sums = _Sums()
    max_d = Variable(-1.0)
    worst_start = Variable(0)
    worst_stop = Variable(0)
    mismatched = Variable(scalar(0, BOOL))
    screens = Variable(scalar(1, BOOL))
    excess = Variable(0.0)
    size_max = Variable(0.0)
    for start, stop in segment.chunks(_CHUNK):
        with when(screens):
            excess.set(sums.add(segment, start, stop, rtol * _BELOW_ROUNDING))
        with when(~screens & ~mismatched):
            excess.set(sums.add(segment, start, stop))
        with when(mismatched):
            sums.add(segment, start, stop, sized=False)
        with when(~mismatched & (excess > atol * _BELOW_ROUNDING)):
            mismatched.set(segment.first(lambda lanes: _mismatches(lanes, atol, rtol), start, stop) < stop)
        with when(~mismatched & (size_max < ORDINARY_SIZE)):
            size_max.raise_to(_largest_reference(segment, start, stop))
        screens.set(~mismatched & (sums.chunk_max > atol))
        with when(sums.chunk_max > max_d), when(segment.n_kept(start, stop) > 0):
            max_d.set(sums.chunk_max)
            worst_start.set(start)
            worst_stop.set(stop)
    segment.refuse_unless(is_finite(sums.dd))
    worst = segment.first(lambda lanes: lanes.error() == max_d, worst_start, worst_stop)
    worst = where(worst < worst_stop, worst, 0)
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
