"""Finds unpaired tensors that are exact copies of another tensor on their own side."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from tensorql.aggregations.batch import SideName
from tensorql.aggregations.results import EQUAL
from tensorql.diagnose.hypothesis import applied
from tensorql.diagnose.matching import Unmatched, unmatched_tensors
from tensorql.diagnose.verifier import Verifier

_MAX_ORIGINALS = 4


@dataclass(frozen=True)
class Tie:
    copy: Unmatched
    original: Unmatched
    expression: str
    """Makes the copy from the original."""


def find_ties(
    verifier: Verifier, side: SideName, copies: list[Unmatched], paired: Sequence[int]
) -> list[Tie]:
    """`paired` are the rows that may be originals. Equal constants, such as two zero biases, are no tie."""
    copies = [copy for copy in copies if not copy.constant]
    snapshot, own = verifier.join.side(side)
    forms = {tuple(sorted(copy.shape)) for copy in copies}
    rows = (
        [row for row in paired if tuple(sorted(snapshot.catalog.shape[own[row]])) in forms] if forms else []
    )
    originals: dict[Hashable, list[Unmatched]] = {}
    for original in unmatched_tensors(verifier, side, rows):
        originals.setdefault(_key(original), []).append(original)
    ties = [
        Tie(copy, original, expression)
        for copy in copies
        for original in originals.get(_key(copy), [])[:_MAX_ORIGINALS]
        for expression, shape in (("x", original.shape), ("transpose(x)", original.shape[::-1]))
        if shape == copy.shape and (expression == "x" or len(shape) == 2)
    ]
    pairs = [
        (verifier.tensor(side, t.copy.row), applied(t.expression, verifier.tensor(side, t.original.row)))
        for t in ties
    ]
    verified: dict[int, Tie] = {}
    for tie, outcome in zip(ties, verifier.compare(pairs)):
        if outcome.status == EQUAL:
            verified.setdefault(tie.copy.row, tie)
    return list(verified.values())


def _key(item: Unmatched) -> Hashable:
    return item.place, item.numel, *item.statistics[2:].tolist()
