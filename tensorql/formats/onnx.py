"""ONNX models and bare TensorProto files. The numbers are the field numbers of onnx.proto."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import islice
from math import prod

import numpy as np

from tensorql.core.boxes import Shape
from tensorql.core.dtypes import FLOAT32, UNKNOWN, DType, dtype_named
from tensorql.core.errors import TensorQLError
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import ArrayTensor, Tensor, Undecodable
from tensorql.core.units import counted
from tensorql.formats.onnx_quantization import OPERATORS, QuantizedNode, descriptions
from tensorql.formats.onnx_values import HINT, attribute_value, model_values
from tensorql.formats.packed import PackedTensor, packed_size, tensor_in
from tensorql.formats.plain import PlainValues
from tensorql.formats.protobuf import BYTES, FIXED32, FIXED64, VARINT, Field, Wire
from tensorql.formats.registry import Candidate, Format
from tensorql.io.limits import blaming, checked_shape
from tensorql.io.region import Region

_TYPE_NAMES = """unknown f32 u8 i8 u16 i16 i32 i64 unknown bool f16 f64 u32 u64 c64 c128 bf16 float8_e4m3fn
    float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz u4 i4 float4_e2m1fn float8_e8m0fnu uint2 int2 float6_e2m3fn
    float6_e3m2fn"""
_TYPES = dict(enumerate(map(dtype_named, _TYPE_NAMES.split())))

_MODEL_GRAPH = 7
_GRAPH_NODE, _GRAPH_INITIALIZER, _GRAPH_SPARSE = 1, 5, 15
_NODE_INPUT, _NODE_OUTPUT, _NODE_NAME, _NODE_OP, _NODE_ATTRIBUTE = 1, 2, 3, 4, 5
_ATTRIBUTE_NAME, _FLOAT, _INT, _TENSOR, _GRAPH, _FLOATS, _INTS, _GRAPHS, _SPARSE = 1, 2, 3, 5, 6, 7, 8, 11, 22
_DIMS, _DATA_TYPE, _SEGMENT, _NAME, _RAW_DATA, _EXTERNAL_DATA, _DATA_LOCATION = 1, 2, 3, 8, 9, 13, 14
_FIXED_DATA, _VARINT_DATA = (4, 10), (5, 7, 11)
_MAX_DEPTH = 32
_PROBED_FIELDS = 64

# The wire types that each field may have. The files have no magic number, so this is what a probe goes by.
_MODEL_SCHEMA = {1: {VARINT}, 5: {VARINT}} | {n: {BYTES} for n in (2, 3, 4, 6, 7, 8, 14, 20, 25, 26)}
_TENSOR_SCHEMA = (
    {n: {VARINT, BYTES} for n in (_DIMS, *_VARINT_DATA)}
    | {_DATA_TYPE: {VARINT}, _DATA_LOCATION: {VARINT}, 4: {FIXED32, BYTES}, 10: {FIXED64, BYTES}}
    | {n: {BYTES} for n in (6, _NAME, _RAW_DATA, 12, _EXTERNAL_DATA, 16)}
)


@dataclass
class _Row:
    name: str
    scope: str
    tensor: Tensor
    kind: str | None = None


def _is_model(candidate: Candidate) -> bool:
    if not candidate.head.startswith(b"\x08"):
        return False
    with suppress(TensorQLError):
        for field in islice(Wire(Region.whole(candidate.content)).fields(), _PROBED_FIELDS):
            if field.wire_type not in _MODEL_SCHEMA.get(field.number, ()):
                break
            if field.number == _MODEL_GRAPH:
                return True
    return False


def _is_tensor(candidate: Candidate) -> bool:
    """Strict, since a folder's raw weight files are probed too."""
    if not candidate.head.startswith((b"\x08", b"\x0a", b"\x10")):
        return False
    with suppress(TensorQLError):
        fields = list(islice(Wire(Region.whole(candidate.content)).fields(), _PROBED_FIELDS))
        typed = sum(field.number == _DATA_TYPE and 0 < field.value < 64 for field in fields) == 1
        return typed and all(field.wire_type in _TENSOR_SCHEMA.get(field.number, ()) for field in fields)
    return False


