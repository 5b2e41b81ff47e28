"""Turn answers into pandas, Arrow and Polars tables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorql.answer.answer import Answer
from tensorql.answer.cells import cell
from tensorql.core.errors import printable, require
from tensorql.output.earlier import MARK


def to_pandas(answer: Answer) -> Any:
    pandas = require("pandas", "frames", "to_pandas")

    def column(values: list[Any]) -> Any:
        kinds = set(map(type, values))
        if kinds == {int, type(None)} or kinds == {bool, type(None)}:
            return pandas.array(values)  # Nullable, where a plain column would turn counts into floats.
        return pandas.Series(values, dtype=float if kinds == {type(None)} else None)

    return pandas.DataFrame({key: column(values) for key, values in answer.table.items()})


def to_arrow(answer: Answer) -> Any:
    arrow = require("pyarrow", "frames", "an Arrow table")
    types = {str: arrow.string(), bool: arrow.bool_(), int: arrow.int64(), list: arrow.list_(arrow.int64())}
    columns = {key: _arrow_column(arrow, values) for key, values in answer.table.items()}
    for key, column in columns.items():  # Other engines cannot filter a column that has no type.
        if key in answer.types and column.type in (arrow.null(), arrow.list_(arrow.null())):
            columns[key] = column.cast(types.get(answer.types[key], arrow.float64()))
    return arrow.table(columns)


def to_polars(answer: Answer) -> Any:
    return require("polars", "polars", "to_polars").from_arrow(to_arrow(answer))


def _arrow_column(arrow: Any, values: list[Any]) -> Any:
    kinds = set(map(type, values)) - {type(None)}
    if complex in kinds:
        parts = [
            None if value is None else {"real": value.real + 0.0, "imag": value.imag + 0.0}
            for value in values
        ]
        return arrow.array(parts)
    if len(kinds) > 1 and kinds <= {bool, int, float}:
        return arrow.array([None if value is None else float(value) for value in values], arrow.float64())
    attempts = (None, arrow.uint64()) if kinds == {int} else (None,)
    for arrow_type in attempts:
        try:
            return arrow.array(values, arrow_type)
        except (arrow.ArrowException, OverflowError, UnicodeError):
            continue
    # No one type holds them all, as in the values of `show settings`.
    return arrow.array([None if value is None else cell(value, repr) for value in values], arrow.string())


def write_parquet(answers: Sequence[Answer], path: str) -> None:
    """Several answers are stacked, with a `statement` column that says whose each row is."""
    stacked = answers[0] if len(answers) == 1 else Answer("", _stacked(answers))
    table = to_arrow(stacked).replace_schema_metadata({"creator": MARK})
    with open(path, "wb") as file:
        require("pyarrow.parquet", "frames", "writing Parquet").write_table(table, file)


def _stacked(answers: Sequence[Answer]) -> dict[str, list[Any]]:
    keys = dict.fromkeys(key for answer in answers for key in answer.table)
    whose = [printable(answer.label or answer.text) for answer in answers for _ in range(answer.n_rows)]
    columns: dict[str, list[Any]] = {key: [] for key in keys}
    for answer in answers:
        for key, column in columns.items():
            column += answer.table.get(key) or [None] * answer.n_rows
    return {"statement": whose, **columns}
