"""A GGUF file starts with keys and their values."""

from __future__ import annotations

import numpy as np

from tensorql.core.errors import TensorQLError
from tensorql.core.units import KIB, MIB
from tensorql.formats.plain import MAX_LISTED, MAX_TEXT, PlainValues, digest_of
from tensorql.io.limits import MAX_HEADER_BYTES, check_size
from tensorql.io.region import Region, RegionReader

_NUMBERS = {
    code: np.dtype(f"<{spelled}")
    for code, spelled in enumerate(["u1", "i1", "u2", "i2", "u4", "i4", "f4", "?", "", "", "u8", "i8", "f8"])
    if spelled
}
_STRING = 8
_ARRAY = 9
_MAX_KEYS = 1_000_000
_MAX_DEPTH = 16


def read_name(reader: RegionReader) -> str:
    check_size(length := reader.unsigned(8), "a name in it", 64 * KIB)
    check_size(reader.position, "its header")
    return reader.take(length).decode(errors="backslashreplace")


def read_metadata(reader: RegionReader, n_keys: int) -> tuple[dict[str, int], PlainValues]:
    """Return the integers by their keys, and all the values as `metadata.KEY`."""
    if n_keys > _MAX_KEYS:
        raise TensorQLError(f"its {n_keys:,} metadata keys are more than the limit of {_MAX_KEYS:,}")
    integers = {}
    found = PlainValues()
    for _ in range(n_keys):
        key = read_name(reader)
        if isinstance(value := _value(reader, reader.unsigned(4), 0), int):
            integers[key] = value
        if not key.startswith("split."):  # A model is the same however it is split.
            found.add(f"metadata.{key}", value)
    return integers, found


def _value(reader: RegionReader, value_type: int, depth: int) -> object:
    if value_type in _NUMBERS:
        return np.frombuffer(reader.take(_NUMBERS[value_type].itemsize), _NUMBERS[value_type]).item()
    if value_type == _STRING:
        if (length := reader.unsigned(8)) <= MAX_TEXT:
            return reader.take(length).decode(errors="backslashreplace")
        return digest_of(_taken(reader, length))
    if value_type != _ARRAY or depth > _MAX_DEPTH:
        raise TensorQLError(f"its metadata is damaged near byte {reader.position:,}")
    item_type = reader.unsigned(4)
    count = reader.unsigned(8)
    if item_type in _NUMBERS and count > MAX_LISTED:
        return _long_numbers(_taken(reader, count * _NUMBERS[item_type].itemsize), _NUMBERS[item_type])
    check_size(reader.position + 8 * count, "its header", MAX_HEADER_BYTES)
    if item_type != _STRING or count <= MAX_LISTED:
        return [_value(reader, item_type, depth + 1) for _ in range(count)]
    start = reader.position  # A tokenizer's words, which are too many to keep.
    for _ in range(count):
        reader.skip(reader.unsigned(8))
    return digest_of(reader.region.part(start, reader.position - start))


def _taken(reader: RegionReader, length: int) -> Region:
    reader.skip(length)
    check_size(reader.position, "its header")
    return reader.region.part(reader.position - length, length)


def _long_numbers(data: Region, dtype: np.dtype[np.generic]) -> object:
    broken: dict[int | str, object] = {}
    for start in range(0, data.size if dtype.kind == "f" else 0, MIB):
        values = np.frombuffer(data.part(start, data.size - start).head(MIB), dtype)
        for at in np.flatnonzero(~np.isfinite(values))[: MAX_LISTED - len(broken)].tolist():
            broken[start // dtype.itemsize + at] = values[at].item()
    return broken | {"digest": digest_of(data)}
