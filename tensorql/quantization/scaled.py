"""Once its codes are unpacked, every scheme is a lazy tensor of `(code - zero) * scale + bias`."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from math import prod

import numpy as np

from tensorql.core.boxes import BLOCK, Box, Shape, box_shape, grid_shape, whole
from tensorql.core.dtypes import FLOAT32, Array, DType
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.core.tensor import Tensor
from tensorql.quantization.affine import CodeMatrix
from tensorql.views.operations.arithmetic import broadcast_box
from tensorql.views.operations.derived import Derived, as_fast_axis, moving_axis
from tensorql.views.operations.reshape import reshaped

Factor = Tensor | float
"""A factor that is a tensor has one value, or one for each block."""


@dataclass(frozen=True, eq=False)
class ScaledCodes(Derived):
    """`ScaledCodes` are codes with their factors. The arithmetic is done in `dtype`."""

    dtype: DType
    shape: Shape
    codes: Tensor
    block: Shape
    """`block` holds the sides of the blocks that share their factors. An axis may end in a partial block."""
    scale: Factor
    zero: Factor = 0.0
    bias: Factor = -0.0  # Adding this changes no value, not even the sign of a zero.
    table: Tensor | None = None
    """`table` holds the value of each one-byte code, if that is not the code itself."""
    groups: Tensor | None = None
    """`groups` gives each position on the last axis its block, if the blocks are not consecutive runs."""
    storage: str | None = None
    """`storage` is the text of that column, where a reader decodes with no step."""
    refuses_overflow: bool = False
    """`refuses_overflow` makes an overflow an error. Otherwise it gives inf, as the model's loader does."""
    is_column_major: bool = False
    """`is_column_major` says that each row of codes lies across every row of its file."""

    @property
    def sources(self) -> Sequence[Tensor]:
        parts = self.codes, self.scale, self.zero, self.bias
        return [part for part in parts if isinstance(part, Tensor)]

    @property
    def fast_axis(self) -> int:
        if self.is_column_major:
            return len(self.shape) - 1
        return as_fast_axis(self.shape, moving_axis(self.codes))

    def read(self, box: Box) -> Array:
        sizes = box_shape(box)
        if 0 in sizes:
            return np.empty(sizes, self.dtype.storage)
        if not box:
            return (
                replace(self, shape=(1,), codes=reshaped(self.codes, (1,)), block=(1,))
                .read_flat(0, 1)
                .reshape(())
            )
        if self.groups is not None and sizes[-1] < self._grid[-1] and sizes[0] > 1 and len(box) > 1:
            # A few scattered columns may need the factors of every group, so take fewer rows at a time.
            step = max(1, max(prod(sizes), BLOCK) // (prod(sizes[1:-1]) * self._grid[-1]))
            tops = range(box[0].start, box[0].stop, step)
            boxes = ((slice(top, min(top + step, box[0].stop)), *box[1:]) for top in tops)
            return np.concatenate([self._code_matrix(part).values() for part in boxes]).reshape(sizes)
        return self._code_matrix(box).values().reshape(sizes)

    def read_flat(self, start: int, stop: int) -> Array:
        return next(self.read_pieces([start, stop]))

    def read_pieces(self, edges: Sequence[int]) -> Iterator[Array]:
        """Whole rows of codes are read once. Each piece is scaled in its turn, and so is in the cache."""
        width = self.shape[-1] if len(self.shape) == 2 else 0
        start = edges[0]
        stop = edges[-1]
        if not 0 < 8 * width <= stop - start:
            values = super().read_flat(start, stop)
            yield from (values[low - start : high - start] for low, high in pairwise(edges))
            return
        top = start // width
        matrix = self._code_matrix((slice(top, -(-stop // width)), slice(0, width)))
        for low, high in pairwise(edges):
            rows = slice(low // width - top, -(-high // width) - top)
            values = matrix.values(rows)
            yield values.reshape(-1)[low % width :][: high - low]

    @property
    def wants_long_reads(self) -> bool:
        """A few rows of column-major codes cost as many reads as many rows do."""
        return self.is_column_major and self.shape[-1] <= BLOCK

    @property
    def _grid(self) -> Shape:
        return grid_shape(self.shape, self.block)

    def _code_matrix(self, box: Box) -> CodeMatrix:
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
        factors = [
            _matrix(factor, cover, self._grid, self.dtype) for factor in (self.zero, self.scale, self.bias)
        ]
        codes = self.codes.read(box).reshape(len(rows), -1)
        in_runs = columns is None
        table = self._table()
        return CodeMatrix(
            codes, self.codes.dtype, table, factors, rows, blocks, in_runs, self.refuses_overflow
        )

    def _consecutive_blocks(self, columns: slice) -> Array:
        return np.arange(columns.start, columns.stop) // self.block[-1]

    def _scattered_blocks(self, columns: slice) -> Array | None:
        """Return the block of each of these positions on the last axis, unless the blocks are plain runs."""
        if self.groups is None:
            return None
        blocks = self.groups.read((columns,)).astype(np.int64)
        n_groups = -(-self.shape[-1] // self.block[-1])
        if not 0 <= blocks.min() <= blocks.max() < n_groups:
            raise TensorQLError(f"a group index is outside the {n_groups:,} groups that there are")
        return None if np.array_equal(blocks, self._consecutive_blocks(columns)) else blocks

    def _table(self) -> Array | None:
        """Return a value for every byte, so that no code reads beyond it."""
        if self.table is None:
            return None
        values = self.table.dtype.decode(self.table.read(whole(self.table.shape))).astype(np.float32)
        return np.pad(values, (0, 256 - len(values)), constant_values=np.nan)


def _matrix(factor: Factor, cover: Box, grid: Shape, dtype: DType) -> Array:
    """Return a factor's values for the blocks in `cover`, with a row for each row of blocks.

    An axis along which the factor does not vary is left with a size of 1.
    """
    sizes = box_shape(cover)
    with np.errstate(all="ignore"):
        if not isinstance(factor, Tensor):
            return np.full((1, 1), factor, dtype.storage)
        if len(factor.shape) == len(grid):
            box = broadcast_box(cover, factor.shape)
        else:
            parts = (part for part, size in zip(cover, grid) if size > 1)
            box = tuple(next(parts) if size > 1 else slice(0, 1) for size in factor.shape)
        values = factor.dtype.decode(factor.read(box)).astype(dtype.storage, order="C", copy=False)
    if values.size == prod(sizes):
        return values.reshape(-1, sizes[-1])
    n_columns = values.shape[-1] if values.size > 1 else 1
    if values.size == n_columns:
        return values.reshape(1, n_columns)
    return np.broadcast_to(values, (*sizes[:-1], n_columns)).reshape(-1, n_columns)


def scaled(
    codes: Tensor,
    block: Shape,
    scale: Factor,
    zero: Factor = 0.0,
    bias: Factor = -0.0,
    table: Tensor | None = None,
    groups: Tensor | None = None,
) -> ScaledCodes:
    """Return the weight in float32, or raise if the parts do not fit each other."""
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


def block_along(shape: Shape, varying: Collection[int]) -> Shape:
    """Return the sides of blocks whose factors differ along these axes alone."""
    return tuple(1 if axis in varying else max(size, 1) for axis, size in enumerate(shape))


def per_channel(codes: Tensor, scale: Factor, zero: Factor, axis: int | None, storage: str) -> Tensor:
    """Return the weight in float32. The factors run along `axis`, or are single numbers if that is None."""
    block = block_along(codes.shape, [] if axis is None else [axis])
    return ScaledCodes(FLOAT32, codes.shape, codes, block, scale, zero, storage=storage)
