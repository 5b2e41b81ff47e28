"""`where` and `allow` decide which rows a statement is about, before any value is read."""

from __future__ import annotations

import numpy as np

from tensorql.core.dtypes import Array
from tensorql.core.errors import TensorQLError, did_you_mean
from tensorql.core.snapshot import Snapshot
from tensorql.core.statuses import STATUSES
from tensorql.core.units import counted
from tensorql.expr.catalog_columns import CATALOG_COLUMNS
from tensorql.expr.evaluate import condition
from tensorql.expr.predicates import like
from tensorql.language import ast, values
from tensorql.planner.judged_values import ALLOW_VALUE
from tensorql.relational.columns import CatalogColumns, split_side
from tensorql.relational.join import Join, alone

ALLOWABLE = ("missing", "extra", "shape", ALLOW_VALUE)
_MAX_NAMES_SEARCHED = 5000


def select_rows(join: Join, where: ast.Node | None, warnings: list[str]) -> Array:
    rows = np.arange(len(join))
    if where is not None:
        rows = np.flatnonzero(condition(where, CatalogColumns(join, rows)).may_hold)
    if not len(join):
        warnings.append("there are no tensors")
    elif where is not None and not len(rows):
        hints = _near_misses(where, join.catalog.name.tolist())
        warnings.append("; ".join([f"'where' selects none of the {counted(len(join), 'tensor')}", *hints]))
    return rows


def select_tensors(snapshot: Snapshot, where: ast.Node | None, warnings: list[str]) -> Snapshot:
    if where is None:
        return snapshot
    join = alone(snapshot)
    return snapshot.take(np.sort(join.ref_rows[select_rows(join, where, warnings)]))


def allowed(allowances: tuple[ast.Allowance, ...], statuses: Array, names: Array) -> Array:
    """Flag the rows that the allowances leave out."""
    left_out = np.zeros(len(statuses), bool)
    for allowance in allowances:
        status = allowance.status.name.lower()
        if status not in ALLOWABLE:
            hints = did_you_mean(status, ALLOWABLE) or ["only missing, extra, shape and value can be allowed"]
            raise TensorQLError(f"cannot allow '{status}'", allowance.status.span, hints)
        if status == ALLOW_VALUE:
            continue
        rows = np.flatnonzero(statuses == STATUSES.index(status))
        if allowance.pattern is not None:
            test = like(values.text(allowance.pattern, "a pattern"))
            rows = rows[np.array([test(name) is not None for name in names[rows]], bool)]
        left_out[rows] = True
    return left_out


def _near_misses(where: ast.Node, names: list[str]) -> list[str]:
    hints = []
    for test in ast.walk(where):
        if not isinstance(test, ast.Binary):
            continue
        if isinstance(test.left, ast.Literal) and test.left.value in CATALOG_COLUMNS:
            hints.append(f"quotes make text, so write {test.left.value} without them")
        if isinstance(test.left, ast.Name):
            column = split_side(test.left.name.lower())[1]
            if column in ("name", "prefix", "pattern"):
                texts = [part.value for part in ast.walk(test.right) if isinstance(part, ast.Literal)]
                hints += [
                    hint for text in texts for hint in _near_miss(str(text), column, test.operator, names)
                ]
    return list(dict.fromkeys(hints))[:3]


def _near_miss(text: str, column: str, operator: str, names: list[str]) -> list[str]:
    core = text.strip("*%^$")
    if holders := [name for name in names if core in name]:
        if operator == "contains" or (column == "prefix" and any(name.startswith(core) for name in holders)):
            return []
        return [
            f"try name contains {values.quoted(core)}, which selects {len(holders):,} such as '{holders[0]}'"
        ]
    candidates = names[:_MAX_NAMES_SEARCHED]
    if column == "prefix":
        candidates = [".".join(name.split(".")[: core.rstrip(".").count(".") + 1]) for name in candidates]
    elif operator in ("contains", "matches", "like"):
        candidates = [*candidates, *(part for name in candidates for part in name.split("."))]
    return did_you_mean(core, dict.fromkeys(candidates)) or [f"names look like '{names[0]}'"]
