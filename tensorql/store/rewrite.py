"""This writes a family of snapshots again, without dead values and with their sharing."""

from __future__ import annotations

from collections.abc import Generator, Hashable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import groupby
from operator import itemgetter

import numpy as np
from xxhash import xxh3_128

from tensorql.core.dtypes import Array
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Snapshot
from tensorql.core.task import Task, TaskRunner
from tensorql.io.permissions import OWNER_ONLY, Access
from tensorql.store.chunks import buffered_bytes, new_chunk
from tensorql.store.feed import Feed, Placement, feeds
from tensorql.store.folder import Folder
from tensorql.store.ingest import Plan, verify
from tensorql.store.layout import BLOCKS, VALUES, ArraySpec, count_blocks, snapshot_key, values_key
from tensorql.store.leases import Pins
from tensorql.store.names import NameRecord
from tensorql.store.occupancy import Holding, holdings_of
from tensorql.store.pools import Layout, Pool, connected
from tensorql.store.reader import Manifest
from tensorql.store.records import block_pages
from tensorql.store.sharing import chunks_in_use
from tensorql.store.transaction import Transaction
from tensorql.store.values import StoredValues


@dataclass(frozen=True, eq=False)
class Member:
    """A `Member` is a sound snapshot that is about to be rewritten."""

    record: NameRecord
    manifest: Manifest
    snapshot: Snapshot
    access: Access
    contents: dict[Holding, list[Hashable]]
    """`contents` has a key for each tensor of each holding, which is equal where the values are."""

    @staticmethod
    def checked(
        folder: Folder, record: NameRecord, pins: Pins, runner: TaskRunner, verified: set[Hashable]
    ) -> Member:
        """Check a snapshot as `verify` would.

        `verified` collects what was read, so shared values are read once.
        """
        manifest = Manifest.read(folder, record, pins)
        manifest.check_metadata()
        snapshot = manifest.snapshot()
        holdings = holdings_of(manifest, folder.identity)
        contents = {holding: _contents(snapshot, holding) for holding in holdings}
        for holding, keys in contents.items():
            row_of = dict(zip(zip(holding.places(), keys), holding.rows.tolist()))
            unread = [row for tensor, row in row_of.items() if tensor not in verified]
            verify(Plan(snapshot.take(np.array(unread, np.int64))), record.name, runner)
            verified.update(row_of)
        return Member(record, manifest, snapshot, folder.access(snapshot_key(record.id)), contents)


@dataclass(frozen=True, eq=False)
class _Share:
    """A `_Share` says where a holding's rows lie in the new chunks of its pool."""

    pool_key: str
    spec: ArraySpec
    offsets: Array


def rewrite(folder: Folder, members: Sequence[Member], runner: TaskRunner) -> Generator[NameRecord]:
    """Yield each old record once its name points to the rewrite. Stop at a name that has changed."""
    private = folder.with_mode(OWNER_ONLY)
    # The new chunks are gathered in a snapshot that is never committed, and each member links its own.
    with closing(Transaction(private, members[0].record.name, False, None)) as staging:
        shares = _write_pools(staging, members, runner)
        for position, member in enumerate(members):
            later = [other.record.id for other in members[position + 1 :]]
            if not _commit(private, member, shares, later):
                return
            yield member.record


def _write_pools(
    staging: Transaction, members: Sequence[Member], runner: TaskRunner
) -> dict[Holding, _Share]:
    member_of = {holding: member for member in members for holding in member.contents}
    contents = {holding: member.contents[holding] for holding, member in member_of.items()}
    holdings = list(contents)
    shares = {}
    for number, group in enumerate(connected(list(contents.values()))):
        pooled = [holdings[position] for position in group]
        pool = Pool(pooled, [contents[holding] for holding in pooled])
        parts = [member_of[holding].snapshot.take(read.rows) for holding, read in zip(pooled, pool.sources)]
        layout = pool.layout()
        key = staging.array(f"{VALUES}/{number}")
        _write_chunks(staging.folder, key, Snapshot.concat(parts), layout, runner)
        for holding, tensors in zip(pooled, pool.tensors):
            shares[holding] = _Share(key, layout.spec, layout.offsets[tensors])
    return shares


