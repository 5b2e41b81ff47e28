"""The aggregation that finds where the outliers of a pair lie: errors beyond the tolerance and the noise."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from math import ldexp

import numpy as np

from tensorql.aggregations.aggregation import AggregateState, Aggregation, Fields
from tensorql.aggregations.batch import Batch, Layout, Segments, without
from tensorql.aggregations.kernels.call import KernelCall
from tensorql.core.boxes import Shape, c_strides
from tensorql.core.dtypes import Array, DType, value_table

MAX_LISTED = 8

_TOTALS = -1
"""In place of an axis: the row that holds an id's counts and sums."""
_BEYOND = 1 << 62
_COUNTS = ("n_outliers", "n_other_mismatches", "n_unequal", "n_nonfinite", "n_too_large")
_SUMS = ("outlier_error", "other_error", "too_large_error", "outlier_signal", "other_signal")


def largest_value(dtype: DType) -> float:
    if dtype.kind == "int":
        return float((1 << dtype.bits - (dtype.storage.kind == "i")) - 1)
    if not dtype.inexact:
        return float("inf")
    if dtype.itemsize == 1:
        table = value_table(dtype.name)
        return float(table[np.isfinite(table)].max())
    return ldexp(2 - dtype.epsilon, 1 - dtype.min_exponent)


@dataclass(frozen=True)
class OutlierCriteria:
    """What makes an error of one pair an outlier. An unmatched NaN or inf always is one."""

    shape: Shape
    atol: float
    rtol: float
    background: float
    """Errors up to this size are noise."""
    limit: float
    """The largest value that the actual can hold."""
    unit: float
    """The pair's largest magnitude."""


@dataclass(frozen=True)
class Extent:
    """The indices along one axis that hold an outlier."""

    low: int
    high: int
    few: list[int] | None
    """All of them, in order, unless there are many."""


@dataclass(frozen=True)
class ErrorProfile:
    """An `error` is a sum of squared differences, and a `signal` one of squared reference values.

    Both are in units of the pair's largest magnitude.
    """

    n_outliers: int
    n_other_mismatches: int
    n_unequal: int
    """Finite elements that differ at all."""
    n_nonfinite: int
    n_too_large: int
    """Outliers where the reference is beyond the actual's range."""
    outlier_error: float
    other_error: float
    too_large_error: float
    outlier_signal: float
    other_signal: float
    extents: list[Extent]
    """One for each axis, if there are outliers."""
    only_value: complex | None
    """What every element of the actual is, if they are all alike."""


