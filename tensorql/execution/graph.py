"""A stage as a graph: scan tasks at the leaves, under a tree of merges."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import count, tee

from tensorql.aggregations.aggregation import Aggregation
from tensorql.execution.executor import Executor
from tensorql.execution.scan_task import FAN_IN, ScanResult, ScanTask
from tensorql.execution.stage import Stage


@dataclass(frozen=True)
class ScanNode:
    key: int
    task: ScanTask


@dataclass(frozen=True)
class CombineNode:
    key: int
    inputs: tuple[int, ...]
    aggregations: tuple[Aggregation, ...]

    def combine(self, *results: ScanResult) -> ScanResult:
        states = [
            aggregation.merge([result.states[at] for result in results])
            for at, aggregation in enumerate(self.aggregations)
        ]
        return ScanResult(states, sum(result.bytes_read for result in results))


def nodes_of(stage: Stage) -> Iterator[ScanNode | CombineNode]:
    """Each node after its inputs, with the root last.

    The tree's shape depends on the number of tasks alone, so every scheduler gives the same bits.
    """
    aggregations = tuple(call.aggregation for call in stage.spec.calls)
    keys = count()
    levels: list[list[int]] = [[]]
    for task in stage.tasks():
        yield (leaf := ScanNode(next(keys), task))
        levels[0].append(leaf.key)
        depth = 0
        while len(levels[depth]) == FAN_IN:
            yield (merge := CombineNode(next(keys), tuple(levels[depth]), aggregations))
            levels[depth] = []
            depth += 1
            if depth == len(levels):
                levels.append([])
            levels[depth].append(merge.key)
    yield CombineNode(next(keys), tuple(key for level in reversed(levels) for key in level), aggregations)


def run_stage(stage: Stage, executor: Executor) -> ScanResult:
    """The leaves run on the executor's workers, and each merge runs here as soon as its inputs are in."""
    nodes, ahead = tee(nodes_of(stage))
    tasks = (node.task for node in ahead if isinstance(node, ScanNode))
    values: dict[int, ScanResult] = {}
    with closing(executor.run(tasks, "scanning", stage.nbytes)) as scanned:
        for node in nodes:
            if isinstance(node, ScanNode):
                values[node.key] = next(scanned)
            else:
                values[node.key] = node.combine(*map(values.pop, node.inputs))
    (root,) = values.values()
    return root
