"""Folders written by torch.distributed.checkpoint. The shards of a tensor are joined."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from functools import cache
from math import prod
from typing import Any

from tensorql.core.boxes import Box, Shape
from tensorql.core.catalog import natural_sorted
from tensorql.core.dtypes import UNKNOWN, Array, DType
from tensorql.core.errors import TensorQLError
from tensorql.core.resources import Resources
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import Tensor, Undecodable
from tensorql.formats.chunked import assemble
from tensorql.formats.live_torch import FLOAT4_PAIRS, TORCH_DTYPES
from tensorql.formats.pickles import Unpickler
from tensorql.formats.pytorch import saved_tensors
from tensorql.formats.registry import Candidate, Format
from tensorql.formats.torch_pickle import size_of
from tensorql.io.limits import blaming
from tensorql.io.region import Region, RegionReader

_METADATA = re.compile(r"(__[0-9]+)?\.metadata")


@dataclass(frozen=True)
class Shard(Tensor):
    """A whole `torch.save` within a file, parsed when it is needed: there can be one per rank and tensor."""

    dtype: DType
    shape: Shape
    saved: Region
    path: str
    resources: Resources = field(compare=False, repr=False)

    def parsed(self) -> Tensor:
        with blaming(self.path):
            tensors = [one.tensor for one in saved_tensors(self.saved, self.path, self.resources)]
            if [(tensor.dtype, tensor.shape) for tensor in tensors] != [(self.dtype, self.shape)]:
                raise TensorQLError("a shard is not what the checkpoint's metadata says")
        return tensors[0]

    def read(self, box: Box) -> Array:
        return self.parsed().read(box)


@dataclass(frozen=True)
class ShardedTensor(Tensor):
    dtype: DType
    shape: Shape
    shards: tuple[tuple[Shape, Shard], ...]

    def read(self, box: Box) -> Array:
        return assemble(box, self.dtype, self.shards)


def probe(candidate: Candidate) -> bool:
    return any(name.endswith(".distcp") for name in candidate.entries) or (
        candidate.entries.get(".metadata") is False and candidate.child(".metadata").head.startswith(b"\x80")
    )


def open_folder(candidate: Candidate) -> Snapshot:
    indexes = natural_sorted(filter(_METADATA.fullmatch, candidate.entries))
    if not indexes:
        raise TensorQLError("the distributed checkpoint has no .metadata file, so its save did not finish")
    if ".metadata" in indexes:  # It covers all ranks.
        indexes = [".metadata"]

    @cache
    def data_file(name: str) -> Region:
        return Region.whole(candidate.file(candidate.location.child(name)))

    described: dict[str, dict[str, Any]] = {}
    sizes: dict[str, dict[Shape, Shape]] = {}
    places: dict[tuple[str, Shape], dict[str, Any]] = {}
    for index in indexes:
        metadata = Unpickler(RegionReader(data_file(index))).load().fields()
        for name, entry in metadata["state_dict_metadata"].fields().items():
            if entry.name.endswith(".TensorStorageMetadata"):
                described[name] = entry.fields()
                for chunk in (chunk.fields() for chunk in described[name]["chunks"]):
                    sizes.setdefault(name, {})[size_of(chunk["offsets"])] = size_of(chunk["sizes"])
        for key, place in ((key.fields(), place) for key, place in metadata["storage_data"].items):
            if key.get("offset") is not None and isinstance(key["fqn"], str):
                places.setdefault((key["fqn"], size_of(key["offset"])), place.fields())

    def tensor(name: str) -> Tensor:
        properties, shape = described[name]["properties"], size_of(described[name]["size"])
        torch_type = (
            properties.state[0] if isinstance(properties.state, tuple) else properties.fields()["dtype"]
        )
        dtype = TORCH_DTYPES.get(torch_type.name.removeprefix("torch."))
        if dtype is None or torch_type.name.endswith(FLOAT4_PAIRS):
            return Undecodable(UNKNOWN, shape, f"its type, {torch_type.name}, is not supported")
        shards = []
        for origin, size in sizes.get(name, {}).items():
            if any(at + part > whole for at, part, whole in zip(origin, size, shape, strict=True)):
                raise TensorQLError(f"a shard of '{name}' lies outside the tensor")
            if prod(size) and (place := places.get((name, origin))) is not None:
                if place.get("transform_descriptors"):
                    return Undecodable(dtype, shape, "it was saved through a stream extension")
                file = place["relative_path"]
                with blaming(path := candidate.location.child(file).path):
                    saved = data_file(file).part(place["offset"], place["length"])
                shards.append((origin, Shard(dtype, size, saved, path, candidate.resources)))
        if sum(shard.numel for _, shard in shards) < prod(shape):
            return Undecodable(dtype, shape, "some of its shards were not saved")
        return shards[0][1].parsed() if len(shards) == 1 else ShardedTensor(dtype, shape, tuple(shards))

    return Snapshot.of(list(described), [tensor(name) for name in described])


FORMAT = Format(
    "distributed",
    "a torch.distributed.checkpoint folder",
    probe,
    open_folder,
    cacheable=True,
)
