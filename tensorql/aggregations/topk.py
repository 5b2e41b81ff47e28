"""`TopK` finds the elements behind `worst`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorql.aggregations.aggregation import AggregateState, Aggregation, KnownBlocks
from tensorql.aggregations.batch import Batch, Layout, without
from tensorql.aggregations.kernels.call import KernelCall
from tensorql.aggregations.kernels.constants import ENTRY
from tensorql.core.dtypes import Array
from tensorql.core.records import dataclass

_MOST_INSERTED = 256  # The kernel's time for each element that it lists grows with the list.
_SCRATCH_PER_ELEMENT = 1200


def severity(batch: Batch) -> Array:
    """Return each element's error. It is infinite only for an unmatched NaN or inf."""
    return without(np.minimum(batch.abs_d, np.finfo(float).max), batch.unmatched, np.inf)


def least(keys: Sequence[Array], count: int) -> Array:
    """Return the `count` rows that sort first by `keys`, in their own order. It takes no sort."""
    chosen = np.zeros(len(keys[0]), bool)
    tied = np.arange(len(chosen))
    for key in keys:
        candidates = key[tied]
        bar = np.partition(candidates, count - 1)[count - 1]
        below = tied[candidates < bar]
        chosen[below] = True
        count -= len(below)
        tied = tied[candidates == bar]
    chosen[tied[:count]] = True
    return np.flatnonzero(chosen)


@dataclass(frozen=True)
class TopK(Aggregation):
    """`TopK` keeps the `count` largest errors over all ids. Unmatched NaN and inf come first."""

    count: int
    FIELDS = ("unmatched", "abs_err", "position", "ref_value", "ref_rest", "act_value", "act_rest")
    SHAREABLE = False
    SHORTCUT = True

    @property
    def scratch(self) -> int:
        return _SCRATCH_PER_ELEMENT * self.count if self.count > _MOST_INSERTED else 0

    def kernel(self, layout: Layout, wanted: Array | bool = True) -> KernelCall | None:
        """`wanted` flags the segments whose elements may be listed."""
        if self.count > _MOST_INSERTED:
            return None
        best = np.zeros((self.count, len(ENTRY)))
        return KernelCall(
            "top_errors", layout, {"id": layout.ids, "wanted": wanted, "count": self.count, "best": best}
        )

    def from_kernel(self, call: KernelCall) -> AggregateState:
        best = call.arrays["best"]
        fields = dict(zip(ENTRY, best[best[:, 0] > 0].T))
        ids = fields.pop("id").astype(np.int64)
        elements = fields.pop("element").astype(np.int64)
        return self.state_of(ids, fields | {"position": call.layout.position(elements)})

    def reduce(self, batch: Batch) -> AggregateState:
        error = severity(batch)
        at = self.eligible(batch, np.flatnonzero(error))
        if len(at) > self.count:
            bar = np.partition(error[at], -self.count)[-self.count]
            at = at[error[at] >= bar]
            ids = batch.ids[batch.segments.containing(at)]
            at = at[least([-error[at], ids], self.count)]
        fields = {
            "unmatched": error[at] == np.inf,
            "abs_err": batch.abs_d[at],
            "position": batch.position(at),
        }
        fields["ref_value"], fields["ref_rest"] = batch.ref.elements(at)
        fields["act_value"], fields["act_rest"] = batch.act.elements(at)
        return self.state_of(batch.ids[batch.segments.containing(at)], fields)

    def eligible(self, batch: Batch, differing: Array) -> Array:
        """Return those of the batch's differing elements that may be listed."""
        return differing

    def from_blocks(self, blocks: KnownBlocks) -> AggregateState:
        return self.merge([])

    def sort_keys(self, state: AggregateState) -> list[Array]:
        unmatched, error, position = state.data[:, :3].T
        return [-unmatched, -error, state.ids, position]

    def ranking(self, state: AggregateState) -> Array:
        return np.lexsort(self.sort_keys(state)[::-1])

    def merge_sorted(self, state: AggregateState) -> AggregateState:
        if len(state.ids) <= self.count:
            return state
        return state.take(least(self.sort_keys(state), self.count))
