"""One statement with its parameters, which can be planned again at any time."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tensorql.core.answer import Answer
from tensorql.execution.session import Session
from tensorql.language import ast as n
from tensorql.planner.nodes import LogicalPlan
from tensorql.planner.rules import optimize
from tensorql.statements.explain import explain
from tensorql.statements.script import bind


@dataclass(frozen=True, eq=False)
class Query:
    session: Session
    statement: n.Statement
    parameters: Mapping[str, object]

    def plan(self) -> LogicalPlan:
        (plan,) = optimize(
            [bind(self.statement, self.session.binder(self.parameters))], self.session.settings
        )
        return plan

    def explain(self) -> Answer:
        return explain(self.plan(), self.session)

    def to_dask(self) -> Any:
        from tensorql.execution.dask_graph import to_delayed

        return to_delayed(self.plan(), self.session.scanner())
