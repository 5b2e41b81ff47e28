"""The partials behind `hist`, `heatmap` and `worst`."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tensorql.boxes import BLOCK
from tensorql.dtypes import Array
from tensorql.metrics import compiled
from tensorql.metrics.differences import Differences
from tensorql.metrics.piece import SIDES, Piece, Segments, SideName, either, without
from tensorql.metrics.reducer import KnownBlocks, Partials, Reducer, Tally, by_cell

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

    def reduce_compiled(self, piece: Piece) -> Partials | None:
        if piece.masked is not None or len(piece.ids) * self.n_bins > BLOCK:
            return None
        rows, which = np.unique(piece.ids, return_inverse=True)
        edges = np.array([bin_edges(*self.bounds[row], self.n_bins) for row in rows.tolist()])[which]
        sides = [piece.side(self.side or name) for name in SIDES]
        counts = compiled.run("bins", sides, piece.segments, self.n_bins, edges, self.side is None)
        if counts is None or np.isnan(counts[:, 0]).any():
            return None
        segment, cell = np.nonzero(counts)
        return self.partials(piece.ids[segment], {"cell": cell, "count": counts[segment, cell]})

    def reduce(self, piece: Piece) -> Partials:
        values, left_out = piece.abs_d if self.side is None else piece.side(self.side).real, piece.masked
        if self.side is None:
            left_out = either(piece.excluded, piece.unmatched)
        else:
            left_out = either(left_out, piece.side(self.side).nonfinite)
        parts = zip(piece.ids.tolist(), np.split(values, piece.segments.starts[1:]))
        cells = [
            np.searchsorted(bin_edges(*self.bounds[row], self.n_bins)[1:-1], part, "right")
            for row, part in parts
        ]
        return self.tally(piece, np.concatenate(cells), left_out)


def cell_edges(size: int, most_cells: int) -> list[int]:
    n_cells = min(size, most_cells)
    return [-(-cell * size // n_cells) for cell in range(n_cells + 1)]


@dataclass(frozen=True)
class Grid(Reducer):
    """The largest error in each cell of a grid over the last two axes. Cells with no error are left out."""

    height: int
    width: int
    FIELDS = ("cell", "max_d", "n_nonfinite")
    SHORTCUT = True

    def reduce(self, piece: Piece) -> Partials:
        position = piece.position(np.arange(piece.segments.size))
        n_rows, n_columns = (piece.segments.spread(sizes) for sizes in piece.planes.T)
        row, column = np.divmod(position, n_columns)
        cell = row % n_rows * np.minimum(n_rows, self.height) // n_rows * self.width
        cell += column * np.minimum(n_columns, self.width) // n_columns
        runs = Segments(np.union1d(Segments.of_equal(cell).starts, piece.segments.starts), len(cell))
        fields = {
            "cell": cell[runs.starts],
            "max_d": runs.max(piece.abs_d),
            "n_nonfinite": runs.count(piece.unmatched),
        }
        found = self.partials(piece.ids[piece.segments.containing(runs.starts)], fields)
        return self.merge([found.take(np.flatnonzero(found.data[:, 1:].any(1)))])

    def from_blocks(self, blocks: KnownBlocks) -> Partials:
        return self.merge([])

    def combine(self, partials: Partials) -> Partials:
        ordered, groups = by_cell(partials)
        cell, max_d, n_nonfinite = ordered.data.T
        fields = {
            "cell": cell[groups.starts],
            "max_d": groups.max(max_d),
            "n_nonfinite": groups.sum(n_nonfinite),
        }
        return self.partials(ordered.ids[groups.starts], fields)


@dataclass(frozen=True)
class Worst(Reducer):
    """The `count` largest errors over all ids; unmatched NaN and inf come first."""

    count: int
    FIELDS = ("unmatched", "abs_err", "position", "ref_value", "ref_rest", "act_value", "act_rest")
    SHAREABLE = False
    SHORTCUT = True

    def reduce_compiled(self, piece: Piece) -> Partials | None:
        """The largest errors lie in the stretches with the largest maxima, so only those are ranked."""
        if piece.masked is not None or self.count * _STRETCH > BLOCK:
            return None
        size, fields = piece.segments.size, Differences.FIELDS
        stretches = Segments(np.union1d(piece.segments.starts, np.arange(0, size, _STRETCH)), size)
        found = compiled.run("differences", [piece.ref, piece.act], stretches, len(fields), np.inf, 0.0)
        if found is None or np.isnan(found[:, 0]).any():
            return None
        ids = piece.ids[piece.segments.containing(stretches.starts)]
        best = np.sort(np.lexsort([ids, -found[:, fields.index("max_d")]])[: self.count])
        return self.reduce(piece.within(stretches.starts[best], stretches.lengths[best]))

    def reduce(self, piece: Piece) -> Partials:
        error = without(np.minimum(piece.abs_d, np.finfo(float).max), piece.unmatched, np.inf)
        at = np.flatnonzero(error)
        if len(at) > self.count:
            bar = np.partition(error[at], -self.count)[-self.count]
            at = np.flatnonzero(error >= bar)
            ids = piece.ids[piece.segments.containing(at)]
            at = at[np.lexsort([ids, -error[at]])[: self.count]]
        columns = (error[at] == np.inf, piece.abs_d[at], piece.position(at))
        columns += (*piece.ref.elements(at), *piece.act.elements(at))  # type: ignore[assignment]
        return self.partials(piece.ids[piece.segments.containing(at)], dict(zip(self.FIELDS, columns)))

    def from_blocks(self, blocks: KnownBlocks) -> Partials:
        return self.merge([])

    def ranking(self, partials: Partials) -> Array:
        unmatched, error, position = partials.data[:, :3].T
        return np.lexsort([position, partials.ids, -error, -unmatched])

    def combine(self, partials: Partials) -> Partials:
        return partials.take(np.sort(self.ranking(partials)[: self.count]))
