"""A stored array is read by byte range, straight from its chunk files."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import pairwise

import numpy as np

from tensorql.core.blob import Blob
from tensorql.core.boxes import BLOCK
from tensorql.core.dtypes import Array
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.store.folder import Folder
from tensorql.store.layout import METADATA, ArraySpec, snapshot_key
from tensorql.store.names import DamagedError, damaged, read_record

_KEPT_CHUNKS = 256
_KEPT_PIECES = 3

_Parts = dict[int, tuple[list[int], list[memoryview]]]


@dataclass(frozen=True)
class SnapshotHandle:
    """A `SnapshotHandle` is one opening of a stored snapshot."""

    folder: Folder
    name: str
    id: str
    token: bytes
    """`token` is fresh for each opening, so that nothing remembered from an earlier one hides new damage."""

    def key(self, inside: str) -> str:
        return f"{snapshot_key(self.id)}/{inside}"

    def damaged(self, reason: str) -> TensorQLError:
        return self._gone() or damaged(self.name, reason)

    def unreadable(self, error: TensorQLError) -> TensorQLError:
        if isinstance(error, DamagedError | GoneError):
            return error
        message = f"cannot read snapshot '{self.name}': {error.message}"
        # Asking after any other failure would mean waiting for a dead server a second time.
        gone = self._gone() if isinstance(error.__cause__, FileNotFoundError) else None
        return gone or TensorQLError(message, hints=error.hints)

    def _gone(self) -> GoneError | None:
        with suppress(TensorQLError):
            if self.folder.modified(METADATA) is None:
                return GoneError(
                    f"cannot read snapshot '{self.name}': there is no store at '{self.folder.path}'"
                )
            record = read_record(self.folder, self.name)
            if record is None or record.id != self.id:
                message = f"snapshot '{self.name}' was dropped or replaced while it was in use"
                return GoneError(message, hints=["run the statement again"])
        return None


class GoneError(TensorQLError):
    """The name no longer points to the snapshot that was opened."""


@dataclass(frozen=True)
class StoredArray(Blob):
    """A `StoredArray` gives an array's plain bytes. Nothing here checks their content."""

    home: SnapshotHandle
    key: str
    spec: ArraySpec
    size: int

    @staticmethod
    def of(home: SnapshotHandle, key: str, spec: ArraySpec) -> StoredArray:
        return StoredArray(home, key, spec, spec.length * spec.row_bytes)

    @property
    def slow_to_seek(self) -> bool:
        return self.home.folder.remote

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.read_many((offset,), (buffer,))

    def read_many(self, offsets: Sequence[int], buffers: Sequence[memoryview]) -> None:
        try:
            for number, parts in _split(offsets, buffers, self._chunk_bytes).items():
                self._chunk(number).read_many(*parts)
        except TensorQLError as error:
            raise self.home.unreadable(error) from error

    def read_rows(self, offsets: Array, rows: Array) -> None:
        numbers, inside = np.divmod(offsets, self._chunk_bytes)
        if (inside + rows.shape[1] > self._chunk_bytes).any():
            return super().read_rows(offsets, rows)
        cuts = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(numbers)]
        try:
            for start, stop in pairwise(cuts):
                self._chunk(int(numbers[start])).read_rows(inside[start:stop], rows[start:stop])
        except TensorQLError as error:
            raise self.home.unreadable(error) from error
        return None

    def chunk_key(self, number: int) -> str:
        return self.home.key(f"{self.key}/{self.spec.chunk_name(number)}")

    def _chunk(self, number: int) -> Blob:
        return self.home.folder.resources.memoized(_open_chunk, _KEPT_CHUNKS)(self, number)

    @cached_property
    def _chunk_bytes(self) -> int:
        return self.spec.chunk_bytes


def _split(offsets: Sequence[int], buffers: Sequence[memoryview], unit: int) -> _Parts:
    """Return the reads, cut at multiples of `unit` and grouped by the unit that they lie in."""
    parts: _Parts = defaultdict(lambda: ([], []))
    for offset, buffer in zip(offsets, buffers):
        while buffer:
            number, inside = divmod(offset, unit)
            parts[number][0].append(inside)
            parts[number][1].append(buffer[: unit - inside])
            offset = offset + unit - inside
            buffer = buffer[unit - inside :]
    return parts


def _open_chunk(array: StoredArray, number: int) -> Blob:
    home = array.home
    spec = array.spec
    key = array.chunk_key(number)
    blob = home.folder.blob(key, None if spec.codec else spec.chunk_bytes)
    path = home.folder.at(key)
    if blob is None:
        raise home.damaged(f"'{path}' is missing")
    if spec.codec:
        return _CompressedChunk(home, path, blob, spec)
    if blob.size != spec.chunk_bytes:
        raise home.damaged(f"'{path}' has {blob.size:,} bytes instead of {spec.chunk_bytes:,}")
    return blob


class _RecentPieces(threading.local):
    """Neighbouring blocks share a piece, so each thread keeps the last few that it decompressed."""

    def __init__(self) -> None:
        self.pieces: dict[tuple[_CompressedChunk, int], memoryview] = {}


class _CompressedChunk(Blob):
    """A `_CompressedChunk` is a compressed chunk: an index, then zstd frames of one piece each."""

    def __init__(self, home: SnapshotHandle, path: str, file: Blob, spec: ArraySpec) -> None:
        self._home = home
        self._path = path
        self._file = file
        self.size = spec.chunk_bytes
        self._piece_bytes = BLOCK * spec.row_bytes
        index_bytes = spec.chunk // BLOCK * 16
        if file.size < index_bytes:
            raise home.damaged(f"'{path}' is truncated")
        self._index = np.frombuffer(file.read(0, index_bytes), "<u8").reshape(-1, 2).tolist()
        if any(at + size > file.size or not 0 < size < 2 * self._piece_bytes for at, size in self._index):
            raise home.damaged(f"'{path}' is truncated, or its index was altered")

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.read_many((offset,), (buffer,))

    def read_many(self, offsets: Sequence[int], buffers: Sequence[memoryview]) -> None:
        parts = _split(offsets, buffers, self._piece_bytes)
        for number, piece in self._pieces(sorted(parts)):
            for offset, buffer in zip(*parts[number]):
                buffer[:] = piece[offset : offset + len(buffer)]

    def _pieces(self, numbers: list[int]) -> Iterator[tuple[int, memoryview]]:
        recent = self._home.folder.resources.get(_RecentPieces).pieces
        wanted = [number for number in numbers if (self, number) not in recent]
        yield from ((number, recent[self, number]) for number in numbers if (self, number) in recent)
        step = len(self._index) if self._file.slow_to_seek else 1
        for group in (wanted[at : at + step] for at in range(0, len(wanted), step)):
            frames = [memoryview(bytearray(self._index[number][1])) for number in group]
            self._file.read_many([self._index[number][0] for number in group], frames)
            for number, frame in zip(group, frames):
                piece = self._decompress(frame)
                recent[self, number] = piece
                if len(recent) > _KEPT_PIECES:
                    del recent[next(iter(recent))]
                yield number, piece

    def _decompress(self, frame: memoryview) -> memoryview:
        from numcodecs.zstd import decompress

        piece = bytearray(self._piece_bytes)
        try:
            decompress(frame, piece)
        except (RuntimeError, ValueError) as error:
            raise self._home.damaged(f"'{self._path}' cannot be decompressed") from error
        return memoryview(piece)
