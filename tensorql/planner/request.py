"""A request is what a statement asks of the scanner."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

import numpy as np

from tensorql.aggregations.aggregation import Aggregation
from tensorql.aggregations.batch import STRICT, Rules, SideName
from tensorql.aggregations.summary import OneSided
from tensorql.core.boxes import ragged
from tensorql.core.dtypes import Array
from tensorql.core.records import dataclass
from tensorql.planner.slices import Slices
from tensorql.relational.join import Join


@dataclass(frozen=True)
class AggregateCall:
    """A call is an aggregation, with the rules for NaN and inf that it follows."""

    aggregation: Aggregation
    rules: Rules = STRICT

    @staticmethod
    def of(aggregation: Aggregation, rules: Rules) -> AggregateCall:
        return AggregateCall(aggregation, STRICT if aggregation.only_side else rules)

    def on_side(self, side: SideName) -> AggregateCall:
        """Return a statistic, taken of that side. A call of a pair stays as it is."""
        if isinstance(self.aggregation, OneSided):
            return AggregateCall(replace(self.aggregation, side=side))
        return self


@dataclass(frozen=True, eq=False)
class Request:
    """A request asks for these calls of these rows of a join."""

    join: Join
    rows: Array
    comparable: Array
    """`comparable` flags the rows of the join whose two sides can be compared."""
    calls: tuple[AggregateCall, ...]
    n_elements: int
    """`n_elements` counts those of the whole statement. It decides between numpy and the kernels."""
    slices: Slices | None = None

    @cached_property
    def _counts(self) -> Array:
        return self.slices.counts if self.slices else np.ones(len(self.join), np.int64)

    @cached_property
    def first_ids(self) -> Array:
        """Return the id of the first result row of each row of the join. Ids do not depend on `rows`."""
        ids: Array = np.cumsum(self._counts) - self._counts
        return ids

    def result_ids(self) -> tuple[Array, Array]:
        """Return the place in `rows` and the id of each result row."""
        place, within = ragged(self._counts[self.rows])
        return place, self.first_ids[self.rows][place] + within

    def applies(self, call: AggregateCall) -> Array:
        """Flag those of `rows` for which the call can be taken."""
        side = call.aggregation.only_side
        return (self.join.readable(side) if side else self.comparable)[self.rows]
