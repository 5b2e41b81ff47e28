"""This finds the snapshots whose chunks hold dead values, and has them rewritten."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import field

from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.core.task import TaskRunner
from tensorql.store.arrays import GoneError
from tensorql.store.folder import Folder
from tensorql.store.layout import METADATA, SNAPSHOTS, snapshot_key
from tensorql.store.leases import Pins, try_lock
from tensorql.store.names import NameRecord, list_names, read_record
from tensorql.store.occupancy import Holding, Occupancy, holdings_of
from tensorql.store.pools import Pool, connected
from tensorql.store.reader import Manifest
from tensorql.store.rewrite import Member, rewrite
from tensorql.store.vacuum import Cleared, delete_snapshot

_ROUNDS = 8
"""A round is repeated after it finds damage, or another process changes a name."""


@dataclass
class Compacted:
    rewritten: set[str] = field(default_factory=set)
    nbytes: int = 0
    in_use: int = 0
    """`in_use` counts the old snapshots that stay for now, because another process reads them."""
    unreadable: dict[str, str] = field(default_factory=dict)
    """`unreadable` holds the snapshots that were left alone, each with the reason."""
    unfinished: bool = False


@dataclass(frozen=True, eq=False)
class _Surveyed:
    """`_Surveyed` holds what is needed of a snapshot to judge it. It keeps no file open."""

    record: NameRecord
    holdings: list[Holding]
    rewritten_before: list[str]
    audience: Hashable

    def ties(self) -> Iterator[Hashable]:
        ids = [self.record.id, *self.rewritten_before]
        files = [file for holding in self.holdings for file in holding.files]
        return ((self.audience, tie) for tie in [*ids, *files])


def compact(folder: Folder, runner: TaskRunner) -> Compacted:
    # Two vacuums at once could each rewrite half of a family, and so end its sharing.
    with try_lock(folder, f"{SNAPSHOTS}/{METADATA}") as locked:
        if locked is False:
            return Compacted(unfinished=True)
        compacted = Compacted()
        families = _families_to_rewrite(folder, compacted)
        if not families:
            return compacted
        size = _size(folder)
        for _ in range(_ROUNDS):
            for family in families:
                _rewrite_family(folder, family, runner, compacted)
            families = _families_to_rewrite(folder, compacted)
            if not families:
                break
        compacted.unfinished = bool(families)
        compacted.nbytes = max(0, size - _size(folder))
        return compacted


def _families_to_rewrite(folder: Folder, compacted: Compacted) -> list[list[_Surveyed]]:
    """A family is the snapshots that share chunks, directly or through others."""
    surveyed = list(_survey(folder, compacted))
    groups = connected([snapshot.ties() for snapshot in surveyed])
    families = ([surveyed[position] for position in group] for group in groups)
    return [family for family in families if _needs_rewriting(family)]


def _survey(folder: Folder, compacted: Compacted) -> Iterator[_Surveyed]:
    for name in list_names(folder):
        if name in compacted.unreadable:
            continue
        with _noting_failure(name, compacted), closing(Pins()) as pins:
            if record := read_record(folder, name):
                manifest = Manifest.read(folder, record, pins)
                audience = folder.access(snapshot_key(record.id)).audience
                holdings = holdings_of(manifest, folder.identity)
                yield _Surveyed(record, holdings, manifest.rewritten_before, audience)


def _needs_rewriting(family: list[_Surveyed]) -> bool:
    ids = {snapshot.record.id for snapshot in family}
    if any(ids.intersection(snapshot.rewritten_before) for snapshot in family):
        return True  # A vacuum stopped halfway, and the two halves have yet to share their values again.
    holdings = [holding for snapshot in family for holding in snapshot.holdings]
    groups = connected([holding.files for holding in holdings])
    return any(_is_wasteful([holdings[position] for position in group]) for group in groups)


def _is_wasteful(holdings: list[Holding]) -> bool:
    """Tell whether these arrays, which share chunks, hold dead values or much padding."""
    occupancy = Occupancy(holdings)
    if not any(map(occupancy.unused_bytes, occupancy.chunks)):
        return False
    pool = Pool(holdings, [holding.places() for holding in holdings])
    is_roomy = pool.is_roomy(len(occupancy.chunks), holdings[0].chunk)
    return is_roomy or any(map(occupancy.holds_dead_values, occupancy.chunks))


def _rewrite_family(
    folder: Folder, family: list[_Surveyed], runner: TaskRunner, compacted: Compacted
) -> None:
    with closing(Pins()) as pins:
        members = []
        verified: set[Hashable] = set()
        for snapshot in family:
            with _noting_failure(snapshot.record.name, compacted):
                members.append(Member.checked(folder, snapshot.record, pins, runner, verified))
        if len(members) < len(family):
            return  # The next round judges the rest afresh.
        with closing(rewrite(folder, members, runner)) as superseded:
            for record in superseded:
                cleared = Cleared()
                delete_snapshot(folder, record.id, cleared)
                compacted.rewritten.add(record.name)
                compacted.in_use += cleared.in_use


@contextmanager
def _noting_failure(name: str, compacted: Compacted) -> Iterator[None]:
    try:
        yield
    except GoneError:
        pass  # Another process has dropped or replaced it.
    except TensorQLError as error:
        compacted.unreadable[name] = error.message


def _size(folder: Folder) -> int:
    """Return the bytes in the snapshots' files, with each file counted once."""
    sizes = {}
    for key, size in folder.files(SNAPSHOTS).items():
        with suppress(TensorQLError):
            sizes[folder.identity(key)] = size
    return sum(sizes.values())
