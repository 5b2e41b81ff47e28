"""This reads ONNX's TensorProto. The numbers are the field numbers of onnx.proto."""

from __future__ import annotations

from functools import cache
from math import prod

from tensorql.core.boxes import Shape
from tensorql.core.dtypes import UNKNOWN, DType, dtype_named
from tensorql.core.errors import TensorQLError
from tensorql.core.tensor import ArrayTensor, Tensor, Undecodable
from tensorql.formats.packed import PackedTensor, packed_size, tensor_in
from tensorql.formats.protobuf import BYTES, FIXED32, FIXED64, VARINT, Field, Message, Wire
from tensorql.formats.registry import Candidate
from tensorql.io.limits import blaming, checked_shape
from tensorql.io.region import Region

_TYPE_NAMES = """unknown f32 u8 i8 u16 i16 i32 i64 unknown bool f16 f64 u32 u64 c64 c128 bf16 float8_e4m3fn
    float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz u4 i4 float4_e2m1fn float8_e8m0fnu uint2 int2 float6_e2m3fn
    float6_e3m2fn"""
_TYPES = dict(enumerate(map(dtype_named, _TYPE_NAMES.split())))
TEXT_TYPE = 8

DIMS = 1
DATA_TYPE = 2
STRING_DATA = 6
NAME = 8
_SEGMENT = 3
_RAW_DATA = 9
_EXTERNAL_DATA = 13
_DATA_LOCATION = 14
_FIXED_DATA = (4, 10)
_VARINT_DATA = (5, 7, 11)

TENSOR_SCHEMA = (
    {n: {VARINT, BYTES} for n in (DIMS, *_VARINT_DATA)}
    | {DATA_TYPE: {VARINT}, _DATA_LOCATION: {VARINT}, 4: {FIXED32, BYTES}, 10: {FIXED64, BYTES}}
    | {n: {BYTES} for n in (STRING_DATA, NAME, _RAW_DATA, 12, _EXTERNAL_DATA, 16)}
)
"""`TENSOR_SCHEMA` holds the wire types that each field may have."""


def type_name(code: int) -> str:
    if code == TEXT_TYPE:
        return "text"
    dtype = _TYPES.get(code, UNKNOWN)
    return f"type {code}" if dtype is UNKNOWN else dtype.name


class TensorReader:
    """A `TensorReader` locates the values of the tensors in one file, and in the external data beside it."""

    def __init__(self, candidate: Candidate) -> None:
        self.wire = Wire(Region.whole(candidate.content))
        self._folder = candidate.location.parent
        self._data_file = cache(lambda location: Region.whole(candidate.file(location)))

    def shape(self, dims: list[Field]) -> Shape:
        return checked_shape(self.wire.integer_list(dims)[:1000])

    def tensor(self, fields: Message, name: str) -> Tensor:
        """Return the tensor that `fields` describe. `name` is for errors."""
        shape = self.shape(fields.get(DIMS, []))
        code = self.wire.integer(fields.get(DATA_TYPE))
        dtype = _TYPES.get(code, UNKNOWN)
        if code == TEXT_TYPE:
            return Undecodable(dtype, shape, "it holds text")
        if dtype is UNKNOWN or _SEGMENT in fields:
            return Undecodable(dtype, shape, f"it has the type {code} or segments, which are not supported")
        if self.wire.integer(fields.get(_DATA_LOCATION)):
            data = self._external(fields.get(_EXTERNAL_DATA, []), packed_size(dtype, prod(shape)))
        elif _RAW_DATA in fields:
            data = self.wire.content(fields[_RAW_DATA][-1])
        elif varints := [field for number in _VARINT_DATA for field in fields.get(number, ())]:
            return self._from_varints(varints, dtype, shape, name)
        else:
            data = self.wire.joined([field for number in _FIXED_DATA for field in fields.get(number, ())])
        return fitted(data, dtype, shape, name)

    def _from_varints(self, fields: list[Field], dtype: DType, shape: Shape, name: str) -> Tensor:
        """Each integer is an element's bits, or a byte of packed 2-bit or 4-bit elements."""
        values = self.wire.integers(fields, f"u{min(dtype.itemsize, 8)}")
        packed = dtype.bits in (2, 4)
        if values.nbytes != (packed_size(dtype, prod(shape)) if packed else prod(shape) * dtype.itemsize):
            raise TensorQLError(f"'{name}' has {len(values):,} values, which does not fit {list(shape)}")
        if packed:
            return PackedTensor(dtype, shape, ArrayTensor(dtype_named("uint8"), values.shape, values))
        values = values & 0x3F if dtype.bits == 6 else values
        return ArrayTensor(dtype, shape, values.view(dtype.storage).reshape(shape))

    def _external(self, entries: list[Field], size: int) -> Region:
        place = self.wire.pairs(entries)
        location = self._folder.child(place.get("location", ""))
        offset = int(place.get("offset") or 0)
        length = int(place.get("length") or size)
        with blaming(location):
            return self._data_file(location).part(offset, length)


def fitted(data: Region, dtype: DType, shape: Shape, name: str) -> Tensor:
    if data.size != packed_size(dtype, prod(shape)):
        raise TensorQLError(f"'{name}' has {data.size:,} bytes, which does not fit {dtype} {list(shape)}")
    return tensor_in(data.blob, data.offset, dtype, shape)
