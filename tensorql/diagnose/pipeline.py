"""From two snapshots to a link for each tensor, its pattern's convention, and the exceptions."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from tensorql.core.boxes import whole
from tensorql.core.statuses import DIFFERS, NONFINITE
from tensorql.core.tensor import Tensor
from tensorql.diagnose.causes.likely_bugs import FAR_ABOVE, Exceptions
from tensorql.diagnose.causes.residuals import Residuals
from tensorql.diagnose.causes.updates import Base, explain_updates
from tensorql.diagnose.evidence.propagation import Propagation, propagation
from tensorql.diagnose.evidence.verifier import Verifier
from tensorql.diagnose.hypothesis import Outcome, composed
from tensorql.diagnose.match.conventions import Conventions
from tensorql.diagnose.match.links import Link, Linker
from tensorql.diagnose.match.pairing import items_of
from tensorql.diagnose.structure.steps import Structure

_CHANGES_VALUES = ("scaled", "offset", "rounded", "mapped", "channel_scaled")


@dataclass(frozen=True)
class Context:
    """What a statement gives beside the two sides."""

    reference: str | None = None
    """What a step can call the reference, if anything."""
    base: Base | None = None
    floors: Mapping[int, float] = field(default_factory=dict)
    """For rows of the statement's join, the `rel_l2` of a run that is known to be good."""
    is_run: bool = False
    """Whether error flows from tensor to tensor, also where the reference records no order."""


