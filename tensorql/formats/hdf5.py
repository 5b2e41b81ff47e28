"""h5py finds the datasets of HDF5 files and Keras weights. Contiguous ones are then read without it."""

from __future__ import annotations

import posixpath
from math import prod
from typing import Any

import numpy as np

from tensorql.core.boxes import Box, Shape, box_shape
from tensorql.core.dtypes import UNKNOWN, Array, DType, dtype_named, dtype_of
from tensorql.core.errors import TensorQLError, require
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import ByteTensor, Tensor, Undecodable
from tensorql.formats.chunked import chunk_problem
from tensorql.formats.nested import MAX_DEPTH
from tensorql.formats.plain import MAX_DOCUMENT_BYTES, PlainValues, Skipped
from tensorql.formats.registry import Candidate, Format
from tensorql.formats.unread import unread_bytes
from tensorql.io.limits import blaming, check_count
from tensorql.io.local_file import reading
from tensorql.io.region import Region
from tensorql.io.zips import has_member, zip_members

MAGIC = b"\x89HDF\r\n\x1a\n"
_KERAS_WEIGHTS = "model.weights.h5"
_KERAS_SETTINGS = ("config.json", "metadata.json")
_USER_BLOCK = "metadata.userblock"
_DIMENSION_SCALES = ("DIMENSION_LIST", "REFERENCE_LIST")  # Attributes that only link datasets to each other.
_MAX_REPEATS = 100_000


def _library() -> Any:
    return require("h5py", "formats", "reading HDF5")


@dataclass(frozen=True)
class Dataset(Tensor):
    """A `Dataset` is chunked or compact. h5py's handles do not pickle, so each read opens the file."""

    dtype: DType
    shape: Shape
    file: Region
    key: bytes
    path: str

    def read(self, box: Box) -> Array:
        if 0 in box_shape(box):
            return np.empty(box_shape(box), self.dtype.storage)
        with blaming(self.path), reading(), _library().File(self.file.stream(), "r") as opened:
            values = np.asarray(opened[self.key][box])
        return (
            values.view(self.dtype.storage) if values.dtype.kind == "V" else values.astype(self.dtype.storage)
        )


def _superblock(candidate: Candidate) -> int | None:
    """Return the superblock's offset: 0, or the size of a user block, which is a power of two from 512 on."""
    size = candidate.content.size
    offsets = [
        at for at in (0, *(1 << power for power in range(9, size.bit_length()))) if at + len(MAGIC) <= size
    ]
    if (near := next((at for at in offsets if candidate.head.startswith(MAGIC, at)), None)) is not None:
        return near
    far = [at for at in offsets if at >= len(candidate.head)]
    found = [memoryview(bytearray(len(MAGIC))) for _ in far]
    candidate.content.read_many(far, found)
    return next((at for at, data in zip(far, found) if data == MAGIC), None)


def _is_keras(candidate: Candidate) -> bool:
    return has_member(Region.whole(candidate.content), candidate.head, _KERAS_WEIGHTS.__eq__)


def probe(candidate: Candidate) -> bool:
    return candidate.blob is not None and (_is_keras(candidate) or _superblock(candidate) is not None)


def open_file(candidate: Candidate) -> Snapshot:
    path = candidate.location.path
    file = Region.whole(candidate.content)
    found = PlainValues()
    if _is_keras(candidate):
        members = zip_members(file, path, candidate.resources)
        file = members.pop(_KERAS_WEIGHTS)
        for name, member in members.items():
            if name in _KERAS_SETTINGS:
                found.add_json(name.removesuffix(".json"), member, name)
            else:
                found.unread[name] = unread_bytes("it is in the archive, but no part of the weights", member)
    elif (size := _superblock(candidate) or 0) > MAX_DOCUMENT_BYTES:
        found.unread[_USER_BLOCK] = unread_bytes("it is no part of the HDF5 data", file.part(0, size))
    elif text := file.head(size).rstrip(b"\0"):
        found.add(_USER_BLOCK, text)
    with _library().File(file.stream(), "r") as opened:
        walk = _Walk(file, path, found)
        walk.group(opened, b"", ())
    tensors = walk.tensors()
    return found.onto(Snapshot.of([_name(key) for key in tensors], list(tensors.values())))


def _name(key: bytes) -> str:
    return key.decode(errors="backslashreplace").replace("/", ".")


