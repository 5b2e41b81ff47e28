"""A store's files on object storage, where every write is atomic and durable."""

from __future__ import annotations

import io
import posixpath
import time
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from tensorql.core.blob import Blob
from tensorql.io.filesystems import concurrently, request, request_if_there
from tensorql.io.remote import RemoteFile, info_of, listing_of
from tensorql.store.folder import MAX_METADATA, Folder, NewFile

_TIME_KEYS = ("LastModified", "last_modified", "mtime", "created")


class RemoteFolder(Folder):
    remote = True

    def read(self, key: str) -> bytes | None:
        url = self.at(key)
        data = request_if_there(url, "read", lambda client: client.cat_file(url, start=0, end=MAX_METADATA))
        return None if data is None else bytes(data)

    def blob(self, key: str, size: int | None) -> Blob | None:
        if size is not None:
            return RemoteFile(self.at(key), size)
        info = info_of(self.at(key))
        return RemoteFile(self.at(key), info["size"]) if info else None

    def modified(self, key: str) -> float | None:
        if (info := info_of(self.at(key))) is None:
            return None
        when = next((info[name] for name in _TIME_KEYS if name in info), None)
        when = when.timestamp() if isinstance(when, datetime) else when
        return when if isinstance(when, int | float) else time.time()  # Of unknown age, so never too old.

    def entries(self, key: str) -> list[str]:
        return list(listing_of(self.at(key)) or ())

    def files(self, key: str) -> dict[str, int]:
        def found(client: Any) -> dict[str, int]:
            root, listing = client._strip_protocol(self.path), client.find(self.at(key), detail=True)
            return {posixpath.relpath(path, root): info["size"] for path, info in listing.items()}

        return request_if_there(self.at(key), "list", found) or {}

    def create(self, key: str) -> NewFile:
        return _Upload(self, key)

    def put(self, key: str, data: bytes, *, exclusive: bool, scratch: str | None = None) -> bool:
        url = self.at(key)

        def upload(client: Any) -> bool:
            if (
                not client.async_impl
            ):  # Only object stores do without folders; there this would make a bucket.
                client.makedirs(posixpath.dirname(url), exist_ok=True)
            try:
                client.pipe_file(url, data, mode="create" if exclusive else "overwrite")
            except OSError:
                if exclusive and client.exists(url):  # Each client has its own error for a lost race.
                    return False
                raise
            return True

        return request(url, "write", upload)

    def put_all(self, files: Mapping[str, bytes]) -> None:
        concurrently(lambda key: self.put(key, files[key], exclusive=False), list(files))

    def remove(self, keys: Sequence[str]) -> None:
        concurrently(self._remove, keys)

    def _remove(self, key: str) -> None:
        request_if_there(self.at(key), "delete", lambda client: client.rm_file(self.at(key)))


class _Upload(NewFile):
    def __init__(self, folder: RemoteFolder, key: str) -> None:
        self._folder, self._key, self._buffer = folder, key, io.BytesIO()

    def write(self, data: memoryview | bytes) -> None:
        self._buffer.write(data)

    def skip(self, nbytes: int) -> None:
        self._buffer.write(bytes(nbytes))

    def finish(self) -> None:
        self._folder.put(self._key, self._buffer.getvalue(), exclusive=False)
        self.close()

    def close(self) -> None:
        self._buffer.close()
