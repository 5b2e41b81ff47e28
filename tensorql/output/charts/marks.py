"""A drawing is made of marks, whose places are shares of its width and height, from the bottom left.

A *tone* names a colour by its meaning. Each painter has its own colour for it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import field
from itertools import groupby, pairwise
from typing import NamedTuple

from tensorql.answer.chart import MOST_NAMED_LINES
from tensorql.core.records import dataclass

NO_VALUE = 1.1
"""What is broken or unknown is drawn at this height, above the scale."""

_MOST_JOINED_DOTS = 3000

LINE_TONES = tuple(f"line{number}" for number in range(MOST_NAMED_LINES))
COLORS = {
    **dict(
        zip(
            LINE_TONES,
            ("#3b6fd4", "#d98a00", "#2da44e", "#a855c7", "#14a3b8", "#8c6d3f", "#e06aa3", "#7a8a1e"),
        )
    ),
    "faint": "#8c959f",
    "equal": "#2da44e",
    "close": "#3b6fd4",
    "differs": "#d98a00",
    "broken": "#d1242f",
    "run": "#8250df",
}
"""Pictures use these colours. The report's own follow its theme."""


class Tick(NamedTuple):
    at: float
    text: str


@dataclass(frozen=True)
class Axis:
    name: str = ""
    ticks: Callable[[int], list[Tick]] = lambda most: []
    """A painter asks for as many ticks as it has room for."""


@dataclass(frozen=True)
class Dots:
    tone: str
    xs: list[float]
    ys: list[float]
    rows: list[int]
    """`rows` holds the row that each dot stands for."""
    is_joined: bool = False
    """`is_joined` says that strokes run through the dots, so that a painter may leave them out of a crowd."""


@dataclass(frozen=True)
class Stroke:
    tone: str
    xs: list[float]
    ys: list[float]


@dataclass(frozen=True)
class Bar:
    """Bars stand side by side, and share the width equally."""

    name: str
    value: str
    height: float | None
    """A broken row has no height."""


@dataclass(frozen=True)
class Cells:
    """Cells fill the drawing as a grid, whose first row is at the top."""

    shades: list[list[float | None]]
    """A shade is a share of `top`. It is None for NaN or inf."""
    top: float
    row_edges: list[int]
    column_edges: list[int]


class Callout(NamedTuple):
    x: float
    y: float
    text: str


class LegendEntry(NamedTuple):
    tone: str
    text: str


@dataclass(frozen=True)
class Drawing:
    """Later marks are painted over earlier ones, and dots over strokes."""

    title: str
    caption: str = ""
    x: Axis = Axis()
    y: Axis = Axis()
    strokes: list[Stroke] = field(default_factory=list)
    dots: list[Dots] = field(default_factory=list)
    bars: list[Bar] = field(default_factory=list)
    cells: Cells | None = None
    callout: Callout | None = None
    legend: list[LegendEntry] = field(default_factory=list)
    no_value: str | None = None
    """`no_value` says what the marks without a value are, if there are any."""
    describe: Callable[[int], str] = str
    """`describe` gives the tooltip for the dot of a row."""

    @property
    def height(self) -> float:
        return 1.0 if self.no_value is None else NO_VALUE

    @property
    def uncrowded_dots(self) -> list[Dots]:
        is_crowded = sum(len(dots.xs) for dots in self.dots) > _MOST_JOINED_DOTS
        return [dots for dots in self.dots if not (is_crowded and dots.is_joined)]

    def levels(self, most: int) -> list[Tick]:
        """Return the ticks of the y axis, with one more for the marks without a value."""
        above = [] if self.no_value is None else [Tick(NO_VALUE, self.no_value)]
        return [*self.y.ticks(most), *above]


def strokes_above(tone: str, xs: Sequence[float], flags: Sequence[bool], reach: float) -> list[Stroke]:
    """Each stretch of flagged points gets a stroke above the scale, which `reach` extends at both ends."""
    strokes = []
    for is_flagged, stretch in groupby(zip(xs, flags), lambda point: point[1]):
        if is_flagged:
            own = [x for x, _ in stretch]
            strokes.append(Stroke(tone, [own[0] - reach, own[-1] + reach], [NO_VALUE] * 2))
    return strokes


def strokes_through(tone: str, xs: Sequence[float], ys: Sequence[float]) -> list[Stroke]:
    """A point without a value leaves a gap."""
    strokes = []
    for is_gap, stretch in groupby(zip(xs, ys), lambda point: point[1] == NO_VALUE):
        if not is_gap:
            own_xs, own_ys = zip(*stretch)
            strokes.append(Stroke(tone, list(own_xs), list(own_ys)))
    return strokes


def groups(count: int, most: int | None) -> list[slice]:
    """Cut `count` items into at most `most` runs of about one length."""
    n_groups = count if most is None else min(count, max(most, 1))
    edges = (count * at // n_groups for at in range(n_groups + 1))
    return [slice(start, stop) for start, stop in pairwise(edges)]
