"""Turns fixes for single tensors into a few patterns that touch those tensors and no others."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from typing import TypeVar

from tensorql.language.values import quoted
from tensorql.views.patterns import Pattern, escaped

Rule = tuple[str, str]
"""A pattern and its template."""
T = TypeVar("T", bound=Hashable)

_NUMBER = re.compile(r"(?<![^\W_])([0-9]+)(?![^\W_])")
_PART = re.compile(r"(?<=[./])")
_LETTERS = "nmkji"
_MAX_TRIES = 2000


def _with_wildcards(text: str) -> str:
    """`text` as a pattern with a wildcard for each of its numbers."""
    parts = _NUMBER.split(text)
    letters = iter(_LETTERS)
    return "".join(
        f"{{{letter}}}" if at % 2 and (letter := next(letters, None)) else escaped(part)
        for at, part in enumerate(parts)
    )


def rename_rules(source: str, target: str) -> list[Rule]:
    """Rules that would make this renaming and others like it, the shortest first."""
    old, new = _PART.split(source), _PART.split(target)
    splits = [("", source, target, "")]
    for count in range(1, min(len(old), len(new)) + 1):
        if old[-count:] == new[-count:]:
            splits.append(("", "".join(old[:-count]), "".join(new[:-count]), "*"))
    for count in range(1, min(len(old), len(new))):
        if old[:count] == new[:count]:
            dot = old[count - 1][-1]
            splits.append(("*", dot + "".join(old[count:]), dot + "".join(new[count:]), ""))
    rules = []
    for before, pattern, template, after in splits:
        numbers = _NUMBER.findall(pattern)
        if numbers and numbers == _NUMBER.findall(template):
            rules.append(
                (before + _with_wildcards(pattern) + after, before + _with_wildcards(template) + after)
            )
        if before or after:
            rules.append((before + escaped(pattern) + after, before + escaped(template) + after))
    return sorted(rules, key=lambda rule: len(rule[0]))


def _patterns(name: str) -> list[str]:
    """Patterns for this name and others like it, the narrowest first."""
    parts = _PART.split(name)
    tails = (f"*{parts[cut - 1][-1]}{_with_wildcards(''.join(parts[cut:]))}" for cut in range(1, len(parts)))
    patterns = [_with_wildcards(name), *tails]
    if word := re.search(r"[^\W_]+\.[^.]+$", name):
        patterns.append(f"*{escaped(word[0])}")
    return list(dict.fromkeys([*patterns, "*"]))


def _widest_first(choices: Iterable[Iterable[T]]) -> list[T]:
    counts = Counter(choice for listed in choices for choice in dict.fromkeys(listed))
    return [choice for choice, count in counts.most_common(_MAX_TRIES) if count > 1]


def rename_steps(
    renames: Mapping[str, str], names: Collection[str], loose: Collection[str], reserved: Collection[str]
) -> tuple[list[str], list[str]]:
    """The steps, and the names after them. A rule may also rename `loose` names, to unreserved ones."""
    current, steps = set(names), []
    parked = "~"
    while any(name.startswith(parked) for name in (*names, *reserved)):
        parked += "~"
    # Where tensors swap names, each goes by a free name until all have moved.
    pending = {old: parked + new if new in current else new for old, new in renames.items()}
    uses_parking = any(new in current for new in renames.values())
    for pattern_text, template in _widest_first(rename_rules(*pair) for pair in pending.items()):
        pattern, listed = Pattern(pattern_text), list(current)
        fill = pattern.filler(template)
        moves = {listed[row]: fill(found) for row, found in pattern.matches(listed)}
        wanted = [old for old, new in moves.items() if pending.get(old) == new]
        harmless = [old for old, new in moves.items() if old in loose and new and new not in reserved]
        after = current - moves.keys() | set(moves.values())
        if len(wanted) > 1 and len(wanted) + len(harmless) == len(moves) and len(after) == len(current):
            steps.append(f"rename {quoted(pattern_text)} to {quoted(template)}")
            current = after
            pending = {old: new for old, new in pending.items() if old not in moves}
        if not pending:
            break
    steps += [rename_step(old, new) for old, new in pending.items()]
    current = current - pending.keys() | set(pending.values())
    if uses_parking:
        steps.append(f"rename '{parked}*' to '*'")
    return steps, [name.removeprefix(parked) for name in current]


def rename_step(old: str, new: str) -> str:
    return f"rename {literal(old)} to {literal(new)}"


def literal(name: str) -> str:
    return quoted(escaped(name))


def covering(chosen: Collection[str], names: list[str]) -> Iterator[str]:
    """Quoted patterns that match each chosen name once, and no other of `names`."""
    pending = dict.fromkeys(chosen)
    for pattern in _widest_first(map(_patterns, chosen)):
        matched = [names[row] for row, _ in Pattern(pattern).matches(names)]
        if len(matched) > 1 and all(name in pending for name in matched):
            yield quoted(pattern)
            for name in matched:
                del pending[name]
        if len(pending) < 2:
            break
    yield from map(literal, pending)
