"""Files behind URLs are read by range, and every write is atomic and durable."""

from __future__ import annotations

import io
import posixpath
import time
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import field
from datetime import datetime
from typing import Any

from tensorql.core.blob import Blob
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.core.units import KIB, MIB
from tensorql.io import hub
from tensorql.io.clients import Clients, concurrently
from tensorql.io.filesystem import FileSystem, NewFile
from tensorql.io.urls import scheme_of

__tracebackhide__ = True  # pytest would print these functions' arguments, and URLs are among them.

_CHEAP_GAP = 128 * KIB  # Fetching this much for nothing costs about as much as another request.
_LONGEST_REQUEST = 4 * MIB

# What the file systems call the things that change when a file does.
_VERSION_KEYS = (
    *("ETag", "etag", "generation", "blob_id"),
    *("LastModified", "Last-Modified", "last_modified", "mtime", "modify", "created"),
)
_TIME_KEYS = ("LastModified", "last_modified", "mtime", "created")


class RemoteFileSystem(FileSystem):
    remote = True

    @property
    def clients(self) -> Clients:
        return self.resources.get(Clients)

    def info(self, url: str) -> dict[str, Any] | None:
        return self.clients.request_if_there(url, "read", lambda client: client.info(url))

    def is_file(self, path: str) -> bool:
        return (info := self.info(path)) is not None and not _is_folder(info)

    def is_folder(self, path: str) -> bool:
        return (info := self.info(path)) is not None and _is_folder(info)

    def entries(self, path: str, *, missing_ok: bool = False) -> dict[str, bool]:
        def listed(client: Any) -> dict[str, bool]:
            own = client._strip_protocol(path).strip("/")  # S3 lists a folder's marker among its files.
            found = (entry for entry in client.ls(path, detail=True) if entry["name"].strip("/") != own)
            entries = {posixpath.basename(entry["name"].rstrip("/")): _is_folder(entry) for entry in found}
            return dict(sorted(entries.items()))

        listing = self.clients.request_if_there(path, "list", listed)
        if listing is None and not missing_ok:
            raise TensorQLError(f"cannot list '{path}': no such folder")
        return listing or {}

    def files(self, path: str) -> dict[str, int]:
        return {name: info["size"] for name, info in self._find(path).items()}

    def _find(self, path: str) -> dict[str, dict[str, Any]]:
        def found(client: Any) -> dict[str, dict[str, Any]]:
            root = client._strip_protocol(path)
            listing = client.find(path, detail=True)
            return {posixpath.relpath(file, root): info for file, info in listing.items()}

        return self.clients.request_if_there(path, "list", found) or {}

    def modified(self, path: str) -> float | None:
        if (info := self.info(path)) is None:
            return None
        when = next((info[name] for name in _TIME_KEYS if name in info), None)
        when = when.timestamp() if isinstance(when, datetime) else when
        return when if isinstance(when, int | float) else time.time()  # Of unknown age, so never too old.

    def read(self, path: str, limit: int) -> bytes | None:
        def get(client: Any) -> bytes:
            return bytes(client.cat_file(path, start=0, end=limit))

        return self.clients.request_if_there(path, "read", get)

    def blob(self, path: str) -> Blob:
        url = self.pinned(path)
        if (info := self.info(url)) is None:
            raise TensorQLError(f"cannot read '{path}': no such file")
        if info.get("size") is None:
            raise TensorQLError(f"cannot read '{path}' by range: the server does not give its size")
        return RemoteFile(self, url, info["size"], None if hub.is_at_commit(url) else _version(info))

    def pinned(self, path: str) -> str:
        if scheme_of(path) != "hf" or hub.is_at_commit(path):
            return path
        return self.clients.request(path, "read", lambda client: hub.at_commit(client, path))

    def stamps(self, path: str) -> dict[str, Hashable]:
        """Return the `RemoteFile.stamp` of every file under a folder, by relative path, from one listing."""
        listing = self._find(path)
        unchanging = hub.is_at_commit(path)
        return {
            name: (info["size"], () if unchanging else _version(info)[:1]) for name, info in listing.items()
        }

    def immutable_blob(self, path: str, size: int | None) -> Blob | None:
        if size is not None:
            return RemoteFile(self, path, size)
        info = self.info(path)
        return RemoteFile(self, path, info["size"]) if info else None

    def create(self, path: str, action: str) -> NewFile:
        return _Upload(self, path)

    def put(self, path: str, data: bytes, *, exclusive: bool, scratch: str | None = None) -> bool:
        def upload(client: Any) -> bool:
            # Only object stores do without folders; there this would make a bucket.
            if not client.async_impl:
                client.makedirs(posixpath.dirname(path), exist_ok=True)
            try:
                client.pipe_file(path, data, mode="create" if exclusive else "overwrite")
            except OSError:
                if exclusive and client.exists(path):  # Each client has its own error for a lost race.
                    return False
                raise
            return True

        return self.clients.request(path, "write", upload)

    def put_all(self, files: Mapping[str, bytes]) -> None:
        concurrently(lambda path: self.put(path, files[path], exclusive=False), list(files))

    def remove(self, paths: Sequence[str]) -> None:
        concurrently(self._remove, paths)

    def _remove(self, path: str) -> None:
        self.clients.request_if_there(path, "delete", lambda client: client.rm_file(path))


