"""`why` gives the cause of each difference, and the view that undoes it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tensorql.answer.answer import Table
from tensorql.answer.summary import Aligned, Diagnosis
from tensorql.core.dtypes import Array
from tensorql.core.statuses import STATUSES
from tensorql.diagnose.causes.updates import Base
from tensorql.diagnose.evidence.verifier import Verifier, outcomes_of
from tensorql.diagnose.findings import Finding, Findings
from tensorql.diagnose.fix.fixes import joined_text
from tensorql.diagnose.overview import patterns
from tensorql.diagnose.pipeline import Context, Pipeline
from tensorql.execution.operators import Operator, Runtime
from tensorql.expr.vector import Kind
from tensorql.language import ast
from tensorql.planner.binder import Binder
from tensorql.planner.clauses import TABLE_CLAUSES, accept_only, add_clauses
from tensorql.planner.comparison import Comparison
from tensorql.planner.nodes import LogicalAggregate, PlanNode
from tensorql.planner.options import DIFF_OPTIONS, read_options
from tensorql.planner.value_rows import added_rows, is_value
from tensorql.relational.columns import TableColumns
from tensorql.relational.relation import Relation
from tensorql.statements.shared.alignment import name_in_steps, spelled_source
from tensorql.statements.shared.summary import summarise

_KINDS: dict[str, Kind] = {
    "status": "text",
    "cause": "text",
    "detail": "text",
    "fix": "text",
    "residual": "number",
    "exception": "truth",
}


def bind(statement: ast.Statement, binder: Binder) -> PlanNode:
    accept_only(statement, ("where", "with", "allow", "group by", "expect", *TABLE_CLAUSES))
    options = read_options(statement.clauses.options, (*DIFF_OPTIONS, "base"))
    rows = binder.rows(binder.join(statement), statement.clauses, options)
    against = binder.snapshot(statement.against) if statement.against else None
    baseline = rows.comparison.against(against.snapshot, []) if against else None
    base = Base(binder.other_snapshot(options.base), options.base) if options.base else None
    scan = LogicalAggregate(rows, (options.differences, options.differences.details))
    context = Context(name_in_steps(statement.snapshots[0], binder), base)
    spelled = [spelled_source(node, binder) for node in statement.snapshots]
    return add_clauses(
        LogicalDiagnose(scan, context, baseline, spelled, binder.summary.aligned), statement.clauses
    )


@dataclass(frozen=True, eq=False)
class LogicalDiagnose(Operator):
    input: LogicalAggregate
    context: Context
    baseline: Comparison | None
    """`baseline` holds the same rows, with the run after `against` as the actual."""
    snapshots: Sequence[str]
    """`snapshots` holds the two sides, as a statement to paste names them."""
    aligned: Aligned | None
    """`aligned` holds the steps that `align` has already applied."""
    reads_values = True

    def describe(self) -> str:
        return "Diagnose"

    def note(self) -> str:
        return "tests causes on samples, then reads again the tensors that one fits"

    def empty(self) -> Relation:
        return self._relation({}, np.zeros(0, np.int64), 0)

    def produce(self, runtime: Runtime) -> Relation:
        comparison = self.input.comparison
        results = runtime.aggregate().results
        answer = runtime.answer
        join = comparison.join
        rows = comparison.rows
        scanner = runtime.scanner
        outcomes = dict(zip(rows.tolist(), outcomes_of(results)))
        measure = partial(scanner.aggregate, n_elements=int(join.catalog.numel[rows].sum()))
        added = added_rows(join)
        of_tensors = {row: outcome for row, outcome in outcomes.items() if row not in added}
        verifier = Verifier(comparison, measure, scanner, self.input.aggregations)
        summarise(answer, comparison, comparison, results, len(rows))
        findings = dict[int, Finding]()
        fix = list[str]()
        view = list[str]()
        if not all(outcome.matches for outcome in of_tensors.values()):
            pipeline = Pipeline(verifier, of_tensors, replace(self.context, floors=self._floors(verifier)))
            pipeline.explain()
            answer.summary.trace = pipeline.flow.verdict or answer.summary.trace
            found = Findings(pipeline)
            findings = found.rows()
            fix = found.fix(answer.warnings)
            view = found.view()
        folded = patterns(join, outcomes, findings) if findings else []
        if self.baseline:
            unlike = [row for row, outcome in of_tensors.items() if not outcome.matches]
            answer.summary.within_noise = sum(row not in findings for row in unlike)
        for row in (row for row in added if row in outcomes and not outcomes[row].matches):
            findings[row] = Finding("unknown", added[row])
        exceptions = (join.catalog.name[row] for row, finding in findings.items() if finding.exception)
        applied = [self.aligned.view] if self.aligned and self.aligned.view else []
        answer.summary.diagnosis = Diagnosis(
            causes=dict(Counter(finding.cause for finding in findings.values()).most_common()),
            fix=joined_text([*applied, *fix], answer.warnings),
            view=joined_text(view, []),
            exceptions=list(dict.fromkeys(exceptions)),
            patterns=folded,
            snapshots=list(self.snapshots),
        )
        statuses = np.array([outcomes[row].status for row in findings], np.int64)
        return self._relation(findings, statuses, results["n_compared"].sum())

    def _floors(self, verifier: Verifier) -> dict[int, float]:
        if self.baseline is None:
            return {}
        rows = self.baseline.rows[self.baseline.comparable[self.baseline.rows]]
        outcomes = replace(verifier, comparison=self.baseline).outcomes(rows)
        residuals = zip(rows.tolist(), (outcome.residual for outcome in outcomes))
        return {row: residual for row, residual in residuals if residual is not None}

    def _relation(self, findings: Mapping[int, Finding], statuses: Array, n_compared: float) -> Relation:
        join = self.input.comparison.join
        found = findings.values()
        table: Table = {
            **join.identifiers(np.array(list(findings), np.int64)),
            "status": [STATUSES[code] for code in statuses.tolist()],
            "cause": [finding.cause for finding in found],
            "detail": [finding.detail for finding in found],
            "fix": [finding.fix for finding in found],
            "residual": [finding.residual for finding in found],
            "exception": [finding.exception for finding in found],
        }
        columns = TableColumns.of(table, join.identifier_kinds | _KINDS, statuses, n_compared)
        columns.is_value = is_value(join)[list(findings)]
        return Relation.of(columns.with_unknown("residual", worst=np.inf))
