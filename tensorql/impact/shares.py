"""Each tensor's share is its part of the integral of the measure's gradient, on the way to the other weights.

With W + t ΔW for each tensor, the shares are the integrals of the derivatives by each t from 0 to 1, and so
add up to the whole change. A measure that is about quadratic needs only the two points of Gauss's rule.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tensorql.core.dtypes import Array
from tensorql.core.errors import TensorQLError
from tensorql.core.tensor import Tensor
from tensorql.impact.blend import Blend
from tensorql.impact.forms import Form
from tensorql.impact.measures import Measure
from tensorql.runtimes.runtime import Arguments

MOST_GAP = 0.05
"""Shares add up if their sum is within this share of the total."""
_MOST_GAP_SO_FAR = 0.04
_N_POINTS = (2, 4, 8, 16)
_NOISE = 1e-11
"""Rounding in float32 moves a measure by about this much."""


def changed_weights(form: Form) -> dict[str, Tensor]:
    return {name: weight.values for name, weight in form.weights.items() if weight.rel_l2}


def total_of(
    blend: Blend, weights: Mapping[str, Tensor], batch: Arguments, measure: Measure, label: str
) -> float:
    blend.load(weights)
    total = measure.sum(blend.output(batch))
    if not np.isfinite(total):
        hint = "tql.locate names the step at which that is born"
        raise TensorQLError(f"with the weights of {label}, the {measure.name} is {total}", hints=[hint])
    return total


@dataclass
class Tally:
    """A `Tally` holds sums over the batches, of which the last entry is the total's."""

    names: Sequence[str]
    n_batches: int = 0
    _weights: Array = field(default_factory=lambda: np.zeros(2))
    _sums: Array = field(init=False)

    def __post_init__(self) -> None:
        self._sums = np.zeros((3, len(self.names) + 1))

    def add(self, shares: Mapping[str, float], total: float, weight: float) -> None:
        values = np.array([*(shares.get(name, 0.0) for name in self.names), total])
        self._sums += values, values**2, values * weight
        self._weights += weight, weight**2
        self.n_batches += 1

    @property
    def sums(self) -> tuple[float, float]:
        """Return the sum of all shares, and that of the totals."""
        return float(self._sums[0, :-1].sum()), float(self._sums[0, -1])

    @property
    def means(self) -> Array:
        return np.divide(self._sums[0], self._weights[0])  # type: ignore[no-any-return]

    @property
    def errors(self) -> Array:
        """Return the standard error of each mean, from how the batches differ. One batch gives NaN."""
        _, squares, products = self._sums
        scatter = squares - 2 * self.means * products + self.means**2 * self._weights[1]
        bias = self.n_batches / (self.n_batches - 1) if self.n_batches > 1 else np.nan
        return np.sqrt(scatter.clip(min=0) * bias) / self._weights[0]  # type: ignore[no-any-return]

    @property
    def shares(self) -> dict[str, float]:
        return dict(zip(self.names, self.means.tolist()))

    @property
    def total(self) -> float:
        return float(self.means[-1])

    @property
    def explained(self) -> float:
        return float(self.means[:-1].sum())

    @property
    def adds_up(self) -> bool:
        return abs(self.explained - self.total) <= MOST_GAP * abs(self.total) + _NOISE


@dataclass
class Shares:
    form: Form
    tally: Tally
    most_points: int = 0
    _limit: int = _N_POINTS[-1]

    def add(self, blend: Blend, batch: Arguments, measure: Measure) -> None:
        weights = changed_weights(self.form)
        total = total_of(blend, weights, batch, measure, self.form.label)
        gaps: list[float] = []
        for n_points in (each for each in _N_POINTS if each <= self._limit):
            if gaps or self.form.unscaled:
                blend.load(weights | self.form.unscaled)
            shares = _integrated(blend, batch, measure, n_points)
            if not np.isfinite(explained := sum(shares.values())):
                raise TensorQLError(
                    f"on the way to the weights of {self.form.label}, a gradient is NaN or inf"
                )
            self.most_points = max(self.most_points, n_points)
            gaps.append(abs(explained - total))
            if self._is_near_enough(explained, total, measure.weight):
                break
            # No number of points closes the gap of a jump, so later batches are spared the attempt.
            if len(gaps) > 2 and min(gaps[-2:]) > gaps[0] / 2:
                self._limit = _N_POINTS[1]
                break
        self.tally.add(shares, total, measure.weight)

    def _is_near_enough(self, explained: float, total: float, weight: float) -> bool:
        """More points help only if both this batch, and all batches so far, are off."""
        before = self.tally.sums
        pairs = (explained, total), (before[0] + explained, before[1] + total)
        return any(
            abs(part - whole) <= _MOST_GAP_SO_FAR * abs(whole) + _NOISE * weight for part, whole in pairs
        )


def _integrated(blend: Blend, batch: Arguments, measure: Measure, n_points: int) -> dict[str, float]:
    points, weights = np.polynomial.legendre.leggauss(n_points)
    shares: dict[str, float] = {}
    for point, weight in zip(points[::-1].tolist(), weights.tolist()):
        blend.move((point + 1) / 2)
        for name, slope in blend.slopes(batch, measure.roots).items():
            shares[name] = shares.get(name, 0.0) + slope * weight / 2
    return shares
