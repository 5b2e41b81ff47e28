"""The states that a connection has computed, so that a refined query or the next gate reads nothing."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from tensorql.aggregations.aggregation import AggregateState
from tensorql.core.dtypes import Array
from tensorql.core.units import MIB

_CAPACITY = 64 * MIB
_MAX_ENTRIES = 1024


@dataclass(eq=False)
class Entry:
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
class Slot:
    """Where one call of a request is kept. Statistics belong to their snapshot, not to a pair."""

    entry: Entry
    own_rows: Array | None
    """From the join's rows to the snapshot's; None if the entry is the join's."""

    def rows(self, rows: Array) -> Array:
        return rows if self.own_rows is None else self.own_rows[rows]


@dataclass
class StateCache:
    entries: dict[Hashable, Entry] = field(default_factory=dict)
    """Least recently used first."""

    def entry(self, key: Hashable, n_rows: int) -> Entry:
        found = self.entries.pop(key, None) or Entry(np.zeros(n_rows, bool))
        self.entries[key] = found
        return found

    def trim(self) -> None:
        """Called between scripts: within one, every gate may count on what an earlier one read."""
        held = sum(entry.nbytes for entry in self.entries.values())
        while held > _CAPACITY or len(self.entries) > _MAX_ENTRIES:
            held -= self.entries.pop(next(iter(self.entries))).nbytes
