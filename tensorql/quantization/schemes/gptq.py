"""GPTQ and AWQ keep a layer as `qweight`, `qzeros` and `scales`, with inputs on the first axis."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tensorql.core.boxes import Box, Shape
from tensorql.core.dtypes import Array
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.core.tensor import Tensor, decoded_blocks
from tensorql.quantization.codes import UINT8, BitStream, word_fields
from tensorql.quantization.config import QuantizationConfig, matches
from tensorql.quantization.scaled import UnknownLayout, scaled
from tensorql.quantization.schemes.conv1d import as_in_model
from tensorql.quantization.schemes.layer import Decoded, Layer, Scheme, require_shape
from tensorql.quantization.schemes.settings import HARMLESS, INT32_WORDS, Settings, names
from tensorql.views.operations.derived import UnaryView
from tensorql.views.operations.permute import transposed

_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)
_SECTIONS = "activation|adapter|fallback|foem|gptaq|hessian|rotation|smooth"
_OVERRIDE = re.compile(rf"(.*?)\.(?:(?:{_SECTIONS})\.[\w.]+|\w+)")
"""An override is a pattern, which may hold dots, and then a setting or a path into a section of settings."""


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
    codes = BitStream(UINT8, (n_out, n_in), transposed(words), bits)
    weight = scaled(codes, (1, group_size), transposed(scales), transposed(zeros), groups=groups)
    return as_in_model(layer, weight), f"{layout} int{bits}"


def _v1_zeros(stored: Tensor, words: Tensor, bits: int) -> Tensor:
    """Version 1 stores each less one. As GPTQModel's loader does, whole words get it back where they can."""
    if 32 % bits:
        return Incremented(UINT8, stored.shape, stored, 1, (1 << bits) - 1)
    ones = sum(1 << shift for shift in range(0, 32, bits))
    return BitStream(UINT8, stored.shape, Incremented(words.dtype, words.shape, words, ones, -1), bits)


def _holds(tensor: Tensor, value: int) -> bool:
    return any((values == value).any() for values in decoded_blocks(tensor))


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
    codes = word_fields(transposed(words), bits, 0, _AWQ_ORDER)
    zeros = word_fields(transposed(zeros), bits, 0, _AWQ_ORDER)
    weight = scaled(codes, (1, group_size), transposed(scales), zeros)
    return as_in_model(layer, replace(weight, is_column_major=True)), "awq int4"


def word_readings(words: Shape, scales: Shape, zeros: Shape) -> Iterator[tuple[str, str]]:
    """Yield the layouts above that tensors of these shapes could have, for a layer that has no config.

    Each comes as its name and a view expression, in which {0}, {1} and {2} stand for the three tensors.
    """
    n_rows, n_words = words
    n_groups, n_out = scales
    per_word = n_out // max(1, zeros[-1] if zeros else 0)
    if per_word not in (4, 8, 16):
        return
    bits = 32 // per_word
    # GPTQ packs the inputs into words, and AWQ the outputs.
    packs_inputs = n_words == n_out
    axis = 0 if packs_inputs else 1
    n_in = n_rows * per_word if packs_inputs else n_rows
    block = [_likely_group_size(n_in, n_groups), 1]

    def expression(order: str = "", correction: str = "") -> str:
        codes = f"unpack({{0}}, bits={bits}, axis={axis}{order})"
        zero_points = f"unpack({{2}}, bits={bits}, axis=1{order}){correction}"
        return f"transpose(dequantize({codes}, {{1}}, {zero_points}, block={block}))"

    if packs_inputs:
        yield f"gptq int{bits}", expression(correction=" + 1")
        yield f"gptq_v2 int{bits}", expression()
        return
    if bits == 4:
        yield "awq int4", expression(order=f", order={list(_AWQ_ORDER)}")
    yield f"int{bits} packed in plain order", expression()


def _likely_group_size(n_in: int, n_groups: int) -> int:
    """Quantisers choose a power of two, and leave the last group short if they must."""
    even = -(-n_in // n_groups)
    power = 1 << (even - 1).bit_length()
    return power if n_groups > 1 and -(-n_in // power) == n_groups else even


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
