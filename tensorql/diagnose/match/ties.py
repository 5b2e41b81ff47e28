"""A tensor that has no partner may be an exact copy of another on its own side."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from tensorql.aggregations.batch import SideName
from tensorql.core.records import dataclass
from tensorql.core.statuses import EQUAL
from tensorql.diagnose.evidence.verifier import Verifier
from tensorql.diagnose.match.items import Item, grouped, items_of
from tensorql.views.operations.permute import transposed

_MAX_ORIGINALS = 4


@dataclass(frozen=True)
class Tie:
    copy: Item
    original: Item
    is_transposed: bool


def find_ties(
    verifier: Verifier, side: SideName, copies: Sequence[int], originals: Sequence[int]
) -> list[Tie]:
    """Equal constants, such as two zero biases, are no tie."""
    shapes = (
        {row: tuple(sorted(verifier.shape(side, row))) for row in (*copies, *originals)} if copies else {}
    )
    shared = {shapes[row] for row in copies} & {shapes[row] for row in originals if shapes}
    wanted = _by_extremes(verifier, side, [row for row in copies if shapes[row] in shared])
    offered = _by_extremes(
        verifier, side, [row for row in originals if shapes[row] in shared] if wanted else []
    )
    ties = [
        Tie(copy, original, is_transposed)
        for key, items in wanted.items()
        for copy in items
        for original in offered.get(key, [])[:_MAX_ORIGINALS]
        for is_transposed in ((False, True) if len(copy.shape) == 2 else (False,))
        if original.row != copy.row and original.shape[:: -1 if is_transposed else 1] == copy.shape
    ]
    pairs = []
    for tie in ties:
        original = verifier.tensor(side, tie.original.row)
        pairs.append(
            (verifier.tensor(side, tie.copy.row), transposed(original) if tie.is_transposed else original)
        )
    verified: dict[int, Tie] = {}
    for tie, outcome in zip(ties, verifier.compare(pairs)):
        if outcome.status == EQUAL:
            verified.setdefault(tie.copy.row, tie)
    return list(verified.values())


def _by_extremes(verifier: Verifier, side: SideName, rows: Sequence[int]) -> dict[Hashable, list[Item]]:
    extremes = verifier.statistics(side, rows)[:, 2:].tolist()
    items = zip(items_of(verifier, side, rows), extremes)
    return grouped(((item.place, item.numel, low, high), item) for item, (low, high) in items if low < high)
