"""What a call returns, and the arguments that it changes, are taken apart into named tensors here."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import Enum
from typing import Any

from xxhash import xxh3_128

from tensorql.capture.names import ROOT, Path, cache_tensors, name_at, parts_of
from tensorql.core.records import dataclass
from tensorql.core.tensor import Undecodable, decoded_blocks
from tensorql.formats.live import is_tensor, tensor_of
from tensorql.runtimes.runtime import Arguments

ARGUMENT = "argument"
"""This starts the name of an argument as the call left it, such as `argument:residual`."""
RETURNED = "returned"
"""This starts the name of what a method returns, since each forward pass that it makes has an `output`."""


def is_result(name: str) -> bool:
    return re.split("[:@]", name)[0] in (ROOT, RETURNED, ARGUMENT)


@dataclass(frozen=True)
class Leaf:
    name: str
    keys: Path
    is_optional: bool
    """`is_optional` marks a tensor inside another object, such as a cache, which one side may lack."""
    text: str | None = None
    """`text` is set for a result that is text or bytes, and no tensor."""
    is_gradient: bool = False


def leaves_of(prefix: str, value: Any) -> Iterator[tuple[Leaf, Any]]:
    for keys, part in parts_of(value):
        name = prefix if keys == (0,) else name_at(prefix, keys)
        if is_tensor(part):
            yield Leaf(name, keys, False), part
        elif isinstance(part, str | bytes | Enum):
            yield Leaf(name, keys, False, repr(part)), None
        else:
            for inner, tensor in _tensors_inside(name, part):
                yield Leaf(inner, (*keys, inner.removeprefix(name)), True), tensor


def _tensors_inside(name: str, holder: Any) -> list[tuple[str, Any]]:
    if (cached := cache_tensors(holder, name)) is not None:
        return cached
    attributes = parts_of(getattr(holder, "__dict__", {}))
    return [(name_at(name, keys), part) for keys, part in attributes if hasattr(type(part), "__array__")]


def argument_leaves(arguments: Arguments, names: Sequence[str]) -> Iterator[tuple[Leaf, Any]]:
    """`names` are those of the positional arguments. Two sides may differ in them, so no key holds one."""
    for key, value in (*enumerate(arguments.args), *arguments.kwargs.items()):
        label = names[key] if isinstance(key, int) and key < len(names) else key
        for leaf, part in leaves_of(name_at(ARGUMENT, (label,)), value):
            if leaf.text is None:
                yield replace(leaf, keys=(key, *leaf.keys)), part


def fingerprint(value: Any) -> object:
    """Return something that changes when a tensor does."""
    tensor = tensor_of(value)
    digest = xxh3_128()
    if not isinstance(tensor, Undecodable):
        for block in decoded_blocks(tensor):
            digest.update(block.tobytes())
    return tensor.shape, digest.digest()
