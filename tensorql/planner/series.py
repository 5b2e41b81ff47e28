"""Join several snapshots into one with coordinates, and pick one value of a coordinate out of it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from tensorql.core.catalog import COORDINATES, Coordinate
from tensorql.core.errors import TensorQLError
from tensorql.core.snapshot import Snapshot
from tensorql.io.limits import check_count
from tensorql.language import ast, values
from tensorql.names.placeholders import PLACEHOLDER, NamePattern, series_order

Coordinates = Mapping[str, Coordinate]
_MOST_LISTED = 10


def matching_names(pattern: str, names: Iterable[str]) -> dict[str, Coordinates]:
    """Return the names that a pattern such as `ckpt-{step}` stands for, in the order of their coordinates."""
    if PLACEHOLDER.search(pattern) is None:
        return {}
    compiled = NamePattern(pattern)
    found = [(name, at) for name in names if (at := compiled.match(name, {})) is not None]
    found.sort(key=lambda member: series_order(member[1]))
    for (first, of_first), (second, of_second) in pairwise(found):
        if of_first == of_second:
            raise TensorQLError(f"'{first}' and '{second}' have the same numbers")
    return dict(found)


def run_names(short: Sequence[str], full: Sequence[str]) -> list[str]:
    """Return each run's short name, or its whole text where two would share one."""
    uses = Counter(short)
    names = [brief if uses[brief] == 1 else whole for brief, whole in zip(short, full)]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise TensorQLError(f"the run '{twice[0]}' is listed twice")
    return names


def series_of(members: Mapping[str, tuple[Snapshot, Coordinates]]) -> Snapshot:
    """`members` are keyed by what an error calls them."""
    check_count(sum(len(snapshot.catalog) for snapshot, _ in members.values()))
    parts = []
    for name, (snapshot, coordinates) in members.items():
        if not len(snapshot.catalog):  # It would have no row to be missed by.
            raise TensorQLError(f"'{name}' holds no tensors")
        for key in coordinates:
            if len(own := snapshot.catalog.values_of(key)) > 1:
                raise TensorQLError(f"'{name}' has {len(own):,} values of {key} of its own")
        parts.append(snapshot.at(coordinates))
    places = tuple(tuple(coordinates.items()) for _, coordinates in members.values())
    return Snapshot.concat(parts).derived_from(parts, places)


def pinned(snapshot: Snapshot, pins: tuple[ast.Option, ...]) -> Snapshot:
    part = snapshot
    for pin in pins:
        if pin.key not in COORDINATES:
            raise TensorQLError(
                f"'{pin.key}' is not a coordinate", pin.span, ["pin run, step, rank or graph"]
            )
        value = _pin_value(pin)
        present = part.catalog.values_of(pin.key)
        if value not in present:
            shown = [repr(item) for item in present]
            listed = ", ".join(shown if len(shown) <= _MOST_LISTED else [*shown[:8], "…", shown[-1]])
            hint = f"it has {pin.key} {listed}" if present else f"it has no {pin.key} coordinate"
            raise TensorQLError(f"the snapshot has no {pin.key} {value!r}", pin.span, [hint])
        part = part.take(np.flatnonzero(part.catalog.column(pin.key) == value))
        part = part.with_columns(**{pin.key: None})
        part = part.with_values_at(pin.key, value)
        part = replace(part, catalog=replace(part.catalog, pinned={**part.catalog.pinned, pin.key: value}))
    return part.derived_from([snapshot], pins)


def _pin_value(pin: ast.Option) -> Coordinate:
    if pin.key != "run":
        return values.integer(pin.value, pin.key)
    if isinstance(pin.value, ast.Literal) and type(pin.value.value) is int:
        return str(pin.value.value)  # Runs are often numbered, by their seeds.
    return values.text(pin.value, "a run")
