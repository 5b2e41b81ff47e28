"""An ONNX model's tensors become rows, and all else that decides what it computes becomes plain values.

The numbers are the field numbers of onnx.proto.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from tensorql.core.dtypes import FLOAT32, dtype_named
from tensorql.core.errors import TensorQLError
from tensorql.core.tensor import ArrayTensor, Tensor
from tensorql.formats.onnx.graph import Edge, Node, Scope, Stored
from tensorql.formats.onnx.tensors import DATA_TYPE, DIMS, NAME, STRING_DATA, TEXT_TYPE, TensorReader, fitted
from tensorql.formats.onnx.values import MAX_DEPTH, names_text, operator_text, text_value, type_text
from tensorql.formats.plain import MAX_DOCUMENT_BYTES, PlainValues
from tensorql.formats.protobuf import Field, Message

MODEL_GRAPH = 7
_MODEL_OPSET = 8
_MODEL_METADATA = 14
_MODEL_TRAINING = 20
_MODEL_FUNCTION = 25
_GRAPH_NODE = 1
_GRAPH_INITIALIZER = 5
_GRAPH_INPUT = 11
_GRAPH_OUTPUT = 12
_GRAPH_SPARSE = 15
_NODE_INPUT = 1
_NODE_OUTPUT = 2
_NODE_NAME = 3
_NODE_OP = 4
_NODE_ATTRIBUTE = 5
_NODE_DOMAIN = 7
_NODE_OVERLOAD = 8
_FUNCTION_NAME = 1
_FUNCTION_INPUT = 4
_FUNCTION_OUTPUT = 5
_FUNCTION_ATTRIBUTE = 6
_FUNCTION_NODE = 7
_FUNCTION_OPSET = 9
_FUNCTION_DOMAIN = 10
_FUNCTION_DEFAULT = 11
_FUNCTION_OVERLOAD = 13
_SPARSE_VALUES = 1
_SPARSE_INDICES = 2
_SPARSE_DIMS = 3
_ATTRIBUTE_NAME = 1
_ATTRIBUTE_TYPE = 20
_ATTRIBUTE_REFERENCE = 21

# The fields that can hold an attribute's value, in the order of AttributeType, which starts at 1.
_FLOAT, _INT, _TEXT, _TENSOR, _GRAPH, _FLOATS, _INTS, _TEXTS, _TENSORS, _GRAPHS = range(2, 12)
_SPARSE = 22
_SPARSES = 23
_TYPE = 14
_TYPES = 15
_FORMS = dict(enumerate([*range(_FLOAT, _GRAPHS + 1), _SPARSE, _SPARSES, _TYPE, _TYPES], 1))
_ITEM_FORMS = {_TENSORS: _TENSOR, _GRAPHS: _GRAPH, _SPARSES: _SPARSE, _TYPES: _TYPE}
_NUMBER_FORMS = (_FLOAT, _INT, _FLOATS, _INTS)

_STANDARD_DOMAIN = "ai.onnx"
_CONSTANT = "constant"
_METADATA = re.compile(r"(?<![^.])metadata\.", re.IGNORECASE)


class ModelReader:
    """`read` fills `stored`, `edges` and `plain`."""

    def __init__(self, tensors: TensorReader) -> None:
        self._tensors = tensors
        self._wire = tensors.wire
        self.stored: list[Stored] = []
        self.edges: dict[Stored, Edge] = {}
        """`edges` holds the edge of each stored tensor that nodes can take as an input."""
        self.plain = PlainValues()

    def read(self) -> None:
        wire = self._wire
        model = wire.grouped()
        graph = wire.merged(model[MODEL_GRAPH])
        main = Scope("")
        self._interface(graph)
        self._graph(graph, main)
        n_in_graph = len(self.stored)
        for number, training in enumerate(model.get(_MODEL_TRAINING, ())):
            self._training(wire.grouped(training), f"training_info.{number}", main)
        self._opsets(model.get(_MODEL_OPSET, []), main)
        for function in model.get(_MODEL_FUNCTION, ()):
            self._function(wire.grouped(function))
        for stored in self.stored[n_in_graph:]:  # A name such as `one` means nothing without its function.
            stored.name = stored.scope + stored.name
        for entry in map(wire.grouped, model.get(_MODEL_METADATA, ())):
            value = text_value(wire, entry[2][-1]) if 2 in entry else ""
            self.plain.add(f"metadata.{wire.text(entry.get(1))}", value)

    def _add(self, name: str, value: object) -> None:
        """Add a plain value. A node may be called `metadata`, but must not pass for provenance."""
        self.plain.add(_METADATA.sub("metadata:node.", name), value)

    def _interface(self, graph: Message) -> None:
        wire = self._wire
        for role, number in (("inputs", _GRAPH_INPUT), ("outputs", _GRAPH_OUTPUT)):
            for position, declared in enumerate(map(wire.grouped, graph.get(number, ()))):
                value_type = type_text(wire, wire.merged(declared.get(2)))
                self._add(f"graph:{role}.{position}", f"{wire.text(declared.get(1))}: {value_type}")

    def _opsets(self, imports: list[Field], scope: Scope) -> None:
        """Add the versions of the operator sets in use. An import that no node uses changes nothing."""
        for opset in map(self._wire.grouped, imports):
            domain = self._domain(opset.get(1))
            if domain in scope.domains:
                name = f"{scope.prefix}opset:{domain or _STANDARD_DOMAIN}"
                self.plain.values[name] = self._wire.integer(opset.get(2))

    def _domain(self, fields: list[Field] | None) -> str:
        domain = self._wire.text(fields)
        return "" if domain == _STANDARD_DOMAIN else domain

    def _declared(self, graph: Message, number: int) -> list[str]:
        return [self._wire.text(self._wire.grouped(field).get(1)) for field in graph.get(number, ())]

    def _graph(self, graph: Message, scope: Scope) -> None:
        if scope.depth > MAX_DEPTH:
            raise TensorQLError(f"its graphs are nested more than {MAX_DEPTH} deep")
        wire = self._wire
        for name in self._declared(graph, _GRAPH_INPUT):
            scope.define(name)
        for tensor in map(wire.grouped, graph.get(_GRAPH_INITIALIZER, ())):
            name = wire.text(tensor.get(NAME))
            self._connect(scope.define(name), self._dense(tensor, name, scope, None))
        for sparse in map(wire.grouped, graph.get(_GRAPH_SPARSE, ())):
            name = wire.text(wire.merged(sparse.get(_SPARSE_VALUES)).get(NAME))
            scope.define(name)
            self._sparse(sparse, name, scope, None)
        self._nodes(graph.get(_GRAPH_NODE, []), scope)

    def _subgraph(self, graph: Message, scope: Scope) -> None:
        """Read a subgraph without the types of its inputs and outputs, which follow from its node's."""
        self._add(f"{scope.path}:inputs", names_text(self._declared(graph, _GRAPH_INPUT)))
        self._add(f"{scope.path}:outputs", names_text(self._declared(graph, _GRAPH_OUTPUT)))
        self._graph(graph, scope)

    def _training(self, training: Message, path: str, main: Scope) -> None:
        for part, number in (("initialization", 1), ("algorithm", 2)):
            self._subgraph(self._wire.merged(training.get(number)), main.inner(f"{path}.{part}"))
        for part, number in (("initialization_binding", 3), ("update_binding", 4)):
            self._add(f"{path}.{part}", self._wire.pairs(training.get(number)))

    def _function(self, function: Message) -> None:
        wire = self._wire
        operator = operator_text(
            self._domain(function.get(_FUNCTION_DOMAIN)),
            wire.text(function.get(_FUNCTION_NAME)),
            wire.text(function.get(_FUNCTION_OVERLOAD)),
        )
        scope = Scope(f"functions.{operator}")
        self._add(f"{scope.path}:inputs", names_text(wire.texts(function.get(_FUNCTION_INPUT))))
        self._add(f"{scope.path}:outputs", names_text(wire.texts(function.get(_FUNCTION_OUTPUT))))
        if parameters := wire.texts(function.get(_FUNCTION_ATTRIBUTE)):
            self._add(f"{scope.path}:attributes", names_text(sorted(parameters)))
        self._nodes(function.get(_FUNCTION_NODE, []), scope)
        for default in map(wire.grouped, function.get(_FUNCTION_DEFAULT, ())):
            self._attribute(default, f"defaults:{wire.text(default.get(_ATTRIBUTE_NAME))}", scope)
        self._opsets(function.get(_FUNCTION_OPSET, []), scope)

    def _nodes(self, fields: list[Field], scope: Scope) -> None:
        wire = self._wire
        protos = [wire.grouped(field) for field in fields]
        outputs = [_without_trailing_gaps(wire.texts(proto.get(_NODE_OUTPUT))) for proto in protos]
        # All outputs are defined first, so that the order of the nodes does not matter.
        edges = [[scope.define(name) if name else None for name in names] for names in outputs]
        names = _node_names([wire.text(proto.get(_NODE_NAME)) for proto in protos], outputs)
        for proto, name, written in zip(protos, names, edges):
            inputs = _without_trailing_gaps(wire.texts(proto.get(_NODE_INPUT)))
            read = [scope.find(edge) if edge else None for edge in inputs]
            domain = self._domain(proto.get(_NODE_DOMAIN))
            self._node(Node(name, domain, wire.text(proto.get(_NODE_OP)), read, written), proto, scope)

    def _node(self, node: Node, proto: Message, scope: Scope) -> None:
        wire = self._wire
        scope.domains.add(node.domain)
        for slot, edge in enumerate(node.inputs):
            if edge is not None:
                edge.uses.append((node, slot))
        for edge in filter(None, node.outputs):
            edge.producer = node
        operator = operator_text(node.domain, node.op, wire.text(proto.get(_NODE_OVERLOAD)))
        attributes = [wire.grouped(field) for field in proto.get(_NODE_ATTRIBUTE, ())]
        if operator == "Constant" and self._constant(node, attributes, scope):
            return
        place = scope.prefix + node.name
        self._add(f"{place}:op", operator)
        self._add(f"{place}:inputs", _edges_text(node.inputs))
        self._add(f"{place}:outputs", _edges_text(node.outputs))
        for attribute in attributes:
            key = wire.text(attribute.get(_ATTRIBUTE_NAME))
            node.attributes[key] = self._attribute(attribute, f"{node.name}.{key}", scope)

    def _constant(self, node: Node, attributes: list[Message], scope: Scope) -> bool:
        """Keep a constant under the name of its output, as an initializer would be.

        Return False if it has no value.
        """
        if node.inputs or len(node.outputs) != 1 or len(attributes) != 1:
            return False
        (attribute,) = attributes
        (edge,) = node.outputs
        if edge is None or _ATTRIBUTE_REFERENCE in attribute:
            return False
        form = self._form(attribute)
        if form in _NUMBER_FORMS:
            tensor = self._numbers(attribute.get(form, []), form, edge.name)
            self._connect(edge, self._store(edge.name, scope, tensor, _CONSTANT))
        elif form == _TENSOR:
            proto = self._wire.merged(attribute.get(form))
            self._connect(edge, self._dense(proto, edge.name, scope, _CONSTANT))
        else:
            self._attribute(attribute, edge.name, scope)
        return True

    def _form(self, attribute: Message) -> int | None:
        """Return the number of the field with the value.

        A writer may leave out a zero, and an old one the type.
        """
        declared = _FORMS.get(self._wire.integer(attribute.get(_ATTRIBUTE_TYPE)))
        return declared or next((form for form in _FORMS.values() if form in attribute), None)

    def _attribute(self, attribute: Message, name: str, scope: Scope) -> object:
        """Keep an attribute as rows or as plain values. Return its value if that is plain."""
        form = self._form(attribute)
        if _ATTRIBUTE_REFERENCE in attribute:
            reference = self._wire.text(attribute[_ATTRIBUTE_REFERENCE])
            self._add(f"{scope.prefix}{name}:reference", reference)
            return None
        if form is None:
            self.plain.unread[scope.prefix + name] = "it is an attribute of a type that is not known"
            return None
        fields = attribute.get(form, [])
        if form in _ITEM_FORMS and fields:
            for position, field in enumerate(fields):
                self._held(_ITEM_FORMS[form], [field], f"{name}.{position}", scope)
            return None
        return self._held(form, fields, name, scope)

    def _held(self, form: int, fields: list[Field], name: str, scope: Scope) -> object:
        wire = self._wire
        if form == _GRAPH:
            self._subgraph(wire.merged(fields), scope.inner(scope.prefix + name))
        elif form == _TENSOR:
            self._dense(wire.merged(fields), name, scope, _CONSTANT)
        elif form == _SPARSE:
            self._sparse(wire.merged(fields), name, scope, _CONSTANT)
        elif form in _NUMBER_FORMS and sum(field.stop - field.start for field in fields) > MAX_DOCUMENT_BYTES:
            self._store(name, scope, self._numbers(fields, form, name), _CONSTANT)
        else:
            value = self._plain(form, fields)
            self._add(scope.prefix + name, "[]" if value == [] else value)
            return value
        return None

    def _plain(self, form: int, fields: list[Field]) -> object:
        wire = self._wire
        if form == _INT:
            return wire.integer(fields)
        if form == _INTS:
            return wire.integer_list(fields)
        if form == _TYPE:
            return type_text(wire, wire.merged(fields))
        if form == _TEXT:
            return text_value(wire, fields[-1]) if fields else ""
        if form in (_FLOAT, _FLOATS):
            numbers = np.frombuffer(wire.joined(fields).read("an attribute"), "<f4").tolist()
            return numbers if form == _FLOATS else [0.0, *numbers][-1]
        return [text_value(wire, field) for field in fields]

    def _numbers(self, fields: list[Field], form: int, name: str) -> Tensor:
        if form == _FLOATS:
            data = self._wire.joined(fields)
            return fitted(data, FLOAT32, (data.size // 4,), name)
        if form == _INTS:
            values = self._wire.integers(fields, np.int64)
        else:
            values = np.array(self._plain(form, fields), np.float32 if form == _FLOAT else np.int64)
        return ArrayTensor(dtype_named(values.dtype.name), values.shape, values)

    def _dense(self, proto: Message, name: str, scope: Scope, kind: str | None) -> Stored | None:
        """Keep a dense tensor. A tensor of text becomes plain values."""
        if self._wire.integer(proto.get(DATA_TYPE)) != TEXT_TYPE:
            return self._store(name, scope, self._tensors.tensor(proto, name), kind)
        shape = self._tensors.shape(proto.get(DIMS, []))
        strings = proto.get(STRING_DATA, [])
        self._held(_TEXTS if shape or len(strings) != 1 else _TEXT, strings, name, scope)
        if shape not in ((), (len(strings),)):
            self._add(f"{scope.prefix}{name}:shape", str(list(shape)))
        return None

    def _sparse(self, proto: Message, name: str, scope: Scope, kind: str | None) -> None:
        self._dense(self._wire.merged(proto.get(_SPARSE_VALUES)), f"{name}.values", scope, kind)
        self._dense(self._wire.merged(proto.get(_SPARSE_INDICES)), f"{name}.indices", scope, kind)
        shape = self._tensors.shape(proto.get(_SPARSE_DIMS, []))
        self._add(f"{scope.prefix}{name}:shape", str(list(shape)))

    def _store(self, name: str, scope: Scope, tensor: Tensor, kind: str | None) -> Stored:
        self.stored.append(Stored(name, scope.prefix, tensor, kind))
        return self.stored[-1]

    def _connect(self, edge: Edge, stored: Stored | None) -> None:
        if stored is not None:
            edge.stored = stored
            self.edges[stored] = edge


def _without_trailing_gaps(names: list[str]) -> list[str]:
    """Drop the empty names at the end.

    An optional input or output there may be written as "", or not at all.
    """
    while names and not names[-1]:
        names.pop()
    return names


def _edges_text(edges: Sequence[Edge | None]) -> str:
    return names_text(edge.name if edge else "" for edge in edges)


def _node_names(given: list[str], outputs: list[list[str]]) -> list[str]:
    """Name each node. Its first output is its alone, so that stands in for a name, or tells equal names
    apart.
    """
    firsts = [next(filter(None, names), "") for names in outputs]
    names = [name or first for name, first in zip(given, firsts)]
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name}@{first}" for name, first in zip(names, firsts)]
