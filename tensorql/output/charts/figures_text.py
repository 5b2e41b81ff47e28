"""Histograms, heatmaps and error profiles drawn with characters."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise

from tensorql.answer.answer import Answer, Heatmap, Histogram, Profile
from tensorql.answer.cells import rounded
from tensorql.core.errors import printable
from tensorql.core.units import counted
from tensorql.output.text.names import shortened
from tensorql.output.text.screen import Screen

_EIGHTHS = " ▏▎▍▌▋▊▉"
_LEVELS = "▁▂▃▄▅▆▇█"
# The share of the largest error that each reaches to, its mark and its colour.
_SHADES = ((0.01, "·", 242), (0.25, "░", 69), (0.5, "▒", 170), (0.75, "▓", 209), (1.0, "█", 220))
_MOST_HEATMAP_ROWS = 16
_WIDEST = 100


def figure_caption(figure: Histogram | Heatmap) -> str:
    if isinstance(figure, Heatmap):
        return "largest |error| over the last two axes"
    what = "|error|" if figure.quantity == "abs_err" else "values"
    left_out = f", and {figure.n_nonfinite:,} NaN or inf" if figure.n_nonfinite else ""
    return f"{what} of {counted(sum(figure.counts), 'element')}{left_out}"


def draw_figure(figure: Histogram | Heatmap, screen: Screen) -> list[str]:
    title = screen.flow([(printable(figure.name), "bold"), (figure_caption(figure), "dim")], "  ")
    return title + (_heatmap(figure, screen) if isinstance(figure, Heatmap) else _histogram(figure, screen))


def _histogram(histogram: Histogram, screen: Screen) -> list[str]:
    if not any(histogram.counts):
        return []
    spellings = ([f"{edge:.{digits}g}" for edge in histogram.edges] for digits in range(3, 18))
    edges = next(texts for texts in spellings if len(set(texts)) >= len(set(histogram.edges)))
    edge_width = max(map(len, edges))
    tallest = max(histogram.counts)
    count_width = len(f"{tallest:,}")
    room = max(8, min(screen.width or 80, _WIDEST) - 2 * edge_width - count_width - 8)
    lines = []
    for (low, high), count in zip(pairwise(edges), histogram.counts):
        bar = screen.paint(bar_text(count / tallest, room), "cyan")
        lines.append(f"{low:>{edge_width}} to {high:>{edge_width}}  {count:>{count_width},} {bar}".rstrip())
    return lines


def bar_text(share: float, room: int) -> str:
    whole, part = divmod(math.ceil(8 * room * share), 8)  # Up, so that an outlier shows.
    return ("█" * whole + _EIGHTHS[part]).rstrip()


def _groups(count: int, most: int) -> list[slice]:
    n_groups = min(count, max(most, 1))
    return [slice(*ends) for ends in pairwise(count * at // n_groups for at in range(n_groups + 1))]


def _worst(errors: Sequence[float]) -> float:
    return math.nan if any(map(math.isnan, errors)) else max(errors)


def _heatmap(heatmap: Heatmap, screen: Screen) -> list[str]:
    if not heatmap.cells or not heatmap.cells[0]:
        return []
    margin = len(str(heatmap.row_edges[-1]))
    room = min(screen.width or _WIDEST, _WIDEST) - margin - 3
    columns = _groups(len(heatmap.cells[0]), room)
    rows = _groups(len(heatmap.cells), _MOST_HEATMAP_ROWS if screen.width else len(heatmap.cells))
    repeat = max(1, min(4, room // len(columns)))
    top = max((error for row in heatmap.cells for error in row if math.isfinite(error)), default=0.0)

    def shade(error: float) -> str:
        if not math.isfinite(error):
            return screen.paint("!" * repeat, "alarm")
        if not error:
            return " " * repeat
        mark, color = next((mark, color) for share, mark, color in _SHADES if error <= share * top)
        return screen.paint(mark * repeat, color)

    span = repeat * len(columns)
    last = str(heatmap.column_edges[-1] - 1)
    lines = [f"{'':{margin}}  0{last:>{span - 1}}"] if span > len(last) + 1 and last != "0" else []
    lines.append(f"{'':{margin}} ┌{'─' * span}┐")
    for group in rows:
        errors = [_worst([e for row in heatmap.cells[group] for e in row[part]]) for part in columns]
        lines.append(f"{heatmap.row_edges[group.start]:>{margin}} │{''.join(map(shade, errors))}│")
    lines.append(f"{'':{margin}} └{'─' * span}┘")
    legend: list[tuple[str, str | int | None]] = [("blank 0", None)]
    if top:
        legend += [(f"{mark} to {share * top:.3g}", color) for share, mark, color in _SHADES]
    if not all(math.isfinite(error) for row in heatmap.cells for error in row):
        legend.append(("! NaN or inf", "alarm"))
    return lines + screen.flow(legend, "  ")


def order_name(answer: Answer) -> str:
    return "execution order" if answer.summary.get("order") == "execution" else "name order"


def landmark(answer: Answer, profile: Profile) -> tuple[int, str] | None:
    """The row of `profile` to point at, and what to say of it."""
    origin = next(iter(answer.summary.get("origins", ())), None)
    name = answer.summary.get("first") if origin is None else origin
    pinned = f"{name} ["  # A profile's names carry their coordinates.
    rows = [row for row, label in enumerate(profile.names) if label == name or label.startswith(pinned)]
    if not rows:
        return None
    row = next((row for row in rows if profile.statuses[row] not in ("equal", "close")), rows[0])
    words = "first to differ:" if origin is None else "error is born at"
    return row, f"{words} {shortened([printable(str(name))], 48)[0]}"


def draw_profile(answer: Answer, profile: Profile, screen: Screen) -> list[str]:
    """One line of bars: `rel_l2` on a log scale, with `!` for a broken row."""
    errors = [math.nan if error is None else error for error in profile.rel_l2]
    positive = [error for error in errors if 0 < error < math.inf]
    if not positive:
        return []
    low = math.log(min(positive))
    high = math.log(max(positive))

    def bar(error: float) -> str:
        if math.isnan(error):
            return screen.paint("!", "alarm")
        if not error:
            return screen.paint("·", "dim")
        share = min(1.0, (math.log(error) - low) / (high - low)) if high > low else 1.0
        return screen.paint(_LEVELS[round(share * (len(_LEVELS) - 1))], "yellow")

    groups = _groups(len(errors), min(screen.width or _WIDEST, _WIDEST))
    scale = f"up to {rounded(max(positive))}"
    caption = screen.wrap(f"rel_l2 in {order_name(answer)}, {scale}:")
    return [*(screen.paint(line, "dim") for line in caption), "".join(bar(_worst(errors[g])) for g in groups)]
