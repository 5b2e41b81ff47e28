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


def _scaled_rmse(results: AggregateResults) -> Array:
    return np.sqrt(ratio(results["sum_dd"], results["n_compared"]))


def _decibels(results: AggregateResults, signal: Array, noise: Array) -> Array:
    """Return a level from amplitudes in the units of r and of d."""
    level = 20 * (np.log10(signal) - np.log10(noise)) + _DECIBELS_PER_DOUBLING * (
        results.power("r") - results.power("d")
    )
    return np.where(noise == 0, np.inf, level)


def mean_abs(results: AggregateResults) -> Array:
    return results.mean("sum_abs_d", "d")


def rmse(results: AggregateResults) -> Array:
    return results.root_mean("sum_dd", "d")


def bias(results: AggregateResults) -> Array:
    total = np.where(results.is_complex, np.hypot(results["sum_d"], results["sum_d_imag"]), results["sum_d"])
    return ratio(total, results["n_compared"], results.power("d"))


def rel_err(results: AggregateResults) -> Array:
    relative = np.where(
        np.isinf(results["max_d"]),
        results["quarter_max_d"] / results["max_r"] * 4,
        results["max_d"] / results["max_r"],
    )
    return np.where(results["max_d"] == 0, 0.0, relative)


def max_rel(results: AggregateResults) -> Array:
    return results.fields(MaxRelative())["max"]


def max_ulp(results: AggregateResults) -> Array:
    return results.fields(MaxUlp())["max"]


def sqnr(results: AggregateResults) -> Array:
    return _decibels(results, np.sqrt(results["sum_rr"]), np.sqrt(results["sum_dd"]))


def psnr(results: AggregateResults) -> Array:
    return _decibels(results, np.ldexp(results["max_r"], -results.power("r")), _scaled_rmse(results))


def rel_rms(results: AggregateResults) -> Array:
    fraction, power = np.frexp(np.maximum(results["max_r"], results["max_a"]))
    return ratio(_scaled_rmse(results), fraction, results.power("d") - power)


def nmse(results: AggregateResults) -> Array:
    moments = results.fields(Covariance())
    spread = np.sqrt(ratio(moments["m2_r"], moments["n"]))
    return ratio(_scaled_rmse(results), spread, results.power("d") - exponent(moments["max_r"])) ** 2


def cosine(results: AggregateResults) -> Array:
    value = ratio(results["sum_ra"], np.sqrt(results["sum_rr"]) * np.sqrt(results["sum_aa"])).clip(-1, 1)
    return np.where(results["max_d"] == 0, 1.0, value)


def pearson(results: AggregateResults) -> Array:
    moments = results.fields(Covariance())
    spreads = np.sqrt(moments["m2_r"]) * np.sqrt(moments["m2_a"])
    value = np.where(spreads == 0, np.nan, (moments["co"] / spreads).clip(-1, 1))
    return np.where(results["max_d"] == 0, 1.0, value)


def update_ratio(results: AggregateResults) -> Array:
    return mean_abs(results) / (results.mean("sum_abs_r", "r") + _UPDATE_RATIO_FLOOR)


def near_update_floor(results: AggregateResults) -> Array:
    """Flag the rows whose `update_ratio` the floor lowers by a tenth or more, unless it still shows a total
    change.
    """
    is_lowered = results.mean("sum_abs_r", "r") < 10 * _UPDATE_RATIO_FLOOR
    return (results["max_d"] > 0) & is_lowered & (update_ratio(results) < 1)


def mismatch_pct(results: AggregateResults) -> Array:
    return ratio(100 * results["n_mismatch"], results["n_compared"])


def bitwise(results: AggregateResults) -> Array:
    if isinstance(results, PooledResults):
        return results.over_members(np.minimum, bitwise(results.members), True)
    same_bytes = results.fields(BytesDiffer())["max"] == 0
    same_type = results.facts.ref_dtype == results.facts.act_dtype
    return same_bytes & same_type & results.facts.same_shape


def _at_worst(results: AggregateResults, *columns: Array) -> list[tuple[bool, ...]]:
    if isinstance(results, PooledResults):
        raise TensorQLError(
            "a group has no single worst element", hints=["leave out 'group by', or use 'worst'"]
        )
    return list(zip((results["n_compared"] > 0).tolist(), *(column.tolist() for column in columns)))


def worst_index(results: AggregateResults) -> Array:
    rows = _at_worst(results, results["worst_at"], results.facts.shape)
    return objects([tuple(unravel(int(at), shape)) if found else None for found, at, shape in rows])  # type: ignore[arg-type]


def _value(results: AggregateResults, side: str, dtype_codes: Array) -> Array:
    rows = _at_worst(results, results[f"{side}_value"], results[f"{side}_rest"], dtype_codes)
    return objects(
        [exact_value(first, rest, DTYPES[code]) if found else None for found, first, rest, code in rows]
    )


def ref_value(results: AggregateResults) -> Array:
    return _value(results, "ref", results.facts.ref_dtype)


def act_value(results: AggregateResults) -> Array:
    return _value(results, "act", results.facts.act_dtype)


def quantile_abs(results: AggregateResults, q: float) -> Array:
    found = quantiles(results.source(ErrorSketch()), q, np.zeros(results.n_rows), results["max_d"])
    return np.where(results["n_compared"] == 0, 0.0, found)


def _over_rows(results: AggregateResults, n_rows: Array, value: Array, best: float) -> Array:
    return np.where(results["max_d"] == 0, best, np.where(n_rows == 0, np.nan, value))


def max_row_rel_l2(results: AggregateResults) -> Array:
    totals = results.fields(RowErrors())
    return _over_rows(results, totals["n_rows"], totals["worst"], 0.0)


def kl(results: AggregateResults) -> Array:
    totals = results.fields(Divergence())
    return _over_rows(results, totals["n_rows"], totals["sum_kl"] / totals["n_rows"], 0.0)


def top1(results: AggregateResults) -> Array:
    totals = results.fields(Argmaxes())
    return _over_rows(results, totals["n_rows"], totals["n_agree"] / totals["n_rows"], 1.0)


def error_ratio(results: AggregateResults) -> Array:
    if results.baseline is None:
        raise TensorQLError("error_ratio needs a known-good run", hints=["diff ref act against good"])
    ours = _scaled_rmse(results)
    theirs = _scaled_rmse(results.baseline)
    value = ratio(ours, theirs, results.power("d") - results.baseline.power("d"))
    value = np.where((ours == 0) & (theirs == 0), 1.0, value)
    return np.where(is_broken(results.baseline.status) | results.baseline.meaningless, np.nan, value)
