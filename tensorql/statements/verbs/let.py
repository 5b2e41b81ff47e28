"""`let` gives a name to a path, a view or a statement's rows."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from tensorql.answer.answer import Answer
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.core.units import counted
from tensorql.execution.operators import Command, execute_rows
from tensorql.execution.physical import lower
from tensorql.execution.session import Session
from tensorql.language import ast, values
from tensorql.planner.binder import MAX_LET_DEPTH, Binder, Definitions, Let
from tensorql.planner.footprint import held_memory
from tensorql.planner.nodes import LogicalPlan, LogicalProject, PlanNode, SnapshotNode
from tensorql.planner.results import NamedResult
from tensorql.planner.rules import optimize
from tensorql.planner.series import matching_names
from tensorql.statements.dispatch import bind_rows
from tensorql.statements.shared.standalone import Scope
from tensorql.statements.verbs.subquery import LogicalResult, check_nested, verb_of


def bind(statement: ast.Statement, binder: Binder) -> PlanNode:
    assert statement.target is not None
    name = values.text(statement.target, "a snapshot's name")
    if name in binder.store:
        binder.warnings.append(f"'{name}' now means this, not the stored snapshot of that name")
    definitions = Scope.of(statement, binder).definitions(statement.span.text) if statement.span else None
    if isinstance(statement.source, ast.Statement):
        return _bind_result(name, statement.source, binder, definitions)
    node = statement.snapshots[0]
    source = binder.snapshot(node)
    spoken = {part.name for part in ast.walk(node) if isinstance(part, ast.Name)}
    spoken |= {part.value for part in ast.walk(node) if isinstance(part, ast.Literal)}
    spoken |= {value for value in binder.parameters.values() if isinstance(value, str)}
    spoken |= {name for text in spoken if isinstance(text, str) for name in matching_names(text, binder.lets)}
    seen = {key: let for key, let in binder.lets.items() if key in spoken}
    let = Let(node, dict(binder.parameters), seen, _depth(seen.values()), definitions=definitions)
    return LogicalLet(source, name, let)


def _bind_result(
    name: str, statement: ast.Statement, binder: Binder, definitions: Definitions | None
) -> PlanNode:
    check_nested(statement)
    root = bind_rows(statement, replace(binder, may_be_gated=True))
    used = [node.result for node in root.walk() if isinstance(node, LogicalResult)]
    depth = _depth(let for let in binder.lets.values() if let.result in used)
    let = Let(statement, {}, {}, depth, definitions=definitions)
    return LogicalLetResult(name, LogicalPlan(statement.verb, "", root), let)


def _depth(built_on: Iterable[Let]) -> int:
    depth = 1 + max((let.depth for let in built_on), default=0)
    if depth > MAX_LET_DEPTH:
        raise TensorQLError(f"this builds on more than {MAX_LET_DEPTH} other names, which is the limit")
    return depth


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


@dataclass(frozen=True, eq=False)
class LogicalLetResult(Command):
    name: str
    plan: LogicalPlan
    definition: Let

    def describe(self) -> str:
        return f"Let {self.name}"

    def optimized(self, session: Session) -> LogicalPlan:
        """It gathers all of a plain pass, since any of that may be asked for later."""
        return optimize([self.plan], session.settings | {"eager_metrics": True})[0]

    def run(self, session: Session) -> Answer:
        plan = self.optimized(session)
        scanner = session.scanner()
        answer, relation = execute_rows(lower(plan, scanner), scanner)
        assert isinstance(plan.root, LogicalProject) and relation.unprojected is not None
        kept = replace(answer, table={}, summary=replace(answer.summary), details=None)
        result = NamedResult(
            verb_of(plan.root, plan.verb), plan.root, relation.unprojected, kept, held_memory(plan)
        )
        session.lets[self.name] = replace(self.definition, result=result)
        answer.statement = "let"
        answer.figures = ()
        answer.types = relation.types()
        answer.summary.bytes_read = scanner.bytes_read + (answer.summary.bytes_read or 0)
        if answer.gate is None:
            answer.message = f"{self.name} names {counted(answer.n_rows, 'row')}"
        return answer
