"""Whole blocks of a snapshot, in the order in which a stored array holds them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tensorql.boxes import BLOCK, SLAB
from tensorql.catalog import NULL
from tensorql.dtypes import Array, DType
from tensorql.engine.runner import check_cancelled
from tensorql.sources.blob import Blob
from tensorql.sources.snapshot import IndexedBlob, Snapshot
from tensorql.sources.tensor import Tensor
from tensorql.store.layout import CHUNK_BYTES, count_blocks
from tensorql.store.records import batches
from tensorql.units import MIB

_CACHED_BYTES = MIB  # A slab this small is still in the CPU's cache when it is hashed and written.
_SCRATCH_BYTES = 96 * BLOCK  # What summarising one block with numpy takes.
_BYTES_PER_BLOCK = 600


@dataclass(frozen=True, eq=False)
class Feed:
    """The blocks of one chunk. Each array has a row for each block."""

    dtype: DType
    place: Array
    """Elements from the start of the chunk."""
    count: Array
    sources: list[Blob | Tensor]
    source: Array
    start: Array
    """Bytes from the start of the source."""
    block: Array
    """The block's number in its source, if that is stored."""

    @property
    def nbytes(self) -> int:
        return int(self.count.sum()) * self.dtype.itemsize

    @property
    def memory(self) -> int:
        slab = min(self._slab_elements() * self.dtype.itemsize, self.nbytes)
        computed = any(isinstance(source, Tensor) for source in self.sources)
        copies = 4 if computed else 2
        return copies * slab + _SCRATCH_BYTES + len(self.count) * _BYTES_PER_BLOCK

    def slabs(self) -> Iterator[tuple[int, Array, Array]]:
        """Runs of blocks with no gap: the run's place, its values, and where each block starts in them.

        The values are overwritten by the next run. Those from a store have been checked.
        """
        size = self._slab_elements()
        buffer = np.empty(min(size, int(self.count.sum())), self.dtype.storage)
        bounds = np.append(0, np.cumsum(self.count))
        gaps = np.flatnonzero(np.diff(self.place) != self.count[:-1]) + 1
        apart = np.diff(self.start) != self.count[:-1] * self.dtype.itemsize
        begins_read = np.append(True, apart | (np.diff(self.source) != 0))
        digests = self._stored_digests()
        for base, end in pairwise([0, *gaps.tolist(), len(self.count)]):
            for first, stop in np.add(batches(bounds[base : end + 1], size), base).tolist():
                check_cancelled()
                edges = bounds[first : stop + 1] - bounds[first]
                values = buffer[: edges[-1]]
                begins_read[first] = True
                reads = np.flatnonzero(begins_read[first:stop])
                self._read(first + reads, np.append(edges[reads], edges[-1]), values)
                if digests is not None:
                    self._check(first, edges, values, digests)
                yield int(self.place[first]), values, edges[:-1]

    def _slab_elements(self) -> int:
        if any(isinstance(source, Tensor) for source in self.sources):
            return min(SLAB, CHUNK_BYTES // self.dtype.itemsize)
        slow = any(isinstance(source, Blob) and source.slow_to_seek for source in self.sources)
        return max(BLOCK, (CHUNK_BYTES if slow else _CACHED_BYTES) // self.dtype.itemsize)

    def _read(self, blocks: Array, edges: Array, values: Array) -> None:
        itemsize, data = self.dtype.itemsize, values.view(np.uint8).data
        ranges: dict[int, tuple[list[int], list[memoryview]]] = defaultdict(lambda: ([], []))
        reads = zip(self.source[blocks].tolist(), self.start[blocks].tolist(), pairwise(edges.tolist()))
        for number, start, (low, high) in reads:
            if isinstance(source := self.sources[number], Tensor):
                values[low:high] = source.read_flat(start // itemsize, start // itemsize + high - low)
            else:
                ranges[number][0].append(start)
                ranges[number][1].append(data[low * itemsize : high * itemsize])
        for number, (offsets, buffers) in ranges.items():
            if isinstance(source := self.sources[number], Blob):
                source.read_many(offsets, buffers)

    def _stored_digests(self) -> list[list[int]] | None:
        stored = {at: source for at, source in enumerate(self.sources) if isinstance(source, IndexedBlob)}
        digests = np.zeros((len(self.count), 2), np.uint64)
        for number, source in stored.items():
            digests[self.source == number] = source.records(self.block[self.source == number]).digests
        return digests.tolist() if stored else None

    def _check(self, first: int, edges: Array, values: Array, digests: list[list[int]]) -> None:
        data = values.view(np.uint8).data
        for block, (low, high) in enumerate(pairwise((edges * self.dtype.itemsize).tolist()), first):
            if isinstance(source := self.sources[self.source[block]], IndexedBlob):
                source.check(data[low:high], digests[block])


def rows_by_dtype(snapshot: Snapshot) -> dict[DType, Array]:
    """The rows that have values."""
    catalog = snapshot.catalog
    rows = np.flatnonzero(catalog.readable & (catalog.numel > 0))
    groups = (rows[catalog.dtype_code[rows] == code] for code in np.unique(catalog.dtype_code[rows]))
    return {catalog.dtype(group[0]): group for group in groups}


def feeds(snapshot: Snapshot, rows: Array, offsets: Array, chunk: int) -> Iterator[Feed]:
    """A feed for each chunk of an array that holds these rows, of one dtype, at these rising offsets."""
    dtype, numel, extents = snapshot.catalog.dtype(rows[0]), snapshot.catalog.numel[rows], snapshot.extents
    first_block = np.append(0, np.cumsum(count_blocks(numel)))
    chunk_starts = np.arange(0, offsets[-1] + numel[-1], chunk)
    holders = np.searchsorted(offsets + numel, chunk_starts, "right")
    cuts = first_block[holders] + np.maximum(0, chunk_starts - offsets[holders]) // BLOCK
    for chunk_start, (low, high) in zip(chunk_starts, pairwise([*cuts.tolist(), first_block[-1]])):
        blocks = np.arange(low, high)
        member = np.searchsorted(first_block, blocks, "right") - 1
        row, nth = rows[member], blocks - first_block[member]
        in_blob = extents.blob[row] != NULL
        # A blob is known by its position, and a tensor by the complement of its row.
        known, source = np.unique(np.where(in_blob, extents.blob[row], ~row), return_inverse=True)
        yield Feed(
            dtype,
            place=offsets[member] + nth * BLOCK - chunk_start,
            count=np.minimum(BLOCK, numel[member] - nth * BLOCK),
            sources=[extents.blobs[key] if key >= 0 else snapshot.tensor(~key) for key in known.tolist()],
            source=source,
            start=np.where(in_blob, extents.offset[row], 0) + nth * BLOCK * dtype.itemsize,
            block=extents.first_block[row] + nth,
        )
