"""Lay out a profile: one number for each row of a diff or of a gate, in the order of the rows."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby

from tensorql.answer.answer import Answer, Gate, Profile
from tensorql.core.errors import printable
from tensorql.core.labels import unlabelled
from tensorql.core.records import dataclass
from tensorql.core.statuses import BROKEN_STATUSES
from tensorql.core.units import counted
from tensorql.output.charts.marks import (
    NO_VALUE,
    Axis,
    Callout,
    Dots,
    Drawing,
    LegendEntry,
    Stroke,
    Tick,
    groups,
    strokes_above,
    strokes_through,
)
from tensorql.output.charts.scale import Scale
from tensorql.output.text.names import shortened

_MOST_LIMITS = 3
_MOST_JOINED = 500
_OWN_ERROR = "Each step's own error"
_TONES = ("passed", "equal", "close", "differs", "elsewhere", "broken", "failed")
"""The worst tone comes last, and so is painted on top."""
_WORDS = {"elsewhere": "met this limit, but failed the gate"}


@dataclass(frozen=True)
class RowProfile:
    title: str
    quantity: str
    names: list[str]
    statuses: list[str]
    values: list[float | None]
    failed: list[bool | None]
    """`failed` says whether a gate failed each row. It is None for a row that none judged."""
    limits: list[float | None] | None = None
    landmark: tuple[int, str] | None = None
    """`landmark` is a row to point at, with what to say of it."""
    is_met: list[bool] | None = None
    """`is_met` says whether each row keeps to `limits`, which are only a part of the gate's condition."""
    of_run: list[float | None] | None = None

    @property
    def tones(self) -> list[str]:
        return list(map(_tone, self.statuses, self.failed, self.is_met or [False] * len(self.names)))


def error_profile(answer: Answer) -> RowProfile:
    """Return `rel_l2` for every row of an answer that has a profile."""
    assert answer.profile is not None
    profile = answer.profile()
    is_replayed = answer.summary.trace is not None and answer.summary.trace.replayed
    title = f"{_OWN_ERROR if is_replayed else 'Error'} in {order_name(answer, profile.names)}"
    unjudged: list[bool | None] = [None] * len(profile.names)
    landmark = _first_error(answer, profile)
    return RowProfile(
        title,
        "rel_l2",
        profile.names,
        profile.statuses,
        profile.rel_l2,
        unjudged,
        None,
        landmark,
        of_run=profile.of_run,
    )


def gate_profiles(answer: Answer, gate: Gate) -> list[RowProfile]:
    """Return a profile for each of the first few limits in a gate's condition."""
    limits = gate.limits()[:_MOST_LIMITS]
    if not limits:
        return []
    judgements = gate.judgements()
    names = [judgement.name for judgement in judgements]
    failed: list[bool | None] = [judgement.failure is not None for judgement in judgements]
    worst = None
    if gate.culprit and gate.culprit.name in names:
        worst = names.index(gate.culprit.name), "worst"
    is_of_tensors = answer.summary.statuses is not None and "count" not in answer.table
    order = f", in {order_name(answer, names)}" if is_of_tensors else ""
    profiles: list[RowProfile] = []
    for limit in limits:
        quantity = printable(limit.quantity)
        title = f"{quantity} against its limit{order}"
        landmark = worst if worst and not limit.is_met[worst[0]] else None
        rows = names, limit.statuses, limit.values, failed, limit.bounds
        profiles.append(RowProfile(title, quantity, *rows, landmark, limit.is_met))
    return profiles


def order_name(answer: Answer, labels: Sequence[str]) -> str:
    within = "execution order" if answer.summary.in_execution_order else "name order"
    first, last = (unlabelled(label)[1] for label in (labels[0], labels[-1])) if labels else ({}, {})
    varying = [key for key in first | last if first.get(key) != last.get(key)]
    return f"{within}, {varying[0]} by {varying[0]}" if varying else within


