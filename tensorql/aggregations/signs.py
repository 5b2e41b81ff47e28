"""`ErrorSigns` tells an error that leans one way from one that does not."""

from __future__ import annotations

from dataclasses import dataclass

from tensorql.aggregations.aggregation import Fields, RowAggregation
from tensorql.aggregations.batch import Batch, Segments


@dataclass(frozen=True)
class ErrorSigns(RowAggregation):
    """`ErrorSigns` counts the real elements that lie above and below the reference, and sums their errors."""

    FIELDS = ("n_above", "n_below", "total")
    SHORTCUT = True

    def chunk(self, batch: Batch) -> Fields:
        segments = batch.segments
        return {
            "n_above": segments.count(batch.d > 0),
            "n_below": segments.count(batch.d < 0),
            "total": segments.sum(batch.d),
        }

    def combine(self, fields: Fields, groups: Segments) -> Fields:
        return {name: groups.sum(values) for name, values in fields.items()}