def _write_chunks(folder: Folder, key: str, tensors: Snapshot, layout: Layout, runner: TaskRunner) -> None:
    spec = layout.spec
    for number, (array, old_number) in layout.kept.items():
        folder.link_or_copy(array.chunk_key(old_number), f"{key}/{spec.chunk_name(number)}")
    rows = np.argsort(layout.offsets)
    placement = Placement(rows, spec, layout.offsets[rows])

    def tasks() -> Iterator[CopyChunk]:
        for number, feed in enumerate(feeds(tensors, placement)):
            if number not in layout.kept:
                yield CopyChunk(feed, folder, key, spec, number)

    nbytes = sum(task.nbytes for task in tasks())
    list(runner.run(tasks(), "vacuuming", nbytes))


def _commit(folder: Folder, member: Member, shares: dict[Holding, _Share], later: list[str]) -> bool:
    """Commit one rewrite.

    Of the catalog only the offsets change, and the block records keep their numbers.
    """
    columns = member.manifest.columns()
    offsets = np.zeros_like(columns["offset"])
    specs = {}
    with closing(Transaction(folder, member.record.name, True, member.record.codec)) as transaction:
        for holding in member.contents:
            specs[holding.dtype], offsets[holding.rows] = _link_share(transaction, holding, shares[holding])
        values = _values_of(member.snapshot, next(iter(member.contents)))
        n_blocks = member.manifest.arrays[BLOCKS].spec.length
        for _, blocks in block_pages(np.array([0]), np.array([n_blocks])):
            transaction.add_records(values.unsealed_records(blocks))
        attributes = {"origin": member.manifest.origin, "rewritten_before": later}
        columns["offset"] = offsets
        return transaction.commit_in_place_of(member.record, columns, specs, attributes, member.access)


def _link_share(transaction: Transaction, holding: Holding, share: _Share) -> tuple[ArraySpec, Array]:
    """Make an array of the pool's chunks that the holding needs, and give its rows' offsets there."""
    spec = share.spec
    numbers, offsets = chunks_in_use(share.offsets, holding.numel, spec.chunk)
    key = transaction.array(values_key(holding.dtype))
    for number, in_pool in enumerate(numbers.tolist()):
        source = f"{share.pool_key}/{spec.chunk_name(in_pool)}"
        transaction.folder.link_or_copy(source, f"{key}/{spec.chunk_name(number)}")
    return replace(spec, length=len(numbers) * spec.chunk), offsets


def _contents(snapshot: Snapshot, holding: Holding) -> list[Hashable]:
    values = _values_of(snapshot, holding)
    pages = block_pages(snapshot.extents.first_block[holding.rows], count_blocks(holding.numel))
    digests = (pair for tensors, blocks in pages for pair in zip(tensors, values.records(blocks).digests))
    contents: list[Hashable] = []
    for _, blocks_of_tensor in groupby(digests, itemgetter(0)):
        whole = xxh3_128()
        for _, digest in blocks_of_tensor:
            whole.update(digest.tobytes())
        contents.append((holding.dtype.name, whole.digest()))
    return contents


def _values_of(snapshot: Snapshot, holding: Holding) -> StoredValues:
    values = snapshot.extents.blobs[snapshot.extents.blob[holding.rows[0]]]
    assert isinstance(values, StoredValues)
    return values


class CopyChunk(Task[None]):
    """This task writes a chunk of values whose records are known."""

    def __init__(self, feed: Feed, folder: Folder, key: str, spec: ArraySpec, number: int) -> None:
        self.feed = feed
        self.folder = folder
        self.key = key
        self.spec = spec
        self.number = number
        self.nbytes = feed.nbytes
        self.memory = feed.memory + buffered_bytes(spec, folder.remote)

    def run(self) -> None:
        itemsize = self.feed.dtype.itemsize
        filled = 0
        with closing(new_chunk(self.folder, self.key, self.spec, self.number)) as file:
            for slab in self.feed.read():
                if slab.place > filled:
                    file.skip((slab.place - filled) * itemsize)
                file.write(slab.values.view(np.uint8).data)
                filled = slab.place + len(slab.values)
            file.skip((self.spec.chunk - filled) * itemsize)
            file.finish()
