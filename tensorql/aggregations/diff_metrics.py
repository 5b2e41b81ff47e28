"""These functions work out the metrics of a pair from merged states."""

# mypy: no-warn-return-any

from __future__ import annotations

import numpy as np

from tensorql.aggregations.batch import exact_value
from tensorql.aggregations.covariance import Covariance
from tensorql.aggregations.differences import BytesDiffer, MaxRelative, MaxUlp
from tensorql.aggregations.results import AggregateResults, PooledResults, is_broken
from tensorql.aggregations.rowwise import Argmaxes, Divergence, RowErrors
from tensorql.aggregations.scale import exponent, ratio
from tensorql.aggregations.sketches import ErrorSketch, quantiles
from tensorql.core.boxes import unravel
from tensorql.core.catalog import objects
from tensorql.core.dtypes import DTYPES, Array
from tensorql.core.errors import TensorQLError

_DECIBELS_PER_DOUBLING = 20 * np.log10(2)
_UPDATE_RATIO_FLOOR = 1e-9


def _scaled_rmse(m: AggregateResults) -> Array:
    return np.sqrt(ratio(m["sum_dd"], m["n_compared"]))


def _decibels(m: AggregateResults, signal: Array, noise: Array) -> Array:
    """Return a level from amplitudes in the units of r and of d."""
    level = 20 * (np.log10(signal) - np.log10(noise)) + _DECIBELS_PER_DOUBLING * (m.power("r") - m.power("d"))
    return np.where(noise == 0, np.inf, level)


def mean_abs(m: AggregateResults) -> Array:
    return m.mean("sum_abs_d", "d")


def rmse(m: AggregateResults) -> Array:
    return m.root_mean("sum_dd", "d")


def bias(m: AggregateResults) -> Array:
    total = np.where(m.is_complex, np.hypot(m["sum_d"], m["sum_d_imag"]), m["sum_d"])
    return ratio(total, m["n_compared"], m.power("d"))


def rel_err(m: AggregateResults) -> Array:
    relative = np.where(np.isinf(m["max_d"]), m["quarter_max_d"] / m["max_r"] * 4, m["max_d"] / m["max_r"])
    return np.where(m["max_d"] == 0, 0.0, relative)


def max_rel(m: AggregateResults) -> Array:
    return m.fields(MaxRelative())["max"]


def max_ulp(m: AggregateResults) -> Array:
    return m.fields(MaxUlp())["max"]


def sqnr(m: AggregateResults) -> Array:
    return _decibels(m, np.sqrt(m["sum_rr"]), np.sqrt(m["sum_dd"]))


def psnr(m: AggregateResults) -> Array:
    return _decibels(m, np.ldexp(m["max_r"], -m.power("r")), _scaled_rmse(m))


def rel_rms(m: AggregateResults) -> Array:
    fraction, power = np.frexp(np.maximum(m["max_r"], m["max_a"]))
    return ratio(_scaled_rmse(m), fraction, m.power("d") - power)


def nmse(m: AggregateResults) -> Array:
    moments = m.fields(Covariance())
    spread = np.sqrt(ratio(moments["m2_r"], moments["n"]))
    return ratio(_scaled_rmse(m), spread, m.power("d") - exponent(moments["max_r"])) ** 2


def cosine(m: AggregateResults) -> Array:
    value = ratio(m["sum_ra"], np.sqrt(m["sum_rr"]) * np.sqrt(m["sum_aa"])).clip(-1, 1)
    return np.where(m["max_d"] == 0, 1.0, value)


def pearson(m: AggregateResults) -> Array:
    moments = m.fields(Covariance())
    spreads = np.sqrt(moments["m2_r"]) * np.sqrt(moments["m2_a"])
    value = np.where(spreads == 0, np.nan, (moments["co"] / spreads).clip(-1, 1))
    return np.where(m["max_d"] == 0, 1.0, value)


def update_ratio(m: AggregateResults) -> Array:
    return mean_abs(m) / (m.mean("sum_abs_r", "r") + _UPDATE_RATIO_FLOOR)


def near_update_floor(m: AggregateResults) -> Array:
    """Flag the rows whose `update_ratio` the floor lowers by a tenth or more, unless it still shows a total
    change.
    """
    is_lowered = m.mean("sum_abs_r", "r") < 10 * _UPDATE_RATIO_FLOOR
    return (m["max_d"] > 0) & is_lowered & (update_ratio(m) < 1)


def mismatch_pct(m: AggregateResults) -> Array:
    return ratio(100 * m["n_mismatch"], m["n_compared"])


def bitwise(m: AggregateResults) -> Array:
    if isinstance(m, PooledResults):
        return m.over_members(np.minimum, bitwise(m.members), True)
    same_bytes = m.fields(BytesDiffer())["max"] == 0
    same_type = m.facts.ref_dtype == m.facts.act_dtype
    return same_bytes & same_type & m.facts.same_shape


def _at_worst(m: AggregateResults, *columns: Array) -> list[tuple[bool, ...]]:
    if isinstance(m, PooledResults):
        raise TensorQLError(
            "a group has no single worst element", hints=["leave out 'group by', or use 'worst'"]
        )
    return list(zip((m["n_compared"] > 0).tolist(), *(column.tolist() for column in columns)))


def worst_index(m: AggregateResults) -> Array:
    rows = _at_worst(m, m["worst_at"], m.facts.shape)
    return objects([tuple(unravel(int(at), shape)) if found else None for found, at, shape in rows])  # type: ignore[arg-type]


def _value(m: AggregateResults, side: str, dtype_codes: Array) -> Array:
    rows = _at_worst(m, m[f"{side}_value"], m[f"{side}_rest"], dtype_codes)
    return objects(
        [exact_value(first, rest, DTYPES[code]) if found else None for found, first, rest, code in rows]
    )


def ref_value(m: AggregateResults) -> Array:
    return _value(m, "ref", m.facts.ref_dtype)


def act_value(m: AggregateResults) -> Array:
    return _value(m, "act", m.facts.act_dtype)


def quantile_abs(m: AggregateResults, q: float) -> Array:
    found = quantiles(m.source(ErrorSketch()), q, np.zeros(m.n_rows), m["max_d"])
    return np.where(m["n_compared"] == 0, 0.0, found)


def _over_rows(m: AggregateResults, n_rows: Array, value: Array, best: float) -> Array:
    return np.where(m["max_d"] == 0, best, np.where(n_rows == 0, np.nan, value))


def max_row_rel_l2(m: AggregateResults) -> Array:
    totals = m.fields(RowErrors())
    return _over_rows(m, totals["n_rows"], totals["worst"], 0.0)


def kl(m: AggregateResults) -> Array:
    totals = m.fields(Divergence())
    return _over_rows(m, totals["n_rows"], totals["sum_kl"] / totals["n_rows"], 0.0)


def top1(m: AggregateResults) -> Array:
    totals = m.fields(Argmaxes())
    return _over_rows(m, totals["n_rows"], totals["n_agree"] / totals["n_rows"], 1.0)


def error_ratio(m: AggregateResults) -> Array:
    if m.baseline is None:
        raise TensorQLError("error_ratio needs a known-good run", hints=["diff ref act against good"])
    ours = _scaled_rmse(m)
    theirs = _scaled_rmse(m.baseline)
    value = ratio(ours, theirs, m.power("d") - m.baseline.power("d"))
    value = np.where((ours == 0) & (theirs == 0), 1.0, value)
    return np.where(is_broken(m.baseline.status) | m.baseline.meaningless, np.nan, value)
