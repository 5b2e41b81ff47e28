"""Paint dots and strokes as inline SVG, for notebooks, and for a report that is read without its script."""

from __future__ import annotations

from collections.abc import Iterator
from html import escape

from tensorql.answer.chart import Chart
from tensorql.output.charts.lines import lay_out_lines
from tensorql.output.charts.marks import COLORS, Drawing
from tensorql.output.text.names import shortened

_WIDTH = 760
_LEFT = 110
_RIGHT = 730
_TOP = 60
_BOTTOM = 280


def to_svg(chart: Chart) -> str:
    drawing = lay_out_lines(chart)
    parts = [_text(drawing.title, 0, 14, "start"), *_axes(drawing), *_marks(drawing), *_legend(drawing)]
    box = f'viewBox="0 0 {_WIDTH} {_BOTTOM + 32 + 16 * len(drawing.legend)}" width="100%"'
    spoken = f'role="img" aria-label="{escape(drawing.title)}"'
    return f'<svg class="chart" {box} {spoken} font-size="11" fill="currentColor">{"".join(parts)}</svg>'


def _across(x: float) -> float:
    return round(_LEFT + x * (_RIGHT - _LEFT), 1)


def _down(y: float) -> float:
    return round(_BOTTOM - y * (_BOTTOM - _TOP), 1)


def _axes(drawing: Drawing) -> Iterator[str]:
    for y, text in drawing.levels(6):
        yield f'<path d="M{_LEFT} {_down(y)}H{_RIGHT}" stroke="{COLORS["faint"]}" opacity="0.3"/>'
        yield _text(text, _LEFT - 8, _down(y) + 4, "end")
    ticks = drawing.x.ticks(7)
    texts = shortened([tick.text for tick in ticks], 100 // max(len(ticks), 1))
    for tick, text in zip(ticks, texts):
        yield _text(text, _across(tick.at), _BOTTOM + 18, "middle")


def _marks(drawing: Drawing) -> Iterator[str]:
    for stroke in drawing.strokes:
        path = " ".join(f"{_across(x)},{_down(y)}" for x, y in zip(stroke.xs, stroke.ys))
        yield f'<polyline points="{path}" fill="none" stroke="{COLORS[stroke.tone]}" stroke-width="1.2"/>'
    for dots in drawing.uncrowded_dots:
        for x, y, row in zip(dots.xs, dots.ys, dots.rows):
            place = f'cx="{_across(x)}" cy="{_down(y)}"'
            tooltip = f"<title>{escape(drawing.describe(row))}</title>"
            yield f'<circle {place} r="3" fill="{COLORS[dots.tone]}">{tooltip}</circle>'


def _legend(drawing: Drawing) -> Iterator[str]:
    texts = shortened([entry.text for entry in drawing.legend], 100)
    for number, (entry, text) in enumerate(zip(drawing.legend, texts)):
        down = _BOTTOM + 40 + 16 * number
        yield f'<circle cx="{_LEFT + 4}" cy="{down - 4}" r="4" fill="{COLORS[entry.tone]}"/>'
        yield _text(text, _LEFT + 14, down, "start")


def _text(text: str, across: float, down: float, anchor: str) -> str:
    return f'<text x="{across:.1f}" y="{down:.1f}" text-anchor="{anchor}">{escape(text)}</text>'
