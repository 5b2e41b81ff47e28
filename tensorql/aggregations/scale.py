"""Powers of two keep sums of squares inside float64.

A sum is held in units of `2 ** exponent(largest)`, where `largest` is the greatest magnitude that went
into it. The exponent is 0 for all ordinary data, and follows from a field that the state has anyway.
"""

import numpy as np

from tensorql.aggregations.batch import Batch, Segments
from tensorql.core.dtypes import Array

ORDINARY_EXPONENT = 300
"""Within 2**±300, elements and their differences are summed in units of 1. numpy takes the rest."""
_SAFE_EXPONENT = 400
_OVERFLOWED = 1025


def exponent(largest: Array) -> Array:
    power = np.where(np.isinf(largest), _OVERFLOWED, np.frexp(largest)[1])
    return np.where(np.abs(power) > _SAFE_EXPONENT, power, 0)


def times_two_to(values: Array, power: Array) -> Array:
    if not power.any():
        return values
    if values.dtype.kind == "c":
        return np.asarray(np.ldexp(values.real, power) + 1j * np.ldexp(values.imag, power))
    return np.ldexp(values, power)


def scaled(values: Array, largest: Array, segments: Segments) -> Array:
    """Return `values` in the units of their segment."""
    power = exponent(largest)
    return times_two_to(values, -segments.spread(power)) if power.any() else values


def scaled_difference(batch: Batch, largest: Array, segments: Segments) -> Array:
    if np.isfinite(largest).all():
        return scaled(batch.d, largest, segments)
    from_halves = times_two_to(batch.a / 2 - batch.r / 2, 1 - segments.spread(exponent(largest)))
    return np.where(np.isinf(batch.d), from_halves, scaled(batch.d, largest, segments))


def common_units(largest: Array, groups: Segments) -> tuple[Array, Array]:
    """Return each group's largest magnitude, and the power that takes each member to the group's units."""
    overall = groups.max(largest)
    return overall, np.where(largest > 0, exponent(largest) - groups.spread(exponent(overall)), 0)


def inner(first: Array, second: Array) -> Array:
    """Return the real part of first * conj(second), element by element."""
    return (first * second.conj()).real


def ratio(top: Array, bottom: Array, power: Array | int = 0) -> Array:
    """Return top / bottom * 2**power, where 0 / 0 is 0 and any other x / 0 is inf."""
    return np.where(top == 0, 0.0, np.ldexp(top / bottom, power))
