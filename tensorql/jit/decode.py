"""Decode stored elements as float32 where that holds them exactly, and otherwise as float64."""

from __future__ import annotations

import numpy as np

from tensorql.core.dtypes import DType, value_table
from tensorql.jit.arrays import LANES
from tensorql.jit.routine import converts_float16
from tensorql.jit.values import (
    F16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    Type,
    Value,
    full,
    intrinsic,
    scalar,
    shuffle,
    where,
)

ROUNDER = 1.5 * 2.0**52
"""Added to a float64 below 2**51, it leaves the nearest integer in the lowest bits."""
ROUNDER_BITS = int(np.float64(ROUNDER).view(np.int64))

_HALF_INF = 0x7C00
_HALF_NAN = 0x7E00
INTEGERS = {1: I8, 2: I16, 4: I32, 8: I64}


def carrier(dtype: DType) -> Type:
    """Return the type of an element in memory."""
    return {"float32": F32, "float64": F64}.get(dtype.name) or INTEGERS[dtype.itemsize]


def exact_type(dtype: DType) -> Type:
    return F32 if dtype.itemsize <= 2 or dtype.name == "float32" else F64


def decode(stored: Value, dtype: DType) -> Value:
    """An integer beyond 2**51 becomes NaN, which leaves it to numpy."""
    if dtype.name in ("float32", "float64"):
        return stored
    if dtype.name == "bfloat16":
        return (stored.to(I32, signed=False) << 16).view(F32)
    if dtype.name == "float16":
        return _float16(stored)
    if dtype.kind == "float":
        return _one_byte_float(stored.to(I16, signed=False), dtype)
    if dtype.kind == "bool":
        return (stored != 0).to(F32)
    signed = dtype.storage.kind == "i"
    if dtype.itemsize < 8:
        return stored.to(exact_type(dtype), signed)
    overflow = (stored + (1 << 51)) >> 52 if signed else stored >> 51
    fits = overflow == 0
    return where(fits, (stored + ROUNDER_BITS).view(F64) - ROUNDER, np.nan)


def decode_wide(stored: Value, dtype: DType) -> Value:
    """Return a vector as float64."""
    if dtype.name != "bfloat16":
        return decode(stored, dtype).to(F64)
    # Interleaving each half with zeros takes fewer instructions than widening, shifting and splitting.
    pairs = [lane for at in range(LANES) for lane in (LANES + at, at)]
    low, high = (
        shuffle(stored, full(0, I16), half).view(F32).to(F64) for half in (pairs[:LANES], pairs[LANES:])
    )
    return shuffle(low, high, range(LANES))


def _float16(code: Value) -> Value:
    if converts_float16():
        # The fence keeps LLVM from comparing in float16, which it would do lane by lane.
        return intrinsic("arithmetic.fence", code.view(F16).to(F32))
    magnitude = (code & 0x7FFF).to(I32)
    is_finite = magnitude < 0x7C00
    bias_change = where(is_finite, scalar(112 << 23, I32), 224 << 23)
    rebiased = ((magnitude << 13) + bias_change).view(F32)
    value = where(magnitude < 0x400, magnitude.to(F32) * 2.0**-24, rebiased)
    return where(code < 0, -value, value)


def _one_byte_float(code: Value, dtype: DType) -> Value:
    """Its bits are moved to their places in a float16, whose value is then scaled for the other bias."""
    n_magnitudes = 1 << (dtype.bits - 1)
    table = value_table(dtype.name)
    magnitude = code & (n_magnitudes - 1)
    sign = (code >> (dtype.bits - 1)) << 15
    half = magnitude << (10 - dtype.mantissa_bits)
    scale = scalar(2.0 ** (dtype.min_exponent + 14), F32)
    if len(special := np.flatnonzero(~np.isfinite(table[:n_magnitudes]))):
        first = int(special[0])
        infinite = where(magnitude == first, scalar(_HALF_INF, I16), _HALF_NAN)
        half = where(magnitude < first, half, infinite if np.isinf(table[first]) else _HALF_NAN)
    elif n_magnitudes << (10 - dtype.mantissa_bits) > _HALF_INF:  # Its top exponent holds numbers.
        top = half >= _HALF_INF
        half = where(top, half - 0x400, half)
        scale = where(top, scale * 2, scale)
    if np.isnan(table[n_magnitudes]):  # It has NaN in place of -0.
        half = where(code == n_magnitudes, _HALF_NAN, half)
    return _float16(half | sign) * scale
