"""`list` gives the rows of a catalog."""

from __future__ import annotations

from collections.abc import Sequence

from tensorql.answer.summary import AnswerSummary
from tensorql.core.dtypes import Array
from tensorql.core.records import dataclass
from tensorql.execution.operators import Operator, Runtime
from tensorql.expr.catalog_columns import every_catalog_column
from tensorql.expr.headings import names
from tensorql.language import ast
from tensorql.planner.binder import Binder
from tensorql.planner.clauses import TABLE_CLAUSES, accept_only, add_clauses
from tensorql.planner.comparison import Comparison
from tensorql.planner.nodes import GroupKeys, LogicalWhere, PlanNode
from tensorql.planner.options import read_options
from tensorql.relational.columns import CatalogColumns
from tensorql.relational.relation import Relation

_METRIC_HINT = "'stats' and 'diff' compute metrics"


def bind(statement: ast.Statement, binder: Binder) -> PlanNode:
    accept_only(statement, ("where", "with", "group by", "expect", *TABLE_CLAUSES))
    read_options(statement.clauses.options, ("strict",))
    joined = binder.join(statement)
    clauses = statement.clauses
    rows = Comparison.of_catalog(joined.join, clauses.where, binder.warnings)
    return add_clauses(LogicalList(LogicalWhere(joined, clauses, rows)), clauses)


@dataclass(frozen=True, eq=False)
class LogicalList(Operator):
    input: LogicalWhere
    shows_where_columns = True

    def describe(self) -> str:
        return "List"

    def default_columns(self, keys: GroupKeys) -> Sequence[ast.Node]:
        if keys is not None:
            return [*keys, *names("count", "numel", "nbytes")]
        join = self.input.comparison.join
        present = [key for key in ("kind", "op", "storage", "problem") if key in join.ref.catalog.optional]
        return names("name", *join.coordinates, "dtype", "shape", "numel", "nbytes", *present)

    def every_column(self, keys: GroupKeys) -> Sequence[ast.Node]:
        return names(*every_catalog_column()) if keys is None else self.default_columns(keys)

    def empty(self) -> Relation:
        return self._relation(self.input.comparison.rows[:0])

    def produce(self, runtime: Runtime) -> Relation:
        rows = self.input.comparison.rows
        runtime.answer.summary = AnswerSummary(len(rows), complete=True)
        return self._relation(rows)

    def _relation(self, rows: Array) -> Relation:
        return Relation.of(CatalogColumns(self.input.comparison.join, rows, _METRIC_HINT))
