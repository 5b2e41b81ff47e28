"""This kernel gathers `Differences` for each column of a matrix, as its rows go by.

Each lane follows one column, so the values need not be transposed. A band of rows is summed at a time, in
float32 for narrow types. It is gone over again in float64 if it may hold a first mismatch or a largest error.
"""

from __future__ import annotations

from collections.abc import Iterator

from tensorql.aggregations.kernels.constants import BELOW_ROUNDING, LARGEST_FACTOR
from tensorql.aggregations.kernels.segment import zeros
from tensorql.core.dtypes import DType
from tensorql.jit.arrays import LANES
from tensorql.jit.decode import carrier, decode
from tensorql.jit.memory import Memory
from tensorql.jit.routine import RoutineArguments, routine
from tensorql.jit.values import (
    F32,
    F64,
    I64,
    Type,
    Value,
    Variable,
    fma,
    loop,
    maximum,
    minimum,
    scalar,
    when,
    where,
)

_SUMS = ("sum_abs_d", "sum_dd", "sum_rr", "sum_aa", "sum_ra", "size_sum")
FIELDS = (*_SUMS, "size_max", "excess", "max_d", "worst_row", "ref_value", "act_value")
"""The totals have, for every `LANES` columns, a vector of each field. An `excess` above 0 is a mismatch."""
_BAND = 16
_PANEL = 256
"""A band is copied in panels this wide, since rows that lie a power of two apart compete for the cache."""


@routine
def column_differences(arguments: RoutineArguments, dtypes: tuple[DType, ...]) -> Value:
    first_row, n_rows, n_columns = (arguments.integer() for _ in range(3))
    tolerance = arguments.memory(F64, 2)
    totals = arguments.memory(F64, len(FIELDS) * n_columns)
    sides = [arguments.memory(carrier(dtype), n_rows * n_columns) for dtype in dtypes]
    panels = [Memory.on_stack(carrier(dtype), _BAND * _PANEL) for dtype in dtypes]
    atol, rtol = tolerance[0], tolerance[1]

    summed_in = F32 if all(dtype.is_narrow for dtype in dtypes) else F64
    slack = (minimum(rtol, LARGEST_FACTOR) * -BELOW_ROUNDING).to(summed_in)

    def values(row: Value, column: Value, element: Type) -> list[Value]:
        stored = (panel.vector((row - top) * _PANEL + column - left) for panel in panels)
        return [decode(vector, dtype).to(element) for vector, dtype in zip(stored, dtypes)]

    for left, right, top, bottom in _panels(n_rows, n_columns):
        for row in loop(top, bottom):
            for column in loop(left, right, LANES):
                for panel, side in zip(panels, sides):
                    panel[(row - top) * _PANEL + column - left] = side.vector(row * n_columns + column)
        for column in loop(left, right, LANES):
            own = totals.from_on(column * len(FIELDS))
            abs_d, dd, rr, aa, ra, abs_r = sums = zeros(len(_SUMS), summed_in)
            size, screen, largest = zeros(3, summed_in)
            for row in loop(top, bottom):
                r, a = values(row, column, summed_in)
                error = abs(a - r)
                for total, factors in ((dd, (error, error)), (rr, (r, r)), (aa, (a, a)), (ra, (r, a))):
                    total.add_product(*factors)
                abs_d += error
                abs_r += abs(r)
                size.raise_to(abs(r))
                screen.raise_to(fma(slack, abs(r), error))
                largest.raise_to(error)
            for name, total, part in zip(_SUMS, _taken(own, *_SUMS), sums):
                _put(own, **{name: total + part.to(F64)})
            size_max, excess, max_d = _taken(own, "size_max", "excess", "max_d")
            _put(own, size_max=maximum(size.to(F64), size_max))
            may_be_worst = (largest >= max_d.to(summed_in)) & ((largest > 0) | (max_d < 0))
            may_mismatch = (screen.to(F64) > atol * BELOW_ROUNDING) & (excess <= 0)
            with when((may_be_worst | may_mismatch).any()):
                at, ref, act = _taken(own, "worst_row", "ref_value", "act_value")
                for row in loop(top, bottom):
                    r, a = values(row, column, F64)
                    error = abs(a - r)
                    excess.raise_to(error - (atol + rtol * abs(r)))
                    is_worse = error > max_d
                    for kept, value in ((at, (first_row + row).to(F64)), (ref, r), (act, a), (max_d, error)):
                        kept.set(where(is_worse, value, kept))
                _put(own, excess=excess, max_d=max_d, worst_row=at, ref_value=ref, act_value=act)
    return scalar(0, I64)


def _panels(n_rows: Value, n_columns: Value) -> Iterator[tuple[Value, Value, Value, Value]]:
    """Go down before going across, so that the totals of those columns stay in the cache."""
    for left in loop(0, n_columns, _PANEL):
        for top in loop(0, n_rows, _BAND):
            yield left, minimum(left + _PANEL, n_columns), top, minimum(top + _BAND, n_rows)


def _taken(totals: Memory, *names: str) -> list[Variable]:
    return [Variable(totals.vector(FIELDS.index(name) * LANES)) for name in names]


def _put(totals: Memory, **vectors: Value) -> None:
    for name, vector in vectors.items():
        totals[FIELDS.index(name) * LANES] = vector
