"""A conclusion becomes an answer like any other, with rows, a summary and a gate."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tensorql.answer.answer import Answer, Culprit, Gate, Judgement
from tensorql.answer.summary import Located, TraceVerdict
from tensorql.core.catalog import NULL
from tensorql.core.statuses import NONFINITE
from tensorql.locate.declared import declared_precisions
from tensorql.locate.rows import Finding, table_of
from tensorql.locate.sides import Sides
from tensorql.locate.verdict import Conclusion
from tensorql.statements.shared.summary import profile_of, summarise

_TYPES: dict[str, type] = {"step": int, "position": int, "rel_l2": float, "excess": float}


def answer_of(conclusion: Conclusion, snapshots: dict[str, str]) -> Answer:
    judged = conclusion.judged
    comparison = judged.comparison
    join = comparison.join
    findings = conclusion.findings
    answer = Answer("locate", table_of(findings), text="locate")
    answer.types = {column: _TYPES.get(column, str) for column in answer.table}
    summarise(answer, comparison, comparison, judged.results, len(join), conclusion.origins)
    reason = conclusion.reason if conclusion.verdict == "undecided" else None
    answer.summary.trace = TraceVerdict(
        conclusion.verdict, [finding.name for finding in findings], True, reason
    )
    is_compared = judged.results.status >= NONFINITE
    is_step = (join.ref_rows != NULL) & (np.char.find(join.catalog.name.astype(str), "input:") != 0)
    declared = declared_precisions(conclusion.sides, join)
    answer.summary.located = Located(
        paired=int(is_compared.sum()),
        not_compared=int((is_step & ~is_compared).sum()),
        output_rel_l2=conclusion.output_rel_l2,
        precision=max((each.arithmetic for each in declared), default=conclusion.sides.declared).name,
        imprecise={finding.name: finding.resembles or "" for finding in conclusion.imprecise},
        ties=list(dict.fromkeys(conclusion.ties)),
        runs=conclusion.sides.runner.n_runs,
        snapshots=snapshots,
        tokens=len(tokens.pairs.positions) if (tokens := conclusion.sides.tokens) else None,
    )
    answer.gate = _gate(findings, reason, join.catalog.name[is_compared].tolist())
    return answer


def add_errors_of_run(answer: Answer, sides: Sides) -> None:
    """Add to the profile how far the two free runs are apart at each step. That may take another run."""
    assert answer.profile is not None
    own = answer.profile()
    free = profile_of(*sides.runner.compare(sides.reference_run.values, sides.port_trace))
    errors = dict(zip(free.names, free.rel_l2))
    errors |= {name: np.nan for name, status in zip(free.names, free.statuses) if status == "nonfinite"}
    both = replace(own, of_run=[errors.get(name) for name in own.names])
    answer.profile = lambda: both


def _gate(findings: list[Finding], reason: str | None, compared: list[str]) -> Gate:
    failures = {finding.name: finding.change or finding.detail or finding.status for finding in findings}
    if reason:
        failures = {"the verdict": f"undecided: {reason}"}
    judgements = [Judgement(name, failures.get(name)) for name in dict.fromkeys([*compared, *failures])]
    culprit = next((Culprit(name, failure) for name, failure in failures.items()), None)
    return Gate("not born", len(judgements), len(failures), False, culprit, judgements.copy)
