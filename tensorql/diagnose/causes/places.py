"""A profile shows where an error lies: in which elements, and at which indices of each axis."""

from __future__ import annotations

from dataclasses import replace
from math import inf, log2, prod, sqrt

import numpy as np

from tensorql.answer.notes import Affine, Place, Span
from tensorql.core.boxes import unravel
from tensorql.core.dtypes import FLOAT64, Array
from tensorql.diagnose.causes.fits import roundest, roundest_scale
from tensorql.diagnose.evidence.profile import (
    DD,
    N_BEYOND,
    N_NONFINITE,
    N_WORST,
    N_ZERO,
    RD,
    RR,
    D,
    N,
    Profile,
)
from tensorql.diagnose.score import DISCOUNT, FAR, FEW, GAIN, MARGIN, SHARP, VERY_FAR, explains

_LONGEST_PERIOD = 256


def place_of(profile: Profile) -> tuple[Place, bool] | None:
    """Return the place that stands out, if any, and whether the error there is of another kind."""
    totals = profile.totals
    n_differ = int(profile.counts[:2].sum() + totals[N_NONFINITE])
    everywhere = Place("beyond", int(totals[N_BEYOND]), n_differ, int(totals[N] + totals[N_NONFINITE]))
    if totals[N_NONFINITE]:
        place = _of_flagged(profile, replace(everywhere, kind="nonfinite", count=int(totals[N_NONFINITE])))
        return place, _is_narrow(place)
    flagged = _of_flagged(profile, everywhere) if _is_clean_elsewhere(profile) else None
    if flagged and (flagged.element or flagged.spans):
        return flagged, True
    if worst := _of_worst(profile, everywhere):
        return worst, True
    if above_noise := _above_noise(profile, everywhere):
        place, gap = above_noise
        return place, gap >= FAR or flagged is not None
    return (flagged, True) if flagged and _is_narrow(flagged) else None


def _is_narrow(place: Place) -> bool:
    return bool(place.element or place.spans or VERY_FAR * place.count <= place.numel)


def _is_clean_elsewhere(profile: Profile) -> bool:
    """The elements beyond the tolerance may be no more than the tail of some noise."""
    totals = profile.totals
    n_within = totals[N] - totals[N_BEYOND]
    if not totals[N_BEYOND] or VERY_FAR * n_within < totals[N]:
        return False
    beyond = profile.errors[0] / totals[N_BEYOND]
    return bool(sqrt(beyond) >= SHARP * sqrt(max(0.0, totals[DD] - profile.errors[0]) / n_within))


def _of_flagged(profile: Profile, place: Place) -> Place:
    field = N_NONFINITE if place.kind == "nonfinite" else N_BEYOND
    flags = [sums[field] > 0 for sums in profile.along]
    is_binned = any(profile.bin_width(axis) > 1 for axis in range(len(flags)))
    if place.count == 1 and place.numel > 2 and not is_binned:
        return replace(place, element=tuple(int(own.argmax()) for own in flags))
    extents = (int(own.sum()) * profile.bin_width(axis) for axis, own in enumerate(flags))
    is_dense = 2 * place.count >= prod(extents)
    spans = []
    for axis, own in enumerate(flags):
        span = span_of(profile, axis, own)
        if span and _is_telling(span, place.count, is_dense):
            spans.append(span)
    spans.sort(key=lambda span: span.count / span.size)
    inside = _inside(profile, spans[0].axis, flags[spans[0].axis]) if spans and field == N_BEYOND else None
    return replace(place, spans=tuple(sorted(spans, key=lambda span: span.axis)), inside=inside)


def _is_telling(span: Span, n_elements: int, is_dense: bool) -> bool:
    """Any few elements touch only some indices of an axis. That says nothing unless they fill them."""
    is_small = 2 * span.count <= span.size
    if span.form == "scattered":
        return is_small and is_dense and n_elements > span.count
    return is_small or is_dense


def _of_worst(profile: Profile, place: Place) -> Place | None:
    """A few elements stand out if they are far worse than the next, and hold most of the error."""
    weighted, positions, errors = profile.worst.T
    gaps = np.flatnonzero((weighted[:-1] >= FAR * weighted[1:]) & (weighted[:-1] > 0))
    count = int(gaps[-1]) + 1 if len(gaps) else 0
    if (
        not count
        or FAR * count > place.numel
        or GAIN**2 * np.square(errors[:count]).sum() < profile.totals[DD]
    ):
        return None
    indices = np.array([unravel(int(position), profile.shape) for position in positions[:count]])
    place = replace(place, kind="beyond" if count == place.count else "worse", count=count)
    if count == 1:
        return replace(place, element=tuple(indices[0].tolist()))
    listed = (tuple(np.unique(along).tolist()) for along in indices.T)
    spans = (Span(axis, profile.shape[axis], len(own), "listed", own) for axis, own in enumerate(listed))
    return replace(place, spans=tuple(span for span in spans if span.count < span.size))


