"""What a statement asks of the scanner."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tensorql.aggregations.aggregation import Aggregation
from tensorql.aggregations.batch import STRICT, Rules, SideName
from tensorql.aggregations.summary import OneSided
from tensorql.core.boxes import ragged
from tensorql.core.dtypes import Array
from tensorql.planner.slices import Slices
from tensorql.relational.join import Join


@dataclass(frozen=True)
class AggregateCall:
    """An aggregation, with the rules for NaN and inf that it follows."""

    aggregation: Aggregation
    rules: Rules = STRICT

    @staticmethod
    def of(aggregation: Aggregation, rules: Rules) -> AggregateCall:
        return AggregateCall(aggregation, STRICT if aggregation.only_side else rules)

    def on_side(self, side: SideName) -> AggregateCall:
        """A statistic, taken of that side. A call of a pair stays as it is."""
        return (
            AggregateCall(replace(self.aggregation, side=side))
            if isinstance(self.aggregation, OneSided)
            else self
        )


@dataclass(frozen=True, eq=False)
class Request:
    """These calls of these rows of a join."""

    join: Join
    rows: Array
    comparable: Array
    """For each row of the join, whether its two sides can be compared."""
    calls: tuple[AggregateCall, ...]
    n_elements: int
    """Of the whole statement, of which this may be a part. It decides between numpy and the kernels."""
    slices: Slices | None = None

    @cached_property
    def _counts(self) -> Array:
        return self.slices.counts if self.slices else np.ones(len(self.join), np.int64)

    @cached_property
    def first_ids(self) -> Array:
        """For each row of the join, the id of its first result row. Ids do not depend on `rows`."""
        ids: Array = np.cumsum(self._counts) - self._counts
        return ids

    def result_ids(self) -> tuple[Array, Array]:
        """For each result row, its place in `rows` and its id."""
        place, within = ragged(self._counts[self.rows])
        return place, self.first_ids[self.rows][place] + within

    def applies(self, call: AggregateCall) -> Array:
        """For each of `rows`, whether the call can be taken."""
        side = call.aggregation.only_side
        return (self.join.readable(side) if side else self.comparable)[self.rows]
