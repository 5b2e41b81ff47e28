"""Copying a snapshot into the store in one pass, with a task for each chunk; and reading it all again."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from tensorql.aggregations.compiled import worthwhile
from tensorql.core.dtypes import Array, DType
from tensorql.core.snapshot import Snapshot
from tensorql.core.task import Task
from tensorql.execution.executor import Executor
from tensorql.store.chunks import new_chunk
from tensorql.store.feed import Feed, feeds, rows_by_dtype
from tensorql.store.folder import Folder
from tensorql.store.layout import ArraySpec, count_blocks, place, values_key
from tensorql.store.names import NameRecord
from tensorql.store.records import describe_blocks
from tensorql.store.transaction import Transaction


@dataclass(frozen=True)
class Placement:
    """Where the tensors of one dtype go."""

    rows: Array
    spec: ArraySpec
    offsets: Array


class Plan:
    """The chunks that a snapshot's values fill."""

    def __init__(self, snapshot: Snapshot, codec: str | None = None, remote: bool = False) -> None:
        self.snapshot, self._remote, catalog = snapshot, remote, snapshot.catalog
        self.arrays: dict[DType, Placement] = {
            dtype: Placement(rows, *place(catalog.numel[rows], dtype, codec, remote))
            for dtype, rows in rows_by_dtype(snapshot).items()
        }
        self.nbytes = int(catalog.nbytes[catalog.readable].sum())
        self.n_tasks = sum(array.spec.n_chunks for array in self.arrays.values())

    def feeds(self, array: Placement) -> Iterator[Feed]:
        return feeds(self.snapshot, array.rows, array.offsets, array.spec.chunk)

    def task_memory(self) -> int:
        arrays = self.arrays.values()
        needs = (
            feed.memory + _held(array.spec, self._remote) for array in arrays for feed in self.feeds(array)
        )
        return max(needs, default=0)


def _held(spec: ArraySpec, remote: bool) -> int:
    """A chunk is kept whole to be compressed or uploaded; otherwise it streams."""
    return spec.chunk_bytes * (4 if remote else 1 if spec.codec else 0)


class WriteChunk(Task[Array]):
    """Returns the records of the chunk's blocks."""

    def __init__(
        self, feed: Feed, folder: Folder, key: str, spec: ArraySpec, number: int, compiled: bool
    ) -> None:
        self.feed, self.folder, self.key, self.spec, self.number = feed, folder, key, spec, number
        self.compiled = compiled
        self.nbytes, self.memory = feed.nbytes, feed.memory + _held(spec, folder.remote)

    def run(self) -> Array:
        dtype, records, filled = self.feed.dtype, [], 0
        with closing(new_chunk(self.folder, self.key, self.spec, self.number)) as file:
            for at, values, starts in self.feed.read():
                records.append(describe_blocks(values, dtype, starts, self.compiled))
                if at > filled:
                    file.skip((at - filled) * dtype.itemsize)
                file.write(values.view(np.uint8).data)
                filled = at + len(values)
            file.skip((self.spec.chunk - filled) * dtype.itemsize)
            file.finish()
        return np.concatenate(records)


class ReadChunk(Task[int]):
    """Returns how many blocks it read. A feed checks what it reads from a store."""

    def __init__(self, feed: Feed) -> None:
        self.feed, self.nbytes, self.memory = feed, feed.nbytes, feed.memory

    def run(self) -> int:
        return sum(len(starts) for _, _, starts in self.feed.read())


def ingest(plan: Plan, draft: Transaction, executor: Executor, kernel: str, source: str | None) -> NameRecord:
    catalog = plan.snapshot.catalog
    compiled = worthwhile(kernel, int(catalog.numel[catalog.readable].sum()))
    keys = {dtype: draft.array(values_key(dtype)) for dtype in plan.arrays}
    tasks = (
        WriteChunk(feed, draft.folder, keys[dtype], array.spec, number, compiled)
        for dtype, array in plan.arrays.items()
        for number, feed in enumerate(plan.feeds(array))
    )
    for records in executor.run(tasks, f"ingesting {draft.name}", plan.nbytes):
        draft.add_records(records)
    offset, first_block, n_blocks = np.zeros(len(catalog), np.int64), np.zeros(len(catalog), np.int64), 0
    for array in plan.arrays.values():
        counts = count_blocks(catalog.numel[array.rows])
        offset[array.rows], first_block[array.rows] = array.offsets, n_blocks + np.cumsum(counts) - counts
        n_blocks += int(counts.sum())
    specs = {dtype: array.spec for dtype, array in plan.arrays.items()}
    return draft.commit(catalog, offset, first_block, specs, source)


def verify(plan: Plan, name: str, executor: Executor) -> int:
    """Hash every block of a stored snapshot again, and count them."""
    tasks = (ReadChunk(feed) for array in plan.arrays.values() for feed in plan.feeds(array))
    return sum(executor.run(tasks, f"verifying {name}", plan.nbytes))