class Pipeline:
    """Its rows are those of `verifier`'s join, which pairs the two sides after the steps of `structure`."""

    def __init__(self, given: Verifier, outcomes: Mapping[int, Outcome], context: Context) -> None:
        """`outcomes` has the selected rows of the given join, in order."""
        self.given, self.given_outcomes, self.context = given, outcomes, context
        self.is_run = context.is_run or given.join.ref.catalog.ordered
        self.structure = Structure(given, {given.join.catalog.name[row] for row in outcomes}, self.is_run)
        self.structure.find(outcomes, context.reference)
        self.verifier = self.structure.verifier
        self.given_rows = self._given_rows()
        self.outcomes = self._outcomes()
        self.floors = {row: context.floors[at] for row, at in self.given_rows.items() if at in context.floors}
        self.linker = Linker(self.verifier, self.outcomes, self.is_run)
        made = {name for name, origin in self.structure.origins.items() if origin.cause in ("fused", "split")}
        self.linker.link(self.structure.partners, self.structure.strays, made)
        self.links = self.linker.links
        usable = self.verifier.usable("ref")
        rows = [row for row in sorted({*self.outcomes, *self.links}) if usable[row]]
        self.copies = {tie.copy.row for tie in self.linker.missing_copies}
        self.items = items_of(self.verifier, "ref", [row for row in rows if row not in self.copies])
        self.usual = self._conventions()
        self.flow = Propagation()
        self.exceptions: dict[int, str] = {}

    def _given_rows(self) -> dict[int, int]:
        if self.verifier is self.given:
            return {row: row for row in range(len(self.given.join))}
        given = {_key(self.given, row): row for row in range(len(self.given.join))}
        keys = (_key(self.verifier, row) for row in range(len(self.verifier.join)))
        return {row: given[key] for row, key in enumerate(keys) if key in given}

    def _outcomes(self) -> dict[int, Outcome]:
        if self.verifier is self.given:
            return dict(self.given_outcomes)
        structure, names = self.structure, self.verifier.join.catalog.name
        changed = {*structure.origins, *structure.decoded.values(), *structure.folded}
        places, statuses = (
            {self.given.place(row) for row in self.given_outcomes},
            self.verifier.comparison.statuses,
        )
        found: dict[int, Outcome | None] = {}
        for row, name in enumerate(names.tolist()):
            at = self.given_rows.get(row)
            if at is not None and at in self.given_outcomes:
                is_same = name not in changed and statuses[row] == self.given.comparison.statuses[at]
                found[row] = self.given_outcomes[at] if is_same else None
            elif at is None and name in structure.selected and self.verifier.place(row) in places:
                found[row] = None
        fresh = iter(self.verifier.outcomes(np.array([row for row in found if not found[row]], np.int64)))
        return {row: outcome or next(fresh) for row, outcome in found.items()}

    def _conventions(self) -> dict[int, Link]:
        return Conventions(self.verifier, self.items, self.links).find()

    def explain(self) -> None:
        """Looks further into what the links leave, and then settles the exceptions."""
        self._adopt_conventions()
        links, quantised = self.links, self.storage()
        for row, link in links.items():
            if self.is_noise(row) and not link.proven:
                links[row] = replace(link, proven=True)
        # Quantisation explains an error of the usual size, so only the others are looked into.
        suspects = self._exceptions() if any(quantised.values()) else {}
        rows = [
            row
            for row, link in links.items()
            if link.outcome.status in (NONFINITE, DIFFERS)
            and link.verdict.hypothesis.fixes
            and (link.error or not link.proven)
            and not self.is_noise(row)
            and (not quantised.get(row) or row in suspects or link.error > 0.3)
            and row not in self.structure.strays
        ]
        before = dict(links)
        if rows:
            residuals = Residuals(self.verifier, links, rows, self.linker.candidates)
            residuals.search(thorough=not self.is_run)
            if self.context.base:
                explain_updates(residuals, self.context.base)
            self.flow = propagation(self.verifier, self._passed_on(), self._tensors_of)
            residuals.check_symptoms(self.flow)
            residuals.survey(self.context.reference, {row for row in rows if quantised.get(row)})
            self.linker.share_repairs()
        for row in [row for row, link in links.items() if link.tentative]:
            del links[row]
        if links != before:
            self.usual = self._conventions()
        self.exceptions = self._exceptions()

    def _adopt_conventions(self) -> None:
        """A tensor that proves nothing itself is judged as its pattern would have it."""
        holders = {link.act: row for row, link in self.links.items()}
        for row, usual in self.usual.items():
            own, holder = self.links.get(row), holders.get(usual.act, row)
            if (own and own.proven) or (holder != row and holder in self.links and self.links[holder].proven):
                continue
            if holder != row and holder in self.links and self.links[holder].act == usual.act:
                del self.links[holder]
            if not own or own.tentative or own.act != usual.act or usual.error <= 2 * own.error:
                self.links[row] = usual

    def is_noise(self, row: int) -> bool:
        link = self.links.get(row)
        return bool(link and row in self.floors and link.error <= FAR_ABOVE * self.floors[row])

    def storage(self) -> dict[int, str | None]:
        """For each link, the quantisation scheme of one side, if the other is not stored so."""
        join, found = self.verifier.join, {}
        ours, theirs = (snapshot.catalog.column("storage") for snapshot in (join.ref, join.act))
        for row, link in self.links.items():
            origin = self.structure.origins.get(self.verifier.name("act", link.act))
            sides = (origin and origin.storage) or theirs[join.act_rows[link.act]], ours[join.ref_rows[row]]
            narrow = (s for s in sides if s and s.lower() not in ("f32", "f16", "bf16", "f64"))
            found[row] = next(narrow, None) if sides[0] != sides[1] else None
        return found

    def _passed_on(self) -> dict[int, float]:
        errors = {}
        for row, link in self.links.items():
            causes, standing = link.verdict.hypothesis.causes, self.outcomes.get(row)
            # A port may store a tensor in its own order, and compute the same.
            changed = link.proven and link.act == row and causes and causes[0] in _CHANGES_VALUES
            outcome = standing if changed and standing else link.outcome
            error = float("inf") if outcome.status == NONFINITE else outcome.residual or 0.0
            errors[row] = 0.0 if self.is_noise(row) or link.tentative else error
        return errors

    def _exceptions(self) -> dict[int, str]:
        absorbed = self.absorbed()
        items = [item for item in self.items if item.name not in absorbed and item.row in self.outcomes]
        judge = Exceptions(self.verifier, items, self.links, self.usual)
        if self.is_run and self.verifier.join.ref.catalog.ordered:
            found = {row: "" for row in self.flow.origins if row in self.usual}
        else:
            found = judge.by_residual(self.storage())
        ties = {row for row, link in self.links.items() if link.symptom and link.symptom[0] == "tie"}
        found = {row: reason for row, reason in found.items() if not self.is_noise(row) and row not in ties}
        for row in self.floors.keys() & self.usual.keys() - self.flow.inherited_from.keys():
            if self.usual[row].error > FAR_ABOVE * self.floors[row]:
                found[row] = f"the known-good run has rel_l2 {self.floors[row]:.2g}"
        found |= {item.row: "" for item in items if self._is_counter(item.row)}
        found |= dict.fromkeys(self.structure.strays, "") | judge.by_convention()
        return dict(sorted(found.items()))

    def single_values(self, row: int) -> tuple[float, float] | None:
        """The reference's value and the actual's, if each is one real number and they differ."""
        link = self.links.get(row)
        if link is None or link.outcome.status != DIFFERS or link.outcome.n_compared != 1:
            return None
        sides = self.verifier.tensor("ref", row), self.verifier.tensor("act", link.act)
        if any(tensor.numel != 1 or tensor.dtype.kind == "complex" for tensor in sides):
            return None
        ref, act = (self.verifier.read(tensor, [whole(tensor.shape)]).item() for tensor in sides)
        return ref, act

    def _is_counter(self, row: int) -> bool:
        """A whole number that differs, such as an optimiser's step, is never noise."""
        values = None if self.is_run else self.single_values(row)
        return values is not None and all(value.is_integer() for value in values)

    def _tensors_of(self, row: int) -> tuple[Tensor, Tensor]:
        """Return the two sides of a link, laid out alike but with no value repaired."""
        link = self.links[row]
        layout = composed(*link.verdict.hypothesis.layout)
        return self.verifier.tensor("ref", row), layout.applied(self.verifier.tensor("act", link.act))

    def absorbed(self) -> dict[str, str]:
        """The reference's tensors that the actual has multiplied into another, each with that one's name."""
        join, found = self.verifier.join, dict[str, str]()
        for row, link in self.links.items():
            for repair in (
                repair for repair in link.repairs if link.proven and repair.cause == "channel_scaled"
            ):
                named = (leaf for operand in repair.operands for leaf in operand.leaves() if leaf.snapshot)
                found |= {leaf.name: join.catalog.name[row] for leaf in named}

        def is_gone(row: int) -> bool:
            link = self.links.get(row)
            return link is None or (link.symptom or ("",))[0] == "constant"

        gone = {item.name for item in self.items if item.name in found and is_gone(item.row)}
        return {name: holder for name, holder in found.items() if name in gone}


def _key(verifier: Verifier, row: int) -> Hashable:
    return verifier.join.catalog.name[row], verifier.place(row)
