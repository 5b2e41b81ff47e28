"""These operators of ONNX and of ONNX Runtime take quantised tensors.

The table says what their inputs mean.
"""

from __future__ import annotations

from collections.abc import Mapping

from tensorql.core.records import dataclass
from tensorql.formats.onnx.graph import Node


@dataclass(frozen=True)
class Codes:
    """`Codes` holds the positions of the inputs that go with an input of codes."""

    scale: int | None
    """`scale` is None where a later node applies the scale."""
    zero_point: int | None
    axis: int | None = None
    """`axis` is the one along which several scales lie, unless an attribute says otherwise."""
    g_idx: int | None = None
    input_scale: int | None = None
    """`input_scale` is set for a bias, which is in units of the input's scale times the weight's."""


@dataclass(frozen=True)
class Operator:
    n_inputs: int
    codes: Mapping[int, Codes]
    """`codes` is keyed by the input's position."""
    layout: tuple[str, ...] = ()
    """`layout` holds the attributes that say how to decode."""
    others: tuple[str, ...] = ()
    """`others` holds the attributes that are known to say nothing about that."""


def _followed_by_parts(*slots: int) -> dict[int, Codes]:
    return {slot: Codes(slot + 1, slot + 2) for slot in slots}


_CONVOLUTION = ("auto_pad", "dilations", "group", "kernel_shape", "pads", "strides", "channels_last")
_RECURRENCE = (
    *("activation_alpha", "activation_beta", "activations"),
    *("clip", "direction", "hidden_size", "input_forget"),
)
_ATTENTION = (
    *("num_heads", "unidirectional", "do_rotary"),
    *("past_present_share_buffer", "mask_filter_value", "scale"),
)
_OPERATORS = {
    "DequantizeLinear": Operator(3, {0: Codes(1, 2, axis=1)}, ("axis", "block_size"), ("output_dtype",)),
    "QLinearMatMul": Operator(8, {0: Codes(1, 2, axis=-2), 3: Codes(4, 5, axis=-1)}),
    "QLinearConv": Operator(
        9,
        {0: Codes(1, 2), 3: Codes(4, 5, axis=0), 8: Codes(4, None, axis=0, input_scale=1)},
        others=_CONVOLUTION,
    ),
    "QGemm": Operator(
        9,
        {0: Codes(1, 2), 3: Codes(4, 5, axis=1), 6: Codes(4, None, axis=-1, input_scale=1)},
        others=("transA", "transB", "alpha"),
    ),
    "MatMulInteger": Operator(4, {0: Codes(None, 2, axis=-2), 1: Codes(None, 3, axis=-1)}),
    "ConvInteger": Operator(4, {0: Codes(None, 2), 1: Codes(None, 3, axis=0)}, others=_CONVOLUTION),
    "MatMulIntegerToFloat": Operator(7, {0: Codes(2, 4), 1: Codes(3, 5, axis=-1)}),
    "DynamicQuantizeMatMul": Operator(5, {1: Codes(2, 3, axis=-1)}),
    "QAttention": Operator(9, {1: Codes(4, 7, axis=-1)}, others=_ATTENTION),
    "DynamicQuantizeLSTM": Operator(12, {1: Codes(8, 9), 2: Codes(10, 11)}, others=_RECURRENCE),
    "QEmbedLayerNormalization": Operator(
        18, {slot: Codes(slot + 6, slot + 11) for slot in range(2, 7)}, others=("epsilon",)
    ),
    "QLinearAdd": Operator(8, _followed_by_parts(0, 3)),
    "QLinearMul": Operator(8, _followed_by_parts(0, 3)),
    "QLinearWhere": Operator(9, _followed_by_parts(1, 4)),
    "MatMulNBits": Operator(
        6,
        {1: Codes(2, 3, g_idx=4)},
        ("N", "K", "bits", "block_size", "weight_prepacked"),
        ("accuracy_level",),
    ),
    "MatMulBnb4": Operator(
        3, {1: Codes(2, None)}, ("N", "K", "block_size", "quant_type", "transB"), ("training_mode",)
    ),
    "GatherBlockQuantized": Operator(
        4, {0: Codes(2, 3)}, ("bits", "block_size", "quantize_axis"), ("gather_axis",)
    ),
}

QUANTIZE = Operator(3, {0: Codes(1, 2, axis=1)}, ("axis", "block_size"), ("saturate",))
"""`QUANTIZE` describes QuantizeLinear, which takes floats and the same parts."""

KNOWN_DOMAINS = ("", "com.microsoft")
"""In another domain the same name may mean another layout."""


def operator_of(node: Node) -> Operator | None:
    if node.op == "QLinearConcat":
        n_inputs = len(node.inputs)
        return Operator(n_inputs, _followed_by_parts(*range(2, n_inputs, 3)), others=("axis",))
    return _OPERATORS.get(node.op)
