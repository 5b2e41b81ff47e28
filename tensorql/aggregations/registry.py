"""Every metric is a record here. NaN from `finalize` means that a row has no value."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from tensorql.aggregations import blind_spots, diff_metrics, ratios, stats_metrics
from tensorql.aggregations.aggregation import Aggregation
from tensorql.aggregations.batch import SideName
from tensorql.aggregations.blind_spots import BlindSpot
from tensorql.aggregations.covariance import Covariance
from tensorql.aggregations.differences import BytesDiffer, Differences, MaxRelative, MaxUlp
from tensorql.aggregations.digest import Digest
from tensorql.aggregations.kurtosis import FourthMoments, kurtosis
from tensorql.aggregations.results import AggregateResults, PooledResults
from tensorql.aggregations.rowwise import Argmaxes, Divergence, RowErrors
from tensorql.aggregations.sketches import ErrorSketch, ValueSketch
from tensorql.aggregations.summary import InRange, Summary
from tensorql.core.dtypes import Array
from tensorql.core.records import dataclass

_INF = float("inf")
_NAN = float("nan")


Needs = Callable[..., Sequence[Aggregation]]
"""Such a function takes the diff's `Differences`, or a statistic's side, then the metric's own arguments."""


def _plain_sums(subject: Differences | SideName, *_: float) -> Sequence[Aggregation]:
    return [subject.details] if isinstance(subject, Differences) else [Summary(subject)]


def _only(*aggregations: Aggregation) -> Needs:
    return lambda *_: aggregations


_DIFFERENCES_ALONE = _only()


@dataclass(frozen=True)
class Metric:
    description: str
    finalize: Callable[..., Array]
    """`finalize` takes an `AggregateResults`, then a statistic's side, then the metric's own arguments."""
    kind: Literal["value", "count", "share", "truth", "finding", "index", "element", "text"] = "value"
    """A `value` has none in a broken row. A `finding` is true, false or unknown. The rest are known wherever
    the values were read."""
    worst: float | None = _INF
    """`worst` is what a broken row compares and sorts as: NaN if both ways are bad, None if neither is."""
    arguments: tuple[str, ...] = ()
    plain: bool = True
    """`plain` says whether it is part of `select *`."""
    needs: Needs = _plain_sums
    """`needs` gives the aggregations that `finalize` may read.

    A diff always gathers `Differences` as well.
    """
    blind_spots: tuple[BlindSpot, ...] = ()
    """A metric of a diff is unknown in a row that has one of these errors, which it cannot see."""
    ignores: BlindSpot | None = None
    """`ignores` is what it leaves out on purpose. A gate that passes such a row warns of it."""
    skips: tuple[str, ...] = ()
    """`skips` holds the counts of NaN or infinities that make a statistic unknown.

    For a `value`, all of them do.
    """


TRACED_METRICS = ("excess", "born")
"""These depend on earlier rows. `trace/origins.py` works them out, once the scan is done."""


def _excess(results: AggregateResults) -> Array:
    if isinstance(results, PooledResults):
        return results.over_members(np.maximum, _excess(results.members), 0.0)
    return results.traced.get("excess", np.full(results.n_rows, np.nan))


def _born(results: AggregateResults) -> Array:
    if isinstance(results, PooledResults):
        members = _born(results.members)
        any_is_born = results.over_members(np.fmax, members, 0.0)
        # Where none is born, one unknown member makes the group unknown.
        return np.where(any_is_born, 1.0, results.over_members(np.maximum, members, 0.0))
    return results.traced.get("born", np.full(results.n_rows, np.nan))


