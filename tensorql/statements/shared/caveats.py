"""Add what a statement's rows leave unsaid: plain values that differ, unread parts, elements not compared."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import floor

from tensorql.answer.answer import Answer, Gate
from tensorql.core.errors import printable, some_of
from tensorql.core.units import counted
from tensorql.planner.comparison import Comparison
from tensorql.planner.nodes import LogicalPlan, LogicalWhere, PlanNode, SnapshotNode
from tensorql.planner.value_rows import is_added
from tensorql.statements.shared.value_notes import add_accepting_clause, add_value_notes

_REASONS_SHOWN = 5


def add_caveats(answer: Answer, plan: LogicalPlan) -> None:
    rows = next((node for node in plan.root.walk() if isinstance(node, LogicalWhere)), None)
    unseen: list[str] = []
    if rows is not None and plan.verb != "list":
        unseen += add_value_notes(answer, rows.input.beside, rows.input.judged)
    if sources := list(_sources(plan.root)):
        unread = {name: reason for source in sources for name, reason in source.snapshot.unread.items()}
        answer.summary.unread = list(unread)
        if unread:
            answer.notes.append(f"not read: {printable(some_of(list(unread)))}")
            unseen += _unread_warnings(unread)
    answer.warnings += unseen
    if rows is not None:
        add_accepting_clause(answer, rows.input.beside, rows.input.judged)
    if answer.gate:
        gate = answer.gate
        if rows is not None and not rows.comparison.join.one_sided and plan.verb != "watch":
            gate = _with_share(gate, rows.comparison, answer)
        answer.warnings += gate.warnings
        answer.gate = replace(gate, notes=(*gate.notes, *answer.notes), warnings=(*gate.warnings, *unseen))
        if answer.details:
            answer.details = partial(answer.details, () if gate.passed else gate.failed_rows)
        if gate.vacuous:
            answer.warnings.append("the gate fails because nothing was compared")


def _sources(node: PlanNode) -> Iterator[SnapshotNode]:
    """Yield the snapshots as the statement uses them, after their views and pins."""
    if isinstance(node, SnapshotNode):
        yield node
    else:
        for below in node.inputs:
            yield from _sources(below)


def _unread_warnings(unread: dict[str, str]) -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for name, reason in unread.items():
        by_reason.setdefault(reason, []).append(name)
    groups = list(by_reason.items())
    warnings = [f"not read: {some_of(names)}: {reason}" for reason, names in groups[:_REASONS_SHOWN]]
    if rest := [name for _, names in groups[_REASONS_SHOWN:] for name in names]:
        warnings.append(f"also not read: {some_of(rest)}")
    return warnings


def _with_share(gate: Gate, comparison: Comparison, answer: Answer) -> Gate:
    """Say how much `allow`, a mask and `finite_only` left to compare, where no failed row shows it."""
    selected = comparison.selected
    numel = comparison.join.catalog.numel
    is_tensor = ~is_added(comparison.join)[selected]
    compared = comparison.comparable[selected]
    if is_tensor.any() and not (is_tensor & compared).any():
        gate = replace(gate, vacuous=True)  # Equal settings must not stand in for the tensors.
    total = float(numel[selected[is_tensor | compared]].sum(dtype=float))
    percent = 100 * gate.n_seen / total if total else 0.0
    answer.summary.compared_pct = percent
    if gate.vacuous or gate.n_seen >= total or not (gate.passed or len(comparison.rows) < len(selected)):
        return gate
    share = f"{floor(10 * percent) / 10:g}%" if percent >= 0.1 else "less than 0.1%"
    tensors = f"{int(compared.sum()):,} of {counted(len(selected), 'tensor')}"
    return replace(gate, notes=(f"compared {share} of the elements, in {tensors}", *gate.notes))
