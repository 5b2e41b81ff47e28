"""The bound rows of a statement: paired, selected and classified, with no value read yet."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from tensorql.catalog import NULL
from tensorql.dtypes import DTYPES, Array
from tensorql.errors import TensorQLError, some_of
from tensorql.language import nodes as n
from tensorql.language import values
from tensorql.metrics.measured import EQUAL, EXTRA, MISSING, SHAPE, UNCHECKED, Measured, RowFacts
from tensorql.metrics.piece import SIDES, Segments, SideName
from tensorql.metrics.reducer import Partials, Reducer
from tensorql.plan.column import Column
from tensorql.plan.frames import CatalogFrame, MeasuredFrame
from tensorql.plan.metric_columns import MetricColumns
from tensorql.plan.options import Options
from tensorql.plan.pairing import Pairing, pair
from tensorql.plan.selecting import allowed, select_rows
from tensorql.plan.slicing import Slicing, plan_slicing
from tensorql.sources.snapshot import Snapshot
from tensorql.units import counted
from tensorql.views.patterns import escaped

_MANY_UNPAIRED = 4


@dataclass(frozen=True, eq=False)
class Comparison:
    pairing: Pairing
    options: Options
    statuses: Array
    """For each row of the pairing, the status that needs no values."""
    selected: Array
    """The rows that `where` selects."""
    rows: Array
    """Those of them that `allow` leaves."""
    per_axis: tuple[int, ...] = ()
    slicing: Slicing | None = None

    @staticmethod
    def bind(pairing: Pairing, clauses: n.Clauses, options: Options, warnings: list[str]) -> Comparison:
        selected, statuses = select_rows(pairing, clauses.where, warnings), pairing.statuses(options.shapes)
        rows = selected[~allowed(clauses.allow, statuses[selected], pairing.catalog.name[selected])]
        per_axis = tuple(values.integer(axis, "an axis") for axis in clauses.per_axis)
        if len(set(per_axis)) < len(per_axis):
            raise TensorQLError("an axis is named twice", clauses.written["per axis"])
        slicing = plan_slicing(pairing, rows[statuses[rows] == EQUAL], options, per_axis, warnings)
        bound = Comparison(pairing, options, statuses, selected, rows, per_axis, slicing)
        warnings.extend(bound._unchecked_warnings())
        return bound

    def only(self, rows: Array) -> Comparison:
        return replace(self, rows=rows)

    def against(self, known_good: Snapshot, warnings: list[str]) -> Comparison:
        """The same rows, with `known_good` in place of the actual."""
        other = pair(self.pairing.ref, known_good)
        partner = np.full(len(other.ref.catalog) + 1, NULL)
        partner[other.ref_rows] = np.where(other.ref_rows == NULL, NULL, other.act_rows)
        act_rows = partner[self.pairing.ref_rows]
        pairing = replace(self.pairing, act=known_good, act_rows=act_rows, rows_of=self.pairing)
        baseline = replace(self, pairing=pairing, statuses=pairing.statuses(self.options.shapes))
        if len(lacking := self.rows[(self.comparable & ~baseline.comparable)[self.rows]]):
            names = some_of(self.pairing.catalog.name[lacking].tolist())
            warnings.append(f"there is no error_ratio for {names}: the known-good run has nothing to compare")
        return baseline

    @property
    def comparable(self) -> Array:
        return self.statuses == EQUAL  # type: ignore[no-any-return]

    @property
    def result_rows(self) -> Array:
        """For each row of the result, its row of the pairing."""
        return np.repeat(self.rows, self.slicing.counts[self.rows]) if self.slicing else self.rows

    def measured(self, source: Callable[[Reducer], Partials]) -> Measured:
        pairing, rows = self.pairing, self.result_rows
        series = np.zeros(len(rows), np.int64)
        if pairing.coordinates:
            series[Segments.of_equal(*(column[rows] for column in pairing.coordinates.values())).starts] = 1
        sides = (pairing.dtype_codes("ref")[rows], pairing.dtype_codes("act")[rows])
        shapes = (pairing.catalog.shape[rows], pairing.same_shape[rows])
        return Measured(
            RowFacts(self.statuses[rows], *sides, *shapes, series.cumsum()), source, self.options.differences
        )

    def has_values(self, side: SideName) -> Array:
        """For each result row, whether that side's tensor is there and holds numbers."""
        numeric = np.array([dtype.numeric for dtype in DTYPES])[self.pairing.dtype_codes(side)]
        empty = self.comparable & (self.pairing.catalog.numel == 0)
        return ((self.pairing.readable(side) & numeric) | empty)[self.result_rows]  # type: ignore[no-any-return]

    def frame(self, measured: Measured) -> MeasuredFrame:
        pairing, rows = self.pairing, self.result_rows
        has_values = {side: self.has_values(side) for side in SIDES}
        index = None
        if self.slicing and self.per_axis:
            indices = self.slicing.indices(self.rows, pairing.catalog.shape).tolist()
            index = Column.of_list(indices, "number" if len(self.per_axis) == 1 else "list")
        metrics = MetricColumns(measured, pairing.one_sided, self.options.finite_only, has_values)
        return MeasuredFrame(CatalogFrame(pairing, rows), metrics, index)

    def diff_warnings(self) -> list[str]:
        pairing, found = self.pairing, []
        paired = self.rows[(pairing.ref_rows[self.rows] != NULL) & (pairing.act_rows[self.rows] != NULL)]
        ref, act = pairing.dtype_codes("ref")[paired], pairing.dtype_codes("act")[paired]
        if (ref != act).any():
            kinds = dict.fromkeys(zip(ref[ref != act].tolist(), act[ref != act].tolist()))
            listed = ", ".join(f"{DTYPES[r].name} against {DTYPES[a].name}" for r, a in list(kinds)[:4])
            found.append(f"dtypes differ in {counted(int((ref != act).sum()), 'tensor')}: {listed}")
        n_missing, n_extra, n_shape = np.bincount(self.statuses[self.rows], minlength=EQUAL)[
            [MISSING, EXTRA, SHAPE]
        ]
        suspects = 2 * min(n_missing, n_extra) + n_shape
        if pairing.how == "pair" and len(pairing) == 2 and n_missing == n_extra == 1:
            ref_name, act_name = (
                values.quoted(escaped(s.catalog.name[0])) for s in (pairing.ref, pairing.act)
            )
            found.append(
                f"tensors pair by name; to compare these, use (ACT | rename {act_name} to {ref_name})"
            )
        elif (
            pairing.how == "pair" and suspects and suspects >= min(_MANY_UNPAIRED, max(2, len(self.rows) / 2))
        ):
            counts = f"{n_missing:,} missing, {n_extra:,} extra and {n_shape:,} reshaped"
            found.append(f"{counts}: 'why' in place of 'diff' looks for renames and transposes")
        return found

    def _unchecked_warnings(self) -> list[str]:
        rows, pairing = self.rows[self.statuses[self.rows] == UNCHECKED], self.pairing
        if not len(rows):
            return []
        of_ref = pairing.of_side("ref", pairing.ref.catalog.column("problem"), None)[rows]
        of_act = pairing.of_side("act", pairing.act.catalog.column("problem"), None)[rows]
        by_reason: dict[str, list[str]] = {}
        for name, first, second in zip(pairing.catalog.name[rows], of_ref, of_act):
            by_reason.setdefault(first or second or "the bytes cannot be read as values", []).append(name)
        return [f"cannot check {some_of(names)}: {reason}" for reason, names in list(by_reason.items())[:5]]
