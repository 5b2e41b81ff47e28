"""A blind spot is an error that a metric cannot see. The registry says which metric has which."""

# mypy: no-warn-return-any

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tensorql.aggregations import diff_metrics as d
from tensorql.aggregations.differences import MaxRelative
from tensorql.aggregations.kernels.constants import KL_UNIT, SHIFT_ROUNDING
from tensorql.aggregations.results import AggregateResults, PooledResults
from tensorql.aggregations.rowwise import Divergence
from tensorql.aggregations.summary import Summary
from tensorql.core.dtypes import Array
from tensorql.core.records import dataclass

_NOTABLE_REL_L2 = 0.1
_ROUNDED_SUM = 0.02
"""A row of probabilities may sum to this much above 1 once it is rounded.

The top few of a row sum to less.
"""


@dataclass(frozen=True)
class BlindSpot:
    unseen: str
    remedy: str
    """`remedy` is a column that does see it."""
    test: Callable[[AggregateResults], Array]
    inherited: bool = True
    """`inherited` says whether a group has it if a member does.

    If not, the test applies to the group's pooled elements.
    """

    def rows(self, results: AggregateResults) -> Array:
        if self.inherited and isinstance(results, PooledResults):
            return results.over_members(np.maximum, self.rows(results.members), False)
        return self.test(results)

    def explanation(self, metric: str) -> str:
        return f"{metric} does not see {self.unseen}; {self.remedy} does"


def _error_at_zero(results: AggregateResults) -> Array:
    return results.fields(MaxRelative())["at_zero"] > 0


def _zero_reference(results: AggregateResults) -> Array:
    return (results["max_r"] == 0) & (results["max_d"] > 0)


def _errors_within_atol(results: AggregateResults) -> Array:
    """The count is 0 in a row that differs, or what it lets through would alone make the row differ."""
    finds_nothing = results.beyond_tolerance & (results["mismatched"] == 0)
    tolerated = results["sum_tolerated"] / results["n_compared"]
    return finds_nothing | results.too_large_for(tolerated, results.mean("sum_abs_r", "r"))


def _one_element_rows(results: AggregateResults) -> Array:
    has_one = np.array([not shape or shape[-1] == 1 for shape in results.facts.shape], bool)
    return has_one & results.beyond_tolerance


def _complex_values(results: AggregateResults) -> Array:
    return results.is_complex & results.beyond_tolerance


def _shifted_log_probabilities(results: AggregateResults) -> Array:
    """Logits mean the same after a shift. Values that are never positive may be log-probabilities instead."""
    never_positive = results.fields(Summary("ref"))["max"] <= SHIFT_ROUNDING
    totals = results.fields(Divergence())
    return never_positive & (totals["sum_shift"] > totals["sum_kl"]) & results.beyond_tolerance


def _probabilities(results: AggregateResults) -> Array:
    """Taken as logits, any two rows of probabilities are nearly the same flat distribution."""
    values = results.fields(Summary("ref"))
    row_sum = values["sum"] / (results.fields(Divergence())["n_rows"] * KL_UNIT)
    in_range = (values["min"] >= 0) & (values["max"] <= 1) & (values["n_neginf"] == 0)
    return in_range & (row_sum > 0) & (row_sum < 1 + _ROUNDED_SUM) & results.beyond_tolerance


def _beyond_angle(similarity: Callable[[AggregateResults], Array]) -> Callable[[AggregateResults], Array]:
    """Make a test for rows over twice as far apart as two vectors of one length at that angle."""
    return lambda results: (
        results.rel_l2 > np.maximum(_NOTABLE_REL_L2, 2 * np.sqrt(2 - 2 * similarity(results)))
    )


SCALE = BlindSpot("a change of scale", "rel_l2", _beyond_angle(d.cosine))
SCALE_OR_OFFSET = BlindSpot("a change of scale or offset", "rel_l2", _beyond_angle(d.pearson))
AT_ZERO = BlindSpot("errors where the reference is 0", "max_abs", _error_at_zero)
ZERO_REFERENCE = BlindSpot(
    "errors against an all-zero reference", "max_abs", _zero_reference, inherited=False
)
CONSTANT_SIDE = BlindSpot(
    "errors where one side is constant",
    "rel_l2",
    lambda results: np.isnan(d.pearson(results)),
    inherited=False,
)
BELOW_FLOOR = BlindSpot("changes in values below 1e-8", "rel_l2", d.near_update_floor, inherited=False)
WITHIN_ATOL = BlindSpot(
    "errors that lie within atol but are large for this tensor", "rel_l2", _errors_within_atol
)
ONE_ELEMENT = BlindSpot("errors along a last axis of one element", "max_abs", _one_element_rows)
PHASE = BlindSpot("the phase of complex values", "rel_l2", _complex_values)
SHIFT = BlindSpot("a shift of values that may be log-probabilities", "max_abs", _shifted_log_probabilities)
PROBABILITIES = BlindSpot("errors in probabilities, which are not logits", "max_abs", _probabilities)