def _first_error(answer: Answer, profile: Profile) -> tuple[int, str] | None:
    summary = answer.summary
    if summary.origins:
        name = summary.origins[0]
        words = "error is born at"
    elif summary.statuses and summary.statuses.first is not None:
        name = summary.statuses.first
        words = "first to differ:"
    else:
        return None
    pinned = f"{name} ["  # A profile's names carry their coordinates.
    rows = [row for row, label in enumerate(profile.names) if label == name or label.startswith(pinned)]
    if not rows:
        return None
    row = next((row for row in rows if profile.statuses[row] not in ("equal", "close")), rows[0])
    return row, f"{words} {shortened([printable(name)], 48)[0]}"


def lay_out_profile(profile: RowProfile, most_dots: int | None = None) -> Drawing:
    """Rows that must share a dot show the worst of their values."""
    values = _finite(profile.values)
    limits = _finite(profile.limits or [])
    of_run = _finite(profile.of_run or [])
    scale = Scale.of([*values, *limits, *of_run])
    count = len(values)
    xs = [(row + 0.5) / count for row in range(count)]
    ys = [scale.share(value) for value in values]
    tones = profile.tones
    shown: Iterable[int] = range(count)
    if most_dots is not None:
        shown = [
            max(range(count)[run], key=lambda row: (ys[row], values[row] != 0))
            for run in groups(count, most_dots)
        ]
    rows_of: dict[str, list[int]] = {tone: [] for tone in _TONES}
    for row in shown:
        rows_of[tones[row]].append(row)
    dots = [
        Dots(tone, [xs[row] for row in rows], [ys[row] for row in rows], rows)
        for tone, rows in rows_of.items()
        if rows
    ]
    strokes = _limit_strokes(limits, scale)
    is_run_broken = [value is not None and math.isnan(value) for value in profile.of_run or []]
    if of_run:
        strokes = strokes_through("run", xs, [scale.share(value) for value in of_run])
        strokes += strokes_above("run", xs, is_run_broken, 0.5 / count)
    elif profile.limits is None and count <= _MOST_JOINED:
        strokes = strokes_through("faint", xs, ys)
    callout = None
    if profile.landmark:
        row, words = profile.landmark
        callout = Callout(xs[row], ys[row], words)
    no_value = None
    if any(is_run_broken):
        no_value = "broken"
    elif NO_VALUE in ys:
        no_value = "no value" if set(BROKEN_STATUSES).isdisjoint(profile.statuses) else "broken"
    ends = [Tick(0, "first"), Tick(0.5, counted(count, "row")), Tick(1, "last")]
    x = Axis("", lambda most: ends)
    y = Axis(profile.quantity, scale.ticks)
    legend = _legend(tones, limits)
    if of_run:
        legend.append(LegendEntry("run", "the whole run's error, up to that step"))
    return Drawing(profile.title, "", x, y, strokes, dots, callout=callout, legend=legend, no_value=no_value)


def _finite(values: Sequence[float | None]) -> list[float | None]:
    return [value if value is not None and math.isfinite(value) else None for value in values]


def _tone(status: str, failed: bool | None, is_met: bool) -> str:
    if failed and is_met:
        return "elsewhere"
    if failed is not None:
        return "failed" if failed else "passed"
    return "broken" if status in BROKEN_STATUSES else status


def _limit_strokes(limits: Sequence[float | None], scale: Scale) -> list[Stroke]:
    """Each run of rows that have one limit gets a level stroke."""
    strokes = []
    start = 0
    for limit, run in groupby(limits):
        stop = start + len(list(run))
        if limit is not None:
            strokes.append(
                Stroke("limit", [start / len(limits), stop / len(limits)], [scale.share(limit)] * 2)
            )
        start = stop
    return strokes


def _legend(tones: Sequence[str], limits: Sequence[float | None]) -> list[LegendEntry]:
    counts = Counter(tones)
    shown = [tone for tone in reversed(_TONES) if counts[tone]]
    entries = [LegendEntry(tone, f"{counts[tone]:,} {_WORDS.get(tone, tone)}") for tone in shown]
    bounds = {limit for limit in limits if limit is not None}
    if bounds:
        text = f"{bounds.pop():.9g}" if len(bounds) == 1 else "for each row"
        entries.append(LegendEntry("limit", f"limit {text}"))
    return entries
