"""`diff` says how far each tensor is from its reference."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from tensorql.answer.answer import Heatmap, Histogram
from tensorql.core.records import dataclass
from tensorql.core.units import counted
from tensorql.execution.aggregate import AggregateOutput
from tensorql.execution.operators import Operator, Runtime
from tensorql.execution.scan.scanner import Scanner
from tensorql.expr.headings import names
from tensorql.language import ast
from tensorql.planner.binder import Binder
from tensorql.planner.clauses import accept_only
from tensorql.planner.comparison import Comparison
from tensorql.planner.nodes import GroupKeys, LogicalAggregate, LogicalMetrics, PlanNode
from tensorql.planner.options import DIFF_OPTIONS
from tensorql.relational.relation import Relation
from tensorql.statements.shared.metrics import METRIC_CLAUSES, add_metric_clauses, metric_columns
from tensorql.statements.shared.summary import summarise
from tensorql.statements.shared.traces import earlier_rows, trace, wants_origins

_SHOWN = ("max_abs", "mean_abs", "rmse", "rel_l2", "cosine")


def bind(statement: ast.Statement, binder: Binder) -> PlanNode:
    accept_only(statement, ("allow", *METRIC_CLAUSES))
    rows = binder.comparison(statement, DIFF_OPTIONS)
    against = binder.snapshot(statement.against) if statement.against else None
    baseline = rows.comparison.against(against.snapshot, binder.warnings) if against else None
    scan = LogicalAggregate(rows, (), against, baseline)
    traced = wants_origins(statement.clauses, rows.comparison)
    source = LogicalTracedDiff(scan, earlier_rows(scan, binder.warnings)) if traced else LogicalDiff(scan)
    root = add_metric_clauses(source, statement.clauses)
    _warn_if_unordered(rows.comparison, statement.clauses, binder.warnings)
    return root


class LogicalDiff(LogicalMetrics, Operator):
    def describe(self) -> str:
        return "Diff"

    def default_columns(self, keys: GroupKeys) -> Sequence[ast.Node]:
        return [*metric_columns(self.input.comparison, keys, _SHOWN), *self._last_columns(keys)]

    def every_column(self, keys: GroupKeys) -> Sequence[ast.Node]:
        return [*metric_columns(self.input.comparison, keys, None), *self._last_columns(keys)]

    def _last_columns(self, keys: GroupKeys) -> list[ast.Node]:
        columns = names("error_ratio") if self.input.baseline else []
        if keys is not None:  # Pooling dilutes one bad tensor.
            columns.append(ast.Call("max", (ast.Name("rel_l2"),)))
        return columns

    def produce(self, runtime: Runtime) -> Relation:
        output = runtime.aggregate()
        whole = self.input.comparison
        origins = trace(self.input, output, self._earlier(), runtime)
        summarise(runtime.answer, whole, output.scanned, output.results, output.n_needed, origins)
        runtime.answer.details = partial(_details, runtime.scanner, output)
        return output.relation()

    def _earlier(self) -> Comparison | None:
        return None


@dataclass(frozen=True, eq=False)
class LogicalTracedDiff(LogicalDiff):
    """This is a diff that names `excess` or `born`."""

    earlier: Comparison | None
    """`earlier` holds the rows that it must read as well, although `where` leaves them out."""
    can_stop_early = False

    @property
    def reads_values(self) -> bool:  # type: ignore[override]
        return self.earlier is not None

    def note(self) -> str:
        return f"also reads {counted(len(self.earlier.rows), 'earlier tensor')}" if self.earlier else ""

    def _earlier(self) -> Comparison | None:
        return self.earlier


def _details(
    scanner: Scanner, output: AggregateOutput, among: Sequence[int] | None = None
) -> Sequence[Histogram | Heatmap]:
    from tensorql.execution.figures import worst_tensors_drawn

    return worst_tensors_drawn(scanner, output.scanned, output.results, among)


def _warn_if_unordered(comparison: Comparison, clauses: ast.Clauses, warnings: list[str]) -> None:
    finds_first = clauses.limit and not (clauses.expect or clauses.order_by or clauses.group_by is not None)
    if finds_first and not comparison.join.ref.catalog.ordered:
        warnings.append("the reference records no execution order, so 'first' and 'earlier' mean by name")
