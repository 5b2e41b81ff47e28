"""A store holds named, immutable snapshots in one zarr group."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING, Any

from tensorql.answer.answer import Table
from tensorql.core.errors import TensorQLError, did_you_mean
from tensorql.core.resources import Resources
from tensorql.io.location import locate
from tensorql.store.folder import Folder
from tensorql.store.layout import (
    DRAFT_FILE,
    FORMAT,
    METADATA,
    NAMES,
    SNAPSHOTS,
    attributes_of,
    checked_codec,
    group_metadata,
    snapshot_key,
)
from tensorql.store.leases import Pins
from tensorql.store.names import (
    DamagedError,
    check_name,
    id_of,
    is_name,
    list_names,
    name_group,
    read_record,
    record_key,
)

if TYPE_CHECKING:
    from tensorql.core.snapshot import Snapshot
    from tensorql.core.task import TaskRunner
    from tensorql.store.compaction import Compacted
    from tensorql.store.occupancy import Footprint
    from tensorql.store.reader import Manifest
    from tensorql.store.transaction import Transaction
    from tensorql.store.vacuum import Cleared

_DESCRIBED = ("name", "tensors", "nbytes", "codec", "created", "source")
_OPEN_ATTEMPTS = 10


class Store:
    """Nothing is read until it is asked for, and nothing is created until the first snapshot."""

    def __init__(self, location: str) -> None:
        self.resources = Resources()
        """`resources` holds the clients and caches of this store, and of the sources that its connection
        opens.
        """
        place = locate(location, self.resources)
        self.location = place.path
        self.remote = place.remote
        self._folder = Folder(place.path, place.filesystem)
        self._pins = Pins()

    def close(self) -> None:
        """Free clients and caches, and let other processes delete what was opened. It can still be used."""
        self._pins.close()
        self.resources.close()

    def names(self) -> list[str]:
        return list_names(self._folder) if self._exists() else []

    def __contains__(self, name: str) -> bool:
        return is_name(name) and self._folder.modified(record_key(name)) is not None

    def describe(self) -> Table:
        rows = [row for name in self.names() if (row := self._description(name))]
        return {column: [row.get(column) for row in rows] for column in _DESCRIBED}

    def open(self, name: str, *, thorough: bool = False) -> Snapshot:
        """`thorough` also checks the metadata that only plain zarr reads."""
        from tensorql.store.arrays import GoneError

        for _ in range(_OPEN_ATTEMPTS - 1):
            with suppress(GoneError):  # Replaced just now, so there is a newer one to open.
                return self._open(name, thorough)
        return self._open(name, thorough)

    def newest(self, count: int, draft: Transaction, least_bytes: int) -> Iterator[Snapshot]:
        """Yield the latest sound snapshots that have at least this size, and whose chunks `draft` could
        share.
        """
        rows = [row for name in self.names() if (row := self._description(name)) and row.get("nbytes")]
        rows = [row for row in rows if row["codec"] == draft.codec and row["nbytes"] >= least_bytes]
        # Names break a tie, since `created` counts whole seconds and a series is often numbered.
        latest = sorted(rows, key=lambda row: (row["created"], len(row["name"]), row["name"]), reverse=True)
        alike = (row for row in latest if draft.has_permissions_of(row["id"]))
        for row in islice(alike, count):
            with suppress(TensorQLError):
                yield self.open(row["name"])

    def check_free(self, name: str, replace: bool) -> None:
        """Raise the error that `draft` would, but create nothing."""
        from tensorql.store.transaction import name_taken

        check_name(name)
        if self._exists() and not replace and name in self:
            raise name_taken(name)

    def draft(
        self, name: str, replace: bool = False, codec: str | None = None, inputs: Sequence[str] = ()
    ) -> Transaction:
        """Begin a snapshot.

        Its files are no wider than those in `inputs`, or than the snapshot that it replaces.
        """
        from tensorql.store.transaction import Transaction

        codec = checked_codec(codec)
        self.check_free(name, replace)
        self._create()
        if replaced := id_of(self._folder, name):
            inputs = [*inputs, self._folder.at(snapshot_key(replaced))]
        return Transaction(self._folder.no_wider_than(inputs), name, replace, codec)

    def drop(self, name: str) -> Cleared:
        self.check_known(name)
        from tensorql.store.vacuum import Cleared, delete_snapshot

        cleared = Cleared()
        from tensorql.store.swap import changing_name

        with changing_name(self._folder, name) as snapshot_id:
            self._folder.remove([record_key(name)])
        self._folder.sync(name_group(name))  # The name must not outlive the values after a power cut.
        self._folder.prune(name_group(name))
        if snapshot_id:
            delete_snapshot(self._folder, snapshot_id, cleared)
        return cleared

    def vacuum(self) -> Cleared:
        """Delete the snapshots that have no name."""
        from tensorql.store.vacuum import Cleared, vacuum

        if not self._exists():
            return Cleared()
        self._create()  # The first ingest may have been killed while it did this.
        return vacuum(self._folder)

    def compact(self, runner: TaskRunner) -> Compacted:
        """Rewrite the snapshots whose chunks hold dead values."""
        from tensorql.store.compaction import Compacted, compact

        # Chunks are linked only in a local store, and only there can a rewrite yield to a `drop`.
        return compact(self._folder, runner) if not self.remote and self._exists() else Compacted()

    def footprint(self, name: str) -> Footprint:
        """Return where a snapshot's values lie in shared chunks. Take it before the snapshot goes."""
        from tensorql.store.occupancy import Footprint

        return Footprint(self._folder, name)

    def check_known(self, name: str) -> None:
        if not self._exists() or name not in self:
            raise self._unknown(name)

    def _open(self, name: str, thorough: bool) -> Snapshot:
        manifest = self._manifest(name)
        if thorough:
            manifest.check_metadata()
        return manifest.snapshot()

    def _manifest(self, name: str) -> Manifest:
        from tensorql.store.reader import Manifest

        try:
            exists = self._exists()
        except TensorQLError as error:
            raise TensorQLError(
                f"cannot open snapshot '{name}': {error.message}", None, error.hints
            ) from error
        record = read_record(self._folder, name) if exists else None
        if record is None:
            raise self._unknown(name)
        return Manifest.read(self._folder, record, self._pins)

    def _unknown(self, name: str) -> TensorQLError:
        message = f"the store '{self.location}' has no snapshot '{name}'"
        return TensorQLError(message, hints=did_you_mean(name, self.names()))

    def _description(self, name: str) -> dict[str, Any] | None:
        try:
            record = read_record(self._folder, name)
        except DamagedError:
            return {"name": name, "source": "(damaged)"}
        return vars(record) if record else None

    def _exists(self) -> bool:
        """Return False if a store could be made here. Raise if something else is here."""
        root = self._folder.read(METADATA)
        if root is None:
            if all(DRAFT_FILE.fullmatch(entry) for entry in self._folder.entries("")):
                return False
            root = self._folder.read(METADATA)  # Another process may be creating it.
        marker = attributes_of(root or b"").get("tensorql")
        version = marker.get("format") if isinstance(marker, dict) else None
        if type(version) is not int or version < 1:
            raise TensorQLError(
                f"'{self.location}' is not a TensorQL store, or its {METADATA} is damaged",
                hints=["a new store needs an empty folder, or a path that does not exist yet"],
            )
        if version > FORMAT:
            raise TensorQLError(
                f"the store '{self.location}' has format {version}, and this TensorQL reads up to {FORMAT}",
                hints=["upgrade TensorQL"],
            )
        return True

    def _create(self) -> None:
        groups = {"": {"tensorql": {"format": FORMAT}}, NAMES: {}, SNAPSHOTS: {}}
        for group, attributes in groups.items():
            key = f"{group}/{METADATA}".lstrip("/")
            if self._folder.modified(key) is None:
                self._folder.make(group)
                self._folder.put(key, group_metadata(attributes), exclusive=True)
