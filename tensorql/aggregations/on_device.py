"""These are the common aggregations in torch, which reduce a live tensor on the device that holds it.

Each returns its fields as tensors, so that nothing waits for the device. Whoever has such a tensor has
imported torch.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any

from tensorql.aggregations.aggregation import Aggregation
from tensorql.aggregations.batch import SideName
from tensorql.aggregations.differences import Details, Differences, MaxRelative
from tensorql.aggregations.scale import ORDINARY_EXPONENT
from tensorql.aggregations.summary import Summary
from tensorql.aggregations.tolerance import ORDINARY_SIZE
from tensorql.core.dtypes import DType
from tensorql.core.once import once
from tensorql.core.records import dataclass

DeviceFields = dict[str, Any]


@dataclass(eq=False)
class Piece:
    """A `Piece` is a C-order run of a tensor, on each side that is read."""

    values: Mapping[SideName, Any]
    """`values` are flat, and float64."""
    dtypes: Mapping[SideName, DType]
    start: int

    @once
    def d(self) -> Any:
        return self.values["act"] - self.values["ref"]

    @once
    def abs_d(self) -> Any:
        return self.d.abs()

    @once
    def abs_r(self) -> Any:
        return self.values["ref"].abs()

    def is_ordinary(self) -> Any:
        """Tell whether the fields hold. NaN, inf and values whose squares leave float64 are left to numpy."""
        flags = []
        for side, values in self.values.items():
            sizes = values.abs()
            flags.append(sizes.max() < 2.0**ORDINARY_EXPONENT)
            if self.dtypes[side].itemsize == 8:
                flags.append(((sizes > 2.0**-ORDINARY_EXPONENT) | (sizes == 0)).all())
        return sys.modules["torch"].stack(flags).all()

    def mismatches(self, aggregation: Differences | Details) -> Any:
        atol, rtol = aggregation.tolerance_for(self.dtypes["ref"], self.dtypes["act"])
        return self.abs_d > atol + rtol * self.abs_r


def _differences(aggregation: Differences, piece: Piece) -> DeviceFields:
    r, a = piece.values["ref"], piece.values["act"]
    worst = piece.abs_d.argmax()
    largest_r = piece.abs_r.max()
    return {
        "n_compared": r.new_full((), len(r)),
        "mismatched": piece.mismatches(aggregation).any(),
        "size_max": largest_r.clamp(max=ORDINARY_SIZE),
        "max_d": piece.abs_d.take(worst),
        "scale_r": largest_r,
        "scale_a": a.abs().max(),
        "sum_abs_d": piece.abs_d.sum(),
        "sum_dd": piece.d @ piece.d,
        "sum_rr": r @ r,
        "sum_aa": a @ a,
        "sum_ra": r @ a,
        "size_sum": piece.abs_r.sum(),
        "worst_at": piece.start + worst,
        "ref_value": r.take(worst),
        "act_value": a.take(worst),
    }


def _details(aggregation: Details, piece: Piece) -> DeviceFields:
    mismatches = piece.mismatches(aggregation)
    return {
        "n_diff": piece.d.count_nonzero(),
        "n_mismatch": mismatches.sum(),
        "sum_tolerated": piece.abs_d.masked_fill(mismatches, 0).sum(),
        "scale_d": piece.abs_d.max(),
        "max_r": piece.abs_r.max(),
        "max_a": piece.values["act"].abs().max(),
        "sum_d": piece.d.sum(),
        "sum_abs_r": piece.abs_r.sum(),
    }


def _max_relative(aggregation: MaxRelative, piece: Piece) -> DeviceFields:
    is_zero = piece.abs_r == 0
    relative = (piece.abs_d / piece.abs_r).masked_fill_(is_zero, 0)
    return {"max": relative.max(), "at_zero": (is_zero & (piece.abs_d > 0)).any()}


def _summary(aggregation: Summary, piece: Piece) -> DeviceFields:
    values = piece.values[aggregation.side]
    low, high = values.aminmax()
    shift = values.mean().clamp(low, high)  # A constant tensor then has no spread at all.
    shifted = values - shift
    offset = shifted.mean()
    shifted -= offset
    return {
        "n_finite": values.new_full((), len(values)),
        "n_zero": (values == 0).sum(),
        "n_neg": (values < 0).sum(),
        "min": low + 0,
        "max": high + 0,
        "sum": values.sum(),
        "sum_abs": values.abs().sum(),
        "sum_sq": values @ values,
        "shift": shift,
        "offset": offset,
        "m2": shifted @ shifted,
        "first": values[0].clone(),
    }


DEVICE_FORMS: dict[type[Aggregation], Callable[[Any, Piece], DeviceFields]] = {
    Differences: _differences,
    Details: _details,
    MaxRelative: _max_relative,
    Summary: _summary,
}
