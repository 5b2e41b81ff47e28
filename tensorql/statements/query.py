"""A query is one statement with its parameters, and can be planned again at any time."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tensorql.answer.answer import Answer
from tensorql.core.records import dataclass
from tensorql.execution.session import Session
from tensorql.language import ast
from tensorql.output.redaction import redacted
from tensorql.planner.nodes import LogicalPlan
from tensorql.planner.rules import optimize
from tensorql.statements.script import bind, run
from tensorql.statements.verbs.explain import explain
from tensorql.statements.verbs.subquery import LogicalResult


@dataclass(frozen=True, eq=False)
class Query:
    session: Session
    statement: ast.Statement
    parameters: Mapping[str, object]

    def plan(self, runs_subqueries: bool = True) -> LogicalPlan:
        self.session.cache.begin()
        binder = self.session.binder(self.parameters)
        bound = bind(self.statement, binder, self.session if runs_subqueries else None)
        return optimize([bound], self.session.settings)[0]

    def explain(self) -> Answer:
        return redacted(explain(self.plan(runs_subqueries=False), self.session))

    def to_dask(self) -> Any:
        from dask.delayed import delayed

        from tensorql.execution.dask_graph import to_delayed

        plan = self.plan()
        if any(isinstance(node, LogicalResult) for node in plan.root.walk()):  # There is nothing to read.
            rows = run(replace(plan, into=None), self.session).rows()
            return delayed(rows, traverse=False)
        return to_delayed(plan, self.session.scanner())
