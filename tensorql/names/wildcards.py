"""Match names against literal text and wildcards, without the backtracking of a regular expression.

The choices are tried in the order in which a regular expression would try them, so the captures are the same.
But a wildcard never ends twice at one place, so the steps are at most the wildcards times the name's length.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, count

from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass

Captures = tuple[str, ...]

MAX_REPEAT_STEPS = 50_000
"""No quick way is known to match any number of repeated wildcards, so that search has a limit."""


@dataclass(frozen=True)
class Wildcard:
    longest: re.Pattern[str]
    """`longest` matches the most that the wildcard can take from some place on.

    It can take any start of that too.

    It ends in a quantifier, and has no groups or flags of its own.
    """
    may_be_empty: bool = False
    greedy: bool = False
    """`greedy` says whether it takes the longest text that works, and not the shortest."""
    preferred: re.Pattern[str] | None = None
    """`preferred` matches what the wildcard takes if that works."""
    name: str | None = None
    """Wildcards of one name take the same text."""

    @property
    def expression(self) -> str:
        """Return a regular expression that tries its choices in their order."""
        ordinary = self.longest.pattern if self.greedy else f"{self.longest.pattern}?"
        return f"(?>{self.preferred.pattern})|{ordinary}" if self.preferred else ordinary


class Matcher:
    def __init__(self, literals: Sequence[str], wildcards: Sequence[Wildcard]) -> None:
        """`literals` are the texts before, between and after the wildcards."""
        self._literals = literals
        self._wildcards = wildcards
        self._repeats = _repeats(wildcards)
        self._outline = _first_choices(literals, ["(?s:.)*?"] * len(wildcards))
        """`_outline` matches the names that hold the literals in order."""
        self._direct = _first_choices(literals, [f"({wildcard.expression})" for wildcard in wildcards])
        """`_direct` matches the names in which no choice must be undone.

        Most are such, and it is the faster way.
        """

    def match(self, name: str) -> Captures | None:
        return self._captures(name) if self._outline.fullmatch(name) else None

    def matches(self, names: Sequence[str]) -> Iterator[tuple[int, Captures]]:
        """Yield the position and the captures of each name that matches."""
        for at in compress(count(), map(self._outline.fullmatch, names)):
            if (captures := self._captures(names[at])) is not None:
                yield at, captures

    def _captures(self, name: str) -> Captures | None:
        # Repeats are left free at first, since that is always quick and settles most names.
        direct = self._direct.fullmatch(name)
        captures = direct.groups() if direct else _Search(name, self._literals, self._wildcards, {}).run()
        if captures is None or not self._repeats:
            return captures
        if all(captures[at] == captures[first] for at, first in self._repeats.items()):
            return captures
        return _Search(name, self._literals, self._wildcards, self._repeats).run()


def _repeats(wildcards: Iterable[Wildcard]) -> dict[int, int]:
    """Map each wildcard that repeats another to the position of that one."""
    firsts: dict[str, int] = {}
    repeats = {}
    for at, wildcard in enumerate(wildcards):
        if wildcard.name is not None and firsts.setdefault(wildcard.name, at) != at:
            repeats[at] = firsts[wildcard.name]
    return repeats


def _first_choices(literals: Sequence[str], wildcards: Sequence[str]) -> re.Pattern[str]:
    """Each wildcard keeps the first text that its literal follows, since atomic groups never backtrack."""
    first, *others = map(re.escape, literals)
    parts = [wildcard + literal for wildcard, literal in zip(wildcards, others)]
    atomic = [f"(?>{part})" for part in parts[:-1]]
    return re.compile("".join([first, *atomic, *parts[-1:]]))


class _Search:
    """A `_Search` is a depth-first search for where each wildcard ends, in a name that fits the outline."""

    def __init__(
        self, name: str, literals: Sequence[str], wildcards: Sequence[Wildcard], repeats: dict[int, int]
    ) -> None:
        self._name = name
        self._literals = literals
        self._wildcards = wildcards
        self._repeats = repeats
        self._captures: list[str] = []
        self._failed_from: dict[tuple[int, int, Captures], int] = {}
        """For a wildcard, its furthest end and the texts to repeat, this has the end from which on all
        failed.
        """

    def run(self) -> Captures | None:
        choices = [self._choices(0, len(self._literals[0]))]
        n_steps = 0
        while choices:
            position = next(choices[-1], None)
            if position is None:
                choices.pop()
            elif len(choices) == len(self._wildcards):
                return tuple(self._captures)
            else:
                choices.append(self._choices(len(choices), position))
            n_steps += 1
            if self._repeats and n_steps > MAX_REPEAT_STEPS:
                raise TensorQLError(
                    f"the repeated placeholders of the pattern fit '{self._name[:80]}' in too many ways",
                    hints=["put text between them, or repeat fewer"],
                )
        return None

    def _choices(self, at: int, start: int) -> Iterator[int]:
        """Capture each text that a wildcard can take in turn, and yield where the next one would start."""
        literal = self._literals[at + 1]
        for end in self._ends(at, start):
            self._captures.append(self._name[start:end])
            yield end + len(literal)
            self._captures.pop()

    def _ends(self, at: int, start: int) -> Iterator[int]:
        if at in self._repeats:
            text = self._captures[self._repeats[at]]
            if self._name.startswith(text, start):
                yield from self._before_literal(at, start + len(text), start + len(text))
            return
        wildcard = self._wildcards[at]
        longest = wildcard.longest.match(self._name, start)
        if longest is None:
            return
        if wildcard.preferred and (preferred := wildcard.preferred.match(self._name, start)):
            yield from self._before_literal(at, preferred.end(), preferred.end())
        nearest = start if wildcard.may_be_empty else start + 1
        furthest = longest.end()
        if at in self._repeats.values():  # What follows depends on its text, and not only on its end.
            yield from self._before_literal(at, nearest, furthest)
            return
        awaited = tuple(self._captures[first] for later, first in self._repeats.items() if first < at < later)
        key = at, furthest, awaited
        failed_from = self._failed_from.get(key, furthest + 1)
        yield from self._before_literal(at, nearest, failed_from - 1)
        self._failed_from[key] = min(nearest, failed_from)

    def _before_literal(self, at: int, nearest: int, furthest: int) -> Iterator[int]:
        """Yield the ends in this range at which the wildcard's literal follows, the best first."""
        name = self._name
        literal = self._literals[at + 1]
        if at == len(self._wildcards) - 1:
            if nearest <= (end := len(name) - len(literal)) <= furthest:
                yield end
        elif self._wildcards[at].greedy:
            while nearest <= furthest and (end := name.rfind(literal, nearest, furthest + len(literal))) >= 0:
                yield end
                furthest = end - 1
        else:
            while nearest <= furthest and (end := name.find(literal, nearest, furthest + len(literal))) >= 0:
                yield end
                nearest = end + 1
