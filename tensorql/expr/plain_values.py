"""Compares plain values, such as a checkpoint's epoch and learning rate. They have no tolerance."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tensorql.core.catalog import Coordinate
from tensorql.core.errors import printable
from tensorql.core.labels import labelled, unlabelled
from tensorql.core.snapshot import PlainValue, Snapshot
from tensorql.language.values import quoted

VALUE_KIND, UNREAD_KIND = "value", "unread"
"""The `kind` of the rows that strict mode adds."""

_LONGEST_TEXT = 40

_Key = tuple[str, tuple[Coordinate | None, ...]]


@dataclass(frozen=True)
class ValueDifference:
    name: str
    values: tuple[PlainValue, ...]
    """The reference's and the actual's, or a NaN that has nothing to be compared with."""

    def __str__(self) -> str:
        return f"{printable(self.name)} ({' against '.join(map(spelled, self.values))})"


def spelled(value: PlainValue) -> str:
    if isinstance(value, str):
        return printable(quoted(value if len(value) <= _LONGEST_TEXT else f"{value[:_LONGEST_TEXT]}…"))
    return "null" if value is None else str(value).lower()


def differences_between(ref: Snapshot, act: Snapshot) -> list[ValueDifference]:
    """The values that both sides have and that differ, and every NaN."""
    shared = [key for key in ref.catalog.coordinates if key in act.catalog.coordinates]
    of_ref = {key: value for key, _, value in _keyed(ref, shared)}
    found = [
        ValueDifference(label, (of_ref[key], value))
        for key, label, value in _keyed(act, shared)
        if key in of_ref and of_ref[key] != value
    ]
    return _with_nans(found, ref, act)


def differences_across(snapshot: Snapshot, coordinate: str) -> list[ValueDifference]:
    """Each step's values against those of the step before, or each rank's or run's against the first's."""
    series: dict[str, dict[Coordinate, tuple[str, PlainValue]]] = {}
    for label, value in snapshot.plain_values.items():
        name, place = unlabelled(label)
        if (number := place.pop(coordinate, None)) is not None:
            series.setdefault(labelled(name, place), {})[number] = label, value
    found = []
    for by_number in series.values():
        order = list(by_number) if coordinate == "run" else sorted(by_number)
        (_, base), *later = (by_number[number] for number in order)
        for label, value in later:
            if value != base:
                found.append(ValueDifference(label, (base, value)))
            base = value if coordinate == "step" else base
    return _with_nans(found, snapshot)


def nans_in(snapshot: Snapshot) -> list[ValueDifference]:
    return [
        ValueDifference(name, (value,)) for name, value in snapshot.plain_values.items() if value != value
    ]


def _with_nans(found: list[ValueDifference], *sides: Snapshot) -> list[ValueDifference]:
    """NaNs come first, since only the first few are shown."""
    by_name = {difference.name: difference for difference in found}
    nans = {nan.name: by_name.get(nan.name, nan) for side in sides for nan in nans_in(side)}
    return list((nans | by_name).values())


def _keyed(snapshot: Snapshot, coordinates: Sequence[str]) -> Iterator[tuple[_Key, str, PlainValue]]:
    """As with tensors, a coordinate that only one side has plays no part in pairing."""
    for label, value in snapshot.plain_values.items():
        name, place = unlabelled(label)
        yield (name, tuple(place.get(key) for key in coordinates)), label, value
