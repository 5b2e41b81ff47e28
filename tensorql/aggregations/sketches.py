"""Mergeable quantile sketches: counts in buckets that are 1/64 of a binade wide."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tensorql.aggregations import summary
from tensorql.aggregations.aggregation import AggregateState, KnownBlocks, Tally
from tensorql.aggregations.batch import Batch, Segments, either, without
from tensorql.core.dtypes import Array
from tensorql.core.errors import TensorQLError

_BUCKETS_PER_BINADE = 64  # A bucket's middle is within 0.8% of all of it.
_EXPONENT_BIAS = 1074
_LARGEST = np.finfo(float).max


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
    ids, (buckets, counts) = sketch.ids[groups.starts], sketch.data.T
    through, last = np.cumsum(counts), groups.sum(counts) - 1

    def value_at(rank: Array) -> Array:
        found = np.searchsorted(through, (through - counts)[groups.starts] + rank, "right")
        estimate = _middles(buckets[found]).clip(low[ids], high[ids])
        return np.where(rank == last, high[ids], estimate)

    rank = q * last
    below, above, share = value_at(np.floor(rank)), value_at(np.ceil(rank)), rank % 1
    result[ids] = np.where(below == above, below, below * (1 - share) + above * share)
    return result


@dataclass(frozen=True)
class ValueSketch(summary.OneSided, Tally):
    def reduce(self, batch: Batch) -> AggregateState:
        side = batch.side(self.side)
        left_out = either(batch.masked, side.nonfinite)
        return self.tally(batch, _buckets(without(side.real, left_out)), left_out)


@dataclass(frozen=True)
class ErrorSketch(Tally):
    SHORTCUT = True

    def reduce(self, batch: Batch) -> AggregateState:
        return self.tally(batch, _buckets(np.minimum(batch.abs_d, _LARGEST)), batch.excluded)

    def from_blocks(self, blocks: KnownBlocks) -> AggregateState:
        return self.state_of(blocks.ids, {"count": blocks.summaries[:, summary.FIELDS.index("n_finite")]})
