"""This module turns whatever a user names into a snapshot."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate

from tensorql.core.errors import TensorQLError, did_you_mean
from tensorql.core.labels import NO_TENSORS
from tensorql.core.parts import PlainValue
from tensorql.core.resources import Resources
from tensorql.core.snapshot import Snapshot
from tensorql.formats.foreign import failed_download, foreign_format
from tensorql.formats.registry import Candidate, Format, SourceLedger, formats
from tensorql.formats.series import is_pattern, members
from tensorql.io.limits import blaming, check_count, gc_paused
from tensorql.io.local_file import reading
from tensorql.io.location import Location, locate
from tensorql.io.urls import names_version


def open_source(source: object, resources: Resources | None = None) -> Snapshot:
    """Open a path, a URL, a series pattern or a live object. No values are read.

    Clients and caches go in `resources`. Without that, they last as long as the snapshot.
    """
    if isinstance(source, Snapshot):
        return source
    if not isinstance(source, str | os.PathLike):
        from tensorql.formats.live import from_object

        return from_object(source)
    location = locate(os.fsdecode(source), resources)
    ledger = SourceLedger()
    with blaming(location), gc_paused(), reading():
        location = location.pinned()
        if is_pattern(location):
            snapshot = _open_series(location, ledger)
        else:
            snapshot = open_candidate(find(location, ledger))
        if (rows := snapshot.catalog.collision()) is not None:
            raise TensorQLError(f"it holds two tensors named '{snapshot.catalog.label(rows[0])}'")
    if names_version(location.path) and len(ledger.files) > 1:
        snapshot = snapshot.warning(
            f"the files that '{location}' refers to are read at their latest versions"
        )
    identity = ledger.identity(repr((location.path, *snapshot.unread)))
    return replace(snapshot, identity=identity, inputs=tuple(ledger.files))


def find(location: Location, ledger: SourceLedger) -> Candidate:
    with blaming(location):
        is_folder = location.is_folder()
        if not is_folder and not location.is_file():
            raise _absence(location)
        return Candidate.at(location, ledger, is_folder)


def format_of(candidate: Candidate) -> Format | None:
    with blaming(candidate.location):
        return next((found for found in formats() if found.probe(candidate)), None)


def open_candidate(candidate: Candidate, file_format: Format | None = None) -> Snapshot:
    with blaming(candidate.location):
        file_format = file_format or format_of(candidate)
        if file_format is None:
            raise _refusal(candidate)
        if not file_format.cacheable:
            candidate.ledger.files[candidate.location.path] = None
        snapshot = file_format.open(candidate)
    # Losing its index or its config must not make a model folder another kind of source.
    is_model_folder = file_format.name == "sharded" and candidate.blob is None
    return replace(snapshot, source_kind="folder" if is_model_folder else file_format.name)


def format_by_suffix(name: str) -> Format | None:
    return next((found for found in formats() if name.lower().endswith(found.suffixes)), None)


def joined(parts: Mapping[str, Snapshot]) -> Snapshot:
    """Join the tensors of several files, given by name. No tensor may be in two of them."""
    values = _joined_values(parts)
    unread = {name: reason for part in parts.values() for name, reason in part.unread.items()}
    warnings = tuple(dict.fromkeys(warning for part in parts.values() for warning in part.warnings))
    parts = {name: part for name, part in parts.items() if len(part.catalog)}
    return replace(_joined_tensors(parts), plain_values=values, unread=unread, warnings=warnings)


def _joined_values(parts: Mapping[str, Snapshot]) -> dict[str, PlainValue]:
    """A name that an earlier file has gets its own file's in front. Shards may repeat their metadata."""
    values: dict[str, PlainValue] = {}
    for file, part in parts.items():
        for name, value in part.plain_values.items():
            repeated = "metadata." in name and repr(values.get(name)) == repr(value)
            values[f"{file}/{name}" if name in values and not repeated else name] = value
    return values


def _joined_tensors(parts: Mapping[str, Snapshot]) -> Snapshot:
    if len(parts) == 1:
        return next(iter(parts.values()))
    ends = list(accumulate(len(part.catalog) for part in parts.values()))
    check_count(ends[-1] if ends else 0)
    snapshot = Snapshot.concat(list(parts.values()))
    if (rows := snapshot.catalog.collision()) is not None:
        first, second = (next(name for name, end in zip(parts, ends) if row < end) for row in rows)
        places = f"both '{first}' and '{second}'" if first != second else f"'{first}' twice"
        raise TensorQLError(f"a tensor named '{snapshot.catalog.label(rows[0])}' is in {places}")
    return snapshot


def _open_series(pattern: Location, ledger: SourceLedger) -> Snapshot:
    parts = {}
    for member in members(pattern):
        candidate = replace(find(member.location, ledger), stem=member.stem)
        snapshot = open_candidate(candidate)
        if twice := set(member.coordinates) & set(snapshot.catalog.coordinates):
            raise TensorQLError(f"'{member.location}' has a {min(twice)} coordinate of its own")
        if not len(snapshot.catalog):
            snapshot = snapshot.with_unread({member.location.name: NO_TENSORS})
        parts[member.location.path] = snapshot.at(member.coordinates)
    return joined(parts)


def _absence(location: Location) -> TensorQLError:
    if not location.remote and os.path.lexists(location.path):
        if os.path.exists(location.path):
            return TensorQLError("it is a pipe or a device, which cannot be read by range")
        return TensorQLError("it is a link to something that does not exist")
    hints: list[str] = []
    with suppress(TensorQLError):
        absent = location
        while not absent.remote and not os.path.lexists(absent.parent.path):
            absent = absent.parent
        hints = did_you_mean(absent.name, absent.parent.entries())
    return TensorQLError("no such file or folder", hints=hints)


def _refusal(candidate: Candidate) -> TensorQLError:
    if not candidate.head:
        return TensorQLError("it is empty")
    if failure := failed_download(candidate):
        return failure
    if reason := foreign_format(candidate):
        return TensorQLError(reason)
    hints = ["'show formats' lists the formats"]
    if (named := format_by_suffix(candidate.location.name)) is not None:
        reason = f"it is not valid {named.name}, nor in any other format that TensorQL reads"
        return TensorQLError(f"{reason}; it may be truncated or damaged", hints=hints)
    return TensorQLError("it is not in a format that TensorQL reads", hints=hints)
