"""bitsandbytes has NF4 and FP4, which describe themselves, and LLM.int8."""

from __future__ import annotations

from math import lcm, prod
from typing import Any

from tensorql.core.errors import TensorQLError
from tensorql.core.tensor import Tensor
from tensorql.io.limits import checked_shape, parse_json
from tensorql.quantization.codes import UINT8, BitStream
from tensorql.quantization.scaled import UnknownLayout, scaled
from tensorql.quantization.schemes.conv1d import as_in_model
from tensorql.quantization.schemes.floats import along_rows, by_tensor_or_row
from tensorql.quantization.schemes.layer import Decoded, Layer, Scheme
from tensorql.quantization.schemes.settings import HARMLESS, INT32_WORDS, Settings, names
from tensorql.quantization.unknown_settings import refuse_unknown
from tensorql.views.operations.arithmetic import combined
from tensorql.views.operations.reshape import reshaped

_STATES = {form: f".quant_state.bitsandbytes__{form}" for form in ("nf4", "fp4")}
_STATE_KEYS = names("blocksize dtype nested_blocksize nested_dtype nested_offset quant_type shape")


def _decode(layer: Layer) -> Decoded:
    if layer.part("{weight}").dtype.name == "int8" and not layer.has("{weight}.absmax"):
        return as_in_model(layer, _int8(layer)), "bitsandbytes int8"
    form = "fp4" if layer.has("{weight}" + _STATES["fp4"]) else "nf4"
    state = parse_json(layer.small_part("{weight}" + _STATES[form], "uint8").tobytes(), "its quant_state")
    shape = checked_shape(_field(state, "shape", list))
    refuse_unknown(state, _STATE_KEYS, "its quant_state")
    if state.get("quant_type", form) != form:
        raise UnknownLayout(f"its quant_state is named {form}, but its quant_type is {state['quant_type']!r}")
    words = reshaped(layer.part("{weight}"), (-1,))
    if words.numel != -(-prod(shape) // (2 * words.dtype.itemsize)):
        found = f"{words.numel * words.dtype.itemsize:,} bytes"
        raise TensorQLError(f"it has {found}, which does not fit the shape in its quant_state, {list(shape)}")
    scales: Tensor
    if "nested_blocksize" in state or layer.has("{weight}.nested_absmax"):
        scales = scaled(
            layer.part("{weight}.absmax", "uint8"),
            (_field(state, "nested_blocksize", int),),
            layer.part("{weight}.nested_absmax"),
            bias=_field(state, "nested_offset", float, int),
            table=_table(layer, "nested_quant_map", 256),
        )
    else:
        scales = layer.part("{weight}.absmax", "float32", "float16", "bfloat16")
    block = _field(state, "blocksize", int)
    per_word = 2 * words.dtype.itemsize
    if scales.numel * block == prod(shape) > 0 and shape and shape[-1] % lcm(block, per_word) == 0:
        # No block crosses a row, as is usual, so a tile can be read without the rest of its rows.
        words = reshaped(words, (-1, shape[-1] // per_word))
        scales = reshaped(scales, (-1, shape[-1] // block))
        codes = BitStream(UINT8, (words.shape[0], shape[-1]), words, 4, high_first=True)
    else:
        codes = BitStream(UINT8, (prod(shape),), words, 4, high_first=True)
    weight = scaled(codes, along_rows(codes, block), scales, table=_table(layer, "quant_map", 16))
    return as_in_model(layer, reshaped(weight, shape)), f"bitsandbytes {form}"


def _field(state: Any, key: str, *kinds: type) -> Any:
    if not isinstance(state, dict) or type(state.get(key)) not in kinds:
        raise TensorQLError(f"its quant_state has no valid {key}")
    return state[key]


def _table(layer: Layer, name: str, size: int) -> Tensor:
    table = layer.part(f"{{weight}}.{name}")
    if table.shape != (size,) or table.dtype.kind != "float":
        raise TensorQLError(f"its {name} is {table.dtype} {list(table.shape)}, not {size} floats")
    return table


def _int8(layer: Layer) -> Tensor:
    if layer.has("{weight}_format") and layer.small_part("{weight}_format").any():
        raise UnknownLayout("its weight_format is one of the tiled layouts for a GPU, which are not known")
    return by_tensor_or_row(layer.part("{weight}"), combined("/", layer.part("{module}SCB"), 127))


_SETTINGS = Settings(
    choices={
        **dict.fromkeys(("checkpoint_format", "format"), ("fp4", "int8", "nf4")),
        "bnb_4bit_quant_type": ("fp4", "nf4"),
        "method": ("bitsandbytes",),
        "pack_dtype": INT32_WORDS,
    },
    # The tensors describe themselves.
    harmless=HARMLESS
    | names(
        """
        _load_in_4bit _load_in_8bit bits block_size bnb_4bit_compute_dtype bnb_4bit_quant_storage
        bnb_4bit_use_double_quant compress_statistics group_size llm_int8_enable_fp32_cpu_offload
        llm_int8_has_fp16_weight llm_int8_skip_modules llm_int8_threshold load_in_4bit load_in_8bit
        """
    ),
)
BITSANDBYTES = Scheme(
    "bitsandbytes",
    ("bitsandbytes", "bitsandbytes_4bit", "bitsandbytes_8bit"),
    # The codes may be stored under a float type, and only the state is then sure to be bytes.
    {**dict.fromkeys(_STATES.values(), ""), "": ""},
    ("{weight}.absmax", "{weight}.quant_map", "{module}SCB"),
    (
        "{weight}",
        "{weight}.nested_absmax",
        "{weight}.nested_quant_map",
        "{weight}_format",
        *("{weight}" + state for state in _STATES.values()),
    ),
    _decode,
    _SETTINGS,
)
