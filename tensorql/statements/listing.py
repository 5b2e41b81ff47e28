"""`list`: catalog rows."""

from __future__ import annotations

from tensorql.core.answer import Answer
from tensorql.core.units import counted
from tensorql.expr.columns import CatalogColumns
from tensorql.expr.evaluate import Columns
from tensorql.expr.gate import presented
from tensorql.expr.join import alone
from tensorql.language.ast import Statement
from tensorql.planner.binder import Context
from tensorql.planner.clauses import TABLE_CLAUSES, Presentation, names
from tensorql.planner.filter import select_rows
from tensorql.statements.default_columns import EVERY_CATALOG_COLUMN
from tensorql.statements.prepared import CostEstimate, Prepared, accept_only


def prepare(statement: Statement, context: Context) -> Prepared:
    accept_only(statement, ("where", "group by", "expect", *TABLE_CLAUSES))
    clauses, join = statement.clauses, alone(context.snapshot(statement.snapshots[0]))
    rows = select_rows(join, clauses.where, context.warnings)
    present = [key for key in ("kind", "op", "storage", "problem") if key in join.ref.catalog.optional]
    default = names("name", *join.coordinates, "dtype", "shape", "numel", "nbytes", *present)
    every = names(*EVERY_CATALOG_COLUMN)
    if clauses.group_by is not None:
        keys = Presentation.bind(clauses, (), ()).clauses.group_by or ()
        default = every = [*keys, *names("count", "numel", "nbytes")]
    presentation = Presentation.bind(clauses, default, every)

    def answer(frame: Columns) -> Answer:
        listed = presented("list", presentation, frame)
        listed.summary = {"selected": len(rows), "complete": True, "bytes_read": 0}
        return listed

    hint = "'stats' and 'diff' compute metrics"
    answer(CatalogColumns(join, rows[:0], hint))
    steps = [
        f"list {counted(len(join), 'tensor')}",
        f"keep {len(rows):,} by the catalog",
        *presentation.steps(),
    ]
    return Prepared(lambda: answer(CatalogColumns(join, rows, hint)), lambda: CostEstimate(steps))
