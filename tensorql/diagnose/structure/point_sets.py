"""Tensors whose rows belong to the rows of a key, as features do to coordinates, in whatever order."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass

from tensorql.aggregations.batch import SIDES, SideName
from tensorql.core.statuses import DIFFERS, EQUAL
from tensorql.core.tensor import Tensor
from tensorql.diagnose.evidence.verifier import Verifier
from tensorql.diagnose.hypothesis import Outcome
from tensorql.views.operations.sort import MAX_ROWS, RowOrder, sorted_rows

_LEAST_ROWS = 16
_MAX_KEYS = 2
_GAIN = 8


@dataclass(frozen=True)
class PointSet:
    key: int
    followers: list[int]
    """The rows of the join that sorting mends, the key first."""
    strays: list[int]
    """Those beside the key that it does not."""


def find_point_sets(verifier: Verifier, outcomes: Mapping[int, Outcome]) -> Iterator[PointSet]:
    groups: dict[Hashable, list[int]] = {}
    for row in (row for row, outcome in outcomes.items() if outcome.status >= DIFFERS):
        shape, module = (
            verifier.shape("ref", row),
            verifier.name("ref", row).replace("/", ".").rpartition(".")[0],
        )
        if shape == verifier.shape("act", row) and shape and _LEAST_ROWS <= shape[0] <= MAX_ROWS:
            groups.setdefault((verifier.place(row), module, shape[0]), []).append(row)
    for rows in (rows for rows in groups.values() if len(rows) > 1):
        rows = [row for row in rows if verifier.tensor("ref", row).dtype.numeric]
        keys = [row for row in rows if _could_be_key(verifier.tensor("ref", row), outcomes[row])]
        for key in sorted(keys, key=lambda row: -verifier.tensor("ref", row).numel)[:_MAX_KEYS]:
            orders = {side: RowOrder(verifier.tensor(side, key)) for side in SIDES}

            def compared(rows: list[int], orders: Mapping[SideName, RowOrder] = orders) -> list[Outcome]:
                sides = (
                    [sorted_rows(verifier.tensor(side, row), orders[side]) for row in rows] for side in SIDES
                )
                return verifier.compare(list(zip(*sides)))

            if compared([key])[0].status != EQUAL:
                continue
            others = [row for row in rows if row != key]
            after = dict(zip(others, compared(others)))
            followers = [
                r for r in others if after[r].matches or after[r].rel_l2 * _GAIN < outcomes[r].rel_l2
            ]
            # The rows of a vector may repeat, and then do not decide the order of anything.
            if followers or len(verifier.shape("ref", key)) == 2:
                yield PointSet(key, [key, *followers], [row for row in others if row not in followers])
                break


def _could_be_key(tensor: Tensor, outcome: Outcome) -> bool:
    """Coordinates or ids that differ but keep their norm."""
    kept = abs(outcome.act_l2 - outcome.ref_l2) <= 1e-9 * outcome.ref_l2
    width = tensor.numel // tensor.shape[0]
    is_key = tensor.dtype.kind == "int" or (tensor.dtype.kind == "float" and 2 <= width <= 4)
    return outcome.status == DIFFERS and kept and is_key and len(tensor.shape) <= 2 and width <= 8
