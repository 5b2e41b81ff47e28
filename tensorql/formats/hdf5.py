"""HDF5 files and Keras weights. h5py finds the datasets; contiguous ones are then read without it."""

from __future__ import annotations

import posixpath
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from tensorql.core.blob import reading
from tensorql.core.boxes import Box, Shape, box_shape
from tensorql.core.dtypes import UNKNOWN, Array, DType, dtype_named, dtype_of
from tensorql.core.errors import require
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import ByteTensor, Tensor, Undecodable
from tensorql.formats.chunked import chunk_problem
from tensorql.formats.registry import Candidate, Format
from tensorql.io.limits import blaming, check_count
from tensorql.io.region import Region
from tensorql.io.zips import has_member, zip_members

MAGIC = b"\x89HDF\r\n\x1a\n"
_KERAS_WEIGHTS = "model.weights.h5"


def _library() -> Any:
    return require("h5py", "formats", "reading HDF5")


@dataclass(frozen=True)
class Dataset(Tensor):
    """Chunked or compact. h5py's handles do not pickle, so each read opens the file."""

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


def _is_hdf5(head: bytes) -> bool:
    return any(head.startswith(MAGIC, offset) for offset in (0, 512, 1024, 2048))


def probe(candidate: Candidate) -> bool:
    if candidate.blob is None:
        return False
    archive = Region.whole(candidate.blob)
    return _is_hdf5(candidate.head) or has_member(archive, candidate.head, _KERAS_WEIGHTS.__eq__)


def open_file(candidate: Candidate) -> Snapshot:
    h5py, path, file = _library(), candidate.location.path, Region.whole(candidate.content)
    if not _is_hdf5(candidate.head):
        file = zip_members(file, path, candidate.resources)[_KERAS_WEIGHTS]
    tensors: dict[bytes, Tensor] = {}
    with h5py.File(file.stream(), "r") as opened:
        links: list[tuple[bytes, int]] = []
        opened.id.links.visit(lambda key, link: links.append((key, link.type)), info=True)
        check_count(len(links))
        for key in (key for key, link_type in links if link_type == h5py.h5l.TYPE_HARD):
            if isinstance(found := opened[key], h5py.Dataset):
                tensors[key] = _tensor(found, file, key, path)
        # Following a link could open any file on this machine.
        unfollowed = Undecodable(UNKNOWN, (), "it is a link to another file or to a group")
        for key, link_type in links:
            if link_type == h5py.h5l.TYPE_SOFT:
                target = posixpath.join(b"/", posixpath.dirname(key), opened.id.links.get_val(key))
                tensors[key] = tensors.get(posixpath.normpath(target).lstrip(b"/"), unfollowed)
            elif link_type != h5py.h5l.TYPE_HARD:
                tensors[key] = unfollowed
    names = [key.decode(errors="backslashreplace").replace("/", ".") for key in tensors]
    return Snapshot.of(names, list(tensors.values()))


def _tensor(dataset: Any, file: Region, key: bytes, path: str) -> Tensor:
    h5py, shape = _library(), dataset.shape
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
