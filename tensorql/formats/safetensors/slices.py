"""This reads safetensors files in which each rank of a distributed job saved its slices and their offsets."""

from __future__ import annotations

import re

from tensorql.core.boxes import Shape
from tensorql.core.errors import TensorQLError
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import Tensor, Undecodable
from tensorql.formats.chunked import joined_shards
from tensorql.formats.registry import Candidate
from tensorql.formats.safetensors.reader import SLICES_KEY, read_header
from tensorql.io.limits import blaming, checked_shape, parse_json
from tensorql.io.region import Region

_FILE = re.compile(r"shard-(?P<rank>[0-9]{5})-model-[0-9]{5}-of-[0-9]{5}\.safetensors")

Slices = dict[tuple[str, Shape], Tensor]
"""`Slices` are keyed by the whole tensor's name, and the position in it of the slice's first element."""


def slices_in(file: Region) -> Slices:
    snapshot, metadata = read_header(file)
    places = parse_json(metadata[SLICES_KEY], SLICES_KEY) if SLICES_KEY in metadata else None
    slices = {}
    for row, name in enumerate(snapshot.catalog.name):
        tensor = snapshot.tensor(row)
        origin = (0,) * len(tensor.shape) if places is None else checked_shape(places[name]["saved_offsets"])
        slices[name, origin] = tensor
    return slices


def probe(candidate: Candidate) -> bool:
    """Where the slices have been consolidated, the model beside them is read."""
    names = candidate.entries
    return any(map(_FILE.fullmatch, names)) and not any(
        name.startswith("model.safetensors") for name in names
    )


def open_folder(candidate: Candidate) -> Snapshot:
    """Open a folder of `HuggingFaceStorageWriter`.

    No file gives a tensor's shape, so the slices' extent does.
    """
    files = list(filter(None, map(_FILE.fullmatch, candidate.entries)))
    by_name: dict[str, dict[Shape, Tensor]] = {}
    for file in files:
        with blaming(location := candidate.location.child(file[0])):
            for (name, origin), tensor in slices_in(Region.whole(candidate.file(location))).items():
                if by_name.setdefault(name, {}).setdefault(origin, tensor) is not tensor and tensor.numel:
                    if by_name[name][origin].numel:
                        raise TensorQLError(f"it holds a slice of '{name}' that another file holds too")
                    by_name[name][origin] = tensor
    return Snapshot.of(list(by_name), [_whole(name, slices) for name, slices in by_name.items()])


def _whole(name: str, slices: dict[Shape, Tensor]) -> Tensor:
    tensors = list(slices.values())
    if len({(tensor.dtype, len(tensor.shape)) for tensor in tensors}) > 1:
        raise TensorQLError(f"the slices of '{name}' differ in their type or their number of axes")
    ends = [[at + size for at, size in zip(origin, one.shape, strict=True)] for origin, one in slices.items()]
    shape = tuple(map(max, zip(*ends)))
    if isinstance(tensors[0], Undecodable):
        return Undecodable(tensors[0].dtype, shape, tensors[0].problem)
    return joined_shards(name, tensors[0].dtype, shape, [pair for pair in slices.items() if pair[1].numel])
