"""This reads GGUF files, whole or split.

The gguf library only decodes rare types: its reader maps too much.
"""

from __future__ import annotations

import re
from math import prod

import numpy as np

from tensorql.core.boxes import Shape
from tensorql.core.dtypes import FLOAT32, UNKNOWN, dtype_named
from tensorql.core.errors import TensorQLError, some_of
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import ByteTensor, Tensor, Undecodable
from tensorql.formats.gguf.metadata import read_metadata, read_name
from tensorql.formats.registry import Candidate, Format
from tensorql.formats.source import joined
from tensorql.io.limits import blaming, check_count, check_rank, checked_shape
from tensorql.io.region import Region, RegionReader
from tensorql.quantization.gguf.blocks import GgufBlocks, gguf_library
from tensorql.quantization.gguf.scales import with_scales_applied

MAGIC = b"GGUF"
_PLAIN = {0: "f32", 1: "f16", 24: "i8", 25: "i16", 26: "i32", 27: "i64", 28: "f64", 30: "bf16"}
_SPLIT_NAME = re.compile(r"(.*)-[0-9]{5}(-of-[0-9]{5}\.gguf)", re.IGNORECASE)


def open_file(candidate: Candidate) -> Snapshot:
    return with_scales_applied(_open_parts(candidate))  # A weight and its scale may be in different parts.


def _open_parts(candidate: Candidate) -> Snapshot:
    snapshot, numbers = _open_part(Region.whole(candidate.content))
    if (count := numbers.get("split.count", 1)) <= 1:
        return snapshot
    match = _SPLIT_NAME.fullmatch(candidate.location.name)
    if match is None or count > 99_999:
        raise TensorQLError(
            f"it is one of {count:,} parts, but is not named like NAME-00001-of-{count:05}.gguf"
        )
    names = [f"{match[1]}-{number:05}{match[2]}" for number in range(1, count + 1)]
    locations = {name: candidate.location.parent.child(name) for name in names}
    if absent := [name for name, location in locations.items() if not location.is_file()]:
        raise TensorQLError(f"{len(absent):,} of its {count:,} parts cannot be found: {some_of(absent)}")
    parts = {}
    for name, location in locations.items():
        with blaming(location):
            parts[name], its_numbers = _open_part(Region.whole(candidate.file(location)))
        numbers = {**its_numbers, **numbers}
    snapshot = joined(parts)
    if (expected := numbers.get("split.tensors.count", len(snapshot.catalog))) != len(snapshot.catalog):
        raise TensorQLError(f"its parts hold {len(snapshot.catalog):,} tensors, not {expected:,}")
    return snapshot


def _open_part(file: Region) -> tuple[Snapshot, dict[str, int]]:
    reader = RegionReader(file)
    if reader.take(4) != MAGIC:
        raise TensorQLError("it is not a GGUF file")
    if (version := reader.unsigned(4)) not in (2, 3):
        what = "big-endian GGUF" if version & 0xFFFF == 0 and version else f"GGUF version {version}"
        raise TensorQLError(f"it is {what}, which is not supported")
    n_tensors = reader.unsigned(8)
    n_keys = reader.unsigned(8)
    check_count(n_tensors)
    numbers, metadata = read_metadata(reader, n_keys)
    names = []
    entries = []
    for _ in range(n_tensors):
        names.append(read_name(reader))
        check_rank(ndim := reader.unsigned(4))
        sizes = [reader.unsigned(8) for _ in range(ndim)]
        entries.append((checked_shape(sizes[::-1]), reader.unsigned(4), reader.unsigned(8)))
    if (alignment := numbers.get("general.alignment", 32)).bit_count() != 1:
        raise TensorQLError(f"its alignment, {alignment}, is not a power of two")
    start = reader.position + -reader.position % alignment
    made = [_tensor(file, start + offset, shape, type_id) for shape, type_id, offset in entries]
    snapshot = Snapshot.of(names, [tensor for tensor, _ in made], storage=[storage for _, storage in made])
    return metadata.onto(snapshot), numbers


def _tensor(file: Region, offset: int, shape: Shape, type_id: int) -> tuple[Tensor, str | None]:
    if type_id in _PLAIN:
        dtype = dtype_named(_PLAIN[type_id])
        size = prod(shape) * dtype.itemsize
        return ByteTensor(dtype, shape, file.blob, file.part(offset if size else 0, size).offset), None
    gguf = gguf_library()
    if type_id not in gguf.GGML_QUANT_SIZES:
        return Undecodable(UNKNOWN, shape, f"the gguf library does not know its type, {type_id}"), str(
            type_id
        )
    quantization = gguf.GGMLQuantizationType(type_id)
    per_block, block_bytes = gguf.GGML_QUANT_SIZES[quantization]
    if not shape or shape[-1] % per_block:
        raise TensorQLError(f"the rows of a {quantization.name} tensor are not whole blocks")
    try:
        gguf.quants.dequantize(np.zeros((1, block_bytes), np.uint8), quantization)
    except NotImplementedError:
        problem = f"the gguf library cannot dequantise {quantization.name}"
        return Undecodable(FLOAT32, shape, problem), quantization.name
    data = file.part(offset, prod(shape) // per_block * block_bytes)
    return GgufBlocks(FLOAT32, shape, data, type_id), quantization.name


FORMAT = Format(
    "gguf",
    "a GGUF model, whole or split; quantised tensors read as float32",
    lambda candidate: candidate.head.startswith(MAGIC),
    open_file,
    extra="formats",
    suffixes=(".gguf",),
    cacheable=True,
)
