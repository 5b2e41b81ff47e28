"""Where a chart's values lie between its bottom and its top, and which of them get a label."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tensorql.answer.cells import rounded
from tensorql.answer.chart import Chart

_LOG_FROM = 100
"""The ratio of the largest value to the smallest, past which the scale is logarithmic."""
_ZERO_BAND = 0.15
"""The share of a log scale's height that sets exact zeros apart from the smallest value."""
_LARGEST = 1e300


def round_ticks(low: float, high: float, most: int, whole: bool = False) -> list[float]:
    """At most `most` multiples of 1, 2 or 5 times a power of ten, from `low` to `high`."""
    rough = (high - low) / (most - 1)
    if rough < 1 / _LARGEST:
        return [low]
    power = 10.0 ** math.floor(math.log10(rough))
    step = max(next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough), whole)
    first = math.ceil(low / step - 1e-9)
    last = math.floor(high / step + 1e-9)
    return [at * step for at in range(first, last + 1)]


def x_range(chart: Chart) -> tuple[float, float]:
    low = min(line.xs[0] for line in chart.lines)
    high = max(line.xs[-1] for line in chart.lines)
    return (low, high) if high > low and chart.categories is None else (low - 0.5, high + 0.5)


def x_ticks(chart: Chart, most: int) -> list[tuple[float, str]]:
    if chart.categories is not None:
        return [(float(at), text) for at, text in enumerate(chart.categories)][
            :: math.ceil(len(chart.categories) / most)
        ]
    whole = all(x == int(x) for line in chart.lines for x in line.xs)
    return [(x, f"{x:.0f}" if whole else rounded(x)) for x in round_ticks(*x_range(chart), most, whole)]


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    """Both are exponents of ten on a log scale."""
    is_log: bool
    has_zero_band: bool = False

    @staticmethod
    def of(chart: Chart) -> Scale:
        ys = [_clipped(y) for line in chart.lines for y in line.ys if y is not None] or [0.0]
        low = min(ys)
        high = max(ys)
        least = min((y for y in ys if y > 0), default=high)
        if low >= 0 and high > _LOG_FROM * least:
            return Scale(math.floor(math.log10(least)), math.ceil(math.log10(high)), True, low == 0)
        if low == high:
            low = min(low, 0)
            high = max(high, 0) if high else 1
        return Scale(0 if 0 < low < high / 2 else low, high, False)

    def share(self, y: float) -> float:
        """From 0 at the bottom to 1 at the top."""
        if not self.is_log:
            return (_clipped(y) - self.low) / (self.high - self.low)
        if y == 0:
            return 0.0
        floor = _ZERO_BAND * self.has_zero_band
        return floor + (1 - floor) * (math.log10(_clipped(y)) - self.low) / (self.high - self.low)

    def ticks(self, most: int) -> list[tuple[float, str]]:
        """Each with its share of the height."""
        ticks = round_ticks(self.low, self.high, most, whole=self.is_log)
        if self.is_log:
            ticks = [0.0] * self.has_zero_band + [10.0**power for power in ticks]
        spellings = ([f"{tick + 0.0:.{digits}g}" for tick in ticks] for digits in range(4, 18))
        texts = next((texts for texts in spellings if len(set(texts)) == len(ticks)), map(repr, ticks))
        return [(self.share(tick), text) for tick, text in zip(ticks, texts)]


def _clipped(y: float) -> float:
    return max(-_LARGEST, min(y, _LARGEST))


def chart_title(chart: Chart, scale: Scale) -> str:
    parts = [f"{chart.y_name} by {chart.x_name}", "log scale" * scale.is_log, chart.left_out]
    return ", ".join(filter(None, parts))
