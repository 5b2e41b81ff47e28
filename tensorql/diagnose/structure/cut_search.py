"""The tensors of one side may lie inside larger ones of the other.

No layout moves a tensor's first element, and a line from it along an axis that was not cut stays whole. So
the places where those lines turn up in a larger tensor give the parts, their order and their grouping.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import field, replace
from itertools import chain

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tensorql.aggregations.batch import SideName
from tensorql.core.boxes import Box, Shape
from tensorql.core.dtypes import Array
from tensorql.core.records import dataclass
from tensorql.core.task import check_cancelled
from tensorql.diagnose.evidence.sample import distances
from tensorql.diagnose.evidence.verifier import Verifier
from tensorql.diagnose.match.items import Item, by_family, grouped
from tensorql.diagnose.score import ALIKE, FEW, resembles
from tensorql.diagnose.structure.cuts import SLOT, Cut, unnamed
from tensorql.names.families import affinity, module_of, spellings, spread, with_each_index_as

_ANCHORS = 5
_LINE = 64
_WINDOW = 16
_LONGEST_AXIS = 1 << 17
_LINES_AT_ONCE = 4096
_MAX_CANDIDATES = 1024
_MAX_FAILURES = 8


@dataclass(frozen=True)
class Hit:
    part: Item
    position: int
    distance: float


@dataclass
class CutSearch:
    verifier: Verifier
    side: SideName
    """`side` has the wholes."""
    wholes: list[Item]
    parts: list[Item]
    cuts: list[Cut] = field(default_factory=list)
    claimed: set[str] = field(default_factory=set)
    lines: dict[tuple[int, int], Array] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.by_name = {part.name: part for part in self.parts}
        self.by_length: dict[Hashable, list[Item]] = {}
        self.by_module: dict[str, list[Item]] = {}
        for part in sorted(self.parts, key=lambda part: sum(part.member.index)):
            self.by_module.setdefault(module_of(part.name), []).append(part)
            for length in {*part.shape, *(["vector"] if part.is_vector else [])}:
                for first in {(), part.member.index[:1]}:
                    self.by_length.setdefault((length, first), []).append(part)

    def run(self, earlier: Sequence[Cut]) -> list[Cut]:
        """`earlier` are the cuts that made these wholes."""
        groups = grouped(((whole.member.pattern, whole.shape), whole) for whole in self.wholes)
        left = []
        for members in sorted(groups.values(), key=lambda members: members[0].is_vector):
            if not self._cut_family(members):
                left += members
        made = {part for cut in earlier for part in cut.parts}
        stacks = [cut for cut in self.cuts if not cut.sizes]
        for whole in (whole for whole in left if whole.name not in made):
            self._keep(self._like_other_stacks(whole, stacks))
        return self.cuts

    def _keep(self, cut: Cut | None) -> bool:
        if cut is None or self.claimed.intersection(cut.parts) or len(set(cut.parts)) < len(cut.parts):
            return False
        self.cuts.append(cut)
        self.claimed.update(cut.parts)
        return True

    def _cut_family(self, members: list[Item]) -> bool:
        """Every member takes the cut that most anchors have, so that one which differs will show."""
        found = {anchor: cut for anchor in spread(members, _ANCHORS) if (cut := self._cut(anchor))}
        general = [tuple(self._for_members(cut, anchor, members)) for anchor, cut in found.items()]
        if shared := Counter(cuts for cuts in general if 2 * len(cuts) > len(members)):
            kept = [self._keep(cut) for cut in shared.most_common(1)[0][0]]
            return any(kept)
        failures = 0
        for member in members if found else []:  # Names such as `MatMul_417` say nothing of each other.
            failures = 0 if self._keep(found.get(member) or self._cut(member)) else failures + 1
            if failures > _MAX_FAILURES:
                break
        return bool(found)

    def _for_members(self, cut: Cut, anchor: Item, members: list[Item]) -> Iterator[Cut]:
        def exists(label: str) -> bool:
            return label.replace(SLOT, "0") in self.by_name

        columns = []
        for label in cut.labels:
            if label == unnamed(anchor.name):
                columns.append([unnamed(member.name) for member in members])
                continue
            options = [[s.of(m.member.index) for m in members] for s in spellings(label, anchor.member.index)]
            columns.append(max(options, key=lambda names: sum(map(exists, names)), default=[]))
        for member, labels in zip(members, zip(*columns)):
            if labels == (unnamed(member.name),) or all(map(exists, labels)):
                yield replace(cut, whole=member.name, labels=labels)

    def _cut(self, whole: Item) -> Cut | None:
        if whole.is_vector and (borrowed := self._like_its_weight(whole)):
            return borrowed
        for axis, size in enumerate(whole.shape):
            check_cancelled()
            hits = self._hits(whole, axis) if 1 < size <= _LONGEST_AXIS else []
            if cut := self._stack(whole, axis, hits) or _fusion(whole, axis, hits):
                return cut
        return None

    def _hits(self, whole: Item, axis: int) -> list[Hit]:
        """Return the parts whose first line lies somewhere along this axis, the clearest first."""
        shape = whole.shape
        hits = []
        for along in [axis] if whole.is_vector else (other for other in range(len(shape)) if other != axis):
            width = min(shape[along], _LINE) if along != axis else min(shape[axis] // FEW, _WINDOW)
            lines = self._lines(whole, shape[along] if along != axis else "vector", width)
            if width < 2 or not lines:
                continue
            ours = np.stack([line for _, line in lines])
            best = np.full(len(lines), np.inf)
            places = np.zeros(len(lines), np.int64)
            for start in range(0, shape[axis], _LINES_AT_ONCE):
                found = distances(ours, self._strip(whole, axis, along, start, width))
                is_closer = found.min(1, initial=np.inf) < best - ALIKE
                if is_closer.any():
                    best[is_closer] = found.min(1)[is_closer]
                    places[is_closer] = start + found.argmin(1)[is_closer]
            for (part, _), distance, place in zip(lines, best.tolist(), places.tolist()):
                if distance <= ALIKE or resembles(distance, width, shape[axis]):
                    hits.append(Hit(part, place, distance))
        return sorted(hits, key=lambda hit: hit.distance)

    def _lines(self, whole: Item, length: int | str, width: int) -> list[tuple[Item, Array]]:
        candidates = self.by_length.get((length, whole.member.index[:1])) or self.by_length.get(
            (length, ()), []
        )
        return [
            (part, self._line(part, axis)[:width])
            for part in candidates[:_MAX_CANDIDATES]
            if part.numel < whole.numel and part.name not in self.claimed
            for axis, size in enumerate(part.shape)
            if size == length or (length == "vector" and size >= max(width, 2))
        ]

    def _line(self, part: Item, axis: int) -> Array:
        if (part.row, axis) not in self.lines:
            tensor = self.verifier.tensor("ref" if self.side == "act" else "act", part.row)
            box = _box(part.shape, {axis: slice(0, _LINE)})
            self.lines[part.row, axis] = self.verifier.read(tensor, [box])[0]
        return self.lines[part.row, axis]

    def _strip(self, whole: Item, axis: int, along: int, start: int, width: int) -> Array:
        """For some positions of `axis`, return the line that begins there."""
        tensor = self.verifier.tensor(self.side, whole.row)
        stop = start + _LINES_AT_ONCE
        if along == axis:
            box = _box(whole.shape, {axis: slice(start, stop + width - 1)})
            values = self.verifier.read(tensor, [box])[0]
            return sliding_window_view(values, width) if len(values) >= width else np.zeros((0, width))
        box = _box(whole.shape, {axis: slice(start, stop), along: slice(0, width)})
        values = self.verifier.read(tensor, [box])[0]
        return np.asarray(values.reshape(-1, width) if axis < along else values.reshape(width, -1).T)

    def _stack(self, whole: Item, axis: int, hits: list[Hit]) -> Cut | None:
        count = whole.shape[axis]
        found: dict[str, list[Hit]] = {}
        for hit in hits:
            if hit.part.numel * count <= whole.numel:
                for label in with_each_index_as(SLOT, hit.part.name, hit.part.member):
                    found.setdefault(label, []).append(hit)
        for label, own in found.items():
            cut = Cut(whole.name, whole.shape, axis, (label,))
            present = [label.replace(SLOT, str(index)) in self.by_name for index in range(2 * count + 1)]
            if len({hit.position for hit in own}) > 1 and sum(present) >= count:
                is_part = own[0].part.numel * count == whole.numel and all(present[:count])
                return (
                    cut if is_part and sum(present) == count else replace(cut, labels=(unnamed(whole.name),))
                )
        return None

    def _like_its_weight(self, whole: Item) -> Cut | None:
        """A bias may be all zeros, and is cut as its weight is."""
        module = module_of(whole.name)
        size = whole.numel
        for cut in (cut for cut in self.cuts if sum(cut.sizes) == size and module_of(cut.whole) == module):
            siblings = [
                [p.name for p in self.by_module[module_of(label)] if p.is_vector and p.numel == length]
                for label, length in zip(cut.labels, cut.sizes)
            ]
            if all(len(names) == 1 for names in siblings):
                labels = tuple(chain(*siblings))
                return Cut(whole.name, whole.shape, whole.shape.index(size), labels, cut.sizes, cut.groups)
        return None

    def _like_other_stacks(self, whole: Item, stacks: list[Cut]) -> Cut | None:
        """Constants, and tensors whose values were changed too, are stacked as the rest of the model is."""
        alike = [cut for cut in stacks if whole.shape[cut.axis : cut.axis + 1] == (cut.shape[cut.axis],)]
        if not alike:
            return None
        axis = alike[0].axis
        count = whole.shape[axis]
        first_value = self._first_value(self.side, whole)
        siblings = {module_of(cut.parts[0]) for cut in alike if module_of(cut.whole) == module_of(whole.name)}
        free = [part for part in self.parts if part.name not in self.claimed]
        firsts = [
            min(members, key=lambda part: part.member.index)
            for members in by_family(free)
            if len(members) == count
        ]
        options = []
        for part in (
            part for part in firsts if part.numel * count == whole.numel and part.member.index == (0,)
        ):
            other_side: SideName = "ref" if self.side == "act" else "act"
            starts_alike = not siblings and self._first_value(other_side, part) == first_value
            if module_of(part.name) in siblings or starts_alike:
                options.append(part)
        if options:
            best = max(options, key=lambda part: affinity(part.name, whole.name))
            return Cut(whole.name, whole.shape, axis, (*with_each_index_as(SLOT, best.name, best.member),))
        could_hold = any(whole.numel % (count * part.numel) == 0 for part in firsts)
        return Cut(whole.name, whole.shape, axis, (unnamed(whole.name),)) if could_hold else None

    def _first_value(self, side: SideName, item: Item) -> float:
        return float(self.verifier.read(self.verifier.tensor(side, item.row), [_box(item.shape, {})])[0, 0])


def _box(shape: Shape, long: dict[int, slice]) -> Box:
    parts = (long.get(axis, slice(0, 1)) for axis in range(len(shape)))
    return tuple(slice(part.start, min(part.stop, size)) for part, size in zip(parts, shape))


def _fusion(whole: Item, axis: int, hits: list[Hit]) -> Cut | None:
    """The parts must begin exactly where those before them end, in each of some equal groups."""
    length = whole.shape[axis]
    across = whole.numel // length
    at: dict[int, Item] = {}
    for hit in hits:
        if hit.part.numel % across == 0:
            at.setdefault(hit.position, hit.part)
    if 0 not in at:
        return None
    first = at[0].numel // across
    seconds = (position for position in sorted(at, reverse=True) if position and first % position == 0)
    for groups in (first // position for position in seconds):
        parts: list[Item] = []
        position = 0
        while position * groups < length and position in at and at[position].numel % (across * groups) == 0:
            parts.append(at[position])
            position += at[position].numel // (across * groups)
        if position * groups == length:
            names, sizes = zip(*((part.name, part.numel // across) for part in parts))
            return Cut(whole.name, whole.shape, axis, names, sizes, groups)
    return None
