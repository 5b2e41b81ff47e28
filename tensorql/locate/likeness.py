"""What the values of one run of a port say about which of its steps is which step of the reference."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence

import numpy as np

from tensorql.locate.trace_samples import RESEMBLES, StepSample, distance_table

_ALIKE = 2
"""Twins in other layouts are sampled at other places, so their distances differ by up to this factor."""
_NOISE = 1e-6


class Likeness:
    """Each list has an entry for the reference, and then one for the port."""

    def __init__(
        self, reference: Sequence[StepSample | None], port: Sequence[StepSample | None], close: float
    ) -> None:
        """Up to the distance `close`, rounding alone may part two steps."""
        self.samples, self.close = [reference, port], close
        self.table = distance_table(reference, port)
        self.twins = [_twins(reference), _twins(port)]

    def mutual(self, paired: dict[int, int], barred: Sequence[Collection[int]]) -> dict[int, int]:
        """Further pairs in which each step is the other's nearest. Of twins, the first is taken."""
        table = self.table.copy()
        table[list(barred[0])] = table[:, list(barred[1])] = np.inf
        across, down = table.argmin(1).tolist(), table.argmin(0).tolist()
        known, taken, found = dict(paired), set(paired.values()), {}
        for ours, nearest in enumerate(across):
            distance = table[ours, nearest]
            if ours in known or distance >= RESEMBLES or down[nearest] not in self.twins[0][ours]:
                continue
            alike = [step for step in self.twins[1][nearest] if table[ours, step] <= _within(distance)]
            if not self.is_copy(0, ours, known) and alike[0] not in taken:
                known[ours] = found[ours] = alike[0]
                taken.add(alike[0])
        return found

    def is_copy(self, side: int, step: int, partners: dict[int, int]) -> bool:
        """Whether it only hands on a paired step's values, as dropout does. `partners` are by this side."""
        table = self.table.T if side else self.table
        twins = (twin for twin in self.twins[side][step] if twin in partners)
        return any(table[step, partners[twin]] <= _within(table[twin, partners[twin]]) for twin in twins)

    def copies(self, paired: dict[int, int], barred: Sequence[Collection[int]]) -> dict[int, int]:
        """Pairs of later twins, in order. They add no evidence, but are not steps of one side alone."""
        taken, found = {*paired.values(), *barred[1]}, {}
        for ours, twins in enumerate(self.twins[0]):
            if ours in paired or ours in barred[0] or not self.is_copy(0, ours, paired):
                continue
            first, row = min(paired[twin] for twin in twins if twin in paired), self.table[ours]
            alike = np.flatnonzero(row <= min(self.close, _within(row.min()))).tolist()
            for theirs in [step for step in alike if step > first and step not in taken][:1]:
                found[ours] = theirs
                taken.add(theirs)
        return found


def _within(distance: float) -> float:
    return _ALIKE * distance + _NOISE


def _twins(samples: Sequence[StepSample | None]) -> list[list[int]]:
    """For each step, all those that hold the same values, with itself."""
    groups: dict[Hashable, list[int]] = {}
    twins = [groups.setdefault(sample.fingerprint, []) if sample else [] for sample in samples]
    for step, group in enumerate(twins):
        group.append(step)
    return twins
