"""`explain` shows the physical plan as a tree, with what it will cost."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tensorql.answer.answer import Answer
from tensorql.answer.summary import AnswerSummary, PlanCost
from tensorql.core.units import counted, format_size
from tensorql.execution.executors.budget import PROCESS_MEMORY, BudgetError
from tensorql.execution.operators import Command, Operator, largest_task
from tensorql.execution.physical import CostEstimate, PhysicalAggregate, lower
from tensorql.execution.session import Session
from tensorql.planner.footprint import held_memory
from tensorql.planner.nodes import LogicalPlan, PlanNode
from tensorql.statements.verbs.let import LogicalLetResult

_NOTES_COLUMN = 48


def explain(plan: LogicalPlan, session: Session) -> Answer:
    """This reads no values."""
    scanner = session.scanner()
    if isinstance(plan.root, LogicalLetResult):
        plan = plan.root.optimized(session)
    physical = lower(plan, scanner)
    total = CostEstimate()
    lines = []
    for depth, node in _indented(plan.root):
        cost = CostEstimate()
        notes = [node.note()]
        if physical.aggregate and node is physical.aggregate.node:
            cost = physical.aggregate.cost()
            notes = [_scan_note(physical.aggregate)]
        elif isinstance(node, Operator):
            cost = node.cost(scanner)
        elif isinstance(node, Command):
            cost = node.cost()
        if cost.tasks:
            notes.append(f"{counted(cost.tasks, 'task')}, {format_size(cost.bytes_to_read)}")
        line = "  " * depth + node.describe()
        lines.append(f"{line:{_NOTES_COLUMN}}  {'; '.join(filter(None, notes))}".rstrip())
        total += cost
    held = held_memory(plan)
    try:
        with session.executor.holding(held):
            workers = min(total.tasks, session.executor.workers_for(total.task_memory)) if total.tasks else 0
    except BudgetError as error:
        raise error.covering(largest_task(physical, scanner)) from None
    memory = PROCESS_MEMORY + held + workers * total.task_memory
    lines += [
        f"tasks: {total.tasks:,} on {counted(workers, 'worker')}",
        f"bytes to read: {format_size(total.bytes_to_read)}",
        f"bytes skipped: {format_size(total.bytes_skipped)}",
        f"memory: up to {format_size(memory)}",
    ]
    planned = PlanCost(total.tasks, workers, total.bytes_to_read, total.bytes_skipped, memory)
    summary = AnswerSummary(plan=planned, bytes_read=0)
    return Answer("explain", {"plan": lines}, summary, message="\n".join(lines))


def analyzed(explained: Answer, outcome: Answer) -> Answer:
    """Return the answer of `explain analyze`: the plan, with what the statement then did."""
    read = outcome.summary.bytes_read or 0
    seconds = outcome.summary.seconds or 0
    ran = f"ran: {counted(outcome.n_rows, 'row')}, {format_size(read)} read in {seconds:.2f} s"
    lines = [*explained.table["plan"], ran]
    summary = replace(outcome.summary, plan=explained.summary.plan)
    return Answer(
        "explain", {"plan": lines}, summary, outcome.warnings, message="\n".join(lines), gate=outcome.gate
    )


def _indented(node: PlanNode, depth: int = 0) -> Iterator[tuple[int, PlanNode]]:
    yield depth, node
    for below in node.inputs:
        yield from _indented(below, depth + 1)


def _scan_note(aggregate: PhysicalAggregate) -> str:
    gathered = ", ".join(dict.fromkeys(type(one).__name__ for one in aggregate.node.aggregations))
    kernels = sorted({"kernels" if stage.spec.compiled else "numpy" for stage in aggregate.stages})
    if not gathered:
        return "needs no values"
    return f"scan for {gathered} with {' and '.join(kernels)}" if kernels else f"reuse {gathered}"
