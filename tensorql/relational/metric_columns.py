"""Metrics become columns here. A broken row gets its worst value, and a blind metric an unknown one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import field, replace

import numpy as np

from tensorql.aggregations.batch import SideName
from tensorql.aggregations.registry import DIFF_METRICS, STATS_METRICS, Metric
from tensorql.aggregations.results import AggregateResults, PooledResults, is_broken
from tensorql.aggregations.summary import Summary
from tensorql.core.catalog import objects
from tensorql.core.dtypes import Array
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.core.statuses import EQUAL, NONFINITE, STATUSES
from tensorql.expr.vector import KNOWN, UNKNOWN, Kind, Vector
from tensorql.language import values
from tensorql.language.ast import Node

Unseen = tuple[str, str, Array]
"""This is a column's name, what it does not see, and flags for the rows in which that makes it unknown."""

_NONFINITE_COUNTS = ("n_nan", "n_posinf", "n_neginf")
_KINDS_OF_OBJECTS: dict[str, Kind] = {"element": "number", "index": "list", "text": "text"}


@dataclass(eq=False)
class MetricColumns:
    measured: AggregateResults
    one_sided: bool
    finite_only: bool
    has_values: Mapping[SideName, Array]
    """For each side, `has_values` flags the rows whose tensors are there and hold numbers."""
    computed: dict[tuple[str, tuple[float, ...]], Vector] = field(default_factory=dict)
    unseen: list[Unseen] = field(default_factory=list)
    """`unseen` covers the columns that have been computed."""

    def names(self) -> list[str]:
        if self.one_sided:
            return list(STATS_METRICS)
        return [
            "status",
            *DIFF_METRICS,
            *(f"{side}_{name}" for side in ("ref", "act") for name in STATS_METRICS),
        ]

    def pooled(self, group_of_row: Array, first_rows: Array) -> MetricColumns:
        pooled = self.measured.pooled(group_of_row, first_rows)
        has_values = {
            side: pooled.over_members(np.minimum, flags, True) for side, flags in self.has_values.items()
        }
        return MetricColumns(pooled, self.one_sided, self.finite_only, has_values)

    def column(self, name: str, written: tuple[Node, ...] | None) -> Vector:
        if name == "status":
            return replace(Vector.of("text", objects(STATUSES)[self.measured.status]), flavour="status")
        is_statistic = self.one_sided or name not in DIFF_METRICS
        if is_statistic:
            metric = STATS_METRICS[name if self.one_sided else name.partition("_")[2]]
        else:
            metric = DIFF_METRICS[name]
        arguments = _arguments(name, metric, written or ())
        if (name, arguments) not in self.computed:
            if is_statistic:
                side: SideName = "act" if name.startswith("act_") else "ref"
                found = self._statistic(name, metric, side, arguments)
            else:
                found = self._with_blind_spots(name, metric, self._difference(metric, arguments))
            self.computed[name, arguments] = found
        return self.computed[name, arguments]

    def _statistic(self, name: str, metric: Metric, side: SideName, arguments: tuple[float, ...]) -> Vector:
        column = _column(metric, metric.finalize(self.measured, side, *arguments), ~self.has_values[side])
        skipped = _NONFINITE_COUNTS if metric.kind == "value" else metric.skips
        if not skipped or self.finite_only:
            return column
        counts = self.measured.fields(Summary(side))
        spoiled = np.any([counts[count] > 0 for count in skipped], axis=0)
        explanation = f"{name} does not see NaN or infinities; 'with finite_only = true' leaves them out"
        self.unseen.append((name, explanation, spoiled))
        return replace(column, state=np.where(spoiled, UNKNOWN, column.state))

    def _with_blind_spots(self, name: str, metric: Metric, column: Vector) -> Vector:
        for spot in metric.blind_spots:
            blind = spot.rows(self.measured) & ~is_broken(self.measured.status)
            self.unseen.append((name, spot.explanation(name), blind))
            column = replace(
                column,
                values=np.where(blind, metric.worst or 0, column.values),
                state=np.where(blind, UNKNOWN, column.state),
                blank=column.blank | blind,
            )
        return column

    def _difference(self, metric: Metric, arguments: tuple[float, ...]) -> Vector:
        measured = self.measured
        computed = metric.finalize(measured, *arguments)
        broken = is_broken(measured.status)
        if metric.kind == "truth":
            return Vector.of("truth", computed & ~self._unread())
        if metric.kind == "finding":
            return Vector.of("truth", computed == 1, np.isnan(computed), UNKNOWN)
        if metric.kind == "value":
            column = _column(metric, computed, broken | measured.meaningless)
            state = np.where(broken, UNKNOWN if np.isnan(metric.worst or 0) else KNOWN, column.state)
            return replace(column, values=np.where(broken, metric.worst or 0, column.values), state=state)
        absent = self._unread()
        if metric.kind == "element":
            absent = absent | measured.meaningless
        column = _column(metric, computed, absent)
        if metric.worst is None:
            return column
        counted = measured.status == NONFINITE
        state = np.where(broken, KNOWN, column.state)
        worst = np.where(broken & ~counted, np.inf, column.values)
        blank = (broken | self._unread()) & ~counted
        return replace(column, values=worst, shown=column.values, state=state, blank=blank, broken=counted)

    def _unread(self) -> Array:
        """Flag the rows whose values were not compared at all."""
        measured = self.measured
        if isinstance(measured, PooledResults):
            return measured.over_members(np.maximum, measured.members.facts.status != EQUAL, False)
        return measured.facts.status != EQUAL  # type: ignore[no-any-return]


def _arguments(name: str, metric: Metric, written: tuple[Node, ...]) -> tuple[float, ...]:
    if len(written) != len(metric.arguments):
        usage = f"{name}({', '.join(metric.arguments)})" if metric.arguments else name
        raise TensorQLError(
            f"'{name}' takes {len(metric.arguments) or 'no'} arguments", hints=[f"write {usage}"]
        )
    arguments = tuple(float(values.number(node, key)) for node, key in zip(written, metric.arguments))
    if any(np.isnan(arguments)):
        raise TensorQLError(f"'{name}' cannot take NaN")
    return arguments


def _column(metric: Metric, computed: Array, absent: Array) -> Vector:
    if metric.kind in _KINDS_OF_OBJECTS:
        items = [None if gone else item for item, gone in zip(computed.tolist(), absent.tolist())]
        column = Vector.of_list(items, _KINDS_OF_OBJECTS[metric.kind])
        return replace(column, state=np.where(column.blank, UNKNOWN, column.state))
    absent = absent | np.isnan(computed)
    if metric.kind == "count":
        computed = computed.astype(np.int64)
    return Vector.of("number", computed, absent, UNKNOWN)
