"""`watch`: statistics and step-to-step changes in one scan, held against thresholds."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tensorql.aggregations import diff_metrics, stats_metrics
from tensorql.aggregations.batch import SideName
from tensorql.aggregations.differences import Details
from tensorql.aggregations.registry import STATS_METRICS
from tensorql.aggregations.results import EQUAL, UNCHECKED, AggregateResults
from tensorql.core.answer import Answer
from tensorql.core.catalog import NULL
from tensorql.core.dtypes import Array
from tensorql.expr.columns import TableColumns
from tensorql.expr.gate import presented
from tensorql.expr.join import across, alone
from tensorql.expr.vector import Kind
from tensorql.language.ast import Statement
from tensorql.planner import watchpoints as w
from tensorql.planner.binder import Context
from tensorql.planner.clauses import TABLE_CLAUSES, TablePresentation
from tensorql.planner.comparison import Comparison
from tensorql.planner.options import Options
from tensorql.statements import measuring
from tensorql.statements.prepared import Prepared, accept_only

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
_RANGE_ENDS = {"range_start_inclusive": -np.inf, "range_end_inclusive": np.inf}

_QUANTITIES: dict[str, Callable[[AggregateResults, SideName, w.Watchpoint], Array]] = {
    "n_nonfinite": lambda m, side, _: stats_metrics.count("n_nan", "n_posinf", "n_neginf")(m, side),
    "abs_mean_update_ratio": lambda m, *_: diff_metrics.update_ratio(m),
    "n_changed": lambda m, _, point: m.fields(Details((point.parameters["atol"], point.parameters["rtol"])))[
        "n_mismatch"
    ],
    "range_percentage": lambda m, side, point: stats_metrics.range_pct(
        m, side, *(point.parameters.get(key, default) for key, default in _RANGE_ENDS.items())
    ),
}


def prepare(statement: Statement, context: Context) -> Prepared:
    accept_only(statement, ("where", "group by", "expect", *TABLE_CLAUSES))
    points = [w.bind_watchpoint(node, number) for number, node in enumerate(statement.watchpoints, 1)]
    snapshot, changes = (
        context.snapshot(statement.snapshots[0]),
        any(p.condition.across_steps for p in points),
    )
    join = across(snapshot, "step", with_first=True) if changes else alone(snapshot)
    comparison = Comparison.bind(join, statement.clauses, Options(), context.warnings)
    comparison = comparison.only(comparison.rows[join.act_rows[comparison.rows] != NULL])
    presentation = TablePresentation.bind(statement.clauses, _COLUMNS)
    nothing = comparison.only(comparison.rows[:0])
    aggregations = measuring.reducers_used(
        nothing, lambda measured: _answer(nothing, measured, points, presentation)
    )

    def run() -> Answer:
        with np.errstate(all="ignore"):
            return _answer(
                comparison,
                measuring.measured(context.scanner, comparison, aggregations),
                points,
                presentation,
            )

    return Prepared(
        run,
        lambda: measuring.price(context.scanner, [(comparison, aggregations)]),
        announce=lambda: context.scanner.announced.append(measuring.request_for(comparison, aggregations)),
    )


def _answer(
    comparison: Comparison, measured: AggregateResults, points: list[w.Watchpoint], bound: TablePresentation
) -> Answer:
    join, side = comparison.join, _current(comparison)
    catalog = join.act.catalog.take(join.act_rows[comparison.rows])
    hits = sorted(
        (hit for point in points for hit in _hits(comparison, measured, point)), key=lambda hit: hit[:2]
    )
    places = [[None if value == NULL else value for value in catalog.column(key).tolist()] for key in _PLACE]
    rows = [(catalog.name[at], *(place[at] for place in places), *rest) for at, *rest in hits]
    table = {name: [row[at] for row in rows] for at, name in enumerate(_COLUMNS)}
    statuses, n_seen = np.where(table["error_code"], UNCHECKED, EQUAL), stats_metrics.n_seen(measured, side)
    answer = presented("watch", bound.presentation, TableColumns(table, _COLUMNS, statuses, n_seen.sum()))
    nodes = catalog.column("node")
    answer.summary = {
        "selected": len(comparison.rows),
        "watchpoints": [
            {
                "id": p.id,
                "condition": p.name,
                "condition_id": p.condition.id,
                "parameters": dict(p.parameters),
            }
            for p in points
        ],
        "nodes": {catalog.name[at]: nodes[at] for at, *_ in hits if nodes[at] is not None},
        "pinned": dict(catalog.pinned),
        "complete": True,
    }
    return answer


def _current(comparison: Comparison) -> SideName:
    return "ref" if comparison.join.one_sided else "act"


def _error_codes(comparison: Comparison, measured: AggregateResults, condition: w.Condition) -> Array:
    side = _current(comparison)
    codes: Array = w.UNREADABLE * ~comparison.has_values(side)
    if condition.judges_nonfinite:
        return codes
    sides: list[SideName] = [side, "ref"] if condition.across_steps else [side]
    for statistic, bit in (("n_nan", w.NAN_PRESENT), ("n_inf", w.INF_PRESENT)):
        codes |= bit * np.any([STATS_METRICS[statistic].compute(measured, one) > 0 for one in sides], axis=0)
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
        if check.quantity in _QUANTITIES:
            actual = _QUANTITIES[check.quantity](measured, side, point)
        else:
            actual = STATS_METRICS[_STATISTICS.get(check.quantity, check.quantity)].compute(measured, side)
        threshold = check.threshold if check.parameter else None
        for at in np.flatnonzero(judged & check.compare(actual, check.threshold)).tolist():
            yield at, point.id, point.name, check.parameter, threshold, True, float(actual[at]), 0
