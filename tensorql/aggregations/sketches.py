"""Mergeable quantile sketches: counts in buckets that are 1/64 of a binade wide."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tensorql.aggregations import summary
from tensorql.aggregations.aggregation import AggregateState, KnownBlocks, Tally
from tensorql.aggregations.batch import SIDES, Batch, Layout, Segments, either, without
from tensorql.aggregations.compiled import KernelCall
from tensorql.core.dtypes import Array
from tensorql.core.errors import TensorQLError

BUCKET_BITS = 6
_BUCKETS_PER_BINADE = 1 << BUCKET_BITS  # A bucket's middle is within 0.8% of all of it.
_EXPONENT_BIAS = 1074
_LARGEST = np.finfo(float).max

# The kernel's key of a value is the top of its float64 bits, less `FIRST_KEY`. It meets none beyond 2**±360.
FIRST_KEY = (1023 - 360) * _BUCKETS_PER_BINADE
N_KEYS = 720 * _BUCKETS_PER_BINADE
SKETCH_COPIES = 2
_BUCKET_OF_KEY_ZERO = FIRST_KEY + (_EXPONENT_BIAS - 1021) * _BUCKETS_PER_BINADE


def _buckets(values: Array) -> Array:
    """Bucket numbers that sort as the finite `values` do; 0 holds zero alone."""
    fraction, power = np.frexp(values)
    within = (np.abs(fraction) * (2 * _BUCKETS_PER_BINADE)).astype(np.int32)
    return ((power + _EXPONENT_BIAS) * _BUCKETS_PER_BINADE + within) * np.sign(fraction).astype(np.int32)  # type: ignore[no-any-return]


def _middles(buckets: Array) -> Array:
    power, within = np.divmod(np.abs(buckets).astype(np.int64), _BUCKETS_PER_BINADE)
    fraction = (within + _BUCKETS_PER_BINADE + 0.5) / (2 * _BUCKETS_PER_BINADE)
    return np.sign(buckets) * np.ldexp(fraction, power - 1 - _EXPONENT_BIAS)  # type: ignore[no-any-return]


def quantiles(sketch: AggregateState, q: float, low: Array, high: Array) -> Array:
    """numpy's linear quantile for each id below `len(low)`, given each one's extremes; NaN for no values."""
    if not 0 <= q <= 1:
        raise TensorQLError(f"a quantile lies between 0 and 1, not at {q}")
    result = np.full(len(low), np.nan)
    if not len(sketch.ids):
        return result
    groups = Segments.of_equal(sketch.ids)
    ids = sketch.ids[groups.starts]
    (buckets, counts) = sketch.data.T
    through = np.cumsum(counts)
    last = groups.sum(counts) - 1

    def value_at(rank: Array) -> Array:
        found = np.searchsorted(through, (through - counts)[groups.starts] + rank, "right")
        estimate = _middles(buckets[found]).clip(low[ids], high[ids])
        return np.where(rank == last, high[ids], estimate)

    rank = q * last
    below = value_at(np.floor(rank))
    above = value_at(np.ceil(rank))
    share = rank % 1
    result[ids] = np.where(below == above, below, below * (1 - share) + above * share)
    return result


class _Sketch(Tally):
    def kernel(self, layout: Layout) -> KernelCall:
        runs = Segments.of_equal(layout.ids)
        side = self.only_side
        most_cells = runs.sum(layout.segments.lengths).clip(max=2 * N_KEYS).sum()
        arrays = {
            "is_last": np.append(layout.ids[1:] != layout.ids[:-1], True),
            "table": np.zeros(2 * N_KEYS * SKETCH_COPIES, np.int32),
            "state": np.array(
                [0, N_KEYS, 0]
            ),  # The cells listed, and the lowest and highest key in the table.
            "listed": np.empty((most_cells, 3), np.int32),
        }
        finite_only = side is not None or layout.rules.finite_only
        return KernelCall(
            "sketch",
            layout,
            arrays,
            sides=[side] if side else SIDES,
            options=(finite_only,),
            nonfinite="refuse",
        )

    def from_kernel(self, call: KernelCall) -> AggregateState:
        segment, cell, count = call.arrays["listed"][: call.arrays["state"][0]].T
        bucket = np.where(cell == 1, 0, (cell // 2 + _BUCKET_OF_KEY_ZERO) * (1 - cell % 2 * 2))
        return self.state_of(call.layout.ids[segment], {"cell": bucket, "count": count})


@dataclass(frozen=True)
class ValueSketch(summary.OneSided, _Sketch):
    def reduce(self, batch: Batch) -> AggregateState:
        side = batch.side(self.side)
        left_out = either(batch.masked, side.nonfinite)
        return self.tally(batch, _buckets(without(side.real, left_out)), left_out)


@dataclass(frozen=True)
class ErrorSketch(_Sketch):
    SHORTCUT = True

    def reduce(self, batch: Batch) -> AggregateState:
        return self.tally(batch, _buckets(np.minimum(batch.abs_d, _LARGEST)), batch.excluded)

    def from_blocks(self, blocks: KnownBlocks) -> AggregateState:
        return self.state_of(blocks.ids, {"count": blocks.summaries[:, summary.FIELDS.index("n_finite")]})
