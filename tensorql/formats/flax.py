"""`flax.serialization` writes nested MessagePack maps. Their arrays are located here, and not loaded."""

from __future__ import annotations

import struct
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np

from tensorql.core.boxes import Box, Shape
from tensorql.core.dtypes import DTYPES, UNKNOWN, Array, DType, to_storage
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.core.tensor import ByteTensor, Tensor, Undecodable
from tensorql.formats.nested import MAX_DEPTH
from tensorql.formats.plain import MAX_TEXT, Skipped, digest_of, snapshot_of_tree
from tensorql.formats.registry import Candidate, Format
from tensorql.io.limits import checked_shape
from tensorql.io.region import Region, RegionReader

# Flax's extension types.
_ARRAY = 1
_COMPLEX = 2
_SCALAR = 3
_CHUNKED = "__msgpack_chunked_array__"
_TYPES = {dtype.name: dtype for dtype in DTYPES if dtype.numeric}
_MAX_OBJECTS = 30_000_000
_PROBED_OBJECTS = 10_000

# MessagePack's codes, each with the `struct` format of the value or the length that follows it.
_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_NUMBERS = dict(zip(range(0xCA, 0xD4), "fdBHIQbhiq"))
_SIZED = {
    first + step: (kind, layout)
    for kind, first, layouts in [
        ("bytes", 0xC4, "BHI"),
        ("extension", 0xC7, "BHI"),
        ("text", 0xD9, "BHI"),
        ("list", 0xDC, "HI"),
        ("map", 0xDE, "HI"),
    ]
    for step, layout in enumerate(layouts)
}


@dataclass(frozen=True)
class NarrowArray(Tensor):
    """A `NarrowArray` has elements of fewer than 8 bits, a byte each as ml_dtypes holds them."""

    dtype: DType
    shape: Shape
    stored: ByteTensor

    def read(self, box: Box) -> Array:
        return to_storage(np.asarray(self.stored.read(box)).view(self.dtype.numpy))


class _ArrayFound(Exception):
    """This ends a probe at the first array."""


class _Parser:
    def __init__(self, file: Region, probing: bool = False) -> None:
        self.reader = RegionReader(file)
        self._probing = probing
        self._allowance = _PROBED_OBJECTS if probing else _MAX_OBJECTS

    def value(self, depth: int = 0) -> Any:
        self._allowance -= 1
        if depth > MAX_DEPTH or self._allowance < 0:
            raise TensorQLError(f"it is nested over {MAX_DEPTH} deep, or has over {_MAX_OBJECTS:,} objects")
        code = self.reader.take(1)[0]
        if code < 0x80 or code >= 0xE0:
            return code if code < 0x80 else code - 0x100
        if code in _CONSTANTS or code in _NUMBERS:
            return _CONSTANTS[code] if code in _CONSTANTS else self._number(_NUMBERS[code])
        match self._kind_and_size(code):
            case "map", size:
                return self._map(size, depth)
            case "list", size:
                return [self.value(depth + 1) for _ in range(size)]
            case "extension", size:
                return self._extension(size, depth)
            case "text", size if size <= MAX_TEXT:
                return self.reader.take(size).decode(errors="backslashreplace")
            case "text", size:
                return digest_of(self._skipped(size))
            case _, size:
                return self.reader.take(size) if size <= MAX_TEXT else self._unknown(size)

    def _kind_and_size(self, code: int) -> tuple[str, int]:
        if code < 0xC0:
            if code >= 0xA0:
                return "text", code & 31
            return "map" if code < 0x90 else "list", code & 15
        if 0xD4 <= code <= 0xD8:
            return "extension", 1 << (code - 0xD4)
        if code not in _SIZED:
            raise self._damage()
        return _SIZED[code][0], self._number(_SIZED[code][1])

    def _number(self, layout: str) -> Any:
        return struct.unpack(f">{layout}", self.reader.take(struct.calcsize(f">{layout}")))[0]

    def _map(self, size: int, depth: int) -> Any:
        found = {}
        for _ in range(size):
            if not isinstance(key := self.value(depth + 1), str | int | float) or key in found:
                raise self._damage()
            found[key] = self.value(depth + 1)
        return _unchunked(found) if _CHUNKED in found else found

    def _extension(self, size: int, depth: int) -> Any:
        kind = self.reader.take(1)[0]
        end = self.reader.position + size
        if kind == _COMPLEX and not self._probing:
            return complex(*self.value(depth + 1))
        if kind not in (_ARRAY, _SCALAR):
            return self._unknown(size)
        if self.reader.take(1) != b"\x93":
            raise self._damage()
        shape = checked_shape(self.value(depth + 1))
        type_name = self.value(depth + 1)
        form, length = self._kind_and_size(self.reader.take(1)[0])
        if not isinstance(type_name, str) or form != "bytes" or self.reader.position + length != end:
            raise self._damage()
        if self._probing:
            raise _ArrayFound
        return _array(shape, type_name, self._skipped(length))

    def _skipped(self, size: int) -> Region:
        self.reader.skip(size)
        return self.reader.region.part(self.reader.position - size, size)

    def _unknown(self, size: int) -> Skipped:
        return Skipped(f"it is {self._skipped(size).size:,} bytes of an unknown kind")

    def _damage(self) -> TensorQLError:
        return TensorQLError(f"it is damaged near byte {self.reader.position:,}")


def _array(shape: Shape, type_name: str, data: Region) -> Tensor:
    if (dtype := _TYPES.get(type_name)) is None:
        return Undecodable(UNKNOWN, shape, f"its type, {type_name[:60]}, is not supported")
    if prod(shape) * dtype.itemsize != data.size:
        raise TensorQLError(f"an array has {data.size:,} bytes, which does not fit {dtype} {list(shape)}")
    stored = ByteTensor(dtype, shape, data.blob, data.offset)
    return NarrowArray(dtype, shape, stored) if dtype.bits < 8 else stored


def _unchunked(described: dict[Any, Any]) -> Tensor:
    """Join the pieces of a large array. Flax cuts it up, since MessagePack cannot hold 4 GiB in one piece."""
    shape = checked_shape(list(described["shape"].values()))
    chunks = list(described["chunks"].values())
    if undecodable := [chunk for chunk in chunks if isinstance(chunk, Undecodable)]:
        return Undecodable(UNKNOWN, shape, undecodable[0].problem)
    stored = [chunk.stored if isinstance(chunk, NarrowArray) else chunk for chunk in chunks]
    parts = [Region(one.blob, one.offset, one.numel * one.dtype.itemsize) for one in stored]
    return _array(shape, chunks[0].dtype.name, Region.joining(parts))


def probe(candidate: Candidate) -> bool:
    """There is no magic number, so this goes by the first array."""
    if not candidate.head or not (0x81 <= candidate.head[0] <= 0x9F or candidate.head[0] in _SIZED):
        return False
    try:
        with suppress(TensorQLError):
            _Parser(Region.whole(candidate.content), probing=True).value()
    except _ArrayFound:
        return True
    return False


def tree_in(file: Region) -> Any:
    """Return the saved tree, with a handle in place of each array."""
    parser = _Parser(file)
    tree = parser.value()
    if surplus := file.size - parser.reader.position:
        raise TensorQLError(f"it has {surplus:,} bytes after its last value")
    return tree


FORMAT = Format(
    "flax",
    "a Flax checkpoint in MessagePack, such as flax_model.msgpack",
    probe,
    lambda candidate: snapshot_of_tree(tree_in(Region.whole(candidate.content)), candidate.stem),
    cacheable=True,
)
