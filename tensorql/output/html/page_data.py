"""The report's script gets an answer's table, profiles and figures from here, as JSON."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from tensorql.answer.answer import Answer, Heatmap, Histogram, Table
from tensorql.answer.cells import column_cells, is_numeric, rounded
from tensorql.answer.chart import Chart
from tensorql.core.catalog import COORDINATES
from tensorql.core.errors import printable
from tensorql.core.labels import labelled
from tensorql.names.layers import layer_numbers
from tensorql.output.charts.figures import lay_out_figure
from tensorql.output.charts.lines import charts_beside_table, lay_out_lines
from tensorql.output.charts.marks import Dots, Drawing, Stroke
from tensorql.output.charts.profiles import RowProfile, error_profile, gate_profiles, lay_out_profile
from tensorql.output.records import jsonable

_PLACE = re.compile(rf"( \[({'|'.join(COORDINATES)})=.*\])?( at index .*)?$")


def section_data(answer: Answer, figures: Sequence[Histogram | Heatmap]) -> dict[str, Any]:
    table = {} if answer.figures else _exceptions_first(answer)
    if answer.summary.located:
        table = _cause_first(table)
    profiles = _profiles(answer)
    labels = row_labels(table, {name for profile in profiles for name in profile.names})
    rows_title = "Rows that failed" if answer.gate else "Rows"
    worst = "The worst tensors that failed" if answer.gate else "The worst tensors"
    return {
        "columns": [_column(key, values) for key, values in table.items()],
        "labels": None if labels == table.get("name") else list(map(printable, labels)),
        "rowsTitle": "Where error is born" if answer.summary.located else rows_title,
        "figuresTitle": None if answer.figures else worst,
        "figures": [_figure(figure) for figure in figures],
        "howToDraw": _how_to_draw(answer),
        "layers": _layers([*labels, *(name for profile in profiles for name in profile.names)]),
        "charts": [_chart(chart) for chart in charts_beside_table(answer)],
        "profiles": [_profile(profile) for profile in profiles],
    }


def _exceptions_first(answer: Answer) -> Table:
    if "exception" not in answer.table or charts_beside_table(answer):  # Charts refer to rows by number.
        return answer.table
    order = sorted(range(answer.n_rows), key=lambda row: not answer.table["exception"][row])
    return {key: [values[row] for row in order] for key, values in answer.table.items()}


def _cause_first(table: Table) -> Table:
    """What differs in a step's definition is its cause, though no pattern in its values may show that."""
    known = [None if cause == "unknown" else cause for cause in table["cause"]]
    causes = ["; ".join(filter(None, words)) or "unknown" for words in zip(table["change"], known)]
    rest = {key: values for key, values in table.items() if any(value is not None for value in values)}
    rest = {key: values for key, values in rest.items() if key not in ("cause", "change")}
    rest = {key: values for key, values in rest.items() if values != table["name"]}
    return {"name": table["name"], "cause": causes, **rest}


def _layers(labels: Sequence[str]) -> dict[str, int]:
    """The filter takes `layer=12` whether or not the table has that column."""
    names = list({_PLACE.sub("", label): None for label in labels})
    return {printable(name): layer for name, layer in zip(names, layer_numbers(names)) if layer is not None}


def row_labels(table: Table, points: Collection[str] = ()) -> list[str]:
    """Return what charts and figures call each row: a tensor with its coordinates, or a group's keys."""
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
    if answer.summary.located:
        return {"advice": "Call locate with store= to keep its runs, and draw them with heatmap."}
    drawing = answer.sides.drawing if answer.sides else ""
    if not drawing or not (script := answer.standalone and answer.standalone(drawing)):
        return {"advice": "The heatmap and hist statements draw them."}
    return {"advice": "To draw one, run:", "statement": "\n".join(map(printable, script.split("\n")))}


