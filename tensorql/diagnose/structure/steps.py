"""The steps that come before pairing. After them, each tensor has at most one counterpart."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tensorql.aggregations.batch import SideName
from tensorql.core.catalog import Catalog
from tensorql.core.errors import TensorQLError, some_of
from tensorql.core.snapshot import Snapshot
from tensorql.core.statuses import EXTRA, MISSING, SHAPE
from tensorql.diagnose.evidence.verifier import Match, Verifier
from tensorql.diagnose.fix.fixes import map_steps
from tensorql.diagnose.fix.terms import Term, X, viewed
from tensorql.diagnose.hypothesis import Outcome, composed
from tensorql.diagnose.match.pairing import Item, Partner, items_of, likely_layout, pair_by_samples, real_rows
from tensorql.diagnose.structure.codes import find_readings
from tensorql.diagnose.structure.cut_search import CutSearch
from tensorql.diagnose.structure.cuts import Cut, cutting_steps, joining_steps
from tensorql.diagnose.structure.folding import Fold, find_folds
from tensorql.diagnose.structure.point_sets import find_point_sets
from tensorql.language.values import quoted
from tensorql.names.families import families, spread
from tensorql.names.rename_rules import covering, literal
from tensorql.quantization.step import looks_quantized
from tensorql.relational.join import pair

_MAX_DEPTH = 3
"""Layers, then experts, then the parts of a fused weight."""
_ANCHORS = 3


@dataclass(frozen=True)
class Origin:
    """How a tensor was made from those of the actual."""

    cause: str
    place: str
    """Where it lies in a larger tensor, if it does."""
    notes: tuple[str, ...]
    steps: tuple[str, ...]
    sources: tuple[str, ...]
    storage: str | None = None


@dataclass
class Structure:
    verifier: Verifier
    """Of the two sides as they are after the steps."""
    selected: set[str]
    """The names of the statement's rows, and of what was made from those."""
    is_run: bool
    steps: list[str] = field(default_factory=list)
    origins: dict[str, Origin] = field(default_factory=dict)
    decoded: dict[str, str] = field(default_factory=dict)
    """For each name of the reference that `dequantize` takes away or changes, its layer's weight."""
    folds: list[Fold] = field(default_factory=list)
    folded: dict[str, Fold] = field(default_factory=dict)
    """The reference's tensors that are now as the actual should have them."""
    strays: dict[int, str] = field(default_factory=dict)
    """Rows that do not follow the order of their key, with its name."""
    partners: dict[int, Partner] = field(default_factory=dict)

    def find(self, outcomes: Mapping[int, Outcome], reference: str | None) -> None:
        strays = self._sort(outcomes, reference) if reference else {}
        self._dequantize()
        self._fold(reference)
        self._join_parts()
        self._cut_wholes()
        names = self.verifier.join.catalog.name.tolist() if strays else []
        self.strays = {row: strays[name] for row, name in enumerate(names) if name in strays}

    def _sort(self, outcomes: Mapping[int, Outcome], reference: str) -> dict[str, str]:
        """Returns the names of the strays, each with its key's."""
        verifier, strays = self.verifier, dict[str, str]()
        sets: dict[str, dict[str, None]] = {}
        for found in find_point_sets(verifier, outcomes):
            key = verifier.name("ref", found.key)
            sets.setdefault(key, {}).update(
                (verifier.name("ref", r), None) for r in found.followers + found.strays
            )
            strays |= {verifier.name("ref", row): key for row in found.strays}
        steps = {
            key: f"sort {', '.join(map(literal, names))} by {literal(key)} like {quoted(reference)}"
            for key, names in sets.items()
        }
        if not steps or not self._apply("act", list(steps.values())):
            return {}
        self.steps += steps.values()
        for key, names in sets.items():
            for name in names:
                note = f"the rows of '{key}' are in another order"
                self._note(
                    name,
                    "permuted_rows",
                    note + ", and its own with them" * (name != key and name not in strays),
                    [steps[key]],
                    [name],
                )
        return strays

    def _snapshot(self, side: SideName) -> Snapshot:
        return self.verifier.join.side(side)[0]

    def _names(self, side: SideName) -> list[str]:
        return list(dict.fromkeys(self._snapshot(side).catalog.name.tolist()))

    def _put(self, side: SideName, snapshot: Snapshot) -> None:
        sides = {"ref": self._snapshot("ref"), "act": self._snapshot("act"), side: snapshot}
        self.verifier = self.verifier.of_join(pair(**sides))

    def _apply(self, side: SideName, steps: Sequence[str]) -> bool:
        try:
            self._put(side, viewed(self._snapshot(side), steps, self._snapshot("ref")))
        except TensorQLError:  # Such as a part whose name is taken, or a shape that varies from step to step.
            return False
        return True

    def _note(self, name: str, cause: str, note: str, steps: Sequence[str], sources: Sequence[str]) -> None:
        earlier = [self.origins[source] for source in sources if source in self.origins]
        notes = (note, *dict.fromkeys(note for origin in earlier[:1] for note in origin.notes))
        steps = (*dict.fromkeys(step for origin in earlier for step in origin.steps), *steps)
        roots = [r for s in sources for r in (self.origins[s].sources if s in self.origins else [s])]
        self.origins[name] = Origin(
            cause, "", notes, steps, tuple(roots), earlier[0].storage if earlier else None
        )
        self.selected |= {name} if self.selected.intersection(sources) else set()

    def _dequantize(self) -> None:
        sides: list[SideName] = [side for side in ("ref", "act") if looks_quantized(self._snapshot(side))]
        start = self.verifier
        if len(sides) == 1 and self._apply(sides[0], ["dequantize"]):
            if self._snapshot(sides[0]).catalog.readable.all() or not find_readings(start):
                self._note_layers(sides[0], start.join.side(sides[0])[0].catalog)
                return
            self.verifier = start
        if "ref" not in sides:
            self._read_codes()

    def _read_codes(self) -> None:
        readings, names = find_readings(self.verifier), self._names("act")
        parts = [part for reading in readings.values() for part in reading.term.names]
        steps = map_steps({name: reading.term for name, reading in readings.items()}, names)
        steps.append(f"skip {', '.join(covering(parts, names))}")
        if not readings or not self._apply("act", steps):
            return
        self.steps += steps
        for name, reading in readings.items():
            self._note_quantised(
                name, reading.scheme, map_steps({name: reading.term}, []), [name, *reading.term.names]
            )

    def _note_quantised(self, name: str, storage: str, steps: Sequence[str], sources: Sequence[str]) -> None:
        self._note(name, "quantized", f"the actual is quantised as {storage}", steps, sources)
        self.origins[name] = replace(self.origins[name], storage=storage)

    def _note_layers(self, side: SideName, before: Catalog) -> None:
        after = self._snapshot(side).catalog
        stored = dict(zip(before.name.tolist(), before.column("storage").tolist()))
        weights = {
            n: s for n, s in zip(after.name.tolist(), after.column("storage").tolist()) if s != stored.get(n)
        }
        sources: dict[str, list[str]] = {name: [name] * (name in stored) for name in weights}
        stems = {name.rpartition(".")[0]: name for name in weights} | {name: name for name in weights}
        for name in sorted(stored.keys() - set(after.name.tolist())):
            prefixes = (name[:stop] for stop in range(len(name), -1, -1))
            if (weight := next((stems[prefix] for prefix in prefixes if prefix in stems), None)) is not None:
                sources[weight].append(name)
        if side == "ref":
            self.decoded = {source: name for name, own in sources.items() for source in own}
            self.selected |= {name for source, name in self.decoded.items() if source in self.selected}
            return
        self.steps.append("dequantize")
        for name, storage in weights.items():
            self._note_quantised(name, storage, ["dequantize"], sources[name])

    def _fold(self, reference: str | None) -> None:
        self.folds = [] if self.is_run else find_folds(self.verifier, reference)
        if not self.folds:
            return
        ref = self._snapshot("ref")
        rows = {name: row for row, name in enumerate(ref.catalog.name.tolist())}
        folded = {rows[name]: tensor for fold in self.folds for name, tensor in fold.folded().items()}
        self.folded = {name: fold for fold in self.folds for name in fold.folded()}
        gone = {name for fold in self.folds for name in fold.names} - self.folded.keys()
        kept = [row for name, row in rows.items() if name not in gone]
        self._put("ref", ref.with_tensors(folded).take(np.array(kept)))

    def _unpaired(self, side: SideName) -> list[Item]:
        """One for each name."""
        verifier = self.verifier
        open_rows = np.isin(verifier.comparison.statuses, [SHAPE, MISSING, EXTRA]) & real_rows(verifier, side)
        taken = {*self.partners, *(partner.row for partner in self.partners.values())}
        rows = [row for row in np.flatnonzero(open_rows).tolist() if row not in taken]
        both = real_rows(verifier, "ref") & real_rows(verifier, "act")
        items = [
            item
            for item in items_of(verifier, side, rows)
            if not both[item.row]
            or verifier.tensor("ref", item.row).numel != verifier.tensor("act", item.row).numel
        ]
        return list({item.name: item for item in reversed(items)}.values())[::-1]

    def _search(self, side: SideName, earlier: Sequence[Cut]) -> list[Cut]:
        wholes, parts = self._unpaired(side), self._unpaired("ref" if side == "act" else "act")
        cuts = CutSearch(self.verifier, side, wholes, parts).run(earlier) if wholes and len(parts) > 1 else []
        unnamed = {cut.whole for cut in cuts if cut.labels[0].startswith(f"{cut.whole}.")}
        return [c for c in cuts if c.whole in unnamed or self.selected.intersection([c.whole, *c.parts])]

    def _pair(self) -> None:
        self.partners = pair_by_samples(self.verifier, self.is_run)

    def _cut_wholes(self) -> None:
        done: list[Cut] = []
        for _ in range(_MAX_DEPTH):
            cuts = self._search("act", done)
            steps = cutting_steps(cuts, self._names("act"))
            if not cuts or not self._apply("act", steps):
                return
            self.steps += steps
            done += cuts
            for cut in cuts:
                self._note_parts(cut)
            self._pair()

    def _note_parts(self, cut: Cut) -> None:
        whole = self.origins.get(cut.whole) or Origin("", "", (), (), (cut.whole,))
        steps = (*whole.steps, *cutting_steps([cut], []))
        for number, part in enumerate(cut.parts):
            place = f"{cut.place_of(number)} of {whole.place or repr(cut.whole)}"
            self.origins[part] = replace(whole, cause="fused", place=place, steps=steps)
        self.selected.update(cut.parts if cut.whole in self.selected else ())

    def _join_parts(self) -> None:
        """Cuts the reference, lays the actual's tensors out as its parts are, and joins those in reverse."""
        self._pair()
        start, partners, rounds = self.verifier, self.partners, list[list[Cut]]()
        while len(rounds) < _MAX_DEPTH:
            cuts = self._search("ref", [cut for cuts in rounds for cut in cuts])
            if not cuts or not self._apply("ref", cutting_steps(cuts, self._names("ref"))):
                break
            rounds.append(cuts)
            self._pair()
        layouts, available = self._layouts(rounds), set(self._names("act"))
        self.verifier, self.partners = start, partners
        steps = map_steps(layouts, self._names("act"))
        if not rounds or (steps and not self._apply("act", steps)):
            return
        self.steps += steps
        for cuts in reversed(rounds):
            cuts = [cut for cut in cuts if available.issuperset(cut.parts)]
            act = self._snapshot("act")
            rows = {name: row for row, name in enumerate(act.catalog.name.tolist())}
            tensors = {part: act.tensor(rows[part]) for cut in cuts for part in cut.parts}
            steps = joining_steps(cuts, self._names("act"), tensors.__getitem__)
            if not cuts or not self._apply("act", steps):
                continue
            self.steps += steps
            for cut in cuts:
                own = [step for part in cut.parts for step in map_steps({part: layouts.get(part, X)}, [])]
                own += joining_steps([cut], [], tensors.__getitem__)
                note = f"the actual holds it in {len(cut.parts):,} parts along axis {cut.axis}"
                self._note(cut.whole, "split", f"{note}: {some_of(cut.parts)}", own, cut.parts)
                available.add(cut.whole)
        self._pair()

    def _layouts(self, rounds: list[list[Cut]]) -> dict[str, Term]:
        """For each part that the actual has, what gives most of its family the layout of the reference's."""
        verifier, parts = self.verifier, {part for cuts in rounds for cut in cuts for part in cut.parts}
        both = np.flatnonzero(real_rows(verifier, "ref") & real_rows(verifier, "act")).tolist()
        rows = {name: row for row in both if (name := verifier.name("act", row)) in parts}
        groups: dict[object, list[str]] = {}
        for name, member in families(rows).items():
            groups.setdefault((member.pattern, verifier.shape("act", rows[name])), []).append(name)
        layouts: dict[str, Term] = {}
        for key, names in groups.items():
            anchors = [rows[name] for name in spread(names, _ANCHORS)]
            found = [v for v, _ in verifier.examine([Match(row, row, family=key) for row in anchors]) if v]
            votes = Counter(
                composed(*verdict.hypothesis.layout) for verdict in found if verdict.hypothesis.fixes
            )
            likely = (
                votes.most_common(1)[0][0]
                if votes
                else composed(*likely_layout(verifier, anchors[0], anchors[0]))
            )
            layouts |= dict.fromkeys(names, likely)
        return layouts
