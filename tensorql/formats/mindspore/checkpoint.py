"""This reads MindSpore's .ckpt files. The numbers are the field numbers of its checkpoint.proto."""

from __future__ import annotations

from contextlib import suppress
from itertools import groupby, islice
from math import prod

import numpy as np

from tensorql.core.dtypes import DTYPES, UNKNOWN
from tensorql.core.errors import TensorQLError
from tensorql.core.snapshot import Snapshot
from tensorql.core.tensor import ByteTensor, Tensor, Undecodable
from tensorql.formats.plain import PlainValues
from tensorql.formats.protobuf import BYTES, Field, Wire
from tensorql.formats.registry import Candidate, Format
from tensorql.io.limits import check_count, checked_shape
from tensorql.io.region import Region

_VALUE = 1
_TAG = 1
_TENSOR = 2
_MAP_TENSOR = 3
_DIMS = 1
_TYPE = 2
_CONTENT = 3
_CHECKSUM = b"crc_num"
_CHECKSUM_BYTES = 17
_TYPES = {dtype.name: dtype for dtype in DTYPES if dtype.numeric and dtype.bits >= 8}
_TEXT = "str"

Message = dict[int, list[Field]]


def probe(candidate: Candidate) -> bool:
    """There is no magic number, so this goes by the first value: a name, then a tensor with a type."""
    if not candidate.head.startswith(b"\x0a"):
        return False
    with suppress(TensorQLError):
        wire = Wire(Region.whole(candidate.content))
        inside = list(islice(wire.fields(next(wire.fields())), 2))
        if [(field.number, field.wire_type) for field in inside] == [(_TAG, BYTES), (_MAP_TENSOR, BYTES)]:
            return candidate.location.name.endswith(".ckpt")
        if [(field.number, field.wire_type) for field in inside] == [(_TAG, BYTES), (_TENSOR, BYTES)]:
            typed = next((one for one in islice(wire.fields(inside[1]), 64) if one.number != _DIMS), None)
            if typed is not None and (typed.number, typed.wire_type) == (_TYPE, BYTES):
                return wire.text([typed]).lower() in (*_TYPES, _TEXT, "int4")
    return False


def open_file(candidate: Candidate) -> Snapshot:
    file = Region.whole(candidate.content)
    if file.size > _CHECKSUM_BYTES and file.part(file.size - _CHECKSUM_BYTES, 7).head(7) == _CHECKSUM:
        file = file.part(0, file.size - _CHECKSUM_BYTES)
    wire = Wire(file)
    names = []
    tensors = []
    found = PlainValues()
    fields = wire.grouped()
    if set(fields) != {_VALUE}:
        raise TensorQLError("it is damaged: it holds something other than named values")
    check_count(len(fields[_VALUE]))
    # A large tensor is saved as consecutive values of one name.
    for name, group in groupby(map(wire.grouped, fields[_VALUE]), lambda value: wire.text(value.get(_TAG))):
        values = list(group)
        slices = [wire.grouped(value[_TENSOR][-1]) for value in values if _TENSOR in value]
        if len(slices) < len(values):
            tensor: Tensor = Undecodable(UNKNOWN, (), "it is a MapParameter, which is not supported")
        elif wire.text(slices[0].get(_TYPE)) == _TEXT:
            found.add(name, _content(wire, slices).read(f"'{name}'").decode("utf-32-le").rstrip("\0"))
            continue
        else:
            tensor = _tensor(wire, name, slices)
        names.append(name)
        tensors.append(tensor)
    return found.onto(Snapshot.of(names, tensors))


def _content(wire: Wire, slices: list[Message]) -> Region:
    return Region.joining([wire.content(part[_CONTENT][-1]) for part in slices])


def _tensor(wire: Wire, name: str, slices: list[Message]) -> Tensor:
    type_name = wire.text(slices[0].get(_TYPE))
    data = _content(wire, slices)
    shape = checked_shape(wire.integers(slices[0].get(_DIMS, []), np.int64)[:1000].tolist())
    shape = () if shape == (0,) and data.size else shape  # How it writes a scalar.
    if (dtype := _TYPES.get(type_name.lower())) is None:
        return Undecodable(UNKNOWN, shape, f"its type, {type_name[:60]}, is not supported")
    if prod(shape) * dtype.itemsize != data.size:
        raise TensorQLError(f"'{name}' has {data.size:,} bytes, which does not fit {dtype} {list(shape)}")
    return ByteTensor(dtype, shape, data.blob, data.offset)


FORMAT = Format(
    "mindspore-ckpt",
    "a checkpoint of mindspore.save_checkpoint",
    probe,
    open_file,
    cacheable=True,
)
