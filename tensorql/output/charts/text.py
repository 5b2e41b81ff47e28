"""Paint drawings with characters."""

from __future__ import annotations

import math
from itertools import pairwise

from tensorql.answer.answer import Answer, Heatmap, Histogram
from tensorql.answer.cells import rounded
from tensorql.answer.chart import Chart
from tensorql.output.charts.figures import lay_out_heatmap, lay_out_histogram
from tensorql.output.charts.lines import lay_out_bars, lay_out_lines
from tensorql.output.charts.marks import LINE_TONES, NO_VALUE, Cells, Dots, Drawing, Stroke
from tensorql.output.charts.profiles import error_profile, lay_out_profile, order_name
from tensorql.output.text.names import shortened
from tensorql.output.text.screen import Screen, padded, width_of

_HEIGHT = 11
_WIDEST = 100
_MOST_HEATMAP_ROWS = 16
_SHORTEST_PROFILE = 8
_EIGHTHS = " ▏▎▍▌▋▊▉"
_LEVELS = "▁▂▃▄▅▆▇█"
_SHADES = ((0.01, "·", 242), (0.25, "░", 69), (0.5, "▒", 170), (0.75, "▓", 209), (1.0, "█", 220))
"""Each shade has the share of the largest error that it reaches to, a character and a colour."""
_LINE_STYLES = (("●", 33), ("■", 208), ("▲", 35), ("◆", 170), ("○", 44), ("□", 178), ("△", 99), ("◇", 137))
_STYLES: dict[str, tuple[str, str | int]] = {
    **dict(zip(LINE_TONES, _LINE_STYLES)),
    "faint": ("·", 242),
    "broken": ("!", "alarm"),
}
"""Each tone has a character of its own, so that lines can be told apart without colour."""


