"""For a pair that no repair fits, a survey says what is true of its error as a whole and along each axis."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import floor, log2, sqrt

import numpy as np

from tensorql.core.boxes import BLOCK, Box, box_shape
from tensorql.core.dtypes import Array
from tensorql.core.task import Task
from tensorql.core.tensor import Tensor
from tensorql.core.units import MIB, counted
from tensorql.diagnose.causes.channels import Channels
from tensorql.diagnose.causes.registry import CAUSES
from tensorql.diagnose.evidence.error_sums import ErrorSums, error_sums
from tensorql.diagnose.evidence.sample import PairSample, read_boxes, sample_boxes
from tensorql.diagnose.evidence.verifier import Verifier
from tensorql.diagnose.hypothesis import Hypothesis, Outcome

_ALWAYS = 2 * BLOCK
"""Larger pairs are read again only if a sample shows something to confirm."""
_LEAST_PER_CHANNEL = 4
_LEAST_SIGNED = 16
_GROWTH = 2.5
_CHANNEL_GAIN = 32
_QUANTISED = 0.2
_GROUP = 32


@dataclass(frozen=True)
class Survey:
    hypotheses: Sequence[Hypothesis] = ()
    channels: Channels | None = None
    facts: Sequence[str] = ()
    """Each is true of the whole pair."""


def survey_errors(verifier: Verifier, outcomes: Mapping[int, Outcome]) -> dict[int, Survey]:
    """Describe the error in each of these rows of the verifier's join."""
    tasks = [
        _SampleTask(verifier.tensor("ref", row), verifier.tensor("act", row), outcome)
        for row, outcome in outcomes.items()
    ]
    sampled = dict(zip(outcomes, verifier.run(tasks, "describing errors")))
    found = {}
    for row, sample in sampled.items():
        outcome = outcomes[row]
        beyond = (
            f"{outcome.n_mismatch:,} of {counted(outcome.n_compared, 'element')} are beyond the tolerance"
        )
        found[row] = Survey(sample.hypotheses, None, [beyond, *sample.facts])
    to_scan = {row: outcomes[row] for row, sample in sampled.items() if sample.is_worth_a_scan}
    for row, sums in error_sums(verifier, to_scan):
        sample = sampled[row]
        facts = [*_counts(sums, outcomes[row]), *_growth(sums), *sample.facts]
        found[row] = Survey(sample.hypotheses, _channels(sums, sample.allowed), facts)
    return found


@dataclass(frozen=True)
class _Sampled:
    hypotheses: Sequence[Hypothesis]
    facts: Sequence[str]
    allowed: float
    """`allowed` is the misfit that a factor for each channel may leave."""
    is_worth_a_scan: bool


@dataclass(eq=False)
class _SampleTask(Task[tuple[_Sampled, int]]):
    ref: Tensor
    act: Tensor
    outcome: Outcome

    def __post_init__(self) -> None:
        self.nbytes = self.ref.numel * (self.ref.dtype.itemsize + self.act.dtype.itemsize)
        self.memory = 48 * MIB

    def run(self) -> tuple[_Sampled, int]:
        with np.errstate(all="ignore"):
            return self._sampled(), 0

    def _sampled(self) -> _Sampled:
        ref, act, outcome = self.ref, self.act, self.outcome
        boxes = sample_boxes(ref.shape, None)
        ours, theirs = read_boxes(ref, boxes), read_boxes(act, boxes)
        sample = PairSample.of(ours, theirs, ref.dtype, act.dtype)
        proposers = (cause.last_resort for cause in CAUSES.values() if cause.last_resort)
        hypotheses = [found for propose in proposers for found in propose(ref, act, sample)]
        steps = self._steps() if outcome.rel_l2 < 2 * _QUANTISED else []
        allowed = _QUANTISED if act.dtype.itemsize == 1 else 2 * sample.precision.epsilon
        is_worth_a_scan = ref.numel <= _ALWAYS or _promising(ours, theirs, boxes[0], allowed)
        return _Sampled(hypotheses, steps, allowed, is_worth_a_scan)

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
    shape = box_shape(box)
    return _channels(ErrorSums.of_arrays(ref[0].reshape(shape), act[0].reshape(shape)), allowed) is not None


def _counts(sums: ErrorSums, outcome: Outcome) -> list[str]:
    n_differ = sums.n_above + sums.n_below
    beyond = f", {outcome.n_mismatch:,} beyond the tolerance" if outcome.n_mismatch != n_differ else ""
    facts = [f"{n_differ:,} of {outcome.n_compared:,} elements differ{beyond}"] * (outcome.n_compared > 1)
    if n_differ >= _LEAST_SIGNED and not (sums.n_above and sums.n_below):
        mean, never = sums.total / outcome.n_compared, "above" if sums.n_below else "below"
        facts.append(f"the error has one sign, with a mean of {mean:.2g}: act is never {never} ref")
    return facts


@np.errstate(all="ignore")
def _growth(sums: ErrorSums) -> list[str]:
    facts = []
    for axis, (signal, _, _, error) in sums.along.items():
        if len(error) >= 4 and np.prod(sums.shape) >= 16 * _LEAST_SIGNED:
            sizes = np.sqrt(
                [e.sum() / s.sum() for e, s in zip(*(np.array_split(v, 4) for v in (error, signal)))]
            )
            if (np.diff(sizes) > 0).all() and sizes[-1] > _GROWTH * sizes[0]:
                span = f"from rel_l2 {sizes[0]:.2g} in its first quarter to {sizes[-1]:.2g} in its last"
                facts.append(f"the error grows along axis {axis}, {span}")
    return facts


@np.errstate(all="ignore")
def _channels(sums: ErrorSums, allowed: float) -> Channels | None:
    found = []
    for axis, (rr, ra, aa, dd) in sums.along.items():
        live = rr > 0
        if np.prod(sums.shape) < _LEAST_PER_CHANNEL * len(rr) or not live.any() or aa[~live].any():
            continue
        misfits = np.nan_to_num(1 - ra[live] / rr[live] * ra[live] / aa[live]).clip(0)
        misfit, before = sqrt(misfits.mean()), sqrt((dd[live] / np.maximum(rr, aa)[live]).mean())
        if misfit <= max(min(allowed, before / 4), before / _CHANNEL_GAIN) and aa.any():
            found.append(Channels(axis, ra / rr, misfit))
    return min(found, key=lambda channels: channels.misfit, default=None)
