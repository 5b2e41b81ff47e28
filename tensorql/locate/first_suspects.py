"""A step in which an error may start gets its likeliest counterpart, whose values may be far off."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np

from tensorql.locate.likeness import Likeness
from tensorql.trace.graph import TraceGraph

_MAX_TRIES = 4
_TELLING = 0.5
"""Beyond this distance, a step's place in the run says more than its values do."""
_DIGITS = re.compile(r"[@_]?\d+")


class FirstSuspects:
    """It starts from the coarser side, since most of that side's steps have a counterpart."""

    def __init__(
        self,
        graphs: Sequence[TraceGraph],
        seen: Likeness,
        partners: dict[int, int],
        mutual: dict[int, int],
        tried: Iterable[tuple[int, int]],
    ) -> None:
        """Pairs come, and go, with the reference's step first."""
        ours, theirs = (len(graph) * (1 if graph.is_known else 2) for graph in graphs)
        is_port_coarser = 2 * theirs < ours or (theirs < ours and not graphs[0].is_known)
        side = int(is_port_coarser)
        self._side = side
        self._seen = seen
        self._table = seen.table.T if side else seen.table
        self._coarse = graphs[side]
        self._fine = graphs[1 - side]
        self._partners = dict(map(self._turned, partners.items()))
        self._nearest = dict(map(self._turned, mutual.items()))
        self._tried = set(map(self._turned, tried))
        self._taken = set(self._partners.values())
        self._feeding = self._coarse.nearest_among(self._partners)
        self._their_feeding = self._fine.nearest_among(self._taken)
        self._precedents = {self._family(*pair) for pair in self._partners.items()}

    def pairs(self, suspects: Sequence[set[int]]) -> Iterator[tuple[int, int]]:
        """Yield an untried pair for each suspect, unless an earlier suspect that has one feeds it."""
        n_tries = Counter(step for step, _ in self._tried)
        waiting: set[int] = set()
        for step in sorted(suspects[self._side]):
            is_open = step not in waiting and n_tries[step] < _MAX_TRIES
            first_equal = self._seen.equals[self._side][step][0]
            is_open &= first_equal == step or first_equal not in suspects[self._side]
            if is_open and not self._seen.is_copy(self._side, step, self._partners):
                following = self._coarse.downstream([step], self._partners)
                ranked = self._candidates(step, following, suspects[1 - self._side])
                if untried := [other for other in ranked if (step, other) not in self._tried]:
                    waiting |= following
                    yield self._turned((step, untried[0]))

    def _candidates(self, step: int, following: set[int], offered: set[int]) -> list[int]:
        """List the likeliest counterparts first. Of those that hold the same values, list one."""
        anchors = {self._partners[parent] for parent in self._feeding[step]}
        later = {self._nearest[after] for after in following if after in self._nearest}
        too_late = self._fine.downstream(later, self._taken)
        # A port that leaves this step out goes on with one of the step's inputs.
        left_out = set() if self._side or step in self._nearest else anchors
        is_known = self._coarse.is_known and self._fine.is_known
        ranks: dict[int, tuple[float, ...]] = {}
        for other in offered | left_out:
            theirs = anchors if other in left_out else self._their_feeding[other]
            is_nearest = self._nearest.get(step) == other
            distance = float(self._table[step, other])
            is_placed = anchors & theirs or not (anchors and theirs and is_known)
            if is_nearest or (distance < np.inf and is_placed):
                rank = (
                    other in too_late,
                    not is_nearest,
                    self._coarse.names[step] != self._fine.names[other],
                    is_known and anchors != theirs,
                    other < max(anchors, default=0),
                    self._family(step, other) not in self._precedents,
                    round(min(distance, _TELLING), 1),
                    other,
                )
                equal = -1 - other if other in left_out else self._seen.equals[1 - self._side][other][0]
                ranks[equal] = min(rank, ranks.get(equal, rank))
        return [int(rank[-1]) for rank in sorted(ranks.values())]

    def _turned(self, pair: tuple[int, int]) -> tuple[int, int]:
        return (pair[1], pair[0]) if self._side else pair

    def _family(self, step: int, other: int) -> Hashable:
        """The result is equal for the same pair in each layer."""
        sides = (self._coarse, step), (self._fine, other)
        return tuple((_DIGITS.sub("", graph.names[at]), graph.shapes[at]) for graph, at in sides)
