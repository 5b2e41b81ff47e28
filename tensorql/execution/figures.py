"""From aggregation states to histograms and heatmaps."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorql.aggregations.aggregation import AggregateState
from tensorql.aggregations.grid import Grid, cell_edges
from tensorql.aggregations.histogram import Bins, bin_edges
from tensorql.aggregations.registry import DIFF_METRICS
from tensorql.aggregations.results import CLOSE, NONFINITE, AggregateResults
from tensorql.aggregations.summary import Summary, n_nonfinite
from tensorql.core.answer import Heatmap, Histogram
from tensorql.core.dtypes import Array
from tensorql.core.errors import TensorQLError
from tensorql.execution.scanner import Scanner
from tensorql.execution.summary import by_tensor
from tensorql.execution.tile_scan import plane_of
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
    if of_values := part.join.one_sided:
        fields = pooled.fields(Summary("ref"))
        low = fields["min"]
        high = fields["max"]
        left_out = n_nonfinite(fields)
    else:
        low = np.zeros(len(labels))
        high = pooled["max_d"].clip(max=np.finfo(float).max)
        left_out = pooled["n_nonfinite"]
    bounds = list(zip(low.tolist(), high.tolist()))
    bins = Bins(
        "ref" if of_values else None,
        n_bins,
        {row: bounds[g] for row, g in zip(part.rows.tolist(), group_of_row)},
    )
    found = scanner.aggregate(part, [bins]).source(bins)
    counts = np.zeros((len(labels), n_bins), np.int64)
    np.add.at(
        counts, (group_of_row[found.ids], found.data[:, 0].astype(int)), found.data[:, 1].astype(np.int64)
    )
    figures = []
    for label, (lo, hi), tally, n_left_out in zip(labels, bounds, counts.tolist(), left_out.tolist()):
        edges, tally = (bin_edges(lo, hi, n_bins).tolist(), tally) if lo < hi else ([lo, hi], [sum(tally)])
        figures.append(Histogram(label, "value" if of_values else "abs_err", edges, tally, int(n_left_out)))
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
    """A histogram and a heatmap of the error in each of a diff's worst tensors, for its report."""
    with np.errstate(all="ignore"):
        tensors = by_tensor(comparison, measured)
        faulty = np.flatnonzero((tensors.status >= NONFINITE) & (tensors.status <= CLOSE))
        if among is not None:
            faulty = faulty[np.isin(comparison.rows[faulty], comparison.result_rows[list(among)])]
        ranked = faulty[np.lexsort([-tensors.rel_l2[faulty], tensors.status[faulty]])]
        born = DIFF_METRICS["born"].finalize(tensors)
        ranked = np.append(faulty[born[faulty] == 1], ranked)
    # A module and its last child have one output, which is worth drawing once.
    errors = np.stack([tensors.rel_l2, tensors["max_d"], tensors["n_nonfinite"], tensors["worst_at"]], 1)[
        ranked
    ]
    worst = ranked[np.sort(np.unique(errors, axis=0, return_index=True)[1])][:_DRAWN_IN_REPORTS]
    figures: list[Histogram | Heatmap] = []
    whole = comparison.without_axes()
    for row in comparison.rows[worst].tolist():
        part = whole.only(np.array([row]))
        again = scanner.aggregate(part, [part.options.differences, DEFAULT_GRID])
        label = part.join.catalog.label(row)
        figures += histograms(scanner, part, again, np.zeros(1, np.int64), [label], DEFAULT_BINS)
        figures += heatmaps(part, again.source(DEFAULT_GRID), DEFAULT_GRID)
    return figures
