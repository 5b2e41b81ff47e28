"""Looks for repairs that make a sample of the actual match the reference's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod

import numpy as np

from tensorql.boxes import BLOCK, Box, Shape
from tensorql.diagnose.causes import CAUSES
from tensorql.diagnose.evidence import Hypothesis, Outcome, Repair, applied, composed
from tensorql.diagnose.fits import Fit
from tensorql.diagnose.sample import BFLOAT16, FLOAT16, Sample, median, read_boxes, sample_boxes
from tensorql.dtypes import FLOAT32, FLOAT64, Array, DType, narrower_float
from tensorql.engine.runner import Task, check_cancelled
from tensorql.engine.scan_task import NUMPY_SCRATCH
from tensorql.errors import TensorQLError
from tensorql.plan.slicing import Mask
from tensorql.sources.tensor import ArrayTensor, Tensor
from tensorql.units import MIB

_KEPT = 4
_RESEMBLES = 0.7
"""The least correlation of a first box for which the other boxes are read."""
_IN_PLACE = 0.9
"""The correlation above which most values must be where they belong."""
_FITTABLE = 0.92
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
class Leads:
    hypotheses: Sequence[Hypothesis] = ()
    """The most promising first."""
    may_be_rearranged: bool = False
    precision: DType = FLOAT64
    background: float = 0.0
    """The typical error in the calmest box of the pair as it stands."""


@dataclass(eq=False)
class SearchTask(Task[tuple[list[Leads], int]]):
    probes: Sequence[Probe]
    thorough: bool
    """Whether to try what reads whole tensors, and two rearrangements at once."""

    def __post_init__(self) -> None:
        self.nbytes = sum(probe.act.numel * probe.act.dtype.itemsize for probe in self.probes)
        self.memory = NUMPY_SCRATCH + (64 if self.thorough else 16) * MIB

    def run(self) -> tuple[list[Leads], int]:
        found, bytes_read = [], 0
        for probe in self.probes:
            ref, act = _Metered(probe.ref), _Metered(probe.act)
            with np.errstate(all="ignore"):
                found.append(_Search(replace(probe, ref=ref, act=act)).leads(self.thorough))
            bytes_read += ref.bytes_read + act.bytes_read
        return found, bytes_read


class _Metered(Tensor):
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
def _rearrangements(ref: Shape, act: Shape) -> list[Repair]:
    return [
        replace(repair, cause=name)
        for name, cause in CAUSES.items()
        if cause.from_shapes
        for repair in cause.from_shapes(ref, act)
    ]


class _Search:
    def __init__(self, probe: Probe) -> None:
        self.ref, self.act, self.before = probe.ref, probe.act, probe.before
        self.boxes = sample_boxes(self.ref.shape, self.before and self.before.worst_at)
        self.ref_values = read_boxes(self.ref, self.boxes)
        if probe.mask is not None:
            excluded = np.stack([probe.mask.excluded(box).reshape(-1) for box in self.boxes])
            self.ref_values[excluded.repeat(self.ref_values.size // excluded.size, 1)] = np.nan

    def leads(self, thorough: bool) -> Leads:
        check_cancelled()
        leads, found, as_is = Leads(may_be_rearranged=True), [], None
        if self.ref.shape == self.act.shape:
            act_values = read_boxes(self.act, self.boxes)
            as_is = self._sample(self.ref_values, act_values)
            found = [] if thorough else list(self._completed((), as_is, None))
            errors = np.nan_to_num(np.abs(act_values - self.ref_values), posinf=0)
            moved = bool(found) or as_is.correlation < _IN_PLACE or self._keeps_its_values(as_is)
            leads = Leads((), moved, as_is.precision, min(map(median, errors)))
        if leads.may_be_rearranged:
            if self.act.numel <= _HELD_ELEMENTS:  # Cheaper than hundreds of small reads.
                held = self.act.read_flat(0, self.act.numel).reshape(self.act.shape)
                self.act = ArrayTensor(self.act.dtype, self.act.shape, held)
            for chain in self._long_chains() if thorough else self._short_chains():
                check_cancelled()
                if (sample := self._sample_after(chain)) is not None:
                    found += self._completed(chain, sample, as_is)
        return replace(
            leads, hypotheses=[hypothesis for _, hypothesis in sorted(found, key=_promise)[:_KEPT]]
        )

    def _sample(self, ref_values: Array, act_values: Array) -> Sample:
        return Sample.of(ref_values, act_values, self.ref.dtype, self.act.dtype)

    def _keeps_its_values(self, as_is: Sample) -> bool:
        """Whether the norms agree as they must if values were only moved. Fine-tuning fails this."""
        before = self.before
        if before is None or not before.ref_l2:
            return True
        slack = as_is.precision.epsilon * before.ref_absmax + 1e-9 * before.ref_l2
        return abs(before.act_l2 - before.ref_l2) <= slack or len(self.boxes) == 1

    def _short_chains(self) -> Iterator[Chain]:
        return ((repair,) for repair in _rearrangements(self.ref.shape, self.act.shape))

    def _long_chains(self) -> Iterator[Chain]:
        ref, act = self.ref.shape, self.act.shape
        starts: list[Chain] = [()] if ref == act else []
        simple = ("transposed", "permuted_axes", "reshaped", "padded")
        starts += [
            (first,)
            for first in _rearrangements(ref, act)
            if first.cause in simple and not first.on_reference
        ][:3]
        for start in starts:
            for second in _rearrangements(ref, ref) if start else ():
                if second.cause == "rotary" or (start[0].cause, second.cause) == ("padded", "transposed"):
                    yield *start, second
            for name, cause in CAUSES.items():
                repairs = (
                    cause.from_tensors(self.ref, applied(composed(*start), self.act))
                    if cause.from_tensors
                    else ()
                )
                yield from ((*start, replace(repair, cause=name)) for repair in repairs)
        if len(act) >= 2 and prod(act) > prod(ref):
            swapped = (*act[:-2], act[-1], act[-2])
            transpose = _rearrangements(swapped, act)[0]
            yield from ((transpose, crop) for crop in _rearrangements(ref, swapped))

    def _sample_after(self, chain: Chain) -> Sample | None:
        if chain[0].on_reference:
            boxes = sample_boxes(self.act.shape, None)
            return self._sample(
                read_boxes(applied(composed(*chain), self.ref), boxes), read_boxes(self.act, boxes)
            )
        try:
            repaired = applied(composed(*chain), self.act)
        except TensorQLError:  # It went past a limit on scripts or views.
            return None
        first = read_boxes(repaired, self.boxes[:1])
        if self._sample(self.ref_values[:1], first).correlation < _RESEMBLES:
            return None
        rest = [read_boxes(repaired, self.boxes[1:])] if len(self.boxes) > 1 else []
        return self._sample(self.ref_values, np.concatenate([first, *rest]))

    def _completed(
        self, chain: Chain, sample: Sample, as_is: Sample | None
    ) -> Iterator[tuple[float, Hypothesis]]:
        """`chain` alone or with the best fits after it, each with its error on the sample."""
        fits = [
            replace(fit, repair=replace(fit.repair, cause=name))
            for name, cause in CAUSES.items()
            if cause.from_sample and _worth_fitting(name, chain, sample)
            for fit in cause.from_sample(sample)
        ]
        if not chain and self.before is not None:
            for fit in (fit for fit in fits if fit.repair.freedom is None):
                yield 0.0, Hypothesis((fit.repair,), sample.rounding(), sample.chance)
        fits = [fit for fit in fits if fit.repair.freedom is not None]
        least = min([sample.error, *(fit.error for fit in fits)])
        good_enough = _SIMPLER_IS_WORTH * least + FLOAT64.epsilon * 16
        options: Sequence[Fit | None] = [None] if sample.error <= good_enough else fits
        for fit in options:
            error, rounding = (
                (fit.error, sample.rounding(fit.scale)) if fit else (sample.error, sample.rounding())
            )
            if not chain and not fit and self.before is not None:
                continue
            # A rearrangement must beat the pair as it stands, unless the sample missed the fault.
            beaten = as_is is not None and self.before is not None and error > max(as_is.error / 2, rounding)
            if error <= good_enough and error <= max(sample.chance / 2, rounding) and not beaten:
                repairs = (*chain, fit.repair) if fit else chain
                cast = _cast(sample, error, fit is not None) if error <= rounding else ()
                yield error, Hypothesis((*repairs, *cast), rounding, sample.chance)


def _worth_fitting(name: str, chain: Chain, sample: Sample) -> bool:
    if name == "rounded":
        return not chain
    if (
        not sample.error
        or sample.correlation < _FITTABLE
        or any(r.must_match or r.on_reference for r in chain)
    ):
        return False
    # No line through the sample does better than this, and a fit must remove most of the error.
    unexplained = sample.chance * np.sqrt(max(0.0, 1 - sample.correlation**2) / 2)
    return bool(unexplained < sample.error / 2)


def _cast(sample: Sample, error: float, fitted: bool) -> Chain:
    """Says in the fix what precision the values have, where the types would claim more, so `diff` allows for it."""
    precision = sample.precision
    stated = narrower_float(sample.ref_type, FLOAT64 if fitted else sample.act_type) or FLOAT64
    if precision not in (BFLOAT16, FLOAT16, FLOAT32) or stated.mantissa_bits <= precision.mantissa_bits:
        return ()
    if error <= stated.epsilon:
        return ()
    return (Repair(f"cast({{x}}, '{precision}')", f"the values are rounded to {precision}", "rounded"),)


def _promise(found: tuple[float, Hypothesis]) -> tuple[bool, int, float]:
    error, hypothesis = found
    return error > hypothesis.rounding, len(hypothesis.causes), error
