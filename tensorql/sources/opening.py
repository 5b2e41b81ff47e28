"""From whatever a user names to a snapshot."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace

from tensorql.errors import TensorQLError
from tensorql.sources.location import locate
from tensorql.sources.memory import from_object
from tensorql.sources.registry import Candidate, formats
from tensorql.sources.snapshot import Snapshot


def open_source(source: object, settings: Mapping[str, object] | None = None) -> Snapshot:
    """Open a path, a URL, a series pattern or a live object. No values are read."""
    if isinstance(source, Snapshot):
        return source
    if not isinstance(source, str | os.PathLike):
        return from_object(source)
    candidate = Candidate.at(locate(os.fsdecode(source)), settings or {})
    for file_format in formats():
        if file_format.probe(candidate):
            snapshot = file_format.open(candidate)
            identity = candidate.blob.identity if candidate.blob else None
            return replace(snapshot, identity=identity, inputs=(candidate.location.path,))
    raise TensorQLError(f"'{source}' is not in a format that TensorQL reads")
