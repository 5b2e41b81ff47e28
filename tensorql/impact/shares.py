"""A tensor's share is the mean of what changing it alone does, and of what restoring it alone undoes.

With W + t ΔW for each tensor, that is the mean of the measure's derivative by its t at the two ends of the
way, if its effect is small. A large effect bends on the way, and takes the derivative's integral instead.
The integrals of all tensors add up to the whole change, which checks them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from tensorql.core.dtypes import Array
from tensorql.core.errors import TensorQLError
from tensorql.core.tensor import Tensor
from tensorql.impact.blend import Blend
from tensorql.impact.forms import Form
from tensorql.impact.measures import Measure
from tensorql.impact.tally import NOISE, Tally
from tensorql.runtimes.runtime import Arguments

_MOST_GAP_OF_INTEGRALS = 0.04
_MOST_GAP_TO_INTEGRALS = 0.01
_N_POINTS = (2, 4, 8, 16)

Slopes = dict[Fraction, dict[str, float]]
"""`Slopes` holds each tensor's derivative at some points, which go by their angle over half a turn."""


def changed_weights(form: Form) -> dict[str, Tensor]:
    return {name: weight.values for name, weight in form.weights.items() if weight.rel_l2}


def total_of(
    blend: Blend, weights: Mapping[str, Tensor], batch: Arguments, measure: Measure, label: str
) -> float:
    blend.load(weights)
    return _checked_sum(measure, blend.output(batch), label)


def _checked_sum(measure: Measure, output: Any, label: str) -> float:
    total = measure.sum(output)
    if not np.isfinite(total):
        hint = "tql.locate names the step at which that is born"
        raise TensorQLError(f"with the weights of {label}, the {measure.name} is {total}", hints=[hint])
    return total


class Shares:
    def __init__(self, form: Form, names: Sequence[str]) -> None:
        self.form = form
        self.most_points = 0
        self._at_ends = Tally(names)
        self._integrals = Tally(names)
        self._limit = _N_POINTS[-1]

    @property
    def n_batches(self) -> int:
        return self._integrals.n_batches

    @property
    def tally(self) -> Tally:
        """The largest shares take their integrals: as few as bring the sum to that of all integrals."""
        at_ends, integrals = (each.means[:-1] for each in (self._at_ends, self._integrals))
        order = np.argsort(-np.maximum(abs(at_ends), abs(integrals)), kind="stable")
        gaps = np.append(np.cumsum((at_ends - integrals)[order[::-1]])[::-1], 0)
        n_largest = np.argmax(abs(gaps) <= _MOST_GAP_TO_INTEGRALS * abs(self._integrals.total))
        return self._at_ends.with_shares_of(self._integrals, order[:n_largest])

    def add(self, blend: Blend, batch: Arguments, measure: Measure) -> None:
        weights = changed_weights(self.form) | self.form.unscaled
        total, slopes = self._far_end(blend, batch, measure)
        gaps: list[float] = []
        for n_points in (each for each in _N_POINTS if each <= self._limit):
            if gaps:
                blend.load(weights)
            for angle in (Fraction(step, n_points) for step in range(n_points + 1)):
                if angle not in slopes:
                    blend.move((1 + np.cos(np.pi * angle)) / 2)
                    slopes[angle] = blend.slopes(batch, measure.root)
            integrals = _integrated(slopes, n_points)
            if not np.isfinite(explained := sum(integrals.values())):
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
        self._at_ends.add(_integrated(slopes, 1), total, measure.weight)
        self._integrals.add(integrals, total, measure.weight)

    def _far_end(self, blend: Blend, batch: Arguments, measure: Measure) -> tuple[float, Slopes]:
        """Return the total and the first slopes, which one run gives unless the form was unscaled."""
        weights = changed_weights(self.form)
        label = self.form.label
        totals = [total_of(blend, weights, batch, measure, label)] if self.form.unscaled else []

        def root_of(output: Any) -> Any:
            totals.append(_checked_sum(measure, output, label))
            return measure.root(output)

        blend.load(weights | self.form.unscaled)
        slopes = {Fraction(0): blend.slopes(batch, root_of)}
        if measure.is_distance:
            slopes[Fraction(1)] = {}
        return totals[0], slopes

    def _is_near_enough(self, explained: float, total: float, weight: float) -> bool:
        """More points help only if both this batch, and all batches so far, are off."""
        before = self._integrals.sums
        pairs = (explained, total), (before[0] + explained, before[1] + total)
        return any(
            abs(part - whole) <= _MOST_GAP_OF_INTEGRALS * abs(whole) + NOISE * weight for part, whole in pairs
        )


def _integrated(slopes: Slopes, n_points: int) -> dict[str, float]:
    shares: dict[str, float] = {}
    for step, weight in enumerate(_clenshaw_curtis(n_points).tolist()):
        for name, slope in slopes[Fraction(step, n_points)].items():
            shares[name] = shares.get(name, 0.0) + slope * weight
    return shares


def _clenshaw_curtis(n_steps: int) -> Array:
    """Return the weights of a rule that has both ends among its points, and keeps all when it is refined."""
    points = np.cos(np.pi * np.arange(n_steps + 1) / n_steps)
    means = np.eye(n_steps + 1)[0]  # Every Legendre polynomial but the first has a mean of 0.
    return np.linalg.solve(np.polynomial.legendre.legvander(points, n_steps).T, means)