def draw_chart(chart: Chart, screen: Screen) -> list[str]:
    width = min(screen.width or 80, _WIDEST)
    if chart.categories is None:
        drawing = lay_out_lines(chart)
        body = _plot(drawing, screen, width) + _legend(drawing, screen, width)
    else:
        drawing = lay_out_bars(chart, width // 2)
        body = _bars(drawing, screen, width)
    return [screen.paint(line, "bold") for line in screen.wrap(drawing.title)] + body


def draw_figure(figure: Histogram | Heatmap, screen: Screen) -> list[str]:
    if isinstance(figure, Histogram):
        drawing = lay_out_histogram(figure, log=False)  # Each bar has its count beside it, and no axis.
        body = _bars(drawing, screen, min(screen.width or 80, _WIDEST))
    else:
        margin = len(str(figure.row_edges[-1])) if figure.row_edges else 0
        room = min(screen.width or _WIDEST, _WIDEST) - margin - 3
        drawing = lay_out_heatmap(figure, _MOST_HEATMAP_ROWS if screen.width else None, room)
        body = _grid(drawing.cells, screen, margin, room) if drawing.cells else []
    return screen.flow([(drawing.title, "bold"), (drawing.caption, "dim")], "  ") + body


def draw_profile(answer: Answer, screen: Screen) -> list[str]:
    """Draw `rel_l2` as one line of bars, with `!` for a broken row."""
    profile = error_profile(answer)
    positive = [value for value in profile.values if value is not None and 0 < value < math.inf]
    if not positive or len(profile.values) < _SHORTEST_PROFILE:
        return []
    drawing = lay_out_profile(profile, min(screen.width or _WIDEST, _WIDEST))
    line = ""
    for row, y in sorted(point for dots in drawing.dots for point in zip(dots.rows, dots.ys)):
        if y == NO_VALUE:
            line += screen.paint(*_STYLES["broken"])
        elif profile.values[row] == 0:
            line += screen.paint("·", "dim")
        else:
            line += screen.paint(_LEVELS[round(y * (len(_LEVELS) - 1))], "yellow")
    caption = screen.wrap(f"rel_l2 in {order_name(answer, profile.names)}, up to {rounded(max(positive))}:")
    return [*(screen.paint(part, "dim") for part in caption), line]


def _plot(drawing: Drawing, screen: Screen, width: int) -> list[str]:
    labels = {round(tick.at * (_HEIGHT - 1)): tick.text for tick in drawing.levels(6)}
    margin = max(map(len, labels.values()), default=0)
    room = max(width - margin - 3, 8)
    rows = []
    for level, characters in reversed(list(enumerate(_characters(drawing, screen, room)))):
        edge = "┤" if level in labels else "│"
        rows.append(f"{labels.get(level, ''):>{margin}} {edge}{''.join(characters)}".rstrip())
    ticks = {round(tick.at * (room - 1)): tick.text for tick in drawing.x.ticks(max(3, room // 10))}
    axis = "".join("┬" if column in ticks else "─" for column in range(room))
    below = ""
    for column, text in ticks.items():
        start = min(max(column - len(text) // 2, 0), room - len(text))
        if start > len(below) or not below:
            below = below.ljust(start) + text
    return [*rows, f"{'':{margin}} └{axis}", f"{'':{margin}}  {below}"]


def _characters(drawing: Drawing, screen: Screen, room: int) -> list[list[str]]:
    """Return the strokes and dots as a grid of characters, with the lowest row first."""

    def points(marks: Stroke | Dots) -> list[tuple[int, float]]:
        return [(round(x * (room - 1)), y * (_HEIGHT - 1)) for x, y in zip(marks.xs, marks.ys)]

    grid = [[" "] * room for _ in range(round(drawing.height * (_HEIGHT - 1)) + 1)]
    for stroke in drawing.strokes:
        if stroke.tone == "faint":  # Such strokes would look like their own dots.
            continue
        _, color = _STYLES[stroke.tone]
        for (left, start), (right, end) in pairwise(points(stroke)):
            for column in range(left + 1, right):
                level = start + (end - start) * (column - left) / (right - left)
                grid[round(level)][column] = screen.paint("·", color)
    for dots in drawing.dots:
        for column, level in points(dots):
            grid[round(level)][column] = screen.paint(*_STYLES[dots.tone])
    return grid


def _legend(drawing: Drawing, screen: Screen, width: int) -> list[str]:
    phrases = []
    for entry, text in zip(drawing.legend, shortened([entry.text for entry in drawing.legend], width - 2)):
        character, color = _STYLES[entry.tone]
        phrases.append((f"{character} {text}", color))
    return Screen(width, screen.color).flow(phrases, "  ")


def _bars(drawing: Drawing, screen: Screen, width: int) -> list[str]:
    name_width = max((width_of(bar.name) for bar in drawing.bars), default=0)
    value_width = max((len(bar.value) for bar in drawing.bars), default=0)
    room = max(width - name_width - value_width - 4, 8)
    lines = []
    for bar in drawing.bars:
        if bar.height is None:
            shape = screen.paint(f"! {drawing.no_value}", "alarm")
        else:
            whole, part = divmod(
                math.ceil(8 * room * bar.height), 8
            )  # It rounds up, so that an outlier shows.
            shape = screen.paint(("█" * whole + _EIGHTHS[part]).rstrip(), "cyan")
        lines.append(f"{padded(bar.name, name_width)}  {bar.value:>{value_width}} {shape}".rstrip())
    return lines


def _grid(cells: Cells, screen: Screen, margin: int, room: int) -> list[str]:
    n_columns = len(cells.shades[0])
    repeat = max(1, min(4, room // n_columns))

    def painted(shade: float | None) -> str:
        if shade is None:
            return screen.paint("!" * repeat, "alarm")
        if not shade:
            return " " * repeat
        character, color = next((character, color) for share, character, color in _SHADES if shade <= share)
        return screen.paint(character * repeat, color)

    span = repeat * n_columns
    last = str(cells.column_edges[-1] - 1)
    lines = [f"{'':{margin}}  0{last:>{span - 1}}"] if span > len(last) + 1 and last != "0" else []
    lines.append(f"{'':{margin}} ┌{'─' * span}┐")
    for first_row, shades in zip(cells.row_edges, cells.shades):
        lines.append(f"{first_row:>{margin}} │{''.join(map(painted, shades))}│")
    lines.append(f"{'':{margin}} └{'─' * span}┘")
    legend: list[tuple[str, str | int | None]] = [("blank 0", None)]
    if cells.top:
        legend += [(f"{character} to {share * cells.top:.3g}", color) for share, character, color in _SHADES]
    if any(None in shades for shades in cells.shades):
        legend.append(("! NaN or inf", "alarm"))
    return lines + screen.flow(legend, "  ")
