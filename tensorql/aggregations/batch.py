"""A batch holds values in memory, cut into segments, with the arrays that aggregations share."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Literal

import numpy as np

from tensorql.core.boxes import BLOCK, batches, ragged
from tensorql.core.dtypes import Array, DType
from tensorql.core.once import once
from tensorql.core.records import dataclass

SideName = Literal["ref", "act"]
SIDES: tuple[SideName, ...] = ("ref", "act")


@dataclass(frozen=True)
class Rules:
    """`Rules` say what becomes of positions that hold NaN or inf."""

    equal_nan: bool = False
    finite_only: bool = False


STRICT = Rules()


@dataclass(eq=False)
class Side:
    stored: Array
    dtype: DType

    @once
    def wide(self) -> Array:
        """Return the values as float64 or complex128."""
        wide_type = complex if self.dtype.kind == "complex" else float
        return self.dtype.decode(self.stored).astype(wide_type, copy=False)

    @once
    def remainder(self) -> Array | None:
        """Return what `wide` rounded off a 64-bit integer."""
        if self.dtype.kind != "int" or self.dtype.bits < 64:
            return None
        rest: Array = ((self.stored >> 32) * 2.0**32 - self.wide) + (self.stored & 0xFFFFFFFF)
        return rest

    @once
    def nonfinite(self) -> Array | None:
        """Return where NaN and inf are, or None if they are nowhere."""
        if not self.dtype.inexact or (finite := np.isfinite(self.wide)).all():
            return None
        return ~finite

    @once
    def real(self) -> Array:
        """Return the values that statistics describe: of complex numbers, the modulus."""
        if self.dtype.kind != "complex":
            return self.wide
        return np.where(np.isnan(self.wide), np.nan, np.abs(self.wide))

    def elements(self, at: Array) -> tuple[Array, Array]:
        """Return exact values as two floats each: real and imaginary part, or rounded value and remainder."""
        few = Side(self.stored[at], self.dtype)
        return few.wide.real, few.wide.imag if few.remainder is None else few.remainder


def exact_value(first: float, second: float, dtype: DType) -> complex:
    """Return the Python number that `Side.elements` took apart."""
    if dtype.kind == "complex":
        return complex(first, second)
    if dtype.kind == "float":
        return first
    return bool(first) if dtype.kind == "bool" else int(first) + int(second)


def without(values: Array, left_out: Array | None, filler: float = 0.0) -> Array:
    return values if left_out is None else np.where(left_out, filler, values)


def either(first: Array | None, second: Array | None) -> Array | None:
    if first is None:
        return second
    return first if second is None else first | second


@dataclass(eq=False)
class Segments:
    """`Segments` are consecutive runs of an array, none of them empty."""

    starts: Array
    size: int

    @staticmethod
    def of_equal(*keys: Array) -> Segments:
        """Return the runs over which every key stays the same."""
        begins = np.zeros(len(keys[0]), bool)
        begins[:1] = True
        for key in keys:
            begins[1:] |= key[1:] != key[:-1]
        return Segments(np.flatnonzero(begins), len(begins))

    def cut_by(self, key: Array) -> Segments:
        """Return these runs, cut further wherever `key` changes."""
        begins = np.append(True, key[1:] != key[:-1])
        begins[self.starts] = True
        return Segments(np.flatnonzero(begins), self.size)

    @once
    def lengths(self) -> Array:
        return np.diff(self.starts, append=self.size)

    def sum(self, values: Array) -> Array:
        return np.add.reduceat(values, self.starts)

    def max(self, values: Array) -> Array:
        return np.maximum.reduceat(values, self.starts)

    def min(self, values: Array) -> Array:
        return np.minimum.reduceat(values, self.starts)

    def count(self, flags: Array | None) -> Array:
        if flags is None or len(self.starts) == 1:
            return np.full(len(self.starts), 0 if flags is None else np.count_nonzero(flags))
        return np.add.reduceat(flags.view(np.uint8), self.starts, dtype=np.int32)

    def spread(self, per_segment: Array) -> Array:
        """Return one value for each element, or something that broadcasts to that."""
        return per_segment if len(self.starts) == 1 else np.repeat(per_segment, self.lengths)

    def first(self, flags: Array) -> Array:
        """Return the first flagged element of each segment, or its start if it has none."""
        if len(self.starts) == 1:
            return np.array([flags.argmax()])
        flagged = np.append(np.flatnonzero(flags), self.size)
        found = flagged[np.searchsorted(flagged, self.starts)]
        return np.where(found < self.starts + self.lengths, found, self.starts)

    def containing(self, elements: Array) -> Array:
        return np.searchsorted(self.starts, elements, "right") - 1


@dataclass(eq=False)
class Layout:
    """A layout is all that a `Batch` has but its values. One layout may cover many batches."""

    ref: DType
    act: DType
    segments: Segments
    ids: Array
    planes: Array
    position: Callable[[Array], Array]
    rules: Rules = STRICT
    masked: bool = False
    in_runs: bool = True
    """`in_runs` says whether the elements of each segment are neighbours in their tensor."""

    def dtype(self, name: SideName) -> DType:
        return self.ref if name == "ref" else self.act

    def places(self) -> dict[str, Array]:
        """Return what a kernel needs to find the rows of each segment."""
        n_rows, n_columns = self.planes.T
        return {"origin": self.position(self.segments.starts), "n_rows": n_rows, "n_columns": n_columns}

    def batch(self, first: int, stop: int, arrays: Sequence[Array], masked: Array | None = None) -> Batch:
        """Return some of the segments, with the values of one side or of both."""
        sides = [Side(array, dtype) for array, dtype in zip(arrays, (self.ref, self.act))]
        start = int(self.segments.starts[first])
        segments = Segments(self.segments.starts[first:stop] - start, len(arrays[0]))
        ids = self.ids[first:stop]
        planes = self.planes[first:stop]
        position = partial(_shifted, self.position, start)
        return Batch(sides[0], sides[-1], segments, ids, planes, position, self.rules, masked)


@dataclass(eq=False)
class Batch:
    ref: Side
    act: Side
    """In a scan of one snapshot, both sides are the same object."""
    segments: Segments
    ids: Array
    """`ids` holds the result row that each segment belongs to."""
    planes: Array
    """`planes` holds the sizes of the last two axes of each segment's tensor.

    A last size of 0 means no whole rows.
    """
    position: Callable[[Array], Array]
    """`position` maps elements of this batch to C-order positions in their tensors.

    It rises within a segment.
    """
    rules: Rules = STRICT
    masked: Array | None = None

    def side(self, name: SideName) -> Side:
        return self.ref if name == "ref" else self.act

    def parts(self) -> Iterator[Batch]:
        """Yield the same segments, in batches of up to one block, which bounds numpy's temporaries."""
        if self.segments.size <= BLOCK:
            yield self
            return
        ends = [*self.segments.starts.tolist(), self.segments.size]
        for first, stop in pairwise(batches(self.segments.lengths.tolist(), BLOCK)):
            within = slice(ends[first], ends[stop])
            ref = Side(self.ref.stored[within], self.ref.dtype)
            yield replace(
                self,
                ref=ref,
                act=ref if self.act is self.ref else Side(self.act.stored[within], self.act.dtype),
                segments=Segments(self.segments.starts[first:stop] - within.start, len(ref.stored)),
                ids=self.ids[first:stop],
                planes=self.planes[first:stop],
                position=partial(_shifted, self.position, within.start),
                masked=None if self.masked is None else self.masked[within],
            )

    def within(self, starts: Array, lengths: Array) -> Batch:
        """Return a copy of these runs of elements, each inside one segment, as segments of their own."""
        run, offset = ragged(lengths)
        at = starts[run] + offset
        owners = self.segments.containing(starts)
        return replace(
            self,
            ref=Side(self.ref.stored[at], self.ref.dtype),
            act=Side(self.act.stored[at], self.act.dtype),
            segments=Segments(np.cumsum(lengths) - lengths, len(at)),
            ids=self.ids[owners],
            planes=self.planes[owners],
            position=lambda elements: self.position(at[elements]),
            masked=None if self.masked is None else self.masked[at],
        )

    @once
    def nonfinite(self) -> Array | None:
        return either(self.ref.nonfinite, self.act.nonfinite)

    @once
    def excluded(self) -> Array | None:
        return either(self.masked, self.nonfinite if self.rules.finite_only else None)

    @once
    def unusable(self) -> Array | None:
        """Return positions that stay out of the sums."""
        return either(self.masked, self.nonfinite)

    @once
    def unmatched(self) -> Array | None:
        if self.nonfinite is None:
            return None
        matched = self.ref.wide == self.act.wide
        if self.rules.equal_nan:
            matched |= np.isnan(self.ref.wide) & np.isnan(self.act.wide)
        if self.excluded is not None:
            matched |= self.excluded
        flags: Array = self.nonfinite & ~matched
        return flags

    @once
    def r(self) -> Array:
        return without(self.ref.wide, self.unusable)

    @once
    def a(self) -> Array:
        return without(self.act.wide, self.unusable)

    @once
    def d(self) -> Array:
        """Return a - r, with zero where unusable. It is infinite only where float64 overflows."""
        difference: Array = self.a - self.r
        if self.ref.remainder is None and self.act.remainder is None:
            return difference
        rest_r, rest_a = (0.0 if side.remainder is None else side.remainder for side in (self.ref, self.act))
        return without(difference + (rest_a - rest_r), self.unusable)

    @once
    def abs_r(self) -> Array:
        return np.abs(self.r)

    @once
    def abs_d(self) -> Array:
        return np.abs(self.d)


def _shifted(position: Callable[[Array], Array], start: int, elements: Array) -> Array:
    return position(elements + start)
