"""The partials behind `hist`, `heatmap` and `worst`."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tensorql.aggregations import compiled
from tensorql.aggregations.aggregation import AggregateState, Aggregation, KnownBlocks, Tally, by_cell
from tensorql.aggregations.batch import SIDES, Batch, Segments, SideName, either, without
from tensorql.aggregations.differences import Differences
from tensorql.core.boxes import BLOCK
from tensorql.core.dtypes import Array

_STRETCH = 512


def bin_edges(low: float, high: float, n_bins: int) -> Array:
    share = np.arange(n_bins + 1) / n_bins
    edges = (
        np.linspace(low, high, n_bins + 1) if np.isfinite(high - low) else low * (1 - share) + high * share
    )
    return np.maximum.accumulate(edges)


@dataclass(frozen=True, eq=False)
class Bins(Tally):
    """Counts of one side's values, or of |d|, in equal bins between each id's bounds."""

    side: SideName | None
    n_bins: int
    bounds: dict[int, tuple[float, float]]
    SHAREABLE = False

    @property
    def only_side(self) -> SideName | None:
        return self.side

    def reduce_compiled(self, batch: Batch) -> AggregateState | None:
        if batch.masked is not None or len(batch.ids) * self.n_bins > BLOCK:
            return None
        rows, which = np.unique(batch.ids, return_inverse=True)
        edges = np.array([bin_edges(*self.bounds[row], self.n_bins) for row in rows.tolist()])[which]
        sides = [batch.side(self.side or name) for name in SIDES]
        counts = compiled.run("bins", sides, batch.segments, self.n_bins, edges, self.side is None)
        if counts is None or np.isnan(counts[:, 0]).any():
            return None
        segment, cell = np.nonzero(counts)
        return self.state_of(batch.ids[segment], {"cell": cell, "count": counts[segment, cell]})

    def reduce(self, batch: Batch) -> AggregateState:
        values, left_out = batch.abs_d if self.side is None else batch.side(self.side).real, batch.masked
        if self.side is None:
            left_out = either(batch.excluded, batch.unmatched)
        else:
            left_out = either(left_out, batch.side(self.side).nonfinite)
        parts = zip(batch.ids.tolist(), np.split(values, batch.segments.starts[1:]))
        cells = [
            np.searchsorted(bin_edges(*self.bounds[row], self.n_bins)[1:-1], part, "right")
            for row, part in parts
        ]
        return self.tally(batch, np.concatenate(cells), left_out)


def cell_edges(size: int, most_cells: int) -> list[int]:
    n_cells = min(size, most_cells)
    return [-(-cell * size // n_cells) for cell in range(n_cells + 1)]


@dataclass(frozen=True)
class Grid(Aggregation):
    """The largest error in each cell of a grid over the last two axes. Cells with no error are left out."""

    height: int
    width: int
    FIELDS = ("cell", "max_d", "n_nonfinite")
    SHORTCUT = True

    def reduce(self, batch: Batch) -> AggregateState:
        position = batch.position(np.arange(batch.segments.size))
        n_rows, n_columns = (batch.segments.spread(sizes) for sizes in batch.planes.T)
        row, column = np.divmod(position, n_columns)
        cell = row % n_rows * np.minimum(n_rows, self.height) // n_rows * self.width
        cell += column * np.minimum(n_columns, self.width) // n_columns
        runs = Segments(np.union1d(Segments.of_equal(cell).starts, batch.segments.starts), len(cell))
        fields = {
            "cell": cell[runs.starts],
            "max_d": runs.max(batch.abs_d),
            "n_nonfinite": runs.count(batch.unmatched),
        }
        found = self.state_of(batch.ids[batch.segments.containing(runs.starts)], fields)
        return self.merge([found.take(np.flatnonzero(found.data[:, 1:].any(1)))])

    def from_blocks(self, blocks: KnownBlocks) -> AggregateState:
        return self.merge([])

    def merge_sorted(self, state: AggregateState) -> AggregateState:
        ordered, groups = by_cell(state)
        cell, max_d, n_nonfinite = ordered.data.T
        fields = {
            "cell": cell[groups.starts],
            "max_d": groups.max(max_d),
            "n_nonfinite": groups.sum(n_nonfinite),
        }
        return self.state_of(ordered.ids[groups.starts], fields)


@dataclass(frozen=True)
class TopK(Aggregation):
    """The `count` largest errors over all ids; unmatched NaN and inf come first."""

    count: int
    FIELDS = ("unmatched", "abs_err", "position", "ref_value", "ref_rest", "act_value", "act_rest")
    SHAREABLE = False
    SHORTCUT = True

    def reduce_compiled(self, batch: Batch) -> AggregateState | None:
        """The largest errors lie in the stretches with the largest maxima, so only those are ranked."""
        if batch.masked is not None or self.count * _STRETCH > BLOCK:
            return None
        size, fields = batch.segments.size, Differences.FIELDS
        stretches = Segments(np.union1d(batch.segments.starts, np.arange(0, size, _STRETCH)), size)
        found = compiled.run("differences", [batch.ref, batch.act], stretches, fields, np.inf, 0.0)
        if found is None or np.isnan(found[:, 0]).any():
            return None
        ids = batch.ids[batch.segments.containing(stretches.starts)]
        best = np.sort(np.lexsort([ids, -found[:, fields.index("max_d")]])[: self.count])
        return self.reduce(batch.within(stretches.starts[best], stretches.lengths[best]))

    def reduce(self, batch: Batch) -> AggregateState:
        error = without(np.minimum(batch.abs_d, np.finfo(float).max), batch.unmatched, np.inf)
        at = np.flatnonzero(error)
        if len(at) > self.count:
            bar = np.partition(error[at], -self.count)[-self.count]
            at = np.flatnonzero(error >= bar)
            ids = batch.ids[batch.segments.containing(at)]
            at = at[np.lexsort([ids, -error[at]])[: self.count]]
        columns = (error[at] == np.inf, batch.abs_d[at], batch.position(at))
        columns += (*batch.ref.elements(at), *batch.act.elements(at))  # type: ignore[assignment]
        return self.state_of(batch.ids[batch.segments.containing(at)], dict(zip(self.FIELDS, columns)))

    def from_blocks(self, blocks: KnownBlocks) -> AggregateState:
        return self.merge([])

    def ranking(self, state: AggregateState) -> Array:
        unmatched, error, position = state.data[:, :3].T
        return np.lexsort([position, state.ids, -error, -unmatched])

    def merge_sorted(self, state: AggregateState) -> AggregateState:
        return state.take(np.sort(self.ranking(state)[: self.count]))
