"""Formats and the store are built from these file operations."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import field
from typing import ClassVar

from tensorql.core.blob import Blob
from tensorql.core.records import dataclass
from tensorql.core.resources import Resources
from tensorql.io.permissions import ANYONE


class NewFile(ABC):
    """A `NewFile` appears, whole and durable, on `finish`."""

    @abstractmethod
    def write(self, data: memoryview | bytes) -> None: ...

    @abstractmethod
    def skip(self, nbytes: int) -> None:
        """Write zeros."""

    @abstractmethod
    def finish(self) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Let go of the file, finished or not."""


@dataclass(frozen=True)
class FileSystem(ABC):
    """A `FileSystem` holds files on this machine, or behind URLs. It pickles.

    Paths are absolute, with no slash at the end.

    A read that fails raises `TensorQLError`. A write may also raise `OSError`, which the caller words.
    """

    resources: Resources = field(default_factory=Resources, compare=False, repr=False)
    mode: int = field(default=ANYONE, kw_only=True)
    """No new file is wider than this, where files have modes."""
    remote: ClassVar[bool]

    @abstractmethod
    def is_file(self, path: str) -> bool: ...

    @abstractmethod
    def is_folder(self, path: str) -> bool: ...

    @abstractmethod
    def entries(self, path: str, *, missing_ok: bool = False) -> dict[str, bool]:
        """Return the names in a folder, sorted, each with whether it is a folder."""

    @abstractmethod
    def files(self, path: str) -> dict[str, int]:
        """Return the size of every file under a folder, by its path inside. An absent folder has none."""

    @abstractmethod
    def modified(self, path: str) -> float | None:
        """Return when a file was last written, in seconds since the epoch, or None if it is absent."""

    @abstractmethod
    def read(self, path: str, limit: int) -> bytes | None:
        """Return up to `limit` bytes of a small file, or None if it is absent."""

    @abstractmethod
    def blob(self, path: str) -> Blob:
        """Return a file as it is now. Reading it after a change is an error."""

    @abstractmethod
    def immutable_blob(self, path: str, size: int | None) -> Blob | None:
        """Return a file that is never rewritten, and should have `size` bytes.

        Where it costs nothing to find out, the blob has the true size, and is None if the file is absent.
        """

    @abstractmethod
    def create(self, path: str, action: str) -> NewFile:
        """Start a large file in a folder that exists. `action` completes "cannot ..." in its errors."""

    @abstractmethod
    def put(self, path: str, data: bytes, *, exclusive: bool, scratch: str | None = None) -> bool:
        """Write a small file atomically. False if `exclusive` and it exists.

        Whatever a crash leaves of the attempt lies in the folder `scratch`, or else beside the file.
        """

    @abstractmethod
    def put_all(self, files: Mapping[str, bytes]) -> None:
        """Write files that nobody reads yet. They and their folders' entries are durable afterwards."""

    @abstractmethod
    def remove(self, paths: Sequence[str]) -> None:
        """Delete those of these files that exist."""

    def pinned(self, path: str) -> str:
        """Return a path that stays with what `path` holds now, where there is such a thing."""
        return path

    def make(self, path: str) -> None:  # noqa: B027
        """Make a folder and its parents, where there are folders."""

    def prune(self, path: str) -> None:  # noqa: B027
        """Remove a folder and those under it, as far as they are empty."""

    def sync(self, path: str) -> None:  # noqa: B027
        """Make a folder's entries durable."""
