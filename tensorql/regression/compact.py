"""This is the gate on two compact baselines."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorql.answer.answer import Answer, Table
from tensorql.answer.summary import AnswerSummary, StatusCounts
from tensorql.core.catalog import objects
from tensorql.core.dtypes import Array
from tensorql.core.errors import TensorQLError
from tensorql.core.statuses import STATUSES
from tensorql.expr.evaluate import condition
from tensorql.expr.vector import Kind
from tensorql.language.ast import Clauses
from tensorql.planner.filter import allowed
from tensorql.regression.baseline import CompactBaseline
from tensorql.regression.sketch import Sketch
from tensorql.relational.columns import TableColumns
from tensorql.relational.gate import judge

_OPTIONS = ("where", "allow", "against", "equal_nan", "strict")
_SHARE_OF_AN_ELEMENT = 0.25
"""By default a whole error may be at most this share of the root mean square of the elements."""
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
    clauses: Clauses,
    against: CompactBaseline | None,
    equal_nan: bool,
) -> Answer:
    """Return the rows that fail, as `diff` with `expect` gives them. Plain values are not looked at."""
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
    left_out = allowed(clauses.allow, _status_codes(rows), objects([row["name"] for row in rows]))
    rows = [row for row, is_left_out in zip(rows, left_out) if not is_left_out]

    statuses = [row["status"] for row in rows]
    codes = _status_codes(rows)
    columns = TableColumns.of(_table(rows, kinds), kinds, codes, sum(row.get("numel", 0) for row in rows))
    for metric in (key for key, kind in kinds.items() if kind == "number"):
        columns = columns.with_unknown(metric)
    try:
        gate, failed = judge(clauses.expect, columns)
    except TensorQLError as error:
        hint = f"a compact baseline has only these columns: {', '.join(kinds)}"
        raise TensorQLError(error.message, error.span, [hint]) from None
    shown = ["name", "status", "dtype", "shape", *list(kinds)[3:]]
    table = _table([row for row, has_failed in zip(rows, failed) if has_failed], dict.fromkeys(shown))
    counts = {status: statuses.count(status) for status in STATUSES}
    return Answer("diff", table, AnswerSummary(len(rows), StatusCounts(counts)), gate=gate)


def _status_codes(rows: list[dict[str, Any]]) -> Array:
    return np.array([STATUSES.index(row["status"]) for row in rows], np.int64)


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
    distance = ref.distance(act)
    numel = math.prod(ref.shape)
    if not math.isfinite(distance) or not math.isfinite(ref.l2):
        return row | {"status": "unchecked"}
    rel_l2 = _ratio(distance, ref.l2)
    if ref.digest == act.digest if ref.dtype is act.dtype else not distance:
        status = "equal"
    else:
        status = "close" if _is_close(ref, act, rel_l2) else "differs"
    sqnr = -20 * math.log10(rel_l2) if rel_l2 else math.inf
    rmse = _ratio(distance, math.sqrt(numel))
    return row | {"status": status, "numel": numel, "rel_l2": rel_l2, "rmse": rmse, "sqnr": sqnr}


def _is_close(ref: Sketch, act: Sketch, rel_l2: float) -> bool:
    """A sketch cannot tell rounding everywhere from a fault in one place, so the error must pass as both.

    The loss of a row that is far smaller than the others is below any such limit, but shows in the count.
    """
    if not (ref.dtype.inexact and act.dtype.inexact):
        return False
    if ref.n_zero_rows is not None and act.n_zero_rows is not None and act.n_zero_rows > ref.n_zero_rows:
        return False
    in_elements = rel_l2 * math.sqrt(math.prod(ref.shape))
    return rel_l2 <= ref.dtype.rtol and in_elements <= _SHARE_OF_AN_ELEMENT


def _ratio(error: float, scale: float) -> float:
    if scale:
        return error / scale
    return math.inf if error else 0.0
