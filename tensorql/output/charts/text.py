"""A result's charts drawn with characters: lines along a number, and bars for categories."""

from __future__ import annotations

from itertools import pairwise

from tensorql.answer.cells import column_cells
from tensorql.answer.chart import MOST_NAMED_LINES, Chart, Line
from tensorql.core.errors import printable
from tensorql.output.charts.figures_text import bar_text
from tensorql.output.charts.scale import Scale, chart_title, x_range, x_ticks
from tensorql.output.text.names import shortened
from tensorql.output.text.screen import Screen, padded, width_of

_HEIGHT = 11
_WIDEST = 100
# Each line has a mark of its own, so that they can be told apart without colour.
_MARKS = (("●", 33), ("■", 208), ("▲", 35), ("◆", 170), ("○", 44), ("□", 178), ("△", 99), ("◇", 137))


def draw_chart(chart: Chart, screen: Screen) -> list[str]:
    scale = Scale.of(chart)
    width = min(screen.width or 80, _WIDEST)
    title = [screen.paint(line, "bold") for line in screen.wrap(printable(chart_title(chart, scale)))]
    if chart.categories is not None:
        return title + _bars(chart, scale, screen, width)
    return title + _lines(chart, scale, screen, width) + _legend(chart, screen, width)


def _lines(chart: Chart, scale: Scale, screen: Screen, width: int) -> list[str]:
    labels = {round(share * (_HEIGHT - 1)): text for share, text in scale.ticks(6)}
    broken = {x for line in chart.lines for x, y in zip(line.xs, line.ys) if y is None}
    labels |= {_HEIGHT: chart.gap_name} if broken else {}
    margin = max(map(len, labels.values()), default=0)
    room = max(width - margin - 3, 8)
    (low, high) = x_range(chart)

    def column(x: float) -> int:
        return round((x - low) / (high - low) * (room - 1))

    def points(line: Line) -> list[tuple[int, float | None]]:
        return [
            (column(x), y if y is None else scale.share(y) * (_HEIGHT - 1)) for x, y in zip(line.xs, line.ys)
        ]

    grid = [[" "] * room for _ in range(_HEIGHT + bool(broken))]
    styled = [(line, "·", 242) for line in chart.lines[MOST_NAMED_LINES:]]
    styled += reversed([(line, *style) for line, style in zip(chart.lines, _MARKS)])
    for line, _, color in styled[-MOST_NAMED_LINES:]:
        for (left, start), (right, end) in pairwise(points(line) if line.is_joined else []):
            for at in range(left + 1, right):
                if start is not None and end is not None:
                    grid[round(start + (end - start) * (at - left) / (right - left))][at] = screen.paint(
                        "·", color
                    )
    for line, mark, color in styled:
        for at, height in points(line):
            if height is not None:
                grid[round(height)][at] = screen.paint(mark, color)
    for x in broken:
        grid[_HEIGHT][column(x)] = screen.paint("!", "alarm")
    rows = [
        f"{labels.get(level, ''):>{margin}} {'┤' if level in labels else '│'}{''.join(cells)}".rstrip()
        for level, cells in reversed(list(enumerate(grid)))
    ]
    ticks = {column(x): text for x, text in x_ticks(chart, max(3, room // 10))}
    axis = "".join("┬" if at in ticks else "─" for at in range(room))
    below = ""
    for at, text in ticks.items():
        start = min(max(at - len(text) // 2, 0), room - len(text))
        below = below.ljust(start) + text if start > len(below) or not below else below
    return [*rows, f"{'':{margin}} └{axis}", f"{'':{margin}}  {below}"]


def _legend(chart: Chart, screen: Screen, width: int) -> list[str]:
    if len(chart.lines) == 1:
        return []
    labels = shortened([printable(line.label) for line in chart.lines[:MOST_NAMED_LINES]], width - 2)
    phrases: list[tuple[str, str | int | None]] = [
        (f"{mark} {label}", color) for label, (mark, color) in zip(labels, _MARKS)
    ]
    if (n_more := len(chart.lines) - MOST_NAMED_LINES) > 0:
        phrases.append((f"· {n_more:,} more", "dim"))
    return Screen(width, screen.color).flow(phrases, "  ")


def _bars(chart: Chart, scale: Scale, screen: Screen, width: int) -> list[str]:
    assert chart.categories is not None
    points = sorted(
        ((x, row, line.label, y) for line in chart.lines for x, y, row in zip(line.xs, line.ys, line.rows)),
        key=lambda point: point[:2],
    )
    names = [printable(f"{chart.categories[int(x)]} {label}".rstrip()) for x, _, label, _ in points]
    names = shortened(names, width // 2)
    numbers = column_cells(chart.y_name, [y for *_, y in points])
    name_width = max(map(width_of, names))
    number_width = max(map(len, numbers))
    room = max(width - name_width - number_width - 4, 8)
    lines = []
    largest = max((abs(y) for *_, y in points if y), default=1.0)
    for name, number, (*_, y) in zip(names, numbers, points):
        bar = screen.paint(f"! {chart.gap_name}", "alarm")
        if y is not None:
            bar = screen.paint(bar_text(scale.share(y) if scale.is_log else abs(y) / largest, room), "cyan")
        lines.append(f"{padded(name, name_width)}  {number:>{number_width}} {bar}".rstrip())
    return lines
