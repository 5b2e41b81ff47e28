"""What `why` proposes, what it measures, and the rule by which a measurement proves a proposal."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import takewhile

from tensorql.core.statuses import CLOSE, DIFFERS, EQUAL
from tensorql.diagnose.fix.terms import Named, Term, X

MOVES_VALUES = ("transposed", "permuted_axes", "reshaped", "layout", "rotary", "permuted_rows", "flipped")

# The share of the error that may remain after a fix.
_WITHIN_ROUNDING = 1 / 3
_AFTER_REARRANGING = 1 / 8  # Leaves room for 4-bit quantisation.
_AFTER_FITTING = 1 / 32
_UNDER_A_RELATED_NAME = 1 / 2
_BY_LUCK = 1e-6
"""The most that the chance may be of unrelated values coming as close. It matters for tiny tensors."""


@dataclass(frozen=True)
class Repair:
    """One step towards a fix."""

    template: str
    """A tensor expression with `{x}` for its input, and `{1}`, `{2}` for its operands."""
    detail: str
    cause: str = ""
    """The search sets this from the registry."""
    on_reference: bool = False
    """Whether it can only be undone on the reference's side, which proves a cause but gives no fix."""
    must_match: bool = False
    """Whether nothing but rounding may remain, as with a search that could bring any values close."""
    freedom: int | None = None
    """Of a fit: how many values agree with it beyond those that decide its constants."""
    operands: tuple[Term | Named, ...] = ()


@dataclass(frozen=True)
class Hypothesis:
    """Repairs that fit a sample. The sample gives the yardsticks, each as a `rel_l2`."""

    repairs: tuple[Repair, ...]
    error: float
    """What the repairs leave."""
    rounding: float
    """What the rounding of the stored values can account for."""
    chance: float
    """What unrelated values with the reference's mean and spread would score."""

    def expression(self, on_reference: bool = False) -> Term:
        return composed(*(repair for repair in self.repairs if repair.on_reference == on_reference))

    @property
    def fixes(self) -> bool:
        return not any(repair.on_reference for repair in self.repairs)

    @property
    def layout(self) -> tuple[Repair, ...]:
        """The leading repairs that only move values."""
        return tuple(takewhile(lambda repair: repair.cause in MOVES_VALUES, self.repairs))

    @property
    def causes(self) -> list[str]:
        """Rounding counts only where it is all there is."""
        named = list(dict.fromkeys(repair.cause for repair in self.repairs))
        return [cause for cause in named if cause != "rounded"] or named


def composed(*repairs: Repair) -> Term:
    term = X
    for repair in repairs:
        term = Term(repair.template.replace("{x}", "{0}"), (term, *repair.operands))
    return term


@dataclass(frozen=True)
class Outcome:
    """A comparison of two whole tensors. The numbers cover the finite positions."""

    status: int
    rel_l2: float
    rmse: float
    n_compared: int
    n_mismatch: int
    worst_at: int
    ref_l2: float
    act_l2: float
    ref_absmax: float
    act_absmax: float
    max_abs: float

    @property
    def matches(self) -> bool:
        return self.status >= CLOSE

    @property
    def residual(self) -> float | None:
        return self.rel_l2 if self.status >= DIFFERS else None


@dataclass(frozen=True)
class Verdict:
    hypothesis: Hypothesis
    outcome: Outcome
    rivals: tuple[str, ...] = ()
    """Other causes that fit as well."""

    @property
    def exact(self) -> bool:
        """Whether nothing but rounding remains."""
        return self.outcome.matches or self.outcome.rel_l2 <= self.hypothesis.rounding

    @property
    def final(self) -> bool:
        """Whether what remains is rounding, or noise that the sample showed too, and so no second fault."""
        return self.exact or self.outcome.rel_l2 <= 2 * self.hypothesis.error

    def proven(self, before: float | None, related: bool) -> bool:
        """`before` is the pair's `rel_l2` as it stands, if any. `related` says that the names agree."""
        hypothesis, after = self.hypothesis, self.outcome
        if after.status < DIFFERS or after.status == EQUAL:
            return after.status == EQUAL
        within_rounding = after.rel_l2 <= hypothesis.rounding
        if hypothesis.causes == ["rounded"] and (before is not None or not hypothesis.fixes):
            return hypothesis.fixes and after.matches and within_rounding
        if not within_rounding and any(repair.must_match for repair in hypothesis.repairs):
            return False
        freedoms = [repair.freedom for repair in hypothesis.repairs if repair.freedom is not None]
        if before is None and not freedoms and after.matches and (related or within_rounding):
            return True
        baseline = hypothesis.chance
        if before is not None:
            baseline = before if after.matches and within_rounding else min(before, baseline)
        if self.exact:
            allowed = _WITHIN_ROUNDING
        elif before is None and related and not hypothesis.repairs:
            allowed = _UNDER_A_RELATED_NAME
        else:
            allowed = _AFTER_FITTING if freedoms else _AFTER_REARRANGING
        if not after.rel_l2 < allowed * baseline:
            return False
        return bool((after.rel_l2 / baseline) ** min([after.n_compared, *freedoms]) <= _BY_LUCK)
