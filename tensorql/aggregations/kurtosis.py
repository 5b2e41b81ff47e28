"""`FourthMoments` gathers centred moments up to the fourth, for `kurtosis`."""

from __future__ import annotations

import numpy as np

from tensorql.aggregations.aggregation import Fields, RowAggregation
from tensorql.aggregations.batch import Batch, Layout, Segments, SideName, either, without
from tensorql.aggregations.kernels.call import KernelCall
from tensorql.aggregations.moments import centre, merge_centres
from tensorql.aggregations.results import AggregateResults
from tensorql.aggregations.summary import OneSided
from tensorql.core.dtypes import Array
from tensorql.core.records import dataclass


@dataclass(frozen=True)
class FourthMoments(OneSided, RowAggregation):
    """The moments are in units of the power of two above `largest`, as fourth powers soon leave float64."""

    FIELDS = ("n", "largest", "shift", "offset", "m2", "m3", "m4")

    def kernel(self, layout: Layout) -> KernelCall:
        return KernelCall("fourth_moments", layout, sides=[self.side], fields=self.FIELDS)

    def chunk(self, batch: Batch) -> Fields:
        side = batch.side(self.side)
        segments = batch.segments
        left_out = either(batch.masked, side.nonfinite)
        values = without(side.real, left_out)
        largest = segments.max(np.abs(values))
        power = -segments.spread(np.frexp(largest)[1])
        remainder = None if side.remainder is None else np.ldexp(side.remainder, power)
        shift, offset, centred = centre(np.ldexp(values, power), remainder, left_out, segments)
        squares = centred * centred
        return {
            "n": segments.lengths - segments.count(left_out),
            "largest": largest,
            "shift": shift,
            "offset": offset,
            "m2": segments.sum(squares),
            "m3": segments.sum(squares * centred),
            "m4": segments.sum(squares * squares),
        }

    def combine(self, fields: Fields, groups: Segments) -> Fields:
        count = fields["n"]
        largest = groups.max(fields["largest"])
        power = np.frexp(fields["largest"])[1] - groups.spread(np.frexp(largest)[1])
        m2, m3, m4 = (np.ldexp(fields[f"m{degree}"], degree * power) for degree in (2, 3, 4))
        centres = np.ldexp(fields["shift"], power), np.ldexp(fields["offset"], power)
        shift, offset, apart = merge_centres(count, *centres, groups)
        return {
            "n": groups.sum(count),
            "largest": largest,
            "shift": shift,
            "offset": offset,
            "m2": groups.sum(m2 + count * apart**2),
            "m3": groups.sum(m3 + 3 * apart * m2 + count * apart**3),
            "m4": groups.sum(m4 + 4 * apart * m3 + 6 * apart**2 * m2 + count * apart**4),
        }


def kurtosis(results: AggregateResults, side: SideName) -> Array:
    fields = results.fields(FourthMoments(side))
    return np.where(fields["m2"] > 0, fields["n"] * fields["m4"] / fields["m2"] ** 2 - 3, np.nan)
