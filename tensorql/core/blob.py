"""Byte ranges: what nearly every format comes down to."""

from __future__ import annotations

import os
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from tensorql.core.dtypes import Array
from tensorql.core.errors import TensorQLError, os_errors
from tensorql.core.resources import Resources

_MAX_OPEN_FILES = 8
_CLOCK_TICK = 0.01
_MANY_ROWS = 32


class Blob(ABC):
    """Bytes that can be read by range. It pickles, and holds no handle."""

    size: int

    @abstractmethod
    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fill the byte `buffer`, or raise `TensorQLError`."""

    @property
    def slow_to_seek(self) -> bool:
        """Whether a read costs so much to start that callers should make few, large ones."""
        return False

    @property
    def identity(self) -> Hashable | None:
        """Changes whenever the bytes do; None if that cannot be known."""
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


@dataclass(frozen=True)
class LocalFile(Blob):
    """A file as it was when first seen. Reading it after a change is an error."""

    path: str
    size: int
    version: tuple[int, ...] | None = None
    """Modification time, change time and inode; None checks the size alone."""
    resources: Resources = field(default_factory=Resources, compare=False, repr=False)

    @staticmethod
    def at(path: str, resources: Resources | None = None) -> LocalFile:
        with os_errors(f"read '{path}'"):
            status = os.stat(path)
        return LocalFile(path, status.st_size, _version(status), resources or Resources())

    @property
    def identity(self) -> Hashable:
        if self.version is not None:
            # A rewrite within one tick of the file system's clock would go unseen, so let that tick pass.
            time.sleep(min(_CLOCK_TICK, max(0.0, self.version[1] / 1e9 + _CLOCK_TICK - time.time())))
        return self.path, self.size, self.version

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if _scope.files is None:
            with reading():
                return self.read_into(offset, buffer)
        descriptor = self.descriptor()
        try:
            count = os.preadv(descriptor, (buffer,), offset)
            while count < len(buffer):
                offset = offset + count
                buffer = buffer[count:]
                count = os.preadv(descriptor, (buffer,), offset)
                if count == 0:
                    raise TensorQLError(f"'{self.path}' is truncated, or changed while it was being read")
        except OSError as error:
            raise TensorQLError(f"cannot read '{self.path}': {error.strerror}") from error
        return None

    def read_many(self, offsets: Sequence[int], buffers: Sequence[memoryview]) -> None:
        with reading():
            super().read_many(offsets, buffers)

    def read_rows(self, offsets: Array, rows: Array) -> None:
        done = 0
        with reading():
            if self.resources.get(_RowMeter).pays_to_compile(len(offsets)):
                from tensorql.core.machine.program import read_rows

                done = read_rows(self.descriptor(), offsets, rows)
            if done < len(offsets):
                super().read_rows(offsets[done:], rows[done:])

    def descriptor(self) -> int:
        """An open descriptor, inside `reading()`. Valid until another file is read."""
        files = _scope.files
        assert files is not None
        if self.path in files and files[self.path][0] is self:
            return files[self.path][1]
        if self.path in files or len(files) >= _MAX_OPEN_FILES:
            _close(*files.pop(self.path if self.path in files else next(iter(files))))
        try:
            files[self.path] = self, os.open(self.path, os.O_RDONLY)
        except OSError as error:
            raise TensorQLError(f"cannot read '{self.path}': {error.strerror}") from error
        return files[self.path][1]


class _RowMeter:
    """Python reads rows until that has cost about as much as loading LLVM, or until that is loaded."""

    allowance = 50_000

    def pays_to_compile(self, n_rows: int) -> bool:
        if n_rows < _MANY_ROWS:
            return False
        self.allowance -= n_rows
        return self.allowance < 0 or "tensorql.core.machine.program" in sys.modules


class _Scope(threading.local):
    files: dict[str, tuple[LocalFile, int]] | None = None


_scope = _Scope()


@contextmanager
def reading() -> Iterator[None]:
    """Keep this thread's files open between reads; on leaving, check that none of them changed."""
    if _scope.files is not None:
        yield
        return
    files = _scope.files = {}
    try:
        yield
        while files:
            _close(*files.popitem()[1])
    finally:
        _scope.files = None
        for _, descriptor in files.values():
            os.close(descriptor)


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def _close(file: LocalFile, descriptor: int) -> None:
    try:
        status = os.fstat(descriptor)
    finally:
        os.close(descriptor)
    if status.st_size != file.size or file.version not in (None, _version(status)):
        raise TensorQLError(f"'{file.path}' changed while it was being read")
