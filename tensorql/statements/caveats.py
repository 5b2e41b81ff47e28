"""What a statement's rows leave unsaid: plain values that differ, unread parts, and elements not compared."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from math import floor

from tensorql.core.answer import Answer, Gate
from tensorql.core.errors import printable, some_of
from tensorql.core.units import counted
from tensorql.expr.plain_values import ValueDifference, differences_across, differences_between, nans_in
from tensorql.planner.comparison import Comparison
from tensorql.planner.nodes import LogicalJoin, LogicalPlan, LogicalWhere, PlanNode, SnapshotNode
from tensorql.planner.strict import is_value

_VALUES_SHOWN = 3
_REASONS_SHOWN = 5


def add_caveats(answer: Answer, plan: LogicalPlan) -> None:
    rows = next((node for node in plan.root.walk() if isinstance(node, LogicalWhere)), None)
    if rows is not None and plan.verb != "list":
        differences = _value_differences(rows.input, plan.verb)
        answer.summary["values_differ"] = [difference.name for difference in differences]
        if differences:
            answer.notes.append(_of_values(differences))
            answer.warnings.append(_of_values(differences))
    if sources := list(_sources(plan.root)):
        unread = {name: reason for source in sources for name, reason in source.snapshot.unread.items()}
        answer.summary["unread"] = list(unread)
        if unread:
            answer.notes.append(f"not read: {printable(some_of(list(unread)))}")
            answer.warnings += _unread_warnings(unread)
    if answer.gate:
        gate = answer.gate
        if rows is not None and not rows.comparison.join.one_sided and plan.verb != "watch":
            gate = _with_share(gate, rows.comparison, answer)
        answer.gate = replace(gate, notes=(*gate.notes, *answer.notes))
        answer.warnings += gate.warnings
        if answer.details:
            answer.details = partial(answer.details, () if gate.passed else gate.failed_rows)
        if gate.vacuous:
            answer.warnings.append("the gate fails because nothing was compared")


def _sources(node: PlanNode) -> Iterator[SnapshotNode]:
    """The snapshots as the statement uses them, after their views and pins."""
    if isinstance(node, SnapshotNode):
        yield node
    else:
        for below in node.inputs:
            yield from _sources(below)


def _value_differences(joined: LogicalJoin, verb: str) -> list[ValueDifference]:
    join = joined.join
    if join.one_sided or verb == "watch":
        return nans_in(join.ref)
    return (
        differences_across(join.ref, joined.across)
        if joined.across
        else differences_between(join.ref, join.act)
    )


def _of_values(differences: Sequence[ValueDifference]) -> str:
    count, alone = len(differences), all(len(difference.values) == 1 for difference in differences)
    singular, plural = ("is NaN", "are NaN") if alone else ("differs", "differ")
    shown = ", ".join(map(str, differences[:_VALUES_SHOWN]))
    more = f" and {count - _VALUES_SHOWN:,} more" if count > _VALUES_SHOWN else ""
    return f"{counted(count, 'plain value')} {singular if count == 1 else plural}: {shown}{more}"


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
    """Says how much `allow`, a mask and `finite_only` left to compare, where no failed row shows it."""
    selected, numel = comparison.selected, comparison.join.catalog.numel
    is_tensor = ~is_value(comparison.join)[selected]
    compared = comparison.comparable[selected]
    if is_tensor.any() and not (is_tensor & compared).any():
        gate = replace(gate, vacuous=True)  # Equal settings must not stand in for the tensors.
    total = float(numel[selected].sum(dtype=float))
    percent = answer.summary["compared_pct"] = 100 * gate.n_seen / total if total else 0.0
    if gate.vacuous or gate.n_seen >= total or not (gate.passed or len(comparison.rows) < len(selected)):
        return gate
    share = f"{floor(10 * percent) / 10:g}%" if percent >= 0.1 else "less than 0.1%"
    tensors = f"{int(compared.sum()):,} of {counted(len(selected), 'tensor')}"
    return replace(gate, notes=(f"compared {share} of the elements, in {tensors}",))
