"""This reads Orbax checkpoints, through tensorstore alone."""

from __future__ import annotations

import json
import re
from dataclasses import field
from typing import Any

import numpy as np

from tensorql.core.blob import Blob
from tensorql.core.boxes import Box, Shape
from tensorql.core.dtypes import UNKNOWN, Array, DType, dtype_of, to_storage
from tensorql.core.errors import TensorQLError, require
from tensorql.core.records import dataclass
from tensorql.core.resources import Resources
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import Tensor, Undecodable
from tensorql.formats.chunked import chunk_problem
from tensorql.formats.flax import tree_in
from tensorql.formats.folder import placed
from tensorql.formats.plain import PlainValues, snapshot_of_tree
from tensorql.formats.registry import Candidate, Format
from tensorql.formats.side_files import beside, is_litter
from tensorql.formats.source import joined
from tensorql.formats.unread import unread_file
from tensorql.io.limits import blaming, read_json
from tensorql.io.region import Region

_STEP = "_CHECKPOINT_METADATA"
_TREE = "_METADATA"
_MANIFEST = "manifest.ocdbt"
_DRIVERS = {".zarray": "zarr", "zarr.json": "zarr3"}
_CUSTOM = "custom_metadata"
_AGGREGATE = "checkpoint"
_UNFINISHED = ".orbax-checkpoint-tmp"
_ITEM_PARTS = (_TREE, _MANIFEST, _AGGREGATE, "d")
_JSON_ITEMS = ("metadata", "metrics", "_strings.json")
_BOOKKEEPING = re.compile(
    rf"{_STEP}|_sharding|array_metadatas|commit_success\.txt|ocdbt\.process_[0-9]+|descriptor|orbax\.checkpoint"
)
_KEPT_ARRAYS = 32
_MAX_DEPTH = 4


def _library() -> Any:
    return require("tensorstore", "formats", "reading an Orbax checkpoint")


def _opened(spec: str, manifest: Blob, resources: Resources) -> Any:
    return resources.memoized(_open, _KEPT_ARRAYS)(spec, manifest)


def _open(spec: str, manifest: Blob) -> Any:
    """`manifest` is in the cache's key, so that a rewritten checkpoint is opened again."""
    return _library().open(json.loads(spec), read=True).result()


@dataclass(frozen=True)
class OrbaxTensor(Tensor):
    dtype: DType
    shape: Shape
    spec: str
    manifest: Blob
    """`manifest` is the file that changes when the checkpoint does."""
    path: str
    resources: Resources = field(compare=False, repr=False)

    def read(self, box: Box) -> Array:
        with blaming(self.path):
            try:
                array = _opened(self.spec, self.manifest, self.resources)
                return to_storage(np.asarray(array[box].read().result()))
            finally:
                self.manifest.read(0, 1)


def _is_item(folder: Candidate) -> bool:
    return _TREE in folder.entries or _MANIFEST in folder.entries


def open_folder(candidate: Candidate) -> Snapshot:
    if candidate.location.remote:
        raise TensorQLError("an Orbax checkpoint can be read from a local folder only")
    if _UNFINISHED in candidate.location.name:
        raise TensorQLError("Orbax has not finished writing it")
    snapshot = _contents(candidate, 0)
    if not len(snapshot.catalog):
        raise TensorQLError("the Orbax checkpoint holds no arrays")
    return snapshot


def _contents(folder: Candidate, depth: int) -> Snapshot:
    """Read an item, or a folder of them. The item of a random key has its array one folder further down."""
    found = PlainValues()
    parts = {}
    if _STEP in folder.entries:
        found.add("metadata", read_json(folder.child(_STEP).content, _STEP).get(_CUSTOM) or {})
    if is_item := _is_item(folder):
        parts[_TREE] = _item(folder, found)
    own = {*_ITEM_PARTS, *parts[_TREE].catalog.name.tolist()} if is_item else set()
    for name, is_folder in folder.entries.items():
        if _BOOKKEEPING.fullmatch(name) or is_litter(name) or name in own:
            continue
        if is_folder and not is_item and depth < _MAX_DEPTH and _UNFINISHED not in name:
            parts[name] = placed(_contents(folder.child(name), depth + 1), (name,), (name,))
        elif not is_folder and (name in _JSON_ITEMS or name.endswith(".json")):
            own_name = None if name in _JSON_ITEMS else name.removesuffix(".json")
            found.add_json(own_name, Region.whole(folder.child(name).content), name)
        else:
            found.unread[name] = unread_file("it is neither an array nor JSON", folder.location.child(name))
    return beside(joined(parts), found.onto(Snapshot.of([], [])))


