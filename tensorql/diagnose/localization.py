"""One pass over a pair that notes where its large errors lie."""

from __future__ import annotations

from dataclasses import dataclass, field
from math import ldexp

import numpy as np

from tensorql.aggregations.batch import Batch, Rules, Segments, Side
from tensorql.core.boxes import BLOCK, Box, box_shape, tile_shape, tiles
from tensorql.core.dtypes import Array, DType, value_table
from tensorql.core.task import Task, check_cancelled
from tensorql.core.tensor import Tensor
from tensorql.execution.scan_task import NUMPY_SCRATCH
from tensorql.planner.slices import Mask
from tensorql.views.derived import moving_axis

MAX_LISTED = 8


def largest_value(dtype: DType) -> float:
    if dtype.kind == "int":
        return float((1 << dtype.bits - (dtype.storage.kind == "i")) - 1)
    if not dtype.inexact:
        return float("inf")
    if dtype.itemsize == 1:
        table = value_table(dtype.name)
        return float(table[np.isfinite(table)].max())
    return ldexp(2 - dtype.epsilon, 1 - dtype.min_exponent)


@dataclass
class Extent:
    """The positions along one axis that hold a large error."""

    low: int
    high: int
    few: set[int] | None
    """All of them, unless there are many."""


@dataclass
class Survey:
    """Sums of squares are in units of the pair's largest magnitude."""

    n_loud: int = 0
    """Errors beyond both the tolerance and the background, and unmatched NaN or inf."""
    n_quiet_mismatches: int = 0
    n_nonfinite: int = 0
    n_too_large: int = 0
    """Loud positions where the reference is beyond the actual's range."""
    loud_error: float = 0.0
    quiet_error: float = 0.0
    too_large_error: float = 0.0
    loud_signal: float = 0.0
    quiet_signal: float = 0.0
    extents: list[Extent] = field(default_factory=list)
    only_value: complex | None = None
    """What every element of the actual is, if they are all alike."""

    def note_places(self, box: Box, loud: Array) -> None:
        for axis, part in enumerate(box):
            others = tuple(other for other in range(len(box)) if other != axis)
            hit = part.start + np.flatnonzero(loud.any(others))
            if axis == len(self.extents):
                self.extents.append(Extent(int(hit[0]), int(hit[-1]), set()))
            extent = self.extents[axis]
            extent.low, extent.high = min(extent.low, int(hit[0])), max(extent.high, int(hit[-1]))
            if extent.few is not None:
                extent.few.update(hit[: MAX_LISTED + 1].tolist())
                extent.few = extent.few if len(extent.few) <= MAX_LISTED else None


@dataclass(eq=False)
class SurveyTask(Task[tuple[Survey, int]]):
    ref: Tensor
    act: Tensor
    mask: Mask | None
    rules: Rules
    tolerance: tuple[float, float]
    background: float
    """Errors up to this size are noise."""
    limit: float
    """The largest value that the actual can hold."""
    unit: float

    def __post_init__(self) -> None:
        self.nbytes = self.ref.numel * (self.ref.dtype.itemsize + self.act.dtype.itemsize)
        self.memory = NUMPY_SCRATCH

    def run(self) -> tuple[Survey, int]:
        survey, shape, alike = Survey(), self.ref.shape, True
        fast_axes = [moving_axis(tensor) for tensor in (self.ref, self.act) if shape]
        with np.errstate(all="ignore"):
            for box in tiles(shape, tile_shape(shape, BLOCK, fast_axes)):
                check_cancelled()
                batch = self._piece(box)
                self._note(survey, box, batch)
                if alike:
                    values = batch.act.wide
                    only = values[0].item() if survey.only_value is None else survey.only_value
                    alike = bool((np.isnan(values) if only != only else values == only).all())
                    survey.only_value = only if alike else None
        return survey, self.nbytes

    def _piece(self, box: Box) -> Batch:
        ref, act = (Side(tensor.read(box).reshape(-1), tensor.dtype) for tensor in (self.ref, self.act))
        masked = self.mask.excluded(box).reshape(-1) if self.mask else None
        first = np.zeros(1, np.int64)
        return Batch(ref, act, Segments(first, len(ref.stored)), first, first, np.asarray, self.rules, masked)

    def _note(self, survey: Survey, box: Box, batch: Batch) -> None:
        atol, rtol = self.tolerance
        mismatched = batch.abs_d > atol + rtol * batch.abs_r
        loud = mismatched & (batch.abs_d > self.background)
        survey.n_quiet_mismatches += int(np.count_nonzero(mismatched)) - int(np.count_nonzero(loud))
        if batch.unmatched is not None:
            loud |= batch.unmatched
            survey.n_nonfinite += int(np.count_nonzero(batch.unmatched))
        error, signal = np.square(batch.abs_d / self.unit), np.square(batch.abs_r / self.unit)
        if len(at := np.flatnonzero(loud)):
            magnitude = np.abs(batch.ref.wide[at])
            too_large = at[(magnitude > self.limit) & np.isfinite(magnitude)]
            survey.n_loud += len(at)
            survey.n_too_large += len(too_large)
            survey.loud_error += float(error[at].sum())
            survey.loud_signal += float(signal[at].sum())
            survey.too_large_error += float(error[too_large].sum())
            survey.note_places(box, loud.reshape(box_shape(box)))
            error[at] = signal[at] = 0
        survey.quiet_error += float(error.sum())
        survey.quiet_signal += float(signal.sum())
