"""For `plot`, and for the charts of any result, choose which columns make the axes and which the lines."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tensorql.aggregations.registry import DIFF_METRICS
from tensorql.aggregations.results import is_broken
from tensorql.answer.answer import Answer
from tensorql.answer.cells import cell
from tensorql.answer.chart import MOST_NAMED_LINES, Chart, Line
from tensorql.core.dtypes import Array
from tensorql.core.units import counted
from tensorql.expr.catalog_columns import CATALOG_COLUMNS
from tensorql.expr.headings import heading_of
from tensorql.expr.vector import KNOWN, NULL_VALUE, UNKNOWN, Vector
from tensorql.language import ast
from tensorql.planner.nodes import LogicalFilter, LogicalGroup, LogicalPlan, LogicalProject, LogicalSort
from tensorql.planner.results import LogicalFrom
from tensorql.relational.columns import TableColumns, split_side
from tensorql.relational.relation import Relation

MOST_CHARTS = 4
_IDENTIFIERS = ("name", "run", "step", "rank", "graph", "index", "layer", "pattern")
_ALONG_X = ("step", "index", "layer")
_BY_DEFAULT = (("rel_l2",), ("std", "mean"), ("residual",), ("abs_err",), ("value",), ("nbytes",))


def add_charts(answer: Answer, plan: LogicalPlan, relation: Relation) -> None:
    """A gate shows only its failures, so unless `plot` asks, it gets no chart of them."""
    root = plan.root
    columns = relation.columns
    if answer.figures or (answer.gate and not plan.plot) or not isinstance(root, LogicalProject):
        return
    assert isinstance(columns, TableColumns)
    keys = _keys(root)
    metrics = _metrics(root, columns.vectors, keys)
    answer.charts = partial(_charts, columns, keys, metrics)
    answer.plotted = plan.plot
    if plan.plot and not (metrics and answer.n_rows):
        answer.plotted = False
        answer.warnings.append(
            f"there is nothing to plot: {'no column holds numbers' if answer.n_rows else 'no rows'}"
        )


def _projections(root: LogicalProject) -> list[LogicalProject]:
    """Return the statement's own projection, and then those of the statements that it queries."""
    inner = next((node.inner[0] for node in root.walk() if isinstance(node, LogicalFrom)), None)
    return [root, *(_projections(inner) if inner else [])]


def _keys(root: LogicalProject) -> dict[str, str]:
    """Return the headings that tell rows apart, each with the text of its expression."""
    texts = {heading: heading_of(node) for heading, node in root.columns.items()}
    groups = [node for part in _projections(root) for node in part.walk() if isinstance(node, LogicalGroup)]
    grouped = {heading_of(key) for group in groups[:1] for key in group.keys}
    if not groups:
        grouped = set(_IDENTIFIERS)
        if "name" in texts.values():
            grouped -= {"layer", "pattern"}  # They say nothing that the name does not.
    for inner in _projections(root)[1:]:
        grouped |= {alias.lower() for alias, node in inner.columns.items() if heading_of(node) in grouped}
    return {heading: text for heading, text in texts.items() if text in grouped}


def _metrics(root: LogicalProject, vectors: Mapping[str, Vector], keys: Mapping[str, str]) -> list[str]:
    """Return the metrics that `select` chose, else those that `order by` or `having` name, else the main
    ones.
    """
    numbers = [
        heading for heading, column in vectors.items() if column.kind == "number" and heading not in keys
    ]
    measured = [heading for heading in numbers if split_side(heading)[1] not in (*CATALOG_COLUMNS, "count")]
    if not any(part.selected for part in _projections(root)):
        clauses = (node for node in root.walk() if isinstance(node, LogicalSort | LogicalFilter))
        named = [
            heading_of(part) for node in clauses for item in node.expressions() for part in ast.walk(item)
        ]
        for wanted in ([heading for heading in named if heading in measured], *_BY_DEFAULT):
            if found := [heading for heading in dict.fromkeys(wanted) if heading in numbers]:
                return found[:MOST_CHARTS]
    return (measured or numbers)[:MOST_CHARTS]


