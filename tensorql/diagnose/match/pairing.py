"""Samples propose pairs: whole families by how their names are spelled, and the rest one by one.

A tensor pairs only with the one that is nearest to it, and never with a second best.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import field
from math import isclose

import numpy as np

from tensorql.aggregations.batch import SideName
from tensorql.core.boxes import Shape
from tensorql.core.catalog import NULL
from tensorql.core.dtypes import Array
from tensorql.core.records import dataclass
from tensorql.core.task import check_cancelled
from tensorql.diagnose.causes.arrangements import rearrangements
from tensorql.diagnose.evidence.sample import distances, sample_boxes
from tensorql.diagnose.evidence.verifier import Verifier
from tensorql.diagnose.match.items import Item, by_family, grouped, items_of
from tensorql.diagnose.repairs import Repair, composed
from tensorql.diagnose.score import ALIKE, FEW, GAIN, SHARP, UNRELATED, VERY_FAR, resembles
from tensorql.names.families import Spelling, affinity, numbers_in, spellings, spread
from tensorql.names.roles import is_model_input

Layout = tuple[Repair, ...]

_ANCHORS = 4
_MOST_FOR_AN_ANCHOR = 128
_MOST_IN_A_TABLE = 2048
_MAX_LAYOUTS = 12
_FOLLOWING = 6


@dataclass(frozen=True)
class Partner:
    row: int
    layout: Layout
    distance: float | None = None
    """`distance` is that of two samples, if they were read."""


@dataclass
class Sampler:
    verifier: Verifier
    is_run: bool
    known: Mapping[tuple[Shape, Shape], Collection[Layout]] = field(default_factory=dict)
    """`known` has further layouts to try, for a shape of the reference and one of the actual."""
    _samples: dict[tuple[SideName, int, Shape], Array] = field(default_factory=dict)

    def layouts(self, ref: Shape, act: Shape) -> list[Layout]:
        causes = ["transposed", "permuted_axes", "reshaped", *(["layout"] if len(ref) != len(act) else [])]
        found: list[Layout] = [(repair,) for repair in rearrangements(ref, act) if repair.cause in causes]
        plain: list[Layout] = [()] if ref == act else []
        return list(dict.fromkeys([*plain, *self.known.get((ref, act), ()), *found]))[:_MAX_LAYOUTS]

    def _sample(self, side: SideName, item: Item, shape: Shape) -> Array:
        """Return a row for each layout that gives the item this shape."""
        if (side, item.row, shape) not in self._samples:
            check_cancelled()
            tensor = self.verifier.tensor(side, item.row)
            boxes = sample_boxes(shape)[:2]
            layouts = self.layouts(shape, item.shape) if side == "act" else [()]
            read = (self.verifier.read(composed(*layout).applied(tensor), boxes) for layout in layouts)
            self._samples[side, item.row, shape] = np.stack([values.reshape(-1) for values in read])
        return self._samples[side, item.row, shape]

    def fingerprint(self, wanted: Item) -> Hashable:
        return wanted.place, self._sample("ref", wanted, wanted.shape).tobytes()

    def partner(self, wanted: Item, offered: Item) -> Partner:
        ours = self._sample("ref", wanted, wanted.shape)
        found = distances(ours, self._sample("act", offered, wanted.shape))[0]
        best = int(np.argmax(found <= found.min() + ALIKE))
        return Partner(offered.row, self.layouts(wanted.shape, offered.shape)[best], float(found[best]))

    def table(self, wanted: Sequence[Item], offered: Sequence[Item]) -> Array:
        """Return the distance of each of `wanted`, which have one shape, to each of `offered` at its best."""
        shape = wanted[0].shape
        ours = np.concatenate([self._sample("ref", item, shape) for item in wanted])
        theirs = [self._sample("act", item, shape) for item in offered]
        starts = np.cumsum([0, *map(len, theirs[:-1])])
        return np.minimum.reduceat(distances(ours, np.concatenate(theirs)), starts, axis=1)

    def is_evidence(self, item: Item, distance: float, n_choices: int) -> bool:
        """The norms of one model all resemble each other, and no fault comes before a run's inputs."""
        must_be_close = is_model_input(item.name) if self.is_run else item.is_vector
        count = self._sample("ref", item, item.shape).size
        return distance <= ALIKE or resembles(distance * (VERY_FAR if must_be_close else 1), count, n_choices)

    def nearest(
        self, wanted: Sequence[Item], offered: Sequence[Item], taken: Collection[int]
    ) -> dict[int, Partner]:
        """Pair the tensors that are each other's nearest. Among equals, names or a run's order decide."""
        found: dict[int, Partner] = {}
        taken = set(taken)
        by_size = grouped(((item.place, item.numel), item) for item in offered)
        for items in grouped(((item.place, item.shape), item) for item in wanted).values():
            others = by_size.get((items[0].place, items[0].numel), [])
            free = [other for other in others if other.row not in taken]
            others = others if len(others) <= _MOST_FOR_AN_ANCHOR else free
            if not free or max(len(items), len(others)) > _MOST_IN_A_TABLE:
                continue
            table = self.table(items, others)
            is_best = (
                (table <= table.min(1, keepdims=True) + ALIKE)
                & (table <= table.min(0) + ALIKE)
                & (table < np.inf)
            )
            options = [
                (items[ours], others[theirs], table[ours, theirs]) for ours, theirs in np.argwhere(is_best)
            ]
            if not self.is_run:
                options.sort(key=lambda option: -affinity(option[0].name, option[1].name))
            for item, other, distance in options:
                if (
                    item.row not in found
                    and other.row not in taken
                    and self.is_evidence(item, distance, len(others))
                ):
                    found[item.row] = self.partner(item, other)
                    taken.add(other.row)
        return found


