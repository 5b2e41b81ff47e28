"""Run the scan of a plan, whole, or in strides where `limit` needs only some rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tensorql.aggregations.aggregation import AggregateState
from tensorql.aggregations.results import AggregateResults
from tensorql.aggregations.summary import Summary
from tensorql.core.boxes import BLOCK
from tensorql.core.errors import TensorQLError
from tensorql.core.records import dataclass
from tensorql.execution.best_rows import best_of, joined_columns, joined_sums
from tensorql.execution.cache import StateCache
from tensorql.execution.physical import PhysicalAggregate, lower_aggregate
from tensorql.execution.scan.scanner import PhysicalScan, Scanner, States, source_of
from tensorql.planner.comparison import Comparison
from tensorql.planner.footprint import strides
from tensorql.planner.nodes import BestRows, EarlyStop, LogicalAggregate
from tensorql.relational.columns import TensorColumns
from tensorql.relational.relation import Relation

_FIRST_STRIDE = BLOCK // 2
_LONGEST_STRIDE = 2048 * BLOCK


@dataclass(frozen=True, eq=False)
class AggregateOutput:
    scanned: Comparison
    """`scanned` holds the rows that were read: all that were selected, unless the scan stopped early."""
    results: AggregateResults
    n_needed: int
    """`n_needed` says how many of the result rows the answer rests on."""
    best: TensorColumns | None = None
    """Under `keep_best`, `best` holds the rows that are left.

    The other fields then have one row for each tensor.
    """

    def relation(self) -> Relation:
        return Relation.of(self.best or self.scanned.columns(self.results))


def run_aggregate(physical: PhysicalAggregate, scanner: Scanner) -> AggregateOutput:
    node = physical.node
    if physical.masks:
        _check_masks(physical.masks, scanner)
    if node.early_stop:
        return _run_until(node, node.early_stop, scanner)
    if node.best:
        return _run_for_best(node, node.best, scanner)
    return _output(node, node.comparison, [scanner.run(scan) for scan in physical.scans])


def _output(node: LogicalAggregate, scanned: Comparison, states: Sequence[States]) -> AggregateOutput:
    results = scanned.results(source_of(states[0]))
    if node.baseline:
        results.baseline = node.baseline.only(scanned.rows).results(source_of(states[1]))
    return AggregateOutput(scanned, results, results.n_rows)


def _run_until(node: LogicalAggregate, stop_at: EarlyStop, scanner: Scanner) -> AggregateOutput:
    """Scan the rows in order, in doubling strides, until the predicate has kept enough of them."""
    rows = node.comparison.rows
    through = np.cumsum(node.comparison.join.catalog.numel[rows])
    states = [
        {call.aggregation: call.aggregation.merge([]) for call in request.calls}
        for request in node.requests()
    ]
    done = 0
    stride = _FIRST_STRIDE
    while True:
        output = _output(node, node.comparison.only(rows[:done]), states)
        relation = output.relation()
        kept = (relation.filter(stop_at.predicate) if stop_at.predicate else relation).rows
        if len(kept) >= stop_at.count:
            n_needed = int(kept[stop_at.count - 1]) + 1 if stop_at.count else 0
            return AggregateOutput(output.scanned, output.results, n_needed)
        if done == len(rows):
            return output
        stop = done + stop_at.count - len(kept)
        if stop_at.predicate:
            elements = (through[done - 1] if done else 0) + stride
            stop = max(int(np.searchsorted(through, elements, "right")), done + 1)
        for so_far, scan in zip(states, lower_aggregate(node, scanner, rows[done:stop]).scans):
            for aggregation, state in scanner.run(scan).items():
                shifted = AggregateState(state.ids + output.results.n_rows, state.data)
                so_far[aggregation] = AggregateState.joined([so_far[aggregation], shifted])
        done = min(stop, len(rows))
        stride = min(2 * stride, _LONGEST_STRIDE)


def _run_for_best(node: LogicalAggregate, best: BestRows, scanner: Scanner) -> AggregateOutput:
    """Scan the tensors in strides, past the cache, and keep the states of the best rows so far."""
    whole = node.comparison
    kept = list[TensorColumns]()
    sums = []
    for stride in strides(node):
        part = whole.only(whole.rows[stride])
        uncached = replace(scanner, cache=StateCache(), bytes_read=0)
        states = [uncached.run(scan) for scan in lower_aggregate(node, uncached, part.rows).scans]
        scanner.bytes_read += uncached.bytes_read
        results = _output(node, part, states).results
        kept.append(joined_columns([best_of(part.columns(results), best)], node.aggregations))
        if sum(columns.n_rows for columns in kept) > 2 * best.count:
            kept = [joined_columns([best_of(_all_of(kept, node), best)], node.aggregations)]
        if not whole.join.one_sided:
            sums.append(joined_sums([part.by_tensor(results)]))
        del states, results  # Before the next stride is read.
    tensors = whole.without_axes()
    measured = joined_sums(sums) if sums else tensors.results(source_of({}))
    return AggregateOutput(tensors, measured, measured.n_rows, _all_of(kept, node))


def _all_of(parts: Sequence[TensorColumns], node: LogicalAggregate) -> TensorColumns:
    return joined_columns([(part, np.arange(part.n_rows)) for part in parts], node.aggregations)


def _check_masks(scan: PhysicalScan, scanner: Scanner) -> None:
    summary = Summary("ref")
    rows = scan.request.rows
    catalog = scan.request.join.catalog
    state = scanner.run(scan)[summary]
    fields = summary.fields(state.data)
    masks = rows[state.ids]
    all_zero = np.setdiff1d(rows, masks[fields["n_zero"] < catalog.numel[masks]])
    if len(all_zero):
        label = catalog.label(int(all_zero[0]))
        raise TensorQLError(f"the mask '{label}' is all zero, so nothing would be compared")
    has_negatives = fields["n_neg"] + fields["n_neginf"] > 0
    additive = masks[has_negatives & (fields["max"] <= 0)]
    if len(additive):
        label = catalog.label(int(additive[0]))
        hint = "on both sides, map it to where(x = 0, 1, 0)"
        message = f"the mask '{label}' looks additive, so only the positions that it hides would be compared"
        raise TensorQLError(message, hints=[hint])
