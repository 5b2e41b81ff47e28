"""Causes that no view can undo. Each function returns the detail if its cause is verified."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from tensorql.core.boxes import Shape
from tensorql.core.dtypes import DType
from tensorql.core.statuses import NONFINITE
from tensorql.core.units import counted
from tensorql.diagnose.evidence.localization import MAX_LISTED, ErrorProfile, Extent, largest_value
from tensorql.diagnose.hypothesis import Outcome

_MOST = 0.9
_CONTRAST = 20
"""How many times the errors in a faulty place exceed those elsewhere, absolutely and relatively."""
_FEW = 1e-3


@dataclass(frozen=True)
class Discrepancy:
    """A pair that differs, and that no repair fits."""

    shape: Shape
    outcome: Outcome
    profile: ErrorProfile | None
    """None where a sample showed that it could find nothing."""
    range_type: DType
    """The type whose range the actual has been through."""
    is_model_input: bool
    inherited_from: str | None
    """An earlier row whose error accounts for this one's."""
    tied_scores: str | None = None
    """`tied_scores` names a tensor in which both sides' indices choose equal scores."""


def inputs_differ(pair: Discrepancy) -> str | None:
    return "the two runs were given different inputs" if pair.is_model_input else None


def tie(pair: Discrepancy) -> str | None:
    if pair.tied_scores is None:
        return None
    return f"the indices differ only among equal values of '{pair.tied_scores}'"


def overflow(pair: Discrepancy) -> str | None:
    profile = pair.profile
    if profile is None or not profile.n_too_large:
        return None
    if pair.outcome.status == NONFINITE and pair.inherited_from is not None:
        return None
    if not profile.n_nonfinite and profile.too_large_error < _MOST * (
        profile.outlier_error + profile.other_error
    ):
        return None
    limit = f"{largest_value(pair.range_type):g}, the largest {pair.range_type}"
    return f"the reference has {counted(profile.n_too_large, 'value')} beyond {limit}"


def constant(pair: Discrepancy) -> str | None:
    value = pair.profile.only_value if pair.profile else None
    if (
        value is None
        or prod(pair.shape) < 2
        or (pair.outcome.status == NONFINITE and pair.inherited_from is not None)
    ):
        return None
    return f"every element of the actual is {value + 0:.6g}"


def inherited(pair: Discrepancy) -> str | None:
    return None if pair.inherited_from is None else f"the error at '{pair.inherited_from}' can explain it"


def localized(pair: Discrepancy) -> str | None:
    profile, numel = pair.profile, prod(pair.shape)
    if profile is None or not profile.n_outliers or not _stands_out(profile, numel):
        return None
    count, n_differ = profile.n_outliers, profile.n_unequal + profile.n_nonfinite
    places = [_place(extent, axis, pair.shape[axis]) for axis, extent in enumerate(profile.extents)]
    where = f", all at {' and '.join(filter(None, places))}" if any(places) else ""
    if count == 1 and numel > 2:
        where = f" at {[extent.low for extent in profile.extents]}"
    elif not where and count > max(_FEW * numel, min(MAX_LISTED, numel / 3)):
        return None
    broken = "NaN or inf" if profile.n_nonfinite == count else ""
    if n_differ > count:
        kind = broken or ("far worse than the rest" if profile.n_other_mismatches else "beyond the tolerance")
        which = f"{count:,} are {kind}" if count > 1 else f"1 is {kind}{',' * where.startswith(' ')}"
        return f"{n_differ:,} of {counted(numel, 'element')} differ; {which}{where}"
    if where.startswith(" "):
        return f"only the element{where}"
    share = f"{count:,} of {counted(numel, 'element')}{f' are {broken}' if broken and count > 1 else ''}"
    return share + where if where else f"only {share}"


def _stands_out(profile: ErrorProfile, numel: int) -> bool:
    """Whether these errors are of another kind than the rest, rather than the tail of some noise."""
    outliers, others = profile.outlier_error, profile.other_error
    if profile.n_nonfinite == profile.n_outliers:
        return True
    if profile.n_other_mismatches and outliers < _MOST * (outliers + others):
        return False
    absolutely = outliers * (numel - profile.n_outliers) >= _CONTRAST**2 * others * profile.n_outliers
    return absolutely and outliers * profile.other_signal >= _CONTRAST**2 * others * profile.outlier_signal


def _place(extent: Extent, axis: int, size: int) -> str | None:
    span = extent.high - extent.low + 1
    if span == 1:
        return f"index {extent.low} of axis {axis}" if size > 1 else None
    if extent.few is not None and len(extent.few) < span and 4 * len(extent.few) <= size:
        return f"indices {extent.few} of axis {axis}"
    return f"{extent.low}:{extent.high + 1} of axis {axis}" if 2 * span <= size else None
