"""Nearly every format comes down to byte ranges, which a blob serves."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence

from tensorql.core.dtypes import Array
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass


class Blob(ABC):
    """A blob holds bytes that can be read by range. It pickles, and holds no handle."""

    size: int

    @abstractmethod
    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fill the byte `buffer`, or raise `TensorQLError`."""

    @property
    def slow_to_seek(self) -> bool:
        """Tell whether a read costs so much to start that callers should make few, large ones."""
        return False

    @property
    def identity(self) -> Hashable | None:
        """Return a value that changes whenever the bytes do, or None if that cannot be known."""
        return None

    def read(self, offset: int, length: int) -> bytearray:
        if offset < 0 or length < 0 or offset + length > self.size:
            raise TensorQLError(f"it is truncated: it has {self.size:,} bytes and needs {offset + length:,}")
        data = bytearray(length)
        self.read_into(offset, memoryview(data))
        return data

    def read_many(self, offsets: Sequence[int], buffers: Sequence[memoryview]) -> None:
        for offset, buffer in zip(offsets, buffers):
            self.read_into(offset, buffer)

    def read_rows(self, offsets: Array, rows: Array) -> None:
        """Fill each row of a 2-D byte array from its offset."""
        flat = rows.reshape(-1).data
        length = rows.shape[1]
        self.read_many(offsets.tolist(), [flat[at : at + length] for at in range(0, len(flat), length)])


@dataclass(frozen=True)
class MemoryBlob(Blob):
    data: bytes
    size: int

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = memoryview(self.data)[offset : offset + len(buffer)]
