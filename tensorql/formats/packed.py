"""Elements of 2, 4 or 6 bits, packed into bytes with the lowest bits first."""

from __future__ import annotations

from dataclasses import dataclass
from math import lcm, prod

import numpy as np

from tensorql.core.blob import Blob
from tensorql.core.boxes import Shape
from tensorql.core.dtypes import Array, DType, dtype_named
from tensorql.core.tensor import ByteTensor, FlatTensor, Tensor


@dataclass(frozen=True)
class PackedTensor(FlatTensor):
    dtype: DType
    shape: Shape
    packed: Tensor
    """The bytes."""

    def read_flat(self, start: int, stop: int) -> Array:
        bits = self.dtype.bits
        per_group, group_bytes = _group(bits)
        first = start // per_group
        last = -(-stop // per_group)
        data = self.packed.read_flat(first * group_bytes, min(last * group_bytes, self.packed.numel))
        words: Array = data.view(np.uint8)
        if group_bytes > 1:
            triples = np.pad(words, (0, -len(words) % 3)).reshape(-1, 3).astype(np.uint32)
            words = triples[:, 0] | triples[:, 1] << 8 | triples[:, 2] << 16
        codes = np.empty((len(words), per_group), np.uint8)
        for position in range(per_group):
            codes[:, position] = words >> (position * bits) & ((1 << bits) - 1)
        values = codes.reshape(-1)[start - first * per_group : stop - first * per_group]
        if self.dtype.storage == np.int8:
            return (values << (8 - bits)).view(np.int8) >> (8 - bits)
        return values


def packed_size(dtype: DType, numel: int) -> int:
    return -(-numel * dtype.bits // 8)


def tensor_in(blob: Blob, offset: int, dtype: DType, shape: Shape) -> Tensor:
    """Little-endian C-order values, packed if their type is narrower than a byte."""
    if dtype.bits >= 8:
        return ByteTensor(dtype, shape, blob, offset)
    packed = ByteTensor(dtype_named("uint8"), (packed_size(dtype, prod(shape)),), blob, offset)
    return PackedTensor(dtype, shape, packed)


def pack(values: Array, bits: int) -> Array:
    """The bytes of one-byte values that make up a whole number of bytes once packed."""
    per_group, group_bytes = _group(bits)
    codes = values.view(np.uint8).reshape(-1, per_group) & ((1 << bits) - 1)
    words = np.zeros(len(codes), "<u4")
    for position in range(per_group):
        words |= codes[:, position].astype(np.uint32) << (position * bits)
    return np.ascontiguousarray(words.view(np.uint8).reshape(-1, 4)[:, :group_bytes]).reshape(-1)


def _group(bits: int) -> tuple[int, int]:
    """The fewest elements that fill whole bytes, and those bytes."""
    return lcm(bits, 8) // bits, lcm(bits, 8) // 8
