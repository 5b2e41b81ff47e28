"""This reads the blocks of one side of a task, with neighbouring reads joined."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

import numpy as np

from tensorql.core.blob import Blob
from tensorql.core.boxes import BLOCK, SLAB, batches, ragged
from tensorql.core.catalog import NULL
from tensorql.core.dtypes import Array, DType
from tensorql.core.records import dataclass
from tensorql.core.snapshot import BlockRecords, IndexedBlob, Snapshot
from tensorql.core.tensor import Tensor
from tensorql.core.units import MIB

_SLAB_BYTES = 16 * MIB

BATCH_BYTES = 2 * MIB
"""With single blocks, Python's share of a kernel's time matters. Much more than this leaves the cache."""


def batch_elements(dtype: DType) -> int:
    return max(BLOCK, BATCH_BYTES // dtype.itemsize)


def slab_elements(dtype: DType) -> int:
    return min(SLAB, _SLAB_BYTES // dtype.itemsize)


@dataclass(frozen=True, eq=False)
class Blocks:
    """`Blocks` holds each block's span, its position in that span's tensor, and its length."""

    span: Array
    position: Array
    count: Array

    @staticmethod
    def of_spans(starts: Array, stops: Array) -> Blocks:
        span, within = ragged(-((starts - stops) // BLOCK))
        position = starts[span] + within * BLOCK
        return Blocks(span, position, np.minimum(BLOCK, stops[span] - position))

    def take(self, which: Array) -> Blocks:
        return Blocks(self.span[which], self.position[which], self.count[which])


@dataclass(frozen=True, eq=False)
class BlockReader:
    """A `BlockReader` knows where each span's tensor lies: all as plain bytes in `blobs`, or all behind
    `tensors`.
    """

    dtype: DType
    blobs: Sequence[Blob]
    blob: Array
    offset: Array
    first_block: Array
    tensors: Sequence[Tensor] = ()

    @staticmethod
    def of(snapshot: Snapshot, rows: Array) -> BlockReader:
        """Return a reader for rows of one dtype that are alike in `route`."""
        extents = snapshot.extents.take(rows)
        dtype = snapshot.catalog.dtype(rows[0])
        if extents.blob[0] == NULL:
            return BlockReader.behind([snapshot.tensor(row) for row in rows.tolist()])
        used, blob = np.unique(extents.blob, return_inverse=True)
        blobs = [extents.blobs[number] for number in used.tolist()]
        return BlockReader(dtype, blobs, blob, extents.offset, extents.first_block)

    @staticmethod
    def behind(tensors: Sequence[Tensor]) -> BlockReader:
        nowhere = np.full(len(tensors), NULL)
        return BlockReader(tensors[0].dtype, (), nowhere, nowhere, nowhere, tensors)

    @staticmethod
    def route(snapshot: Snapshot, rows: Array) -> Array:
        """Return keys that are equal for rows that can share a reader: handles, plain files, or one blob of a
        store.
        """
        indexed = [isinstance(blob, IndexedBlob) for blob in snapshot.extents.blobs]
        return np.append(np.where(indexed, 2 + np.arange(len(indexed)), 1), 0).astype(np.int64)[
            snapshot.extents.blob[rows]
        ]

    @property
    def stored(self) -> IndexedBlob | None:
        return self.blobs[0] if self.blobs and isinstance(self.blobs[0], IndexedBlob) else None

    @property
    def read_elements(self) -> int:
        """Local reads stay small, so that the kernel finds the bytes in the CPU's cache."""
        return BLOCK if self.blobs and not self.blobs[0].slow_to_seek else slab_elements(self.dtype)

    def records(self, blocks: Blocks) -> BlockRecords | None:
        numbers = self.first_block[blocks.span] + blocks.position // BLOCK
        return self.stored.records(numbers) if self.stored else None

    def read(self, blocks: Blocks, bounds: list[int], digests: Array | None) -> Iterator[Array]:
        """Yield the values of each batch of blocks, end to end, valid until the next.

        Stored blocks are checked.
        """
        ends = [0, *np.cumsum(blocks.count).tolist()]
        sizes = [ends[stop] - ends[first] for first, stop in pairwise(bounds)]
        slabs = batches(sizes, self.read_elements)
        buffer = np.empty(min(ends[-1], max([self.read_elements, *sizes])), self.dtype.storage)
        raw = buffer.view(np.uint8).data
        size = self.dtype.itemsize
        if self.tensors:
            owner = blocks.span
            place = blocks.position
        else:
            owner = self.blob[blocks.span]
            place = self.offset[blocks.span] + blocks.position * size
        apart = np.ones(len(owner), bool)
        apart[1:] = (np.diff(owner) != 0) | (
            np.diff(place) != blocks.count[:-1] * (1 if self.tensors else size)
        )
        owners = owner.tolist()
        places = place.tolist()
        breaks = apart.tolist()
        stored = self.stored
        wanted = [] if digests is None else digests.tolist()
        if self.tensors and not any(breaks[1:]) and self.tensors[owners[0]].wants_long_reads:
            slabs = [0, len(sizes)]
        for first_batch, stop_batch in pairwise(slabs):
            first = bounds[first_batch]
            stop = bounds[stop_batch]
            base = ends[first]
            slab = buffer
            inner_breaks = [block for block in range(first + 1, stop) if breaks[block]]
            joined = list(pairwise([first, *inner_breaks, stop]))
            if self.tensors and len(joined) == 1:
                edges = [places[first] + ends[bound] - base for bound in bounds[first_batch : stop_batch + 1]]
                yield from self.tensors[owners[first]].read_pieces(edges)
                continue
            if self.tensors:
                parts = [
                    self.tensors[owners[n]].read_flat(places[n], places[n] + ends[m] - ends[n])
                    for n, m in joined
                ]
                slab = np.concatenate(parts, out=buffer[: ends[stop] - base])
            elif len(joined) == 1:
                self.blobs[owners[first]].read_into(places[first], raw[: (ends[stop] - base) * size])
            else:
                for blob, group in groupby(joined, lambda run: owners[run[0]]):
                    runs = list(group)
                    views = [raw[(ends[n] - base) * size : (ends[m] - base) * size] for n, m in runs]
                    self.blobs[blob].read_many([places[n] for n, _ in runs], views)
            if stored:
                for n in range(first, stop):
                    stored.check(raw[(ends[n] - base) * size : (ends[n + 1] - base) * size], wanted[n])
            for batch in range(first_batch, stop_batch):
                yield slab[ends[bounds[batch]] - base : ends[bounds[batch + 1]] - base]
