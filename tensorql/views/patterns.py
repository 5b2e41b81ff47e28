"""Name patterns and templates: `*` is any text, `{n}` one dot-free part, `{*}` and `{{}` the characters."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from tensorql.core.errors import TensorQLError

MAX_STARS = 8

Captures = tuple[str, ...]
_SPECIAL = re.compile(r"(\*|\{[*{]\}|\{\w+\})")
_ESCAPES = ("{*}", "{{}")


def escaped(name: str) -> str:
    """The pattern or template for exactly this name."""
    return _SPECIAL.sub(lambda found: "{*}" if found[0] == "*" else "{{}" + escaped(found[0][1:]), name)


@dataclass(frozen=True)
class Pattern:
    text: str

    @cached_property
    def _parts(self) -> tuple[list[str], list[str]]:
        """The literal text around the wildcards, and the wildcards."""
        literals: list[str] = [""]
        wildcards: list[str] = []
        for at, part in enumerate(_SPECIAL.split(self.text)):
            if at % 2 and part not in _ESCAPES:
                wildcards.append(part)
                literals.append("")
            else:
                literals[-1] += part[1] if at % 2 else part
        return literals, wildcards

    @property
    def wildcards(self) -> list[str]:
        return self._parts[1]

    @cached_property
    def _regex(self) -> re.Pattern[str]:
        literals, wildcards = self._parts
        if wildcards.count("*") > MAX_STARS:
            raise TensorQLError(f"a pattern can hold at most {MAX_STARS} stars")
        source = re.escape(literals[0])
        for at, (wildcard, literal) in enumerate(zip(wildcards, literals[1:])):
            first = wildcards.index(wildcard)
            if wildcard == "*":
                body = ".*?"
            elif first == at:
                body = "[^.]+"
            else:
                body = f"(?P=w{first})"  # A placeholder that is repeated matches the same text.
            source += f"(?P<w{at}>{body}){re.escape(literal)}"
        return re.compile(source, re.DOTALL)

    def match(self, name: str) -> Captures | None:
        found = self._regex.fullmatch(name)
        return found.groups() if found else None

    def matches(self, names: Sequence[str]) -> Iterator[tuple[int, Captures]]:
        return ((row, found.groups()) for row, found in enumerate(map(self._regex.fullmatch, names)) if found)

    def filler(self, template: str) -> Callable[[Captures], str]:
        """Makes a name from `template` and what this pattern captured."""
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
