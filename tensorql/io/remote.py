"""Files behind URLs, read by range."""

from __future__ import annotations

import posixpath
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from tensorql.core.blob import Blob
from tensorql.core.errors import TensorQLError
from tensorql.core.units import KIB, MIB
from tensorql.io.filesystems import concurrently, request, request_if_there, scheme_of
from tensorql.io.location import Location

_CHEAP_GAP = 128 * KIB  # Fetching this much for nothing costs about as much as another request.
_LONGEST_REQUEST = 4 * MIB

# What the file systems call the things that change when a file does.
_VERSION_KEYS = (
    *("ETag", "etag", "generation", "blob_id"),
    *("LastModified", "Last-Modified", "last_modified", "mtime", "modify", "created"),
)


def info_of(url: str) -> dict[str, Any] | None:
    return request_if_there(url, "read", lambda client: client.info(url))


def listing_of(url: str) -> dict[str, bool] | None:
    """The names in a folder, sorted, each with whether it is a folder."""

    def listed(client: Any) -> dict[str, bool]:
        own = client._strip_protocol(url).strip("/")  # S3 lists a folder's marker object among its files.
        found = (entry for entry in client.ls(url, detail=True) if entry["name"].strip("/") != own)
        return dict(sorted((posixpath.basename(e["name"].rstrip("/")), _is_folder(e)) for e in found))

    return request_if_there(url, "list", listed)


class RemotePath(Location):
    @property
    def parent(self) -> Location:
        return super().parent if self.path.count("/") > 2 else self

    def child(self, relative: str) -> Location:
        # A URL's `%2e%2e` is decoded on the way, and could leave the folder as `..` does.
        if scheme_of(self.path).startswith("http"):
            super().child(unquote(relative))
        return super().child(relative)

    def is_file(self) -> bool:
        return (info := info_of(self.path)) is not None and not _is_folder(info)

    def is_folder(self) -> bool:
        return (info := info_of(self.path)) is not None and _is_folder(info)

    def entries(self) -> dict[str, bool]:
        if (listing := listing_of(self.path)) is None:
            raise TensorQLError(f"cannot list '{self}': no such folder")
        return listing

    def blob(self) -> Blob:
        url = _at_commit(self.path) if scheme_of(self.path) == "hf" else self.path
        if (info := info_of(url)) is None:
            raise TensorQLError(f"cannot read '{self}': no such file")
        if info.get("size") is None:
            raise TensorQLError(f"cannot read '{self}' by range: the server does not give its size")
        return RemoteFile(url, info["size"], _version(info) if url == self.path else None)


@dataclass
class _Request:
    start: int
    stop: int
    targets: list[tuple[int, memoryview]] = field(default_factory=list)


@dataclass(frozen=True)
class RemoteFile(Blob):
    """A file as it was when first seen. Reading it after a change is an error."""

    url: str
    size: int
    version: tuple[str, ...] | None = None
    """None for a file that never changes; empty if the server reports only its size."""

    @property
    def slow_to_seek(self) -> bool:
        return True

    @property
    def identity(self) -> Hashable | None:
        return None if self.version == () else (self.url, self.size, self.version)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.read_many((offset,), (buffer,))

    def read_many(self, offsets: Sequence[int], buffers: Sequence[memoryview]) -> None:
        concurrently(self._fetch, _coalesced(offsets, buffers))
        self._check_unchanged()

    def _fetch(self, wanted: _Request) -> None:
        def get(client: Any) -> Any:
            if scheme_of(self.url) not in ("http", "https", "hf"):
                return client.cat_file(self.url, start=wanted.start, end=wanted.stop)
            # Their `cat_file` reads ahead, or takes the whole file from a server that ignores ranges.
            size = {} if scheme_of(self.url) == "hf" else {"size": self.size}
            with client.open(self.url, "rb", cache_type="none", **size) as file:
                file.seek(wanted.start)
                return file.read(wanted.stop - wanted.start)

        data = memoryview(request(self.url, "read", get))
        if len(data) != wanted.stop - wanted.start:
            raise TensorQLError(f"'{self.url}' is truncated, or changed while it was being read")
        for offset, buffer in wanted.targets:
            buffer[:] = data[offset - wanted.start : offset - wanted.start + len(buffer)]

    def _check_unchanged(self) -> None:
        if self.version is not None:
            info = info_of(self.url)
            if info is None or (info["size"], _version(info)) != (self.size, self.version):
                raise TensorQLError(f"'{self.url}' changed while it was being read")


def _coalesced(offsets: Sequence[int], buffers: Sequence[memoryview]) -> list[_Request]:
    parts = (
        (offset + at, buffer[at : at + _LONGEST_REQUEST])
        for offset, buffer in zip(offsets, buffers)
        for at in range(0, len(buffer), _LONGEST_REQUEST)
    )
    requests: list[_Request] = []
    for start, buffer in sorted(parts, key=lambda part: part[0]):
        stop = start + len(buffer)
        last = requests[-1] if requests else None
        if last is None or start - last.stop > _CHEAP_GAP or stop - last.start > _LONGEST_REQUEST:
            requests.append(last := _Request(start, stop))
        last.stop = max(last.stop, stop)
        last.targets.append((start, buffer))
    return requests


def _at_commit(url: str) -> str:
    """A Hugging Face file's URL at the commit that its branch is on, which cannot change under a query."""

    def pinned(client: Any) -> str:
        from huggingface_hub import HfApi

        place = client.resolve_path(url)
        if not hasattr(place, "repo_id"):
            return url  # A bucket has no commits.
        api = HfApi(endpoint=client.endpoint, token=client.token)
        commit = api.repo_info(place.repo_id, repo_type=place.repo_type, revision=place.revision).sha
        kind = "" if place.repo_type == "model" else f"{place.repo_type}s/"
        return f"hf://{kind}{place.repo_id}@{commit}/{place.path_in_repo}"

    return request(url, "read", pinned)


def _is_folder(info: dict[str, Any]) -> bool:
    return bool(info["type"] == "directory")


def _version(info: dict[str, Any]) -> tuple[str, ...]:
    return tuple(str(info[key]) for key in _VERSION_KEYS if info.get(key))
