"""How much error rounding alone gives each step, measured by running one side in another precision."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from tensorql.capture.writer import warn
from tensorql.core.catalog import NULL
from tensorql.core.dtypes import FLOAT32, FLOAT64, Array, DType
from tensorql.core.errors import TensorQLError
from tensorql.core.snapshot import Snapshot
from tensorql.core.statuses import NONFINITE
from tensorql.locate.alignment import Alignment
from tensorql.locate.runs import PortRuns, rows_where
from tensorql.relational.join import Join
from tensorql.runtimes.side import ModelSide
from tensorql.trace.origins import (
    FAULT_EXCESS,
    MOST_ROUNDING,
    Evidence,
    epsilons_of,
    estimated_floor,
    for_other_kernels,
    least_floor,
)

_PLAINLY_A_FAULT = 2**13
"""In epsilons, and so only for wide types: no measurement is needed to tell 1e-3 from float32's rounding."""


def precision_of(trace: Snapshot) -> DType | None:
    """The type of most of a run's floats."""
    catalog = trace.catalog
    computed = np.flatnonzero(catalog.by_dtype(lambda dtype: dtype.kind == "float"))
    counts = Counter(map(catalog.dtype, computed.tolist()))
    return max(counts, key=counts.__getitem__, default=None)


@dataclass
class NoiseFloor:
    runs: PortRuns
    reference: ModelSide | None
    port: ModelSide
    ref_trace: Snapshot
    port_trace: Snapshot
    """Replayed, and under the reference's names."""
    alignment: Alignment
    measured_in: DType | None = None

    def of_steps(self, join: Join, evidence: Evidence) -> Array:
        """For each row of the join; NaN where it was not measured, or need not be."""
        epsilons, unmeasured = epsilons_of(join), np.full(len(join), np.nan)
        least = np.array([least_floor(epsilon) for epsilon in epsilons.tolist()])
        if not self._shares_precision():
            least = for_other_kernels(least, epsilons)
        doubtful = (evidence.status > NONFINITE) & (evidence.error > FAULT_EXCESS * least)
        doubtful &= (evidence.error < _PLAINLY_A_FAULT * epsilons) | (epsilons == 0)
        if not doubtful.any() and not (self.runs.kept and (evidence.error > 0).any()):
            return unmeasured
        # Only where the port was replayed, so that each error has built up over the same stretch.
        paired = np.isin(np.arange(len(self.ref_trace.catalog)), join.ref_rows[evidence.status >= NONFINITE])
        wanted = set(join.catalog.name[doubtful].tolist())
        trace = self._rerun(self.reference, "floor", rows_where(self.ref_trace, paired), wanted)
        if trace is None:
            # The port alone cannot show the rounding of its weights, so this only raises the estimate.
            estimates = [estimated_floor(epsilon) for epsilon in epsilons.tolist()]
            return np.maximum(self._of_port(join, wanted), estimates)
        floors = np.maximum(self._errors(join, self.ref_trace, trace), least)
        above = doubtful & (evidence.error > FAULT_EXCESS * floors) & (evidence.error < MOST_ROUNDING)
        if above.any():  # Sound kernels differ: eager attention rounds its scores, and a fused one does not.
            of_port = self._of_port(join, set(join.catalog.name[above].tolist()))
            floors = np.where(above, np.fmax(floors, of_port), floors)
        return floors  # type: ignore[no-any-return]

    def _shares_precision(self) -> bool:
        """Whether both sides have one precision, and the port's own rounding in it can be measured."""
        dtype = precision_of(self.port_trace)
        same = dtype is precision_of(self.ref_trace) and dtype is not FLOAT64
        return same and self.port.in_precision(FLOAT32, self.port) is not None

    def _of_port(self, join: Join, wanted: set[str]) -> Array:
        """The port's own rounding. A fault is in both of its runs, and so cancels.

        Against a narrower reference it also shows the rounding of the weights, which the reference has lost.
        """
        trace = self._rerun(self.port, "floor_of_port", self.alignment.replay, wanted)
        if trace is None:
            return np.full(len(join), np.nan)
        return self._errors(join, self.alignment.as_reference(trace), self.port_trace)

    def of_outputs(self, join: Join) -> Array:
        """For each row of a join of outputs, what rounding builds up from end to end; else NaN."""
        wanted = set(join.catalog.name.tolist())
        trace = self._rerun(self.reference, "floor_outputs", None, wanted)
        return self._errors(join, self.ref_trace, trace) if trace else np.full(len(join), np.nan)

    def _rerun(
        self, side: ModelSide | None, role: str, replay: Snapshot | None, wanted: set[str]
    ) -> Snapshot | None:
        """`side` in the other side's precision, or in a wider one if theirs is the same."""
        of_ref, of_port = precision_of(self.ref_trace), precision_of(self.port_trace)
        if side is None or of_ref is None or of_port is None or of_ref is of_port is FLOAT64:
            return None
        dtype = of_port if side is self.reference else of_ref
        if of_ref is of_port:
            dtype = FLOAT64 if dtype is FLOAT32 else FLOAT32
        elif side is not self.reference and dtype.bits == of_port.bits:
            return None
        if (other := side.in_precision(dtype, self.port)) is None:
            return None
        partners = set(self.ref_trace.catalog.name.tolist())
        unwanted = partners - wanted
        try:
            trace = self.runs.record(role, other, replay, lambda name: name not in unwanted, partners)
        except (RuntimeError, TypeError, ValueError, AssertionError, TensorQLError) as error:
            del self.runs.names[role]
            cause = str(error).partition("\n")[0]
            warn(f"rounding could not be measured, since a run in {dtype.name} failed: {cause}")
            return None
        self.measured_in = dtype
        return trace

    def _errors(self, join: Join, first: Snapshot, second: Snapshot) -> Array:
        comparison, results = self.runs.compare(first, second)
        errors = np.where((results.status > NONFINITE) & (results.rel_l2 < np.inf), results.rel_l2, np.nan)
        by_key = dict(zip(_keys(comparison.join), errors.tolist()))
        return np.array([by_key.get(key, np.nan) for key in _keys(join)])


def _keys(join: Join) -> list[Hashable]:
    steps = join.catalog.column("step")
    return list(zip(join.catalog.name.tolist(), np.where(steps == NULL, 0, steps).tolist()))
