"""`verify` checks every block of a stored snapshot against its digest."""

from __future__ import annotations

from tensorql.answer.answer import Answer
from tensorql.core.errors import TensorQLError, located
from tensorql.core.records import dataclass
from tensorql.core.units import counted, format_size
from tensorql.execution.operators import Command
from tensorql.execution.physical import CostEstimate
from tensorql.execution.session import Session
from tensorql.language import ast
from tensorql.planner.binder import Binder
from tensorql.planner.nodes import PlanNode
from tensorql.statements.shared.commands import one_row, target_of
from tensorql.store.ingest import Plan, verify


def bind(statement: ast.Statement, binder: Binder) -> PlanNode:
    name, span = target_of(statement)
    with located(span):
        if name in binder.lets:
            raise TensorQLError(f"'{name}' is named by 'let'; only an ingested snapshot has digests")
        return LogicalVerify(name, Plan(binder.store.open(name, thorough=True)))


@dataclass(frozen=True, eq=False)
class LogicalVerify(Command):
    """It counts as an effect, so that `db.query("verify x")` raises although nobody looks at its rows."""

    name: str
    plan: Plan

    def describe(self) -> str:
        return f"Verify {self.name}"

    def cost(self) -> CostEstimate:
        return CostEstimate(self.plan.n_tasks, self.plan.nbytes, 0, self.plan.task_memory())

    def run(self, session: Session) -> Answer:
        name = self.name
        plan = self.plan
        n_blocks = verify(plan, name, session.executor)
        n_tensors = len(plan.snapshot.catalog)
        checked = f"{counted(n_tensors, 'tensor')}, {counted(n_blocks, 'block')}, {format_size(plan.nbytes)}"
        row = {"name": name, "tensors": n_tensors, "blocks": n_blocks, "nbytes": plan.nbytes}
        return one_row("verify", row, f"{name} is intact: {checked}", bytes_read=plan.nbytes)
