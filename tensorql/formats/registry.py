"""Each format is a probe and an opener, and is loaded on demand."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import field
from functools import cache
from importlib import import_module

from tensorql.core.blob import Blob
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.core.resources import Resources
from tensorql.core.snapshot import Snapshot
from tensorql.io.location import Location

ENTRY_POINT_GROUP = "tensorql.formats"
HEAD_BYTES = 4096

# Modules of `tensorql.formats`, in the order in which they are probed.
_BUILT_IN = (
    "safetensors.reader",
    "npy",
    "pytorch.reader",
    "npz.reader",
    "pytorch.exported",
    "gguf.reader",
    "pytorch.distributed",
    "zarr.reader",
    "orbax",
    "sharded",
    "polygraphy",
    "mindspore.reader",
    "mindspore.checkpoint",
    "onnx.reader",
    "flax",
    "hdf5",  # Last, since its magic number can lie far into a file.
)
_FALLBACK = "folder"


@dataclass
class SourceLedger:
    """A `SourceLedger` holds everything that opening one source depended on."""

    files: dict[str, Hashable | None] = field(default_factory=dict)
    """`files` holds the identity of each file or folder, or None where that is not known."""

    def identity(self, source: str) -> Hashable | None:
        if None in self.files.values():
            return None
        facts = repr((source, sorted(self.files.items())))
        return hashlib.blake2b(facts.encode(errors="backslashreplace"), digest_size=20).digest()


@dataclass(frozen=True)
class Candidate:
    """A `Candidate` is a file or a folder whose format is in question."""

    location: Location
    blob: Blob | None
    """`blob` is None for a folder."""
    head: bytes
    """`head` holds a file's first `HEAD_BYTES`."""
    entries: Mapping[str, bool]
    """`entries` holds a folder's names, each with whether it is a folder."""
    stem: str
    """`stem` is the name for a tensor that has none of its own."""
    ledger: SourceLedger

    @staticmethod
    def at(location: Location, ledger: SourceLedger, is_folder: bool) -> Candidate:
        if is_folder:
            return Candidate(location, None, b"", location.entries(), location.stem, ledger)
        blob = location.blob()
        ledger.files[location.path] = blob.identity
        head = bytes(blob.read(0, min(HEAD_BYTES, blob.size))) if blob.size else b""
        return Candidate(location, blob, head, {}, location.stem, ledger)

    @property
    def content(self) -> Blob:
        """Return the bytes of a candidate that is known to be a file."""
        assert self.blob is not None
        return self.blob

    @property
    def resources(self) -> Resources:
        """Return the place where this source's handles keep what they reuse between reads."""
        return self.location.filesystem.resources

    def file(self, location: Location) -> Blob:
        """Return another file of this source. Getting it here ties the snapshot's identity to it."""
        blob = location.blob()
        self.ledger.files[location.path] = blob.identity
        return blob

    def child(self, name: str) -> Candidate:
        """Return one of `entries`."""
        return Candidate.at(self.location.child(name), self.ledger, self.entries[name])


@dataclass(frozen=True)
class Format:
    name: str
    description: str
    probe: Callable[[Candidate], bool]
    """`probe` judges by content, cheaply, without importing an optional library."""
    open: Callable[[Candidate], Snapshot]
    extra: str | None = None
    """`extra` is the extra that installs what `open` needs."""
    suffixes: tuple[str, ...] = ()
    """`suffixes` are in lower case.

    A file that has one and fails the probe is damaged, not of another kind.
    """
    cacheable: bool = False
    """`cacheable` says whether every file that the values come from is got through the candidate."""


def formats() -> Iterator[Format]:
    """Yield the built-in formats, then those that other packages register, then any folder."""
    yield from map(_built_in, _BUILT_IN)
    yield from _plugins()
    yield _built_in(_FALLBACK)


@cache
def _built_in(module: str) -> Format:
    found: Format = import_module(f"tensorql.formats.{module}").FORMAT
    return found


@cache
def _plugins() -> list[Format]:
    from importlib.metadata import entry_points

    plugins = []
    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        try:
            plugins.append(entry_point.load())
        except Exception as error:
            raise TensorQLError(f"the format plugin '{entry_point.name}' failed to load: {error}") from error
        if not isinstance(plugins[-1], Format):
            raise TensorQLError(f"the format plugin '{entry_point.name}' is not a tensorql.plugin.Format")
    return plugins
