"""A store's files on a file system."""

from __future__ import annotations

import ctypes
import errno
import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cache
from typing import Any

from tensorql.core.blob import Blob, LocalFile
from tensorql.core.errors import os_errors
from tensorql.core.units import MIB
from tensorql.io import atomic
from tensorql.store.folder import MAX_METADATA, Folder, NewFile

_ABSENT = (FileNotFoundError, NotADirectoryError)
_NO_HARD_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS)
_ATTEMPTS = 5
_WRITEBACK_BYTES = 4 * MIB
_SYNC_FILE_RANGE_WRITE = 2


class LocalFolder(Folder):
    remote = False

    def read(self, key: str) -> bytes | None:
        with self._reading(key), suppress(*_ABSENT), open(self.at(key), "rb") as file:
            return file.read(min(MAX_METADATA, os.fstat(file.fileno()).st_size))
        return None

    def blob(self, key: str, size: int | None) -> Blob | None:
        with self._reading(key), suppress(*_ABSENT):
            return LocalFile(self.at(key), os.stat(self.at(key)).st_size)
        return None

    def modified(self, key: str) -> float | None:
        with self._reading(key), suppress(*_ABSENT):
            return os.stat(self.at(key)).st_mtime
        return None

    def entries(self, key: str) -> list[str]:
        with self._reading(key), suppress(FileNotFoundError):
            return os.listdir(self.at(key))
        return []

    def files(self, key: str) -> dict[str, int]:
        found = {}
        for folder in self._folders(key):
            with self._reading(key), suppress(*_ABSENT), os.scandir(folder) as entries:
                for entry in entries:
                    with suppress(FileNotFoundError):
                        if entry.is_file(follow_symlinks=False):
                            found[os.path.relpath(entry.path, self.path)] = entry.stat().st_size
        return found

    def create(self, key: str) -> NewFile:
        return _NewLocalFile(self, key)

    def put(self, key: str, data: bytes, *, exclusive: bool, scratch: str | None = None) -> bool:
        path, parent = self.at(key), os.path.dirname(key)
        draft = atomic.draft_path(path if scratch is None else self.at(f"{scratch}/{os.path.basename(key)}"))
        with self.writing():
            try:
                _write(draft, data)
                atomic.sync(draft)
                if not self._publish(draft, key, data, exclusive):
                    return False
            except FileNotFoundError:
                if exclusive and os.path.exists(path):
                    return False  # Another writer won, and then a vacuum took this draft.
                raise
            finally:
                with suppress(FileNotFoundError):
                    os.unlink(draft)
        self.sync(parent)
        if parent:
            self.sync(os.path.dirname(parent))
        return True

    def put_all(self, files: Mapping[str, bytes]) -> None:
        folders = dict.fromkeys(os.path.dirname(key) for key in files)
        with self.writing():
            for folder in folders:
                os.makedirs(self.at(folder), exist_ok=True)
            for key, data in files.items():
                _write(self.at(key), data)
            for key in [*files, *folders]:
                atomic.sync(self.at(key))

    def remove(self, keys: Sequence[str]) -> None:
        with self.writing():
            for key in keys:
                with suppress(FileNotFoundError):
                    os.unlink(self.at(key))

    def make(self, key: str) -> None:
        missing, path = [], self.at(key)
        while not os.path.exists(path):
            missing.append(path := os.path.dirname(path))
        with self.writing():
            os.makedirs(self.at(key), exist_ok=True)
            for parent in missing:
                with suppress(PermissionError):  # A folder may be writable without being readable.
                    atomic.sync(parent)

    def prune(self, key: str) -> None:
        for folder in reversed(self._folders(key)):
            with suppress(OSError):
                os.rmdir(folder)

    def sync(self, key: str) -> None:
        with self.writing(), suppress(FileNotFoundError):
            atomic.sync(self.at(key))

    def _reading(self, key: str) -> AbstractContextManager[None]:
        return os_errors(f"read '{self.at(key)}'")

    def _folders(self, key: str) -> list[str]:
        """Parents first. A link leads out of the store, so none is followed."""
        return [] if os.path.islink(self.at(key)) else [folder for folder, _, _ in os.walk(self.at(key))]

    def _publish(self, draft: str, key: str, data: bytes, exclusive: bool) -> bool:
        for _ in range(_ATTEMPTS - 1):
            with suppress(FileNotFoundError):  # A drop or a vacuum pruned the folder while it was empty.
                return _move(draft, self.at(key), data, exclusive)
        return _move(draft, self.at(key), data, exclusive)


def _move(draft: str, path: str, data: bytes, exclusive: bool) -> bool:
    with suppress(FileExistsError):
        os.mkdir(os.path.dirname(path))
    if not exclusive:
        os.replace(draft, path)
        return True
    with suppress(FileExistsError):
        try:
            os.link(draft, path)
        except OSError as error:
            if error.errno not in _NO_HARD_LINKS:
                raise
            _write(path, data)
            atomic.sync(path)
        return True
    return False


def _write(path: str, data: bytes) -> None:
    descriptor = _create(path)
    try:
        _write_all(descriptor, memoryview(data))
    finally:
        os.close(descriptor)


def _create(path: str) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)


def _write_all(descriptor: int, data: memoryview) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


@cache
def _sync_file_range() -> Any:
    function = getattr(ctypes.CDLL(None), "sync_file_range", None)
    if function is not None:
        function.argtypes = ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint
    return function


def _start_writeback(descriptor: int) -> None:
    """On Linux, set the disk to work now, so that the final sync has little left to wait for."""
    if start := _sync_file_range():
        start(descriptor, 0, 0, _SYNC_FILE_RANGE_WRITE)


class _NewLocalFile(NewFile):
    """Written under another name, since a task that runs twice must not truncate a finished chunk."""

    def __init__(self, folder: LocalFolder, key: str) -> None:
        self._folder, self._path = folder, folder.at(key)
        self._draft, self._unflushed = atomic.draft_path(self._path), 0
        with folder.writing():
            self._descriptor: int | None = _create(self._draft)

    def write(self, data: memoryview | bytes) -> None:
        assert self._descriptor is not None
        with self._folder.writing():
            _write_all(self._descriptor, memoryview(data))
        self._unflushed += len(data)
        if self._unflushed >= _WRITEBACK_BYTES:
            _start_writeback(self._descriptor)
            self._unflushed = 0

    def skip(self, nbytes: int) -> None:
        assert self._descriptor is not None
        with self._folder.writing():
            os.ftruncate(self._descriptor, os.lseek(self._descriptor, nbytes, os.SEEK_CUR))

    def finish(self) -> None:
        assert self._descriptor is not None
        with self._folder.writing():
            os.fsync(self._descriptor)
            os.replace(self._draft, self._path)
        self.close()

    def close(self) -> None:
        if self._descriptor is not None:
            descriptor, self._descriptor = self._descriptor, None
            with suppress(OSError):
                os.close(descriptor)
            with suppress(OSError):
                os.unlink(self._draft)
