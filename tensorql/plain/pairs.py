"""A pair holds a plain value or an unread part, as each side has it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import field
from enum import Enum, auto
from itertools import takewhile
from math import isfinite

import numpy as np

from tensorql.core.catalog import Coordinate
from tensorql.core.errors import printable
from tensorql.core.labels import labelled
from tensorql.core.parts import PlainValue
from tensorql.core.records import dataclass
from tensorql.language.values import quoted

VALUE_KIND = "value"
UNREAD_KIND = "unread"
"""The rows that these pairs become have these kinds."""

_LONGEST_TEXT = 40
_CONTEXT = 12


class Absent(Enum):
    """This stands for a side that lacks the value. None is a value, JSON's null."""

    ABSENT = auto()


ABSENT = Absent.ABSENT
Held = PlainValue | Absent
Values = Mapping[str, PlainValue]


class Role(Enum):
    SETTING = auto()
    """It can change what a model computes, or how a run goes on."""
    PROVENANCE = auto()
    """It tells where, when or by what the source was written."""
    UNDECIDED = auto()
    """An honest save can give this difference, as when a newer library writes out its defaults."""
    BROKEN = auto()
    """It is NaN or damaged, which nothing accepts."""


@dataclass(frozen=True)
class ValuePair:
    name: str
    ref: Held
    act: Held
    role: Role = Role.SETTING
    place: Mapping[str, Coordinate] = field(default_factory=dict)
    problem: str | None = None
    """For an unread part, `problem` says why it was not read, or what is wrong with it."""
    moved_to: str | None = None
    """`moved_to` is the actual's name for the value, if that is another."""
    is_of_target: bool = False
    """`is_of_target` says that it is a key of a GGUF file, beside what the other side's config gives it."""

    @property
    def label(self) -> str:
        return labelled(self.name, self.place)

    @property
    def is_same(self) -> bool:
        return self.problem is None and same(self.ref, self.act)

    @property
    def fails(self) -> bool:
        """Tell whether it fails a gate that is not strict."""
        return self.role in (Role.SETTING, Role.BROKEN) and not self.is_same

    def __str__(self) -> str:
        sides = [self.ref, self.act]
        if self.role is Role.BROKEN:
            sides = [side for side in sides if side is not ABSENT]
        texts = dict.fromkeys(map(spelled, _from_first_difference(sides)))
        detail = self.problem or " against ".join(texts)
        return printable(f"{self.label} ({detail})")


def same(ref: Held, act: Held) -> bool:
    """Floats that are equal as float32 are the same, since many formats can hold no more than that."""
    if ref == act:
        return True
    if not isinstance(ref, int | float) or not isinstance(act, int | float):
        return False
    if isinstance(ref, int) and isinstance(act, int):
        return False
    with np.errstate(all="ignore"):
        rounded = float(np.float32(ref))
        is_in_range = rounded != 0 and isfinite(rounded)
        return is_in_range and rounded == float(np.float32(act))


def is_nan(value: Held) -> bool:
    return value != value


def _from_first_difference(sides: list[Held]) -> list[Held]:
    """Long texts are cut, which must not cut off the place where they differ."""
    texts = [side for side in sides if isinstance(side, str)]
    if len(texts) < 2 or max(map(len, texts)) <= _LONGEST_TEXT:
        return sides
    n_shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(*texts)))
    start = n_shared - _CONTEXT
    return [f"…{text[start:]}" for text in texts] if start > _CONTEXT else sides


def spelled(value: Held) -> str:
    if isinstance(value, str):
        return printable(quoted(value if len(value) <= _LONGEST_TEXT else f"{value[:_LONGEST_TEXT]}…"))
    if value is ABSENT:
        return "nothing"
    return "null" if value is None else str(value).lower()