def open_file(candidate: Candidate) -> Snapshot:
    model = _Model(candidate)
    if not _is_model(candidate):
        name, tensor = model.tensor(None)
        return Snapshot.of([name or candidate.stem], [tensor])
    fields = model.wire.grouped()
    for graph in fields[_MODEL_GRAPH]:
        model.visit(graph, ())
    model_values(model.wire, fields, model.plain)
    return model.plain.onto(model.snapshot())


class _Model:
    def __init__(self, candidate: Candidate) -> None:
        self.candidate, self.wire = candidate, Wire(Region.whole(candidate.content))
        self.rows: list[_Row] = []
        self.consumers: dict[str, tuple[str, str, int]] = {}
        self.constants_left_out, self.plain = 0, PlainValues()
        self.quantized: list[QuantizedNode] = []
        self.data_file = cache(lambda location: Region.whole(candidate.file(location)))

    def snapshot(self) -> Snapshot:
        rows, uses = self.rows, Counter(row.name for row in self.rows)
        consumers = [self.consumers.get(row.name, (None, None, None)) for row in rows]
        snapshot = Snapshot.of(
            [row.name if uses[row.name] == 1 else row.scope + row.name for row in rows],
            [row.tensor for row in rows],
            kind=[row.kind for row in rows],
            **dict(zip(("node", "op", "slot"), zip(*consumers))),
        )
        snapshot = snapshot.with_values(descriptions(self.quantized, dict.fromkeys(snapshot.catalog.name)))
        if not self.constants_left_out:
            return snapshot
        left_out = f"{counted(self.constants_left_out, 'Constant node')} of '{self.candidate.location.name}'"
        return snapshot.warning(f"{left_out} left out; to read them: set onnx_constants = true")

    def visit(self, graph: Field, scope: tuple[str, ...]) -> None:
        if len(scope) > _MAX_DEPTH:
            raise TensorQLError(f"its graphs are nested more than {_MAX_DEPTH} deep")
        prefix = "".join(f"{part}." for part in scope)
        for field in self.wire.fields(graph):
            if field.number == _GRAPH_NODE:
                self._node(self.wire.grouped(field), scope, prefix)
            elif field.number in (_GRAPH_INITIALIZER, _GRAPH_SPARSE):
                name, tensor = (self.tensor if field.number == _GRAPH_INITIALIZER else self._sparse)(field)
                self.rows.append(_Row(name, prefix, tensor))

    def _node(self, node: dict[int, list[Field]], scope: tuple[str, ...], prefix: str) -> None:
        text = self.wire.text
        op, output = text(node.get(_NODE_OP)), text(node.get(_NODE_OUTPUT, [])[:1])
        name = text(node.get(_NODE_NAME)) or output
        for slot, field in enumerate(node.get(_NODE_INPUT, ())):
            self.consumers.setdefault(text([field]), (name, op, slot))
        if op in OPERATORS:
            self.quantized.append(self._quantized_node(op, node))
        for attribute in map(self.wire.grouped, node.get(_NODE_ATTRIBUTE, ())):
            place = f"{name}.{text(attribute.get(_ATTRIBUTE_NAME))}"
            for graph in (*attribute.get(_GRAPH, ()), *attribute.get(_GRAPHS, ())):
                self.visit(graph, (*scope, place))
            if op == "Constant" and self.candidate.setting("onnx_constants"):
                self.rows.append(_Row(output, prefix, self._constant(attribute), "constant"))
            elif op == "Constant":
                self.constants_left_out += 1
                self.plain.unread[prefix + output] = f"it is a Constant node; {HINT}"
            elif _TENSOR in attribute and self.candidate.setting("onnx_constants"):
                self.rows.append(_Row(place, prefix, self._constant(attribute), "constant"))
            else:
                self.plain.add(prefix + place, attribute_value(self.wire, attribute))

    def _quantized_node(self, op: str, node: dict[int, list[Field]]) -> QuantizedNode:
        integers = {
            self.wire.text(attribute.get(_ATTRIBUTE_NAME)): int(value)
            for attribute in map(self.wire.grouped, node.get(_NODE_ATTRIBUTE, ()))
            for value in self.wire.integers(attribute.get(_INT, []), np.int64)[-1:]
        }
        return QuantizedNode(op, [self.wire.text([field]) for field in node.get(_NODE_INPUT, ())], integers)

    def _constant(self, attribute: dict[int, list[Field]]) -> Tensor:
        if _TENSOR in attribute:
            return self.tensor(attribute[_TENSOR][-1])[1]
        if _SPARSE in attribute:
            return self._sparse(attribute[_SPARSE][-1])[1]
        form = self.wire.text(attribute.get(_ATTRIBUTE_NAME))
        if form in ("value_float", "value_floats"):
            data = self.wire.joined(attribute.get(_FLOAT) or attribute.get(_FLOATS, []))
            return _fitted(data, FLOAT32, (data.size // 4,) if form.endswith("s") else (), form)
        if form in ("value_int", "value_ints"):
            values = self.wire.integers(attribute.get(_INT) or attribute.get(_INTS, []), np.int64)
            values = values if form.endswith("s") else values.reshape(())
            return ArrayTensor(dtype_named("int64"), values.shape, values)
        return Undecodable(UNKNOWN, (), "it holds text")

    def _sparse(self, message: Field) -> tuple[str, Tensor]:
        fields = self.wire.grouped(message)
        name, values = self.tensor(fields[1][-1])
        return name, Undecodable(values.dtype, self._shape(fields.get(3, [])), "it is sparse")

    def _shape(self, dims: list[Field]) -> Shape:
        return checked_shape(self.wire.integers(dims, np.int64)[:1000].tolist())

    def tensor(self, message: Field | None) -> tuple[str, Tensor]:
        fields = self.wire.grouped(message)
        name, shape = self.wire.text(fields.get(_NAME)), self._shape(fields.get(_DIMS, []))
        code = fields[_DATA_TYPE][-1].value if _DATA_TYPE in fields else 0
        dtype = _TYPES.get(code, UNKNOWN)
        if dtype is UNKNOWN or _SEGMENT in fields:
            reason = (
                "holds text" if code == 8 else f"has the type {code} or segments, which are not supported"
            )
            return name, Undecodable(dtype, shape, f"it {reason}")
        if _DATA_LOCATION in fields and fields[_DATA_LOCATION][-1].value:
            data = self._external(fields.get(_EXTERNAL_DATA, []), packed_size(dtype, prod(shape)))
        elif _RAW_DATA in fields:
            data = self.wire.content(fields[_RAW_DATA][-1])
        elif varints := [field for number in _VARINT_DATA for field in fields.get(number, ())]:
            return name, self._from_varints(varints, dtype, shape, name)
        else:
            data = self.wire.joined([field for number in _FIXED_DATA for field in fields.get(number, ())])
        return name, _fitted(data, dtype, shape, name)

    def _from_varints(self, fields: list[Field], dtype: DType, shape: Shape, name: str) -> Tensor:
        """Each integer is an element's bits, or a byte of packed 2-bit or 4-bit elements."""
        values = self.wire.integers(fields, f"u{min(dtype.itemsize, 8)}")
        packed = dtype.bits in (2, 4)
        if values.nbytes != (packed_size(dtype, prod(shape)) if packed else prod(shape) * dtype.itemsize):
            raise TensorQLError(f"'{name}' has {len(values):,} values, which does not fit {list(shape)}")
        if packed:
            return PackedTensor(dtype, shape, ArrayTensor(dtype_named("uint8"), values.shape, values))
        values = values & 0x3F if dtype.bits == 6 else values
        return ArrayTensor(dtype, shape, values.view(dtype.storage).reshape(shape))

    def _external(self, entries: list[Field], size: int) -> Region:
        pairs = map(self.wire.grouped, entries)
        place = {self.wire.text(pair.get(1)): self.wire.text(pair.get(2)) for pair in pairs}
        location = self.candidate.location.parent.child(place.get("location", ""))
        with blaming(location):
            return self.data_file(location).part(
                int(place.get("offset") or 0), int(place.get("length") or size)
            )


def _fitted(data: Region, dtype: DType, shape: Shape, name: str) -> Tensor:
    if data.size != packed_size(dtype, prod(shape)):
        raise TensorQLError(f"'{name}' has {data.size:,} bytes, which does not fit {dtype} {list(shape)}")
    return tensor_in(data.blob, data.offset, dtype, shape)


FORMAT = Format(
    "onnx",
    "the initializers of an ONNX model, with external data, or a .pb tensor",
    lambda candidate: _is_model(candidate) or _is_tensor(candidate),
    open_file,
    suffixes=(".onnx", ".pb"),
    cacheable=True,
)
