"""Some parts are not read as tensors or values. One can still tell if they changed or are damaged."""

from __future__ import annotations

from functools import partial

from tensorql.core.errors import TensorQLError
from tensorql.core.parts import UnreadPart
from tensorql.formats.foreign import failed_download, foreign_format
from tensorql.formats.plain import digest_of
from tensorql.formats.registry import SourceLedger
from tensorql.formats.source import find, format_by_suffix, format_of, open_candidate
from tensorql.io.location import Location
from tensorql.io.region import Region


def unread_bytes(reason: str, region: Region) -> UnreadPart:
    """Describe an unread part within a file."""
    return UnreadPart(reason, partial(digest_of, region))


def unread_file(reason: str, location: Location) -> UnreadPart:
    """Describe an unread entry of a folder. It is not opened until a gate or an ingest asks about it."""
    return UnreadPart(reason, partial(_digest, location), partial(_damage, location))


def _digest(location: Location) -> str | None:
    return digest_of(Region.whole(location.blob())) if location.is_file() else None


def _damage(location: Location) -> str | None:
    try:
        candidate = find(location, SourceLedger())
        if failure := failed_download(candidate):
            return failure.message
        is_named_as_tensors = candidate.blob is not None and format_by_suffix(location.name) is not None
        if not is_named_as_tensors or foreign_format(candidate):
            return None
        found = format_of(candidate)
        # Opening it shows whether it is cut short, but an optional library may not be installed.
        if found is None or found.extra is None:
            open_candidate(candidate, found)
    except TensorQLError as error:
        return error.message
    return None
