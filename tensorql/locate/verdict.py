"""The evidence on the weights, the steps and the real calls comes to one verdict, with its origins."""

from __future__ import annotations

from dataclasses import field, replace

import numpy as np

from tensorql.answer.summary import Verdict
from tensorql.capture.recorder import warn
from tensorql.core.errors import some_of
from tensorql.core.records import dataclass
from tensorql.core.statuses import DIFFERS, EQUAL, MISSING, NONFINITE, SHAPE, UNCHECKED
from tensorql.locate.alignment import RESEMBLING
from tensorql.locate.backward_blame import blamed_on_steps
from tensorql.locate.by_token import with_positions
from tensorql.locate.changes import with_settings
from tensorql.locate.confirmation import random_shift, unconfirmed
from tensorql.locate.end_to_end import RealCalls
from tensorql.locate.findings import (
    of_departures,
    of_imprecise_step,
    of_imprecise_weight,
    of_lacking_mask,
    of_random_shift,
    of_step,
    of_wrong_weight,
)
from tensorql.locate.rows import Finding
from tensorql.locate.sides import Sides
from tensorql.locate.steps import FloatStep, Judged, judge_steps
from tensorql.trace.origins import Blame, Evidence, Origins, find_origins
from tensorql.trace.verdict import doubt, too_little_paired


@dataclass
class Conclusion:
    verdict: Verdict
    sides: Sides
    judged: Judged
    origins: Origins
    faults: list[Finding] = field(default_factory=list)
    imprecise: list[Finding] = field(default_factory=list)
    reason: str | None = None
    ties: list[str] = field(default_factory=list)
    output_rel_l2: float | None = None
    has_departed: bool = False
    """`has_departed` says that the faults are results which the untouched port gives otherwise."""

    @property
    def findings(self) -> list[Finding]:
        return self.imprecise if self.verdict == "imprecise" else self.faults


def conclude(sides: Sides, real_calls: RealCalls) -> Conclusion:
    conclusion = _from_steps(sides)
    sides = conclusion.sides
    judged = conclusion.judged
    conclusion.output_rel_l2 = real_calls.rel_l2()
    conclusion.faults = with_settings(sides, conclusion.faults)
    if not conclusion.faults and not conclusion.reason:
        checked = real_calls.check(judged)
        conclusion.faults = of_departures(sides, checked.departures)
        conclusion.has_departed = any(departure.side == "port" for departure in checked.departures)
        conclusion.reason = checked.doubt
        conclusion.ties += checked.ties
    if conclusion.faults:
        conclusion.verdict = "fault"
    elif conclusion.reason:
        conclusion.verdict = "undecided"
    elif conclusion.imprecise:
        conclusion.verdict = "imprecise"
    elif not judged.steps and sides.weights.are_equal and real_calls.are_equal():
        conclusion.verdict = "equal"
    return conclusion


def _from_steps(sides: Sides) -> Conclusion:
    """The port's own values are the best inputs, since they are what the real call computes on.

    Once they have gone astray they hide later faults, and the reference's values come first.
    """
    if sides.reference is None or not _stays_on_course(sides):
        conclusion = _on_values(sides, is_port=False)
        if sides.reference is None or conclusion.faults:
            return conclusion
    return _on_values(sides, is_port=True)


def _stays_on_course(sides: Sides) -> bool:
    """Go by the values that the reference's free run has kept, which include its results."""
    comparison, found = sides.runner.compare(sides.reference_run.trace, sides.port_trace)
    is_float = comparison.join.catalog.by_dtype(lambda dtype: dtype.inexact)
    is_float &= ~np.isin(comparison.join.catalog.name, list(sides.results.gradients))  # Some are only noise.
    is_far = is_float & (found.status > NONFINITE) & (found.rel_l2 > RESEMBLING)
    return not (is_far.any() or (found.status == NONFINITE).any())


def _on_values(sides: Sides, is_port: bool) -> Conclusion:
    def judge(sides: Sides) -> Judged:
        return judge_steps(sides, sides.port_trace if is_port else sides.reference_run.values)

    judged = judge(sides)
    if cleared := unconfirmed(sides, judged):
        names = some_of([name for name in sides.alignment.port_names if name in cleared])
        warn(f"not compared, since they differ and no later step confirms that: {names}")
        sides = sides.without(cleared)
        judged = judge(sides)
    join = judged.comparison.join
    origins = find_origins(join, _evidence(sides, judged))
    conclusion = Conclusion("rounding", sides, judged, origins)
    conclusion.ties = list(dict.fromkeys(step.name for step in judged.having("tie")))
    rows = judged.comparison.rows
    conclusion.reason = too_little_paired(join, origins, rows)
    # With so little to go by, the first pair that differs is no place of birth.
    faults = [] if conclusion.reason else _of_steps(sides, judged, origins)
    faults += [
        Finding(name, status=status, change=why) for name, (status, why) in sides.results.faults.items()
    ]
    shift = random_shift(sides)
    drawing = [name for name, _ in shift[1]] if shift else []
    conclusion.faults = blamed_on_steps(sides, _with_weights(sides, judged, faults, cleared), drawing)
    conclusion.reason = conclusion.reason or doubt(join, origins, rows) or _lacking_steps(judged)
    conclusion.reason = conclusion.reason or sides.results.doubt
    noisy = [step for step in judged.having("imprecise") if isinstance(step, FloatStep)]
    imprecise = [with_positions(sides, of_imprecise_step(sides, judged, step), step) for step in noisy]
    imprecise += [of_imprecise_weight(pair, precision) for pair, precision in sides.weights.undeclared]
    conclusion.imprecise = blamed_on_steps(sides, _first_of_each(imprecise))
    return conclusion


