"""Histograms and heatmaps are made from aggregation states."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorql.aggregations.aggregation import AggregateState
from tensorql.aggregations.grid import Grid, cell_edges
from tensorql.aggregations.histogram import Bins, bin_edges
from tensorql.aggregations.registry import DIFF_METRICS
from tensorql.aggregations.results import AggregateResults
from tensorql.aggregations.summary import Summary, n_nonfinite
from tensorql.answer.answer import Heatmap, Histogram
from tensorql.core.dtypes import Array
from tensorql.core.errors import TensorQLError
from tensorql.core.statuses import CLOSE, NONFINITE
from tensorql.execution.scan.scanner import Scanner
from tensorql.execution.scan.tiles import plane_of
from tensorql.planner.comparison import Comparison
from tensorql.planner.options import DEFAULT_BINS

MAX_CELLS = 2_000_000
DEFAULT_GRID = Grid(32, 64)
_DRAWN_IN_REPORTS = 6


def check_cell_count(n_cells: int) -> None:
    if n_cells > MAX_CELLS:
        message = f"this would draw {n_cells:,} cells; the limit is {MAX_CELLS:,}"
        raise TensorQLError(message, hints=["narrow it with 'where', or take fewer bins: with bins = 4"])


def histograms(
    scanner: Scanner,
    part: Comparison,
    measured: AggregateResults,
    group_of_row: Array,
    labels: Sequence[str],
    n_bins: int,
) -> list[Histogram]:
    pooled = measured.pooled(group_of_row, np.unique(group_of_row, return_index=True)[1])
    of_values = part.join.one_sided
    if of_values:
        fields = pooled.fields(Summary("ref"))
        low = fields["min"]
        high = fields["max"]
        left_out = n_nonfinite(fields)
    else:
        low = np.zeros(len(labels))
        high = pooled["max_d"].clip(max=np.finfo(float).max)
        left_out = pooled["n_nonfinite"]
    bounds = list(zip(low.tolist(), high.tolist()))
    bounds_of_row = {row: bounds[group] for row, group in zip(part.rows.tolist(), group_of_row)}
    bins = Bins("ref" if of_values else None, n_bins, bounds_of_row)
    found = scanner.aggregate(part, [bins]).source(bins)
    counts = np.zeros((len(labels), n_bins), np.int64)
    cells, tallies = found.data.astype(np.int64).T
    np.add.at(counts, (group_of_row[found.ids], cells), tallies)
    quantity = "value" if of_values else "abs_err"
    figures = []
    for label, (least, most), tally, n_left_out in zip(labels, bounds, counts.tolist(), left_out.tolist()):
        if least < most:
            edges = bin_edges(least, most, n_bins).tolist()
        else:
            edges = [least, most]
            tally = [sum(tally)]
        figures.append(Histogram(label, quantity, edges, tally, int(n_left_out)))
    return figures


def heatmaps(part: Comparison, found: AggregateState, grid: Grid) -> list[Heatmap]:
    figures = []
    catalog = part.join.catalog
    for number, row in enumerate(part.rows.tolist()):
        height, width = plane_of(catalog.shape[row])
        row_edges = cell_edges(height, grid.height)
        column_edges = cell_edges(width, grid.width)
        cell, max_d, n_unmatched = found.gather(np.array([number])).data.T
        cells = np.zeros((len(row_edges) - 1, len(column_edges) - 1))
        cells[np.divmod(cell.astype(int), grid.width)] = np.where(n_unmatched > 0, np.nan, max_d)
        figures.append(Heatmap(catalog.label(row), row_edges, column_edges, cells.tolist()))
    return figures


def worst_tensors_drawn(
    scanner: Scanner, comparison: Comparison, measured: AggregateResults, among: Sequence[int] | None
) -> list[Histogram | Heatmap]:
    """Return a histogram and a heatmap of the error in each of a diff's worst tensors, for its report."""
    with np.errstate(all="ignore"):
        tensors = comparison.by_tensor(measured)
        faulty = np.flatnonzero((tensors.status >= NONFINITE) & (tensors.status <= CLOSE))
        if among is not None:
            faulty = faulty[np.isin(comparison.rows[faulty], comparison.result_rows[list(among)])]
        ranked = faulty[np.lexsort([-tensors.rel_l2[faulty], tensors.status[faulty]])]
        born = DIFF_METRICS["born"].finalize(tensors)
        ranked = np.append(faulty[born[faulty] == 1], ranked)
    # A module and its last child have one output, which is worth drawing once.
    errors = np.stack([tensors.rel_l2, tensors["max_d"], tensors["n_nonfinite"], tensors["worst_at"]], 1)
    _, distinct = np.unique(errors[ranked], axis=0, return_index=True)
    worst = ranked[np.sort(distinct)][:_DRAWN_IN_REPORTS]
    figures: list[Histogram | Heatmap] = []
    whole = comparison.without_axes()
    for row in comparison.rows[worst].tolist():
        part = whole.only(np.array([row]))
        again = scanner.aggregate(part, [part.options.differences, DEFAULT_GRID])
        label = part.join.catalog.label(row)
        figures += histograms(scanner, part, again, np.zeros(1, np.int64), [label], DEFAULT_BINS)
        figures += heatmaps(part, again.source(DEFAULT_GRID), DEFAULT_GRID)
    return figures
