"""The form that every scheme takes once its codes are unpacked: `(value - zero) * scale + bias`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import prod

import numpy as np

from tensorql.core.boxes import BLOCK, Box, Shape, box_shape, grid_shape, whole
from tensorql.core.dtypes import FLOAT32, Array, DType
from tensorql.core.errors import TensorQLError
from tensorql.core.tensor import Tensor
from tensorql.quantization import compiled
from tensorql.quantization.codes import WordRows

Factor = Tensor | float
"""A tensor has one value, or one for each block."""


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
        if self.groups is not None and sizes[-1] < self._grid[-1] and sizes[0] > 1 and len(box) > 1:
            # A few scattered columns may need the factors of every group, so take fewer rows at a time.
            step = max(1, max(prod(sizes), BLOCK) // (prod(sizes[1:-1]) * self._grid[-1]))
            tops = range(box[0].start, box[0].stop, step)
            boxes = ((slice(top, min(top + step, box[0].stop)), *box[1:]) for top in tops)
            return np.concatenate([self._operands(part).values() for part in boxes]).reshape(sizes)
        return self._operands(box).values().reshape(sizes)

    def read_flat(self, start: int, stop: int) -> Array:
        return next(self.read_pieces([start, stop]))

    def read_pieces(self, edges: Sequence[int]) -> Iterator[Array]:
        """Whole rows of codes are read once. Each piece is scaled in its turn, and so is in the cache."""
        width = self.shape[-1]
        start = edges[0]
        stop = edges[-1]
        if len(self.shape) != 2 or not 0 < 8 * width <= stop - start:
            values = super().read_flat(start, stop)
            yield from (values[low - start : high - start] for low, high in pairwise(edges))
            return
        top = start // width
        operands = self._operands((slice(top, -(-stop // width)), slice(0, width)))
        for low, high in pairwise(edges):
            values = operands.values(slice(low // width - top, -(-high // width) - top))
            yield values.reshape(-1)[low % width :][: high - low]

    @property
    def wants_long_reads(self) -> bool:
        """Rows of such codes lie across every row of their file, so few cost as many reads as many."""
        return isinstance(self.codes, WordRows) and self.shape[-1] <= BLOCK

    @property
    def _grid(self) -> Shape:
        return grid_shape(self.shape, self.block)

    def _operands(self, box: Box) -> Operands:
        cover = tuple(slice(part.start // side, -(-part.stop // side)) for part, side in zip(box, self.block))
        if (columns := self._scattered_blocks(box[-1])) is not None:
            cover = (*cover[:-1], slice(int(columns.min()), int(columns.max()) + 1))
            blocks = columns - cover[-1].start
        else:
            edges = np.arange(cover[-1].start, cover[-1].stop + 1) * self.block[-1]
            blocks = edges.clip(box[-1].start, box[-1].stop) - box[-1].start
        rows = np.zeros(1, np.int64)
        for part, side, covered in zip(box[:-1], self.block, cover):
            own = np.arange(part.start, part.stop) // side - covered.start
            rows = (rows[:, None] * (covered.stop - covered.start) + own).reshape(-1)
        factors = [_values(factor, cover, self._grid) for factor in (self.zero, self.scale, self.bias)]
        codes = self.codes.read(box).reshape(len(rows), -1)
        return Operands(codes, self.codes.dtype, self._table(), factors, rows, blocks, columns is None)

    def _consecutive_blocks(self, columns: slice) -> Array:
        return np.arange(columns.start, columns.stop) // self.block[-1]

    def _scattered_blocks(self, columns: slice) -> Array | None:
        """The block of each of these positions on the last axis, unless the blocks are plain runs."""
        if self.groups is None:
            return None
        blocks = self.groups.read((columns,)).astype(np.int64)
        n_groups = -(-self.shape[-1] // self.block[-1])
        if not 0 <= blocks.min() <= blocks.max() < n_groups:
            raise TensorQLError(f"a group index is outside the {n_groups:,} groups that there are")
        return None if np.array_equal(blocks, self._consecutive_blocks(columns)) else blocks

    def _table(self) -> Array | None:
        """With a value for every byte, so that no code reads beyond it."""
        if self.table is None:
            return None
        values = self.table.dtype.decode(self.table.read(whole(self.table.shape))).astype(np.float32)
        return np.pad(values, (0, 256 - len(values)), constant_values=np.nan)


@dataclass(frozen=True, eq=False)
class Operands:
    """A matrix of codes in memory, with all that scales it."""

    codes: Array
    dtype: DType
    table: Array | None
    factors: list[Array]
    """The zero points, scales and biases: a matrix each, with a column for each block."""
    rows: Array
    """For each row of codes, its row of the factors."""
    blocks: Array
    """The column at which each block starts and the last ends; or, unless `in_runs`, each column's block."""
    in_runs: bool

    def values(self, part: slice = slice(None)) -> Array:
        codes = self.codes[part]
        rows = self.rows[part]
        if codes.itemsize == 1 and compiled.is_worthwhile(codes.size):
            from tensorql.quantization.kernels import scale_codes

            kernel = scale_codes(self.dtype if self.table is None else None, self.in_runs)
            values = np.empty(codes.shape, np.float32)
            table = 0 if self.table is None else self.table
            sizes = *codes.shape, self.factors[0].shape[1]
            compiled.run(kernel, codes, rows, self.blocks, values, table, *self.factors, *sizes)
            return values
        values = self.dtype.decode(codes) if self.table is None else self.table[codes.view(np.uint8)]
        values = values.astype(np.float32)
        with np.errstate(all="ignore"):
            for operation, factor in zip((np.subtract, np.multiply, np.add), self.factors):
                own = factor[rows]
                spread = own.repeat(np.diff(self.blocks), 1) if self.in_runs else own.take(self.blocks, 1)
                operation(values, spread, out=values)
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
    return values.reshape(matrix) if values.size > 1 else np.full(matrix, values.reshape(()))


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
    if codes.dtype.kind not in ("int", "float") or codes.dtype.name == "float8_e8m0fnu":
        raise UnknownLayout(f"its codes are {codes.dtype}, a layout that is not known")
    block = tuple(min(side, max(size, 1)) for side, size in zip(block, codes.shape))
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
