"""The schemes whose codes are small floats share these helpers."""

from __future__ import annotations

from tensorql.core.boxes import Shape
from tensorql.core.dtypes import FLOAT32, dtype_named
from tensorql.core.tensor import Tensor
from tensorql.quantization.codes import BitStream
from tensorql.quantization.scaled import UnknownLayout, scaled
from tensorql.views.operations.arithmetic import combined
from tensorql.views.operations.cast import bitcast, cast
from tensorql.views.operations.reshape import reshaped

FLOAT4 = dtype_named("float4_e2m1fn")
E8M0 = dtype_named("float8_e8m0fnu")
FLOAT8_TYPES = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
MX_BLOCK = 32
NV_BLOCK = 16


def along_rows(tensor: Tensor, *sides: int) -> Shape:
    """Return a block with these sides on the last axes."""
    return (1,) * (len(tensor.shape) - len(sides)) + sides


def float4_codes(words: Tensor) -> Tensor:
    return BitStream(FLOAT4, (*words.shape[:-1], 2 * words.dtype.itemsize * words.shape[-1]), words, 4)


def as_scales(tensor: Tensor) -> Tensor:
    """Scales that are stored as bytes are powers of two."""
    return bitcast(tensor, E8M0) if tensor.dtype.name == "uint8" else tensor


def with_global_scale(scales: Tensor, symbol: str, global_scale: Tensor) -> Tensor:
    """There is one, or one for each of a stack of experts."""
    if global_scale.numel == 1:
        spread = reshaped(global_scale, ())
    elif global_scale.shape == scales.shape[:-2]:
        spread = reshaped(global_scale, (*global_scale.shape, 1, 1))
    else:
        raise UnknownLayout(f"its global scale is {list(global_scale.shape)}, a layout that is not known")
    return combined(symbol, cast(scales, FLOAT32), spread)


def by_tensor_or_row(codes: Tensor, scales: Tensor, zero: Tensor | float = 0.0) -> Tensor:
    """The shape of the scales is enough to tell these two layouts."""
    if scales.numel == 1:
        return scaled(codes, tuple(max(size, 1) for size in codes.shape), scales, zero)
    if scales.shape == codes.shape[:-1]:
        scales = reshaped(scales, (*scales.shape, 1))
    return scaled(codes, along_rows(codes, codes.shape[-1]), scales, zero)
