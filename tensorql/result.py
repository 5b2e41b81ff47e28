"""A query returns a `Result` in Python."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from tensorql.answer.answer import Answer
from tensorql.core.errors import TensorQLError
from tensorql.core.secrets import without_secrets
from tensorql.execution.session import Session
from tensorql.planner.nodes import LogicalPlan
from tensorql.statements.query import Query
from tensorql.statements.script import run, statements_of


class Result:
    """A result holds one statement's rows, summary and verdict. It runs once, when one is first asked for."""

    def __init__(self, query: Query, outcome: LogicalPlan | Answer) -> None:
        self._query = query
        self._outcome = outcome

    def _as_rows(self) -> Answer:
        """`from $result` takes the rows from here."""
        return self._answer

    @property
    def _answer(self) -> Answer:
        if isinstance(self._outcome, LogicalPlan):  # Replacing the plan also lets go of its snapshots.
            self._outcome = run(self._outcome, self._query.session)
        return self._outcome

    @property
    def statement(self) -> str:
        """This is the verb, such as `diff`."""
        return self._answer.statement

    @property
    def columns(self) -> list[str]:
        return list(self._answer.table)

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        return self._answer.rows()

    @cached_property
    def summary(self) -> dict[str, Any]:
        return self._answer.summary.as_dict()

    @property
    def passed(self) -> bool | None:
        """This says whether the gate held. It is None without `expect`."""
        return self._answer.passed

    @property
    def label(self) -> str | None:
        return self._answer.label

    @property
    def warnings(self) -> list[str]:
        return self._answer.warnings

    def explain(self) -> str:
        """Return the plan, with its tasks, bytes and memory. This reads no values."""
        return self._query.explain().message or ""

    def to_dask(self) -> Any:
        """Return a `dask.delayed` whose value is `rows`. Its graph holds the scan tasks and their merges."""
        return self._query.to_dask()

    def to_pandas(self) -> Any:
        from tensorql.output.frames import to_pandas

        return to_pandas(self._answer)

    def to_arrow(self) -> Any:
        from tensorql.output.frames import to_arrow

        return to_arrow(self._answer)

    def to_polars(self) -> Any:
        from tensorql.output.frames import to_polars

        return to_polars(self._answer)

    def __arrow_c_stream__(self, requested_schema: object = None) -> Any:
        """This is Arrow's stream interface, by which DuckDB and Polars query a result directly."""
        return self.to_arrow().__arrow_c_stream__(requested_schema)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return iter(self.rows)

    def __len__(self) -> int:
        return self._answer.n_rows

    def __bool__(self) -> bool:
        hints = ["test result.passed for a gate's verdict, or result.rows for whether there are rows"]
        raise TensorQLError("a result is neither true nor false; use .passed", hints=hints)

    def __str__(self) -> str:
        from tensorql.output.formats import render

        return render(self._answer, "table", shutil.get_terminal_size((0, 0)).columns or None).rstrip("\n")

    def __repr__(self) -> str:
        if isinstance(self._outcome, LogicalPlan):
            return f"<tensorql.Result, not run yet: {without_secrets(self._outcome.text)}>"
        return str(self)

    def _repr_html_(self) -> str:
        from tensorql.output.html.notebook import to_html

        return to_html(self._answer)


def result_of(session: Session, answer: Answer) -> Result:
    """Return a result whose rows were made by something other than a statement."""
    parameters = {"rows": answer}
    return Result(Query(session, statements_of("from $rows", parameters)[0], parameters), answer)
