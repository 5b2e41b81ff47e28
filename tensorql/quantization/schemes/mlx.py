"""MLX's codes run through uint32 words."""

from __future__ import annotations

from tensorql.core.dtypes import dtype_named
from tensorql.core.errors import TensorQLError
from tensorql.core.tensor import Tensor
from tensorql.quantization.codes import UINT8, BitStream
from tensorql.quantization.config import QuantizationConfig
from tensorql.quantization.scaled import UnknownLayout, scaled
from tensorql.quantization.schemes.floats import E8M0, FLOAT4, along_rows, with_global_scale
from tensorql.quantization.schemes.layer import Decoded, Layer, Scheme
from tensorql.quantization.schemes.settings import Settings, names
from tensorql.views.operations.arithmetic import combined
from tensorql.views.operations.cast import bitcast

_E4M3 = dtype_named("float8_e4m3fn")
_FLOAT_MODES = {"mxfp4": (FLOAT4, E8M0), "mxfp8": (_E4M3, E8M0), "nvfp4": (FLOAT4, _E4M3)}
"""Each mode has a type for its codes and one for its scales."""
_DEFAULTS = {
    "affine": {"bits": 4, "group_size": 64},
    "mxfp4": {"bits": 4, "group_size": 32},
    "mxfp8": {"bits": 8, "group_size": 32},
    "nvfp4": {"bits": 4, "group_size": 16},
}
_LARGEST_NVFP4 = 6 * 448
"""This is the largest code times the largest scale. MLX's global scale is the value that it stands for."""


def _decode(layer: Layer) -> Decoded:
    bits = layer.config.size("bits")
    group_size = layer.config.size("group_size")
    mode = layer.config.get(str, "mode") or "affine"
    words = layer.part("{weight}", "uint32")
    is_known_float = mode in _FLOAT_MODES and _FLOAT_MODES[mode][0].bits == bits
    if bits > 8 or not (mode == "affine" or is_known_float):
        raise UnknownLayout(f"MLX's {mode} layout at {bits} bits is not known")
    if words.shape[-1] * 32 % bits:
        raise TensorQLError(f"its rows of {words.shape[-1]:,} words do not hold codes of {bits} bits")
    shape = (*words.shape[:-1], words.shape[-1] * 32 // bits)
    block = along_rows(words, group_size)
    if mode == "affine":
        scales = layer.part("{module}scales")
        biases = layer.part("{module}biases")
        return scaled(BitStream(UINT8, shape, words, bits), block, scales, bias=biases), f"mlx int{bits}"
    codes = BitStream(_FLOAT_MODES[mode][0], shape, words, bits)
    return scaled(codes, block, _float_scales(layer, mode)), f"mlx {mode}"


def _float_scales(layer: Layer, mode: str) -> Tensor:
    scales = bitcast(layer.part("{module}scales", "uint8"), _FLOAT_MODES[mode][1])
    if mode == "nvfp4" and (layer.has("{module}global_scale") or layer.config.get(bool, "global_scale")):
        global_scale = combined("/", layer.part("{module}global_scale"), _LARGEST_NVFP4)
        return with_global_scale(scales, "*", global_scale)
    return scales


def _in_force(layer: Layer) -> QuantizationConfig:
    """A module's own settings inherit nothing. What they leave out has the default of their mode."""
    config = layer.config
    common = config.without(config.remembered("modules", lambda: _module_heads(layer)))
    own = config.under(layer.module)
    if not own.values:
        return common
    defaults = _DEFAULTS.get(own.get(str, "mode") or "affine", _DEFAULTS["affine"])
    given = {key: value for key, value in own.values.items() if value is not None}
    return common.without(_SETTINGS.read).updated(QuantizationConfig(own.place, defaults | given))


def _module_heads(layer: Layer) -> frozenset[str]:
    """The paths of modules are keys beside the settings. These are their first parts."""
    found = set()
    for key in layer.config.values:
        path, _, leaf = key.rpartition(".")
        if (path and leaf in _SETTINGS.read) or f"{layer.folder}{key}.weight" in layer.rows:
            found.add(key.partition(".")[0])
    return frozenset(found)


_SETTINGS = Settings(read=names("bits global_scale group_size mode"), harmless=names("quantize_input"))
MLX = Scheme(
    "mlx",
    ("mlx",),
    {"weight": "weight"},
    ("{module}scales",),
    ("{module}biases", "{module}global_scale"),
    _decode,
    _SETTINGS,
    _in_force,
)
