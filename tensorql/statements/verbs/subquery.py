"""`from` puts further clauses over the rows of a statement, or of a result that `let` named."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tensorql.aggregations.registry import STATS_METRICS
from tensorql.answer.answer import Answer
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.core.units import counted
from tensorql.execution.operators import Operator, Runtime
from tensorql.expr.headings import heading_of, named_columns
from tensorql.expr.vector import Kind, Vector
from tensorql.language import ast
from tensorql.language.unparse import unparse, unparse_source
from tensorql.planner.binder import Binder
from tensorql.planner.clauses import TABLE_CLAUSES, accept_only, add_clauses
from tensorql.planner.needs import column_needs, used_aggregations
from tensorql.planner.nodes import (
    ClauseNode,
    LogicalAggregate,
    LogicalGate,
    LogicalMetrics,
    LogicalProject,
    LogicalSource,
    PlanNode,
)
from tensorql.planner.results import LogicalFrom, NamedResult
from tensorql.planner.rules import replace_aggregate
from tensorql.relational.columns import AGGREGATES, TableColumns
from tensorql.relational.relation import Relation
from tensorql.statements.dispatch import bind_rows
from tensorql.statements.result_gate import with_settings_judged

_CLAUSES = ("where", "group by", "expect", *TABLE_CLAUSES)
_KINDS: dict[type | None, Kind] = {int: "number", float: "number", str: "text", bool: "truth"}
_GATE_VERBS = ("list", "stats", "diff", "why", "watch")


def bind(statement: ast.Statement, binder: Binder) -> PlanNode:
    source = statement.source
    clauses = statement.clauses
    assert source is not None
    named = binder.result(source) or _given_result(source, binder)
    if named is None and not isinstance(source, ast.Statement):
        return bind_rows(_of_snapshot(source, statement), binder)
    accept_only(statement, _CLAUSES)
    if named:
        inner = named.root
        verb = named.verb
        rows = LogicalFrom(LogicalResult(unparse_source(source), named), (inner,), clauses.where, verb)
    else:
        assert isinstance(source, ast.Statement)
        check_nested(source)
        outside = tuple(part for part in ast.walk(clauses) if isinstance(part, ast.Name))
        if not source.clauses.select:
            source = replace(source, clauses=replace(source.clauses, named_outside=outside))
        inner = bind_rows(source, binder)
        rows = LogicalFrom(inner.input, (inner,), clauses.where, verb_of(inner, source.verb))
    if clauses.expect:
        _check_can_be_a_gate(rows, clauses)
    root = _with_own_headings(add_clauses(rows, clauses), inner)
    if clauses.expect:
        root = with_settings_judged(root, _chain(rows))
    _check_was_gathered(root)
    return _gathering_for(root)


def _given_result(source: ast.Node, binder: Binder) -> NamedResult | None:
    """A parameter may be a result from Python. Only the columns that it shows can be used again."""
    given: Any = binder.parameters.get(source.name) if isinstance(source, ast.Parameter) else None
    answer = given._as_rows() if hasattr(type(given), "_as_rows") else given
    if not isinstance(answer, Answer):
        return None
    if not answer.table:
        raise TensorQLError(f"the result of '{answer.statement}' has no rows", source.span)
    kinds = {heading.lower(): _KINDS.get(answer.types.get(heading)) for heading in answer.table}
    vectors = {
        key: Vector.of_list(list(values), kinds[key]) for key, values in zip(kinds, answer.table.values())
    }
    rows = LogicalGivenRows(Relation.of(TableColumns(vectors)))
    root = LogicalProject(rows, {heading: ast.Name(heading) for heading in answer.table}, selected=True)
    # Its verdict was given when it was made, and its rows are no longer tensors that a gate could judge.
    return NamedResult("result", root, rows.relation, Answer(answer.statement), 0)


@dataclass(frozen=True, eq=False)
class LogicalGivenRows(LogicalSource):
    relation: Relation

    def describe(self) -> str:
        return "Rows"

    def empty(self) -> Relation:
        return replace(self.relation, rows=self.relation.rows[:0])


def check_nested(statement: ast.Statement) -> None:
    if span := statement.clauses.written.get("into"):
        hint = "put it on the outer statement, or name the result and write: from NAME into 'PATH'"
        raise TensorQLError("a statement inside another cannot take 'into'", span, [hint])


def verb_of(root: PlanNode, verb: str) -> str:
    """Return the verb of the statement that first made the rows."""
    found = next((node.verb for node in root.walk() if isinstance(node, LogicalFrom)), None)
    if found or verb != "from":
        return found or verb
    return "stats" if any(isinstance(node, LogicalMetrics) for node in root.walk()) else "list"


@dataclass(frozen=True, eq=False)
class LogicalResult(Operator):
    name: str
    result: NamedResult

    def describe(self) -> str:
        return f"Result {self.name}"

    def note(self) -> str:
        return counted(len(self.result.relation.rows), "row")

    def empty(self) -> Relation:
        return replace(self.result.root.input.empty(), gate=None)

    def most_rows(self) -> int:
        return len(self.result.relation.rows)

    def produce(self, runtime: Runtime) -> Relation:
        first = self.result.answer
        runtime.answer.summary = replace(first.summary, bytes_read=0)
        runtime.answer.warnings += first.warnings
        runtime.answer.profile = first.profile
        return replace(self.result.relation, gate=None)  # Its verdict was given when it was named.


def _of_snapshot(snapshot: ast.Node, statement: ast.Statement) -> ast.Statement:
    """`from SNAP` is `list SNAP`, or `stats SNAP` if it names a statistic."""
    named = {part.name.lower() for part in ast.walk(statement.clauses) if isinstance(part, ast.Name)}
    named |= {part.function for part in ast.walk(statement.clauses) if isinstance(part, ast.Call)} - {
        *AGGREGATES
    }
    verb = "stats" if named & STATS_METRICS.keys() else "list"
    return ast.Statement(verb, (snapshot,), clauses=statement.clauses, span=statement.span)


def _check_can_be_a_gate(rows: LogicalFrom, clauses: ast.Clauses) -> None:
    span = clauses.written["expect"]
    if rows.verb not in _GATE_VERBS:
        message = f"the rows of '{rows.verb}' cannot be a gate, since a broken tensor may have none"
        raise TensorQLError(message, span, ["put 'expect' on a diff or on stats"])
    if any(isinstance(node, LogicalGate) for node in rows.walk()):
        raise TensorQLError("a statement takes 'expect' only once", span, ["join the two with 'and'"])


def _chain(root: PlanNode) -> Iterator[PlanNode]:
    """Yield every node down to the snapshots, through the results that `let` named."""
    for node in root.walk():
        yield node
        if isinstance(node, LogicalResult):
            yield from _chain(node.result.root)


def _with_own_headings(root: LogicalProject, inner: LogicalProject) -> LogicalProject:
    """Columns are named in any case, yet an alias keeps its capitals."""
    spelled = {heading.lower(): heading for heading in inner.columns}
    columns = {
        spelled.get(heading, heading) if heading == heading_of(node) else heading: node
        for heading, node in root.columns.items()
    }
    return replace(root, columns=columns)


def _source_below(root: PlanNode) -> PlanNode:
    while isinstance(root, ClauseNode):
        root = root.input
    return root


def _gathering_for(root: LogicalProject) -> PlanNode:
    """The inner scan also gathers what the outer clauses name."""
    source = _source_below(root)
    if not isinstance(source, LogicalMetrics):
        return root
    used = used_aggregations(root, source.input.comparison)
    source.input.comparison.request(used)  # Refuses a metric that cannot be taken per axis.
    return replace_aggregate(root, aggregations=tuple(dict.fromkeys([*source.input.aggregations, *used])))


def _check_was_gathered(root: LogicalProject) -> None:
    """A named result is never read again, so it has no metric that would need another pass."""
    first = _source_below(root)
    source = first
    while isinstance(source, LogicalResult):
        source = _source_below(source.result.root)
    if not isinstance(first, LogicalResult) or not isinstance(source, LogicalMetrics):
        return
    scan: LogicalAggregate = source.input
    for column in _columns_used(root):
        if not set(column_needs(column, scan.comparison)) <= set(scan.aggregations):
            hint = f"name it in the statement after 'let', as in: select *, {unparse(column)}"
            message = f"the result {first.name} was made without '{unparse(column)}', and is not read again"
            raise TensorQLError(message, column.span, [hint])


def _columns_used(root: PlanNode) -> list[ast.Name | ast.Call]:
    """Return the columns that the clauses above the first `select` name."""
    used: list[ast.Name | ast.Call] = []
    for node in root.walk():
        if isinstance(node, LogicalFrom) and node.inner[0].selected:
            used = []  # All that came before were its aliases.
            if isinstance(node.input, LogicalResult):
                break
            expressions = list(node.shown.values())
        else:
            expressions = list(node.expressions()) if isinstance(node, ClauseNode) else []
        parts = (part for item in expressions for column in named_columns(item) for part in ast.walk(column))
        used += [part for part in parts if isinstance(part, ast.Name | ast.Call)]
    return used
