"""Paths such as `ckpt-{step}/rank{rank}.pt`, which stand for many files with coordinates."""

from __future__ import annotations

import posixpath
import re
from dataclasses import dataclass
from itertools import pairwise

from tensorql.core.catalog import COORDINATES
from tensorql.core.errors import TensorQLError, some_of
from tensorql.io.location import Location

PLACEHOLDER = re.compile(rf"\{{({'|'.join(COORDINATES)})\}}")


@dataclass(frozen=True)
class Member:
    location: Location
    coordinates: dict[str, int]
    stem: str
    """The same for every member, so that bare arrays pair."""


def is_pattern(location: Location) -> bool:
    if PLACEHOLDER.search(location.path) is None:
        return False
    return location.remote or not (location.is_file() or location.is_folder())


def members(pattern: Location) -> list[Member]:
    """What matches, in order of coordinates. A numbered folder that lacks its file is an error."""
    root, parts = pattern, list[str]()
    while PLACEHOLDER.search(root.path):
        root, parts = root.parent, [root.name, *parts]
    stem = PLACEHOLDER.sub("", posixpath.splitext(pattern.name)[0]).strip("-_. ") or "tensor"
    found = [Member(root, {}, stem)]
    for depth, part in enumerate(parts):
        matches = [_matches(member, part, folders_only=depth < len(parts) - 1) for member in found]
        if lacking := [member.location.path for member, within in zip(found, matches) if not within]:
            raise TensorQLError(f"nothing matches '{part}' in {some_of(lacking)}")
        found = [member for within in matches for member in within]
    found.sort(key=lambda member: [member.coordinates.get(key, 0) for key in COORDINATES])
    for first, second in pairwise(found):
        if first.coordinates == second.coordinates:
            raise TensorQLError(f"'{first.location}' and '{second.location}' have the same numbers")
    return found


def _matches(parent: Member, part: str, folders_only: bool) -> list[Member]:
    pieces = PLACEHOLDER.split(part)
    if "" in pieces[2:-1:2]:
        raise TensorQLError(f"the placeholders in '{part}' need some text between them")
    expression = re.compile("([0-9]{1,18})".join(map(re.escape, pieces[::2])))
    found = []
    for name, is_folder in parent.location.entries().items():
        if (match := expression.fullmatch(name)) and (is_folder or not folders_only):
            coordinates = dict(parent.coordinates)
            numbers = zip(pieces[1::2], map(int, match.groups()))
            if all(coordinates.setdefault(key, number) == number for key, number in numbers):
                found.append(Member(parent.location.child(name), coordinates, parent.stem))
    return found
