"""These metrics take both sides as log-probabilities, so that e^d is the ratio of two probabilities."""

# mypy: no-warn-return-any

from __future__ import annotations

from math import exp, factorial, inf, log

import numpy as np

from tensorql.aggregations.aggregation import Fields, RowAggregation
from tensorql.aggregations.batch import Batch, Segments, without
from tensorql.aggregations.results import AggregateResults
from tensorql.aggregations.scale import ratio
from tensorql.core.dtypes import Array
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass

_LARGE = 600.0
"""Beyond this |d|, terms are summed in units of e^600, since a sum can overflow where its mean does not."""
_SMALL = 2.0**-8
"""Below this |d|, e^d - 1 - d cancels, so its series is summed instead."""
_SERIES = [1 / factorial(power) for power in range(7, 1, -1)]


class _Sums(RowAggregation):
    """Each sum takes nothing from an element whose d is 0, so matched and masked elements need no care."""

    SHORTCUT = True

    def combine(self, fields: Fields, groups: Segments) -> Fields:
        return {name: groups.sum(fields[name]) for name in self.FIELDS}


class _Exponentials(_Sums):
    FIELDS = ("ordinary", "large")

    def mean(self, results: AggregateResults) -> Array:
        sums = results.fields(self)
        count = results["n_compared"]
        return ratio(sums["ordinary"], count) + ratio(sums["large"], count) * exp(_LARGE)


@dataclass(frozen=True)
class K3Terms(_Exponentials):
    def chunk(self, batch: Batch) -> Fields:
        d = batch.d.real
        is_large = np.abs(d) > _LARGE
        ordinary = without(d, is_large)
        series = ordinary * np.polyval(_SERIES, ordinary) * ordinary
        terms = np.where(np.abs(ordinary) < _SMALL, series, np.expm1(ordinary) - ordinary)
        fields = {"ordinary": batch.segments.sum(terms)}
        if is_large.any():
            large = np.where(d > 0, np.exp(d - _LARGE), (-1 - d) * exp(-_LARGE))
            fields["large"] = batch.segments.sum(without(large, ~is_large))
        return fields


@dataclass(frozen=True)
class RatiosAboveOne(_Exponentials):
    def chunk(self, batch: Batch) -> Fields:
        is_large = batch.abs_d > _LARGE
        fields = {"ordinary": batch.segments.sum(np.expm1(without(batch.abs_d, is_large)))}
        if is_large.any():
            fields["large"] = batch.segments.sum(without(np.exp(batch.abs_d - _LARGE), ~is_large))
        return fields


@dataclass(frozen=True)
class RatiosInRange(_Sums):
    low: float
    high: float
    FIELDS = ("n_unlike",)
    """`n_unlike` counts the ratios outside a range that holds 1, or inside one that does not."""

    def __post_init__(self) -> None:
        if self.low > self.high:
            raise TensorQLError(f"no ratio lies from {self.low:g} to {self.high:g}; give the lower end first")

    @property
    def holds_one(self) -> bool:
        return self.low <= 1 <= self.high

    def chunk(self, batch: Batch) -> Fields:
        # The ends are compared as logarithms, since e^d rounds to 1 for a tiny d.
        low, high = (log(end) if end > 0 else -inf for end in (self.low, self.high))
        is_inside = (batch.d.real >= low) & (batch.d.real <= high)
        return {"n_unlike": batch.segments.count(is_inside != self.holds_one)}


def k3(results: AggregateResults) -> Array:
    return K3Terms().mean(results)


def mean_ratio(results: AggregateResults) -> Array:
    return 1 + RatiosAboveOne().mean(results)


def ratio_pct(results: AggregateResults, low: float, high: float) -> Array:
    wanted = RatiosInRange(low, high)
    count = results["n_compared"]
    n_unlike = results.fields(wanted)["n_unlike"]
    if wanted.holds_one:
        return np.where(n_unlike == 0, 100.0, ratio(100 * (count - n_unlike), count))
    return ratio(100 * n_unlike, count)