class _Upload(NewFile):
    def __init__(self, filesystem: RemoteFileSystem, url: str) -> None:
        self._filesystem = filesystem
        self._url = url
        self._buffer = io.BytesIO()

    def write(self, data: memoryview | bytes) -> None:
        self._buffer.write(data)

    def skip(self, nbytes: int) -> None:
        self._buffer.write(bytes(nbytes))

    def finish(self) -> None:
        self._filesystem.put(self._url, self._buffer.getvalue(), exclusive=False)
        self.close()

    def close(self) -> None:
        self._buffer.close()


@dataclass
class _ByteRange:
    start: int
    stop: int
    targets: list[tuple[int, memoryview]] = field(default_factory=list)


@dataclass(frozen=True)
class RemoteFile(Blob):
    """A `RemoteFile` is a file as it was when first seen. Reading it after a change is an error."""

    filesystem: RemoteFileSystem
    url: str = field(repr=False)
    size: int
    version: tuple[str, ...] | None = None
    """`version` is None for a file that never changes, and empty if the server reports only its size."""

    @property
    def slow_to_seek(self) -> bool:
        return True

    @property
    def identity(self) -> Hashable | None:
        return None if self.version == () else (self.url, self.size, self.version)

    @property
    def stamp(self) -> Hashable:
        """Return the part of its version that a listing gives too."""
        return self.size, (self.version or ())[:1]

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.read_many((offset,), (buffer,))

    def read_many(self, offsets: Sequence[int], buffers: Sequence[memoryview]) -> None:
        concurrently(self._fetch, _coalesced(offsets, buffers))
        self._check_unchanged()

    def _fetch(self, wanted: _ByteRange) -> None:
        def get(client: Any) -> Any:
            if scheme_of(self.url) == "ftp":
                return _ftp_range(client, self.url, wanted.start, wanted.stop)
            if scheme_of(self.url) not in ("http", "https", "hf"):
                return client.cat_file(self.url, start=wanted.start, end=wanted.stop)
            # Their `cat_file` reads ahead, or takes the whole file from a server that ignores ranges.
            size = {} if scheme_of(self.url) == "hf" else {"size": self.size}
            with client.open(self.url, "rb", cache_type="none", **size) as file:
                file.seek(wanted.start)
                return file.read(wanted.stop - wanted.start)

        data = memoryview(self.filesystem.clients.request(self.url, "read", get))
        if len(data) != wanted.stop - wanted.start:
            raise TensorQLError(f"'{self.url}' is truncated, or changed while it was being read")
        for offset, buffer in wanted.targets:
            buffer[:] = data[offset - wanted.start : offset - wanted.start + len(buffer)]

    def _check_unchanged(self) -> None:
        if self.version is not None:
            info = self.filesystem.info(self.url)
            if info is None or (info["size"], _version(info)) != (self.size, self.version):
                raise TensorQLError(f"'{self.url}' changed while it was being read")


def _coalesced(offsets: Sequence[int], buffers: Sequence[memoryview]) -> list[_ByteRange]:
    parts = (
        (offset + at, buffer[at : at + _LONGEST_REQUEST])
        for offset, buffer in zip(offsets, buffers)
        for at in range(0, len(buffer), _LONGEST_REQUEST)
    )
    requests: list[_ByteRange] = []
    for start, buffer in sorted(parts, key=lambda part: part[0]):
        stop = start + len(buffer)
        last = requests[-1] if requests else None
        if last is None or start - last.stop > _CHEAP_GAP or stop - last.start > _LONGEST_REQUEST:
            requests.append(last := _ByteRange(start, stop))
        last.stop = max(last.stop, stop)
        last.targets.append((start, buffer))
    return requests


def _ftp_range(client: Any, url: str, start: int, stop: int) -> bytes:
    """Read a range by FTP. fsspec would end with ABOR, and wait for a second reply that not every server
    sends.
    """
    import ftplib

    client.ftp.voidcmd("TYPE I")
    with (
        client.ftp.transfercmd(f"RETR {client._strip_protocol(url)}", start) as data,
        data.makefile("rb") as stream,
    ):
        received = bytes(stream.read(stop - start))
    with suppress(ftplib.error_temp):  # The server says that the transfer was cut short.
        client.ftp.voidresp()
    return received


def _is_folder(info: dict[str, Any]) -> bool:
    return bool(info["type"] == "directory")


def _version(info: dict[str, Any]) -> tuple[str, ...]:
    given = (info[key] for key in _VERSION_KEYS if info.get(key))
    return tuple(str(value.timestamp() if isinstance(value, datetime) else value) for value in given)
