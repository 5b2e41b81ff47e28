"""Faults that change every value by one rule: a scale, an offset, or rounding."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import isfinite, sqrt

import numpy as np

from tensorql.core.dtypes import FLOAT32, FLOAT64, Array, DType, dtype_named, narrower_float
from tensorql.diagnose.evidence.sample import BFLOAT16, FLOAT16, PairSample, median, norm, representable
from tensorql.diagnose.hypothesis import Repair

_NARROW_TYPES = (dtype_named("float8_e5m2"), dtype_named("float8_e4m3fn"), BFLOAT16, FLOAT16, FLOAT32)
_ROUNDER_IS_WORTH = 1.05
"""A constant with fewer digits is preferred if its error is within this factor of the best one's."""
_TYPICAL_GAIN = 3
_FITTABLE = 0.92


@dataclass(frozen=True)
class Fit:
    """actual = reference * scale + offset, and the `rel_l2` of the sample once that is undone."""

    repair: Repair
    error: float
    scale: float = 1.0
    n_constants: int = 0


def scaled(sample: PairSample) -> Iterator[Fit]:
    """With an offset as well, where a scale alone does not fit."""
    ref, act = sample.ref, sample.act
    if not _can_fit(sample):
        return
    yield from _fit(sample, _slope(ref, act), None, int(np.count_nonzero(ref)) - 1)
    scale = _slope(ref - ref.mean(), act)
    n_unlike = len(ref) - int(np.unique(ref, return_counts=True)[1].max())
    yield from _fit(sample, scale, float(act.mean() - scale * ref.mean()), n_unlike - 2)


def offset(sample: PairSample) -> Iterator[Fit]:
    if _can_fit(sample):
        yield from _fit(sample, None, float((sample.act - sample.ref).mean()), len(sample.ref) - 1)


def _can_fit(sample: PairSample) -> bool:
    if "complex" in (sample.ref_type.kind, sample.act_type.kind) or sample.correlation < _FITTABLE:
        return False
    # No line through the sample does better than this, and a fit must remove most of the error.
    unexplained = sample.chance * sqrt(max(0.0, 1 - sample.correlation**2) / 2)
    return unexplained < sample.error / 2 and sample.chance > 0


def _slope(along: Array, values: Array) -> float:
    length = norm(along)
    return float(along / length @ values) / length


def _fit(sample: PairSample, scale: float | None, shift: float | None, freedom: int) -> Iterator[Fit]:
    ref, act, n_fitted = sample.ref, sample.act, (scale is not None) + (shift is not None)
    scale = 1.0 if scale is None else scale
    if freedom < 1 or not scale or not isfinite(scale + (shift or 0)):
        return

    def errors(scale: float, shift: float) -> Array:
        return np.asarray((act - shift) / scale - ref)

    def best_shift(scale: float) -> float:
        return 0.0 if shift is None else float(act.mean() - scale * ref.mean())

    least = errors(scale, shift or 0.0)
    # One huge element can decide a least-squares fit alone, so the typical element must gain too.
    moved = (ref != 0) | (act != 0)
    if not _TYPICAL_GAIN * median(np.abs(least[moved])) < median(np.abs(act - ref)[moved]):
        return
    bound = norm(least) * _ROUNDER_IS_WORTH + 4 * FLOAT64.epsilon * norm(act) / abs(scale)

    half_steps = sample.precision.epsilon / 2 * np.abs(act / scale)

    def good(scale: float, shift: float) -> bool:
        """As good as the best, or off by no more than each element's own rounding."""
        found = errors(scale, shift)
        return norm(found) <= bound or bool((np.abs(found) <= half_steps).all())

    def good_scale(scale: float) -> bool:
        """A factor is usually applied as a float32."""
        forms = scale, float(np.float32(scale))
        return any(0 < abs(form) < np.inf and good(form, best_shift(form)) for form in forms)

    divisor, factor = (
        _roundest(scale, good_scale),
        _roundest(1 / scale, lambda f: f != 0 and good_scale(1 / f)),
    )
    multiplies = (_n_digits(factor), abs(factor) < 1) < (_n_digits(divisor), abs(divisor) < 1)
    scale = 1 / factor if multiplies else divisor
    added = _roundest(best_shift(scale), lambda shift: good(scale, shift))
    if scale == 1 and not added:
        return
    template, words = "{x}", "the actual is the reference"
    if added:
        template = f"{{x}} {'-' if added > 0 else '+'} {_text(abs(added))}"
    if scale != 1:
        template = f"({template})" if added else template
        template += f" * {_text(factor)}" if multiplies else f" / {_text(divisor)}"
        words += f" divided by {_text(factor)}" if multiplies and abs(factor) > 1 else f" times {scale:.9g}"
    if added:
        words += f" {'plus' if added > 0 else 'minus'} {_text(abs(added))}"
    template = "-{x}" if scale == -1 and not added else template
    error, n_constants = sample.relative(norm(errors(scale, added))), (scale != 1) + bool(added)
    if n_constants == n_fitted:  # Else a simpler fit says the same.
        yield Fit(Repair(template, words, freedom=freedom), error, scale, n_constants)


def roundest_scale(ref: Array, act: Array) -> float:
    """The factor with the fewest digits that fits about as well as any. Both sides may be noisy."""
    if not ref.any() or not act.any():
        return 0.0
    best = _slope(ref, act)
    bound = norm(act - best * ref) * _ROUNDER_IS_WORTH + 4 * FLOAT32.epsilon * norm(act)
    return _roundest(best, lambda scale: norm(act - scale * ref) <= bound)


def _roundest(value: float, good: Callable[[float], bool]) -> float:
    rounded = (float(f"{value:.{digits}e}") for digits in range(16))
    return 0.0 if good(0.0) else next(filter(good, rounded), value)


def _n_digits(value: float) -> int:
    return len(np.format_float_scientific(abs(value), trim="-").partition("e")[0])


def _text(value: float) -> str:
    return repr(value).removesuffix(".0")


def rounded(sample: PairSample) -> Iterator[Fit]:
    """The actual holds only values of a type that the reference is too fine for."""
    stated = narrower_float(sample.ref_type, sample.act_type)
    if not sample.ref_type.kind == sample.act_type.kind == "float" or stated is None:
        return
    for dtype in _NARROW_TYPES:
        if dtype.mantissa_bits > stated.mantissa_bits or not sample.error <= dtype.epsilon:
            continue
        narrowed = representable(sample.act, dtype) and not representable(sample.ref, dtype)
        if narrowed and _is_rounding(sample.act, sample.ref, dtype):
            repair = Repair(f"cast({{x}}, '{dtype}')", f"the actual is the reference rounded to {dtype}")
            if dtype is not sample.act_type:
                yield Fit(repair, sample.error)
            yield Fit(replace(repair, on_reference=True), sample.error)


def _is_rounding(coarse: Array, fine: Array, dtype: DType) -> bool:
    """To the nearest value, or towards zero, as converters that drop the low bits do."""
    binade = np.frexp(np.maximum(np.abs(fine), 2.0**dtype.min_exponent))[1] - 1
    steps = np.abs(coarse - fine) / np.ldexp(dtype.epsilon, binade)
    return bool((steps <= 0.5).all() or ((steps < 1) & (np.abs(coarse) <= np.abs(fine))).all())
