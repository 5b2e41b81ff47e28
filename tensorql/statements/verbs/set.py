"""`set` changes a setting."""

from __future__ import annotations

from tensorql.answer.answer import Answer
from tensorql.core.errors import TensorQLError, did_you_mean, located
from tensorql.core.records import dataclass
from tensorql.execution.operators import Command
from tensorql.execution.session import Session
from tensorql.language import ast, values
from tensorql.planner.binder import Binder
from tensorql.planner.nodes import PlanNode
from tensorql.planner.settings import SETTINGS

_IN_DUCKDB = {"threads": "workers", "memory_limit": "memory", "max_memory": "memory"}


def bind(statement: ast.Statement, binder: Binder) -> PlanNode:
    assert statement.target is not None and statement.value is not None
    key = values.text(statement.target).lower()
    if key not in SETTINGS:
        hints = did_you_mean(_IN_DUCKDB.get(key, key), SETTINGS) or [
            f"the settings are {', '.join(SETTINGS)}"
        ]
        raise TensorQLError(f"unknown setting '{key}'", statement.target.span, hints)
    with located(statement.value.span):
        return LogicalSet(key, SETTINGS[key].read(statement.value))


@dataclass(frozen=True, eq=False)
class LogicalSet(Command):
    key: str
    value: object

    @property
    def _assignment(self) -> str:
        return f"{self.key} = {'null' if self.value is None else str(self.value).lower()}"

    def describe(self) -> str:
        return f"Set {self._assignment}"

    def run(self, session: Session) -> Answer:
        session.change(self.key, self.value)
        return Answer("set", message=self._assignment)
