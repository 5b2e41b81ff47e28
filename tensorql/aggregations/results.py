"""`AggregateResults` holds the merged states of some result rows, with what metrics need to know about those
rows.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import field

import numpy as np

from tensorql.aggregations.aggregation import AggregateState, Aggregation, Fields
from tensorql.aggregations.differences import UNITS, Differences
from tensorql.aggregations.scale import exponent, ratio
from tensorql.aggregations.tolerance import beyond_shrunk_tolerance
from tensorql.core.dtypes import DTYPES, Array
from tensorql.core.once import once
from tensorql.core.records import dataclass
from tensorql.core.statuses import BROKEN_STATUSES, CLOSE, DIFFERS, EQUAL, NONFINITE, UNCHECKED

_OPAQUE = np.array([dtype.kind == "opaque" for dtype in DTYPES])
_COMPLEX = np.array([dtype.kind == "complex" for dtype in DTYPES])


def is_broken(status: Array) -> Array:
    return status < len(BROKEN_STATUSES)


@dataclass(frozen=True)
class RowFacts:
    """`RowFacts` holds what the catalogs say of each result row."""

    status: Array
    """`status` is the status that needs no values, or EQUAL where values decide."""
    ref_dtype: Array
    act_dtype: Array
    shape: Array
    same_shape: Array
    is_value: Array
    """A plain value has no tolerance."""


@dataclass(eq=False)
class AggregateResults:
    facts: RowFacts
    source: Callable[[Aggregation], AggregateState]
    """`source` gives the state of an aggregation, with row numbers as its ids."""
    differences: Differences = field(default_factory=Differences)
    baseline: AggregateResults | None = None
    """`baseline` holds the same rows, compared with the snapshot after `against`."""
    traced: dict[str, Array] = field(default_factory=dict, kw_only=True)
    """`traced` holds `excess` and `born`, which depend on other rows. NaN stands for unknown."""
    dense: dict[Aggregation, Fields] = field(default_factory=dict)

    @property
    def n_rows(self) -> int:
        return len(self.facts.status)

    @property
    def is_complex(self) -> Array:
        """Flag the rows in which either side is complex."""
        flags: Array = _COMPLEX[self.facts.ref_dtype] | _COMPLEX[self.facts.act_dtype]
        return flags

    def fields(self, aggregation: Aggregation) -> Fields:
        """Return one value of each field for each row. It is zero where nothing was measured."""
        if aggregation not in self.dense:
            state = self.source(aggregation)
            columns = np.zeros((len(aggregation.FIELDS), self.n_rows))
            columns[:, state.ids] = state.data.T
            self.dense[aggregation] = aggregation.fields(columns.T)
        return self.dense[aggregation]

    def __getitem__(self, name: str) -> Array:
        """Return a field of `Differences` or of `Details`."""
        return self.fields(self.differences if name in Differences.FIELDS else self.differences.details)[name]

    def power(self, letter: str) -> Array:
        """Return the exponent of the units that sums over r, a or d are in."""
        return exponent(self[UNITS[letter]])

    @once
    def rel_l2(self) -> Array:
        return ratio(np.sqrt(self["sum_dd"]), np.sqrt(self["sum_rr"]), self.power("d") - self.power("r"))

    def mean(self, total: str, letter: str) -> Array:
        """Return the mean from a sum that is in the units of r, a or d."""
        return ratio(self[total], self["n_compared"], self.power(letter))

    def root_mean(self, squares: str, letter: str) -> Array:
        return np.ldexp(np.sqrt(ratio(self[squares], self["n_compared"])), self.power(letter))

    def too_large_for(self, error: Array, size: Array) -> Array:
        """Flag the rows whose error is beyond the default tolerance for a reference of that size."""
        if self.differences.tolerance is not None:
            return np.zeros(self.n_rows, bool)
        return beyond_shrunk_tolerance(error, size, self.facts.ref_dtype, self.facts.act_dtype)

    @once
    def beyond_tolerance(self) -> Array:
        """The mean shows many small values beside a large one, and the maximum one wrong value among many."""
        flags: Array = self["mismatched"] > 0
        flags |= self.too_large_for(self.mean("sum_abs_d", "d"), self.mean("size_sum", "r"))
        flags |= self.too_large_for(self.root_mean("sum_dd", "d"), self.root_mean("sum_rr", "r"))
        flags |= self.too_large_for(self["max_d"], self["size_max"])
        return flags

    @once
    def status(self) -> Array:
        numel = self["n_compared"] + self["n_masked"]
        value_differs = self.facts.is_value & (self["max_d"] > 0)
        tests: list[tuple[Array, Array | int]] = [
            (self.facts.status != EQUAL, self.facts.status),
            ((numel > 0) & (self["n_compared"] == 0), UNCHECKED),
            (self["n_nonfinite"] > 0, NONFINITE),
            (self.beyond_tolerance | value_differs | self.meaningless, DIFFERS),
            (self["max_d"] > 0, CLOSE),
        ]
        return np.select([test for test, _ in tests], [status for _, status in tests], EQUAL)

    @once
    def meaningless(self) -> Array:
        """Flag the rows that differ in text, or in codes which are not values."""
        flags: Array = _OPAQUE[self.facts.ref_dtype] & (self["max_d"] > 0)
        flags |= self.facts.status == DIFFERS
        return flags

    def pooled(self, group_of_row: Array, first_rows: Array) -> PooledResults:
        """Return one row for each group, over all its elements."""

        def source(aggregation: Aggregation) -> AggregateState:
            state = self.source(aggregation)
            return aggregation.merge([AggregateState(group_of_row[state.ids], state.data)])

        facts = RowFacts(*(column[first_rows] for column in vars(self.facts).values()))
        baseline = self.baseline and self.baseline.pooled(group_of_row, first_rows)
        return PooledResults(
            facts, source, self.differences, baseline, members=self, group_of_row=group_of_row
        )


@dataclass(eq=False, kw_only=True)
class PooledResults(AggregateResults):
    members: AggregateResults
    group_of_row: Array

    def over_members(self, combine: np.ufunc, values: Array, start: float) -> Array:
        result = np.full(self.n_rows, start, values.dtype)
        combine.at(result, self.group_of_row, values)
        return result

    @once
    def status(self) -> Array:
        return self.over_members(np.minimum, self.members.status, EQUAL)

    @once
    def meaningless(self) -> Array:
        return self.over_members(np.maximum, self.members.meaningless, False)
