"""The kernels of `Summary` and `Covariance`."""

# mypy: allow-untyped-calls, allow-untyped-decorators, no-warn-return-any

from __future__ import annotations

import numba
import numpy as np

from tensorql.aggregations.kernels.primitives import (
    INF32,
    INF64,
    bits32,
    count_if,
    float32_of_bits,
    kernel,
    load,
    magnitude32,
    magnitude64,
    segment,
    subtract,
)
from tensorql.core.dtypes import Array

_CANCELLATION = 0.99


@kernel
def _shifted_sums(
    r: Array, r_table: Array, shift_r: float, a: Array, a_table: Array, shift_a: float
) -> tuple[float, float, float, float, float]:
    """Each side's mean less its shift, and the three centred sums of products."""
    sum_u = sum_v = sum_uu = sum_vv = sum_uv = 0.0
    for i in range(len(r)):
        u, v = subtract(load(r, r_table, i), shift_r), subtract(load(a, a_table, i), shift_a)
        sum_u += u
        sum_v += v
        sum_uu += u * u
        sum_vv += v * v
        sum_uv += u * v
    mean_u, mean_v = sum_u / len(r), sum_v / len(r)
    return mean_u, mean_v, sum_uu - sum_u * mean_u, sum_vv - sum_v * mean_v, sum_uv - sum_u * mean_v


@numba.njit(inline="always")
def _cancels(mean: float, m2: float, count: int) -> bool:
    return count * mean * mean * (1 - _CANCELLATION) > m2 * _CANCELLATION


@kernel
def summary(values: Array, table: Array, starts: Array, out: Array) -> None:
    for number in range(len(starts)):
        part, row = segment(values, starts, number), out[number]
        n_zero = n_neg = largest = np.int32(0)
        low, high = np.int32(0x7FFFFFFF), np.int32(-0x7FFFFFFF)
        total = sum_abs = sum_sq = 0.0
        for i in range(len(part)):
            narrow = load(part, table, i)
            magnitude = magnitude32(narrow)
            ordered = np.int32(-magnitude) if bits32(narrow) < 0 else magnitude
            low, high, largest = min(low, ordered), max(high, ordered), max(largest, magnitude)
            n_zero, n_neg = count_if(n_zero, magnitude == 0), count_if(n_neg, ordered < 0)
            x = np.float64(narrow)
            total += x
            sum_abs += abs(x)
            sum_sq += x * x
        shift, offset = 0.0, total / len(part)
        m2 = sum_sq - total * offset
        if _cancels(offset, m2, len(part)):
            shift = np.float64(np.float32(offset))
            offset, _, m2, _, _ = _shifted_sums(part, table, shift, part, table, shift)
        row.n_finite = len(part) if largest < INF32 else np.nan
        row.n_zero = n_zero
        row.n_neg = n_neg
        row.min = np.sign(low) * float32_of_bits(np.int32(abs(low)))
        row.max = np.sign(high) * float32_of_bits(np.int32(abs(high)))
        row.sum = total
        row.sum_abs = sum_abs
        row.sum_sq = sum_sq
        row.shift = shift
        row.offset = offset
        row.m2 = max(m2, 0.0)
        row.first = load(part, table, 0)


@kernel
def covariance(ref: Array, r_table: Array, act: Array, a_table: Array, starts: Array, out: Array) -> None:
    for number in range(len(starts)):
        r, a, row = segment(ref, starts, number), segment(act, starts, number), out[number]
        shift_r = shift_a = 0.0
        mean_r, mean_a, m2_r, m2_a, co = _shifted_sums(r, r_table, 0.0, a, a_table, 0.0)
        if _cancels(mean_r, m2_r, len(r)) or _cancels(mean_a, m2_a, len(r)):
            shift_r, shift_a = np.float64(np.float32(mean_r)), np.float64(np.float32(mean_a))
            mean_r, mean_a, m2_r, m2_a, co = _shifted_sums(r, r_table, shift_r, a, a_table, shift_a)
        row.n = len(r) if magnitude64(mean_r + mean_a) < INF64 else np.nan
        # The maxima only pick the units, and any float32 magnitude picks the same ones.
        row.max_r = abs(shift_r + mean_r) + m2_r > 0
        row.max_a = abs(shift_a + mean_a) + m2_a > 0
        row.m2_r, row.m2_a, row.co = max(m2_r, 0.0), max(m2_a, 0.0), co
        row.shift_r, row.offset_r = shift_r, mean_r
        row.shift_a, row.offset_a = shift_a, mean_a
