"""These kernels count elements in cells: the bins of a histogram, and the buckets of a sketch.

Vectors work out the cells of a chunk, and a scalar loop then counts them. Neighbours count in different
copies of the table, since an increment must wait for the previous one of the same counter.
"""

from __future__ import annotations

from collections.abc import Callable

from tensorql.aggregations.kernels.constants import BIN_COPIES, BUCKET_BITS, FIRST_KEY, N_KEYS, SKETCH_COPIES
from tensorql.aggregations.kernels.segment import Lanes, Segment, is_finite, zeros
from tensorql.jit.arrays import LANES
from tensorql.jit.decode import ROUNDER
from tensorql.jit.memory import Memory
from tensorql.jit.values import (
    F64,
    I32,
    I64,
    Value,
    Variable,
    fma,
    full,
    lane_numbers,
    loop,
    maximum,
    minimum,
    when,
    where,
)

_CHUNK = 1024


def _count(segment: Segment, table: Memory, n_copies: int, cell_of: Callable[[Lanes], Value]) -> None:
    """Cell 0 takes the lanes that do not count."""
    places = Memory.on_stack(I32, _CHUNK)
    for start, stop in segment.chunks(_CHUNK):
        for lanes in segment.vectors(start, stop):
            cell = where(lanes.kept, cell_of(lanes), 0)
            places[lanes.at - start] = cell * n_copies + (lane_numbers(I32) & (n_copies - 1))
        for at in loop(0, stop - start, LANES):
            for lane in range(LANES):
                place = places[at + lane].to(I64, signed=False)
                table[place] = table[place] + 1


def _take(table: Memory, cell: Value, n_copies: int) -> Value:
    """Return a cell's count, which then starts again from zero."""
    total = Variable(0)
    copies = table.from_on(cell * n_copies)
    for copy in range(n_copies):
        total += copies[copy].to(I64)
        copies[copy] = 0
    return total


def _quantity(segment: Segment, lanes: Lanes) -> Value:
    return lanes.error() if len(segment.dtypes) == 2 else lanes.r


def bins(segment: Segment) -> None:
    """Find the nearest edge, work it out as `numpy.linspace` does, and compare the value with it."""
    low = segment["low"]
    step = segment["step"]
    n_bins = segment["n_bins"]
    table = segment.arrays["table"]
    of_errors = len(segment.dtypes) == 2
    per_step = 1 / step
    (check,) = zeros(1, F64, LANES // 2)

    def cell_of(lanes: Lanes) -> Value:
        x = _quantity(segment, lanes)
        check.set(check + x.pairs())
        nearest = fma(x if of_errors else x - low, per_step, ROUNDER)  # Errors are counted from 0.
        offset = (nearest - ROUNDER) * step
        below = x < (offset if of_errors else offset + low)
        bin_number = (nearest.bits - below.to(I64)).to(I32)
        return minimum(maximum(bin_number + 1, 1), n_bins.to(I32))

    _count(segment, table, BIN_COPIES, cell_of)
    segment.refuse_unless(is_finite(check.sum()) & (step > 0))
    counts = segment.arrays["counts"].from_on(segment.number * n_bins)
    for cell in loop(0, n_bins):
        counts[cell] = _take(table, cell + 1, BIN_COPIES)


def sketch(segment: Segment, finite_only: bool) -> None:
    """The table fills until the last segment of an id, which appends the cells in use to the call's list.

    A value's key is the top of its float64 bits. Its cell is twice its key, plus 1 if it is negative.
    """
    table = segment.arrays["table"]
    state = segment.arrays["state"]
    lowest = Variable(full(N_KEYS, I32))
    highest = Variable(full(0, I32))

    def cell_of(lanes: Lanes) -> Value:
        top = (_quantity(segment, lanes).bits >> 32).to(I32)
        key = ((top & 0x7FFFFFFF) >> (20 - BUCKET_BITS)) - FIRST_KEY
        finite = key < N_KEYS
        nonzero = finite & (key > 0)
        lowest.lower_to(where(nonzero, key, N_KEYS))
        highest.raise_to(where(nonzero, key, 0))
        cell = 2 * key + (top >> 31) if len(segment.dtypes) == 1 else 2 * key
        return where(nonzero, cell, finite.to(I32) if finite_only else 1)

    _count(segment, table, SKETCH_COPIES, cell_of)
    n_listed = Variable(state[0])
    state[1] = minimum(lowest.min().to(I64), state[1])
    state[2] = maximum(highest.max().to(I64), state[2])

    def list_cell(cell: Value) -> None:
        count = _take(table, cell, SKETCH_COPIES)
        with when(count > 0):
            listed = segment.arrays["listed"].from_on(3 * n_listed)
            listed[0] = segment.number
            listed[1] = cell
            listed[2] = count
            n_listed.set(n_listed + 1)

    with when(segment["is_last"] != 0):
        list_cell(Variable(1))
        for cell in loop(2 * state[1], 2 * state[2] + 2):
            list_cell(cell)
        state[0] = n_listed
        state[1] = N_KEYS
        state[2] = 0
