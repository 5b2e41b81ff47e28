"""`watch` holds statistics and step-to-step changes against thresholds, in one scan."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from tensorql.aggregations import diff_metrics, stats_metrics
from tensorql.aggregations.aggregation import Aggregation
from tensorql.aggregations.batch import SideName
from tensorql.aggregations.differences import Details
from tensorql.aggregations.registry import STATS_METRICS
from tensorql.aggregations.results import AggregateResults
from tensorql.aggregations.scale import ratio
from tensorql.aggregations.summary import InRange, Summary
from tensorql.answer.summary import AnswerSummary, Watched
from tensorql.core.catalog import NULL, Catalog
from tensorql.core.dtypes import Array
from tensorql.core.errors import some_of
from tensorql.core.records import dataclass
from tensorql.core.statuses import EQUAL, MISSING, UNCHECKED
from tensorql.execution.operators import Operator, Runtime
from tensorql.expr.vector import Kind
from tensorql.language import ast
from tensorql.planner import watchpoints
from tensorql.planner.binder import Binder
from tensorql.planner.clauses import TABLE_CLAUSES, accept_only, add_clauses
from tensorql.planner.comparison import Comparison
from tensorql.planner.nodes import LogicalAggregate, PlanNode
from tensorql.planner.options import read_options
from tensorql.relational.columns import TableColumns
from tensorql.relational.join import across
from tensorql.relational.relation import Relation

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

_PER_HIT = 400

Doubt = tuple[str, Array]
"""A doubt is what a condition does not see, with flags for the rows in which that leaves `hit` unknown."""


@dataclass(frozen=True)
class _Hit:
    """A hit is a row of the scan, with the columns from `watchpoint_id` on."""

    row: int
    watchpoint_id: int
    condition: str
    parameter: str | None = None
    value: float | None = None
    hit: bool | None = None
    actual_value: float | None = None
    error_code: int = 0
    doubt: str | None = None


def bind(statement: ast.Statement, binder: Binder) -> PlanNode:
    accept_only(statement, ("where", "with", "group by", "expect", *TABLE_CLAUSES))
    points = tuple(
        watchpoints.bind_watchpoint(node, number) for number, node in enumerate(statement.watchpoints, 1)
    )
    joined = binder.join(statement)
    if any(point.condition.across_steps for point in points):
        joined = replace(joined, join=across(joined.join.ref, "step", with_first=True), across="step")
    rows = binder.rows(joined, statement.clauses, read_options(statement.clauses.options, ("strict",)))
    if statement.clauses.expect is None:
        rows = replace(rows, comparison=_without_lone_absences(rows.comparison, binder.warnings))
    needs = dict.fromkeys(aggregation for point in points for aggregation in _needs(rows.comparison, point))
    scan = LogicalAggregate(rows, tuple(needs))
    return add_clauses(LogicalWatch(scan, points, statement.clauses.expect is not None), statement.clauses)


@dataclass(frozen=True, eq=False)
class LogicalWatch(Operator):
    input: LogicalAggregate
    points: tuple[watchpoints.Watchpoint, ...]
    is_gate: bool

    @property
    def _kinds(self) -> dict[str, Kind]:
        has_runs = "run" in self.input.comparison.join.coordinates
        return {"name": "text", "run": "text", **_COLUMNS} if has_runs else _COLUMNS

    def describe(self) -> str:
        return f"Watch {', '.join(point.name for point in self.points)}"

    def empty(self) -> Relation:
        return Relation.of(TableColumns.of({}, self._kinds))

    def most_rows(self) -> int:
        return len(self.input.comparison.rows) * sum(max(1, len(point.checks)) for point in self.points)

    def own_memory(self) -> int:
        return _PER_HIT * self.most_rows()

    def produce(self, runtime: Runtime) -> Relation:
        comparison = self.input.comparison
        results = runtime.aggregate().results
        catalog = _watched(comparison)
        hits = [hit for point in self.points for hit in _hits(comparison, results, point)]
        unwatched = [
            _Hit(at, self.points[0].id, self.points[0].name, doubt=doubt)
            for doubt, flags in _unwatched(results, _current(comparison), self.points)
            for at in np.flatnonzero(flags).tolist()
        ]
        runtime.answer.warnings += _doubt_warnings(catalog, [*hits, *unwatched])
        if self.is_gate:
            hits += unwatched
        hits.sort(key=lambda hit: (hit.row, hit.watchpoint_id))
        rows = [hit.row for hit in hits]
        table = {"name": catalog.name[rows].tolist(), "run": catalog.column("run")[rows].tolist()}
        for key in _PLACE:
            table[key] = [None if value == NULL else value for value in catalog.column(key)[rows].tolist()]
        table |= {key: [getattr(hit, key) for hit in hits] for key in _COLUMNS if key not in table}
        nodes = catalog.column("node")
        watched = Watched(
            watchpoints=[_described(point) for point in self.points],
            nodes={catalog.name[at]: nodes[at] for at in rows if nodes[at] is not None},
            pinned=dict(catalog.pinned),
        )
        runtime.answer.summary = AnswerSummary(len(comparison.rows), watched=watched, complete=True)
        codes = np.array(table["error_code"], np.int64)
        statuses = np.select([codes == watchpoints.VANISHED, codes != 0], [MISSING, UNCHECKED], EQUAL)
        n_seen = stats_metrics.n_seen(results, _current(comparison)).sum()
        columns = TableColumns.of(table, self._kinds, statuses, n_seen)
        doubts = dict.fromkeys(hit.doubt for hit in hits if hit.doubt)
        unseen = [("hit", doubt, np.array([hit.doubt == doubt for hit in hits])) for doubt in doubts]
        return Relation.of(replace(columns, unseen=unseen).with_unknown("actual_value").with_unknown("hit"))


def _doubt_warnings(catalog: Catalog, hits: Sequence[_Hit]) -> list[str]:
    labels: dict[str, list[str]] = {}
    for hit in hits:
        if hit.doubt:
            labels.setdefault(hit.doubt, []).append(catalog.label(hit.row))
    return [f"in {some_of(named)}, {doubt}" for doubt, named in labels.items()]


def _without_lone_absences(comparison: Comparison, warnings: list[str]) -> Comparison:
    """As in MindSpore, a tensor that a step lacks has no row, unless its rank has nothing at that step."""
    join = comparison.join
    rows = comparison.rows
    absent = join.act_rows == NULL
    if not absent[rows].any():
        return comparison
    places = list(zip(*(column.tolist() for column in join.coordinates.values())))
    occupied = set(compress(places, ~absent))
    lone = absent[rows] & np.array([places[row] in occupied for row in rows.tolist()])
    if lone.any():
        labels = [join.catalog.label(row) for row in rows[lone].tolist()]
        warnings.append(f"missing, although the step before has them: {some_of(labels)}")
    return comparison.only(rows[~lone])


def _watched(comparison: Comparison) -> Catalog:
    """Return the tensor of each row.

    One that has vanished is the step before's, at the step that lacks it.
    """
    join = comparison.join
    rows = comparison.rows
    own = np.where(join.act_rows[rows] == NULL, join.ref_rows[rows], join.act_rows[rows])
    coordinates = {key: column[rows] for key, column in join.coordinates.items()}
    return join.act.catalog.take(own).with_columns(**coordinates)


def _doubt(
    measured: AggregateResults, point: watchpoints.Watchpoint, check: watchpoints.Check
) -> Doubt | None:
    """Find the rows in which a constant of MindSpore's rule decides the outcome, and not the values."""
    if check.quantity == "n_changed" and "atol" not in point.written:
        changed = measured.fields(_changes(point))["n_mismatch"] > 0
        beyond_rtol = measured.fields(_relative(point))["n_mismatch"] > 0
        return (
            f"{point.name} does not see changes below its atol; {point.name}(atol=0) does",
            beyond_rtol & ~changed,
        )
    if check.quantity == "abs_mean_update_ratio":
        floored = diff_metrics.update_ratio(measured)
        true = ratio(diff_metrics.mean_abs(measured), measured.mean("sum_abs_r", "r"))
        disagree = check.compare(floored, check.threshold) != check.compare(true, check.threshold)
        return (
            f"{point.name} understates changes in values near 1e-9; rel_l2 in 'diff … across step' sees them",
            disagree,
        )
    return None


