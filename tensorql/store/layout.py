"""This says where things lie in a store, and how zarr describes them.

docs/internals/store-format.md is the specification.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorql.core.boxes import BLOCK
from tensorql.core.dtypes import Array, DType
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.core.units import MIB

FORMAT = 1
CODECS = ("zstd",)
CHUNK_BYTES = 32 * MIB
ZSTD_LEVEL = 1

METADATA = "zarr.json"
NAMES = "names"
SNAPSHOTS = "snapshots"
VALUES = "values"
CATALOG = "catalog"
BLOCKS = "blocks"

ID = re.compile(r"[0-9a-f]{32}")
DRAFT_FILE = re.compile(r"\.(zarr\.json|c(\.[0-9]+)+)\.[0-9a-f]{12}\.tensorql-tmp")
SNAPSHOT_FILE = re.compile(
    rf"(({VALUES}|{CATALOG})/(\w+/)?|{BLOCKS}/)?(zarr\.json|c(\.[0-9]+)+|{DRAFT_FILE.pattern})"
)
"""This matches every file that TensorQL may write in a snapshot's group.

Nothing else there is ever deleted.
"""

_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
_FILL_VALUES: dict[str, Any] = {"b": False, "c": [0.0, 0.0], "f": 0.0}


@dataclass(frozen=True)
class ArraySpec:
    """An `ArraySpec` describes a zarr array that is chunked along its first axis only."""

    data_type: str
    length: int
    chunk: int
    """`chunk` counts the rows in a chunk. A compressed chunk is a shard of pieces of `BLOCK` rows."""
    width: int | None = None
    """`width` is the size of a second axis."""
    codec: str | None = None

    @property
    def row_bytes(self) -> int:
        return np.dtype(self.data_type).itemsize * (self.width or 1)

    @property
    def chunk_bytes(self) -> int:
        return self.chunk * self.row_bytes

    @property
    def n_chunks(self) -> int:
        return -(-self.length // self.chunk)

    def chunk_name(self, number: int) -> str:
        return f"c.{number}.0" if self.width else f"c.{number}"

    def metadata(self) -> bytes:
        tail = [self.width] if self.width else []
        codec: dict[str, Any] = _BYTES
        if self.codec:
            zstd = {"name": "zstd", "configuration": {"level": ZSTD_LEVEL, "checksum": False}}
            pieces = {"chunk_shape": [BLOCK], "codecs": [_BYTES, zstd]}
            index = {"index_codecs": [_BYTES], "index_location": "start"}
            codec = {"name": "sharding_indexed", "configuration": pieces | index}
        return _node(
            "array",
            shape=[self.length, *tail],
            data_type=self.data_type,
            chunk_grid={"name": "regular", "configuration": {"chunk_shape": [self.chunk, *tail]}},
            chunk_key_encoding={"name": "default", "configuration": {"separator": "."}},
            fill_value=_FILL_VALUES.get(np.dtype(self.data_type).kind, 0),
            codecs=[codec],
        )


def group_metadata(attributes: Mapping[str, Any] | None = None) -> bytes:
    return _node("group", attributes=attributes or {})


def attributes_of(metadata: bytes) -> dict[str, Any]:
    """Return a group's attributes. It has none if its metadata cannot be understood."""
    try:
        attributes = json.loads(metadata)["attributes"]
    except (ValueError, KeyError, TypeError, RecursionError):
        return {}
    return attributes if isinstance(attributes, dict) else {}


def _node(node_type: str, **members: Any) -> bytes:
    return json.dumps({"zarr_format": 3, "node_type": node_type, **members}, indent=1).encode() + b"\n"


def snapshot_key(snapshot_id: str) -> str:
    return f"{SNAPSHOTS}/{snapshot_id}"


def values_key(dtype: DType) -> str:
    return f"{VALUES}/{dtype.name}"


def checked_codec(codec: object) -> str | None:
    name = "none" if codec is None else str(codec).lower()
    if name not in ("none", *CODECS):
        raise TensorQLError(f"unknown codec '{codec}'", hints=["use 'zstd' or 'none'"])
    return None if name == "none" else name


def count_blocks(numel: Any) -> Any:
    return -(-numel // BLOCK)


def longest_chunk(dtype: DType, remote: bool) -> int:
    """An upload holds its chunk in memory, and the HTTP client copies it, so those chunks are shorter."""
    return max(BLOCK, CHUNK_BYTES // (2 if remote else 1) // dtype.itemsize)


def start_of(numel: int, end: int, chunk: int) -> int:
    """Return where a tensor goes in an array filled up to `end`, so that no block of it spans two chunks."""
    return end if end % chunk + numel <= chunk else int(count_blocks(end)) * BLOCK


def place(
    numel: Array, dtype: DType, codec: str | None, remote: bool, fixed_chunk: int | None = None
) -> tuple[ArraySpec, Array]:
    """Return an array for tensors of these sizes, none empty, and the offset of each in it."""
    ends = np.cumsum(numel)
    total = int(ends[-1])
    chunk = longest_chunk(dtype, remote)
    if fixed_chunk:
        chunk = fixed_chunk
    elif total <= chunk:
        chunk = count_blocks(total) * BLOCK if codec else total
    else:  # The last chunk is stored at full size, so share the values evenly.
        chunk = min(chunk, (count_blocks(total // -(-total // chunk)) + 1) * BLOCK)
    gaps = np.zeros(len(numel), np.int64)
    shift = 0
    row = 0
    while row < len(numel):
        end = int(ends[row] - numel[row]) + shift
        gaps[row] = start_of(int(numel[row]), end, chunk) - end
        shift += int(gaps[row])
        boundary = ((int(ends[row]) + shift) // chunk + 1) * chunk
        row = int(np.searchsorted(ends, boundary - shift, "right"))
    return ArraySpec(dtype.storage.name, total + shift, chunk, codec=codec), ends - numel + np.cumsum(gaps)
