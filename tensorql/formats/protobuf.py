"""Protocol buffers are read by position, so that a model's weights are located and not loaded."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tensorql.core.dtypes import Array
from tensorql.core.errors import TensorQLError
from tensorql.core.units import KIB, MIB
from tensorql.io.limits import check_present, check_size
from tensorql.io.region import Region, RegionReader

VARINT = 0
FIXED64 = 1
BYTES = 2
FIXED32 = 5
MAX_FIELDS = 20_000_000


class Field(NamedTuple):
    number: int
    wire_type: int
    start: int
    stop: int
    value: int
    """`value` is set for a varint."""


Message = dict[int, list[Field]]
"""A `Message` holds fields by their numbers."""


class Wire:
    def __init__(self, region: Region) -> None:
        self.region = region
        self._reader = RegionReader(region)
        self._n_fields = 0

    def fields(self, message: Field | None = None) -> Iterator[Field]:
        """Yield the fields of a nested message, or of the outermost."""
        position, stop = (message.start, message.stop) if message else (0, self.region.size)
        reader = self._reader
        while position < stop:
            self._n_fields += 1
            if self._n_fields > MAX_FIELDS:
                raise TensorQLError(f"it has more than the limit of {MAX_FIELDS:,} fields")
            reader.position = position
            number, wire_type = divmod(self._varint(), 8)
            start = reader.position
            value = self._varint() if wire_type in (VARINT, BYTES) else 0
            if wire_type == VARINT:
                position = reader.position
            elif wire_type in (FIXED64, BYTES, FIXED32):
                start = reader.position
                position = start + {FIXED64: 8, BYTES: value, FIXED32: 4}[wire_type]
            else:
                raise TensorQLError(f"it is damaged near byte {start:,}")
            if message and position > stop:
                raise TensorQLError(f"it is damaged near byte {start:,}")
            yield Field(number, wire_type, start, position, value)
            check_present(position, stop)

    def grouped(self, message: Field | None = None) -> Message:
        groups: Message = {}
        for field in self.fields(message):
            groups.setdefault(field.number, []).append(field)
        return groups

    def merged(self, occurrences: list[Field] | None) -> Message:
        """Return the value of a field that is one message. Its occurrences add up."""
        groups: Message = {}
        for occurrence in occurrences or ():
            for field in self.fields(occurrence):
                groups.setdefault(field.number, []).append(field)
        return groups

    def content(self, field: Field) -> Region:
        return self.region.part(field.start, field.stop - field.start)

    def text(self, fields: list[Field] | None) -> str:
        """Return the value of a string field, which the last occurrence gives."""
        if not fields:
            return ""
        check_size(fields[-1].stop - fields[-1].start, "a name in it", 64 * KIB)
        self._reader.position = fields[-1].start
        return self._reader.take(fields[-1].stop - fields[-1].start).decode(errors="backslashreplace")

    def texts(self, fields: list[Field] | None) -> list[str]:
        """Return the values of a repeated string field."""
        return [self.text([field]) for field in fields or ()]

    def pairs(self, fields: list[Field] | None) -> dict[str, str]:
        """Return a repeated message of a key and a value, both strings, as a dict."""
        entries = map(self.grouped, fields or ())
        return {self.text(entry.get(1)): self.text(entry.get(2)) for entry in entries}

    def integer(self, fields: list[Field] | None) -> int:
        """Return the value of an int64 field, which is 0 if it is absent."""
        return _signed(fields[-1].value) if fields else 0

    def integer_list(self, fields: list[Field]) -> list[int]:
        """Return the values of a repeated int64 field, packed or not."""
        if all(field.wire_type == VARINT for field in fields):
            return [_signed(field.value) for field in fields]
        values: list[int] = self.integers(fields, np.int64).tolist()
        return values

    def joined(self, fields: list[Field]) -> Region:
        """Return the bytes of a repeated number field, packed or not."""
        if len(fields) == 1:
            return self.content(fields[0])
        return Region.holding(b"".join(self.content(field).read("a list of numbers") for field in fields))

    def integers(self, fields: list[Field], dtype: Any) -> Array:
        """Return the values of a repeated varint field, cut down to `dtype`."""
        data = np.frombuffer(self.joined(fields).read("a list of integers"), np.uint8)
        parts = [np.empty(0, dtype)]
        done = 0
        while done < len(data):
            piece = data[done : done + MIB // 4]
            ends = np.flatnonzero(piece < 0x80) + 1
            lengths = np.diff(ends, prepend=0)
            if not len(ends) or lengths.max() > 10:
                raise TensorQLError("a list of integers in it is damaged")
            shifts = 7 * (np.arange(ends[-1]) - np.repeat(ends - lengths, lengths)).astype(np.uint64)
            digits = (piece[: ends[-1]] & 0x7F).astype(np.uint64) << shifts
            parts.append(np.bitwise_or.reduceat(digits, ends - lengths).astype(dtype))
            done += int(ends[-1])
        return np.concatenate(parts)

    def _varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self._reader.take(1)[0]
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise TensorQLError(f"it is damaged near byte {self._reader.position:,}")


def _signed(varint: int) -> int:
    return (varint + (1 << 63)) % (1 << 64) - (1 << 63)