def _profiles(answer: Answer) -> list[RowProfile]:
    """Return a profile for each limit of a gate, or else that of `rel_l2`."""
    gate = answer.gate
    summary = answer.summary
    if gate and (profiles := gate_profiles(answer, gate)):
        return profiles
    if answer.profile is None or (not summary.in_execution_order and charts_beside_table(answer)):
        return []
    profile = error_profile(answer)
    failed = _failed(answer, profile.names)
    landmark = profile.landmark if summary.in_execution_order else None
    if summary.exceptions and summary.exceptions[0] in profile.names:
        landmark = profile.names.index(summary.exceptions[0]), "first exception"
    if gate and landmark and not failed[landmark[0]]:
        landmark = None
    title = f"{profile.title}, as {profile.quantity}"
    return [replace(profile, title=title, failed=failed, landmark=landmark)]


def _failed(answer: Answer, names: Sequence[str]) -> list[bool | None]:
    judgements = answer.gate.judgements() if answer.gate else []
    verdicts = {judgement.name: judgement.failure is not None for judgement in judgements}
    if answer.summary.located:  # It judges a tensor once, whatever its steps.
        born = set(row_labels(answer.table))
        verdicts = {name: name in born for name in names if born and name.split(" [")[0] in verdicts}
    return [verdicts.get(name) for name in names]


def _profile(profile: RowProfile) -> dict[str, Any]:
    return {
        "quantity": profile.quantity,
        "names": list(map(printable, profile.names)),
        "statuses": profile.statuses,
        "values": list(map(_number, profile.values)),
        "limits": profile.limits and list(map(_number, profile.limits)),
        "ofRun": profile.of_run and list(map(_number, profile.of_run)),
        "tones": profile.tones,
        "first": profile.landmark and profile.landmark[0],
        "drawing": _drawing(lay_out_profile(profile), n_ticks=3),
    }


def _chart(chart: Chart) -> dict[str, Any]:
    drawing = lay_out_lines(chart)
    drawing = replace(drawing, dots=drawing.uncrowded_dots)
    tips = {row: drawing.describe(row) for dots in drawing.dots for row in dots.rows}
    return {"drawing": _drawing(drawing, n_ticks=7), "tips": tips}


def _drawing(drawing: Drawing, n_ticks: int) -> dict[str, Any]:
    """Places keep only the digits that a screen can show."""
    cells = drawing.cells
    return {
        "title": drawing.title,
        "height": drawing.height,
        "levels": drawing.levels(7),
        "ticks": drawing.x.ticks(n_ticks),
        "strokes": [_placed(stroke) for stroke in drawing.strokes],
        "dots": [_placed(dots) | {"rows": dots.rows} for dots in drawing.dots],
        "bars": [bar.height for bar in drawing.bars],
        "cells": cells
        and {
            "top": cells.top,
            "shades": [[shade and round(shade, 3) for shade in row] for row in cells.shades],
        },
        "callout": drawing.callout,
        "legend": drawing.legend,
    }


def _placed(marks: Stroke | Dots) -> dict[str, Any]:
    return {"tone": marks.tone, "xs": np.round(marks.xs, 4).tolist(), "ys": np.round(marks.ys, 3).tolist()}


def _number(number: float | None) -> float | str | None:
    """Keep the digits that tell a cosine from 1."""
    if number is None or not math.isfinite(number):
        return number and str(number)
    return float(f"{max(min(number, 1e308), -1e308):.9g}")


def _brief(number: float) -> float | str:
    return float(rounded(min(number, 1e308))) if math.isfinite(number) else str(number)


def _column(key: str, values: list[Any]) -> dict[str, Any]:
    """A numeric column also has each row's rank, which sorts as the unrounded values do, and their values."""
    column: dict[str, Any] = {"title": printable(key), "cells": column_cells(key, values)}
    if is_numeric(values):
        sizes = [abs(value) if isinstance(value, complex) else value for value in values]
        known = sorted({size for size in sizes if size is not None and size == size})
        ranks = {size: rank for rank, size in enumerate(known)}
        column["ranks"] = [None if size is None else ranks.get(size) for size in sizes]
        column["ranked"] = list(map(_number, known))
    return column


def _figure(figure: Histogram | Heatmap) -> dict[str, Any]:
    drawing = lay_out_figure(figure)
    data: dict[str, Any] = jsonable(vars(figure))
    data |= {"name": drawing.title, "caption": drawing.caption, "drawing": _drawing(drawing, n_ticks=4)}
    if isinstance(figure, Heatmap):
        data["cells"] = [[_brief(error) for error in row] for row in figure.cells]
    return data
