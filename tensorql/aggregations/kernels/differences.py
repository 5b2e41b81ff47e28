"""The kernels of `Differences` and `Details`."""

# mypy: allow-untyped-calls, allow-untyped-decorators, no-warn-return-any

from __future__ import annotations

from typing import Any

import numba
import numpy as np

from tensorql.aggregations.kernels.primitives import (
    INF32,
    INF64,
    count_if,
    float32_of_bits,
    float64_of_bits,
    kernel,
    load,
    magnitude32,
    magnitude64,
    segment,
    subtract,
)
from tensorql.core.dtypes import Array

_BELOW_ROUNDING = 1 - 2.0**-20
_CHUNK = 4096  # Only the chunk with the largest error is searched for its position.


@numba.njit(fastmath=False)
def _bound(atol: float, rtol: float, magnitude: float) -> float:
    """Rounded twice, as numpy does, so that both paths count the same mismatches."""
    return atol + rtol * magnitude


@kernel
def _add_sums(r: Array, r_table: Array, a: Array, a_table: Array, row: Any) -> int:
    """Add one chunk to the sums of `row`, and return the bits of its largest error."""
    max_d = 0
    sum_abs_d = sum_dd = sum_rr = sum_aa = sum_ra = 0.0
    for i in range(len(r)):
        x, y = np.float64(load(r, r_table, i)), np.float64(load(a, a_table, i))
        d = y - x
        max_d = max(max_d, magnitude64(d))
        sum_abs_d += abs(d)
        sum_dd += d * d
        sum_rr += x * x
        sum_aa += y * y
        sum_ra += x * y
    row.sum_abs_d += sum_abs_d
    row.sum_dd += sum_dd
    row.sum_rr += sum_rr
    row.sum_aa += sum_aa
    row.sum_ra += sum_ra
    return max_d


@kernel
def _has_mismatch(r: Array, r_table: Array, a: Array, a_table: Array, atol: float, rtol: float) -> bool:
    """float32 has twice the lanes, and clears a chunk whose errors are well within the tolerance."""
    n_near = n_mismatch = np.int32(0)
    low_atol, low_rtol = np.float32(atol * _BELOW_ROUNDING), np.float32(rtol * _BELOW_ROUNDING)
    for i in range(len(r)):
        x, y = load(r, r_table, i), load(a, a_table, i)
        n_near = count_if(n_near, (x != y) & (not abs(y - x) < low_atol + low_rtol * abs(x)))
    if not n_near:
        return False
    for i in range(len(r)):
        wide_x, wide_y = np.float64(load(r, r_table, i)), np.float64(load(a, a_table, i))
        n_mismatch = count_if(n_mismatch, abs(wide_y - wide_x) > _bound(atol, rtol, abs(wide_x)))
    return bool(n_mismatch)


@kernel
def differences(
    ref: Array,
    r_table: Array,
    act: Array,
    a_table: Array,
    starts: Array,
    out: Array,
    atol: float,
    rtol: float,
) -> None:
    for number in range(len(starts)):
        r, a, row = segment(ref, starts, number), segment(act, starts, number), out[number]
        max_d, worst, mismatched = 0, 0, False
        for start in range(0, len(r), _CHUNK):
            r_chunk, a_chunk = r[start : start + _CHUNK], a[start : start + _CHUNK]
            largest = _add_sums(r_chunk, r_table, a_chunk, a_table, row)
            if largest > max_d:
                max_d, worst = largest, start
            if not mismatched and float64_of_bits(largest) > atol:
                mismatched = _has_mismatch(r_chunk, r_table, a_chunk, a_table, atol, rtol)
        if max_d >= INF64:
            row.n_compared = np.nan
            continue
        worst += _first_at(r[worst:], r_table, a[worst:], a_table, max_d)
        row.n_compared = len(r)
        row.mismatched = mismatched
        row.max_d = float64_of_bits(max_d)
        # A scale only picks the units, and any float32 magnitude picks the same ones.
        row.scale_r = row.sum_rr > 0
        row.scale_a = row.sum_aa > 0
        row.worst_at = starts[number] + worst
        row.ref_value = load(r, r_table, worst)
        row.act_value = load(a, a_table, worst)


@kernel
def _first_at(r: Array, r_table: Array, a: Array, a_table: Array, error_bits: int) -> int:
    """The first position of that error in the first chunk. With no early exit, the loop vectorises."""
    first = _CHUNK
    for i in range(min(len(r), _CHUNK)):
        found = magnitude64(subtract(load(a, a_table, i), load(r, r_table, i))) == error_bits
        first = min(first, i if found else _CHUNK)
    return first


@kernel
def details(
    ref: Array,
    r_table: Array,
    act: Array,
    a_table: Array,
    starts: Array,
    out: Array,
    atol: float,
    rtol: float,
) -> None:
    for number in range(len(starts)):
        r, a, row = segment(ref, starts, number), segment(act, starts, number), out[number]
        n_diff = n_mismatch = max_r = max_a = np.int32(0)
        sum_d = sum_abs_r = 0.0
        for i in range(len(r)):
            narrow_r, narrow_a = load(r, r_table, i), load(a, a_table, i)
            max_r, max_a = max(max_r, magnitude32(narrow_r)), max(max_a, magnitude32(narrow_a))
            n_diff = count_if(n_diff, narrow_r != narrow_a)
            d, abs_r = subtract(narrow_a, narrow_r), abs(np.float64(narrow_r))
            n_mismatch = count_if(n_mismatch, abs(d) > _bound(atol, rtol, abs_r))
            sum_d += d
            sum_abs_r += abs_r
        row.n_diff = n_diff if max(max_r, max_a) < INF32 else np.nan
        row.n_mismatch = n_mismatch
        row.scale_d = n_diff > 0
        row.max_r = float32_of_bits(max_r)
        row.max_a = float32_of_bits(max_a)
        row.sum_d = sum_d
        row.sum_abs_r = sum_abs_r
