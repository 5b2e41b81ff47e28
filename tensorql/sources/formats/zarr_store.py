"""Lets the zarr library decode chunks that TensorQL fetches. Apart, since importing zarr is slow."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

import zarr
from zarr.storage import MemoryStore, StorePath

from tensorql.sources.blob import Blob
from tensorql.sources.parsing import MAX_CHUNK_BYTES
from tensorql.sources.region import Region


class _ChunkStore(MemoryStore):  # type: ignore[misc]
    fetch: Callable[[str], Blob | None]

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        data = await asyncio.to_thread(self._read, key, byte_range)
        return None if data is None else prototype.buffer.from_bytes(data)

    def _read(self, key: str, byte_range: Any) -> bytes | None:
        if (blob := self.fetch(key)) is None:
            return None
        start, stop = getattr(byte_range, "start", 0), min(blob.size, getattr(byte_range, "end", blob.size))
        start = getattr(byte_range, "offset", start)
        start = max(0, blob.size - byte_range.suffix) if hasattr(byte_range, "suffix") else start
        return Region.whole(blob).part(start, stop - start).read(f"its chunk '{key}'", 2 * MAX_CHUNK_BYTES)


def open_array(fetch: Callable[[str], Blob | None], metadata: dict[str, Any]) -> Any:
    store = _ChunkStore(read_only=True)
    store.fetch = fetch
    return zarr.Array.from_dict(StorePath(store), metadata)
