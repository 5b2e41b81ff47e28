"""These aggregations are behind a diff's status and its everyday metrics."""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from tensorql.aggregations import summary
from tensorql.aggregations.aggregation import AggregateState, Fields, KnownBlocks, RowAggregation
from tensorql.aggregations.batch import Batch, Layout, Segments, either, without
from tensorql.aggregations.kernels.call import KernelCall
from tensorql.aggregations.scale import common_units, inner, scaled, scaled_difference
from tensorql.aggregations.tolerance import ORDINARY_SIZE, default_tolerance
from tensorql.core.dtypes import Array, DType, narrower_float
from tensorql.core.records import dataclass

_COUNTS = ("n_compared", "n_masked", "n_nonfinite")
_WORST = ("worst_at", "ref_value", "ref_rest", "act_value", "act_rest")

# Each sum is in the units of these sides.
_SUMS = {"sum_abs_d": "d", "sum_dd": "dd", "sum_rr": "rr", "sum_aa": "aa", "sum_ra": "ra", "size_sum": "r"}

UNITS = {"d": "max_d", "r": "scale_r", "a": "scale_a"}
"""These fields pick the units. A `scale` is the largest magnitude, or any that picks the same."""


@dataclass(frozen=True)
class _Tolerant(RowAggregation):
    tolerance: tuple[float, float] | None = None
    """`tolerance` holds atol and rtol, or None for those of the dtypes."""

    SHORTCUT = True

    def tolerance_for(self, ref: DType, act: DType) -> tuple[float, float]:
        return self.tolerance or default_tolerance(ref, act)

    def _call(self, kernel: str, layout: Layout) -> KernelCall:
        atol, rtol = map(float, self.tolerance_for(layout.ref, layout.act))
        return KernelCall(kernel, layout, {"atol": atol, "rtol": rtol}, fields=self.FIELDS)

    def _mismatches(self, batch: Batch) -> Array | None:
        atol, rtol = self.tolerance_for(batch.ref.dtype, batch.act.dtype)
        beyond = batch.abs_d > (atol + rtol * batch.abs_r if rtol else atol)
        return either(beyond, batch.unmatched)


