"""Stored elements as float32 where that holds them exactly, and otherwise as float64."""

from __future__ import annotations

import numpy as np

from tensorql.core.dtypes import Array, DType
from tensorql.core.machine.routine import converts_float16
from tensorql.core.machine.values import (
    F16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    LANES,
    Type,
    Value,
    full,
    scalar,
    shuffle,
    where,
)

ROUNDER = 1.5 * 2.0**52
"""Added to a float64 below 2**51, it leaves the nearest integer in the lowest bits."""
ROUNDER_BITS = int(np.float64(ROUNDER).view(np.int64))

INTEGERS = {1: I8, 2: I16, 4: I32, 8: I64}


def carrier(dtype: DType) -> Type:
    """The type of an element in memory."""
    return {"float32": F32, "float64": F64}.get(dtype.name) or INTEGERS[dtype.itemsize]


def exact_type(dtype: DType) -> Type:
    return F32 if dtype.itemsize <= 2 or dtype.name == "float32" else F64


def decode(stored: Value, dtype: DType) -> Value:
    """An integer beyond 2**51 becomes NaN, which leaves it to numpy."""
    if dtype.name in ("float32", "float64"):
        return stored
    if dtype.name == "bfloat16":
        return (stored.to(I32, signed=False) << 16).view(F32)
    if dtype.name == "float16" and converts_float16():
        return stored.view(F16).to(F32)
    if dtype.kind == "float":
        return _small_float(stored.to(I32, signed=False), dtype)
    if dtype.kind == "bool":
        return (stored != 0).to(F32)
    signed = dtype.storage.kind == "i"
    if dtype.itemsize < 8:
        return stored.to(exact_type(dtype), signed)
    fits = ((stored + (1 << 51)) >> 52 if signed else stored >> 51) == 0
    return where(fits, (stored + ROUNDER_BITS).view(F64) - ROUNDER, np.nan)


def decode_wide(stored: Value, dtype: DType) -> Value:
    """A vector as float64."""
    if dtype.name != "bfloat16":
        return decode(stored, dtype).to(F64)
    # Interleaving each half with zeros takes fewer instructions than widening, shifting and splitting.
    pairs = [lane for at in range(LANES) for lane in (LANES + at, at)]
    low, high = (
        shuffle(stored, full(0, I16), half).view(F32).to(F64) for half in (pairs[:LANES], pairs[LANES:])
    )
    return shuffle(low, high, range(LANES))


def _small_float(code: Value, dtype: DType) -> Value:
    n_codes, mantissa = 1 << dtype.bits - 1, dtype.mantissa_bits
    table: Array = dtype.decode(np.arange(n_codes + 1, dtype=f"u{dtype.itemsize}").view(dtype.storage))
    magnitude = code & (n_codes - 1)
    normal = ((magnitude << 23 - mantissa) + (126 + dtype.min_exponent << 23)).view(F32)
    subnormal = magnitude.to(F32) * 2.0 ** (dtype.min_exponent - mantissa)
    value = where(magnitude < 1 << mantissa, subnormal, normal)
    if len(special := np.flatnonzero(~np.isfinite(table[:n_codes]))):
        first = int(special[0])
        value = where(magnitude < first, value, where(magnitude == first, scalar(table[first], F32), np.nan))
    if np.isnan(table[n_codes]):  # The type has NaN in place of -0.
        value = where(code == n_codes, np.nan, value)
    return where(code >= n_codes, -value, value)