def _unwatched(
    measured: AggregateResults, side: SideName, points: Sequence[watchpoints.Watchpoint]
) -> Iterator[Doubt]:
    """Yield the NaN and overflows that no point reports. Attention masks hold -inf on purpose."""
    counts = measured.fields(Summary(side))
    has_nan = counts["n_nan"] > 0
    conditions = {point.name for point in points}
    if conditions == {"has_inf"}:
        has_inf = counts["n_posinf"] + counts["n_neginf"] > 0
        yield "has_inf does not see NaN; general_overflow does", has_nan & ~has_inf
    if conditions == {"has_nan"}:
        overflowed = (counts["n_posinf"] > 0) & ~measured.facts.is_value
        yield "has_nan does not see infinities; general_overflow does", overflowed & ~has_nan


def _described(point: watchpoints.Watchpoint) -> dict[str, object]:
    return {
        "id": point.id,
        "condition": point.name,
        "condition_id": point.condition.id,
        "parameters": dict(point.parameters),
    }


def _needs(comparison: Comparison, point: watchpoints.Watchpoint) -> Iterator[Aggregation]:
    side = _current(comparison)
    differences = comparison.options.differences
    yield Summary(side)
    if point.condition.across_steps:
        yield Summary("ref")
    for check in point.checks:
        match check.quantity:
            case "abs_mean_update_ratio":
                yield from (differences, differences.details)
            case "n_changed":
                yield from (_changes(point), _relative(point))
            case "range_percentage":
                yield InRange(side, *_range(point))


