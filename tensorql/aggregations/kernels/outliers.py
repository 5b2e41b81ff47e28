"""This is the kernel of `Outliers`, which `why` uses to say where an error lies."""

from __future__ import annotations

from collections.abc import Callable

from tensorql.aggregations.kernels.segment import Lanes, Segment, is_finite, zeros
from tensorql.jit.memory import Memory
from tensorql.jit.values import (
    F64,
    I32,
    I64,
    LANES,
    Value,
    Variable,
    full,
    lane_numbers,
    loop,
    maximum,
    minimum,
    when,
    where,
    while_,
)

_CRITERIA = ("atol", "rtol", "background")


def _bounds(lanes: Lanes, atol: Value, rtol: Value, background: Value) -> tuple[Value, Value]:
    """Return the errors above which an element is a mismatch, and an outlier."""
    tolerance = atol + rtol * abs(lanes.r)
    return tolerance, maximum(background, tolerance)


def _count_and_sum(part: Segment, *criteria: Value) -> list[Value]:
    n_mismatches, n_outliers = zeros(2, I64, LANES // 2)
    sums = zeros(4, F64, LANES // 2)
    for lanes in part.vectors():
        mismatched, outlier = (lanes.error() > bound for bound in _bounds(lanes, *criteria))
        for count, flags in ((n_mismatches, mismatched), (n_outliers, outlier)):
            count += flags.to(I64).pairs()
        for value, outliers, others in ((lanes.a - lanes.r, *sums[:2]), (lanes.r, *sums[2:])):
            square = value * value
            outliers += where(outlier, square, 0).pairs()
            others += where(outlier, 0, square).pairs()
    return [total.sum() for total in (n_mismatches, n_outliers, *sums)]


def outliers(segment: Segment, n_listed: int) -> None:
    """For each axis, `extents` gets the lowest `n_listed` indices of an outlier, and then the highest."""
    criteria = [segment[name] for name in _CRITERIA]
    first = segment.element(1, 0)
    (n_unequal, n_unlike_first) = zeros(2, segment.integer)
    (largest,) = zeros(1, segment.exact)
    for lanes in segment.vectors():
        n_unequal += (lanes.act != lanes.ref).to(segment.integer)
        n_unlike_first += (lanes.kept & (lanes.act != first.to(segment.exact))).to(segment.integer)
        largest.raise_to(abs(lanes.ref))
    n_mismatches, n_outliers, *sums = segment.apart(_count_and_sum, Variable(0), segment.length, *criteria)
    segment.refuse_unless(is_finite(sums[0] + sums[1]) & (largest.max().to(F64) <= segment["limit"]))
    names = ("outlier_error", "other_error", "outlier_signal", "other_signal")
    segment.write(
        n_outliers=n_outliers,
        n_other_mismatches=n_mismatches - n_outliers,
        n_unequal=n_unequal.sum(),
        varies=n_unlike_first.sum() > 0,
        first_real=first,
        **{name: total / segment["unit"] / segment["unit"] for name, total in zip(names, sums)},
    )
    with when(n_outliers > 0):
        _locate(segment, n_listed, lambda lanes: lanes.error() > _bounds(lanes, *criteria)[1])


def _locate(segment: Segment, n_listed: int, is_outlier: Callable[[Lanes], Value]) -> None:
    """Axes count from the last. Only the parts of a row that could still change its extent are searched."""
    n_axes = segment["n_axes"]
    sizes = segment.arrays["sizes"].from_on(segment.number * n_axes)
    columns = segment.arrays["extents"].from_on(segment.number * n_axes * (n_listed + 1))
    for row, column, start, stop in segment.rows():
        at = Variable(segment.first(is_outlier, start, stop))
        shift = column - start
        with when(at < stop):
            outer = Variable(row)
            for axis in loop(1, n_axes):
                _note(columns.from_on(axis * (n_listed + 1)), n_listed, outer % sizes[axis])
                outer.set(outer // sizes[axis])
            last = Variable(full(-1, I32))
            for lanes in segment.vectors(minimum(maximum(at, columns[n_listed] + 1 - shift), stop), stop):
                last.raise_to(where(is_outlier(lanes) & lanes.kept, lanes.at.to(I32) + lane_numbers(I32), -1))
            with when(last.max() >= 0):
                columns[n_listed] = last.max().to(I64) + shift
            end = minimum(stop, columns[n_listed - 1] - shift)
            for _ in while_(lambda: at < minimum(end, columns[n_listed - 1] - shift)):  # noqa: B023
                _note(columns, n_listed, at + shift)
                at.set(segment.first(is_outlier, at + 1, end))


def _note(extent: Memory, n_listed: int, index: Value) -> None:
    """Insert into the ordered list, whose free places hold a number beyond any index."""
    extent[n_listed] = maximum(index, extent[n_listed])
    carried = Variable(index)
    with when(index < extent[n_listed - 1]):
        n_places = Variable(n_listed)
        for place in loop(0, n_places):
            listed = extent[place]
            n_places.set(where(listed == carried, 0, n_places))
            extent[place] = minimum(listed, carried)
            carried.set(maximum(listed, carried))
