"""The numba kernels, for types whose values all fit float32. Each fills one row of `out` per segment.

They vectorise because sums may be reassociated and maxima are taken on integer bits. Those bits also put
NaN and inf above every finite value, so one look at a maximum tells whether numpy must redo the segment.
The helpers live in this file because numba's cache notices changes to this file only.
"""

# mypy: allow-untyped-calls, allow-untyped-decorators, no-warn-return-any

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from tensorql.core.dtypes import Array

_INF32 = 0x7F800000
_INF64 = 0x7FF0000000000000
_CANCELLATION = 0.99
_BELOW_ROUNDING = 1 - 2.0**-20
_CHUNK = 4096  # Only the chunk with the largest error is searched for its position.


def kernel(function: Callable[..., Any]) -> Any:
    options: dict[str, Any] = {
        "nogil": True,
        "error_model": "numpy",
        "fastmath": {"reassoc", "contract", "nsz"},
    }
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # There is no writable folder for the cache.
        return numba.njit(**options)(function)


@intrinsic
def _load(context: Any, values: Any, table: Any, at: Any) -> Any:
    """Element `at` as float32: uint16 carries bfloat16, int16 float16, and uint8 a row of `table`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def element(position: int, index: Any) -> Any:
            array = context.make_array(signature.args[position])(context, builder, arguments[position])
            return builder.load(builder.gep(array.data, [index]))

        code = element(0, arguments[2])
        if values.dtype == types.uint16:
            shifted = builder.shl(builder.zext(code, ir.IntType(32)), ir.IntType(32)(16))
            return builder.bitcast(shifted, ir.FloatType())
        if values.dtype == types.int16:
            return builder.fpext(builder.bitcast(code, ir.HalfType()), ir.FloatType())
        return element(1, builder.zext(code, ir.IntType(32))) if values.dtype == types.uint8 else code

    return types.float32(values, table, types.intp), generate


def _reinterpreting(source: Any, target: Any, mask: int | None = None) -> Any:
    @intrinsic
    def reinterpret(context: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            result = builder.bitcast(arguments[0], context.get_value_type(target))
            return result if mask is None else builder.and_(result, result.type(mask))

        return target(source), generate

    return reinterpret


_magnitude32 = _reinterpreting(types.float32, types.int32, 0x7FFFFFFF)
_magnitude64 = _reinterpreting(types.float64, types.int64, 0x7FFFFFFFFFFFFFFF)
_bits32 = _reinterpreting(types.float32, types.int32)
_float32 = _reinterpreting(types.int32, types.float32)
_float64 = _reinterpreting(types.int64, types.float64)


@intrinsic
def _counted(context: Any, count: Any, flag: Any) -> Any:
    """count + flag, kept in 32 bits: numba would widen it, which halves the lanes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.add(arguments[0], builder.zext(arguments[1], ir.IntType(32)))

    return types.int32(types.int32, types.boolean), generate


@numba.njit(fastmath=False)
def _bound(atol: float, rtol: float, magnitude: float) -> float:
    """Rounded twice, as numpy does, so that both paths count the same mismatches."""
    return atol + rtol * magnitude


@numba.njit(inline="always")
def _segment(values: Array, starts: Array, number: int) -> Array:
    return values[starts[number] : starts[number + 1] if number + 1 < len(starts) else len(values)]


@kernel
def _add_sums(r: Array, r_table: Array, a: Array, a_table: Array, sums: Array) -> int:
    """Add one chunk to `sums`, and return the bits of its largest error."""
    max_d = 0
    sum_abs_d = sum_dd = sum_rr = sum_aa = sum_ra = 0.0
    for i in range(len(r)):
        x, y = np.float64(_load(r, r_table, i)), np.float64(_load(a, a_table, i))
        d = y - x
        max_d = max(max_d, _magnitude64(d))
        sum_abs_d += abs(d)
        sum_dd += d * d
        sum_rr += x * x
        sum_aa += y * y
        sum_ra += x * y
    for field, total in enumerate((sum_abs_d, sum_dd, sum_rr, sum_aa, sum_ra)):
        sums[field] += total
    return max_d


