"""Every metric is a record here. NaN from `finalize` means that a row has no value."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tensorql.aggregations import blind_spots as blind
from tensorql.aggregations import diff_metrics as d
from tensorql.aggregations import stats_metrics as s
from tensorql.aggregations.aggregation import Aggregation
from tensorql.aggregations.batch import SideName
from tensorql.aggregations.covariance import Covariance
from tensorql.aggregations.differences import BytesDiffer, Differences, MaxRelative, MaxUlp
from tensorql.aggregations.digest import Digest
from tensorql.aggregations.kurtosis import FourthMoments, kurtosis
from tensorql.aggregations.results import AggregateResults, PooledResults
from tensorql.aggregations.rowwise import Argmaxes, Divergence, RowErrors
from tensorql.aggregations.sketches import ErrorSketch, ValueSketch
from tensorql.aggregations.summary import InRange, Summary
from tensorql.core.dtypes import Array

_INF = float("inf")
_NAN = float("nan")


Needs = Callable[..., Sequence[Aggregation]]
"""Such a function takes the diff's `Differences`, or a statistic's side, and then the metric's own arguments.
"""


def _plain_sums(subject: Differences | SideName, *_: float) -> Sequence[Aggregation]:
    return [subject.details] if isinstance(subject, Differences) else [Summary(subject)]


def _only(*aggregations: Aggregation) -> Needs:
    return lambda *_: aggregations


_DIFFERENCES_ALONE = _only()


@dataclass(frozen=True)
class Metric:
    description: str
    finalize: Callable[..., Array]
    """`finalize` takes an `AggregateResults`, then for a statistic the side, then the metric's own arguments.
    """
    kind: Literal["value", "count", "share", "truth", "finding", "index", "element", "text"] = "value"
    """A `value` has none in a broken row. A `finding` is true, false or unknown. The rest are known wherever
    the values were read."""
    worst: float | None = _INF
    """`worst` is what a broken row compares and sorts as: NaN if both directions are bad, None if neither is.
    """
    arguments: tuple[str, ...] = ()
    plain: bool = True
    """`plain` says whether it is part of `select *`."""
    needs: Needs = _plain_sums
    """`needs` gives the aggregations that `finalize` may read.

    A diff always gathers `Differences` as well.
    """
    blind_spots: tuple[blind.BlindSpot, ...] = ()
    """A metric of a diff is unknown in a row that has one of these errors, which it cannot see."""
    ignores: blind.BlindSpot | None = None
    """`ignores` is what it leaves out on purpose. A gate that passes such a row warns of it."""
    skips: tuple[str, ...] = ()
    """`skips` holds the counts of NaN or infinities that make a statistic unknown.

    For a `value`, all of them do.
    """


TRACED_METRICS = ("excess", "born")
"""These depend on earlier rows. `trace/origins.py` works them out, once the scan is done."""


def _excess(m: AggregateResults) -> Array:
    if isinstance(m, PooledResults):
        return m.over_members(np.maximum, _excess(m.members), 0.0)
    return m.traced.get("excess", np.full(m.n_rows, np.nan))


def _born(m: AggregateResults) -> Array:
    if isinstance(m, PooledResults):
        members = _born(m.members)
        any_is_born = m.over_members(np.fmax, members, 0.0)
        # Where none is born, one unknown member makes the group unknown.
        return np.where(any_is_born, 1.0, m.over_members(np.maximum, members, 0.0))
    return m.traced.get("born", np.full(m.n_rows, np.nan))


DIFF_METRICS: dict[str, Metric] = {
    "max_abs": Metric("largest |d|, where d = act - ref", lambda m: m["max_d"], needs=_DIFFERENCES_ALONE),
    "mean_abs": Metric("mean of |d|", d.mean_abs, needs=_DIFFERENCES_ALONE),
    "rmse": Metric("root mean square of d", d.rmse, needs=_DIFFERENCES_ALONE),
    "bias": Metric("mean of d", d.bias, worst=_NAN),
    "rel_err": Metric("max|d| / max|ref|", d.rel_err, blind_spots=(blind.ZERO_REFERENCE,)),
    "max_rel": Metric(
        "largest |d| / |ref|", d.max_rel, needs=_only(MaxRelative()), blind_spots=(blind.AT_ZERO,)
    ),
    "rel_l2": Metric("L2 norm of d over that of ref", lambda m: m.rel_l2, needs=_DIFFERENCES_ALONE),
    "sqnr": Metric("signal to noise in dB: -20 log10(rel_l2)", d.sqnr, worst=-_INF, needs=_DIFFERENCES_ALONE),
    "max_row_rel_l2": Metric(
        "worst rel_l2 of a last-axis row", d.max_row_rel_l2, plain=False, needs=_only(RowErrors())
    ),
    "rel_rms": Metric("rmse over the largest magnitude on either side", d.rel_rms),
    "nmse": Metric("mean square of d over the variance of ref", d.nmse, needs=_only(Covariance())),
    "psnr": Metric("peak signal to noise in dB: 20 log10(max|ref| / rmse)", d.psnr, worst=-_INF),
    "cosine": Metric(
        "cosine similarity; 1 if both sides are zero, 0 if one is",
        d.cosine,
        worst=-_INF,
        needs=_DIFFERENCES_ALONE,
        ignores=blind.SCALE,
    ),
    "pearson": Metric(
        "correlation; no value if the sides differ and one is constant",
        d.pearson,
        worst=-_INF,
        needs=_only(Covariance()),
        blind_spots=(blind.CONSTANT_SIDE,),
        ignores=blind.SCALE_OR_OFFSET,
    ),
    "update_ratio": Metric("mean|d| / (mean|ref| + 1e-9)", d.update_ratio, blind_spots=(blind.BELOW_FLOOR,)),
    "max_ulp": Metric("largest distance in steps of the narrower dtype", d.max_ulp, needs=_only(MaxUlp())),
    "n_compared": Metric(
        "elements compared", lambda m: m["n_compared"], "count", None, needs=_DIFFERENCES_ALONE
    ),
    "n_masked": Metric(
        "elements left out by mask or finite_only",
        lambda m: m["n_masked"],
        "count",
        None,
        needs=_DIFFERENCES_ALONE,
    ),
    "n_diff": Metric("elements that are not equal", lambda m: m["n_diff"], "count"),
    "n_mismatch": Metric(
        "elements with |d| > atol + rtol |ref|",
        lambda m: m["n_mismatch"],
        "count",
        blind_spots=(blind.WITHIN_ATOL,),
    ),
    "mismatch_pct": Metric(
        "n_mismatch as a percentage of n_compared", d.mismatch_pct, "share", blind_spots=(blind.WITHIN_ATOL,)
    ),
    "n_nonfinite": Metric(
        "positions with an unmatched NaN or inf",
        lambda m: m["n_nonfinite"],
        "count",
        None,
        needs=_DIFFERENCES_ALONE,
    ),
    "bitwise": Metric("same dtype, shape and bytes", d.bitwise, "truth", needs=_only(BytesDiffer())),
    "worst_index": Metric(
        "first position of the largest error", d.worst_index, "index", None, needs=_DIFFERENCES_ALONE
    ),
    "ref_value": Metric(
        "the reference's element at worst_index", d.ref_value, "element", None, needs=_DIFFERENCES_ALONE
    ),
    "act_value": Metric(
        "the actual's element at worst_index", d.act_value, "element", None, needs=_DIFFERENCES_ALONE
    ),
    "quantile_abs": Metric(
        "quantile of |d|, within 1%",
        d.quantile_abs,
        arguments=("q",),
        plain=False,
        needs=_only(ErrorSketch()),
    ),
    "kl": Metric(
        "mean KL divergence in nats, with last-axis rows as logits",
        d.kl,
        plain=False,
        needs=_only(Divergence(), Summary("ref")),
        blind_spots=(blind.ONE_ELEMENT, blind.PHASE, blind.SHIFT, blind.PROBABILITIES),
    ),
    "top1": Metric(
        "share of last-axis rows with the same argmax",
        d.top1,
        worst=-_INF,
        plain=False,
        needs=_only(Argmaxes()),
        blind_spots=(blind.ONE_ELEMENT, blind.PHASE),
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
        d.error_ratio,
        plain=False,
        needs=_DIFFERENCES_ALONE,
    ),
}

STATS_METRICS: dict[str, Metric] = {
    "min": Metric("smallest finite value", s.field("min")),
    "max": Metric("largest finite value", s.field("max")),
    "mean": Metric("mean of the finite values", s.average("sum")),
    "std": Metric("standard deviation, with n - 1", s.std),
    "abs_mean": Metric("mean magnitude", s.average("sum_abs")),
    "absmax": Metric("largest magnitude", s.absmax),
    "l2": Metric("L2 norm", s.l2),
    "range": Metric("max - min", s.value_range),
    "quantile": Metric(
        "quantile of the finite values, within 1%",
        s.quantile,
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
    "n_nan": Metric("NaN elements", s.count("n_nan"), "count"),
    "n_inf": Metric("infinite elements", s.count("n_posinf", "n_neginf"), "count"),
    "n_posinf": Metric("elements that are +inf", s.count("n_posinf"), "count"),
    "n_neginf": Metric("elements that are -inf", s.count("n_neginf"), "count"),
    "n_zero": Metric("zeros", s.count("n_zero"), "count"),
    "n_neg": Metric("finite values below zero", s.count("n_neg"), "count", skips=("n_neginf",)),
    "n_pos": Metric("finite values above zero", s.n_pos, "count", skips=("n_posinf",)),
    "zero_pct": Metric("zeros as a percentage of all elements", s.zero_pct, "share"),
    "range_pct": Metric(
        "percentage of all elements from lo to hi, inclusive",
        s.range_pct,
        "share",
        arguments=("lo", "hi"),
        plain=False,
        needs=lambda side, low, high: [Summary(side), InRange(side, low, high)],
    ),
    "digest": Metric("128-bit hash of the bytes", s.digest, "text", needs=lambda side: [Digest(side)]),
}
