"""A physical plan as a dask graph: its scan tasks, their merges, and one node that finalises the rows."""

from __future__ import annotations

import io
import pickle
from dataclasses import replace
from typing import Any
from uuid import uuid4

from dask.delayed import Delayed
from dask.task_spec import Task, TaskRef

from tensorql.core.errors import TensorQLError
from tensorql.core.snapshot import Snapshot
from tensorql.core.task import run_task
from tensorql.execution.cache import StateCache
from tensorql.execution.executor import Executor
from tensorql.execution.graph import ScanNode, nodes_of
from tensorql.execution.operators import Command, Operator, execute
from tensorql.execution.physical import PhysicalPlan, lower
from tensorql.execution.scan_task import ScanResult
from tensorql.execution.scanner import Scanner
from tensorql.planner.nodes import LogicalPlan
from tensorql.planner.rules import with_aggregate


def to_delayed(plan: LogicalPlan, scanner: Scanner) -> Any:
    """The graph owes nothing to the cache, and is built in full, so it cannot stop early."""
    _check_is_one_scan(plan)
    physical = lower(with_aggregate(plan, early_stop=None, best=None), replace(scanner, cache=StateCache()))
    token = uuid4().hex  # On a cluster, a key that was used before would give its old result.
    graph: dict[object, Any] = {}
    roots = []
    for number, stage in enumerate(physical.aggregate.stages if physical.aggregate else ()):
        keys = {}
        for node in nodes_of(stage):
            if isinstance(node, ScanNode):
                key = keys[node.key] = (f"scan-{token}", number, node.key)
                graph[key] = Task(key, run_task, node.task)
            else:
                key = keys[node.key] = (f"combine-{token}", number, node.key)
                graph[key] = Task(key, node.combine, *(TaskRef(keys[source]) for source in node.inputs))
        roots.append(TaskRef(key))
    final = f"finalize-{token}"
    graph[final] = Task(final, _finalize, _without_values(physical), *roots)
    return Delayed(final, graph)


def _check_is_one_scan(plan: LogicalPlan) -> None:
    for node in plan.root.walk():
        if isinstance(node, Command) or (isinstance(node, Operator) and node.reads_values):
            hint = "list, stats, diff, worst, heatmap and watch have one"
            raise TensorQLError(f"'{plan.verb}' has no dask graph: its work is not one scan", hints=[hint])


def _finalize(pickled: bytes, *results: ScanResult) -> list[dict[str, Any]]:
    plan: PhysicalPlan = pickle.loads(pickled)
    for stage, result in zip(plan.aggregate.stages if plan.aggregate else (), results):
        stage.store(result.states)
    return execute(plan, Scanner(Executor(), StateCache())).rows()


class _CatalogPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Snapshot):
            return Snapshot, (value.catalog, None, None, None, (), (), value.plain_values, value.unread)
        return NotImplemented


def _without_values(plan: PhysicalPlan) -> bytes:
    """Finalising needs catalogs only. As bytes, the plan is also fresh each time that the node runs."""
    pickled = io.BytesIO()
    _CatalogPickler(pickled, pickle.HIGHEST_PROTOCOL).dump(plan)
    return pickled.getvalue()
