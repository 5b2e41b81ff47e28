"""Pairs tensors that have no counterpart under their own name: by a rule of names, or by content."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod

import numpy as np

from tensorql.aggregations.batch import SideName
from tensorql.core.boxes import Shape
from tensorql.core.dtypes import Array
from tensorql.diagnose.evidence.verifier import Match, Verifier
from tensorql.diagnose.hypothesis import Verdict
from tensorql.names.families import trigrams
from tensorql.names.patterns import Pattern
from tensorql.names.rename_rules import Rule, rename_rules

_MAX_ATTEMPTS = 6
_MAX_RULES = 200
_NEIGHBOURS = 128
_SWAP_GAIN = 8
_NEAR = 0.15
"""The most by which the statistics of a possible counterpart differ, in standard deviations."""
_SAME_FORM = 0.03
_FEW = 3
"""With no more candidates of the right size than this, each is tried whatever its statistics."""
_WORD = re.compile(r"[^\W\d_]+")
_NUMBER = re.compile(r"[0-9]+")


@dataclass(frozen=True, eq=False)
class Unmatched:
    """One side of a row of the join."""

    row: int
    name: str
    place: Hashable
    """Its coordinates."""
    shape: Shape
    numel: int
    statistics: Array
    """As `Verifier.statistics` gives them."""
    has_namesake: bool
    family: str

    @property
    def constant(self) -> bool:
        return bool(self.statistics[2] == self.statistics[3])

    @cached_property
    def numbers(self) -> tuple[str, ...]:
        return tuple(_NUMBER.findall(self.name))

    @cached_property
    def words(self) -> frozenset[str]:
        return frozenset(_WORD.findall(self.name.lower()))

    @cached_property
    def trigrams(self) -> frozenset[str]:
        return trigrams(self.name)

    def affinity(self, other: Unmatched) -> tuple[bool, int]:
        return self.numbers == other.numbers, len(self.trigrams & other.trigrams)


def unmatched_tensors(verifier: Verifier, side: SideName, rows: Sequence[int]) -> list[Unmatched]:
    join = verifier.join
    snapshot, own = join.side(side)
    catalog, other = snapshot.catalog, join.side("act" if side == "ref" else "ref")[1]
    return [
        Unmatched(
            row,
            catalog.name[own[row]],
            verifier.place(row),
            catalog.shape[own[row]],
            int(catalog.numel[own[row]]),
            statistics,
            bool(other[row] >= 0),
            _NUMBER.sub("0", catalog.name[own[row]]),
        )
        for row, statistics in zip(rows, verifier.statistics(side, rows))
    ]


@dataclass(frozen=True)
class RenamedPair:
    wanted: Unmatched
    offered: Unmatched
    verdict: Verdict | None
    """None if only a rule that other pairs confirm joins them."""
    by_name: bool
    n_alike: int = 0
    """Other unpaired tensors with the very same statistics."""


class CandidateIndex:
    """The offered tensors at one set of coordinates."""

    def __init__(self, offered: list[Unmatched]) -> None:
        self.items = sorted(offered, key=lambda item: item.statistics[1])
        self.statistics = np.array([item.statistics for item in self.items]).reshape(-1, 4)
        self.numel = np.array([item.numel for item in self.items], np.int64)
        self.by_name = {item.name: item for item in self.items}
        self.by_numbers: dict[tuple[str, ...], list[int]] = {}
        self.by_tail: dict[str, list[Unmatched]] = {}
        for at, item in enumerate(self.items):
            self.by_numbers.setdefault(item.numbers, []).append(at)
            for tail in _tails(item.name):
                self.by_tail.setdefault(tail, []).append(item)

    def by_prefix(self, wanted: Unmatched) -> list[Unmatched]:
        """Those whose name is the wanted one with a prefix added or taken away."""
        longer = sorted(self.by_tail.get(wanted.name, [])[:_NEIGHBOURS], key=lambda item: len(item.name))
        return [*longer[:2], *(self.by_name[tail] for tail in _tails(wanted.name) if tail in self.by_name)]

    def by_content(self, wanted: Unmatched) -> list[tuple[Unmatched, bool]]:
        """The likeliest first, each with whether its statistics agree to within rounding."""
        mean, std, low, high = wanted.statistics
        middle = int(np.searchsorted(self.statistics[:, 1], std))
        window = range(max(0, middle - _NEIGHBOURS), min(len(self.items), middle + _NEIGHBOURS))
        near = np.unique([*window, *self.by_numbers.get(wanted.numbers, [])[:_NEIGHBOURS]]).astype(np.int64)
        theirs, same_size = self.statistics[near], self.numel[near] == wanted.numel
        gaps, peak = np.abs(theirs - wanted.statistics), max(-low, high)
        with np.errstate(all="ignore"):
            distance = np.nan_to_num(gaps @ (1, 1, 0.05, 0.05) / (std + 0.05 * abs(mean)))
            # How far the extremes lie from the mean, in deviations, survives a scale and an offset.
            reach = np.sort(np.abs(theirs[:, 2:] - theirs[:, :1]), 1) / theirs[:, 1:2]
            form = np.abs(reach / np.sort(np.abs([low - mean, high - mean])) * std - 1).max(1, initial=0)
        same_peak = np.abs(np.abs(theirs[:, 2:]).max(1, initial=0) - peak) <= 0.01 * peak
        tight = (
            same_size
            & (gaps[:, 2:].max(1, initial=0) <= 0.01 * peak)
            & (gaps[:, 1] <= 0.002 * (std + abs(mean)))
        )
        few = same_size.sum() <= _FEW
        ranks = np.select(
            [
                same_size & (distance <= _NEAR),
                same_size & ((form <= _SAME_FORM) | few),
                same_peak & ~same_size,
            ],
            [distance, 1 + np.fmin(form, 0.9), 2 + np.minimum(distance, 1)],
            np.inf,
        )
        found = []
        for at in np.flatnonzero(np.isfinite(ranks)).tolist():
            item, rank, is_tight = self.items[near[at]], round(float(ranks[at]), 9), bool(tight[at])
            same_numbers, n_shared = wanted.affinity(item)
            if wanted.constant or item.constant:  # Equal constants are too common to prove anything alone.
                plausible = is_tight and same_numbers and bool(wanted.words & item.words)
            else:
                plausible = rank < 2 or _could_be_padded(wanted.shape, item.shape)
            if plausible and (is_tight or not (wanted.has_namesake or item.has_namesake)):
                likeness = is_tight, same_numbers and bool(wanted.numbers) and not is_tight
                found.append(((*likeness, -rank, same_numbers, n_shared), item, is_tight))
        return [
            (item, is_tight) for _, item, is_tight in sorted(found, key=lambda entry: entry[0], reverse=True)
        ]


def _tails(name: str) -> Iterator[str]:
    return (name[found.end() :] for found in re.finditer(r"[./]", name))


def _could_be_padded(small: Shape, large: Shape) -> bool:
    fits = len(small) == len(large) and all(own <= other for own, other in zip(sorted(small), sorted(large)))
    return fits and 2 * prod(small) > prod(large)


@dataclass
class Matcher:
    verifier: Verifier
    indexes: dict[Hashable, CandidateIndex]
    errors: Mapping[int, float | None]
    settled: dict[int, RenamedPair] = field(default_factory=dict)
    taken: set[int] = field(default_factory=set)
    tried: dict[int, set[int]] = field(default_factory=dict)
    support: Counter[Rule] = field(default_factory=Counter)

    def by_rule(self, least_support: int) -> dict[tuple[Hashable, str], Unmatched]:
        """The free tensors, under the names that the rules seen so far would give them."""
        free = [item for index in self.indexes.values() for item in index.items if item.row not in self.taken]
        names = [item.name for item in free]
        renamed: dict[tuple[Hashable, str], Unmatched] = {}
        for (text, template), count in self.support.most_common(_MAX_RULES):
            if count < least_support:
                break
            pattern = Pattern(text)
            fill = pattern.filler(template)
            for at, captures in pattern.matches(names):
                renamed.setdefault((free[at].place, fill(captures)), free[at])
        return renamed

    def match_all(self, wanted: list[Unmatched]) -> None:
        """In each round every tensor tries its next candidate. Proven pairs teach rules to later rounds."""
        for _ in range(_MAX_ATTEMPTS):
            ruled = self.by_rule(1)
            trials = [
                trial
                for item in wanted
                if item.row not in self.settled and (trial := self._next(item, ruled))
            ]
            results = self.verifier.examine([match for _, match in trials])
            proven = [
                RenamedPair(pair.wanted, pair.offered, verdict, pair.by_name, pair.n_alike)
                for (pair, _), (verdict, _) in zip(trials, results)
                if verdict and verdict.hypothesis.fixes and self._improves(pair.wanted, verdict)
            ]
            for pair in sorted(proven, key=_strength, reverse=True):
                self.settle(pair)
            if not trials:
                return

    def _improves(self, wanted: Unmatched, verdict: Verdict) -> bool:
        """A run can hold one value under two names, and swapping those would explain nothing."""
        before = self.errors.get(wanted.row)
        return before is None or verdict.outcome.rel_l2 * _SWAP_GAIN < before

    def settle(self, pair: RenamedPair) -> None:
        if pair.offered.row not in self.taken:
            self.settled[pair.wanted.row] = pair
            self.taken.add(pair.offered.row)
            self.support.update(dict.fromkeys(rename_rules(pair.offered.name, pair.wanted.name), 1))

    def _next(
        self, wanted: Unmatched, ruled: dict[tuple[Hashable, str], Unmatched]
    ) -> tuple[RenamedPair, Match] | None:
        index, tried = self.indexes.get(wanted.place), self.tried.setdefault(wanted.row, {wanted.row})
        if index is None:
            return None

        def untried(item: Unmatched | None) -> bool:
            return item is not None and item.row not in tried and item.row not in self.taken

        named = [ruled.get((wanted.place, wanted.name))]
        if not wanted.has_namesake:
            named += index.by_prefix(wanted)
        if (offered := next(filter(untried, named), None)) is not None:
            tried.add(offered.row)
            return RenamedPair(wanted, offered, None, True), Match(
                wanted.row, offered.row, family=wanted.family
            )
        alike = [(item, tight) for item, tight in index.by_content(wanted) if untried(item)]
        if not alike:
            return None
        offered, tight = alike[0]
        tried.add(offered.row)
        n_alike = sum(np.array_equal(item.statistics, offered.statistics) for item, _ in alike[1:])
        match = Match(wanted.row, offered.row, related=False, promising=tight, family=wanted.family)
        return RenamedPair(wanted, offered, None, False, n_alike), match


def _strength(pair: RenamedPair) -> tuple[float, bool, tuple[bool, int]]:
    assert pair.verdict is not None
    return -pair.verdict.outcome.rel_l2, pair.by_name, pair.wanted.affinity(pair.offered)


def find_renames(
    verifier: Verifier,
    wanted: list[Unmatched],
    offered: list[Unmatched],
    errors: Mapping[int, float | None],
    known: Iterable[tuple[str, str]],
) -> list[RenamedPair]:
    """`errors` has the `rel_l2` of each wanted tensor against its namesake, where it has one.

    `known` are the names of pairs that are already proven, the actual's first.
    """
    places: dict[Hashable, list[Unmatched]] = {}
    for item in offered:
        places.setdefault(item.place, []).append(item)
    matcher = Matcher(verifier, {place: CandidateIndex(items) for place, items in places.items()}, errors)
    matcher.support.update(rule for names in known for rule in rename_rules(*names))
    matcher.match_all([item for item in wanted if not item.constant])
    matcher.match_all([item for item in wanted if item.constant])
    confirmed = matcher.by_rule(2)
    for item in wanted:
        counterpart = confirmed.get((item.place, item.name))
        if (
            counterpart
            and item.row not in matcher.settled
            and not item.has_namesake
            and not counterpart.has_namesake
        ):
            matcher.settle(RenamedPair(item, counterpart, None, True))
    return _closed(matcher.settled)


def _closed(pairs: dict[int, RenamedPair]) -> list[RenamedPair]:
    """Without those that would take a name that is in use, or leave a reference with nothing."""
    while True:
        moved = {pair.offered.row for pair in pairs.values()}
        kept = {
            row: pair
            for row, pair in pairs.items()
            if (not pair.wanted.has_namesake or row in moved)
            and (not pair.offered.has_namesake or pair.offered.row in pairs)
        }
        if len(kept) == len(pairs):
            return list(kept.values())
        pairs = kept
