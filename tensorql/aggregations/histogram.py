"""The counts behind `hist`."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tensorql.aggregations import compiled
from tensorql.aggregations.aggregation import AggregateState, Tally
from tensorql.aggregations.batch import SIDES, Batch, SideName, either
from tensorql.core.boxes import BLOCK
from tensorql.core.dtypes import Array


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
