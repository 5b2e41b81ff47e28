"""`why`: the cause of each difference, and the view that undoes it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from tensorql.core.answer import STATUSES, Table
from tensorql.core.dtypes import Array
from tensorql.diagnose.fixes import joined_fix
from tensorql.diagnose.pipeline import Finding, find_causes
from tensorql.diagnose.verifier import Verifier, outcomes_of
from tensorql.execution.operators import Operator, Runtime
from tensorql.execution.summary import summarise
from tensorql.expr.columns import TableColumns
from tensorql.expr.relation import Relation
from tensorql.expr.vector import Kind
from tensorql.language import ast as n
from tensorql.planner.binder import Binder
from tensorql.planner.clauses import TABLE_CLAUSES, accept_only, add_clauses
from tensorql.planner.nodes import (
    LogicalAggregate,
    PlanNode,
)
from tensorql.planner.options import DIFF_OPTIONS, read_options
from tensorql.planner.strict import added_rows, is_value

_KINDS: dict[str, Kind] = {
    "status": "text",
    "cause": "text",
    "detail": "text",
    "fix": "text",
    "residual": "number",
}


def bind(statement: n.Statement, binder: Binder) -> PlanNode:
    accept_only(statement, ("where", "with", "allow", "group by", "expect", *TABLE_CLAUSES))
    options = read_options(statement.clauses.options, DIFF_OPTIONS)
    rows = binder.rows(binder.join(statement), statement.clauses, options)
    scan = LogicalAggregate(rows, (options.differences, options.differences.details))
    return add_clauses(LogicalDiagnose(scan), statement.clauses)


@dataclass(frozen=True, eq=False)
class LogicalDiagnose(Operator):
    input: LogicalAggregate
    reads_values = True

    def describe(self) -> str:
        return "Diagnose"

    def note(self) -> str:
        return "tests causes on samples, then reads again the tensors that one fits"

    def empty(self) -> Relation:
        return self._relation({}, np.zeros(0, np.int64), 0)

    def produce(self, runtime: Runtime) -> Relation:
        comparison, results, answer = self.input.comparison, runtime.aggregate().results, runtime.answer
        join, rows, scanner = comparison.join, comparison.rows, runtime.scanner
        outcomes = dict(zip(rows.tolist(), outcomes_of(results)))
        measure = partial(scanner.aggregate, n_elements=int(join.catalog.numel[rows].sum()))
        added = added_rows(join)
        of_tensors = {row: outcome for row, outcome in outcomes.items() if row not in added}
        findings = find_causes(Verifier(comparison, measure, scanner, self.input.aggregations), of_tensors)
        for row in (row for row in added if row in outcomes and not outcomes[row].matches):
            findings[row] = Finding("unknown", added[row])
        summarise(answer, comparison, comparison, results, len(rows))
        fixes = [finding.fix for finding in findings.values() if finding.fix]
        sound = [row for row in of_tensors if row not in findings]
        answer.summary["causes"] = dict(Counter(finding.cause for finding in findings.values()).most_common())
        answer.summary["fix"] = joined_fix(join, fixes, sound, answer.warnings) if fixes else None
        statuses = np.array([outcomes[row].status for row in findings], np.int64)
        return self._relation(findings, statuses, results["n_compared"].sum())

    def _relation(self, findings: Mapping[int, Finding], statuses: Array, n_compared: float) -> Relation:
        join, found = self.input.comparison.join, findings.values()
        table: Table = {
            **join.identifiers(np.array(list(findings), np.int64)),
            "status": [STATUSES[code] for code in statuses.tolist()],
            "cause": [finding.cause for finding in found],
            "detail": [finding.detail for finding in found],
            "fix": [finding.fix and finding.fix.text for finding in found],
            "residual": [finding.residual for finding in found],
        }
        columns = TableColumns.of(table, join.identifier_kinds | _KINDS, statuses, n_compared)
        columns.is_value = is_value(join)[list(findings)]
        return Relation.of(columns.with_unknown("residual", worst=np.inf))
