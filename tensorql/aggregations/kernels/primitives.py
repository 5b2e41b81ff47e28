"""What the kernels share: loading an element, looking at the bits of a float, and exact subtraction."""

# mypy: allow-untyped-calls, allow-untyped-decorators, no-warn-return-any

from __future__ import annotations

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from tensorql.core.dtypes import Array
from tensorql.core.jit import jit

INF32 = 0x7F800000
INF64 = 0x7FF0000000000000
_THIS_VERSION = zlib.crc32(Path(__file__).read_bytes())


def kernel(function: Callable[..., Any]) -> Any:
    """numba's cache watches only a kernel's own file, so the name that it is cached under covers this one."""
    function.__qualname__ += f"_{_THIS_VERSION:08x}"
    return jit(function)


@intrinsic
def load(context: Any, values: Any, table: Any, at: Any) -> Any:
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


magnitude32 = _reinterpreting(types.float32, types.int32, 0x7FFFFFFF)
magnitude64 = _reinterpreting(types.float64, types.int64, 0x7FFFFFFFFFFFFFFF)
bits32 = _reinterpreting(types.float32, types.int32)
float32_of_bits = _reinterpreting(types.int32, types.float32)
float64_of_bits = _reinterpreting(types.int64, types.float64)


@intrinsic
def count_if(context: Any, count: Any, flag: Any) -> Any:
    """count + flag, kept in 32 bits: numba would widen it, which halves the lanes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.add(arguments[0], builder.zext(arguments[1], ir.IntType(32)))

    return types.int32(types.int32, types.boolean), generate


@numba.njit(fastmath=False)
def subtract(value: float, shift: float) -> float:
    """A subtraction that the compiler may not move out of a sum."""
    return np.float64(value) - np.float64(shift)


@numba.njit(inline="always")
def segment(values: Array, starts: Array, number: int) -> Array:
    return values[starts[number] : starts[number + 1] if number + 1 < len(starts) else len(values)]
