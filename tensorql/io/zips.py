"""A zip archive's members are regions: stored ones are read in place, and deflated ones as streams."""

from __future__ import annotations

import os
import struct
import threading
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import field, replace
from typing import Any

import numpy as np

from tensorql.core.blob import Blob
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.core.resources import Resources
from tensorql.core.units import KIB, MIB
from tensorql.io.limits import blaming, check_count
from tensorql.io.local_file import reading
from tensorql.io.region import Region

MAGIC = (b"PK\3\4", b"PK\5\6")
LOCAL_HEADER = struct.Struct("<4s5H3I2H")

_MAX_DEFLATE_RATIO = 1032  # No deflate stream expands by more.
_DAMAGED = "a compressed member is damaged, or changed while it was being read"
_INPUT_BYTES = 32 * KIB
_MARKS_PER_MEMBER = 128
_MAX_BOOKMARKS = 384  # Each holds a 40 KiB inflater and the unread end of its input.


def has_member(archive: Region, head: bytes, wanted: Callable[[str], bool]) -> bool:
    """Tell whether this is a zip archive with such a name in it.

    The first name, in `head`, is tried first.
    """
    if not head.startswith(MAGIC):
        return False
    first = head[LOCAL_HEADER.size :][: int.from_bytes(head[26:28], "little")].decode(errors="replace")
    return wanted(first) or any(wanted(entry.filename) for entry in _entries(archive))


def _entries(archive: Region) -> list[zipfile.ZipInfo]:
    try:
        with zipfile.ZipFile(archive.stream()) as opened:
            entries = opened.infolist()
    except zipfile.BadZipFile as error:
        raise TensorQLError("it is a zip archive that is truncated or damaged") from error
    check_count(len(entries))
    if min((entry.header_offset for entry in entries), default=0) > 0:  # zipfile finds the last one only.
        raise TensorQLError("it holds several archives one after another; save each to a file of its own")
    return [entry for entry in entries if not entry.filename.endswith("/")]


def zip_members(archive: Region, path: str, resources: Resources) -> dict[str, Region]:
    """Return the files of an archive, in its order. `path` is for the errors of later reads."""
    entries = _entries(archive)
    if not entries:
        return {}
    # Only the local header says how much padding comes before the data.
    headers = np.empty((len(entries), LOCAL_HEADER.size), np.uint8)
    offsets = [archive.part(entry.header_offset, LOCAL_HEADER.size).offset for entry in entries]
    archive.blob.read_rows(np.array(offsets), headers)
    members = {}
    for entry, (magic, *_, name_length, extra_length) in zip(entries, LOCAL_HEADER.iter_unpack(headers.data)):
        if magic != MAGIC[0]:
            raise TensorQLError(f"the header of its member '{entry.filename}' is damaged")
        if entry.filename in members:
            raise TensorQLError(f"it holds two members named '{entry.filename}'")
        start = entry.header_offset + LOCAL_HEADER.size + name_length + extra_length
        members[entry.filename] = _content(entry, archive.part(start, entry.compress_size), path, resources)
    return members


def _content(entry: zipfile.ZipInfo, stored: Region, path: str, resources: Resources) -> Region:
    if entry.flag_bits & 1:
        raise TensorQLError(f"its member '{entry.filename}' is encrypted")
    if entry.compress_type == zipfile.ZIP_STORED:
        return stored
    if entry.compress_type != zipfile.ZIP_DEFLATED:
        raise TensorQLError(f"its member '{entry.filename}' is compressed by a method other than deflate")
    if entry.file_size > _MAX_DEFLATE_RATIO * stored.size:
        raise TensorQLError(f"its member '{entry.filename}' claims more bytes than it can hold")
    return Region.whole(Inflated(stored, entry.file_size, entry.CRC, path, resources))


@dataclass
class _Cursor:
    inflater: Any
    position: int = 0
    consumed: int = 0
    crc: int = 0

    def copy(self) -> _Cursor:
        return replace(self, inflater=self.inflater.copy())


class _Bookmarks:
    """`_Bookmarks` holds the most recently used places from which a member can be inflated further."""

    def __init__(self) -> None:
        self._cursors: OrderedDict[tuple[bytes, int], _Cursor] = OrderedDict()
        self._lock = threading.Lock()

    def add(self, token: bytes, cursor: _Cursor) -> None:
        with self._lock:
            self._cursors[token, cursor.position] = cursor
            if len(self._cursors) > _MAX_BOOKMARKS:
                self._cursors.popitem(last=False)

    def resume(self, token: bytes, offset: int, spacing: int) -> _Cursor:
        """Return the nearest cursor at or before `offset`.

        Those at multiples of `spacing` stay for other reads.
        """
        with self._lock:
            known = (at for member, at in self._cursors if member == token and at <= offset)
            nearest = max(known, default=None) if offset else None
            if nearest is None:
                return _Cursor(zlib.decompressobj(-zlib.MAX_WBITS))
            if nearest % spacing:
                return self._cursors.pop((token, nearest))  # Where a read ended: it moves on with this one.
            self._cursors.move_to_end((token, nearest))
            return self._cursors[token, nearest].copy()


@dataclass(frozen=True)
class Inflated(Blob):
    """`Inflated` is a deflated member. A read resumes from the nearest bookmark that an earlier one left."""

    source: Region
    size: int
    crc: int
    path: str
    resources: Resources = field(compare=False, repr=False)
    token: bytes = field(default_factory=lambda: os.urandom(12))

    @property
    def _spacing(self) -> int:
        return max(MIB, self.size // _MARKS_PER_MEMBER)

    @property
    def _bookmarks(self) -> _Bookmarks:
        return self.resources.get(_Bookmarks)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.read_many([offset], [buffer])

    def read_many(self, offsets: Any, buffers: Any) -> None:
        cursor = None
        with blaming(self.path), reading():
            for offset, buffer in sorted(zip(offsets, buffers), key=lambda request: request[0]):
                if cursor is None or not 0 <= offset - cursor.position <= self._spacing:
                    cursor = self._bookmarks.resume(self.token, offset, self._spacing)
                while cursor.position < offset:
                    self._inflate(cursor, offset - cursor.position)
                while (done := cursor.position - offset) < len(buffer):
                    piece = self._inflate(cursor, len(buffer) - done)
                    buffer[done : done + len(piece)] = piece
        if cursor is not None and 64 * KIB < cursor.position < self.size:
            self._bookmarks.add(self.token, cursor)

    def _inflate(self, cursor: _Cursor, wanted: int) -> bytes:
        if not (data := cursor.inflater.unconsumed_tail):
            rest = self.source.part(cursor.consumed, self.source.size - cursor.consumed)
            data = rest.head(MIB // 4 if self.source.blob.slow_to_seek else _INPUT_BYTES)
            cursor.consumed += len(data)
        until_mark = self._spacing - cursor.position % self._spacing
        try:
            piece: bytes = cursor.inflater.decompress(data, min(wanted, until_mark, MIB))
        except zlib.error as error:
            raise TensorQLError(_DAMAGED) from error
        if not piece and (not data or cursor.inflater.eof):
            raise TensorQLError(_DAMAGED)
        cursor.position += len(piece)
        cursor.crc = zlib.crc32(piece, cursor.crc)
        if cursor.position == self.size and cursor.crc != self.crc:
            raise TensorQLError(_DAMAGED)
        if len(piece) == until_mark:
            self._bookmarks.add(self.token, cursor.copy())
        return piece
