"""Faults that are looked for only where nothing else fits: a function of each value, or a shift.

The `error` of each hypothesis is the most that it may leave on the whole tensor.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tensorql.core.dtypes import FLOAT64, Array
from tensorql.core.tensor import ArrayTensor, Tensor
from tensorql.diagnose.evidence.sample import PairSample, norm, read_boxes, sample_boxes
from tensorql.diagnose.hypothesis import Hypothesis, Repair, composed

_FUNCTIONS = (
    "exp({x})", "-exp({x})", "exp(-{x})", "log({x})", "log(-{x})", "-log({x})", "sqrt({x})", "pow({x}, 2)",
    "1 / {x}", "1 / sqrt({x})", "1 / pow({x}, 2)", "pow(2, {x})", "log({x}) / 0.6931471805599453", "abs({x})",
    "maximum({x}, 0)", "tanh({x})", "1 / (1 + exp(-{x}))", "log({x} / (1 - {x}))", "log(1 + exp({x}))",
    "log(exp({x}) - 1)", "{x} / (1 + exp(-{x}))", "30 * tanh({x} / 30)", "50 * tanh({x} / 50)",
)  # fmt: skip
_ROUNDINGS = 4
"""A function can magnify the rounding of its argument."""
_FUNCTION_GAIN = 16
_LEAST_DISTINCT = 4
_SMOOTH = 0.3
_SHIFTS = (1, -1, 2, -2)
_SHIFT_GAIN = 8
_SHORTEST_SHIFTED = 8


def mapped(ref: Tensor, act: Tensor, sample: PairSample) -> Iterator[Hypothesis]:
    """A function of the actual is a fix. One of the reference, such as `abs`, only names the cause."""
    # Unlike noise, the error of a function changes little from one value to the next larger.
    errors = (sample.act - sample.ref)[np.argsort(sample.ref, kind="stable")]
    if not np.abs(np.diff(errors)).sum() < max(_SMOOTH, 8 / max(1, len(errors))) * np.abs(errors).sum():
        return
    if len(np.unique(sample.ref)) < _LEAST_DISTINCT or len(np.unique(sample.act)) < 2:
        return
    allowed = _ROUNDINGS * sample.precision.epsilon
    low, high = (repr(float(value)) for value in (sample.act.min(), sample.act.max()))
    for on_reference, given, wanted in ((False, sample.act, sample.ref), (True, sample.ref, sample.act)):
        for template in (*_FUNCTIONS, *[f"minimum(maximum({{x}}, {low}), {high})"] * on_reference):
            sides = ("actual", "reference") if on_reference else ("reference", "actual")
            detail = f"the {sides[0]} is {template.format(x='x')}, where x is the {sides[1]}"
            repair = Repair(template, detail, "mapped", on_reference)
            error = norm(_values(repair, given) - wanted) / norm(wanted)
            if error <= min(allowed, norm(given - wanted) / norm(wanted) / _FUNCTION_GAIN):
                yield Hypothesis((repair,), allowed, allowed, sample.chance)
                return


def _values(repair: Repair, values: Array) -> Array:
    tensor = composed(repair).applied(ArrayTensor(FLOAT64, values.shape, values))
    return np.nan_to_num(tensor.read_flat(0, len(values)), nan=1e100, posinf=1e100, neginf=1e100)


def shifted(ref: Tensor, act: Tensor, sample: PairSample) -> Iterator[Hypothesis]:
    """Proven where the two overlap. Rolling the actual back is a fix only if the edge then fits too."""
    if sample.error < sample.chance / 4:
        return
    for axis in (axis for axis, size in enumerate(ref.shape) if size >= _SHORTEST_SHIFTED):
        for shift in _SHIFTS:
            later, earlier = (f"{{x}}[{':, ' * axis}{key}]" for key in (f"{abs(shift)}:", f":-{abs(shift)}"))
            of_ref, of_act = (later, earlier) if shift > 0 else (earlier, later)
            detail = f"the actual is the reference moved by {abs(shift)} towards the "
            detail += f"{'front' if shift > 0 else 'end'} of axis {axis}"
            overlap = f"{of_act.format(x='act')} is {of_ref.format(x='ref')}"
            cuts = Repair(of_act, detail, "shifted"), Repair(of_ref, overlap, "shifted", on_reference=True)
            theirs, ours = (composed(cut).applied(tensor) for cut, tensor in zip(cuts, (act, ref)))
            boxes = sample_boxes(ours.shape, None)[:2]
            moved = PairSample.of(read_boxes(ours, boxes), read_boxes(theirs, boxes), ref.dtype, act.dtype)
            if moved.error * _SHIFT_GAIN < min(moved.chance, sample.error):
                allowed = min(moved.chance, sample.error) / _SHIFT_GAIN
                roll = Repair(f"roll({{x}}, {shift}, axis={axis})", f"{detail}: {overlap}", "shifted")
                yield Hypothesis((roll,), min(allowed, 1.5 * moved.error), moved.rounding(), moved.chance)
                yield Hypothesis(cuts, allowed, moved.rounding(), moved.chance)
                return
