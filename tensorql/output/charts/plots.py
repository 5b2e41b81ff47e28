"""Charts, histograms, heatmaps and error profiles as PNG or SVG."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorql.answer.answer import Answer, Heatmap, Histogram, Profile
from tensorql.answer.chart import MOST_NAMED_LINES, Chart
from tensorql.core.errors import TensorQLError, printable, require
from tensorql.output.charts.figures_text import figure_caption, landmark, order_name
from tensorql.output.charts.scale import Scale, chart_title, x_range, x_ticks
from tensorql.output.charts.svg import charts_to_show, legend_labels, line_color
from tensorql.output.earlier import MARK
from tensorql.output.text.names import shortened

MAX_PANELS = 24
_BLUE = "#3b6fd4"
_AMBER = "#d98a00"
_RED = "#d1242f"
_GREY = "#8c959f"
_BROKEN_HEIGHT = 1.1
_LARGEST = 1e290  # Past this, matplotlib's own arithmetic on the axis overflows.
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
}


def write_picture(answers: Sequence[Answer], path: str, image_format: str) -> None:
    matplotlib = require("matplotlib", "plots", "drawing a picture")
    from matplotlib.figure import Figure

    panels: list[Answer | Chart | Histogram | Heatmap] = []
    for answer in answers:
        panels += answer.figures or charts_to_show(answer) or ([answer] if answer.profile else [])
    if not panels:
        hint = "stats, diff, hist and heatmap draw one, if they select a tensor"
        raise TensorQLError("there is no picture to draw", hints=[hint])
    shown = panels[:MAX_PANELS]
    across = 1 if len(shown) == 1 or any(isinstance(panel, Answer | Chart) for panel in shown) else 2
    down = math.ceil(len(shown) / across)
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        size = (9, 4.5) if len(shown) == 1 else (12, 3.2 * down)
        figure = Figure(figsize=size, dpi=130, layout="constrained")
        if len(shown) < len(panels):
            figure.suptitle(f"the first {len(shown)} of {len(panels):,}; 'where' picks others")
        for number, panel in enumerate(shown, 1):
            axes = figure.add_subplot(down, across, number)
            if isinstance(panel, Answer):
                assert panel.profile is not None
                _profile(axes, panel.profile(), panel)
                continue
            if isinstance(panel, Chart):
                _chart(axes, panel)
                continue
            if isinstance(panel, Heatmap):
                _heatmap(axes, panel)
            else:
                _histogram(axes, panel)
            axes.set_title(f"{shortened([printable(panel.name)], 70)[0]}\n{figure_caption(panel)}")
        metadata = {"Creator": MARK, "Date": None} if image_format == "svg" else {"Software": MARK}
        with open(path, "wb") as file:
            figure.savefig(file, format=image_format, metadata=metadata)


def _log_scale(axes: Any) -> None:
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter(lambda value, _: f"{value:g}")  # The default labels are math text.
    axes.yaxis.set_minor_formatter(lambda *_: "")
    axes.grid(axis="y", color="#e6e8eb")
    axes.set_axisbelow(True)


def _histogram(axes: Any, histogram: Histogram) -> None:
    axes.set(xlabel="|error|" if histogram.quantity == "abs_err" else "value", ylabel="elements")
    if not any(histogram.counts):
        return
    edges = np.clip(histogram.edges, -_LARGEST, _LARGEST)
    if edges[0] == edges[-1]:
        edges = edges[0] + np.linspace(-0.5, 0.5, len(edges)) * (abs(edges[0]) or 1)
    axes.bar(edges[:-1], histogram.counts, np.diff(edges), align="edge", color=_BLUE, ec="white", lw=0.5)
    _log_scale(axes)
    axes.set_ylim(0.5, max(20, 2 * max(histogram.counts)))


def _heatmap(axes: Any, heatmap: Heatmap) -> None:
    from matplotlib import colormaps

    cells = np.array(heatmap.cells, float).clip(0, _LARGEST)
    if not cells.size:
        return
    colors = colormaps["viridis"].with_extremes(bad=_RED)
    top = float(np.nan_to_num(cells).max()) or 1.0
    mesh = axes.pcolormesh(heatmap.column_edges, heatmap.row_edges, cells, cmap=colors, vmin=0, vmax=top)
    axes.invert_yaxis()
    axes.locator_params(integer=True)
    axes.set(xlabel="last axis", ylabel="axis before last")
    label = "|error|; red is NaN or inf" if np.isnan(cells).any() else "|error|"
    axes.figure.colorbar(mesh, ax=axes, label=label)


def _chart(axes: Any, chart: Chart) -> None:
    """Heights are shares of the scale, which has room for exact zeros below and broken rows above."""
    scale = Scale.of(chart)
    handles = []
    for number, line in enumerate(chart.lines):
        heights = [math.nan if y is None else scale.share(y) for y in line.ys]
        is_named = number < MOST_NAMED_LINES
        is_drawn = line.is_joined and chart.categories is None
        style = {"lw": 1.3, "ms": 3.5 if is_drawn else 5, "zorder": 3} if is_named else {"lw": 0.4, "ms": 1}
        handles += axes.plot(line.xs, heights, "o-" if is_drawn else "o", color=line_color(number), **style)
    levels = scale.ticks(7)
    if broken := [x for line in chart.lines for x, y in zip(line.xs, line.ys) if y is None]:
        axes.plot(broken, [_BROKEN_HEIGHT] * len(broken), "x", color=_RED, ms=6)
        levels.append((_BROKEN_HEIGHT, chart.gap_name))
    axes.set_yticks(*zip(*levels))
    axes.set_ylim(-0.05, (_BROKEN_HEIGHT if broken else 1) + 0.05)
    low, high = x_range(chart)
    axes.set_xlim(low - (high - low) / 50, high + (high - low) / 50)
    ticks = x_ticks(chart, 12 if chart.categories is None else 40)
    texts = shortened([printable(text) for _, text in ticks], 32)
    slant = {"rotation": 45, "ha": "right", "fontsize": 7} if sum(map(len, texts)) > 70 else {}
    axes.set_xticks([x for x, _ in ticks], texts, **slant)
    axes.grid(axis="y", color="#e6e8eb")
    axes.set(xlabel=printable(chart.x_name), ylabel=printable(chart.y_name))
    axes.set_title(printable(chart_title(chart, scale)))
    if labels := legend_labels(chart, 40):
        axes.legend(handles[: len(labels)], labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def _profile(axes: Any, profile: Profile, answer: Answer) -> None:
    errors = np.array([math.nan if error is None else error for error in profile.rel_l2], float)
    positive = errors[(errors > 0) & np.isfinite(errors)].clip(1 / _LARGEST, _LARGEST)
    floor, ceiling = (positive.min() / 10, positive.max() * 10) if len(positive) else (1e-8, 1.0)
    heights = np.nan_to_num(errors, nan=ceiling).clip(floor, ceiling)
    statuses = np.array(profile.statuses, object)
    broken = np.isnan(errors)
    axes.plot(np.where(broken, np.nan, heights), color=_GREY, lw=0.6)
    for label, rows, color, marker in (
        ("exactly 0", ~broken & (errors == 0), _GREY, "."),
        ("close", ~broken & (errors > 0) & (statuses != "differs"), _BLUE, "o"),
        ("differs", ~broken & (errors > 0) & (statuses == "differs"), _AMBER, "o"),
        ("broken", broken, _RED, "x"),
    ):
        if rows.any():
            style = {"color": color, "ms": 4, "label": f"{label} ({rows.sum():,})"}
            axes.plot(np.flatnonzero(rows), heights[rows], marker, rasterized=len(rows) > 5000, **style)
    _log_scale(axes)
    axes.set_ylim(floor / 2, ceiling * 2)
    axes.locator_params(axis="x", integer=True)
    axes.set(xlabel=f"tensors in {order_name(answer)}", ylabel="rel_l2")
    axes.xaxis.set_label_coords(0.15, -0.11)
    axes.set_title(printable(answer.label or " ".join(answer.text.split()))[:110])
    if marked := landmark(answer, profile):
        at, words = marked
        side = 1 if at < len(errors) / 2 else -1
        axes.annotate(
            words,
            (at, heights[at]),
            (30 * side, 16),
            textcoords="offset points",
            ha="left" if side > 0 else "right",
            arrowprops={"arrowstyle": "->", "relpos": (side < 0, 0.5)},
            bbox={"facecolor": "white", "edgecolor": _GREY, "boxstyle": "round"},
        )
    if len(errors):
        axes.legend(loc="upper right", bbox_to_anchor=(1, -0.08), ncols=4, columnspacing=0.6, frameon=False)
