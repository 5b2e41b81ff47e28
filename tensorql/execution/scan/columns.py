"""A plain `diff … per axis -1` reads whole rows, in the order in which they lie."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

import numpy as np

from tensorql.aggregations.aggregation import AggregateState, Fields
from tensorql.aggregations.differences import Differences
from tensorql.aggregations.kernels.constants import ALIKE_ENERGY, LEAST_SQUARES
from tensorql.aggregations.tolerance import ORDINARY_SIZE
from tensorql.core.boxes import tiles
from tensorql.core.records import dataclass
from tensorql.core.task import check_cancelled
from tensorql.execution.scan.task import Accumulator, ScanResult, ScanSpec, ScanTask
from tensorql.execution.scan.tiles import TileScan, TileSpan
from tensorql.io.block_reader import batch_elements
from tensorql.jit.arrays import LANES
from tensorql.jit.policy import CompilerError, decodable
from tensorql.views.operations.reshape import reshaped

_MOST_COLUMNS = 1 << 15
_LEAST_ROWS = 64


def is_by_columns(span: TileSpan, spec: ScanSpec) -> bool:
    last = len(span.shape) - 1
    if not spec.compiled or span.mask or span.axes != (last,) or len(spec.calls) != 1:
        return False
    n_columns = span.shape[last]
    most_columns = min(_MOST_COLUMNS, span.tensors[0].numel // _LEAST_ROWS)
    fits = n_columns % LANES == 0 and n_columns <= most_columns
    are_plain = all(
        tensor.fast_axis == last and decodable(tensor.dtype) and tensor.dtype.itemsize < 8
        for tensor in span.tensors
    )
    return fits and are_plain and isinstance(spec.calls[0].aggregation, Differences)


def column_scans(span: TileSpan, spec: ScanSpec, elements: int) -> Iterator[ColumnScan]:
    n_columns = span.shape[-1]
    n_rows = span.tensors[0].numel // n_columns
    matrices = tuple(reshaped(tensor, (n_rows, n_columns)) for tensor in span.tensors)
    step = elements // n_columns
    for top in range(0, n_rows, step):
        yield ColumnScan(
            spec, replace(span, tensors=matrices, axes=(1,)), range(top, min(top + step, n_rows))
        )


@dataclass(eq=False)
class ColumnScan(ScanTask):
    spec: ScanSpec
    span: TileSpan
    rows: range

    def __post_init__(self) -> None:
        width = sum(tensor.dtype.itemsize for tensor in self.span.tensors)
        self.nbytes = len(self.rows) * self.span.shape[1] * width
        self.memory = TileScan(self.spec, [self.span]).memory

    def bytes_to_read(self) -> int:
        return self.nbytes

    def run(self) -> ScanResult:
        state = None
        with np.errstate(all="ignore"):
            with suppress(CompilerError):
                state = self._by_kernel()
            return ScanResult([state or self._by_tiles()], self.nbytes)

    def _by_kernel(self) -> AggregateState | None:
        """Return None if there is a NaN or an infinity, or if a sum may have overflowed or vanished."""
        from tensorql.aggregations.kernels.columns import FIELDS, column_differences  # It loads LLVM.

        differences = self.spec.calls[0].aggregation
        assert isinstance(differences, Differences)
        ref, act = self.span.tensors
        n_columns = ref.shape[1]
        kernel = column_differences((ref.dtype, act.dtype))
        tolerance = np.array(differences.tolerance_for(ref.dtype, act.dtype), float)
        totals = np.zeros((n_columns // LANES, len(FIELDS), LANES))
        totals[:, FIELDS.index("max_d")] = -1
        step = min(batch_elements(ref.dtype), batch_elements(act.dtype)) // n_columns
        for top, bottom in pairwise([*self.rows[::step], self.rows.stop]):
            check_cancelled()
            values = [tensor.read_flat(top * n_columns, bottom * n_columns) for tensor in (ref, act)]
            kernel(top, bottom - top, n_columns, tolerance, totals, *map(np.ascontiguousarray, values))
        fields: Fields = dict(zip(FIELDS, totals.transpose(1, 0, 2).reshape(len(FIELDS), n_columns)))
        dd, rr, aa = (fields[name] for name in ("sum_dd", "sum_rr", "sum_aa"))
        is_equal = fields["max_d"] == 0
        has_ref = (rr >= LEAST_SQUARES) | (fields["size_max"] == 0)
        has_rest = is_equal | (np.minimum(dd, aa) >= LEAST_SQUARES)
        if not (np.isfinite(dd + rr + aa) & has_ref & has_rest).all():
            return None
        # This form keeps the digits of a cosine near 1.
        are_alike = np.maximum(rr, aa) <= ALIKE_ENERGY * np.minimum(rr, aa)
        fields["sum_ra"] = np.where(are_alike, (rr + aa - dd) / 2, fields["sum_ra"])
        columns = np.arange(n_columns)
        fields["worst_at"] = fields.pop("worst_row") * n_columns + columns
        fields["mismatched"] = fields.pop("excess") > 0
        fields["n_compared"] = np.full(n_columns, len(self.rows))
        fields |= {"scale_r": fields["sum_rr"] > 0, "scale_a": fields["sum_aa"] > 0}
        fields["size_max"] = np.minimum(fields["size_max"], ORDINARY_SIZE)
        return differences.state_of(self.span.first_id + columns, fields)

    def _by_tiles(self) -> AggregateState:
        (call,) = self.spec.calls
        accumulator = Accumulator(call.aggregation)
        top = self.rows.start
        within = tiles((len(self.rows), self.span.shape[1]), self.span.tile)
        boxes = [(slice(top + rows.start, top + rows.stop), columns) for rows, columns in within]
        self.span.reduce_tiles(boxes, [(call, accumulator)], self.spec.compiled)
        return accumulator.root()
