"""A report is about one run of a script."""

from __future__ import annotations

from collections.abc import Sequence

from tensorql.answer.answer import Answer
from tensorql.core.records import dataclass


@dataclass(frozen=True)
class ScriptRun:
    answers: Sequence[Answer]
    title: str | None = None
    error: str | None = None
    """`error` is what stopped the script. A report of such a run never reads as a pass."""

    @property
    def gates(self) -> list[Answer]:
        return [answer for answer in self.answers if answer.gate]

    @property
    def error_rows(self) -> list[Answer]:
        """Return the error as a last answer, for the formats that hold nothing but rows."""
        return [] if self.error is None else [Answer("error", {"error": [self.error]}, text="error")]

    @property
    def findings(self) -> list[Answer]:
        """Leave out the confirmations of statements such as `ingest`, unless there is nothing else."""
        found = [answer for answer in self.answers if answer.message is None or answer.gate]
        return found or list(self.answers)
