"""This reads plain zarr arrays and groups, v2 and v3. Uncompressed chunks are read without the library."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Hashable, Iterator
from dataclasses import field
from itertools import product
from math import prod
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from tensorql.core.blob import Blob
from tensorql.core.boxes import Box, Shape, box_shape, c_strides
from tensorql.core.dtypes import DTYPES, UNKNOWN, Array, DType, to_storage
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import ByteTensor, Tensor, Undecodable
from tensorql.formats import npy
from tensorql.formats.chunked import assemble, chunk_problem
from tensorql.formats.nested import MAX_DEPTH
from tensorql.formats.plain import PlainValues
from tensorql.formats.registry import Candidate, Format
from tensorql.formats.side_files import is_litter
from tensorql.formats.unread import unread_file
from tensorql.io.limits import blaming, checked_shape, read_json
from tensorql.io.local_file import LocalFile
from tensorql.io.location import Location
from tensorql.io.remote import RemoteFile, RemoteFileSystem

V3 = "zarr.json"
_V2_ARRAY = ".zarray"
_V2_GROUP = ".zgroup"
_V2_ATTRIBUTES = ".zattrs"
_NODE_FILES = (V3, _V2_ARRAY, _V2_GROUP, _V2_ATTRIBUTES, ".zmetadata")
_CHUNK_NAME = re.compile(r"(c|[0-9]+)(\.[0-9]+)*")
EXPORT_KEY = "tensorql"
"""Under this attribute, export keeps an array's `name`, `dtype` and `seq`. Export writes every chunk."""

_BY_NAME = {dtype.name: dtype for dtype in DTYPES if dtype is not UNKNOWN}
# Some codecs, such as numcodecs' pickle, would run code from the file.
_SAFE_CODECS = """bytes transpose sharding_indexed blosc zstd zlib gzip lz4 bz2 lzma delta shuffle astype
    quantize fixedscaleoffset bitround packbits crc32 crc32c adler32 fletcher32 jenkins_lookup3 pcodec zfpy"""


@dataclass(frozen=True)
class ChunkFiles:
    folder: Location
    complete: bool
    """`complete` says that every chunk was written, so that an absent one is damage, not the fill value."""
    blosc: bool
    stamps: Array = field(compare=False, repr=False)
    """`stamps` holds sorted hashes: of the key of each file that was there on opening, and of its key and
    version.
    """

    def get(self, key: str) -> Blob | None:
        location = self.folder.child(key)
        blob = location.blob() if location.is_file() else None
        if blob is None and (self.complete or not self.folder.is_folder()):
            raise TensorQLError(f"its chunk '{key}' is missing")
        # zarr deletes a chunk that comes to hold the fill value.
        if self._had(key, None) if blob is None else not self._had(key, _stamp(blob)):
            raise TensorQLError(f"'{location}' changed while it was being read")
        if blob is None:
            return None
        # blosc trusts the length in its header, and would read past the end of a truncated chunk.
        if self.blosc and int.from_bytes(blob.read(12, 4), "little") != blob.size:
            raise TensorQLError(f"its chunk '{key}' is truncated or damaged")
        return blob

    def _had(self, key: str, stamp: object) -> bool:
        at = np.searchsorted(self.stamps, wanted := _hashed(key, stamp))
        return bool(at < len(self.stamps) and self.stamps[at] == wanted)


@dataclass(frozen=True)
class DecodedArray(Tensor):
    """Read by the zarr library."""

    dtype: DType
    shape: Shape
    files: ChunkFiles
    metadata: str

    def read(self, box: Box) -> Array:
        if 0 in box_shape(box):
            return np.empty(box_shape(box), self.dtype.storage)
        from tensorql.formats.zarr.chunk_store import open_array

        with blaming(self.files.folder):
            values = np.asarray(open_array(self.files.get, json.loads(self.metadata))[box])
        return to_storage(values).view(self.dtype.storage)


