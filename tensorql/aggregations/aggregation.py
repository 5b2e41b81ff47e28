"""An aggregation makes states from values or from stored blocks, and merges them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from tensorql.aggregations.batch import Batch, Layout, Segments, SideName
from tensorql.aggregations.kernels.call import KernelCall
from tensorql.core.boxes import ragged
from tensorql.core.dtypes import Array, DType
from tensorql.core.records import dataclass

Fields = dict[str, Array]


@dataclass(frozen=True, eq=False)
class AggregateState:
    """A state has rows of float64 fields, each tagged with the result row that it counts towards."""

    ids: Array
    data: Array

    @staticmethod
    def joined(parts: Sequence[AggregateState]) -> AggregateState:
        ids = np.concatenate([part.ids for part in parts])
        data = np.concatenate([part.data for part in parts])
        return AggregateState(ids, data)

    def take(self, which: Array | slice) -> AggregateState:
        return AggregateState(self.ids[which], self.data[which])

    def by_id(self) -> AggregateState:
        """Return the state sorted, with the rows of one id in the order they had."""
        unsorted = (self.ids[1:] < self.ids[:-1]).any()
        return self.take(np.argsort(self.ids, kind="stable")) if unsorted else self

    def gather(self, wanted: Array) -> AggregateState:
        """Return the rows of each wanted id, tagged with that id's position in `wanted`.

        The ids must be sorted.
        """
        if np.array_equal(self.ids, wanted) and (wanted[1:] > wanted[:-1]).all():
            return AggregateState(np.arange(len(wanted)), self.data)
        first = np.searchsorted(self.ids, wanted)
        stop = np.searchsorted(self.ids, wanted, "right")
        place, within = ragged(stop - first)
        return AggregateState(place, self.data[first[place] + within])


@dataclass(frozen=True, eq=False)
class KnownBlocks:
    """`KnownBlocks` are blocks that need no reading, as ingest described them."""

    ids: Array
    positions: Array
    digests: Array
    summaries: Array


def pack(names: Sequence[str], n_rows: int, fields: Mapping[str, Array]) -> Array:
    """Return a matrix with these columns; those not given are zero."""
    data = np.zeros((n_rows, len(names)))
    for name, values in fields.items():
        data[:, names.index(name)] = values
    return data


class Aggregation(ABC):
    """Subclasses are frozen dataclasses: equal aggregations share a state. A row of zeros is empty."""

    FIELDS: ClassVar[tuple[str, ...]]
    SHORTCUT: ClassVar[bool] = False
    SHAREABLE: ClassVar[bool] = True
    """`SHAREABLE` says whether an id's state depends on its own values alone, so that it can be cached."""
    NEEDS_BLOCKS: ClassVar[bool] = False
    """`NEEDS_BLOCKS` says whether segments must be whole blocks rather than tiles."""
    NEEDS_RUNS: ClassVar[bool] = False
    """`NEEDS_RUNS` says whether its kernel needs a layout that is `in_runs`."""

    @property
    def only_side(self) -> SideName | None:
        """Return the one side that it looks at, if it compares nothing."""
        return None

    @property
    def scratch(self) -> int:
        """Return the bytes that a task needs for states that are large. Those are merged in pairs."""
        return 0

    def has_shortcut(self, dtype: DType) -> bool:
        """Tell whether `from_blocks` serves: any block of `only_side`, else finite ones that match."""
        return self.SHORTCUT

    @abstractmethod
    def reduce(self, batch: Batch) -> AggregateState:
        """Return the state of a batch of up to one block's worth of elements."""

    def kernel(self, layout: Layout) -> KernelCall | None:
        """Return the compiled form of `reduce`. `reduce` is its oracle, and takes what it refuses."""
        return None

    def from_kernel(self, call: KernelCall) -> AggregateState:
        """Return the state of the segments that were not refused. By default, each has one record."""
        state = AggregateState(call.layout.ids, call.out)
        return state.take(~call.refused) if call.refused.any() else state

    @abstractmethod
    def merge_sorted(self, state: AggregateState) -> AggregateState:
        """Merge what belongs together. The input and the output are sorted by id."""

    def from_blocks(self, blocks: KnownBlocks) -> AggregateState:
        return self.state_of(blocks.ids, {})

    def state_of(self, ids: Array, fields: Mapping[str, Array]) -> AggregateState:
        return AggregateState(ids, pack(self.FIELDS, len(ids), fields))

    def fields(self, data: Array) -> Fields:
        return dict(zip(self.FIELDS, data.T))

    def merge(self, parts: Sequence[AggregateState]) -> AggregateState:
        """Return all of `parts` combined, in the order given."""
        if not any(len(part.ids) for part in parts):
            return self.state_of(np.zeros(0, np.int64), {})
        with np.errstate(all="ignore"):
            return self.merge_sorted(AggregateState.joined(parts).by_id())


class RowAggregation(Aggregation):
    """A `RowAggregation` is an aggregation with one row of state for each segment.

    Those merge into one for each id.
    """

    @abstractmethod
    def chunk(self, batch: Batch) -> Fields: ...

    @abstractmethod
    def combine(self, fields: Fields, groups: Segments) -> Fields: ...

    def reduce(self, batch: Batch) -> AggregateState:
        return self.state_of(batch.ids, self.chunk(batch))

    def merge_sorted(self, state: AggregateState) -> AggregateState:
        groups = Segments.of_equal(state.ids)
        alone = groups.lengths == 1
        if alone.all():
            return state
        merged = self.state_of(state.ids[groups.starts], self.combine(self.fields(state.data), groups))
        merged.data[alone] = state.data[groups.starts[alone]]  # Not rounded again for a neighbour's sake.
        return merged


class Tally(Aggregation):
    """A tally counts in numbered cells, of which only those in use are kept."""

    FIELDS: ClassVar[tuple[str, ...]] = ("cell", "count")

    def tally(self, batch: Batch, cells: Array, left_out: Array | None) -> AggregateState:
        """Count the elements of `batch` by their integer `cells`."""
        low = cells.min()
        span = cells.max() - cells.min() + 1
        keys = batch.segments.spread(np.arange(len(batch.ids)) * span - low) + cells
        keys = keys if left_out is None else keys[~left_out]
        if len(batch.ids) * span <= 4 * len(cells):
            counts = np.bincount(keys)
            keys = np.flatnonzero(counts)
            counts = counts[keys]
        else:
            keys, counts = np.unique(keys, return_counts=True)
        return self.state_of(batch.ids[keys // span], {"cell": keys % span + low, "count": counts})

    def merge_sorted(self, state: AggregateState) -> AggregateState:
        ordered, groups = by_cell(state)
        cell, count = ordered.data.T
        return self.state_of(
            ordered.ids[groups.starts], {"cell": cell[groups.starts], "count": groups.sum(count)}
        )


def by_cell(state: AggregateState) -> tuple[AggregateState, Segments]:
    """Return the state sorted by id and first field, with the runs in which both agree."""
    ordered = state.take(np.lexsort([state.data[:, 0], state.ids]))
    return ordered, Segments.of_equal(ordered.ids, ordered.data[:, 0])
