"""This is the one place where `(code - zero) * scale + bias` is computed, for codes that are in memory."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from tensorql.core.boxes import BLOCK
from tensorql.core.dtypes import Array, DType, dtype_of
from tensorql.core.once import once
from tensorql.core.records import dataclass
from tensorql.jit.policy import CompilerError, decodable, is_worthwhile
from tensorql.views.operations.arithmetic import refusing_overflow

_OPERATIONS = (np.subtract, np.multiply, np.add)
_NO_TABLE = np.empty(0, np.float32)


@dataclass(frozen=True, eq=False)
class CodeMatrix:
    """A `CodeMatrix` is a matrix of codes in memory, with all that scales it."""

    codes: Array
    dtype: DType
    table: Array | None
    factors: list[Array]
    """`factors` holds the zero points, the scales and the biases, in the type of the result.

    Each is a matrix with a column for each block, or with one row or one column that stands for all.
    """
    rows: Array
    """`rows` gives each row of codes its row of the factors."""
    blocks: Array
    """`blocks` holds the column at which each block starts and the last ends, or else each column's block."""
    in_runs: bool
    """`in_runs` says that `blocks` has the first of those forms."""
    refuses_overflow: bool

    def values(self, part: slice = slice(None)) -> Array:
        """Return the values of some of the rows."""
        codes = self.codes[part]
        rows = self.rows[part]
        values = np.empty(codes.shape, self.factors[0].dtype)
        if self._fill_by_kernel(values, codes, rows):
            return values
        step = max(1, BLOCK // codes.shape[1])  # The temporaries then stay in the processor's cache.
        guard = (
            refusing_overflow(dtype_of(values.dtype)) if self.refuses_overflow else np.errstate(all="ignore")
        )
        with guard:
            for top in range(0, len(codes), step):
                band = slice(top, top + step)
                self._fill(values[band], codes[band], rows[band])
        return values

    def _fill(self, values: Array, codes: Array, rows: Array) -> None:
        values[...] = self.dtype.decode(codes) if self.table is None else self.table[codes.view(np.uint8)]
        for operation, factor in zip(_OPERATIONS, self.factors):
            operation(values, self._spread(factor, rows), out=values)

    def _spread(self, factor: Array, rows: Array) -> Array:
        """Return a factor in a shape that broadcasts against these rows of codes."""
        own = factor[rows] if len(factor) > 1 else factor
        if own.shape[1] == 1:
            return own
        return own.repeat(np.diff(self.blocks), 1) if self.in_runs else own.take(self.blocks, 1)

    def _fill_by_kernel(self, values: Array, codes: Array, rows: Array) -> bool:
        """Tell whether a compiled loop has filled `values`."""
        has_kernel = values.dtype == np.float32 and codes.itemsize == 1 and decodable(self.dtype)
        if not has_kernel or not is_worthwhile(codes.size):
            return False
        with suppress(CompilerError):
            from tensorql.quantization.kernels import scale_codes  # It loads LLVM.

            kernel = scale_codes(self.dtype if self.table is None else None, self.in_runs)
            table = _NO_TABLE if self.table is None else self.table
            factors = self._whole_factors
            sizes = *codes.shape, factors[0].shape[1]
            kernel(*sizes, np.ascontiguousarray(codes), values, rows, self.blocks, *factors, table)
            # Only numpy can tell an overflow from an infinity that was there.
            return not self.refuses_overflow or bool(np.isfinite(values).all())
        return False

    @once
    def _whole_factors(self) -> list[Array]:
        """Return the factors with a value for every block."""
        n_blocks = len(self.blocks) - 1 if self.in_runs else int(self.blocks.max()) + 1
        shape = int(self.rows.max()) + 1, n_blocks
        return [np.ascontiguousarray(np.broadcast_to(factor, shape)) for factor in self.factors]
