"""Orbax checkpoints, through tensorstore alone."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tensorql.core.blob import Blob
from tensorql.core.boxes import Box, Shape
from tensorql.core.dtypes import UNKNOWN, Array, DType, dtype_of, to_storage
from tensorql.core.errors import TensorQLError, require
from tensorql.core.resources import Resources
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import Tensor, Undecodable
from tensorql.formats.chunked import chunk_problem
from tensorql.formats.registry import Candidate, Format
from tensorql.io.limits import blaming, read_json

_STEP, _TREE, _MANIFEST = "_CHECKPOINT_METADATA", "_METADATA", "manifest.ocdbt"
_DRIVERS = {".zarray": "zarr", "zarr.json": "zarr3"}
_KEPT_ARRAYS = 32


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
    """The file that changes when the checkpoint does."""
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
    if ".orbax-checkpoint-tmp" in candidate.location.name:
        raise TensorQLError("Orbax has not finished writing it")
    items = {"": candidate}
    if not _is_item(candidate):
        items = {
            f"{name}.": candidate.child(name) for name, is_folder in candidate.entries.items() if is_folder
        }
    rows = [
        (prefix + name, tensor)
        for prefix, item in items.items()
        if _is_item(item)
        for name, tensor in _item_tensors(item).items()
    ]
    if not rows:
        raise TensorQLError("the Orbax checkpoint holds no arrays")
    return Snapshot.of([name for name, _ in rows], [tensor for _, tensor in rows])


def _item_tensors(item: Candidate) -> dict[str, Tensor]:
    path, manifest = item.location.path, item.child(_MANIFEST if _MANIFEST in item.entries else _TREE).content
    tree = read_json(item.child(_TREE).content, _TREE) if _TREE in item.entries else {}
    if tree.get("use_ocdbt") and _MANIFEST not in item.entries:
        raise TensorQLError(f"'{path}' has no {_MANIFEST}, so its save did not finish")
    files = {"driver": "file", "path": f"{path}/"}
    kvstore: dict[str, Any] = {"driver": "ocdbt", "base": files} if _MANIFEST in item.entries else files
    tensors: dict[str, Tensor] = {}
    for key in _library().KvStore.open(kvstore).result().list().result():
        name, _, leaf = key.decode().rpartition("/")
        if leaf in _DRIVERS:
            spec = {"driver": _DRIVERS[leaf], "kvstore": kvstore, "path": name}
            # Where every chunk was written, one that is absent is damage and must not read as zeros.
            spec["fill_missing_data_reads"] = not tree.get("store_array_data_equal_to_fill_value")
            tensors[name] = _tensor(json.dumps(spec), manifest, path, item.resources)
    for entry in tree.get("tree_metadata", {}).values():
        value = entry["value_metadata"]
        if value["value_type"] in ("jax.Array", "np.ndarray", "scalar"):
            name = ".".join(str(part["key"]) for part in entry["key_metadata"])
            tensors.setdefault(
                name, Undecodable(UNKNOWN, (), "the checkpoint lists it, but has no array for it")
            )
    return tensors


def _tensor(spec: str, manifest: Blob, path: str, resources: Resources) -> Tensor:
    array = _opened(spec, manifest, resources)
    dtype, shape = dtype_of(array.dtype.numpy_dtype), tuple(array.shape)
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
