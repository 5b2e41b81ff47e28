"""This lets the zarr library decode chunks that TensorQL fetches.

It stands apart, as importing zarr is slow.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any, NoReturn

import zarr
from zarr.abc.store import Store
from zarr.storage import StorePath

from tensorql.core.blob import Blob
from tensorql.io.limits import MAX_CHUNK_BYTES
from tensorql.io.region import Region


class _ChunkStore(Store):  # type: ignore[misc]
    """This store serves `get` alone.

    It extends no working store, whose other ways to read would find nothing.
    """

    supports_writes = supports_deletes = supports_listing = False

    def __init__(self, fetch: Callable[[str], Blob | None]) -> None:
        super().__init__(read_only=True)
        self.fetch = fetch

    def __eq__(self, other: object) -> bool:
        return self is other

    def _unsupported(self, *arguments: Any) -> NoReturn:
        raise NotImplementedError

    set = delete = exists = list = list_prefix = list_dir = get_partial_values = _unsupported

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        data = await asyncio.to_thread(self._read, key, byte_range)
        return None if data is None else prototype.buffer.from_bytes(data)

    def _read(self, key: str, byte_range: Any) -> bytes | None:
        if (blob := self.fetch(key)) is None:
            return None
        start = getattr(byte_range, "start", 0)
        stop = min(blob.size, getattr(byte_range, "end", blob.size))
        start = getattr(byte_range, "offset", start)
        start = max(0, blob.size - byte_range.suffix) if hasattr(byte_range, "suffix") else start
        return Region.whole(blob).part(start, stop - start).read(f"its chunk '{key}'", 2 * MAX_CHUNK_BYTES)


def open_array(fetch: Callable[[str], Blob | None], metadata: dict[str, Any]) -> Any:
    return zarr.Array.from_dict(StorePath(_ChunkStore(fetch)), metadata)
