"""The elements behind `worst`."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from tensorql.aggregations.aggregation import AggregateState, Aggregation, KnownBlocks
from tensorql.aggregations.batch import Batch, Segments, without
from tensorql.aggregations.compiled import KernelCall
from tensorql.core.boxes import BLOCK, ragged
from tensorql.core.dtypes import Array

_STRETCH = 512


@dataclass(frozen=True)
class TopK(Aggregation):
    """The `count` largest errors over all ids; unmatched NaN and inf come first."""

    count: int
    FIELDS = ("unmatched", "abs_err", "position", "ref_value", "ref_rest", "act_value", "act_rest")
    SHAREABLE = False
    SHORTCUT = True

    def reduce_compiled(self, batch: Batch) -> AggregateState | None:
        """The largest errors lie in the stretches with the largest maxima, so only those are ranked."""
        if self.count * _STRETCH > BLOCK:
            return None
        segment, within = ragged(-(-batch.segments.lengths // _STRETCH))
        stretches = Segments(batch.segments.starts[segment] + within * _STRETCH, batch.segments.size)
        call = KernelCall("max_error", batch.layout(stretches), fields=("max",))
        if call.run(replace(batch, segments=stretches, ids=call.layout.ids)):
            return None
        best = np.sort(np.lexsort([call.layout.ids, -call.out[:, 0]])[: self.count])
        return self.reduce(batch.within(stretches.starts[best], stretches.lengths[best]))

    def reduce(self, batch: Batch) -> AggregateState:
        error = without(np.minimum(batch.abs_d, np.finfo(float).max), batch.unmatched, np.inf)
        at = self.eligible(batch, np.flatnonzero(error))
        if len(at) > self.count:
            bar = np.partition(error[at], -self.count)[-self.count]
            at = at[error[at] >= bar]
            ids = batch.ids[batch.segments.containing(at)]
            at = at[np.lexsort([ids, -error[at]])[: self.count]]
        columns = (error[at] == np.inf, batch.abs_d[at], batch.position(at))
        columns += (*batch.ref.elements(at), *batch.act.elements(at))  # type: ignore[assignment]
        return self.state_of(batch.ids[batch.segments.containing(at)], dict(zip(self.FIELDS, columns)))

    def eligible(self, batch: Batch, differing: Array) -> Array:
        """Which of the batch's differing elements may be listed."""
        return differing

    def from_blocks(self, blocks: KnownBlocks) -> AggregateState:
        return self.merge([])

    def ranking(self, state: AggregateState) -> Array:
        unmatched, error, position = state.data[:, :3].T
        return np.lexsort([position, state.ids, -error, -unmatched])

    def merge_sorted(self, state: AggregateState) -> AggregateState:
        return state.take(np.sort(self.ranking(state)[: self.count]))
