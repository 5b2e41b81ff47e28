"""This opens the snapshot that a name record points to."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
from xxhash import xxh3_128_hexdigest

from tensorql.aggregations.digest import DIGEST_WORDS
from tensorql.aggregations.summary import FIELDS
from tensorql.core.catalog import MAX_TENSORS, NULL, Catalog
from tensorql.core.dtypes import DTYPES, Array
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Extents, Snapshot
from tensorql.core.tensor import ArrayTensor, Tensor, Undecodable
from tensorql.io.clients import concurrently
from tensorql.store.arrays import SnapshotHandle, StoredArray
from tensorql.store.columns import decode_catalog, decode_notes
from tensorql.store.folder import Folder
from tensorql.store.forwarding import Forwarding
from tensorql.store.layout import (
    BLOCKS,
    CATALOG,
    METADATA,
    ArraySpec,
    attributes_of,
    count_blocks,
    snapshot_key,
    values_key,
)
from tensorql.store.leases import Pin, Pins
from tensorql.store.names import NameRecord, read_record
from tensorql.store.values import StoredTensor, StoredValues

T = TypeVar("T")

_MAX_COLUMN_BYTES = 200 * MAX_TENSORS


@dataclass(frozen=True)
class Manifest:
    """A `Manifest` lists a snapshot's arrays.

    Readers trust it, not the arrays' own metadata, which is for zarr.
    """

    home: SnapshotHandle
    arrays: dict[str, StoredArray]
    digests: dict[str, str]
    summary: list[str]
    origin: str
    """`origin` is the id under which it was first written. It outlasts the rewrites of `vacuum`."""
    rewritten_before: list[str]
    """`rewritten_before` holds the snapshots that it shared values with, and that `vacuum` was to rewrite
    next.
    """
    pins: Pins
    held: Pin | None

    @staticmethod
    def read(folder: Folder, record: NameRecord, pins: Pins) -> Manifest:
        home = SnapshotHandle(folder, record.name, record.id, os.urandom(8))
        held = pins.pin(folder, record.id)
        data = folder.read(home.key(METADATA))
        if held is False:
            raise home.damaged("another process is deleting it")
        if data is None or xxh3_128_hexdigest(data) != record.manifest:
            fault = "is missing" if data is None else "was altered"
            raise home.damaged(f"'{folder.at(home.key(METADATA))}' {fault}")
        try:
            members = attributes_of(data)
            arrays = {key: StoredArray.of(home, key, ArraySpec(**s)) for key, s in members["arrays"].items()}
            origin = members.get("origin", record.id)
            before = members.get("rewritten_before", [])
            return Manifest(home, arrays, members["digests"], members["summary"], origin, before, pins, held)
        except (KeyError, TypeError, AttributeError) as error:
            raise home.damaged("its manifest cannot be understood") from error

    def check_metadata(self) -> None:
        """Make sure that plain zarr would see the same arrays."""
        self._each(self._check_metadata_of, list(self.arrays))

    def columns(self) -> dict[str, Array]:
        """Return the catalog as it is stored, with the columns and labels that this version does not know."""
        names = [key.removeprefix(f"{CATALOG}/") for key in self.digests]
        return dict(zip(names, self._each(self._column, list(self.digests))))

    def snapshot(self) -> Snapshot:
        try:
            columns = self.columns()
            catalog = decode_catalog(columns)
            notes = decode_notes(columns)
            extents = self._extents(catalog, columns["offset"], columns["first_block"])
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise self.home.damaged("its catalog cannot be understood") from error

        def tensor(row: int, _held: Pin | None = self.held) -> Tensor:
            dtype = catalog.dtype(row)
            shape = catalog.shape[row]
            if not catalog.readable[row]:
                return Undecodable(dtype, shape, catalog.optional["problem"][row])
            if extents.blob[row] == NULL:
                return ArrayTensor(dtype, shape, np.empty(shape, dtype.storage))
            blob = extents.blobs[extents.blob[row]]
            assert isinstance(blob, StoredValues)
            return StoredTensor(dtype, shape, blob, int(extents.offset[row]), int(extents.first_block[row]))

        identity = ("stored", self.origin)
        inputs = (self.home.folder.path, self.home.folder.at(snapshot_key(self.home.id)))
        return Snapshot(catalog, tensor, extents, identity, inputs, **notes)

    def _extents(self, catalog: Catalog, offset: Array, first_block: Array) -> Extents:
        records = self.arrays[BLOCKS]
        words = tuple(DIGEST_WORDS + self.summary.index(field) for field in FIELDS)
        blobs: list[StoredValues] = []
        blob = np.full(len(catalog), NULL)
        start = offset * catalog.by_dtype(lambda dtype: dtype.itemsize)
        reopen = partial(_rewritten, self.home, self.origin, self.pins)
        for code, dtype in enumerate(DTYPES):
            if array := self.arrays.get(values_key(dtype)):
                held = (catalog.dtype_code == code) & catalog.readable
                blob[held] = len(blobs)
                forwarding = Forwarding(reopen, np.flatnonzero(held & (catalog.numel > 0)), start)
                blobs.append(StoredValues(array, records, words, array.size, forwarding))
        room = np.array([*(found.values.spec.length for found in blobs), 0])[blob]
        fits = (offset >= 0) & (offset + catalog.numel <= room) & (first_block >= 0)
        fits &= first_block + count_blocks(catalog.numel) <= records.spec.length
        if (catalog.readable & ~fits).any():
            raise ValueError("a tensor lies outside its array")
        return Extents(blobs, blob, *(np.where(blob == NULL, NULL, part) for part in (start, first_block)))

    def _column(self, key: str) -> Array:
        array = self.arrays[key]
        if array.size > _MAX_COLUMN_BYTES:
            raise TensorQLError(f"the catalog of snapshot '{self.home.name}' is too large")
        data = array.read(0, array.size)
        if xxh3_128_hexdigest(data) != self.digests[key]:
            raise self.home.damaged(f"'{self.home.folder.at(self.home.key(key))}' was altered")
        return np.frombuffer(data, array.spec.data_type)

    def _check_metadata_of(self, array_key: str) -> None:
        folder = self.home.folder
        key = self.home.key(f"{array_key}/{METADATA}")
        if folder.read(key) != self.arrays[array_key].spec.metadata():
            raise self.home.damaged(f"'{folder.at(key)}' is missing or was altered")

    def _each(self, fetch: Callable[[str], T], keys: Sequence[str]) -> list[T]:
        return concurrently(fetch, keys) if self.home.folder.remote else [fetch(key) for key in keys]


def _rewritten(home: SnapshotHandle, origin: str, pins: Pins) -> Snapshot | None:
    """Return what the name points to, if that is the same snapshot under another id."""
    record = read_record(home.folder, home.name)
    if record is None:
        return None
    manifest = Manifest.read(home.folder, record, pins)
    return manifest.snapshot() if manifest.origin == origin else None
