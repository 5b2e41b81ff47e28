"""Any other folder: the tensors of all its files, with the names of subfolders in front."""

from __future__ import annotations

from dataclasses import replace

from tensorql.core.catalog import objects
from tensorql.core.errors import TensorQLError
from tensorql.core.snapshot import Snapshot
from tensorql.formats.registry import Candidate, Format
from tensorql.formats.source import format_by_suffix, format_of, joined, open_candidate
from tensorql.io.limits import blaming

MAX_DEPTH = 16


def open_folder(candidate: Candidate) -> Snapshot:
    parts: dict[str, Snapshot] = {}
    _gather(candidate, (), parts)
    if not parts:
        raise TensorQLError("the folder holds no file in a format that TensorQL reads")
    # Each file's execution order says nothing about the order between files.
    return joined(parts).with_columns(seq=None) if len(parts) > 1 else joined(parts)


def _gather(folder: Candidate, within: tuple[str, ...], parts: dict[str, Snapshot]) -> None:
    if len(within) > MAX_DEPTH:
        raise TensorQLError(f"it has folders more than {MAX_DEPTH} levels deep, or a link to itself")
    for name, is_folder in folder.entries.items():
        location = folder.location.child(name)
        if name.startswith(".") or name == "__MACOSX" or location.path in folder.ledger.files:
            continue  # Hidden, or read already as a part of an earlier file.
        expected = not is_folder and format_by_suffix(name) is not None
        if not (expected or is_folder or location.is_file()):
            continue
        with blaming(location):
            entry = folder.child(name)
        found = format_of(entry)
        if found is FORMAT:
            _gather(entry, (*within, name), parts)
        elif found is not None or expected:
            folders = (*within, name) if is_folder else within
            prefix = "".join(f"{part}." for part in folders)
            parts["/".join((*within, name))] = _prefixed(open_candidate(entry, found), prefix)
        else:
            del folder.ledger.files[location.path]


def _prefixed(snapshot: Snapshot, prefix: str) -> Snapshot:
    if not prefix:
        return snapshot
    names = objects([prefix + name for name in snapshot.catalog.name])
    return replace(snapshot, catalog=replace(snapshot.catalog, name=names))


FORMAT = Format(
    "folder",
    "a folder of files in any of these formats",
    lambda candidate: candidate.blob is None,
    open_folder,
    cacheable=True,
)
