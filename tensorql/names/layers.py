"""The columns `layer` and `pattern` come from the numbers in a name that count layers, blocks or experts.

A number counts if it is a whole part of the name, as in `h.3.w`, or if `families` finds that it does, as in
`layers_3/w` and `blk7.w`. That depends on the other names, so always pass all the names of a snapshot.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from tensorql.names.families import DIGITS, WORD_FOR_LAYER, Member, families

_WHOLE_PART = re.compile(r"(?<![^./])[0-9]+(?![^./])")
_NUMBER = re.compile(r"[0-9]{1,18}(?![0-9])")


def name_patterns(names: Iterable[str]) -> list[str]:
    """Return each name with a star for each number that counts."""
    outlines = _outlines(names)
    patterns = _patterns_of(outlines)
    return [patterns[outline] for outline in outlines]


def layer_numbers(names: Sequence[str]) -> list[int | None]:
    """Return the first number that counts in each name."""
    outlines = _outlines(names)
    offsets = {
        outline: _first_change(outline, pattern) for outline, pattern in _patterns_of(outlines).items()
    }
    found = (_NUMBER.match(name, offsets[outline]) for name, outline in zip(names, outlines))
    return [None if number is None else int(number[0]) for number in found]


def _outlines(names: Iterable[str]) -> list[str]:
    """Put 0 for each number that is a whole part. Few distinct names are then left to examine."""
    return [_WHOLE_PART.sub("0", name) for name in names]


def _patterns_of(outlines: Iterable[str]) -> dict[str, str]:
    members = families(dict.fromkeys(outlines))
    return {outline: _with_stars(outline, member) for outline, member in members.items()}


def _with_stars(outline: str, member: Member) -> str:
    parts = DIGITS.split(outline)
    for run in member.runs:
        before, _, after = parts[2 * run : 2 * run + 3]
        # In `emb1` and `w0`, the number is part of the word for one tensor. A layer has tensors inside it.
        ends_a_word = not after and before[-1:].isalpha()
        if not ends_a_word or WORD_FOR_LAYER.search(before):
            parts[2 * run + 1] = "*"
    return _WHOLE_PART.sub("*", "".join(parts))


def _first_change(outline: str, pattern: str) -> int:
    """Return where the first number that counts begins. Up to there, a name is the same as its outline."""
    changes = (at for at, (old, new) in enumerate(zip(outline, pattern)) if old != new)
    return next(changes, len(outline))