DIFF_METRICS: dict[str, Metric] = {
    "max_abs": Metric(
        "largest |d|, where d = act - ref", lambda results: results["max_d"], needs=_DIFFERENCES_ALONE
    ),
    "mean_abs": Metric("mean of |d|", diff_metrics.mean_abs, needs=_DIFFERENCES_ALONE),
    "rmse": Metric("root mean square of d", diff_metrics.rmse, needs=_DIFFERENCES_ALONE),
    "bias": Metric("mean of d", diff_metrics.bias, worst=_NAN),
    "rel_err": Metric("max|d| / max|ref|", diff_metrics.rel_err, blind_spots=(blind_spots.ZERO_REFERENCE,)),
    "max_rel": Metric(
        "largest |d| / |ref|",
        diff_metrics.max_rel,
        needs=_only(MaxRelative()),
        blind_spots=(blind_spots.AT_ZERO,),
    ),
    "rel_l2": Metric(
        "L2 norm of d over that of ref", lambda results: results.rel_l2, needs=_DIFFERENCES_ALONE
    ),
    "sqnr": Metric(
        "signal to noise in dB: -20 log10(rel_l2)", diff_metrics.sqnr, worst=-_INF, needs=_DIFFERENCES_ALONE
    ),
    "max_row_rel_l2": Metric(
        "worst rel_l2 of a last-axis row", diff_metrics.max_row_rel_l2, plain=False, needs=_only(RowErrors())
    ),
    "rel_rms": Metric("rmse over the largest magnitude on either side", diff_metrics.rel_rms),
    "nmse": Metric("mean square of d over the variance of ref", diff_metrics.nmse, needs=_only(Covariance())),
    "psnr": Metric("peak signal to noise in dB: 20 log10(max|ref| / rmse)", diff_metrics.psnr, worst=-_INF),
    "cosine": Metric(
        "cosine similarity; 1 if both sides are zero, 0 if one is",
        diff_metrics.cosine,
        worst=-_INF,
        needs=_DIFFERENCES_ALONE,
        ignores=blind_spots.SCALE,
    ),
    "pearson": Metric(
        "correlation; no value if the sides differ and one is constant",
        diff_metrics.pearson,
        worst=-_INF,
        needs=_only(Covariance()),
        blind_spots=(blind_spots.CONSTANT_SIDE,),
        ignores=blind_spots.SCALE_OR_OFFSET,
    ),
    "update_ratio": Metric(
        "mean|d| / (mean|ref| + 1e-9)", diff_metrics.update_ratio, blind_spots=(blind_spots.BELOW_FLOOR,)
    ),
    "max_ulp": Metric(
        "largest distance in steps of the narrower dtype", diff_metrics.max_ulp, needs=_only(MaxUlp())
    ),
    "n_compared": Metric(
        "elements compared", lambda results: results["n_compared"], "count", None, needs=_DIFFERENCES_ALONE
    ),
    "n_masked": Metric(
        "elements left out by mask or finite_only",
        lambda results: results["n_masked"],
        "count",
        None,
        needs=_DIFFERENCES_ALONE,
    ),
    "n_diff": Metric("elements that are not equal", lambda results: results["n_diff"], "count"),
    "n_mismatch": Metric(
        "elements with |d| > atol + rtol |ref|",
        lambda results: results["n_mismatch"],
        "count",
        blind_spots=(blind_spots.WITHIN_ATOL,),
    ),
    "mismatch_pct": Metric(
        "n_mismatch as a percentage of n_compared",
        diff_metrics.mismatch_pct,
        "share",
        blind_spots=(blind_spots.WITHIN_ATOL,),
    ),
    "n_nonfinite": Metric(
        "positions with an unmatched NaN or inf",
        lambda results: results["n_nonfinite"],
        "count",
        None,
        needs=_DIFFERENCES_ALONE,
    ),
    "bitwise": Metric(
        "same dtype, shape and bytes", diff_metrics.bitwise, "truth", needs=_only(BytesDiffer())
    ),
    "worst_index": Metric(
        "first position of the largest error",
        diff_metrics.worst_index,
        "index",
        None,
        needs=_DIFFERENCES_ALONE,
    ),
    "ref_value": Metric(
        "the reference's element at worst_index",
        diff_metrics.ref_value,
        "element",
        None,
        needs=_DIFFERENCES_ALONE,
    ),
    "act_value": Metric(
        "the actual's element at worst_index",
        diff_metrics.act_value,
        "element",
        None,
        needs=_DIFFERENCES_ALONE,
    ),
    "quantile_abs": Metric(
        "quantile of |d|, within 1%",
        diff_metrics.quantile_abs,
        arguments=("q",),
        plain=False,
        needs=_only(ErrorSketch()),
    ),
    "kl": Metric(
        "mean KL divergence in nats, with last-axis rows as logits",
        diff_metrics.kl,
        plain=False,
        needs=_only(Divergence(), Summary("ref")),
        blind_spots=(
            blind_spots.ONE_ELEMENT,
            blind_spots.PHASE,
            blind_spots.SHIFT,
            blind_spots.PROBABILITIES,
        ),
    ),
    "top1": Metric(
        "share of last-axis rows with the same argmax",
        diff_metrics.top1,
        worst=-_INF,
        plain=False,
        needs=_only(Argmaxes()),
        blind_spots=(blind_spots.ONE_ELEMENT, blind_spots.PHASE),
    ),
    "k3": Metric(
        "mean of exp(d) - 1 - d: KL(ref || act), from the log-probabilities of tokens that ref drew",
        ratios.k3,
        plain=False,
        needs=_only(ratios.K3Terms()),
        blind_spots=(blind_spots.PHASE,),
    ),
    "mean_ratio": Metric(
        "mean of exp|d|: the usual factor between two probabilities",
        ratios.mean_ratio,
        plain=False,
        needs=_only(ratios.RatiosAboveOne()),
    ),
    "ratio_pct": Metric(
        "percentage of compared elements with exp(d) from lo to hi, inclusive",
        ratios.ratio_pct,
        worst=_NAN,
        arguments=("lo", "hi"),
        plain=False,
        needs=lambda _, low, high: [ratios.RatiosInRange(low, high)],
        blind_spots=(blind_spots.PHASE,),
    ),
    "excess": Metric(
        "rel_l2 over what the errors of the tensor's inputs and rounding explain",
        _excess,
        needs=_DIFFERENCES_ALONE,
    ),
    "born": Metric(
        "whether a fault starts here; unknown where an earlier one hides the answer",
        _born,
        "finding",
        needs=_DIFFERENCES_ALONE,
    ),
    "error_ratio": Metric(
        "rmse over the rmse of the snapshot after 'against'",
        diff_metrics.error_ratio,
        plain=False,
        needs=_DIFFERENCES_ALONE,
    ),
}

