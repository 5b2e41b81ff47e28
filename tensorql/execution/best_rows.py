"""Under `order by … limit`, only the best rows of a stride are kept once its states are dropped."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from tensorql.aggregations.aggregation import AggregateState, Aggregation
from tensorql.aggregations.results import AggregateResults, RowFacts
from tensorql.core.dtypes import Array
from tensorql.core.records import dataclass
from tensorql.execution.scan.scanner import source_of
from tensorql.expr.vector import Vector
from tensorql.planner.nodes import BestRows
from tensorql.relational.columns import CatalogColumns, TensorColumns
from tensorql.relational.metric_columns import MetricColumns
from tensorql.relational.relation import Relation

Selection = tuple[TensorColumns, Array]
"""A selection is some columns, and some of their rows in ascending order."""


def best_of(columns: TensorColumns, best: BestRows) -> Selection:
    """The rows stay in their order, so that ties fall as they would among all rows."""
    relation = Relation.of(columns)
    relation = relation.filter(best.predicate) if best.predicate else relation
    return columns, np.sort(relation.sort(best.orderings).limit(best.count).rows)


def joined_columns(parts: Sequence[Selection], aggregations: Iterable[Aggregation]) -> TensorColumns:
    """Return the selected rows alone, with copies of their states."""
    first = parts[0][0]
    catalog = CatalogColumns(first.catalog.join, np.concatenate([c.catalog.rows[rows] for c, rows in parts]))
    has_values = {
        side: np.concatenate([c.metrics.has_values[side][rows] for c, rows in parts])
        for side in first.metrics.has_values
    }
    measured = joined_results([(c.measured, rows) for c, rows in parts], aggregations)
    indices = [at for c, rows in parts if c.index for at in c.index.take(rows).to_list()]
    metrics = MetricColumns(measured, first.metrics.one_sided, first.metrics.finite_only, has_values)
    return TensorColumns(catalog, metrics, first.index and Vector.of_list(indices, first.index.kind))


def joined_results(
    parts: Sequence[tuple[AggregateResults, Array]], aggregations: Iterable[Aggregation]
) -> AggregateResults:
    first = parts[0][0]
    starts = np.cumsum([0, *(len(rows) for _, rows in parts)])
    columns = zip(*([column[rows] for column in vars(m.facts).values()] for m, rows in parts))
    states = {}
    for aggregation in aggregations:
        taken = (m.source(aggregation).gather(rows) for m, rows in parts)
        shifted = [AggregateState(state.ids + start, state.data) for state, start in zip(taken, starts)]
        states[aggregation] = AggregateState.joined(shifted)
    baselines = [(m.baseline, rows) for m, rows in parts if m.baseline]
    baseline = joined_results(baselines, [first.differences]) if baselines else None
    facts = RowFacts(*map(np.concatenate, columns))
    return AggregateResults(facts, source_of(states), first.differences, baseline)


def joined_sums(parts: Sequence[AggregateResults]) -> AggregateResults:
    """Return what a diff's summary needs of these rows, with no reference to the states of other
    aggregations.
    """
    whole = joined_results([(part, np.arange(part.n_rows)) for part in parts], [parts[0].differences])
    baselines = [part.baseline for part in parts if part.baseline]
    return JudgedResults(
        whole.facts,
        whole.source,
        whole.differences,
        joined_sums(baselines) if baselines else None,
        statuses=np.concatenate([part.status for part in parts]),
    )


@dataclass(eq=False, kw_only=True)
class JudgedResults(AggregateResults):
    """These rows have statuses that were found from more than the states that remain."""

    statuses: Array

    @property
    def status(self) -> Array:
        return self.statuses
