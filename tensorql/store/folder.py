"""The few file operations that a store is built from. Keys are paths inside the store, with slashes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import ClassVar

from tensorql.core.blob import Blob
from tensorql.core.errors import os_errors
from tensorql.core.units import MIB

MAX_METADATA = 4 * MIB


class NewFile(ABC):
    """A file that appears, whole and durable, on `finish`."""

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
class Folder(ABC):
    path: str
    remote: ClassVar[bool]

    def at(self, key: str) -> str:
        return f"{self.path}/{key}" if key else self.path

    def writing(self) -> AbstractContextManager[None]:
        return os_errors(f"write to the store '{self.path}'")

    @abstractmethod
    def read(self, key: str) -> bytes | None:
        """Up to `MAX_METADATA` of a small file; None if there is none."""

    @abstractmethod
    def blob(self, key: str, size: int | None) -> Blob | None:
        """A file that should have `size` bytes. It is None, or has its true size, if that costs nothing."""

    @abstractmethod
    def modified(self, key: str) -> float | None:
        """When a file was last written, in seconds since the epoch; None if there is none."""

    @abstractmethod
    def entries(self, key: str) -> list[str]:
        """The names in a folder; none if there is no such folder."""

    @abstractmethod
    def files(self, key: str) -> dict[str, int]:
        """The key and size of every file under a folder."""

    @abstractmethod
    def create(self, key: str) -> NewFile:
        """Start a large file in a folder that exists."""

    @abstractmethod
    def put(self, key: str, data: bytes, *, exclusive: bool, scratch: str | None = None) -> bool:
        """Write a small file atomically and durably. False if `exclusive` and it exists.

        Whatever a crash leaves of the attempt lies in the folder `scratch`, or else beside the file.
        """

    @abstractmethod
    def put_all(self, files: Mapping[str, bytes]) -> None:
        """Write files that nobody reads yet. They and their folders' entries are durable afterwards."""

    @abstractmethod
    def remove(self, keys: Sequence[str]) -> None:
        """Delete those of these files that exist."""

    def make(self, key: str) -> None:  # noqa: B027
        """Make a folder and its parents, where there are folders."""

    def prune(self, key: str) -> None:  # noqa: B027
        """Remove a folder and those under it, as far as they are empty."""

    def sync(self, key: str) -> None:  # noqa: B027
        """Make a folder's entries durable."""
