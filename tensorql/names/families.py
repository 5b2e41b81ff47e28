"""Find which numbers of a name count layers or experts, and how another name spells them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import islice, product
from typing import TypeVar

from tensorql.core.records import dataclass
from tensorql.names.patterns import escaped

T = TypeVar("T")

DIGITS = re.compile(r"((?<![0-9])[0-9]{1,9}(?![0-9]))")
LETTERS = "nmkji"

_LAST_WORD = re.compile(r"[^\W\d_]+(?=[\W\d_]*$)")
_WORD = re.compile(r"[^\W\d_]+")
WORD_FOR_LAYER = re.compile(r"(layers?|blocks?|blk|stages?|(?<![^./])h)[-_]?\Z", re.IGNORECASE)
_MAX_SPELLINGS = 256


@dataclass(frozen=True)
class Member:
    """A member is a name in its family: `layers.3.fc1.weight` is index (3,) of `layers.{n}.fc1.weight`."""

    pattern: str
    index: tuple[int, ...]
    runs: tuple[int, ...]
    """`runs` says which of the name's numbers those are."""


def families(names: Iterable[str]) -> Mapping[str, Member]:
    return _families(tuple(names))


@lru_cache(maxsize=4)  # Each stage asks again about the same two catalogs.
def _families(names: tuple[str, ...]) -> Mapping[str, Member]:
    parts = {name: DIGITS.split(name) for name in names}
    found = {name: Member(escaped(own[0]), (), ()) for name, own in parts.items()}
    run = 0
    while parts := {name: own for name, own in parts.items() if len(own) > 2 * run + 1}:
        values: dict[str, set[int]] = {}
        for name, own in parts.items():
            values.setdefault(found[name].pattern, set()).add(int(own[2 * run + 1]))
        for name, own in parts.items():
            member = found[name]
            before, digits, after = own[2 * run : 2 * run + 3]
            counts = _count_things(values[member.pattern], before, after, is_first=not member.index)
            if counts and len(member.index) < len(LETTERS):
                pattern = f"{member.pattern}{{{LETTERS[len(member.index)]}}}{escaped(after)}"
                found[name] = Member(pattern, (*member.index, int(digits)), (*member.runs, run))
            else:
                found[name] = Member(member.pattern + digits + escaped(after), member.index, member.runs)
        run += 1
    return found


def _count_things(values: set[int], before: str, after: str, is_first: bool) -> bool:
    """Tell whether the numbers at one place count like things, unlike the roles in `fc1` and `mlp.2`."""
    if not is_first:
        return len(values) >= 5 or {0, 1, 2} <= values
    is_announced = before[-1:] in "./" or WORD_FOR_LAYER.search(before) is not None
    ends_a_part = after[:1] in "./"
    return (is_announced and ends_a_part) or len(values) >= 3 or values == {0, 1}


@dataclass(frozen=True)
class Slot:
    position: int
    """`position` says which number of the index goes here."""
    width: int


@dataclass(frozen=True)
class Spelling:
    """A `Spelling` gives a name on the other side for each index of a family."""

    parts: tuple[str | Slot, ...]

    def of(self, index: Sequence[int]) -> str:
        return "".join(
            part if isinstance(part, str) else str(index[part.position]).zfill(part.width)
            for part in self.parts
        )

    @property
    def is_counter(self) -> bool:
        """Names such as `var_7` and `MatMul_417` only count, and promise no order."""
        return isinstance(self.parts[-2], Slot) and not self.parts[-1]

    @property
    def numbers_layers(self) -> bool:
        """Tell whether its only number is announced as a layer's."""
        slots = [at for at, part in enumerate(self.parts) if isinstance(part, Slot)]
        before = str(self.parts[slots[0] - 1]).rstrip("./")
        return len(slots) == 1 and WORD_FOR_LAYER.search(before) is not None


def spellings(name: str, index: Sequence[int]) -> list[Spelling]:
    """Return the ways in which `name` could hold each number of `index` once.

    Its first numbers are preferred.
    """
    choices: list[list[str | Slot]] = []
    for at, part in enumerate(DIGITS.split(name)):
        width = len(part) if len(part) > 1 and part[0] == "0" else 0
        numbers = enumerate(index if at % 2 else ())
        choices.append([*(Slot(position, width) for position, value in numbers if int(part) == value), part])
    return [
        Spelling(parts)
        for parts in islice(product(*choices), _MAX_SPELLINGS)
        if sorted(part.position for part in parts if isinstance(part, Slot)) == list(range(len(index)))
    ]


def numbers_in(name: str) -> tuple[int, ...]:
    return tuple(map(int, DIGITS.findall(name)))


def with_each_index_as(slot: str, name: str, member: Member) -> list[str]:
    """Return the name with `slot` in the place of each number of its index in turn."""
    pieces = DIGITS.split(name)
    return ["".join([*pieces[: 2 * run + 1], slot, *pieces[2 * run + 2 :]]) for run in member.runs]


def share_a_word(first: str, second: str) -> bool:
    return not set(_WORD.findall(first.lower())).isdisjoint(_WORD.findall(second.lower()))


def module_of(name: str) -> str:
    """The result is equal for a weight and its bias."""
    return _LAST_WORD.sub("", name, 1)


def trigrams(name: str) -> frozenset[str]:
    words = _WORD.findall(name.lower())
    return frozenset(word[at : at + 3] for word in words for at in range(max(1, len(word) - 2)))


def affinity(first: str, second: str) -> int:
    return len(trigrams(first) & trigrams(second))


def spread(members: Sequence[T], count: int) -> list[T]:
    """Pick the first two and others up to the last, so that no one fault, however early, hits them all."""
    if len(members) <= count:
        return list(members)
    later = (1 + (len(members) - 2) * at // (count - 2) for at in range(count - 1))
    return [members[0], *(members[at] for at in later)]