@kernel
def _has_mismatch(r: Array, r_table: Array, a: Array, a_table: Array, atol: float, rtol: float) -> bool:
    """float32 has twice the lanes, and clears a chunk whose errors are well within the tolerance."""
    n_near = n_mismatch = np.int32(0)
    low_atol, low_rtol = np.float32(atol * _BELOW_ROUNDING), np.float32(rtol * _BELOW_ROUNDING)
    for i in range(len(r)):
        x, y = _load(r, r_table, i), _load(a, a_table, i)
        n_near = _counted(n_near, (x != y) & (not abs(y - x) < low_atol + low_rtol * abs(x)))
    for i in range(len(r) if n_near else 0):
        wide_x, wide_y = np.float64(_load(r, r_table, i)), np.float64(_load(a, a_table, i))
        n_mismatch = _counted(n_mismatch, abs(wide_y - wide_x) > _bound(atol, rtol, abs(wide_x)))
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
        r, a, row = _segment(ref, starts, number), _segment(act, starts, number), out[number]
        max_d, worst, mismatched, sums = 0, 0, False, row[7:12]
        for start in range(0, len(r), _CHUNK):
            r_chunk, a_chunk = r[start : start + _CHUNK], a[start : start + _CHUNK]
            largest = _add_sums(r_chunk, r_table, a_chunk, a_table, sums)
            if largest > max_d:
                max_d, worst = largest, start
            if not mismatched and _float64(largest) > atol:
                mismatched = _has_mismatch(r_chunk, r_table, a_chunk, a_table, atol, rtol)
        if max_d >= _INF64:
            row[0] = np.nan
            continue
        worst += _first_at(r[worst:], r_table, a[worst:], a_table, max_d)
        row[0], row[3], row[4], row[5], row[6] = len(r), mismatched, _float64(max_d), sums[2] > 0, sums[3] > 0
        row[12], row[13], row[15] = starts[number] + worst, _load(r, r_table, worst), _load(a, a_table, worst)


@kernel
def _first_at(r: Array, r_table: Array, a: Array, a_table: Array, error_bits: int) -> int:
    """The first position of that error in the first chunk. With no early exit, the loop vectorises."""
    first = _CHUNK
    for i in range(min(len(r), _CHUNK)):
        found = _magnitude64(_less(_load(a, a_table, i), _load(r, r_table, i))) == error_bits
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
        r, a, row = _segment(ref, starts, number), _segment(act, starts, number), out[number]
        n_diff = n_mismatch = max_r = max_a = np.int32(0)
        sum_d = sum_abs_r = 0.0
        for i in range(len(r)):
            narrow_r, narrow_a = _load(r, r_table, i), _load(a, a_table, i)
            max_r, max_a = max(max_r, _magnitude32(narrow_r)), max(max_a, _magnitude32(narrow_a))
            n_diff = _counted(n_diff, narrow_r != narrow_a)
            d, abs_r = _less(narrow_a, narrow_r), abs(np.float64(narrow_r))
            n_mismatch = _counted(n_mismatch, abs(d) > _bound(atol, rtol, abs_r))
            sum_d += d
            sum_abs_r += abs_r
        row[0], row[1] = n_diff if max(max_r, max_a) < _INF32 else np.nan, n_mismatch
        row[2], row[3], row[4], row[5], row[6] = (
            n_diff > 0,
            _float32(max_r),
            _float32(max_a),
            sum_d,
            sum_abs_r,
        )


@kernel
def _shifted_sums(
    r: Array, r_table: Array, shift_r: float, a: Array, a_table: Array, shift_a: float
) -> tuple[float, float, float, float, float]:
    """Each side's mean less its shift, and the three centred sums of products."""
    sum_u = sum_v = sum_uu = sum_vv = sum_uv = 0.0
    for i in range(len(r)):
        u, v = _less(_load(r, r_table, i), shift_r), _less(_load(a, a_table, i), shift_a)
        sum_u += u
        sum_v += v
        sum_uu += u * u
        sum_vv += v * v
        sum_uv += u * v
    mean_u, mean_v = sum_u / len(r), sum_v / len(r)
    return mean_u, mean_v, sum_uu - sum_u * mean_u, sum_vv - sum_v * mean_v, sum_uv - sum_u * mean_v


@numba.njit(fastmath=False)
def _less(value: float, shift: float) -> float:
    """A subtraction that the compiler may not move out of a sum."""
    return np.float64(value) - np.float64(shift)


@numba.njit(inline="always")
def _cancels(mean: float, m2: float, count: int) -> bool:
    return count * mean * mean * (1 - _CANCELLATION) > m2 * _CANCELLATION


@kernel
def summary(values: Array, table: Array, starts: Array, out: Array) -> None:
    for number in range(len(starts)):
        part, row = _segment(values, starts, number), out[number]
        n_zero = n_neg = largest = np.int32(0)
        low, high = np.int32(0x7FFFFFFF), np.int32(-0x7FFFFFFF)
        total = sum_abs = sum_sq = 0.0
        for i in range(len(part)):
            narrow = _load(part, table, i)
            magnitude = _magnitude32(narrow)
            ordered = np.int32(-magnitude) if _bits32(narrow) < 0 else magnitude
            low, high, largest = min(low, ordered), max(high, ordered), max(largest, magnitude)
            n_zero, n_neg = _counted(n_zero, magnitude == 0), _counted(n_neg, ordered < 0)
            x = np.float64(narrow)
            total += x
            sum_abs += abs(x)
            sum_sq += x * x
        shift, offset = 0.0, total / len(part)
        m2 = sum_sq - total * offset
        if _cancels(offset, m2, len(part)):
            shift = np.float64(np.float32(offset))
            offset, _, m2, _, _ = _shifted_sums(part, table, shift, part, table, shift)
        row[0] = len(part) if largest < _INF32 else np.nan
        row[4], row[5] = n_zero, n_neg
        row[6], row[7] = (
            np.sign(low) * _float32(np.int32(abs(low))),
            np.sign(high) * _float32(np.int32(abs(high))),
        )
        row[8], row[9], row[10], row[11], row[12], row[13] = (
            total,
            sum_abs,
            sum_sq,
            shift,
            offset,
            max(m2, 0.0),
        )
        row[14] = _load(part, table, 0)


