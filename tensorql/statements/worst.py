"""`worst`: the elements with the largest error."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorql.aggregations.batch import exact_value
from tensorql.aggregations.results import DIFFERS, NONFINITE
from tensorql.core.boxes import unravel
from tensorql.core.dtypes import DTYPES
from tensorql.core.errors import TensorQLError
from tensorql.core.units import counted
from tensorql.execution.element_filter import FilteredTopK
from tensorql.execution.operators import Operator, Runtime
from tensorql.execution.summary import broken_warnings
from tensorql.expr.columns import TableColumns
from tensorql.expr.evaluate import condition
from tensorql.expr.headings import columns_in, conjuncts
from tensorql.expr.relation import Relation
from tensorql.expr.vector import Kind
from tensorql.language import ast as n
from tensorql.language.unparse import unparse
from tensorql.planner.binder import Binder
from tensorql.planner.clauses import TABLE_CLAUSES, accept_only, add_clauses, limit_of, resolve_aliases
from tensorql.planner.comparison import Comparison
from tensorql.planner.nodes import (
    LogicalAggregate,
    PlanNode,
)
from tensorql.planner.options import DIFF_OPTIONS
from tensorql.planner.rules import replace_aggregate

MAX_ELEMENTS = 100_000
_DEFAULT_ELEMENTS = 10
_ELEMENT_KINDS: dict[str, Kind] = {
    "index": "list",
    "ref_value": "number",
    "act_value": "number",
    "abs_err": "number",
}


def bind(statement: n.Statement, binder: Binder) -> PlanNode:
    accept_only(statement, ("where", "with", "allow", "group by", *TABLE_CLAUSES))
    rows, clauses, limit = (
        binder.comparison(statement, DIFF_OPTIONS),
        statement.clauses,
        limit_of(statement.clauses),
    )
    count = _DEFAULT_ELEMENTS if limit is None else limit
    if count > MAX_ELEMENTS:
        raise TensorQLError(f"worst lists at most {MAX_ELEMENTS:,} elements", clauses.written["limit"])
    columns = {*rows.comparison.join.identifier_kinds, *_ELEMENT_KINDS}
    before_limit = [
        test for test in conjuncts(resolve_aliases(clauses).having) if columns_in(test) <= columns
    ]
    root = add_clauses(LogicalTopK(LogicalAggregate(rows, ()), count, tuple(before_limit)), clauses)
    top = _top_k(rows.comparison, count, before_limit)
    return replace_aggregate(root, aggregations=(rows.comparison.options.differences, top))


def _top_k(comparison: Comparison, count: int, predicates: Sequence[n.Node]) -> FilteredTopK:
    join, every_row = comparison.join, np.arange(len(comparison.join))
    wanted = np.isin(every_row, comparison.rows)
    if not predicates:
        return FilteredTopK(max(1, count), wanted)
    tensors, of_elements = TableColumns.of(join.identifiers(every_row), join.identifier_kinds), []
    for predicate in predicates:
        if columns_in(predicate) <= set(tensors.names()):
            wanted &= condition(predicate, tensors).may_hold
        else:
            of_elements.append(predicate)
    if not of_elements:
        return FilteredTopK(max(1, count), wanted)
    return FilteredTopK(max(1, count), wanted, tuple(of_elements), tensors, join.catalog.shape)


@dataclass(frozen=True, eq=False)
class LogicalTopK(Operator):
    input: LogicalAggregate
    count: int
    predicates: tuple[n.Node, ...]
    """The parts of `having` that the scan applies."""

    @property
    def _kinds(self) -> dict[str, Kind]:
        return self.input.comparison.join.identifier_kinds | _ELEMENT_KINDS

    def describe(self) -> str:
        having = f" having {' and '.join(map(unparse, self.predicates))}" if self.predicates else ""
        return f"TopK {counted(self.count, 'element')}{having}"

    def empty(self) -> Relation:
        return Relation.of(TableColumns.of({}, self._kinds))

    def produce(self, runtime: Runtime) -> Relation:
        comparison, results, top = (
            self.input.comparison,
            runtime.aggregate().results,
            self.input.aggregations[-1],
        )
        assert isinstance(top, FilteredTopK)
        state, facts = results.source(top), results.facts
        state = state.take(top.ranking(state)[: self.count])
        table = comparison.join.identifiers(comparison.rows[state.ids])
        table |= {name: [] for name in _ELEMENT_KINDS}
        for at, (unmatched, error, position, *parts) in zip(state.ids.tolist(), state.data.tolist()):
            ref = exact_value(parts[0], parts[1], DTYPES[facts.ref_dtype[at]])
            act = exact_value(parts[2], parts[3], DTYPES[facts.act_dtype[at]])
            table["index"].append(unravel(int(position), facts.shape[at]))
            table["ref_value"].append(ref)
            table["act_value"].append(act)
            table["abs_err"].append(abs(act - ref) if unmatched else error)
        runtime.answer.summary = {"selected": len(comparison.selected), "complete": True}
        runtime.answer.warnings += broken_warnings(comparison, comparison, results)
        statuses = np.where(top.fields(state.data)["unmatched"], NONFINITE, DIFFERS)
        return Relation.of(TableColumns.of(table, self._kinds, statuses, len(statuses)))
