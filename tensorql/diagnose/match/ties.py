"""Finds unpaired tensors that are exact copies of another tensor on their own side."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from tensorql.aggregations.batch import SideName
from tensorql.core.statuses import EQUAL
from tensorql.diagnose.evidence.verifier import Verifier
from tensorql.diagnose.fix.terms import Term, X
from tensorql.diagnose.match.matching import Unmatched, unmatched_tensors

_MAX_ORIGINALS = 4


@dataclass(frozen=True)
class Tie:
    copy: Unmatched
    original: Unmatched
    template: str
    """Makes the copy from the original, `{0}`."""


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
        Tie(copy, original, template)
        for copy in copies
        for original in originals.get(_key(copy), [])[:_MAX_ORIGINALS]
        if original.row != copy.row
        for template, shape in (("{0}", original.shape), ("transpose({0})", original.shape[::-1]))
        if shape == copy.shape and (template == "{0}" or len(shape) == 2)
    ]
    pairs = [
        (
            verifier.tensor(side, t.copy.row),
            Term(t.template, (X,)).applied(verifier.tensor(side, t.original.row)),
        )
        for t in ties
    ]
    verified: dict[int, Tie] = {}
    for tie, outcome in zip(ties, verifier.compare(pairs)):
        if outcome.status == EQUAL:
            verified.setdefault(tie.copy.row, tie)
    return list(verified.values())


def _key(item: Unmatched) -> Hashable:
    return item.place, item.numel, *item.statistics[2:].tolist()
