"""A summary holds the statistics of one side. Ingest stores its fields for every block."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from tensorql.aggregations.aggregation import AggregateState, Aggregation, Fields, KnownBlocks, RowAggregation
from tensorql.aggregations.batch import Batch, Layout, Segments, SideName, either, without
from tensorql.aggregations.kernels.call import KernelCall
from tensorql.aggregations.moments import centre, merge_centres
from tensorql.aggregations.scale import common_units, scaled
from tensorql.core.dtypes import Array, DType
from tensorql.core.records import dataclass
from tensorql.jit.policy import CompilerError, decodable

FIELDS = (
    *("n_finite", "n_nan", "n_posinf", "n_neginf", "n_zero", "n_neg", "min", "max"),
    *("sum", "sum_abs", "sum_sq", "shift", "offset", "m2", "first", "first_rest"),
)
"""These fields are part of the store format.

Sums, `shift`, `offset` and `m2` are in the units that `scale.py` describes. `first` and `first_rest` are the
segment's first element, as `Side.elements` gives it.
"""


def largest(fields: Fields) -> Array:
    return np.maximum(np.abs(fields["min"]), np.abs(fields["max"]))


def n_nonfinite(fields: Fields) -> Array:
    count: Array = fields["n_nan"] + fields["n_posinf"] + fields["n_neginf"]
    return count


def summarise(values: Array, dtype: DType, starts: Array, compiled: bool) -> Array:
    """Return a row of `FIELDS` for each segment of flat, storage-typed `values`."""
    numbers = np.arange(len(starts))
    summary = Summary("ref")
    segments = Segments(np.asarray(starts, np.int64), len(values))
    layout = Layout(dtype, dtype, segments, numbers, numbers, np.asarray)
    batch = layout.batch(0, len(starts), [values])
    rows = np.zeros((len(starts), len(FIELDS)))
    left = np.ones(len(starts), bool)
    if compiled and decodable(dtype):
        with suppress(CompilerError):
            call = summary.kernel(layout)
            if not call.run(batch):
                return call.out
            rows = call.out
            left = call.refused
    with np.errstate(all="ignore"):
        for part in batch.parts():
            if (own := left[part.ids]).any():
                rows[part.ids[own]] = summary.reduce(part).data[own]
    return rows


@dataclass(frozen=True)
class OneSided(Aggregation):
    side: SideName

    @property
    def only_side(self) -> SideName:
        return self.side


@dataclass(frozen=True)
class Summary(OneSided, RowAggregation):
    FIELDS = FIELDS
    SHORTCUT = True

    def kernel(self, layout: Layout) -> KernelCall:
        return KernelCall("summary", layout, sides=[self.side], fields=FIELDS)

    def chunk(self, batch: Batch) -> Fields:
        side = batch.side(self.side)
        segments = batch.segments
        left_out = either(batch.masked, side.nonfinite)
        fields = {"n_finite": segments.lengths - segments.count(left_out)}
        if side.nonfinite is not None:
            shown = without(side.real, batch.masked)
            for name, test in (("n_nan", np.isnan), ("n_posinf", np.isposinf), ("n_neginf", np.isneginf)):
                fields[name] = segments.count(test(shown) & side.nonfinite)
        fields |= _extremes(fields["n_finite"], side.real, side.real, left_out, segments)
        values = without(side.real, left_out)
        fields["n_zero"] = segments.count(values == 0) - segments.count(left_out)
        fields["n_neg"] = segments.count(values < 0)
        values = scaled(values, largest(fields), segments)
        fields["shift"], fields["offset"], centred = centre(values, side.remainder, left_out, segments)
        fields["first"], fields["first_rest"] = side.elements(segments.starts)
        terms = {"sum": values, "sum_abs": np.abs(values), "sum_sq": values * values, "m2": centred * centred}
        return fields | {name: segments.sum(term) for name, term in terms.items()}

    def from_blocks(self, blocks: KnownBlocks) -> AggregateState:
        return AggregateState(blocks.ids, blocks.summaries)

    def combine(self, fields: Fields, groups: Segments) -> Fields:
        count = fields["n_finite"]
        merged = {name: groups.sum(fields[name]) for name in FIELDS if name.startswith("n_")}
        merged |= _extremes(merged["n_finite"], fields["min"], fields["max"], count == 0, groups)
        _, power = common_units(largest(fields), groups)
        shift = np.ldexp(fields["shift"], power)
        offset = np.ldexp(fields["offset"], power)
        merged["shift"], merged["offset"], apart = merge_centres(count, shift, offset, groups)
        merged["m2"] = groups.sum(np.ldexp(fields["m2"], 2 * power) + count * apart * apart)
        for name, degree in (("sum", 1), ("sum_abs", 1), ("sum_sq", 2)):
            merged[name] = groups.sum(np.ldexp(fields[name], degree * power))
        return merged


def _extremes(count: Array, lows: Array, highs: Array, left_out: Array | None, segments: Segments) -> Fields:
    return {
        "min": without(segments.min(without(lows, left_out, np.inf)), count == 0) + 0.0,
        "max": without(segments.max(without(highs, left_out, -np.inf)), count == 0) + 0.0,
    }


@dataclass(frozen=True)
class InRange(OneSided, RowAggregation):
    low: float
    high: float
    FIELDS = ("count",)

    def kernel(self, layout: Layout) -> KernelCall:
        bounds = {"low": float(self.low), "high": float(self.high)}
        return KernelCall(
            "in_range", layout, bounds, sides=[self.side], fields=self.FIELDS, nonfinite="refuse"
        )

    def chunk(self, batch: Batch) -> Fields:
        values = without(batch.side(self.side).real, batch.masked, np.nan)
        return {"count": batch.segments.count((values >= self.low) & (values <= self.high))}

    def combine(self, fields: Fields, groups: Segments) -> Fields:
        return {"count": groups.sum(fields["count"])}
