"""Causes that no view can undo. Each function returns the detail if its cause is verified."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from tensorql.aggregations.results import NONFINITE
from tensorql.core.boxes import Shape
from tensorql.core.dtypes import DType
from tensorql.core.units import counted
from tensorql.diagnose.hypothesis import Outcome
from tensorql.diagnose.localization import MAX_LISTED, Extent, Survey, largest_value

_MOST = 0.9
_CONTRAST = 20
"""How many times the errors in a faulty place exceed those elsewhere, absolutely and relatively."""
_FEW = 1e-3


@dataclass(frozen=True)
class Case:
    """A pair that differs, and that no repair fits."""

    shape: Shape
    outcome: Outcome
    survey: Survey | None
    """None where a sample showed that it could find nothing."""
    range_type: DType
    """The type whose range the actual has been through."""
    is_model_input: bool
    heir_of: str | None
    """An earlier row whose error accounts for this one's."""


def inputs_differ(case: Case) -> str | None:
    return "the two runs were given different inputs" if case.is_model_input else None


def overflow(case: Case) -> str | None:
    survey = case.survey
    if survey is None or not survey.n_too_large:
        return None
    if case.outcome.status == NONFINITE and case.heir_of is not None:
        return None
    if not survey.n_nonfinite and survey.too_large_error < _MOST * (survey.loud_error + survey.quiet_error):
        return None
    limit = f"{largest_value(case.range_type):g}, the largest {case.range_type}"
    return f"the reference has {counted(survey.n_too_large, 'value')} beyond {limit}"


def constant(case: Case) -> str | None:
    value = case.survey.only_value if case.survey else None
    if (
        value is None
        or prod(case.shape) < 2
        or (case.outcome.status == NONFINITE and case.heir_of is not None)
    ):
        return None
    return f"every element of the actual is {value + 0:.6g}"


def inherited(case: Case) -> str | None:
    return None if case.heir_of is None else f"no worse than '{case.heir_of}', which ran earlier"


def localized(case: Case) -> str | None:
    survey, numel = case.survey, prod(case.shape)
    if survey is None or not survey.n_loud or not _stands_out(survey, numel):
        return None
    count = f"{survey.n_loud:,} of {counted(numel, 'element')}"
    count += " are NaN or inf" if survey.n_nonfinite == survey.n_loud > 1 else ""
    if survey.n_loud == 1 and numel > 2:
        return f"only the element at {[extent.low for extent in survey.extents]}"
    places = [_place(extent, axis, case.shape[axis]) for axis, extent in enumerate(survey.extents)]
    if any(places):
        return f"{count}, all at {' and '.join(filter(None, places))}"
    return f"only {count}" if survey.n_loud <= max(_FEW * numel, min(MAX_LISTED, numel / 3)) else None


def _stands_out(survey: Survey, numel: int) -> bool:
    """Whether these errors are of another kind than the rest, rather than the tail of some noise."""
    loud, quiet = survey.loud_error, survey.quiet_error
    if survey.n_nonfinite == survey.n_loud:
        return True
    if survey.n_quiet_mismatches and loud < _MOST * (loud + quiet):
        return False
    absolutely = loud * (numel - survey.n_loud) >= _CONTRAST**2 * quiet * survey.n_loud
    return absolutely and loud * survey.quiet_signal >= _CONTRAST**2 * quiet * survey.loud_signal


def _place(extent: Extent, axis: int, size: int) -> str | None:
    span = extent.high - extent.low + 1
    if span == 1:
        return f"index {extent.low} of axis {axis}" if size > 1 else None
    if extent.few is not None and len(extent.few) < span and 4 * len(extent.few) <= size:
        return f"indices {sorted(extent.few)} of axis {axis}"
    return f"{extent.low}:{extent.high + 1} of axis {axis}" if 2 * span <= size else None
