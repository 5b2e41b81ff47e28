"""These are the kernels of the metrics over last-axis rows.

A segment has three records: the end of a row that began earlier, the totals of its whole rows, and the
start of a row that goes on.
"""

from __future__ import annotations

from math import factorial, log

import numpy as np

from tensorql.aggregations.kernels.constants import KL_UNIT, RECORDS_PER_SEGMENT, SHIFT_ROUNDING, TOTAL
from tensorql.aggregations.kernels.segment import Segment, is_finite, zeros
from tensorql.jit.decode import ROUNDER
from tensorql.jit.values import (
    F64,
    I64,
    Operand,
    Value,
    Variable,
    call,
    fma,
    full,
    intrinsic,
    maximum,
    when,
    where,
)

_LN2_HIGH = float(np.float32(log(2)))  # Short, so that its multiples are exact.
_LN2_LOW = -1.904654299957768e-09
_LEAST_EXPONENT = -700.0
_SERIES_REACH = log(2) / 2
_LOST_DIGITS = 1e-4
_DEGREE = 12
_NARROW_DEGREE = 10
"""Within `_SERIES_REACH`, Taylor's series to these degrees is good to 1e-14 and to 1e-11."""


def _is_whole(segment: Segment, row: Value, start: Value, stop: Value, **state: Operand) -> Value:
    """Return whether the row is whole. If it is not, its state is recorded."""
    whole = stop - start == segment["n_columns"]
    with when(~whole):
        bookkeeping = {"row": row, "seen": stop - start, "length": segment["n_columns"]}
        segment.write((start > 0).to(I64) * 2, RECORDS_PER_SEGMENT, **bookkeeping, **state)
    return whole


def _write_totals(segment: Segment, **totals: Operand) -> None:
    segment.write(1, RECORDS_PER_SEGMENT, row=TOTAL, **totals)


def row_errors(segment: Segment) -> None:
    worst = Variable(0.0)
    n_rows = Variable(0)
    for row, _, start, stop in segment.rows():
        sum_rr, sum_dd = zeros(2)
        for lanes in segment.vectors(start, stop):
            r = lanes.r
            a = lanes.a
            sum_rr.add_product(r, r)
            sum_dd.add_product(a - r, a - r)
        rr = sum_rr.sum()
        dd = sum_dd.sum()
        segment.refuse_unless(is_finite(dd))
        with when(_is_whole(segment, row, start, stop, max_r=rr > 0, max_d=dd > 0, sum_rr=rr, sum_dd=dd)):
            worst.raise_to(where(dd > 0, intrinsic("sqrt", dd) / intrinsic("sqrt", rr), 0))
            n_rows += 1
    _write_totals(segment, worst=worst, n_rows=n_rows)


def _tops(segment: Segment, start: Value, stop: Value, takes_inf: bool = False) -> tuple[Value, Value]:
    """Return each side's largest kept value, or -inf."""
    ref, act = (Variable(full(-np.inf, segment.exact)) for _ in range(2))
    (check,) = zeros(1, segment.exact)
    for lanes in segment.vectors(start, stop):
        ref.raise_to(where(lanes.kept, lanes.ref, -np.inf))
        act.raise_to(where(lanes.kept, lanes.act, -np.inf))
        check += abs(lanes.ref) + abs(lanes.act) if takes_inf else lanes.zero_if_finite()
    segment.refuse_unless(check.sum() >= 0)
    return ref.max(), act.max()


def argmaxes(segment: Segment, takes_inf: bool) -> None:
    n_rows = Variable(0)
    n_agree = Variable(0)
    for row, column, start, stop in segment.rows():
        (top_ref, top_act) = _tops(segment, start, stop, takes_inf)
        count = segment.n_kept(start, stop)
        to_column = column - start
        at_ref = segment.first(lambda lanes: lanes.ref == top_ref, start, stop) + to_column  # noqa: B023
        at_act = segment.first(lambda lanes: lanes.act == top_act, start, stop) + to_column  # noqa: B023
        state = {"n": count, "top_ref": top_ref, "at_ref": at_ref, "top_act": top_act, "at_act": at_act}
        with when(_is_whole(segment, row, start, stop, **state) & (count > 0)):
            n_rows += 1
            n_agree += (at_ref == at_act).to(I64)
    _write_totals(segment, n_rows=n_rows, n_agree=n_agree)


