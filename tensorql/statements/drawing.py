"""`hist` and `heatmap`. Here `limit` counts pictures, not the rows of their bins."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tensorql.aggregations.aggregation import AggregateState, Aggregation
from tensorql.aggregations.diff_metrics import growth
from tensorql.aggregations.histogram import Bins, Grid, bin_edges, cell_edges
from tensorql.aggregations.results import CLOSE, NONFINITE, AggregateResults
from tensorql.aggregations.summary import Summary, n_nonfinite
from tensorql.core.answer import Answer, Heatmap, Histogram, Table
from tensorql.core.errors import TensorQLError
from tensorql.execution.scanner import Scanner
from tensorql.execution.tile_scan import plane_of
from tensorql.expr.columns import CatalogColumns
from tensorql.expr.gate import row_labels
from tensorql.expr.group import GroupColumns
from tensorql.language import ast as n
from tensorql.planner.binder import Context
from tensorql.planner.clauses import TABLE_CLAUSES, TablePresentation
from tensorql.planner.comparison import Comparison
from tensorql.planner.options import DIFF_OPTIONS, STATS_OPTIONS
from tensorql.statements import measuring
from tensorql.statements.prepared import Prepared, accept_only
from tensorql.statements.summaries import by_tensor

MAX_CELLS = 2_000_000
_BINS = 20
_GRID = Grid(32, 64)
_DRAWN_IN_REPORTS = 6


def prepare_hist(statement: n.Statement, context: Context) -> Prepared:
    of_errors, clauses = len(statement.snapshots) == 2, statement.clauses
    accept_only(statement, ("where", "with", *["allow"] * of_errors, "group by", *TABLE_CLAUSES))
    comparison = measuring.bind_comparison(
        statement, context, (*(DIFF_OPTIONS if of_errors else STATS_OPTIONS), "bins")
    )
    columns = {"name": "text", "lo": "number", "hi": "number", "count": "number"}
    presentation = TablePresentation.bind(replace(clauses, group_by=None), columns)  # type: ignore[arg-type]
    drawn, n_bins = comparison.rows[comparison.comparable[comparison.rows]], comparison.options.bins or _BINS
    frame = CatalogColumns(comparison.join, drawn)
    groups = None if clauses.group_by is None else GroupColumns(frame, clauses.group_by)
    labels = row_labels(groups or frame, np.arange((groups or frame).n_rows))[: presentation.limit]
    group_of_row = groups.group_of_row if groups else np.arange(len(drawn))
    part, group_of_row = (
        comparison.only(drawn[group_of_row < len(labels)]),
        group_of_row[group_of_row < len(labels)],
    )
    _check_size(len(labels) * n_bins)

    def run() -> Answer:
        measured = measuring.measured(context.scanner, part, [_bounding(part)])
        figures = _histograms(context.scanner, part, measured, group_of_row, labels, n_bins)
        table: Table = {
            "name": [figure.name for figure in figures for _ in figure.counts],
            "lo": [edge for figure in figures for edge in figure.edges[:-1]],
            "hi": [edge for figure in figures for edge in figure.edges[1:]],
            "count": [count for figure in figures for count in figure.counts],
        }
        warnings = measuring.broken_warnings(comparison, part, measured)
        summary = {"selected": len(comparison.selected), "complete": len(part.rows) == len(drawn)}
        return Answer("hist", presentation.unlimited().apply(table), summary, warnings, figures=figures)

    second_pass = Bins(None if of_errors else "ref", n_bins, {})
    return Prepared(
        run, lambda: measuring.price(context.scanner, [(part, [_bounding(part)]), (part, [second_pass])])
    )


def _bounding(comparison: Comparison) -> Aggregation:
    return Summary("ref") if comparison.join.one_sided else comparison.options.differences


def _check_size(n_cells: int) -> None:
    if n_cells > MAX_CELLS:
        message = f"this would draw {n_cells:,} cells; the limit is {MAX_CELLS:,}"
        raise TensorQLError(message, hints=["narrow it with 'where' or 'limit'"])


def _histograms(
    scanner: Scanner,
    part: Comparison,
    measured: AggregateResults,
    group_of_row: np.ndarray,
    labels: Sequence[str],
    n_bins: int,
) -> list[Histogram]:
    pooled = measured.pooled(group_of_row, np.unique(group_of_row, return_index=True)[1])
    if of_values := part.join.one_sided:
        fields = pooled.fields(Summary("ref"))
        low, high, left_out = fields["min"], fields["max"], n_nonfinite(fields)
    else:
        low, high, left_out = (
            np.zeros(len(labels)),
            pooled["max_d"].clip(max=np.finfo(float).max),
            pooled["n_nonfinite"],
        )
    bounds = list(zip(low.tolist(), high.tolist()))
    bins = Bins(
        "ref" if of_values else None,
        n_bins,
        {row: bounds[g] for row, g in zip(part.rows.tolist(), group_of_row)},
    )
    found = measuring.measure(scanner, part, [bins])[bins]
    counts = np.zeros((len(labels), n_bins), np.int64)
    np.add.at(
        counts, (group_of_row[found.ids], found.data[:, 0].astype(int)), found.data[:, 1].astype(np.int64)
    )
    figures = []
    for label, (lo, hi), tally, n_left_out in zip(labels, bounds, counts.tolist(), left_out.tolist()):
        edges, tally = (bin_edges(lo, hi, n_bins).tolist(), tally) if lo < hi else ([lo, hi], [sum(tally)])
        figures.append(Histogram(label, "value" if of_values else "abs_err", edges, tally, int(n_left_out)))
    return figures


def prepare_heatmap(statement: n.Statement, context: Context) -> Prepared:
    accept_only(statement, ("where", "with", "allow", *TABLE_CLAUSES))
    comparison = measuring.bind_comparison(statement, context, (*DIFF_OPTIONS, "bins"))
    columns = {"name": "text", "row": "number", "col": "number", "max_abs": "number"}
    presentation = TablePresentation.bind(statement.clauses, columns)  # type: ignore[arg-type]
    rows, shapes, bins = comparison.rows, comparison.join.catalog.shape, comparison.options.bins
    drawn = rows[comparison.comparable[rows] & (comparison.join.catalog.numel[rows] > 0)]
    part, grid = comparison.only(drawn[: presentation.limit]), Grid(bins, bins) if bins else _GRID
    planes = map(plane_of, shapes[part.rows])
    _check_size(sum(min(height, grid.height) * min(width, grid.width) for height, width in planes))
    aggregations = [part.options.differences, grid]

    def run() -> Answer:
        measured = measuring.measured(context.scanner, part, aggregations)
        figures = _heatmaps(part, measured.source(grid), grid)
        cells = [
            (figure.name, row, column, error)
            for figure in figures
            for row, errors in zip(figure.row_edges, figure.cells)
            for column, error in zip(figure.column_edges, errors)
        ]
        table = {name: [cell[at] for cell in cells] for at, name in enumerate(columns)}
        warnings = measuring.broken_warnings(comparison, part, measured)
        summary = {"selected": len(comparison.selected), "complete": len(part.rows) == len(drawn)}
        return Answer("heatmap", presentation.unlimited().apply(table), summary, warnings, figures=figures)

    return Prepared(run, lambda: measuring.price(context.scanner, [(part, aggregations)]))


def _heatmaps(part: Comparison, found: AggregateState, grid: Grid) -> list[Heatmap]:
    figures, catalog = [], part.join.catalog
    for number, row in enumerate(part.rows.tolist()):
        height, width = plane_of(catalog.shape[row])
        row_edges, column_edges = cell_edges(height, grid.height), cell_edges(width, grid.width)
        cell, max_d, n_unmatched = found.gather(np.array([number])).data.T
        cells = np.zeros((len(row_edges) - 1, len(column_edges) - 1))
        cells[np.divmod(cell.astype(int), grid.width)] = np.where(n_unmatched > 0, np.nan, max_d)
        figures.append(Heatmap(catalog.label(row), row_edges, column_edges, cells.tolist()))
    return figures


def worst_tensors_drawn(
    scanner: Scanner, comparison: Comparison, measured: AggregateResults
) -> list[Histogram | Heatmap]:
    """A histogram and a heatmap of the error in each of a diff's worst tensors, for its report."""
    with np.errstate(all="ignore"):
        tensors = by_tensor(comparison, measured)
        faulty = np.flatnonzero((tensors.status >= NONFINITE) & (tensors.status <= CLOSE))
        ranked = faulty[np.lexsort([-tensors.rel_l2[faulty], tensors.status[faulty]])]
        if comparison.join.ref.catalog.ordered and len(faulty):
            ranked = np.append(faulty[growth(tensors)[faulty].argmax()], ranked)
    # A module and its last child have one output, which is worth drawing once.
    errors = np.stack([tensors.rel_l2, tensors["max_d"], tensors["n_nonfinite"], tensors["worst_at"]], 1)[
        ranked
    ]
    worst = ranked[np.sort(np.unique(errors, axis=0, return_index=True)[1])][:_DRAWN_IN_REPORTS]
    figures: list[Histogram | Heatmap] = []
    whole = comparison.slices and replace(
        comparison.slices,
        identity=(comparison.slices.identity, "whole"),
        axes={},
        counts=np.ones_like(comparison.statuses),
    )
    for row in comparison.rows[worst].tolist():
        part = replace(comparison, rows=np.array([row]), per_axis=(), slices=whole)
        again, label = (
            measuring.measured(scanner, part, [part.options.differences, _GRID]),
            part.join.catalog.label(row),
        )
        figures += _histograms(scanner, part, again, np.zeros(1, np.int64), [label], _BINS)
        figures += _heatmaps(part, again.source(_GRID), _GRID)
    return figures
