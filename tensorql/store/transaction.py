"""A transaction is a snapshot that is being written. It is invisible until one name record commits it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from datetime import UTC, datetime
from typing import Any

import numpy as np
from xxhash import xxh3_128_hexdigest

from tensorql.aggregations.summary import FIELDS
from tensorql.core.catalog import Catalog
from tensorql.core.dtypes import Array, DType
from tensorql.core.errors import TensorQLError
from tensorql.io.permissions import ANYONE, Access
from tensorql.store.arrays import StoredArray
from tensorql.store.chunks import Appender
from tensorql.store.columns import encode_catalog
from tensorql.store.folder import Folder
from tensorql.store.layout import (
    BLOCKS,
    CATALOG,
    DRAFT_FILE,
    METADATA,
    SNAPSHOTS,
    VALUES,
    ArraySpec,
    group_metadata,
    snapshot_key,
    values_key,
)
from tensorql.store.leases import Lease
from tensorql.store.names import NameRecord, id_of, record_key
from tensorql.store.records import RECORD_WORDS, RECORDS_PER_CHUNK, checksums
from tensorql.store.swap import changing_name, swap_record
from tensorql.store.vacuum import Cleared, delete_snapshot


def name_taken(name: str) -> TensorQLError:
    hint = "add 'replace' (--replace on the command line, replace=True in Python), or choose another name"
    return TensorQLError(f"there is already a snapshot named '{name}'", hints=[hint])


class Transaction:
    """`close` deletes what was written, unless it was committed. Its files get the mode that `folder` has."""

    def __init__(self, folder: Folder, name: str, replace: bool, codec: str | None) -> None:
        self.folder = folder
        self.name = name
        self.codec = codec
        self._store = folder.with_mode(ANYONE)
        """`_store` is for the name record, which every user of the store must be able to read."""
        self.notes: dict[str, list[Any]] = {}
        """`notes` holds what `encode_notes` keeps beside the catalog."""
        self._replace = replace
        self._may_be_named = False
        self._cleanup = ExitStack()
        self._lease = Lease(folder)
        self._key = snapshot_key(self._lease.id)
        self._cleanup.callback(self._lease.release)
        self._cleanup.callback(self._discard)
        try:
            self._records = self.appender(BLOCKS, ArraySpec("uint64", 0, RECORDS_PER_CHUNK, RECORD_WORDS))
        except BaseException:
            self.close()
            raise

    @property
    def n_blocks(self) -> int:
        return self._records.length

    def array(self, key: str) -> str:
        """Make room for an array whose chunks tasks will write, and give its key in the store."""
        self.folder.make(f"{self._key}/{key}")
        return f"{self._key}/{key}"

    def appender(self, key: str, spec: ArraySpec) -> Appender:
        appender = Appender(self.folder, self.array(key), spec)
        self._cleanup.callback(appender.close)
        return appender

    def has_permissions_of(self, snapshot_id: str) -> bool:
        """Tell whether a snapshot's chunks may be linked. A file has one mode for all its names."""
        try:
            theirs = self.folder.access(snapshot_key(snapshot_id))
        except TensorQLError:
            return False
        own = self.folder.access(self._key)
        file_mode = own.mode & self.folder.filesystem.mode  # The folder shows what the umask leaves.
        return replace(own, file_mode=file_mode).audience == theirs.audience

    def link_chunks(self, dtype: DType, older: StoredArray, numbers: Sequence[int]) -> bool:
        """Make these chunks of an older array the first of this dtype's: all of them, or none."""
        array = self.array(values_key(dtype))
        keys = [f"{array}/{older.spec.chunk_name(number)}" for number in range(len(numbers))]
        for number, key in zip(numbers, keys):
            if not self.folder.link(older.chunk_key(number), key):
                self.folder.remove(keys)
                return False
        self.folder.sync(array)
        return True

    def add_records(self, records: Array) -> None:
        """Add the next blocks' rows, from `describe_blocks`."""
        sealed = np.array(records)
        sealed[:, -1] = checksums(records, self.n_blocks + np.arange(len(records)), self._lease.id)
        self._records.write(sealed.reshape(-1).view(np.uint8).data)

    def commit(
        self,
        catalog: Catalog,
        offset: Array,
        first_block: Array,
        values: Mapping[DType, ArraySpec],
        source: str | None,
    ) -> NameRecord:
        """Commit, once every chunk of `values` has been written. `offset` counts elements."""
        manifest = self._complete(encode_catalog(catalog, offset, first_block, self.notes), values, {})
        record = NameRecord(
            name=self.name,
            id=self._lease.id,
            manifest=manifest,
            tensors=len(catalog),
            nbytes=int(catalog.nbytes[catalog.readable].sum()),
            codec=self.codec,
            created=datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
            source=source,
        )
        with changing_name(self._store, self.name) as replaced:
            self._check_lease()
            self._may_be_named = True
            key = record_key(self.name)
            won = self._store.put(key, record.encoded(), exclusive=not self._replace, scratch=self._key)
        # A request that was retried can lose to its own first attempt.
        if not won and id_of(self.folder, self.name) != record.id:
            self._may_be_named = False
            raise name_taken(self.name)
        if replaced and self._replace:
            with suppress(TensorQLError):  # The commit stands; a vacuum clears the rest.
                delete_snapshot(self.folder, replaced, Cleared())
        return record

    def commit_in_place_of(
        self,
        old: NameRecord,
        columns: Mapping[str, Array],
        values: Mapping[DType, ArraySpec],
        attributes: Mapping[str, Any],
        access: Access,
    ) -> bool:
        """Commit a rewrite of `old`, with more `attributes` in its manifest.

        Return False if the name has moved.
        """
        manifest = self._complete(columns, values, attributes)
        access.give_to(self.folder.at(self._key))
        self._check_lease()
        self._may_be_named = True
        return swap_record(self._store, old, replace(old, id=self._lease.id, manifest=manifest))

    def close(self) -> None:
        self._cleanup.close()

    def _complete(
        self, columns: Mapping[str, Array], values: Mapping[DType, ArraySpec], attributes: Mapping[str, Any]
    ) -> str:
        """Write all that is left but the name record, and give the manifest's digest."""
        self._sweep()
        specs = {values_key(dtype): spec for dtype, spec in values.items()} | {BLOCKS: self._records.finish()}
        self._check_chunks(specs)
        return xxh3_128_hexdigest(self._write_metadata(columns, specs, attributes))

    def _check_lease(self) -> None:
        if not self._lease.renew():
            raise TensorQLError(f"writing '{self.name}' paused for so long that a vacuum cleared its files")

    def _sweep(self) -> None:
        """Delete the unfinished chunks of workers that were killed, and whose tasks ran again."""
        if self.folder.remote:
            return
        found = self.folder.files(f"{self._key}/{VALUES}")
        self.folder.remove([key for key in found if DRAFT_FILE.fullmatch(key.rpartition("/")[2])])

    def _check_chunks(self, specs: Mapping[str, ArraySpec]) -> None:
        """A local chunk grows through a descriptor, which a forked process shares. An upload is one piece."""
        if self.folder.remote or not self._lease.renew():
            return
        sizes = self.folder.files(self._key)
        for key, spec in specs.items():
            for number in range(spec.n_chunks):
                size = sizes.get(f"{self._key}/{key}/{spec.chunk_name(number)}")
                if size is None or (size != spec.chunk_bytes and not spec.codec):
                    raise TensorQLError(f"'{self.name}' was not written: something else changed its files")

    def _write_metadata(
        self, columns: Mapping[str, Array], specs: dict[str, ArraySpec], attributes: Mapping[str, Any]
    ) -> bytes:
        files = {f"{group}/{METADATA}": group_metadata() for group in (VALUES, CATALOG)}
        digests = {}
        for column_name, column in columns.items():
            key = f"{CATALOG}/{column_name}"
            specs[key] = ArraySpec(column.dtype.name, len(column), max(1, len(column)))
            digests[key] = xxh3_128_hexdigest(data := column.tobytes())
            if data:
                files[f"{key}/{specs[key].chunk_name(0)}"] = data
        files |= {f"{key}/{METADATA}": spec.metadata() for key, spec in specs.items()}
        arrays = {key: asdict(spec) for key, spec in specs.items()}
        manifest = {"arrays": arrays, "digests": digests, "summary": list(FIELDS), **attributes}
        files[METADATA] = group_metadata(manifest)
        self.folder.put_all({f"{self._key}/{key}": data for key, data in files.items()})
        self.folder.sync(SNAPSHOTS)
        return files[METADATA]

    def _discard(self) -> None:
        with suppress(TensorQLError):  # What cannot be deleted now is left to a vacuum.
            # A request that failed on the way back, or timed out, may still have committed.
            if self._may_be_named and (self.folder.remote or id_of(self.folder, self.name) == self._lease.id):
                return
            delete_snapshot(self.folder, self._lease.id, Cleared())