def _above_noise(profile: Profile, place: Place) -> tuple[Place, float] | None:
    """Return the indices whose error is above that of all the others, with the gap between the two."""
    found = []
    for axis in range(len(profile.shape)):
        if (split := _split(profile.along[axis])) and (span := span_of(profile, axis, split[0])):
            flags, gap = split
            if span.form != "scattered" or 2 * span.count <= span.size:
                found.append((gap, span, flags))
    if not found:
        return None
    gap, first, flags = max(found, key=lambda each: each[0])
    sums = profile.along[first.axis]
    there, elsewhere = (
        sqrt(sums[DD][own].sum() / sums[N][own].sum()) for own in (flags, ~flags & (sums[N] > 0))
    )
    if not there > GAIN * elsewhere:
        return None
    spans = tuple(span for own, span, _ in found if span is first or span.form != "scattered")
    contrast = there / max(elsewhere, there * FLOAT64.epsilon)
    return replace(place, spans=spans, contrast=contrast, inside=_inside(profile, first.axis, flags)), gap


def _split(sums: Array) -> tuple[Array, float] | None:
    """Part the indices of an axis into two levels of error, where stating two saves the most bits.

    An error counts against its own values and the usual ones together, so that neither huge nor tiny values
    stand out by their size alone.
    """
    used = np.flatnonzero(sums[N] >= FEW)
    if len(used) < 2:
        return None
    signal = sums[RR][used] / sums[N][used]
    errors = sums[DD][used] / sums[N][used] / (signal + (np.median(signal) or signal.mean() or 1.0))
    errors = errors.clip(errors.max() * FLOAT64.epsilon)
    order = np.argsort(-errors)
    ranked = errors[order]
    n_high = np.arange(1, len(used))
    high = np.cumsum(ranked)[:-1] / n_high
    low = np.cumsum(ranked[::-1])[::-1][1:] / n_high[::-1]
    lengths = n_high * np.log2(high) + n_high[::-1] * np.log2(low)
    count = int(lengths.argmin()) + 1
    saved = (
        (len(used) * np.log2(errors.mean()) - lengths[count - 1]) / 2 * np.median(sums[N][used]) / DISCOUNT
    )
    gap = sqrt(ranked[count - 1] / ranked[count])
    if not (gap >= GAIN and saved > MARGIN + min(count, len(used) - count) * log2(len(used))):
        return None
    flags = np.zeros(sums.shape[1], bool)
    flags[used[order[:count]]] = True
    return flags, gap


def span_of(profile: Profile, axis: int, flags: Array) -> Span | None:
    """Describe some indices in the shortest way. Return None if they are all."""
    size = profile.shape[axis]
    width = profile.bin_width(axis)
    at = np.flatnonzero(flags)
    if flags.all() or not len(at):
        return None
    span = Span(axis, size, min(size, len(at) * width), "scattered")
    start = int(at[0]) * width
    stop = min(size, (int(at[-1]) + 1) * width)
    holes = np.flatnonzero(~flags)
    if stop - start == 1:
        return replace(span, form="listed", indices=(start,))
    if stop - start == span.count:
        return replace(span, form="range", indices=(start, stop))
    if width == 1 and (period := _period(flags)):
        return replace(span, form="periodic", indices=tuple(at[at < period].tolist()), period=period)
    if stop - start == size and holes[-1] - holes[0] + 1 == len(holes) >= len(at):
        return replace(span, form="border", indices=(int(holes[0]) * width, (int(holes[-1]) + 1) * width))
    if width == 1 and len(at) < N_WORST and 2 * len(at) <= size:
        return replace(span, form="listed", indices=tuple(at.tolist()))
    is_range = 2 * span.count > stop - start and 2 * (stop - start) <= size
    return replace(span, form="range", indices=(start, stop)) if is_range else span


def _period(flags: Array) -> int | None:
    for period in range(2, min(len(flags) // FAR, _LONGEST_PERIOD) + 1):
        if (flags[period:] == flags[:-period]).all():
            return period if flags[:period].sum() < N_WORST else None
    return None


def _inside(profile: Profile, axis: int, flags: Array) -> Affine | None:
    """Return the one factor or offset that explains the error at these indices, if there is one."""
    sums = profile.along[axis][:, flags].sum(1)
    if sums[N_ZERO] >= sums[N]:
        return Affine(0.0)
    count = int(sums[N])
    least = sqrt(FLOAT64.epsilon * sums[DD])

    def after_scale(scale: float) -> float:
        return sqrt(max(0.0, sums[DD] - 2 * (scale - 1) * sums[RD] + (scale - 1) ** 2 * sums[RR])) + least

    def after_offset(offset: float) -> float:
        shift = offset / profile.unit
        return sqrt(max(0.0, sums[DD] - 2 * shift * sums[D] + shift**2 * count)) + least

    scale = float(1 + sums[RD] / sums[RR]) if sums[RR] else inf
    offset = float(sums[D] / count * profile.unit)
    if 0 < abs(scale) < inf and explains(
        min(after_scale(1), after_scale(0)) / GAIN, after_scale(scale), count - 1
    ):
        return roundest_scale(scale, after_scale, count)
    if explains(min(after_offset(0), sqrt(sums[RR])) / GAIN, after_offset(offset), count - 1):
        return Affine(offset=roundest(offset, after_offset, count))
    return None
