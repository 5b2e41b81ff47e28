"""An error that no repair removes is always described, and is given a cause where the description is one."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from math import inf

import numpy as np

from tensorql.answer import notes
from tensorql.answer.notes import Note, Remark
from tensorql.core.boxes import BLOCK, whole
from tensorql.core.dtypes import DType, largest_value
from tensorql.core.records import dataclass
from tensorql.core.statuses import DIFFERS, NONFINITE
from tensorql.core.tensor import Tensor
from tensorql.diagnose.causes.channels import Channels, Vectors, channels_of
from tensorql.diagnose.causes.near_ties import near_tie
from tensorql.diagnose.causes.places import place_of
from tensorql.diagnose.evidence.profile import DD, N_NONFINITE, RR, D, N, Profile, profiles
from tensorql.diagnose.evidence.propagation import Propagation
from tensorql.diagnose.evidence.quantisation import bits_of, has_a_bad_row
from tensorql.diagnose.evidence.sample import FLOAT16, PairSample, sample_boxes
from tensorql.diagnose.match.links import Link, Linker, Links, Noise, Symptom, Trial
from tensorql.diagnose.match.peers import Group, stands_out
from tensorql.diagnose.repairs import Hypothesis
from tensorql.diagnose.score import FEW, GAIN, MARGIN, SEVERAL
from tensorql.trace.precision import precision_of
from tensorql.views.operations.reshape import reshaped

_ALWAYS_PROFILED = 2 * BLOCK


@dataclass
class Describer:
    linker: Linker
    groups: Sequence[Group]
    flow: Propagation
    reference: str | None
    """`reference` is what a step can call the reference, if anything."""

    def __post_init__(self) -> None:
        self._verifier = self.linker.verifier
        self._vectors = Vectors(self._verifier, self.reference)
        self._group_of = {item.row: group for group in self.groups for item in group.members}

    def described(self, links: Links) -> Links:
        """Large tensors are read again only if they stand out, or if their family's worst has a cause."""
        links = self._with_plain_symptoms(links)
        rows = {row for row in self._group_of if row in links and _needs_describing(links[row])}
        first = set(self._first_rows(links, rows))
        links = self._profiled(links, first)
        hopeful = {
            id(self._group_of[row])
            for row in first
            if _has_a_cause(links[row]) and not self._stands_out(row, links)
        }
        links = dict(
            self._profiled(links, {row for row in rows - first if id(self._group_of[row]) in hopeful})
        )
        for row in rows:
            link = links[row]
            if _needs_describing(link) and link.noise is not Noise.QUANTISATION:
                counts = notes.Counts(None, link.outcome.n_mismatch, link.outcome.n_compared)
                links[row] = replace(link, symptom=self._unknown(row, link, [counts]))
        return links

    def _with_plain_symptoms(self, links: Links) -> Links:
        """Add those that need no profile."""
        links = dict(links)
        rows = [row for row in self._group_of if row in links and _needs_describing(links[row])]
        tied = set()
        for row in rows:
            if found := near_tie(self._verifier, links, row, self.linker.repaired(row, links[row])):
                tie, scores = found
                name = self._verifier.name("ref", row)
                tied.add(name)
                links[row] = replace(links[row], symptom=Symptom("near_tie", (tie,)))
                if tie.position is not None and scores in rows:
                    links[scores] = replace(
                        links[scores], symptom=Symptom("inherited", (notes.Inherited(name, True),))
                    )
        for row in rows:
            if not links[row].symptom and (symptom := self._plain_symptom(row, links[row], tied)):
                links[row] = replace(links[row], symptom=symptom)
        return links

    def _plain_symptom(self, row: int, link: Link, tied: Collection[str]) -> Symptom | None:
        outcome = link.outcome
        if row in self.flow.inputs:
            return Symptom("inputs_differ", (Remark.INPUTS_DIFFER,))
        if (source := self.flow.inherited_from.get(row)) is not None:
            is_constant = outcome.has_constant_actual and outcome.n_compared > 1
            has_own_sign = is_constant or outcome.ref_absmax > largest_value(self._range_type(row, link))
            if outcome.status == NONFINITE or not has_own_sign:
                return Symptom("inherited", (notes.Inherited(source, source in tied),))
        ours, theirs = self._pair(row, link)
        if ours.numel > 1:
            return None
        wanted, value = (self._verifier.read(each, [whole(each.shape)])[0] for each in (ours, theirs))
        is_real = len(wanted) == len(value) == 1
        return Symptom("unknown", (notes.OneValue(value.item(), wanted.item()),) if is_real else ())

    def _stands_out(self, row: int, links: Links) -> bool:
        group = self._group_of[row]
        return len(group.members) == 1 or stands_out(group.members[0], links[row], group)

    def _first_rows(self, links: Links, rows: Collection[int]) -> Iterator[int]:
        for group in self.groups:
            ordinary = []
            for row in (item.row for item in group.members if item.row in rows):
                link = links[row]
                is_broken = link.outcome.status == NONFINITE or link.noise is Noise.QUANTISATION
                if is_broken or link.outcome.n_compared <= _ALWAYS_PROFILED or self._stands_out(row, links):
                    yield row
                else:
                    ordinary.append(row)
            if ordinary:
                yield max(ordinary, key=lambda row: links[row].outcome.rel_l2)

    def _pair(self, row: int, link: Link) -> tuple[Tensor, Tensor]:
        ours = self._verifier.tensor("ref", row)
        return ours, reshaped(self.linker.repaired(row, link), ours.shape)

    def _sample(self, row: int, link: Link) -> PairSample:
        ours, theirs = self._pair(row, link)
        boxes = sample_boxes(ours.shape)
        return PairSample.of(
            self._verifier.read(ours, boxes), self._verifier.read(theirs, boxes), ours.dtype, theirs.dtype
        )

    def _range_type(self, row: int, link: Link) -> DType:
        """A float16 run that was saved as float32 overflowed at float16's limit."""
        stated = self._verifier.tensor("act", link.act).dtype
        may_be_half = (
            stated.kind == "float"
            and link.outcome.act_absmax <= largest_value(FLOAT16) < link.outcome.ref_absmax
        )
        return FLOAT16 if may_be_half and self._sample(row, link).precisions[1] is FLOAT16 else stated

    def _profiled(self, links: Links, chosen: Collection[int]) -> Links:
        if not chosen:
            return links
        rows = sorted(chosen)
        links = dict(links)
        aligned = self._verifier.of_pairs([(row, self._pair(row, links[row])[1]) for row in rows])
        types = [self._range_type(row, links[row]) for row in rows]
        outcomes = {at: links[row].outcome for at, row in enumerate(rows)}
        supplied = []
        refitted = []
        for at, profile in profiles(aligned, outcomes, dict(enumerate(map(largest_value, types)))):
            row = rows[at]
            link = links[row]
            channels = (
                channels_of(profile) if link.outcome.status == DIFFERS and self._is_real(row, link) else None
            )
            symptom = self._symptom(row, link, profile, channels, types[at])
            if link.noise is Noise.QUANTISATION:
                links[row] = (
                    replace(link, noise=None, symptom=symptom) if symptom.cause == "localized" else link
                )
                continue
            links[row] = replace(link, symptom=symptom)
            if (
                channels
                and link.hypothesis.causes[-1:] in (("scaled",), ("offset",))
                and not _is_a_second_fault(symptom)
            ):
                # One constant only came near to what a constant for each channel explains.
                refitted.append(Trial(row, link.act, Hypothesis(link.hypothesis.layout)))
            elif (
                channels
                and symptom.cause == "channel_scaled"
                and (repair := self._vectors.repair(row, channels))
            ):
                rounding = GAIN**2 * self._sample(row, link).precision.epsilon
                supplied.append(Trial(row, link.act, Hypothesis((*link.repairs, repair), rounding)))
        links = dict(self.linker.with_better(links, supplied))
        return links | dict(self._without_constants(links, refitted))

    def _without_constants(self, links: Links, trials: Sequence[Trial]) -> Iterator[tuple[int, Link]]:
        """Yield each link that is described better without its one constant."""
        if not trials:
            return
        bare = dict(zip((trial.row for trial in trials), self.linker.measured(trials)))
        for row, link in self._profiled(bare, list(bare)).items():
            fits = (note.rel_l2 for note in link.description if isinstance(note, notes.Factors))
            if GAIN * min(fits, default=0.0) <= links[row].error:
                yield row, link

    def _is_real(self, row: int, link: Link) -> bool:
        return all(each.dtype.kind != "complex" for each in self._pair(row, link))

    def _symptom(
        self, row: int, link: Link, profile: Profile, channels: Channels | None, dtype: DType
    ) -> Symptom:
        totals = profile.totals
        if profile.counts[2] and (totals[N_NONFINITE] or GAIN**2 * profile.errors[1] >= totals[DD]):
            return Symptom(
                "overflow", (notes.Overflow(int(profile.counts[2]), largest_value(dtype), dtype.name),)
            )
        if len(profile.values) == 1:
            (value,) = profile.values
            return Symptom("constant", (notes.Constant(np.nan if value is None else value),))
        place, is_local = place_of(profile) or (None, False)
        if place and not self._is_real(row, link):
            place = replace(place, inside=None)
        if channels and channels.is_a_cause and not (place and is_local and _is_a_small_part(place)):
            is_one_factor = place and place.inside and place.spans[0].form == "range"
            return Symptom(
                "channel_scaled", (place if place and is_one_factor else channels.signs or channels.note,)
            )
        # Training leaves the rows of an embedding that it never saw, so those have moved less than all else.
        group = self._group_of[row]
        is_trained = len(group.members) == 1 and not group.is_calm and link.error < group.typical.rel_l2
        n_differ = int(profile.counts[:2].sum())
        is_said = place and place.inside and not place.inside.scale
        zeroed = [Remark.ZEROED] if 0 < n_differ == profile.counts[3] and not is_said else []
        if place and is_local and not is_trained:
            return Symptom("localized", (place, *zeroed))
        if totals[N_NONFINITE]:
            return Symptom("unknown", (place,) if place else ())
        facts: list[Note | None] = [place, *zeroed, channels.note if channels else None, *_growth(profile)]
        if n_differ > MARGIN and not profile.counts[:2].all() and self._is_real(row, link):
            facts.append(notes.OneSign(float(totals[D] / totals[N] * profile.unit)))
        facts.append(notes.Counts(n_differ, link.outcome.n_mismatch, link.outcome.n_compared))
        return self._unknown(row, link, [fact for fact in facts if fact])

    def _unknown(self, row: int, link: Link, facts: list[Note]) -> Symptom:
        group = self._group_of[row]
        if group.has_levels and not stands_out(group.members[0], link, group):
            facts.append(notes.Levels(bits_of(link.outcome)))
        # Weights that are alike in every layer were trained apart, and rounding says nothing of that.
        is_bare = len(self.groups) == len(self._group_of) and self._is_real(row, link)
        rounding = self._as_rounding(row, link, facts) if is_bare and len(facts) == 1 else None
        return rounding or Symptom("unknown", tuple(facts))

    def _as_rounding(self, row: int, link: Link, facts: list[Note]) -> Symptom | None:
        """Two outputs of one narrow type may each have been rounded in their own way."""
        sample = self._sample(row, link)
        precision = precision_of(sample.precision)
        most = GAIN**2 * precision.allowance
        if not precision.is_narrow or link.outcome.rel_l2 > most:
            return None
        group = self._group_of[row]
        is_usual = not stands_out(group.members[0], link, group) and not link.repairs
        # A norm's weights lie so close together that any change to them is as small as rounding.
        is_telling = len(self._verifier.shape("ref", row)) > 1 or link.outcome.rel_l2 <= most * link.chance
        is_rounding = sample.precisions[0] is sample.precisions[1] and is_usual and is_telling
        return Symptom("rounded" if is_rounding else "unknown", (notes.AsRounding(precision.name), *facts))


