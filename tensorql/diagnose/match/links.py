"""A link says which tensor of the actual holds one of the reference's, and how well, after which repairs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import field, replace
from enum import Enum, auto
from math import inf

from tensorql.aggregations.batch import SideName
from tensorql.answer.notes import Note
from tensorql.core.dtypes import narrower_float
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.core.statuses import DIFFERS, NONFINITE, UNCHECKED
from tensorql.core.tensor import Tensor
from tensorql.diagnose.evidence.quantisation import GroupPeaks, has_biased_groups, is_unbiased, is_usual_cost
from tensorql.diagnose.evidence.sample import chance_of, sample_boxes
from tensorql.diagnose.evidence.verifier import Outcome, Pair, Verifier
from tensorql.diagnose.fix.terms import Term
from tensorql.diagnose.match.items import grouped
from tensorql.diagnose.repairs import MOVES_VALUES, Hypothesis, Repair
from tensorql.diagnose.score import FAR, GAIN, ROUNDING, SLACK, UNRELATED, about_as_good, is_related
from tensorql.execution.executors.budget import BudgetError
from tensorql.quantization.costs import Scheme, scheme_of
from tensorql.views.operations.reshape import reshaped

_FAILED = Outcome(UNCHECKED, inf, inf, 0, 0, 0, 0, 0, 0, 0, inf)


class Noise(Enum):
    """These can account for an error that no repair removes."""

    ROUNDING = auto()
    QUANTISATION = auto()
    KNOWN_GOOD = auto()


@dataclass(frozen=True)
class Symptom:
    """A `Symptom` is a cause that no view undoes."""

    cause: str
    notes: tuple[Note, ...]


@dataclass(frozen=True)
class Trial:
    """A `Trial` pairs the reference of one row of the join with the actual of that row or of another."""

    row: int
    act: int
    hypothesis: Hypothesis = field(default_factory=Hypothesis)


@dataclass(frozen=True)
class Link:
    act: int
    hypothesis: Hypothesis
    outcome: Outcome
    chance: float = UNRELATED
    """`chance` is the `rel_l2` that unrelated values would have."""
    noise: Noise | None = None
    scheme: Scheme | None = None
    """`scheme` is how one side is quantised, if the other is not stored so."""
    cost: float | None = None
    """`cost` is the `rel_l2` that the scheme should give these values, where that was worked out."""
    rivals: tuple[tuple[str, ...], ...] = ()
    """`rivals` holds the causes of other repairs that fit as well."""
    symptom: Symptom | None = None

    @property
    def repairs(self) -> tuple[Repair, ...]:
        return self.hypothesis.repairs

    @property
    def expression(self) -> Term:
        return self.hypothesis.expression()

    @property
    def cause(self) -> str:
        """Return the cause of what the repairs leave."""
        return self.symptom.cause if self.symptom else "unknown"

    @property
    def description(self) -> tuple[Note, ...]:
        return self.symptom.notes if self.symptom else ()

    @property
    def error(self) -> float:
        """Return what remains beyond noise."""
        if self.outcome.residual is None:
            return inf
        return 0.0 if self.outcome.matches or self.noise else self.outcome.rel_l2

    @property
    def is_proven(self) -> bool:
        """Tell whether the values bear out the pairing and the repairs."""
        return is_related(self.error, self.chance)

    @property
    def is_near(self) -> bool:
        return FAR * self.error <= self.chance

    @property
    def left(self) -> float:
        """Return the error by which repairs are ranked, without the noise that a scale has magnified."""
        return 0.0 if self.outcome.matches else self.outcome.rel_l2 * min(1.0, abs(self.hypothesis.scale))

    def improves_on(self, other: Link | None) -> bool:
        if self.outcome.status < NONFINITE or (other and other.outcome.matches):
            return False
        if self.outcome.matches:
            return True
        if not is_related(self.outcome.rel_l2, self.chance):
            return False
        if other is None or other.outcome.status < NONFINITE:
            return True
        return self.outcome.status >= other.outcome.status and GAIN * self.left < other.left


Links = Mapping[int, Link]
"""The keys are the rows of the join that have the reference's tensors."""


