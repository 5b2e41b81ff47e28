"""Lay out a chart of a result's column against its steps, layers or groups."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from tensorql.answer.answer import Answer
from tensorql.answer.cells import cell, column_cells, rounded
from tensorql.answer.chart import MOST_NAMED_LINES, Chart
from tensorql.core.errors import printable
from tensorql.output.charts.marks import (
    LINE_TONES,
    NO_VALUE,
    Axis,
    Bar,
    Dots,
    Drawing,
    LegendEntry,
    Tick,
    strokes_through,
)
from tensorql.output.charts.scale import Scale, round_ticks
from tensorql.output.text.names import shortened


def charts_to_show(answer: Answer) -> list[Chart]:
    """Return the charts that say more than a diff's own profile of `rel_l2` for each tensor."""
    charts = answer.charts() if answer.charts else []
    repeats_profile = answer.profile is not None and not answer.plotted
    return [chart for chart in charts if not (repeats_profile and _is_a_profile(chart))]


def charts_beside_table(answer: Answer) -> list[Chart]:
    """A dot for each tensor's name would only repeat the table, so it takes `plot` to get that."""
    if answer.plotted:
        return charts_to_show(answer)
    is_by_name = "name" in answer.table and answer.table.keys().isdisjoint(("step", "index", "impact"))
    return [] if is_by_name else [chart for chart in charts_to_show(answer) if chart.x_name != "name"]


def _is_a_profile(chart: Chart) -> bool:
    return (chart.x_name, chart.y_name, len(chart.lines)) == ("name", "rel_l2", 1)


def lay_out_lines(chart: Chart) -> Drawing:
    scale = _scale_of(chart)
    low, high = _x_range(chart)
    strokes = []
    dots = []
    broken = Dots("broken", [], [], [])
    for number, line in reversed(list(enumerate(chart.lines))):
        tone = LINE_TONES[number] if number < MOST_NAMED_LINES else "faint"
        xs = [(x - low) / (high - low) for x in line.xs]
        ys = [scale.share(y) for y in line.ys]
        sound = Dots(tone, [], [], [], is_joined=line.is_joined and chart.categories is None)
        if sound.is_joined:
            strokes += strokes_through(tone, xs, ys)
        for x, y, row in zip(xs, ys, line.rows):
            own = broken if y == NO_VALUE else sound
            own.xs.append(x)
            own.ys.append(y)
            own.rows.append(row)
        dots.append(sound)
    return Drawing(
        _title(chart, scale),
        x=Axis(printable(chart.x_name), partial(_x_ticks, chart)),
        y=Axis(printable(chart.y_name), scale.ticks),
        strokes=strokes,
        dots=[*dots, broken],
        legend=_legend(chart),
        no_value=chart.gap_name if broken.xs else None,
        describe=_tooltips(chart),
    )


def lay_out_bars(chart: Chart, name_width: int) -> Drawing:
    """Give each point of a chart over categories a bar, for a painter that cannot put names on an axis."""
    assert chart.categories is not None
    scale = _scale_of(chart)
    points = [
        (x, row, line.label, y) for line in chart.lines for x, y, row in zip(line.xs, line.ys, line.rows)
    ]
    points.sort(key=lambda point: point[:2])
    names = [printable(f"{chart.categories[int(x)]} {label}".rstrip()) for x, _, label, _ in points]
    ys = [y for *_, y in points]
    largest = max((abs(y) for y in ys if y), default=1.0)

    def height(y: float | None) -> float | None:
        if y is None:
            return None
        return scale.share(y) if scale.is_log else abs(y) / largest

    bars = map(Bar, shortened(names, name_width), column_cells(chart.y_name, ys), map(height, ys))
    return Drawing(_title(chart, scale), bars=list(bars), no_value=chart.gap_name if None in ys else None)


def _scale_of(chart: Chart) -> Scale:
    return Scale.of(y for line in chart.lines for y in line.ys)


def _title(chart: Chart, scale: Scale) -> str:
    parts = [f"{chart.y_name} by {chart.x_name}", "log scale" if scale.is_log else "", chart.left_out]
    return printable(", ".join(filter(None, parts)))


def _x_range(chart: Chart) -> tuple[float, float]:
    low = min(line.xs[0] for line in chart.lines)
    high = max(line.xs[-1] for line in chart.lines)
    if high > low and chart.categories is None:
        return low, high
    return low - 0.5, high + 0.5


def _x_ticks(chart: Chart, most: int) -> list[Tick]:
    low, high = _x_range(chart)
    xs: Sequence[float]
    if chart.categories is None:
        whole = all(x == int(x) for line in chart.lines for x in line.xs)
        xs = round_ticks(low, high, most, whole)
        texts = [f"{x:.0f}" if whole else rounded(x) for x in xs]
    else:
        step = math.ceil(len(chart.categories) / most)
        xs = range(0, len(chart.categories), step)
        texts = list(map(printable, chart.categories[::step]))
    return [Tick((x - low) / (high - low), text) for x, text in zip(xs, texts)]


def _legend(chart: Chart) -> list[LegendEntry]:
    """Each named line has an entry, and the other lines share one."""
    named = zip(LINE_TONES, chart.lines)
    entries = [LegendEntry(tone, printable(line.label)) for tone, line in named if line.label]
    n_more = len(chart.lines) - MOST_NAMED_LINES
    if n_more > 0:
        entries.append(LegendEntry("faint", f"{n_more:,} more"))
    return entries


def _tooltips(chart: Chart) -> Callable[[int], str]:
    points = {row: (line, at) for line in chart.lines for at, row in enumerate(line.rows)}

    def describe(row: int) -> str:
        line, at = points[row]
        x = line.xs[at]
        y = line.ys[at]
        place = cell(x) if chart.categories is None else chart.categories[int(x)]
        value = chart.gap_name if y is None else cell(y)
        return printable(f"{line.label} {chart.x_name}={place}: {value}".strip())

    return describe
