"""A path such as `ckpt-{step}/rank{rank}.pt` stands for many files, each with its coordinates."""

from __future__ import annotations

import posixpath
from itertools import pairwise

from tensorql.core.catalog import Coordinate
from tensorql.core.errors import TensorQLError, some_of
from tensorql.core.records import dataclass
from tensorql.io.location import Location
from tensorql.names.placeholders import PLACEHOLDER, NamePattern, series_order


@dataclass(frozen=True)
class SeriesMember:
    location: Location
    coordinates: dict[str, Coordinate]
    stem: str
    """`stem` is the same for every member, so that bare arrays pair."""


def is_pattern(location: Location) -> bool:
    if PLACEHOLDER.search(location.path) is None:
        return False
    return location.remote or not (location.is_file() or location.is_folder())


def members(pattern: Location) -> list[SeriesMember]:
    """Return what matches, in order of coordinates. A numbered folder that lacks its file is an error."""
    root = pattern
    parts = list[str]()
    while PLACEHOLDER.search(root.path):
        parts = [root.name, *parts]
        root = root.parent
    stem = PLACEHOLDER.sub("", posixpath.splitext(pattern.name)[0]).strip("-_. ") or "tensor"
    found = [SeriesMember(root, {}, stem)]
    for depth, part in enumerate(parts):
        matches = [_matches(member, part, folders_only=depth < len(parts) - 1) for member in found]
        if lacking := [member.location.path for member, within in zip(found, matches) if not within]:
            raise TensorQLError(f"nothing matches '{part}' in {some_of(lacking)}")
        found = [member for within in matches for member in within]
    found.sort(key=lambda member: series_order(member.coordinates))
    for first, second in pairwise(found):
        if first.coordinates == second.coordinates:
            raise TensorQLError(f"'{first.location}' and '{second.location}' have the same numbers")
    return found


def _matches(parent: SeriesMember, part: str, folders_only: bool) -> list[SeriesMember]:
    pattern = NamePattern(part)
    found = []
    for name, is_folder in parent.location.entries().items():
        coordinates = pattern.match(name, parent.coordinates)
        if coordinates is not None and (is_folder or not folders_only):
            found.append(SeriesMember(parent.location.child(name), coordinates, parent.stem))
    return found
