"""Block records: a digest, a summary and a checksum of both, as one row of 64-bit words."""

from __future__ import annotations

from itertools import pairwise

import numpy as np
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from tensorql.boxes import BLOCK
from tensorql.dtypes import Array, DType
from tensorql.metrics.summary import FIELDS, summarise

DIGEST_WORDS = 2
RECORD_WORDS = DIGEST_WORDS + len(FIELDS) + 1
RECORDS_PER_CHUNK = 1 << 13


def digests_of(data: memoryview, bounds: list[int]) -> Array:
    """The digest of the bytes between each two neighbouring `bounds`: high half, low half."""
    joined = b"".join([xxh3_128_digest(data[start:stop]) for start, stop in pairwise(bounds)])
    return np.frombuffer(joined, ">u8").astype(np.uint64).reshape(-1, DIGEST_WORDS)


def describe_blocks(values: Array, dtype: DType, starts: Array, compiled: bool) -> Array:
    """A record, still without its checksum, for each block of the contiguous `values`."""
    bounds = np.append(starts, len(values))
    records = np.zeros((len(starts), RECORD_WORDS), np.uint64)
    records[:, :DIGEST_WORDS] = digests_of(values.view(np.uint8).data, (bounds * dtype.itemsize).tolist())
    summaries = records[:, DIGEST_WORDS:-1].view(np.float64)
    for first, stop in batches(bounds, BLOCK):
        part = values[bounds[first] : bounds[stop]]
        summaries[first:stop] = summarise(part, dtype, starts[first:stop] - starts[first], compiled)
    return records


def batches(bounds: Array, size: int) -> list[tuple[int, int]]:
    """Ranges of neighbouring segments that are at most `size` long in all. No segment is longer."""
    reach = np.searchsorted(bounds, bounds[:-1] + size, "right") - 1
    cuts = [0]
    while cuts[-1] < len(reach):
        cuts.append(int(reach[cuts[-1]]))
    return list(pairwise(cuts))


def checksums(records: Array, blocks: Array, snapshot_id: str) -> Array:
    """Seeded with the snapshot and the block, so that a sound record in the wrong place is refused."""
    seeds = blocks.astype(np.uint64) ^ np.uint64(int(snapshot_id[:16], 16))
    contents = np.ascontiguousarray(records[:, :-1]).view(f"V{(records.shape[1] - 1) * 8}").reshape(-1)
    return np.fromiter(map(xxh3_64_intdigest, contents.tolist(), seeds.tolist()), np.uint64, len(records))
