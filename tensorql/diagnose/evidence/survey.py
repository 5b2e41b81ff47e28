"""One pass over a pair that no repair fits, for what is true of its error as a whole and along each axis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import floor, log2, sqrt
from string import ascii_letters

import numpy as np

from tensorql.core.boxes import BLOCK, Box, box_shape, tile_shape, tiles
from tensorql.core.dtypes import Array
from tensorql.core.task import Task, check_cancelled
from tensorql.core.tensor import Tensor
from tensorql.core.units import MIB, counted
from tensorql.diagnose.causes.registry import CAUSES
from tensorql.diagnose.evidence.sample import PairSample, read_boxes, sample_boxes
from tensorql.diagnose.hypothesis import Hypothesis, Outcome
from tensorql.planner.slices import Mask
from tensorql.views.operations.derived import moving_axis

_ALWAYS = 2 * BLOCK
"""Larger pairs are read again only if a sample shows something to confirm."""
_LONGEST_AXIS = 2 * BLOCK
_LEAST_PER_CHANNEL = 4
_LEAST_SIGNED = 16
_GROWTH = 2.5
_CHANNEL_GAIN = 32
_QUANTISED = 0.2
_GROUP = 32


@dataclass(frozen=True)
class Channels:
    """The actual is the reference times a factor for each index of an axis."""

    axis: int
    factors: Array
    """NaN where the reference is all zeros."""
    misfit: float
    """The `rel_l2` that remains in a typical channel."""


@dataclass(frozen=True)
class Survey:
    hypotheses: Sequence[Hypothesis] = ()
    channels: Channels | None = None
    facts: Sequence[str] = ()
    """Each is true of the whole pair."""


@dataclass(eq=False)
class SurveyTask(Task[tuple[Survey, int]]):
    ref: Tensor
    act: Tensor
    outcome: Outcome
    mask: Mask | None

    def __post_init__(self) -> None:
        self.nbytes = self.ref.numel * (self.ref.dtype.itemsize + self.act.dtype.itemsize)
        self.memory = 48 * MIB

    def run(self) -> tuple[Survey, int]:
        with np.errstate(all="ignore"):
            return self._survey()

    def _survey(self) -> tuple[Survey, int]:
        ref, act, outcome = self.ref, self.act, self.outcome
        boxes = sample_boxes(ref.shape, None)
        ours, theirs = read_boxes(ref, boxes), read_boxes(act, boxes)
        sample = PairSample.of(ours, theirs, ref.dtype, act.dtype)
        proposers = (cause.last_resort for cause in CAUSES.values() if cause.last_resort)
        hypotheses = [found for propose in proposers for found in propose(ref, act, sample)]
        steps = self._steps() if outcome.rel_l2 < 2 * _QUANTISED else []
        allowed = _QUANTISED if act.dtype.itemsize == 1 else 2 * sample.precision.epsilon
        if ref.numel > _ALWAYS and not _promising(ours, theirs, boxes[0], allowed):
            beyond = f"{outcome.n_mismatch:,} of {counted(outcome.n_compared, 'element')}"
            return Survey(hypotheses, None, [f"{beyond} are beyond the tolerance", *steps]), 0
        sums = _Sums(ref.shape)
        unit = max(outcome.ref_absmax, outcome.act_absmax) or 1.0
        for box in tiles(ref.shape, tile_shape(ref.shape, BLOCK, [moving_axis(act)] if ref.shape else [])):
            check_cancelled()
            values = [read_boxes(tensor, [box]).reshape(box_shape(box)) for tensor in (ref, act)]
            kept = np.isfinite(values[0]) & np.isfinite(values[1])
            if self.mask is not None:
                kept = kept & ~self.mask.excluded(box).reshape(kept.shape)
            ours, theirs = values if kept.all() else (np.where(kept, own, 0) for own in values)
            sums.add(box, ours, theirs, unit)
        facts = [*sums.counts(outcome), *sums.growth(), *steps]
        return Survey(hypotheses, sums.channels(allowed), facts), self.nbytes

    def _steps(self) -> list[str]:
        """Runs of the actual lie on a grid, and no error anywhere is more than such a grid allows."""
        shape, outcome = self.act.shape, self.outcome
        for axis in (axis for axis, size in enumerate(shape) if size >= _GROUP and outcome.max_abs):
            starts = [[size * part // 7 for size in shape] for part in (1, 3, 5)]
            boxes = [
                tuple(slice(0, _GROUP) if at == axis else slice(i, i + 1) for at, i in enumerate(start))
                for start in starts
            ]
            runs = ([read_boxes(tensor, [box])[0] for tensor in (self.ref, self.act)] for box in boxes)
            bits = floor(log2(1.1 * outcome.ref_absmax / outcome.max_abs + 2))
            if 2 <= bits <= 12 and all(_is_on_a_grid(*run) for run in runs):
                return [f"no error is more than half a step of {bits}-bit quantisation"]
        return []


def _is_on_a_grid(ref: Array, act: Array) -> bool:
    gaps = np.diff(np.unique(act))
    if not len(gaps) or len(fine := np.unique(ref)) < _GROUP // 2 or gaps.min() < 3 * np.diff(fine).min():
        return False
    steps = gaps / gaps.min()
    even = np.abs(steps - steps.round()).mean() < 0.1 or len(gaps) < _GROUP // 2
    return bool(even and np.abs(act - ref).max() <= gaps.max())


def _promising(ref: Array, act: Array, box: Box, allowed: float) -> bool:
    errors = act - ref
    sizes = np.abs(errors).mean(1) / np.abs(ref).mean(1)
    if (errors >= 0).all() or (errors <= 0).all() or sizes.max() > _GROWTH * sizes.min():
        return True
    sums = _Sums(shape := box_shape(box))
    unit = max(np.abs(ref[0]).max(), np.abs(act[0]).max()) or 1.0
    sums.add(tuple(slice(0, size) for size in shape), ref[0].reshape(shape), act[0].reshape(shape), unit)
    return sums.channels(allowed) is not None


class _Sums:
    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape, self.n_above, self.n_below, self.total = shape, 0, 0, 0.0
        self.along = {
            axis: np.zeros((4, size)) for axis, size in enumerate(shape) if 1 < size <= _LONGEST_AXIS
        }

    def add(self, box: Box, ref: Array, act: Array, unit: float) -> None:
        self.n_above += int(np.count_nonzero(act > ref))
        self.n_below += int(np.count_nonzero(act < ref))
        ref, act = ref / unit, act / unit
        error, axes = act - ref, ascii_letters[: ref.ndim]
        self.total += float(error.sum()) * unit
        for axis, sums in self.along.items():
            for own, (left, right) in zip(sums, ((ref, ref), (ref, act), (act, act), (error, error))):
                own[box[axis]] += np.einsum(f"{axes},{axes}->{axes[axis]}", left, right)

    def counts(self, outcome: Outcome) -> list[str]:
        n_differ = self.n_above + self.n_below
        beyond = f", {outcome.n_mismatch:,} beyond the tolerance" if outcome.n_mismatch != n_differ else ""
        facts = [f"{n_differ:,} of {outcome.n_compared:,} elements differ{beyond}"] * (outcome.n_compared > 1)
        if n_differ >= _LEAST_SIGNED and not (self.n_above and self.n_below):
            mean, never = self.total / outcome.n_compared, "above" if self.n_below else "below"
            facts.append(f"the error has one sign, with a mean of {mean:.2g}: act is never {never} ref")
        return facts

    def growth(self) -> list[str]:
        facts = []
        for axis, (signal, _, _, error) in self.along.items():
            if len(error) >= 4 and np.prod(self.shape) >= 16 * _LEAST_SIGNED:
                sizes = np.sqrt(
                    [e.sum() / s.sum() for e, s in zip(*(np.array_split(v, 4) for v in (error, signal)))]
                )
                if (np.diff(sizes) > 0).all() and sizes[-1] > _GROWTH * sizes[0]:
                    span = f"from rel_l2 {sizes[0]:.2g} in its first quarter to {sizes[-1]:.2g} in its last"
                    facts.append(f"the error grows along axis {axis}, {span}")
        return facts

    def channels(self, allowed: float) -> Channels | None:
        found = []
        for axis, (rr, ra, aa, dd) in self.along.items():
            live = rr > 0
            if np.prod(self.shape) < _LEAST_PER_CHANNEL * len(rr) or not live.any() or aa[~live].any():
                continue
            misfits = np.nan_to_num(1 - ra[live] / rr[live] * ra[live] / aa[live]).clip(0)
            misfit, before = sqrt(misfits.mean()), sqrt((dd[live] / np.maximum(rr, aa)[live]).mean())
            if misfit <= max(min(allowed, before / 4), before / _CHANNEL_GAIN) and aa.any():
                found.append(Channels(axis, ra / rr, misfit))
        return min(found, key=lambda channels: channels.misfit, default=None)
