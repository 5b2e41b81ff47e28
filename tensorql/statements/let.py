"""`let`: a name for a path or a view."""

from __future__ import annotations

from dataclasses import dataclass

from tensorql.core.answer import Answer
from tensorql.core.errors import TensorQLError
from tensorql.core.units import counted
from tensorql.execution.operators import Command
from tensorql.execution.session import Session
from tensorql.language import ast as n
from tensorql.language import values
from tensorql.planner.binder import MAX_LET_DEPTH, Binder, Let
from tensorql.planner.nodes import (
    PlanNode,
    SnapshotNode,
)
from tensorql.planner.series import matching_names


def bind(statement: n.Statement, binder: Binder) -> PlanNode:
    assert statement.target is not None
    node, name = statement.snapshots[0], values.text(statement.target, "a snapshot's name")
    source = binder.snapshot(node)
    spoken = {part.name for part in n.walk(node) if isinstance(part, n.Name)}
    spoken |= {part.value for part in n.walk(node) if isinstance(part, n.Literal)}
    spoken |= {value for value in binder.parameters.values() if isinstance(value, str)}
    spoken |= {name for text in spoken if isinstance(text, str) for name in matching_names(text, binder.lets)}
    seen = {key: let for key, let in binder.lets.items() if key in spoken}
    depth = 1 + max((let.depth for let in seen.values()), default=0)
    if depth > MAX_LET_DEPTH:
        raise TensorQLError(f"this builds on more than {MAX_LET_DEPTH} other names, which is the limit")
    if name in binder.store:
        binder.warnings.append(f"'{name}' now means this, not the stored snapshot of that name")
    return LogicalLet(source, name, Let(node, dict(binder.parameters), seen, depth))


@dataclass(frozen=True, eq=False)
class LogicalLet(Command):
    input: SnapshotNode
    name: str
    definition: Let

    def describe(self) -> str:
        return f"Let {self.name}"

    def run(self, session: Session) -> Answer:
        session.lets[self.name] = self.definition
        return Answer(
            "let", message=f"{self.name} names {counted(len(self.input.snapshot.catalog), 'tensor')}"
        )