@kernel
def covariance(ref: Array, r_table: Array, act: Array, a_table: Array, starts: Array, out: Array) -> None:
    for number in range(len(starts)):
        r, a, row = _segment(ref, starts, number), _segment(act, starts, number), out[number]
        shift_r = shift_a = 0.0
        mean_r, mean_a, m2_r, m2_a, co = _shifted_sums(r, r_table, 0.0, a, a_table, 0.0)
        if _cancels(mean_r, m2_r, len(r)) or _cancels(mean_a, m2_a, len(r)):
            shift_r, shift_a = np.float64(np.float32(mean_r)), np.float64(np.float32(mean_a))
            mean_r, mean_a, m2_r, m2_a, co = _shifted_sums(r, r_table, shift_r, a, a_table, shift_a)
        row[0] = len(r) if _magnitude64(mean_r + mean_a) < _INF64 else np.nan
        # The maxima only pick the units, and any float32 magnitude picks the same ones.
        row[1], row[2] = abs(shift_r + mean_r) + m2_r > 0, abs(shift_a + mean_a) + m2_a > 0
        row[3], row[4], row[5] = max(m2_r, 0.0), max(m2_a, 0.0), co
        row[6], row[7], row[8], row[9] = shift_r, mean_r, shift_a, mean_a


@kernel
def max_relative(ref: Array, r_table: Array, act: Array, a_table: Array, starts: Array, out: Array) -> None:
    for number in range(len(starts)):
        r, a = _segment(ref, starts, number), _segment(act, starts, number)
        largest = 0
        for i in range(len(r)):
            x, y = np.float64(_load(r, r_table, i)), np.float64(_load(a, a_table, i))
            largest = max(largest, _magnitude64((y - x) / x) if x != 0 else 0)
        out[number, 0] = _float64(largest) if largest < _INF64 else np.nan


@numba.njit(inline="always")
def _signed_steps(value: float, smallest_normal: int, per_bit: float, per_unit: float) -> float:
    magnitude = _magnitude32(value)
    normal = np.float64(np.int32(magnitude - smallest_normal + (1 << 23))) * per_bit
    steps = np.rint(normal if magnitude >= smallest_normal else abs(np.float64(value)) * per_unit)
    return -steps if value < 0 else steps


@kernel
def max_ulp(
    ref: Array, r_table: Array, act: Array, a_table: Array, starts: Array, out: Array, bits: int, lowest: int
) -> None:
    smallest_normal, per_bit, per_unit = (lowest + 127) << 23, 2.0 ** (bits - 23), 2.0 ** (bits - lowest)
    for number in range(len(starts)):
        r, a = _segment(ref, starts, number), _segment(act, starts, number)
        farthest, largest = 0, np.int32(0)
        for i in range(len(r)):
            x, y = _load(r, r_table, i), _load(a, a_table, i)
            largest = max(largest, max(_magnitude32(x), _magnitude32(y)))
            steps_r = _signed_steps(x, smallest_normal, per_bit, per_unit)
            farthest = max(
                farthest, _magnitude64(_signed_steps(y, smallest_normal, per_bit, per_unit) - steps_r)
            )
        out[number, 0] = _float64(farthest) if largest < _INF32 else np.nan


@kernel
def bins(
    ref: Array,
    r_table: Array,
    act: Array,
    a_table: Array,
    starts: Array,
    out: Array,
    edges: Array,
    errors: bool,
) -> None:
    """Counts of |d|, or of the reference's values, between each segment's `edges`."""
    last = out.shape[1] - 1
    for number in range(len(starts)):
        r, a, own = _segment(ref, starts, number), _segment(act, starts, number), edges[number]
        counts, per_unit = np.zeros(last + 1, np.int64), (last + 1) / max(own[-1] - own[0], 1e-300)
        for i in range(len(r)):
            x = np.float64(_load(r, r_table, i))
            x = abs(_less(_load(a, a_table, i), x)) if errors else x
            if _magnitude64(x) >= _INF64:
                out[number, 0] = np.nan
                break
            cell = int(min(max((x - own[0]) * per_unit, 0), last))
            while cell > 0 and x < own[np.uintp(cell)]:
                cell -= 1
            while cell < last and x >= own[np.uintp(cell + 1)]:
                cell += 1
            counts[np.uintp(cell)] += 1
        out[number] += counts
