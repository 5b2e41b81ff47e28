"""Whole blocks of a snapshot, in the order in which a stored array holds them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tensorql.core.boxes import BLOCK, batches
from tensorql.core.dtypes import Array, DType
from tensorql.core.snapshot import Snapshot
from tensorql.core.task import check_cancelled
from tensorql.io.block_reader import BlockReader, Blocks, batch_elements

_SCRATCH_BYTES = 96 * BLOCK  # What summarising one block with numpy takes.
_BYTES_PER_BLOCK = 700


@dataclass(frozen=True, eq=False)
class Run:
    """Blocks that are read in one way, and stored with no gap between them."""

    place: int
    """Elements from the start of the chunk."""
    origin: BlockReader
    blocks: Blocks

    @property
    def numel(self) -> int:
        return int(self.blocks.count.sum())

    @property
    def memory(self) -> int:
        dtype = self.origin.dtype
        slab = min(self.numel, max(self.origin.read_elements, batch_elements(dtype))) * dtype.itemsize
        return slab * (5 if self.origin.tensors else 2)


@dataclass(frozen=True, eq=False)
class Feed:
    """The blocks of one chunk."""

    dtype: DType
    runs: list[Run]

    @property
    def nbytes(self) -> int:
        return sum(run.numel for run in self.runs) * self.dtype.itemsize

    @property
    def memory(self) -> int:
        n_blocks = sum(len(run.blocks.count) for run in self.runs)
        return max(run.memory for run in self.runs) + _SCRATCH_BYTES + n_blocks * _BYTES_PER_BLOCK

    def read(self) -> Iterator[tuple[int, Array, Array]]:
        """A few blocks at a time: their place, their values, and where each starts in those values.

        The values are valid until the next are read. Those from a store have been checked.
        """
        for run in self.runs:
            bounds = batches(run.blocks.count.tolist(), batch_elements(self.dtype))
            records = run.origin.records(run.blocks)
            starts = np.cumsum(run.blocks.count) - run.blocks.count
            read = run.origin.read(run.blocks, bounds, records.digests if records else None)
            for (first, stop), values in zip(pairwise(bounds), read):
                check_cancelled()
                yield run.place + int(starts[first]), values, starts[first:stop] - starts[first]


def rows_by_dtype(snapshot: Snapshot) -> dict[DType, Array]:
    """The rows that have values."""
    catalog = snapshot.catalog
    rows = np.flatnonzero(catalog.readable & (catalog.numel > 0))
    codes = catalog.dtype_code[rows]
    groups = (rows[codes == code] for code in np.flatnonzero(np.bincount(codes)))
    return {catalog.dtype(group[0]): group for group in groups}


def feeds(snapshot: Snapshot, rows: Array, offsets: Array, chunk: int) -> Iterator[Feed]:
    """A feed for each chunk of an array that holds these rows, of one dtype, at these rising offsets."""
    ends, route = offsets + snapshot.catalog.numel[rows], BlockReader.route(snapshot, rows)
    begins_run = np.append(True, (offsets[1:] != ends[:-1]) | (route[1:] != route[:-1]))
    for low in range(0, int(ends[-1]), chunk):
        first, stop = np.searchsorted(ends, low, "right"), np.searchsorted(offsets, low + chunk)
        cuts = [first, *(first + 1 + np.flatnonzero(begins_run[first + 1 : stop])), stop]
        runs = []
        for part in (slice(*pair) for pair in pairwise(cuts)):
            starts, stops = np.maximum(low, offsets[part]), np.minimum(low + chunk, ends[part])
            blocks = Blocks.of_spans(starts - offsets[part], stops - offsets[part])
            runs.append(Run(int(starts[0]) - low, BlockReader.of(snapshot, rows[part]), blocks))
        yield Feed(snapshot.catalog.dtype(rows[0]), runs)
