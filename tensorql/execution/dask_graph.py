"""A physical plan becomes a dask graph: scan tasks, their merges, and a node that finalises the rows."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any
from uuid import uuid4

from dask.delayed import Delayed
from dask.task_spec import Task, TaskRef

from tensorql.core.errors import TensorQLError
from tensorql.core.snapshot import Snapshot
from tensorql.execution.cache import StateCache
from tensorql.execution.executors.executor import Executor, run_task
from tensorql.execution.operators import Command, Operator, execute
from tensorql.execution.physical import PhysicalPlan, lower
from tensorql.execution.scan.merge_tree import MergeTree
from tensorql.execution.scan.scanner import Scanner
from tensorql.execution.scan.task import ScanResult, merge_results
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
        scan_keys = ((f"scan-{token}", number, at) for at in count())
        combine_keys = ((f"combine-{token}", number, at) for at in count())
        merge = partial(_add_node, graph, combine_keys, partial(merge_results, stage.spec))
        tree = MergeTree(merge)
        for task in stage.tasks():
            tree.add(_add_node(graph, scan_keys, run_task, [task, scanner.executor.kernel]))
        roots.append(tree.root())
    final = f"finalize-{token}"
    graph[final] = Task(final, _finalize, _without_values(physical), *roots)
    return Delayed(final, graph)


def _add_node(
    graph: dict[object, Any], keys: Iterator[object], function: Callable[..., Any], arguments: Sequence[Any]
) -> Any:
    """Add a call to the graph under the next key, and return a reference to its result."""
    key = next(keys)
    graph[key] = Task(key, function, *arguments)
    return TaskRef(key)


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
