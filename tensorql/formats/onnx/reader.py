"""This reads ONNX models and bare TensorProto files. The numbers are the field numbers of onnx.proto."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from itertools import islice

from tensorql.core.errors import TensorQLError
from tensorql.core.snapshot import Snapshot
from tensorql.formats.onnx.graph import Edge
from tensorql.formats.onnx.model import MODEL_GRAPH, ModelReader
from tensorql.formats.onnx.quantization_notes import descriptions
from tensorql.formats.onnx.tensors import DATA_TYPE, NAME, TENSOR_SCHEMA, TensorReader
from tensorql.formats.protobuf import BYTES, VARINT, Wire
from tensorql.formats.registry import Candidate, Format
from tensorql.io.region import Region

_PROBED_FIELDS = 64

# The wire types that each field may have. The files have no magic number, so this is what a probe goes by.
_MODEL_SCHEMA = {1: {VARINT}, 5: {VARINT}} | {n: {BYTES} for n in (2, 3, 4, 6, 7, 8, 14, 20, 25, 26)}


def _is_model(candidate: Candidate) -> bool:
    if not candidate.head.startswith(b"\x08"):
        return False
    with suppress(TensorQLError):
        for field in islice(Wire(Region.whole(candidate.content)).fields(), _PROBED_FIELDS):
            if field.wire_type not in _MODEL_SCHEMA.get(field.number, ()):
                break
            if field.number == MODEL_GRAPH:
                return True
    return False


def _is_tensor(candidate: Candidate) -> bool:
    """Tell whether the file is a TensorProto.

    The test is strict, since a folder's raw weight files are probed too.
    """
    if not candidate.head.startswith((b"\x08", b"\x0a", b"\x10")):
        return False
    with suppress(TensorQLError):
        fields = list(islice(Wire(Region.whole(candidate.content)).fields(), _PROBED_FIELDS))
        typed = sum(field.number == DATA_TYPE and 0 < field.value < 64 for field in fields) == 1
        return typed and all(field.wire_type in TENSOR_SCHEMA.get(field.number, ()) for field in fields)
    return False


def open_file(candidate: Candidate) -> Snapshot:
    tensors = TensorReader(candidate)
    if _is_model(candidate):
        return _model_snapshot(ModelReader(tensors))
    fields = tensors.wire.grouped()
    name = tensors.wire.text(fields.get(NAME)) or candidate.stem
    return Snapshot.of([name], [tensors.tensor(fields, name)])


def _model_snapshot(model: ModelReader) -> Snapshot:
    model.read()
    rows = model.stored
    counts = Counter(row.name for row in rows)
    for row in rows:
        if counts[row.name] > 1:
            row.name = row.scope + row.name
    consumers = [_first_consumer(model.edges.get(row)) for row in rows]
    snapshot = Snapshot.of(
        [row.name for row in rows],
        [row.tensor for row in rows],
        kind=[row.kind for row in rows],
        **dict(zip(("node", "op", "slot"), zip(*consumers))),
    )
    return model.plain.onto(snapshot.with_values(descriptions(model.edges)))


def _first_consumer(edge: Edge | None) -> tuple[str | None, str | None, int | None]:
    if edge is None or not edge.uses:
        return None, None, None
    node, slot = edge.uses[0]
    return node.name, node.op, slot


FORMAT = Format(
    "onnx",
    "an ONNX model with its graph and external data, or a .pb tensor",
    lambda candidate: _is_model(candidate) or _is_tensor(candidate),
    open_file,
    suffixes=(".onnx", ".pb"),
    cacheable=True,
)
