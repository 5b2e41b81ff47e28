"""A reduction as one record: partials from values or from stored blocks, and their merge."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tensorql.boxes import ragged
from tensorql.dtypes import Array, DType
from tensorql.metrics.piece import Piece, Segments, SideName

Fields = dict[str, Array]


@dataclass(frozen=True, eq=False)
class Partials:
    """Rows of float64 fields, each tagged with the result row that it counts towards."""

    ids: Array
    data: Array

    @staticmethod
    def joined(parts: Sequence[Partials]) -> Partials:
        return Partials(np.concatenate([p.ids for p in parts]), np.concatenate([p.data for p in parts]))

    def take(self, which: Array | slice) -> Partials:
        return Partials(self.ids[which], self.data[which])

    def by_id(self) -> Partials:
        """Sorted, with the rows of one id in the order they had."""
        unsorted = (self.ids[1:] < self.ids[:-1]).any()
        return self.take(np.argsort(self.ids, kind="stable")) if unsorted else self

    def gather(self, wanted: Array) -> Partials:
        """The rows of each wanted id, tagged with that id's position in `wanted`. Needs sorted ids."""
        first, stop = np.searchsorted(self.ids, wanted), np.searchsorted(self.ids, wanted, "right")
        place, within = ragged(stop - first)
        return Partials(place, self.data[first[place] + within])


@dataclass(frozen=True, eq=False)
class KnownBlocks:
    """Blocks that need no reading, as ingest described them."""

    ids: Array
    positions: Array
    digests: Array
    summaries: Array


def pack(names: Sequence[str], n_rows: int, fields: Mapping[str, Array]) -> Array:
    """A matrix with these columns; those not given are zero."""
    data = np.zeros((n_rows, len(names)))
    for name, values in fields.items():
        data[:, names.index(name)] = values
    return data


class Reducer(ABC):
    """Subclasses are frozen dataclasses: equal reducers share their partials. A row of zeros is empty."""

    FIELDS: ClassVar[tuple[str, ...]]
    SHORTCUT: ClassVar[bool] = False
    SHAREABLE: ClassVar[bool] = True
    """Whether an id's partials depend on its own values alone, so that they can be cached."""
    NEEDS_BLOCKS: ClassVar[bool] = False
    """Whether segments must be whole blocks rather than tiles."""

    @property
    def only_side(self) -> SideName | None:
        """The one side that it looks at, if it compares nothing."""
        return None

    def has_shortcut(self, dtype: DType) -> bool:
        """Whether `from_blocks` serves: any block of `only_side`, else finite ones that match."""
        return self.SHORTCUT

    @abstractmethod
    def reduce(self, piece: Piece) -> Partials:
        """For a piece of up to one block's worth of elements."""

    def reduce_compiled(self, piece: Piece) -> Partials | None:
        """`reduce` of a piece of many blocks, if a kernel can do all of it."""
        return None

    @abstractmethod
    def combine(self, partials: Partials) -> Partials:
        """Merge what belongs together. The input and the output are sorted by id."""

    def from_blocks(self, blocks: KnownBlocks) -> Partials:
        return self.partials(blocks.ids, {})

    def partials(self, ids: Array, fields: Mapping[str, Array]) -> Partials:
        return Partials(ids, pack(self.FIELDS, len(ids), fields))

    def fields(self, data: Array) -> Fields:
        return dict(zip(self.FIELDS, data.T))

    def merge(self, parts: Sequence[Partials]) -> Partials:
        """All of `parts` combined, in the order given."""
        if not any(len(part.ids) for part in parts):
            return self.partials(np.zeros(0, np.int64), {})
        with np.errstate(all="ignore"):
            return self.combine(Partials.joined(parts).by_id())


class RowReducer(Reducer):
    """A reducer with one partial for each segment, which merge into one for each id."""

    @abstractmethod
    def with_numpy(self, piece: Piece) -> Fields:
        """Handles everything, and is the oracle of `with_numba`."""

    def with_numba(self, piece: Piece) -> Array | None:
        """The common case, faster. A segment that needs `with_numpy` has NaN in its first field."""
        return None

    @abstractmethod
    def combine_groups(self, fields: Fields, groups: Segments) -> Fields: ...

    def reduce_compiled(self, piece: Piece) -> Partials | None:
        data = self.with_numba(piece) if piece.masked is None else None
        return None if data is None or np.isnan(data[:, 0]).any() else Partials(piece.ids, data)

    def reduce(self, piece: Piece) -> Partials:
        data = self.with_numba(piece) if piece.compiled and piece.masked is None else None
        if data is None:
            return self.partials(piece.ids, self.with_numpy(piece))
        if (redo := np.isnan(data[:, 0])).any():
            data[redo] = pack(self.FIELDS, len(data), self.with_numpy(piece))[redo]
        return Partials(piece.ids, data)

    def combine(self, partials: Partials) -> Partials:
        groups = Segments.of_equal(partials.ids)
        alone = groups.lengths == 1
        if alone.all():
            return partials
        merged = self.partials(
            partials.ids[groups.starts], self.combine_groups(self.fields(partials.data), groups)
        )
        merged.data[alone] = partials.data[groups.starts[alone]]  # Not rounded again for a neighbour's sake.
        return merged


class Tally(Reducer):
    """Counts in numbered cells, of which only those in use are kept."""

    FIELDS: ClassVar[tuple[str, ...]] = ("cell", "count")

    def tally(self, piece: Piece, cells: Array, left_out: Array | None) -> Partials:
        """Count the elements of `piece` by their integer `cells`."""
        low, span = cells.min(), cells.max() - cells.min() + 1
        keys = piece.segments.spread(np.arange(len(piece.ids)) * span - low) + cells
        keys = keys if left_out is None else keys[~left_out]
        if len(piece.ids) * span <= 4 * len(cells):
            counts = np.bincount(keys)
            keys = np.flatnonzero(counts)
            counts = counts[keys]
        else:
            keys, counts = np.unique(keys, return_counts=True)
        return self.partials(piece.ids[keys // span], {"cell": keys % span + low, "count": counts})

    def combine(self, partials: Partials) -> Partials:
        ordered, groups = by_cell(partials)
        cell, count = ordered.data.T
        return self.partials(
            ordered.ids[groups.starts], {"cell": cell[groups.starts], "count": groups.sum(count)}
        )


def by_cell(partials: Partials) -> tuple[Partials, Segments]:
    """Sorted by id and first field, with the runs in which both agree."""
    ordered = partials.take(np.lexsort([partials.data[:, 0], partials.ids]))
    return ordered, Segments.of_equal(ordered.ids, ordered.data[:, 0])