STATS_METRICS: dict[str, Metric] = {
    "min": Metric("smallest finite value", stats_metrics.field("min")),
    "max": Metric("largest finite value", stats_metrics.field("max")),
    "mean": Metric("mean of the finite values", stats_metrics.average("sum")),
    "std": Metric("standard deviation, with n - 1", stats_metrics.std),
    "abs_mean": Metric("mean magnitude", stats_metrics.average("sum_abs")),
    "absmax": Metric("largest magnitude", stats_metrics.absmax),
    "l2": Metric("L2 norm", stats_metrics.l2),
    "range": Metric("max - min", stats_metrics.value_range),
    "quantile": Metric(
        "quantile of the finite values, within 1%",
        stats_metrics.quantile,
        arguments=("q",),
        plain=False,
        needs=lambda side, _: [Summary(side), ValueSketch(side)],
    ),
    "kurtosis": Metric(
        "excess kurtosis: 0 for a normal distribution, large with outliers",
        kurtosis,
        plain=False,
        needs=lambda side: [Summary(side), FourthMoments(side)],
    ),
    "n_nan": Metric("NaN elements", stats_metrics.count("n_nan"), "count"),
    "n_inf": Metric("infinite elements", stats_metrics.count("n_posinf", "n_neginf"), "count"),
    "n_posinf": Metric("elements that are +inf", stats_metrics.count("n_posinf"), "count"),
    "n_neginf": Metric("elements that are -inf", stats_metrics.count("n_neginf"), "count"),
    "n_zero": Metric("zeros", stats_metrics.count("n_zero"), "count"),
    "n_neg": Metric("finite values below zero", stats_metrics.count("n_neg"), "count", skips=("n_neginf",)),
    "n_pos": Metric("finite values above zero", stats_metrics.n_pos, "count", skips=("n_posinf",)),
    "zero_pct": Metric("zeros as a percentage of all elements", stats_metrics.zero_pct, "share"),
    "range_pct": Metric(
        "percentage of all elements from lo to hi, inclusive",
        stats_metrics.range_pct,
        "share",
        arguments=("lo", "hi"),
        plain=False,
        needs=lambda side, low, high: [Summary(side), InRange(side, low, high)],
    ),
    "digest": Metric(
        "128-bit hash of the bytes", stats_metrics.digest, "text", needs=lambda side: [Digest(side)]
    ),
}
