"""This reads the folders of torch.distributed.checkpoint, Megatron's too, and joins each tensor's shards."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import field
from functools import cache
from math import prod
from typing import Any

from tensorql.core.boxes import Box, Shape
from tensorql.core.catalog import natural_sorted
from tensorql.core.dtypes import UNKNOWN, Array, DType
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.core.resources import Resources
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import Tensor, Undecodable
from tensorql.formats.chunked import joined_shards
from tensorql.formats.live_torch import FLOAT4_PAIRS, TORCH_DTYPES
from tensorql.formats.pytorch import reader as pytorch
from tensorql.formats.pytorch.pickles import Unpickler
from tensorql.formats.pytorch.tensors import size_of
from tensorql.formats.registry import Candidate, Format
from tensorql.formats.safetensors import slices as safetensors_slices
from tensorql.formats.safetensors.reader import is_safetensors
from tensorql.formats.side_files import beside, side_files, unused
from tensorql.formats.source import joined, open_candidate
from tensorql.formats.unread import unread_bytes
from tensorql.io.limits import blaming
from tensorql.io.region import Region, RegionReader

_METADATA = re.compile(r"(__[0-9]+)?\.metadata")
_MEGATRON_COMMON = "common.pt"
_MEGATRON_OBJECT = re.compile(r"(?P<key>.*)/shard_(?P<offset>[0-9.]+)_(?P<shape>[0-9.]+)", re.DOTALL)
_EXTENDED = "it was saved through a stream extension"

Place = dict[str, Any]


@dataclass(frozen=True)
class Shard(Tensor):
    """A `Shard` is a whole `torch.save` within a file.

    It is parsed late: there can be one per rank and tensor.
    """

    dtype: DType
    shape: Shape
    saved: Region
    path: str
    resources: Resources = field(compare=False, repr=False)

    def parsed(self) -> Tensor:
        with blaming(self.path):
            tensors = [one.tensor for one in pytorch.saved_tensors(self.saved, self.path, self.resources)]
            if [(tensor.dtype, tensor.shape) for tensor in tensors] != [(self.dtype, self.shape)]:
                raise TensorQLError("a shard is not what the checkpoint's metadata says")
        return tensors[0]

    def read(self, box: Box) -> Array:
        return self.parsed().read(box)


def probe(candidate: Candidate) -> bool:
    return _is_native(candidate) or safetensors_slices.probe(candidate)


def _is_native(candidate: Candidate) -> bool:
    return any(name.endswith(".distcp") for name in candidate.entries) or (
        candidate.entries.get(".metadata") is False and candidate.child(".metadata").head.startswith(b"\x80")
    )


def open_folder(candidate: Candidate) -> Snapshot:
    snapshot = (
        _Index(candidate).snapshot() if _is_native(candidate) else safetensors_slices.open_folder(candidate)
    )
    return beside(
        snapshot, side_files(candidate, unused(candidate), "it is no part of the distributed checkpoint")
    )


class _Index:
    def __init__(self, candidate: Candidate) -> None:
        self._folder = candidate
        self._file = cache(lambda name: Region.whole(candidate.file(candidate.location.child(name))))
        self._tensors: dict[str, dict[str, Any]] = {}
        self._sizes: dict[str, dict[Shape, Shape]] = {}
        self._objects: dict[str, None] = {}
        self._places: dict[tuple[str, Shape | None], Place] = {}
        self._slices: dict[str, safetensors_slices.Slices | None] = {}
        indexes = natural_sorted(filter(_METADATA.fullmatch, candidate.entries))
        if not indexes:
            raise TensorQLError(
                "the distributed checkpoint has no .metadata file, so its save did not finish"
            )
        for index in [".metadata"] if ".metadata" in indexes else indexes:  # The former covers all ranks.
            self._add(Unpickler(RegionReader(self._file(index))).load().fields())

    def _add(self, metadata: dict[str, Any]) -> None:
        for name, entry in metadata["state_dict_metadata"].fields().items():
            if not entry.name.endswith(".TensorStorageMetadata"):
                self._objects[name] = None
                continue
            self._tensors[name] = entry.fields()
            for chunk in (chunk.fields() for chunk in self._tensors[name]["chunks"]):
                self._sizes.setdefault(name, {})[size_of(chunk["offsets"])] = size_of(chunk["sizes"])
        for key, place in ((key.fields(), place) for key, place in metadata["storage_data"].items):
            if isinstance(key["fqn"], str):
                origin = (
                    None
                    if key["fqn"] in self._objects or key.get("offset") is None
                    else size_of(key["offset"])
                )
                self._places.setdefault((key["fqn"], origin), place.fields())

    def snapshot(self) -> Snapshot:
        parts = {
            ".metadata": Snapshot.of(list(self._tensors), [self._tensor(name) for name in self._tensors])
        }
        shards = Counter(match["key"] for match in map(_MEGATRON_OBJECT.fullmatch, self._objects) if match)
        parts |= {name: self._object(name, shards) for name in self._objects}
        if self._folder.entries.get(_MEGATRON_COMMON) is False:
            parts[_MEGATRON_COMMON] = open_candidate(self._folder.child(_MEGATRON_COMMON))
        named = {place["relative_path"] for place in self._places.values()}
        files = [
            name
            for name, is_folder in self._folder.entries.items()
            if name.endswith(".distcp") and not is_folder
        ]
        # A rank with nothing to save leaves an empty file.
        stale = [name for name in files if self._file(name).size and name not in named]
        reason = "the checkpoint's metadata does not name it"
        return joined(parts).with_unread({name: unread_bytes(reason, self._file(name)) for name in stale})

    def _object(self, name: str, megatron_shards: Counter[str]) -> Snapshot:
        """Whatever is not a tensor is a `torch.save` of its own, and may have tensors inside."""
        place = self._places.get((name, None))
        if place is None or place.get("transform_descriptors"):
            return Snapshot.of([], []).with_unread({name: _EXTENDED if place else "it was not saved"})
        with blaming(path := self._folder.location.child(place["relative_path"]).path):
            data = self._file(place["relative_path"]).part(place["offset"], place["length"])
            if not pytorch.is_saved(data.head(32)):
                return Snapshot.of([], []).with_unread(
                    {name: unread_bytes("it is bytes of an unknown kind", data)}
                )
            saved = pytorch.parse(data, path, self._folder.resources)
            if match := _MEGATRON_OBJECT.fullmatch(name):
                name = match["key"] + (f".{match['offset']}" if megatron_shards[match["key"]] > 1 else "")
                saved = saved.unwrapped()
            return saved.snapshot(name, name)

    def _tensor(self, name: str) -> Tensor:
        properties = self._tensors[name]["properties"]
        shape = size_of(self._tensors[name]["size"])
        torch_type = (
            properties.state[0] if isinstance(properties.state, tuple) else properties.fields()["dtype"]
        )
        dtype = TORCH_DTYPES.get(torch_type.name.removeprefix("torch."))
        if dtype is None or torch_type.name.endswith(FLOAT4_PAIRS):
            return Undecodable(UNKNOWN, shape, f"its type, {torch_type.name}, is not supported")
        shards = []
        for origin, size in self._sizes.get(name, {}).items():
            if prod(size) and (place := self._places.get((name, origin))) is not None:
                if place.get("transform_descriptors"):
                    return Undecodable(dtype, shape, _EXTENDED)
                if (shard := self._shard(name, origin, dtype, size, place)) is not None:
                    shards.append((origin, shard))
        tensor = joined_shards(name, dtype, shape, shards)
        return tensor.parsed() if isinstance(tensor, Shard) else tensor

    def _shard(self, name: str, origin: Shape, dtype: DType, size: Shape, place: Place) -> Tensor | None:
        file = place["relative_path"]
        start = place["offset"]
        with blaming(path := self._folder.location.child(file).path):
            data = self._file(file)
            if file not in self._slices:  # In safetensors mode, all of a file's tensors start at one header.
                rest = data.part(start, max(0, data.size - start))
                self._slices[file] = (
                    safetensors_slices.slices_in(rest) if is_safetensors(rest.head(64)) else None
                )
            if (slices := self._slices[file]) is None:
                return Shard(dtype, size, data.part(start, place["length"]), path, self._folder.resources)
            found = slices.get((name, origin))
            if found is not None and (found.dtype, found.shape) != (dtype, size):
                raise TensorQLError("a shard is not what the checkpoint's metadata says")
            return found


FORMAT = Format(
    "distributed",
    "a torch.distributed.checkpoint folder, in its own files or in safetensors, or Megatron's",
    probe,
    open_folder,
    cacheable=True,
)
