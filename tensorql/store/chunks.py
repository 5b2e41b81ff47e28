"""The chunks of a zarr array are written front to back."""

from __future__ import annotations

from contextlib import closing
from dataclasses import replace

import numpy as np

from tensorql.core.boxes import BLOCK
from tensorql.io.filesystem import NewFile
from tensorql.store.folder import Folder
from tensorql.store.layout import ZSTD_LEVEL, ArraySpec


def new_chunk(folder: Folder, array_key: str, spec: ArraySpec, number: int) -> NewFile:
    """Return a file that takes the chunk's plain bytes, all `spec.chunk_bytes` of them."""
    key = f"{array_key}/{spec.chunk_name(number)}"
    return _NewShard(folder, key, BLOCK * spec.row_bytes) if spec.codec else folder.create(key)


def buffered_bytes(spec: ArraySpec, remote: bool) -> int:
    """Return the memory that a new chunk takes.

    It streams, unless it is kept whole to be uploaded or compressed.
    """
    if remote:
        return 4 * spec.chunk_bytes
    return spec.chunk_bytes if spec.codec else 0


class _NewShard(NewFile):
    def __init__(self, folder: Folder, key: str, piece_bytes: int) -> None:
        from numcodecs.zstd import Zstd

        self._folder = folder
        self._key = key
        self._piece_bytes = piece_bytes
        self._zstd = Zstd(ZSTD_LEVEL)
        self._pieces: list[bytes] = []
        self._pending = bytearray()

    def write(self, data: memoryview | bytes) -> None:
        rest = memoryview(data)
        while rest:
            room = self._piece_bytes - len(self._pending)
            self._pending += rest[:room]
            rest = rest[room:]
            if len(self._pending) == self._piece_bytes:
                self._pieces.append(self._zstd.encode(self._pending))
                self._pending = bytearray()

    def skip(self, nbytes: int) -> None:
        for done in range(0, nbytes, self._piece_bytes):
            self.write(bytes(min(self._piece_bytes, nbytes - done)))

    def finish(self) -> None:
        self.skip(-len(self._pending) % self._piece_bytes)
        sizes = np.array([len(piece) for piece in self._pieces], np.uint64)
        index = np.stack([np.cumsum(sizes) - sizes + 2 * sizes.nbytes, sizes], axis=1)
        with closing(self._folder.create(self._key)) as file:
            file.write(index.tobytes())
            self._pieces.reverse()
            while self._pieces:
                file.write(self._pieces.pop())
            file.finish()

    def close(self) -> None:
        self._pieces.clear()


class Appender:
    """An `Appender` writes an array whose length is not known until it ends."""

    def __init__(self, folder: Folder, key: str, spec: ArraySpec) -> None:
        self._folder = folder
        self._key = key
        self._spec = spec
        self._file: NewFile | None = None
        self._nbytes = 0

    @property
    def length(self) -> int:
        return self._nbytes // self._spec.row_bytes

    @property
    def chunk(self) -> int:
        return self._spec.chunk

    def skip(self, nbytes: int) -> None:
        """Write zeros, fewer than a block of them."""
        self.write(memoryview(bytes(nbytes)))

    def write(self, data: memoryview) -> None:
        while data:
            number, filled = divmod(self._nbytes, self._spec.chunk_bytes)
            self._file = self._file or new_chunk(self._folder, self._key, self._spec, number)
            part = data[: self._spec.chunk_bytes - filled]
            data = data[self._spec.chunk_bytes - filled :]
            self._file.write(part)
            self._nbytes += len(part)
            if self._nbytes % self._spec.chunk_bytes == 0:
                self._file.finish()
                self._file = None

    def finish(self) -> ArraySpec:
        unit = BLOCK if self._spec.codec else 1
        fitting = max(1, -(-self.length // unit)) * unit
        spec = replace(self._spec, length=self.length, chunk=min(self._spec.chunk, fitting))
        if self._file:
            self._file.skip(-self._nbytes % spec.chunk_bytes)
            self._file.finish()
            self._file = None
        return spec

    def close(self) -> None:
        if self._file:
            self._file.close()
