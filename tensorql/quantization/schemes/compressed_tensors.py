"""compressed-tensors is the format of llm-compressor and vLLM."""

from __future__ import annotations

import re
from dataclasses import replace

from tensorql.core.boxes import Shape
from tensorql.core.errors import TensorQLError
from tensorql.core.parts import PlainValue
from tensorql.core.records import dataclass
from tensorql.core.tensor import Tensor, decoded_blocks
from tensorql.quantization.codes import UINT8, BitStream, word_fields
from tensorql.quantization.config import NO_CONFIG, QuantizationConfig
from tensorql.quantization.scaled import UnknownLayout, scaled
from tensorql.quantization.schemes import floats
from tensorql.quantization.schemes.config_groups import Groups, groups_of
from tensorql.quantization.schemes.layer import Decoded, Layer, Scheme, require_shape
from tensorql.quantization.schemes.settings import HARMLESS, Settings, names
from tensorql.views.operations.arithmetic import combined
from tensorql.views.operations.permute import transposed

_UNPACKED = ("float-quantized", "int-quantized", "naive-quantized", "mxfp8-quantized")
_LAST_PADDED = (0, 12)
_FIRST_DENSE = (0, 21)


@dataclass(frozen=True)
class _Fit:
    group: QuantizationConfig
    decoded: Decoded
    used: set[int]


def _decode(layer: Layer) -> Decoded:
    weight, form = _configured(layer) if layer.config.place else _by_tensors(layer)
    if layer.has("{weight}_shape") and tuple(layer.small_part("{weight}_shape").tolist()) != weight.shape:
        raise TensorQLError(f"its weight_shape is not the shape of its codes, {list(weight.shape)}")
    return weight, f"compressed-tensors {form}"


def _configured(layer: Layer) -> Decoded:
    """Several groups may be the layer's. The one that fits its tensors is taken."""
    config = layer.config
    if config.has("transform_config"):
        raise UnknownLayout("its weights were rotated, as transform_config says, and that is not undone")
    if config.get(str, "sparsity_config.format") not in (None, "dense"):
        raise UnknownLayout("it is also stored sparsely, as sparsity_config says")
    targeting, renamed = groups_of(layer)
    errors: list[Exception] = []
    fits = _fits(layer, targeting, errors) or _fits(layer, renamed, errors)
    # If none fits, a setting that is not known may be why.
    for group in [fit.group for fit in fits] or targeting or renamed:
        _GROUP.check(group)
        _WEIGHTS.check(group.under("weights"))
    if not fits:
        raise errors[0] if errors else TensorQLError(f"no group of {config.place}.config_groups targets it")
    first, *others = (_WEIGHTS.relevant(fit.group.under("weights")).values for fit in fits)
    if any(settings != first for settings in others):
        raise UnknownLayout("several config_groups fit it, and only the model's code would tell which")
    _check_a_loader_agrees(layer, fits[0].group)
    layer.used.update(fits[0].used)
    return fits[0].decoded


def _check_a_loader_agrees(layer: Layer, group: QuantizationConfig) -> None:
    """A loader believes the config, so tensors that contradict it would run as another model."""
    if layer.module in layer.config.remembered("ignored", lambda: _ignored_modules(layer)):
        raise UnknownLayout("it is quantised, but its config lists it under ignore")
    if group.values.get("input_activations.dynamic") is False and not layer.has("{module}input_scale"):
        raise UnknownLayout("its config has static activations, but it has no input_scale")
    # Early releases stored zero points of 0 for symmetric weights too.
    zero = layer.optional("{weight}_zero_point")
    if group.values.get("weights.symmetric") is True and zero is not None and _holds_nonzero(zero):
        raise UnknownLayout("its config calls it symmetric, but it has zero points")


def _ignored_modules(layer: Layer) -> set[PlainValue]:
    start = f"{layer.config.place}.ignore."
    return {value for name, value in layer.values.items() if name.startswith(start)}


