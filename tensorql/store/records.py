"""A block record is a digest, a summary and a checksum of both, as one row of 64-bit words."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from xxhash import xxh3_64_intdigest

from tensorql.aggregations.digest import DIGEST_WORDS, block_digests
from tensorql.aggregations.summary import FIELDS, summarise
from tensorql.core.dtypes import Array, DType

RECORD_WORDS = DIGEST_WORDS + len(FIELDS) + 1
RECORDS_PER_CHUNK = 1 << 15


def describe_blocks(values: Array, dtype: DType, starts: Array, compiled: bool) -> Array:
    """Return a record, still without its checksum, for each block of contiguous `values`."""
    records = np.zeros((len(starts), RECORD_WORDS), np.uint64)
    records[:, :DIGEST_WORDS] = block_digests(values, starts)
    records[:, DIGEST_WORDS:-1] = summarise(values, dtype, starts, compiled).view(np.uint64)
    return records


def block_pages(first_blocks: Array, counts: Array) -> Iterator[tuple[Array, Array]]:
    """Yield the blocks of some tensors, a page at a time: the tensor that each belongs to, and its number."""
    ends = np.cumsum(counts)
    for start in range(0, int(ends[-1]), RECORDS_PER_CHUNK):
        places = np.arange(start, min(start + RECORDS_PER_CHUNK, ends[-1]))
        tensor = np.searchsorted(ends, places, "right")
        yield tensor, first_blocks[tensor] + places - (ends - counts)[tensor]


def checksums(records: Array, blocks: Array, snapshot_id: str) -> Array:
    """Return checksums seeded with the snapshot and the block, so that a sound record in a wrong place is
    refused.
    """
    seeds = blocks.astype(np.uint64) ^ np.uint64(int(snapshot_id[:16], 16))
    contents = np.ascontiguousarray(records[:, :-1]).view(f"V{(records.shape[1] - 1) * 8}").reshape(-1)
    return np.fromiter(map(xxh3_64_intdigest, contents.tolist(), seeds.tolist()), np.uint64, len(records))
