"""`explain`: a statement's price as an answer."""

from __future__ import annotations

from tensorql.core.answer import Answer
from tensorql.core.units import counted, format_size
from tensorql.execution.budget import PROCESS_MEMORY
from tensorql.execution.executor import Executor
from tensorql.statements.prepared import CostEstimate


def explained(price: CostEstimate, executor: Executor, outcome: Answer | None = None) -> Answer:
    """`outcome` is what the statement gave, under `explain analyze`."""
    workers = max(1, min(price.tasks, executor.workers_for(price.task_memory))) if price.tasks else 0
    memory = PROCESS_MEMORY + workers * price.task_memory
    figures = {
        "tasks": price.tasks,
        "workers": workers,
        "bytes_to_read": price.bytes_to_read,
        "bytes_skipped": price.bytes_skipped,
        "memory": memory,
    }
    lines = [
        *(f"{number}. {step}" for number, step in enumerate(price.steps, 1)),
        f"tasks: {price.tasks:,} on {counted(workers, 'worker')}",
        f"bytes to read: {format_size(price.bytes_to_read)}",
        f"bytes skipped: {format_size(price.bytes_skipped)}",
        f"memory: up to {format_size(memory)}",
    ]
    if outcome is None:
        return Answer("explain", {"plan": lines}, {**figures, "bytes_read": 0}, message="\n".join(lines))
    read, seconds = outcome.summary["bytes_read"], outcome.summary["seconds"]
    lines.append(f"ran: {counted(outcome.n_rows, 'row')}, {format_size(read)} read in {seconds:.2f} s")
    summary = {**outcome.summary, **figures}
    return Answer(
        "explain", {"plan": lines}, summary, outcome.warnings, message="\n".join(lines), gate=outcome.gate
    )
