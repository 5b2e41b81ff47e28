"""This deletes the snapshots that no name points to."""

from __future__ import annotations

import posixpath
from contextlib import suppress

from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.store.folder import Folder
from tensorql.store.layout import DRAFT_FILE, ID, METADATA, NAMES, SNAPSHOT_FILE, SNAPSHOTS, snapshot_key
from tensorql.store.leases import LEASE_SUFFIX, revoke_lease, unread
from tensorql.store.names import DamagedError, list_names, name_group, name_of, read_record
from tensorql.store.swap import cancel_swaps


@dataclass
class Cleared:
    removed: int = 0
    nbytes: int = 0
    in_use: int = 0
    """`in_use` counts the snapshots without a name that stay, because they are being written or read."""


def delete_snapshot(folder: Folder, snapshot_id: str, cleared: Cleared) -> None:
    """Delete a snapshot that no name points to, and none ever will."""
    group = snapshot_key(snapshot_id)
    with unread(folder, snapshot_id) as free:
        if not free:
            cleared.in_use += 1
            return
        found = folder.files(group)
        ours = [key for key in found if SNAPSHOT_FILE.fullmatch(key.removeprefix(f"{group}/"))]
        freed = sum(found[key] for key in ours if not folder.is_linked(key))
        # The manifest goes first, so that nobody opens what is half deleted.
        folder.remove(sorted(ours, key=lambda key: key != f"{group}/{METADATA}"))
    folder.prune(group)
    cleared.removed += bool(ours)
    cleared.nbytes += freed


def vacuum(folder: Folder) -> Cleared:
    # A writer takes its lease before it makes its group, and releases it after it writes its name. So
    # looking at groups, then leases, then names never mistakes a live or finished ingest for a dead one.
    stems = {entry.removesuffix(LEASE_SUFFIX) for entry in folder.entries(SNAPSHOTS)}
    ids = sorted(filter(ID.fullmatch, stems))
    unleased = [snapshot_id for snapshot_id in ids if revoke_lease(folder, snapshot_id)]
    named = _named_ids(folder)
    cleared = Cleared(in_use=len(set(ids) - set(unleased) - named))
    for snapshot_id in unleased:
        if snapshot_id not in named:
            delete_snapshot(folder, snapshot_id, cleared)
    if not folder.remote:
        committed = (snapshot_key(snapshot_id) for snapshot_id in unleased if snapshot_id in named)
        for group in ("", NAMES, SNAPSHOTS, *committed):
            with suppress(TensorQLError):  # A snapshot may be private to another user.
                _remove_drafts(folder, group)
    for name in filter(None, map(name_of, folder.entries(NAMES))):
        cancel_swaps(folder, name)
        folder.prune(name_group(name))
    return cleared


def _remove_drafts(folder: Folder, group: str) -> None:
    entries = folder.entries(group)
    if METADATA in entries:
        folder.remove([posixpath.join(group, entry) for entry in filter(DRAFT_FILE.fullmatch, entries)])


def _named_ids(folder: Folder) -> set[str]:
    try:
        records = [read_record(folder, name) for name in list_names(folder)]
    except DamagedError as error:
        message = f"vacuum cannot tell which files are in use, because {error.message}"
        raise TensorQLError(message, hints=error.hints) from error
    return {record.id for record in records if record}
