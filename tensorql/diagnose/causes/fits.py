"""Some faults change every value by one rule: a scale, an offset, or rounding."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from math import isfinite, log2, sqrt

import numpy as np

from tensorql.answer import notes
from tensorql.core.dtypes import FLOAT32, FLOAT64, Array, DType, dtype_named, narrower_float
from tensorql.core.records import dataclass
from tensorql.diagnose.evidence.sample import BFLOAT16, FLOAT16, PairSample, is_representable, norm
from tensorql.diagnose.repairs import Repair
from tensorql.diagnose.score import FAR, FEW, GAIN, MARGIN, MOST_FOR_A_CONSTANT, SEVERAL, explains

_NARROW_TYPES = (dtype_named("float8_e5m2"), dtype_named("float8_e4m3fn"), BFLOAT16, FLOAT16, FLOAT32)
_MOST_DIGITS = 17


@dataclass(frozen=True)
class Fit:
    """A `Fit` is a repair, with the `rel_l2` that it leaves in the sample."""

    repair: Repair
    error: float
    scale: float = 1.0


def affine(sample: PairSample) -> Iterator[Fit]:
    """Fit a scale, an offset, and both."""
    ref = sample.ref
    act = sample.act
    is_real = "complex" not in (sample.ref_type.kind, sample.act_type.kind)
    if not is_real or sample.count < 2 or not GAIN * sample.correlation > 1:
        return
    slope = slope_of(ref - ref.mean(), act)
    # No line through the sample does better than this one.
    if not GAIN * norm(act - act.mean() - slope * (ref - ref.mean())) < norm(act - ref):
        return
    for scale, has_offset in ((1.0, True), (slope_of(ref, act), False), (slope, True)):
        if scale and isfinite(scale):
            change = _roundest_change(ref, act, scale, has_offset)
            repair = affine_repair(change)
            n_constants = (change.scale != 1) + bool(change.offset)
            errors = (act - change.offset) / change.scale - ref
            if n_constants and is_supported(sample, errors, change.scale, n_constants, repair.cost):
                yield Fit(repair, sample.relative(norm(errors)), change.scale)


def affine_repair(change: notes.Affine) -> Repair:
    template = "{x}"
    cost = 0.0
    if change.offset:
        template = f"{{x}} {'-' if change.offset > 0 else '+'} {spelled(abs(change.offset))}"
        cost += cost_of(change.offset)
    if change.scale == 1:
        return Repair("offset", template, change, cost)
    template = f"({template})" if change.offset else template
    if change.scale == -1:
        template = f"-{template}"
    elif change.divisor is None:
        template += f" / {spelled(change.scale)}"
    else:
        template += f" * {spelled(change.divisor)}"
    return Repair("scaled", template, change, cost + cost_of(change.divisor or change.scale))


def is_supported(sample: PairSample, errors: Array, scale: float, n_constants: int, cost: float) -> bool:
    """Tell whether a fit that leaves these errors explains the sample, and its typical value too.

    One huge value can decide a fit by least squares. The gain is measured in the actual's units, since
    dividing by a scale changes its noise too.
    """
    error = sample.relative(norm(errors))
    rounding = sample.rounding(scale)
    if not (GAIN * error <= sample.chance and GAIN * abs(scale) * error <= sample.error):
        return False
    if error > rounding and follows_values(sample.ref, errors):
        return False  # Some other function would do better.
    changes = sample.act - sample.ref
    if FAR * abs(scale) * error > sample.error and not changes.min() < 0 < changes.max():
        return False  # So much noise around a constant would cross zero. This error has one sign.
    _, distinct = np.unique(sample.ref, return_index=True)
    before = np.abs(changes[distinct])
    after = np.abs(scale * errors[distinct])
    least = sample.precision.epsilon / FEW * np.abs(sample.act[distinct])
    moved = (before > 0) | (after > 0)
    if moved.sum() <= n_constants:
        return False
    ratios = np.maximum(before, least)[moved] / np.maximum(after, least)[moved]
    typical_gain = float(np.exp(np.log(ratios.clip(FLOAT64.epsilon, 1 / FLOAT64.epsilon)).mean()))
    typical_gain = min(typical_gain, sample.chance / error) if error > rounding else typical_gain
    return explains(typical_gain, 1.0, int(moved.sum()) - n_constants, cost)


def follows_values(values: Array, errors: Array) -> bool:
    """Tell whether errors are mostly a smooth function of the values, as noise is not."""
    n_bins = min(SEVERAL, len(values) // FEW)
    if n_bins < 2 or not (length := norm(errors)):
        return False
    ordered = errors[np.argsort(values, kind="stable")] / length
    starts = np.arange(n_bins) * len(values) // n_bins
    means = np.add.reduceat(ordered, starts) / np.diff(starts, append=len(values))
    explained = float(means @ np.add.reduceat(ordered, starts))
    return GAIN * sqrt(max(0.0, 1 - explained) * len(values) / (len(values) - n_bins)) <= 1


def slope_of(along: Array, values: Array) -> float:
    length = norm(along)
    return float(along / length @ values) / length if length else 0.0


def _roundest_change(ref: Array, act: Array, scale: float, has_offset: bool) -> notes.Affine:
    def offset_for(scale: float) -> float:
        return float(act.mean() - scale * ref.mean()) if has_offset else 0.0

    def error(scale: float, offset: float) -> float:
        return norm(act - offset - scale * ref) + FEW * FLOAT64.epsilon * norm(act)

    change = notes.Affine()
    if scale != 1:
        change = roundest_scale(scale, lambda scale: error(scale, offset_for(scale)), len(ref))
    offset = offset_for(change.scale)
    offset = roundest(offset, lambda offset: error(change.scale, offset), len(ref)) if offset else 0.0
    return replace(change, offset=offset)


def roundest_scale(scale: float, error: Callable[[float], float], count: int) -> notes.Affine:
    """A factor is usually applied as a float32, and may have been meant as a divisor."""

    def as_applied(factor: float) -> float:
        return min(error(factor), error(float(np.float32(factor))))

    factor = roundest(scale, as_applied, count)
    divisor = roundest(1 / scale, lambda divisor: as_applied(1 / divisor), count)
    lengths = _length(factor, as_applied(factor), count), _length(divisor, as_applied(1 / divisor), count)
    return notes.Affine(1 / divisor, divisor=divisor) if lengths[1] + 1 < lengths[0] else notes.Affine(factor)


def roundest(value: float, error: Callable[[float], float], count: int) -> float:
    """Return the constant whose digits, together with the error that it leaves, take the fewest bits."""
    options = dict.fromkeys(float(f"{value:.{digits}e}") for digits in range(_MOST_DIGITS))
    least = _length(0, error(value), count)
    best = value
    for option in options:
        if least + cost_of(option) > _length(best, error(best), count):
            break
        best = min(option, best, key=lambda each: _length(each, error(each), count))
    return best


def _length(constant: float, error: float, count: int) -> float:
    return cost_of(constant) + min(count, MOST_FOR_A_CONSTANT) * float(np.log2(error or np.finfo(float).tiny))


def cost_of(constant: float) -> float:
    """Return the bits of its digits, with one more digit for its sign and its size."""
    digits = np.format_float_scientific(abs(constant), trim="-").partition("e")[0].replace(".", "")
    return log2(10) * (len(digits) + 1) if constant else 0.0


def spelled(constant: float) -> str:
    return repr(constant).removesuffix(".0")


def rounded(sample: PairSample) -> Iterator[Repair]:
    """The actual holds only values of a type that the reference is too fine for. A constant fits any type."""
    stated = narrower_float(sample.ref_type, sample.act_type)
    if not sample.ref_type.kind == sample.act_type.kind == "float" or stated is None:
        return
    for dtype in _NARROW_TYPES:
        if dtype.mantissa_bits > stated.mantissa_bits or not sample.error <= dtype.epsilon:
            continue
        n_dropped = sample.precisions[0].mantissa_bits - dtype.mantissa_bits
        is_telling = (len(np.unique(sample.act)) - 1) * n_dropped > MARGIN
        is_narrowed = is_representable(sample.act, dtype) and not is_representable(sample.ref, dtype)
        if is_telling and is_narrowed and _is_rounding(sample.act, sample.ref, dtype):
            repair = Repair("rounded", f"cast({{x}}, '{dtype}')", notes.Rounded(dtype.name, is_all=True))
            if dtype is not sample.act_type:
                yield repair
            yield replace(repair, on_reference=True)


def _is_rounding(coarse: Array, fine: Array, dtype: DType) -> bool:
    """Accept rounding to the nearest value, or towards zero, as converters that drop the low bits do."""
    binade = np.frexp(np.maximum(np.abs(fine), 2.0**dtype.min_exponent))[1] - 1
    steps = np.abs(coarse - fine) / np.ldexp(dtype.epsilon, binade)
    return bool((2 * steps <= 1).all() or ((steps < 1) & (np.abs(coarse) <= np.abs(fine))).all())


def stated_precision(sample: PairSample, fit: Fit | None) -> tuple[Repair, ...]:
    """Return a cast to the values' real precision where the types claim more, for `diff` to allow for."""
    precision = sample.precision
    stated = narrower_float(sample.ref_type, FLOAT64 if fit else sample.act_type) or FLOAT64
    is_narrower = precision in (BFLOAT16, FLOAT16, FLOAT32) and precision.mantissa_bits < stated.mantissa_bits
    if not is_narrower or (fit.error if fit else sample.error) <= stated.epsilon:
        return ()
    # An offset leaves small values with the errors of large ones, which no tolerance of the type covers.
    if fit and (np.abs(sample.act / fit.scale) > FAR * np.abs(sample.ref)).any():
        return ()
    return (Repair("rounded", f"cast({{x}}, '{precision}')", notes.Rounded(precision.name, is_all=False)),)
