"""This kernel gathers `Differences` for each column of a matrix, as its rows go by.

Each lane follows one column, so the values need not be transposed.
"""

from __future__ import annotations

from tensorql.core.dtypes import DType
from tensorql.jit.decode import carrier, decode_wide
from tensorql.jit.memory import Memory
from tensorql.jit.routine import RoutineArguments, routine
from tensorql.jit.values import F64, I64, LANES, Value, Variable, loop, minimum, scalar, when, where

FIELDS = (
    *("sum_abs_d", "sum_dd", "sum_rr", "sum_aa", "sum_ra", "size_sum"),
    *("size_max", "excess", "max_d", "worst_row", "ref_value", "act_value"),
)
"""The totals have, for every `LANES` columns, a vector of each field. An `excess` above 0 is a mismatch."""
_BAND = 16


@routine
def column_differences(arguments: RoutineArguments, dtypes: tuple[DType, ...]) -> Value:
    first_row, n_rows, n_columns = (arguments.integer() for _ in range(3))
    tolerance = arguments.memory(F64, 2)
    totals = arguments.memory(F64, len(FIELDS) * n_columns)
    sides = [arguments.memory(carrier(dtype), n_rows * n_columns) for dtype in dtypes]
    atol, rtol = tolerance[0], tolerance[1]

    def values(row: Value, column: Value) -> list[Value]:
        return [
            decode_wide(side.vector(row * n_columns + column), dtype) for side, dtype in zip(sides, dtypes)
        ]

    for top in loop(0, n_rows, _BAND):
        bottom = minimum(top + _BAND, n_rows)
        for column in loop(0, n_columns, LANES):
            own = totals.from_on(column * len(FIELDS))
            # The sums take two loops, since all of them would not fit in the registers.
            dd, rr, aa, ra = _taken(own, "sum_dd", "sum_rr", "sum_aa", "sum_ra")
            for row in loop(top, bottom):
                r, a = values(row, column)
                for total, factors in ((dd, (a - r, a - r)), (rr, (r, r)), (aa, (a, a)), (ra, (r, a))):
                    total.add_product(*factors)
            _put(own, sum_dd=dd, sum_rr=rr, sum_aa=aa, sum_ra=ra)
            abs_d, abs_r, size, excess, largest = _taken(
                own, "sum_abs_d", "size_sum", "size_max", "excess", "max_d"
            )
            for row in loop(top, bottom):
                r, a = values(row, column)
                abs_d += abs(a - r)
                abs_r += abs(r)
                size.raise_to(abs(r))
                excess.raise_to(abs(a - r) - (atol + rtol * abs(r)))
                largest.raise_to(abs(a - r))
            _put(own, sum_abs_d=abs_d, size_sum=abs_r, size_max=size, excess=excess)
            (max_d,) = _taken(own, "max_d")
            with when((largest > max_d).any()):
                at, ref, act = _taken(own, "worst_row", "ref_value", "act_value")
                for row in loop(top, bottom):
                    r, a = values(row, column)
                    is_worse = abs(a - r) > max_d
                    for kept, value in (
                        (at, (first_row + row).to(F64)),
                        (ref, r),
                        (act, a),
                        (max_d, abs(a - r)),
                    ):
                        kept.set(where(is_worse, value, kept))
                _put(own, max_d=max_d, worst_row=at, ref_value=ref, act_value=act)
    return scalar(0, I64)


def _taken(totals: Memory, *names: str) -> list[Variable]:
    return [Variable(totals.vector(FIELDS.index(name) * LANES)) for name in names]


def _put(totals: Memory, **vectors: Value) -> None:
    for name, vector in vectors.items():
        totals[FIELDS.index(name) * LANES] = vector
