"""The outcomes of the checks become an answer, with a row for each and a gate."""

from __future__ import annotations

from collections.abc import Sequence

from tensorql.answer.answer import Answer, Culprit, Gate, Judgement
from tensorql.answer.summary import TraceVerdict, Verdict
from tensorql.core.records import dataclass

UNSUPPORTED = "unsupported"
_TYPES: dict[str, type] = {
    "check": str, "verdict": str, "name": str, "position": int, "rel_l2": float, "detail": str,
}  # fmt: skip
_WORST_FIRST: tuple[Verdict, ...] = ("fault", "undecided", "imprecise", "rounding", "equal")
_PASSING = ("equal", "rounding")


@dataclass(frozen=True)
class Outcome:
    check: str
    verdict: str
    name: str | None = None
    position: int | None = None
    rel_l2: float | None = None
    detail: str | None = None
    origins: Sequence[str] = ()
    """`origins` has every step at which error is born, of which `name` is the first."""

    @property
    def failure(self) -> str | None:
        if self.verdict in _PASSING:
            return None
        return f"{self.verdict}{f' at {self.name}' if self.name else ''}: {self.detail}"


def answer_of(outcomes: Sequence[Outcome]) -> Answer:
    table = {column: [getattr(outcome, column) for outcome in outcomes] for column in _TYPES}
    answer = Answer("invariance", table, text="invariance", types=dict(_TYPES))
    taken = [outcome for outcome in outcomes if outcome.verdict != UNSUPPORTED]
    taken.sort(key=lambda outcome: _WORST_FIRST.index(outcome.verdict))
    failed = [outcome for outcome in taken if outcome.failure]
    verdict: Verdict = next(
        (each for each in _WORST_FIRST if taken and each == taken[0].verdict), "undecided"
    )
    reason = (
        (taken[0].detail if taken else "the model takes none of these checks")
        if verdict == "undecided"
        else None
    )
    origins = dict.fromkeys(
        name for outcome in failed if outcome.verdict == verdict for name in outcome.origins
    )
    answer.summary.trace = TraceVerdict(verdict, list(origins), reason=reason)
    skipped = [outcome.check for outcome in outcomes if outcome.verdict == UNSUPPORTED]
    judgements = [Judgement(outcome.check, outcome.failure) for outcome in outcomes if outcome in taken]
    answer.gate = Gate(
        "as its plain prefill",
        len(taken),
        len(failed),
        not taken,
        Culprit(failed[0].check, failed[0].failure or "") if failed else None,
        judgements.copy,
        notes=(f"the model cannot take {', '.join(skipped)}",) if skipped else (),
    )
    return answer
