"""`watch`: statistics and step-to-step changes in one scan, held against thresholds."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensorql.aggregations import diff_metrics, stats_metrics
from tensorql.aggregations.aggregation import Aggregation
from tensorql.aggregations.batch import SideName
from tensorql.aggregations.differences import Details
from tensorql.aggregations.registry import STATS_METRICS
from tensorql.aggregations.results import EQUAL, UNCHECKED, AggregateResults
from tensorql.aggregations.summary import InRange, Summary
from tensorql.core.catalog import NULL
from tensorql.core.dtypes import Array
from tensorql.execution.operators import Operator, Runtime
from tensorql.expr.columns import TableColumns
from tensorql.expr.join import across
from tensorql.expr.relation import Relation
from tensorql.expr.vector import Kind
from tensorql.language import ast as n
from tensorql.planner import watchpoints as w
from tensorql.planner.binder import Binder
from tensorql.planner.clauses import TABLE_CLAUSES, accept_only, add_clauses
from tensorql.planner.comparison import Comparison
from tensorql.planner.nodes import (
    LogicalAggregate,
    LogicalJoin,
    PlanNode,
)
from tensorql.planner.options import Options

_PLACE = ("step", "rank", "graph", "slot")
_COLUMNS: dict[str, Kind] = {
    "name": "text",
    **dict.fromkeys((*_PLACE, "watchpoint_id"), "number"),
    "condition": "text",
    "parameter": "text",
    "value": "number",
    "hit": "truth",
    "actual_value": "number",
    "error_code": "number",
}
_STATISTICS = {"max_min": "range", "sd": "std", "zero_percentage": "zero_pct"}


def bind(statement: n.Statement, binder: Binder) -> PlanNode:
    accept_only(statement, ("where", "group by", "expect", *TABLE_CLAUSES))
    points = tuple(w.bind_watchpoint(node, number) for number, node in enumerate(statement.watchpoints, 1))
    joined = binder.join(statement)
    if any(point.condition.across_steps for point in points):
        joined = LogicalJoin(joined.sources, across(joined.join.ref, "step", with_first=True), "step")
    rows = binder.rows(joined, statement.clauses, Options())
    present = rows.comparison.only(rows.comparison.rows[joined.join.act_rows[rows.comparison.rows] != NULL])
    needs = dict.fromkeys(aggregation for point in points for aggregation in _needs(present, point))
    scan = LogicalAggregate(replace(rows, comparison=present), tuple(needs))
    return add_clauses(LogicalWatch(scan, points), statement.clauses)


@dataclass(frozen=True, eq=False)
class LogicalWatch(Operator):
    input: LogicalAggregate
    points: tuple[w.Watchpoint, ...]

    @property
    def _kinds(self) -> dict[str, Kind]:
        has_runs = "run" in self.input.comparison.join.coordinates
        return {"name": "text", "run": "text", **_COLUMNS} if has_runs else _COLUMNS

    def describe(self) -> str:
        return f"Watch {', '.join(point.name for point in self.points)}"

    def empty(self) -> Relation:
        return Relation.of(TableColumns.of({}, self._kinds))

    def produce(self, runtime: Runtime) -> Relation:
        comparison, results = self.input.comparison, runtime.aggregate().results
        catalog = comparison.join.act.catalog.take(comparison.join.act_rows[comparison.rows])
        hits = [hit for point in self.points for hit in _hits(comparison, results, point)]
        hits.sort(key=lambda hit: hit[:2])
        places = [
            [None if value == NULL else value for value in catalog.column(key).tolist()] for key in _PLACE
        ]
        rows = [(catalog.name[at], *(place[at] for place in places), *rest) for at, *rest in hits]
        table = {name: [row[at] for row in rows] for at, name in enumerate(_COLUMNS)}
        table["run"] = catalog.column("run")[[at for at, *_ in hits]].tolist()
        nodes = catalog.column("node")
        runtime.answer.summary = {
            "selected": len(comparison.rows),
            "watchpoints": [_described(point) for point in self.points],
            "nodes": {catalog.name[at]: nodes[at] for at, *_ in hits if nodes[at] is not None},
            "pinned": dict(catalog.pinned),
            "complete": True,
        }
        statuses = np.where(table["error_code"], UNCHECKED, EQUAL)
        n_seen = stats_metrics.n_seen(results, _current(comparison)).sum()
        return Relation.of(TableColumns.of(table, self._kinds, statuses, n_seen).with_unknown("actual_value"))


def _described(point: w.Watchpoint) -> dict[str, object]:
    return {
        "id": point.id,
        "condition": point.name,
        "condition_id": point.condition.id,
        "parameters": dict(point.parameters),
    }


def _needs(comparison: Comparison, point: w.Watchpoint) -> Iterator[Aggregation]:
    side, differences = _current(comparison), comparison.options.differences
    yield Summary(side)
    if point.condition.across_steps:
        yield Summary("ref")
    for check in point.checks:
        match check.quantity:
            case "abs_mean_update_ratio":
                yield from (differences, differences.details)
            case "n_changed":
                yield _changes(point)
            case "range_percentage":
                yield InRange(side, *_range(point))


def _quantity(name: str, measured: AggregateResults, side: SideName, point: w.Watchpoint) -> Array:
    match name:
        case "n_nonfinite":
            return stats_metrics.count("n_nan", "n_posinf", "n_neginf")(measured, side)
        case "abs_mean_update_ratio":
            return diff_metrics.update_ratio(measured)
        case "n_changed":
            return measured.fields(_changes(point))["n_mismatch"]
        case "range_percentage":
            return stats_metrics.range_pct(measured, side, *_range(point))
    return STATS_METRICS[_STATISTICS.get(name, name)].finalize(measured, side)


def _changes(point: w.Watchpoint) -> Details:
    return Details((point.parameters["atol"], point.parameters["rtol"]))


def _range(point: w.Watchpoint) -> tuple[float, float]:
    given = point.parameters
    return given.get("range_start_inclusive", -np.inf), given.get("range_end_inclusive", np.inf)


def _current(comparison: Comparison) -> SideName:
    return "ref" if comparison.join.one_sided else "act"


def _error_codes(comparison: Comparison, measured: AggregateResults, condition: w.Condition) -> Array:
    side = _current(comparison)
    codes: Array = w.UNREADABLE * ~comparison.has_values(side)
    if condition.judges_nonfinite:
        return codes
    sides: list[SideName] = [side, "ref"] if condition.across_steps else [side]
    for statistic, bit in (("n_nan", w.NAN_PRESENT), ("n_inf", w.INF_PRESENT)):
        codes |= bit * np.any([STATS_METRICS[statistic].finalize(measured, one) > 0 for one in sides], axis=0)
    return codes | w.NO_PREVIOUS_STEP * (condition.across_steps & (measured.facts.status != EQUAL))  # type: ignore[no-any-return]


def _hits(
    comparison: Comparison, measured: AggregateResults, point: w.Watchpoint
) -> Iterator[tuple[Any, ...]]:
    """The result row, and the columns from `watchpoint_id` on."""
    codes, side = _error_codes(comparison, measured, point.condition), _current(comparison)
    for at in np.flatnonzero(codes).tolist():
        yield at, point.id, point.name, None, None, False, None, int(codes[at])
    judged = (codes == 0) & (stats_metrics.n_seen(measured, side) > 0)
    for check in point.checks:
        actual = _quantity(check.quantity, measured, side, point)
        threshold = check.threshold if check.parameter else None
        for at in np.flatnonzero(judged & check.compare(actual, check.threshold)).tolist():
            yield at, point.id, point.name, check.parameter, threshold, True, float(actual[at]), 0