def pair_by_samples(verifier: Verifier, is_run: bool, settled: Collection[int] = ()) -> dict[int, Partner]:
    """For each row that only the reference has, find the likely one of those that only the actual has."""
    join = verifier.join
    ours = np.flatnonzero((join.act_rows == NULL) & verifier.real("ref")).tolist()
    theirs = np.flatnonzero((join.ref_rows == NULL) & verifier.real("act")).tolist()
    wanted = items_of(verifier, "ref", [row for row in ours if row not in settled])
    offered = items_of(verifier, "act", [row for row in theirs if row not in settled])
    if not wanted or not offered:
        return {}
    sampler = Sampler(verifier, is_run)
    groups = list(_Families(sampler, offered).paired(wanted))
    found = {row: partner for group in groups for row, partner in group.items()}
    rest = [item for item in wanted if item.row not in found]
    singles = sampler.nearest(rest, offered, {partner.row for partner in found.values()})
    if is_run and singles:
        singles = _without_false_copies(sampler, singles, found, wanted, offered)
    groups += [{row: partner} for row, partner in singles.items()]
    if is_run:
        groups = _without_lookalikes(groups)
    return {row: partner for group in groups for row, partner in group.items()}


class _Families:
    """A family pairs with the names of one spelling, if those hold the nearest tensors of a few members."""

    def __init__(self, sampler: Sampler, offered: Sequence[Item]) -> None:
        self._sampler = sampler
        self._by_name = {(item.place, item.name): item for item in offered}
        self._by_size = grouped(((item.place, item.numel), item) for item in offered)
        self._by_number = grouped(
            ((item.place, item.numel, number), item)
            for item in offered
            for number in set(numbers_in(item.name))
        )

    def paired(self, wanted: Sequence[Item]) -> Iterator[dict[int, Partner]]:
        options = [option for members in by_family(wanted) for option in self._options(members)]
        taken: set[int] = set()
        done: set[int] = set()
        for _, members, spelling in sorted(options, key=lambda option: option[0]):
            sources = {member: source for member in members if (source := self._spelled(spelling, member))}
            if members[0].row not in done and taken.isdisjoint(source.row for source in sources.values()):
                done.add(members[0].row)
                taken.update(source.row for source in sources.values())
                yield self._partners(sources, spread(members, _ANCHORS))

    def _spelled(self, spelling: Spelling, item: Item) -> Item | None:
        found = self._by_name.get((item.place, spelling.of(item.member.index)))
        return found if found and found.numel == item.numel else None

    def _distances(self, anchor: Item) -> dict[Item, float]:
        others = self._by_size.get((anchor.place, anchor.numel), [])
        if len(others) > _MOST_FOR_AN_ANCHOR:
            key = anchor.place, anchor.numel, anchor.member.index[0]
            others = self._by_number.get(key, [])[:_MOST_IN_A_TABLE]
        return dict(zip(others, self._sampler.table([anchor], others)[0].tolist())) if others else {}

    def _options(self, members: list[Item]) -> Iterator[tuple[tuple[float, int], list[Item], Spelling]]:
        """Yield the best spellings, each with its rank among those of all families."""
        anchors = spread(members, _ANCHORS)
        if len({anchor.member.index for anchor in anchors}) < 2:
            return
        tables = {anchor: self._distances(anchor) for anchor in anchors}
        least = {anchor: min(table.values(), default=np.inf) for anchor, table in tables.items()}
        proposed = (
            spelling
            for anchor, table in tables.items()
            for other, distance in table.items()
            if distance <= least[anchor] + ALIKE < UNRELATED
            for spelling in spellings(other.name, anchor.member.index)
        )
        scores = {}
        for spelling in dict.fromkeys(proposed):
            sources = {anchor: self._spelled(spelling, anchor) for anchor in anchors}
            found = {
                anchor: tables[anchor].get(source, np.inf) for anchor, source in sources.items() if source
            }
            n_hits = sum(
                distance <= GAIN * least[anchor] + ALIKE
                and resembles(distance, anchor.numel, len(tables[anchor]))
                for anchor, distance in found.items()
            )
            if n_hits >= 2:
                bounded = [min(found.get(anchor, UNRELATED), UNRELATED) for anchor in anchors]
                scores[spelling] = round(float(np.log(np.maximum(bounded, ALIKE)).mean()), FEW)
        for spelling in (each for each, score in scores.items() if score == min(scores.values())):
            likeness = affinity(anchors[0].name, spelling.of(anchors[0].member.index))
            yield (scores[spelling], 0 if self._sampler.is_run else -likeness), members, spelling

    def _partners(self, sources: Mapping[Item, Item], anchors: Collection[Item]) -> dict[int, Partner]:
        """Each member takes the layout that most anchors of its shapes have."""
        found = {}
        for pairs in grouped(
            ((member.shape, source.shape), (member, source)) for member, source in sources.items()
        ).values():
            sampled = [pair for pair in pairs if pair[0] in anchors] or pairs[:1]
            tried = {member: self._sampler.partner(member, source) for member, source in sampled}
            nearest_first = sorted(tried.values(), key=lambda partner: partner.distance or 0.0)
            voters = [partner for partner in nearest_first if GAIN * (partner.distance or 0.0) < UNRELATED]
            layout = Counter(partner.layout for partner in voters or nearest_first).most_common(1)[0][0]
            for member, source in pairs:
                found[member.row] = Partner(
                    source.row, layout, tried[member].distance if member in tried else None
                )
        return found


