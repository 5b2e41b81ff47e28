"""A gate on a statement's rows also answers for that statement's settings, which have no rows there."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from tensorql.answer.answer import Culprit, Judgement
from tensorql.core.errors import printable
from tensorql.core.records import dataclass
from tensorql.plain.pairs import ValuePair
from tensorql.planner.judged_values import accepting_clause
from tensorql.planner.nodes import ClauseNode, LogicalGate, LogicalProject, LogicalWhere, PlanNode, RowNode
from tensorql.planner.results import LogicalFrom
from tensorql.relational.relation import Relation


@dataclass(frozen=True, eq=False)
class LogicalSettingsGate(LogicalGate):
    failing: Sequence[ValuePair]
    clause: str | None
    """`clause` is the `allow` that would accept them."""

    def apply(self, relation: Relation) -> Relation:
        judged = super().apply(relation)
        gate = judged.gate
        assert gate is not None
        failures = [Judgement(pair.label, str(pair)) for pair in self.failing]
        hint = f"to accept such settings, add to the inner statement: {self.clause}"
        notes = [printable(hint)] if self.clause else []
        failed = replace(
            gate,
            n_judged=gate.n_judged + len(failures),
            n_failed=gate.n_failed + len(failures),
            culprit=gate.culprit or Culprit(str(self.failing[0]), ""),
            judgements=lambda: [*gate.judgements(), *failures],
            limits=list,
            notes=(*gate.notes, *notes),
        )
        return replace(judged, gate=failed)


def with_settings_judged(root: LogicalProject, below: Iterable[PlanNode]) -> LogicalProject:
    """`below` are the nodes that made the rows. A `where` among them chose tensors to be judged alone."""
    nodes = list(below)
    rows = next(node for node in nodes if isinstance(node, LogicalWhere))
    chose_tensors = rows.clauses.where or any(isinstance(node, LogicalFrom) and node.where for node in nodes)
    if chose_tensors or rows.input.judged or not (failing := rows.input.beside.failing()):
        return root
    clause = accepting_clause(failing, rows.input.beside.values)
    return replace(root, input=_with_gate(root.input, failing, clause))


def _with_gate(node: RowNode, failing: Sequence[ValuePair], clause: str | None) -> RowNode:
    if isinstance(node, LogicalGate):
        return LogicalSettingsGate(node.input, node.expect, failing, clause)
    assert isinstance(node, ClauseNode)
    return replace(node, input=_with_gate(node.input, failing, clause))
