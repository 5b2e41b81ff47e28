"""These kernels keep the largest of something."""

from __future__ import annotations

from contextlib import nullcontext

import numpy as np

from tensorql.aggregations.kernels.constants import BELOW_ROUNDING, LARGEST_FACTOR
from tensorql.aggregations.kernels.segment import Segment, is_finite, zeros
from tensorql.core.dtypes import FLOAT32, FLOAT64, DType
from tensorql.jit.decode import carrier
from tensorql.jit.values import (
    F32,
    F64,
    Value,
    Variable,
    fma,
    full,
    intrinsic,
    maximum,
    minimum,
    scalar,
    when,
    where,
    while_,
)


def largest_error(segment: Segment, start: Value | int, stop: Value) -> Value:
    """Return the largest error in a range, or zero where the segment is refused."""
    (largest,) = zeros(1)
    (check,) = zeros(1, segment.exact)
    for lanes in segment.vectors(start, stop):
        largest.raise_to(lanes.error())
        check += lanes.zero_if_finite()
    finite = ~(check != 0).any()
    segment.refuse_unless(finite)
    return where(finite, largest.max(), 0)


def max_error(segment: Segment) -> None:
    segment.write(max=largest_error(segment, 0, segment.length))


def max_relative(segment: Segment) -> None:
    (largest,) = zeros(1)
    (at_zero, check) = zeros(2, segment.exact)
    bar = Variable(full(0, segment.exact))
    for lanes in segment.vectors():
        # For narrow types, float32 can tell the few errors that come near the largest so far.
        is_below = fma(bar, abs(lanes.ref), abs(lanes.act - lanes.ref)) <= 0
        with when((~is_below).any()) if segment.is_narrow else nullcontext():
            divisor = where(lanes.ref == 0, np.inf, abs(lanes.ref))
            largest.raise_to(lanes.error() / divisor.to(F64))
            at_zero.raise_to(where(lanes.ref == 0, abs(lanes.act), 0))
            check += lanes.zero_if_finite()
            bar.set((minimum(largest, LARGEST_FACTOR) * -BELOW_ROUNDING).to(segment.exact))
    segment.refuse_unless(is_finite(check.sum()))
    segment.write(max=largest.max(), at_zero=at_zero.max() > 0)


def max_ulp(segment: Segment, narrow: DType) -> None:
    (farthest,) = zeros(1, segment.integer)
    (check,) = zeros(1, segment.exact)
    for lanes in segment.vectors():
        r = _steps_from_zero(lanes.ref, narrow)
        a = _steps_from_zero(lanes.act, narrow)
        steps = where((lanes.ref.bits ^ lanes.act.bits) < 0, a + r, abs(a - r))
        farthest.set(intrinsic("umax", farthest, steps))
        check += lanes.zero_if_finite()
    segment.refuse_unless(is_finite(check.sum()))
    segment.write(max=farthest.fold(lambda x, y: intrinsic("umax", x, y)).to(F64, signed=False))


def _steps_from_zero(value: Value, narrow: DType) -> Value:
    """Return the bits of the magnitude, once it is rounded to `narrow`."""
    wide = FLOAT32 if value.element == F32 else FLOAT64
    size = abs(value)
    rebias = (narrow.min_exponent - wide.min_exponent) << wide.mantissa_bits
    steps = size.bits - rebias
    dropped = wide.mantissa_bits - narrow.mantissa_bits
    if dropped:
        # Ties go to even.
        below_half = (1 << (dropped - 1)) - 1
        is_odd = (steps >> dropped) & 1
        steps = (steps + below_half + is_odd) >> dropped
    if narrow.min_exponent == wide.min_exponent:
        return steps
    rounder = scalar(2.0 ** (narrow.min_exponent + dropped), value.element)
    return where(size < 2.0**narrow.min_exponent, (size + rounder).bits - rounder.bits, steps)


def bytes_differ(segment: Segment) -> None:
    if segment.dtypes[0] is not segment.dtypes[1]:
        segment.write(max=1)
        return
    changed = Variable(full(0, carrier(segment.dtypes[0])).bits)
    for _, _, ref, act in segment.stored():
        changed.set(changed | (ref.bits ^ act.bits))
    segment.write(max=(changed != 0).any())


def grid(segment: Segment) -> None:
    """Raise the cells of the segment's picture. Those that numpy raises again stay the same."""
    n_rows, n_columns, height, width = (segment[name] for name in ("n_rows", "n_columns", "height", "width"))
    picture = segment.arrays["cells"].from_on(segment["first_cell"])
    for row, column, start, stop in segment.rows():
        cells = picture.from_on(row % n_rows * height // n_rows * width)
        cell = Variable(column * width // n_columns)
        at = Variable(start)
        for _ in while_(lambda: at < stop):  # noqa: B023
            edge = ((cell + 1) * n_columns + width - 1) // width
            end = minimum(start + edge - column, stop)
            cells[cell] = maximum(largest_error(segment, at, end), cells[cell])
            at.set(end)
            cell += 1
