"""Render an answer in one of the formats of `--format`."""

from __future__ import annotations

from tensorql.answer.answer import Answer
from tensorql.core.errors import TensorQLError, did_you_mean

FORMATS = ("table", "json", "csv", "markdown")


def render(answer: Answer, format: str, width: int | None = None, color: bool = False) -> str:
    """Return `answer` as text with no final newline. Only a table uses `color`, or is fitted to `width`."""
    match format:
        case "table":
            from tensorql.output.text.screen import Screen
            from tensorql.output.text.terminal import draw_answer

            return "\n".join(draw_answer(answer, Screen(width, color)))
        case "json" | "csv":
            from tensorql.output.records import to_csv, to_json

            return to_json(answer) if format == "json" else to_csv(answer)
        case "markdown":
            from tensorql.output.markdown import to_markdown

            return to_markdown(answer)
    raise TensorQLError(f"unknown format '{format}'", hints=did_you_mean(format, FORMATS))
