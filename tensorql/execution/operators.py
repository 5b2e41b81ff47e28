"""Execute a physical plan: the statement's own node first, and then the shared clauses over its rows."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from tensorql.answer.answer import Answer
from tensorql.core.dtypes import FLOAT64
from tensorql.core.records import dataclass
from tensorql.core.units import MIB
from tensorql.execution.aggregate import AggregateOutput, run_aggregate
from tensorql.execution.executors.budget import BudgetError
from tensorql.execution.physical import CostEstimate, PhysicalPlan
from tensorql.execution.scan.scanner import Scanner
from tensorql.execution.scan.task import NUMPY_SCRATCH
from tensorql.execution.session import Session
from tensorql.io.block_reader import BATCH_BYTES, slab_elements
from tensorql.planner.footprint import held_memory
from tensorql.planner.nodes import ClauseNode, LogicalSource, LogicalWhere, PlanNode
from tensorql.relational.columns import CatalogColumns
from tensorql.relational.nulls import count_lost_to_null
from tensorql.relational.relation import Relation

LARGEST_TASK = NUMPY_SCRATCH + 2 * 3 * slab_elements(FLOAT64) * FLOAT64.itemsize + 2 * BATCH_BYTES
"""No task takes more than a compiled scan of two views, which holds three slabs of each."""


@dataclass(frozen=True)
class Runtime:
    """A `Runtime` holds what an operator runs with."""

    plan: PhysicalPlan
    scanner: Scanner
    answer: Answer
    """Operators add their summary, warnings and figures to it."""

    def aggregate(self) -> AggregateOutput:
        """Run the plan's scan."""
        assert self.plan.aggregate is not None
        return run_aggregate(self.plan.aggregate, self.scanner)

    def rows_of(self, node: PlanNode) -> Relation:
        if isinstance(node, ClauseNode):
            return node.apply(self.rows_of(node.input))
        assert isinstance(node, Operator)
        relation = node.produce(self)
        return replace(relation, n_lost_to_null=relation.n_lost_to_null + _count_lost_by_where(node))


def _count_lost_by_where(source: PlanNode) -> int:
    """Return the tensors that `where` left out only because a negated test met a null."""
    found = next((node for node in source.walk() if isinstance(node, LogicalWhere)), None)
    if found is None or found.clauses.where is None:
        return 0
    join = found.comparison.join
    left_out = CatalogColumns(join, np.setdiff1d(np.arange(len(join)), found.comparison.selected))
    return count_lost_to_null(found.clauses.where, left_out, np.arange(left_out.n_rows))


class Operator(LogicalSource):
    """An `Operator` is the node of a statement that has rows."""

    reads_values: ClassVar[bool] = False
    """`reads_values` says whether it reads tensors itself, beyond the plan's scan."""

    @abstractmethod
    def produce(self, runtime: Runtime) -> Relation: ...

    def cost(self, scanner: Scanner) -> CostEstimate:
        """Return the cost of what it reads itself, as far as that is known in advance."""
        return CostEstimate()


class Command(PlanNode):
    """A `Command` is the node of a statement that takes none of the shared clauses, such as `ingest` or
    `set`.
    """

    @property
    def has_effect(self) -> bool:
        return True

    @property
    def schema(self) -> Sequence[str]:
        return ()

    @abstractmethod
    def run(self, session: Session) -> Answer: ...

    def cost(self) -> CostEstimate:
        return CostEstimate()


def largest_task(plan: PhysicalPlan, scanner: Scanner) -> int:
    """Return the memory of the largest task of any pass, with those that are planned only as the statement
    runs.
    """
    if plan.aggregate is None:
        return 0
    sizes = [plan.aggregate.task_memory()]
    for node in plan.logical.root.walk():
        if isinstance(node, Operator) and node.reads_values:
            sizes.append(node.cost(scanner).task_memory or LARGEST_TASK)
    return max(sizes)


def execute(plan: PhysicalPlan, scanner: Scanner) -> Answer:
    """Execute a plan that has rows."""
    return execute_rows(plan, scanner)[0]


def execute_rows(plan: PhysicalPlan, scanner: Scanner) -> tuple[Answer, Relation]:
    runtime = Runtime(plan, scanner, Answer(plan.logical.verb))
    executor = scanner.executor
    held = held_memory(plan.logical)
    reads_values = plan.aggregate or any(node.own_memory() for node in plan.logical.root.walk())
    try:
        with np.errstate(all="ignore"), executor.holding(held):
            if executor.memory is not None and (reads_values or held > MIB):
                executor.workers_for(plan.aggregate.task_memory() if plan.aggregate else 0)  # It may refuse.
            relation = runtime.rows_of(plan.logical.root)
    except BudgetError as error:
        raise error.covering(largest_task(plan, scanner)) from None
    answer = runtime.answer
    answer.table = relation.to_table()
    answer.gate = relation.gate
    return answer, relation
