"""Quantised ONNX weights, by what the reader noted of the nodes that use them."""

from __future__ import annotations

from tensorql.core.errors import TensorQLError
from tensorql.core.tensor import Tensor
from tensorql.quantization.codes import UINT8, BitStream
from tensorql.quantization.scaled import UnknownLayout, scaled
from tensorql.views.dequantize.config import QuantizationConfig
from tensorql.views.dequantize.layer import Decoded, Layer, Scheme, literal
from tensorql.views.derived import checked_axis
from tensorql.views.permute import transposed
from tensorql.views.reshape import reshaped


def _decode(layer: Layer) -> Decoded:
    node = layer.config
    parts = {role: _input(layer, node, role) for role in ("scale", "zero_point", "g_idx")}
    codes, scale, zero = layer.part(literal(layer.codes_name)), parts["scale"], parts["zero_point"]
    assert scale is not None
    if (op := node.get(str, "op")) == "MatMulNBits":
        return _n_bits(node, codes, scale, zero, parts["g_idx"]), f"onnx int{node.size('bits')}"
    if op in ("MatMulBnb4", "GatherBlockQuantized"):
        raise UnknownLayout(f"the layout of ONNX Runtime's {op} is not known")
    storage, shape, axis = f"onnx {codes.dtype}", codes.shape, node.get(int, "axis")
    if scale.numel == 1:
        return reshaped(
            scaled(reshaped(codes, (-1,)), (max(codes.numel, 1),), scale, zero or 0.0), shape
        ), storage
    if axis is None:
        raise UnknownLayout("it has several scales, and its node does not say along which axis")
    axis, block_size = checked_axis(axis, len(shape)), node.get(int, "block_size")
    on_axis, on_others = (block_size, [1] * len(shape)) if block_size else (1, shape)
    block = tuple(on_axis if at == axis else max(side, 1) for at, side in enumerate(on_others))
    return scaled(codes, block, scale, zero or 0.0), storage


def _input(layer: Layer, node: QuantizationConfig, role: str) -> Tensor | None:
    if (name := node.get(str, role)) is None:
        return None
    if not layer.has(template := literal(layer.folder + name)):
        hint = "if a Constant node holds it: set onnx_constants = true"
        raise TensorQLError(f"its {role}, '{name}', is absent", hints=[hint])
    return layer.part(template)


def _n_bits(
    node: QuantizationConfig, words: Tensor, scale: Tensor, zero: Tensor | None, groups: Tensor | None
) -> Tensor:
    n_out, n_in, bits, block_size = (node.size(key) for key in ("N", "K", "bits", "block_size"))
    if bits not in (2, 4, 8) or words.dtype is not UINT8 or node.values.get("weight_prepacked"):
        raise UnknownLayout(f"this layout of MatMulNBits, {words.dtype} at {bits} bits, is not known")
    grid = n_out, -(-n_in // block_size)
    codes = BitStream(UINT8, (n_out, n_in), reshaped(words, (n_out, grid[1] * block_size * bits // 8)), bits)
    if zero is not None and zero.dtype is UINT8:
        zero = BitStream(UINT8, grid, reshaped(zero, (n_out, -(-grid[1] * bits // 8))), bits)
    middle = float(1 << bits - 1) if zero is None else reshaped(zero, grid)
    return transposed(scaled(codes, (1, block_size), reshaped(scale, grid), middle, groups=groups))


_ENDINGS = ("_quantized", "_DQ_Q4", "_DQ_Q8", "_Q2", "_Q4", "_Q8", "_Bnb4", "")
ONNX = Scheme("onnx", (), dict.fromkeys(_ENDINGS, ""), (), (), _decode)
