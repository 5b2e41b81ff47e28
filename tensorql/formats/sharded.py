"""Hugging Face model folders, and the JSON index that lists a model's shards."""

from __future__ import annotations

import re

from tensorql.core.errors import TensorQLError, some_of
from tensorql.core.snapshot import Snapshot
from tensorql.formats.registry import Candidate, Format
from tensorql.formats.source import find, joined, open_candidate
from tensorql.io.limits import read_json

# A folder often holds one model in several forms; the first of these that it has is read.
_WEIGHTS = [
    name + index
    for name in (
        "model.safetensors",
        "diffusion_pytorch_model.safetensors",
        "adapter_model.safetensors",
        "pytorch_model.bin",
        "diffusion_pytorch_model.bin",
        "adapter_model.bin",
    )
    for index in ("", ".index.json")
]
_INDEXES = (".safetensors.index.json", ".bin.index.json")
_OTHER_TENSORS = (".safetensors", ".npy", ".npz")
_INDEX_START = re.compile(
    rb'(\xef\xbb\xbf)?\s*\{(\s*"metadata"\s*:\s*\{\s*"total_|.*"weight_map"\s*:)', re.DOTALL
)


def probe(candidate: Candidate) -> bool:
    return _weights_file(candidate) is not None or _INDEX_START.match(candidate.head) is not None


def open_model(candidate: Candidate) -> Snapshot:
    weights = _weights_file(candidate)
    if weights is None:
        return _open_index(candidate)
    snapshot = open_candidate(candidate.child(weights))
    unread = [name for name in candidate.entries if not name.startswith(".") and _is_unread(candidate, name)]
    if unread:
        return snapshot.warning(f"'{candidate.location}' is read as '{weights}', without {some_of(unread)}")
    return snapshot


def _is_unread(folder: Candidate, name: str) -> bool:
    if folder.entries[name]:
        return _weights_file(folder.child(name)) is not None
    return (
        name.lower().endswith(_OTHER_TENSORS) and folder.location.child(name).path not in folder.ledger.files
    )


def _weights_file(candidate: Candidate) -> str | None:
    files = {name.lower(): name for name, is_folder in candidate.entries.items() if not is_folder}
    indexes = [name for name in files if name.endswith(_INDEXES) and not name.startswith(".")]
    known = [name for name in _WEIGHTS if name in files] or (indexes if len(indexes) == 1 else [])
    return files[known[0]] if known else None


def _open_index(candidate: Candidate) -> Snapshot:
    weight_map = read_json(candidate.content, "the index").get("weight_map")
    if not isinstance(weight_map, dict):
        raise TensorQLError("it has no weight_map")
    # Keras maps whole layers, each to a list of files.
    files = []
    for value in weight_map.values():
        files += value if isinstance(value, list) else [value]
    if not all(isinstance(file, str) for file in files):
        raise TensorQLError("its weight_map must give a file name for each tensor")
    shards = {file: candidate.location.parent.child(file) for file in sorted(set(files))}
    if absent := [file for file, location in shards.items() if not location.is_file()]:
        raise TensorQLError(
            f"{len(absent):,} of its {len(shards):,} shards cannot be found: {some_of(absent)}"
        )
    parts = {}
    for file, location in shards.items():
        shard = find(location, candidate.ledger)
        if probe(shard):
            raise TensorQLError(f"its shard '{file}' is another index")
        parts[file] = open_candidate(shard)
    snapshot = joined(parts).with_columns(seq=None)
    held = set(snapshot.catalog.name.tolist())
    if lost := [name for name in weight_map if name not in held and not name.startswith("/")]:
        raise TensorQLError(f"it lists {some_of(lost)}, which no shard holds")
    return snapshot


FORMAT = Format(
    "sharded",
    "a Hugging Face model folder, or the JSON index of safetensors, PyTorch or Keras shards",
    probe,
    open_model,
    cacheable=True,
)
