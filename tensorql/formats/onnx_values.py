"""What an ONNX model holds beside its tensors. The numbers are the field numbers of onnx.proto."""

from __future__ import annotations

import numpy as np

from tensorql.formats.plain import MAX_DOCUMENT_BYTES, PlainValues, Skipped
from tensorql.formats.protobuf import Field, Wire

Message = dict[int, list[Field]]

_MODEL_METADATA, _MODEL_TRAINING, _MODEL_FUNCTION, _FUNCTION_NAME = 14, 20, 25, 1
_FLOAT, _INT, _TEXT, _FLOATS, _INTS, _TEXTS = 2, 3, 4, 7, 8, 9
_TENSOR_FIELDS = (5, 10, 22, 23)
HINT = "to read it: set onnx_constants = true"


def model_values(wire: Wire, model: Message, found: PlainValues) -> None:
    for pair in map(wire.grouped, model.get(_MODEL_METADATA, ())):
        found.add(f"metadata.{wire.text(pair.get(1))}", _bytes(wire, pair[2][-1]) if 2 in pair else "")
    for function in map(wire.grouped, model.get(_MODEL_FUNCTION, ())):
        name = wire.text(function.get(_FUNCTION_NAME))
        found.unread[f"functions.{name}"] = "it is a function, and the numbers in it are not compared"
    if _MODEL_TRAINING in model:
        found.unread["training_info"] = "it holds graphs for training, which are not supported"


def attribute_value(wire: Wire, attribute: Message) -> object:
    """Such as a node's `epsilon`. It is empty for a subgraph, whose nodes have their own."""
    if any(number in attribute for number in _TENSOR_FIELDS):
        return Skipped(f"it is a tensor in a node's attribute; {HINT}")
    fields = next(
        ([*attribute[n]] for n in (_FLOAT, _INT, _TEXT, _FLOATS, _INTS, _TEXTS) if n in attribute), None
    )
    if fields is None:
        return ()
    number = fields[0].number
    if sum(field.stop - field.start for field in fields) > MAX_DOCUMENT_BYTES:
        return Skipped("it is too large for a plain value")
    if number in (_TEXT, _TEXTS):
        values: list[object] = [_bytes(wire, field) for field in fields]
    elif number in (_FLOAT, _FLOATS):
        values = np.frombuffer(wire.joined(fields).read("an attribute"), "<f4").tolist()
    else:
        values = wire.integers(fields, np.int64).tolist()
    return values[-1] if number in (_FLOAT, _INT, _TEXT) else values


def _bytes(wire: Wire, field: Field) -> object:
    content = wire.content(field)
    return (
        content.head(content.size)
        if content.size <= MAX_DOCUMENT_BYTES
        else Skipped("it is too large for a plain value")
    )
