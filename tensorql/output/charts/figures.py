"""Lay out histograms and heatmaps."""

from __future__ import annotations

import math
from functools import partial
from itertools import pairwise

import numpy as np

from tensorql.answer.answer import Heatmap, Histogram
from tensorql.core.errors import printable
from tensorql.core.units import counted
from tensorql.output.charts.marks import Axis, Bar, Cells, Drawing, Tick, groups
from tensorql.output.charts.scale import distinct_texts, round_ticks

_FOOT = 0.4
"""On a log scale, a count of 1 is this many decades high, so that it shows."""


def lay_out_figure(figure: Histogram | Heatmap) -> Drawing:
    return lay_out_heatmap(figure) if isinstance(figure, Heatmap) else lay_out_histogram(figure)


def lay_out_histogram(histogram: Histogram, log: bool = True) -> Drawing:
    is_error = histogram.quantity == "abs_err"
    caption = f"{'|error|' if is_error else 'values'} of {counted(sum(histogram.counts), 'element')}"
    if histogram.n_nonfinite:
        caption += f", and {histogram.n_nonfinite:,} NaN or inf"
    if not any(histogram.counts):
        return Drawing(printable(histogram.name), caption)
    tallest = max(histogram.counts)
    n_decades = max(1, math.ceil(math.log10(tallest)))
    n_bins = len(histogram.counts)
    edges = distinct_texts(histogram.edges, 3)
    width = max(map(len, edges))

    def height(count: int) -> float:
        if log and count:
            return (math.log10(count) + _FOOT) / (n_decades + _FOOT)
        return count / tallest

    def x_ticks(most: int) -> list[Tick]:
        numbers = [*(run.start for run in groups(n_bins, most - 1)), n_bins]
        return [Tick(number / n_bins, edges[number]) for number in numbers]

    def y_ticks(most: int) -> list[Tick]:
        powers = map(round, round_ticks(0, n_decades, most, whole=True))
        return [Tick(height(10**power), f"{10**power:,}" if power < 5 else f"1e{power}") for power in powers]

    bars = [
        Bar(f"{low:>{width}} to {high:>{width}}", f"{count:,}", height(count))
        for (low, high), count in zip(pairwise(edges), histogram.counts)
    ]
    x = Axis("|error|" if is_error else "value", x_ticks)
    return Drawing(printable(histogram.name), caption, x, Axis("elements", y_ticks), bars=bars)


def lay_out_heatmap(
    heatmap: Heatmap, most_rows: int | None = None, most_columns: int | None = None
) -> Drawing:
    """Cells that must be joined to fit show the worst of their errors."""
    caption = "largest |error| over the last two axes"
    if not heatmap.cells or not heatmap.cells[0]:
        return Drawing(printable(heatmap.name), caption)
    rows = groups(len(heatmap.cells), most_rows)
    columns = groups(len(heatmap.cells[0]), most_columns)
    errors = np.array(heatmap.cells, float)
    top = float(errors[np.isfinite(errors)].max(initial=0.0))
    errors = np.maximum.reduceat(errors, [run.start for run in rows], axis=0)
    errors = np.maximum.reduceat(errors, [run.start for run in columns], axis=1)
    # However small an error is beside the largest, it must not look like none.
    shades = np.where(errors > 0, np.maximum(errors / (top or 1.0), math.ulp(0.0)), 0.0)
    cells = Cells(
        np.where(np.isfinite(errors), shades, np.array(None)).tolist(),
        top,
        [*(heatmap.row_edges[run.start] for run in rows), heatmap.row_edges[-1]],
        [*(heatmap.column_edges[run.start] for run in columns), heatmap.column_edges[-1]],
    )
    x = Axis("last axis", partial(_index_ticks, heatmap.column_edges[-1], False))
    y = Axis("axis before last", partial(_index_ticks, heatmap.row_edges[-1], True))
    return Drawing(printable(heatmap.name), caption, x, y, cells=cells)


def _index_ticks(size: int, runs_down: bool, most: int) -> list[Tick]:
    indices = round_ticks(0, size, most, whole=True)
    return [Tick(1 - index / size if runs_down else index / size, f"{index:,.0f}") for index in indices]
