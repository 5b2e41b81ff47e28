"""This is the file system of this machine."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cache
from typing import Any

from tensorql.core.blob import Blob
from tensorql.core.errors import os_errors
from tensorql.core.units import MIB
from tensorql.io import atomic
from tensorql.io.filesystem import FileSystem, NewFile
from tensorql.io.local_file import LocalFile
from tensorql.io.permissions import folder_mode_for

_ATTEMPTS = 5
_WRITEBACK_BYTES = 4 * MIB
_SYNC_FILE_RANGE_WRITE = 2


class LocalFileSystem(FileSystem):
    remote = False

    def is_file(self, path: str) -> bool:
        return os.path.isfile(path)

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path)

    def entries(self, path: str, *, missing_ok: bool = False) -> dict[str, bool]:
        with os_errors(f"list '{path}'"):
            try:
                with os.scandir(path) as found:
                    return dict(sorted((entry.name, entry.is_dir()) for entry in found))
            except FileNotFoundError:
                if not missing_ok:
                    raise
                return {}

    def files(self, path: str) -> dict[str, int]:
        found = {}
        for folder in _folders(path):
            with _reading_if_there(path), os.scandir(folder) as entries:
                for entry in entries:
                    with suppress(FileNotFoundError):
                        if entry.is_file(follow_symlinks=False):
                            found[os.path.relpath(entry.path, path)] = entry.stat().st_size
        return found

    def modified(self, path: str) -> float | None:
        with _reading_if_there(path):
            return os.stat(path).st_mtime
        return None

    def read(self, path: str, limit: int) -> bytes | None:
        with _reading_if_there(path), open(path, "rb") as file:
            return file.read(min(limit, os.fstat(file.fileno()).st_size))
        return None

    def blob(self, path: str) -> Blob:
        return LocalFile.at(path)

    def immutable_blob(self, path: str, size: int | None) -> Blob | None:
        with _reading_if_there(path):
            return LocalFile(path, os.stat(path).st_size)
        return None

    def create(self, path: str, action: str) -> NewFile:
        return _NewLocalFile(path, action, self.mode)

    def put(self, path: str, data: bytes, *, exclusive: bool, scratch: str | None = None) -> bool:
        try:
            with closing(atomic.Draft(path, scratch=scratch, mode=self.mode)) as draft:
                atomic.write_all(draft.descriptor, data)
                for _ in range(_ATTEMPTS - 1):
                    with suppress(FileNotFoundError):  # Another process pruned the folder while it was empty.
                        return _publish_in_folder(draft, exclusive)
                return _publish_in_folder(draft, exclusive)
        except FileNotFoundError:
            if exclusive and os.path.exists(path):
                return False  # Another writer won, and then a vacuum took this draft.
            raise

    def put_all(self, files: Mapping[str, bytes]) -> None:
        folders = dict.fromkeys(map(os.path.dirname, files))
        for folder in folders:
            self._make_folders(folder)
        for path, data in files.items():
            atomic.write_new(path, data, self.mode)
        for path in [*files, *folders]:
            atomic.sync(path)

    def remove(self, paths: Sequence[str]) -> None:
        for path in paths:
            with suppress(FileNotFoundError):
                os.unlink(path)

    def make(self, path: str) -> None:
        for folder in self._make_folders(path):
            with suppress(PermissionError):  # A folder may be writable without being readable.
                atomic.sync(os.path.dirname(folder))

    def prune(self, path: str) -> None:
        for folder in reversed(_folders(path)):
            with suppress(OSError):
                os.rmdir(folder)

    def sync(self, path: str) -> None:
        with suppress(FileNotFoundError):
            atomic.sync(path)

    def _make_folders(self, path: str) -> list[str]:
        """Make the missing folders, and return them.

        `os.makedirs` would give the mode to the last one only.
        """
        missing: list[str] = []
        while not os.path.exists(path):
            missing.insert(0, path)
            path = os.path.dirname(path)
        for folder in missing:
            with suppress(FileExistsError):
                os.mkdir(folder, folder_mode_for(self.mode))
        return missing


@contextmanager
def _reading_if_there(path: str) -> Iterator[None]:
    with os_errors(f"read '{path}'"), suppress(FileNotFoundError, NotADirectoryError):
        yield


def _folders(path: str) -> list[str]:
    """List the folders, parents first. A link leads out of the folder, so none is followed."""
    return [] if os.path.islink(path) else [folder for folder, _, _ in os.walk(path)]


def _publish_in_folder(draft: atomic.Draft, exclusive: bool) -> bool:
    with suppress(FileExistsError):
        os.mkdir(os.path.dirname(draft.target))
    return draft.publish(exclusive=exclusive)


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
    """This file is written as a draft, since a task that runs twice must not truncate a finished file."""

    def __init__(self, path: str, action: str, mode: int) -> None:
        self._action = action
        self._unflushed = 0
        with os_errors(action):
            self._draft = atomic.Draft(path, mode=mode)

    def write(self, data: memoryview | bytes) -> None:
        with os_errors(self._action):
            atomic.write_all(self._draft.descriptor, data)
        self._unflushed += len(data)
        if self._unflushed >= _WRITEBACK_BYTES:
            _start_writeback(self._draft.descriptor)
            self._unflushed = 0

    def skip(self, nbytes: int) -> None:
        with os_errors(self._action):
            os.ftruncate(self._draft.descriptor, os.lseek(self._draft.descriptor, nbytes, os.SEEK_CUR))

    def finish(self) -> None:
        with os_errors(self._action):
            self._draft.publish()
        self.close()

    def close(self) -> None:
        if self._draft.descriptor >= 0:
            self._draft.close()
