"""A format is handed a location, which is a path together with its file system."""

from __future__ import annotations

import os
import posixpath
from dataclasses import field
from urllib.parse import unquote

from tensorql.core.blob import Blob
from tensorql.core.errors import TensorQLError, os_errors
from tensorql.core.records import dataclass
from tensorql.core.resources import Resources
from tensorql.core.secrets import without_secrets
from tensorql.io.filesystem import FileSystem
from tensorql.io.local import LocalFileSystem
from tensorql.io.urls import is_url, scheme_of, split_query


@dataclass(frozen=True)
class Location:
    """A `Location` is a file or a folder, on this machine or behind a URL."""

    path: str
    """`path` is an absolute path or a URL, with no slash at the end."""
    filesystem: FileSystem = field(default_factory=LocalFileSystem, repr=False)

    def __str__(self) -> str:
        return self.path

    def __repr__(self) -> str:
        return f"Location({without_secrets(self.path)!r})"

    @property
    def remote(self) -> bool:
        return self.filesystem.remote

    @property
    def name(self) -> str:
        path = split_query(self.path)[0]
        name = posixpath.basename(path)
        if self.remote and path.count("/") <= 2:
            name = name.rpartition("@")[2]  # A host's, without the user. It may become a tensor's name.
        return unquote(name) if self._is_web else name

    @property
    def stem(self) -> str:
        return posixpath.splitext(self.name)[0]

    @property
    def parent(self) -> Location:
        """Return the folder.

        A web address's query stays, since a token may cover it; an object's version does not.
        """
        path, query = split_query(self.path)
        if self.remote and path.count("/") <= 2:
            return self  # A host or a bucket is the top.
        return type(self)(posixpath.dirname(path) + (query if self._is_web else ""), self.filesystem)

    def child(self, relative: str) -> Location:
        """Return a path inside this folder.

        Names are checked, not resolved: model caches are made of symlinks.
        """
        if self._is_web:
            self._check_inside(unquote(relative))  # `%2e%2e` is decoded on the way, and acts as `..` does.
        self._check_inside(relative)
        path, query = split_query(self.path)
        return type(self)(posixpath.join(path, posixpath.normpath(relative)) + query, self.filesystem)

    def pinned(self) -> Location:
        """Return this place as it is now, where its file system keeps versions of whole folders."""
        return type(self)(self.filesystem.pinned(self.path), self.filesystem)

    def is_file(self) -> bool:
        return self.filesystem.is_file(self.path)

    def is_folder(self) -> bool:
        return self.filesystem.is_folder(self.path)

    def entries(self) -> dict[str, bool]:
        """Return the names in this folder, sorted, each with whether it is a folder."""
        return self.filesystem.entries(self.path)

    def blob(self) -> Blob:
        return self.filesystem.blob(self.path)

    @property
    def _is_web(self) -> bool:
        return self.remote and scheme_of(self.path).startswith("http")

    def _check_inside(self, relative: str) -> None:
        parts = relative.replace("\\", "/").split("/")
        if not parts[0] or ".." in parts or "\0" in relative or is_url(relative):
            raise TensorQLError(f"the path '{relative}' leaves the folder '{self}'")


def locate(path: str, resources: Resources | None = None) -> Location:
    """Return the location that a user's path or URL means. Without `resources`, it has its own."""
    if not path or "\0" in path:
        raise TensorQLError(f"'{path}' is not a path")
    path = path.removeprefix("file://")
    resources = resources or Resources()
    if is_url(path):
        scheme, _, rest = path.partition("://")
        host = rest.partition("/")[0].rpartition("]")[2]
        if not rest.strip("/") or "::" in host:  # fsspec would chain file systems there.
            raise TensorQLError(f"'{path}' is not the URL of a file or a folder")
        url, query = split_query(f"{scheme.lower()}://{rest}")
        from tensorql.io.remote import RemoteFileSystem

        return Location(url.rstrip("/") + query, RemoteFileSystem(resources))
    with os_errors(f"find '{path}' from the working folder"):
        return Location(_absolute(os.path.expanduser(path)), LocalFileSystem(resources))


def _absolute(path: str) -> str:
    """Make a path absolute. `..` leaves the folder that a link points to; other links keep their names."""
    parts = path.split("/")
    if ".." not in parts:
        return os.path.abspath(path)
    end = len(parts) - parts[::-1].index("..")
    return os.path.normpath(os.path.join(os.path.realpath("/".join(parts[:end])), *parts[end:]))
