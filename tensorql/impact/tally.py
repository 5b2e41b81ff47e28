"""A tally sums the shares over the batches, and tells how sure they are."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import field

import numpy as np

from tensorql.core.dtypes import Array
from tensorql.core.records import dataclass

MOST_GAP = 0.05
"""Shares add up if their sum is within this share of the total."""
_MOST_OFFSETTING = 3
NOISE = 1e-12
"""Rounding in float32 moves a measure by about this much."""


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

    def with_shares_of(self, other: Tally, places: Array) -> Tally:
        """Return a copy that has some of its shares from another tally of the same batches."""
        mixed = copy(self)
        mixed._sums = self._sums.copy()
        mixed._sums[:, places] = other._sums[:, places]
        return mixed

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
        return float(self.means[-1]) if abs(self.means[-1]) > NOISE else 0.0

    @property
    def explained(self) -> float:
        return float(self.means[:-1].sum())

    @property
    def offset_each_other(self) -> bool:
        return bool(abs(self.means[:-1]).sum() > _MOST_OFFSETTING * abs(self.total) + NOISE)

    @property
    def adds_up(self) -> bool:
        return abs(self.explained - self.total) <= MOST_GAP * abs(self.total) + NOISE
