"""An explanation becomes a finding for each row of the statement that is not plainly right."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace

from tensorql.answer import notes
from tensorql.answer.notes import Finding, Note, Remark
from tensorql.core.statuses import DIFFERS, EXTRA, MISSING, SHAPE
from tensorql.diagnose.evidence.sample import FLOAT16
from tensorql.diagnose.evidence.verifier import Outcome, Verifier
from tensorql.diagnose.fix.terms import X
from tensorql.diagnose.fix.views import Views, terms_of
from tensorql.diagnose.match.items import grouped
from tensorql.diagnose.match.links import Link, Noise
from tensorql.diagnose.match.ties import find_ties
from tensorql.diagnose.pipeline import Explanation
from tensorql.diagnose.repairs import Repair
from tensorql.diagnose.score import FEW, ROUNDING
from tensorql.names.roles import could_be_attention
from tensorql.targets.architectures import DERIVED_TENSORS
from tensorql.trace.graph import input_names


class Findings:
    def __init__(self, explanation: Explanation, given: Verifier) -> None:
        self._explanation = explanation
        self._pairing = pairing = explanation.pairing
        self._given = given
        self._verifier = pairing.verifier
        self._structure = pairing.structure
        self._decoded = set(pairing.structure.decoded.values())
        self._views = Views(pairing, given)
        self._unfolded = self._views.unfolded(pairing.links)
        self._terms = terms_of({**pairing.links, **self._unfolded})
        self._fixes = self._views.fixes(self._terms)
        self._exceptions = explanation.judgement.exceptions
        self._untied = self._untied_copies()

    def fix(self, warnings: list[str]) -> list[str]:
        """Return steps that mend all that can be mended."""
        return self._views.steps(self._terms, warnings)

    def view(self) -> list[str]:
        """Return steps that apply the conventions only."""
        usual = self._pairing.usual
        others = {row: link for row, link in usual.items() if link is not self._pairing.links.get(row)}
        unfolded = {row: link for row, link in self._unfolded.items() if row in usual and row not in others}
        return self._views.steps(terms_of({**usual, **unfolded, **self._views.unfolded(others)}), [])

    def rows(self, given_outcomes: Mapping[int, Outcome]) -> dict[int, Finding]:
        """The keys are rows of the statement's own join."""
        pairing = self._pairing
        of_ref = {row: self._of_link(row, link) for row, link in pairing.links.items()}
        of_act = {
            link.act: self._seen_from_actual(of_ref[row], row)
            for row, link in pairing.links.items()
            if link.act != row
        }
        of_ref |= dict(self._of_missing_copies(of_ref))
        of_act = dict(self._of_extra_copies()) | of_act
        of_name = dict(self._of_vanished(of_ref))
        own_rows = {at: row for row, at in pairing.given_rows.items()}
        found = {}
        for at, outcome in given_outcomes.items():
            row = own_rows.get(at, -1)
            name = self._given.join.catalog.name[at]
            finding = of_name.get((name, self._given.place(at)))
            if outcome.status == EXTRA:
                found[at] = finding or of_act.get(row) or self._of_extra(at, outcome)
                continue
            link = pairing.links.get(row)
            is_noise = (
                link
                and link.noise is Noise.KNOWN_GOOD
                and outcome.status == DIFFERS
                and not self._fixes[row].steps()
            )
            if row in self._exceptions or not (outcome.matches or is_noise):
                found[at] = self._judged(row, finding or of_ref.get(row) or self._of_unpaired(at, outcome))
        return found

    def _judged(self, row: int, finding: Finding) -> Finding:
        if reasons := self._explanation.judgement.outliers.get(row):
            return replace(finding, notes=(*finding.notes, *reasons), is_outlier=True)
        if row not in self._exceptions:
            return finding
        reasons = (*self._untied.get(row, ()), *self._reasons(row))
        return replace(
            finding,
            notes=(*finding.notes, *reasons),
            shared=(*finding.shared, *reasons),
            is_exception=True,
            is_explained=False,
        )

    def _reasons(self, row: int) -> tuple[Note, ...]:
        own = self._pairing.links.get(row)
        usual = self._pairing.usual.get(row)
        if not own or not usual or own.act == usual.act:
            return self._exceptions[row]
        name = self._verifier.name("act", usual.act)
        making = self._structure.made.get(name)
        return (notes.ShouldBe(making.place if making and making.place else notes.Elsewhere(name, "act")),)

    def _untied_copies(self) -> dict[int, tuple[Note, ...]]:
        links = self._pairing.links
        wrong = [row for row in self._exceptions if row in links and links[row].error][:FEW]
        sound = (
            [row for row, link in links.items() if not link.error]
            if wrong and not self._pairing.linker.is_run
            else []
        )
        return {
            tie.copy.row: (notes.Untied(tie.original.name),)
            for tie in find_ties(self._verifier, "ref", wrong, sound)
        }

    def _of_link(self, row: int, link: Link) -> Finding:
        name = self._verifier.name("ref", row)
        making = self._structure.made.get(self._verifier.name("act", link.act))
        repairs = self._repairs(row, link) if link.is_proven else []
        shared = tuple(self._whereabouts(row, link, repairs))
        causes = [repair.cause for repair in repairs]
        leading = [
            "channel_scaled" if name in self._structure.folded and link.is_proven else None,
            making.cause if making and (link.is_proven or making.cause in ("fused", "split")) else None,
            "flipped" if "flipped" in causes else None,
            "renamed"
            if link.act != row
            and not self._is_required_name(row, link)
            and not {"mapped", "shifted"} & {*causes}
            else None,
            *(cause for cause in causes if cause != "rounded"),
            *causes,
            "quantized" if link.noise is Noise.QUANTISATION else None,
            link.symptom.cause if link.symptom else None,
        ]
        cause = next(filter(None, leading), "renamed" if link.act != row and not link.error else "unknown")
        said = (*shared, *self._remainder(row, link))
        usual = self._pairing.usual.get(row)
        if cause == "unknown" and link.outcome.matches and usual and usual.repairs:
            cause = usual.hypothesis.causes[0]
            said = shared = (Remark.MATCHES_AS_IT_STANDS,)
        steps = [*(making.steps if making else ()), *self._fixes[row].steps()]
        after = self._unfolded.get(row, link)
        works = bool(steps) and self._is_mended(row, link, after)
        is_inexact = link.error or link.noise is Noise.QUANTISATION
        return Finding(
            cause,
            said,
            shared,
            fix=" | ".join(steps) if works else None,
            residual=after.outcome.residual if works or (steps and link.act != row) else None,
            remains=link.outcome.residual if is_inexact else None,
            symptom=link.cause if link.error and not (link.is_near and _is_only_coarse(link)) else None,
            is_explained=not link.error and (bool(shared) or link.outcome.matches),
            is_doubtful=any(map(_is_no_convention, link.repairs)),
            needs_steps=bool(steps) and cause not in ("quantized", "rounded"),
        )

    def _is_required_name(self, row: int, link: Link) -> bool:
        """Under a target, the name says nothing of a tensor that is wrong."""
        requirement = self._structure.required.get(self._verifier.name("ref", row))
        return (
            bool(requirement and requirement.name == self._verifier.name("act", link.act))
            and row in self._exceptions
        )

    def _repairs(self, row: int, link: Link) -> list[Repair]:
        repairs = list(link.repairs)
        if link.act == row and self._pairing.outcomes.get(row, link.outcome).status != SHAPE:
            # Under shapes='flat' or 'squeeze', a reshape is only the way to the fault.
            repairs = [repair for repair in repairs if repair.cause != "reshaped"] or repairs
        if could_be_attention(self._verifier.name("ref", row)):
            return repairs
        return [_as_packing(repair) for repair in repairs]

    def _whereabouts(self, row: int, link: Link, repairs: list[Repair]) -> Iterator[Note]:
        """Say where the tensor is, and what was done to it."""
        name = self._verifier.name("ref", row)
        source = self._verifier.name("act", link.act)
        making = self._structure.made.get(source)
        if making and making.place:
            yield replace(making.place, is_proven=link.is_proven)
        yield from making.notes if making else ()
        if link.act != row and not (making and (making.place or making.cause == "split")):
            yield notes.Elsewhere(source, "act")
        yield from dict.fromkeys(repair.note for repair in repairs)
        if name in self._structure.folded and link.is_proven:
            yield self._structure.folded[name].repair(name).note
        if name in self._decoded:
            yield notes.Quantised(self._verifier.join.catalog.column("storage")[row], "ref")
        elif link.scheme and not (making and any(isinstance(note, notes.Quantised) for note in making.notes)):
            yield notes.Quantised(link.scheme.storage)

    def _remainder(self, row: int, link: Link) -> Iterator[Note]:
        """Say what is known of the error that the repairs leave."""
        outcome = link.outcome
        symptom = link.symptom
        if self._verifier.name("ref", row) in self._structure.unsorted:
            return
        if link.noise is Noise.QUANTISATION:
            yield notes.Remainder(outcome.rel_l2, is_quantisation=True)
        elif link.noise and (link.repairs or not symptom):
            yield Remark.ROUNDING_REMAINS if link.noise is Noise.ROUNDING else Remark.NOISE_REMAINS
        elif link.error and link.is_proven and link.repairs and link.cause == "unknown":
            yield Remark.MORE_REMAINS
        elif link.error and link.act != row:
            yield Remark.VALUES_DIFFER
        has_further_cause = link.hypothesis.is_fitted and link.cause != "unknown"
        if link.error and (has_further_cause or not link.is_proven) and link.expression != X:
            yield notes.After(link.expression.text())
        if outcome.status == SHAPE:
            yield notes.OtherShape(self._verifier.shape("act", link.act), self._verifier.shape("ref", row))
        elif (
            outcome.status == DIFFERS
            and symptom
            and symptom.cause in ("unknown", "rounded")
            and outcome.n_compared > 1
        ):
            yield notes.Remainder(outcome.rel_l2)
        yield from link.description
        if row in self._explanation.flow.origins and not link.repairs and link.cause == "unknown":
            # Several inputs meet in code that was not recorded, as q, k and v do in attention.
            yield notes.Born(input_names(self._verifier.join.catalog, row))
        own = link.hypothesis.causes
        yield from (notes.Rival(() if causes == own else causes) for causes in link.rivals)

    def _is_mended(self, row: int, link: Link, after: Link) -> bool:
        name = self._verifier.name("ref", row)
        if not link.is_near or not link.hypothesis.fixes or name in self._decoded:
            return False
        usual = self._pairing.usual.get(row)
        is_usual = usual and (usual.act, usual.expression) == (link.act, link.expression)
        if link.error and is_usual and row in self._exceptions:
            return False  # Steps that its whole pattern takes do not mend an exception.
        if name not in self._structure.folded:
            return True
        # Undoing a fold magnifies the error of the channels that it had made small.
        return after is not link and (
            after.outcome.matches
            or after.outcome.rel_l2 <= FEW * max(link.outcome.rel_l2, ROUNDING * FLOAT16.epsilon)
        )

    def _seen_from_actual(self, finding: Finding, row: int) -> Finding:
        ours = notes.Elsewhere(self._verifier.name("ref", row), "ref")
        return replace(
            finding,
            notes=tuple(ours if isinstance(note, notes.Elsewhere) else note for note in finding.notes),
        )

    def _of_missing_copies(self, of_ref: Mapping[int, Finding]) -> Iterator[tuple[int, Finding]]:
        for tie in self._pairing.missing_copies:
            said = (notes.CopyOf(tie.original.name, "act", tie.is_transposed),)
            finding = Finding("tied", said, said)
            link = self._pairing.links.get(tie.original.row)
            original = of_ref.get(tie.original.row)
            if link and original and (original.fix or link.outcome.matches):
                steps = [*filter(None, [original.fix]), self._fixes[tie.copy.row].steps()[-1]]
                finding = replace(
                    finding,
                    fix=" | ".join(steps),
                    residual=link.outcome.residual,
                    is_explained=not link.error,
                )
            yield tie.copy.row, finding

    def _of_extra_copies(self) -> Iterator[tuple[int, Finding]]:
        for tie in self._pairing.extra_copies:
            if fix := self._fixes.get(tie.copy.row):
                said = (notes.CopyOf(tie.original.name, "ref"),)
                yield tie.copy.row, Finding("tied", said, said, " | ".join(fix.steps()), is_explained=True)

    def _of_vanished(self, of_ref: Mapping[int, Finding]) -> Iterator[tuple[Hashable, Finding]]:
        """Yield the name and place of each tensor that a step or a fold has removed or made into others."""
        verifier = self._verifier
        structure = self._structure
        kept = set(verifier.join.catalog.name.tolist())
        makings = (
            (row, structure.made.get(verifier.name("act", link.act)))
            for row, link in self._pairing.links.items()
        )
        made = grouped(
            ((source, verifier.place(row)), row)
            for row, making in makings
            if making
            for source in making.sources
            if source not in kept
        )
        for key, rows in made.items():
            first = next((of_ref[row] for row in rows if of_ref[row].fix), of_ref[rows[0]])
            names = tuple(verifier.name("ref", row) for row in rows)
            note = notes.Holds(
                names, is_part=first.cause != "fused", is_proven=all(of_ref[row].fix for row in rows)
            )
            yield key, replace(first, notes=(note,))
        holders = dict(self._explanation.absorbed)
        for fold in structure.folds:
            holders |= dict.fromkeys(fold.names - structure.folded.keys(), fold.weight.name)
        gone: dict[str, tuple[str, Note]] = {
            name: ("channel_scaled", notes.FoldedInto(holder)) for name, holder in holders.items()
        }
        gone |= {
            name: ("quantized", notes.PartOfQuantised(weight))
            for name, weight in structure.decoded.items()
            if name not in kept
        }
        for skipped in structure.target.skipped.values() if structure.target else ():
            gone |= {
                name: ("omitted", Remark.ADDED if name in DERIVED_TENSORS else Remark.LEFT_OUT)
                for name in skipped
            }
        for place in {verifier.place(row) for row in self._pairing.links}:
            for name, (cause, said) in gone.items():
                yield (name, place), Finding(cause, (said,), (said,), is_explained=True)

    def _of_extra(self, at: int, outcome: Outcome) -> Finding:
        """Only a target can say that a tensor should not be there."""
        finding = self._of_unpaired(at, outcome)
        if not self._structure.target or not self._given.usable("act")[at]:
            return finding
        return replace(finding, shared=finding.notes, is_exception=True)

    def _of_unpaired(self, at: int, outcome: Outcome) -> Finding:
        if outcome.status in (MISSING, EXTRA):
            return Finding("unknown", (notes.OneSided("act" if outcome.status == MISSING else "ref"),))
        if outcome.status == SHAPE:
            return Finding(
                "unknown", (notes.OtherShape(self._given.shape("act", at), self._given.shape("ref", at)),)
            )
        return Finding("unknown", (Remark.NOT_COMPARED,))


def _is_no_convention(repair: Repair) -> bool:
    """No format loses values as a clamp does, or changes only what was learnt since a base model."""
    return isinstance(repair.note, notes.InUpdate) or (repair.on_reference and repair.cause != "rounded")


def _is_only_coarse(link: Link) -> bool:
    """Tell whether its error is that of a quantisation, or is only what a fitted constant leaves."""
    if link.cause != "unknown":
        return False
    return link.hypothesis.is_fitted or any(isinstance(note, notes.Levels) for note in link.description)


def _as_packing(repair: Repair) -> Repair:
    """Outside attention, the rotary order comes from how codes are packed."""
    if not isinstance(repair.note, notes.Rotary):
        return repair
    return replace(repair, cause="permuted_rows", note=replace(repair.note, could_be_attention=False))