def _evidence(sides: Sides, judged: Judged) -> Evidence:
    """Put each step's outcome in the terms of the rule that `diff` and `why` use too."""
    comparison = judged.comparison
    evidence = Evidence.of(comparison, [(comparison.rows, judged.results)])
    names = comparison.join.catalog.name
    is_required = np.array([sides.results.is_required(name) for name in names], bool)
    # An inner step with another shape, or with no values, is not compared. What it feeds still is.
    evidence.status[np.isin(evidence.status, (SHAPE, UNCHECKED)) & ~is_required] = MISSING
    evidence.noise[:] = 0
    is_unjudged = (evidence.status >= NONFINITE) & (evidence.status != EQUAL)
    is_unjudged[[step.row for step in judged.steps]] = False
    evidence.status[is_unjudged] = MISSING
    for step in judged.steps:
        row = step.row
        evidence.epsilon[row] = step.declared.types.epsilon if isinstance(step, FloatStep) else 0
        if step.outcome == "unmeasured":
            evidence.noise[row] = np.nan
        if not isinstance(step, FloatStep):
            if step.outcome == "tie":
                evidence.error[row] = 0
            continue
        evidence.status[row] = NONFINITE if step.error.is_broken else DIFFERS
        evidence.error[row] = step.floor * (step.excess if step.outcome in ("fault", "unmeasured") else 1)
        if step.outcome == "unmeasured":
            evidence.epsilon[row] = step.declared.arithmetic.epsilon
    return replace(evidence, is_declared=sides.declared.epsilon > 0, is_of_every_step=True)


def _of_steps(sides: Sides, judged: Judged, origins: Origins) -> list[Finding]:
    steps = {step.row: step for step in judged.steps}
    rows = np.flatnonzero(origins.blame == Blame.BORN).tolist()
    # What is wrong in a cache is wrong in the steps that filled it too.
    names = judged.comparison.join.catalog.name
    rows = [row for row in rows if names[row] not in sides.results.optional] or rows[:1]
    shifted = []
    if shift := random_shift(sides):
        shifted = [row for row in rows if row in steps and steps[row].key in shift[1]]
    first: dict[str, int] = {}
    for row in rows:
        if row not in shifted:
            # A fault is listed once, though it is born again at each step, or its step has two partners.
            first.setdefault(sides.alignment.port_names.get(names[row], names[row]), row)
    findings = [
        of_lacking_mask(sides, judged, row)
        or with_positions(sides, of_step(sides, judged, row, steps.get(row)), steps.get(row))
        for row in first.values()
    ]
    if shift and shifted:
        findings.append(of_random_shift(judged, shift[0]))
    return findings


def _with_weights(sides: Sides, judged: Judged, faults: list[Finding], cleared: set[str]) -> list[Finding]:
    """A wrong weight is an origin even if these arguments never reach it."""
    catalog = judged.comparison.join.catalog
    nodes = dict(zip(catalog.name.tolist(), catalog.column("node").tolist()))
    undone = {nodes.get(name) for name in cleared}
    named = {finding.name for finding in faults}
    faults = list(faults)
    for pair in sides.weights.wrong:
        finding = of_wrong_weight(sides, judged, pair)
        if (
            finding
            and pair.module not in undone
            and not any(nodes.get(name) == finding.name for name in named)
        ):
            faults.append(finding)
    return sorted(_first_of_each(faults), key=lambda finding: finding.row)


def _first_of_each(findings: list[Finding]) -> list[Finding]:
    first: dict[str, Finding] = {}
    for finding in findings:
        first.setdefault(finding.name, finding)
    return list(first.values())


def _lacking_steps(judged: Judged) -> str | None:
    join = judged.comparison.join
    ours, theirs = (int(side.catalog.column("step").max(initial=0)) + 1 for side in (join.ref, join.act))
    if theirs < ours:
        return f"the port makes {theirs:,} of the reference's {ours:,} forward passes"
    return None
