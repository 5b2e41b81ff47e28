"""Paint drawings with matplotlib, as a PNG or an SVG file."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tensorql.answer.answer import Answer
from tensorql.core.errors import TensorQLError, printable, require
from tensorql.output.charts.figures import lay_out_figure
from tensorql.output.charts.lines import charts_to_show, lay_out_lines
from tensorql.output.charts.marks import COLORS, Callout, Cells, Drawing
from tensorql.output.charts.profiles import error_profile, lay_out_profile
from tensorql.output.charts.scale import distinct_texts
from tensorql.output.earlier import MARK
from tensorql.output.text.names import shortened

MAX_PANELS = 24
_MOST_VECTOR_DOTS = 5000
_STYLE = {
    "text.parse_math": False,
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "tensorql",
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
}


def write_picture(answers: Sequence[Answer], path: str, image_format: str) -> None:
    matplotlib = require("matplotlib", "plots", "drawing a picture")
    from matplotlib.figure import Figure

    panels = [panel for answer in answers for panel in _panels(answer)]
    if not panels:
        hint = "stats, diff, hist and heatmap draw one, if they select a tensor"
        raise TensorQLError("there is no picture to draw", hints=[hint])
    drawings = [lay_out() for lay_out in panels[:MAX_PANELS]]
    needs_width = len(drawings) == 1 or any(drawing.dots for drawing in drawings)
    across = 1 if needs_width else 2
    down = math.ceil(len(drawings) / across)
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        size = (9, 4.5) if len(drawings) == 1 else (12, 3.2 * down)
        figure = Figure(figsize=size, dpi=130, layout="constrained")
        if len(drawings) < len(panels):
            figure.suptitle(f"the first {len(drawings)} of {len(panels):,}; 'where' picks others")
        for number, drawing in enumerate(drawings, 1):
            _paint(figure.add_subplot(down, across, number), drawing)
        metadata = {"Creator": MARK, "Date": None} if image_format == "svg" else {"Software": MARK}
        with open(path, "wb") as file:
            figure.savefig(file, format=image_format, metadata=metadata)


def _panels(answer: Answer) -> list[Callable[[], Drawing]]:
    """Return a way to lay out each of an answer's pictures, since only the first few will be."""
    if answer.figures:
        return [partial(lay_out_figure, figure) for figure in answer.figures]
    if charts := charts_to_show(answer):
        return [partial(lay_out_lines, chart) for chart in charts]
    if answer.profile is None:
        return []
    statement = printable(answer.label or " ".join(answer.text.split()))[:110]
    return [lambda: replace(lay_out_profile(error_profile(answer)), caption=statement)]


def _paint(axes: Any, drawing: Drawing) -> None:
    _paint_axes(axes, drawing)
    if drawing.cells:
        _paint_cells(axes, drawing.cells)
    if bars := drawing.bars:
        lefts = [number / len(bars) for number in range(len(bars))]
        heights = [bar.height for bar in bars]
        axes.bar(lefts, heights, 1 / len(bars), align="edge", color=COLORS["close"], ec="white", lw=0.5)
    for stroke in drawing.strokes:
        axes.plot(stroke.xs, stroke.ys, color=COLORS[stroke.tone], lw=0.5 if stroke.tone == "faint" else 1.3)
    for dots in drawing.dots:
        axes.plot(dots.xs, dots.ys, rasterized=len(dots.xs) > _MOST_VECTOR_DOTS, **_dot_style(dots.tone))
    if drawing.callout:
        _paint_callout(axes, drawing.callout)
    if drawing.legend:
        handles = [axes.plot([], [], **_dot_style(entry.tone))[0] for entry in drawing.legend]
        labels = shortened([entry.text for entry in drawing.legend], 40)
        axes.legend(handles, labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def _paint_axes(axes: Any, drawing: Drawing) -> None:
    axes.set_title(f"{shortened([drawing.title], 100)[0]}\n{drawing.caption}".strip())
    axes.set(xlabel=drawing.x.name, ylabel=drawing.y.name)
    levels = drawing.levels(7)
    axes.set_yticks([tick.at for tick in levels], [tick.text for tick in levels])
    ticks = drawing.x.ticks(20 if drawing.dots else 7)
    texts = shortened([tick.text for tick in ticks], 32)
    slant = {"rotation": 45, "ha": "right", "fontsize": 7} if sum(map(len, texts)) > 70 else {}
    axes.set_xticks([tick.at for tick in ticks], texts, **slant)
    margin = 0.04 if drawing.dots else 0.0
    axes.set(xlim=(-margin / 2, 1 + margin / 2), ylim=(-margin, drawing.height + margin))
    if drawing.cells is None:
        axes.grid(axis="y", color="#e6e8eb")


def _dot_style(tone: str) -> dict[str, Any]:
    size = {"broken": 6, "faint": 1.5}.get(tone, 4)
    return {"color": COLORS[tone], "marker": "x" if tone == "broken" else "o", "ms": size, "ls": "none"}


def _paint_cells(axes: Any, cells: Cells) -> None:
    from matplotlib import colormaps

    shades = np.array(cells.shades, float)
    colors = colormaps["viridis"].with_extremes(bad=COLORS["broken"])
    image = axes.imshow(
        shades, colors, aspect="auto", interpolation="none", vmin=0, vmax=1, extent=(0, 1, 0, 1)
    )
    label = "|error|; red is NaN or inf" if np.isnan(shades).any() else "|error|"
    shares = np.linspace(0, 1, 5) if cells.top else np.zeros(1)
    axes.figure.colorbar(image, ax=axes, label=label).set_ticks(
        shares, labels=distinct_texts(list(shares * cells.top), 3)
    )


def _paint_callout(axes: Any, callout: Callout) -> None:
    is_left = callout.x < 0.5
    axes.annotate(
        callout.text,
        (callout.x, callout.y),
        (30 if is_left else -30, 16 if callout.y < 0.9 else -24),
        textcoords="offset points",
        ha="left" if is_left else "right",
        arrowprops={"arrowstyle": "->", "relpos": (0 if is_left else 1, 0.5)},
        bbox={"facecolor": "white", "edgecolor": COLORS["faint"], "boxstyle": "round"},
    )
