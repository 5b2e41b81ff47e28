"""Some formats keep a tensor as several boxes, which are joined here."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import prod

import numpy as np

from tensorql.core.boxes import Box, Shape, box_shape
from tensorql.core.dtypes import Array, DType
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.core.tensor import Tensor, Undecodable
from tensorql.core.units import format_size
from tensorql.io.limits import MAX_CHUNK_BYTES


@dataclass(frozen=True)
class ShardedTensor(Tensor):
    dtype: DType
    shape: Shape
    shards: tuple[tuple[Shape, Tensor], ...]

    def read(self, box: Box) -> Array:
        return assemble(box, self.dtype, self.shards)


def joined_shards(name: str, dtype: DType, shape: Shape, shards: Sequence[tuple[Shape, Tensor]]) -> Tensor:
    """Return a tensor from its pieces, each given with the position of its first element."""
    for origin, shard in shards:
        if any(at + part > whole for at, part, whole in zip(origin, shard.shape, shape, strict=True)):
            raise TensorQLError(f"a shard of '{name}' lies outside the tensor")
    if sum(shard.numel for _, shard in shards) < prod(shape):
        return Undecodable(dtype, shape, "some of its shards were not saved")
    return shards[0][1] if len(shards) == 1 else ShardedTensor(dtype, shape, tuple(shards))


def assemble(box: Box, dtype: DType, pieces: Iterable[tuple[Shape, Tensor]]) -> Array:
    """Return the values in `box`, from pieces given with the position of their first element."""
    touched = []
    for origin, piece in pieces:
        common = [
            slice(max(part.start, at), min(part.stop, at + size))
            for part, at, size in zip(box, origin, piece.shape)
        ]
        if all(part.start < part.stop for part in common):
            touched.append((_shifted(common, [part.start for part in box]), piece, _shifted(common, origin)))
    shape = box_shape(box)
    if len(touched) == 1 and box_shape(touched[0][0]) == shape:
        return touched[0][1].read(touched[0][2])
    values = np.empty(shape, dtype.storage)
    filled = np.zeros(shape, bool)
    for target, piece, source in touched:
        values[target] = piece.read(source)
        filled[target] = True
    if not filled.all():
        raise TensorQLError("the pieces of a tensor leave a gap")
    return values


def chunk_problem(chunk: Iterable[int], dtype: DType) -> str | None:
    """Return why a library should not be asked to decompress chunks of this shape."""
    if (size := prod(chunk) * dtype.itemsize) <= MAX_CHUNK_BYTES:
        return None
    return f"each chunk decompresses to {format_size(size)}; the limit is {format_size(MAX_CHUNK_BYTES)}"


def _shifted(box: Iterable[slice], origin: Iterable[int]) -> Box:
    return tuple(slice(part.start - at, part.stop - at) for part, at in zip(box, origin))
