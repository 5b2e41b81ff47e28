"""A pairing gives three views: one that mends all it can, one of the conventions, and one for `align`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from tensorql.core.records import dataclass
from tensorql.diagnose.evidence.verifier import Verifier
from tensorql.diagnose.fix.fixes import Change, Copy, Fix, joined_steps
from tensorql.diagnose.fix.terms import Named, Term
from tensorql.diagnose.match.links import Link, Links
from tensorql.diagnose.pipeline import Pairing
from tensorql.diagnose.repairs import KEEP_THE_SHAPE, Hypothesis, Repair, composed
from tensorql.names.families import families
from tensorql.names.roles import without_prefixes

Terms = Mapping[int, tuple[Link, Term]]


@dataclass
class Views:
    pairing: Pairing
    given: Verifier
    """`given` has the statement's own join."""

    def __post_init__(self) -> None:
        self._verifier = self.pairing.verifier
        self._offered = set(self._verifier.join.act.catalog.name.tolist())

    def unfolded(self, links: Links) -> dict[int, Link]:
        """For each folded tensor, return the link that also undoes the fold, if that can be measured."""
        pairing = self.pairing
        folds = pairing.structure.folded if pairing.context.reference else {}
        hypotheses = {}
        for row, link in links.items():
            if (name := self._verifier.name("ref", row)) in folds and link.outcome.residual is not None:
                hypotheses[row] = Hypothesis((*link.repairs, folds[name].repair(name)))
        pairs = [
            (
                self.given.tensor("ref", pairing.given_rows[row]),
                each.expression().applied(self._verifier.tensor("act", links[row].act)),
            )
            for row, each in hypotheses.items()
        ]
        measured = zip(hypotheses.items(), self._verifier.compare(pairs))
        return {
            row: replace(links[row], hypothesis=hypothesis, outcome=outcome)
            for (row, hypothesis), outcome in measured
            if outcome.residual is not None
        }

    def fixes(self, terms: Terms) -> dict[int, Fix]:
        verifier = self._verifier
        fixes = {}
        for row, (link, term) in terms.items():
            source = verifier.name("act", link.act)
            target = source if link.act == row else verifier.name("ref", row)
            fixes[row] = Fix(
                link.act, Change(source, target, term, source != target and target in self._offered)
            )
        for tie in (tie for tie in self.pairing.missing_copies if tie.original.row in fixes):
            original = Named(tie.original.name, verifier.tensor("ref", tie.original.row))
            copy = Copy(tie.copy.name, Term("transpose({0})" if tie.is_transposed else "{0}", (original,)))
            fixes[tie.copy.row] = replace(fixes[tie.original.row], copy=copy)
        held = {link.act for link, _ in terms.values()}
        copies = (tie.copy for tie in self.pairing.extra_copies if tie.copy.row not in held)
        return fixes | {copy.row: Fix(copy.row, Change(copy.name, None)) for copy in copies}

    def steps(self, terms: Terms, warnings: list[str]) -> list[str]:
        outcomes = self.pairing.outcomes
        selected = (
            (row, fix) for row, fix in self.fixes(terms).items() if row in outcomes or fix.act_row in outcomes
        )
        fixes = {row: fix for row, fix in selected if fix.steps()}
        sound = [row for row, outcome in outcomes.items() if outcome.matches and row not in fixes]
        return [
            *self.pairing.structure.steps,
            *joined_steps(self._verifier.join, fixes.values(), sound, warnings),
        ]

    def alignment(self) -> list[str]:
        """Return the conventions that change no value, and those that a target requires."""
        return self.steps(self.layouts(), [])

    def safe_alignment(self) -> list[str]:
        """Leave out each step that could be undoing a bug, unless a target requires it."""
        layouts = self.layouts()
        swaps = set(self._swaps())
        doubtful = {*swaps, *self._rearrangements()} - self.pairing.required.keys()
        terms = {row: each for row, each in layouts.items() if row not in doubtful}
        for row in doubtful - swaps:
            link = layouts[row][0]
            changes_shape = self._verifier.shape("act", link.act) != self._verifier.shape("ref", row)
            kept = (
                repair
                for repair in link.hypothesis.layout
                if changes_shape and repair.cause not in KEEP_THE_SHAPE
            )
            terms[row] = link, composed(*kept)
        return [
            step
            for step in self.steps(dict(sorted(terms.items())), [])
            if step not in self.pairing.structure.sorts
        ]

    def layouts(self) -> Terms:
        required = self.pairing.required
        usual = sorted(self.pairing.usual.items())
        return {
            row: (link, composed(*(link.repairs if row in required else link.hypothesis.layout)))
            for row, link in usual
        }

    def _swaps(self) -> Iterator[int]:
        """Yield the rows whose partner is named like another tensor of the reference, but for a prefix."""
        names = set(self._verifier.join.ref.catalog.name.tolist())
        tails = {tail for name in names for tail in without_prefixes(name)}
        for row, link in self.pairing.usual.items():
            source = self._verifier.name("act", link.act)
            target = self._verifier.name("ref", row)
            is_its_own = target in without_prefixes(source) or source in without_prefixes(target)
            is_anothers = source in tails or not names.isdisjoint(without_prefixes(source))
            if link.act != row and is_anothers and (source in names or not is_its_own):
                yield row

    def _rearrangements(self) -> Iterator[int]:
        """Yield the rows that keep their shape, unless their layout is plainly that of the whole model."""
        verifier = self._verifier
        usual = self.pairing.usual
        keeps_shape = {
            row
            for row, link in usual.items()
            if verifier.shape("act", link.act) == verifier.shape("ref", row)
        }
        members = families(verifier.join.ref.catalog.name.tolist())
        general: set[Repair] = {
            repair
            for row, link in usual.items()
            if row not in keeps_shape
            for repair in link.hypothesis.layout
        }
        for rank in {len(verifier.shape("ref", row)) for row in usual}:
            rows = [row for row in usual if len(verifier.shape("ref", row)) == rank]
            if len({members[verifier.name("ref", row)].pattern for row in rows}) > 1:
                general |= set.intersection(*(set(usual[row].hypothesis.layout) for row in rows))
        for row, link in usual.items():
            for repair in link.hypothesis.layout:
                if repair.cause in KEEP_THE_SHAPE or (row in keeps_shape and repair not in general):
                    yield row


def terms_of(links: Links) -> Terms:
    """A repair of the reference is no step for the actual."""
    return {
        row: (link, link.expression if link.hypothesis.fixes else composed(*link.hypothesis.layout))
        for row, link in sorted(links.items())
    }
