"""A stored snapshot's values are checked as they are read, so that damage cannot become a wrong number."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import field

import numpy as np
from xxhash import xxh3_128_intdigest

from tensorql.aggregations.digest import DIGEST_WORDS
from tensorql.core.boxes import BLOCK, Shape
from tensorql.core.dtypes import Array, DType
from tensorql.core.records import dataclass
from tensorql.core.snapshot import BlockRecords, IndexedBlob
from tensorql.core.tensor import FlatTensor
from tensorql.store.arrays import GoneError, StoredArray
from tensorql.store.forwarding import Forwarding
from tensorql.store.layout import count_blocks
from tensorql.store.records import checksums

_CHEAP_GAP = 16  # Records that are read and thrown away to save a call.
_KEPT_OPENINGS = 16


@dataclass(frozen=True)
class StoredValues(IndexedBlob):
    """`StoredValues` are all the values of one dtype."""

    values: StoredArray
    blocks: StoredArray
    summary_words: tuple[int, ...]
    """`summary_words` says where in a record each of this version's summary fields lies."""
    size: int
    forwarding: Forwarding = field(compare=False)

    @property
    def slow_to_seek(self) -> bool:
        return self.values.slow_to_seek

    @property
    def identity(self) -> Hashable:
        return self.values.home.id, self.values.key

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.read_many((offset,), (buffer,))

    def read_many(self, offsets: Sequence[int], buffers: Sequence[memoryview]) -> None:
        try:
            self.values.read_many(offsets, buffers)
        except GoneError as gone:
            self.forwarding.follow(gone).read_many(offsets, buffers)

    def read_rows(self, offsets: Array, rows: Array) -> None:
        try:
            self.values.read_rows(offsets, rows)
        except GoneError:
            super().read_rows(offsets, rows)

    def records(self, blocks: Array) -> BlockRecords:
        try:
            rows = self._read_records(blocks)
        except GoneError as gone:
            return self.forwarding.follow(gone).blob.records(blocks)
        home = self.blocks.home
        if (rows[:, -1] != checksums(rows, blocks, home.id)).any():
            raise home.damaged(f"a record in '{home.folder.at(home.key(self.blocks.key))}' was altered")
        return BlockRecords(rows[:, :DIGEST_WORDS], rows.take(self.summary_words, axis=1).view(np.float64))

    def unsealed_records(self, blocks: Array) -> Array:
        """Return the records as another snapshot takes them, still without their checksums."""
        found = self.records(blocks)
        return np.hstack([found.digests, found.summaries.view(np.uint64), np.zeros((len(blocks), 1), "u8")])

    def check(self, data: memoryview, digest: Sequence[int]) -> None:
        if xxh3_128_intdigest(data) != int(digest[0]) << 64 | int(digest[1]):
            home = self.values.home
            raise home.damaged(f"values in '{home.folder.at(home.key(self.values.key))}' were altered")

    def _read_records(self, blocks: Array) -> Array:
        spec = self.blocks.spec
        if not len(blocks):
            return np.empty((0, spec.width or 0), np.uint64)
        wanted = np.sort(blocks)
        ends = np.flatnonzero(np.diff(wanted) > _CHEAP_GAP)
        starts = wanted[np.append(0, ends + 1)]
        stops = wanted[np.append(ends, -1)] + 1
        places = np.append(0, np.cumsum(stops - starts))
        rows = np.empty((places[-1], spec.width or 0), np.uint64)
        data = rows.reshape(-1).view(np.uint8).data
        bounds = (places * spec.row_bytes).tolist()
        buffers = [data[bounds[run] : bounds[run + 1]] for run in range(len(starts))]
        self.blocks.read_many((starts * spec.row_bytes).tolist(), buffers)
        run_of = np.searchsorted(starts, blocks, "right") - 1
        return np.asarray(rows[blocks - starts[run_of] + places[run_of]])


def _verified_flags(blocks: StoredArray) -> Array:
    """Return a flag for each block of one opening of a snapshot, to be set once the block is checked."""
    return np.zeros(blocks.spec.length, bool)


@dataclass(frozen=True)
class StoredTensor(FlatTensor):
    dtype: DType
    shape: Shape
    blob: StoredValues
    offset: int
    """`offset` is in bytes."""
    first_block: int

    def read_flat(self, start: int, stop: int) -> Array:
        if start == stop:
            return np.empty(0, self.dtype.storage)
        verified = self._verified()
        first = start // BLOCK
        last = (stop - 1) // BLOCK
        low = start if verified[first] else first * BLOCK
        high = stop if verified[last] else min(self.numel, (last + 1) * BLOCK)
        values = self._read(low, high)
        whole = np.arange(count_blocks(low), last + 1 if high == self.numel else high // BLOCK)
        for block, digest in self._digests(whole):
            self._check(block, values[block * BLOCK - low : (block + 1) * BLOCK - low], digest)
        wanted = values[start - low : stop - low]
        return wanted if 2 * len(wanted) > len(values) else wanted.copy()

    def read_runs(self, starts: Array, length: int) -> Array:
        if len(starts) == 1 or length >= BLOCK:
            return super().read_runs(starts, length)
        touched = np.union1d(starts // BLOCK, (starts + length - 1) // BLOCK)
        for block, digest in self._digests(touched[~self._verified()[touched]]):
            self._check(block, self._read(block * BLOCK, min(self.numel, (block + 1) * BLOCK)), digest)
        rows = np.empty((len(starts), length), self.dtype.storage)
        self.blob.read_rows(self.offset + starts * self.dtype.itemsize, rows.view(np.uint8))
        return rows

    def _read(self, start: int, stop: int) -> Array:
        values = np.empty(stop - start, self.dtype.storage)
        self.blob.read_into(self.offset + start * self.dtype.itemsize, values.view(np.uint8).data)
        return values

    def _digests(self, blocks: Array) -> list[tuple[int, list[int]]]:
        if not len(blocks):
            return []
        return list(zip(blocks.tolist(), self.blob.records(self.first_block + blocks).digests.tolist()))

    def _check(self, block: int, values: Array, digest: list[int]) -> None:
        self.blob.check(values.view(np.uint8).data, digest)
        self._verified()[block] = True

    def _verified(self) -> Array:
        blocks = self.blob.blocks
        flags = blocks.home.folder.resources.memoized(_verified_flags, _KEPT_OPENINGS)(blocks)
        return flags[self.first_block :]
