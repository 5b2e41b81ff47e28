"""A snapshot is a set of named tensors: a catalog, and a way to reach each row's values."""

from __future__ import annotations

from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import field, replace
from itertools import accumulate
from typing import Any

import numpy as np

from tensorql.core.blob import Blob
from tensorql.core.catalog import NULL, Catalog, Coordinate
from tensorql.core.dtypes import Array
from tensorql.core.labels import labelled, unlabelled
from tensorql.core.parts import PlainValue
from tensorql.core.records import dataclass
from tensorql.core.secrets import redacted_values
from tensorql.core.tensor import ByteTensor, Tensor, Undecodable


@dataclass(frozen=True, eq=False)
class BlockRecords:
    """`BlockRecords` holds what ingest noted about some blocks, one row each."""

    digests: Array
    """A digest is the xxh3-128 of the block's bytes, as a uint64 pair: the high half, then the low half."""
    summaries: Array
    """`summaries` holds rows of `aggregations.summary.FIELDS`."""


class IndexedBlob(Blob):
    """An `IndexedBlob` holds stored values, with a record for each block. `read_into` does not check them."""

    @abstractmethod
    def records(self, blocks: Array) -> BlockRecords:
        """Return the records of these block numbers, checked for damage."""

    @abstractmethod
    def check(self, data: memoryview, digest: Sequence[int]) -> None:
        """Raise an error that names the snapshot unless one block's bytes have this digest."""


@dataclass(frozen=True, eq=False)
class Extents:
    """`Extents` say where tensors lie as plain little-endian C-order bytes, so that scans need no object per
    tensor.
    """

    blobs: Sequence[Blob]
    blob: Array
    """`blob` gives each row's position in `blobs`, or NULL if the row must be read through its `Tensor`."""
    offset: Array
    """An offset is in bytes."""
    first_block: Array
    """`first_block` is the number of the tensor's first block in an `IndexedBlob`, else NULL."""

    @staticmethod
    def concat(parts: Sequence[Extents]) -> Extents:
        bases = accumulate((len(part.blobs) for part in parts), initial=0)
        renumbered = [np.where(part.blob == NULL, NULL, part.blob + base) for part, base in zip(parts, bases)]
        return Extents(
            [blob for part in parts for blob in part.blobs],
            np.concatenate(renumbered),
            np.concatenate([part.offset for part in parts]),
            np.concatenate([part.first_block for part in parts]),
        )

    def take(self, rows: Array) -> Extents:
        return Extents(self.blobs, self.blob[rows], self.offset[rows], self.first_block[rows])


