"""A quantised tensor is held to what its own type should cost on its own values."""

from __future__ import annotations

from math import floor, log, log2, sqrt

import numpy as np

from tensorql.core.boxes import BLOCK
from tensorql.core.dtypes import Array
from tensorql.core.records import dataclass
from tensorql.core.task import Task, check_cancelled
from tensorql.core.tensor import Tensor
from tensorql.diagnose.evidence.sample import BFLOAT16, real_precision, sample_boxes
from tensorql.diagnose.evidence.verifier import Outcome, Verifier
from tensorql.diagnose.score import FAR, FEW, GAIN, SEVERAL, SLACK
from tensorql.quantization.costs import GGUF_GROUP, Scheme
from tensorql.trace.precision import GROSS_ERROR

_LONGEST_RUN = 1024
_SCALE_ROUNDING = BFLOAT16.epsilon / 2
"""A scale may be rounded after the codes were chosen."""
_STEP_IN_ERRORS = sqrt(12)
"""Rounding to a grid leaves a root mean square of one step over this."""


def usual_cost(scheme: Scheme) -> float:
    """Return the `rel_l2` for normal values, of which the largest in a group sets the step."""
    return sqrt(2 * log(GGUF_GROUP)) * scheme.step / _STEP_IN_ERRORS


def is_unbiased(outcome: Outcome) -> bool:
    """A quantiser keeps the size of the values, or shrinks them by the share of energy that it loses."""
    bias = max(outcome.slope - 1, 1 - outcome.rel_l2**2 - outcome.slope)
    return GAIN * bias <= outcome.rel_l2


def has_biased_groups(verifier: Verifier, ref: Tensor, act: Tensor) -> bool:
    """Hold each run of neighbours in a sample to the same, since wrong scales can cancel over a tensor.

    Errors of random sign give a run's bias a known variance, whatever the scheme and the values.
    """
    ours, theirs = (_runs(verifier.read(each, sample_boxes(ref.shape))) for each in (ref, act))
    order = np.argsort(ours)
    values, errors = (np.take_along_axis(each, order, 1) for each in (ours, theirs - ours))
    # A value that recurs has the same error again, which is no further evidence.
    is_new = np.diff(values, prepend=-np.inf) > 0
    values, errors = ((each - each.mean(1, keepdims=True)) * is_new for each in (values, errors))
    products = values * errors
    growth = products.sum(1)
    bias = np.maximum(growth, -np.square(errors).sum(1) - growth)
    bias -= _SCALE_ROUNDING * np.square(values).sum(1)
    variance = np.square(products).sum(1)
    is_telling = variance > 0
    scores = np.square(np.maximum(bias[is_telling], 0)) / variance[is_telling]
    return len(scores) >= SEVERAL and bool(scores.mean() > FAR)


def _runs(boxes: Array) -> Array:
    return boxes[:, : boxes.shape[1] // GGUF_GROUP * GGUF_GROUP].reshape(-1, GGUF_GROUP)


def is_usual_cost(scheme: Scheme, outcome: Outcome) -> bool:
    """Tell whether an error passes with no look at the values.

    Where the groups are not known, the whole tensor may be one.
    """
    if outcome.rel_l2 <= SLACK * usual_cost(scheme):
        return True
    if scheme.has_known_groups:
        return False
    coarsest = outcome.ref_absmax * scheme.step / _STEP_IN_ERRORS
    is_usual = outcome.rmse <= SLACK * coarsest and outcome.rel_l2 <= GROSS_ERROR
    return is_usual or _is_within_half_a_step(scheme, outcome)


def _is_within_half_a_step(scheme: Scheme, outcome: Outcome) -> bool:
    return 2 * outcome.max_abs <= GAIN * outcome.ref_absmax * scheme.step


def has_a_bad_row(scheme: Scheme, outcome: Outcome) -> bool:
    """No values cost more than those of which one in each group holds all the weight."""
    if not scheme.has_known_groups and _is_within_half_a_step(scheme, outcome):
        return False  # A row may share its scale with far larger ones.
    return outcome.worst_row > sqrt(GGUF_GROUP) * scheme.step / _STEP_IN_ERRORS * GAIN


@dataclass(eq=False)
class GroupPeaks(Task[tuple[float, int]]):
    """This gives the root mean square error of a type whose step is each group's largest magnitude."""

    tensor: Tensor

    def __post_init__(self) -> None:
        self.nbytes = self.tensor.numel * self.tensor.dtype.itemsize
        self.memory = 32 * BLOCK

    def run(self) -> tuple[float, int]:
        tensor = self.tensor
        squares = 0.0
        for start in range(0, tensor.numel, BLOCK):
            check_cancelled()
            values = tensor.dtype.decode(tensor.read_flat(start, min(tensor.numel, start + BLOCK)))
            peaks = np.maximum.reduceat(np.abs(values), np.arange(0, len(values), GGUF_GROUP))
            squares += float(np.square(peaks, dtype=float).sum())
        return sqrt(squares * GGUF_GROUP / tensor.numel) / _STEP_IN_ERRORS, self.nbytes


def bits_of(outcome: Outcome) -> int:
    """Return the most bits at which no error is more than half a step."""
    return floor(log2(outcome.ref_absmax / outcome.max_abs + 2))


def keeps_to_levels(verifier: Verifier, ref: Tensor, act: Tensor, outcome: Outcome) -> bool:
    """Tell whether floats were quantised, so that their runs keep to far fewer values than before."""
    if not outcome.max_abs or act.dtype.kind != "float" or outcome.rel_l2 > GROSS_ERROR:
        return False
    for axis, size in enumerate(act.shape):
        if size < GGUF_GROUP:
            continue
        starts = [[length * part // FEW for length in act.shape] for part in range(FEW)]
        line = slice(0, min(size, _LONGEST_RUN))
        boxes = [
            tuple(line if at == axis else slice(i, i + 1) for at, i in enumerate(start)) for start in starts
        ]
        ours = verifier.read(ref, boxes)
        theirs = verifier.read(act, boxes)
        # Pruning also leaves fewer values, and so does a float of 16 bits.
        kept = np.where(theirs == 0, 0, ours)
        precision = real_precision(theirs, act.dtype)
        if precision.itemsize == 2:
            kept = precision.decode(precision.encode(kept))
        for length in (GGUF_GROUP, line.stop):
            if GAIN * _n_levels(theirs[:, :length]) < _n_levels(kept[:, :length]):
                return True
    return False


def _n_levels(runs: Array) -> float:
    return 1 + float(np.median(np.count_nonzero(np.diff(np.sort(runs)), axis=1)))