def divergence(segment: Segment) -> None:
    """With x the log ratio of the unnormalised weights, KL = log E[exp(x)] - E[x] under the reference."""
    n_rows = Variable(0)
    sum_kl = Variable(0.0)
    sum_shift = Variable(0.0)
    degree = _NARROW_DEGREE if segment.is_narrow else _DEGREE
    for row, _, start, stop in segment.rows():
        top_ref, top_act = (maximum(top.to(F64), -np.finfo(float).max) for top in _tops(segment, start, stop))
        top_gap, top_rest = _exact_difference(top_act, top_ref)
        sum_p, sum_q, sum_x, sum_excess = zeros(4)
        for lanes in segment.vectors(start, stop):
            r = lanes.r
            a = lanes.a
            p = where(lanes.kept, _exp(r - top_ref, degree), 0)
            gap, rest = _exact_difference(a, r)
            x = (gap - top_gap) + (rest - top_rest)
            p_excess = Variable(p * _expm1_less_x(x, degree))
            q = Variable(fma(p, x, p + p_excess))
            is_far = abs(x) >= _SERIES_REACH
            with when(is_far.any()):  # Where the sides are alike, the series spares a second exponential.
                q.set(where(lanes.kept, _exp(a - top_act, degree), 0))
                p_excess.set(where(is_far, fma(-p, x, q - p), p_excess))
            sum_p += p
            sum_q += q
            sum_x.add_product(p, x)
            sum_excess += p_excess
        mass = sum_p.sum()
        ratio, mean, excess = (total.sum() / maximum(mass, 1) for total in (sum_q, sum_x, sum_excess))
        near = abs(mean) + excess < _SERIES_REACH / 2
        gain = where(near, call("log1p", F64, mean + excess), call("log", F64, ratio))
        kl = where(near, excess - _expm1_less_x(gain), gain - mean)
        segment.refuse_unless(kl >= _LOST_DIGITS * where(near, excess, abs(mean)))
        state = {"top_ref": top_ref, "top_act": top_act, "mass": mass, "gain": gain, "kl": kl / KL_UNIT}
        with when(_is_whole(segment, row, start, stop, **state) & (mass > 0)):
            n_rows += 1
            sum_kl += kl
            beyond_rounding = maximum(abs(top_gap + gain) - SHIFT_ROUNDING * (abs(top_ref) + 1), 0)
            sum_shift += beyond_rounding * beyond_rounding / 2
    _write_totals(
        segment, n_rows=n_rows.to(F64) / KL_UNIT, sum_kl=sum_kl / KL_UNIT, sum_shift=sum_shift / KL_UNIT
    )


def _exact_difference(first: Value, second: Value) -> tuple[Value, Value]:
    rounded = first - second
    taken = first - rounded
    return rounded, (first - (rounded + taken)) + (taken - second)


def _expm1_less_x(x: Value, highest: int = _DEGREE) -> Value:
    """The even and the odd terms of the series run side by side."""
    square = x * x
    even: Operand = 1 / factorial(highest)
    odd: Operand = 1 / factorial(highest - 1)
    for degree in range(highest - 2, 0, -2):
        even = fma(square, even, 1 / factorial(degree))
        if degree > 2:
            odd = fma(square, odd, 1 / factorial(degree - 1))
    return square * fma(x, odd, even)


def _exp(x: Value, degree: int) -> Value:
    """Return exp(x), for x <= 0."""
    shifted = fma(x, 1 / log(2), ROUNDER)
    power = shifted - ROUNDER
    rest = fma(power, -_LN2_LOW, fma(power, -_LN2_HIGH, x))
    scaled = ((_expm1_less_x(rest, degree) + rest + 1).bits + (shifted.bits << 52)).view(F64)
    return where(x > _LEAST_EXPONENT, scaled, 0)
