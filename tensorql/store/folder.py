"""A store's files are known by key, which is a path inside the store, with slashes."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import replace

from tensorql.core.blob import Blob
from tensorql.core.errors import os_errors
from tensorql.core.records import dataclass
from tensorql.core.resources import Resources
from tensorql.core.units import MIB
from tensorql.io.filesystem import FileSystem, NewFile
from tensorql.io.permissions import Access, mode_within
from tensorql.store.layout import SNAPSHOTS

MAX_METADATA = 4 * MIB


@dataclass(frozen=True)
class Folder:
    """A `Folder` turns keys into paths for its `FileSystem`, and names the store when a write fails."""

    path: str
    filesystem: FileSystem

    @property
    def remote(self) -> bool:
        return self.filesystem.remote

    @property
    def resources(self) -> Resources:
        return self.filesystem.resources

    def at(self, key: str) -> str:
        return f"{self.path}/{key}" if key else self.path

    def writing(self) -> AbstractContextManager[None]:
        return os_errors(self._write_action)

    def read(self, key: str) -> bytes | None:
        return self.filesystem.read(self.at(key), MAX_METADATA)

    def blob(self, key: str, size: int | None) -> Blob | None:
        return self.filesystem.immutable_blob(self.at(key), size)

    def modified(self, key: str) -> float | None:
        return self.filesystem.modified(self.at(key))

    def entries(self, key: str) -> list[str]:
        return list(self.filesystem.entries(self.at(key), missing_ok=True))

    def files(self, key: str) -> dict[str, int]:
        """Return the key and size of every file under a folder."""
        found = self.filesystem.files(self.at(key))
        return {posixpath.join(key, inside): size for inside, size in found.items()}

    def no_wider_than(self, inputs: Sequence[str]) -> Folder:
        """Return the same store, where new snapshots get no permission that one of these paths lacks."""
        if self.remote:
            return self
        with self.writing():
            return self.with_mode(mode_within(inputs, self.at(SNAPSHOTS)))

    def with_mode(self, mode: int) -> Folder:
        return Folder(self.path, replace(self.filesystem, mode=mode))

    def access(self, key: str) -> Access:
        with os_errors(f"read '{self.at(key)}'"):
            return Access.of(self.at(key))

    def link(self, source: str, key: str) -> bool:
        """Give a file of a local store a second name. False if that fails, for whatever reason."""
        try:
            os.link(self.at(source), self.at(key))
        except OSError:
            return False
        return True

    def link_or_copy(self, source: str, key: str) -> None:
        if self.link(source, key):
            return
        with self.writing(), open(self.at(source), "rb") as original, closing(self.create(key)) as copy:
            while data := original.read(MIB):
                copy.write(data)
            copy.finish()

    def identity(self, key: str) -> Hashable:
        """Return a value that is equal for the names of one local file.

        Without hard links, inodes may mean nothing.
        """
        inode = self.inode(key)
        return inode if self.is_linked(key) else key

    def inode(self, key: str) -> Hashable:
        with os_errors(f"read '{self.at(key)}'"):
            found = os.stat(self.at(key))
        return found.st_dev, found.st_ino

    def is_linked(self, key: str) -> bool:
        """Tell whether removing the file would free nothing, because it has another name."""
        with suppress(OSError):
            return not self.remote and os.stat(self.at(key)).st_nlink > 1
        return False

    def create(self, key: str) -> NewFile:
        return self.filesystem.create(self.at(key), self._write_action)

    def put(self, key: str, data: bytes, *, exclusive: bool, scratch: str | None = None) -> bool:
        """Write a small file atomically and durably. False if `exclusive` and it exists."""
        scratch_path = None if scratch is None else self.at(scratch)
        with self.writing():
            if not self.filesystem.put(self.at(key), data, exclusive=exclusive, scratch=scratch_path):
                return False
        parent = posixpath.dirname(key)
        self.sync(parent)
        if parent:  # That folder may be new too.
            self.sync(posixpath.dirname(parent))
        return True

    def put_all(self, files: Mapping[str, bytes]) -> None:
        with self.writing():
            self.filesystem.put_all({self.at(key): data for key, data in files.items()})

    def remove(self, keys: Sequence[str]) -> None:
        with self.writing():
            self.filesystem.remove([self.at(key) for key in keys])

    def make(self, key: str) -> None:
        with self.writing():
            self.filesystem.make(self.at(key))

    def prune(self, key: str) -> None:
        self.filesystem.prune(self.at(key))

    def sync(self, key: str) -> None:
        with self.writing():
            self.filesystem.sync(self.at(key))

    @property
    def _write_action(self) -> str:
        return f"write to the store '{self.path}'"
