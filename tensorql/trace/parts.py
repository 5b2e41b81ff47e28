"""An error is judged in each row, column and element, against values of that part's own scale.

Rows lie along the last axis that is longer than 1. Tensors are read a block at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from math import prod

import numpy as np

from tensorql.core.boxes import BLOCK, Shape
from tensorql.core.dtypes import Array, DType
from tensorql.core.records import dataclass
from tensorql.core.tensor import Tensor

MASK_FILL = -9e3
"""Libraries fill a mask with -1e4, -1e9, a type's lowest value or -inf. All are at least this low."""
_SURELY_A_FILL = -1e30
_PEAK_IN_FLOORS = 2.4
"""The largest error of a rounding is this many times its root mean square."""
_SAMPLED_ROWS = 64
_OUTLIER = 4
"""A value counts towards its row's scale up to this many times the row's mean, so that one cannot set it."""
_MOST_TRIMS = 4
_LEAST_ROWS = 16
_TINY_COLUMN = 1 / 64
"""A product's rounding follows the size of its row. Only a column this much smaller has its own scale."""
_LARGEST_SHARE = 1e12


@dataclass(frozen=True)
class ErrorProfile:
    """An `ErrorProfile` holds the error of each part of a tensor, as a share of that part's scale."""

    rows: Array
    columns: Array
    peaks: Array
    """`peaks` holds the error of each row's worst element."""
    rel_l2: float
    is_broken: bool = False
    """`is_broken` says that some element has a NaN or an infinity on one side only."""

    def scaled(self, factor: float) -> ErrorProfile:
        return ErrorProfile(
            self.rows * factor, self.columns * factor, self.peaks * factor, self.rel_l2 * factor
        )

    def excess(self, floor: float, *noises: ErrorProfile) -> float:
        """Return how many times the noise the error is, in the kind of part where that is most.

        One sample of the noise says little of one part, so the parts are compared rank by rank: the worst
        with the noisiest, and so on down to the median.
        """
        return max(float(ratios.max(initial=0)) for ratios in self._ratios(floor, noises))

    def typical_excess(self, floor: float, *noises: ErrorProfile) -> float:
        """Return the same for the median row."""
        return float(self._ratios(floor, noises)[0][0])

    def _ratios(self, floor: float, noises: Sequence[ErrorProfile]) -> list[Array]:
        ratios = []
        kinds = (
            ("rows", floor, len(self.columns)),
            ("columns", floor, len(self.rows)),
            ("peaks", floor * _PEAK_IN_FLOORS, 1),
        )
        for kind, least, n_elements in kinds:
            errors = _upper_half(getattr(self, kind))
            # The noise at a rank rests on the elements at or above it, and few of them may be low by chance.
            doubt = 1 + (n_elements * np.arange(len(errors), 0, -1)) ** -0.5
            limits = np.full(len(errors), least)
            for noise in noises:
                limits = np.maximum(limits, doubt * _upper_half(getattr(noise, kind)))
            ratios.append(errors / limits)
        return ratios


