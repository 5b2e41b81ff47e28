"""One score weighs every pairing and repair, and these are the constants that decide an answer.

The score is a description length. An idea that takes the error of n values from `before` to `after` saves
n · log2(before / after) bits. It costs the bits that are needed to state it. All errors here are norms.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import inf, log2, sqrt
from typing import TypeVar

from tensorql.trace.precision import FAULT_EXCESS

T = TypeVar("T")

MARGIN = 20
"""An idea must save this many bits beyond its cost, which luck does once in a million tries."""
DISCOUNT = 2
"""Neighbouring values are related, so this many count as one."""
GAIN = sqrt(2)
"""An idea must halve the squared error. Otherwise a slight drift, such as weight decay, is a cause."""
FAR = FAULT_EXCESS
"""An error that is this many times another is of another kind. `diff` and `locate` judge by the same."""
VERY_FAR = FAR**2
"""Where much is alike anyway, as a model's norms or the steps of a run are, evidence needs a wider gap."""
SHARP = FAR**3
"""Across a gap this wide, the smaller error is as good as none. No tail of one noise reaches so far."""
FEW = 4
"""So few values, or so few tensors, can agree or differ by chance."""
SEVERAL = FEW**2
"""A curve or an order shows only in this many values, which is a few in each of a few parts."""
MOST_FOR_A_CONSTANT = 256
"""No more values count towards a constant's digits, since real noise is slightly biased."""
ROUNDING = 0.75
"""This is in epsilons. Rounding to nearest costs a `rel_l2` of 0.2, and truncating or rounding twice 0.45."""
SLACK = 2
"""A quantiser may do this much worse than rounding to nearest, as one that weighs by importance does."""
ALIKE = 1e-6
"""Distances that differ by less than this are the same, to within the rounding of their own sums."""

UNRELATED = sqrt(2)
"""Two unrelated tensors are this many standard deviations apart."""
_LEAST_ERROR = 2.0**-52


def bits_saved(before: float, after: float, count: float) -> float:
    if not before > 0 or not after < inf:
        return 0.0
    return count / DISCOUNT * log2(before / max(after, before * _LEAST_ERROR)) if before < inf else inf


def explains(before: float, after: float, count: float, cost: float = 0.0) -> bool:
    """Tell whether an idea that leaves `after` is both large enough and too good for luck."""
    return GAIN * after <= before and bits_saved(before, after, count) > cost + MARGIN


def resembles(distance: float, count: int, n_choices: int) -> bool:
    """Tell whether a tensor that was the nearest of several is related at all."""
    return explains(1.0, distance, count, log2(max(1, n_choices)))


def is_related(error: float, chance: float) -> bool:
    """An error must gain on the mean alone. That is as near as zeros are, and nearer than a stranger."""
    return GAIN * error <= chance / UNRELATED


def about_as_good(options: Sequence[T], error: Callable[[T], float]) -> list[T]:
    """Return those that the best does not gain on. Of these, the cheapest to state is the answer."""
    least = min(map(error, options), default=0.0)
    return [option for option in options if error(option) <= GAIN * least]
