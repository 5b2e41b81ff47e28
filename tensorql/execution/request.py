"""What a statement asks of the scanner."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tensorql.core.boxes import ragged
from tensorql.core.dtypes import Array
from tensorql.execution.scan_task import AggregateCall
from tensorql.expr.join import Join
from tensorql.planner.slices import Slices


@dataclass(frozen=True, eq=False)
class Request:
    """These measures of these rows of a join."""

    join: Join
    rows: Array
    comparable: Array
    """For each row of the pairing, whether its two sides can be compared."""
    measures: tuple[AggregateCall, ...]
    slices: Slices | None = None
    n_elements: int | None = None
    """Of the whole job, if this is a part of one. It decides between numpy and numba."""

    @cached_property
    def _counts(self) -> Array:
        return self.slices.counts if self.slices else np.ones(len(self.join), np.int64)

    @cached_property
    def first_ids(self) -> Array:
        """For each row of the pairing, the id of its first result row. Ids do not depend on `rows`."""
        ids: Array = np.cumsum(self._counts) - self._counts
        return ids

    def result_ids(self) -> tuple[Array, Array]:
        """For each result row, its place in `rows` and its id."""
        place, within = ragged(self._counts[self.rows])
        return place, self.first_ids[self.rows][place] + within

    def applies(self, measure: AggregateCall) -> Array:
        """For each of `rows`, whether the measure can be taken."""
        side = measure.aggregation.only_side
        return (self.join.readable(side) if side else self.comparable)[self.rows]
