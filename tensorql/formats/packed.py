"""Elements of 2, 4 or 6 bits are packed into bytes with the lowest bits first."""

from __future__ import annotations

from math import lcm, prod

import numpy as np

from tensorql.core.blob import Blob
from tensorql.core.boxes import Shape
from tensorql.core.dtypes import Array, DType, dtype_named
from tensorql.core.records import dataclass
from tensorql.core.tensor import ByteTensor, FlatTensor, Tensor
from tensorql.quantization.codes import as_stored, split_bytes


@dataclass(frozen=True)
class PackedTensor(FlatTensor):
    dtype: DType
    shape: Shape
    packed: Tensor
    """`packed` holds the bytes."""

    def read_flat(self, start: int, stop: int) -> Array:
        bits = self.dtype.bits
        first = start // 8  # Eight elements take `bits` bytes.
        last = -(-stop // 8)
        data = self.packed.read_flat(first * bits, min(last * bits, self.packed.numel)).view(np.uint8)
        if lacking := (last - first) * bits - len(data):
            data = np.pad(data, (0, lacking))
        codes = split_bytes(data, bits)[start - 8 * first : stop - 8 * first]
        return as_stored(codes, bits, self.dtype)


def packed_size(dtype: DType, numel: int) -> int:
    return -(-numel * dtype.bits // 8)


def tensor_in(blob: Blob, offset: int, dtype: DType, shape: Shape) -> Tensor:
    """Return little-endian C-order values, packed if their type is narrower than a byte."""
    if dtype.bits >= 8:
        return ByteTensor(dtype, shape, blob, offset)
    packed = ByteTensor(dtype_named("uint8"), (packed_size(dtype, prod(shape)),), blob, offset)
    return PackedTensor(dtype, shape, packed)


def pack(values: Array, bits: int) -> Array:
    """Return the bytes of one-byte values that make up a whole number of bytes once packed."""
    per_group, group_bytes = _group(bits)
    codes = values.view(np.uint8).reshape(-1, per_group) & ((1 << bits) - 1)
    words = np.zeros(len(codes), "<u4")
    for position in range(per_group):
        words |= codes[:, position].astype(np.uint32) << (position * bits)
    return np.ascontiguousarray(words.view(np.uint8).reshape(-1, 4)[:, :group_bytes]).reshape(-1)


def _group(bits: int) -> tuple[int, int]:
    """Return the fewest elements that fill whole bytes, and those bytes."""
    return lcm(bits, 8) // bits, lcm(bits, 8) // 8
