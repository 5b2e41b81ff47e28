"""These functions work out the statistics of one side from merged states."""

# mypy: no-warn-return-any

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tensorql.aggregations.aggregation import Fields
from tensorql.aggregations.batch import SideName
from tensorql.aggregations.digest import Digest
from tensorql.aggregations.results import AggregateResults, PooledResults
from tensorql.aggregations.scale import exponent, ratio
from tensorql.aggregations.sketches import ValueSketch, quantiles
from tensorql.aggregations.summary import InRange, Summary, largest, n_nonfinite
from tensorql.core.catalog import objects
from tensorql.core.dtypes import Array
from tensorql.core.errors import TensorQLError

Statistic = Callable[[AggregateResults, SideName], Array]
_DIGEST_OF_NOTHING = "99aa06d3014798d86001c324468d497f"


def _of_finite_values(finish: Callable[[Fields, Array], Array]) -> Statistic:
    def compute(results: AggregateResults, side: SideName) -> Array:
        fields = results.fields(Summary(side))
        return np.where(fields["n_finite"] == 0, np.nan, finish(fields, exponent(largest(fields))))

    return compute


def field(name: str) -> Statistic:
    return _of_finite_values(lambda fields, _: fields[name])


def average(total: str) -> Statistic:
    return _of_finite_values(lambda fields, power: ratio(fields[total], fields["n_finite"], power))


def count(*names: str) -> Statistic:
    return lambda results, side: np.sum([results.fields(Summary(side))[name] for name in names], axis=0)


def _std(fields: Fields, power: Array) -> Array:
    variance = fields["m2"] / (fields["n_finite"] - 1).clip(min=1)
    return np.ldexp(np.sqrt(variance), power)


std = _of_finite_values(_std)
absmax = _of_finite_values(lambda fields, _: largest(fields))
l2 = _of_finite_values(lambda fields, power: np.ldexp(np.sqrt(fields["sum_sq"]), power))
value_range = _of_finite_values(lambda fields, _: fields["max"] - fields["min"])


def n_seen(results: AggregateResults, side: SideName) -> Array:
    fields = results.fields(Summary(side))
    return fields["n_finite"] + n_nonfinite(fields)


def n_pos(results: AggregateResults, side: SideName) -> Array:
    fields = results.fields(Summary(side))
    return fields["n_finite"] - fields["n_zero"] - fields["n_neg"]


def zero_pct(results: AggregateResults, side: SideName) -> Array:
    return ratio(100 * results.fields(Summary(side))["n_zero"], n_seen(results, side))


def range_pct(results: AggregateResults, side: SideName, low: float, high: float) -> Array:
    return ratio(100 * results.fields(InRange(side, low, high))["count"], n_seen(results, side))


def quantile(results: AggregateResults, side: SideName, q: float) -> Array:
    fields = results.fields(Summary(side))
    return quantiles(results.source(ValueSketch(side)), q, fields["min"], fields["max"])


def digest(results: AggregateResults, side: SideName) -> Array:
    if isinstance(results, PooledResults):
        raise TensorQLError("a group has no digest", hints=["leave out 'group by'"])
    words = np.stack(list(results.fields(Digest(side)).values()), axis=1).astype(">u4")
    return objects([row.tobytes().hex() if row.any() else _DIGEST_OF_NOTHING for row in words])
