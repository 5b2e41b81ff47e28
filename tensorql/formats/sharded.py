"""This reads Hugging Face model folders, and the JSON index that lists a model's shards."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from tensorql.core.errors import TensorQLError, some_of
from tensorql.core.parts import UnreadPart
from tensorql.core.snapshot import Snapshot
from tensorql.formats.folder import placed
from tensorql.formats.model_parts import other_parts
from tensorql.formats.plain import PlainValues
from tensorql.formats.registry import Candidate, Format
from tensorql.formats.side_files import beside
from tensorql.formats.source import find, joined, open_candidate
from tensorql.io.limits import read_json

CONFIG = "config.json"
# A folder often holds one model in several forms; the first of these that it has is read.
_FORMS = (
    ("model", "safetensors"),
    ("diffusion_pytorch_model", "safetensors"),
    ("adapter_model", "safetensors"),
    ("pytorch_model", "bin"),
    ("diffusion_pytorch_model", "bin"),
    ("adapter_model", "bin"),
)
_SPELLINGS = ("{0}{2}.{1}", "{0}.{1}.index{2}.json", "{0}.{1}{2}.index.json")
_VARIANT = re.compile(
    r"\w*model\.(?:(?:safetensors|bin)\.(?:index\.)?)?(\w+)\.(?:safetensors|bin|(?:index\.)?json)"
)
_INDEXES = (".safetensors.index.json", ".bin.index.json", ".msgpack.index.json")
_INDEX_START = re.compile(
    rb'(\xef\xbb\xbf)?\s*\{(\s*"metadata"\s*:\s*\{\s*"total_|.*"weight_map"\s*:)', re.DOTALL
)


def probe(candidate: Candidate) -> bool:
    return _weights_file(candidate) is not None or _INDEX_START.match(candidate.head) is not None


def open_model(candidate: Candidate) -> Snapshot:
    weights = _weights_file(candidate)
    if weights is None:
        return _open_index(candidate)
    location = candidate.location.child(weights)
    snapshot = placed(open_candidate(find(location, candidate.ledger)), (), (weights,))
    others = other_parts(candidate, f"the model is read from '{weights}'")
    return beside(joined({weights: snapshot, "its other parts": replace(others, plain_values={})}), others)


def _weights_file(candidate: Candidate) -> str | None:
    """Return the file that `from_pretrained` would read."""
    if candidate.entries.get(CONFIG) is False:
        with suppress(TensorQLError):  # It is named as unread later.
            match read_json(candidate.location.child(CONFIG).blob(), CONFIG):
                case {"transformers_weights": str(name)}:
                    return name
    return _usual_weights_file(candidate)


def _usual_weights_file(candidate: Candidate) -> str | None:
    files = {name.lower(): name for name, is_folder in candidate.entries.items() if not is_folder}
    variants = {f".{match[1]}" for match in map(_VARIANT.fullmatch, files) if match} - {".index"}
    sole_variant = variants if len(variants) == 1 and CONFIG in files else ()
    names = (one.format(*form, tag) for tag in ("", *sole_variant) for form in _FORMS for one in _SPELLINGS)
    indexes = [name for name in files if name.endswith(_INDEXES) and not name.startswith(".")]
    known = [name for name in names if name in files] or (indexes if len(indexes) == 1 else [])
    return files[known[0]] if known else None


def _open_index(candidate: Candidate) -> Snapshot:
    index = read_json(candidate.content, "the index")
    weight_map = index.pop("weight_map", None)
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
        parts[file] = placed(open_candidate(shard), (), (file,))
    snapshot = joined(parts).with_columns(seq=None)
    held = {*snapshot.catalog.name.tolist(), *snapshot.plain_values}
    listed = [name for name in weight_map if not name.startswith("/")]
    lost = [name for name in listed if name not in held and name.replace("/", ".") not in held]
    if lost:
        raise TensorQLError(f"it lists {some_of(lost)}, which no shard holds")
    if misplaced := _misplaced(weight_map, parts):
        damage = UnreadPart.damaged(f"it does not give the right shard for {some_of(misplaced)}")
        snapshot = snapshot.with_unread({"weight_map": damage})
    if isinstance(index.get("metadata"), dict):  # A model is the same however it is split.
        index["metadata"] = {key: value for key, value in index["metadata"].items() if key[:6] != "total_"}
    described = PlainValues()
    described.add(None, index)
    return beside(snapshot, described.onto(Snapshot.of([], [])))


def _misplaced(weight_map: Mapping[str, object], shards: Mapping[str, Snapshot]) -> list[str]:
    """Return the tensors that a loader which goes by the index would not find."""
    if any(name.startswith("/") for name in weight_map):
        return []  # Keras maps whole layers.
    listed = {name.replace("/", "."): file for name, file in weight_map.items()}
    return [
        name
        for file, shard in shards.items()
        for name in shard.catalog.name.tolist()
        if weight_map.get(name, listed.get(name)) != file
    ]


FORMAT = Format(
    "sharded",
    "a Hugging Face model folder, or the JSON index of safetensors, PyTorch or Keras shards",
    probe,
    open_model,
    cacheable=True,
)
