"""Find which aggregations the expressions of a plan need, from what their metrics declare."""

from __future__ import annotations

from collections.abc import Iterable

from tensorql.aggregations.aggregation import Aggregation
from tensorql.aggregations.registry import DIFF_METRICS, STATS_METRICS
from tensorql.aggregations.summary import Summary
from tensorql.language import ast, values
from tensorql.planner.comparison import Comparison
from tensorql.planner.nodes import ClauseNode, LogicalGate, PlanNode
from tensorql.relational.columns import AGGREGATES, name_of, split_side

_OF_ONE_TENSOR = ("worst_index", "ref_value", "act_value", "digest")


def plain_metrics(comparison: Comparison, grouped: bool = False) -> list[str]:
    """Return the metrics of `select *`."""
    metrics = STATS_METRICS if comparison.join.one_sided else DIFF_METRICS
    left_out: tuple[str, ...] = ("digest",) if comparison.per_axis else ()
    if grouped:
        left_out = _OF_ONE_TENSOR
    return [name for name, metric in metrics.items() if metric.plain and name not in left_out]


def used_aggregations(root: PlanNode, comparison: Comparison) -> tuple[Aggregation, ...]:
    """Return those that the clauses from `root` down to the source need."""
    used: list[Aggregation] = [] if comparison.join.one_sided else [comparison.options.differences]
    node = root
    while isinstance(node, ClauseNode):
        used += _needs(node.expressions(), comparison)
        if isinstance(node, LogicalGate) and comparison.join.one_sided:
            used.append(Summary("ref"))  # It counts the elements that the gate saw.
        node = node.input
    return tuple(dict.fromkeys(used))


def plain_aggregations(comparison: Comparison) -> tuple[Aggregation, ...]:
    """Return those of one plain pass, after which most refinements of a query need no further read."""
    summaries = [Summary(side) for side in comparison.join.sides]
    return (*_needs(map(ast.Name, plain_metrics(comparison)), comparison), *summaries)


def _needs(expressions: Iterable[ast.Node], comparison: Comparison) -> list[Aggregation]:
    needed: list[Aggregation] = []
    for node in (node for expression in expressions for node in ast.walk(expression)):
        if isinstance(node, ast.Name | ast.Call):
            needed += column_needs(node, comparison)
    return needed


def column_needs(node: ast.Name | ast.Call, comparison: Comparison) -> Iterable[Aggregation]:
    side, name = ("ref", name_of(node)) if comparison.join.one_sided else split_side(name_of(node))
    metric = (STATS_METRICS if side else DIFF_METRICS).get(name)
    if metric is None or (isinstance(node, ast.Call) and node.function in AGGREGATES):
        return []
    written = node.arguments if isinstance(node, ast.Call) else ()
    if len(written) != len(metric.arguments):
        return []  # It is an alias, or a mistake that evaluating it names.
    arguments = [float(values.number(value, key)) for value, key in zip(written, metric.arguments)]
    return metric.needs(side or comparison.options.differences, *arguments)
