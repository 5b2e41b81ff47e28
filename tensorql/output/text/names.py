"""Make long tensor names short, and keep the parts that tell them apart."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import takewhile

from tensorql.output.text.screen import width_of

_SEPARATOR = re.compile(r"([./:])")
_BLANK = re.compile("\0+")
_DIGIT = re.compile(r"[0-9]")
_ZEROS = str.maketrans("123456789", "0" * 9)
_SAMPLE = 5000


def shortened(names: Sequence[str], width: int) -> list[str]:
    """Fit each name within `width` cells. The parts that most names share go first, and numbers last."""
    distinct = list(dict.fromkeys(names))
    sample = distinct[:: 1 + len(distinct) // _SAMPLE]
    shared = Counter(part for name in sample for part in set(_SEPARATOR.split(name)[::2]))
    cuts: dict[str, list[slice] | None] = {}
    short = {}
    for name in distinct:
        kind = name.translate(_ZEROS)  # Names that differ only in their numbers are cut alike.
        if kind not in cuts:
            cuts[kind] = _kept_parts(name, width, shared, len(sample))
        kept = cuts[kind]
        short[name] = "…".join([name[part] for part in kept]) if kept else _around(name, len(name), width)
    alike = defaultdict(list)
    for name, text in short.items():
        alike[text].append(name)
    for group in alike.values():
        if len(group) > 1:
            start = sum(1 for _ in takewhile(lambda letters: len(set(letters)) == 1, zip(*group)))
            short.update({name: _around(name, start, width) for name in group})
    return [short[name] for name in names]


def _kept_parts(name: str, width: int, shared: Counter[str], n_names: int) -> list[slice] | None:
    """Return the stretches to join with an ellipsis, or None if no choice of whole parts fits."""
    if width_of(name) <= width:
        return [slice(None)]
    pieces = _SEPARATOR.split(name)

    def telling(at: int) -> tuple[bool, int]:
        part = pieces[at]
        numbered = part.isdigit() or (_DIGIT.search(part) is not None and shared[part] < n_names)
        return numbered, -shared[part]

    for at in sorted(range(0, len(pieces), 2), key=telling)[:-1]:
        with_separators = slice(max(at - 1, 0), at + 2)
        pieces[with_separators] = ["\0" * len(piece) for piece in pieces[with_separators]]
        blanked = "".join(pieces)
        if width_of(_BLANK.sub("~", blanked)) <= width:
            edges = [0, *(edge for gap in _BLANK.finditer(blanked) for edge in gap.span()), len(name)]
            return list(map(slice, edges[::2], edges[1::2]))
    return None


def _around(name: str, position: int, width: int) -> str:
    """Return as much of `name` as fits, with `position` in view."""
    text = name
    size = min(width, len(name))
    while width_of(text) > width and size > 1:
        size -= 1
        start = max(0, min(position - size // 3, len(name) - size))
        before = "…" if start > 0 else ""
        after = "…" if start + size < len(name) else ""
        text = before + name[start : start + size] + after
    return text
