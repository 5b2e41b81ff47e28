"""Each rule of the optimiser makes a plan cheaper, and none changes a row."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tensorql.aggregations.registry import TRACED_METRICS
from tensorql.language import ast
from tensorql.planner import footprint
from tensorql.planner.needs import used_aggregations
from tensorql.planner.nodes import (
    BestRows,
    ClauseNode,
    EarlyStop,
    LogicalAggregate,
    LogicalFilter,
    LogicalLimit,
    LogicalMetrics,
    LogicalPlan,
    LogicalSort,
    PlanNode,
)
from tensorql.planner.sharing import SharedRequests

Rule = Callable[[Sequence[LogicalPlan]], list[LogicalPlan]]
"""A rule takes statements that run one after another with no effect between them."""


def prune_by_catalog(plans: Sequence[LogicalPlan]) -> list[LogicalPlan]:
    """Read only the tensors that `where` selects."""
    return [with_aggregate(plan, pruned=True) for plan in plans]


def gather_only_used(plans: Sequence[LogicalPlan]) -> list[LogicalPlan]:
    """Drop the aggregations that no expression needs."""
    optimized = []
    for plan in plans:
        if found := _metrics_in(plan):
            top, source = found
            plan = with_aggregate(plan, aggregations=used_aggregations(top, source.input.comparison))
        optimized.append(plan)
    return optimized


def push_limit(plans: Sequence[LogicalPlan]) -> list[LogicalPlan]:
    """Stop the scan once `limit` has its rows, if only `having` lies between the two."""
    optimized = []
    for plan in plans:
        for node in plan.root.walk():
            if isinstance(node, LogicalLimit):
                having = node.input if isinstance(node.input, LogicalFilter) else None
                source = having.input if having else node.input
                if isinstance(source, LogicalMetrics) and source.can_stop_early:
                    stop = EarlyStop(node.count, having.predicate if having else None)
                    plan = with_aggregate(plan, early_stop=stop)
        optimized.append(plan)
    return optimized


def keep_best(plans: Sequence[LogicalPlan]) -> list[LogicalPlan]:
    """Under `order by … limit`, drop the states of the other rows as the scan goes, if they are large."""
    optimized = []
    for plan in plans:
        for node in plan.root.walk():
            if isinstance(node, LogicalLimit) and isinstance(sort := node.input, LogicalSort):
                having = sort.input if isinstance(sort.input, LogicalFilter) else None
                source = having.input if having else sort.input
                if (
                    not isinstance(source, LogicalMetrics)
                    or not source.can_stop_early
                    or _compares_rows(plan)
                ):
                    continue
                if footprint.state_bytes(source.input).sum() > footprint.STRIDE_BYTES:
                    best = BestRows(node.count, having.predicate if having else None, sort.orderings)
                    plan = with_aggregate(plan, best=best)
        optimized.append(plan)
    return optimized


def share_scans(plans: Sequence[LogicalPlan]) -> list[LogicalPlan]:
    """Tell each scan what the others will ask for, so that one pass over a tensor serves them all."""
    if len(plans) < 2:
        return list(plans)
    scans = list(map(aggregate_of, plans))
    whole = (scan for scan in scans if scan and not scan.early_stop and not scan.best)
    shared = SharedRequests(request for scan in whole for request in scan.requests())
    return [
        with_aggregate(plan, shared=shared.near(scan.requests())) if scan and not scan.best else plan
        for plan, scan in zip(plans, scans)
    ]


def skip_by_digest(plans: Sequence[LogicalPlan]) -> list[LogicalPlan]:
    """Leave unread the stored blocks whose digests and statistics already give the answer."""
    return [with_aggregate(plan, skips_by_digest=True) for plan in plans]


RULES: tuple[Rule, ...] = (
    prune_by_catalog,
    gather_only_used,
    push_limit,
    keep_best,
    share_scans,
    skip_by_digest,
)


def optimize(plans: Sequence[LogicalPlan], settings: Mapping[str, Any]) -> list[LogicalPlan]:
    switched_off: list[Rule] = []
    if settings["eager_metrics"]:
        switched_off += [gather_only_used, keep_best]
    if not settings["shortcuts"]:
        switched_off += [share_scans, skip_by_digest]
    for rule in RULES:
        if rule not in switched_off:
            plans = rule(plans)
    return list(plans)


def aggregate_of(plan: LogicalPlan) -> LogicalAggregate | None:
    return next((node for node in plan.root.walk() if isinstance(node, LogicalAggregate)), None)


def with_aggregate(plan: LogicalPlan, **changes: Any) -> LogicalPlan:
    """Return the plan with these fields of its scan changed, if it has a scan."""
    return replace(plan, root=replace_aggregate(plan.root, **changes)) if aggregate_of(plan) else plan


def replace_aggregate(node: Any, **changes: Any) -> PlanNode:
    """A scan is reached from the root through each node's `input`."""
    if isinstance(node, LogicalAggregate):
        return replace(node, **changes)
    rebuilt: PlanNode = replace(node, input=replace_aggregate(node.input, **changes))
    return rebuilt


def _compares_rows(plan: LogicalPlan) -> bool:
    """Tell whether a clause names a metric that depends on the rows before its own."""
    clauses = (node for node in plan.root.walk() if isinstance(node, ClauseNode))
    parts = (part for node in clauses for expression in node.expressions() for part in ast.walk(expression))
    return any(isinstance(part, ast.Name) and part.name.lower() in TRACED_METRICS for part in parts)


def _metrics_in(plan: LogicalPlan) -> tuple[PlanNode, LogicalMetrics] | None:
    """Return the topmost of the clauses that stand directly over a source of metrics, and that source."""
    top = None
    for node in plan.root.walk():
        if isinstance(node, LogicalMetrics):
            return top or node, node
        top = (top or node) if isinstance(node, ClauseNode) else None
    return None
