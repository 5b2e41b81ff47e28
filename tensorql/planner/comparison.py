"""A comparison holds the rows of a statement, paired, selected and classified, with no value read yet."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from tensorql.aggregations.aggregation import AggregateState, Aggregation
from tensorql.aggregations.batch import SIDES, Segments, SideName
from tensorql.aggregations.results import AggregateResults, RowFacts
from tensorql.core.catalog import NULL
from tensorql.core.dtypes import DTYPES, Array
from tensorql.core.errors import TensorQLError, some_of
from tensorql.core.records import dataclass
from tensorql.core.snapshot import Snapshot
from tensorql.core.statuses import EQUAL, EXTRA, MISSING, SHAPE, UNCHECKED
from tensorql.core.units import counted
from tensorql.expr.vector import Vector
from tensorql.language import ast, values
from tensorql.plain.pairs import UNREAD_KIND
from tensorql.planner.filter import allowed, select_rows
from tensorql.planner.options import Options
from tensorql.planner.request import AggregateCall, Request
from tensorql.planner.slices import Slices, plan_slices
from tensorql.planner.value_rows import is_added, is_value, value_statuses, with_own_values
from tensorql.relational.columns import CatalogColumns, TensorColumns
from tensorql.relational.join import Join, partner_rows
from tensorql.relational.metric_columns import MetricColumns

_MANY_UNPAIRED = 4


@dataclass(frozen=True, eq=False)
class Comparison:
    join: Join
    options: Options
    statuses: Array
    """For each row of the join, `statuses` holds the status that needs no values."""
    selected: Array
    """`selected` holds the rows that `where` selects."""
    rows: Array
    """`rows` holds those of them that `allow` leaves."""
    per_axis: tuple[int, ...] = ()
    slices: Slices | None = None

    @staticmethod
    def bind(join: Join, clauses: ast.Clauses, options: Options, warnings: list[str]) -> Comparison:
        selected = select_rows(join, clauses.where, warnings)
        statuses = value_statuses(join, join.statuses(options.shapes))
        is_allowed = allowed(clauses.allow, statuses[selected], join.catalog.name[selected])
        rows = selected[~is_allowed | is_added(join)[selected]]  # An allowed value has no row to begin with.
        per_axis = tuple(values.integer(axis, "an axis") for axis in clauses.per_axis)
        if len(set(per_axis)) < len(per_axis):
            raise TensorQLError("an axis is named twice", clauses.written["per axis"])
        slices = plan_slices(join, rows[statuses[rows] == EQUAL], options, per_axis, warnings)
        bound = Comparison(join, options, statuses, selected, rows, per_axis, slices)
        warnings.extend(bound._unchecked_warnings())
        return bound

    @staticmethod
    def of_catalog(join: Join, where: ast.Node | None, warnings: list[str]) -> Comparison:
        """Bind a statement that reads no values, and so need not know which can be read."""
        rows = select_rows(join, where, warnings)
        return Comparison(join, Options(), np.full(len(join), EQUAL), rows, rows)

    def only(self, rows: Array) -> Comparison:
        return replace(self, rows=rows)

    def without_axes(self) -> Comparison:
        """Return one row for each tensor, under the same mask."""
        if not self.slices or not self.per_axis:
            return self
        identity = (self.slices.identity, "whole")
        ones = np.ones_like(self.slices.counts)
        slices = replace(self.slices, identity=identity, axes={}, counts=ones)
        return replace(self, per_axis=(), slices=slices)

    def against(self, known_good: Snapshot, warnings: list[str]) -> Comparison:
        """Return the same rows, with `known_good` in place of the actual."""
        known_good, act_rows = with_own_values(
            known_good, self.join, partner_rows(self.join, known_good.catalog)
        )
        join = replace(self.join, act=known_good, act_rows=act_rows, rows_of=self.join)
        baseline = replace(self, join=join, statuses=join.statuses(self.options.shapes))
        if len(lacking := self.rows[(self.comparable & ~baseline.comparable)[self.rows]]):
            names = some_of(self.join.catalog.name[lacking].tolist())
            warnings.append(f"there is no error_ratio for {names}: the known-good run has nothing to compare")
        return baseline

    @property
    def comparable(self) -> Array:
        return self.statuses == EQUAL  # type: ignore[no-any-return]

    @property
    def result_rows(self) -> Array:
        """Return the row of the join for each row of the result."""
        return np.repeat(self.rows, self.slices.counts[self.rows]) if self.slices else self.rows

    def results(self, source: Callable[[Aggregation], AggregateState]) -> AggregateResults:
        join = self.join
        rows = self.result_rows
        sides = (join.dtype_codes("ref")[rows], join.dtype_codes("act")[rows])
        shapes = (join.catalog.shape[rows], join.same_shape[rows])
        facts = RowFacts(self.statuses[rows], *sides, *shapes, is_value(join)[rows])
        return AggregateResults(facts, source, self.options.differences)

    def by_tensor(self, measured: AggregateResults) -> AggregateResults:
        """Return one row for each of `rows`, also under `per axis`."""
        if not self.per_axis:
            return measured
        tensors = Segments.of_equal(self.result_rows)
        return measured.pooled(np.repeat(np.arange(len(self.rows)), tensors.lengths), tensors.starts)

    def has_values(self, side: SideName) -> Array:
        """Flag the result rows in which that side's tensor is there and holds numbers."""
        numeric = np.array([dtype.numeric for dtype in DTYPES])[self.join.dtype_codes(side)]
        empty = self.comparable & (self.join.catalog.numel == 0)
        return ((self.join.readable(side) & numeric) | empty)[self.result_rows]  # type: ignore[no-any-return]

    def without_values(self) -> TensorColumns:
        """Return the columns of no rows, against which expressions are type-checked."""
        nothing = self.only(self.rows[:0])
        return nothing.columns(nothing.results(lambda aggregation: aggregation.merge([])))

    def request(self, aggregations: Iterable[Aggregation]) -> Request:
        rules = self.options.rules
        calls = tuple(dict.fromkeys(AggregateCall.of(aggregation, rules) for aggregation in aggregations))
        if self.per_axis and any(call.aggregation.NEEDS_BLOCKS for call in calls):
            raise TensorQLError("a digest is of a whole tensor", hints=["leave out 'per axis'"])
        n_elements = int(self.join.catalog.numel[self.rows].sum())
        return Request(self.join, self.rows, self.comparable, calls, n_elements, self.slices)

    def columns(self, measured: AggregateResults) -> TensorColumns:
        join = self.join
        rows = self.result_rows
        has_values = {side: self.has_values(side) for side in SIDES}
        index = None
        if self.slices and self.per_axis:
            indices = self.slices.indices(self.rows, join.catalog.shape).tolist()
            index = Vector.of_list(indices, "number" if len(self.per_axis) == 1 else "list")
        metrics = MetricColumns(measured, join.one_sided, self.options.finite_only, has_values)
        return TensorColumns(CatalogColumns(join, rows), metrics, index)

    def diff_warnings(self) -> list[str]:
        tensors = self.rows[~is_added(self.join)[self.rows]]
        found = [self._dtype_warning(tensors), self._pairing_advice(tensors)]
        return [warning for warning in found if warning]

    def _dtype_warning(self, tensors: Array) -> str | None:
        join = self.join
        paired = tensors[(join.ref_rows[tensors] != NULL) & (join.act_rows[tensors] != NULL)]
        ref_codes = join.dtype_codes("ref")[paired]
        act_codes = join.dtype_codes("act")[paired]
        differs = ref_codes != act_codes
        if not differs.any():
            return None
        kinds = list(dict.fromkeys(zip(ref_codes[differs].tolist(), act_codes[differs].tolist())))
        listed = ", ".join(f"{DTYPES[ref].name} against {DTYPES[act].name}" for ref, act in kinds[:4])
        return f"dtypes differ in {counted(int(differs.sum()), 'tensor')}: {listed}"

    def _pairing_advice(self, tensors: Array) -> str | None:
        join = self.join
        if join.how != "pair":
            return None
        if any(
            side.catalog.by_dtype(lambda dtype: dtype.may_be_codes).any() for side in (join.ref, join.act)
        ):
            from tensorql.quantization.step import advice_for

            if advice := advice_for(join.ref, join.act):
                return advice
        counts = np.bincount(self.statuses[tensors], minlength=EQUAL)
        n_missing, n_extra, n_shape = counts[[MISSING, EXTRA, SHAPE]]
        if len(join) == 2 and n_missing == n_extra == 1:
            from tensorql.names.patterns import escaped

            ref_name = values.quoted(escaped(join.ref.catalog.name[0]))
            act_name = values.quoted(escaped(join.act.catalog.name[0]))
            return f"tensors pair by name; to compare these, use (ACT | rename {act_name} to {ref_name})"
        n_suspect = 2 * min(n_missing, n_extra) + n_shape
        if n_suspect < min(_MANY_UNPAIRED, max(2, len(tensors) / 2)):
            return None
        unpaired = f"{n_missing:,} missing, {n_extra:,} extra and {n_shape:,} reshaped"
        return f"{unpaired}: 'why' in place of 'diff' looks for renames and transposes"

    def _unchecked_warnings(self) -> list[str]:
        rows = self.rows[self.statuses[self.rows] == UNCHECKED]
        join = self.join
        if len(rows):  # Unread parts have a warning in any mode.
            rows = rows[join.catalog.column("kind")[rows] != UNREAD_KIND]
        if not len(rows):
            return []
        of_ref = join.of_side("ref", join.ref.catalog.column("problem"), None)[rows]
        of_act = join.of_side("act", join.act.catalog.column("problem"), None)[rows]
        by_reason: dict[str, list[str]] = {}
        for name, first, second in zip(join.catalog.name[rows], of_ref, of_act):
            by_reason.setdefault(first or second or "the bytes cannot be read as values", []).append(name)
        return [f"cannot check {some_of(names)}: {reason}" for reason, names in list(by_reason.items())[:5]]
