"""Parts of an ONNX model become plain values. The numbers are the field numbers of onnx.proto."""

from __future__ import annotations

import json
from collections.abc import Iterable

from tensorql.core.errors import TensorQLError
from tensorql.formats.onnx.tensors import type_name
from tensorql.formats.plain import MAX_TEXT, digest_of
from tensorql.formats.protobuf import Field, Message, Wire

MAX_DEPTH = 32

_TENSOR = 1
_SEQUENCE = 4
_MAP = 5
_OPAQUE = 7
_SPARSE = 8
_OPTIONAL = 9


def text_value(wire: Wire, field: Field) -> str:
    """Return a field's text. Bytes that are long, or are not text, give their digest."""
    content = wire.content(field)
    if content.size > MAX_TEXT:
        return digest_of(content)
    try:
        return content.head(content.size).decode()
    except UnicodeDecodeError:
        return digest_of(content)


def names_text(names: Iterable[str]) -> str:
    """Return a list as one value. Quotes keep two lists from reading the same."""
    return ", ".join(json.dumps(name) if not name or "," in name or '"' in name else name for name in names)


def operator_text(domain: str, op: str, overload: str) -> str:
    qualified = f"{domain}.{op}" if domain else op
    return f"{qualified}:{overload}" if overload else qualified


def type_text(wire: Wire, proto: Message, depth: int = 0) -> str:
    """Spell a TypeProto, such as `float32[?,3]`. A size that is not fixed is `?`, whatever its name."""
    if depth > MAX_DEPTH:
        raise TensorQLError(f"its types are nested more than {MAX_DEPTH} deep")

    def inner(fields: list[Field] | None) -> str:
        return type_text(wire, wire.merged(fields), depth + 1)

    if _TENSOR in proto:
        return _tensor_type_text(wire, wire.merged(proto[_TENSOR]))
    if _SPARSE in proto:
        return f"sparse({_tensor_type_text(wire, wire.merged(proto[_SPARSE]))})"
    if _SEQUENCE in proto:
        return f"sequence({inner(wire.merged(proto[_SEQUENCE]).get(1))})"
    if _OPTIONAL in proto:
        return f"optional({inner(wire.merged(proto[_OPTIONAL]).get(1))})"
    if _MAP in proto:
        mapping = wire.merged(proto[_MAP])
        return f"map({type_name(wire.integer(mapping.get(1)))}, {inner(mapping.get(2))})"
    if _OPAQUE in proto:
        opaque = wire.merged(proto[_OPAQUE])
        return f"opaque({wire.text(opaque.get(1))}, {wire.text(opaque.get(2))})"
    return "?"


def _tensor_type_text(wire: Wire, proto: Message) -> str:
    element = type_name(wire.integer(proto.get(1)))
    if 2 not in proto:
        return element
    axes = map(wire.grouped, wire.merged(proto[2]).get(1, ()))
    sizes = [wire.integer(axis[1]) if 1 in axis else -1 for axis in axes]
    return f"{element}[{','.join(str(size) if size >= 0 else '?' for size in sizes)}]"
