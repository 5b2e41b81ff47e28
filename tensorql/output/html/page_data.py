"""What the report's script draws of an answer: its table, its charts' points and its figures, as JSON."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import asdict
from itertools import accumulate
from typing import Any

from tensorql.answer.answer import Answer, Gate, Heatmap, Histogram, Table
from tensorql.answer.cells import column_cells, is_numeric, rounded
from tensorql.core.catalog import COORDINATES
from tensorql.core.errors import printable
from tensorql.core.labels import labelled
from tensorql.output.charts.figures_text import figure_caption, landmark, order_name
from tensorql.output.charts.svg import charts_beside_table
from tensorql.output.records import jsonable

_MOST_LIMITS = 3


def section_data(answer: Answer, figures: Sequence[Histogram | Heatmap]) -> dict[str, Any]:
    table = {} if answer.figures else _exceptions_first(answer)
    profiles = _profiles(answer)
    labels = row_labels(table, {name for profile in profiles for name in profile["names"]})
    is_located = answer.statement == "locate"
    worst = "The worst tensors that failed" if answer.gate else "The worst tensors"
    return {
        "columns": [_column(key, values) for key, values in table.items()],
        "labels": None if labels == table.get("name") else list(map(printable, labels)),
        "rowsTitle": "Where error is born" if is_located else "Rows that failed" if answer.gate else "Rows",
        "figuresTitle": None if answer.figures else worst,
        "figures": [_figure(figure) for figure in figures],
        "howToDraw": _how_to_draw(answer),
        "profiles": [profile | {"names": list(map(printable, profile["names"]))} for profile in profiles],
    }


def _exceptions_first(answer: Answer) -> Table:
    if "exception" not in answer.table or charts_beside_table(answer):  # Charts refer to rows by number.
        return answer.table
    order = sorted(range(answer.n_rows), key=lambda row: not answer.table["exception"][row])
    return {key: [values[row] for row in order] for key, values in answer.table.items()}


def row_labels(table: Table, points: Collection[str] = ()) -> list[str]:
    """What charts and figures call each row: a tensor with its coordinates, or a group's keys."""
    labels = []
    for values in zip(*table.values()):
        row = dict(zip(table, values))
        keys = accumulate((f"{key}={value}" for key, value in row.items()), "{}, {}".format)
        if isinstance(name := row.get("name"), str):
            tensor = labelled(name, {key: row[key] for key in COORDINATES if row.get(key) is not None})
            keys = accumulate([tensor, f" at index {row.get('index')}"])
        else:
            tensor = "all" if "all" in points else ""
        labels.append(next((label for label in keys if label in points), tensor))
    return labels


def _how_to_draw(answer: Answer) -> dict[str, str]:
    """The script completes a statement with the `where` of the chosen tensor."""
    if answer.statement == "locate":
        return {"advice": "Call locate with store= to keep its runs, and draw them with heatmap."}
    if answer.sides is None or not answer.sides.statement_tail:
        return {"advice": "The heatmap and hist statements draw them."}
    verb = "hist" if answer.statement in ("stats", "list", "hist") else "heatmap"
    return {"advice": "To draw one, run:", "statement": printable(f"{verb} {answer.sides.statement_tail}")}


def _profiles(answer: Answer) -> list[dict[str, Any]]:
    """One for each limit of a gate, else that of `rel_l2`."""
    gate = answer.gate
    if gate and (profiles := _gate_profiles(answer, gate)):
        return profiles
    if answer.profile is None or (answer.summary.get("order") == "name" and charts_beside_table(answer)):
        return []
    profile = answer.profile()
    data = {
        "title": f"Error in {order_name(answer)}",
        "quantity": "rel_l2",
        "names": profile.names,
        "statuses": profile.statuses,
        "values": list(map(_number, profile.rel_l2)),
    }
    verdicts = {each.name: each.failure is not None for each in gate.judgements()} if gate else {}
    if answer.statement == "locate":  # It judges a tensor once, whatever its steps.
        born = set(row_labels(answer.table))
        verdicts = {name: name in born for name in profile.names if born and name.split(" [")[0] in verdicts}
    failed = [verdicts.get(name) for name in profile.names]
    ring = landmark(answer, profile) if answer.summary.get("order") == "execution" else None
    if (exceptions := answer.summary.get("exceptions")) and exceptions[0] in profile.names:
        ring = profile.names.index(exceptions[0]), "first exception"
    if gate and ring and not failed[ring[0]]:
        ring = None
    return [data | {"failed": failed, "landmark": ring}]


def _gate_profiles(answer: Answer, gate: Gate) -> list[dict[str, Any]]:
    if not (limits := gate.limits()[:_MOST_LIMITS]):
        return []
    judgements = gate.judgements()
    names = [each.name for each in judgements]
    failed = [each.failure is not None for each in judgements]
    worst = gate.culprit.name if gate.culprit else None
    order = f", in {order_name(answer)}" if "order" in answer.summary and "count" not in answer.table else ""
    return [
        {
            "title": printable(f"{limit.quantity} against its limit{order}"),
            "quantity": printable(limit.quantity),
            "names": names,
            "statuses": limit.statuses,
            "values": list(map(_number, limit.values)),
            "limits": list(map(_number, limit.bounds)),
            "failed": failed,
            "landmark": (names.index(worst), "worst") if worst in names and limit is limits[0] else None,
        }
        for limit in limits
    ]


def _number(number: float | None) -> float | str | None:
    """With the digits that tell a cosine from 1."""
    if number is None or not math.isfinite(number):
        return number and str(number)
    return float(f"{max(min(number, 1e308), -1e308):.9g}")


def _brief(number: float) -> float | str:
    return float(rounded(min(number, 1e308))) if math.isfinite(number) else str(number)


def _column(key: str, values: list[Any]) -> dict[str, Any]:
    """A numeric column also has each row's rank, which sorts as the unrounded values do."""
    column: dict[str, Any] = {"title": printable(key), "cells": column_cells(key, values)}
    if is_numeric(values):
        sizes = [abs(value) if isinstance(value, complex) else value for value in values]
        known = sorted({size for size in sizes if size is not None and size == size})
        ranks = {size: rank for rank, size in enumerate(known)}
        column["ranks"] = [None if size is None else ranks.get(size) for size in sizes]
    return column


def _figure(figure: Histogram | Heatmap) -> dict[str, Any]:
    data = {**jsonable(asdict(figure)), "name": printable(figure.name), "caption": figure_caption(figure)}
    if isinstance(figure, Heatmap):
        data["cells"] = [[_brief(error) for error in row] for row in figure.cells]
    return data
