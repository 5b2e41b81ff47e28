"""`hist` draws a histogram of each tensor's values, or of its errors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tensorql.aggregations.histogram import Bins
from tensorql.aggregations.summary import Summary
from tensorql.answer.answer import Table
from tensorql.answer.summary import AnswerSummary
from tensorql.core.dtypes import Array
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.core.units import counted
from tensorql.execution.figures import check_cell_count, histograms
from tensorql.execution.operators import Operator, Runtime
from tensorql.execution.physical import CostEstimate
from tensorql.execution.scan.scanner import Scanner
from tensorql.expr.vector import Kind
from tensorql.language import ast
from tensorql.language.unparse import unparse_source
from tensorql.planner.binder import Binder
from tensorql.planner.clauses import TABLE_CLAUSES, accept_only, add_clauses
from tensorql.planner.comparison import Comparison
from tensorql.planner.nodes import LogicalAggregate, PlanNode
from tensorql.planner.options import DEFAULT_BINS, DIFF_OPTIONS, STATS_OPTIONS
from tensorql.relational.columns import CatalogColumns, TableColumns
from tensorql.relational.group import GroupColumns
from tensorql.relational.relation import Relation
from tensorql.statements.shared.pictures import needed_pictures, show_pictures
from tensorql.statements.shared.summary import broken_warnings

_KINDS: dict[str, Kind] = {"name": "text", "lo": "number", "hi": "number", "count": "number"}


def bind(statement: ast.Statement, binder: Binder) -> PlanNode:
    of_errors = len(statement.snapshots) == 2 or statement.across is not None
    clauses = statement.clauses
    allow = ["allow"] if of_errors else []
    accept_only(statement, ("where", "with", *allow, "group by", *TABLE_CLAUSES))
    _check_is_no_tensor(statement, binder)
    rows = binder.comparison(statement, (*(DIFF_OPTIONS if of_errors else STATS_OPTIONS), "bins"))
    whole = rows.comparison
    drawable = whole.rows[whole.comparable[whole.rows]]
    tensors = CatalogColumns(whole.join, drawable)
    groups = None if clauses.group_by is None else GroupColumns(tensors, clauses.group_by)
    labels = (groups or tensors).labels(np.arange((groups or tensors).n_rows))
    picture_of_row = groups.group_of_row if groups else np.arange(len(drawable))
    of_rows = replace(clauses, group_by=None)
    chosen, is_cut = needed_pictures(labels, of_rows)
    drawn = np.isin(picture_of_row, chosen)
    n_bins = whole.options.bins or DEFAULT_BINS
    check_cell_count(len(chosen) * n_bins)
    bounds = whole.options.differences if of_errors else Summary("ref")
    source = LogicalHistogram(
        LogicalAggregate(replace(rows, comparison=whole.only(drawable[drawn])), (bounds,)),
        whole,
        [labels[number] for number in chosen.tolist()],
        np.searchsorted(chosen, picture_of_row[drawn]),
        n_bins,
        of_rows,
        is_cut,
    )
    return add_clauses(source, of_rows)


def _check_is_no_tensor(statement: ast.Statement, binder: Binder) -> None:
    """In `hist ref 'lm_head'` the text is taken for the path of a second snapshot."""
    first = statement.snapshots[0]
    last = statement.snapshots[-1]
    if last is first or not isinstance(last, ast.Literal):
        return
    names = binder.snapshot(first).snapshot.catalog.name
    try:
        binder.snapshot(last)
    except TensorQLError as error:
        if any(last.value in name for name in names):
            error.hints = (f"try: hist {unparse_source(first)} where name contains {unparse_source(last)}",)
        raise


@dataclass(frozen=True, eq=False)
class LogicalHistogram(Operator):
    """The plan's scan finds the bounds, and a second one counts."""

    input: LogicalAggregate
    selected: Comparison
    """`selected` holds the statement's rows, with those that are not drawn."""
    labels: Sequence[str]
    picture_of_row: Array
    n_bins: int
    clauses: ast.Clauses
    is_cut: bool
    """`is_cut` says whether `limit` left pictures unread."""
    reads_values = True

    def describe(self) -> str:
        return f"Histogram of {counted(self.n_bins, 'bin')}, for {counted(len(self.labels), 'picture')}"

    def empty(self) -> Relation:
        return Relation.of(TableColumns.of({}, _KINDS))

    def cost(self, scanner: Scanner) -> CostEstimate:
        drawn = self.input.comparison
        bins = Bins("ref" if drawn.join.one_sided else None, self.n_bins, {})
        return CostEstimate.of(scanner.follow_up(drawn.request([bins])).stages)

    def produce(self, runtime: Runtime) -> Relation:
        drawn = self.input.comparison
        bounds = runtime.aggregate().results
        answer = runtime.answer
        figures = histograms(runtime.scanner, drawn, bounds, self.picture_of_row, self.labels, self.n_bins)
        table: Table = {
            "name": [figure.name for figure in figures for _ in figure.counts],
            "lo": [edge for figure in figures for edge in figure.edges[:-1]],
            "hi": [edge for figure in figures for edge in figure.edges[1:]],
            "count": [count for figure in figures for count in figure.counts],
        }
        answer.warnings += broken_warnings(self.selected, drawn, bounds)
        answer.summary = AnswerSummary(len(self.selected.selected), complete=not self.is_cut)
        rows = Relation.of(TableColumns.of(table, _KINDS))
        show_pictures(answer, figures, rows, self.clauses)
        return rows
