"""`vacuum` deletes the snapshots that have no name, and the values that no snapshot has."""

from __future__ import annotations

from tensorql.answer.answer import Answer
from tensorql.core.units import counted, format_size
from tensorql.execution.operators import Command
from tensorql.execution.session import Session
from tensorql.language import ast
from tensorql.planner.binder import Binder
from tensorql.planner.nodes import PlanNode
from tensorql.statements.shared.commands import one_row
from tensorql.store.occupancy import Footprint


def bind(statement: ast.Statement, binder: Binder) -> PlanNode:
    return LogicalVacuum()


class LogicalVacuum(Command):
    def describe(self) -> str:
        return "Vacuum"

    def run(self, session: Session) -> Answer:
        cleared = session.store.vacuum()
        compacted = session.store.compact(session.executor)
        row = {
            "removed": cleared.removed,
            "nbytes": cleared.nbytes + compacted.nbytes,
            "in_use": cleared.in_use + compacted.in_use,
        }
        parts = []
        if cleared.removed:
            parts.append(f"cleared {counted(cleared.removed, 'unnamed snapshot')}")
        if compacted.rewritten:
            parts.append(f"rewrote {counted(len(compacted.rewritten), 'snapshot')}")
        if parts:
            parts.append(f"freed {format_size(row['nbytes'])}")
        if compacted.unfinished:
            parts.append("another process is changing the store, so dead values may wait for a later vacuum")
        parts = parts or ["nothing to clear"]
        if row["in_use"]:
            parts.append(f"kept {row['in_use']:,} that may still be in use")
        parts += [f"left {name} alone, because {reason}" for name, reason in compacted.unreadable.items()]
        return one_row("vacuum", dict(row), "; ".join(parts))


def what_waits(footprint: Footprint, values: str) -> str | None:
    """Say what a snapshot that has just gone leaves for `vacuum`, if anything. `values` names them."""
    if footprint.is_whole():
        return f"all of {values} stay until a vacuum finds them unused"
    nbytes = footprint.dead_bytes()
    if nbytes == 0:
        return None
    amount = "some" if nbytes is None else format_size(nbytes)
    return f"{amount} of {values} stay in shared chunks until a vacuum"
