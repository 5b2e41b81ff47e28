"""`expect`: judges every row, whatever `having` and `limit` go on to show."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from tensorql.aggregations.registry import DIFF_METRICS
from tensorql.aggregations.results import EQUAL, NONFINITE, is_broken
from tensorql.aggregations.stats_metrics import n_seen
from tensorql.core.answer import STATUSES, Answer, Culprit, Gate, Judgement
from tensorql.core.cells import column_cells
from tensorql.core.dtypes import Array
from tensorql.expr.columns import CatalogColumns, TableColumns, TensorColumns
from tensorql.expr.evaluate import Columns, condition, evaluate
from tensorql.expr.group import GroupColumns
from tensorql.language import ast as n
from tensorql.language.unparse import unparse
from tensorql.planner.clauses import Presentation, heading_of, named_columns


def presented(verb: str, presentation: Presentation, members: Columns) -> Answer:
    """`members` grouped, judged, and cut down to the rows and columns to show."""
    frame, expect = presentation.grouped(members), presentation.clauses.expect
    gate, failed = judge(expect, frame) if expect else (None, None)
    return Answer(verb, presentation.table(frame, presentation.shown_rows(frame, failed)), gate=gate)


def judge(expect: n.Node, frame: Columns) -> tuple[Gate, Array]:
    """The gate, and which rows of `frame` failed it."""
    members = frame.members if isinstance(frame, GroupColumns) else frame
    group_of_row = frame.group_of_row if isinstance(frame, GroupColumns) else np.arange(frame.n_rows)
    status, n_seen_elements = _statuses(members)
    worst_status = np.full(frame.n_rows, EQUAL)
    np.minimum.at(worst_status, group_of_row, status)
    failed = ~condition(expect, frame).holds | is_broken(worst_status)
    keys = frame.key_nodes if isinstance(frame, GroupColumns) else ()
    shown = {heading_of(node): evaluate(node, frame) for node in named_columns(expect, keys)}
    shown = {
        heading: column for heading, column in shown.items() if heading not in ("prefix", "name", "status")
    }
    is_diff = isinstance(members, TensorColumns) and not members.metrics.one_sided

    def reasons(rows: Array) -> list[str]:
        cells = {heading: _cells(heading, column.take(rows).to_list()) for heading, column in shown.items()}
        found = []
        for at, code in enumerate(worst_status[rows].tolist()):
            parts = [STATUSES[code]] if is_diff or code != EQUAL else []
            if code > NONFINITE:
                parts += [f"{heading} = {items[at]}" for heading, items in cells.items()]
            found.append(", ".join(parts) or "the condition is false")
        return found

    def judgements() -> list[Judgement]:
        why = dict(zip(np.flatnonzero(failed).tolist(), reasons(np.flatnonzero(failed))))
        return [
            Judgement(label, why.get(row))
            for row, label in enumerate(row_labels(frame, np.arange(frame.n_rows)))
        ]

    culprit = None
    if failed.any():
        worst = _worst(expect, members, np.flatnonzero(failed[group_of_row]), status)
        culprit = Culprit(row_labels(members, worst)[0], reasons(group_of_row[worst])[0])
        if is_diff:
            index, ref, act = (
                _value(members, name, worst) for name in ("worst_index", "ref_value", "act_value")
            )
            culprit = replace(culprit, index=index, ref_value=ref, act_value=act)
    return Gate(
        unparse(expect), frame.n_rows, int(failed.sum()), not n_seen_elements, culprit, judgements
    ), failed


def _statuses(frame: Columns) -> tuple[Array, float]:
    """Each row's status, and how much there was to judge in all."""
    if isinstance(frame, TableColumns) and frame.statuses is not None:
        return frame.statuses, frame.n_seen
    if not isinstance(frame, TensorColumns):
        return np.full(frame.n_rows, EQUAL), frame.n_rows
    if frame.metrics.one_sided:
        return frame.measured.facts.status, n_seen(frame.measured, "ref").sum()
    return frame.measured.status, frame.measured["n_compared"].sum()


def _worst(expect: n.Node, frame: Columns, rows: Array, status: Array) -> Array:
    """The most broken of `rows`, else the one furthest off in the gate's first metric."""
    if not isinstance(frame, TensorColumns) or frame.metrics.one_sided:
        return rows[:1]
    tested = (
        node for node in n.walk(expect) if isinstance(node, n.Name) and node.name.lower() in DIFF_METRICS
    )
    name = next((t.name.lower() for t in tested if DIFF_METRICS[t.name.lower()].kind == "value"), "max_abs")
    error = evaluate(n.Name(name), frame).values[rows]
    error = -error if DIFF_METRICS[name].worst == -np.inf else np.abs(error)
    severity = status[rows].clip(max=NONFINITE + 1 + (name == "max_abs"))
    return rows[np.lexsort([-np.nan_to_num(error, nan=np.inf), severity])[:1]]


def _value(frame: Columns, column: str, row: Array) -> Any:
    return evaluate(n.Name(column), frame).take(row).to_list()[0]


def row_labels(frame: Columns, rows: Array) -> list[str]:
    if isinstance(frame, GroupColumns):
        keys = [
            [f"{text}={item}" for item in column.take(rows).to_list()] for text, column in frame.keys.items()
        ]
        return [", ".join(parts) for parts in zip(*keys)] if keys else ["all"] * len(rows)
    if isinstance(frame, TableColumns):
        return [frame.table["name"][row] for row in rows.tolist()]
    catalog = frame.catalog if isinstance(frame, TensorColumns) else frame
    assert isinstance(catalog, CatalogColumns)
    labels = [catalog.join.catalog.label(row) for row in catalog.rows[rows].tolist()]
    indices = (
        frame.index.take(rows).to_list()
        if isinstance(frame, TensorColumns) and frame.index
        else [None] * len(rows)
    )
    return [label if index is None else f"{label} at index {index}" for label, index in zip(labels, indices)]


def _cells(heading: str, items: list[Any]) -> list[str]:
    return ["no value" if item is None else cell for item, cell in zip(items, column_cells(heading, items))]
