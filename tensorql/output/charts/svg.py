"""A result's charts as inline SVG, for the report and for notebooks. It needs no script."""

from __future__ import annotations

from html import escape
from itertools import groupby

from tensorql.answer.answer import Answer
from tensorql.answer.cells import cell
from tensorql.answer.chart import MOST_NAMED_LINES, Chart, Line
from tensorql.core.errors import printable
from tensorql.output.charts.scale import Scale, chart_title, x_range, x_ticks
from tensorql.output.text.names import shortened

LINE_COLORS = ("#3b6fd4", "#d98a00", "#2da44e", "#a855c7", "#14a3b8", "#8c6d3f", "#e06aa3", "#7a8a1e")
GREY = "#8c959f"
RED = "#d1242f"
_WIDTH = 760
_LEFT = 110
_RIGHT = 730
_TOP = 56
_BOTTOM = 280
_BROKEN = 38
_MOST_MARKED_POINTS = 3000


def charts_to_show(answer: Answer) -> list[Chart]:
    """Those that say more than a diff's own profile of `rel_l2` for each tensor."""
    charts = answer.charts() if answer.charts else []
    repeats_profile = answer.profile is not None and not answer.plotted
    return [chart for chart in charts if not (repeats_profile and _is_a_profile(chart))]


def charts_beside_table(answer: Answer) -> list[Chart]:
    """A dot for each tensor's name would only repeat the table, so it takes `plot` to get that."""
    if answer.plotted:
        return charts_to_show(answer)
    is_by_name = "name" in answer.table and answer.table.keys().isdisjoint(("step", "index"))
    return [] if is_by_name else [chart for chart in charts_to_show(answer) if chart.x_name != "name"]


def _is_a_profile(chart: Chart) -> bool:
    return (chart.x_name, chart.y_name, len(chart.lines)) == ("name", "rel_l2", 1)


def to_svg(chart: Chart) -> str:
    scale = Scale.of(chart)
    (low, high) = x_range(chart)

    def place(x: float, y: float | None) -> tuple[float, float]:
        down = _BROKEN if y is None else _BOTTOM - scale.share(y) * (_BOTTOM - _TOP)
        return round(_LEFT + (x - low) / (high - low) * (_RIGHT - _LEFT), 1), round(down, 1)

    title = chart_title(chart, scale)
    parts = [_text(title, 0, 14, "start")]
    levels = [(_BOTTOM - share * (_BOTTOM - _TOP), text) for share, text in scale.ticks(6)]
    levels += [(_BROKEN, chart.gap_name)] if any(None in line.ys for line in chart.lines) else []
    for down, text in levels:
        parts.append(f'<path d="M{_LEFT} {down:.1f}H{_RIGHT}" stroke="{GREY}" opacity="0.3"/>')
        parts.append(_text(text, _LEFT - 8, down + 4, "end"))
    ticks = x_ticks(chart, 8 if chart.categories is None else 6)
    for (x, _), text in zip(
        ticks, shortened([printable(text) for _, text in ticks], 100 // max(len(ticks), 1))
    ):
        parts.append(_text(text, place(x, 0)[0], _BOTTOM + 18, "middle"))
    n_points = sum(len(line.xs) for line in chart.lines)
    for number, line in reversed(list(enumerate(chart.lines))):
        color = line_color(number)
        points = list(map(place, line.xs, line.ys))
        is_drawn = line.is_joined and chart.categories is None
        parts += _strokes(line, points, color) if is_drawn else []
        for x, y, row, (across, down) in zip(line.xs, line.ys, line.rows, points):
            if y is None or not is_drawn or n_points <= _MOST_MARKED_POINTS:
                at = cell(x) if chart.categories is None else chart.categories[int(x)]
                tip = f"{line.label} {chart.x_name}={at}: {chart.gap_name if y is None else cell(y)}".strip()
                fill = RED if y is None else color
                circle = f'<circle cx="{across}" cy="{down}" r="3" fill="{fill}" data-row="{row}">'
                parts.append(f"{circle}<title>{escape(printable(tip))}</title></circle>")
    legend = legend_labels(chart, 100)
    for number, label in enumerate(legend):
        down = _BOTTOM + 40 + 16 * number
        parts.append(f'<circle cx="{_LEFT + 4}" cy="{down - 4}" r="4" fill="{line_color(number)}"/>')
        parts.append(_text(label, _LEFT + 14, down, "start"))
    box = f'viewBox="0 0 {_WIDTH} {_BOTTOM + 32 + 16 * len(legend)}" width="100%"'
    spoken = f'role="img" aria-label="{escape(printable(title))}"'
    return f'<svg class="chart" {box} {spoken} font-size="11" fill="currentColor">{"".join(parts)}</svg>'


def line_color(number: int) -> str:
    return LINE_COLORS[number] if number < MOST_NAMED_LINES else GREY


def legend_labels(chart: Chart, width: int) -> list[str]:
    """One for each named line, and one for all the rest."""
    named = [printable(line.label) for line in chart.lines[:MOST_NAMED_LINES] if line.label]
    n_more = len(chart.lines) - MOST_NAMED_LINES
    return [*shortened(named, width), *([f"{n_more:,} more"] if n_more > 0 else [])]


def _strokes(line: Line, points: list[tuple[float, float]], color: str) -> list[str]:
    """A broken point leaves a gap."""
    strokes = []
    for is_broken, stretch in groupby(zip(line.ys, points), lambda point: point[0] is None):
        if not is_broken:
            path = " ".join(f"{across},{down}" for _, (across, down) in stretch)
            strokes.append(f'<polyline points="{path}" fill="none" stroke="{color}" stroke-width="1.2"/>')
    return strokes


def _text(text: str, across: float, down: float, anchor: str) -> str:
    return f'<text x="{across:.1f}" y="{down:.1f}" text-anchor="{anchor}">{escape(printable(text))}</text>'
