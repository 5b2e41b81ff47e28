"""A scale says where values lie between a drawing's bottom and its top, and which of them get a label."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from tensorql.core.records import dataclass
from tensorql.output.charts.marks import NO_VALUE, Tick

_LOG_FROM = 100
"""The scale is logarithmic once the largest value is this many times the smallest."""
_ZERO_BAND = 0.15
"""This share of a log scale's height sets exact zeros apart from the smallest value."""
_LARGEST = 1e300


def round_ticks(low: float, high: float, most: int, whole: bool = False) -> list[float]:
    """Return at most `most` multiples of 1, 2 or 5 times a power of ten, from `low` to `high`."""
    rough = (high - low) / (most - 1)
    if rough < 1 / _LARGEST:
        return [low]
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    if whole:
        step = max(step, 1)
    first = math.ceil(low / step - 1e-9)
    last = math.floor(high / step + 1e-9)
    return [at * step for at in range(first, last + 1)]


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    """Both are exponents of ten on a log scale."""
    is_log: bool
    has_zero_band: bool = False

    @staticmethod
    def of(values: Iterable[float | None]) -> Scale:
        ys = [y for y in values if y is not None] or [0.0]
        low = _clipped(min(ys))
        high = _clipped(max(ys))
        least = _clipped(min((y for y in ys if y > 0), default=high))
        if low >= 0 and high > _LOG_FROM * least:
            return Scale(math.floor(math.log10(least)), math.ceil(math.log10(high)), True, low == 0)
        if low == high:
            low = min(low, 0)
            high = max(high, 0) if high else 1
        return Scale(0 if 0 < low < high / 2 else low, high, False)

    def share(self, y: float | None) -> float:
        """Return a height from 0 at the bottom to 1 at the top, or `NO_VALUE` for None."""
        if y is None:
            return NO_VALUE
        if not self.is_log:
            return (_clipped(y) - self.low) / (self.high - self.low)
        if y == 0:
            return 0.0
        floor = _ZERO_BAND if self.has_zero_band else 0.0
        return floor + (1 - floor) * (math.log10(_clipped(y)) - self.low) / (self.high - self.low)

    def ticks(self, most: int) -> list[Tick]:
        ticks = round_ticks(self.low, self.high, most, whole=self.is_log)
        if self.is_log:
            ticks = [10.0**power for power in ticks]
        if self.has_zero_band:
            ticks.insert(0, 0.0)
        texts = distinct_texts([tick + 0.0 for tick in ticks], 4)  # Adding zero turns -0 into 0.
        return [Tick(self.share(tick), text) for tick, text in zip(ticks, texts)]


def _clipped(y: float) -> float:
    return max(-_LARGEST, min(y, _LARGEST))


def distinct_texts(numbers: Sequence[float], least_digits: int) -> list[str]:
    """Spell the numbers with as few digits as tell them apart."""
    for digits in range(least_digits, 18):
        texts = [f"{number:.{digits}g}" for number in numbers]
        if len(set(texts)) >= len(set(numbers)):
            break
    return texts
