"""This writes a snapshot's values and block records: at once for `ingest`, or one by one for a capture."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace

import numpy as np

from tensorql.aggregations.digest import DIGEST_WORDS, RunningDigest, block_digests
from tensorql.core.catalog import Catalog
from tensorql.core.dtypes import Array, DType
from tensorql.core.snapshot import Snapshot
from tensorql.core.task import Task, TaskRunner
from tensorql.core.tensor import Tensor, Undecodable
from tensorql.io.filesystem import NewFile
from tensorql.jit.policy import compiles_job, kernel_setting
from tensorql.store.chunks import Appender, buffered_bytes, new_chunk
from tensorql.store.feed import Feed, Placement, Slab, feeds, slabs_of
from tensorql.store.folder import Folder
from tensorql.store.layout import ArraySpec, count_blocks, longest_chunk, start_of, values_key
from tensorql.store.names import NameRecord
from tensorql.store.records import describe_blocks
from tensorql.store.sharing import LinkedChunks, Sharing
from tensorql.store.transaction import Transaction

_FINGERPRINT_ELEMENTS = 16


class SnapshotWriter:
    """This fills a transaction, with one `copy` or with an `append` for each tensor, and commits it."""

    def __init__(self, transaction: Transaction) -> None:
        self._transaction = transaction
        self._offsets: list[int] = []
        self._first_blocks: list[int] = []
        self._copied: dict[DType, ArraySpec] = {}
        self._growing: dict[DType, Appender] = {}
        self._elements = 0
        self._appended: dict[Hashable, dict[bytes, tuple[int, int]]] = {}
        """`_appended` gives a tensor's offset and first block, by its fingerprint and then by its digest."""

    def copy(
        self,
        snapshot: Snapshot,
        arrays: Mapping[DType, Placement],
        sharing: Sharing,
        runner: TaskRunner,
    ) -> None:
        """Every tensor's place is known beforehand, so each chunk is a task. Linked chunks come first."""
        transaction = self._transaction
        catalog = snapshot.catalog
        offsets, first_blocks = np.zeros((2, len(catalog)), np.int64)
        for dtype, link in sharing.links.items():
            offsets[link.rows] = link.offsets
            first_blocks[link.rows] = _first_blocks(catalog.numel[link.rows], transaction.n_blocks)
            self._describe_linked(dtype, link)
        n_linked = {dtype: spec.n_chunks for dtype, spec in self._copied.items()}
        n_blocks = transaction.n_blocks
        for dtype, array in arrays.items():
            start = n_linked.get(dtype, 0) * array.spec.chunk
            offsets[array.rows] = start + array.offsets
            first_blocks[array.rows] = _first_blocks(catalog.numel[array.rows], n_blocks)
            n_blocks += int(count_blocks(catalog.numel[array.rows]).sum())
            self._copied[dtype] = replace(array.spec, length=start + array.spec.length)
        for row, original in sharing.repeats.items():
            offsets[row] = offsets[original]
            first_blocks[row] = first_blocks[original]
        self._offsets = offsets.tolist()
        self._first_blocks = first_blocks.tolist()

        compiled = compiles_job(runner.kernel, int(catalog.numel[catalog.readable].sum()))
        keys = {dtype: transaction.array(values_key(dtype)) for dtype in arrays}
        tasks = (
            WriteChunk(feed, transaction.folder, keys[dtype], array.spec, number, compiled)
            for dtype, array in arrays.items()
            for number, feed in enumerate(feeds(snapshot, array), n_linked.get(dtype, 0))
        )
        nbytes = sum(int(catalog.nbytes[array.rows].sum()) for array in arrays.values())
        with closing(runner.run(tasks, f"ingesting {transaction.name}", nbytes)) as results:
            for records in results:
                transaction.add_records(records)

    def append(self, tensor: Tensor, kernel: str) -> None:
        """Write the next row's values now, in this thread, unless an earlier row has the same."""
        offset = 0
        first_block = self._transaction.n_blocks
        if tensor.numel and not isinstance(tensor, Undecodable):
            with kernel_setting(kernel):
                offset, first_block = self._place_of_equal(tensor) or self._append(tensor, kernel)
        self._offsets.append(offset)
        self._first_blocks.append(first_block)

    def _append(self, tensor: Tensor, kernel: str) -> tuple[int, int]:
        array = self._growing_array(tensor.dtype)
        digest = RunningDigest()
        place = start_of(tensor.numel, array.length, array.chunk), self._transaction.n_blocks
        self._elements += tensor.numel
        slabs = slabs_of(tensor, place[0])
        compiled = compiles_job(kernel, self._elements)
        for records in _write(array, array.length, slabs, tensor.dtype, compiled):
            self._transaction.add_records(records)
            digest.add(records[:, :DIGEST_WORDS])
        self._appended.setdefault(_fingerprint(tensor), {})[digest.value()] = place
        return place

    def _place_of_equal(self, tensor: Tensor) -> tuple[int, int] | None:
        if not (alike := self._appended.get(_fingerprint(tensor))):
            return None
        digest = RunningDigest()
        for slab in slabs_of(tensor, 0):
            digest.add(block_digests(slab.values, slab.starts))
        return alike.get(digest.value())

    def _describe_linked(self, dtype: DType, link: LinkedChunks) -> None:
        for records in link.records():
            self._transaction.add_records(records)
        self._copied[dtype] = replace(link.values.values.spec, length=len(link.numbers) * link.chunk)

    def commit(self, catalog: Catalog, source: str | None) -> NameRecord:
        """`catalog` has a row for each tensor that was written, in their order."""
        specs = self._copied | {dtype: array.finish() for dtype, array in self._growing.items()}
        offsets = np.array(self._offsets, np.int64)
        first_blocks = np.array(self._first_blocks, np.int64)
        return self._transaction.commit(catalog, offsets, first_blocks, specs, source)

    def _growing_array(self, dtype: DType) -> Appender:
        if dtype not in self._growing:
            chunk = longest_chunk(dtype, self._transaction.folder.remote)
            spec = ArraySpec(dtype.storage.name, 0, chunk, codec=self._transaction.codec)
            self._growing[dtype] = self._transaction.appender(values_key(dtype), spec)
        return self._growing[dtype]


def _first_blocks(numel: Array, start: int) -> Array:
    counts = count_blocks(numel)
    return start + np.cumsum(counts) - counts  # type: ignore[no-any-return]


def _fingerprint(tensor: Tensor) -> Hashable:
    """Return enough of a tensor to tell most tensors apart without hashing them."""
    return tensor.dtype, tensor.numel, tensor.read_flat(0, min(tensor.numel, _FINGERPRINT_ELEMENTS)).tobytes()


class WriteChunk(Task[Array]):
    """This task returns the records of the chunk's blocks."""

    def __init__(
        self, feed: Feed, folder: Folder, key: str, spec: ArraySpec, number: int, compiled: bool
    ) -> None:
        self.feed = feed
        self.folder = folder
        self.key = key
        self.spec = spec
        self.number = number
        self.compiled = compiled
        self.nbytes = feed.nbytes
        self.memory = feed.memory + buffered_bytes(spec, folder.remote)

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