def _quantity(name: str, measured: AggregateResults, side: SideName, point: watchpoints.Watchpoint) -> Array:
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


def _changes(point: watchpoints.Watchpoint) -> Details:
    return Details((point.parameters["atol"], point.parameters["rtol"]))


def _relative(point: watchpoints.Watchpoint) -> Details:
    return Details((0.0, point.parameters["rtol"]))


def _range(point: watchpoints.Watchpoint) -> tuple[float, float]:
    given = point.parameters
    return given.get("range_start_inclusive", -np.inf), given.get("range_end_inclusive", np.inf)


def _current(comparison: Comparison) -> SideName:
    return "ref" if comparison.join.one_sided else "act"


def _error_codes(
    comparison: Comparison, measured: AggregateResults, condition: watchpoints.Condition
) -> Array:
    side = _current(comparison)
    codes: Array = watchpoints.UNREADABLE * ~comparison.has_values(side)
    vanished = measured.facts.status == MISSING
    if condition.judges_nonfinite:
        return np.where(vanished, watchpoints.VANISHED, codes)
    sides: list[SideName] = [side, "ref"] if condition.across_steps else [side]
    for statistic, bit in (("n_nan", watchpoints.NAN_PRESENT), ("n_inf", watchpoints.INF_PRESENT)):
        codes |= bit * np.any([STATS_METRICS[statistic].finalize(measured, one) > 0 for one in sides], axis=0)
    codes |= watchpoints.NO_PREVIOUS_STEP * (condition.across_steps & (measured.facts.status != EQUAL))
    return np.where(vanished, watchpoints.VANISHED, codes)


def _hits(
    comparison: Comparison, measured: AggregateResults, point: watchpoints.Watchpoint
) -> Iterator[_Hit]:
    codes = _error_codes(comparison, measured, point.condition)
    side = _current(comparison)
    for at in np.flatnonzero(codes).tolist():
        yield _Hit(at, point.id, point.name, hit=False, error_code=int(codes[at]))
    judged = (codes == 0) & (stats_metrics.n_seen(measured, side) > 0)
    for check in point.checks:
        actual = _quantity(check.quantity, measured, side, point)
        hits = check.compare(actual, check.threshold)
        doubt, doubted = _doubt(measured, point, check) or (None, np.zeros_like(hits))
        for at in np.flatnonzero(judged & (hits | doubted)).tolist():
            yield _Hit(
                at,
                point.id,
                point.name,
                check.parameter,
                value=check.threshold if check.parameter else None,
                hit=None if doubted[at] else True,
                actual_value=float(actual[at]) if hits[at] else None,
                doubt=doubt if doubted[at] else None,
            )