@dataclass(frozen=True)
class Differences(_Tolerant):
    """`Differences` gathers what every diff needs.

    The kernel's time goes with the number of fields, so the rest are `Details`.

    `size_sum` is the sum of |r|, and `size_max` the largest |r| up to `ORDINARY_SIZE`. They only decide the
    status of a row without a mismatch, so the kernel stops gathering them at the first.
    """

    FIELDS = (*_COUNTS, "mismatched", "size_max", *UNITS.values(), *_SUMS, *_WORST)

    @property
    def details(self) -> Details:
        return Details(self.tolerance)

    def kernel(self, layout: Layout) -> KernelCall:
        return self._call("differences", layout)

    def from_kernel(self, call: KernelCall) -> AggregateState:
        worst_at = self.fields(call.out)["worst_at"]
        worst_at[:] = call.layout.position(call.layout.segments.starts + worst_at.astype(np.int64))
        return super().from_kernel(call)

    def chunk(self, batch: Batch) -> Fields:
        segments = batch.segments
        abs_d = batch.abs_d
        n_masked = segments.count(batch.excluded)
        n_nonfinite = segments.count(batch.unmatched)
        fields = {
            "n_compared": segments.lengths - n_masked,
            "n_masked": n_masked,
            "n_nonfinite": n_nonfinite,
            "mismatched": segments.count(self._mismatches(batch)) > 0,
            "max_d": segments.max(abs_d),
            "scale_r": segments.max(batch.abs_r),
            "scale_a": segments.max(np.abs(batch.a)),
        }
        r = scaled(batch.r, fields["scale_r"], segments)
        a = scaled(batch.a, fields["scale_a"], segments)
        d = scaled_difference(batch, fields["max_d"], segments)
        fields["sum_abs_d"] = segments.sum(abs_d if d is batch.d else np.abs(d))
        fields["size_sum"] = segments.sum(batch.abs_r if r is batch.r else np.abs(r))
        fields["size_max"] = np.minimum(fields["scale_r"], ORDINARY_SIZE)
        for name, first, second in (("sum_dd", d, d), ("sum_rr", r, r), ("sum_aa", a, a), ("sum_ra", r, a)):
            fields[name] = segments.sum(inner(first, second))
        worst = segments.first(without(abs_d, batch.excluded, -1) == segments.spread(fields["max_d"]))
        if batch.unmatched is not None:
            worst = np.where(n_nonfinite > 0, segments.first(batch.unmatched), worst)
        found = (batch.position(worst), *batch.ref.elements(worst), *batch.act.elements(worst))
        return fields | dict(zip(_WORST, found))

    def from_blocks(self, blocks: KnownBlocks) -> AggregateState:
        known = dict(zip(summary.FIELDS, blocks.summaries.T))
        fields = {"n_compared": known["n_finite"]}
        fields |= dict.fromkeys(("scale_r", "scale_a"), summary.largest(known))
        fields |= dict.fromkeys(("sum_rr", "sum_aa", "sum_ra"), known["sum_sq"])
        fields["size_sum"] = known["sum_abs"]
        fields["size_max"] = np.minimum(summary.largest(known), ORDINARY_SIZE)
        fields |= dict(zip(_WORST, (blocks.positions, *[known["first"], known["first_rest"]] * 2)))
        return self.state_of(blocks.ids, fields)

    def combine(self, fields: Fields, groups: Segments) -> Fields:
        merged = {name: groups.sum(fields[name]) for name in _COUNTS}
        merged |= {name: groups.max(fields[name]) for name in ("mismatched", "size_max")}
        powers = {}
        for letter, name in UNITS.items():
            merged[name], powers[letter] = common_units(fields[name], groups)
        for name, letters in _SUMS.items():
            merged[name] = groups.sum(np.ldexp(fields[name], sum(powers[letter] for letter in letters)))
        broken = fields["n_nonfinite"] > 0
        largest = (fields["max_d"] == groups.spread(merged["max_d"])) & (fields["n_compared"] > 0)
        group_is_broken = groups.spread(groups.max(broken))
        is_candidate = np.where(group_is_broken, broken, largest)
        position = without(fields["worst_at"], ~is_candidate, np.inf)
        winner = groups.first(position == groups.spread(groups.min(position)))
        return merged | {name: fields[name][winner] for name in _WORST}


@dataclass(frozen=True)
class Details(_Tolerant):
    """`Details` gathers the counts, maxima and plain sums that only some metrics need."""

    FIELDS = (
        *("n_diff", "n_mismatch", "scale_d", "max_r", "max_a", "sum_d", "sum_abs_r", "sum_d_imag"),
        "quarter_max_d",  # This is set only where the largest difference overflows.
        "sum_tolerated",  # This sums |d| over the elements that are no mismatch, in units of 1.
    )

    def kernel(self, layout: Layout) -> KernelCall:
        return self._call("details", layout)

    def chunk(self, batch: Batch) -> Fields:
        segments = batch.segments
        max_d = segments.max(batch.abs_d)
        max_r = segments.max(batch.abs_r)
        d = scaled_difference(batch, max_d, segments)
        r = scaled(batch.r, max_r, segments)
        mismatches = self._mismatches(batch)
        fields = {
            "n_diff": segments.count(either(batch.abs_d > 0, batch.unmatched)),
            "n_mismatch": segments.count(mismatches),
            "sum_tolerated": segments.sum(without(batch.abs_d, mismatches)),
            "scale_d": max_d,
            "max_r": max_r,
            "max_a": segments.max(np.abs(batch.a)),
            "sum_d": segments.sum(d.real),
            "sum_abs_r": segments.sum(batch.abs_r if r is batch.r else np.abs(r)),
        }
        if np.isinf(max_d).any():
            fields["quarter_max_d"] = segments.max(np.abs(batch.a / 4 - batch.r / 4))
        if d.dtype.kind == "c":
            fields["sum_d_imag"] = segments.sum(d.imag)
        return fields

    def from_blocks(self, blocks: KnownBlocks) -> AggregateState:
        known = dict(zip(summary.FIELDS, blocks.summaries.T))
        fields = {"sum_abs_r": known["sum_abs"], **dict.fromkeys(("max_r", "max_a"), summary.largest(known))}
        return self.state_of(blocks.ids, fields)

    def combine(self, fields: Fields, groups: Segments) -> Fields:
        merged = {name: groups.sum(fields[name]) for name in ("n_diff", "n_mismatch", "sum_tolerated")}
        merged |= {name: groups.max(fields[name]) for name in ("max_a", "quarter_max_d")}
        for largest, sums in (("scale_d", ("sum_d", "sum_d_imag")), ("max_r", ("sum_abs_r",))):
            merged[largest], power = common_units(fields[largest], groups)
            merged |= {name: groups.sum(np.ldexp(fields[name], power)) for name in sums}
        return merged


