"""A connection keeps the states that it has computed, so that a script reads each tensor once."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import field

import numpy as np

from tensorql.aggregations.aggregation import AggregateState
from tensorql.core.dtypes import Array
from tensorql.core.records import dataclass
from tensorql.core.units import MIB

_CAPACITY = 64 * MIB
_MAX_ENTRIES = 1024


@dataclass(eq=False)
class CacheEntry:
    """A `CacheEntry` holds the state of one aggregation, for one snapshot or join."""

    done: Array
    """`done` says whether each row has been aggregated."""
    state: AggregateState | None = None
    earlier: Array | None = None
    """`earlier` says whether each row was read from a file before the script in hand."""

    @property
    def nbytes(self) -> int:
        return self.done.nbytes + (self.state.data.nbytes + self.state.ids.nbytes if self.state else 0)

    def add(self, rows: Array, state: AggregateState) -> None:
        if self.state is not None:
            state = AggregateState.joined([self.state, state])
        done = self.done.copy()
        done[rows] = True
        # One statement, so that Ctrl-C cannot leave rows that are counted twice or not at all.
        self.state = state.by_id()
        self.done = done


@dataclass(frozen=True, eq=False)
class CacheSlot:
    """A slot says where one call of a request is kept. Statistics belong to their snapshot, not to a pair."""

    entry: CacheEntry
    own_rows: Array | None
    """`own_rows` maps the join's rows to the snapshot's. It is None if the entry is the join's."""

    def rows(self, rows: Array) -> Array:
        return rows if self.own_rows is None else self.own_rows[rows]


@dataclass
class StateCache:
    entries: dict[Hashable, CacheEntry] = field(default_factory=dict)
    """The least recently used entry comes first."""
    was_reused: bool = False
    """`was_reused` says whether a scan has taken rows that are `earlier`."""

    def entry(self, key: Hashable, n_rows: int) -> CacheEntry:
        found = self.entries.pop(key, None) or CacheEntry(np.zeros(n_rows, bool))
        self.entries[key] = found
        return found

    def begin(self, keeps_files: bool = False) -> None:
        """Start a script or a query. What came from files is forgotten, or else marked as `earlier`.

        Size and times do not show that a file is unchanged: a write through a memory map leaves them alone.
        """
        self.was_reused = False
        for key in list(filter(_rests_on_a_file, self.entries)):
            if keeps_files:
                self.entries[key].earlier = self.entries[key].done
            else:
                del self.entries[key]
        self.trim()

    def trim(self) -> None:
        """Within a script, statements reuse all that earlier ones read, budget permitting."""
        held = sum(entry.nbytes for entry in self.entries.values())
        while held > _CAPACITY or len(self.entries) > _MAX_ENTRIES:
            held -= self.entries.pop(next(iter(self.entries))).nbytes


def _rests_on_a_file(identity: Hashable) -> bool:
    """An identity is nested tuples, in which each source that is read in place is a digest."""
    if isinstance(identity, tuple):
        return any(map(_rests_on_a_file, identity))
    return isinstance(identity, bytes)
