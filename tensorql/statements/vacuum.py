"""`vacuum`: deletes stored snapshots that have no name, writer or reader."""

from __future__ import annotations

from tensorql.core.answer import Answer
from tensorql.core.units import counted, format_size
from tensorql.execution.operators import Command
from tensorql.execution.session import Session
from tensorql.language import ast as n
from tensorql.planner.binder import Binder
from tensorql.planner.nodes import (
    PlanNode,
)
from tensorql.statements.commands import one_row
from tensorql.store.vacuum import Cleared


def bind(statement: n.Statement, binder: Binder) -> PlanNode:
    return LogicalVacuum()


class LogicalVacuum(Command):
    def describe(self) -> str:
        return "Vacuum"

    def run(self, session: Session) -> Answer:
        cleared = session.store.vacuum()
        return one_row("vacuum", vars(cleared), _vacuumed(cleared))


def _vacuumed(cleared: Cleared) -> str:
    removed = f"cleared {counted(cleared.removed, 'unnamed snapshot')}; freed {format_size(cleared.nbytes)}"
    kept = f"; kept {cleared.in_use:,} that may still be in use" if cleared.in_use else ""
    return (removed if cleared.removed else "nothing to clear") + kept
