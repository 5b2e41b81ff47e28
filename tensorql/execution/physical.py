"""The physical plan is a logical plan with the stages that its scan needs now, given the cache."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from tensorql.aggregations.summary import Summary
from tensorql.core.dtypes import Array
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.execution.cache import StateCache
from tensorql.execution.scan.scanner import Claims, PhysicalScan, Scanner
from tensorql.execution.scan.stage import Stage
from tensorql.planner.comparison import Comparison
from tensorql.planner.nodes import LogicalAggregate, LogicalPlan
from tensorql.planner.request import AggregateCall, Request
from tensorql.planner.rules import aggregate_of
from tensorql.relational.join import alone


@dataclass(frozen=True)
class CostEstimate:
    """Working it out reads no values."""

    tasks: int = 0
    bytes_to_read: int = 0
    bytes_skipped: int = 0
    task_memory: int = 0

    @staticmethod
    def of(stages: Iterable[Stage]) -> CostEstimate:
        cost = CostEstimate()
        for task in (task for stage in stages for task in stage.tasks()):
            cost += CostEstimate(1, task.bytes_to_read(), 0, task.memory)
        return cost

    def __add__(self, other: CostEstimate) -> CostEstimate:
        return CostEstimate(
            self.tasks + other.tasks,
            self.bytes_to_read + other.bytes_to_read,
            self.bytes_skipped + other.bytes_skipped,
            max(self.task_memory, other.task_memory),
        )


@dataclass(frozen=True, eq=False)
class PhysicalAggregate:
    node: LogicalAggregate
    masks: PhysicalScan | None
    """This scan counts the zeros of each mask, since one that is all zero is an error."""
    scans: Sequence[PhysicalScan]
    """There is one scan for each of the node's requests."""

    @property
    def stages(self) -> list[Stage]:
        return [stage for scan in (self.masks, *self.scans) if scan for stage in scan.stages]

    def task_memory(self) -> int:
        return max((task.memory for stage in self.stages for task in stage.tasks()), default=0)

    def cost(self) -> CostEstimate:
        """Return the cost. For a scan that may stop early, that is the most that it can cost."""
        cost = CostEstimate.of(self.stages)
        held = 0
        for scan in self.scans:
            join = scan.request.join
            for side in join.sides:
                snapshot, _ = join.side(side)
                held += int(join.of_side(side, snapshot.catalog.nbytes, 0).sum())
        return replace(cost, bytes_skipped=max(0, held - cost.bytes_to_read))


@dataclass(frozen=True, eq=False)
class PhysicalPlan:
    logical: LogicalPlan
    aggregate: PhysicalAggregate | None


def lower(plan: LogicalPlan, scanner: Scanner) -> PhysicalPlan:
    node = aggregate_of(plan)
    if node and node.best:  # Its strides go past the cache.
        scanner = replace(scanner, cache=StateCache())
    return PhysicalPlan(plan, lower_aggregate(node, scanner) if node else None)


def lower_aggregate(node: LogicalAggregate, scanner: Scanner, rows: Array | None = None) -> PhysicalAggregate:
    """Plan the node's scans. With `rows`, they are for that stride of its rows alone."""
    claims: Claims = {}
    skips = node.skips_by_digest
    masks = _mask_request(node.comparison)
    mask_scan = scanner.lower(masks, claims, skips_by_digest=skips) if masks else None
    is_stride = node.best is not None and rows is not None
    rows_to_read = None if node.pruned or is_stride else np.arange(len(node.comparison.join))
    scans = [
        scanner.lower(
            request if rows is None else replace(request, rows=rows),
            claims,
            skips_by_digest=skips,
            shared=node.shared,
            rows_to_read=rows_to_read,
        )
        for request in node.requests()
    ]
    return PhysicalAggregate(node, mask_scan, scans)


def _mask_request(comparison: Comparison) -> Request | None:
    if not comparison.slices or not comparison.slices.mask_rows:
        return None
    reference = alone(comparison.join.ref)
    rows = np.flatnonzero(np.isin(reference.ref_rows, comparison.slices.mask_rows))
    readable = reference.readable("ref")
    if not readable[rows].all():
        raise TensorQLError(f"the values of the mask '{comparison.options.mask}' cannot be read")
    n_elements = int(reference.catalog.numel[rows].sum())
    return Request(reference, rows, readable, (AggregateCall(Summary("ref")),), n_elements)
