"""A quantiser rewrites parts of an ONNX graph, which then cannot be held against the graph's source."""

from __future__ import annotations

import re

from tensorql.core.parts import PlainValue
from tensorql.plain.pairs import Values

_EDGES_OR_OPSET = re.compile(r".*:(inputs|outputs)|(.*\.)?opset:.*", re.DOTALL)
_INTERFACE = re.compile(r"(.*\.)?graph:(?P<role>inputs|outputs)\.[0-9]+", re.DOTALL)
_REPLACED = frozenset(
    """
    Add ArgMax Attention AveragePool Clip Concat Conv EmbedLayerNormalization Flatten Gather Gemm
    GlobalAveragePool LSTM LeakyRelu MatMul MaxPool Mul Pad Relu Reshape Resize Sigmoid Softmax Split Squeeze
    Transpose Unsqueeze Where
    """.split()  # noqa: SIM905
)
"""ONNX Runtime's quantisers replace these operators, or fold them into another node."""


def is_rewritten(name: str, source: Values, quantized: Values) -> bool:
    """A quantiser adds, drops and rewires nodes. A node that keeps its name keeps its operator."""
    if _EDGES_OR_OPSET.fullmatch(name):
        return True
    if declared := _INTERFACE.fullmatch(name):
        if declared["role"] == "inputs":
            return name not in quantized  # Old models list their weights as inputs, after the real ones.
        # It runs shape inference, which can fix the size of an output.
        return _without_sizes(source.get(name)) == _without_sizes(quantized.get(name))
    node = _node_of(name, source) or _node_of(name, quantized)
    if node is None:
        return False
    operators = source.get(f"{node}:op"), quantized.get(f"{node}:op")
    if operators[0] is None:
        return True
    if operators[1] is None:
        return _is_replaceable(operators[0])
    if operators[0] != operators[1]:
        return _is_named_after_output(node, source)
    return operators[0] == "Gemm" and name == f"{node}.beta"  # It moves into the bias's scale.


def _is_replaceable(operator: PlainValue) -> bool:
    return str(operator).rpartition(".")[2] in _REPLACED


def _node_of(name: str, values: Values) -> str | None:
    """Return the node whose operator or attribute this is."""
    starts = (name[:at] for at in reversed(range(len(name))) if name[at] in ".:")
    return next((start for start in starts if f"{start}:op" in values), None)


def _is_named_after_output(node: str, values: Values) -> bool:
    """The name then passes to whichever node gives that output."""
    first_output = str(values.get(f"{node}:outputs")).partition(", ")[0]
    return node == first_output or node.endswith((f".{first_output}", f"@{first_output}"))


def _without_sizes(declared: object) -> str:
    return re.sub(r"\[[0-9?,]*\]", "", str(declared))
