"""`Bins` gathers the counts behind `hist`."""

from __future__ import annotations

import numpy as np

from tensorql.aggregations.aggregation import AggregateState, Tally
from tensorql.aggregations.batch import SIDES, Batch, Layout, SideName, either
from tensorql.aggregations.kernels.call import KernelCall
from tensorql.aggregations.kernels.constants import BIN_COPIES
from tensorql.core.boxes import BLOCK
from tensorql.core.dtypes import Array
from tensorql.core.records import dataclass

_MOST_COUNTERS = 8 * BLOCK
_LEAST_STEP_IN_ULPS = 64


def bin_edges(low: float, high: float, n_bins: int) -> Array:
    if np.isfinite(high - low):
        edges = np.linspace(low, high, n_bins + 1)
    else:
        share = np.arange(n_bins + 1) / n_bins
        edges = low * (1 - share) + high * share
    return np.maximum.accumulate(edges)


@dataclass(frozen=True, eq=False)
class Bins(Tally):
    """`Bins` counts one side's values, or |d| from 0 up, in equal bins between each id's bounds."""

    side: SideName | None
    n_bins: int
    bounds: dict[int, tuple[float, float]]
    SHAREABLE = False

    @property
    def only_side(self) -> SideName | None:
        return self.side

    def kernel(self, layout: Layout) -> KernelCall | None:
        if max(len(layout.ids), BIN_COPIES) * self.n_bins > _MOST_COUNTERS:
            return None
        rows, which = np.unique(layout.ids, return_inverse=True)
        low, high = np.array([self.bounds[row] for row in rows.tolist()], float)[which].T
        step = (high - low) / self.n_bins
        distinct = step > _LEAST_STEP_IN_ULPS * np.spacing(np.maximum(np.abs(low), np.abs(high)))
        distinct &= np.isfinite(step)
        arrays: dict[str, Array | float] = {
            "low": low,
            "step": np.where(low == high, 1.0, np.where(distinct, step, 0.0)),  # 0 leaves it to numpy.
            "n_bins": self.n_bins,
            "table": np.zeros((self.n_bins + 1) * BIN_COPIES, np.int32),
            "counts": np.zeros((len(layout.ids), self.n_bins), np.int32),
        }
        return KernelCall("bins", layout, arrays, sides=[self.side] if self.side else SIDES)

    def from_kernel(self, call: KernelCall) -> AggregateState:
        counts = call.arrays["counts"]
        segment, cell = np.nonzero(counts * ~call.refused[:, None])
        return self.state_of(call.layout.ids[segment], {"cell": cell, "count": counts[segment, cell]})

    def reduce(self, batch: Batch) -> AggregateState:
        values = batch.abs_d if self.side is None else batch.side(self.side).real
        if self.side is None:
            left_out = either(batch.excluded, batch.unmatched)
        else:
            left_out = either(batch.masked, batch.side(self.side).nonfinite)
        parts = zip(batch.ids.tolist(), np.split(values, batch.segments.starts[1:]))
        cells = [
            np.searchsorted(bin_edges(*self.bounds[row], self.n_bins)[1:-1], part, "right")
            for row, part in parts
        ]
        return self.tally(batch, np.concatenate(cells), left_out)
