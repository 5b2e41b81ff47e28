"""The states that a connection has computed, so that a refined query or the next gate reads nothing."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from tensorql.aggregations.aggregation import AggregateState
from tensorql.core.dtypes import Array
from tensorql.core.units import MIB
from tensorql.planner.nodes import LogicalGate, LogicalPlan, SnapshotNode

_CAPACITY = 64 * MIB
_MAX_ENTRIES = 1024


@dataclass(eq=False)
class CacheEntry:
    """The state of one aggregation, for one snapshot or join."""

    done: Array
    """Whether each row has been aggregated."""
    state: AggregateState | None = None

    @property
    def nbytes(self) -> int:
        return self.done.nbytes + (self.state.data.nbytes + self.state.ids.nbytes if self.state else 0)

    def add(self, rows: Array, state: AggregateState) -> None:
        if self.state is not None:
            state = AggregateState.joined([self.state, state])
        done = self.done.copy()
        done[rows] = True
        # One statement, so that Ctrl-C cannot leave rows that are counted twice or not at all.
        self.state, self.done = state.by_id(), done


@dataclass(frozen=True, eq=False)
class CacheSlot:
    """Where one call of a request is kept. Statistics belong to their snapshot, not to a pair."""

    entry: CacheEntry
    own_rows: Array | None
    """From the join's rows to the snapshot's; None if the entry is the join's."""

    def rows(self, rows: Array) -> Array:
        return rows if self.own_rows is None else self.own_rows[rows]


@dataclass
class StateCache:
    entries: dict[Hashable, CacheEntry] = field(default_factory=dict)
    """Least recently used first."""

    def entry(self, key: Hashable, n_rows: int) -> CacheEntry:
        found = self.entries.pop(key, None) or CacheEntry(np.zeros(n_rows, bool))
        self.entries[key] = found
        return found

    def refresh_for_gates(self, plans: Iterable[LogicalPlan], fresh: set[bytes]) -> None:
        """Forget the files that gates are about to judge, except the `fresh` ones that this script has read.

        Size and times do not show that a file is unchanged: a write through a memory map leaves them alone.
        """
        stale: set[bytes] = set()
        for nodes in (list(plan.root.walk()) for plan in plans):
            if any(isinstance(node, LogicalGate) for node in nodes):
                identities = (node.snapshot.identity for node in nodes if isinstance(node, SnapshotNode))
                stale.update(_files_in(tuple(identities)))
        if stale := stale - fresh:
            self.entries = {k: entry for k, entry in self.entries.items() if stale.isdisjoint(_files_in(k))}
            fresh |= stale

    def trim(self) -> None:
        """Called between scripts. Within one, gates reuse all that earlier ones read, budget permitting."""
        held = sum(entry.nbytes for entry in self.entries.values())
        while held > _CAPACITY or len(self.entries) > _MAX_ENTRIES:
            held -= self.entries.pop(next(iter(self.entries))).nbytes


def _files_in(identity: Hashable) -> Iterator[bytes]:
    """An identity is nested tuples, in which each source that is read in place is a digest."""
    if isinstance(identity, bytes):
        yield identity
    elif isinstance(identity, tuple):
        for part in identity:
            yield from _files_in(part)
