"""JSON and CSV are for programs, and keep every digit."""

from __future__ import annotations

import csv
import io
import json
import math
from typing import Any

from tensorql.answer.answer import Answer
from tensorql.answer.cells import cell
from tensorql.core.errors import printable

_FORMULA_STARTS = tuple("=+-@＝＋－＠")


def jsonable(value: Any) -> Any:
    """Strict JSON has no infinity and no NaN, so they become text."""
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, list | tuple):
        return [item if type(item) is int else jsonable(item) for item in value]
    if isinstance(value, dict):
        return {key: jsonable(item) for key, item in value.items()}
    if isinstance(value, complex):
        return {"real": jsonable(value.real), "imag": jsonable(value.imag)}
    return value


def to_json(answer: Answer) -> str:
    columns = list(answer.table)
    record = {
        "statement": answer.statement,
        "columns": columns,
        "rows": [dict(zip(columns, row)) for row in zip(*map(jsonable, answer.table.values()))],
        "summary": jsonable(answer.summary.as_dict()),
        "passed": answer.passed,
        "label": answer.label,
        "warnings": answer.warnings,
    }
    return json.dumps(record, allow_nan=False, check_circular=False)


def to_csv(answer: Answer) -> str:
    if not answer.table:
        return ""
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(map(_csv_cell, answer.table))
    writer.writerows(zip(*(map(_csv_cell, values) for values in answer.table.values())))
    return buffer.getvalue().removesuffix("\n")


def _csv_cell(value: Any) -> Any:
    if isinstance(value, str):
        text = printable(value)
        return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
    if isinstance(value, bool | list | tuple):
        return cell(value, repr)
    return value
