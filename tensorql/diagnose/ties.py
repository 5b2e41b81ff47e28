"""Finds unpaired tensors that are exact copies of another tensor on their own side."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from tensorql.diagnose.evidence import applied
from tensorql.diagnose.lab import Lab
from tensorql.diagnose.partners import Loose, loose_tensors
from tensorql.metrics.measured import EQUAL
from tensorql.metrics.piece import SideName

_MAX_TWINS = 4


@dataclass(frozen=True)
class Tie:
    copy: Loose
    twin: Loose
    expression: str
    """Makes the copy from the twin."""


def find_ties(lab: Lab, side: SideName, copies: list[Loose], paired: Sequence[int]) -> list[Tie]:
    """`paired` are the rows that may be twins. Equal constants, such as two zero biases, are no tie."""
    copies = [copy for copy in copies if not copy.constant]
    snapshot, own = lab.pairing.side(side)
    forms = {tuple(sorted(copy.shape)) for copy in copies}
    rows = (
        [row for row in paired if tuple(sorted(snapshot.catalog.shape[own[row]])) in forms] if forms else []
    )
    twins: dict[Hashable, list[Loose]] = {}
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


def _key(item: Loose) -> Hashable:
    return item.place, item.numel, *item.statistics[2:].tolist()
