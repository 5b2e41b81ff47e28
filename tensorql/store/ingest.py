"""This copies a snapshot into the store, with a task for each chunk, and verifies it by reading it again."""

from __future__ import annotations

import numpy as np

from tensorql.core.dtypes import DType
from tensorql.core.snapshot import Snapshot
from tensorql.core.task import Task, TaskRunner
from tensorql.store.chunks import buffered_bytes
from tensorql.store.columns import encode_notes
from tensorql.store.feed import Feed, Placement, feeds, rows_by_dtype
from tensorql.store.layout import place
from tensorql.store.names import NameRecord
from tensorql.store.sharing import NOTHING_SHARED, Sharing
from tensorql.store.transaction import Transaction
from tensorql.store.writer import SnapshotWriter


class Plan:
    """A `Plan` holds the chunks that a snapshot's values fill."""

    def __init__(
        self,
        snapshot: Snapshot,
        codec: str | None = None,
        remote: bool = False,
        sharing: Sharing = NOTHING_SHARED,
    ) -> None:
        self.snapshot = snapshot
        self.sharing = sharing
        self._remote = remote
        catalog = snapshot.catalog
        self.arrays: dict[DType, Placement] = {}
        for dtype, every in rows_by_dtype(snapshot).items():
            if len(rows := every[~np.isin(every, sharing.rows)]):
                chunk = sharing.links[dtype].chunk if dtype in sharing.links else None
                self.arrays[dtype] = Placement(rows, *place(catalog.numel[rows], dtype, codec, remote, chunk))
        self.nbytes = int(catalog.nbytes[catalog.readable].sum())
        self.n_tasks = sum(array.spec.n_chunks for array in self.arrays.values())

    def task_memory(self) -> int:
        needs = (
            feed.memory + buffered_bytes(array.spec, self._remote)
            for array in self.arrays.values()
            for feed in feeds(self.snapshot, array)
        )
        return max(needs, default=0)


class ReadChunk(Task[int]):
    """This task returns how many blocks it read. A feed checks what it reads from a store."""

    def __init__(self, feed: Feed) -> None:
        self.feed = feed
        self.nbytes = feed.nbytes
        self.memory = feed.memory

    def run(self) -> int:
        return sum(len(slab.starts) for slab in self.feed.read())


def link_shared(sharing: Sharing, transaction: Transaction) -> Sharing:
    """Make the links, and leave out those that cannot be made, so that their rows are written."""
    links = {}
    for dtype, link in sharing.links.items():
        if transaction.link_chunks(dtype, link.values.values, link.numbers.tolist()):
            links[dtype] = link
    return Sharing(sharing.repeats, links)


def ingest(plan: Plan, transaction: Transaction, runner: TaskRunner, source: str | None) -> NameRecord:
    writer = SnapshotWriter(transaction)
    transaction.notes = encode_notes(plan.snapshot)
    writer.copy(plan.snapshot, plan.arrays, plan.sharing, runner)
    return writer.commit(plan.snapshot.catalog, source)


def verify(plan: Plan, name: str, runner: TaskRunner) -> int:
    """Hash every block of a stored snapshot again, and count them."""
    tasks = (ReadChunk(feed) for array in plan.arrays.values() for feed in feeds(plan.snapshot, array))
    return sum(runner.run(tasks, f"verifying {name}", plan.nbytes))
