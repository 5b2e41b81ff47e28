"""The formats, each a probe and an opener, loaded on demand."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from importlib import import_module

from tensorql.errors import TensorQLError
from tensorql.sources.blob import Blob
from tensorql.sources.location import Location
from tensorql.sources.snapshot import Snapshot

ENTRY_POINT_GROUP = "tensorql.formats"
HEAD_BYTES = 4096

# Modules of `tensorql.sources.formats`, in the order in which they are probed.
_BUILT_IN = ("safetensors",)


@dataclass(frozen=True)
class Candidate:
    """A file or a folder whose format is in question."""

    location: Location
    blob: Blob | None
    """None for a folder."""
    head: bytes
    """A file's first `HEAD_BYTES`."""
    entries: Mapping[str, bool]
    """A folder's names, each with whether it is a folder."""
    settings: Mapping[str, object] = field(default_factory=dict)

    @staticmethod
    def at(location: Location, settings: Mapping[str, object]) -> Candidate:
        if location.is_folder():
            return Candidate(location, None, b"", location.entries(), settings)
        blob = location.blob()
        return Candidate(location, blob, bytes(blob.read(0, min(HEAD_BYTES, blob.size))), {}, settings)


@dataclass(frozen=True)
class Format:
    name: str
    description: str
    probe: Callable[[Candidate], bool]
    """Judges by content, cheaply, without importing an optional library."""
    open: Callable[[Candidate], Snapshot]
    extra: str | None = None
    """The extra that installs what `open` needs."""


def formats() -> Iterator[Format]:
    """The built-in formats, then those that other packages register."""
    for module in _BUILT_IN:
        yield import_module(f"tensorql.sources.formats.{module}").FORMAT
    from importlib.metadata import entry_points

    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        try:
            yield entry_point.load()
        except Exception as error:
            raise TensorQLError(f"the format plugin '{entry_point.name}' failed to load: {error}") from error
