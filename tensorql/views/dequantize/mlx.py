"""MLX, whose codes run through uint32 words."""

from __future__ import annotations

from tensorql.core.dtypes import dtype_named
from tensorql.core.errors import TensorQLError
from tensorql.quantization.codes import UINT8, BitStream
from tensorql.quantization.scaled import UnknownLayout, scaled
from tensorql.views.cast import bitcast
from tensorql.views.dequantize.floats import E8M0, FLOAT4, along_rows
from tensorql.views.dequantize.layer import Decoded, Layer, Scheme

_E4M3 = dtype_named("float8_e4m3fn")
_FLOAT_MODES = {"mxfp4": (FLOAT4, E8M0), "mxfp8": (_E4M3, E8M0), "nvfp4": (FLOAT4, _E4M3)}
"""The types of the codes and of the scales."""


def _decode(layer: Layer) -> Decoded:
    own = layer.config.under(layer.module)
    config = own if own.has("bits") else layer.config  # A module's own settings inherit nothing.
    bits, group_size, mode = (
        config.size("bits"),
        config.size("group_size"),
        config.get(str, "mode") or "affine",
    )
    words = layer.part("{weight}", "uint32")
    if bits > 8 or (mode != "affine" and (mode not in _FLOAT_MODES or _FLOAT_MODES[mode][0].bits != bits)):
        raise UnknownLayout(f"MLX's {mode} layout at {bits} bits is not known")
    if words.shape[-1] * 32 % bits:
        raise TensorQLError(f"its rows of {words.shape[-1]:,} words do not hold codes of {bits} bits")
    shape, block = (*words.shape[:-1], words.shape[-1] * 32 // bits), along_rows(words, group_size)
    if mode == "affine":
        scales, biases = layer.part("{module}scales"), layer.part("{module}biases")
        return scaled(BitStream(UINT8, shape, words, bits), block, scales, bias=biases), f"mlx int{bits}"
    code_type, scale_type = _FLOAT_MODES[mode]
    scales = bitcast(layer.part("{module}scales", "uint8"), scale_type)
    return scaled(BitStream(code_type, shape, words, bits), block, scales), f"mlx {mode}"


MLX = Scheme("mlx", ("mlx",), {"weight": "weight"}, ("{module}scales",), ("{module}biases",), _decode)
