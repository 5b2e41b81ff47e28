"""A feed gives whole blocks of a snapshot, in the order in which a stored array holds them."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tensorql.core.boxes import BLOCK, batches
from tensorql.core.dtypes import Array, DType
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Snapshot
from tensorql.core.task import check_cancelled
from tensorql.core.tensor import Tensor
from tensorql.io.block_reader import BlockReader, Blocks, batch_elements
from tensorql.store.layout import ArraySpec

_SCRATCH_BYTES = 96 * BLOCK  # What summarising one block with numpy takes.
_BYTES_PER_BLOCK = 700
_TENSOR_SLAB = 8 * BLOCK


class Slab(NamedTuple):
    """A `Slab` is a few whole blocks, which are stored with no gap between them."""

    place: int
    """`place` counts elements from the start of the chunk or the array that they go to."""
    values: Array
    starts: Array
    """`starts` says where each block starts in `values`."""


@dataclass(frozen=True)
class Placement:
    """A `Placement` says where the tensors of one dtype go: their rows, their array, and their rising
    offsets.
    """

    rows: Array
    spec: ArraySpec
    offsets: Array


@dataclass(frozen=True, eq=False)
class Run:
    """A `Run` holds blocks that are read in one way, and stored with no gap between them."""

    place: int
    """`place` counts elements from the start of the chunk."""
    reader: BlockReader
    blocks: Blocks

    @property
    def numel(self) -> int:
        return int(self.blocks.count.sum())

    @property
    def memory(self) -> int:
        dtype = self.reader.dtype
        slab = min(self.numel, max(self.reader.read_elements, batch_elements(dtype))) * dtype.itemsize
        return slab * (5 if self.reader.tensors else 2)


@dataclass(frozen=True, eq=False)
class Feed:
    """A `Feed` holds the blocks of one chunk."""

    dtype: DType
    runs: list[Run]

    @property
    def end(self) -> int:
        """Count the elements from the start of the chunk to the end of its last block."""
        return self.runs[-1].place + self.runs[-1].numel

    @property
    def nbytes(self) -> int:
        return sum(run.numel for run in self.runs) * self.dtype.itemsize

    @property
    def memory(self) -> int:
        n_blocks = sum(len(run.blocks.count) for run in self.runs)
        return max(run.memory for run in self.runs) + _SCRATCH_BYTES + n_blocks * _BYTES_PER_BLOCK

    def read(self) -> Iterator[Slab]:
        """A slab's values are valid until the next is read. Those from a store have been checked."""
        for run in self.runs:
            bounds = batches(run.blocks.count.tolist(), batch_elements(self.dtype))
            records = run.reader.records(run.blocks)
            starts = np.cumsum(run.blocks.count) - run.blocks.count
            read = run.reader.read(run.blocks, bounds, records.digests if records else None)
            for (first, stop), values in zip(pairwise(bounds), read):
                check_cancelled()
                yield Slab(run.place + int(starts[first]), values, starts[first:stop] - starts[first])


def slabs_of(tensor: Tensor, place: int) -> Iterator[Slab]:
    """Yield the blocks of one tensor that goes to `place`."""
    for start in range(0, tensor.numel, _TENSOR_SLAB):
        values = tensor.read_flat(start, min(tensor.numel, start + _TENSOR_SLAB))
        yield Slab(place + start, values, np.arange(0, len(values), BLOCK))


def rows_by_dtype(snapshot: Snapshot) -> dict[DType, Array]:
    """Return the rows that have values."""
    catalog = snapshot.catalog
    rows = np.flatnonzero(catalog.readable & (catalog.numel > 0))
    codes = catalog.dtype_code[rows]
    groups = (rows[codes == code] for code in np.flatnonzero(np.bincount(codes)))
    return {catalog.dtype(group[0]): group for group in groups}


def feeds(snapshot: Snapshot, array: Placement) -> Iterator[Feed]:
    """Yield a feed for each chunk of the array."""
    rows = array.rows
    offsets = array.offsets
    chunk = array.spec.chunk
    ends = offsets + snapshot.catalog.numel[rows]
    route = BlockReader.route(snapshot, rows)
    begins_run = np.append(True, (offsets[1:] != ends[:-1]) | (route[1:] != route[:-1]))
    for low in range(0, int(ends[-1]), chunk):
        first = np.searchsorted(ends, low, "right")
        stop = np.searchsorted(offsets, low + chunk)
        cuts = [first, *(first + 1 + np.flatnonzero(begins_run[first + 1 : stop])), stop]
        runs = []
        for part in (slice(*pair) for pair in pairwise(cuts)):
            starts = np.maximum(low, offsets[part])
            stops = np.minimum(low + chunk, ends[part])
            blocks = Blocks.of_spans(starts - offsets[part], stops - offsets[part])
            runs.append(Run(int(starts[0]) - low, BlockReader.of(snapshot, rows[part]), blocks))
        yield Feed(snapshot.catalog.dtype(rows[0]), runs)
