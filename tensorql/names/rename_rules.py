"""Turn fixes for single tensors into a few patterns that touch those tensors and no others."""

from __future__ import annotations

import re
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import combinations
from typing import TypeVar

from tensorql.language.values import quoted
from tensorql.names.families import DIGITS, LETTERS
from tensorql.names.patterns import Pattern, escaped

Rule = tuple[str, str]
"""A rule is a pattern and its template."""
T = TypeVar("T", bound=Hashable)

_NUMBER = re.compile(r"(?<![^\W_])([0-9]+)(?![^\W_])")
_PART = re.compile(r"(?<=[./])")
_MAX_TRIES = 2000
_MAX_WILDCARDS = 3


def _with_wildcards(text: str) -> str:
    """Return `text` as a pattern with a wildcard for each of its numbers."""
    parts = _NUMBER.split(text)
    return _filled(parts, range(1, len(parts), 2))


def rename_rules(source: str, target: str) -> list[Rule]:
    """Return rules that would make this renaming and others like it, the shortest first."""
    old = _PART.split(source)
    new = _PART.split(target)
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
    rules += [(pattern, template) for pattern, template in _abstractions(source, [target])]
    return sorted(dict.fromkeys(rules), key=lambda rule: len(rule[0]))


def _abstractions(name: str, others: Sequence[str]) -> Iterator[tuple[str, ...]]:
    """Yield a pattern for `name` with wildcards for some of its numbers, and templates for `others`."""
    parts = DIGITS.split(name)
    others_parts = [DIGITS.split(other) for other in others]
    shared = [at for at in range(1, len(parts), 2) if all(parts[at] in own[1::2] for own in others_parts)]
    for count in range(1, _MAX_WILDCARDS + 1):
        for chosen in combinations(shared[: len(LETTERS)], count):
            templates = [_template(own, [parts[at] for at in chosen]) for own in others_parts]
            if None not in templates:
                yield _filled(parts, chosen), *map(str, templates)


def _template(parts: Sequence[str], numbers: Sequence[str]) -> str | None:
    """Put a wildcard at the first free place of each of these numbers. Return None if one has no place."""
    places: list[int] = []
    for number in numbers:
        free = [at for at in range(1, len(parts), 2) if parts[at] == number and at not in places]
        if not free:
            return None
        places.append(free[0])
    return _filled(parts, places)


def _filled(parts: Sequence[str], places: Sequence[int]) -> str:
    letters = dict(zip(places, LETTERS))
    return "".join(f"{{{letters[at]}}}" if at in letters else escaped(part) for at, part in enumerate(parts))


def generalised(
    changes: Mapping[str, tuple[T, Sequence[str]]], names: Sequence[str]
) -> Iterator[tuple[str, tuple[str, ...], str]]:
    """Yield patterns that cover the keys of `changes` and no other of `names`, each with templates and a key.

    Each key has a change, and the other tensors that it uses. Keys share a pattern if their change is
    the same, and the templates give the other names of each.
    """
    pending = {name: (change, list(others)) for name, (change, others) in changes.items()}
    choices = {
        name: [(change, texts) for texts in _abstractions(name, others)]
        for name, (change, others) in changes.items()
    }
    for change, (text, *templates) in _still_wanted(choices, pending):
        pattern = Pattern(text)
        fills = [pattern.filler(template) for template in templates]
        made = {
            names[row]: (change, [fill(found) for fill in fills]) for row, found in pattern.matches(names)
        }
        if all(pending.get(name) == effect for name, effect in made.items()):
            yield text, tuple(templates), next(iter(made))
            for name in made:
                del pending[name]
    for name, (_, others) in pending.items():
        yield escaped(name), tuple(map(escaped, others)), name


def _patterns(name: str) -> list[str]:
    """Return patterns for this name and others like it, the narrowest first."""
    parts = _PART.split(name)
    tails = (f"*{parts[cut - 1][-1]}{_with_wildcards(''.join(parts[cut:]))}" for cut in range(1, len(parts)))
    patterns = [_with_wildcards(name), *tails]
    if word := re.search(r"[^\W_]+\.[^.]+$", name):
        patterns.append(f"*{escaped(word[0])}")
    return list(dict.fromkeys([*patterns, "*", *(pattern for (pattern,) in _abstractions(name, []))]))


def _still_wanted(choices: Mapping[str, Iterable[T]], pending: Collection[str]) -> Iterator[T]:
    """Yield the choices that suit most names first, as long as two of those names are still `pending`."""
    wanting: dict[T, list[str]] = {}
    for name, listed in choices.items():
        for choice in dict.fromkeys(listed):
            wanting.setdefault(choice, []).append(name)
    for choice in sorted(wanting, key=lambda choice: -len(wanting[choice]))[:_MAX_TRIES]:
        if sum(name in pending for name in wanting[choice]) > 1:
            yield choice


def rename_steps(
    renames: Mapping[str, str], names: Collection[str], loose: Collection[str], reserved: Collection[str]
) -> tuple[list[str], list[str]]:
    """Return the steps, and the names after them.

    A rule may also rename `loose` names, to unreserved ones.
    """
    current = set(names)
    steps = []
    parked = "~"
    while any(name.startswith(parked) for name in (*names, *reserved)):
        parked += "~"
    # Where tensors swap names, each goes by a free name until all have moved.
    pending = {old: parked + new if new in current else new for old, new in renames.items()}
    uses_parking = any(new in current for new in renames.values())
    choices = {old: rename_rules(old, new) for old, new in pending.items()}
    for pattern_text, template in _still_wanted(choices, pending):
        pattern = Pattern(pattern_text)
        listed = list(current)
        fill = pattern.filler(template)
        moves = {listed[row]: fill(found) for row, found in pattern.matches(listed)}
        wanted = [old for old, new in moves.items() if pending.get(old) == new]
        harmless = [old for old, new in moves.items() if old in loose and new and new not in reserved]
        after = current - moves.keys() | set(moves.values())
        if len(wanted) > 1 and len(wanted) + len(harmless) == len(moves) and len(after) == len(current):
            steps.append(f"rename {quoted(pattern_text)} to {quoted(template)}")
            current = after
            for old in wanted:
                del pending[old]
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
    """Yield quoted patterns that match each chosen name once, and no other of `names`."""
    pending = dict.fromkeys(chosen)
    for pattern in _still_wanted({name: _patterns(name) for name in chosen}, pending):
        matched = [names[row] for row, _ in Pattern(pattern).matches(names)]
        if len(matched) > 1 and all(name in pending for name in matched):
            yield quoted(pattern)
            for name in matched:
                del pending[name]
    yield from map(literal, pending)
