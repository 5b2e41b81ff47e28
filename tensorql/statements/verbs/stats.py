"""`stats` gives the statistics of each tensor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tensorql.aggregations.summary import Summary, n_nonfinite
from tensorql.core.statuses import NONFINITE
from tensorql.execution.operators import Operator, Runtime
from tensorql.language import ast
from tensorql.planner.binder import Binder
from tensorql.planner.clauses import accept_only
from tensorql.planner.nodes import GroupKeys, LogicalAggregate, LogicalMetrics, PlanNode
from tensorql.planner.options import STATS_OPTIONS
from tensorql.relational.columns import TensorColumns
from tensorql.relational.relation import Relation
from tensorql.statements.shared.metrics import METRIC_CLAUSES, add_metric_clauses, metric_columns
from tensorql.statements.shared.summary import summarise

_SHOWN = ("min", "max", "mean", "std", "n_nan", "n_inf", "zero_pct")


def bind(statement: ast.Statement, binder: Binder) -> PlanNode:
    accept_only(statement, METRIC_CLAUSES)
    scan = LogicalAggregate(binder.comparison(statement, STATS_OPTIONS), ())
    return add_metric_clauses(LogicalStats(scan), statement.clauses)


class LogicalStats(LogicalMetrics, Operator):
    def describe(self) -> str:
        return "Stats"

    def default_columns(self, keys: GroupKeys) -> Sequence[ast.Node]:
        return metric_columns(self.input.comparison, keys, _SHOWN)

    def every_column(self, keys: GroupKeys) -> Sequence[ast.Node]:
        return metric_columns(self.input.comparison, keys, None)

    def produce(self, runtime: Runtime) -> Relation:
        output = runtime.aggregate()
        summarise(runtime.answer, self.input.comparison, output.scanned, output.results, output.n_needed)
        relation = output.relation()
        tensors = relation.columns
        assert isinstance(tensors, TensorColumns)
        if Summary("ref") not in self.input.aggregations or tensors.metrics.finite_only:
            return relation
        is_spoiled = n_nonfinite(tensors.measured.fields(Summary("ref"))) > 0
        return replace(relation, health=np.where(is_spoiled, NONFINITE, tensors.statuses()))
