"""A scratch store is deleted when its work is done, and so never waits for the disk."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from tempfile import TemporaryDirectory

from tensorql.core.errors import os_errors
from tensorql.io import atomic
from tensorql.io.filesystem import NewFile
from tensorql.io.local import LocalFileSystem
from tensorql.store.folder import Folder
from tensorql.store.store import Store


@contextmanager
def scratch_store() -> Iterator[Store]:
    with TemporaryDirectory(prefix="tensorql-") as path, closing(Store(path)) as store:
        store._folder = Folder(store.location, _UnsyncedFileSystem(store.resources))
        yield store


class _UnsyncedFileSystem(LocalFileSystem):
    def create(self, path: str, action: str) -> NewFile:
        return _UnsyncedFile(path, action)

    def put(self, path: str, data: bytes, *, exclusive: bool, scratch: str | None = None) -> bool:
        self.put_all({path: data})
        return True

    def put_all(self, files: Mapping[str, bytes]) -> None:
        for path, data in files.items():
            self.make(os.path.dirname(path))
            with open(path, "wb") as file:
                file.write(data)

    def make(self, path: str) -> None:
        os.makedirs(path, exist_ok=True)

    def sync(self, path: str) -> None:
        pass


class _UnsyncedFile(NewFile):
    def __init__(self, path: str, action: str) -> None:
        self._action = action
        with os_errors(action):
            self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)

    def write(self, data: memoryview | bytes) -> None:
        with os_errors(self._action):
            atomic.write_all(self._descriptor, data)

    def skip(self, nbytes: int) -> None:
        with os_errors(self._action):
            os.ftruncate(self._descriptor, os.lseek(self._descriptor, nbytes, os.SEEK_CUR))

    def finish(self) -> None:
        self.close()

    def close(self) -> None:
        descriptor = self._descriptor
        self._descriptor = -1
        if descriptor >= 0:
            os.close(descriptor)
