"""An item is one side of a row of the join, with its place in its family of names."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from math import prod
from typing import TypeVar

from tensorql.aggregations.batch import SideName
from tensorql.core.boxes import Shape
from tensorql.core.records import dataclass
from tensorql.diagnose.evidence.verifier import Verifier
from tensorql.names.families import Member, families

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Item:
    row: int
    name: str
    place: Hashable
    """`place` holds its coordinates."""
    shape: Shape
    member: Member

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def is_vector(self) -> bool:
        return max(self.shape, default=1) == self.numel

    @property
    def family(self) -> Hashable:
        return self.member.pattern, len(self.shape)


def items_of(verifier: Verifier, side: SideName, rows: Sequence[int]) -> list[Item]:
    members = families(verifier.join.side(side)[0].catalog.name.tolist()) if rows else {}
    names = (verifier.name(side, row) for row in rows)
    return [
        Item(row, name, verifier.place(row), verifier.shape(side, row), members[name])
        for row, name in zip(rows, names)
    ]


def grouped(pairs: Iterable[tuple[Hashable, T]]) -> dict[Hashable, list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for key, value in pairs:
        groups.setdefault(key, []).append(value)
    return groups


def by_family(items: Iterable[Item]) -> list[list[Item]]:
    return list(grouped((item.family, item) for item in items).values())
