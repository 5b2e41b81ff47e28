"""A local file is read by range, and is checked for changes while it is read."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from tensorql.core.blob import Blob
from tensorql.core.dtypes import Array
from tensorql.core.errors import TensorQLError, os_errors
from tensorql.core.records import dataclass
from tensorql.jit.policy import CompilerError, is_worthwhile

_MAX_OPEN_FILES = 8
_CLOCK_TICK = 0.01
_ELEMENTS_PER_READ = 1024  # Python takes as long to start a read as numpy takes for this many elements.


@dataclass(frozen=True)
class LocalFile(Blob):
    """A `LocalFile` is a file as it was when first seen. Reading it after a change is an error."""

    path: str
    size: int
    version: tuple[int, ...] | None = None
    """`version` holds the modification time, change time and inode. With None, only the size is checked."""

    @staticmethod
    def at(path: str) -> LocalFile:
        with os_errors(f"read '{path}'"):
            status = os.stat(path)
        return LocalFile(path, status.st_size, _version(status))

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
            if is_worthwhile(len(offsets) * _ELEMENTS_PER_READ):
                with suppress(CompilerError):
                    from tensorql.jit.program import read_rows  # It loads LLVM.

                    done = read_rows(self.descriptor(), offsets, rows)
            if done < len(offsets):
                super().read_rows(offsets[done:], rows[done:])

    def descriptor(self) -> int:
        """Return an open descriptor, inside `reading()`. It is valid until another file is read."""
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


class _Scope(threading.local):
    files: dict[str, tuple[LocalFile, int]] | None = None


_scope = _Scope()


@contextmanager
def reading() -> Iterator[None]:
    """Keep this thread's files open between reads; on leaving, check that none of them changed."""
    if _scope.files is not None:
        yield
        return
    files: dict[Any, Any] = {}
    _scope.files = files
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
