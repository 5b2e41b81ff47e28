"""Some steps come before pairing. After them, each tensor has at most one counterpart."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import field, replace

import numpy as np

from tensorql.aggregations.batch import SIDES, SideName
from tensorql.answer import notes
from tensorql.answer.notes import Note, PartOf
from tensorql.core.catalog import Catalog
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Snapshot
from tensorql.core.statuses import EXTRA, MISSING, SHAPE
from tensorql.diagnose.causes.search import Probe, search
from tensorql.diagnose.evidence.verifier import Outcome, Verifier
from tensorql.diagnose.fix.fixes import map_steps, skip_step
from tensorql.diagnose.fix.terms import Term, X, viewed
from tensorql.diagnose.match.items import Item, grouped, items_of
from tensorql.diagnose.match.pairing import Partner, pair_by_samples
from tensorql.diagnose.repairs import composed
from tensorql.diagnose.score import GAIN
from tensorql.diagnose.structure.codes import find_readings
from tensorql.diagnose.structure.cut_search import CutSearch
from tensorql.diagnose.structure.cuts import Cut, cutting_steps, joining_steps
from tensorql.diagnose.structure.folding import Fold, find_folds
from tensorql.diagnose.structure.point_sets import find_point_sets
from tensorql.diagnose.structure.target import Requirement, Target, target_of
from tensorql.language.values import quoted
from tensorql.names.families import families, spread
from tensorql.names.rename_rules import literal
from tensorql.names.roles import parent_of
from tensorql.quantization.step import looks_quantized
from tensorql.relational.join import pair

_MAX_DEPTH = 3
"""There may be layers, then experts, then the parts of a fused weight."""
_ANCHORS = 3


@dataclass(frozen=True)
class Making:
    """A `Making` says how steps made a tensor from those of the actual."""

    cause: str
    sources: tuple[str, ...]
    notes: tuple[Note, ...] = ()
    steps: tuple[str, ...] = ()
    place: PartOf | None = None
    storage: str | None = None


@dataclass
class Structure:
    verifier: Verifier
    """`verifier` has the two sides as they are after the steps."""
    selected: set[str]
    """`selected` names the statement's rows, and what was made from those."""
    steps: list[str] = field(default_factory=list)
    sorts: list[str] = field(default_factory=list)
    """`sorts` are those of the steps that put rows in the reference's order."""
    reference_steps: list[str] = field(default_factory=list)
    made: dict[str, Making] = field(default_factory=dict)
    decoded: dict[str, str] = field(default_factory=dict)
    """For each name of the reference that `dequantize` takes away or changes, this has its layer's weight."""
    folds: list[Fold] = field(default_factory=list)
    folded: dict[str, Fold] = field(default_factory=dict)
    """`folded` has the reference's tensors that are now as the actual should have them."""
    unsorted: set[str] = field(default_factory=set)
    """`unsorted` names the tensors that do not follow the order of their key."""
    target: Target | None = None
    partners: dict[int, Partner] = field(default_factory=dict)

    @property
    def required(self) -> Mapping[str, Requirement]:
        return self.target.required if self.target else {}


def find_structure(
    verifier: Verifier, outcomes: Mapping[int, Outcome], reference: str | None, is_run: bool
) -> Structure:
    """`reference` is what a step can call the reference, if anything."""
    builder = _Builder(Structure(verifier, {verifier.join.catalog.name[row] for row in outcomes}), is_run)
    if reference:
        builder.sort(outcomes, reference)
    builder.dequantize()
    builder.follow_target()
    if not is_run:
        builder.fold(reference)
    builder.join_parts()
    builder.cut_wholes()
    return builder.found


