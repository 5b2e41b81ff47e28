"""`why`: the cause of each difference, and the view that undoes it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from tensorql.aggregations.aggregation import Aggregation
from tensorql.aggregations.results import AggregateResults
from tensorql.core.answer import STATUSES, Answer, Table
from tensorql.core.catalog import NULL
from tensorql.core.dtypes import Array
from tensorql.diagnose.fixes import joined_fix
from tensorql.diagnose.pipeline import Finding, find_causes
from tensorql.diagnose.verifier import Verifier, outcomes_of
from tensorql.expr.columns import TableColumns
from tensorql.expr.gate import presented
from tensorql.expr.join import pair
from tensorql.expr.vector import Kind
from tensorql.language.ast import Statement
from tensorql.planner.binder import Context
from tensorql.planner.clauses import TABLE_CLAUSES, TablePresentation
from tensorql.planner.comparison import Comparison
from tensorql.planner.options import DIFF_OPTIONS, read_options
from tensorql.statements import measuring, summaries
from tensorql.statements.prepared import Prepared, accept_only

_KINDS: dict[str, Kind] = {
    "status": "text",
    "cause": "text",
    "detail": "text",
    "fix": "text",
    "residual": "number",
}
_LATER_STEPS = ("test causes on samples", "verify what fits on whole tensors, which reads those again")


def prepare(statement: Statement, context: Context) -> Prepared:
    accept_only(statement, ("where", "with", "allow", "group by", "expect", *TABLE_CLAUSES))
    clauses, scanner = statement.clauses, context.scanner
    options = read_options(clauses.options, DIFF_OPTIONS)
    comparison = Comparison.bind(
        pair(*map(context.snapshot, statement.snapshots)), clauses, options, context.warnings
    )
    join, rows = comparison.join, comparison.rows
    coordinates: dict[str, Kind] = dict.fromkeys(join.coordinates, "number")
    bound = TablePresentation.bind(clauses, {"name": "text", **coordinates, **_KINDS})
    n_elements = int(join.catalog.numel[rows].sum())
    aggregations = measuring.reducers_used(comparison, outcomes_of)

    def measure(part: Comparison, wanted: Sequence[Aggregation]) -> AggregateResults:
        return part.measured(measuring.measure(scanner, part, wanted, n_elements).__getitem__)

    def run() -> Answer:
        with np.errstate(all="ignore"):
            measured = measure(comparison, aggregations)
            outcomes = dict(zip(rows.tolist(), outcomes_of(measured)))
            findings = find_causes(Verifier(comparison, measure, scanner, aggregations), outcomes)
            statuses = np.array([outcomes[row].status for row in findings], np.int64)
            table, n_seen = _table(comparison, findings, statuses), measured["n_compared"].sum()
            answer = presented("why", bound.presentation, TableColumns(table, bound.kinds, statuses, n_seen))
            summaries.summarise(answer, comparison, comparison, measured, len(rows))
        fixes = [finding.fix for finding in findings.values() if finding.fix]
        sound = [row for row in outcomes if row not in findings]
        answer.summary["causes"] = dict(Counter(finding.cause for finding in findings.values()).most_common())
        answer.summary["fix"] = joined_fix(join, fixes, sound, answer.warnings) if fixes else None
        return answer

    steps = [*_LATER_STEPS, *bound.presentation.steps()]
    return Prepared(run, lambda: measuring.price(scanner, [(comparison, aggregations)], steps))


def _table(comparison: Comparison, findings: dict[int, Finding], statuses: Array) -> Table:
    rows, found = list(findings), findings.values()
    coordinates = {key: column[rows].tolist() for key, column in comparison.join.coordinates.items()}
    return {
        "name": comparison.join.catalog.name[rows].tolist(),
        **{
            key: [None if value == NULL else value for value in column] for key, column in coordinates.items()
        },
        "status": [STATUSES[code] for code in statuses.tolist()],
        "cause": [finding.cause for finding in found],
        "detail": [finding.detail for finding in found],
        "fix": [finding.fix and finding.fix.text for finding in found],
        "residual": [finding.residual for finding in found],
    }
