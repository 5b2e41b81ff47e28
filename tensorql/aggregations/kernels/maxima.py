"""The kernels of `MaxRelative` and `MaxUlp`."""

# mypy: allow-untyped-calls, allow-untyped-decorators, no-warn-return-any

from __future__ import annotations

import numba
import numpy as np

from tensorql.aggregations.kernels.primitives import (
    INF32,
    INF64,
    float64_of_bits,
    kernel,
    load,
    magnitude32,
    magnitude64,
    segment,
)
from tensorql.core.dtypes import Array


@kernel
def max_relative(ref: Array, r_table: Array, act: Array, a_table: Array, starts: Array, out: Array) -> None:
    for number in range(len(starts)):
        r, a = segment(ref, starts, number), segment(act, starts, number)
        largest, at_zero = 0, 0
        for i in range(len(r)):
            x, y = np.float64(load(r, r_table, i)), np.float64(load(a, a_table, i))
            largest = max(largest, magnitude64((y - x) / x) if x != 0 else 0)
            at_zero = max(at_zero, magnitude64(y) if x == 0 else 0)
        out[number].max = float64_of_bits(largest) if max(largest, at_zero) < INF64 else np.nan
        out[number].at_zero = at_zero > 0


@numba.njit(inline="always")
def _signed_steps(value: float, smallest_normal: int, per_bit: float, per_unit: float) -> float:
    magnitude = magnitude32(value)
    normal = np.float64(np.int32(magnitude - smallest_normal + (1 << 23))) * per_bit
    steps = np.rint(normal if magnitude >= smallest_normal else abs(np.float64(value)) * per_unit)
    return -steps if value < 0 else steps


@kernel
def max_ulp(
    ref: Array, r_table: Array, act: Array, a_table: Array, starts: Array, out: Array, bits: int, lowest: int
) -> None:
    smallest_normal, per_bit, per_unit = (lowest + 127) << 23, 2.0 ** (bits - 23), 2.0 ** (bits - lowest)
    for number in range(len(starts)):
        r, a = segment(ref, starts, number), segment(act, starts, number)
        farthest, largest = 0, np.int32(0)
        for i in range(len(r)):
            x, y = load(r, r_table, i), load(a, a_table, i)
            largest = max(largest, max(magnitude32(x), magnitude32(y)))
            steps_r = _signed_steps(x, smallest_normal, per_bit, per_unit)
            farthest = max(
                farthest, magnitude64(_signed_steps(y, smallest_normal, per_bit, per_unit) - steps_r)
            )
        out[number].max = float64_of_bits(farthest) if largest < INF32 else np.nan