def _holds_nonzero(tensor: Tensor) -> bool:
    return any(values.any() for values in decoded_blocks(tensor))


def _fits(layer: Layer, groups: Groups, errors: list[Exception]) -> list[_Fit]:
    """Return the groups that fit, and add to `errors` why each of the others does not."""
    fits = []
    for group in groups:
        attempt = replace(layer, used=set())
        try:
            fits.append(_Fit(group, _of_group(attempt, group), attempt.used))
        except (TensorQLError, UnknownLayout) as error:
            errors.append(error)
    return fits


def _of_group(layer: Layer, group: QuantizationConfig) -> Decoded:
    layout = group.get(str, "format") or layer.config.required(str, "format")
    weights = group.under("weights")
    if layout in ("nvfp4-pack-quantized", "mxfp4-pack-quantized"):
        _require_type(weights, "float")
        if weights.size_or("num_bits", 4) != 4:
            raise TensorQLError(f"{weights.place}.num_bits must be 4 for {layout}")
        return _float4(layer, layout[:5], weights.size("group_size"))
    if layout != "pack-quantized" and layout not in _UNPACKED:
        raise UnknownLayout(f"the {layout} layout of compressed-tensors is not known")
    bits = weights.size("num_bits")
    scales = floats.as_scales(layer.part("{weight}_scale"))
    asymmetric = weights.get(bool, "symmetric") is False or layer.has("{weight}_zero_point")
    zero: Tensor | float = layer.part("{weight}_zero_point") if asymmetric else 0.0
    if layout in _UNPACKED:
        codes = layer.part("{weight}", "int8", *floats.FLOAT8_TYPES)
    else:
        codes, zero = _packed(layer, bits, zero, scales)
    _require_type(weights, "float" if codes.dtype.inexact else "int")
    block = _block(weights, codes)
    groups = layer.optional("{weight}_g_idx")
    if groups is not None and (layer.small_part("{weight}_g_idx") == -1).any():
        groups = None
    is_reordered = weights.values.get("actorder") in ("group", "dynamic", True)
    if is_reordered and not layer.has("{weight}_g_idx"):
        raise TensorQLError(f"'{layer.name_of('{weight}_g_idx')}' is absent, though actorder is group")
    form = "fp8" if codes.dtype.inexact else f"int{bits}"
    return scaled(codes, block, scales, zero, groups=groups), form


def _require_type(weights: QuantizationConfig, of_codes: str) -> None:
    if (declared := weights.get(str, "type")) not in (None, of_codes):
        raise UnknownLayout(f"its config has type = {declared!r} for codes that are {of_codes}s")


def _block(weights: QuantizationConfig, codes: Tensor) -> Shape:
    match weights.required(str, "strategy"):
        case "tensor":
            return codes.shape
        case "channel":
            return floats.along_rows(codes, codes.shape[-1])
        case "group" | "tensor_group":
            return floats.along_rows(codes, weights.size("group_size"))
        case "block":
            return floats.along_rows(codes, *weights.items("block_structure", int))
        case strategy:
            raise UnknownLayout(f"the {strategy} strategy of compressed-tensors is not known")


def _packed(layer: Layer, bits: int, zero: Tensor | float, scales: Tensor) -> tuple[Tensor, Tensor | float]:
    """Return the codes and their zero points, both as stored: with 2^(bits - 1) added."""
    if bits > 8:
        raise UnknownLayout(f"the layout of compressed-tensors at {bits} bits is not known")
    words = layer.part("{weight}_packed", "int32")
    shape = tuple(layer.small_part("{weight}_shape", "int32", "int64").tolist())
    if len(shape) != len(words.shape) or min(shape) < 0:
        raise TensorQLError(f"its weight_shape, {list(shape[:8])}, does not fit {list(words.shape)} words")
    padded = _is_padded(layer.config, shape[-1], words.shape[-1], bits)
    codes = _unpacked(words, "weight_packed", shape, bits, padded)
    if not isinstance(zero, Tensor):
        return codes, float(1 << bits - 1)
    if zero.dtype.name != "int32" or len(zero.shape) < 2:
        return codes, combined("+", zero, 1 << bits - 1)
    across = transposed(scales).shape if len(scales.shape) > 1 else (1, scales.numel)
    return codes, transposed(_unpacked(transposed(zero), "transposed zero point", across, bits, padded))


