"""A name such as `ckpt-{step}` stands for a series of files or of stored snapshots."""

from __future__ import annotations

import re
from collections.abc import Mapping

from tensorql.core.catalog import COORDINATES, Coordinate, natural_keys
from tensorql.core.errors import TensorQLError
from tensorql.names.wildcards import Matcher, Wildcard

PLACEHOLDER = re.compile(rf"\{{({'|'.join(COORDINATES)})\}}")
_NUMBER = Wildcard(re.compile("[0-9]{1,18}"), greedy=True)
_RUN = Wildcard(re.compile("[^.].*"))  # As with a shell's *, hidden files are no runs.


class NamePattern:
    def __init__(self, text: str) -> None:
        pieces = PLACEHOLDER.split(text)
        if "" in pieces[2:-1:2]:
            raise TensorQLError(f"the placeholders in '{text}' need some text between them")
        self._keys = pieces[1::2]
        self._matcher = Matcher(pieces[::2], [_RUN if key == "run" else _NUMBER for key in self._keys])

    def match(self, name: str, known: Mapping[str, Coordinate]) -> dict[str, Coordinate] | None:
        """Add the coordinates that `name` spells to `known`.

        Return None if it does not fit or contradicts them.
        """
        if (found := self._matcher.match(name)) is None:
            return None
        coordinates = dict(known)
        for key, text in zip(self._keys, found):
            value = text if key == "run" else int(text)
            if coordinates.setdefault(key, value) != value:
                return None
        return coordinates


def series_order(coordinates: Mapping[str, Coordinate]) -> tuple[object, ...]:
    """Return a sort key: runs in natural order, and then the numbers."""
    run = str(coordinates.get("run", ""))
    return (*natural_keys([run]), run, *(coordinates.get(key, 0) for key in COORDINATES[1:]))
