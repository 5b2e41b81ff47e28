"""NVIDIA's ModelOpt has NVFP4, with or without a low-rank part, and FP8 and MXFP8."""

from __future__ import annotations

from tensorql.core.errors import TensorQLError
from tensorql.core.tensor import Tensor
from tensorql.quantization.config import QuantizationConfig
from tensorql.quantization.scaled import UnknownLayout, scaled
from tensorql.quantization.schemes import floats
from tensorql.quantization.schemes.conv1d import as_in_model
from tensorql.quantization.schemes.layer import Decoded, Layer, Scheme, require_shape
from tensorql.quantization.schemes.settings import HARMLESS, Settings, names
from tensorql.views.operations.arithmetic import combined
from tensorql.views.operations.matmul import matmul
from tensorql.views.operations.reshape import reshaped

_NVFP4 = ("NVFP4", "NVFP4_AWQ", "NVFP4_SVD", "W4A16_NVFP4", "W4A8_NVFP4_FP8")
_FP8 = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN")
_STACKED_SCALE = "{weight}_weight_scale"
_LOW_RANK = ("{module}svdquant_lora_a", "{module}svdquant_lora_b")


def _decode(layer: Layer) -> Decoded:
    if layer.has(_STACKED_SCALE):
        raise UnknownLayout("ModelOpt's layout for a stack of experts is not known")
    _check_groups(layer.config.under("config_groups"))
    guess = "NVFP4_SVD" if any(map(layer.has, _LOW_RANK)) else "NVFP4"
    algorithm = (layer.config.get(str, "quant_algo") or guess).upper()
    weight, form = _scaled_codes(layer, algorithm)
    if algorithm == "NVFP4_SVD":
        weight = combined("+", weight, _low_rank_part(layer, weight))
    if factors := layer.optional("{module}pre_quant_scale"):  # The layer multiplies its inputs by these.
        if factors.numel != weight.shape[-1]:
            raise TensorQLError(f"its pre_quant_scale has {factors.numel:,} values, not {weight.shape[-1]:,}")
        weight = combined("*", weight, reshaped(factors, (-1,)))
    return as_in_model(layer, weight), f"modelopt {form}"


def _scaled_codes(layer: Layer, algorithm: str) -> Decoded:
    codes = layer.part("{weight}")
    is_float8 = codes.dtype.name in floats.FLOAT8_TYPES
    if algorithm in _NVFP4 and codes.dtype.name == "uint8":
        scales = layer.part("{weight}_scale", "float8_e4m3fn")
        scales = floats.with_global_scale(scales, "*", layer.part("{weight}_scale_2"))
        block = floats.along_rows(codes, layer.config.size_or("group_size", floats.NV_BLOCK))
        return scaled(floats.float4_codes(codes), block, scales), "nvfp4"
    if algorithm == "MXFP8" and is_float8:
        scales = floats.as_scales(layer.part("{weight}_scale", "uint8", floats.E8M0.name))
        block = floats.along_rows(codes, layer.config.size_or("group_size", floats.MX_BLOCK))
        return scaled(codes, block, scales), "mxfp8"
    if algorithm in _FP8 and is_float8:
        return floats.by_tensor_or_row(codes, layer.part("{weight}_scale")), "fp8"
    raise UnknownLayout(f"ModelOpt's {algorithm} layout with {codes.dtype} codes is not known")


def _low_rank_part(layer: Layer, weight: Tensor) -> Tensor:
    """SVDQuant takes this out of the weight, and quantises what is left."""
    down, up = (layer.part(template, ndim=2) for template in _LOW_RANK)
    rank = down.shape[0]
    settings = f"a weight of {list(weight.shape)} at rank {rank}"
    require_shape(down, "svdquant_lora_a", (rank, weight.shape[-1]), settings)
    require_shape(up, "svdquant_lora_b", (weight.shape[-2], rank), settings)
    return matmul(up, down)


def _check_groups(groups: QuantizationConfig) -> None:
    """They repeat `quant_algo` in the words of compressed-tensors."""
    for key in groups.keys():  # noqa: SIM118
        _GROUP.check(groups.under(key))
        _GROUP_WEIGHTS.check(groups.under(key).under("weights"))


def _in_force(layer: Layer) -> QuantizationConfig:
    """Under mixed precision, a layer has the settings of the nearest module that is listed."""
    listed = layer.config.under("quantized_layers")
    if not listed.values:
        return layer.config
    common = layer.config.without(names("config_groups quantized_layers"))
    module = layer.module
    while module and not listed.has(f"{module}.quant_algo"):
        module = module.rpartition(".")[0]
    return common.updated(listed.under(module))


_TOLD_BY_TENSORS = names("lora_rank pre_quant_scale")
_GROUP = Settings(read=names("weights"), harmless=HARMLESS | _TOLD_BY_TENSORS | names("targets"))
_GROUP_WEIGHTS = Settings(harmless=names("block_structure group_size num_bits strategy symmetric type"))
MODELOPT = Scheme(
    "modelopt",
    ("modelopt", "modelopt_fp4"),
    {"": ""},
    ("{weight}_scale_2", _STACKED_SCALE),
    ("{weight}_scale", "{module}pre_quant_scale", f"{_STACKED_SCALE}_2", *_LOW_RANK),
    _decode,
    Settings(read=names("config_groups group_size quant_algo"), harmless=HARMLESS | _TOLD_BY_TENSORS),
    _in_force,
)
