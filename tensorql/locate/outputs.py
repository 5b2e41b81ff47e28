"""The outputs of two free runs. Replay shows each step alone, and this shows what the steps add up to."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tensorql.answer.cells import rounded
from tensorql.capture.names import is_output
from tensorql.capture.writer import warn
from tensorql.core.dtypes import FLOAT32, Array
from tensorql.core.errors import some_of
from tensorql.core.snapshot import Snapshot
from tensorql.core.statuses import EQUAL, EXTRA, MISSING, NONFINITE, STATUSES
from tensorql.locate.runs import PortRuns, rows_where
from tensorql.relational.join import Join
from tensorql.trace.origins import epsilons_of, estimated_floor, most_rounding

_SOUND_STEPS = "no single step is at fault, yet end to end"
_MOST_EXCESS = 5
"""Whole runs round less alike than single steps do."""


def output_names(trace: Snapshot) -> list[str]:
    """What a run returned. A trace that does not say ends with it."""
    names: list[str] = trace.catalog.name[trace.catalog.default_order].tolist()
    return list(dict.fromkeys(filter(is_output, names))) or names[-1:]


@dataclass(frozen=True)
class Outputs:
    join: Join
    status: Array
    errors: Array

    @staticmethod
    def of(runs: PortRuns, reference: Snapshot, port: Snapshot) -> Outputs:
        """Of the first step only, since rounding may choose another token for the next."""
        names = set(output_names(reference))
        sides = []
        for trace in (reference, port):
            chosen = rows_where(trace, [name in names or is_output(name) for name in trace.catalog.name])
            steps = chosen.catalog.column("step")
            first = rows_where(chosen, steps == (steps.min() if len(steps) else 0))
            sides.append(first.with_columns(step=None))
        comparison, results = runs.compare(sides[0], sides[1], equal_nan=False)
        return Outputs(comparison.join, results.status, results.rel_l2)

    @property
    def rel_l2(self) -> float | None:
        """Of the worst output that has one."""
        errors = self.errors[self.status > NONFINITE]
        return float(errors.max()) if len(errors) else None

    @property
    def equal(self) -> bool:
        return bool(np.isin(self.status, (EQUAL, MISSING, EXTRA)).all())

    def unpaired(self) -> str | None:
        """One side may return more than the other, but not something else."""
        missing, extra = (self.join.catalog.name[self.status == code].tolist() for code in (MISSING, EXTRA))
        if len(missing) + len(extra) == len(self.status) or (missing and extra):
            theirs = some_of(extra) if extra else "nothing"
            return f"the outputs do not pair: the reference returns {some_of(missing)}, and the port {theirs}"
        if missing or extra:
            warn(f"only the {'reference' if missing else 'port'} returns {some_of(missing or extra)}")
        return None

    def doubt(self, epsilon: float, measure: Callable[[Join], Array]) -> str | None:
        """Why the outputs are not as near as sound steps would leave them. `epsilon` is the runs' largest."""
        labels = self.join.catalog.name
        for row in np.flatnonzero((self.status > EXTRA) & (self.status <= NONFINITE)):
            return f"{_SOUND_STEPS} {labels[row]} has the status {STATUSES[self.status[row]]}"
        errors = np.where(self.status > NONFINITE, self.errors, 0)
        least = _MOST_EXCESS * estimated_floor(epsilon)
        if not (errors > least).any():
            return None
        floors = measure(self.join)
        limits = np.where(np.isnan(floors), most_rounding(epsilon), np.maximum(_MOST_EXCESS * floors, least))
        for row in np.flatnonzero(errors > limits):
            off = f"{_SOUND_STEPS} {labels[row]} is off by rel_l2 {rounded(errors[row])}"
            if not epsilons_of(self.join)[row]:
                return f"{off}; rounding can change integers, so return the scores that they come from"
            known = "" if np.isnan(floors[row]) else f", where rounding gives {rounded(floors[row])}"
            run = "a run of both sides in float32" if epsilon > FLOAT32.epsilon else "a run with finer steps"
            return f"{off}{known}; {run} would tell"
        return None