def _item(item: Candidate, found: PlainValues) -> Snapshot:
    path = item.location.path
    manifest = item.child(_MANIFEST if _MANIFEST in item.entries else _TREE).content
    tree = read_json(item.child(_TREE).content, _TREE) if _TREE in item.entries else {}
    listed = [
        ".".join(str(part["key"]) for part in entry["key_metadata"])
        for entry in tree.get("tree_metadata", {}).values()
        if entry["value_metadata"]["value_type"] in ("jax.Array", "np.ndarray", "scalar")
    ]
    # An item of text alone has no store.
    if tree.get("use_ocdbt") and _MANIFEST not in item.entries and (listed or "tree_metadata" not in tree):
        raise TensorQLError(f"'{path}' has no {_MANIFEST}, so its save did not finish")
    files = {"driver": "file", "path": f"{path}/"}
    kvstore: dict[str, Any] = {"driver": "ocdbt", "base": files} if _MANIFEST in item.entries else files
    tensors: dict[str, Tensor] = {}
    keys = [key.decode() for key in _library().KvStore.open(kvstore).result().list().result()]
    for name, _, leaf in (key.rpartition("/") for key in keys):
        if leaf in _DRIVERS:
            spec = {"driver": _DRIVERS[leaf], "kvstore": kvstore, "path": name}
            # Where every chunk was written, one that is absent is damage and must not read as zeros.
            spec["fill_missing_data_reads"] = not tree.get("store_array_data_equal_to_fill_value")
            tensors[name] = _tensor(json.dumps(spec), manifest, path, item.resources)
    if _MANIFEST in item.entries:
        unused = {key.partition("/")[0] for key in keys} - {name.partition("/")[0] for name in tensors}
        found.unread |= dict.fromkeys(sorted(unused), "it is in the item's store, but no part of an array")
    found.add("metadata", tree.get(_CUSTOM) or {})
    if item.entries.get(_AGGREGATE) is False:  # Old releases kept small values there.
        aggregate = snapshot_of_tree(tree_in(Region.whole(item.child(_AGGREGATE).content)), _AGGREGATE)
        tensors = {name: aggregate.tensor(row) for row, name in enumerate(aggregate.catalog.name)} | tensors
        found.values |= {name: value for name, value in aggregate.plain_values.items() if name not in tensors}
        found.unread |= aggregate.unread
    for name in listed:
        if name not in tensors and not isinstance(found.values.get(name, ""), int | float | complex):
            tensors[name] = Undecodable(UNKNOWN, (), "the checkpoint lists it, but has no array for it")
    return Snapshot.of(list(tensors), list(tensors.values()))


def _tensor(spec: str, manifest: Blob, path: str, resources: Resources) -> Tensor:
    array = _opened(spec, manifest, resources)
    dtype = dtype_of(array.dtype.numpy_dtype)
    shape = tuple(array.shape)
    if dtype is UNKNOWN:
        return Undecodable(dtype, shape, f"its type, {array.dtype.name}, is not supported")
    if problem := chunk_problem(array.chunk_layout.read_chunk.shape or (), dtype):
        return Undecodable(dtype, shape, problem)
    return OrbaxTensor(dtype, shape, spec, manifest, path, resources)


FORMAT = Format(
    "orbax",
    "an Orbax checkpoint: a step's folder, or one item of it",
    lambda candidate: _STEP in candidate.entries or _is_item(candidate),
    open_folder,
    extra="formats",
)