def _without_false_copies(
    sampler: Sampler,
    singles: Mapping[int, Partner],
    found: Mapping[int, Partner],
    wanted: Sequence[Item],
    offered: Sequence[Item],
) -> dict[int, Partner]:
    """A copy of a tensor that is paired already can only pair with a copy of that one's partner."""
    ours = {item.row: item for item in wanted}
    theirs = {item.row: item for item in offered}
    originals = {sampler.fingerprint(ours[row]): row for row in found}
    kept = {}
    for row, partner in singles.items():
        original = originals.get(sampler.fingerprint(ours[row]))
        usual = partner if original is None else sampler.partner(ours[original], theirs[found[original].row])
        if isclose(partner.distance or 0.0, usual.distance or 0.0, abs_tol=ALIKE):
            kept[row] = partner
    return kept


def _without_lookalikes(groups: list[dict[int, Partner]]) -> list[dict[int, Partner]]:
    """Two values that only one run records may be alike. Unlike a fault, they harm nothing that follows."""
    sampled = {
        row: each.distance for group in groups for row, each in group.items() if each.distance is not None
    }
    rows = sorted(sampled)
    following = {
        row: [sampled[later] for later in rows[at + 1 :][:_FOLLOWING]] for at, row in enumerate(rows)
    }

    def is_lookalike(group: dict[int, Partner]) -> bool:
        own = sorted(group.keys() & sampled.keys())
        later = sorted(following[own[0]]) if own else []
        least = min((sampled[row] for row in own), default=0.0)
        return len(later) > 1 and least > SHARP * max(later[-2], SHARP * ALIKE)

    return [group for group in groups if not is_lookalike(group)]
