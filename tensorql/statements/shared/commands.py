"""The statements that change the store share these helpers."""

from __future__ import annotations

from tensorql.answer.answer import Answer
from tensorql.answer.summary import AnswerSummary
from tensorql.core.errors import Span
from tensorql.language import ast, values


def one_row(verb: str, row: dict[str, object], message: str, bytes_read: int = 0) -> Answer:
    table = {column: [value] for column, value in row.items()}
    return Answer(verb, table, AnswerSummary(bytes_read=bytes_read), message=message)


def target_of(statement: ast.Statement) -> tuple[str, Span | None]:
    assert statement.target is not None
    return values.text(statement.target, "a snapshot's name"), statement.target.span
