"""The values of one run of a port suggest which of its steps is which step of the reference."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence

import numpy as np

from tensorql.locate.trace_samples import RESEMBLES, StepSample, distance_table

_ALIKE = 2
"""Equal steps in other layouts are sampled at other places, so their distances differ by this factor."""
_NOISE = 1e-6


class Likeness:
    """Each list has an entry for the reference, and then one for the port."""

    def __init__(
        self, reference: Sequence[StepSample | None], port: Sequence[StepSample | None], close: float
    ) -> None:
        """Up to the distance `close`, rounding alone may part two steps."""
        self.samples = [reference, port]
        self.close = close
        self.table = distance_table(reference, port)
        self.equals = [_equals(reference), _equals(port)]

    def mutual(self, paired: dict[int, int], barred: Sequence[Collection[int]]) -> dict[int, int]:
        """Return further pairs in which each step is the other's nearest. Of equal steps, the first pairs."""
        table = self.table.copy()
        table[list(barred[0])] = np.inf
        table[:, list(barred[1])] = np.inf
        nearest_of_port = table.argmin(0).tolist()
        known = dict(paired)
        taken = set(paired.values())
        found = {}
        for ours, nearest in enumerate(table.argmin(1).tolist()):
            distance = table[ours, nearest]
            if ours in known or distance >= RESEMBLES or nearest_of_port[nearest] not in self.equals[0][ours]:
                continue
            first = next(step for step in self.equals[1][nearest] if table[ours, step] <= _within(distance))
            if not self.is_copy(0, ours, known) and first not in taken:
                known[ours] = first
                found[ours] = first
                taken.add(first)
        return found

    def is_copy(self, side: int, step: int, partners: dict[int, int]) -> bool:
        """Tell whether a step only hands on a paired step's values, as dropout does.

        The keys of `partners` are steps of this side.
        """
        table = self.table.T if side else self.table
        paired = (equal for equal in self.equals[side][step] if equal in partners)
        return any(table[step, partners[equal]] <= _within(table[equal, partners[equal]]) for equal in paired)

    def copies(self, paired: dict[int, int], barred: Sequence[Collection[int]]) -> dict[int, int]:
        """Pair the later copies of paired steps, in order. They add no evidence, but both sides have them."""
        taken = {*paired.values(), *barred[1]}
        found = {}
        for ours, equals in enumerate(self.equals[0]):
            if ours in paired or ours in barred[0] or not self.is_copy(0, ours, paired):
                continue
            first = min(paired[equal] for equal in equals if equal in paired)
            distances = self.table[ours]
            alike = np.flatnonzero(distances <= min(self.close, _within(distances.min()))).tolist()
            if free := [step for step in alike if step > first and step not in taken]:
                found[ours] = free[0]
                taken.add(free[0])
        return found


def _within(distance: float) -> float:
    return _ALIKE * distance + _NOISE


def _equals(samples: Sequence[StepSample | None]) -> list[list[int]]:
    """For each step, list all those that hold the same values, itself among them."""
    groups: dict[Hashable, list[int]] = {}
    equals = [groups.setdefault(sample.fingerprint, []) if sample else [] for sample in samples]
    for step, group in enumerate(equals):
        group.append(step)
    return equals