def _upper_half(parts: Array) -> Array:
    return np.sort(parts)[len(parts) // 2 :]


def width_of(shape: Shape) -> int:
    return next((size for size in reversed(shape) if size != 1), 1)


def as_reals(stored: Array, dtype: DType) -> Array:
    """Return values as float32 or float64. A complex number becomes two."""
    values = dtype.decode(stored)
    if dtype.kind == "complex":
        return np.ascontiguousarray(values).view(values.real.dtype)
    return values.astype(np.float64 if dtype.bits > 32 else np.float32, copy=False)


def row_blocks(tensor: Tensor) -> Iterator[Array]:
    """Yield matrices of whole rows. A row that is longer than a block is cut into several."""
    width = width_of(tensor.shape)
    length = BLOCK // width * width or BLOCK
    for start in range(0, tensor.numel, length):
        stop = min(tensor.numel, start + length)
        values = as_reals(tensor.read_flat(start, stop), tensor.dtype)
        yield values.reshape(max(1, (stop - start) // width), -1)


def difference(actual: Array, reference: Array) -> Array:
    """Return the error. It is 0 where masks, NaNs or infinities match, and infinite where only one side has
    a NaN or an infinity.
    """
    error = actual - reference
    if reference.min() > MASK_FILL and np.isfinite(error.sum()):
        return error
    matches = (actual == reference) | (np.isnan(actual) & np.isnan(reference))
    matches |= _fills(reference) & (actual <= MASK_FILL)
    return np.where(matches, 0, np.where(np.isfinite(error), error, np.inf)).astype(error.dtype)


def _fills(values: Array) -> Array:
    """Flag a mask's fill, which repeats. A large activation does not."""
    is_low = values <= MASK_FILL
    low = values[is_low]
    if len(low) < 2:
        return values <= _SURELY_A_FILL
    usual = np.partition(low, len(low) // 2)[len(low) // 2]
    is_usual = is_low & (np.abs(values / usual - 1) < 0.01)
    repeats = 2 * is_usual.sum() > len(low)
    return (values <= _SURELY_A_FILL) | (is_usual & repeats)  # type: ignore[no-any-return]


def magnitudes(values: Array) -> Array:
    """Masks, NaNs and infinities count in no scale."""
    sizes = np.abs(values)
    if values.min() > MASK_FILL and np.isfinite(sizes.sum()):
        return sizes
    return np.where(np.isfinite(values) & ~_fills(values), sizes, 0).astype(values.dtype)


def _row_scales(sizes: Array) -> Array:
    scales: Array = sizes.mean(axis=1, keepdims=True)
    for _ in range(_MOST_TRIMS):
        before = scales
        scales = np.minimum(sizes, _OUTLIER * before).mean(axis=1, keepdims=True)
        if (_OUTLIER * scales >= before).all():
            break
    return scales


class Scale:
    """A `Scale` gives each element of a tensor the larger of its own size and that of its row and column."""

    def __init__(
        self, reference: Tensor, *others: DType, ignored: Array | None = None, least: float = 0
    ) -> None:
        """Below `least`, or the smallest normal value of any of the types, errors no longer shrink.

        `ignored` flags the rows in which no finite error counts.
        """
        self.reference = reference
        self._ignored = ignored
        exponents = [dtype.min_exponent for dtype in (reference.dtype, *others) if dtype.inexact]
        self._least = max(least, 2.0 ** max(exponents, default=0))
        sizes = magnitudes(self._sampled_rows())
        rows = _row_scales(sizes)
        self._usual_row = float(np.median(rows[rows > 0])) if rows.any() else 0.0
        shares = sizes / np.maximum(self._shrunk(rows, sizes.shape[1]), self._least)
        columns = shares.mean(axis=0)
        # A few rows cannot show that a column is small, and zeros do not show that it stays so.
        is_tiny = (columns < _TINY_COLUMN) & sizes.all(axis=0) & (len(sizes) >= _LEAST_ROWS)
        self._columns = np.where(is_tiny, columns / _TINY_COLUMN, np.maximum(columns, 1))

    def _sampled_rows(self) -> Array:
        tensor = self.reference
        width = width_of(tensor.shape)
        if tensor.numel <= BLOCK or width > BLOCK:
            return next(row_blocks(tensor))
        n_rows = tensor.numel // width
        rows = np.linspace(0, n_rows - 1, min(n_rows, _SAMPLED_ROWS)).astype(int).tolist()
        return np.stack(
            [as_reals(tensor.read_flat(row * width, (row + 1) * width), tensor.dtype) for row in rows]
        )

    def _shrunk(self, rows: Array, width: int) -> Array:
        """A short row may be small by chance, so a usual row counts as one more of its elements."""
        return np.divide(rows * width + self._usual_row, width + 1)  # type: ignore[no-any-return]

    def profiles(
        self, tensors: Sequence[Tensor], errors_of: Callable[..., Sequence[Array]]
    ) -> list[ErrorProfile]:
        """`errors_of` takes a block of the reference and of each tensor, and gives its errors."""
        sums: list[_Sums] = []
        squares = 0.0
        n_rows = 0
        has_columns = width_of(self.reference.shape) <= BLOCK
        with np.errstate(all="ignore"):
            for reference, *blocks in zip(*map(row_blocks, (self.reference, *tensors))):
                sizes = magnitudes(reference)
                squares += _sum_of_squares(sizes)
                rows = self._shrunk(_row_scales(sizes), sizes.shape[1])
                scales = np.maximum(sizes, rows * self._columns if has_columns else rows)
                np.maximum(scales, self._least, out=scales)
                errors = errors_of(reference, *blocks)
                if self._ignored is not None:
                    is_ignored = self._ignored[n_rows : n_rows + len(reference), None]
                    errors = [np.where(is_ignored & np.isfinite(error), 0, error) for error in errors]
                n_rows += len(reference)
                sums = sums or [_Sums(has_columns) for _ in errors]
                for each, error in zip(sums, errors):
                    each.add(error, scales)
        return [each.profile(squares) for each in sums]

    def profile(self, actual: Tensor) -> ErrorProfile:
        """Return the profile of a tensor's difference from the reference."""
        return self.profiles([actual], lambda reference, block: [difference(block, reference)])[0]

    def change(self, moved: Tensor, still: Tensor) -> ErrorProfile:
        """Return the profile of what a shake has done. One that leads to an overflow explains nothing."""

        def errors(reference: Array, *blocks: Array) -> list[Array]:
            return [np.nan_to_num(difference(*blocks), posinf=0, copy=False)]

        return self.profiles([moved, still], errors)[0]


def _sum_of_squares(values: Array) -> float:
    flat = values.reshape(-1)
    total = float(np.einsum("i,i", flat, flat))
    return total if 0 < total < np.inf else float(np.square(flat, dtype=np.float64).sum())


class _Sums:
    def __init__(self, has_columns: bool) -> None:
        self._has_columns = has_columns
        self._rows: list[Array] = []
        self._peaks: list[Array] = []
        self._columns: Array | float = 0.0
        self._squares = 0.0
        self._is_broken = False

    def add(self, error: Array, scales: Array) -> None:
        shares = np.square(error / scales)
        peaks = shares.max(axis=1)
        if not peaks.max() < _LARGEST_SHARE**2:
            is_finite = np.isfinite(error)
            self._is_broken |= not is_finite.all()
            error = np.where(is_finite, error, 0)
            shares = np.fmin(shares, _LARGEST_SHARE**2)
            peaks = shares.max(axis=1)
        self._squares += _sum_of_squares(error)
        self._peaks.append(peaks)
        self._rows.append(shares.mean(axis=1))
        if self._has_columns:
            self._columns = self._columns + shares.sum(axis=0)

    def profile(self, reference_squares: float) -> ErrorProfile:
        rows = np.sqrt(np.concatenate(self._rows))
        columns = np.sqrt(np.atleast_1d(self._columns) / len(rows))
        rel_l2 = np.inf if self._squares else 0.0
        if reference_squares:
            rel_l2 = (self._squares / reference_squares) ** 0.5
        return ErrorProfile(rows, columns, np.sqrt(np.concatenate(self._peaks)), rel_l2, self._is_broken)


def place_of(error: ErrorProfile, shape: Shape, limit: float) -> str | None:
    """Say which parts are further off than `limit`, or return None if most are."""
    width = width_of(shape)
    n_rows = prod(shape) // width
    if len(error.rows) != n_rows or len(error.columns) != width:
        return None
    rows = np.flatnonzero((error.rows > limit) | (error.peaks > limit * _PEAK_IN_FLOORS))
    columns = np.flatnonzero(error.columns > limit)
    places = []
    axis = max((axis for axis, size in enumerate(shape) if size != 1), default=0)
    if 0 < 2 * len(rows) <= n_rows:
        worst = [int(index) for index in np.unravel_index(error.peaks.argmax(), shape[:axis])]
        places.append(f"{len(rows):,} of {n_rows:,} rows, worst at {worst}")
    if 0 < 2 * len(columns) <= width:
        places.append(
            f"{len(columns):,} of {width:,} columns, worst at {error.columns.argmax()} of axis {axis}"
        )
    return "in " + ", and in ".join(places) if places else None
