"""`heatmap` draws the largest error in each cell of a grid over a tensor's last two axes."""

from __future__ import annotations

from dataclasses import replace

from tensorql.aggregations.grid import Grid
from tensorql.answer.summary import AnswerSummary
from tensorql.core.records import dataclass
from tensorql.execution.figures import DEFAULT_GRID, check_cell_count, heatmaps
from tensorql.execution.operators import Operator, Runtime
from tensorql.execution.scan.tiles import plane_of
from tensorql.expr.vector import Kind
from tensorql.language import ast
from tensorql.planner.binder import Binder
from tensorql.planner.clauses import TABLE_CLAUSES, accept_only, add_clauses
from tensorql.planner.comparison import Comparison
from tensorql.planner.nodes import LogicalAggregate, PlanNode
from tensorql.planner.options import DIFF_OPTIONS
from tensorql.relational.columns import TableColumns
from tensorql.relational.relation import Relation
from tensorql.statements.shared.pictures import needed_pictures, show_pictures
from tensorql.statements.shared.summary import broken_warnings

_KINDS: dict[str, Kind] = {"name": "text", "row": "number", "col": "number", "max_abs": "number"}


def bind(statement: ast.Statement, binder: Binder) -> PlanNode:
    accept_only(statement, ("where", "with", "allow", *TABLE_CLAUSES))
    rows = binder.comparison(statement, (*DIFF_OPTIONS, "bins"))
    whole = rows.comparison
    catalog = rows.comparison.join.catalog
    bins = rows.comparison.options.bins
    drawable = whole.rows[whole.comparable[whole.rows] & (catalog.numel[whole.rows] > 0)]
    chosen, is_cut = needed_pictures([catalog.label(row) for row in drawable.tolist()], statement.clauses)
    drawn = drawable[chosen]
    grid = Grid(bins, bins) if bins else DEFAULT_GRID
    planes = map(plane_of, catalog.shape[drawn])
    check_cell_count(sum(min(height, grid.height) * min(width, grid.width) for height, width in planes))
    scan = LogicalAggregate(replace(rows, comparison=whole.only(drawn)), (whole.options.differences, grid))
    source = LogicalHeatmap(scan, whole, grid, statement.clauses, is_cut)
    return add_clauses(source, statement.clauses)


@dataclass(frozen=True, eq=False)
class LogicalHeatmap(Operator):
    input: LogicalAggregate
    selected: Comparison
    """`selected` holds the statement's rows, with those that are not drawn."""
    grid: Grid
    clauses: ast.Clauses
    is_cut: bool
    """`is_cut` says whether `limit` left pictures unread."""

    def describe(self) -> str:
        return f"Heatmap of up to {self.grid.height} by {self.grid.width} cells"

    def empty(self) -> Relation:
        return Relation.of(TableColumns.of({}, _KINDS))

    def produce(self, runtime: Runtime) -> Relation:
        drawn = self.input.comparison
        results = runtime.aggregate().results
        answer = runtime.answer
        figures = heatmaps(drawn, results.source(self.grid), self.grid)
        cells = [
            (figure.name, row, column, error)
            for figure in figures
            for row, errors in zip(figure.row_edges, figure.cells)
            for column, error in zip(figure.column_edges, errors)
        ]
        answer.warnings += broken_warnings(self.selected, drawn, results)
        answer.summary = AnswerSummary(len(self.selected.selected), complete=not self.is_cut)
        table = {name: [cell[at] for cell in cells] for at, name in enumerate(_KINDS)}
        rows = Relation.of(TableColumns.of(table, _KINDS))
        show_pictures(answer, figures, rows, self.clauses)
        return rows
