"""Errors that a metric cannot see. A gate that passes such a row on that metric warns of it."""

# mypy: no-warn-return-any

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from tensorql.aggregations import diff_metrics as d
from tensorql.aggregations.differences import MaxRelative
from tensorql.aggregations.results import MAX_CLOSE_REL_L2, AggregateResults
from tensorql.aggregations.summary import Summary
from tensorql.core.dtypes import Array
from tensorql.core.errors import some_of
from tensorql.expr.columns import TensorColumns

_COARSE_EPSILON = 2.0**-4
"""That of the finest type of 8 bits."""


@dataclass(frozen=True)
class BlindSpot:
    metrics: tuple[str, ...]
    unseen: str
    remedy: str
    rows: Callable[[AggregateResults], Array]


def _far(m: AggregateResults) -> Array:
    return m.rel_l2 > MAX_CLOSE_REL_L2


def _beyond_angle(similarity: Callable[[AggregateResults], Array]) -> Callable[[AggregateResults], Array]:
    """Rows more than twice as far apart as two vectors of one length at that angle."""
    return lambda m: _far(m) & (m.rel_l2 > 2 * np.sqrt(2 - 2 * similarity(m)))


def _one_logit(m: AggregateResults) -> Array:
    return np.array([not shape or shape[-1] == 1 for shape in m.facts.shape], bool) & (m["max_d"] > 0)


def _beyond_coarse_rounding(m: AggregateResults) -> Array:
    return (d.epsilon(m) >= _COARSE_EPSILON) & (m.rel_l2 > d.epsilon(m) / 2)


BLIND_SPOTS = (
    BlindSpot(
        ("max_rel",),
        "errors where the reference is 0",
        "max_abs",
        lambda m: m.fields(MaxRelative())["at_zero"] > 0,
    ),
    BlindSpot(
        ("rel_err",),
        "how large an error is against a reference that is all zero",
        "rel_l2",
        lambda m: (m["max_r"] == 0) & (m["max_d"] > 0),
    ),
    BlindSpot(("growth",), "errors of a few steps of so narrow a dtype", "rel_l2", _beyond_coarse_rounding),
    BlindSpot(
        ("growth",),
        "errors that follow one as large as its reference",
        "rel_l2",
        lambda m: _far(m) & (d.error_before(m) >= 1),
    ),
    BlindSpot(("cosine",), "a change of scale", "rel_l2", _beyond_angle(d.cosine)),
    BlindSpot(("pearson",), "a change of scale or offset", "rel_l2", _beyond_angle(d.pearson)),
    BlindSpot(("kl", "top1"), "errors along a last axis of one element", "max_abs", _one_logit),
    BlindSpot(("update_ratio",), "changes in values below 1e-9", "rel_l2", d.below_update_floor),
    BlindSpot(
        ("n_mismatch", "mismatch_pct"),
        "errors in values that all lie within the default atol",
        "status",
        lambda m: _far(m) & (m["mismatched"] == 0) & (m.differences.tolerance is None),
    ),
)


def blind_warnings(metrics: Iterable[str], columns: TensorColumns, passed: Array) -> list[str]:
    """For a gate on these metrics, which passed these rows."""
    warnings, named = [], set(metrics)
    if columns.metrics.one_sided:
        return _unasked_infinities(named, columns, passed)
    for spot in BLIND_SPOTS:
        for metric in (metric for metric in spot.metrics if metric in named):
            if len(rows := np.flatnonzero(passed & spot.rows(columns.measured))):
                warnings.append(
                    f"{metric} does not see {spot.unseen}, as in {some_of(columns.labels(rows))}; "
                    f"also gate on {spot.remedy}"
                )
    return warnings


def _unasked_infinities(named: set[str], columns: TensorColumns, passed: Array) -> list[str]:
    """They do not fail a gate as NaN does, since attention masks hold them on purpose."""
    if columns.metrics.finite_only or named & {"n_inf", "n_posinf", "n_neginf"}:
        return []
    fields = columns.measured.fields(Summary("ref"))
    if not len(rows := np.flatnonzero(passed & (fields["n_posinf"] + fields["n_neginf"] > 0))):
        return []
    return [f"the gate does not see the infinities in {some_of(columns.labels(rows))}; also gate on n_inf"]
