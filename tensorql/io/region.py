"""A region is a part of a blob. It can be handed to a library that wants a file."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import Any

from tensorql.core.blob import Blob, MemoryBlob
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.core.units import KIB, MIB
from tensorql.io.limits import MAX_HEADER_BYTES, check_present, check_size


@dataclass(frozen=True)
class Region:
    """A `Region` is a file within a file.

    Tensors point at `blob` itself, which keeps them on the fast path.
    """

    blob: Blob
    offset: int
    size: int

    @staticmethod
    def whole(blob: Blob) -> Region:
        return Region(blob, 0, blob.size)

    @staticmethod
    def holding(data: bytes) -> Region:
        return Region.whole(MemoryBlob(data, len(data)))

    @staticmethod
    def joining(parts: Sequence[Region]) -> Region:
        """Join regions one after another, with no copy."""
        if len(parts) == 1:
            return parts[0]
        return Region.whole(Concatenation(tuple(parts), sum(part.size for part in parts)))

    def part(self, offset: int, size: int) -> Region:
        if offset < 0 or size < 0:
            raise TensorQLError("it is damaged: it holds a negative offset or length")
        check_present(offset + size, self.size)
        return Region(self.blob, self.offset + offset, size)

    def head(self, length: int) -> bytes:
        """Return the first `length` bytes, or all if there are fewer."""
        length = min(length, self.size)
        return bytes(self.blob.read(self.offset, length)) if length else b""

    def read(self, what: str, limit: int = MAX_HEADER_BYTES) -> bytes:
        check_size(self.size, what, limit)
        return self.head(self.size)

    def stream(self) -> io.BufferedReader:
        return io.BufferedReader(_RawFile(self), MIB // 4 if self.blob.slow_to_seek else 8 * KIB)


@dataclass(frozen=True)
class Concatenation(Blob):
    parts: tuple[Region, ...]
    size: int

    @property
    def slow_to_seek(self) -> bool:
        return any(part.blob.slow_to_seek for part in self.parts)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        for part in self.parts:
            if (count := min(len(buffer), part.size - offset)) > 0:
                part.blob.read_into(part.offset + offset, buffer[:count])
                buffer = buffer[count:]
            offset = max(0, offset - part.size)


class RegionReader:
    """A `RegionReader` reads a header front to back, and never past its region."""

    def __init__(self, region: Region, position: int = 0) -> None:
        self.region = region
        self.position = position
        self._window = b""
        self._window_start = 0

    def take(self, length: int) -> bytes:
        at = self.position - self._window_start
        if at < 0 or length < 0 or at + length > len(self._window):
            self.region.part(self.position, length)
            rest = self.region.part(self.position, self.region.size - self.position)
            ahead = MIB // 4 if self.region.blob.slow_to_seek else 16 * KIB
            self._window = rest.head(max(length, ahead))
            self._window_start = self.position
            at = 0
        self.position += length
        return self._window[at : at + length]

    def skip(self, length: int) -> None:
        self.position += length
        check_present(self.position, self.region.size)

    def unsigned(self, width: int) -> int:
        return int.from_bytes(self.take(width), "little")


class _RawFile(io.RawIOBase):
    def __init__(self, region: Region) -> None:
        self._region = region
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._region.size)[whence]
        if position < 0:
            raise OSError("seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._region.size - self._position))
        if count:
            self._region.blob.read_into(self._region.offset + self._position, memoryview(buffer)[:count])
        self._position += count
        return count
