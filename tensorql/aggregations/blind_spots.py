"""A blind spot is an error that a metric cannot see. The registry says which metric has which."""

# mypy: no-warn-return-any

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tensorql.aggregations import diff_metrics as d
from tensorql.aggregations.differences import MaxRelative
from tensorql.aggregations.kernels.constants import KL_UNIT, SHIFT_ROUNDING
from tensorql.aggregations.results import AggregateResults, PooledResults
from tensorql.aggregations.rowwise import Divergence
from tensorql.aggregations.summary import Summary
from tensorql.core.dtypes import Array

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

    def rows(self, m: AggregateResults) -> Array:
        if self.inherited and isinstance(m, PooledResults):
            return m.over_members(np.maximum, self.rows(m.members), False)
        return self.test(m)

    def explanation(self, metric: str) -> str:
        return f"{metric} does not see {self.unseen}; {self.remedy} does"


def _error_at_zero(m: AggregateResults) -> Array:
    return m.fields(MaxRelative())["at_zero"] > 0


def _zero_reference(m: AggregateResults) -> Array:
    return (m["max_r"] == 0) & (m["max_d"] > 0)


def _errors_within_atol(m: AggregateResults) -> Array:
    """The count is 0 in a row that differs, or what it lets through would alone make the row differ."""
    finds_nothing = m.beyond_tolerance & (m["mismatched"] == 0)
    tolerated = m["sum_tolerated"] / m["n_compared"]
    return finds_nothing | m.too_large_for(tolerated, m.mean("sum_abs_r", "r"))


def _one_element_rows(m: AggregateResults) -> Array:
    has_one = np.array([not shape or shape[-1] == 1 for shape in m.facts.shape], bool)
    return has_one & m.beyond_tolerance


def _complex_values(m: AggregateResults) -> Array:
    return m.is_complex & m.beyond_tolerance


def _shifted_log_probabilities(m: AggregateResults) -> Array:
    """Logits mean the same after a shift. Values that are never positive may be log-probabilities instead."""
    never_positive = m.fields(Summary("ref"))["max"] <= SHIFT_ROUNDING
    totals = m.fields(Divergence())
    return never_positive & (totals["sum_shift"] > totals["sum_kl"]) & m.beyond_tolerance


def _probabilities(m: AggregateResults) -> Array:
    """Taken as logits, any two rows of probabilities are nearly the same flat distribution."""
    values = m.fields(Summary("ref"))
    row_sum = values["sum"] / (m.fields(Divergence())["n_rows"] * KL_UNIT)
    in_range = (values["min"] >= 0) & (values["max"] <= 1) & (values["n_neginf"] == 0)
    return in_range & (row_sum > 0) & (row_sum < 1 + _ROUNDED_SUM) & m.beyond_tolerance


def _beyond_angle(similarity: Callable[[AggregateResults], Array]) -> Callable[[AggregateResults], Array]:
    """Make a test for rows over twice as far apart as two vectors of one length at that angle."""
    return lambda m: m.rel_l2 > np.maximum(_NOTABLE_REL_L2, 2 * np.sqrt(2 - 2 * similarity(m)))


SCALE = BlindSpot("a change of scale", "rel_l2", _beyond_angle(d.cosine))
SCALE_OR_OFFSET = BlindSpot("a change of scale or offset", "rel_l2", _beyond_angle(d.pearson))
AT_ZERO = BlindSpot("errors where the reference is 0", "max_abs", _error_at_zero)
ZERO_REFERENCE = BlindSpot(
    "errors against an all-zero reference", "max_abs", _zero_reference, inherited=False
)
CONSTANT_SIDE = BlindSpot(
    "errors where one side is constant", "rel_l2", lambda m: np.isnan(d.pearson(m)), inherited=False
)
BELOW_FLOOR = BlindSpot("changes in values below 1e-8", "rel_l2", d.near_update_floor, inherited=False)
WITHIN_ATOL = BlindSpot(
    "errors that lie within atol but are large for this tensor", "rel_l2", _errors_within_atol
)
ONE_ELEMENT = BlindSpot("errors along a last axis of one element", "max_abs", _one_element_rows)
PHASE = BlindSpot("the phase of complex values", "rel_l2", _complex_values)
SHIFT = BlindSpot("a shift of values that may be log-probabilities", "max_abs", _shifted_log_probabilities)
PROBABILITIES = BlindSpot("errors in probabilities, which are not logits", "max_abs", _probabilities)
