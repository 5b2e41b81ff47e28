"""`worst` gives a row for each differing element, the largest error first."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tensorql.aggregations.aggregation import AggregateState
from tensorql.aggregations.batch import exact_value
from tensorql.aggregations.results import AggregateResults
from tensorql.answer.summary import AnswerSummary
from tensorql.core.boxes import unravel
from tensorql.core.dtypes import DTYPES
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.core.statuses import DIFFERS, NONFINITE
from tensorql.core.units import counted
from tensorql.execution.operators import Operator, Runtime
from tensorql.execution.physical import CostEstimate
from tensorql.execution.scan.element_columns import TensorFacts
from tensorql.execution.scan.elements import ElementChoice, ElementCount, FirstElements
from tensorql.execution.scan.scanner import Scanner
from tensorql.expr.evaluate import condition
from tensorql.expr.headings import columns_in, conjuncts
from tensorql.expr.vector import Kind
from tensorql.language import ast
from tensorql.language.unparse import unparse, unparse_source
from tensorql.planner.binder import Binder
from tensorql.planner.clauses import (
    TABLE_CLAUSES,
    accept_only,
    add_clauses,
    limit_of,
    resolve_aliases,
    split_where,
)
from tensorql.planner.comparison import Comparison
from tensorql.planner.footprint import MAX_WORST_ELEMENTS
from tensorql.planner.nodes import LogicalAggregate, PlanNode
from tensorql.planner.options import DIFF_OPTIONS
from tensorql.planner.rules import replace_aggregate
from tensorql.relational.columns import TableColumns
from tensorql.relational.relation import Relation
from tensorql.statements.shared.summary import broken_warnings

_DEFAULT_ELEMENTS = 10
_ELEMENT_KINDS: dict[str, Kind] = {
    "index": "list",
    "ref_value": "number",
    "act_value": "number",
    "abs_err": "number",
}


def bind(statement: ast.Statement, binder: Binder) -> PlanNode:
    accept_only(statement, ("where", "with", "allow", "group by", *TABLE_CLAUSES))
    if statement.clauses.group_by is not None:
        return _bind_grouped(statement, binder)
    rows = binder.comparison(statement, DIFF_OPTIONS)
    clauses = resolve_aliases(statement.clauses)
    limit = limit_of(clauses)
    count = _DEFAULT_ELEMENTS if limit is None else limit
    if count > MAX_WORST_ELEMENTS:
        raise TensorQLError(f"worst lists at most {MAX_WORST_ELEMENTS:,} elements", clauses.written["limit"])
    predicates = tuple(conjuncts(clauses.having))
    root = add_clauses(LogicalTopK(LogicalAggregate(rows, ()), predicates, count), statement.clauses)
    choice = _choice(rows.comparison, predicates, clauses.order_by)
    first = FirstElements(count + 1, choice)  # One more tells whether the answer was cut.
    return replace_aggregate(root, aggregations=(rows.comparison.options.differences, first))


def _bind_grouped(statement: ast.Statement, binder: Binder) -> PlanNode:
    """`where` is the only filter that comes before the groups, so it may also look at elements."""
    of_catalog, predicates = split_where(statement.clauses.where)
    of_tensors = replace(statement, clauses=replace(statement.clauses, where=of_catalog))
    rows = binder.comparison(of_tensors, DIFF_OPTIONS)
    sides = " ".join(map(unparse_source, statement.snapshots))
    source = LogicalEveryElement(LogicalAggregate(rows, ()), tuple(predicates), sides)
    for predicate in predicates:
        source.empty().filter(predicate)  # A mistake surfaces here, before a read.
    count = ElementCount(_choice(rows.comparison, predicates, ()))
    root = add_clauses(source, statement.clauses)
    return replace_aggregate(root, aggregations=(rows.comparison.options.differences, count))


def _choice(
    comparison: Comparison, predicates: Sequence[ast.Node], orderings: tuple[ast.Ordering, ...]
) -> ElementChoice:
    join = comparison.join
    every_row = np.arange(len(join))
    wanted = np.isin(every_row, comparison.rows)
    if not predicates and not orderings:
        return ElementChoice(wanted)
    identifiers = TableColumns.of(join.identifiers(every_row), join.identifier_kinds)
    of_elements = []
    for predicate in predicates:
        if columns_in(predicate) <= set(identifiers.names()):
            wanted &= condition(predicate, identifiers).may_hold
        else:
            of_elements.append(predicate)
    if not of_elements and not orderings:
        return ElementChoice(wanted)
    is_complex = np.array([dtype.name.startswith("complex") for dtype in DTYPES])
    of_sides = (is_complex[join.dtype_codes("ref")], is_complex[join.dtype_codes("act")])
    tensors = TensorFacts(identifiers, join.catalog.shape, of_sides)
    return ElementChoice(wanted, tuple(of_elements), orderings, tensors)


@dataclass(frozen=True, eq=False)
class LogicalElements(Operator):
    input: LogicalAggregate
    predicates: tuple[ast.Node, ...]
    """`predicates` holds the conditions that the scan applies."""

    @property
    def _kinds(self) -> dict[str, Kind]:
        return self.input.comparison.join.identifier_kinds | _ELEMENT_KINDS

    def _filter_text(self, keyword: str) -> str:
        return f" {keyword} {' and '.join(map(unparse, self.predicates))}" if self.predicates else ""

    def empty(self) -> Relation:
        return Relation.of(TableColumns.of({}, self._kinds))

    def _summarise(self, runtime: Runtime, results: AggregateResults, complete: bool) -> None:
        comparison = self.input.comparison
        runtime.answer.summary = AnswerSummary(len(comparison.selected), complete=complete)
        runtime.answer.warnings += broken_warnings(comparison, comparison, results)

    def _relation(self, scanned: Comparison, state: AggregateState) -> Relation:
        """The ids of `state` are rows of the join."""
        join = scanned.join
        ref_dtypes = join.dtype_codes("ref")
        act_dtypes = join.dtype_codes("act")
        table = join.identifiers(state.ids)
        table |= {name: [] for name in _ELEMENT_KINDS}
        for row, (unmatched, error, position, *parts) in zip(state.ids.tolist(), state.data.tolist()):
            ref = exact_value(parts[0], parts[1], DTYPES[ref_dtypes[row]])
            act = exact_value(parts[2], parts[3], DTYPES[act_dtypes[row]])
            table["index"].append(unravel(int(position), join.catalog.shape[row]))
            table["ref_value"].append(ref)
            table["act_value"].append(act)
            table["abs_err"].append(abs(act - ref) if unmatched else error)
        statuses = np.where(state.data[:, FirstElements.FIELDS.index("unmatched")], NONFINITE, DIFFERS)
        return Relation.of(TableColumns.of(table, self._kinds, statuses, len(statuses)))


def _in_order(first: FirstElements, scanned: Comparison, results: AggregateResults) -> AggregateState:
    found = results.source(first)
    state = AggregateState(scanned.rows[found.ids], found.data)
    return state.take(first.ranking(state))


@dataclass(frozen=True, eq=False)
class LogicalTopK(LogicalElements):
    """This node gives the elements that `having`, `order by` and `limit` leave. The scan keeps no others."""

    count: int

    def describe(self) -> str:
        return f"TopK {counted(self.count, 'element')}{self._filter_text('having')}"

    def produce(self, runtime: Runtime) -> Relation:
        comparison = self.input.comparison
        results = runtime.aggregate().results
        first = self.input.aggregations[-1]
        assert isinstance(first, FirstElements)
        state = _in_order(first, comparison, results)
        self._summarise(runtime, results, complete=len(state.ids) <= self.count)
        return self._relation(comparison, state.take(slice(self.count)))


@dataclass(frozen=True, eq=False)
class LogicalEveryElement(LogicalElements):
    """Groups need every element. The plan's scan counts them, and a second lists them if they fit."""

    sides: str
    reads_values = True

    def describe(self) -> str:
        return f"Every differing element{self._filter_text('where')}"

    @property
    def _count(self) -> ElementCount:
        count = self.input.aggregations[-1]
        assert isinstance(count, ElementCount)
        return count

    @property
    def _listing(self) -> FirstElements:
        return FirstElements(MAX_WORST_ELEMENTS, self._count.choice)

    def cost(self, scanner: Scanner) -> CostEstimate:
        return CostEstimate.of(scanner.follow_up(self.input.comparison.request([self._listing])).stages)

    def produce(self, runtime: Runtime) -> Relation:
        comparison = self.input.comparison
        results = runtime.aggregate().results
        counts = results.fields(self._count)["count"]
        if counts.sum() > MAX_WORST_ELEMENTS:
            message = f"worst groups at most {MAX_WORST_ELEMENTS:,} elements, and {counts.sum():,.0f} differ"
            hints = [
                f"try: diff {self.sides} select name, n_diff, max_abs",
                "or leave fewer with 'where', which also takes abs_err",
            ]
            raise TensorQLError(message, hints=hints)
        self._summarise(runtime, results, complete=True)
        differing = comparison.only(comparison.rows[counts > 0])
        listing = self._listing
        listed = runtime.scanner.aggregate(differing, [listing])
        return self._relation(differing, _in_order(listing, differing, listed))