class _Walk:
    """A `_Walk` follows every hard link, whereas HDF5's own visit enters a group only once."""

    def __init__(self, file: Region, path: str, found: PlainValues) -> None:
        self._file = file
        self._path = path
        self._found = found
        self._datasets: dict[bytes, Tensor] = {}
        self._links: dict[bytes, bytes | None] = {}
        """`_links` says where each soft link points. It has None for a link to another file."""
        self._entered: set[Any] = set()
        self._repeats = 0

    def tensors(self) -> dict[bytes, Tensor]:
        # Following a link could open any file on this machine.
        unfollowed = Undecodable(UNKNOWN, (), "it is a link to another file or to a group")
        tensors = dict(self._datasets)
        for key, target in self._links.items():
            tensors[key] = tensors.get(target or b"", unfollowed)
        return tensors

    def group(self, group: Any, key: bytes, ancestors: tuple[Any, ...]) -> None:
        h5py = _library()
        if group.id in ancestors:
            return  # All that it holds has a shorter name.
        links: list[tuple[bytes, int]] = []
        group.id.links.iterate(lambda name, link: links.append((name, link.type)), info=True)
        self._repeats += len(links) if group.id in self._entered else 0
        self._entered.add(group.id)
        if len(ancestors) > MAX_DEPTH or self._repeats > _MAX_REPEATS:
            raise TensorQLError(
                f"its groups are over {MAX_DEPTH} deep, or repeat over {_MAX_REPEATS:,} links"
            )
        check_count(len(self._datasets) + len(links))
        self._attributes(group, key)
        for name, link_type in links:
            inner = posixpath.join(key, name)
            if link_type == h5py.h5l.TYPE_SOFT:
                target = posixpath.join(b"/", key, group.id.links.get_val(name))
                self._links[inner] = posixpath.normpath(target).lstrip(b"/")
            elif link_type != h5py.h5l.TYPE_HARD:
                self._links[inner] = None
            elif isinstance(member := group[name], h5py.Group):
                self.group(member, inner, (*ancestors, group.id))
            else:
                self._attributes(member, inner)
                if isinstance(member, h5py.Dataset):
                    self._datasets[inner] = _tensor(member, self._file, inner, self._path)

    def _attributes(self, owner: Any, key: bytes) -> None:
        attributes = owner.attrs
        for attribute in attributes if len(attributes) else ():
            if attribute in _DIMENSION_SCALES:
                continue
            name = ".".join(filter(None, ["metadata", _name(key), str(attribute)]))
            try:
                described = attributes.get_id(attribute)
                small = prod(described.shape or ()) * described.dtype.itemsize <= MAX_DOCUMENT_BYTES
                value = attributes[attribute] if small else Skipped("it is too large for a plain value")
            except (OSError, TypeError, ValueError, RuntimeError):
                value = Skipped("it is an attribute that h5py cannot read")
            self._found.add(name, None if isinstance(value, _library().Empty) else value)


def _tensor(dataset: Any, file: Region, key: bytes, path: str) -> Tensor:
    h5py = _library()
    shape = dataset.shape
    if shape is None:
        return Undecodable(UNKNOWN, (), "it has no dataspace")
    try:
        dtype = dtype_of(dataset.dtype)
    except (TypeError, ValueError):
        return Undecodable(UNKNOWN, shape, "numpy has no type like its own")
    opaque = dataset.dtype.kind == "V" and not dataset.dtype.names and dtype is not UNKNOWN
    if opaque and dtype.itemsize == 2 and str(dataset.attrs.get("dtype")) == "bfloat16":
        dtype = dtype_named("bfloat16")
    if dtype is UNKNOWN:
        return Undecodable(dtype, shape, f"its type, {dataset.dtype}, is not supported")
    if dataset.is_virtual or dataset.external:
        return Undecodable(dtype, shape, "its values are in other files")
    properties = dataset.id.get_create_plist()
    filters = [properties.get_filter(number)[0] for number in range(properties.get_nfilters())]
    if lacking := [code for code in filters if not h5py.h5z.filter_avail(code)]:
        return Undecodable(dtype, shape, f"it needs the HDF5 filter {lacking[0]}")
    if filters and (problem := chunk_problem(dataset.chunks, dtype)):
        return Undecodable(dtype, shape, problem)
    standard = opaque or dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype, logical=True)
    if standard and dataset.id.get_storage_size() and (offset := dataset.id.get_offset()) is not None:
        data = file.part(offset, prod(shape) * dtype.itemsize)
        return ByteTensor(dtype, shape, data.blob, data.offset, big_endian=dataset.dtype.byteorder == ">")
    return Dataset(dtype, shape, file, key, path)


FORMAT = Format(
    "hdf5",
    "the datasets of an HDF5 file, Keras weights, or a .keras archive",
    probe,
    open_file,
    extra="formats",
    suffixes=(".h5", ".hdf5", ".keras"),
    cacheable=True,
)
