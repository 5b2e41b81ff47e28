"""The rows of a tensor may belong to those of a key, as features do to coordinates, in whatever order."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from math import isclose

from tensorql.aggregations.batch import SIDES, SideName
from tensorql.core.records import dataclass
from tensorql.core.statuses import DIFFERS, EQUAL
from tensorql.core.tensor import Tensor
from tensorql.diagnose.evidence.verifier import Outcome, Verifier
from tensorql.diagnose.match.items import grouped
from tensorql.diagnose.score import ALIKE, FAR, FEW, SEVERAL
from tensorql.names.roles import parent_of
from tensorql.views.operations.sort import MAX_ROWS, RowOrder, sorted_rows

_MAX_KEYS = 2
_WIDEST_KEY = 8


@dataclass(frozen=True)
class PointSet:
    key: int
    follows: Mapping[int, bool]
    """`follows` says of each other row beside the key whether sorting mends it."""


def find_point_sets(verifier: Verifier, outcomes: Mapping[int, Outcome]) -> Iterator[PointSet]:
    shapes = {
        row: verifier.shape("ref", row) for row, outcome in outcomes.items() if outcome.status >= DIFFERS
    }
    groups = grouped(
        ((verifier.place(row), parent_of(verifier.name("ref", row)), shape[0]), row)
        for row, shape in shapes.items()
        if shape and shape == verifier.shape("act", row) and SEVERAL <= shape[0] <= MAX_ROWS
    )
    for rows in (rows for rows in groups.values() if len(rows) > 1):
        rows = [row for row in rows if verifier.tensor("ref", row).dtype.numeric]
        keys = [row for row in rows if _could_be_key(verifier.tensor("ref", row), outcomes[row])]
        for key in sorted(keys, key=lambda row: -verifier.tensor("ref", row).numel)[:_MAX_KEYS]:
            orders = {side: RowOrder(verifier.tensor(side, key)) for side in SIDES}
            if _sorted(verifier, [key], orders)[0].status != EQUAL:
                continue
            others = [row for row in rows if row != key]
            after = zip(others, _sorted(verifier, others, orders))
            follows = {row: each.matches or FAR * each.rel_l2 < outcomes[row].rel_l2 for row, each in after}
            # The rows of a vector may repeat, and then do not decide the order of anything.
            if any(follows.values()) or len(shapes[key]) == 2:
                yield PointSet(key, follows)
                break


def _sorted(verifier: Verifier, rows: list[int], orders: Mapping[SideName, RowOrder]) -> list[Outcome]:
    sides = ([sorted_rows(verifier.tensor(side, row), orders[side]) for row in rows] for side in SIDES)
    return verifier.compare(list(zip(*sides)))


def _could_be_key(tensor: Tensor, outcome: Outcome) -> bool:
    """Coordinates and ids differ, but keep their norm."""
    width = tensor.numel // tensor.shape[0]
    is_key = tensor.dtype.kind == "int" or (tensor.dtype.kind == "float" and 2 <= width <= FEW)
    keeps_norm = isclose(outcome.act_l2, outcome.ref_l2, rel_tol=ALIKE)
    return (
        outcome.status == DIFFERS
        and keeps_norm
        and is_key
        and len(tensor.shape) <= 2
        and width <= _WIDEST_KEY
    )
