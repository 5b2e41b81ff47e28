"""Pairs whole families across names, from samples of a few members.

A family is paired even where no member is close, as after an early fault in a run, if it resembles one family
of the other side more than any other does. What the values then are is for the verifier to say.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from statistics import median

import numpy as np

from tensorql.aggregations.batch import SIDES, SideName
from tensorql.core.boxes import Shape
from tensorql.core.catalog import NULL
from tensorql.core.dtypes import Array
from tensorql.core.task import check_cancelled
from tensorql.diagnose.evidence.sample import distances, sample_boxes
from tensorql.diagnose.evidence.verifier import Verifier
from tensorql.diagnose.hypothesis import Repair, composed
from tensorql.diagnose.match.search import rearrangements
from tensorql.names.families import DIGITS, Member, Spelling, affinity, families, spellings, spread

Layout = tuple[Repair, ...]

_ANCHORS = 4
_MAX_CANDIDATES = 256
_MAX_LAYOUTS = 12
_LEAST_VALUES = 16
_UNRELATED = 1.4
_RESEMBLES = 0.9
_CLOSE = 0.1
"""For vectors of weights, since the norms of one model all resemble each other."""
_MARGIN = 1.25
_MOVE_GAIN = 3
_ERROR_PERSISTS = 30
"""In a run, the most by which a real error shrinks on its way to the next few tensors."""
_FOLLOWING = 6
_NOISE = 1e-3


@dataclass(frozen=True, eq=False)
class Item:
    """One side of a row of the join."""

    row: int
    name: str
    place: Hashable
    shape: Shape
    member: Member

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def is_vector(self) -> bool:
        return max(self.shape, default=1) == self.numel


def items_of(verifier: Verifier, side: SideName, rows: Sequence[int]) -> list[Item]:
    members = families(verifier.join.side(side)[0].catalog.name.tolist()) if rows else {}
    return [
        Item(
            row,
            name := verifier.name(side, row),
            verifier.place(row),
            verifier.shape(side, row),
            members[name],
        )
        for row in rows
    ]


def by_family(items: Sequence[Item]) -> list[list[Item]]:
    groups: dict[Hashable, list[Item]] = {}
    for item in items:
        groups.setdefault((item.member.pattern, len(item.shape)), []).append(item)
    return list(groups.values())


def real_rows(verifier: Verifier, side: SideName) -> Array:
    """For each row, whether that side holds real numbers."""
    catalog = verifier.join.side(side)[0].catalog
    real = verifier.join.of_side(side, catalog.by_dtype(lambda dtype: dtype.kind != "complex"), False)
    return np.asarray(real & verifier.usable(side))


@dataclass(frozen=True)
class Partner:
    row: int
    layout: Layout
    distance: float | None
    """On a sample, if one was read."""


def pair_by_samples(verifier: Verifier, is_run: bool) -> dict[int, Partner]:
    """For rows that only the reference has, the likely one of those that only the actual has."""
    join = verifier.join
    wanted = np.flatnonzero((join.act_rows == NULL) & real_rows(verifier, "ref")).tolist()
    offered = np.flatnonzero((join.ref_rows == NULL) & real_rows(verifier, "act")).tolist()
    if not wanted or not offered:
        return {}
    pairer = _Pairer(verifier, items_of(verifier, "ref", wanted), items_of(verifier, "act", offered), is_run)
    groups = [*pairer.pair_families(), *pairer.pair_singles()]
    if is_run:
        groups = _without_strangers(groups)
    return {row: partner for group in groups for row, partner in group.items()}


def _nameless(verifier: Verifier, side: SideName, row: int) -> Item:
    return Item(row, "", verifier.place(row), verifier.shape(side, row), Member("", (), ()))


def changed_places(
    verifier: Verifier, pairs: Mapping[int, int], errors: Mapping[int, float]
) -> dict[int, int]:
    """Of these pairs of rows, the references that are far nearer to the actual of another pair.

    `errors` has the `rel_l2` of those that were compared. Only vectors can be close to the wrong tensor.
    """
    real, groups = (
        {side: real_rows(verifier, side) for side in SIDES},
        dict[Hashable, list[tuple[Item, Item]]](),
    )
    for row, act in pairs.items():
        wanted, offered = _nameless(verifier, "ref", row), _nameless(verifier, "act", act)
        is_far = wanted.is_vector or errors.get(row, 1) > _RESEMBLES / 2
        if (
            is_far
            and real["ref"][row]
            and real["act"][act]
            and wanted.numel == offered.numel >= _LEAST_VALUES
        ):
            groups.setdefault((wanted.place, wanted.shape), []).append((wanted, offered))
    moves = {}
    for group in (group for group in groups.values() if 1 < len(group) <= 4 * _MAX_CANDIDATES):
        found = _Pairer(verifier, [], [], False).matrix(*zip(*group))
        for at, (own, (wanted, _)) in enumerate(zip(found, group)):
            if _MOVE_GAIN * own.min() < min(own[at], _UNRELATED) and own[at] > _NOISE:
                moves[wanted.row] = group[own.argmin()][1].row
    return closed(moves, pairs)


def closed(moves: Mapping[int, int], pairs: Mapping[int, int]) -> dict[int, int]:
    """Those moves that only exchange partners among themselves."""
    kept = dict(moves)
    while True:
        freed, wanted = {pairs[row] for row in kept}, Counter(kept.values())
        left = {
            row: act for row, act in kept.items() if act in freed and wanted[act] == wanted[pairs[row]] == 1
        }
        if len(left) == len(kept):
            return kept
        kept = left


def likely_layout(verifier: Verifier, ref: int, act: int) -> Layout:
    """What makes the actual of one row resemble the reference of another, if anything simple does."""
    wanted, offered = _nameless(verifier, "ref", ref), _nameless(verifier, "act", act)
    kinds = verifier.tensor("ref", ref).dtype.kind, verifier.tensor("act", act).dtype.kind
    if wanted.numel != offered.numel or wanted.numel < 4 * _LEAST_VALUES or "complex" in kinds:
        return ()
    partner = _Pairer(verifier, [], [], False).partner(wanted, offered)
    return partner.layout if (partner.distance or 0.0) < _RESEMBLES else ()


@dataclass
class _Pairer:
    verifier: Verifier
    wanted: list[Item]
    offered: list[Item]
    is_run: bool
    paired: set[int] = field(default_factory=set)
    """Rows of either side."""
    samples: dict[tuple[SideName, int, Shape], Array] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.by_name = {(item.place, item.name): item for item in self.offered}
        self.by_number: dict[Hashable, list[Item]] = {}
        for item in self.offered:
            for number in set(map(int, DIGITS.findall(item.name))):
                self.by_number.setdefault((item.place, item.numel, number), []).append(item)

    def _sample(self, side: SideName, item: Item, shape: Shape) -> Array:
        """A row for each layout that gives the item this shape."""
        if (side, item.row, shape) not in self.samples:
            check_cancelled()
            tensor, boxes = self.verifier.tensor(side, item.row), sample_boxes(shape, None)[:2]
            layouts = _layouts(shape, item.shape) if side == "act" else [()]
            read = (self.verifier.read(composed(*layout).applied(tensor), boxes) for layout in layouts)
            self.samples[side, item.row, shape] = np.stack([values.reshape(-1) for values in read])
        return self.samples[side, item.row, shape]

    def partner(self, wanted: Item, offered: Item) -> Partner:
        found = distances(
            self._sample("ref", wanted, wanted.shape), self._sample("act", offered, wanted.shape)
        )[0]
        return Partner(offered.row, _layouts(wanted.shape, offered.shape)[found.argmin()], float(found.min()))

    def matrix(self, wanted: Sequence[Item], offered: Sequence[Item]) -> Array:
        """The distance of each of `wanted`, which have one shape, to each of `offered` in its best layout."""
        shape = wanted[0].shape
        theirs = [self._sample("act", item, shape) for item in offered]
        found = distances(
            np.concatenate([self._sample("ref", item, shape) for item in wanted]), np.concatenate(theirs)
        )
        return np.minimum.reduceat(found, np.cumsum([0, *map(len, theirs[:-1])]), axis=1)

    def _limit(self, item: Item) -> float:
        if self.is_run and item.name.startswith("input:"):  # No fault comes before an input.
            return _CLOSE
        return (
            _CLOSE if item.numel < 4 * _LEAST_VALUES or (item.is_vector and not self.is_run) else _RESEMBLES
        )

    def _spelled(self, spelling: Spelling, item: Item) -> Item | None:
        found = self.by_name.get((item.place, spelling.of(item.member.index)))
        return found if found and found.numel == item.numel and found.row not in self.paired else None

    def pair_families(self) -> Iterator[dict[int, Partner]]:
        options = []
        for members in by_family(self.wanted):
            anchors = spread(members, _ANCHORS)
            if len({anchor.member.index for anchor in anchors}) < 2 or anchors[0].numel < _LEAST_VALUES:
                continue
            proposed = (
                spelling
                for a in anchors
                for item in self.by_number.get((a.place, a.numel, a.member.index[0]), [])[:_MAX_CANDIDATES]
                for spelling in spellings(item.name, a.member.index)
            )
            for spelling in dict.fromkeys(proposed):
                sources = {a: source for a in anchors if (source := self._spelled(spelling, a))}
                if len(sources) < 2:
                    continue
                tried = {anchor: self.partner(anchor, source) for anchor, source in sources.items()}
                found = [partner.distance or 0.0 for partner in tried.values()]
                resembles = min(found) < _CLOSE or median(found) < self._limit(anchors[0])
                if resembles:
                    found += [_UNRELATED] * (len(anchors) - len(found))
                    score = float(np.log(np.clip(found, 1e-5, _UNRELATED if self.is_run else 1)).mean())
                    score = round(score, 6 if self.is_run else 1)
                    likeness = affinity(anchors[0].name, spelling.of(anchors[0].member.index))
                    options.append(((score, -likeness), members, spelling, tried))
        best: dict[bytes, float] = {}
        for (score, _), members, spelling, tried in sorted(options, key=lambda option: option[0]):
            # Of two families that are equal, each can only be a copy of the other's partner.
            values = b"".join(self._sample("ref", anchor, anchor.shape).tobytes() for anchor in tried)
            if best.get(values, score) < score:
                self.paired.update(member.row for member in members)
            n_free = sum(partner.row not in self.paired for partner in tried.values())
            is_free = 2 * n_free > len(tried) and not any(member.row in self.paired for member in members)
            if is_free and not (self.is_run and self._has_nearer(tried)):
                best[values] = score
                yield self._settled(self._whole_family(members, spelling, tried))

    def _has_nearer(self, tried: Mapping[Item, Partner]) -> bool:
        """Tell whether another tensor fits a member far better, as when a dump's numbers count no layers."""
        for anchor, partner in tried.items():
            others = [
                item for item in self.offered if (item.place, item.numel) == (anchor.place, anchor.numel)
            ]
            distance = partner.distance or 0.0
            is_doubtful = distance > _NOISE and len(others) <= _MAX_CANDIDATES
            if is_doubtful and _MOVE_GAIN * self.matrix([anchor], others).min() < distance:
                return True
        return False

    def _whole_family(
        self, members: list[Item], spelling: Spelling, tried: dict[Item, Partner]
    ) -> dict[int, Partner]:
        votes: dict[Hashable, Counter[Layout]] = {}
        for anchor, partner in sorted(tried.items(), key=lambda entry: entry[1].distance or 0.0):
            shapes = anchor.shape, self.verifier.shape("act", partner.row)
            votes.setdefault(shapes, Counter())[partner.layout] += (partner.distance or 0.0) < _RESEMBLES
        found = {}
        for member in members:
            if source := self._spelled(spelling, member):
                shapes = member.shape, source.shape
                if shapes not in votes:
                    votes[shapes] = Counter([self.partner(member, source).layout])
                distance = tried[member].distance if member in tried else None
                found[member.row] = Partner(source.row, votes[shapes].most_common(1)[0][0], distance)
        return found

    def _settled(self, found: dict[int, Partner]) -> dict[int, Partner]:
        self.paired.update(found, (partner.row for partner in found.values()))
        return found

    def pair_singles(self) -> Iterator[dict[int, Partner]]:
        """Tensors that are clearly each other's nearest."""
        wanted: dict[Hashable, list[Item]] = {}
        offered: dict[Hashable, list[Item]] = {}
        for item in (item for item in self.wanted if item.row not in self.paired):
            wanted.setdefault((item.place, item.shape), []).append(item)
        for item in self.offered:
            offered.setdefault((item.place, item.numel), []).append(item)
        for items in wanted.values():
            first = items[0]
            others = [o for o in offered.get((first.place, first.numel), []) if o.row not in self.paired]
            if not others or first.numel < _LEAST_VALUES or max(len(items), len(others)) > _MAX_CANDIDATES:
                continue
            found = self.matrix(items, others)
            in_turn = list(zip(items, found))
            if not self.is_run:  # Of tied weights, the one with the most similar name takes the partner.
                in_turn.sort(key=lambda entry: -affinity(entry[0].name, others[entry[1].argmin()].name))
            for item, own in in_turn:
                at, best = int(own.argmin()), own.min()
                rivals = np.flatnonzero(own <= _MARGIN * best + 1e-6)
                # A run can hold one value under several names, and then any of them will do.
                twins = self.is_run and own[rivals].max() <= best + 1e-6
                free = [others[rival] for rival in rivals if others[rival].row not in self.paired]
                nearest = best < self._limit(item) and best <= found[:, at].min() + 1e-6
                if nearest and free and (len(rivals) == 1 or twins):
                    chosen = max(free, key=lambda other: affinity(item.name, other.name))
                    yield self._settled({item.row: self.partner(item, chosen)})


def _layouts(ref: Shape, act: Shape) -> list[Layout]:
    wanted = ["transposed", "permuted_axes", "reshaped", *(["layout"] if len(ref) != len(act) else [])]
    found: list[Layout] = [(repair,) for repair in rearrangements(ref, act) if repair.cause in wanted]
    return ([()] if ref == act else []) + found[:_MAX_LAYOUTS]


def _without_strangers(groups: list[dict[int, Partner]]) -> list[dict[int, Partner]]:
    """Two values that only one run records may be alike. Unlike a fault, they harm nothing later."""
    sampled = {row: p.distance for group in groups for row, p in group.items() if p.distance is not None}
    rows = sorted(sampled)
    following = {row: [sampled[r] for r in rows[at + 1 : at + 1 + _FOLLOWING]] for at, row in enumerate(rows)}

    def is_stranger(group: dict[int, Partner]) -> bool:
        own = sorted(group.keys() & sampled.keys())
        later = following[own[0]] if own else []
        least = min((sampled[row] for row in own), default=0.0)
        return len(later) > 1 and least > max(_NOISE, _ERROR_PERSISTS * sorted(later)[-2])

    return [group for group in groups if not is_stranger(group)]
