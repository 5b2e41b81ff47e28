"""A path together with its file system: what a format is handed."""

from __future__ import annotations

import os
import posixpath
from dataclasses import dataclass, field
from urllib.parse import unquote

from tensorql.core.blob import Blob
from tensorql.core.errors import TensorQLError, os_errors
from tensorql.core.resources import Resources
from tensorql.io.filesystem import FileSystem
from tensorql.io.local import LocalFileSystem
from tensorql.io.remote import RemoteFileSystem
from tensorql.io.urls import is_url, scheme_of, without_secrets


@dataclass(frozen=True)
class Location:
    """A file or a folder, on this machine or behind a URL."""

    path: str
    """An absolute path or a URL, with no slash at the end."""
    filesystem: FileSystem = field(default_factory=LocalFileSystem, repr=False)

    def __str__(self) -> str:
        return self.path

    @property
    def remote(self) -> bool:
        return self.filesystem.remote

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def stem(self) -> str:
        return posixpath.splitext(self.name)[0]

    @property
    def parent(self) -> Location:
        if self.remote and self.path.count("/") <= 2:
            return self  # A host or a bucket is the top.
        return type(self)(posixpath.dirname(self.path), self.filesystem)

    def child(self, relative: str) -> Location:
        """A path inside this folder. Names are checked, not resolved: model caches are made of symlinks."""
        if self.remote and scheme_of(self.path).startswith("http"):
            self._check_inside(unquote(relative))  # `%2e%2e` is decoded on the way, and acts as `..` does.
        self._check_inside(relative)
        return type(self)(posixpath.join(self.path, posixpath.normpath(relative)), self.filesystem)

    def is_file(self) -> bool:
        return self.filesystem.is_file(self.path)

    def is_folder(self) -> bool:
        return self.filesystem.is_folder(self.path)

    def entries(self) -> dict[str, bool]:
        """The names in this folder, sorted, each with whether it is a folder."""
        return self.filesystem.entries(self.path)

    def blob(self) -> Blob:
        return self.filesystem.blob(self.path)

    def _check_inside(self, relative: str) -> None:
        parts = relative.replace("\\", "/").split("/")
        if not parts[0] or ".." in parts or "\0" in relative or is_url(relative):
            raise TensorQLError(f"the path '{relative}' leaves the folder '{self}'")


def locate(path: str, resources: Resources | None = None) -> Location:
    """The location that a user's path or URL means. Without `resources`, it has its own."""
    if not path or "\0" in path:
        raise TensorQLError(f"'{path}' is not a path")
    path, resources = path.removeprefix("file://"), resources or Resources()
    if is_url(path):
        scheme, _, rest = path.partition("://")
        host = rest.partition("/")[0].rpartition("]")[2]
        if not rest.strip("/") or "::" in host:  # fsspec would chain file systems there.
            raise TensorQLError(f"'{without_secrets(path)}' is not the URL of a file or a folder")
        return Location(f"{scheme.lower()}://{rest.rstrip('/')}", RemoteFileSystem(resources))
    with os_errors(f"find '{path}' from the working folder"):
        return Location(os.path.abspath(os.path.expanduser(path)), LocalFileSystem(resources))
