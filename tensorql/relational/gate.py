"""`expect` judges every row, whatever `having` and `limit` go on to show."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tensorql.aggregations.registry import DIFF_METRICS
from tensorql.aggregations.results import is_broken
from tensorql.aggregations.summary import Summary
from tensorql.answer.answer import Culprit, Gate, Judgement
from tensorql.answer.cells import column_cells
from tensorql.core.dtypes import Array
from tensorql.core.statuses import CLOSE, DIFFERS, EQUAL, NONFINITE, STATUSES, UNCHECKED
from tensorql.expr.evaluate import Columns, condition, evaluate
from tensorql.expr.headings import heading_of, named_columns
from tensorql.language import ast
from tensorql.language.unparse import unparse
from tensorql.plain.pairs import UNREAD_KIND
from tensorql.relational.columns import CatalogColumns, TableColumns, TensorColumns
from tensorql.relational.group import GroupColumns
from tensorql.relational.limits import limits_of
from tensorql.relational.result_columns import ResultColumns, tensor_rows
from tensorql.relational.unseen import ignored_warnings, names_in, unseen_by


def judge(expect: ast.Node, columns: Columns) -> tuple[Gate, Array]:
    """Return the gate, and which rows of `columns` failed it."""
    members = columns.members if isinstance(columns, GroupColumns) else columns
    group_of_row = columns.group_of_row if isinstance(columns, GroupColumns) else np.arange(columns.n_rows)
    tested = names_in(expect)
    statuses = _statuses(members, tested)
    worst_status = np.full(columns.n_rows, EQUAL)
    value_differs = np.zeros(columns.n_rows, bool)
    np.minimum.at(worst_status, group_of_row, statuses)
    value_differs[group_of_row[_is_value(members) & (statuses == DIFFERS)]] = True
    judged = columns.as_judged()
    holds = condition(expect, judged).holds
    failed = ~holds | is_broken(worst_status) | value_differs
    keys = columns.key_nodes if isinstance(columns, GroupColumns) else ()
    shown = {heading_of(node): evaluate(node, judged) for node in named_columns(expect, keys)}
    shown = {
        heading: column for heading, column in shown.items() if heading not in ("prefix", "name", "status")
    }
    is_diff = _is_diff(members)
    unseen = list(unseen_by(tested, columns))

    def reasons(rows: Array) -> list[str]:
        cells = {heading: _cells(heading, column.take(rows).to_list()) for heading, column in shown.items()}
        found = []
        for at, code in enumerate(worst_status[rows].tolist()):
            parts = [STATUSES[code]] if is_diff or code != EQUAL else []
            if code > NONFINITE and value_differs[rows[at]]:
                parts.append("and a setting must be equal")
            elif code > NONFINITE:
                parts += [f"{heading} = {items[at]}" for heading, items in cells.items()]
                parts += dict.fromkeys(f"as {text}" for text, flags in unseen if flags[rows[at]])
            found.append(", ".join(parts) or "the condition is false")
        return found

    def judgements() -> list[Judgement]:
        why = dict(zip(np.flatnonzero(failed).tolist(), reasons(np.flatnonzero(failed))))
        return [
            Judgement(label, why.get(row))
            for row, label in enumerate(columns.labels(np.arange(columns.n_rows)))
        ]

    culprit = None
    if failed.any():
        worst = _worst(expect, members, np.flatnonzero(failed[group_of_row]), statuses)
        culprit = Culprit(members.labels(worst)[0], reasons(group_of_row[worst])[0])
        if is_diff:
            culprit = replace(
                culprit,
                index=_value(members, "worst_index", worst),
                ref_value=_value(members, "ref_value", worst),
                act_value=_value(members, "act_value", worst),
            )
    n_seen = columns.n_seen()
    warnings = ignored_warnings(members, tested, ~failed[group_of_row])
    found = tensor_rows(members)
    gate = Gate(unparse(expect), columns.n_rows, int(failed.sum()), not n_seen, culprit, judgements, n_seen)
    failed_rows = found[1][failed[group_of_row]].tolist() if found else None
    limits = partial(limits_of, expect, columns, worst_status)
    return replace(gate, warnings=tuple(warnings), limits=limits, failed_rows=failed_rows), failed


def _statuses(members: Columns, tested: set[str]) -> Array:
    """A gate on one snapshot also takes NaN and +inf for broken, unless it counts them or leaves them out."""
    if isinstance(members, ResultColumns):
        return _statuses(members.source, tested)[members.rows]
    statuses = members.statuses()
    if isinstance(members, GroupColumns):
        np.minimum.at(statuses, members.group_of_row, _statuses(members.members, tested))
    if isinstance(members, CatalogColumns):
        return np.where(members.join.catalog.column("kind")[members.rows] == UNREAD_KIND, UNCHECKED, statuses)
    if not isinstance(members, TensorColumns) or not members.metrics.one_sided:
        return statuses
    if members.metrics.finite_only:
        return statuses
    counts = members.measured.fields(Summary("ref"))
    unasked_nan = (counts["n_nan"] > 0) & ("n_nan" not in tested)
    # A setting such as a limit or the best loss so far is infinite on purpose.
    overflowed = (counts["n_posinf"] > 0) & ~_is_value(members)
    unasked_inf = overflowed & tested.isdisjoint(("n_inf", "n_posinf"))
    return np.where(unasked_nan | unasked_inf, np.minimum(statuses, NONFINITE), statuses)


def _is_value(members: Columns) -> Array:
    if isinstance(members, ResultColumns):
        return _is_value(members.source)[members.rows]
    if isinstance(members, GroupColumns):
        differs = _is_value(members.members) & (members.members.statuses() == DIFFERS)
        return np.isin(np.arange(members.n_rows), members.group_of_row[differs])
    if isinstance(members, TensorColumns):
        return members.measured.facts.is_value
    if isinstance(members, TableColumns) and members.is_value is not None:
        return members.is_value
    return np.zeros(members.n_rows, bool)


def _is_diff(columns: Columns) -> bool:
    tensors = tensor_rows(columns)
    return tensors is not None and not tensors[0].metrics.one_sided


def _worst(expect: ast.Node, columns: Columns, rows: Array, status: Array) -> Array:
    """Return the most broken of `rows`, else the one furthest off in the gate's first metric."""
    if not _is_diff(columns):
        return rows[[np.minimum(status[rows], DIFFERS).argmin()]]
    named = (node.name.lower() for node in ast.walk(expect) if isinstance(node, ast.Name))
    metrics = (name for name in named if name in DIFF_METRICS and DIFF_METRICS[name].kind == "value")
    name = next(metrics, "max_abs")
    error = evaluate(ast.Name(name), columns).values[rows]
    error = -error if DIFF_METRICS[name].worst == -np.inf else np.abs(error)
    # A row that differs is worse than one that is close, unless the gate names a metric of its own.
    severity = status[rows].clip(max=CLOSE if name == "max_abs" else DIFFERS)
    return rows[np.lexsort([-np.nan_to_num(error, nan=np.inf), severity])[:1]]


def _value(columns: Columns, column: str, row: Array) -> Any:
    return evaluate(ast.Name(column), columns).take(row).to_list()[0]


def _cells(heading: str, items: list[Any]) -> list[str]:
    return ["no value" if item is None else cell for item, cell in zip(items, column_cells(heading, items))]
