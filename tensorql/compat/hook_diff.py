"""This is the `hook_diff` tool of burn_trellis. Scripts parse its output, so every byte of it is fixed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tensorql.connection import Connection
from tensorql.core.errors import TensorQLError, printable
from tensorql.core.records import dataclass

METRICS = ("mean_abs", "max_abs", "rmse")
_QUERY = f"""
    diff reference actual where prefix = $prefix
    select name, status, ref_shape, act_shape, n_compared, {", ".join(METRICS)}
"""
_UNPAIRED = {
    "missing": "missing hooks in actual",
    "shape": "shape mismatch detected",
    "extra": "extra hooks in actual",
}


@dataclass(frozen=True)
class HookDiff:
    lines: list[str]
    failure: str | None


def hook_diff(
    db: Connection,
    reference: str,
    actual: str,
    prefix: str,
    limits: Mapping[str, float | None],
    allowed: Collection[str],
) -> HookDiff:
    """`limits` are by metric; `allowed` are those of `missing`, `shape` and `extra` that do not fail it."""
    for side, path in (("reference", reference), ("actual", actual)):
        try:
            db.execute(f"let {side} = $path; list {side} limit 1", path=path if "://" in path else Path(path))
        except TensorQLError as error:
            return HookDiff([], f"failed to load {side} hooks: {printable(error.message)}")
    try:
        rows = sorted(db.query(_QUERY, prefix=prefix).rows, key=lambda row: row["name"])
    except TensorQLError as error:
        return HookDiff([], f"hook diff failed: {printable(error.message)}")
    matched = [row for row in rows if row["status"] not in _UNPAIRED]
    n_over = sum(_is_over(row, limits) for row in matched)
    counts = Counter(row["status"] for row in rows)
    lines = [_line("hook", "status", *METRICS), "-" * 108]
    for row in rows:
        lines += _row_lines(row, limits)
    if counts["extra"]:
        lines += ["", "extra hooks in actual (not in reference):"]
        lines += [f"  {printable(row['name'])}" for row in rows if row["status"] == "extra"]
    worst = {metric: max((row[metric] or 0.0 for row in matched), default=0.0) for metric in METRICS}
    lines += [
        "",
        "summary:",
        f"  matched={len(matched)}",
        f"  missing={counts['missing']}",
        f"  shape_mismatch={counts['shape']}",
        f"  extra={counts['extra']}",
        f"  worst({', '.join(f'{metric}={_number(value)}' for metric, value in worst.items())})",
        f"  threshold_failures={n_over}",
    ]
    failures = [text for status, text in _UNPAIRED.items() if counts[status] and status not in allowed]
    if n_over:
        failures.append("numeric threshold exceeded")
    failures += [] if any(row["n_compared"] for row in matched) else ["nothing compared"]
    return HookDiff(lines, f"hook diff failed: {failures[0]}" if failures else None)


def _row_lines(row: dict[str, Any], limits: Mapping[str, float | None]) -> list[str]:
    name = printable(row["name"])
    match row["status"]:
        case "extra":
            return []
        case "missing":
            return [_line(name, "missing", "-", "-", "-")]
        case "shape":
            shapes = f"  ref_shape={list(row['ref_shape'])} actual_shape={list(row['act_shape'])}"
            return [_line(name, "shape-mismatch", "-", "-", "-"), shapes]
    status = "match(thresh-fail)" if _is_over(row, limits) else "match"
    return [_line(name, status, *(_number(row[metric]) for metric in METRICS))]


def _is_over(row: dict[str, Any], limits: Mapping[str, float | None]) -> bool:
    if row["status"] in ("nonfinite", "unchecked"):
        return True
    return any(_single(row[name]) > _single(limit) for name, limit in limits.items() if limit is not None)


def _single(value: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.float32(value))


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    digits, _, exponent = f"{_single(value):.6e}".partition("e")
    return f"{digits}e{int(exponent)}" if exponent else digits


def _line(name: str, status: str, *numbers: str) -> str:
    return " ".join([f"{name:<48}", f"{status:<16}", *(f"{number:>12}" for number in numbers)])
