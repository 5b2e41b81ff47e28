"""Quantised ONNX weights are decoded by what the reader noted of the nodes that use them."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tensorql.core.dtypes import FLOAT32
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.core.tensor import ArrayTensor, Tensor, Undecodable
from tensorql.quantization.codes import UINT8, BitStream
from tensorql.quantization.config import QuantizationConfig
from tensorql.quantization.onnx_names import Original, original_of
from tensorql.quantization.scaled import Factor, UnknownLayout, scaled
from tensorql.quantization.schemes.layer import Decoded, Layer, Scheme, literal
from tensorql.views.operations.arithmetic import combined
from tensorql.views.operations.cast import cast, integer_range
from tensorql.views.operations.derived import checked_axis
from tensorql.views.operations.elementwise import extreme, real_function
from tensorql.views.operations.permute import transposed
from tensorql.views.operations.reshape import reshaped

_FP4_MAGNITUDES = (0.0, 1 / 192, 2 / 3, 1.0, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
# By MatMulBnb4's `quant_type`. A bitsandbytes checkpoint holds its table, but an ONNX model does not.
_BNB4_TABLES = {0: ("fp4", (*_FP4_MAGNITUDES, *(-value for value in _FP4_MAGNITUDES))), 1: ("nf4", _NF4)}


@dataclass(frozen=True)
class _Parts:
    codes: Tensor
    scale: Tensor
    zero: Tensor | None
    groups: Tensor | None


def _decode(layer: Layer) -> Decoded:
    """This also gives the layer the name of its original, which no fixed list of endings can."""
    node = layer.config
    original = original_of(layer.codes_name)
    keeps_name = node.get(bool, "keeps_name")
    if not keeps_name:
        layer.name = original.name
    if problem := node.get(str, "problem"):
        raise UnknownLayout(problem)
    weight, storage = _as_laid_out(layer)
    if not keeps_name and _was_transposed(node, original):
        weight = transposed(weight)
    return weight, f"onnx {storage}"


def _as_laid_out(layer: Layer) -> tuple[Tensor, str]:
    node = layer.config
    if node.has("unscaled"):
        weight = layer.part(literal(layer.codes_name))
        return weight, weight.dtype.name
    parts = _parts(layer)
    weight, storage = _LAYOUTS.get(_operator(layer), _linear)(node, parts)
    if node.has("quantize_scale"):
        storage = f"{UINT8 if parts.zero is None else parts.zero.dtype}, at run time"
    return weight, storage


def _operator(layer: Layer) -> str:
    """Where the note names none, as in some stored snapshots, the catalog has the first consumer."""
    consumers = layer.snapshot.catalog.optional.get("op")
    if operator := layer.config.get(str, "op"):
        return operator
    if consumers is None:
        return ""
    return consumers[layer.row] or ""


def _was_transposed(node: QuantizationConfig, original: Original) -> bool:
    if node.has("transposed"):
        return node.required(bool, "transposed")
    # Stored snapshots may lack that note. The quantiser's blocks lie on axis 0 unless it transposes.
    axis = node.get(int, "axis")
    return original.transposed or (original.weight_only_qdq and axis == 1)


def _parts(layer: Layer) -> _Parts:
    codes = layer.part(literal(layer.codes_name))
    if layer.config.has("quantize_scale"):
        codes = _quantized(layer, codes)
    scale = _input(layer, "scale")
    assert scale is not None
    if layer.config.has("input_scale"):
        scale = _bias_scale(layer, scale)
    return _Parts(codes, scale, _input(layer, "zero_point"), _input(layer, "g_idx"))


def _quantized(layer: Layer, weight: Tensor) -> Tensor:
    """Return the codes that a QuantizeLinear node makes of a weight."""
    node = layer.config
    scale = _input(layer, "quantize_scale")
    zero = _input(layer, "quantize_zero_point")
    assert scale is not None
    dtype = UINT8 if zero is None else zero.dtype
    block_size = node.get(int, "quantize_block_size")
    if dtype.kind != "int" or block_size:
        raise UnknownLayout(
            "the graph quantises it as it runs, in blocks or to floats, which is not supported"
        )
    shape = [1] * len(weight.shape)
    if scale.numel != 1:
        shape[checked_axis(node.required(int, "quantize_axis"), len(shape))] = -1
    offset: Factor = 0.0 if zero is None else cast(reshaped(zero, shape), FLOAT32)
    steps = real_function("rint", combined("/", weight, reshaped(scale, shape)))
    allowed = integer_range(dtype)
    codes = extreme("maximum", combined("+", steps, offset), allowed[0])
    codes = extreme("minimum", codes, allowed[-1])
    # Adding zero times the weight keeps an infinity from being clipped out of sight.
    return combined("+", codes, combined("*", weight, 0))


def _input_name(layer: Layer, role: str) -> str:
    name = layer.config.required(str, role)
    if layer.folder + name not in layer.rows:
        raise TensorQLError(f"its {role}, '{name}', is absent")
    return layer.folder + name


def _input(layer: Layer, role: str) -> Tensor | None:
    return layer.part(literal(_input_name(layer, role))) if layer.config.has(role) else None


def _bias_scale(layer: Layer, weight_scale: Tensor) -> Tensor:
    """The input's scale belongs to an activation, so it is not taken as a part and keeps its row."""
    input_scale = layer.snapshot.tensor_at(layer.rows[_input_name(layer, "input_scale")])
    if isinstance(input_scale, Undecodable) or input_scale.numel != 1:
        raise UnknownLayout("it is a bias, and the scale of its node's input is not one number")
    scale = combined("*", weight_scale, reshaped(input_scale, ()))
    alpha = layer.config.values.get("alpha")
    return combined("*", scale, alpha) if isinstance(alpha, float) else scale


