"""GPTQ and AWQ, which keep a layer as `qweight`, `qzeros` and `scales`, with inputs on the first axis."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np

from tensorql.core.boxes import BLOCK, Box, tile_shape, tiles
from tensorql.core.dtypes import Array
from tensorql.core.errors import TensorQLError
from tensorql.core.tensor import Tensor
from tensorql.quantization.codes import UINT8, BitStream, Transposed, WordRows
from tensorql.quantization.scaled import UnknownLayout, scaled
from tensorql.views.dequantize.config import QuantizationConfig, matches
from tensorql.views.dequantize.conv1d import as_in_model
from tensorql.views.dequantize.layer import Decoded, Layer, Scheme, require_shape
from tensorql.views.dequantize.settings import HARMLESS, INT32_WORDS, Settings, names
from tensorql.views.derived import UnaryView

_AWQ_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)
_SECTIONS = "activation|adapter|fallback|foem|gptaq|hessian|rotation|smooth"
_OVERRIDE = re.compile(rf"(.*?)\.(?:(?:{_SECTIONS})\.[\w.]+|\w+)")
"""A pattern, which may hold dots, and then a setting or a path into a section of settings."""


@dataclass(frozen=True, eq=False)
class Incremented(UnaryView):
    amount: int
    mask: int

    def read(self, box: Box) -> Array:
        values = self.source.read(box)
        return ((values.astype(np.int64) + self.amount) & self.mask).astype(values.dtype)


def _gptq(layer: Layer) -> Decoded:
    config = layer.config
    bits = config.size("bits")
    layout = (config.get(str, "checkpoint_format", "format") or "gptq").lower()
    if bits not in (2, 3, 4, 8):
        raise UnknownLayout(f"GPTQ's layout at {bits} bits is not known")
    words, packed_zeros = (layer.part(f"{{module}}{name}", "int32", ndim=2) for name in ("qweight", "qzeros"))
    scales = layer.part("{module}scales", ndim=2)
    groups = layer.optional("{module}g_idx")
    if groups is None and config.get(bool, "desc_act"):
        raise TensorQLError(f"'{layer.name_of('{module}g_idx')}' is absent, though desc_act is true")
    n_out = words.shape[1]
    n_in = words.shape[0] * 32 // bits if groups is None else groups.numel
    group_size = _group_size(config, n_in)
    n_groups = -(-n_in // group_size)
    settings = f"{n_in:,} inputs at {bits} bits in groups of {group_size}"
    require_shape(words, "qweight", (-(-n_in * bits // 32), n_out), settings)
    require_shape(packed_zeros, "qzeros", (n_groups, -(-n_out * bits // 32)), settings)
    require_shape(scales, "scales", (n_groups, n_out), settings)
    zeros: Tensor = BitStream(UINT8, scales.shape, packed_zeros, bits)
    if layout == "gptq":
        if not config.get(bool, "sym") and _holds(zeros, (1 << bits) - 1):
            layer.warnings.append("GPTQ v1 cannot store a zero point of 0, so loaders disagree about")
        zeros = _v1_zeros(zeros, packed_zeros, bits)
    codes = BitStream(UINT8, (n_out, n_in), Transposed.of(words), bits)
    weight = scaled(codes, (1, group_size), Transposed.of(scales), Transposed.of(zeros), groups=groups)
    return as_in_model(layer, weight), f"{layout} int{bits}"


def _v1_zeros(stored: Tensor, words: Tensor, bits: int) -> Tensor:
    """Version 1 stores each less one. As GPTQModel's loader does, whole words get it back where they can."""
    if 32 % bits:
        return Incremented(UINT8, stored.shape, stored, 1, (1 << bits) - 1)
    ones = sum(1 << shift for shift in range(0, 32, bits))
    return BitStream(UINT8, stored.shape, Incremented(words.dtype, words.shape, words, ones, -1), bits)


def _holds(tensor: Tensor, value: int) -> bool:
    return any(
        (tensor.read(box) == value).any() for box in tiles(tensor.shape, tile_shape(tensor.shape, BLOCK))
    )


def _in_force(layer: Layer) -> QuantizationConfig:
    """The first pattern under `dynamic` that matches the module's path decides."""
    common = layer.config.without(names("dynamic"))
    dynamic = layer.config.under("dynamic")
    for pattern in dynamic.remembered("patterns", lambda: _patterns(dynamic)):
        if matches(pattern.removeprefix("+:"), layer.module):
            return common.updated(dynamic.under(pattern))
    return common


def _patterns(dynamic: QuantizationConfig) -> list[str]:
    """Those that start with `-:` choose layers to leave unquantised."""
    overrides = (_OVERRIDE.fullmatch(key) for key in dynamic.values if not key.startswith("-:"))
    return list(dict.fromkeys(override[1] for override in overrides if override))


def _group_size(config: QuantizationConfig, n_in: int) -> int:
    spellings = "group_size", "q_group_size"
    return max(n_in, 1) if config.required(int, *spellings) == -1 else config.size(*spellings)


def _awq(layer: Layer) -> Decoded:
    config = layer.config
    bits = config.size("bits", "w_bit")
    if bits != 4:
        raise UnknownLayout(f"AWQ's layout at {bits} bits is not known")
    if config.get(str, "backend") == "llm-awq":
        raise UnknownLayout("the layout of llm-awq is not known")
    words, zeros = (layer.part(f"{{module}}{name}", "int32", ndim=2) for name in ("qweight", "qzeros"))
    scales = layer.part("{module}scales", ndim=2)
    n_in = words.shape[0]
    n_out = 8 * words.shape[1]
    group_size = _group_size(config, n_in)
    n_groups = -(-n_in // group_size)
    settings = f"{n_in:,} inputs in groups of {group_size}"
    require_shape(zeros, "qzeros", (n_groups, n_out // 8), settings)
    require_shape(scales, "scales", (n_groups, n_out), settings)
    codes, zeros = (
        WordRows(UINT8, (n_out, part.shape[0]), Transposed.of(part), 4, _AWQ_SHIFTS)
        for part in (words, zeros)
    )
    weight = scaled(codes, (1, group_size), Transposed.of(scales), zeros)
    return as_in_model(layer, weight), "awq int4"


_INTEGERS = {"data_type": ("int", "int_asym", "int_sym"), "pack_dtype": INT32_WORDS}
_GPTQ_SETTINGS = Settings(
    read=names("bits desc_act group_size q_group_size sym"),
    choices={
        **_INTEGERS,
        **dict.fromkeys(("checkpoint_format", "format"), ("gptq", "gptq_v2")),
        "method": ("gptq",),
    },
    harmless=HARMLESS | names("backend"),
)
_AWQ_SETTINGS = Settings(
    read=names("backend bits group_size q_group_size w_bit"),
    choices={
        **_INTEGERS,
        **dict.fromkeys(("checkpoint_format", "format", "version"), ("gemm",)),
        "method": ("awq",),
    },
    # The zero points are stored even if they are all alike, and AWQ never reorders its inputs.
    harmless=HARMLESS | names("desc_act sym zero_point"),
)
GPTQ = Scheme(
    "gptq",
    ("gptq",),
    {"qweight": "weight"},
    ("{module}g_idx",),
    ("{module}qzeros", "{module}scales"),
    _gptq,
    _GPTQ_SETTINGS,
    _in_force,
)
AWQ = Scheme(
    "awq",
    ("awq",),
    {"qweight": "weight"},
    ("{module}qzeros",),
    ("{module}scales",),
    _awq,
    _AWQ_SETTINGS,
    _in_force,
)