@dataclass
class Linker:
    """A `Linker` measures trials on whole tensors, and says what noise can explain."""

    verifier: Verifier
    is_run: bool
    floors: Mapping[int, float]
    """`floors` has each row's `rel_l2` in a run that is known to be good."""
    storages: Mapping[str, str]
    """`storages` has the scheme of each tensor of the actual that a step has decoded."""

    def __post_init__(self) -> None:
        join = self.verifier.join
        self._stored = {
            side: join.of_side(side, join.side(side)[0].catalog.column("storage"), None)
            for side in join.sides
        }
        self._chances: dict[int, float] = {}

    def scheme(self, row: int, act: int) -> tuple[Scheme, SideName] | None:
        ours = scheme_of(self._stored["ref"][row])
        theirs = scheme_of(self.storages.get(self.verifier.name("act", act)) or self._stored["act"][act])
        sides: list[tuple[Scheme | None, SideName]] = [(ours, "ref"), (theirs, "act")]
        return None if ours == theirs else max((scheme, side) for scheme, side in sides if scheme)

    def repaired(self, row: int, link: Link) -> Tensor:
        return link.expression.applied(self.verifier.tensor("act", link.act))

    def suits(self, trial: Trial) -> bool:
        """Tell whether the repairs give the actual the reference's shape."""
        try:
            tensor = trial.hypothesis.expression().applied(self.verifier.tensor("act", trial.act))
        except TensorQLError:
            return False
        return tensor.shape == self.verifier.shape("ref", trial.row)

    def measured(self, trials: Sequence[Trial]) -> list[Link]:
        """A repair that overflows or fails is dropped, and never ends the statement."""
        is_safe = [
            all(repair.cause in MOVES_VALUES for repair in trial.hypothesis.repairs) for trial in trials
        ]
        safe = iter(self._outcomes([trial for trial, flag in zip(trials, is_safe) if flag]))
        risky = iter(self._outcomes_or_failures([trial for trial, flag in zip(trials, is_safe) if not flag]))
        return self.linked(trials, [next(safe if flag else risky) for flag in is_safe])

    def linked(self, trials: Sequence[Trial], outcomes: Sequence[Outcome]) -> list[Link]:
        links = [self._link(trial, outcome) for trial, outcome in zip(trials, outcomes)]
        # Heavy tails make a sound quantiser err more than is usual, which only the values can show.
        doubtful = [
            at
            for at, link in enumerate(links)
            if link.scheme and link.scheme.has_known_groups and link.error > 0 and link.is_near
        ]
        tasks = [GroupPeaks(self._quantised(trials[at])) for at in doubtful]
        for at, size in zip(
            doubtful, self.verifier.run(tasks, "pricing quantisation", sum(task.nbytes for task in tasks))
        ):
            link = links[at]
            assert link.scheme
            cost = size * link.scheme.step * link.outcome.rel_l2 / link.outcome.rmse
            is_noise = link.outcome.rel_l2 <= SLACK * cost and self._is_unbiased(trials[at], link)
            noise = Noise.QUANTISATION if is_noise else None
            links[at] = replace(link, cost=cost, noise=noise)
        return links

    def with_better(self, links: Links, trials: Sequence[Trial]) -> Links:
        """Replace each link by the simplest of its trials that improve on it about as much as any."""
        changed = dict(links)
        found = zip(trials, self.measured(trials))
        better = grouped(
            (trial.row, (trial.row, link)) for trial, link in found if link.improves_on(links.get(trial.row))
        )
        for options in better.values():
            changed[options[0][0]] = simplest([link for _, link in options])
        return changed

    def _pair(self, trial: Trial) -> Pair:
        hypothesis = trial.hypothesis
        theirs = hypothesis.expression().applied(self.verifier.tensor("act", trial.act))
        if hypothesis.fixes:
            return trial.row, theirs
        return hypothesis.expression(on_reference=True).applied(
            self.verifier.tensor("ref", trial.row)
        ), theirs

    def _outcomes(self, trials: Sequence[Trial]) -> list[Outcome]:
        with_rows = any(self.scheme(trial.row, trial.act) for trial in trials)
        return self.verifier.compare([self._pair(trial) for trial in trials], with_rows)

    def _outcomes_or_failures(self, trials: Sequence[Trial]) -> list[Outcome]:
        try:
            return self._outcomes(trials)
        except BudgetError:
            raise
        except TensorQLError:
            if len(trials) == 1:
                return [_FAILED]
        half = len(trials) // 2
        return self._outcomes_or_failures(trials[:half]) + self._outcomes_or_failures(trials[half:])

    def _link(self, trial: Trial, outcome: Outcome) -> Link:
        scheme = self.scheme(trial.row, trial.act)
        link = Link(trial.act, trial.hypothesis, outcome, scheme=scheme[0] if scheme else None)
        if outcome.matches or outcome.status < NONFINITE:
            return link
        link = replace(link, chance=self._chance(trial.row))
        return replace(link, noise=self._noise(trial, link)) if outcome.status == DIFFERS else link

    def _noise(self, trial: Trial, link: Link) -> Noise | None:
        error = link.outcome.rel_l2
        ours = self.verifier.tensor("ref", trial.row).dtype
        theirs = self.verifier.tensor("act", trial.act).dtype
        narrower = narrower_float(ours, theirs)
        rounding = ROUNDING * narrower.epsilon if narrower and ours is not theirs else 0.0
        if trial.row in self.floors:
            return Noise.KNOWN_GOOD if error <= FAR * self.floors[trial.row] else None
        if link.scheme and is_usual_cost(link.scheme, link.outcome) and self._is_unbiased(trial, link):
            return Noise.QUANTISATION
        rounding = max(rounding, trial.hypothesis.rounding)
        # Rounding leaves no element far off, and does not make a tensor one value throughout.
        is_even = link.outcome.max_abs <= FAR * rounding * link.outcome.ref_absmax
        return Noise.ROUNDING if error <= rounding and is_even and is_related(error, link.chance) else None

    def _is_unbiased(self, trial: Trial, link: Link) -> bool:
        first, theirs = self._pair(trial)
        ours = first if isinstance(first, Tensor) else self.verifier.tensor("ref", first)
        if not is_unbiased(link.outcome) or "complex" in (ours.dtype.kind, theirs.dtype.kind):
            return False
        return not has_biased_groups(self.verifier, ours, reshaped(theirs, ours.shape))

    def _chance(self, row: int) -> float:
        if row not in self._chances:
            tensor = self.verifier.tensor("ref", row)
            self._chances[row] = chance_of(self.verifier.read(tensor, sample_boxes(tensor.shape)))
        return self._chances[row]

    def _quantised(self, trial: Trial) -> Tensor:
        scheme = self.scheme(trial.row, trial.act)
        assert scheme
        return self.verifier.tensor(scheme[1], trial.row if scheme[1] == "ref" else trial.act)


def simplest(links: Sequence[Link]) -> Link:
    """A repair that gives a fix comes before one that only names a cause, unless it leaves more."""
    level = about_as_good(links, lambda link: link.left)
    best = min(level, key=lambda link: link.hypothesis.complexity)
    others = (link.hypothesis for link in level if link is not best and link.hypothesis.fixes)
    rivals = (
        other.causes
        for other in others
        if not other.is_fitted and 0 < len(other.causes) <= len(best.hypothesis.causes)
    )
    return replace(best, rivals=tuple(dict.fromkeys(causes for causes in rivals if causes != ("rounded",))))
