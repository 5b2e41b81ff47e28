"""A vector holds the value of an expression in every row, and what is known about it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Literal

import numpy as np

from tensorql.core.catalog import objects
from tensorql.core.dtypes import Array
from tensorql.core.records import dataclass

Kind = Literal["number", "text", "truth", "list", "null"]

KNOWN, NULL_VALUE, UNKNOWN = range(3)
"""A condition on a null or an unknown value fails a gate. A filter drops the first and keeps the second."""

FILLERS: dict[Kind, Any] = {"number": 0, "text": "", "truth": False, "list": (), "null": 0}


@dataclass(frozen=True, eq=False)
class Vector:
    kind: Kind
    values: Array
    """`values` holds what conditions and sorting see.

    A broken row's metric holds its worst possible value.
    """
    state: Array
    blank: Array
    """`blank` flags the rows that print as null."""
    shown: Array | None = None
    """`shown` holds what prints, where that is not `values`."""
    broken: Array | None = None
    """`broken` flags the rows whose count is known, yet which also compare and sort as infinite."""
    flavour: Literal["dtype", "status", "prefix", None] = None
    """`flavour` changes how comparisons and sorting treat the column."""

    @staticmethod
    def of(kind: Kind, values: Array, absent: Array | None = None, state: int = NULL_VALUE) -> Vector:
        blank = np.zeros(len(values), bool) if absent is None else absent
        if blank.any() and values.dtype == object:
            values = np.where(blank, objects([FILLERS[kind]]), values)
        return Vector(kind, values, blank * np.int8(state), blank)

    @staticmethod
    def constant(value: Any, n_rows: int) -> Vector:
        one = Vector.of_list([value])
        values, state, blank = (
            np.broadcast_to(array, n_rows) for array in (one.values, one.state, one.blank)
        )
        return Vector(one.kind, values, state, blank)

    @staticmethod
    def of_list(items: list[Any], kind: Kind | None = None) -> Vector:
        """Make a vector from Python values, with None for null."""
        absent = np.array([item is None for item in items], bool)
        kind = kind or next((kind_of(item) for item in items if item is not None), "null")
        filled = [FILLERS[kind] if item is None else item for item in items]
        if kind in ("text", "list"):
            filled = [tuple(item) for item in filled] if kind == "list" else filled
            return Vector.of(kind, objects(filled), absent)
        values = np.array([abs(item) if isinstance(item, complex) else item for item in filled])
        if kind == "truth":
            values = values.astype(bool)
        elif values.dtype.kind != "i":
            values = values.astype(float)
        column = Vector.of(kind, values, absent)
        return replace(column, state=np.where(values != values, UNKNOWN, column.state), shown=objects(filled))

    def take(self, rows: Array) -> Vector:
        arrays = {name: value[rows] for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return replace(self, **arrays)  # type: ignore[arg-type]

    def to_list(self) -> list[Any]:
        items: list[Any] = (self.values if self.shown is None else self.shown).tolist()
        if self.kind == "list":
            items = [list(item) if isinstance(item, tuple) else item for item in items]
        for row in np.flatnonzero(self.blank).tolist():
            items[row] = None
        return items

    @property
    def python_type(self) -> type:
        is_whole = (self.values if self.shown is None else self.shown).dtype.kind == "i"
        return {"text": str, "truth": bool, "list": list}.get(self.kind, int if is_whole else float)

    @property
    def holds(self) -> Array:
        return self.values & (self.state == KNOWN)  # type: ignore[no-any-return]

    @property
    def may_hold(self) -> Array:
        return self.holds | (self.state == UNKNOWN)  # type: ignore[no-any-return]


def kind_of(value: object) -> Kind:
    if isinstance(value, bool):
        return "truth"
    if isinstance(value, str):
        return "text"
    return "list" if isinstance(value, tuple | list) else "number"
