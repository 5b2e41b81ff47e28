"""`stats` and `diff` both give a row of metrics for each tensor."""

from __future__ import annotations

from collections.abc import Sequence

from tensorql.expr.catalog_columns import every_catalog_column
from tensorql.expr.headings import names
from tensorql.language import ast
from tensorql.planner.clauses import TABLE_CLAUSES, add_clauses
from tensorql.planner.comparison import Comparison
from tensorql.planner.needs import plain_aggregations, plain_metrics, used_aggregations
from tensorql.planner.nodes import GroupKeys, LogicalMetrics, PlanNode
from tensorql.planner.rules import replace_aggregate

METRIC_CLAUSES = ("where", "with", "per axis", "group by", "expect", *TABLE_CLAUSES)


def add_metric_clauses(source: LogicalMetrics, clauses: ast.Clauses) -> PlanNode:
    """The scan gathers what the clauses name, and the rest of a plain pass until the optimiser drops that."""
    root = add_clauses(source, clauses)
    comparison = source.input.comparison
    used = used_aggregations(root, comparison)
    comparison.request(used)  # Refuses a metric that cannot be taken per axis.
    aggregations = tuple(dict.fromkeys([*used, *plain_aggregations(comparison)]))
    return replace_aggregate(root, aggregations=aggregations)


def metric_columns(comparison: Comparison, keys: GroupKeys, shown: Sequence[str] | None) -> list[ast.Node]:
    """Return what identifies a row, and then the metrics that are `shown`. None gives those of `select *`."""
    status = [] if comparison.join.one_sided else ["status"]
    index = ["index"] if comparison.per_axis else []
    metrics = plain_metrics(comparison, keys is not None) if shown is None else shown
    if keys is not None:
        return [*keys, *names("count", *status, *metrics)]
    if shown is None:
        return names(*every_catalog_column(), *index, *status, *metrics)
    return names("name", *comparison.join.coordinates, *index, *status, "dtype", "shape", *metrics)
