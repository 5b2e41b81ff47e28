"""The actual may be a function of each value of the reference, or the other way round."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import numpy as np

from tensorql.answer import notes
from tensorql.core.dtypes import FLOAT64, Array, largest_value
from tensorql.core.errors import TensorQLError
from tensorql.core.tensor import ArrayTensor
from tensorql.diagnose.causes.fits import Fit, cost_of, follows_values, roundest, spelled
from tensorql.diagnose.evidence.sample import FLOAT16, PairSample, norm
from tensorql.diagnose.repairs import Repair, composed
from tensorql.diagnose.score import FAR, FEW, SEVERAL, explains

_FUNCTIONS = (
    "exp({x})", "-exp({x})", "exp(-{x})", "log({x})", "log(-{x})", "-log({x})", "sqrt({x})", "pow({x}, 2)",
    "1 / {x}", "1 / sqrt({x})", "1 / pow({x}, 2)", "pow(2, {x})", "log({x}) / 0.6931471805599453", "abs({x})",
    "maximum({x}, 0)", "tanh({x})", "1 / (1 + exp(-{x}))", "log({x} / (1 - {x}))", "log(1 + exp({x}))",
    "log(exp({x}) - 1)", "{x} / (1 + exp(-{x}))",
)  # fmt: skip
_CAP_STEPS = 60


def mapped(sample: PairSample) -> Iterator[Fit]:
    """A function of the actual is a fix. One of the reference, such as `abs`, only names the cause."""
    is_real = "complex" not in (sample.ref_type.kind, sample.act_type.kind)
    if not is_real or sample.count < FEW or not np.ptp(sample.act):
        return
    if not _is_smooth(sample.ref, sample.act - sample.ref):
        return
    ends = {largest_value(dtype) for dtype in (sample.act_type, FLOAT16)}
    n_changed = len(np.unique(sample.ref[sample.ref != sample.act]))
    for on_reference, given, wanted in ((False, sample.act, sample.ref), (True, sample.ref, sample.act)):
        before = min(norm(given - wanted), norm(wanted - wanted.mean()))
        for template, cost in _templates(given, wanted, ends):
            repair = Repair(
                "mapped", template, notes.Mapped(template.format(x="x"), on_reference), cost, on_reference
            )
            errors = _values(repair, given) - wanted
            after = norm(errors)
            if not explains(before / FAR, after, n_changed - bool(cost), cost):
                continue
            # A function can magnify the rounding of its argument.
            if after <= FEW * sample.precision.epsilon * norm(wanted) or not follows_values(given, errors):
                yield Fit(repair, after / norm(wanted))


def _is_smooth(values: Array, errors: Array) -> bool:
    """Unlike noise, the error of a function changes little from one value to the next larger."""
    steps = np.diff(errors[np.argsort(values, kind="stable")])
    return len(values) <= SEVERAL or np.abs(steps).sum() < np.abs(errors).sum()


def _templates(given: Array, wanted: Array, ends: Collection[float]) -> Iterator[tuple[str, float]]:
    yield from ((template, 0.0) for template in _FUNCTIONS)
    low = float(wanted.min())
    high = float(wanted.max())
    # Values that stop at the end of a type's range have overflowed.
    if (given.min() < low or given.max() > high) and max(-low, high) not in ends:
        yield f"minimum(maximum({{x}}, {low!r}), {high!r})", cost_of(low) + cost_of(high)
        cap = _soft_cap(given, wanted)
        yield f"{spelled(cap)} * tanh({{x}} / {spelled(cap)})", cost_of(cap)


def _soft_cap(given: Array, wanted: Array) -> float:
    """A higher cap leaves more of the large values, so halving an interval finds the one that fits."""

    def errors(cap: float) -> Array:
        return np.asarray(cap * np.tanh(given / cap) - wanted)

    largest = float(np.abs(given).max())
    weights = (given / largest) ** 3
    low = float(np.abs(wanted).max()) / FEW
    high = largest / FLOAT64.epsilon ** (1 / FEW)
    for _ in range(_CAP_STEPS):
        middle = float(np.sqrt(low) * np.sqrt(high))
        low, high = (low, middle) if errors(middle) @ weights > 0 else (middle, high)
    return roundest(low, lambda cap: norm(errors(cap)), len(given))


def _values(repair: Repair, values: Array) -> Array:
    """A function that overflows is no candidate."""
    try:
        return composed(repair).applied(ArrayTensor(FLOAT64, values.shape, values)).read_flat(0, len(values))
    except TensorQLError:
        return np.full(len(values), np.inf)
