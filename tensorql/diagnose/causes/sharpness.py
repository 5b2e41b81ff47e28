"""Two sets of log-probabilities may be one distribution at two temperatures. This measures by how much.

With b = 1 / T above 1, the sharp side is b · flat - log Σ p^b. Over a whole vocabulary, b is a slope.

For one sampled token the sum is unknown, but it is at most p^b + (1 - p)^b. In log-odds, log(p / (1 - p)),
that says sharp ≥ b · flat, with equality where one rival holds all the other probability. So each token with
p above 1/2 bounds b from above, and each rarer one bounds it from below.
"""

from __future__ import annotations

from collections.abc import Iterable
from math import ceil, exp, inf, log, sqrt

import numpy as np

from tensorql.core.dtypes import Array
from tensorql.core.records import dataclass
from tensorql.diagnose.evidence.sample import norm
from tensorql.diagnose.score import FAR, FEW, SEVERAL, VERY_FAR, explains

ROUNDED_ZERO = 1e-3
"""A log-probability may be this far above 0, and one this near to 0 says little of its odds."""
_ROUNDED_TOTAL = 0.05
"""A normalised row's probabilities may sum to this much more or less than 1 once they are rounded."""
_BANNED = -1000.0
"""A value below this stands for a token that cannot be drawn, whatever the temperature."""
_LEAST_NOISE = 0.1
"""Two engines' log-odds are taken to differ by at least this much, as they do in bfloat16."""
_STRAYS = 0.01
"""This share of tokens may lie beyond the envelope, since noise has long tails."""
_WIDENING = 0.1
"""Noise that the envelope does not show moves its bounds inwards, so log b gets this share of room."""
_MOSTLY = 0.9
_LOG_VOCABULARY = log(2**20)
_SLOPES = np.geomspace(1, 32, 256)


def row_slope(rows: Iterable[tuple[Array, Array]]) -> float | None:
    """Return the b at which the first of each pair of whole rows is log_softmax(b · second)."""
    slopes = []
    for ours, theirs in rows:
        if not all(abs(np.exp(row).sum() - 1) <= _ROUNDED_TOTAL for row in (ours, theirs)):
            return None
        slopes.append(_slope(ours, theirs))
    logarithms = np.log([slope for slope in slopes if slope])
    if not len(logarithms):
        return None
    usual = float(np.median(logarithms))
    # A few rows, such as a first token's, are far noisier than the rest.
    n_astray = len(slopes) - (FAR * np.abs(logarithms - usual) < abs(usual)).sum()
    return exp(usual) if FEW * n_astray <= len(slopes) else None


def _slope(ours: Array, theirs: Array) -> float | None:
    is_possible = (ours > _BANNED) & (theirs > _BANNED)
    first, second = (row[is_possible] - row[is_possible].mean() for row in (ours, theirs))
    if len(first) < FEW or not norm(first) or not norm(second):
        return None
    # Both sides are noisy, so a regression of either on the other would be too shallow.
    slope = norm(first) / norm(second)
    left = norm(first / sqrt(slope) - second * sqrt(slope))
    return slope if explains(norm(first - second), left, len(first)) else None


@dataclass(frozen=True)
class Envelope:
    """The sharp side's log-odds are at least b times the flat side's less `noise`, for each b in a range."""

    least: float
    most: float
    noise: float

    def holds(self, sharp: Array, flat: Array) -> bool:
        """Tell whether some tokens, which may be too few to show a temperature, bear this one out."""
        ours, theirs = _odds(sharp, flat)
        lowest = np.minimum(self.least * theirs, self.most * theirs) - self.noise
        return bool((ours < lowest).sum() <= ceil((1 - _MOSTLY) * len(ours) - 0.5))


def envelope_of(sharp: Array, flat: Array) -> Envelope | None:
    """Return what sampled tokens say of b, if likely ones gain and rare ones lose as a b above 1 has it."""
    ours, theirs = _odds(sharp, flat)
    is_likely = theirs > 0
    if min(is_likely.sum(), (~is_likely).sum()) < SEVERAL:
        return None
    if (ours > theirs)[is_likely].mean() < _MOSTLY or _is_affine(sharp, flat):
        return None
    # The best b still leaves tokens beyond its envelope, which shows a part of the noise.
    beyond = min(_highest(slope * theirs - ours) for slope in _SLOPES)
    noise = _LEAST_NOISE + FAR * max(beyond, 0.0)
    bounds = (ours + noise) / theirs
    least = _highest(bounds[~is_likely])
    most = -_highest(-bounds[is_likely])
    if not 1 < least <= most < inf:
        return None
    # A token gains most where a whole vocabulary of rivals is equally likely.
    is_too_high = ours > most * theirs + (most - 1) * _LOG_VOCABULARY + noise
    if is_too_high.mean() > _STRAYS:
        return None
    return Envelope(least ** (1 - _WIDENING), most ** (1 + _WIDENING), noise)


def _odds(sharp: Array, flat: Array) -> tuple[Array, Array]:
    """Return the log-odds of the tokens that say something. Equal values are mostly padding."""
    is_telling = (flat < -ROUNDED_ZERO) & (np.minimum(sharp, flat) > _BANNED) & (sharp != flat)
    ours, theirs = (np.minimum(values[is_telling], -1e-30) for values in (sharp, flat))
    return ours - np.log(-np.expm1(ours)), theirs - np.log(-np.expm1(theirs))


def _highest(values: Array) -> float:
    """Return the highest value but for strays."""
    rank = len(values) - 1 - ceil(_STRAYS * len(values))
    return float(np.partition(values, rank)[rank])


def _is_affine(sharp: Array, flat: Array) -> bool:
    """A temperature has another offset for each token, so one line that fits them all is something else."""
    slope, offset = np.polyfit(flat, sharp, 1)
    return VERY_FAR * norm(sharp - slope * flat - offset) < norm(sharp - flat)
