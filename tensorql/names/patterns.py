"""In a pattern, `*` is any text and `{n}` is text without a dot.

`{*}` and `{{}` are the characters, and `{U+00A0}` is the character of that code.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property

from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.names.wildcards import Captures, Matcher, Wildcard

_SCANS_BEFORE_INDEXING = 8

_SPECIAL = re.compile(r"(\*|\{[*{]\}|\{U\+(?:10|0?[0-9A-F])?[0-9A-F]{4}\}|\{\w+\})")
_WORD = re.compile(r"[0-9]+|[A-Za-z]+")
_ESCAPES = ("{*}", "{{}")
_STAR = Wildcard(re.compile("(?s:.)*"), may_be_empty=True)
_DOTLESS = re.compile("[^.]+")
_NUMBER = re.compile("[0-9]+")


def escaped(name: str) -> str:
    """Return the pattern or template for exactly this name. It can be printed, and pasted again."""
    text = _SPECIAL.sub(lambda found: "{*}" if found[0] == "*" else "{{}" + escaped(found[0][1:]), name)
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else f"{{U+{ord(letter):04X}}}" for letter in text)


@dataclass(frozen=True)
class Pattern:
    text: str

    @cached_property
    def _parts(self) -> tuple[list[str], list[str]]:
        """Return the literal text around the wildcards, and the wildcards."""
        literals: list[str] = [""]
        wildcards: list[str] = []
        for at, part in enumerate(_SPECIAL.split(self.text)):
            if at % 2 and part.startswith("{U+"):
                literals[-1] += chr(int(part[3:-1], 16))
            elif at % 2 and part not in _ESCAPES:
                wildcards.append(part)
                literals.append("")
            else:
                literals[-1] += part[1] if at % 2 else part
        return literals, wildcards

    @property
    def wildcards(self) -> list[str]:
        return self._parts[1]

    @property
    def exact(self) -> str | None:
        """Return the one name that matches, if there are no wildcards."""
        return None if self.wildcards else self._parts[0][0]

    @property
    def words(self) -> list[str]:
        """Return runs of letters or of digits that every match holds whole."""
        literals = self._parts[0]
        words = []
        for at, literal in enumerate(literals):
            for word in _WORD.finditer(literal):
                follows_wildcard = at > 0 and word.start() == 0
                precedes_wildcard = at < len(literals) - 1 and word.end() == len(literal)
                if not follows_wildcard and not precedes_wildcard:
                    words.append(word[0])
        return words

    @cached_property
    def _matcher(self) -> Matcher:
        literals, spellings = self._parts
        wildcards = []
        for spelling, literal, following in zip(spellings, literals[1:], [*spellings[1:], None]):
            if spelling == "*":
                wildcards.append(_STAR)
                continue
            # In `blk{n}/*` a number ends the placeholder, or it would take most of the star's text.
            before_star = following == "*" and literal and "." not in literal
            preferred = _NUMBER if before_star else None
            wildcards.append(Wildcard(_DOTLESS, greedy=True, preferred=preferred, name=spelling))
        return Matcher(literals, wildcards)

    def match(self, name: str) -> Captures | None:
        return self._matcher.match(name)

    def matches(self, names: Sequence[str]) -> Iterator[tuple[int, Captures]]:
        return self._matcher.matches(names)

    def filler(self, template: str) -> Callable[[Captures], str]:
        """Return a function that makes a name from `template` and what this pattern captured."""
        literals, wanted = Pattern(template)._parts
        stars = [at for at, wildcard in enumerate(self.wildcards) if wildcard == "*"]
        if wanted.count("*") > len(stars):
            stars = [
                at for at, wildcard in enumerate(self.wildcards) if wildcard == "*" or wildcard not in wanted
            ]
        if wanted.count("*") > len(stars):
            raise TensorQLError(f"'{template}' has more stars than '{self.text}' can fill")
        for wildcard in wanted:
            if wildcard != "*" and wildcard not in self.wildcards:
                raise TensorQLError(f"'{template}' uses {wildcard}, which '{self.text}' does not capture")
        in_order = iter(stars)
        places = [
            next(in_order) if wildcard == "*" else self.wildcards.index(wildcard) for wildcard in wanted
        ]
        return lambda found: literals[0] + "".join(found[at] + text for at, text in zip(places, literals[1:]))


class NameIndex:
    """A `NameIndex` finds rows by name.

    After a few patterns it indexes words, so that each tries few names.
    """

    def __init__(self, named_rows: Iterable[tuple[str, int]]) -> None:
        self._rows: dict[str, dict[int, None]] = {}
        self._with_word: dict[str, set[str]] | None = None
        self._n_scans = 0
        for name, row in named_rows:
            self.add(name, row)

    def rows(self, name: str) -> Collection[int]:
        return self._rows.get(name, ())

    def add(self, name: str, row: int) -> None:
        self._rows.setdefault(name, {})[row] = None
        if self._with_word is not None:
            for word in _WORD.findall(name):
                self._with_word.setdefault(word, set()).add(name)

    def remove(self, name: str, row: int) -> None:
        del self._rows[name][row]
        if not self._rows[name]:
            del self._rows[name]
            if self._with_word is not None:
                for word in _WORD.findall(name):
                    self._with_word[word].discard(name)

    def matches(self, pattern: Pattern) -> list[tuple[str, Captures]]:
        if pattern.exact is not None:
            return [(pattern.exact, ())] if pattern.exact in self._rows else []
        names = list(self._candidates(pattern))
        return [(names[at], captures) for at, captures in pattern.matches(names)]

    def _candidates(self, pattern: Pattern) -> Collection[str]:
        self._n_scans += 1
        if self._n_scans <= _SCANS_BEFORE_INDEXING or not pattern.words:
            return self._rows
        if self._with_word is None:
            self._with_word = {}
            for name in self._rows:
                for word in _WORD.findall(name):
                    self._with_word.setdefault(word, set()).add(name)
        return min((self._with_word.get(word, set()) for word in pattern.words), key=len)
