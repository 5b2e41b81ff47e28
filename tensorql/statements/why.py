"""`why`: the cause of each difference, and the view that undoes it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from tensorql.answer import STATUSES, Answer, Table
from tensorql.catalog import NULL
from tensorql.diagnose.fixes import joined_fix
from tensorql.diagnose.inquiry import Finding, find_causes
from tensorql.diagnose.lab import Lab, outcomes_of
from tensorql.dtypes import Array
from tensorql.language.nodes import Statement
from tensorql.metrics.measured import Measured
from tensorql.metrics.reducer import Reducer
from tensorql.plan.column import Kind
from tensorql.plan.comparison import Comparison
from tensorql.plan.frames import TableFrame
from tensorql.plan.options import DIFF_OPTIONS, read_options
from tensorql.plan.pairing import pair
from tensorql.plan.presenting import TABLE_CLAUSES, TablePresentation
from tensorql.statements import measuring, summaries
from tensorql.statements.context import Context
from tensorql.statements.gates import presented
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
    pairing, rows = comparison.pairing, comparison.rows
    coordinates: dict[str, Kind] = dict.fromkeys(pairing.coordinates, "number")
    bound = TablePresentation.bind(clauses, {"name": "text", **coordinates, **_KINDS})
    n_elements = int(pairing.catalog.numel[rows].sum())
    reducers = measuring.reducers_used(comparison, outcomes_of)

    def measure(part: Comparison, wanted: Sequence[Reducer]) -> Measured:
        return part.measured(measuring.measure(scanner, part, wanted, n_elements).__getitem__)

    def run() -> Answer:
        with np.errstate(all="ignore"):
            measured = measure(comparison, reducers)
            outcomes = dict(zip(rows.tolist(), outcomes_of(measured)))
            findings = find_causes(Lab(comparison, measure, scanner, reducers), outcomes)
            statuses = np.array([outcomes[row].status for row in findings], np.int64)
            table, n_seen = _table(comparison, findings, statuses), measured["n_compared"].sum()
            answer = presented("why", bound.presentation, TableFrame(table, bound.kinds, statuses, n_seen))
            summaries.summarise(answer, comparison, comparison, measured, len(rows))
        fixes = [finding.fix for finding in findings.values() if finding.fix]
        sound = [row for row in outcomes if row not in findings]
        answer.summary["causes"] = dict(Counter(finding.cause for finding in findings.values()).most_common())
        answer.summary["fix"] = joined_fix(pairing, fixes, sound, answer.warnings) if fixes else None
        return answer

    steps = [*_LATER_STEPS, *bound.presentation.steps()]
    return Prepared(run, lambda: measuring.price(scanner, [(comparison, reducers)], steps))


def _table(comparison: Comparison, findings: dict[int, Finding], statuses: Array) -> Table:
    rows, found = list(findings), findings.values()
    coordinates = {key: column[rows].tolist() for key, column in comparison.pairing.coordinates.items()}
    return {
        "name": comparison.pairing.catalog.name[rows].tolist(),
        **{
            key: [None if value == NULL else value for value in column] for key, column in coordinates.items()
        },
        "status": [STATUSES[code] for code in statuses.tolist()],
        "cause": [finding.cause for finding in found],
        "detail": [finding.detail for finding in found],
        "fix": [finding.fix and finding.fix.text for finding in found],
        "residual": [finding.residual for finding in found],
    }
