"""Schemes whose codes are small floats: fine-grained fp8, gpt-oss's MXFP4 and ModelOpt's NVFP4."""

from __future__ import annotations

from tensorql.core.boxes import Shape
from tensorql.core.dtypes import FLOAT32, dtype_named
from tensorql.core.errors import TensorQLError
from tensorql.core.tensor import Tensor
from tensorql.quantization.codes import BitStream
from tensorql.quantization.scaled import UnknownLayout, scaled
from tensorql.views.arithmetic import combined
from tensorql.views.cast import bitcast, cast
from tensorql.views.dequantize.layer import Decoded, Layer, Scheme
from tensorql.views.permute import transposed
from tensorql.views.reshape import reshaped

FLOAT4, E8M0 = dtype_named("float4_e2m1fn"), dtype_named("float8_e8m0fnu")
FLOAT8_TYPES = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
MX_BLOCK, NV_BLOCK = 32, 16


def along_rows(tensor: Tensor, *sides: int) -> Shape:
    """A block with these sides on the last axes."""
    return (1,) * (len(tensor.shape) - len(sides)) + sides


def float4_codes(words: Tensor) -> Tensor:
    return BitStream(FLOAT4, (*words.shape[:-1], 2 * words.dtype.itemsize * words.shape[-1]), words, 4)


def as_scales(tensor: Tensor) -> Tensor:
    """Scales that are stored as bytes are powers of two."""
    return bitcast(tensor, E8M0) if tensor.dtype.name == "uint8" else tensor


def with_global_scale(scales: Tensor, symbol: str, global_scale: Tensor) -> Tensor:
    if global_scale.numel != 1:
        raise UnknownLayout("it has more than one global scale, a layout that is not known")
    return combined(symbol, cast(scales, FLOAT32), reshaped(global_scale, ()))


def by_tensor_or_row(codes: Tensor, scales: Tensor, zero: Tensor | float = 0.0) -> Tensor:
    """For the two layouts that the shape of the scales is enough to tell."""
    if scales.numel == 1:
        return scaled(codes, tuple(max(size, 1) for size in codes.shape), scales, zero)
    if scales.shape == codes.shape[:-1]:
        scales = reshaped(scales, (*scales.shape, 1))
    return scaled(codes, along_rows(codes, codes.shape[-1]), scales, zero)


def _fp8(layer: Layer) -> Decoded:
    codes = layer.part("{weight}", *FLOAT8_TYPES, "int8")
    named_plainly = layer.has("{weight}_scale") and not layer.has("{weight}_scale_inv")
    scales = as_scales(layer.part("{weight}_scale" if named_plainly else "{weight}_scale_inv"))
    if codes.dtype.name == "int8":
        declared = layer.values.get(f"{layer.folder}config.expert_dtype") or layer.config.get(
            str, "expert_dtype"
        )
        if declared != "fp4":
            raise UnknownLayout(
                "its fp8 weight is int8, and expert_dtype does not say that those bytes are fp4"
            )
        return scaled(float4_codes(codes), along_rows(codes, MX_BLOCK), scales), "fp4"
    if scales.numel > 1 and (block := layer.config.items("weight_block_size", int)):
        return scaled(codes, along_rows(codes, *block), scales), "fp8"
    if scales.numel > 1 and scales.shape not in (codes.shape[:-1], (*codes.shape[:-1], 1)):
        layer.config.required(int, "weight_block_size")
    return by_tensor_or_row(codes, scales), "fp8"


def _gpt_oss(layer: Layer) -> Decoded:
    blocks = layer.part("{weight}_blocks", "uint8", ndim=4)
    if blocks.shape[-1] != MX_BLOCK // 2:
        raise UnknownLayout(f"its blocks are {blocks.shape[-1]} bytes, a layout that is not known")
    codes = float4_codes(reshaped(blocks, (*blocks.shape[:2], blocks.shape[2] * blocks.shape[3])))
    scales = as_scales(layer.part("{weight}_scales", "uint8", E8M0.name))
    return transposed(scaled(codes, along_rows(codes, MX_BLOCK), scales)), "mxfp4"


def _modelopt(layer: Layer) -> Decoded:
    config, codes = layer.config, layer.part("{weight}")
    algorithm = config.get(str, f"quantized_layers.{layer.module}.quant_algo", "quant_algo") or "NVFP4"
    weight: Tensor
    if "NVFP4" in algorithm.upper() and codes.dtype.name == "uint8":
        scales = layer.part("{weight}_scale", "float8_e4m3fn")
        scales = with_global_scale(scales, "*", layer.part("{weight}_scale_2"))
        group_size = config.size("group_size") if config.has("group_size") else NV_BLOCK
        weight, form = scaled(float4_codes(codes), along_rows(codes, group_size), scales), "nvfp4"
    elif algorithm.upper() in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN") and codes.dtype.name in FLOAT8_TYPES:
        weight, form = by_tensor_or_row(codes, layer.part("{weight}_scale")), "fp8"
    else:
        raise UnknownLayout(f"ModelOpt's {algorithm} layout with {codes.dtype} codes is not known")
    if factors := layer.optional("{module}pre_quant_scale"):  # The layer multiplies its inputs by these.
        if factors.numel != weight.shape[-1]:
            raise TensorQLError(f"its pre_quant_scale has {factors.numel:,} values, not {weight.shape[-1]:,}")
        weight = combined("*", weight, reshaped(factors, (-1,)))
    return weight, f"modelopt {form}"


FP8 = Scheme("fp8", ("fp8",), {"": ""}, ("{weight}_scale_inv",), ("{weight}_scale",), _fp8)
GPT_OSS = Scheme("mxfp4", ("mxfp4",), {"_blocks": ""}, ("{weight}_scales",), (), _gpt_oss)
MODELOPT = Scheme(
    "modelopt",
    ("modelopt", "modelopt_fp4"),
    {"": ""},
    ("{weight}_scale_2",),
    ("{weight}_scale", "{module}pre_quant_scale"),
    _modelopt,
)
