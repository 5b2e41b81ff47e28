"""What can be said of the error that remains once a tensor is paired and laid out as its reference is."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from math import isclose, sqrt

import numpy as np

from tensorql.core.dtypes import DType
from tensorql.core.statuses import DIFFERS, NONFINITE
from tensorql.diagnose.causes.channels import Suppliers, described
from tensorql.diagnose.causes.registry import CAUSES
from tensorql.diagnose.causes.symptoms import Discrepancy
from tensorql.diagnose.evidence.localization import OutlierCriteria, largest_value
from tensorql.diagnose.evidence.propagation import Propagation
from tensorql.diagnose.evidence.sample import FLOAT16
from tensorql.diagnose.evidence.survey import survey_errors
from tensorql.diagnose.evidence.verifier import Match, Verifier
from tensorql.diagnose.hypothesis import Hypothesis, Verdict
from tensorql.diagnose.match.links import Link
from tensorql.diagnose.match.search import Candidates
from tensorql.io.local_file import reading
from tensorql.trace.precision import precision_of
from tensorql.trace.ties import NEAREST_SCORES, is_tie

_MOST_SCORES = 1 << 20
"""Scores are read whole, so larger tensors are not searched for ties."""
_OUTLIER_FACTOR = 10
"""How many times the background an error must be to count as part of a local fault."""


@dataclass
class Residuals:
    """Improves `links` in place."""

    verifier: Verifier
    links: dict[int, Link]
    rows: Sequence[int]
    """Of the links that leave an error."""
    candidates: dict[int, Candidates]
    """What the search saw of pairs as they stand."""

    def __post_init__(self) -> None:
        self.at = {row: at for at, row in enumerate(self.rows)}
        self.before = {row: self.links[row] for row in self.rows}
        tensors = [k.expression.applied(self.verifier.tensor("act", k.act)) for k in self.before.values()]
        self.aligned = self.verifier.of_pairs(list(zip(self.rows, tensors)))

    def _open(self) -> list[int]:
        return [row for row, link in self.before.items() if self.links[row] is link]

    def accept(self, row: int, verdict: Verdict) -> None:
        """`verdict` is of the aligned pair."""
        link = self.before[row]
        hypothesis = replace(verdict.hypothesis, repairs=(*link.repairs, *verdict.hypothesis.repairs))
        self.links[row] = Link(link.act, replace(verdict, hypothesis=hypothesis), True, link.n_alike)

    def search(self, thorough: bool) -> None:
        """The pairs that the search has not seen as they now are."""
        rows = [
            row for row, k in self.before.items() if k.repairs or k.act != row or row not in self.candidates
        ]
        matches = [
            Match(
                self.at[r],
                self.at[r],
                self.before[r].outcome,
                promising=thorough and not self.before[r].proven,
            )
            for r in rows
        ]
        for row, (verdict, candidates) in zip(rows, self.aligned.examine(matches)):
            self.candidates[row] = candidates
            if verdict and not self.before[row].proven:
                self.accept(row, verdict)

    def check_symptoms(self, flow: Propagation) -> None:
        rows = [row for row in self._open() if not self.links[row].tentative]
        profiles = self.aligned.profiles(
            {self.at[r]: self._criteria(r) for r in rows if self._may_have_outliers(r)}
        )
        for row in rows:
            link = self.links[row]
            facts = (
                self.verifier.shape("ref", row),
                link.outcome,
                profiles.get(self.at[row]),
                self._range_type(row),
            )
            pair = Discrepancy(
                *facts, row in flow.inputs, flow.inherited_from.get(row), self._tied_scores(row)
            )
            details = ((name, cause.symptom(pair)) for name, cause in CAUSES.items() if cause.symptom)
            if fitting := [(name, detail) for name, detail in details if detail is not None]:
                rivals = [f"{name} fits too: {detail}" for name, detail in fitting[1:]]
                self.links[row] = replace(link, symptom=(fitting[0][0], "; ".join([fitting[0][1], *rivals])))

    def _tied_scores(self, row: int) -> str | None:
        ours = self.verifier.tensor("ref", row)
        theirs = self.aligned.tensor("act", self.at[row])
        if ours.dtype.kind != "int" or theirs.dtype.kind != "int" or ours.shape != theirs.shape:
            return None
        reference = self.verifier.join.ref
        catalog = reference.catalog
        may_be_scores = catalog.readable & catalog.by_dtype(lambda dtype: dtype.kind == "float")
        may_be_scores &= (catalog.numel > ours.numel) & (catalog.numel <= _MOST_SCORES)
        own = self.verifier.join.ref_rows[row]
        nearest = sorted(np.flatnonzero(may_be_scores).tolist(), key=lambda other: abs(other - own))
        with reading():
            for other in nearest[:NEAREST_SCORES]:
                scores = reference.tensor(other)
                if is_tie(scores, ours, theirs, precision_of(scores.dtype).allowance):
                    return str(catalog.name[other])
        return None

    def _range_type(self, row: int) -> DType:
        """A float16 run that was saved as float32 overflowed at float16's limit."""
        stated, outcome = self.verifier.tensor("act", self.links[row].act).dtype, self.links[row].outcome
        half = self.candidates[row].precision is FLOAT16 and outcome.act_absmax <= largest_value(FLOAT16)
        return FLOAT16 if half and stated.bits > 16 and stated.inexact else stated

    def _may_have_outliers(self, row: int) -> bool:
        outcome = self.links[row].outcome
        return (
            outcome.status == NONFINITE
            or outcome.ref_absmax > largest_value(self._range_type(row))
            or isclose(outcome.act_l2, outcome.act_absmax * sqrt(outcome.n_compared), rel_tol=1e-6)
            or 2 * outcome.n_mismatch <= outcome.n_compared
            or outcome.rmse * 2 >= _OUTLIER_FACTOR * self.candidates[row].background
        )

    def _criteria(self, row: int) -> OutlierCriteria:
        outcome, candidates = self.links[row].outcome, self.candidates[row]
        ref, act = self.verifier.tensor("ref", row), self.aligned.tensor("act", self.at[row])
        atol, rtol = self.verifier.comparison.options.differences.tolerance_for(ref.dtype, act.dtype)
        if ref.dtype.inexact and act.dtype.inexact:
            rtol = max(rtol, candidates.precision.epsilon)
        limit, unit = largest_value(self._range_type(row)), max(outcome.ref_absmax, outcome.act_absmax) or 1.0
        # A sample that lies wholly inside the fault overstates the background.
        background = min(_OUTLIER_FACTOR * candidates.background, outcome.rmse)
        return OutlierCriteria(ref.shape, atol, rtol, background, limit, unit)

    def survey(self, reference: str | None, skipped: Collection[int]) -> None:
        """The last resorts, and failing those a description."""
        outcomes = {}
        for row in (row for row in self._open() if row not in skipped):
            ref, act = (self.aligned.tensor(side, self.at[row]) for side in ("ref", "act"))
            outcome = self.links[row].outcome
            if (
                outcome.status == DIFFERS
                and ref.shape == act.shape
                and "complex" not in (ref.dtype.kind, act.dtype.kind)
            ):
                outcomes[self.at[row]] = outcome
        surveys = {self.rows[at]: survey for at, survey in survey_errors(self.aligned, outcomes).items()}
        suppliers, proposed = (
            Suppliers(self.verifier, reference),
            {row: [*s.hypotheses] for row, s in surveys.items()},
        )
        for row, channels in ((row, s.channels) for row, s in surveys.items() if s.channels):
            rounding = 2 * self.candidates[row].precision.epsilon
            allowed = max(2 * channels.misfit, rounding)
            proposed[row] += [
                Hypothesis((r,), allowed, rounding, 0.0) for r in suppliers.repairs(row, channels)
            ]
        self.verify(proposed)
        for row in (row for row in self._open() if row in surveys):
            link, scales = self.links[row], surveys[row].channels
            found = (
                ("channel_scaled", described(scales))
                if scales
                else ("unknown", "; ".join(surveys[row].facts))
            )
            self.links[row] = replace(link, symptom=found)

    def verify(self, proposed: Mapping[int, Sequence[Hypothesis]]) -> None:
        """Accepts each row's first hypothesis that leaves no more than its `error`, or than rounding."""
        trials = [(row, hypothesis) for row, hypotheses in proposed.items() for hypothesis in hypotheses]
        outcomes = self.aligned.compare(
            [self.aligned.repaired(self.at[row], self.at[row], h) for row, h in trials]
        )
        for (row, hypothesis), outcome in zip(trials, outcomes):
            fits = outcome.residual is not None and outcome.rel_l2 <= max(
                hypothesis.error, hypothesis.rounding
            )
            if fits and self.links[row] is self.before[row]:
                self.accept(row, Verdict(hypothesis, outcome))
