"""`drop` forgets a name, and frees a stored snapshot."""

from __future__ import annotations

from tensorql.answer.answer import Answer
from tensorql.core.errors import Span, located
from tensorql.core.records import dataclass
from tensorql.core.units import format_size
from tensorql.execution.operators import Command
from tensorql.execution.session import Session
from tensorql.language import ast
from tensorql.planner.binder import Binder
from tensorql.planner.nodes import PlanNode
from tensorql.statements.shared.commands import one_row, target_of
from tensorql.statements.verbs.vacuum import what_waits


def bind(statement: ast.Statement, binder: Binder) -> PlanNode:
    name, span = target_of(statement)
    if name not in binder.lets:
        with located(span):
            binder.store.check_known(name)
    return LogicalDrop(name, span)


@dataclass(frozen=True, eq=False)
class LogicalDrop(Command):
    name: str
    span: Span | None

    def describe(self) -> str:
        return f"Drop {self.name}"

    def run(self, session: Session) -> Answer:
        name = self.name
        if session.lets.pop(name, None):
            return one_row("drop", {"name": name, "nbytes": 0}, f"forgot {name}; no file was touched")
        with located(self.span):
            footprint = session.store.footprint(name)
            cleared = session.store.drop(name)
        freed = f"freed {format_size(cleared.nbytes)}"
        if cleared.in_use:
            freed = "another process is reading it, so a later vacuum will free its space"
        elif not cleared.removed:
            freed = "vacuum frees whatever is left of it"
        elif waiting := what_waits(footprint, "its values"):
            freed += f"; {waiting}"
        return one_row("drop", {"name": name, "nbytes": cleared.nbytes}, f"dropped {name}; {freed}")