def _is_padded(config: QuantizationConfig, n_codes: int, n_words: int, bits: int) -> bool:
    """Earlier releases let no code straddle two words."""
    if 32 % bits == 0 or n_words != -(-n_codes // (32 // bits)):
        return False
    if n_words != -(-n_codes * bits // 32):
        return True
    version = tuple(map(int, re.findall(r"[0-9]{1,9}", config.get(str, "version") or "")[:2]))
    if not version or _LAST_PADDED < version < _FIRST_DENSE:
        raise UnknownLayout(f"compressed-tensors has two layouts at {bits} bits, and both fit it")
    return version <= _LAST_PADDED


def _unpacked(words: Tensor, role: str, shape: Shape, bits: int, padded: bool) -> Tensor:
    n_words = -(-shape[-1] // (32 // bits)) if padded else -(-shape[-1] * bits // 32)
    require_shape(words, role, (*shape[:-1], n_words), f"{list(shape)} at {bits} bits")
    if not padded:
        return BitStream(UINT8, shape, words, bits)
    codes = word_fields(words, bits, len(shape) - 1, range(32 // bits))
    return replace(codes, shape=shape)


def _float4(layer: Layer, form: str, group_size: int) -> Decoded:
    codes = floats.float4_codes(layer.part("{weight}_packed", "uint8"))
    scales = floats.as_scales(layer.part("{weight}_scale"))
    if form == "nvfp4":
        scales = floats.with_global_scale(scales, "/", layer.part("{weight}_global_scale"))
    zero = layer.optional("{weight}_zero_point") or 0.0
    return scaled(codes, floats.along_rows(codes, group_size), scales, zero), form


def _by_tensors(layer: Layer) -> Decoded:
    """With no config, only the layouts that the types and shapes give away are decoded."""
    scales = layer.part("{weight}_scale")
    if layer.has("{weight}_global_scale"):
        return _float4(layer, "nvfp4", floats.NV_BLOCK)
    if layer.has("{weight}_packed"):
        if scales.dtype.name == "uint8":
            return _float4(layer, "mxfp4", floats.MX_BLOCK)
    else:
        codes = layer.part("{weight}", "int8", *floats.FLOAT8_TYPES)
        if scales.numel == 1 or scales.shape == (*codes.shape[:-1], 1):
            weight = floats.by_tensor_or_row(codes, scales, layer.optional("{weight}_zero_point") or 0.0)
            return weight, "fp8" if codes.dtype.inexact else "int8"
    raise UnknownLayout(NO_CONFIG)


_SETTINGS = Settings(
    read=names("config_groups format sparsity_config transform_config version"),
    choices={"quantization_status": ("calibration", "compressed", "decompressed", "frozen", "initialized")},
    harmless=HARMLESS | names("fp8_dtype_flavor global_compression_ratio moe_sparsity_config"),
)
_GROUP = Settings(read=names("format targets weights"), harmless=HARMLESS)
_WEIGHTS = Settings(
    read=names("block_structure group_size num_bits strategy symmetric type"),
    choices={"actorder": ("dynamic", "group", "static", "weight", True)},
    harmless=names("observer observer_kwargs scale_dtype zp_dtype"),
)
COMPRESSED_TENSORS = Scheme(
    "compressed-tensors",
    ("compressed-tensors", "compressed_tensors", "sparseml"),
    {"_packed": "", "": ""},
    ("{weight}_scale", "{weight}_shape"),
    ("{weight}_zero_point", "{weight}_global_scale", "{weight}_g_idx"),
    _decode,
    _SETTINGS,
)
