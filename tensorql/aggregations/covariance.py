"""`Covariance` gathers the centred second moments of a pair, for `pearson` and `nmse`."""

from __future__ import annotations

import numpy as np

from tensorql.aggregations import summary
from tensorql.aggregations.aggregation import AggregateState, Fields, KnownBlocks, RowAggregation
from tensorql.aggregations.batch import Batch, Layout, Segments
from tensorql.aggregations.kernels.call import KernelCall
from tensorql.aggregations.moments import centre, merge_centres
from tensorql.aggregations.scale import common_units, inner, scaled, times_two_to
from tensorql.core.dtypes import Array, DType
from tensorql.core.records import dataclass

_PRODUCTS = {"m2_r": ("r", "r"), "m2_a": ("a", "a"), "co": ("r", "a")}
_CENTRES = ("shift_r", "offset_r", "shift_a", "offset_a")


@dataclass(frozen=True)
class Covariance(RowAggregation):
    FIELDS = ("n", "max_r", "max_a", *_PRODUCTS, *_CENTRES, *(f"{name}_imag" for name in _CENTRES))

    def has_shortcut(self, dtype: DType) -> bool:
        return dtype.kind != "complex"  # Stored blocks describe the modulus.

    def kernel(self, layout: Layout) -> KernelCall:
        return KernelCall("covariance", layout, fields=self.FIELDS, nonfinite="skip")

    def chunk(self, batch: Batch) -> Fields:
        segments = batch.segments
        centred = {}
        fields = {"n": segments.lengths - segments.count(batch.unusable)}
        for letter, values, side in (("r", batch.r, batch.ref), ("a", batch.a, batch.act)):
            largest = segments.max(np.abs(values))
            fields[f"max_{letter}"] = largest
            values = scaled(values, largest, segments)
            shift, offset, centred[letter] = centre(values, side.remainder, batch.unusable, segments)
            fields |= _centre_fields(letter, shift, offset)
        return fields | {
            name: segments.sum(inner(centred[x], centred[y])) for name, (x, y) in _PRODUCTS.items()
        }

    def from_blocks(self, blocks: KnownBlocks) -> AggregateState:
        known = dict(zip(summary.FIELDS, blocks.summaries.T))
        fields = {"n": known["n_finite"], **dict.fromkeys(_PRODUCTS, known["m2"])}
        for letter in "ra":
            fields[f"max_{letter}"] = summary.largest(known)
            fields |= _centre_fields(letter, known["shift"], known["offset"])
        return self.state_of(blocks.ids, fields)

    def combine(self, fields: Fields, groups: Segments) -> Fields:
        count = fields["n"]
        powers = {}
        apart = {}
        merged = {"n": groups.sum(count)}
        for letter in "ra":
            merged[f"max_{letter}"], powers[letter] = common_units(fields[f"max_{letter}"], groups)
            shift = fields[f"shift_{letter}"] + 1j * fields[f"shift_{letter}_imag"]
            offset = fields[f"offset_{letter}"] + 1j * fields[f"offset_{letter}_imag"]
            shift = times_two_to(shift, powers[letter])
            offset = times_two_to(offset, powers[letter])
            shift, offset, apart[letter] = merge_centres(count, shift, offset, groups)
            merged |= _centre_fields(letter, shift, offset)
        for name, (x, y) in _PRODUCTS.items():
            within = np.ldexp(fields[name], powers[x] + powers[y])
            merged[name] = groups.sum(within + count * inner(apart[x], apart[y]))
        return merged


def _centre_fields(letter: str, shift: Array, offset: Array) -> Fields:
    return {
        f"shift_{letter}": shift.real,
        f"shift_{letter}_imag": shift.imag,
        f"offset_{letter}": offset.real,
        f"offset_{letter}_imag": offset.imag,
    }
