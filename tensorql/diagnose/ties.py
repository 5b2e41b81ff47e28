"""Finds unpaired tensors that are exact copies of another tensor on their own side."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from tensorql.aggregations.batch import SideName
from tensorql.aggregations.results import EQUAL
from tensorql.diagnose.hypothesis import applied
from tensorql.diagnose.matching import Unmatched, loose_tensors
from tensorql.diagnose.verifier import Verifier

_MAX_TWINS = 4


@dataclass(frozen=True)
class Tie:
    copy: Unmatched
    twin: Unmatched
    expression: str
    """Makes the copy from the twin."""


def find_ties(lab: Verifier, side: SideName, copies: list[Unmatched], paired: Sequence[int]) -> list[Tie]:
    """`paired` are the rows that may be twins. Equal constants, such as two zero biases, are no tie."""
    copies = [copy for copy in copies if not copy.constant]
    snapshot, own = lab.join.side(side)
    forms = {tuple(sorted(copy.shape)) for copy in copies}
    rows = (
        [row for row in paired if tuple(sorted(snapshot.catalog.shape[own[row]])) in forms] if forms else []
    )
    twins: dict[Hashable, list[Unmatched]] = {}
    for twin in loose_tensors(lab, side, rows):
        twins.setdefault(_key(twin), []).append(twin)
    ties = [
        Tie(copy, twin, expression)
        for copy in copies
        for twin in twins.get(_key(copy), [])[:_MAX_TWINS]
        for expression, shape in (("x", twin.shape), ("transpose(x)", twin.shape[::-1]))
        if shape == copy.shape and (expression == "x" or len(shape) == 2)
    ]
    pairs = [
        (lab.tensor(side, t.copy.row), applied(t.expression, lab.tensor(side, t.twin.row))) for t in ties
    ]
    verified: dict[int, Tie] = {}
    for tie, outcome in zip(ties, lab.compare(pairs)):
        if outcome.status == EQUAL:
            verified.setdefault(tie.copy.row, tie)
    return list(verified.values())


def _key(item: Unmatched) -> Hashable:
    return item.place, item.numel, *item.statistics[2:].tolist()
