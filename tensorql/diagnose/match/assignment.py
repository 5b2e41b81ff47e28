"""Tensors that have no partner, or a poor one, get candidates by their values, and are then assigned once."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tensorql.core.boxes import Shape
from tensorql.core.catalog import NULL
from tensorql.core.dtypes import Array
from tensorql.core.statuses import NONFINITE
from tensorql.diagnose.causes.search import Probe, search
from tensorql.diagnose.evidence.verifier import Verifier
from tensorql.diagnose.match.items import Item, grouped, items_of
from tensorql.diagnose.match.links import Link, Linker, Links, Trial, simplest
from tensorql.diagnose.match.pairing import Layout, Sampler
from tensorql.diagnose.repairs import Hypothesis
from tensorql.diagnose.score import ALIKE, FAR, FEW, SHARP, VERY_FAR
from tensorql.names.families import affinity, numbers_in

_TRIES = 4
_LEADERS = 3
"""If this many of a family find no partner by their statistics, the others are not tried."""


def free_extras(verifier: Verifier, links: Links) -> list[int]:
    """Return the rows that only the actual has, and that no link has taken."""
    taken = {link.act for link in links.values()}
    extra = np.flatnonzero((verifier.join.ref_rows == NULL) & verifier.usable("act")).tolist()
    return [row for row in extra if row not in taken]


def reassigned(linker: Linker, links: Links, items: Sequence[Item]) -> Links:
    verifier = linker.verifier
    unpaired = [item for item in items if item.row not in links]
    doubted = [item for item in items if item.row in links and _is_doubted(item, links[item.row])]
    offered = items_of(
        verifier, "act", [*free_extras(verifier, links), *(links[item.row].act for item in doubted)]
    )
    if not offered or (not unpaired and len(offered) == len(doubted) < 2):
        return links
    candidates = dict(_by_samples(linker, links, [*unpaired, *doubted] if doubted else [], offered))
    taken = {link.act for link in candidates.values()}
    wanted = [item for item in unpaired if item.row not in candidates]
    kept = {links[item.row].act for item in doubted if links[item.row].is_proven}
    candidates |= _by_statistics(linker, wanted, [item for item in offered if item.row not in taken | kept])
    return _assigned(verifier, links, candidates)


def _is_doubted(item: Item, link: Link) -> bool:
    """Only vectors can be near to the wrong tensor."""
    return bool(link.error) and link.outcome.status != NONFINITE and (item.is_vector or not link.is_near)


def _by_samples(
    linker: Linker, links: Links, wanted: list[Item], offered: list[Item]
) -> Iterator[tuple[int, Link]]:
    verifier = linker.verifier
    known: dict[tuple[Shape, Shape], dict[Layout, None]] = {}
    for row, link in links.items() if wanted else ():
        if link.repairs and link.hypothesis.fixes and not link.expression.names:
            shapes = verifier.shape("ref", row), verifier.shape("act", link.act)
            if link.is_near and link.outcome.status >= NONFINITE:
                known.setdefault(shapes, {})[link.repairs] = None
    is_real = {side: verifier.real(side) for side in verifier.join.sides}
    wanted = [item for item in wanted if is_real["ref"][item.row]]
    offered = [item for item in offered if is_real["act"][item.row]]
    partners = Sampler(verifier, linker.is_run, known).nearest(wanted, offered, ())
    trials = [
        Trial(row, partner.row, Hypothesis(partner.layout))
        for row, partner in partners.items()
        if row not in links or links[row].act != partner.row
    ]
    for trial, link in zip(trials, linker.measured(trials)):
        own = links.get(trial.row)
        # A run can hold one value under two names, and swapping those would explain nothing.
        if link.improves_on(own) and (own is None or not own.is_proven or FAR * link.error < own.error):
            yield trial.row, link


def _by_statistics(linker: Linker, wanted: list[Item], offered: list[Item]) -> dict[int, Link]:
    """Search the pairs whose statistics are nearest, since no rearrangement changes those."""
    verifier = linker.verifier
    if not wanted or not offered:
        return {}
    ours = dict(zip(wanted, verifier.statistics("ref", [item.row for item in wanted])))
    theirs = verifier.statistics("act", [item.row for item in offered])
    ranker = _Ranker(offered, theirs)
    wanted = [item for item in wanted if ours[item][2] < ours[item][3]]  # Equal constants prove nothing.
    families = grouped((item.family, item) for item in wanted)
    found = _tried(
        linker, [item for members in families.values() for item in members[:_LEADERS]], ours, ranker
    )
    hopeful = (
        members for members in families.values() if any(item.row in found for item in members[:_LEADERS])
    )
    return found | _tried(linker, [item for members in hopeful for item in members[_LEADERS:]], ours, ranker)


class _Ranker:
    def __init__(self, offered: list[Item], statistics: Array) -> None:
        self._offered = offered
        self._statistics = statistics
        self._numel = np.array([item.numel for item in offered])
        self._numbers = [numbers_in(item.name) for item in offered]
        self._places = grouped((item.place, at) for at, item in enumerate(offered))
        self.taken: set[int] = set()

    def candidates(self, item: Item, statistics: Array) -> list[tuple[Item, bool]]:
        """Return the likeliest first, each with whether it has the same extremes, to within rounding."""
        at = np.array(self._places.get(item.place, []), int)
        at = at[
            (self._numel[at] >= item.numel)
            & (self._numel[at] < 2 * item.numel + FEW)
            & (self._statistics[at, 1] > 0)
        ]
        theirs = self._statistics[at]
        plain = np.abs(theirs - statistics).max(1, initial=0) / statistics[1]
        gaps = np.minimum(plain, np.abs(_reach(theirs) - _reach(statistics[None])).max(1, initial=0))
        order = np.lexsort([np.round(gaps / ALIKE), self._numel[at] != item.numel])
        fitting = [int(place) for place in order if _could_hold(self._offered[at[place]].shape, item.shape)]
        numbers = numbers_in(item.name)
        in_layer = [place for place in fitting if self._numbers[at[place]] == numbers][: _TRIES // 2]
        in_layer.sort(key=lambda place: -affinity(item.name, self._offered[at[place]].name))
        chosen = list(dict.fromkeys([*in_layer, *fitting]))[:_TRIES]
        return [(self._offered[at[place]], bool(SHARP * gaps[place] < 1)) for place in chosen]


def _reach(statistics: Array) -> Array:
    """How far the extremes lie from the mean, in deviations, survives a scale and an offset."""
    distances = np.sort(np.abs(statistics[:, 2:] - statistics[:, :1]), 1)
    return np.asarray(distances / statistics[:, 1:2])


def _could_hold(large: Shape, small: Shape) -> bool:
    is_padded = len(small) == len(large) and all(map(int.__le__, sorted(small), sorted(large)))
    return is_padded or np.prod(large) == np.prod(small)


def _tried(
    linker: Linker, wanted: list[Item], statistics: Mapping[Item, Array], ranker: _Ranker
) -> dict[int, Link]:
    """In each round, every tensor that has found nothing tries its next candidate."""
    verifier = linker.verifier
    queues = {item: ranker.candidates(item, statistics[item]) for item in wanted}
    found: dict[int, Link] = {}
    for _ in range(_TRIES):
        queues = {
            item: [each for each in queue if each[0].row not in ranker.taken]
            for item, queue in queues.items()
        }
        tries = [(item, *queue.pop(0)) for item, queue in queues.items() if queue and item.row not in found]
        probes = [
            Probe(
                verifier.tensor("ref", item.row),
                verifier.tensor("act", other.row),
                is_thorough=is_alike and not linker.is_run,
            )
            for item, other, is_alike in tries
        ]
        trials = [
            (item, Trial(item.row, other.row, candidate.hypothesis))
            for (item, other, _), candidates in zip(tries, search(verifier, probes))
            for candidate in candidates
            if candidate.hypothesis.fixes and FAR * candidate.error <= candidate.chance
        ]
        measured = zip(trials, linker.measured([trial for _, trial in trials]))
        options = grouped(
            (item, (item, link)) for (item, _), link in measured if _is_evidence(linker, item, link)
        )
        best = [(own[0][0], simplest([link for _, link in own])) for own in options.values()]
        for item, link in sorted(best, key=lambda each: (each[1].left, len(each[1].repairs))):
            if link.act not in ranker.taken:
                ranker.taken.add(link.act)
                found[item.row] = link
    return found


def _is_evidence(linker: Linker, item: Item, link: Link) -> bool:
    """The norms of one model all resemble each other, and so do the steps of a run."""
    if item.numel <= FEW and not link.outcome.matches:
        return False
    return VERY_FAR * link.error <= link.chance if item.is_vector or linker.is_run else link.is_near


def _assigned(verifier: Verifier, links: Links, candidates: Mapping[int, Link]) -> Links:
    """Leave out the moves that would take a name that is in use, or leave a tensor without its namesake."""
    holders = {link.act: row for row, link in links.items()}
    moves = dict(candidates)
    while True:
        taken = {link.act for link in moves.values()}
        kept = {}
        for row, link in moves.items():
            frees_its_name = row not in links or links[row].act != row or row in taken
            holder = holders.get(link.act)
            if frees_its_name and (holder != link.act or holder in moves):
                kept[row] = link
        if len(kept) == len(moves):
            return {row: link for row, link in links.items() if link.act not in taken} | moves
        moves = kept
