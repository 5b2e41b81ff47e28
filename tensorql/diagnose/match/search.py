"""Looks for repairs that make a sample of the actual match the reference's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod

import numpy as np

from tensorql.core.boxes import BLOCK, Box, Shape
from tensorql.core.dtypes import FLOAT32, FLOAT64, Array, DType, dtype_named, narrower_float
from tensorql.core.errors import TensorQLError
from tensorql.core.task import Task, check_cancelled
from tensorql.core.tensor import ArrayTensor, Tensor
from tensorql.core.units import MIB
from tensorql.diagnose.causes.fits import Fit
from tensorql.diagnose.causes.registry import CAUSES
from tensorql.diagnose.evidence.sample import BFLOAT16, FLOAT16, PairSample, median, read_boxes, sample_boxes
from tensorql.diagnose.hypothesis import Hypothesis, Outcome, Repair, composed
from tensorql.execution.scan.task import NUMPY_SCRATCH
from tensorql.planner.slices import Mask
from tensorql.views.operations.cast import cast

_KEPT = 4
_RESEMBLES = 0.7
"""The least correlation of a first box for which the other boxes are read."""
_IN_PLACE = 0.9
"""The correlation above which most values must be where they belong."""
_FIRST_OF_TWO = ("transposed", "permuted_axes", "reshaped", "padded")
_NOISE = 5
_SAME = 0.1
_HELD_ELEMENTS = 8 * BLOCK
_SIMPLER_IS_WORTH = 1.5
"""A repair with fewer parts is preferred if its error is within this factor of the best one's."""

Chain = tuple[Repair, ...]


@dataclass(frozen=True)
class Probe:
    """A pair to search. `before` is its comparison as it stands, if it has one."""

    ref: Tensor
    act: Tensor
    before: Outcome | None
    mask: Mask | None


@dataclass(frozen=True)
class Candidates:
    hypotheses: Sequence[Hypothesis] = ()
    """The most promising first."""
    worth_more: bool = True
    """Whether a thorough search could find anything."""
    displaced: bool = True
    """Whether the pair as it stands is hardly correlated."""
    precision: DType = FLOAT64
    background: float = 0.0
    """The typical error in the calmest box of the pair as it stands."""


@dataclass(eq=False)
class SearchTask(Task[tuple[list[Candidates], int]]):
    probes: Sequence[Probe]
    thorough: bool
    """Whether to try what reads whole tensors, and two rearrangements at once."""

    def __post_init__(self) -> None:
        self.nbytes = sum(probe.act.numel * probe.act.dtype.itemsize for probe in self.probes)
        self.memory = NUMPY_SCRATCH + (64 if self.thorough else 16) * MIB

    def run(self) -> tuple[list[Candidates], int]:
        found, bytes_read = [], 0
        for probe in self.probes:
            ref, act = _MeteredTensor(probe.ref), _MeteredTensor(probe.act)
            with np.errstate(all="ignore"):
                found.append(_Search(replace(probe, ref=ref, act=act)).candidates(self.thorough))
            bytes_read += ref.bytes_read + act.bytes_read
        return found, bytes_read


class _MeteredTensor(Tensor):
    def __init__(self, source: Tensor) -> None:
        self.source, self.dtype, self.shape, self.bytes_read = source, source.dtype, source.shape, 0

    @property
    def fast_axis(self) -> int:
        return self.source.fast_axis

    def read(self, box: Box) -> Array:
        values = self.source.read(box)
        self.bytes_read += values.nbytes
        return values


@lru_cache(maxsize=1024)
def rearrangements(ref: Shape, act: Shape) -> list[Repair]:
    return [
        replace(repair, cause=name)
        for name, cause in CAUSES.items()
        if cause.from_shapes
        for repair in cause.from_shapes(ref, act)
    ]


