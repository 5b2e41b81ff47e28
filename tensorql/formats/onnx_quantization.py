"""What an ONNX graph says about its quantised weights, as plain values that `dequantize` reads."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from tensorql.core.snapshot import PlainValue

# For each operator: the input that holds the codes, those of their other parts, and the axis of a channel.
OPERATORS: dict[str, tuple[int, dict[str, int], int | None]] = {
    "DequantizeLinear": (0, {"scale": 1, "zero_point": 2}, 1),
    "QLinearMatMul": (3, {"scale": 4, "zero_point": 5}, -1),
    "QLinearConv": (3, {"scale": 4, "zero_point": 5}, 0),
    "MatMulInteger": (1, {"zero_point": 3}, -1),
    "ConvInteger": (1, {"zero_point": 3}, 0),
    "MatMulIntegerToFloat": (1, {"scale": 3, "zero_point": 5}, -1),
    "DynamicQuantizeMatMul": (1, {"scale": 2, "zero_point": 3}, -1),
    "MatMulNBits": (1, {"scale": 2, "zero_point": 3, "g_idx": 4}, None),
    "MatMulBnb4": (1, {"scale": 2}, None),
    "GatherBlockQuantized": (0, {"scale": 2, "zero_point": 3}, None),
}
_SUFFIX = "_quantized"


@dataclass(frozen=True)
class QuantizedNode:
    op: str
    inputs: Sequence[str]
    integers: Mapping[str, int]
    """Its attributes of that type."""


def descriptions(nodes: Iterable[QuantizedNode], names: Collection[str]) -> dict[str, PlainValue]:
    """`quantization.NAME.KEY`, for each of `names` that holds codes."""
    found: dict[str, dict[str, PlainValue]] = {}
    for node in nodes:
        slot, parts, axis = OPERATORS[node.op]
        if slot < len(node.inputs) and (name := node.inputs[slot]) in names:
            given = {role: node.inputs[at] for role, at in parts.items() if any(node.inputs[at : at + 1])}
            if "scale" in parts or name.endswith(_SUFFIX):
                axes = {} if axis is None else {"axis": axis}
                found.setdefault(name, {"scale": _beside(name, "scale"), **axes, **node.integers, **given})
                found[name].setdefault("op", node.op)
    for name in names:  # Where the scale is applied further on, ONNX Runtime's names are what ties it.
        if name.endswith(_SUFFIX) and name not in found and _beside(name, "scale") in names:
            found[name] = {role: _beside(name, role) for role in ("scale", "zero_point")}
    return {
        f"quantization.{name}.{key}": value for name, keys in found.items() for key, value in keys.items()
    }


def _beside(name: str, role: str) -> str:
    return f"{name.removesuffix(_SUFFIX)}_{role}"
