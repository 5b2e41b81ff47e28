"""This finds the plain values in an inert pickle."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tensorql.core.errors import TensorQLError
from tensorql.formats.plain import Skipped, listed
from tensorql.formats.pytorch.pickle_tree import (
    DERIVED,
    attributes_of,
    entries,
    is_tensor,
    key_text,
    leading_to_tensors,
)
from tensorql.formats.pytorch.pickles import SET, Inert
from tensorql.formats.pytorch.tensors import numpy_array

_SETS = ("builtins.set", "builtins.frozenset", "__builtin__.set", "__builtin__.frozenset")
_EMPTY_CONTAINERS = ("dict", "Dict", "Counter", "deque")


def plain_children(value: Any) -> Iterable[tuple[object, Any]] | None:
    """Return the keys and values inside an object, without its tensors."""
    if isinstance(value, list | tuple):
        return listed(value)
    if not isinstance(value, Inert):
        return None
    if is_tensor(value):
        return _tensor_attributes(value)
    if value is DERIVED:
        return [(None, Skipped("the module works it out from its parameters at each call"))]
    match value.name.replace("._core.", ".core."), value.arguments:
        case "numpy.core.multiarray.scalar", (Inert() as dtype, data):
            return [(None, _numpy_scalar(dtype, data))]
        case "numpy.dtype" | "torch.device", (str(text), *_):
            return [(None, text)]
        case "builtins.complex" | "__builtin__.complex", (float(real), float(imaginary)):
            return [(None, complex(real, imaginary))]
        case name, (list(items),) if name in _SETS:
            return listed(sorted(items, key=key_text))
        case name, () if name == SET:
            return listed(sorted((item for _, item in value.items), key=key_text))
    if (data := held_bytes(value)) is not None:
        return [(None, data)]
    inside = [(key, child) for key, child, _ in entries(value) if not _is_bare_tensor(child)]
    # As in a table of the best checkpoints by their loss.
    inside += [(f"{at}.key", key) for at, (key, _) in enumerate(value.items) if key != key]
    if value.arguments or value.items or value.state is not None or value.name.endswith(_EMPTY_CONTAINERS):
        return inside
    return [(None, value.name)]  # A class, a function or a dtype.


def _is_bare_tensor(value: Any) -> bool:
    return is_tensor(value) and attributes_of(value) is None


def _tensor_attributes(tensor: Inert) -> list[tuple[object, Any]]:
    """Return a tensor's attributes without its flags (`_is_hf_initialized`), which no state dict has."""
    state = attributes_of(tensor)
    found = list[tuple[object, Any]]()
    for part in state if isinstance(state, tuple) else [state]:
        for key, child in part.fields().items() if isinstance(part, Inert) else ():
            if leading_to_tensors(child)[0]:
                found.append((key, Skipped("it is an attribute of a tensor, and holds tensors itself")))
            elif not isinstance(child, bool):
                found.append((key, child))
    return found


def held_bytes(value: Any) -> bytes | None:
    """Return the bytes that `value` stands for. Protocol 2 has no bytes, and makes them by a call."""
    match value:
        case bytes():
            return value
        case Inert("_codecs.encode", (str(text), "latin1")):
            return text.encode("latin-1", "replace")
        case Inert("__builtin__.bytes" | "builtins.bytes", ()):
            return b""
        case Inert(
            "__builtin__.bytearray" | "builtins.bytearray", (Inert("_codecs.encode") | bytes() as data,)
        ):
            return held_bytes(data)
        case Inert(
            "_io.BytesIO", state=(Inert("_codecs.encode" | "__builtin__.bytes") | bytes() as data, *_)
        ):
            return held_bytes(data)
    return None


def _numpy_scalar(dtype: Inert, data: Any) -> object:
    try:
        if str(dtype.arguments[0]).startswith("U"):
            return (held_bytes(data) or b"").decode("utf-32-le" if dtype.state[1] != ">" else "utf-32-be")
        tensor = numpy_array((), dtype, False, data)
        return tensor.dtype.decode(tensor.read(())).item()
    except (TensorQLError, ValueError, TypeError, LookupError):
        return Skipped("it is a numpy scalar of a type that is not supported")