class _Search:
    def __init__(self, probe: Probe) -> None:
        self.ref, self.act, self.before = probe.ref, probe.act, probe.before
        self.types = self.ref.dtype, self.act.dtype
        if (self.ref.dtype.kind == "complex") != (self.act.dtype.kind == "complex"):
            self.ref, self.act = (cast(tensor, dtype_named("complex128")) for tensor in (self.ref, self.act))
        self.boxes = sample_boxes(self.ref.shape, self.before.worst_at if self.before else None)
        self.ref_values = read_boxes(self.ref, self.boxes)
        if probe.mask is not None:
            excluded = np.stack([probe.mask.excluded(box).reshape(-1) for box in self.boxes])
            self.ref_values[excluded.repeat(self.ref_values.size // excluded.size, 1)] = np.nan

    def candidates(self, thorough: bool) -> Candidates:
        check_cancelled()
        candidates, found, as_is, rearranged = Candidates(), [], None, True
        if self.ref.shape == self.act.shape:
            act_values = read_boxes(self.act, self.boxes)
            as_is = self._sample(self.ref_values, act_values)
            found = [] if thorough else list(self._completed((), as_is, None))
            background = min(map(median, np.nan_to_num(np.abs(act_values - self.ref_values), posinf=0)))
            displaced = as_is.correlation < _IN_PLACE
            rearranged = bool(found) or displaced or self._keeps_its_values(as_is)
            candidates = Candidates(
                (),
                rearranged and not self._is_noise(as_is, background),
                displaced,
                as_is.precision,
                background,
            )
            if self.before is None and not thorough and as_is.error < _SAME * as_is.chance:
                rearranged = False  # Only the name differs.
        if rearranged:
            if self.act.numel <= _HELD_ELEMENTS:  # Cheaper than hundreds of small reads.
                held = self.act.read_flat(0, self.act.numel).reshape(self.act.shape)
                self.act = ArrayTensor(self.act.dtype, self.act.shape, held)
            chains = self._long_chains() if thorough else self._short_chains()
            for chain in chains:
                check_cancelled()
                if (sample := self._sample_after(chain)) is not None:
                    found += self._completed(chain, sample, as_is)
        return replace(candidates, hypotheses=sorted(found, key=_promise)[:_KEPT])

    def _sample(self, ref_values: Array, act_values: Array) -> PairSample:
        return PairSample.of(ref_values, act_values, *self.types)

    def _keeps_its_values(self, as_is: PairSample) -> bool:
        """Whether the norms agree as they must if values were only moved. Fine-tuning fails this."""
        before = self.before
        if before is None or not before.ref_l2:
            return True
        same_steps = as_is.ref_type is as_is.act_type is as_is.precision
        rounding = 0.0 if same_steps else as_is.precision.epsilon * before.ref_absmax
        return abs(before.act_l2 - before.ref_l2) <= rounding + FLOAT32.epsilon * before.ref_l2

    def _is_noise(self, as_is: PairSample, background: float) -> bool:
        """Whether the error is a few roundings, and spread evenly."""
        before = self.before
        return bool(
            before and before.rel_l2 < _NOISE * as_is.rounding() and before.rmse < _NOISE * background
        )

    def _short_chains(self) -> Iterator[Chain]:
        return ((repair,) for repair in rearrangements(self.ref.shape, self.act.shape))

    def _long_chains(self) -> Iterator[Chain]:
        ref, act = self.ref.shape, self.act.shape
        firsts = [r for r in rearrangements(ref, act) if r.cause in _FIRST_OF_TWO and not r.on_reference]
        starts: list[Chain] = [(first,) for first in firsts[:_KEPT]]
        for start in starts:
            yield from ((*start, second) for second in rearrangements(ref, ref) if second.cause == "rotary")
        if prod(act) > prod(ref):
            swapped = (*act[:-2], *act[-2:][::-1])
            for transpose in rearrangements(swapped, act)[:1]:
                turned = composed(transpose).applied(self.act).shape
                yield from ((transpose, crop) for crop in rearrangements(ref, turned))
        if ref == act:
            starts.insert(0, ())
        for start in starts:
            repaired = composed(*start).applied(self.act)
            for name, cause in CAUSES.items():
                repairs = cause.from_tensors(self.ref, repaired) if cause.from_tensors else ()
                yield from ((*start, replace(repair, cause=name)) for repair in repairs)

    def _sample_after(self, chain: Chain) -> PairSample | None:
        if chain[0].on_reference:
            boxes = sample_boxes(self.act.shape, None)
            return self._sample(
                read_boxes(composed(*chain).applied(self.ref), boxes), read_boxes(self.act, boxes)
            )
        try:
            repaired = composed(*chain).applied(self.act)
        except TensorQLError:  # It went past a limit on scripts or views.
            return None
        first = read_boxes(repaired, self.boxes[:1])
        if self._sample(self.ref_values[:1], first).correlation < _RESEMBLES:
            return None
        rest = [read_boxes(repaired, self.boxes[1:])] if len(self.boxes) > 1 else []
        return self._sample(self.ref_values, np.concatenate([first, *rest]))

    def _completed(self, chain: Chain, sample: PairSample, as_is: PairSample | None) -> Iterator[Hypothesis]:
        """`chain` alone, or with each of the best fits after it."""
        fittable = not any(repair.must_match or repair.on_reference for repair in chain)
        fits = [
            replace(fit, repair=replace(fit.repair, cause=name))
            for name, cause in CAUSES.items()
            if cause.from_sample and fittable
            for fit in cause.from_sample(sample)
        ]
        unrepaired = not chain and self.before is not None
        for fit in (fit for fit in fits if unrepaired and fit.repair.freedom is None):
            yield Hypothesis((fit.repair,), 0.0, sample.rounding(), sample.chance)
        fits = [fit for fit in fits if fit.repair.freedom is not None]
        options = [option for option in _simplest(sample, fits) if option or not unrepaired]
        to_beat = min(sample.chance, as_is.error if as_is and self.before else sample.chance) / 2
        for option in options:
            error = option.error if option else sample.error
            rounding = sample.rounding(option.scale if option else 1)
            if error <= max(to_beat, rounding):
                repairs = (*chain, option.repair) if option else chain
                rounded = _cast(sample, error, option) if error <= rounding else ()
                yield Hypothesis((*repairs, *rounded), error, rounding, sample.chance)


def _simplest(sample: PairSample, fits: list[Fit]) -> list[Fit | None]:
    """The fits with the fewest constants that do about as well as any. None stands for no fit at all."""
    good_enough = _SIMPLER_IS_WORTH * min([sample.error, *(fit.error for fit in fits)])
    if sample.error <= max(good_enough, sample.rounding()):
        return [None]
    good = [fit for fit in fits if fit.error <= max(good_enough, sample.rounding(fit.scale))]
    return [fit for fit in good if fit.n_constants == min(other.n_constants for other in good)]


def _cast(sample: PairSample, error: float, fit: Fit | None) -> Chain:
    """States the values' precision where the types would claim more, so that `diff` allows for it."""
    precision = sample.precision
    stated = narrower_float(sample.ref_type, FLOAT64 if fit else sample.act_type) or FLOAT64
    if precision not in (BFLOAT16, FLOAT16, FLOAT32) or error <= stated.epsilon:
        return ()
    # An offset leaves small values with the errors of large ones, which no tolerance of the type covers.
    if stated.mantissa_bits <= precision.mantissa_bits or (
        fit and (np.abs(sample.act / fit.scale) > 3 * np.abs(sample.ref)).any()
    ):
        return ()
    return (Repair(f"cast({{x}}, '{precision}')", f"the values are rounded to {precision}", "rounded"),)


def _promise(hypothesis: Hypothesis) -> tuple[bool, int, float]:
    return hypothesis.error > hypothesis.rounding, len(hypothesis.causes), hypothesis.error