@dataclass
class _Builder:
    found: Structure
    is_run: bool

    def _snapshot(self, side: SideName) -> Snapshot:
        return self.found.verifier.join.side(side)[0]

    def _names(self, side: SideName) -> list[str]:
        return list(dict.fromkeys(self._snapshot(side).catalog.name.tolist()))

    def _put(self, side: SideName, snapshot: Snapshot) -> None:
        sides = {"ref": self._snapshot("ref"), "act": self._snapshot("act"), side: snapshot}
        self.found.verifier = self.found.verifier.of_join(pair(**sides))

    def _try(self, side: SideName, steps: Sequence[str]) -> bool:
        try:
            self._put(side, viewed(self._snapshot(side), steps, self._snapshot("ref")))
        except TensorQLError:  # A part's name may be taken, or a shape may vary from step to step.
            return False
        return True

    def _apply(self, steps: Sequence[str]) -> bool:
        """Apply steps to the actual, and keep them if they work."""
        works = bool(steps) and self._try("act", steps)
        self.found.steps += steps if works else []
        return works

    def _note(self, name: str, making: Making) -> None:
        """What it was made from may have been made itself."""
        made = self.found.made
        earlier = [made[source] for source in making.sources if source in made]
        roots = (
            root
            for source in making.sources
            for root in (made[source].sources if source in made else [source])
        )
        made[name] = replace(
            making,
            sources=tuple(roots),
            notes=(*making.notes, *(earlier[0].notes if earlier else ())),
            steps=(*dict.fromkeys(step for each in earlier for step in each.steps), *making.steps),
            storage=making.storage or (earlier[0].storage if earlier else None),
        )
        if self.found.selected.intersection(making.sources):
            self.found.selected.add(name)

    def sort(self, outcomes: Mapping[int, Outcome], reference: str) -> None:
        name = self.found.verifier.name
        sets: dict[str, dict[str, bool | None]] = {}
        for points in find_point_sets(self.found.verifier, outcomes):
            key = name("ref", points.key)
            sets.setdefault(key, {key: None}).update(
                (name("ref", row), flag) for row, flag in points.follows.items()
            )
        steps = {
            key: f"sort {', '.join(map(literal, names))} by {literal(key)} like {quoted(reference)}"
            for key, names in sets.items()
        }
        if not self._apply(list(steps.values())):
            return
        self.found.sorts += steps.values()
        for key, names in sets.items():
            for own, follows in names.items():
                self._note(
                    own, Making("permuted_rows", (own,), (notes.KeyOrder(key, follows),), (steps[key],))
                )
            self.found.unsorted.update(own for own, follows in names.items() if follows is False)

    def dequantize(self) -> None:
        start = self.found.verifier
        sides = [side for side in SIDES if looks_quantized(self._snapshot(side))]
        if (
            sides
            and all(self._try(side, ["dequantize"]) for side in sides)
            and self._is_better_decoded(start, sides)
        ):
            for side in sides:
                self._note_layers(side, start.join.side(side)[0].catalog)
            return
        self.found.verifier = start
        if "ref" not in sides:
            self._read_codes()

    def _is_better_decoded(self, start: Verifier, sides: Sequence[SideName]) -> bool:
        """Between two forms of one layout the codes say more, unless they stand for the same values."""
        verifier = self.found.verifier
        if len(sides) == 1:
            return bool(self._snapshot(sides[0]).catalog.readable.all()) or not find_readings(start)
        if (
            np.isin(start.comparison.statuses, [SHAPE, MISSING, EXTRA]).sum()
            > np.isin(verifier.comparison.statuses, [SHAPE, MISSING, EXTRA]).sum()
        ):
            return True
        rows = np.flatnonzero(np.not_equal(verifier.join.catalog.column("storage"), np.array(None)))
        return all(outcome.matches for outcome in verifier.outcomes(rows))

    def _read_codes(self) -> None:
        readings = find_readings(self.found.verifier)
        names = self._names("act")
        parts = [part for reading in readings.values() for part in reading.term.names]
        steps = map_steps({name: reading.term for name, reading in readings.items()}, names)
        if readings and self._apply([*steps, *skip_step(parts, names)]):
            for name, reading in readings.items():
                self._note_quantised(
                    name, reading.scheme, map_steps({name: reading.term}, []), [name, *reading.term.names]
                )

    def _note_quantised(self, name: str, storage: str, steps: Sequence[str], sources: Sequence[str]) -> None:
        note = notes.Quantised(storage, "act")
        self._note(name, Making("quantized", tuple(sources), (note,), tuple(steps), storage=storage))

    def _note_layers(self, side: SideName, before: Catalog) -> None:
        after = self._snapshot(side).catalog
        stored = dict(zip(before.name.tolist(), before.column("storage").tolist()))
        now = dict(zip(after.name.tolist(), after.column("storage").tolist()))
        weights = {name: storage for name, storage in now.items() if storage != stored.get(name)}
        sources: dict[str, list[str]] = {name: [name] if name in stored else [] for name in weights}
        stems = {parent_of(name): name for name in weights} | {name: name for name in weights}
        for name in sorted(stored.keys() - now.keys()):
            prefixes = (name[:stop] for stop in range(len(name), -1, -1))
            if (weight := next((stems[prefix] for prefix in prefixes if prefix in stems), None)) is not None:
                sources[weight].append(name)
        if side == "act":
            self.found.steps.append("dequantize")
            for name, storage in weights.items():
                self._note_quantised(name, storage, ["dequantize"], sources[name])
            return
        self.found.reference_steps.append("dequantize")
        self.found.decoded = {source: name for name, own in sources.items() for source in own}
        self.found.selected |= {
            name for source, name in self.found.decoded.items() if source in self.found.selected
        }

    def follow_target(self) -> None:
        target = None if self.is_run else target_of(self.found.verifier)
        if target is None:
            return
        self.found.target = target
        steps = {}
        for side in SIDES:
            names = self._names(side)
            steps[side] = [*map_steps(target.changes[side], names), *skip_step(target.skipped[side], names)]
        if steps["ref"] and self._try("ref", steps["ref"]):
            self.found.reference_steps += steps["ref"]
        self._apply(steps["act"])
        self._cut(target.cuts["act"])
        self._join(target.cuts["ref"], {})

    def fold(self, reference: str | None) -> None:
        found = self.found
        found.folds = find_folds(found.verifier, reference)
        if not found.folds:
            return
        ref = self._snapshot("ref")
        rows = {name: row for row, name in enumerate(ref.catalog.name.tolist())}
        tensors = {rows[name]: tensor for fold in found.folds for name, tensor in fold.folded().items()}
        found.folded = {name: fold for fold in found.folds for name in fold.folded()}
        gone = {name for fold in found.folds for name in fold.names} - found.folded.keys()
        kept = [row for name, row in rows.items() if name not in gone]
        self._put("ref", ref.with_tensors(tensors).take(np.array(kept)))

    def _pair(self) -> None:
        """What the target pairs needs no samples."""
        verifier = self.found.verifier
        rows = (
            {name: row for row, name in enumerate(verifier.join.catalog.name.tolist())}
            if self.found.target
            else {}
        )
        is_usable = {side: verifier.usable(side) for side in SIDES}
        partners = {}
        for name, requirement in self.found.required.items():
            ours = rows.get(name)
            theirs = rows.get(requirement.name)
            if (
                ours is not None
                and theirs is not None
                and is_usable["ref"][ours]
                and is_usable["act"][theirs]
            ):
                partners[ours] = Partner(theirs, requirement.repairs)
        settled = {*partners, *(partner.row for partner in partners.values())}
        self.found.partners = partners | pair_by_samples(verifier, self.is_run, settled)

    def _unpaired(self, side: SideName) -> list[Item]:
        """Return one for each name."""
        verifier = self.found.verifier
        is_open = np.isin(verifier.comparison.statuses, [SHAPE, MISSING, EXTRA]) & verifier.real(side)
        taken = {*self.found.partners, *(partner.row for partner in self.found.partners.values())}
        has_both = verifier.real("ref") & verifier.real("act")

        def has_other_size(row: int) -> bool:
            return not has_both[row] or verifier.tensor("ref", row).numel != verifier.tensor("act", row).numel

        rows = [row for row in np.flatnonzero(is_open).tolist() if row not in taken and has_other_size(row)]
        by_name = grouped((item.name, item) for item in items_of(verifier, side, rows))
        return [items[0] for items in by_name.values()]

    def _search(self, side: SideName, earlier: Sequence[Cut]) -> list[Cut]:
        wholes = self._unpaired(side)
        parts = self._unpaired("ref" if side == "act" else "act") if wholes else []
        cuts = CutSearch(self.found.verifier, side, wholes, parts).run(earlier) if len(parts) > 1 else []
        return [
            cut for cut in cuts if cut.is_unnamed or self.found.selected.intersection([cut.whole, *cut.parts])
        ]

    def cut_wholes(self) -> None:
        done: list[Cut] = []
        for _ in range(_MAX_DEPTH):
            cuts = self._search("act", done)
            if not self._cut(cuts):
                return
            done += cuts
            self._pair()

    def _cut(self, cuts: Sequence[Cut]) -> bool:
        if not self._apply(cutting_steps(cuts, self._names("act"))):
            return False
        for cut in cuts:
            whole = self.found.made.get(cut.whole) or Making("fused", (cut.whole,))
            steps = (*whole.steps, *cutting_steps([cut], []))
            outer = whole.place or PartOf(cut.whole, ())
            for number, part in enumerate(cut.parts):
                place = replace(outer, parts=(cut.place_of(number), *outer.parts))
                self.found.made[part] = replace(whole, cause="fused", place=place, steps=steps)
            self.found.selected.update(cut.parts if cut.whole in self.found.selected else ())
        return True

    def join_parts(self) -> None:
        """Cut the reference, lay the actual's tensors out as its parts are, and join those in reverse."""
        self._pair()
        start = self.found.verifier, self.found.partners
        rounds: list[list[Cut]] = []
        while len(rounds) < _MAX_DEPTH:
            cuts = self._search("ref", [cut for cuts in rounds for cut in cuts])
            if not cuts or not self._try("ref", cutting_steps(cuts, self._names("ref"))):
                break
            rounds.append(cuts)
            self._pair()
        if not rounds:
            return
        layouts = self._layouts({part for cuts in rounds for cut in cuts for part in cut.parts})
        self.found.verifier, self.found.partners = start
        steps = map_steps(layouts, self._names("act"))
        if not steps or self._apply(steps):
            for cuts in reversed(rounds):
                self._join(cuts, layouts)
            self._pair()

    def _join(self, cuts: Sequence[Cut], layouts: Mapping[str, Term]) -> None:
        act = self._snapshot("act")
        rows = {name: row for row, name in enumerate(act.catalog.name.tolist())}
        cuts = [cut for cut in cuts if all(part in rows for part in cut.parts)]
        tensors = {part: act.tensor(rows[part]) for cut in cuts for part in cut.parts}
        if not self._apply(joining_steps(cuts, self._names("act"), tensors.__getitem__)):
            return
        storages = act.catalog.column("storage")
        for cut in cuts:
            steps = [step for part in cut.parts for step in map_steps({part: layouts.get(part, X)}, [])]
            steps += joining_steps([cut], [], tensors.__getitem__)
            parts = tuple(cut.parts)
            note = notes.InParts(cut.axis, parts)
            self._note(
                cut.whole, Making("split", parts, (note,), tuple(steps), storage=storages[rows[parts[0]]])
            )

    def _layouts(self, parts: set[str]) -> dict[str, Term]:
        """For each part that the actual has, return what gives most of its family the reference's layout."""
        verifier = self.found.verifier
        both = np.flatnonzero(verifier.real("ref") & verifier.real("act")).tolist()
        rows = {name: row for row in both if (name := verifier.name("act", row)) in parts}
        groups = grouped(
            ((member.pattern, verifier.shape("act", rows[name])), name)
            for name, member in families(rows).items()
        )
        layouts: dict[str, Term] = {}
        for names in groups.values():
            anchors = (rows[name] for name in spread(names, _ANCHORS))
            probes = [Probe(verifier.tensor("ref", row), verifier.tensor("act", row)) for row in anchors]
            best = (candidates[0] for candidates in search(verifier, probes) if candidates)
            votes = Counter(
                composed(*each.hypothesis.layout)
                for each in sorted(best, key=lambda each: each.error)
                if each.error < each.chance / GAIN
            )
            layouts |= dict.fromkeys(names, votes.most_common(1)[0][0] if votes else X)
        return layouts
