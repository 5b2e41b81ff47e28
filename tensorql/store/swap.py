"""This points a name at a rewritten snapshot, unless a `drop` or a `replace` comes first.

A rewrite drafts its record beside the old one, lets the changes that are under way finish, checks the
name, and renames the draft. A change that starts later deletes the draft, and then the rename fails.
So a change never waits for a rewrite, and is never undone by one.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

from tensorql.io.atomic import Draft, write_all
from tensorql.io.permissions import OWNER_ONLY, Access
from tensorql.store.folder import Folder
from tensorql.store.layout import DRAFT_FILE, METADATA, NAMES
from tensorql.store.leases import shared_lock, try_lock
from tensorql.store.names import NameRecord, id_of, name_group, record_key

_LOCK = f"{NAMES}/{METADATA}"
_ATTEMPTS = 100
_PAUSE_SECONDS = 0.01


@contextmanager
def changing_name(folder: Folder, name: str) -> Iterator[str | None]:
    """Write or remove a name record inside this. It yields the id that the name points to."""
    with shared_lock(folder, _LOCK):
        cancel_swaps(folder, name)
        yield id_of(folder, name)


def cancel_swaps(folder: Folder, name: str) -> None:
    if not folder.remote:
        group = name_group(name)
        folder.remove([key for key in folder.files(group) if DRAFT_FILE.fullmatch(key[len(group) + 1 :])])


def swap_record(folder: Folder, old: NameRecord, new: NameRecord) -> bool:
    """In a local store, put `new` in the place of `old`. Return False if `old` is no longer there."""
    path = folder.at(record_key(old.name))
    with folder.writing():
        try:
            access = Access.of(path)
            with closing(Draft(path, mode=OWNER_ONLY)) as draft:
                write_all(draft.descriptor, new.encoded())
                access.give_to(draft.path)
                if not _await_changes(folder) or id_of(folder, old.name) != old.id:
                    return False
                draft.publish()
        except FileNotFoundError:
            return False
    folder.sync(name_group(old.name))
    return True


def _await_changes(folder: Folder) -> bool:
    """Tell whether a moment came at which no name was being changed."""
    for _ in range(_ATTEMPTS):
        with try_lock(folder, _LOCK) as locked:
            if locked is not False:
                return True
        time.sleep(_PAUSE_SECONDS)
    return False
