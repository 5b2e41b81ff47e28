"""`list`: catalog rows."""

from __future__ import annotations

from tensorql.answer import Answer
from tensorql.language.nodes import Statement
from tensorql.plan.expressions import Frame
from tensorql.plan.frames import CatalogFrame
from tensorql.plan.pairing import alone
from tensorql.plan.presenting import TABLE_CLAUSES, Presentation, names
from tensorql.plan.selecting import select_rows
from tensorql.statements.context import Context
from tensorql.statements.default_columns import EVERY_CATALOG_COLUMN
from tensorql.statements.gates import presented
from tensorql.statements.prepared import Prepared, Price, accept_only
from tensorql.units import counted


def prepare(statement: Statement, context: Context) -> Prepared:
    accept_only(statement, ("where", "group by", "expect", *TABLE_CLAUSES))
    clauses, pairing = statement.clauses, alone(context.snapshot(statement.snapshots[0]))
    rows = select_rows(pairing, clauses.where, context.warnings)
    present = [key for key in ("kind", "op", "storage", "problem") if key in pairing.ref.catalog.optional]
    default = names("name", *pairing.coordinates, "dtype", "shape", "numel", "nbytes", *present)
    every = names(*EVERY_CATALOG_COLUMN)
    if clauses.group_by is not None:
        keys = Presentation.bind(clauses, (), ()).clauses.group_by or ()
        default = every = [*keys, *names("count", "numel", "nbytes")]
    presentation = Presentation.bind(clauses, default, every)

    def answer(frame: Frame) -> Answer:
        listed = presented("list", presentation, frame)
        listed.summary = {"selected": len(rows), "complete": True, "bytes_read": 0}
        return listed

    hint = "'stats' and 'diff' compute metrics"
    answer(CatalogFrame(pairing, rows[:0], hint))
    steps = [
        f"list {counted(len(pairing), 'tensor')}",
        f"keep {len(rows):,} by the catalog",
        *presentation.steps(),
    ]
    return Prepared(lambda: answer(CatalogFrame(pairing, rows, hint)), lambda: Price(steps))