def _charts(columns: TableColumns, keys: Mapping[str, str], metrics: Sequence[str]) -> list[Chart]:
    cells = {heading: columns.vectors[heading].to_list() for heading in keys}
    varying = [heading for heading, items in cells.items() if any(item != items[0] for item in items)]
    if not columns.n_rows:
        return []
    x_name, is_number = _along_x(varying or list(keys)[:1], keys, columns.vectors)
    places: list[Any] = ["all"] if columns.n_rows == 1 else list(range(columns.n_rows))
    if x_name:
        places = cells[x_name]
    categories = None if is_number else list(dict.fromkeys(map(cell, places)))
    if categories:
        position = {category: at for at, category in enumerate(categories)}
        places = [position[cell(place)] for place in places]
    # Across steps, `ref_step` follows from `step`.
    line_keys = [key for key in varying if key != x_name and keys[key] != f"ref_{keys.get(x_name or '')}"]
    rows_of_line: dict[str, list[int]] = {}
    placed = (row for row, place in enumerate(places) if place is not None)
    for row in sorted(placed, key=places.__getitem__):
        parts = [("" if key == "name" else f"{key}=") + cell(cells[key][row]) for key in line_keys]
        rows_of_line.setdefault(", ".join(parts), []).append(row)
    broken = is_broken(columns.statuses())
    charts = []
    unplaced = [row for row, place in enumerate(places) if place is None]
    left_out = ""
    if unplaced:
        n_broken = int(broken[unplaced].sum())
        left_out = f"leaving out {counted(len(unplaced), 'row')} with no {x_name} ({n_broken:,} broken)"
    for metric in metrics:
        column = columns.vectors[metric]
        lines = [_line(label, np.array(rows), places, column, broken) for label, rows in rows_of_line.items()]
        if lines := [line for line in lines if line.xs]:
            chart = Chart(x_name or "row", metric, lines, categories, left_out, _gap_name(column, broken))
            charts.append(_worst_first(chart))
    return charts


def _along_x(
    varying: Sequence[str], keys: Mapping[str, str], vectors: Mapping[str, Vector]
) -> tuple[str | None, bool]:
    """Return the heading of what stands along x, and whether it is a number."""
    numbers = [key for key in varying if vectors[key].kind == "number" and not vectors[key].blank.all()]
    if preferred := [key for wanted in _ALONG_X for key in numbers if keys[key] == wanted]:
        return preferred[0], True
    if "name" in varying:
        return "name", False
    if not numbers:
        return next(iter(varying), None), False
    return numbers[0], True


def _gap_name(column: Vector, broken: Array) -> str:
    """A statistic of a tensor with a NaN is shown but unknown, and counts as broken."""
    is_lacking = (column.state == UNKNOWN) & column.blank & ~broken
    is_spoiled = broken | ((column.state == UNKNOWN) & ~column.blank)
    kinds = {"broken": is_spoiled.any(), "no value": is_lacking.any()}
    return " or ".join(kind for kind, occurs in kinds.items() if occurs) or "infinite"


def _line(label: str, rows: Array, places: Sequence[float], column: Vector, broken: Array) -> Line:
    rows = rows[(column.state[rows] != NULL_VALUE) | broken[rows]]
    is_known = (column.state[rows] == KNOWN) & ~column.blank[rows]
    sound = is_known & ~broken[rows] & np.isfinite(column.values[rows])
    ys = [float(y) if good else None for y, good in zip(column.values[rows].tolist(), sound.tolist())]
    return Line(label, [places[row] for row in rows.tolist()], ys, rows.tolist())


def _worst_first(chart: Chart) -> Chart:
    if len(chart.lines) <= MOST_NAMED_LINES:
        return chart
    less_is_worse = chart.y_name in DIFF_METRICS and DIFF_METRICS[chart.y_name].worst == -np.inf

    def badness(line: Line) -> float:
        ys = [y for y in line.ys if y is not None]
        if len(ys) < len(line.ys):
            return np.inf
        return -min(ys) if less_is_worse else max(map(abs, ys))

    return replace(chart, lines=sorted(chart.lines, key=badness, reverse=True))
