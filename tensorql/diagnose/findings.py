"""The rows of `why` and its views, in words and steps."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import takewhile

from tensorql.core.errors import some_of
from tensorql.core.statuses import DIFFERS, EXTRA, MISSING, NONFINITE, SHAPE
from tensorql.diagnose.fix.fixes import Change, Copy, Fix, joined_steps
from tensorql.diagnose.fix.terms import Named, Term, X
from tensorql.diagnose.hypothesis import Verdict, composed
from tensorql.diagnose.match.links import FAR_OFF, Link, assumed
from tensorql.diagnose.pipeline import Pipeline

_NOT_ATTENTION = re.compile(r"(?!.*(att|rope|rot|qk))(.*(ffn|mlp|expert|feed_?forward))", re.IGNORECASE)
_HEADS = re.compile(r"of size (\d+) along axis (\d+)")
_UNFOLDED = 4
"""How many times the error of a folded tensor its fix may leave."""
_UNFOLDED_ROUNDING = 1e-3


@dataclass(frozen=True)
class Finding:
    cause: str
    detail: str
    fix: str | None = None
    residual: float | None = None
    exception: bool = False
    gist: str = ""
    """The part of the detail that its pattern may share."""
    remains: float | None = None
    """The `rel_l2` after whatever was done to it, also where that is no fix."""
    unsettled: str | None = None
    """Where `cause` only says which tensor it is, the cause of its error."""


class Findings:
    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline, self.verifier, self.structure = pipeline, pipeline.verifier, pipeline.structure
        self.offered = set(self.verifier.join.act.catalog.name.tolist())
        self.storage = pipeline.storage()
        self.unfolded = self._unfolded(pipeline.links)

    # Steps

    def _unfolded(self, links: Mapping[int, Link]) -> dict[int, Link | None]:
        """For each folded tensor, the link that also undoes the fold, if that works."""
        pipeline, folds = self.pipeline, self.structure.folded
        rows = [row for row, link in links.items() if self.verifier.name("ref", row) in folds]
        found: dict[int, Link | None] = dict.fromkeys(rows)
        rows = [row for row in rows if pipeline.context.reference and links[row].outcome.residual is not None]
        repairs, pairs = [], []
        for row in rows:
            name, link = self.verifier.name("ref", row), links[row]
            repairs.append(assumed([*link.repairs, folds[name].repair(name)]))
            act = repairs[-1].expression().applied(self.verifier.tensor("act", link.act))
            pairs.append((pipeline.given.tensor("ref", pipeline.given_rows[row]), act))
        for row, hypothesis, outcome in zip(rows, repairs, self.verifier.compare([*pairs])):
            if outcome.residual is not None:
                found[row] = replace(links[row], verdict=Verdict(hypothesis, outcome))
        return found

    def _fix(self, row: int, link: Link, expression: Term) -> Fix:
        source = self.verifier.name("act", link.act)
        target = source if link.act == row else self.verifier.name("ref", row)
        return Fix(link.act, Change(source, target, expression, source != target and target in self.offered))

    def _fixes(self, expressions: Mapping[int, tuple[Link, Term]]) -> dict[int, Fix]:
        linker = self.pipeline.linker
        fixes = {row: self._fix(row, link, term) for row, (link, term) in expressions.items()}
        for tie in (tie for tie in linker.missing_copies if tie.original.row in fixes):
            original = Named(tie.original.name, self.verifier.tensor("ref", tie.original.row))
            copy = Copy(tie.copy.name, Term(tie.template, (original,)))
            fixes[tie.copy.row] = replace(fixes[tie.original.row], copy=copy)
        held = {link.act for link, _ in expressions.values()}
        copies = (tie.copy for tie in linker.extra_copies if tie.copy.row not in held)
        return fixes | {copy.row: Fix(copy.row, Change(copy.name, None)) for copy in copies}

    def _steps(self, expressions: Mapping[int, tuple[Link, Term]], warnings: list[str]) -> list[str]:
        pipeline = self.pipeline
        fixes = {
            row: fix
            for row, fix in self._fixes(expressions).items()
            if fix.steps() and (row in pipeline.outcomes or fix.act_row in pipeline.outcomes)
        }
        sound = [row for row, outcome in pipeline.outcomes.items() if outcome.matches and row not in fixes]
        return [*self.structure.steps, *joined_steps(self.verifier.join, fixes.values(), sound, warnings)]

    def _terms(
        self, links: Mapping[int, Link], unfolded: Mapping[int, Link | None]
    ) -> dict[int, tuple[Link, Term]]:
        terms = {}
        for row, link in sorted(links.items()):
            hypothesis = (unfolded.get(row) or link).verdict.hypothesis
            terms[row] = link, hypothesis.expression() if hypothesis.fixes else composed(*hypothesis.layout)
        return terms

    def fix(self, warnings: list[str]) -> list[str]:
        return self._steps(self._terms(self.pipeline.links, self.unfolded), warnings)

    def view(self) -> list[str]:
        usual, links = self.pipeline.usual, self.pipeline.links
        others = {row: link for row, link in usual.items() if link is not links.get(row)}
        return self._steps(self._terms(usual, self.unfolded | self._unfolded(others)), [])

    def alignment(self) -> list[str]:
        """The view's names, layouts, fusion and dequantisation."""
        terms = {}
        for row, link in sorted(self.pipeline.usual.items()):
            layout = link.verdict.hypothesis.layout
            terms[row] = link, composed(*takewhile(lambda repair: not repair.operands, layout))
        return self._steps(terms, [])

    # Rows

    def rows(self) -> dict[int, Finding]:
        """By the rows of the statement's own join."""
        pipeline, given = self.pipeline, self.pipeline.given
        fixes = self._fixes(self._terms(pipeline.links, self.unfolded))
        of_ref = {row: self._of_link(row, link, fixes[row]) for row, link in pipeline.links.items()}
        of_act = {
            link.act: self._of_partner(of_ref[row], row, link)
            for row, link in pipeline.links.items()
            if link.act != row
        }
        self._note_copies(of_ref, of_act, fixes)
        of_name = self._of_vanished(of_ref)
        own_rows, found = {at: row for row, at in pipeline.given_rows.items()}, {}
        for at, outcome in pipeline.given_outcomes.items():
            row, name = own_rows.get(at, -1), given.join.catalog.name[at]
            if outcome.status == EXTRA:
                found[at] = of_name.get((name, given.place(at))) or of_act.get(row) or self._unpaired(at)
                continue
            is_exception = row in pipeline.exceptions
            is_plain = (
                row >= 0 and pipeline.is_noise(row) and not fixes[row].steps() and outcome.status == DIFFERS
            )
            if (outcome.matches or is_plain) and not is_exception:
                continue
            finding = of_name.get((name, given.place(at))) or of_ref.get(row) or self._unpaired(at)
            if is_exception:
                detail = "; ".join(filter(None, [finding.detail, self._reason(row)]))
                finding = replace(finding, exception=True, detail=detail)
            found[at] = finding
        return found

    def _reason(self, row: int) -> str:
        own, usual = self.pipeline.links.get(row), self.pipeline.usual.get(row)
        if not own or not usual or own.act == usual.act:
            return self.pipeline.exceptions[row]
        origin = self.structure.origins.get(name := self.verifier.name("act", usual.act))
        place = origin.place.partition(" of '")[0] if origin and origin.place else f"'{name}'"
        return f"it should be {place}"

    def _of_link(self, row: int, link: Link, fix: Fix) -> Finding:
        name, source = self.verifier.name("ref", row), self.verifier.name("act", link.act)
        origin, fold, stored = (
            self.structure.origins.get(source),
            self.structure.folded.get(name),
            self.storage[row],
        )
        quantised = bool(stored) and not link.symptom and 0 < link.error < FAR_OFF
        proven = link.proven or quantised
        causes, notes = self._causes(row, link) if proven else [], list[str]()
        if origin:
            place = f"{'it is' if proven else 'its place is'} {origin.place}" if origin.place else ""
            notes += filter(None, [place, *origin.notes])
        if link.act != row and not (origin and (origin.place or origin.cause == "split")):
            notes.append(f"it is '{source}' in the actual")
        notes += [self._worded(name, repair.detail) for repair in link.repairs if proven]
        notes += [fold.repair(name).detail] if fold and proven else []
        if stored and not (origin and origin.cause in ("quantized", "fused")):
            decoded = name in self.structure.decoded.values()
            notes.append(
                f"the reference is quantised as {stored}; add '| dequantize' to it"
                if decoded
                else f"it is quantised as {stored}"
            )
        gist = "; ".join(notes)
        notes += ["its values differ too"] if link.act != row and not proven else []
        notes += filter(None, self._remainder(row, link, quantised))
        if link.n_alike:
            notes.append(f"{link.n_alike:,} more may fit as well")
        leading = [
            *(["channel_scaled"] if fold and proven else []),
            *([origin.cause] if origin and (proven or origin.cause in ("fused", "split")) else []),
            *(["flipped"] if "flipped" in causes else []),
            *(["renamed"] if link.act != row and not {"mapped", "shifted"} & {*causes} else []),
            *causes,
            *(["quantized"] if quantised else []),
            *(link.symptom[:1] if link.symptom else []),
            "unknown",
        ]
        usual = self.pipeline.usual.get(row)
        if link.outcome.matches and leading == ["unknown"] and usual and usual.repairs:
            leading, notes = usual.verdict.hypothesis.causes, ["it matches the reference as it stands"]
        steps, after = [*(origin.steps if origin else ()), *fix.steps()], link
        works = proven and link.verdict.hypothesis.fixes and name not in self.structure.decoded.values()
        # Steps that its whole pattern takes do not mend an exception.
        is_usual = usual and (usual.act, usual.expression) == (link.act, link.expression)
        works = works and not (link.error and is_usual and row in self.pipeline.exceptions)
        works = works and link.error < FAR_OFF
        if fold:
            after = self.unfolded[row] or link
            allowed = max(_UNFOLDED * link.outcome.rel_l2, _UNFOLDED_ROUNDING)
            works = works and after is not link and after.outcome.rel_l2 <= allowed
        residual = after.outcome.residual if steps and (works or link.act != row) else None
        text = " | ".join(steps) if steps and works else None
        unsettled = None if proven else (link.symptom or ("unknown",))[0]
        remains = link.outcome.residual if link.error else None
        return Finding(leading[0], "; ".join(notes), text, residual, False, gist, remains, unsettled)

    def _causes(self, row: int, link: Link) -> list[str]:
        causes = link.verdict.hypothesis.causes
        if link.act == row and self.pipeline.outcomes.get(row, link.outcome).status != SHAPE:
            # Under shapes='flat' or 'squeeze', a reshape is only the way to the fault.
            causes = [cause for cause in causes if cause != "reshaped"] or causes
        if _NOT_ATTENTION.match(self.verifier.name("ref", row)):
            causes = ["permuted_rows" if cause == "rotary" else cause for cause in causes]
        return causes

    @staticmethod
    def _worded(name: str, detail: str) -> str:
        """Outside attention, the rotary order comes from how codes are packed."""
        if not _NOT_ATTENTION.match(name) or not (heads := _HEADS.search(detail)):
            return detail
        how = "its two halves are interleaved" if "interleaved" in detail else "the even positions come first"
        return f"the order differs within blocks of {heads[1]} along axis {heads[2]}: in each, {how}"

    def _remainder(self, row: int, link: Link, quantised: bool) -> list[str]:
        """What is said of the error that the repairs leave."""
        verdict, outcome = link.verdict, link.outcome
        born = [self._birth(row)] if row in self.pipeline.flow.origins else []
        if row in self.structure.strays:
            return [f"its rows do not follow those of '{self.structure.strays[row]}'"]
        if quantised:
            return [f"that leaves rel_l2 {outcome.rel_l2:.2g}"]
        if link.proven:
            own = " and ".join(verdict.hypothesis.causes)
            rivals = [
                f"{'another such fix' if rival == own else rival} fits as well" for rival in verdict.rivals
            ]
            if outcome.matches:
                return rivals
            if verdict.exact or self.pipeline.is_noise(row):
                return [
                    "what remains is rounding" if verdict.exact else "what remains is within the noise",
                    *rivals,
                ]
            return ["a smaller, unexplained difference remains", *(link.symptom or ())[1:], *rivals]
        after = f"after {link.expression.text()[:120]}, " if link.expression != X else ""
        if (values := self.pipeline.single_values(row)) and (link.symptom or ("unknown",))[0] == "unknown":
            return [f"{values[1]:.9g} where the reference has {values[0]:.9g}", *born]
        if link.symptom and link.symptom[0] != "unknown":
            return [after + link.symptom[1]]
        if outcome.status == SHAPE:
            shapes = list(self.verifier.shape("act", link.act)), list(self.verifier.shape("ref", row))
            return ["shape {}, not {}, and no rearrangement fits".format(*shapes)]
        if outcome.status == NONFINITE:
            return [f"{after}NaN or inf in many places", *born]
        return [
            f"{after}rel_l2 {outcome.rel_l2:.2g}, in no pattern that was tested",
            *(link.symptom or ())[1:],
            *born,
        ]

    def _birth(self, row: int) -> str:
        """Several inputs meet in code that was not recorded, as q, k and v do in attention."""
        inputs = json.loads(self.verifier.join.catalog.column("inputs")[row] or "[]")
        unrecorded = f", or in the code that combines {some_of(inputs, 5)}" if len(inputs) > 1 else ""
        return f"the error is born here{unrecorded}"

    def _of_partner(self, finding: Finding, row: int, link: Link) -> Finding:
        ours, theirs = self.verifier.name("ref", row), self.verifier.name("act", link.act)
        detail = finding.detail.replace(f"'{theirs}' in the actual", f"'{ours}' in the reference", 1)
        return replace(finding, detail=detail)

    def _note_copies(
        self, of_ref: dict[int, Finding], of_act: dict[int, Finding], fixes: Mapping[int, Fix]
    ) -> None:
        for tie in self.pipeline.linker.extra_copies:
            detail = f"a copy of '{tie.original.name}' that the reference does not store"
            if tie.copy.row not in of_act:
                of_act[tie.copy.row] = Finding(
                    "tied", detail, " | ".join(fixes[tie.copy.row].steps()), gist=detail
                )
        for tie in self.pipeline.linker.missing_copies:
            copy = "a copy" if tie.template == "{0}" else "the transpose"
            detail = f"{copy} of '{tie.original.name}' that the actual does not store"
            finding = Finding("tied", detail, gist=detail)
            link, original = self.pipeline.links.get(tie.original.row), of_ref.get(tie.original.row)
            if link and original and (original.fix or link.outcome.matches):
                steps = [*filter(None, [original.fix]), fixes[tie.copy.row].steps()[-1]]
                finding = replace(finding, fix=" | ".join(steps), residual=link.outcome.residual)
            of_ref[tie.copy.row] = finding

    def _of_vanished(self, of_ref: Mapping[int, Finding]) -> dict[tuple[str, object], Finding]:
        """By name and place, for the tensors that a step or a fold has made into others."""
        pipeline, structure, found = self.pipeline, self.structure, {}
        made: dict[tuple[str, object], list[int]] = {}
        kept = {*self.offered, *self.verifier.join.ref.catalog.name.tolist()}
        for row, link in pipeline.links.items():
            origin = structure.origins.get(self.verifier.name("act", link.act))
            for source in (source for source in (origin.sources if origin else ()) if source not in kept):
                made.setdefault((source, self.verifier.place(row)), []).append(row)
        for key, rows in made.items():
            first = next((of_ref[row] for row in rows if of_ref[row].fix), of_ref[rows[0]])
            names = some_of([self.verifier.name("ref", row) for row in rows])
            verb = "holds" if first.cause == "fused" else "is a part of"
            verb = verb if all(of_ref[row].fix for row in rows) else f"{verb}, or should,"
            found[key] = replace(first, detail=f"it {verb} the reference's {names}")
        holders = pipeline.absorbed()
        for fold in structure.folds:
            holders |= dict.fromkeys(fold.names - structure.folded.keys(), fold.weight.name)
        places = {self.verifier.place(row) for row in pipeline.links}
        for name, holder, place in ((*entry, place) for entry in holders.items() for place in places):
            detail = f"it is folded into '{holder}'"
            found[name, place] = Finding("channel_scaled", detail, gist=detail)
        for name, weight, place in (
            (*entry, place) for entry in structure.decoded.items() for place in places
        ):
            if name not in kept:
                detail = f"a part of the reference's quantised '{weight}'"
                found[name, place] = Finding("quantized", detail, gist=detail)
        return found

    def _unpaired(self, at: int) -> Finding:
        given, status = self.pipeline.given, self.pipeline.given_outcomes[at].status
        if status in (MISSING, EXTRA):
            side = "actual" if status == MISSING else "reference"
            return Finding("unknown", f"no tensor of the {side} was found to hold its values")
        if status == SHAPE:
            shapes = (list(given.shape(side, at)) for side in ("act", "ref"))
            return Finding("unknown", "shape {}, not {}, and no rearrangement fits".format(*shapes))
        return Finding("unknown", "its values could not be compared")
