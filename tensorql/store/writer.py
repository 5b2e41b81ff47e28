"""Writing a snapshot's values and block records: all at once for `ingest`, or one by one for a capture."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing

import numpy as np

from tensorql.aggregations.compiled import worthwhile
from tensorql.core.catalog import Catalog
from tensorql.core.dtypes import Array, DType
from tensorql.core.snapshot import Snapshot
from tensorql.core.task import Task, TaskRunner
from tensorql.core.tensor import Tensor, Undecodable
from tensorql.io.filesystem import NewFile
from tensorql.store.chunks import Appender, buffered_bytes, new_chunk
from tensorql.store.feed import Feed, Placement, Slab, feeds, slabs_of
from tensorql.store.folder import Folder
from tensorql.store.layout import ArraySpec, count_blocks, longest_chunk, start_of, values_key
from tensorql.store.names import NameRecord
from tensorql.store.records import describe_blocks
from tensorql.store.transaction import Transaction


class SnapshotWriter:
    """Fills a transaction, either with one `copy` or with an `append` for each tensor, and commits it."""

    def __init__(self, transaction: Transaction) -> None:
        self._transaction = transaction
        self._offsets: list[int] = []
        self._first_blocks: list[int] = []
        self._copied: dict[DType, ArraySpec] = {}
        self._growing: dict[DType, Appender] = {}
        self._elements = 0

    def copy(
        self, snapshot: Snapshot, arrays: Mapping[DType, Placement], runner: TaskRunner, kernel: str
    ) -> None:
        """Every tensor's place is known beforehand, so each chunk is a task."""
        transaction, catalog = self._transaction, snapshot.catalog
        compiled = worthwhile(kernel, int(catalog.numel[catalog.readable].sum()))
        keys = {dtype: transaction.array(values_key(dtype)) for dtype in arrays}
        tasks = (
            WriteChunk(feed, transaction.folder, keys[dtype], array.spec, number, compiled)
            for dtype, array in arrays.items()
            for number, feed in enumerate(feeds(snapshot, array))
        )
        nbytes = int(catalog.nbytes[catalog.readable].sum())
        with closing(runner.run(tasks, f"ingesting {transaction.name}", nbytes)) as results:
            for records in results:
                transaction.add_records(records)
        offsets, first_blocks = np.zeros((2, len(catalog)), np.int64)
        n_blocks = 0
        for dtype, array in arrays.items():
            counts = count_blocks(catalog.numel[array.rows])
            offsets[array.rows] = array.offsets
            first_blocks[array.rows] = n_blocks + np.cumsum(counts) - counts
            n_blocks += int(counts.sum())
            self._copied[dtype] = array.spec
        self._offsets, self._first_blocks = offsets.tolist(), first_blocks.tolist()

    def append(self, tensor: Tensor, kernel: str) -> None:
        """Write the next row's values now, in this thread."""
        first_block, offset = self._transaction.n_blocks, 0
        if tensor.numel and not isinstance(tensor, Undecodable):
            array = self._growing_array(tensor.dtype)
            offset = start_of(tensor.numel, array.length, array.chunk)
            self._elements += tensor.numel
            slabs, compiled = slabs_of(tensor, offset), worthwhile(kernel, self._elements)
            for records in _write(array, array.length, slabs, tensor.dtype, compiled):
                self._transaction.add_records(records)
        self._offsets.append(offset)
        self._first_blocks.append(first_block)

    def commit(self, catalog: Catalog, source: str | None) -> NameRecord:
        """`catalog` has a row for each tensor that was written, in their order."""
        specs = self._copied | {dtype: array.finish() for dtype, array in self._growing.items()}
        offsets, first_blocks = np.array(self._offsets, np.int64), np.array(self._first_blocks, np.int64)
        return self._transaction.commit(catalog, offsets, first_blocks, specs, source)

    def _growing_array(self, dtype: DType) -> Appender:
        if dtype not in self._growing:
            chunk = longest_chunk(dtype, self._transaction.folder.remote)
            spec = ArraySpec(dtype.storage.name, 0, chunk, codec=self._transaction.codec)
            self._growing[dtype] = self._transaction.appender(values_key(dtype), spec)
        return self._growing[dtype]


class WriteChunk(Task[Array]):
    """Returns the records of the chunk's blocks."""

    def __init__(
        self, feed: Feed, folder: Folder, key: str, spec: ArraySpec, number: int, compiled: bool
    ) -> None:
        self.feed, self.folder, self.key, self.spec, self.number = feed, folder, key, spec, number
        self.compiled = compiled
        self.nbytes, self.memory = feed.nbytes, feed.memory + buffered_bytes(spec, folder.remote)

    def run(self) -> Array:
        dtype = self.feed.dtype
        with closing(new_chunk(self.folder, self.key, self.spec, self.number)) as file:
            records = list(_write(file, 0, self.feed.read(), dtype, self.compiled))
            file.skip((self.spec.chunk - self.feed.end) * dtype.itemsize)
            file.finish()
        return np.concatenate(records)


def _write(
    output: NewFile | Appender, filled: int, slabs: Iterable[Slab], dtype: DType, compiled: bool
) -> Iterator[Array]:
    """Put each slab in its place in `output`, which holds `filled` elements, and yield its records."""
    for slab in slabs:
        records = describe_blocks(slab.values, dtype, slab.starts, compiled)
        if slab.place > filled:
            output.skip((slab.place - filled) * dtype.itemsize)
        output.write(slab.values.view(np.uint8).data)
        filled = slab.place + len(slab.values)
        yield records
