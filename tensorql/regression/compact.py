"""A gate on two compact baselines."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tensorql.core.answer import STATUSES, Answer, Table
from tensorql.core.dtypes import narrower_float
from tensorql.core.errors import TensorQLError
from tensorql.core.snapshot import Snapshot
from tensorql.expr.columns import TableColumns
from tensorql.expr.evaluate import condition
from tensorql.expr.gate import judge
from tensorql.expr.plain_values import differences_between
from tensorql.expr.vector import Kind
from tensorql.language.parser import parse_clauses
from tensorql.regression.baseline import CompactBaseline
from tensorql.regression.sketch import Sketch

_OPTIONS = ("where", "against", "equal_nan")
_KINDS: dict[str, Kind] = {
    "name": "text",
    "status": "text",
    "dtype": "text",
    "rel_l2": "number",
    "rmse": "number",
    "sqnr": "number",
}


def check_options(options: Mapping[str, Any]) -> None:
    if refused := [key for key in options if key not in _OPTIONS]:
        hint = f"it takes {', '.join(_OPTIONS)}, and a limit such as expect='rel_l2 < 1e-5'"
        raise TensorQLError(f"a compact baseline holds no elements to apply {refused[0]} to", hints=[hint])


def compact_diff(
    ref: CompactBaseline,
    act: CompactBaseline,
    expect: str,
    where: str | None = None,
    against: CompactBaseline | None = None,
    equal_nan: bool = False,
) -> Answer:
    """The rows that fail, as `diff` with `expect` gives them."""
    clauses = parse_clauses({"where": where, "expect": expect})
    assert clauses.expect is not None
    kinds: dict[str, Kind] = _KINDS if against is None else {**_KINDS, "error_ratio": "number"}
    rows = []
    for name in dict.fromkeys([*ref.sketches, *act.sketches]):
        row = {"name": name, **_row(ref.sketches.get(name), act.sketches.get(name), equal_nan)}
        if against is not None and "rmse" in row:
            floor = _row(ref.sketches[name], against.sketches.get(name), equal_nan).get("rmse")
            if floor is not None:
                row["error_ratio"] = _ratio(row["rmse"], floor) if floor or row["rmse"] else 1.0
        rows.append(row)
    if clauses.where is not None:
        known = {key: kinds[key] for key in ("name", "dtype")}
        kept = condition(clauses.where, TableColumns.of(_table(rows, known), known)).holds
        rows = [row for row, is_kept in zip(rows, kept) if is_kept]

    statuses = [row["status"] for row in rows]
    codes = np.array([STATUSES.index(status) for status in statuses], np.int64)
    columns = TableColumns.of(_table(rows, kinds), kinds, codes, sum(row.get("numel", 0) for row in rows))
    for metric in (key for key, kind in kinds.items() if kind == "number"):
        columns = columns.with_unknown(metric)
    try:
        gate, failed = judge(clauses.expect, columns)
    except TensorQLError as error:
        hint = f"a compact baseline has only these columns: {', '.join(kinds)}"
        raise TensorQLError(error.message, error.span, [hint]) from None
    sides = (Snapshot.of([], []).with_values(side.plain_values) for side in (ref, act))
    differences = differences_between(*sides)
    notes = [f"a plain value differs: {difference}" for difference in differences]
    shown = ["name", "status", "dtype", "shape", *list(kinds)[3:]]
    table = _table([row for row, has_failed in zip(rows, failed) if has_failed], dict.fromkeys(shown))
    counts = {status: statuses.count(status) for status in STATUSES}
    summary = {"selected": len(rows), **counts, "values_differ": [value.name for value in differences]}
    return Answer("diff", table, summary, gate=replace(gate, notes=tuple(notes)), notes=notes)


def _table(rows: list[dict[str, Any]], columns: Mapping[str, object]) -> Table:
    return {key: [row.get(key) for row in rows] for key in columns}


def _row(ref: Sketch | None, act: Sketch | None, equal_nan: bool) -> dict[str, Any]:
    either = ref or act
    assert either is not None
    row: dict[str, Any] = {"dtype": either.dtype.name, "shape": list(either.shape)}
    if ref is None or act is None:
        return row | {"status": "extra" if ref is None else "missing"}
    if ref.shape != act.shape:
        return row | {"status": "shape", "shape": f"{list(ref.shape)} → {list(act.shape)}".replace(", ", ",")}
    if ref.nonfinite_digest != act.nonfinite_digest or (ref.n_nan and not equal_nan):
        return row | {"status": "nonfinite"}
    distance, numel = ref.distance(act), math.prod(ref.shape)
    if not math.isfinite(distance) or not math.isfinite(ref.l2):
        return row | {"status": "unchecked"}
    rel_l2, inexact = _ratio(distance, ref.l2), narrower_float(ref.dtype, act.dtype)
    if ref.digest == act.digest if ref.dtype is act.dtype else not distance:
        status = "equal"
    else:
        status = "close" if inexact is not None and rel_l2 <= inexact.rtol else "differs"
    sqnr = -20 * math.log10(rel_l2) if rel_l2 else math.inf
    rmse = _ratio(distance, math.sqrt(numel))
    return row | {"status": status, "numel": numel, "rel_l2": rel_l2, "rmse": rmse, "sqnr": sqnr}


def _ratio(error: float, scale: float) -> float:
    return error / scale if scale else math.inf if error else 0.0