def _linear(node: QuantizationConfig, parts: _Parts) -> tuple[Tensor, str]:
    codes = parts.codes
    zero = parts.zero or 0.0
    if parts.scale.numel == 1:
        flat = scaled(reshaped(codes, (-1,)), (max(codes.numel, 1),), parts.scale, zero)
        return reshaped(flat, codes.shape), codes.dtype.name
    if (given := node.get(int, "axis")) is None:
        raise UnknownLayout("it has several scales, and its node does not say along which axis")
    axis = checked_axis(given, len(codes.shape))
    if block_size := node.get(int, "block_size"):
        block = [1] * len(codes.shape)
    else:
        block = [max(size, 1) for size in codes.shape]
    block[axis] = block_size or 1
    return scaled(codes, tuple(block), parts.scale, zero), codes.dtype.name


def _lstm(node: QuantizationConfig, parts: _Parts) -> tuple[Tensor, str]:
    """The codes are [direction, input, gate], with a scale for each direction or for each of its gates."""
    codes = parts.codes
    if len(codes.shape) != 3:
        raise UnknownLayout(f"the weights of an LSTM have 3 axes, and it has {len(codes.shape)}")
    _, n_in, n_gates = codes.shape
    block = (1, n_in, 1 if len(parts.scale.shape) == 2 else n_gates)
    return transposed(scaled(codes, block, parts.scale, parts.zero or 0.0)), codes.dtype.name


def _n_bits(node: QuantizationConfig, parts: _Parts) -> tuple[Tensor, str]:
    n_out, n_in, block_size = (node.size(key) for key in ("N", "K", "block_size"))
    bits = _packed_bits(node, parts.codes)
    if node.get(int, "weight_prepacked"):
        raise UnknownLayout("it is prepacked for a GPU, a layout that is not known")
    n_blocks = -(-n_in // block_size)
    grid = (n_out, n_blocks)
    words = reshaped(parts.codes, (n_out, n_blocks * block_size * bits // 8))
    codes = BitStream(UINT8, (n_out, n_in), words, bits)
    zero: Factor
    if parts.zero is None:
        zero = float(1 << bits - 1)
    elif parts.zero.dtype is UINT8:
        zero = BitStream(UINT8, grid, reshaped(parts.zero, (n_out, -(-n_blocks * bits // 8))), bits)
    else:
        zero = reshaped(parts.zero, grid)
    weight = scaled(codes, (1, block_size), reshaped(parts.scale, grid), zero, groups=parts.groups)
    return transposed(weight), f"int{bits}"


def _packed_bits(node: QuantizationConfig, words: Tensor) -> int:
    bits = node.size_or("bits", 4)
    if bits not in (2, 4, 8) or words.dtype is not UINT8:
        raise UnknownLayout(f"this layout, {words.dtype} at {bits} bits, is not known")
    return bits


def _bnb4(node: QuantizationConfig, parts: _Parts) -> tuple[Tensor, str]:
    """The blocks run through the flattened [N, K] matrix."""
    n_out, n_in, block_size = (node.size(key) for key in ("N", "K", "block_size"))
    quant_type = node.required(int, "quant_type")
    if quant_type not in _BNB4_TABLES or parts.codes.dtype is not UINT8:
        raise UnknownLayout(f"this layout, {parts.codes.dtype} of quant_type {quant_type}, is not known")
    storage, values = _BNB4_TABLES[quant_type]
    table = ArrayTensor(FLOAT32, (16,), np.array(values, np.float32))
    words = reshaped(parts.codes, (-(-n_out * n_in // 2),))
    codes = BitStream(UINT8, (n_out * n_in,), words, 4, high_first=True)
    weight = reshaped(scaled(codes, (block_size,), parts.scale, table=table), (n_out, n_in))
    return (weight if node.get(int, "transB") == 0 else transposed(weight)), storage


def _gathered(node: QuantizationConfig, parts: _Parts) -> tuple[Tensor, str]:
    codes = parts.codes
    scale = parts.scale
    if not codes.shape or len(scale.shape) != len(codes.shape):
        raise UnknownLayout("its scales do not have as many axes as its codes")
    zero: Factor = parts.zero or 0.0
    storage = codes.dtype.name
    if codes.dtype is UINT8:  # Bytes are packed along the last axis.
        bits = _packed_bits(node, codes)
        storage = f"int{bits}"
        codes = BitStream(UINT8, (*codes.shape[:-1], codes.shape[-1] * 8 // bits), codes, bits)
        zero = float(1 << bits - 1)
        if parts.zero is not None:
            words = reshaped(parts.zero, (*scale.shape[:-1], -(-scale.shape[-1] * bits // 8)))
            zero = BitStream(UINT8, scale.shape, words, bits)
    given_axis = node.get(int, "quantize_axis")
    axis = checked_axis(1 if given_axis is None else given_axis, len(codes.shape))
    block_size = node.get(int, "block_size")
    block = [max(size, 1) if n_scales == 1 else 1 for size, n_scales in zip(codes.shape, scale.shape)]
    block[axis] = 128 if block_size is None else block_size or max(codes.shape[axis], 1)
    return scaled(codes, tuple(block), scale, zero), storage


_LAYOUTS: dict[str, Callable[[QuantizationConfig, _Parts], tuple[Tensor, str]]] = {
    "DynamicQuantizeLSTM": _lstm,
    "MatMulNBits": _n_bits,
    "MatMulBnb4": _bnb4,
    "GatherBlockQuantized": _gathered,
}

ONNX = Scheme("onnx", (), {"": ""}, (), (), _decode)
