"""A folder in no other format gives the tensors of all its files, with the names of subfolders in front."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import field, replace

import numpy as np

from tensorql.core.catalog import objects
from tensorql.core.errors import TensorQLError, some_of
from tensorql.core.parts import NEEDED_TO_LOAD
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Snapshot
from tensorql.formats.foreign import foreign_format
from tensorql.formats.plain import MAX_DOCUMENT_BYTES
from tensorql.formats.registry import Candidate, Format
from tensorql.formats.side_files import is_litter, side_files, why_passed_over
from tensorql.formats.source import format_by_suffix, format_of, joined, open_candidate
from tensorql.formats.unread import unread_file
from tensorql.io.limits import blaming
from tensorql.io.region import Region

MAX_DEPTH = 16
_SHARD = re.compile(r"(?P<stem>.*)[-_][0-9]{1,6}-of-(?P<count>[0-9]{1,6})(?P<suffix>\..*)")
_USUAL_WEIGHTS = {
    b'"_diffusers_version"': "diffusion_pytorch_model.safetensors",
    b'"transformers_version"': "model.safetensors",
}


@dataclass
class _Contents:
    parts: dict[str, Snapshot] = field(default_factory=dict)
    others: list[tuple[Candidate, tuple[str, ...], list[str]]] = field(default_factory=list)
    """`others` holds each folder with its path, and those of its entries that are in no format."""
    foreign: dict[str, str] = field(default_factory=dict)
    """`foreign` holds the files in formats that are known and not read, each with what it is."""
    absent: dict[str, str] = field(default_factory=dict)
    """`absent` holds the files that a loader would look for."""


def open_folder(candidate: Candidate) -> Snapshot:
    contents = _Contents()
    _gather(candidate, (), contents)
    if not contents.parts:
        hints = [f"'{name}': {reason}" for name, reason in contents.foreign.items()]
        raise TensorQLError("the folder holds no file in a format that TensorQL reads", hints=hints[:3])
    several = len(contents.parts) > 1
    contents.parts = _with_constants_apart(contents.parts)
    for folder, within, names in contents.others:
        # A later file may have used one, as an ONNX model does its external data.
        names = [name for name in names if folder.location.child(name).path not in folder.ledger.files]
        found = side_files(folder, names, "it is not in a format that TensorQL reads")
        contents.parts["/".join((*within, "."))] = placed(found, within, within)
    # Each file's execution order says nothing about the order between files.
    snapshot = joined(contents.parts).with_unread(contents.foreign | contents.absent)
    return snapshot.with_columns(seq=None) if several else snapshot


def _with_constants_apart(parts: dict[str, Snapshot]) -> dict[str, Snapshot]:
    """Exporters number the constants of each graph alike, so with several each gets its file's name."""
    graphs = [path for path, part in parts.items() if part.source_kind == "onnx"]
    renamed = {}
    for path in graphs if len(graphs) > 1 else ():
        catalog = parts[path].catalog
        names = np.where(catalog.column("kind") == "constant", f"{path}/" + catalog.name, catalog.name)
        renamed[path] = replace(parts[path], catalog=replace(catalog, name=names))
    return parts | renamed


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise TensorQLError(f"it has folders more than {MAX_DEPTH} levels deep, or a link to itself")


def _gather(folder: Candidate, within: tuple[str, ...], contents: _Contents) -> None:
    check_depth(len(within))
    read = []
    others = []
    for name, is_folder in folder.entries.items():
        location = folder.location.child(name)
        if is_litter(name) or location.path in folder.ledger.files:
            continue  # The latter was read as a part of an earlier file.
        expected = not is_folder and format_by_suffix(name) is not None
        if why_passed_over(name, is_folder) or not (expected or is_folder or location.is_file()):
            others.append(name)
            continue
        with blaming(location):
            entry = folder.child(name)
        found = format_of(entry)
        if found is FORMAT:
            _gather(entry, (*within, name), contents)
        elif found is None and not expected and (reason := foreign_format(entry)):
            contents.foreign["/".join((*within, name))] = unread_file(reason, location)
        elif found is not None or expected:
            path = (*within, name)
            snapshot = open_candidate(entry, found)
            contents.parts["/".join(path)] = placed(snapshot, path if is_folder else within, path)
            read.append(name)
        else:
            del folder.ledger.files[location.path]
            others.append(name)
    with blaming(folder.location):
        _check_shards(folder, read)
    for name in _absent_indexes(read) or _absent_weights(folder, read):
        contents.absent["/".join((*within, name))] = NEEDED_TO_LOAD
    contents.others.append((folder, within, others))


def _check_shards(folder: Candidate, read: list[str]) -> None:
    """Raise if a shard is absent. With no index, only the files' names tell that."""

    def family(name: str) -> tuple[str, ...] | None:
        return match.groups() if (match := _SHARD.fullmatch(name)) else None

    present = Counter(map(family, folder.entries))
    for name in read:
        if (key := family(name)) and present[key] < int(key[1]):
            shards = [other for other in folder.entries if family(other) == key]
            raise TensorQLError(
                f"it has only {len(shards):,} of {int(key[1]):,} shards: {some_of(shards)}",
                hints=["to read one shard alone, give its own path"],
            )


def _absent_indexes(read: list[str]) -> list[str]:
    """Return the indexes that the shards lack.

    A folder that has its index is read as a model folder instead.
    """
    shards = filter(None, map(_SHARD.fullmatch, read))
    return sorted({f"{shard['stem']}{shard['suffix']}.index.json" for shard in shards if _is_of_model(shard)})


def _absent_weights(folder: Candidate, read: list[str]) -> list[str]:
    """Return the weights files that a config lacks.

    A folder that has one is read as a model folder instead.
    """
    has_weights = any(name.endswith((".safetensors", ".bin")) for name in read)
    if not has_weights or folder.entries.get("config.json") is not False:
        return []
    config = Region.whole(folder.location.child("config.json").blob()).head(MAX_DOCUMENT_BYTES)
    return [name for mark, name in _USUAL_WEIGHTS.items() if mark in config][:1]


def _is_of_model(shard: re.Match[str]) -> bool:
    return shard["stem"].endswith("model") and shard["suffix"] in (".safetensors", ".bin")


def placed(snapshot: Snapshot, folders: tuple[str, ...], path: tuple[str, ...]) -> Snapshot:
    """Put `folders` in front of the names of tensors and values, and `path` in front of what is unread."""
    prefix = "".join(f"{part}." for part in folders)
    names = objects([prefix + name for name in snapshot.catalog.name]) if prefix else snapshot.catalog.name
    return replace(
        snapshot,
        catalog=replace(snapshot.catalog, name=names),
        plain_values={prefix + name: value for name, value in snapshot.plain_values.items()},
        unread={"/".join((*path, name)): reason for name, reason in snapshot.unread.items()},
    )


FORMAT = Format(
    "folder",
    "a folder of files in any of these formats",
    lambda candidate: candidate.blob is None,
    open_folder,
    cacheable=True,
)
