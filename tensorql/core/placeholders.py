"""Names such as `ckpt-{step}`, which stand for a series of files or of stored snapshots."""

from __future__ import annotations

import re
from collections.abc import Mapping

from tensorql.core.catalog import COORDINATES, Coordinate, natural_keys
from tensorql.core.errors import TensorQLError

PLACEHOLDER = re.compile(rf"\{{({'|'.join(COORDINATES)})\}}")
_NUMBER, _RUN = "([0-9]{1,18})", "([^.].*?)"  # As with a shell's *, hidden files are no runs.


class NamePattern:
    def __init__(self, text: str) -> None:
        pieces = PLACEHOLDER.split(text)
        if "" in pieces[2:-1:2]:
            raise TensorQLError(f"the placeholders in '{text}' need some text between them")
        self._keys = pieces[1::2]
        pieces[::2] = map(re.escape, pieces[::2])
        pieces[1::2] = [_RUN if key == "run" else _NUMBER for key in self._keys]
        self._expression = re.compile("".join(pieces))

    def match(self, name: str, known: Mapping[str, Coordinate]) -> dict[str, Coordinate] | None:
        """`known` with the coordinates that `name` spells, or None if it does not fit or contradicts them."""
        if (found := self._expression.fullmatch(name)) is None:
            return None
        coordinates = dict(known)
        for key, text in zip(self._keys, found.groups()):
            value = text if key == "run" else int(text)
            if coordinates.setdefault(key, value) != value:
                return None
        return coordinates


def series_order(coordinates: Mapping[str, Coordinate]) -> tuple[object, ...]:
    """A sort key: runs in natural order, and then the numbers."""
    run = str(coordinates.get("run", ""))
    return (*natural_keys([run]), run, *(coordinates.get(key, 0) for key in COORDINATES[1:]))
