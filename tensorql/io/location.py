"""A file or folder, here or behind a URL, with the few operations that formats need."""

from __future__ import annotations

import os
import posixpath
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass

from tensorql.core.blob import Blob, LocalFile
from tensorql.core.errors import TensorQLError, os_errors

_URL = re.compile(r"[a-zA-Z][\w+.-]+://")
_PASSWORD = re.compile(r"://[^/\s:@]*:[^/\s]*@")
_QUERY = re.compile(r"(https?://[^\s?']*)\?[^\s']*")


@dataclass(frozen=True)
class Location(ABC):
    path: str
    """An absolute path or a URL, with no slash at the end."""

    def __str__(self) -> str:
        return self.path

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def stem(self) -> str:
        return posixpath.splitext(self.name)[0]

    @property
    def parent(self) -> Location:
        return type(self)(posixpath.dirname(self.path))

    def child(self, relative: str) -> Location:
        """A path inside this folder. Names are checked, not resolved: model caches are made of symlinks."""
        parts = relative.replace("\\", "/").split("/")
        if not parts[0] or ".." in parts or "\0" in relative or _URL.match(relative):
            raise TensorQLError(f"the path '{relative}' leaves the folder '{self}'")
        return type(self)(posixpath.join(self.path, posixpath.normpath(relative)))

    @abstractmethod
    def is_file(self) -> bool: ...

    @abstractmethod
    def is_folder(self) -> bool: ...

    @abstractmethod
    def entries(self) -> dict[str, bool]:
        """The names in this folder, sorted, each with whether it is a folder."""

    @abstractmethod
    def blob(self) -> Blob: ...


class LocalPath(Location):
    def is_file(self) -> bool:
        return os.path.isfile(self.path)

    def is_folder(self) -> bool:
        return os.path.isdir(self.path)

    def entries(self) -> dict[str, bool]:
        with os_errors(f"list '{self}'"), os.scandir(self.path) as found:
            return dict(sorted((entry.name, entry.is_dir()) for entry in found))

    def blob(self) -> Blob:
        return LocalFile.at(self.path)


def without_secrets(text: str) -> str:
    """`text` without the passwords and signed queries of any URL in it."""
    return _QUERY.sub(r"\1", _PASSWORD.sub("://", text))


def locate(path: str) -> Location:
    """The location that a user's path or URL means."""
    if not path or "\0" in path:
        raise TensorQLError(f"'{path}' is not a path")
    path = path.removeprefix("file://")
    if _URL.match(path):
        from tensorql.io.remote import RemotePath

        scheme, _, rest = path.partition("://")
        host = rest.partition("/")[0].rpartition("]")[2]
        if not rest.strip("/") or "::" in host:  # fsspec would chain file systems there.
            raise TensorQLError(f"'{without_secrets(path)}' is not the URL of a file or a folder")
        return RemotePath(f"{scheme.lower()}://{rest.rstrip('/')}")
    with os_errors(f"find '{path}' from the working folder"):
        return LocalPath(os.path.abspath(os.path.expanduser(path)))