def _needs_describing(link: Link) -> bool:
    if link.symptom or link.outcome.status not in (NONFINITE, DIFFERS) or not link.hypothesis.fixes:
        return False
    if link.noise is Noise.QUANTISATION:
        assert link.scheme
        return has_a_bad_row(link.scheme, link.outcome)
    return link.noise is None or (link.noise is Noise.ROUNDING and not link.repairs)


def _is_a_second_fault(symptom: Symptom) -> bool:
    """A place that has a factor of its own is part of the same fault."""
    places = (note for note in symptom.notes if isinstance(note, notes.Place))
    return symptom.cause == "localized" and not any(each.inside and each.inside.scale for each in places)


def _has_a_cause(link: Link) -> bool:
    return link.symptom.cause != "unknown" if link.symptom else link.noise is not Noise.QUANTISATION


def _is_a_small_part(place: notes.Place) -> bool:
    """Rows that are zero are lost, and not scaled."""
    is_zero = place.inside is not None and not place.inside.scale
    is_small = any(
        span.form in ("listed", "range", "border") and 2 * span.count <= span.size for span in place.spans
    )
    return bool(place.element) or is_zero or is_small


def _growth(profile: Profile) -> Iterator[Note]:
    for axis, sums in enumerate(profile.along):
        if sums.shape[1] >= FEW and sums[N].sum() >= SEVERAL**2:
            quarters = np.add.reduceat(sums, np.arange(FEW) * sums.shape[1] // FEW, axis=1)
            sizes = np.sqrt(quarters[DD] / quarters[RR])
            steps = np.diff(sizes)
            if ((steps > 0).all() or (steps < 0).all()) and GAIN**2 * sizes.min() < sizes.max() < inf:
                yield notes.Growth(axis, float(sizes[0]), float(sizes[-1]))