@dataclass(frozen=True)
class RawArray(Tensor):
    """A `RawArray` is uncompressed. `library` reads the boxes in which a chunk is absent."""

    dtype: DType
    shape: Shape
    library: DecodedArray
    chunk: Shape
    key_prefix: tuple[str, ...]
    separator: str
    fortran: bool
    big_endian: bool

    def piece(self, cell: Shape) -> Tensor | None:
        key = self.separator.join([*self.key_prefix, *map(str, cell)]) or "0"
        if (blob := self.library.files.get(key)) is None:
            return None
        if blob.size != prod(self.chunk) * self.dtype.itemsize:
            raise TensorQLError(f"its chunk '{key}' is truncated or damaged")
        strides = c_strides(self.chunk[::-1])[::-1] if self.fortran else None
        return ByteTensor(self.dtype, self.chunk, blob, 0, strides, self.big_endian)

    def read(self, box: Box) -> Array:
        spans = [range(part.start // side, -(-part.stop // side)) for part, side in zip(box, self.chunk)]
        with blaming(self.library.files.folder):
            pieces = []
            for cell in product(*spans):
                if (piece := self.piece(cell)) is None:
                    return self.library.read(box)
                pieces.append((tuple(at * side for at, side in zip(cell, self.chunk)), piece))
            return assemble(box, self.dtype, pieces)


def probe(candidate: Candidate) -> bool:
    return any(candidate.entries.get(name) is False for name in (V3, _V2_ARRAY, _V2_GROUP))


def open_folder(candidate: Candidate) -> Snapshot:
    names = []
    tensors = []
    order = []
    found = PlainValues()
    for path, folder, metadata in _arrays(candidate, (), found):
        with blaming(folder):
            exported = metadata.get("attributes", {}).get(EXPORT_KEY)
            exported = exported if isinstance(exported, dict) else {}
            names.append(str(exported.get("name", ".".join(path) or candidate.stem)))
            tensors.append(_tensor(folder, metadata, exported))
            order.append(exported.get("seq"))
    ordered = all(type(at) is int and at >= 0 for at in order)
    return found.onto(Snapshot.of(names, tensors, seq=order if ordered else None))


def _arrays(
    folder: Candidate, path: tuple[str, ...], found: PlainValues
) -> Iterator[tuple[tuple[str, ...], Location, Any]]:
    if len(path) > MAX_DEPTH // 4:
        raise TensorQLError("its groups are nested too deeply, or it holds a link to itself")
    described = next((name for name in (V3, _V2_ARRAY) if name in folder.entries), None)
    with blaming(folder.location):
        metadata = read_json(folder.location.child(described).blob(), described) if described else {}
        is_array = described == _V2_ARRAY or metadata.get("node_type") == "array"
        _account_for(folder, path, metadata, is_array, found)
        if is_array:
            yield path, folder.location, metadata
            return
        listed = metadata.get("attributes", {}).get(EXPORT_KEY, {})
    if not isinstance(listed, dict) or (listed and "arrays" not in listed):
        hint = "open it with --store, or tql.connect(path), and name a snapshot"
        raise TensorQLError("it is a TensorQL store, not a plain zarr group", hints=[hint])
    inside = [name for name, is_folder in folder.entries.items() if is_folder]
    arrays = [array for name in inside for array in _arrays(folder.child(name), (*path, name), found)]
    if len(arrays) < listed.get("arrays", 0):
        raise TensorQLError(f"it was exported with {listed['arrays']:,} arrays, and has {len(arrays):,} left")
    yield from arrays


def _account_for(
    folder: Candidate, path: tuple[str, ...], metadata: Any, is_array: bool, found: PlainValues
) -> None:
    """Record a node's attributes, and whatever else lies in its folder."""
    attributes = metadata.get("attributes", {})
    if folder.entries.get(_V2_ATTRIBUTES) is False:
        attributes = read_json(folder.location.child(_V2_ATTRIBUTES).blob(), _V2_ATTRIBUTES)
    found.add(
        ".".join(("metadata", *path)), {key: attributes[key] for key in attributes if key != EXPORT_KEY}
    )
    for name, is_folder in folder.entries.items():
        expected = _CHUNK_NAME.fullmatch(name) if is_array else is_folder
        if not (expected or name in _NODE_FILES or is_litter(name)):
            part = unread_file("it is no part of a zarr array", folder.location.child(name))
            found.unread["/".join((*path, name))] = part


def _tensor(folder: Location, metadata: dict[str, Any], exported: dict[str, Any]) -> Tensor:
    shape = checked_shape(metadata["shape"])
    v3 = metadata["zarr_format"] == 3
    type_key = "data_type" if v3 else "dtype"
    spelled = str(metadata[type_key])
    stored = _BY_NAME.get(spelled) or npy.TYPES.get(spelled.lstrip("<>|"))
    dtype = _BY_NAME.get(str(exported.get("dtype")), stored)
    if stored is None or dtype is None or stored.bits < 8 or stored.itemsize != dtype.itemsize:
        return Undecodable(UNKNOWN, shape, f"its type, {spelled[:60]}, is not supported")
    if not stored.native:  # As tensorstore writes bfloat16 and float8, which zarr does not know.
        bits = stored.storage.name if v3 else stored.storage.str
        metadata = {**metadata, type_key: bits, "fill_value": _fill_bits(metadata["fill_value"], stored)}
    codecs, chunk, decoded_chunk = _layout(metadata, v3)
    names = [str(codec.get("name", codec.get("id"))).removeprefix("numcodecs.") for codec in codecs]
    if refused := [name for name in names if name not in _SAFE_CODECS.split()]:
        return Undecodable(dtype, shape, f"its codec, {refused[0]}, is not supported")
    if len(chunk) != len(shape) or (0 in chunk and 0 not in shape):
        raise TensorQLError(f"its chunks, {list(chunk)}, do not fit its shape")
    blosc = names[-1:] == ["blosc"] and "sharding_indexed" not in names
    files = ChunkFiles(folder, bool(exported), blosc, _stamps(folder))
    library = DecodedArray(
        dtype, shape, files, json.dumps({**metadata, "attributes": {}} if v3 else metadata)
    )
    if names != (["bytes"] if v3 else []) or metadata.get("storage_transformers") or not prod(shape):
        problem = chunk_problem(decoded_chunk, dtype)
        return Undecodable(dtype, shape, problem) if problem else library
    if v3:
        encoding = metadata["chunk_key_encoding"]
        default = encoding["name"] == "default"
        separator = encoding.get("configuration", {}).get("separator", "/" if default else ".")
        big_endian = codecs[0].get("configuration", {}).get("endian") == "big"
    else:
        default = False
        separator = metadata.get("dimension_separator") or "."
        big_endian = spelled[0] == ">"
    fortran = not v3 and metadata["order"] == "F" and len(shape) > 1
    raw = RawArray(dtype, shape, library, chunk, ("c",) if default else (), separator, fortran, big_endian)
    return (raw.piece((0,) * len(shape)) if chunk == shape else None) or raw


def _layout(metadata: dict[str, Any], v3: bool) -> tuple[list[dict[str, Any]], Shape, Shape]:
    """Return every codec, the shape of a chunk file, and the shape of what is decompressed at once."""
    if not v3:
        codecs = [*(metadata.get("filters") or ()), *filter(None, [metadata.get("compressor")])]
        return codecs, checked_shape(metadata["chunks"]), checked_shape(metadata["chunks"])
    chunk = checked_shape(metadata["chunk_grid"]["configuration"]["chunk_shape"])
    inner = chunk
    codecs = list(metadata["codecs"])
    for codec in codecs:  # The list grows while it is walked.
        if codec["name"] == "sharding_indexed":
            sharding = codec["configuration"]
            inner = checked_shape(sharding["chunk_shape"]) if len(codecs) == 1 else inner
            codecs += [*sharding["codecs"], *sharding.get("index_codecs", ())]
    return codecs, chunk, inner


def _fill_bits(fill: Any, dtype: DType) -> int:
    if isinstance(fill, str) and fill.startswith("0x"):
        return int(fill, 16)
    return int(dtype.encode(np.array(float(fill or 0))))


def _stamps(folder: Location) -> Array:
    if isinstance(folder.filesystem, RemoteFileSystem):
        stamps = folder.filesystem.stamps(folder.path)
    else:
        walk = os.walk(folder.path, followlinks=True)
        files = (os.path.join(parent, name) for parent, _, names in walk for name in names)
        stamps = {os.path.relpath(file, folder.path): _stamp(LocalFile.at(file)) for file in files}
    return np.sort(np.array([_hashed(key, one) for key in stamps for one in (None, stamps[key])], np.uint64))


def _stamp(blob: Blob) -> Hashable:
    if isinstance(blob, LocalFile):
        return blob.size, blob.version
    assert isinstance(blob, RemoteFile)
    return blob.stamp


def _hashed(key: str, stamp: object) -> np.uint64:
    return np.uint64(xxh3_64_intdigest(ascii((key, stamp)).encode()))


FORMAT = Format("zarr", "a plain zarr array or group, v2 or v3", probe, open_folder)
