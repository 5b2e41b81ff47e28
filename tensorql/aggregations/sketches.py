"""A quantile sketch counts values in buckets that are 1/64 of a binade wide, so sketches can be merged."""

from __future__ import annotations

import numpy as np

from tensorql.aggregations import summary
from tensorql.aggregations.aggregation import AggregateState, KnownBlocks, Tally
from tensorql.aggregations.batch import SIDES, Batch, Layout, Segments, either, without
from tensorql.aggregations.kernels.call import KernelCall
from tensorql.aggregations.kernels.constants import BUCKET_BITS, FIRST_KEY, N_KEYS, SKETCH_COPIES
from tensorql.core.dtypes import Array
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass

_BUCKETS_PER_BINADE = 1 << BUCKET_BITS
_EXPONENT_BIAS = 1074
_LARGEST = np.finfo(float).max

_BUCKET_OF_KEY_ZERO = FIRST_KEY + (_EXPONENT_BIAS - 1021) * _BUCKETS_PER_BINADE


def _buckets(values: Array) -> Array:
    """Return bucket numbers that sort as the finite `values` do. Bucket 0 holds zero alone."""
    fraction, power = np.frexp(values)
    within = (np.abs(fraction) * (2 * _BUCKETS_PER_BINADE)).astype(np.int32)
    return ((power + _EXPONENT_BIAS) * _BUCKETS_PER_BINADE + within) * np.sign(fraction).astype(np.int32)  # type: ignore[no-any-return]


def _middles(buckets: Array) -> Array:
    power, within = np.divmod(np.abs(buckets).astype(np.int64), _BUCKETS_PER_BINADE)
    fraction = (within + _BUCKETS_PER_BINADE + 0.5) / (2 * _BUCKETS_PER_BINADE)
    return np.sign(buckets) * np.ldexp(fraction, power - 1 - _EXPONENT_BIAS)  # type: ignore[no-any-return]


def quantiles(sketch: AggregateState, q: float, low: Array, high: Array) -> Array:
    """Return numpy's linear quantile for each id below `len(low)`, given each one's extremes.

    An id with no values gets NaN.
    """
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
            # The state holds the number of cells listed, and the lowest and highest key in the table.
            "state": np.array([0, N_KEYS, 0]),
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
        sign = 1 - 2 * (cell % 2)
        bucket = np.where(cell == 1, 0, sign * (cell // 2 + _BUCKET_OF_KEY_ZERO))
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
