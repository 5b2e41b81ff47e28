"""Plain values and unread parts are grouped by the member of the series that they belong to."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import combinations
from typing import Generic, TypeVar

from tensorql.core.catalog import Coordinate
from tensorql.core.labels import labelled, unlabelled

T = TypeVar("T")
Place = tuple[tuple[str, Coordinate], ...]
"""A place is coordinates and their values, in the order of the catalog's columns."""


class ByPlace(Generic[T]):
    def __init__(self, named: Mapping[str, T], coordinates: tuple[str, ...]) -> None:
        """A coordinate that the tensors do not have, as after `gather`, stays a part of the name."""
        self.groups: dict[Place, dict[str, T]] = {}
        for label, item in named.items():
            name, own = unlabelled(label) if label.endswith("]") else (label, {})
            place = tuple((key, own.pop(key)) for key in coordinates if key in own)
            self.groups.setdefault(place, {})[labelled(name, own) if own else name] = item

    def places_within(self, place: Place) -> tuple[Place, ...]:
        """Return the groups that hold for a tensor at this place. One with no step holds for every step."""
        subsets = (subset for size in range(len(place) + 1) for subset in combinations(place, size))
        return tuple(subset for subset in subsets if subset in self.groups)

    def merged(self, places: tuple[Place, ...]) -> dict[str, T]:
        return {name: item for place in places for name, item in self.groups[place].items()}
