"""The form that every scheme takes once its codes are unpacked: `(value - zero) * scale + bias`."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

import numpy as np

from tensorql.core.boxes import Box, Shape, box_shape, grid_shape, whole
from tensorql.core.dtypes import FLOAT32, Array, DType
from tensorql.core.errors import TensorQLError
from tensorql.core.tensor import Tensor
from tensorql.quantization import compiled

Factor = Tensor | float
"""A tensor has one value, or one for each block."""

_SHORTEST_RUN = 8


@dataclass(frozen=True, eq=False)
class ScaledCodes(Tensor):
    """Computed in float32."""

    dtype: DType
    shape: Shape
    codes: Tensor
    block: Shape
    """The sides of the blocks that share their factors. The last block of an axis may be partial."""
    scale: Factor
    zero: Factor = 0.0
    bias: Factor = -0.0  # The one number whose addition changes no value, not even the sign of a zero.
    table: Tensor | None = None
    """The value of each one-byte code, if that is not the code itself."""
    groups: Tensor | None = None
    """For each position on the last axis its block, if the blocks are not consecutive runs."""
    storage: str | None = None
    """For that column, where a reader decodes with no step."""

    def read(self, box: Box) -> Array:
        sizes = box_shape(box)
        if 0 in sizes:
            return np.empty(sizes, np.float32)
        *outer, columns = self._blocks(box)
        grid = grid_shape(self.shape, self.block)
        cover = tuple(slice(int(at.min()), int(at.max()) + 1) for at in (*outer, columns))
        factors = [_values(factor, cover, grid) for factor in (self.zero, self.scale, self.bias)]
        rows = np.zeros(1, np.int64)  # For each row of codes, its row of the factors.
        for blocks, part in zip(outer, cover):
            rows = (rows[:, None] * (part.stop - part.start) + (blocks - part.start)).reshape(-1)
        codes, columns = self.codes.read(box).reshape(len(rows), -1), columns - cover[-1].start
        if codes.itemsize == 1 and compiled.is_worthwhile(codes.size):
            return self._compiled(codes, factors, rows, columns).reshape(sizes)
        values = self._table()[codes.view(np.uint8)] if self.table else self.codes.dtype.decode(codes)
        values = values.astype(np.float32)
        with np.errstate(all="ignore"):
            for operation, factor in zip((np.subtract, np.multiply, np.add), factors):
                spread = factor[rows].take(columns, 1) if any(factor.strides) else factor[0, 0]
                operation(values, spread, out=values)
        return values.reshape(sizes)

    def _blocks(self, box: Box) -> list[Array]:
        """For each axis, the block of each position in the box."""
        blocks: list[Array] = [
            np.arange(part.start, part.stop) // side for part, side in zip(box, self.block)
        ]
        if self.groups is not None:
            blocks[-1] = self.groups.read(box[-1:]).astype(np.int64)
            n_groups = grid_shape(self.shape, self.block)[-1]
            if not 0 <= blocks[-1].min() <= blocks[-1].max() < n_groups:
                raise TensorQLError(f"a group index is outside the {n_groups:,} groups that there are")
        return blocks

    def _table(self) -> Array:
        if self.table is None:
            dtype = self.codes.dtype
            return dtype.decode(np.arange(256, dtype=np.uint8).view(dtype.storage)).astype(np.float32)
        values = self.table.dtype.decode(self.table.read(whole(self.table.shape))).astype(np.float32)
        return np.pad(values, (0, 256 - len(values)), constant_values=np.nan)

    def _compiled(self, codes: Array, factors: list[Array], rows: Array, columns: Array) -> Array:
        from tensorql.quantization import kernels

        steps = np.diff(columns)
        edges = np.concatenate([[0], np.flatnonzero(steps) + 1, [len(columns)]])
        in_runs = len(edges) * _SHORTEST_RUN <= len(columns) and 0 <= steps.min() <= steps.max() <= 1
        values = np.empty(codes.shape, np.float32)
        arrays = map(compiled.frozen, (codes.view(np.uint8), self._table(), *factors))
        if in_runs:
            kernels.scale_runs(*arrays, rows, edges, values)
        else:
            kernels.scale_columns(*arrays, rows, columns, values)
        return values


def _values(factor: Factor, cover: Box, grid: Shape) -> Array:
    """A matrix with a value for each block in `cover`."""
    sizes = box_shape(cover)
    if isinstance(factor, Tensor):
        parts = (part for part, size in zip(cover, grid) if size > 1)
        stored = factor.read(tuple(next(parts) if size > 1 else slice(0, 1) for size in factor.shape))
        with np.errstate(all="ignore"):
            values = factor.dtype.decode(stored).astype(np.float32, order="C", copy=False)
    else:
        values = np.array(factor, np.float32)
    matrix = prod(sizes[:-1]), sizes[-1]
    return values.reshape(matrix) if values.size > 1 else np.broadcast_to(values.reshape(()), matrix)


def scaled(
    codes: Tensor,
    block: Shape,
    scale: Factor,
    zero: Factor = 0.0,
    bias: Factor = -0.0,
    table: Tensor | None = None,
    groups: Tensor | None = None,
) -> ScaledCodes:
    """Raises unless the parts fit each other."""
    if not block or len(block) != len(codes.shape) or min(block) < 1:
        raise TensorQLError(f"blocks of {list(block)} do not fit a weight of {list(codes.shape)}")
    grid = grid_shape(codes.shape, block)
    for role, factor in (("scales", scale), ("zero points", zero), ("offsets", bias)):
        if not isinstance(factor, Tensor):
            continue
        if factor.dtype.kind not in ("int", "float"):
            raise TensorQLError(f"its {role} are {factor.dtype}, not real numbers")
        if not _fits(factor.shape, grid) and (factor.numel != 1 or factor is scale):
            needed = f"{list(codes.shape)} in blocks of {list(block)} takes {list(grid)}"
            raise TensorQLError(f"its {role} have the shape {list(factor.shape)}, but {needed}")
    if groups is not None and (groups.shape != codes.shape[-1:] or groups.dtype.kind != "int"):
        found = f"{groups.dtype} {list(groups.shape)}"
        raise TensorQLError(f"its group indices are {found}, not {codes.shape[-1]:,} integers")
    return ScaledCodes(FLOAT32, codes.shape, codes, block, scale, zero, bias, table, groups)


def _fits(shape: Shape, grid: Shape) -> bool:
    """Axes of size 1 may be left out."""
    if len(shape) == len(grid):
        return shape == grid
    return [size for size in shape if size != 1] == [size for size in grid if size != 1]


def storage_of(tensor: Tensor) -> str | None:
    return tensor.storage if isinstance(tensor, ScaledCodes) else None


class UnknownLayout(Exception):
    """The codes may be sound, but are not arranged in a way that is known. The message is the reason."""
