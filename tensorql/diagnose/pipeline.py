"""From the rows that differ to a cause for each: repairs, then renames, then ties, then symptoms."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from math import isclose, sqrt

import numpy as np

from tensorql.aggregations.batch import SideName
from tensorql.aggregations.diff_metrics import ORIGIN_GROWTH
from tensorql.aggregations.results import DIFFERS, EXTRA, MISSING, NONFINITE, SHAPE
from tensorql.core.catalog import NULL
from tensorql.core.dtypes import Array, DType
from tensorql.diagnose.causes import CAUSES
from tensorql.diagnose.fixes import Change, Copy, Fix
from tensorql.diagnose.hypothesis import Outcome, Verdict
from tensorql.diagnose.localization import OutlierCriteria, largest_value
from tensorql.diagnose.matching import RenamedPair, Unmatched, find_renames, unmatched_tensors
from tensorql.diagnose.sample import FLOAT16
from tensorql.diagnose.search import Candidates
from tensorql.diagnose.symptoms import Discrepancy
from tensorql.diagnose.ties import Tie, find_ties
from tensorql.diagnose.verifier import Match, Verifier

_OUTLIER_FACTOR = 10
"""How many times the background an error must be to count as part of a local fault."""
_NOT_COMPUTED = ("param", "buffer", "constant")
_CHANGES_VALUES = ("scaled", "offset", "rounded")


@dataclass(frozen=True)
class Finding:
    cause: str
    detail: str
    fix: Fix | None = None
    residual: float | None = None


def find_causes(verifier: Verifier, outcomes: Mapping[int, Outcome]) -> dict[int, Finding]:
    """`outcomes` has the selected rows of the join, in order. Each that does not match gets a finding."""
    pipeline = _Pipeline(verifier, outcomes)
    pipeline.repair()
    pipeline.match_names()
    pipeline.check_symptoms()
    return {row: pipeline.findings.get(row) or pipeline.unknown(row) for row in pipeline.faulty}


@dataclass
class _Pipeline:
    verifier: Verifier
    outcomes: Mapping[int, Outcome]
    findings: dict[int, Finding] = field(default_factory=dict)
    candidates: dict[int, Candidates] = field(default_factory=dict)
    origins: set[int] = field(default_factory=set)
    """The rows at which error first grows, in execution order."""

    def __post_init__(self) -> None:
        self.join, self.catalog = self.verifier.join, self.verifier.join.catalog
        self.faulty = [row for row, outcome in self.outcomes.items() if not outcome.matches]
        self.usable = {side: self._usable(side) for side in ("ref", "act")}

    def _usable(self, side: SideName) -> Array:
        catalog = self.join.side(side)[0].catalog
        numbers = catalog.readable & catalog.by_dtype(lambda dtype: dtype.numeric) & (catalog.numel > 0)
        return self.join.of_side(side, numbers, False)

    def _open(self, *statuses: int) -> list[int]:
        """The rows with no finding yet and one of these statuses, whose two sides hold numbers."""
        rows = (
            row for row in self.faulty if row not in self.findings and self.outcomes[row].status in statuses
        )
        return [row for row in rows if self.usable["ref"][row] and self.usable["act"][row]]

    def repair(self) -> None:
        rows = self._open(SHAPE, NONFINITE, DIFFERS)
        matches = [
            Match(row, row, None if self.outcomes[row].status == SHAPE else self.outcomes[row])
            for row in rows
        ]
        for match, (verdict, candidates) in zip(matches, self.verifier.examine(matches)):
            row, name = match.ref, self.join.act.catalog.name[self.join.act_rows[match.ref]]
            self.candidates[row] = candidates
            if verdict is None:
                continue
            # Under shapes='flat' or 'squeeze', a reshape is only the way to the fault.
            causes = [cause for cause in verdict.hypothesis.causes if cause != "reshaped" or not match.before]
            fix = (
                Fix(row, Change(name, name, verdict.hypothesis.expression()))
                if verdict.hypothesis.fixes
                else None
            )
            residual = verdict.outcome.residual if fix else None
            self.findings[row] = Finding(
                (causes or ["reshaped"])[0], "; ".join(_details(verdict)), fix, residual
            )

    def match_names(self) -> None:
        selected = {self.outcomes[row].status for row in self.faulty}
        far_off = [row for row in self._open(SHAPE, DIFFERS) if self.candidates[row].displaced]
        no_ref, no_act = self.join.ref_rows == NULL, self.join.act_rows == NULL
        missing = np.flatnonzero(no_act & self.usable["ref"]).tolist()
        missing = missing if EXTRA in selected else [row for row in missing if row in self.outcomes]
        extra = np.flatnonzero(no_ref & self.usable["act"]).tolist()
        extra = extra if missing or far_off else [row for row in extra if row in self.outcomes]
        if not missing and not extra and len(far_off) < 2:
            return
        wanted, offered = (
            unmatched_tensors(self.verifier, "ref", missing + far_off),
            unmatched_tensors(self.verifier, "act", extra + far_off),
        )
        pairs = find_renames(
            self.verifier, wanted, offered, {row: self.outcomes[row].residual for row in far_off}
        )
        self._note_renames(pairs)
        both = np.flatnonzero(~no_ref & ~no_act & self.usable["ref"] & self.usable["act"]).tolist()
        renamed = [pair.wanted.row for pair in pairs]
        self._note_missing_copies(find_ties(self.verifier, "ref", self._left(wanted), both + renamed))
        for tie in find_ties(
            self.verifier, "act", self._left(offered), both + [pair.offered.row for pair in pairs]
        ):
            detail = f"a copy of '{tie.original.name}' that the reference does not store"
            self.findings[tie.copy.row] = Finding(
                "tied", detail, Fix(tie.copy.row, Change(tie.copy.name, None))
            )

    def _left(self, items: list[Unmatched]) -> list[Unmatched]:
        return [
            i for i in items if not i.has_namesake and i.row not in self.findings and i.row in self.outcomes
        ]

    def _note_renames(self, pairs: list[RenamedPair]) -> None:
        unproven = [pair for pair in pairs if pair.verdict is None]
        measured = iter(
            self.verifier.compare(
                [(p.wanted.row, self.verifier.tensor("act", p.offered.row)) for p in unproven]
            )
        )
        for pair in pairs:
            wanted, offered, verdict = pair.wanted, pair.offered, pair.verdict
            if verdict is None:
                notes = ["its name follows the others' rule, but its values differ too"]
                residual = next(measured).residual
            else:
                notes, residual = _details(verdict), verdict.outcome.residual
            if pair.n_alike:
                notes.append(f"{pair.n_alike:,} more may fit as well")
            expression = verdict.hypothesis.expression() if verdict else "x"
            fix = Fix(offered.row, Change(offered.name, wanted.name, expression, wanted.has_namesake))
            detail = "; ".join([f"it is '{offered.name}' in the actual", *notes])
            self.findings[wanted.row] = Finding("renamed", detail, fix, residual)
            if not offered.has_namesake:
                detail = "; ".join([f"it is '{wanted.name}' in the reference", *notes])
                self.findings[offered.row] = Finding("renamed", detail, fix, residual)

    def _note_missing_copies(self, ties: list[Tie]) -> None:
        unseen = [
            tie.original.row
            for tie in ties
            if tie.original.row not in self.outcomes and tie.original.has_namesake
        ]
        outcomes = dict(
            zip(unseen, self.verifier.compare([(row, self.verifier.tensor("act", row)) for row in unseen]))
        )
        for tie in ties:
            original = tie.original
            found, outcome = (
                self.findings.get(original.row),
                self.outcomes.get(original.row) or outcomes.get(original.row),
            )
            fix, residual = (found.fix, found.residual) if found else (None, None)
            if outcome is not None and outcome.matches:
                fix, residual = Fix(original.row, Change(original.name, original.name)), outcome.residual
            fix = fix and Fix(fix.act_row, fix.change, Copy(tie.copy.name, original.name, tie.expression))
            copy = "a copy" if tie.expression == "x" else "the transpose"
            detail = f"{copy} of '{original.name}' that the actual does not store"
            self.findings[tie.copy.row] = Finding("tied", detail, fix, residual)

    def check_symptoms(self) -> None:
        rows = self._open(NONFINITE, DIFFERS)
        profiles = self.verifier.profiles(
            {row: self._criteria(row) for row in rows if self._may_have_outliers(row)}
        )
        inherited_from, inputs = self._inherited_from(), self._model_inputs()
        for row in rows:
            facts = self.catalog.shape[row], self.outcomes[row], profiles.get(row), self._range_type(row)
            pair = Discrepancy(*facts, row in inputs, inherited_from.get(row))
            details = ((name, cause.symptom(pair)) for name, cause in CAUSES.items() if cause.symptom)
            if fitting := [(name, detail) for name, detail in details if detail is not None]:
                rivals = [f"{name} fits too: {detail}" for name, detail in fitting[1:]]
                self.findings[row] = Finding(fitting[0][0], "; ".join([fitting[0][1], *rivals]))

    def _range_type(self, row: int) -> DType:
        """A float16 run that was saved as float32 overflowed at float16's limit."""
        stated, outcome = self.verifier.tensor("act", row).dtype, self.outcomes[row]
        half = self.candidates[row].precision is FLOAT16 and outcome.act_absmax <= largest_value(FLOAT16)
        return FLOAT16 if half and stated.bits > 16 and stated.inexact else stated

    def _may_have_outliers(self, row: int) -> bool:
        outcome = self.outcomes[row]
        return (
            outcome.status == NONFINITE
            or outcome.ref_absmax > largest_value(self._range_type(row))
            or isclose(outcome.act_l2, outcome.act_absmax * sqrt(outcome.n_compared), rel_tol=1e-6)
            or 2 * outcome.n_mismatch <= outcome.n_compared
            or outcome.rmse * 2 >= _OUTLIER_FACTOR * self.candidates[row].background
        )

    def _criteria(self, row: int) -> OutlierCriteria:
        outcome, candidates, options = (
            self.outcomes[row],
            self.candidates[row],
            self.verifier.comparison.options,
        )
        ref, act = self.verifier.tensor("ref", row), self.verifier.tensor("act", row)
        atol, rtol = options.differences.tolerance_for(ref.dtype, act.dtype)
        if ref.dtype.inexact and act.dtype.inexact:
            rtol = max(rtol, candidates.precision.epsilon)
        limit, unit = largest_value(self._range_type(row)), max(outcome.ref_absmax, outcome.act_absmax) or 1.0
        # A sample that lies wholly inside the fault overstates the background.
        background = min(_OUTLIER_FACTOR * candidates.background, outcome.rmse)
        return OutlierCriteria(ref.shape, atol, rtol, background, limit, unit)

    def _run_of(self, row: int) -> Hashable:
        return tuple(column.item(row) for column in self.join.coordinates.values())

    def _computed(self) -> list[int]:
        """The selected rows that a run produced, in the order in which it did."""
        kinds = self.catalog.column("kind")
        return (
            [row for row in self.outcomes if kinds[row] not in _NOT_COMPUTED]
            if self.join.ref.catalog.ordered
            else []
        )

    def _model_inputs(self) -> set[int]:
        """A dump marks every operator's arguments as inputs; only those before any output are the model's."""
        kinds, begun = self.catalog.column("kind"), set()
        inputs = {row for row in self.faulty if self.catalog.name[row].startswith("input:")}
        for row in self._computed():
            if kinds[row] != "input":
                begun.add(self._run_of(row))
            elif self._run_of(row) not in begun:
                inputs.add(row)
        return inputs

    def _inherited_from(self) -> dict[int, str]:
        """For rows whose error has not grown, the earlier row at which the error last did."""
        inherited_from: dict[int, str] = {}
        worst: dict[Hashable, tuple[float, str]] = {}
        for row in self._computed():
            outcome, found = self.outcomes[row], self.findings.get(row)
            error = float("inf") if outcome.status == NONFINITE else outcome.residual or 0.0
            if found and found.cause not in _CHANGES_VALUES:
                # A port may store a tensor in its own order, and compute the same.
                error = found.residual or 0.0
            level, origin = worst.get(self._run_of(row), (0.0, ""))
            if level and error <= ORIGIN_GROWTH * level:
                inherited_from[row] = origin
            elif error:
                self.origins.add(row)
            worst[self._run_of(row)] = max(level, error), inherited_from.get(row, self.catalog.name[row])
        return inherited_from

    def unknown(self, row: int) -> Finding:
        outcome = self.outcomes[row]
        if outcome.status in (MISSING, EXTRA):
            side = "actual" if outcome.status == MISSING else "reference"
            return Finding("unknown", f"no tensor of the {side} was found to hold its values")
        ref, act = self.verifier.tensor("ref", row), self.verifier.tensor("act", row)
        if outcome.status == SHAPE:
            return Finding(
                "unknown", f"shape {list(act.shape)}, not {list(ref.shape)}, and no rearrangement fits"
            )
        born = "; the error is born here" if row in self.origins else ""
        if outcome.status == NONFINITE:
            return Finding("unknown", f"NaN or inf in many places{born}")
        if outcome.status == DIFFERS and ref.dtype.numeric:
            return Finding("unknown", f"rel_l2 {outcome.rel_l2:.2g}, in no pattern that was tested{born}")
        return Finding("unknown", "its values could not be compared")


def _details(verdict: Verdict) -> list[str]:
    own = " and ".join(verdict.hypothesis.causes)
    notes = [repair.detail for repair in verdict.hypothesis.repairs]
    if not verdict.outcome.matches:
        notes.append(
            "what remains is rounding" if verdict.exact else "a smaller, unexplained difference remains"
        )
    rivals = ("another such fix" if rival == own else rival for rival in verdict.rivals)
    return [*notes, *(f"{rival} fits as well" for rival in rivals)]
