"""transformers and GPTQModel keep weights in 8-bit floats, with scales by block, row or tensor."""

from __future__ import annotations

from tensorql.core.boxes import Shape
from tensorql.core.dtypes import FLOAT32
from tensorql.core.tensor import Tensor
from tensorql.quantization.config import NO_CONFIG
from tensorql.quantization.scaled import UnknownLayout, scaled
from tensorql.quantization.schemes.conv1d import as_in_model
from tensorql.quantization.schemes.floats import (
    FLOAT8_TYPES,
    MX_BLOCK,
    along_rows,
    as_scales,
    by_tensor_or_row,
    float4_codes,
)
from tensorql.quantization.schemes.layer import Decoded, Layer, Scheme
from tensorql.quantization.schemes.settings import HARMLESS, INT32_WORDS, Settings, names
from tensorql.views.operations.arithmetic import combined
from tensorql.views.operations.cast import cast

_SCALES = ("{weight}_scale_inv", "{module}qscale_weight", "{weight}_scale", "{module}scale")
"""One tensor goes by these names."""


def _decode(layer: Layer) -> Decoded:
    codes = layer.part("{weight}", *FLOAT8_TYPES, "int8")
    scales = as_scales(layer.part(next(filter(layer.has, _SCALES), _SCALES[0])))
    if codes.dtype.name == "int8":
        return _float4(layer, codes, scales), "fp4"
    if layer.config.has("weight_scale_semantics"):
        # GPTQModel's weight_scale_inv divides. Everyone else's multiplies, despite its name.
        weight = _float8(layer, codes, combined("/", 1, cast(scales, FLOAT32)))
        return as_in_model(layer, weight), "fp8"
    if not layer.config.place and layer.has(_SCALES[0]) and scales.shape == codes.shape[:-1]:
        raise UnknownLayout(NO_CONFIG)  # Scales by row are GPTQModel's default, so they may divide.
    return _float8(layer, codes, scales), "mxfp8" if layer.config.method == "mxfp8" else "fp8"


def _float4(layer: Layer, words: Tensor, scales: Tensor) -> Tensor:
    of_model = layer.values.get(f"{layer.folder}config.expert_dtype")
    if (of_model or layer.config.get(str, "expert_dtype")) != "fp4":
        raise UnknownLayout("its fp8 weight is int8, and expert_dtype does not say that those bytes are fp4")
    return scaled(float4_codes(words), along_rows(words, MX_BLOCK), scales)


def _float8(layer: Layer, codes: Tensor, scales: Tensor) -> Tensor:
    block = tuple(layer.config.items("weight_block_size", int))
    if not block and layer.config.method == "mxfp8":
        block = (1, MX_BLOCK)
    if sides := _sides_within_expert(codes.shape, scales.shape, block):
        return scaled(codes, along_rows(codes, *sides), scales)
    if block and scales.numel > 1:
        return scaled(codes, along_rows(codes, *block), scales)
    if scales.numel > 1 and scales.shape not in (codes.shape[:-1], (*codes.shape[:-1], 1)):
        layer.config.required(int, "weight_block_size")
    return by_tensor_or_row(codes, scales)


def _sides_within_expert(shape: Shape, scale_shape: Shape, block: Shape) -> Shape | None:
    """Each of a stack of experts may have one scale, or one for its gate half and one for its up half."""
    if len(shape) != 3:
        return None
    n_experts, n_out, n_in = shape
    if scale_shape in ((n_experts,), (n_experts, 1, 1)):
        return n_out, n_in
    is_one_block = not block or (n_out <= block[0] and n_in <= block[-1])
    if scale_shape == (n_experts, 2, 1) and is_one_block and n_out % 2 == 0:
        return n_out // 2, n_in
    return None


_SETTINGS = Settings(
    read=names("weight_block_size"),
    choices={
        "bits": (8,),
        "checkpoint_format": FLOAT8_TYPES,
        "data_type": ("fp", "fp8"),
        "expert_dtype": ("fp4", "fp8"),
        "fmt": ("e4m3", "e5m2", *FLOAT8_TYPES),
        "format": FLOAT8_TYPES,
        "method": ("fp8",),
        "pack_dtype": INT32_WORDS,
        "scale_fmt": ("float", "ue8m0"),
        "store_dtype": ("fp8",),
        "weight_scale_method": ("block", "row", "tensor"),
        "weight_scale_semantics": ("inverse",),
    },
    # These say how the scales are spread, which their shapes must bear out.
    harmless=HARMLESS | names("act_per_tensor extra_config group_size sym weight_per_tensor"),
)
FP8 = Scheme(
    "fp8",
    ("fp8", "mxfp8"),
    {"": ""},
    _SCALES[:2],
    _SCALES[2:],
    _decode,
    _SETTINGS,
    float8_signs=("{module}scale",),
)