@dataclass(frozen=True, eq=False)
class Snapshot:
    catalog: Catalog
    tensor: Callable[[int], Tensor]
    """`tensor` makes the handle of a row. The function stays in this process, and the handles travel."""
    extents: Extents
    identity: Hashable | None = None
    """Identities are equal only for the same rows with the same values.

    A snapshot with None is never cached.
    """
    inputs: tuple[str, ...] = ()
    """`inputs` holds the files and folders that the values come from."""
    warnings: tuple[str, ...] = ()
    plain_values: Mapping[str, PlainValue] = field(default_factory=dict)
    """`plain_values` holds the numbers, booleans and text beside the tensors, such as `epoch` and
    `config.vocab_size`.

    In a series each name ends in its coordinates, as `core.labels` writes and parses them.
    """
    unread: Mapping[str, str] = field(default_factory=dict)
    """`unread` holds the files and parts that were passed over, by their path in the source, each with the
    reason.
    """
    picked: bool = False
    """`picked` says whether `ref['name']` chose its tensor. Two such snapshots pair whatever their names."""
    source_kind: str | None = None
    """`source_kind` is the name of its format, `folder` or `live`.

    Only a source of the same kind can have lost a setting.
    """

    @staticmethod
    def of(names: Sequence[str], tensors: Sequence[Tensor], **columns: Any) -> Snapshot:
        """Make a snapshot from handles.

        `columns` are those of `Catalog.build`, and `Undecodable` handles set `problem`.
        """
        problems = [tensor.problem if isinstance(tensor, Undecodable) else None for tensor in tensors]
        dtypes = [tensor.dtype for tensor in tensors]
        shapes = [tensor.shape for tensor in tensors]
        catalog = Catalog.build(names, dtypes, shapes, **{"problem": problems, **columns})
        blobs: dict[int, tuple[int, Blob]] = {}
        blob = np.full(len(names), NULL)
        offset = np.full(len(names), NULL)
        for row, tensor in enumerate(tensors):
            if isinstance(tensor, ByteTensor) and tensor.plain:
                blob[row] = blobs.setdefault(id(tensor.blob), (len(blobs), tensor.blob))[0]
                offset[row] = tensor.offset
        extents = Extents([found for _, found in blobs.values()], blob, offset, np.full(len(names), NULL))
        return Snapshot(catalog, tensors.__getitem__, extents)

    @staticmethod
    def concat(parts: Sequence[Snapshot]) -> Snapshot:
        if not parts:
            return Snapshot.of([], [])
        starts = list(accumulate((len(part.catalog) for part in parts), initial=0))

        def tensor(row: int) -> Tensor:
            part = bisect_right(starts, row) - 1
            return parts[part].tensor(row - starts[part])

        identities = tuple(part.identity for part in parts)
        kinds = {part.source_kind for part in parts} - {None}
        return Snapshot(
            Catalog.concat([part.catalog for part in parts]),
            tensor,
            Extents.concat([part.extents for part in parts]),
            None if None in identities else identities,
            tuple(dict.fromkeys(path for part in parts for path in part.inputs)),
            tuple(dict.fromkeys(warning for part in parts for warning in part.warnings)),
            {name: value for part in parts for name, value in part.plain_values.items()},
            {name: reason for part in parts for name, reason in part.unread.items()},
            source_kind=kinds.pop() if len(kinds) == 1 else None,
        )

    def take(self, rows: Array) -> Snapshot:
        """Keep these row numbers only. The result has no identity until `derived_from` gives it one."""
        return replace(
            self,
            catalog=self.catalog.take(rows),
            tensor=lambda row: self.tensor(int(rows[row])),
            extents=self.extents.take(rows),
            identity=None,
        )

    def tensor_at(self, row: int) -> Tensor:
        """Return the handle of a row, which is `Undecodable` if the catalog says that it cannot be read."""
        catalog = self.catalog
        if catalog.readable[row]:
            return self.tensor(row)
        return Undecodable(catalog.dtype(row), catalog.shape[row], catalog.optional["problem"][row])

    def with_columns(self, **columns: Any) -> Snapshot:
        return replace(self, catalog=self.catalog.with_columns(**columns))

    def with_tensors(self, changed: Mapping[int, Tensor]) -> Snapshot:
        """Return a copy with other handles in these rows. The result has no identity."""
        rows = np.fromiter(changed, np.int64, len(changed))
        new = Snapshot.of(self.catalog.name[rows].tolist(), list(changed.values()))
        kept = {key: column[rows] for key, column in self.catalog.optional.items() if key != "problem"}
        order = np.arange(len(self.catalog))
        order[rows] = len(order) + np.arange(len(rows))
        return Snapshot.concat([self, new.with_columns(**kept)]).take(order)

    def derived_from(self, parents: Sequence[Snapshot], how: Hashable) -> Snapshot:
        """Return a copy with the identity of the result of doing `how` to `parents`."""
        identities = tuple(parent.identity for parent in parents)
        return replace(self, identity=None if None in identities else (identities, how))

    def with_values(self, values: Mapping[str, PlainValue]) -> Snapshot:
        """Return a copy with these plain values too. A credential among them is not kept."""
        kept = redacted_values(values)
        return replace(self, plain_values={**self.plain_values, **kept}) if kept else self

    def with_unread(self, unread: Mapping[str, str]) -> Snapshot:
        """Return a copy with these parts named as passed over, each with a reason like "it is encrypted"."""
        return replace(self, unread={**self.unread, **unread}) if unread else self

    def at(self, coordinates: Mapping[str, Coordinate]) -> Snapshot:
        """Return this as one member of a series: its tensors, plain values and unread parts get these
        coordinates.
        """

        def placed(named: Mapping[str, Any]) -> dict[str, Any]:
            found = {}
            for label, value in named.items():
                name, own = unlabelled(label)
                found[labelled(name, {**own, **coordinates})] = value
            return found

        snapshot = self.with_columns(**coordinates)
        return replace(snapshot, plain_values=placed(self.plain_values), unread=placed(self.unread))

    def with_values_at(self, key: str, number: Coordinate) -> Snapshot:
        """Return a copy with only those plain values and unread parts that a pin such as `[step=3]` keeps."""

        def kept(named: Mapping[str, Any]) -> dict[str, Any]:
            found = {}
            for label, value in named.items():
                name, coordinates = unlabelled(label)
                if coordinates.pop(key, number) == number:
                    found[labelled(name, coordinates)] = value
            return found

        return replace(self, plain_values=kept(self.plain_values), unread=kept(self.unread))

    def warning(self, *messages: str) -> Snapshot:
        return replace(self, warnings=(*self.warnings, *messages))
