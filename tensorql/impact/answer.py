"""The shares become an answer, with a row for each tensor, the largest first."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tensorql.answer.answer import Answer, Table
from tensorql.answer.chart import Chart, Line
from tensorql.answer.summary import Impact
from tensorql.capture.recorder import warn
from tensorql.core.units import counted
from tensorql.impact.budget import Choice
from tensorql.impact.choosing import is_as_predicted
from tensorql.impact.shares import Shares
from tensorql.impact.tally import Tally
from tensorql.names.layers import layer_numbers, name_patterns

_TYPES: dict[str, type] = {
    "name": str, "form": str, "storage": str, "nbytes": int, "rel_l2": float,
    "impact": float, "impact_pct": float, "impact_se": float, "layer": int, "pattern": str,
}  # fmt: skip
_JUMPS = "the output changes too abruptly on the way, as when a router flips, so the ranking is not sure"
_OFFSETS = "are large and offset each other, so the largest need not be the most harmful"
Row = dict[str, Any]


def answer_of(measured: Sequence[Shares], measure: str) -> Answer:
    rows = [
        row
        for shares in measured
        for row in _largest_first(_rows(shares, shares.tally.shares, shares.tally.total))
    ]
    return _answer(rows, measured, _summary(measured, measure))


def answer_of_choice(measured: Sequence[Shares], measure: str, choice: Choice, tally: Tally) -> Answer:
    """`tally` holds what the chosen weights were measured to do together."""
    rows = [
        row
        for number, shares in enumerate(measured)
        for row in _rows(shares, choice.costs, choice.predicted)
        if choice.forms.get(row["name"], 0) == number
    ]
    if not is_as_predicted(choice, tally):
        warn(
            f"the choice measures {tally.total:.3g}, not {choice.predicted:.3g} as predicted; give more text"
        )
    summary = replace(_summary(measured, measure), total=tally.total, total_se=_known(tally.errors[-1]))
    return _answer(
        _largest_first(rows), measured, replace(summary, predicted=choice.predicted, nbytes=choice.nbytes)
    )


def _summary(measured: Sequence[Shares], measure: str) -> Impact:
    for shares in measured:
        _warn_of(shares)
    tally = measured[0].tally
    is_one = len(measured) == 1
    return Impact(
        measure,
        total=tally.total if is_one else None,
        total_se=_known(tally.errors[-1]) if is_one else None,
        explained=tally.explained if is_one else None,
        adds_up=all(shares.tally.adds_up for shares in measured),
        batches=tally.n_batches,
        points=max(shares.most_points for shares in measured),
        totals={shares.form.label: shares.tally.total for shares in measured},
    )


def _warn_of(shares: Shares) -> None:
    form = shares.form
    tally = shares.tally
    if not tally.adds_up:
        sums = f"{tally.explained:.3g} and not to {tally.total:.3g}"
        worst = max(form.weights, key=lambda name: form.weights[name].rel_l2)
        largest = f"'{worst}' has the largest error, of rel_l2 {form.weights[worst].rel_l2:.2g}"
        warn(
            f"the shares of {form.label} add up to {sums} at {shares.most_points} points; {_JUMPS}; {largest}"
        )
    elif tally.offset_each_other:
        warn(f"the shares of {form.label} {_OFFSETS}")
    if form.unscaled:
        tensors = counted(len(form.unscaled), "tensor")
        warn(
            f"{form.label} rescales the channels of {tensors} to no effect, which is left out of their shares"
        )


def _rows(shares: Shares, impacts: Mapping[str, float], total: float) -> list[Row]:
    form = shares.form
    errors = dict(zip(shares.tally.names, shares.tally.errors.tolist()))
    rows: list[Row] = [{"name": name, "form": form.label} for name in form.missing]
    for name, weight in form.weights.items():
        impact = impacts.get(name, 0.0)
        row = {
            "name": name,
            "form": form.label,
            "storage": weight.storage,
            "nbytes": weight.nbytes,
            "rel_l2": weight.rel_l2,
        }
        shares_of = {"impact": impact, "impact_pct": 100 * impact / abs(total) if total else 0.0}
        rows.append(row | shares_of | {"impact_se": _known(errors.get(name, 0.0))})
    return rows


def _largest_first(rows: Iterable[Row]) -> list[Row]:
    """A tensor that the form lacks comes first, so that it is seen."""
    return sorted(rows, key=lambda row: -row.get("impact", math.inf))


def _known(value: float) -> float | None:
    return None if math.isnan(value) else float(value)


def _answer(rows: Sequence[Row], measured: Sequence[Shares], summary: Impact) -> Answer:
    types = {column: kind for column, kind in _TYPES.items() if column != "form" or len(measured) > 1}
    table: Table = {column: [row.get(column) for row in rows] for column in types}
    table |= {"layer": layer_numbers(table["name"]), "pattern": name_patterns(table["name"])}
    answer = Answer("impact", table, text="impact", types=types)
    answer.summary.impact = summary
    answer.charts = partial(_charts, table)
    return answer


def _charts(table: Table) -> list[Chart]:
    """Draw the shares along the layers, with a line for each pattern of names. The costliest come first."""
    has_each_form = len(set(table["name"])) < len(table["name"])
    members: dict[str, list[int]] = {}
    for row, (layer, impact) in enumerate(zip(table["layer"], table["impact"])):
        if layer is not None and impact:
            form = f" in {table['form'][row]}" if has_each_form else ""
            members.setdefault(table["pattern"][row] + form, []).append(row)
    lines = []
    for label, rows in members.items():
        rows.sort(key=table["layer"].__getitem__)
        layers, shares = ([table[key][row] for row in rows] for key in ("layer", "impact_pct"))
        lines.append(Line(label, layers, shares, rows))
    return [Chart("layer", "impact_pct", lines, left_out="of the tensors in layers")] if lines else []