class Maximum(RowAggregation):
    """A `Maximum` keeps the largest of some quantity that is zero where the sides agree."""

    FIELDS: ClassVar[tuple[str, ...]] = ("max",)
    SHORTCUT = True

    def combine(self, fields: Fields, groups: Segments) -> Fields:
        return {name: groups.max(fields[name]) for name in self.FIELDS}


@dataclass(frozen=True)
class MaxRelative(Maximum):
    FIELDS = ("max", "at_zero")
    """The second is 1 if there is an error where the reference is 0, which the first leaves out."""

    def kernel(self, layout: Layout) -> KernelCall:
        return KernelCall("max_relative", layout, fields=self.FIELDS)

    def chunk(self, batch: Batch) -> Fields:
        relative = batch.abs_d / batch.abs_r
        if (overflowed := np.isinf(batch.abs_d)).any():
            relative = np.where(overflowed, np.abs(batch.a / 4 - batch.r / 4) / np.abs(batch.r / 4), relative)
        zero = batch.abs_r == 0
        segments = batch.segments
        at_zero = segments.count(zero & (batch.abs_d > 0)) > 0
        return {"max": segments.max(without(relative, zero)), "at_zero": at_zero}


@dataclass(frozen=True)
class BytesDiffer(Maximum):
    def kernel(self, layout: Layout) -> KernelCall:
        return KernelCall("bytes_differ", layout, fields=self.FIELDS)

    def chunk(self, batch: Batch) -> Fields:
        if batch.ref.dtype is not batch.act.dtype:
            return {"max": np.ones(len(batch.ids))}
        word = f"u{min(8, batch.ref.dtype.itemsize)}"
        differs = batch.ref.stored.view(word) != batch.act.stored.view(word)
        if len(differs) > batch.segments.size:  # An element takes several words.
            differs = differs.reshape(batch.segments.size, -1).any(1)
        return {"max": batch.segments.count(differs) > 0}


@dataclass(frozen=True)
class MaxUlp(Maximum):
    """Both sides are first rounded to the narrower float type. Integers step by 1."""

    def kernel(self, layout: Layout) -> KernelCall:
        if (narrow := narrower_float(layout.ref, layout.act)) is None:
            return KernelCall("max_error", layout, fields=self.FIELDS)
        return KernelCall("max_ulp", layout, fields=self.FIELDS, options=(narrow,))

    def chunk(self, batch: Batch) -> Fields:
        if (narrow := narrower_float(batch.ref.dtype, batch.act.dtype)) is None:
            return {"max": batch.segments.max(batch.abs_d)}
        steps = _steps(batch.r.real, batch.a.real, narrow)
        if batch.d.dtype.kind == "c":
            steps = np.maximum(steps, _steps(batch.r.imag, batch.a.imag, narrow))
        return {"max": batch.segments.max(steps)}


def _steps(r: Array, a: Array, dtype: DType) -> Array:
    from_zero_r = _steps_from_zero(r, dtype)
    from_zero_a = _steps_from_zero(a, dtype)
    same_side = np.signbit(r) == np.signbit(a)
    through_zero: Array = from_zero_a.astype(float) + from_zero_r
    return np.where(same_side, np.abs(from_zero_a - from_zero_r), through_zero).astype(float, copy=False)


def _steps_from_zero(values: Array, dtype: DType) -> Array:
    magnitude = np.abs(values)
    binade = np.frexp(np.maximum(magnitude, 2.0**dtype.min_exponent))[1].astype(np.int64) - 1
    within = np.rint(np.ldexp(magnitude, dtype.mantissa_bits - binade)).astype(np.int64)
    return ((binade - dtype.min_exponent) << dtype.mantissa_bits) + within