@dataclass(frozen=True, eq=False)
class Outliers(Aggregation):
    """Keeps, for each id, one row of totals, and a row for each of a few indices along each axis."""

    criteria: Mapping[int, OutlierCriteria]
    """By id."""

    FIELDS = ("axis", "index", *_COUNTS, *_SUMS, "varies", "first_real", "first_imag")
    SHAREABLE = False
    NEEDS_RUNS = True

    def kernel(self, layout: Layout) -> KernelCall | None:
        if layout.masked:
            return None
        rows, which = np.unique(layout.ids, return_inverse=True)
        criteria = [self.criteria[row] for row in rows.tolist()]
        n_axes = max(1, *(len(own.shape) for own in criteria))
        sizes = np.array([(*own.shape[::-1], *[1] * n_axes)[:n_axes] for own in criteria])[which]
        arrays = layout.places() | {"sizes": sizes, "n_columns": sizes[:, 0], "n_axes": np.array(n_axes)}
        arrays["ndim"] = np.array([len(own.shape) for own in criteria])[which]
        arrays["extents"] = np.tile([_BEYOND] * MAX_LISTED + [-1], (len(which), n_axes, 1))
        for name in ("atol", "rtol", "background", "limit", "unit"):
            arrays[name] = np.array([getattr(own, name) for own in criteria], float)[which]
        return KernelCall(
            "outliers", layout, arrays, fields=self.FIELDS, options=(MAX_LISTED,), nonfinite="refuse"
        )

    def from_kernel(self, call: KernelCall) -> AggregateState:
        self.fields(call.out)["axis"][:] = _TOTALS
        extents = call.arrays["extents"]
        segment, from_last, place = np.nonzero((extents >= 0) & (extents < _BEYOND))
        axis, index = call.arrays["ndim"][segment] - 1 - from_last, extents[segment, from_last, place]
        places = self.state_of(call.layout.ids[segment], {"axis": axis, "index": index})
        return self.merge([super().from_kernel(call), places.take((axis >= 0) & ~call.refused[segment])])

    def reduce(self, batch: Batch) -> AggregateState:
        segments, criteria = batch.segments, [self.criteria[row] for row in batch.ids.tolist()]
        settings = np.array([(own.atol, own.rtol, own.background, own.limit, own.unit) for own in criteria])
        atol, rtol, background, limit, unit = map(segments.spread, settings.T)
        mismatched = batch.abs_d > atol + rtol * batch.abs_r
        outlier = mismatched & (batch.abs_d > background)
        n_other_mismatches = segments.count(mismatched) - segments.count(outlier)
        if batch.unmatched is not None:
            outlier |= batch.unmatched
        error, signal = np.square(batch.abs_d / unit), np.square(batch.abs_r / unit)
        totals = {"n_other_mismatches": n_other_mismatches, "n_nonfinite": segments.count(batch.unmatched)}
        totals["n_unequal"] = segments.count(batch.abs_d > 0)
        places = []
        if len(at := np.flatnonzero(outlier)):
            magnitude, segment = np.abs(batch.ref.wide[at]), segments.containing(at)
            limits = np.broadcast_to(limit, outlier.shape)[at]
            too_large = (magnitude > limits) & np.isfinite(magnitude)
            runs = Segments.of_equal(segment)
            owners = segment[runs.starts]
            sums = {
                "n_outliers": runs.lengths,
                "n_too_large": runs.count(too_large),
                "outlier_error": runs.sum(error[at]),
                "outlier_signal": runs.sum(signal[at]),
                "too_large_error": runs.sum(without(error[at], ~too_large)),
            }
            totals |= {name: np.bincount(owners, values, len(criteria)) for name, values in sums.items()}
            for owner, positions in zip(owners.tolist(), np.split(batch.position(at), runs.starts[1:])):
                places += self._places(batch.ids[owner], positions)
            error[at] = signal[at] = 0
        totals |= {"other_error": segments.sum(error), "other_signal": segments.sum(signal)}
        totals |= {"axis": np.full(len(criteria), _TOTALS), **_constancy(batch.act.wide, segments)}
        return AggregateState.joined([self.state_of(batch.ids, totals), *places])

    def _places(self, row: int, positions: Array) -> list[AggregateState]:
        shape, places = self.criteria[row].shape, []
        for axis, stride in enumerate(c_strides(shape)):
            indices = np.sort(positions // stride % shape[axis])
            indices = indices[Segments.of_equal(indices).starts]
            indices = indices[_worth_keeping(Segments(np.zeros(1, np.int64), len(indices)))]
            fields = {"axis": np.full(len(indices), axis), "index": indices}
            places.append(self.state_of(np.full(len(indices), row), fields))
        return places

    def merge_sorted(self, state: AggregateState) -> AggregateState:
        fields = self.fields(state.data)
        state = state.take(np.lexsort([fields["index"], fields["axis"], state.ids]))
        fields = self.fields(state.data)
        groups = Segments.of_equal(state.ids, fields["axis"], fields["index"])
        merged = {name: fields[name][groups.starts] for name in ("axis", "index")}
        merged |= {name: groups.sum(fields[name]) for name in (*_COUNTS, *_SUMS)}
        firsts = fields["first_real"].astype(complex)
        firsts.imag = fields["first_imag"]
        merged |= _constancy(firsts, groups)
        merged["varies"] |= groups.max(fields["varies"]) > 0
        ids = state.ids[groups.starts]
        return self.state_of(ids, merged).take(_worth_keeping(Segments.of_equal(ids, merged["axis"])))

    def profile(self, state: AggregateState, act: DType) -> ErrorProfile:
        """From the merged rows of one id."""
        fields = self.fields(state.data)
        totals = {name: column[0].item() for name, column in fields.items()}
        extents = []
        for axis in range(int(fields["axis"][-1]) + 1):
            indices = fields["index"][fields["axis"] == axis].astype(np.int64).tolist()
            extents.append(Extent(indices[0], indices[-1], indices if len(indices) <= MAX_LISTED else None))
        first = totals["first_real"]
        if act.kind == "complex":
            first = complex(first, totals["first_imag"])
        return ErrorProfile(
            **{name: int(totals[name]) for name in _COUNTS},
            **{name: totals[name] for name in _SUMS},
            extents=extents,
            only_value=None if totals["varies"] else first,
        )


def _constancy(values: Array, segments: Segments) -> Fields:
    """Each segment's first value, and whether any other differs from it. NaN counts as equal to NaN."""
    first = values[segments.starts]
    differs = values != segments.spread(first)
    if np.isnan(first).any():
        differs &= ~(np.isnan(values) & segments.spread(np.isnan(first)))
    return {"varies": segments.count(differs) > 0, "first_real": first.real, "first_imag": first.imag}


def _worth_keeping(axes: Segments) -> Array:
    """Of each axis's distinct indices, in order: as many as are ever listed, and the last."""
    rank = np.arange(axes.size) - axes.spread(axes.starts)
    kept: Array = (rank < MAX_LISTED) | (rank == axes.spread(axes.lengths) - 1)
    return kept
