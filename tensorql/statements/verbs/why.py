"""`why` gives the cause of each difference, and the view that undoes it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import field, replace
from functools import partial

import numpy as np

from tensorql.answer.answer import Answer, Table
from tensorql.answer.notes import Finding, PlainValue, Remark, Setting
from tensorql.answer.summary import Aligned, Diagnosis
from tensorql.core.dtypes import Array
from tensorql.core.records import dataclass
from tensorql.core.statuses import STATUSES
from tensorql.diagnose.causes.updates import Base
from tensorql.diagnose.evidence.verifier import Outcome, Verifier, outcomes_of
from tensorql.diagnose.findings import Findings
from tensorql.diagnose.fix.fixes import joined_text
from tensorql.diagnose.pipeline import Context, explain, pair_up
from tensorql.execution.operators import Operator, Runtime
from tensorql.expr.vector import Kind
from tensorql.language import ast
from tensorql.output.notes import worded
from tensorql.output.patterns import Folder, FoundRow
from tensorql.plain.pairs import spelled
from tensorql.planner.binder import Binder
from tensorql.planner.clauses import TABLE_CLAUSES, accept_only, add_clauses
from tensorql.planner.comparison import Comparison
from tensorql.planner.nodes import LogicalAggregate, PlanNode
from tensorql.planner.options import DIFF_OPTIONS, read_options
from tensorql.planner.value_rows import added_rows, is_value
from tensorql.relational.columns import TableColumns
from tensorql.relational.relation import Relation
from tensorql.statements.shared.alignment import warn_of_unknown_architecture
from tensorql.statements.shared.standalone import name_in_steps, spelled_source
from tensorql.statements.shared.summary import summarise

_KINDS: dict[str, Kind] = {
    "status": "text",
    "cause": "text",
    "detail": "text",
    "fix": "text",
    "residual": "number",
    "exception": "truth",
}
_PER_FINDING = 4000
_PER_SAMPLE = 10_000
_UNDECIDED = "no verified convention explains its difference"


def bind(statement: ast.Statement, binder: Binder) -> PlanNode:
    accept_only(statement, ("where", "with", "allow", "group by", "expect", *TABLE_CLAUSES))
    options = read_options(statement.clauses.options, (*DIFF_OPTIONS, "base"))
    rows = binder.rows(binder.join(statement), statement.clauses, options)
    against = binder.snapshot(statement.against) if statement.against else None
    baseline = rows.comparison.against(against.snapshot, []) if against else None
    base = Base(binder.other_snapshot(options.base), options.base) if options.base else None
    scan = LogicalAggregate(rows, (options.differences, options.differences.details))
    context = Context(name_in_steps(statement.snapshots[0], binder), base)
    sides = [spelled_source(node, binder) for node in statement.snapshots]
    warn_of_unknown_architecture(rows.comparison.join.ref, rows.comparison.join.act, binder)
    return add_clauses(
        LogicalDiagnose(scan, context, baseline, sides, binder.summary.aligned), statement.clauses
    )


@dataclass(frozen=True)
class _Steps:
    fix: list[str] = field(default_factory=list)
    view: list[str] = field(default_factory=list)
    of_reference: list[str] = field(default_factory=list)


def _after_the_rules(finding: Finding) -> Finding:
    """`align` has applied all that a target requires, so any further step undoes a bug."""
    if finding.is_exception or not finding.needs_steps:
        return finding
    reason = Remark.STILL_DIFFERS
    return replace(
        finding, notes=(*finding.notes, reason), shared=(*finding.shared, reason), is_exception=True
    )


def _is_unfixed(row: FoundRow) -> bool:
    """A tensor with a name on each side counts once."""
    finding = row.finding
    if row.status == "extra" and finding.cause != "unknown":
        return False
    return finding.symptom is not None or (
        finding.fix is None and not finding.is_explained and row.status != "equal"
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

    def own_memory(self) -> int:
        """It keeps a finding for each tensor, and a sample of each one that has no partner yet."""
        comparison = self.input.comparison
        n_unpaired = int((~comparison.comparable[comparison.rows]).sum())
        return _PER_FINDING * len(comparison.rows) + _PER_SAMPLE * n_unpaired

    def produce(self, runtime: Runtime) -> Relation:
        comparison = self.input.comparison
        results = runtime.aggregate().results
        answer = runtime.answer
        join = comparison.join
        rows = comparison.rows
        outcomes = dict(zip(rows.tolist(), outcomes_of(results)))
        measure = partial(runtime.scanner.aggregate, n_elements=int(join.catalog.numel[rows].sum()))
        added = added_rows(join)
        of_tensors = {row: outcome for row, outcome in outcomes.items() if row not in added}
        verifier = Verifier(comparison, measure, runtime.scanner)
        summarise(answer, comparison, comparison, results, len(rows))
        with np.errstate(all="ignore"):
            findings, steps = self._explained(verifier, of_tensors, answer)
        if self.baseline:
            unlike = [row for row, outcome in of_tensors.items() if not outcome.matches]
            answer.summary.within_noise = sum(row not in findings for row in unlike)
        values = {
            row: self._of_value(row, text)
            for row, text in added.items()
            if row in outcomes and not outcomes[row].matches
        }
        if self.aligned and self.input.input.input.beside.conversion:
            findings = {row: _after_the_rules(each) for row, each in findings.items()}
        findings |= values
        found = [
            FoundRow(join.catalog.name[row], STATUSES[outcomes[row].status], each)
            for row, each in findings.items()
        ]
        answer.summary.diagnosis = self._diagnosis(found, steps, answer.warnings)
        statuses = np.array([outcomes[row].status for row in findings], np.int64)
        return self._relation(findings, statuses, results["n_compared"].sum())

    def _explained(
        self, verifier: Verifier, outcomes: Mapping[int, Outcome], answer: Answer
    ) -> tuple[dict[int, Finding], _Steps]:
        if all(outcome.matches for outcome in outcomes.values()):
            return {}, _Steps()
        explanation = explain(
            pair_up(verifier, outcomes, replace(self.context, floors=self._floors(verifier)))
        )
        answer.summary.trace = explanation.flow.verdict or answer.summary.trace
        found = Findings(explanation, verifier)
        steps = _Steps(
            found.fix(answer.warnings), found.view(), explanation.pairing.structure.reference_steps
        )
        return found.rows(outcomes), steps

    def _of_value(self, row: int, text: str) -> Finding:
        name = self.input.comparison.join.catalog.name[row]
        pair = next(
            (pair for pair in self.input.input.input.judged if pair.is_of_target and pair.name == name), None
        )
        if pair is None:
            return Finding("unknown", (PlainValue(text),))
        return Finding("setting", (Setting(spelled(pair.act), spelled(pair.ref)),), is_exception=True)

    def _diagnosis(self, rows: Sequence[FoundRow], steps: _Steps, warnings: list[str]) -> Diagnosis:
        join = self.input.comparison.join
        folder = Folder(*(side.catalog.name.tolist() if rows else () for side in (join.ref, join.act)))
        applied = [self.aligned.view] if self.aligned and self.aligned.view else []

        def names(is_wanted: Callable[[Finding], bool]) -> list[str]:
            return list(dict.fromkeys(row.name for row in rows if is_wanted(row.finding)))

        return Diagnosis(
            causes=dict(Counter(row.finding.cause for row in rows).most_common()),
            fix=joined_text([*applied, *steps.fix], warnings),
            view=joined_text(steps.view, []),
            exceptions=names(lambda finding: finding.is_exception),
            patterns=folder.differences(rows),
            snapshots=list(self.snapshots),
            exception_patterns=folder.exceptions(rows),
            outliers=names(lambda finding: finding.is_outlier),
            unfixed=list(dict.fromkeys(row.name for row in rows if _is_unfixed(row))),
            reference_view=joined_text(steps.of_reference, []),
        )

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
            "detail": [worded(finding.notes) for finding in found],
            "fix": [finding.fix for finding in found],
            "residual": [finding.residual for finding in found],
            "exception": [finding.is_exception for finding in found],
        }
        columns = TableColumns.of(table, join.identifier_kinds | _KINDS, statuses, n_compared)
        columns.is_value = is_value(join)[list(findings)]
        # What `align` has left in place could be a bug, so a convention that remains is no excuse.
        is_unsure = (
            not each.is_explained or each.is_doubtful or (self.aligned and each.needs_steps) for each in found
        )
        is_undecided = np.array(list(map(bool, is_unsure)), bool) & ~np.array(table["exception"], bool)
        columns.undecided = {"exception": is_undecided}
        columns.unseen = [("exception", _UNDECIDED, is_undecided)]
        return Relation.of(columns.with_unknown("residual", worst=np.inf))
